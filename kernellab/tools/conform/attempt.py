"""In the kernel's worker: one kernel on one case. What the kernel raises is for the worker to report.

First come the parts: binding a sample to a definition, calling a plain function, comparing with torch, and calling a
Kernel. `attempt`, at the end, puts them together.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ... import lang
from ...check.compare import RELATIVE
from ...check.guards import PoisonedAllocations
from ...cuda.backend import Observations
from ...device.memory import named_outputs
from ...errors import BadInput, StrayWrite, plural, quoted
from ...lang.base import Built
from ...lang.failures import describe as describe_error
from ...lang.failures import refuses_training
from ...lang.kernel import Kernel
from ...lang.python import import_sources, reference_solution
from ...spec.base import Shape, is_float
from ...spec.definition import Definition, TensorSpec, check_constraints
from ...spec.expressions import parse_expression
from ...spec.solution import SourceFile
from ...spec.trace import Finding
from ...tensors import describe, dtype_name, has_own_backward, may_have_backward, tensors_of, torch_dtype
from ...worker.harness import Harness
from ...worker.messages import Role, Stage
from .cases import Case, NotTaken, gradients_of, is_default, leaves, require_gradients, save
from .result import Verdict

# A sample's arguments as a definition's inputs.


@dataclass
class _InputBinding:
    inputs: dict[str, Any]
    """In the definition's order. Tensors are views, of the definition's ranks."""
    shapes: list[Shape]
    """Those of the tensors, as the sample has them."""
    left_over: list[str]
    """The arguments that the kernel is not told."""
    is_guessed: bool
    """Whether a number was matched by its position, or taken from the definition's default, and not by its name."""

    @property
    def is_reshaped(self) -> bool:
        return self.shapes != [tensor.shape for tensor in tensors_of(self.inputs)]

    def stands_for(self, shape: Shape, sampled: Shape) -> bool:
        """Whether an output's `shape` is `sampled`, once the leading dimensions are as the first tensor had them."""
        if tuple(shape) == tuple(sampled) or not self.shapes:
            return tuple(shape) == tuple(sampled)
        before, after = self.shapes[0], tensors_of(self.inputs)[0].shape
        kept = len(before) if len(before) <= len(after) else len(after) - 1
        lead, head = before[: len(before) - kept], after[: len(after) - kept]
        return tuple(shape[: len(head)]) == head and (*lead, *shape[len(head) :]) == tuple(sampled)


def _bind(definition: Definition, case: Case, args: list[Any], kwargs: Mapping[str, Any]) -> _InputBinding:
    """By name where the names are torch's. Other tensors, and other positional numbers, go in order."""
    specs, free = definition.inputs, _spread(dict(zip(case.names, args, strict=True)) | dict(kwargs))
    values = {name: free.pop(name) for name, spec in specs.items() if name in free and _suits(free[name], spec)}
    is_guessed = False
    for name, spec in specs.items():
        if name in values:
            continue
        is_tensor = spec.shape is not None
        others = (key for key in free if key not in specs and (is_tensor or key not in kwargs))
        if name not in free and _suits(case.defaults.get(name), spec):
            values[name] = case.defaults[name]
        elif (key := next((key for key in others if _suits(free[key], spec)), None)) is not None:
            values[name], is_guessed = free.pop(key), is_guessed or not is_tensor
        elif spec.default is not None:
            values[name], is_guessed = spec.default, True
        else:
            raise NotTaken(f"no {'tensor' if is_tensor else spec.dtype} for {name}")
    inputs = {name: _as_declared(name, values[name], spec) for name, spec in specs.items()}
    shapes = [tuple(tensor.shape) for tensor in tensors_of([values[name] for name in specs])]
    left_over = [name for name, value in free.items() if not is_default(name, value, case.defaults)]
    return _InputBinding(inputs, shapes, left_over, is_guessed)


def _spread(named: Mapping[str, Any]) -> dict[str, Any]:
    """A definition has no lists, so the tensors of one, as for `cat`, are arguments of their own."""
    spread: dict[str, Any] = {}
    for name, value in named.items():
        inside = tensors_of(value) if isinstance(value, tuple | list) else []
        spread |= {f"{name}[{at}]": tensor for at, tensor in enumerate(inside)} or {name: value}
    return spread


def _suits(value: Any, spec: TensorSpec) -> bool:
    if spec.shape is not None:
        return isinstance(value, torch.Tensor)
    if spec.dtype == "bool" or isinstance(value, bool):
        return spec.dtype == "bool" and isinstance(value, bool)
    return isinstance(value, int) or (isinstance(value, float) and is_float(spec.dtype))


def _as_declared(name: str, value: Any, spec: TensorSpec) -> Any:
    if spec.shape is None:
        return float(value) if is_float(spec.dtype) else value
    if dtype_name(value.dtype) != spec.dtype or value.layout != torch.strided:
        raise NotTaken(f"{name} is not a dense {spec.dtype} tensor")
    rank, shape = len(spec.shape), tuple(value.shape)
    if rank == len(shape):
        return value
    merged = len(shape) - rank + 1
    try:  # only ever a view: a copy would hide the strides
        if rank > len(shape):
            return value[(None,) * (rank - len(shape))]
        return value.view((math.prod(shape[:merged]), *shape[merged:]) if rank else ())
    except RuntimeError:
        raise NotTaken(f"{name} cannot be viewed as [{', '.join(spec.shape)}]") from None


# A sample as a call of a plain function.

_TENSOR_ANNOTATIONS = (torch.Tensor, "torch.Tensor", "Tensor")


@dataclass
class _SampleCall:
    run: Callable[[], Any]
    inputs: list[Any]
    kwargs: dict[str, Any]
    expected: list[Any]
    """In the shapes that this call should give."""


def _function_call(function: Callable[..., Any], case: Case, args: list[Any], kwargs: dict[str, Any]) -> _SampleCall:
    try:
        signature = inspect.signature(function)
    except (ValueError, TypeError):
        return _SampleCall(lambda: _call_built_in(function, args, kwargs), args, kwargs, case.expected)
    args, kwargs = _fitted(signature, case, list(args), dict(kwargs))
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        if isinstance(value, int | float | complex) and signature.parameters[name].annotation in _TENSOR_ANNOTATIONS:
            raise NotTaken(f"a number for {name}, which is annotated as a tensor")
    return _SampleCall(lambda: function(*args, **kwargs), args, kwargs, case.expected)


def _call_built_in(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """It has no signature to read, and says itself what it takes."""
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        raise NotTaken(f"arguments that it refuses: {str(error).partition(chr(10))[0]:.100}") from None


def _fitted(
    signature: inspect.Signature, case: Case, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """An argument at torch's default may be left out, and one that the sample leaves out has torch's default."""
    parameters = signature.parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        room = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        kwargs = dict(zip(case.names[room:], args[room:], strict=True)) | kwargs
        args = args[:room]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        unknown = [name for name in kwargs if name not in parameters]
        if needed := [name for name in unknown if not is_default(name, kwargs[name], case.defaults)]:
            raise NotTaken(f"it has no parameter {', '.join(needed)}")
        kwargs = {name: value for name, value in kwargs.items() if name not in unknown}
    try:
        given = signature.bind_partial(*args, **kwargs).arguments
        required = [
            name for name, parameter in parameters.items() if parameter.default is parameter.empty and name not in given
        ]
        kwargs |= {name: case.defaults[name] for name in required if name in case.defaults}
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise NotTaken(f"its signature does not fit: {error}") from None
    return args, kwargs


# Comparing with torch, element by element. `check` scales its absolute tolerance to the whole output and lets a few
# elements miss. That would not do here: a sample may hold both 1e20 and 0.001, and one wrong element is a failure.

WRONG_DTYPE = "has the dtype"
_ABSOLUTE_SHARE = 0.1


@dataclass(frozen=True)
class Closeness:
    opinfo_tolerance: tuple[float, float]
    is_elementwise: bool
    atol: float | None
    rtol: float | None

    def difference(self, got: Sequence[Any], expected: Sequence[Any], noun: str = "output") -> str | None:
        """The first difference in words, or None if all is within the tolerance."""
        if len(got) != len(expected):
            return f"It gives {plural(len(got), noun)}, and torch {len(expected)}."
        for at, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
            if fault := self._fault(ours, theirs):
                return f"{f'The {noun}' if len(got) == 1 else f'{noun.capitalize()} {at}'} {fault}."
        return None

    def _fault(self, got: Any, expected: Any) -> str | None:
        if isinstance(got, int | float | complex) and isinstance(expected, torch.Tensor | int | float | complex):
            expected = torch.as_tensor(expected)
            got = torch.as_tensor(got, dtype=torch.result_type(expected, got))
        if not (isinstance(got, torch.Tensor) and isinstance(expected, torch.Tensor)):
            is_same = type(got) is type(expected) and got == expected
            return None if is_same else f"is {_text(got)}, where torch gives {_text(expected)}"
        if got.dtype != expected.dtype:
            return f"{WRONG_DTYPE} {dtype_name(got.dtype)}, where torch gives {dtype_name(expected.dtype)}"
        if got.shape != expected.shape:
            return f"has the shape {list(got.shape)}, where torch gives {list(expected.shape)}"
        got, expected = got.detach().cpu().to_dense(), expected.to_dense()
        if expected.is_floating_point() or expected.is_complex():
            if are_identical(got, expected):
                return None
            dtype, got, expected = expected.dtype.to_real(), _widened(got), _widened(expected)
            atol, rtol = self._tolerance(dtype, expected)
            wrong = ~torch.isclose(got, expected, rtol, atol, equal_nan=True)
            allowed = f" (atol {atol:.2g}, rtol {rtol:.2g})"
        else:
            wrong, allowed = got != expected, ""
        if not (count := int(wrong.sum())):
            return None
        place = tuple(int(index) for index in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
        first = f"{_text(got[place].item())}, where torch gives {_text(expected[place].item())}"
        return f"is wrong in {count:,} of {plural(wrong.numel(), 'element')}{allowed}. At {list(place)} it is {first}"

    def _tolerance(self, dtype: torch.dtype, expected: torch.Tensor) -> tuple[float, float]:
        rtol = RELATIVE.get(dtype) or torch.finfo(dtype).eps
        atol = _ABSOLUTE_SHARE * rtol
        if not self.is_elementwise and len(finite := expected[expected.isfinite()].abs()):
            atol *= max(1.0, float(finite.median()))  # terms of the usual size may have cancelled
        return (
            max(atol, self.opinfo_tolerance[0]) if self.atol is None else self.atol,
            max(rtol, self.opinfo_tolerance[1]) if self.rtol is None else self.rtol,
        )


def are_identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    """NaNs are equal to one another."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    first, second = first.detach().cpu().to_dense(), second.detach().cpu().to_dense()
    if first.dtype == torch.complex32:
        first, second = _widened(first), _widened(second)
    return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return describe(value)
    return f"{value:.7g}" if isinstance(value, float | complex) else quoted(value)


# A sample as a call of a Kernel.


class _FittedKernel:
    """Raises NotTaken for a sample that the Kernel's definition does not cover."""

    def __init__(self, kernel: Kernel, harness: Harness, owner: str) -> None:
        self._kernel, self._harness, self._owner = kernel, harness, owner
        self._definition, self._place = kernel.problem.definition, harness.device.torch_device
        self._builds = {repr({}): lang.build(kernel.solution, self._definition, harness.device)}

    def call(self, case: Case, args: list[Any], kwargs: dict[str, Any], closeness: Closeness) -> _SampleCall:
        dtypes = self._dtypes(tensors_of([args, kwargs]))
        self._definition = definition = self._kernel.problem.definition.typed(dtypes)
        place = self._place
        binding = _bind(definition, case, args, kwargs)
        answers = self._answers(case)
        axes = self._axes(binding, answers)
        shapes = [spec.resolve_shape(axes) or () for spec in definition.outputs.values()]
        keeps_meaning = not binding.is_reshaped or (case.is_elementwise and len(set(binding.shapes)) == 1)
        # A definition may be the operator with another value of an option than the default, as a tanh GELU is.
        options = {name for name, value in case.defaults.items() if value is not None and name != "inplace"}
        is_whole = keeps_meaning and not (binding.left_over or binding.is_guessed or options - binding.inputs.keys())
        if not (is_whole and all(map(binding.stands_for, shapes, (answer.shape for answer in answers)))):
            shapes = self._ask_reference(Case.load(case.ordinary) if case.ordinary else case, closeness)
        with self._harness.turn_of(Role.KERNEL, self._owner, Stage.COMPILING):
            if repr(dtypes) not in self._builds:
                self._builds[repr(dtypes)] = lang.build(self._kernel.solution, definition, self._harness.device)
            built = self._builds[repr(dtypes)].at(axes)

        def run() -> list[torch.Tensor]:
            layouts = zip(shapes, answers, strict=True) if built.takes_outputs else ()
            # Made by `empty`, so that they get guard bands.
            passed = [torch.empty(shape, dtype=like.dtype, device=place).zero_() for shape, like in layouts]
            returned = built.function(*binding.inputs.values(), *passed)
            return list(named_outputs(definition, passed if built.takes_outputs else returned, place).values())

        expected = [answer.reshape(shape) for answer, shape in zip(answers, shapes, strict=True)]
        return _SampleCall(run, list(binding.inputs.values()), {}, expected)

    def _dtypes(self, tensors: list[torch.Tensor]) -> dict[str, str]:
        try:
            specs = self._kernel.problem.definition.inputs
            names = [name for name, spec in specs.items() if spec.shape is not None]
            return self._kernel._read_dtypes(dict.fromkeys(specs) | dict(zip(names, tensors, strict=False)))
        except BadInput:
            raise NotTaken("a dtype that its problem does not have") from None

    def _answers(self, case: Case) -> list[torch.Tensor]:
        declared = [torch_dtype(spec.dtype) for spec in self._definition.outputs.values()]
        answers = [torch.as_tensor(value) for value in case.expected if isinstance(value, torch.Tensor | int | float)]
        if declared != [value.dtype for value in answers]:
            ours, theirs = (", ".join(map(dtype_name, some)) for some in (declared, [a.dtype for a in answers]))
            raise NotTaken(f"torch gives {theirs or 'no tensor'}, and its definition {ours or 'no output'}")
        return answers

    def _axes(self, binding: _InputBinding, answers: list[torch.Tensor]) -> dict[str, int]:
        definition = self._definition
        told = {axis for spec in definition.inputs.values() for axis in spec.shape or ()}
        of_outputs = {
            axis: size
            for spec, answer in zip(definition.outputs.values(), answers, strict=True)
            for axis, size in zip(reversed(spec.shape or ()), reversed(answer.shape), strict=False)
            if axis in definition.var_axes and axis not in told
        }
        try:
            axes = self._kernel._read_axes(binding.inputs, of_outputs)
        except BadInput:
            declared = (f"{name}[{', '.join(spec.shape)}]" for name, spec in definition.inputs.items() if spec.shape)
            raise NotTaken(f"shapes that do not fit {', '.join(declared)}") from None
        try:
            check_constraints(definition, axes, binding.inputs)
        except BadInput:
            raise NotTaken("a constraint of its definition does not hold") from None
        _require_ranges(definition, axes, binding.inputs)
        return axes

    def _ask_reference(self, case: Case, closeness: Closeness) -> list[Shape]:
        """The shapes of the outputs, if the definition's reference agrees with torch on this case.

        That is how a kernel that is not told `dim` gets only the samples that it is meant for. The case has ordinary
        values, so that a reference that goes wrong on extreme ones excuses nothing.
        """
        binding, answers = _bind(self._definition, case, *case.arguments(self._place)), self._answers(case)
        with self._harness.turn_of(Role.REFERENCE, "reference"):
            returned = self._reference.function(*binding.inputs.values())
            outputs = [output.cpu() for output in named_outputs(self._definition, returned, self._place).values()]
        pairs = list(zip(outputs, answers, strict=True))
        fits = all(binding.stands_for(ours.shape, theirs.shape) for ours, theirs in pairs)
        if not fits or closeness.difference([ours.reshape(theirs.shape) for ours, theirs in pairs], answers):
            untold = f", and is not told `{'`, `'.join(binding.left_over)}`" if binding.left_over else ""
            raise NotTaken(f"its definition computes something else{untold}")
        return [tuple(output.shape) for output in outputs]

    @cached_property
    def _reference(self) -> Built:
        return lang.build(reference_solution(self._definition), self._definition, self._harness.device)


def _require_ranges(definition: Definition, axes: Mapping[str, int], inputs: Mapping[str, Any]) -> None:
    for name, spec in definition.inputs.items():
        if spec.range:
            low, end = (parse_expression(bound).value(axes) for bound in spec.range)
            values = torch.as_tensor(inputs[name]).double()
            if not ((values >= low) & (values < end)).all():
                raise NotTaken(f"{name} is not in {spec.range[0]}..{spec.range[1]}")


# One attempt.

Judgement = tuple[Verdict, str, list[Finding]]
"""A sample's verdict, its reason, and any warnings."""


def attempt(
    harness: Harness, text: str, is_kernel: bool, path: str, atol: float | None, rtol: float | None, keeps: bool
) -> Judgement:
    """`text` is a Kernel's JSON, or source that binds `run`. With `keeps`, the call goes to PATH.call and PATH.got."""
    subject = harness.load(Role.KERNEL, text, lambda: _build(harness, text, is_kernel))
    case, place = Case.load(path), harness.device.torch_device
    closeness = Closeness(case.opinfo_tolerance, case.is_elementwise, atol, rtol)
    args, kwargs = case.arguments(place)
    try:
        call = _call_of(subject, case, args, kwargs, closeness)
        if keeps:
            save((call.inputs, call.kwargs, call.expected), f"{path}.call")
        with harness.device.observer.observing(Observations()) as seen:
            got = _run(harness, text, call)
    except NotTaken as reason:
        return Verdict.NOT_TAKEN, str(reason), []
    if keeps:
        save([value if isinstance(value, int | float | complex) else _copy(value) for value in got], f"{path}.got")
    fault = closeness.difference(got, call.expected) or _input_fault(case, tensors_of([args, kwargs]), closeness)
    if not fault and case.gradients and may_have_backward(text):
        fault = _gradient_fault(harness, text, subject, case, closeness, seen)
    if not fault and (fatal := seen.take_fatal()):
        fault = fatal.message
    return Verdict.FAILED if fault else Verdict.PASSED, fault or "", seen.findings


def _call_of(subject: Any, case: Case, args: list[Any], kwargs: dict[str, Any], closeness: Closeness) -> _SampleCall:
    if isinstance(subject, _FittedKernel):
        return subject.call(case, args, kwargs, closeness)
    return _function_call(subject, case, args, kwargs)


def _gradient_fault(
    harness: Harness, owner: str, subject: Any, case: Case, closeness: Closeness, seen: Observations
) -> str | None:
    """If it brings a backward of its own."""
    args, kwargs = case.arguments(harness.device.torch_device)
    names = [
        name for name, value in (dict(zip(case.names, args, strict=True)) | kwargs).items() for _ in tensors_of(value)
    ]
    tensors = require_gradients([args, kwargs])
    call = _call_of(subject, case, args, kwargs, closeness)
    with harness.device.observer.observing(seen), harness.turn_of(Role.KERNEL, owner):
        try:
            if not has_own_backward(tensors_of(returned := call.run())):
                return None
            found = gradients_of(returned, tensors)
        except Exception as error:
            if refuses_training(describe_error(error)):
                return None
            raise
    closeness = replace(closeness, is_elementwise=False)  # a broadcast operand's is a sum
    for name, ours, theirs in zip(names, found, case.gradients or (), strict=True):
        if theirs is not None and ours is None and theirs.any():
            return f"The gradient of {name} is missing."
        if theirs is not None and ours is not None:
            # Where torch has no finite derivative, any will do.
            ours = ours.cpu().where(theirs.isfinite(), theirs)
            if fault := closeness.difference([ours], [theirs], f"gradient of {name}"):
                return fault
    return None


def _build(harness: Harness, text: str, is_kernel: bool) -> _FittedKernel | Callable[..., Any]:
    if is_kernel:
        return _FittedKernel(Kernel.from_json(text), harness, text)
    function: Callable[..., Any] = import_sources([SourceFile(path="main.py", content=text)], "main.py").run
    return function


def _run(harness: Harness, owner: str, call: _SampleCall) -> list[Any]:
    with harness.turn_of(Role.KERNEL, owner):
        try:
            with PoisonedAllocations() as allocations:
                returned = call.run()
        except NotImplementedError as error:
            raise NotTaken(f"it raises NotImplementedError: {error!s:.100}".rstrip(": ")) from None
        harness.device.synchronize()
        harness.integrity.verify()
        if returned is NotImplemented:
            raise NotTaken("it returns NotImplemented")
        dense = [tensor for tensor in tensors_of(returned) if tensor.layout == torch.strided]
        names = ["its output"] if len(dense) == 1 else [f"output {at}" for at in range(len(dense))]
        if breach := next(allocations.breaches(dict(zip(names, dense, strict=True))), None):
            raise StrayWrite(breach)
    return list(leaves(returned))


def _input_fault(case: Case, after: list[torch.Tensor], closeness: Closeness) -> str | None:
    if case.updated is not None:
        return closeness.difference(after, case.updated, "updated input")
    is_intact = all(map(are_identical, after, tensors_of(case.arguments())))
    return None if is_intact else "It changes an input, which torch leaves as it is."


def _copy(value: Any) -> torch.Tensor | None:
    return value.detach().as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else None
