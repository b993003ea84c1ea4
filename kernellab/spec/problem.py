"""A Problem: a definition with its workloads. Checking it, changing its axes, and what one rank sees of it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import BadInput, choices
from ..files import StrPath, folder_path
from ..hooks import Displayed
from .base import BITS, is_float
from .definition import (
    CAPTURED,
    Axis,
    ConstAxis,
    Definition,
    ExprAxis,
    TensorSpec,
    VarAxis,
    check_constraints,
    unreadable_constraints,
)
from .expressions import parse_expression
from .inputs import check_blob
from .mesh import Mesh
from .saving import with_copied_inputs, write_problem
from .workload import Axes, CustomInput, Number, SafetensorsInput, Tolerance, Workload, sweep


@dataclass(repr=False)
class Problem(Displayed):
    """What to compute (`definition`) and at which sizes (`workloads`)."""

    definition: Definition
    workloads: list[Workload]
    blob_roots: list[Path] = field(default_factory=list, compare=False)
    """The folders under which safetensors inputs are looked for."""
    _origins: dict[str, str] = field(default_factory=dict, compare=False, kw_only=True)
    _home: Path | None = field(default=None, compare=False, kw_only=True)
    """The folder that it was read from, where its reference may have modules."""

    @property
    def name(self) -> str:
        return self.definition.name

    def save(self, folder: StrPath) -> None:
        """Write a SOL-ExecBench problem folder, with a copy of the stored tensors that are its inputs.

        It replaces an earlier save of a problem with this name, and no other file.
        """
        target = folder_path(folder, "save")
        workloads, blobs = with_copied_inputs(target, self.definition, self.workloads, self.blob_roots)
        write_problem(target, self.definition, workloads, blobs)


def describe_axes(values: Mapping[str, Number | str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def origin_of(problem: Problem, workload: Workload) -> str:
    """Where the user can find a workload: its file and line, or failing that its axes."""
    return problem._origins.get(workload.uuid) or f"{problem.name} {workload.describe()}".strip()


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{origin}: {error}") from None


# Checking workloads against the definition.


def check_workload(definition: Definition, workload: Workload) -> None:
    """Raise for whatever can be seen to be wrong without opening a file or making a tensor."""
    if unknown := [name for name in workload.dtypes or () if name not in definition.dtype_axes]:
        raise BadInput(f"dtypes.{unknown[0]} is no tensor's dtype_axis")
    definition = definition.typed(workload.dtypes)
    axes = definition.resolve_axes(workload.axes)
    for name, spec in definition.inputs.items():
        source = workload.inputs.get(name)
        if isinstance(source, CustomInput) and not definition.custom_inputs_entrypoint:
            raise BadInput(f"inputs.{name} is custom, but the definition has no custom_inputs_entrypoint")
        if name in workload.scalars:
            if spec.shape:
                raise BadInput(f"inputs.{name} is a scalar, but the definition makes it {spec}")
            if not is_float(spec.dtype) and not float(workload.scalars[name]).is_integer():
                raise BadInput(f"inputs.{name} is {workload.scalars[name]}, but the definition makes it {spec.dtype}")
        if spec.range:
            low, high = (parse_expression(bound).value(axes) for bound in spec.range)
            if low >= high:
                raise BadInput(f"the range of {name}, {low}..{high}, is empty: its end is excluded")
            limit = 2 ** (BITS[spec.dtype] - 1)
            least, end = {"bool": (0, 2), "uint8": (0, 256)}.get(spec.dtype, (-limit, limit))
            if not is_float(spec.dtype) and not (least <= low == int(low) and int(high) == high <= end):
                raise BadInput(f"the range of {name}, {low}..{high}, does not fit {spec.dtype}")
    for name, placement in definition.placements.items():
        spec = (definition.inputs | definition.outputs)[name]
        with blaming(f"{name} is {spec}"):
            Mesh.of(definition.mesh).slices(0, placement, spec.resolve_shape(axes) or ())
    check_constraints(definition, axes, workload.scalars)


def check_blobs(problem: Problem, workload: Workload) -> None:
    axes = problem.definition.resolve_axes(workload.axes)
    for name, spec in problem.definition.typed(workload.dtypes).inputs.items():
        if isinstance(source := workload.inputs.get(name), SafetensorsInput):
            check_blob(name, spec, axes, source, problem.blob_roots)


def problem_warnings(problem: Problem) -> list[str]:
    """What the problem's files say that kernellab does not act on."""
    definition = problem.definition
    notes = [
        f"The constraint `{text}` cannot be read, and is not checked." for text in unreadable_constraints(definition)
    ]
    for workload in problem.workloads:
        for key in workload.tolerance.model_extra or {}:
            notes.append(f"The tolerance key {key!r} is unknown, and ignored. {choices(key, Tolerance.model_fields)}")
        for name in workload.inputs:
            if name not in definition.inputs:
                notes.append(f"A workload's input {name!r} is not in the definition, and is ignored.")
    return list(dict.fromkeys(notes))


# Giving a problem's axes other values.


def swept(problem: Problem, axes: Axes | None) -> Problem:
    """As `with_axes`, for a problem that is about to be run."""
    if not axes and not problem.workloads and problem.definition.var_axes:
        example = " ".join(f"{axis}=128" for axis in problem.definition.var_axes)
        raise BadInput(f"{problem.name} has no workloads. Give its axes values, as in {example}")
    return with_axes(problem, axes or "")


def with_full_size(problem: Problem, axes: Axes | None) -> Problem:
    """With GPU-sized workloads at these values, in place of its own."""
    if not axes:
        return problem
    small = {workload.uuid: workload for workload in problem.workloads if not workload.gpu_sized}
    large = with_axes(replace(problem, workloads=list(small.values()) or problem.workloads), axes).workloads
    marked = [each.model_copy(update={"gpu_sized": True}) for each in large if each.uuid not in small]
    return replace(problem, workloads=[*small.values(), *marked])


def with_backward(problem: Problem) -> Problem:
    """With each workload again, for its gradients."""
    if not all(problem.definition.typed(each.dtypes).has_gradients for each in problem.workloads):
        raise BadInput(f"{problem.name} has no gradients. They need a float input, a float output, and no mesh.")
    forward = [workload for workload in problem.workloads if not workload.backward]
    return replace(problem, workloads=[*forward, *(workload.backwards() for workload in forward)])


def by_dtypes(problem: Problem) -> dict[str, Problem]:
    """A plain problem for each value of its dtype axes, under a name such as "float16"."""
    found: dict[str, Problem] = {}
    for workload in problem.workloads:
        name = "_".join((workload.dtypes or {}).values())
        if name not in found:
            found[name] = replace(problem, definition=problem.definition.typed(workload.dtypes), workloads=[])
        found[name].workloads.append(workload.model_copy(update={"dtypes": None}))
    return found or {"": problem}


def free_axes(problem: Problem) -> list[str]:
    """The names that `with_axes` takes."""
    definition = problem.definition
    extra = {name: None for workload in problem.workloads for name in workload.axes if name not in definition.axes}
    scalars = [name for name, spec in definition.inputs.items() if spec.shape is None]
    return [*definition.dtype_axes, *definition.var_axes, *extra, *scalars]


def with_axes(problem: Problem, axes: Axes) -> Problem:
    """The problem with these values in place of its own. Axes that are not named keep the values they had."""
    definition, points = problem.definition, sweep(axes)
    if points == [{}] and problem.workloads:
        return problem
    scalars = [name for name, spec in definition.inputs.items() if spec.shape is None]
    free = free_axes(problem)
    for name in points[0]:
        if name not in free:
            fault = "is fixed by the definition" if name in definition.axes else "is unknown"
            advice = [choices(name, free) if free else "It has no axis that can be given a value."]
            if name in definition.axes and CAPTURED in definition.tags:
                advice.append(f"To free {name}, capture it again while the model runs at several sizes.")
            raise BadInput(f"{definition.name}: the axis {name} {fault}. {' '.join(advice)}")
    all_named = set(definition.var_axes) <= points[0].keys()
    workloads: dict[str, Workload] = {}
    for point in points:
        dtypes = {name: value for name, value in point.items() if name in definition.dtype_axes}
        for name, value in point.items():
            if isinstance(value, str) != (name in dtypes):
                raise BadInput(
                    f"{definition.name}: {name} takes {'dtypes' if name in dtypes else 'numbers'}, not {value}"
                )
        sizes = {name: value for name, value in point.items() if name not in (*scalars, *dtypes)}
        values = {name: {"type": "scalar", "value": value} for name, value in point.items() if name in scalars}
        seen = [
            workload
            for workload in problem.workloads
            if CAPTURED in definition.tags and sizes.items() <= workload.axes.items()
        ]
        for template in seen or problem.workloads or [Workload.parse({"axes": {}}, definition.name)]:
            data: dict[str, Any] = template.model_dump(exclude={"uuid"})
            data["axes"] = {name: size for name, size in template.axes.items() if name in free} | sizes
            data["inputs"] |= values
            data["dtypes"] = (template.dtypes or {}) | dtypes or None
            if CAPTURED in definition.tags:
                data["inputs"] = _still_fitting(problem, template, data)
            data["gpu_sized"] = template.gpu_sized and not all_named
            where = f"{definition.name} {describe_axes(point)}".strip()
            workload = Workload.parse(data, where)
            with blaming(where):
                check_workload(definition, workload)
            sameness = repr((workload.axes, workload.scalars)) if CAPTURED in definition.tags else workload.uuid
            workloads.setdefault(sameness, workload)
    order = list(dict.fromkeys(str(workload.dtypes) for workload in workloads.values()))  # each needs its own builds
    return replace(problem, workloads=sorted(workloads.values(), key=lambda w: order.index(str(w.dtypes))), _origins={})


def _still_fitting(problem: Problem, template: Workload, changed: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, without those stored ones whose shape has changed."""
    moved = {name for name, size in changed["axes"].items() if size != template.axes.get(name)}
    specs = problem.definition.inputs
    return {
        name: source if moved.isdisjoint(getattr(specs.get(name), "shape", None) or ()) else {"type": "random"}
        for name, source in changed["inputs"].items()
    }


# A sharded problem as one rank sees it, which is the problem that its kernels are written for.

RANK = "rank"
OF_A_RANK = RANK, "mesh"
"""The parameters that a sharded kernel is given beside its inputs."""


def local_definition(definition: Definition) -> Definition:
    """The definition with local shapes, no placements, and the axis `rank`.

    An axis that is split alike wherever it stands keeps its name and gets its local size. Any other keeps its whole
    size, and where it is split the dimension is an expression, `N // 4`.
    """
    if not definition.mesh:
        return definition
    renamed, axes = _divisors(definition), dict[str, Axis]()
    for name, axis in definition.axes.items():
        is_fixed = isinstance(axis, ConstAxis) and name in renamed
        axes[name] = ConstAxis(value=axis.value // renamed[name]) if is_fixed else axis  # type: ignore[union-attr]
    if RANK not in (*definition.inputs, *definition.outputs):
        axes.setdefault(RANK, VarAxis())

    def dimension(size: str, parts: int) -> str:
        if parts == 1 or size in renamed:
            return size
        if size.isdecimal():
            return str(int(size) // parts)
        text = f"{size if size.isidentifier() else f'({size})'} // {parts}"
        axes[text] = ExprAxis(expression=text)
        return text

    def local(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        shapes = {
            name: spec.shape and [*map(dimension, spec.shape, _parts(definition, name))] for name, spec in specs.items()
        }
        return {
            name: spec.model_copy(update={"shape": shapes[name], "placement": None, "range": None})
            for name, spec in specs.items()
        }

    tensors = {"inputs": local(definition.inputs), "outputs": local(definition.outputs)}
    return definition.model_copy(update={**tensors, "axes": axes, "constraints": []})


def local_axes(definition: Definition, axes: Mapping[str, int], rank: int) -> dict[str, int]:
    divisors = _divisors(definition)
    given = {name: size // divisors.get(name, 1) for name, size in axes.items()}
    return given if RANK in definition.axes else {RANK: rank, **given}


def local_problem(problem: Problem) -> Problem:
    """The problem of rank 0. Its workloads give sizes, and no stored inputs."""
    definition = problem.definition
    if not definition.mesh:
        return problem
    workloads = [
        workload.model_copy(
            update={
                "axes": local_axes(definition, workload.axes, 0),
                "inputs": {name: workload.inputs[name] for name in workload.scalars},
            }
        )
        for workload in problem.workloads
    ]
    local = local_definition(definition).model_copy(update={"custom_inputs_entrypoint": None, "check_entrypoint": None})
    return replace(problem, definition=local, workloads=workloads)


def _parts(definition: Definition, name: str) -> list[int]:
    """For each dimension of a tensor, over how many ranks it is split."""
    mesh, shape = Mesh.of(definition.mesh), (definition.inputs | definition.outputs)[name].shape or ()
    return [mesh.count(definition.placements[name], axis) for axis in range(len(shape))]


def _divisors(definition: Definition) -> dict[str, int]:
    """The number of parts of each axis that is split alike everywhere, and that no expression needs whole."""
    found, specs = defaultdict(set), definition.inputs | definition.outputs
    for name in definition.placements:
        for size, parts in zip(specs[name].shape or (), _parts(definition, name), strict=True):
            found[size].add(parts)
    texts = [axis.expression for axis in definition.axes.values() if isinstance(axis, ExprAxis)]
    needed = {name for text in texts for name in parse_expression(text).names}
    plain = [name for name, axis in definition.axes.items() if not isinstance(axis, ExprAxis) and name not in needed]
    return {name: max(found[name]) for name in plain if len(found[name]) == 1}
