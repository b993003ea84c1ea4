"""Whether a kernel's definition is what a call computes.

Shapes cannot tell: a softmax along another dimension, or a norm with another epsilon, has the same. So the
definition's reference and the call are both run on random values, once for each kind of call, and must agree.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import dropwhile, islice, product
from typing import Any

import torch

from ...analysis.cost.operators import LeafWatcher
from ...check.answer import Spy
from ...check.compare import same_bits
from ...compat import tree_leaves, tree_map_only, without_dispatch_modes
from ...device import open_device
from ...device.memory import named_outputs
from ...errors import BadInput, plural
from ...lang import build
from ...lang.kernel import Kernel
from ...lang.python import reference_solution
from ...spec.base import is_float
from ...spec.definition import CAPTURED, check_constraints
from ...spec.expressions import parse_expression
from ...spec.workload import Tolerance
from ...tensors import describe, tensors_of
from .intercept import ModelCall, disagreement

_MOST_GUESSES = 8
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)
_SMALL, _LARGE, _LARGEST = 1e-3, 100.0, 1e5  # small values show an epsilon, and large ones a clamp
_IN_DOUBLE = Tolerance(max_rtol=5e-5)  # a reference's constants may have few digits
_NARROW = (torch.float16, torch.bfloat16, torch.float32)

_Tensors = list[torch.Tensor]


class Misfit(Exception):
    """Why a call is left to torch."""


class OutOfRange(Misfit):
    """Unlike other reasons, it says nothing of the next call of the same kind."""


# Mapping a call's arguments to the kernel's inputs.


@dataclass(frozen=True)
class InputMapping:
    sources: dict[str, tuple[int, tuple[int, ...]]]
    """For each tensor input, its place among the call's tensors and the shape in which the kernel takes it."""
    scalars: dict[str, Any]
    order: tuple[str, ...]
    axes: dict[str, int] = field(default_factory=dict)

    def inputs(self, tensors: Sequence[torch.Tensor], keeps_graph: bool = False) -> list[Any]:
        tensors = tensors if keeps_graph else [tensor.detach() for tensor in tensors]
        dense = {name: tensors[at].contiguous().view(shape) for name, (at, shape) in self.sources.items()}
        return [dense[name] if name in dense else self.scalars[name] for name in self.order]


def input_mappings(kernel: Kernel, call: ModelCall) -> Iterator[InputMapping]:
    """The mappings that suit the definition's dtypes and shapes, likeliest first. Raises Misfit if none does."""
    definition = kernel.problem.definition
    sources = _sources(kernel, call)
    scalars = [name for name in definition.inputs if name not in sources]
    for values in islice(product(*(_guesses(kernel, name, call) for name in scalars)), _MOST_GUESSES):
        mapping = InputMapping(sources, dict(zip(scalars, values, strict=True)), tuple(definition.inputs))
        meta_inputs = mapping.inputs([torch.empty_like(tensor, device="meta") for tensor in call.tensors])
        try:
            axes = kernel._read_axes(dict(zip(mapping.order, meta_inputs, strict=True)), {})
            check_constraints(definition, axes, mapping.scalars)
        except BadInput as error:
            raise Misfit(str(error).removeprefix(f"{kernel.name}: ")) from None
        yield replace(mapping, axes=axes)


def extremes(call: ModelCall) -> dict[int, tuple[int, int]]:
    """The least and the greatest value of each tensor of integers, by its place."""
    integers = {at: tensor for at, tensor in enumerate(call.tensors) if tensor.dtype in _INTEGERS}
    return {at: (int(tensor.min()), int(tensor.max())) for at, tensor in integers.items() if tensor.numel()}


def require_in_range(kernel: Kernel, mapping: InputMapping, found: Mapping[int, tuple[int, int]]) -> None:
    """A kernel may use integers as indices. A captured problem is exempt: its ranges are only what was seen."""
    definition = kernel.problem.definition
    for name, (at, _) in mapping.sources.items():
        if at in found and (bounds := definition.inputs[name].range) and CAPTURED not in definition.tags:
            low, end = (parse_expression(bound).value(mapping.axes) for bound in bounds)
            if not low <= found[at][0] <= found[at][1] < end:
                raise OutOfRange(f"{name} must be {definition.inputs[name]}, and has values outside that")


def _sources(kernel: Kernel, call: ModelCall) -> dict[str, tuple[int, tuple[int, ...]]]:
    """Match tensors by name, and the rest in order. The comparison shows whether any left over matter."""
    shapes = {name: spec.shape for name, spec in kernel.problem.definition.inputs.items() if spec.shape is not None}
    names = call.tensor_names
    places = {name: names.index(name) for name in shapes if name in names}
    is_by_name = len(places) == len(shapes)
    left = [at for at in range(len(names)) if at not in places.values()]
    places |= zip([name for name in shapes if name not in places], left, strict=False)
    if len(places) < len(shapes) or not (is_by_name or set(range(len(call.passed))) <= set(places.values())):
        has = f"the call has {plural(len(names), 'tensor')} ({', '.join(names)})"
        raise Misfit(f"{has}, and the kernel takes {len(shapes)} ({', '.join(shapes)})")
    return {name: (at, _in_the_form(tuple(call.tensors[at].shape), shapes[name])) for name, at in places.items()}


def _in_the_form(shape: tuple[int, ...], declared: Sequence[str]) -> tuple[int, ...]:
    """Leading dimensions are merged or added, so that a kernel for rows serves a batch of them."""
    free = len(list(dropwhile("1".__eq__, declared)))
    if len(shape) > free > 0:
        merged = len(shape) - free + 1
        shape = (math.prod(shape[:merged]), *shape[merged:])
    return (1,) * (len(declared) - len(shape)) + shape


def _guesses(kernel: Kernel, name: str, call: ModelCall) -> list[Any]:
    spec, arguments = kernel.problem.definition.inputs[name], call.arguments
    kinds = (int, float) if is_float(spec.dtype) else (bool,) if spec.dtype == "bool" else (int,)
    named: list[Any] = [arguments.get(name), getattr(call.function, name, None)]
    own: list[Any] = [spec.default, *(workload.scalars.get(name) for workload in kernel.problem.workloads)]
    attributes = vars(call.function).values() if isinstance(call.function, torch.nn.Module) else ()
    others = sorted([*arguments.values(), *attributes], key=lambda value: type(value) is not kinds[-1])
    guesses = [kinds[-1](value) for value in [*named, *own[:1], *others, *own] if type(value) in kinds]
    if not guesses:
        raise Misfit(f"the call has no value for the kernel's {name}")
    return list(dict.fromkeys(guesses))


# Comparing the kernel's reference with the call.


@dataclass(frozen=True)
class Fit:
    mapping: InputMapping
    result: Any
    """What torch returns, with meta tensors."""
    has_products: bool

    def run(self, kernel: Kernel, given: Sequence[torch.Tensor], keeps_graph: bool = False) -> _Tensors:
        """The outputs get torch's shapes and strides, on which a later `view` may rely."""
        with torch.autocast(given[0].device.type, enabled=False):
            outputs = kernel(*self.mapping.inputs(given, keeps_graph))
        tensors = []
        for output, like in zip(tensors_of(outputs), tensors_of(self.result), strict=True):
            output = output.reshape(like.shape)
            if output.stride() != like.stride():
                output = torch.empty_like(like, device=output.device).copy_(output)
            tensors.append(output)
        return tensors


def find_fit(kernel: Kernel, call: ModelCall) -> Fit:
    """Raises Misfit. It leaves the call's tensors and the random generators as they were."""
    if reason := _obstacle(call):
        raise Misfit(reason)
    with without_side_effects(call.tensors):
        candidates, faults = list(input_mappings(kernel, call)), []
        result = _meta_result(call)
        for mapping in candidates:
            try:
                return Fit(mapping, result, _require_agreement(kernel, call, mapping, tensors_of(result)))
            except Misfit as fault:
                faults.append(fault)
    raise faults[0]


@contextmanager
def without_side_effects(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """What runs in here leaves the random generators and autograd alone, and shows in no profile."""
    gpus = list({tensor.device for tensor in tensors if tensor.is_cuda})
    with without_dispatch_modes(), torch.no_grad(), torch.random.fork_rng(gpus):
        yield


def _obstacle(call: ModelCall) -> str | None:
    places = {tensor.device for tensor in call.tensors}
    if len(places) != 1 or places.pop().type not in ("cpu", "cuda"):
        return "its tensors are not all on the CPU or on one GPU"
    if call.has_inner_hooks:
        return "a module inside it has hooks, which the kernel would skip"
    is_gather = "index" in str(call.function) and all(tensor.dtype != torch.bool for tensor in call.tensors)
    if torch.Tag.dynamic_output_shape in getattr(call.function, "tags", ()) and not is_gather:
        return "the shape of its result depends on the values"
    return None


def _meta_result(call: ModelCall) -> Any:
    copies = copies_of(call.tensors)
    try:
        result = call.run(copies)
    except Exception as error:  # torch raises it again, where the user expects it
        raise Misfit(f"torch raised {type(error).__name__}") from None
    if not all(same_bits(*pair) for pair in zip(copies, call.tensors, strict=True)):
        advice = "; name the operator inside it instead" if call.modules else ""
        raise Misfit(f"the call updates a tensor in place{advice}")
    if other := [leaf for leaf in tree_leaves(result) if not isinstance(leaf, torch.Tensor | None)]:
        raise Misfit(f"the call returns a {type(other[0]).__name__}")
    memory = {copy.untyped_storage().data_ptr() for copy in copies if copy.numel()}
    if any(output.untyped_storage().data_ptr() in memory for output in tensors_of(result)):
        raise Misfit("the call returns its input, or a view of it")
    return tree_map_only(torch.Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), result)


def _require_agreement(kernel: Kernel, call: ModelCall, mapping: InputMapping, outputs: list[torch.Tensor]) -> bool:
    """Returns whether the reference has matrix products."""
    dtypes = kernel._read_dtypes(dict(zip(mapping.order, mapping.inputs(call.tensors), strict=True)))
    definition, device = kernel.problem.definition.typed(dtypes), open_device(str(call.tensors[0].device))
    if len(outputs) != len(definition.outputs):
        raise Misfit(f"the call returns {plural(len(outputs), 'tensor')}, and the kernel {len(definition.outputs)}")
    with device.as_gpu():
        reference = build(reference_solution(definition), definition, device).function
    spy, generator = Spy(), torch.Generator(device.torch_device).manual_seed(0)

    def both(scale: float, dtype: torch.dtype | None) -> tuple[_Tensors, _Tensors, _Tensors]:
        tensors = [_random_like(tensor, scale, dtype, generator) for tensor in call.tensors]
        if scale == _SMALL:  # integers that the kernel does not take must not count
            taken = {at for at, _ in mapping.sources.values()}
            tensors = [
                tensor if at in taken or tensor.is_floating_point() else tensor.zero_()
                for at, tensor in enumerate(tensors)
            ]
        inputs = [value.clone() if isinstance(value, torch.Tensor) else value for value in mapping.inputs(tensors)]
        with device.active(), device.as_gpu(), spy:
            ours = list(named_outputs(definition, reference(*inputs), device.torch_device).values())
        if not all(
            same_bits(*pair) for pair in zip(tensors_of(inputs), tensors_of(mapping.inputs(tensors)), strict=True)
        ):
            raise Misfit("the kernel's definition updates a tensor in place")
        theirs = tensors_of(call.run(tensors))
        for name, our_output, other in zip(definition.outputs, ours, theirs, strict=True):
            if (our_output.dtype, our_output.numel()) != (other.dtype, other.numel()):
                raise Misfit(f"the call returns {describe(other)}, where the kernel's {name} is {describe(our_output)}")
        return (
            [our_output.reshape(other.shape) for our_output, other in zip(ours, theirs, strict=True)],
            theirs,
            tensors,
        )

    try:
        ours, theirs, tensors = both(1.0, None)
    except Misfit:
        raise
    except Exception as error:
        raise Misfit(f"the comparison with the reference raised {type(error).__name__}: {error!s:.200}") from None
    found = disagreement(ours, theirs, tensors, spy.saw_product)
    try:
        for scale in (1.0, _SMALL, _large_scale(call)):
            with _InDouble():
                ours, theirs, _ = both(scale, torch.float64)
            if found := disagreement(ours, theirs, [], False, _IN_DOUBLE):
                break
    except Exception:  # one of the two insists on its dtypes, so the coarser comparison stands
        found = found or disagreement(*both(_SMALL, None), spy.saw_product)
    if found:
        raise Misfit(f"the reference of {definition.name} gives other values than {_describe_call(call)}")
    return spy.saw_product


def _large_scale(call: ModelCall) -> float:
    """A scale at which random values reach the bounds of a clamp."""
    if not any(word in str(call.function).lower() for word in ("clamp", "clip", "hardtanh")):
        return _LARGE
    return max([_LARGE, *(abs(leaf) for leaf in call.leaves if type(leaf) in (int, float) and abs(leaf) < _LARGEST)])


def _describe_call(call: ModelCall) -> str:
    own = {name: getattr(call.function, name, None) for name in getattr(call.function, "__constants__", ())}
    given = (own | call.arguments).items()
    options = ", ".join(f"{name}={value}" for name, value in given if value is not None and not tensors_of(value))
    return f"the call with {options}" if options else "the call"


class _InDouble(LeafWatcher):
    """Turns casts to narrower floats into casts to float64, as rounding is not what is being compared."""

    def run_leaf(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs | ({"dtype": torch.float64} if kwargs.get("dtype") in _NARROW else {}))


def copies_of(tensors: Sequence[torch.Tensor]) -> _Tensors:
    return [_like(tensor, tensor) for tensor in tensors]


def _random_like(
    tensor: torch.Tensor, scale: float, dtype: torch.dtype | None, generator: torch.Generator
) -> torch.Tensor:
    """Integers stay, as they may be indices."""
    if tensor.dtype == torch.bool:
        return _like(tensor, torch.rand(tensor.shape, generator=generator, device=tensor.device) < 0.8)
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return _like(tensor, tensor)
    values = torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=dtype or torch.float32) * scale
    return _like(tensor, values.to(dtype or tensor.dtype))


def _like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A copy of `values`, laid out as `tensor` is."""
    return torch.empty_like(tensor, dtype=values.dtype).copy_(values)
