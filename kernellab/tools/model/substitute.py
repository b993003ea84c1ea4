"""`substitute`: each call goes to a kernel that it fits, or else to torch."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...check.compare import same_bits
from ...compat import is_below_autograd
from ...errors import BadInput, plural, quoted
from ...hooks import Displayed
from ...lang.kernel import Kernel
from ...lang.source import unused_name
from ...spec.workload import Tolerance
from ...tensors import has_own_backward, tensors_of
from ...views.blocks import Block, Table, Tone, Words, note
from ...views.show import VIEWS, View
from .fit import (
    Fit,
    Misfit,
    OutOfRange,
    copies_of,
    extremes,
    find_fit,
    input_mappings,
    require_in_range,
    without_side_effects,
)
from .intercept import (
    Interceptor,
    ModelCall,
    Target,
    disagreement,
    never_called,
    not_intercepted,
    target_of,
    with_tensors,
)

_MOST_FITS, _MOST_REASONS = 4096, 8


@dataclass(repr=False)
class Substitution(Displayed):
    """What became of the calls. Each field is keyed by the operator's name, or that of the module's class."""

    hits: Counter[str] = field(default_factory=Counter)
    """The calls that the kernel took."""
    fallbacks: Counter[str] = field(default_factory=Counter)
    """The calls that were left to torch."""
    reasons: dict[str, list[str]] = field(default_factory=dict)
    """The first few reasons for falling back."""
    _kernels: dict[str, str] = field(default_factory=dict)


@contextmanager
def substitute(kernels: Mapping[Any, Kernel], *, backward: bool = False) -> Iterator[Substitution]:
    """Run a model with kernels in place of operators or modules: `with substitute({"softmax": fused}) as calls:`.

    A key is an operator's name or function, a hotspots row, a module, or a module's class. A call falls back to torch
    unless the kernel's definition has its dtypes and shapes and computes the same. Gradients are torch's own, or with
    `backward` the kernel's. Kernels run in this process, without the protection that `bench` gives against crashes.
    """
    chosen = _read(kernels)
    if backward:
        chosen = {replace(target, is_above_autograd=True): kernel for target, kernel in chosen.items()}
    calls = Substitution(_kernels={target.label: kernel.name for target, kernel in chosen.items()})
    interceptor = Interceptor(list(chosen), _Handler(chosen, calls, backward), calls.hits, calls.fallbacks)
    with interceptor.active():
        yield calls
    for target, kernel in chosen.items():
        if not calls.hits[target.label]:
            count, reasons = calls.fallbacks[target.label], "; ".join(calls.reasons.get(target.label, ()))
            why = f"{plural(count, 'call')} of {target.label} fell back to torch: {reasons}."
            warnings.warn(
                f"{kernel.name} never ran. {why if count else never_called(target, interceptor.seen)}", stacklevel=3
            )


def _read(kernels: Any) -> dict[Target, Kernel]:
    if not isinstance(kernels, Mapping) or not kernels:
        raise BadInput(
            f'substitute takes a dict of operators and kernels, as in {{"softmax": fused}}, not {quoted(kernels)}'
        )
    chosen: dict[Target, Kernel] = {}
    for key, kernel in kernels.items():
        target = target_of(key)
        if not isinstance(kernel, Kernel):
            reason = "its definition tells which calls it fits"
            raise BadInput(f"{target.label} needs a kernel from %%kernel, as {reason}, not a {type(kernel).__name__}.")
        if twin := next((other for other in chosen if target.operator and other.operator == target.operator), None):
            raise BadInput(f"{twin.label} and {target.label} are the same operator. Give it one kernel.")
        labels = [other.label for other in chosen]
        chosen[replace(target, label=unused_name(target.label, labels.__contains__))] = kernel
    return chosen


class _Handler:
    def __init__(self, kernels: Mapping[Target, Kernel], calls: Substitution, backward: bool) -> None:
        self._kernels, self._calls, self._backward = kernels, calls, backward
        self._fits: dict[Hashable, Fit | str] = {}
        self._differing: set[Target] = set()

    def __call__(self, target: Target, call: ModelCall) -> Any:
        kernel = self._kernels[target]
        try:
            is_trained = self._backward and any(tensor.requires_grad for tensor in call.tensors)
            if is_trained and is_below_autograd():
                raise Misfit("torch called it from inside another operator, whose own backward counts")
            fit = self._fit(target, call)
        except Misfit as misfit:
            reasons = self._calls.reasons.setdefault(target.label, [])
            if str(misfit) not in reasons and len(reasons) < _MOST_REASONS:
                reasons.append(str(misfit))
            return NotImplemented
        if is_trained and torch.is_grad_enabled():
            outputs = fit.run(kernel, call.tensors, keeps_graph=True)
            if not has_own_backward(outputs):
                raise BadInput(f"{kernel.name} has no backward of its own. Leave out backward=True, to get torch's.")
            return with_tensors(fit.result, outputs)
        return with_tensors(fit.result, _with_gradients(functools.partial(fit.run, kernel), call))

    def _fit(self, target: Target, call: ModelCall) -> Fit:
        if reason := call.unsupported_argument():
            raise Misfit(reason)
        # Integers cannot be drawn at random. So a mask's first zero, or a negative label, makes a new kind of call.
        kernel, found = self._kernels[target], extremes(call)
        key = target, call.kind, *((low < 0, low == 0, low == high) for low, high in found.values())
        if key not in self._fits:
            if len(self._fits) >= _MOST_FITS:
                self._fits.clear()
            try:
                require_in_range(kernel, next(input_mappings(kernel, call)), found)
                self._fits[key] = self._checked_on_model(target, call, find_fit(kernel, call))
            except OutOfRange:
                raise
            except Misfit as misfit:
                self._fits[key] = str(misfit)
        if isinstance(fit := self._fits[key], str):
            raise Misfit(fit)
        require_in_range(kernel, fit.mapping, found)
        return fit

    def _checked_on_model(self, target: Target, call: ModelCall, fit: Fit) -> Fit:
        """Check the kernel on copies of the model's tensors. A wrong one is still used, with a warning."""
        kernel = self._kernels[target]
        stated = next((workload.tolerance for workload in kernel.problem.workloads), Tolerance())
        with without_side_effects(call.tensors):
            outputs = fit.run(kernel, copies := copies_of(call.tensors))
            if not all(map(same_bits, copies, call.tensors)):
                raise Misfit("the kernel changes its input, which the model may need again")
            found = disagreement(outputs, tensors_of(call.run(copies)), copies, fit.has_products, stated)
        if found and target not in self._differing:
            self._differing.add(target)
            shapes = ", ".join(str(list(tensor.shape)) for tensor in call.passed)
            warnings.warn(
                f"{kernel.name} differs from torch's {target.label} on the model's own {shapes}: {found.wrong:,} of "
                f"{found.count:,} values are outside the tolerance. Check it at that size with %bench.",
                stacklevel=1,
            )
        return fit


# Gradients are torch's own: the backward pass runs the original call again, and differentiates that.

Forward = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


def _with_gradients(forward: Forward, call: ModelCall) -> Sequence[torch.Tensor]:
    if is_below_autograd() or not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in call.tensors):
        return forward(call.tensors)
    outputs: Sequence[torch.Tensor] = _Recomputed.apply(forward, call, *call.tensors)
    return outputs


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, call: ModelCall, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        place = tensors[0].device.type
        ctx.autocast = place, torch.get_autocast_dtype(place), torch.is_autocast_enabled(place)
        ctx.run = call.without_tensors().run
        ctx.save_for_backward(*tensors)
        outputs = tuple(output.detach() for output in forward(tensors))  # autograd forbids changing a view made in here
        ctx.mark_non_differentiable(*(output for output in outputs if not output.is_floating_point()))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with not_intercepted():
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]  # a tensor may be passed twice
                pairs = zip(tensors_of(ctx.run(inputs)), gradients, strict=True)
            outputs, weights = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            found = iter(
                torch.autograd.grad(outputs, wanted, weights, create_graph=torch.is_grad_enabled(), allow_unused=True)
            )
        return None, None, *(next(found) if tensor.requires_grad else None for tensor in inputs)


# The view.


def substitution_page(calls: Substitution) -> Iterator[Block]:
    rows = [
        [
            Words(label),
            Words(kernel),
            Words(f"{calls.hits[label]:,}", Tone.GOOD if calls.hits[label] else Tone.BAD),
            Words(f"{calls.fallbacks[label]:,}", Tone.UNSURE if calls.fallbacks[label] else Tone.PLAIN),
        ]
        for label, kernel in calls._kernels.items()
    ]
    yield Table(["in place of", "kernel", "hits", "fallbacks"], rows, numbers_from=2)
    for label in calls.fallbacks:
        yield from (note(f"{label} fell back: {reason}.") for reason in calls.reasons[label])


VIEWS[Substitution] = View(substitution_page)
