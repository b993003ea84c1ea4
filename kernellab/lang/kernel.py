"""A Kernel: a solution that can be called like a function. Also `kernel`, `load_kernel` and `definition`."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import hooks
from ..errors import BadInput, CompileError, NoSuchName, choices, quoted
from ..files import StrPath, folder_path, normalize_text, read_json, read_text, require_text_name
from ..hooks import Displayed
from ..spec.annotations import annotated_problem
from ..spec.base import BITS, shape_fits
from ..spec.definition import Definition
from ..spec.problem import RANK, Problem, blaming, local_definition, local_problem, with_full_size
from ..spec.solution import Solution
from ..spec.workload import Axes, Workload
from . import ANY_SUFFIX, build, check, language_for_cell, language_for_file, language_of
from .base import NO_DEFINITION, Built
from .carry.closure import close_over
from .failures import errors_in_users_terms
from .python import calling

if TYPE_CHECKING:
    import torch

    from ..device.base import Device
    from ..device.memory import Layout

Allocate = Callable[[int, "Layout"], "torch.Tensor"]
"""Supplies the output at a position."""
_ReadyCall = Callable[[Iterable[Any], Allocate | None], Any]
"""A kernel that is ready for inputs of certain shapes, dtypes and devices."""
_MOST_READY = 256


class Kernel(Displayed):
    """Call it with the definition's inputs to get the outputs: one tensor, or a tuple of several.

    A call runs in this process, without the protection that `bench` gives against crashes and hangs. Axes are read
    from the inputs' shapes; give any other by keyword. What the source defines is there as attributes.
    """

    def __init__(self, solution: Solution, problem: Problem) -> None:
        self.solution = solution
        self.problem = problem
        self._is_outdated = False
        """Whether its cell has since been run with another text."""
        self._refresh: Callable[[], None] = lambda: None
        """In a notebook, this packages it again if a cell or module that it or its reference uses has changed."""
        self._may_be_stale = False
        """Whether any cell has run since the last refresh."""
        self._loaded: dict[str, tuple[Definition, Built]] = {}
        self._ready: dict[Any, _ReadyCall] = {}
        self._localised: tuple[Problem, Problem] | None = None
        self._ready_for: tuple[Problem | None, Definition | None] = None, None

    @property
    def name(self) -> str:
        return self.solution.name

    @property
    def _is_only_launched_by_hand(self) -> bool:
        return language_of(self.solution).is_launched_only_by_hand(self.solution, self.problem.definition)

    @property
    def _local(self) -> Problem:
        """The problem as one rank sees it, since a direct call of a sharded kernel runs one rank."""
        if not self.problem.definition.mesh:
            return self.problem
        if self._localised is None or self._localised[0] is not self.problem:
            self._localised = self.problem, local_problem(self.problem)
        return self._localised[1]

    def _replace(self, solution: Solution) -> None:
        self.solution, self._loaded, self._ready = solution, {}, {}

    def __reduce__(self) -> tuple[Any, ...]:
        """What has been built cannot be copied, and is built again."""
        return type(self), (self.solution, self.problem)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], allocate: Allocate | None = None) -> Any:
        """Inputs are checked, and axes read, only the first time that they have these shapes, dtypes and devices."""
        if self._may_be_stale:
            self._refresh()
        if self._ready_for[0] is not self.problem or self._ready_for[1] is not self.problem.definition:
            if self._is_only_launched_by_hand:
                check(self.solution, self.problem.definition)
            self._ready, self._ready_for = {}, (self.problem, self.problem.definition)
        definition, given_axes = self._local.definition, {}
        if kwargs or len(args) != len(definition.inputs):
            given_axes = {name: kwargs.pop(name) for name in definition.var_axes if name in kwargs} if kwargs else {}
            args = tuple(self._bind(args, kwargs).values())
        try:
            key: Any = (*map(_kind, args), *given_axes.items())
            ready = self._ready.get(key)
        except (TypeError, AttributeError, RuntimeError):  # an odd input, which `_prepare` may explain
            return self._prepare(args, given_axes)(args, allocate)
        if ready is None:
            if len(self._ready) >= _MOST_READY:
                self._ready.clear()
            ready = self._ready[key] = self._prepare(args, given_axes)
        return ready(args, allocate)

    def _prepare(self, args: tuple[Any, ...], given_axes: Mapping[str, int]) -> _ReadyCall:
        import torch

        from ..device import open_device

        inputs = dict(zip(self._local.definition.inputs, args, strict=True))
        axes, dtypes = self._read_axes(inputs, given_axes), self._read_dtypes(inputs)
        definition = self._local.definition.typed(dtypes)
        if (
            definition.mesh
            and RANK not in self.problem.definition.axes
            and axes.get(RANK, 0) not in range(count := math.prod(definition.mesh))
        ):
            raise BadInput(f"{self.name}: there is no rank {axes[RANK]!r} among {count}")
        places = {str(value.device) for value in args if isinstance(value, torch.Tensor)}
        if len(places) > 1:
            raise BadInput(f"{self.name}: the inputs are on different devices: {', '.join(sorted(places))}")
        device = open_device(next(iter(places), None))
        with device.active(), device.as_gpu(), errors_in_users_terms():
            return _ready_call(definition, self._built(device, dtypes), axes, device)

    def __getattr__(self, name: str) -> Any:
        # Notebooks probe objects for all sorts of attributes, which must not run the source.
        if name.startswith("__") or "solution" not in vars(self) or not self._mentions(name):
            raise NoSuchName(f"the kernel has no attribute {name!r}")
        from ..device import open_device

        if self._may_be_stale:
            self._refresh()
        with (device := open_device()).as_gpu(), errors_in_users_terms():
            names = self._built(device).names
        if name not in names:
            raise NoSuchName(f"{self.name} defines no {name!r}. {choices(name, (n for n in names if n[:2] != '__'))}")
        return names[name]

    def export(self, folder: StrPath, format: str = "sol") -> Path:
        """Write this kernel so that it runs without kernellab. Returns its file.

        format: "sol" is a folder for SOL-ExecBench, with the problem. The others are one .py file: "python" is a module
        with a torch operator of the kernel's name, and "gpumode" and "kernelbench" are submissions for those.
        It replaces an earlier export of the same kernel, and no other file.
        """
        if self.problem.definition.mesh:
            raise BadInput(
                f"{self.name} is written for one rank of a mesh, which SOL-ExecBench cannot run, nor any other export."
            )
        self._refresh()
        file, caveats = hooks.export(self.solution, self.problem, folder_path(folder, "export"), format)
        for caveat in caveats:
            warnings.warn(caveat, stacklevel=2)
        return Path(file)

    @classmethod
    def from_json(cls, text: str) -> "Kernel":
        """Load a kernel from the text with which it is written into the source of another that calls it."""
        data = json.loads(text)
        workloads = [
            Workload.parse(data["workload"] | {"dtypes": each}, "workload") for each in data.get("dtypes", [None])
        ]
        problem = Problem(Definition.parse(data["definition"], "definition"), workloads)
        return cls(Solution.parse(data["solution"], "solution"), problem)

    def _mentions(self, name: str) -> bool:
        return any(name in source.content for source in self.solution.sources)

    def _to_json(self) -> str:
        self._refresh()
        solution, definition = (model.model_dump(mode="json") for model in (self.solution, self._local.definition))
        data = {"solution": solution, "definition": definition, "workload": {"axes": self._fixed_axes()}}
        dtypes = list({str(each.dtypes): each.dtypes for each in self.problem.workloads if each.dtypes}.values())
        return json.dumps(data | ({"dtypes": dtypes} if dtypes else {}))

    def _built(self, device: "Device", dtypes: Mapping[str, str] | None = None) -> Built:
        definition, place = self._local.definition, f"{device.torch_device} {dtypes or ''}"
        if place not in self._loaded or self._loaded[place][0] is not definition:
            self._loaded[place] = definition, build(self.solution, definition.typed(dtypes), device)
        return self._loaded[place][1]

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        specs = self.problem.definition.inputs
        usage = f"Call it as {self.name}({', '.join(specs)})."
        if len(args) > len(specs):
            raise BadInput(f"{self.name} got too many arguments: it takes the inputs, and returns the outputs. {usage}")
        given = dict(zip(specs, args, strict=False))
        for name in kwargs:
            if name in given:
                raise BadInput(f"{self.name} got two values for {name}. {usage}")
            if name not in specs:
                raise BadInput(f"{self.name} got an unknown argument {name}. {usage}")
        given = {name: spec.default for name, spec in specs.items() if spec.default is not None} | given | kwargs
        if missing := [name for name in specs if name not in given]:
            raise BadInput(f"{self.name} needs {', '.join(missing)}. {usage}")
        return {name: given[name] for name in specs}

    def _read_axes(self, inputs: Mapping[str, Any], given: Mapping[str, int]) -> dict[str, int]:
        import torch

        from ..tensors import describe as describe_tensor
        from ..tensors import torch_dtype

        definition = self._local.definition.typed(self._read_dtypes(inputs))
        tensors = {
            name: spec
            for name, spec in definition.inputs.items()
            if spec.shape is not None and inputs[name] is not None
        }
        found = dict(given)
        for name, spec in tensors.items():
            value = inputs[name]
            if (
                not isinstance(value, torch.Tensor)
                or value.dtype != torch_dtype(spec.dtype)
                or value.dim() != len(spec.shape or ())
            ):
                what = describe_tensor(value) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
                raise BadInput(f"{self.name}: {name} must be {spec}, not {what}")
            for axis, size in zip(spec.shape or (), value.shape, strict=True):
                if axis in definition.var_axes:
                    found.setdefault(axis, size)
        if not found.keys() >= set(definition.var_axes):
            found = self._fixed_axes() | found
        for axis in definition.var_axes:
            if axis not in found:
                raise BadInput(f"{self.name}: the inputs' shapes do not tell the axis {axis}. Pass it too, as {axis}=…")
        axes = definition.resolve_axes(found)
        for name, spec in tensors.items():
            shape = spec.resolve_shape(axes) or ()
            if not shape_fits(tuple(inputs[name].shape), shape, spec.dtype):
                raise BadInput(
                    f"{self.name}: {name} must be {spec}, here {list(shape)}, not {list(inputs[name].shape)}"
                )
        return axes

    def _read_dtypes(self, inputs: Mapping[str, Any]) -> dict[str, str]:
        """The first tensor with a dtype axis decides, if the problem has that value."""
        found: dict[str, str] = {}
        for name, spec in self._local.definition.inputs.items():
            if (axis := spec.dtype_axis) and axis not in found and hasattr(inputs[name], "dtype"):
                found[axis] = str(inputs[name].dtype).removeprefix("torch.")
                known = dict.fromkeys(w.dtypes.get(axis, spec.dtype) for w in self.problem.workloads if w.dtypes)
                if found[axis] not in (known or BITS):
                    raise BadInput(f"{self.name}: {name} must be {' or '.join(known or BITS)}, not {found[axis]}")
        return found

    def _fixed_axes(self) -> dict[str, int]:
        """The variable axes that have one value in all the problem's workloads."""
        values = {axis: {w.axes.get(axis) for w in self._local.workloads} for axis in self._local.definition.var_axes}
        return {axis: size for axis, sizes in values.items() if len(sizes) == 1 and (size := sizes.pop()) is not None}


def _ready_call(definition: Definition, built: Built, axes: Mapping[str, int], device: "Device") -> _ReadyCall:
    """Work out once what need not be worked out at each call."""
    from ..device.memory import named_outputs, output_layouts, zeros

    function = built.at(axes).function
    layouts = output_layouts(definition, axes, device.torch_device) if built.takes_outputs else None

    def call(inputs: Iterable[Any], allocate: Allocate | None) -> Any:
        try:
            with device.active(), device.as_gpu():
                if layouts is None:
                    outputs = [*named_outputs(definition, function(*inputs), device.torch_device).values()]
                else:
                    outputs = [allocate(at, layout) if allocate else zeros(layout) for at, layout in enumerate(layouts)]
                    function(*inputs, *outputs)
        except Exception:
            with errors_in_users_terms():
                raise
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    return call


def _kind(value: Any) -> Any:
    return (type(value), value.shape, value.dtype, value.device) if hasattr(value, "shape") else type(value)


class Composite:
    """Something made of kernels, such as a pipeline, that becomes one kernel to be benched."""

    def _known_as(self, variable: str) -> "Composite":
        """Itself, named after a notebook's variable unless it was given a name."""
        return self


# Making problems and kernels from the text of a cell or a file.

NO_PROBLEM_YET = "There is no problem yet. Write one with %%definition, or choose one from %definition."


def definition(
    source: str,
    axes: Axes = "",
    *,
    name: str = "problem",
    atol: float | None = None,
    rtol: float | None = None,
    inputs: StrPath | None = None,
    mesh: int | Sequence[int] | str | None = None,
    full_size: Axes | None = None,
    namespace: Mapping[str, Any] | None = None,
) -> Problem:
    """A problem from an annotated PyTorch reference, as `%%definition` makes it.

    `axes` is text such as "M=1,127 N=1024", or a mapping such as {"M": [1, 127], "N": 1024}. `inputs` is a
    safetensors file of real inputs. `mesh`, such as 4 or (2, 2), is what its tensors' placements refer to. Names that
    the source does not define are taken from `namespace`, such as `globals()`. `full_size` has the axis values of
    GPU-sized workloads, which a CPU only samples.
    """
    text = reference(source, name, namespace)
    return with_full_size(
        annotated_problem(name, text, axes, {"max_atol": atol, "max_rtol": rtol}, inputs, mesh), full_size
    )


def reference(source: str, name: str, namespace: Mapping[str, Any] | None) -> str:
    """A definition's cell, with what it takes from the `namespace`."""
    return close_over(_cell_text(source), f"the reference of {name}", namespace)


def kernel(
    source: str | Callable[..., Any],
    problem: Problem | None = None,
    *,
    name: str | None = None,
    language: str | None = None,
    namespace: Mapping[str, Any] | None = None,
) -> Kernel:
    """A kernel from source, such as CUDA or Python that defines `run`, as `%%kernel` makes it. None of it is run yet.

    `language` is detected if not given. Names that the source does not define are taken from `namespace`, such as
    `globals()`, and written into it. CUDA kernels that are only launched by hand need no problem.

    In place of the source, it takes a function of your own, with any name. The kernel is then called after that.
    """
    if callable(source):
        _require_problem(problem)
        text, namespace, own_name = calling(source, problem.definition)  # type: ignore[union-attr]
        try:
            return kernel(text, problem, name=name or own_name.strip("<>"), language=language, namespace=namespace)
        except (BadInput, CompileError):
            raise BadInput(
                f"{own_name} is a {type(source).__name__} that a worker process cannot import. Pass a function "
                "from the top level of a module, which makes what it needs, or a functools.partial of one."
            ) from None
    name = "kernel" if name is None else name
    if not name:
        raise BadInput("a kernel needs a name")
    text = _cell_text(source)
    chosen = language_for_cell(text, language)
    if problem is None:
        if chosen.needs_problem:
            raise BadInput(NO_PROBLEM_YET)
        problem = Problem(NO_DEFINITION, [])
    _require_problem(problem)
    solution = chosen.package(text, local_definition(problem.definition), name, namespace)
    return Kernel(solution, problem)


def load_kernel(path: StrPath, problem: Problem) -> Kernel:
    """A kernel from a source file with a cell's text, or from a solution's JSON file. None of it is run yet."""
    _require_problem(problem)
    file = Path(path).expanduser()
    if file.suffix.lower() == ".json":
        solution = Solution.parse(read_json(file), str(file))
        with blaming(str(file)):
            check(solution, problem.definition)
        return Kernel(solution, problem)
    require_text_name(Path(file.name))
    source = _cell_text(read_text(file))
    language = language_for_file(file.name, source)
    if language is None:
        raise BadInput(f"{file}: a kernel must be a {ANY_SUFFIX} file, or a solution's .json file")
    return Kernel(language.package_file(source, file, local_definition(problem.definition)), problem)


def _cell_text(source: Any) -> str:
    """A magic's own line is blanked, not dropped, so that lines keep the numbers that the editor shows."""
    if not isinstance(source, str):
        raise BadInput(f"the source must be text, as in a cell, not a {type(source).__name__}")
    return re.sub(r"\A%%(kernel|definition)\b.*", "", normalize_text(source))


def _require_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise BadInput(f"a kernel needs a Problem, from load_problem or definition, not {quoted(problem)}")
