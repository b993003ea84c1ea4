"""A Definition: a problem's axes, tensors and constraints, and the PyTorch reference that says what is right."""

import ast
import graphlib
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..errors import BadInput, choices
from ..locations import Location
from .base import BITS, FORMAT_VERSION, FormatVersion, Model, Name, Shape, Sparse, is_float, known_dtype
from .expressions import Constraint, parse_expression
from .mesh import Mesh, Placement
from .workload import Scalar, Size, Workload

CAPTURED = "captured"
"""The tag of a definition whose stored inputs are samples, for which random ones may stand in at other sizes."""
GPU_MODE = "gpu-mode"
"""The tag of one that was made from a GPU MODE folder."""

# People write `"shape": ["M", 128]`; the format wants "128".
Text = Annotated[Name, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]


class ConstAxis(Model):
    type: Literal["const"] = "const"
    value: Size
    description: str | None = None


class VarAxis(Model):
    type: Literal["var"] = "var"
    description: str | None = None


class ExprAxis(Model):
    type: Literal["expr"] = "expr"
    expression: Annotated[Name, AfterValidator(lambda text: parse_expression(text).text)]
    description: str | None = None


Axis = Annotated[ConstAxis | VarAxis | ExprAxis, Field(discriminator="type")]


class TensorSpec(Sparse):
    written_if_set = ("dtype_axis", "strided")

    shape: list[Text] | None
    """Axis names or digits. `[]` is a 0-d tensor, None a Python scalar."""
    dtype: Annotated[str, AfterValidator(known_dtype)]
    description: str | None = None
    range: tuple[Text, Text] | None = None
    """Expressions for the least random value and the end, which is excluded."""
    default: Scalar | None = None
    """A scalar's value where a workload or a call gives none."""
    placement: str | None = None
    """How it is placed on the definition's mesh. By default it is replicated."""
    dtype_axis: Name | None = None
    """The name under which a workload may give it another dtype."""
    strided: bool | None = None
    """Whether an input is also tried sliced, transposed and expanded."""

    def resolve_shape(self, axes: Mapping[str, int]) -> Shape | None:
        if self.shape is None:
            return None
        return tuple(axes[size] if size in axes else int(size) for size in self.shape)

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join(self.shape)}]"
        bounds = f" in {self.range[0]}..{self.range[1]}" if self.range else ""
        placement = f" {self.placement}" if self.placement else ""
        return (self.dtype_axis or self.dtype) + shape + bounds + placement + (" strided" if self.strided else "")


class Definition(Sparse):
    """What a kernel must compute, in SOL-ExecBench's and FlashInfer-Bench's format."""

    written_if_set = ("modules", "forward")

    name: Name
    op_type: str | None = None
    description: str | None = None
    hf_id: str | None = None
    tags: list[str] = Field(default_factory=list)
    axes: dict[Name, Axis]
    inputs: dict[Name, TensorSpec]
    outputs: dict[Name, TensorSpec]
    constraints: list[str] = Field(default_factory=list)
    reference: Name
    custom_inputs_entrypoint: str | None = None
    check_entrypoint: str | None = None
    """A function of the reference, `check(inputs, got, expected)`, that judges the outputs by raising or not."""
    input_rules: Literal["plain", "sol-execbench", "flashinfer"] = "plain"
    """Whose conventions shape the random inputs."""
    mesh: Annotated[list[int], BeforeValidator(lambda given: list(Mesh.of(given).shape))] | None = None
    """With a mesh, a kernel is written for one rank, and the reference for the whole."""
    modules: dict[Annotated[str, Field(pattern=r"^\w+\.py$")], str] | None = None
    """Files that the reference imports, by name."""
    forward: "Definition | None" = None
    """Set if this one is its `backward`. The reference is still that of the forward pass."""
    format_version: FormatVersion = FORMAT_VERSION

    @property
    def var_axes(self) -> list[str]:
        return [name for name, axis in self.axes.items() if isinstance(axis, VarAxis)]

    @property
    def dtype_axes(self) -> list[str]:
        return list(dict.fromkeys(spec.dtype_axis for spec in (self.inputs | self.outputs).values() if spec.dtype_axis))

    def typed(self, dtypes: Mapping[str, str] | None) -> Self:
        """With plain dtypes in place of these dtype axes."""
        if not dtypes:
            return self

        def typed(spec: TensorSpec) -> TensorSpec:
            dtype = dtypes.get(spec.dtype_axis or "")
            return spec.model_copy(update={"dtype": dtype, "dtype_axis": None}) if dtype else spec

        groups = {"inputs": self.inputs, "outputs": self.outputs}
        return self.model_copy(update={key: {n: typed(s) for n, s in specs.items()} for key, specs in groups.items()})

    def for_workload(self, workload: Workload) -> Self:
        """What a kernel has to compute there."""
        typed = self.typed(workload.dtypes)
        return typed.backward() if workload.backward and not self.forward else typed

    @staticmethod
    def differentiable(specs: Mapping[str, TensorSpec]) -> list[str]:
        return [n for n, s in specs.items() if s.shape is not None and is_float(s.dtype) and BITS[s.dtype] >= 16]

    @property
    def has_gradients(self) -> bool:
        return bool(self.differentiable(self.inputs) and self.differentiable(self.outputs) and not self.mesh)

    def backward(self) -> Self:
        """From the inputs and the gradients of the outputs, to the gradients of the inputs."""
        taken = {*self.inputs, *self.outputs, *self.axes}

        def gradients(specs: Mapping[str, TensorSpec], strided: bool | None) -> dict[str, TensorSpec]:
            made = {}
            for name in self.differentiable(specs):
                own = f"grad_{name}"
                while own in taken:
                    own += "_"
                taken.add(own)
                made[own] = TensorSpec(shape=specs[name].shape, dtype=specs[name].dtype, strided=strided)
            return made

        tensors = {"inputs": self.inputs | gradients(self.outputs, True), "outputs": gradients(self.inputs, None)}
        return self.model_copy(update={**tensors, "forward": self, "check_entrypoint": None})

    @property
    def placements(self) -> dict[str, Placement]:
        """The placement of each tensor, if it has a mesh."""
        specs = (self.inputs | self.outputs).items() if self.mesh else ()
        return {
            n: Mesh.of(self.mesh).placement(s.placement, len(s.shape or ()))
            for n, s in specs
            if s.shape is not None or n in self.outputs
        }

    def resolve_axes(self, given: Mapping[str, int]) -> dict[str, int]:
        """Every axis's value, from the variable ones. Extra axes stay, since an input generator may need them."""
        values = dict(given)
        for name in self.axis_order():
            axis = self.axes[name]
            if isinstance(axis, VarAxis):
                if name not in values:
                    extra = [key for key in given if key not in self.axes]
                    hint = f" ({self.name} has no axis {extra[0]})" if extra else ""
                    raise BadInput(f"the axis {name} has no value{hint}")
                continue
            fixed = axis.value if isinstance(axis, ConstAxis) else parse_expression(axis.expression).size(values)
            if values.setdefault(name, fixed) != fixed:
                raise BadInput(f"the axis {name} is {fixed} by definition, and cannot be {values[name]}")
        return values

    def count_bytes(self, axes: Mapping[str, int]) -> int:
        """The size of all inputs and outputs."""
        resolved = self.resolve_axes(axes)
        specs = [*self.inputs.values(), *self.outputs.values()]
        return sum(math.prod(spec.resolve_shape(resolved) or ()) * BITS[spec.dtype] // 8 for spec in specs)

    def axis_order(self) -> list[str]:
        """Each axis comes after those that its expression uses."""
        needs = {
            name: parse_expression(axis.expression).names if isinstance(axis, ExprAxis) else set()
            for name, axis in self.axes.items()
        }
        for name, used in needs.items():
            self._require_axes(used, f"axes.{name}")
        try:
            return list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise ValueError(f"axes: {' -> '.join(error.args[1])} depend on one another") from None

    def _require_axes(self, names: Any, field: str) -> None:
        if unknown := sorted(set(names) - set(self.axes)):
            raise ValueError(f"{field}: unknown axis {unknown[0]!r}. {choices(unknown[0], self.axes)}")

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        self.axis_order()
        for group, specs in (("inputs", self.inputs), ("outputs", self.outputs)):
            for name, spec in specs.items():
                self._require_axes((size for size in spec.shape or () if not size.isdecimal()), f"{group}.{name}.shape")
                for bound in spec.range or ():
                    self._require_axes(parse_expression(bound).names, f"{group}.{name}.range")
        for name in self.dtype_axes:
            if name in (*self.axes, *self.inputs):
                raise ValueError(f"{name!r} is both a dtype and an axis or an input")
        for name in self.inputs:
            if name in self.outputs:
                raise ValueError(f"{name!r} is both an input and an output")
            if name in self.axes:
                advice = f"Call the input {name}_, and pair their values, as in {name},{name}_=(4,4),(8,8)"
                raise ValueError(f"{name!r} is both an input and an axis. {advice}")
        return self

    @model_validator(mode="after")
    def _check_placements(self) -> Self:
        for name, spec in (self.inputs | self.outputs).items():
            if not spec.placement:
                continue
            if not self.mesh:
                raise ValueError(
                    f"{name} has the placement {spec.placement}, but there is no mesh. Add one, as in --mesh 4"
                )
            try:
                placement = Mesh.of(self.mesh).placement(spec.placement, len(spec.shape or ()))
            except BadInput as error:
                raise ValueError(f"{name}: {error}") from None
            is_number = spec.shape is None and name in self.inputs
            if "P" in placement and (is_number or (BITS[spec.dtype] <= 8 and spec.dtype != "int8")):
                raise ValueError(f"{name} is {'a scalar' if is_number else spec.dtype}, which cannot be a partial sum")
        return self

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        try:
            tree = ast.parse(self.reference)
        except SyntaxError as error:
            place = Location.in_lines(self.reference.split("\n"), error.lineno or 1, "reference")
            raise ValueError(f"reference: {error.msg}\n{place}") from None
        except (RecursionError, MemoryError):
            raise ValueError("reference: nested too deeply to read") from None
        functions = {node.name: node.args for node in tree.body if isinstance(node, ast.FunctionDef)}
        for name in filter(None, ("run", self.custom_inputs_entrypoint, self.check_entrypoint)):
            if name not in functions:
                raise ValueError(f"reference: it defines no function {name!r}")
        if check := functions.get(self.check_entrypoint or ""):
            count = len(check.posonlyargs + check.args)
            if not (count - len(check.defaults) <= 3 and (count >= 3 or check.vararg)):
                raise ValueError(f"reference: write it as `def {self.check_entrypoint}(inputs, got, expected):`")
        return self


def unreadable_constraints(definition: Definition) -> list[str]:
    """The constraints that are prose, or use more than a constraint may. They are not checked."""
    return [text for text in definition.constraints if _read(text, definition) is None]


def check_constraints(definition: Definition, axes: Mapping[str, int], inputs: Mapping[str, Any]) -> None:
    """Raise for a constraint that does not hold. One that reads an input missing from `inputs` is left for later."""
    shapes = {
        name: SimpleNamespace(shape=spec.resolve_shape(axes))
        for name, spec in (definition.inputs | definition.outputs).items()
        if spec.shape is not None
    }
    names = {**shapes, **axes, **inputs}
    for text in definition.constraints:
        constraint = _read(text, definition)
        if constraint is None or not constraint.names <= names.keys():
            continue
        if constraint.reads_values and not constraint.names & shapes.keys() <= inputs.keys():
            continue
        try:
            holds = bool(constraint.value(names))
        except (TypeError, AttributeError, RuntimeError) as error:
            raise BadInput(f"cannot check the constraint `{text}`: {error}") from None
        if not holds:
            given = ", ".join(f"{name}={axes[name]}" for name in sorted(constraint.names & axes.keys()))
            raise BadInput(f"the constraint `{text}` does not hold" + (f" for {given}" if given else ""))


def _read(text: str, definition: Definition) -> Constraint | None:
    try:
        constraint = Constraint(text)
    except BadInput:
        return None
    return constraint if constraint.names <= {*definition.axes, *definition.inputs, *definition.outputs} else None
