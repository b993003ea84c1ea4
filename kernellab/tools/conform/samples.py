"""In the sampling worker: listing OpInfo's operators, and writing down their samples with torch's results."""

import functools
import gc
import inspect
import itertools
import operator
import random
import signal
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from ...compat import EagerMode, operator_infos
from ...errors import quoted
from ...tensors import dtype_name, tensors_of
from ...worker.harness import Harness
from .attempt import are_identical
from .cases import (
    EXTREME,
    Case,
    call_text,
    gradients_of,
    is_default,
    leaves,
    load,
    replaced,
    require_gradients,
    save,
    traits_of,
)
from .result import Sample, Verdict

_IDLE_SECONDS = 300
_FAMILY_OF_CLASS = {
    "UnaryUfuncInfo": "unary",
    "BinaryUfuncInfo": "binary",
    "ReductionOpInfo": "reduction",
    "ShapeFuncInfo": "shape",
}
FAMILIES = tuple(_FAMILY_OF_CLASS.values())
_FORWARD_TESTS = ("test_ref", "test_compare_cpu")
_SEED = 0
_ON_HOST = {"tensor_split": (1,), "narrow": (2,)}
"""By position, the tensors that OpInfo keeps on the CPU for any device. Index tensors may be on either."""

# The operators.


@functools.cache
def _operators() -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # so that the answers do not depend on the number of cores
    op_db = operator_infos()
    gc.freeze()  # or the collection after each call would walk all of it
    # Tests of the jiterator are filed as operators, and have no version for a CPU to compare with.
    return {info.full_name: info for info in op_db if not type(info.op).__module__.startswith("torch.cuda.")}


def _exit_when_idle() -> None:
    """The import takes seconds, so this worker is kept for the next run. Left idle, it ends itself."""
    signal.alarm(_IDLE_SECONDS)


@dataclass(frozen=True)
class Operator:
    name: str
    """With its variant, as in `div.floor_rounding`."""
    function: str
    aliases: list[str]
    family: str | None
    dtypes: list[str]
    """Those that torch supports on a CPU."""
    method: str | None
    """The method of Tensor that takes its samples, where torch has no function of that name."""


def describe_operators(harness: Harness) -> list[Operator]:
    _exit_when_idle()
    return [
        Operator(
            name=name,
            function=info.name,
            aliases=[alias.name for alias in info.aliases or ()],
            family=_family_of(info),
            dtypes=sorted(map(dtype_name, info.supported_dtypes("cpu"))),
            method=_method_for(info),
        )
        for name, info in _operators().items()
    ]


def _family_of(info: Any) -> str | None:
    return _FAMILY_OF_CLASS.get(type(info).__name__)


def _opinfo_tolerance(info: Any, dtype: torch.dtype) -> tuple[float, float]:
    """The widest atol and rtol that torch's own tests of forward values allow this operator, on a CPU or with CUDA."""
    found = [(0.0, 0.0)]
    for entry in info.decorators:
        is_for_values = (getattr(entry, "test_name", None) or _FORWARD_TESTS[0]).startswith(_FORWARD_TESTS)
        if is_for_values and getattr(entry, "device_type", None) in (None, "cpu", "cuda"):
            for decorator in getattr(entry, "decorators", [entry]) if getattr(entry, "active_if", True) else ():
                if (given := getattr(decorator, "d", {}).get(dtype)) is not None:
                    found.append((given.atol, given.rtol) if hasattr(given, "atol") else (given, 0.0))
    return max(atol for atol, _ in found), max(rtol for _, rtol in found)


def _method_for(info: Any) -> str | None:
    return info.name if _function_of(info) is None and hasattr(torch.Tensor, info.name) else None


# A sample's arguments as torch's own function takes them. OpInfo puts a tensor first in every sample, and wraps such
# functions as `where` and `embedding` to restore their order.

Arguments = tuple[list[Any], dict[str, Any]]


class _Reached(Exception):
    pass


class _StoppingAt(TorchFunctionMode):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function
        self.arguments: Arguments | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self._function:
            self.arguments = list(args), dict(kwargs or {})
            raise _Reached
        return func(*args, **(kwargs or {}))


def _function_of(info: Any) -> Callable[..., Any] | None:
    """torch's function of that name. Some operators, like `repeat`, are only methods."""
    with suppress(AttributeError):
        if callable(function := operator.attrgetter(info.name)(torch)):
            return function  # type: ignore[no-any-return]
    return None


def _as_torch_takes(info: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Callable[..., Any], Arguments]:
    """What to call, and with what."""
    function = _function_of(info)
    if function is None or function is info.op:
        return info.op, (args, kwargs)
    mode = _StoppingAt(function)
    with suppress(Exception), mode:
        info.op(*args, **kwargs)
    if mode.arguments is None:
        return info.op, (args, kwargs)
    args, passed = mode.arguments
    with suppress(ValueError, TypeError):  # one written in Python hands on all its defaults
        defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
        passed = {
            name: value for name, value in passed.items() if name in kwargs or not is_default(name, value, defaults)
        }
    return function, (args, passed)


def _parameters_for(
    info: Any, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """The names of the positional arguments, and the plain defaults, of the overload that these arguments fit."""
    for is_exact, signature in itertools.product((True, False), _signatures(info.full_name, function)):
        with suppress(TypeError):
            bound = signature.bind(*args, **kwargs).arguments
            parameters = signature.parameters
            if all(_suits(parameters[name], value, is_exact) for name, value in bound.items()):
                plain = int | float | str | None
                defaults = {
                    name: parameter.default
                    for name, parameter in parameters.items()
                    if isinstance(parameter.default, plain)
                }
                return list(parameters)[: len(args)], defaults
    return ["input", *(f"argument {at + 1}" for at in range(1, len(args)))], {}


def _suits(parameter: inspect.Parameter, value: Any, is_exact: bool) -> bool:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return False
    if parameter.annotation is torch.Tensor:
        return isinstance(value, torch.Tensor) or (not is_exact and isinstance(value, int | float | complex))
    is_number = parameter.annotation in (int, float, bool)
    return not (is_number and isinstance(value, torch.Tensor | tuple | list))


@functools.cache
def _signatures(name: str, function: Any) -> list[inspect.Signature]:
    return list(_find_signatures(_operators()[name], function))


def _find_signatures(info: Any, function: Any) -> Iterator[inspect.Signature]:
    from torch.fx.operator_schemas import get_signature_for_torch_op

    with suppress(ValueError, TypeError):
        yield inspect.signature(function)
    with suppress(Exception):  # some schemas have types that fx cannot name
        yield from get_signature_for_torch_op(getattr(torch.ops.aten, info.aten_name or info.name)) or ()


# Writing the samples down.


class _NoAnswer(Exception):
    pass


class _NoticingDraws(EagerMode):
    """OpInfo fixes the seed of random operators, so running one twice would not tell."""

    has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        self.has_drawn |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def write_samples(harness: Harness, op: str, dtype: str, folder: str, only: int | None = None) -> list[Sample]:
    """Each sample's case is written to FOLDER/INDEX, unless torch has no answer for it."""
    _exit_when_idle()
    info, written = _operators()[op], []
    tolerance = _opinfo_tolerance(info, getattr(torch, dtype))
    for index, sampled in enumerate(_distinct_samples(info, getattr(torch, dtype))):
        if only not in (None, index):
            continue
        function, (args, kwargs) = _as_torch_takes(info, *sampled)
        names, defaults = _parameters_for(info, function, args, kwargs)
        traits = traits_of(dict(zip(names, args, strict=True)) | kwargs, defaults, family := _family_of(info))
        case = Case(f"{folder}/{index}", names, defaults, [], None, family in ("unary", "binary"), tolerance)
        case.on_host = [at for at in _ON_HOST.get(op, ()) if at < len(args) and isinstance(args[at], torch.Tensor)]
        sizes = [tensor.numel() for tensor in tensors_of([args, kwargs])]
        sample = Sample(op, dtype, index, call_text(args, kwargs), traits, max(sizes, default=0))
        try:
            if getattr(info, "has_nondeterministic_output", "empty" in info.name):  # torch 2.11 has no such flag
                raise _NoAnswer("torch's result is not determined")
            if EXTREME in traits:
                case.ordinary = _write_ordinary(function, case, args, kwargs)
            _write(function, case, args, kwargs)
        except _NoAnswer as reason:
            sample.verdict, sample.message = Verdict.NO_ANSWER, str(reason)
        written.append(sample)
    return written


def _distinct_samples(info: Any, dtype: torch.dtype) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    seen = set()
    for sample in _all_samples(info, dtype):
        args, kwargs = replaced(([sample.input, *sample.args], dict(sample.kwargs)), numpy.generic, numpy.generic.item)
        key = call_text(args, kwargs), *map(_checksum, leaves([args, kwargs]))
        if key not in seen:
            seen.add(key)
            yield args, kwargs


def _all_samples(info: Any, dtype: torch.dtype) -> Iterator[Any]:
    """Most operators have no non-contiguous samples, so these are derived, as in torch's own tests."""
    _seed()
    usual = list(info.sample_inputs("cpu", dtype, set_seed=False))
    yield from usual
    if info.reference_inputs_func is not None:
        _seed()
        yield from list(
            info.reference_inputs("cpu", dtype, set_seed=False)
        )  # all at once, before an operator draws random numbers
    for sample in usual:
        if all(tensor.layout == torch.strided for tensor in tensors_of([sample.input, sample.args, sample.kwargs])):
            yield sample.noncontiguous()


def _seed() -> None:
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(_SEED)


def _checksum(value: Any) -> int | str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = value.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _write(function: Any, case: Case, args: list[Any], kwargs: dict[str, Any]) -> None:
    try:
        save((args, kwargs), case.path)
        own_args, own_kwargs = load(case.path)  # the operator may change them, and samples share tensors
    except Exception:
        raise _NoAnswer("an argument is neither a tensor nor plain data") from None
    try:
        with _NoticingDraws() as mode:
            answer = function(*own_args, **own_kwargs)
    except Exception as error:
        raise _NoAnswer(
            f"torch raises {type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.100}"
        ) from None
    if mode.has_drawn:
        raise _NoAnswer("torch's result is random")
    case.expected = [value.detach().clone() if isinstance(value, torch.Tensor) else value for value in leaves(answer)]
    if not all(isinstance(value, torch.Tensor | int | float | complex | None) for value in case.expected):
        raise _NoAnswer(f"torch gives {quoted(answer)}")
    after = tensors_of([own_args, own_kwargs])
    case.updated = None if all(map(are_identical, after, tensors_of([args, kwargs]))) else after
    case.gradients = None
    if case.updated is None and not case.ordinary:  # at extreme values, two right formulas overflow differently
        with suppress(Exception), torch.enable_grad():  # it may have no derivative
            tensors = require_gradients([own_args, own_kwargs])
            case.gradients = gradients_of(function(*own_args, **own_kwargs), tensors)
    case.save()


def _write_ordinary(function: Any, case: Case, args: list[Any], kwargs: dict[str, Any]) -> str | None:
    """Write the case again with values in -4..4, and return its path."""
    generator = torch.Generator().manual_seed(_SEED)

    def with_ordinary_values(tensor: torch.Tensor) -> torch.Tensor:
        values = torch.rand(tensor.shape, generator=generator) * 8 - 4
        return values.to(tensor.dtype) if tensor.is_floating_point() else tensor

    ordinary = replace(case, path=f"{case.path}.ordinary")
    try:
        _write(function, ordinary, *replaced((args, kwargs), torch.Tensor, with_ordinary_values))
    except _NoAnswer:
        return None
    return ordinary.path
