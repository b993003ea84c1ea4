"""Handing each call of some targets to a handler, at whichever level of torch shows it whole.

Composite operators, such as `linear`, are whole only as Python functions, above autograd. All others are taken at the
dispatcher, below autograd, which also shows the backward pass and the inside of a transformer's fast path.
"""

import functools
import inspect
import keyword
import re
import threading
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ... import compat
from ...analysis.cost.operators import LeafWatcher
from ...check.compare import Comparison, allowance, compare
from ...compat import Overload, OverloadPacket, schema_of, tree_flatten, tree_map_only, tree_unflatten
from ...errors import BadInput, plural, quoted
from ...lang.source import as_identifier, unused_name
from ...spec.workload import Tolerance
from ...tensors import tensors_of
from ..profile.result import Hotspot, Hotspots

_NOT_STATED = Tolerance()
_PLAIN = (int, float, str, type(None), type(...), slice, torch.dtype, torch.device, torch.layout, torch.memory_format)
_NOTHING = torch.empty(0)
_CLEARER = {"self": "x", "input": "x"}


# One call, and comparing two results of it.


class ModelCall:
    """A call of a function, operator or module. `tensors` are the arguments', followed by the module's own."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, tuple(args), dict(kwargs)
        self.leaves, self._tree = tree_flatten((self.args, self.kwargs))
        self.state = _state(function) if isinstance(function, torch.nn.Module) else {}
        self.passed = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.tensors = [*self.passed, *self.state.values()]

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        supply = iter(tensors)
        leaves = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = tree_unflatten(leaves, self._tree)
        if not isinstance(self.function, torch.nn.Module):
            return self.function(*args, **kwargs)
        # Not `functional_call`, which would run the module's hooks a second time.
        with compat.with_module_state(self.function, dict(zip(self.state, supply, strict=True))):
            return self.function.forward(*args, **kwargs)

    def without_tensors(self) -> "ModelCall":
        """A copy that keeps none of the passed tensors alive."""
        return ModelCall(self.function, *tree_map_only(torch.Tensor, lambda _: _NOTHING, (self.args, self.kwargs)))

    @property
    def kind(self) -> Hashable:
        """Equal for calls that differ only in their tensors' values."""
        autocast = [torch.get_autocast_dtype(place) for place in ("cpu", "cuda") if torch.is_autocast_enabled(place)]
        settings = [value for module in self.modules for value in vars(module).values() if _is_setting(value)]
        leaves = map(_kind, [*self.leaves, *self.state.values(), *settings])
        return self.function, self.has_inner_hooks, len(self.args), *self.kwargs, *autocast, *leaves

    @property
    def modules(self) -> list[torch.nn.Module]:
        return list(self.function.modules()) if isinstance(self.function, torch.nn.Module) else []

    @property
    def has_inner_hooks(self) -> bool:
        return any(map(compat.has_hooks, self.modules[1:]))

    @property
    def arguments(self) -> dict[str, Any]:
        """By the parameters' names, as far as torch tells them."""
        names = _parameters(self.function.forward if isinstance(self.function, torch.nn.Module) else self.function)
        return {names[at] if at < len(names) else f"x{at}": value for at, value in enumerate(self.args)} | self.kwargs

    @functools.cached_property
    def tensor_names(self) -> list[str]:
        owners = [name for name, value in self.arguments.items() for _ in tensors_of(value)]
        names: list[str] = []
        for owner in [*owners, *self.state]:
            names.append(input_name(owner, names))
        return names

    def unsupported_argument(self) -> str | None:
        """What keeps it from being described by a definition, if anything."""
        for leaf in [*self.leaves, *self.state.values()]:
            if isinstance(leaf, torch.Tensor):
                if not _is_plain(leaf):
                    return "it has a tensor that is nested, sparse, on the meta device, a subclass or torch.func's"
            elif not _is_setting(leaf):
                return f"it takes a {type(leaf).__name__}"
        return None


def disagreement(
    got: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    has_products: bool,
    stated: Tolerance = _NOT_STATED,
) -> Comparison | None:
    """The comparison of the first output outside `%bench`'s tolerance, if any. The shapes must be equal."""
    dtypes = [tensor.dtype for tensor in inputs]
    for ours, theirs in zip(got, expected, strict=True):
        result = compare(ours.detach(), theirs.detach(), allowance(theirs.detach(), dtypes, stated, has_products))
        if not result.passed:
            return result
    return None


def with_tensors(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return tensors[0]
    supply, (leaves, tree) = iter(tensors), tree_flatten(value)
    return tree_unflatten([next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], tree)


def input_name(wanted: str, taken: Sequence[str]) -> str:
    """Lower case, as axes are capitals."""
    name = as_identifier(_CLEARER.get(wanted, wanted)).lower()
    return unused_name(
        name, lambda candidate: candidate in (*taken, "torch", "run", "out") or keyword.iskeyword(candidate)
    )


def _state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    attributes = {
        f"{path}.{name}".removeprefix("."): value
        for path, inner in module.named_modules()
        for name, value in vars(inner).items()
        if isinstance(value, torch.Tensor)
    }
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return parameters | dict(module.named_buffers(remove_duplicate=False)) | attributes


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    is_wrapped = compat.is_functorch_wrapped(tensor)
    return is_dense and not is_wrapped and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _is_setting(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (type(value) in (tuple, list) and all(map(_is_setting, value)))


def _kind(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        return (leaf.dtype, leaf.shape, leaf.stride(), leaf.device) if _is_plain(leaf) else type(leaf)
    return repr(leaf) if _is_setting(leaf) else type(leaf)


def _parameters(function: Any) -> list[str]:
    if isinstance(function, Overload):
        return [argument.name for argument in schema_of(function).arguments]
    if not inspect.isroutine(function) or inspect.isfunction(function) or inspect.ismethod(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
    # Built-in functions have no signature, but the operator of the same name has.
    packet = getattr(torch.ops.aten, function.__name__.strip("_"), None)
    return _parameters(getattr(packet, min(packet.overloads(), key=lambda name: name != "default"))) if packet else []


# Targets: the operator or module that the user names.

_COMPOSITE = "CompositeImplicitAutograd"
# Operators of one device, or with outputs for the backward pass, and the public function that calls them.
_PUBLIC = {
    r"_scaled_dot_product_\w*attention(_for_cpu|_overrideable)?": "scaled_dot_product_attention",
    r"(_native|native|cudnn)_batch_norm(_legit_no_training)?": "batch_norm",
    r"_fused_rms_norm": "rms_norm",
}


@dataclass(frozen=True)
class Target:
    label: str
    operator: str | None = None
    """As `plain_name` gives it."""
    module: torch.nn.Module | type[torch.nn.Module] | None = None
    is_above_autograd: bool = False
    """Whether it is to be taken as a function, so that a kernel's own backward counts."""

    @cached_property
    def is_composite(self) -> bool:
        """Whether torch takes it apart before its dispatcher, so that only its Python function shows it whole."""
        if self.operator is None or "." in self.operator:
            return False
        return self.is_above_autograd or not any(
            _is_leaf(f"aten::{name}") for name in (self.operator, f"_{self.operator}")
        )


def target_of(given: Any) -> Target:
    if isinstance(given, torch.nn.Module):
        return Target(type(given).__name__, module=given)
    if isinstance(given, type) and issubclass(given, torch.nn.Module):
        return Target(given.__name__, module=given)
    if isinstance(given, Hotspots):
        raise BadInput(f"This is a profile of {plural(len(given), 'row')}. Pick one, as in profile[0].")
    if isinstance(given, Hotspot):
        given = next((name for pattern, name in _PUBLIC.items() if re.fullmatch(pattern, given.op)), given.op)
    elif isinstance(given, Overload | OverloadPacket):
        given = str(getattr(given, "overloadpacket", given))
    elif callable(given) and given in torch.overrides.get_testing_overrides():
        given = given.__name__
    if not isinstance(given, str):
        raise BadInput(f"Name an operator, or give a module, a module's class or a hotspots row, not {quoted(given)}.")
    name = plain_name(given)
    known = {plain_name(qualified.partition(".")[0]) for qualified in compat.operator_names()}
    known |= {plain_name(attribute) for attribute, value in vars(F).items() if attribute.islower() and callable(value)}
    if name not in known:
        ending = sorted((other for other in known if other in vars(F) and other.endswith(f"_{name}")), key=len)
        message = f"torch has no operator {given!r}."
        if guesses := ending or get_close_matches(name.lower(), known, n=1):
            message += f" Did you mean {guesses[0]}?"
        if given[:1].isupper():
            message += " For a module, give the class itself, without quotes."
        raise BadInput(message)
    return Target(given, operator=name)


def never_called(target: Target, seen: Iterable[str]) -> str:
    """A sentence on a target that did not run, with what ran in its place."""
    if target.operator is None:
        return f"No such {target.label} was called."
    names = sorted({plain_name(name) for name in seen})
    if target.operator in ("softmax", "bmm", "matmul") and any("scaled_dot_product" in name for name in names):
        return (
            f"{target.label} was not called, but is part of scaled_dot_product_attention, which was. Name that, or "
            "have torch take it apart: `with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):`."
        )
    alike = [name for name in names if target.operator in name] or get_close_matches(target.operator, names)
    hint = f"These were: {', '.join(alike[:5])}." if alike else "%%hotspots lists the operators that are."
    return f"{target.label} was not called. {hint}"


@functools.cache
def plain_name(name: str) -> str:
    """One name for `torch.layer_norm`, `aten::native_layer_norm` and the like, and for an in-place variant."""
    for prefix in ("torch.", "ops.", "nn.functional.", "F.", "Tensor.", "aten::", "aten."):
        name = name.removeprefix(prefix)
    return name.replace("::", ".").strip("_").removeprefix("native_")


def _is_leaf(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
    overloads = [f"{name}.{overload}".removesuffix(".default") for overload in packet.overloads()] if packet else []
    dispatched = filter(compat.has_kernel, overloads)
    functional = [overload for overload in dispatched if not overload.endswith("out")]
    return any(not compat.has_kernel_for(overload, _COMPOSITE) for overload in functional)


# Intercepting the calls of some targets.

Handler = Callable[[Target, ModelCall], Any]
"""Gives the call's result, or NotImplemented to let torch go on."""

# Checkpointing runs a forward pass again inside the backward pass, and it must be the same one.
_CALLING_OTHERS = (F.multi_head_attention_forward, torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class _Local(threading.local):
    is_suspended = False


_local = _Local()


@contextmanager
def not_intercepted() -> Iterator[None]:
    """What runs in here is not intercepted."""
    was, _local.is_suspended = _local.is_suspended, True
    try:
        yield
    finally:
        _local.is_suspended = was


class Interceptor:
    def __init__(
        self, targets: Sequence[Target], handler: Handler, handled: Counter[str], declined: Counter[str]
    ) -> None:
        """The calls are counted under their targets' labels."""
        self._targets, self._handler, self._handled, self._declined = targets, handler, handled, declined
        self._operators = {target.operator: target for target in targets if target.operator}
        self._inside: set[Target] = set()
        self.seen: set[str] = set()
        """The names of all operators that ran."""

    @contextmanager
    def active(self) -> Iterator[None]:
        modules = [target for target in self._targets if target.module is not None]
        with ExitStack() as stack:
            stack.enter_context(compat.without_compiler())  # it would compile the interception itself
            # A function mode also turns off the transformer's fast path, which calls no submodule and no function.
            if modules or any(target.is_composite for target in self._targets):
                stack.enter_context(_Functions(self))
            if self._operators:
                stack.enter_context(_Operators(self))
            for target in sorted(modules, key=lambda target: not isinstance(target.module, type)):
                stack.enter_context(self._in_place_of_forward(target))
            yield

    def target_named(self, name: str) -> Target | None:
        return None if _local.is_suspended else self._operators.get(plain_name(name))

    def offer(
        self, target: Target, call: ModelCall, run_in_torch: Callable[[], Any], finish: Callable[[Any], Any]
    ) -> Any:
        """A call that is declined as a function and comes again as an operator counts once."""
        with not_intercepted():
            result = self._handler(target, call)
            if result is not NotImplemented:
                self._handled[target.label] += 1
                return finish(result)
        if target in self._inside:
            return run_in_torch()
        before = self._handled[target.label]
        self._inside.add(target)
        try:
            return run_in_torch()
        finally:
            self._inside.discard(target)
            if self._handled[target.label] == before:
                self._declined[target.label] += 1

    @contextmanager
    def _in_place_of_forward(self, target: Target) -> Iterator[None]:
        """Patches the class even for one module: a deep copy would keep an instance's patch for good."""
        owner: Any = target.module if isinstance(target.module, type) else type(target.module)
        had, plain, thread = vars(owner).get("forward"), owner.forward, threading.get_ident()

        @functools.wraps(plain)
        def forward(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            run_in_torch = functools.partial(plain, module, *args, **kwargs)
            is_ours = threading.get_ident() == thread or compat.is_in_backward()
            if _local.is_suspended or not is_ours or target.module not in (module, owner):
                return run_in_torch()
            return self.offer(target, ModelCall(module, args, kwargs), run_in_torch, _identity)

        owner.forward = forward
        try:
            yield
        finally:
            if had is None:
                del owner.forward
            else:
                owner.forward = had


class _Functions(TorchFunctionMode):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self._interceptor = interceptor

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        run_in_torch = functools.partial(func, *args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if not _local.is_suspended:
            self._interceptor.seen.add(name)
        if func in _CALLING_OTHERS and set(kinds) <= {torch.Tensor, torch.nn.Parameter}:
            with self:
                return _without_override_check(func)(*args, **(kwargs or {}))
        target = self._interceptor.target_named(name)
        if target is None or not target.is_composite:
            return run_in_torch()
        return self._interceptor.offer(target, ModelCall(func, args, kwargs or {}), run_in_torch, _identity)


class _Operators(LeafWatcher):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self._interceptor = interceptor

    def run_leaf(self, operator: Any, args: Any, kwargs: Any) -> Any:
        run_in_torch, name = functools.partial(operator, *args, **kwargs), schema_of(operator).name
        if not _local.is_suspended:
            self._interceptor.seen.add(plain_name(name))
        if target := self._interceptor.target_named(name):
            call, finish = _without_writes(operator, args, kwargs)
            return self._interceptor.offer(target, call, run_in_torch, finish)
        if name == "aten::_safe_softmax":  # a softmax, after which rows that are all masked are zeroed
            with self:
                return compat.call_kernel(operator, "CompositeExplicitAutograd", args, kwargs)
        return run_in_torch()


def _without_writes(operator: Any, args: Any, kwargs: Any) -> tuple[ModelCall, Callable[[Any], Any]]:
    """For an in-place or an `out=` variant: the call that returns its result, and what then stores that."""
    schema = schema_of(operator)
    outs = [argument.name for argument in schema.arguments if argument.is_out]
    twin = _functional_twin(operator) if schema.is_mutable else None
    if twin is None:
        return ModelCall(operator, args, kwargs), _identity
    written = [kwargs[name] for name in outs] or [args[0]]

    def store(result: Any) -> Any:
        for place, value in zip(tensors_of(written), tensors_of(result), strict=True):
            (place if place.shape == value.shape else place.resize_(value.shape)).copy_(value)
        return None if not schema.returns else written[0] if len(written) == 1 else tuple(written)

    return ModelCall(twin, args, {name: value for name, value in kwargs.items() if name not in outs}), store


@functools.cache
def _functional_twin(operator: Any) -> Any:
    def parameters(overload: Any) -> list[tuple[str, str]]:
        return [
            (argument.name, str(argument.type)) for argument in schema_of(overload).arguments if not argument.is_out
        ]

    namespace, _, name = schema_of(operator).name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name.removesuffix("_"), None)
    overloads = (getattr(packet, name) for name in (packet.overloads() if packet else ()))
    return next(
        (
            overload
            for overload in overloads
            if not schema_of(overload).is_mutable and parameters(overload) == parameters(operator)
        ),
        None,
    )


@functools.cache
def _without_override_check(function: Any) -> Callable[..., Any]:
    """A copy that does not hand itself to the mode again, so that the mode sees the functions that it calls."""
    scope = function.__globals__ | dict.fromkeys(["has_torch_function", "has_torch_function_unary"], lambda _: False)
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _identity(result: Any) -> Any:
    return result
