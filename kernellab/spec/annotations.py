"""A problem from an annotated reference: `def run(x: "float32[M, N]") -> "float32[M, N]"`."""

import ast
import re
from pathlib import Path
from typing import Any

from ..errors import BadInput, choices
from ..files import StrPath
from ..locations import Location, current_folder
from .base import known_dtype
from .definition import Definition
from .expressions import parse_expression, require_plain_list
from .inputs import aliased, find_blob, read_header, without_alias
from .mesh import ENTRY, Mesh
from .problem import Problem, blaming, check_blobs, origin_of, with_axes
from .workload import Axes, Workload, sweep

_ANNOTATION = re.compile(
    r"\s*(?:(?P<name>\w+)\s*:)?\s*(?:torch\.)?(?P<dtype>\w+)\s*(?:\[(?P<shape>[^\]]*)\])?"
    r"(?:\s*in\s+(?P<low>.+?)\.\.(?P<high>.+?))?\s*"
)
_PLACEMENT = re.compile(rf"(?:(?<=\])\s*|(?<=[\w)])\s+)({ENTRY}(?:\s*,\s*{ENTRY})*)(?=\s*$|\s+in\s)")
_STRIDED = re.compile(r"(?<=\]).*?(\s+strided)\b")
_PYTHON_SCALARS = {"float": "float32", "int": "int64"}


def annotated_problem(
    name: str,
    source: str,
    axes: Axes,
    tolerance: dict[str, float | None],
    inputs_file: StrPath | None = None,
    mesh: Any = None,
) -> Problem:
    """`source` is a whole module, already known to be valid Python."""
    named = sweep(axes)[0]
    dtypes = {axis: value for axis, value in named.items() if isinstance(value, str)}
    definition = _Reader(source, dtypes).definition(name, None if mesh is None else Mesh.of(mesh))
    template: dict[str, Any] = {"axes": {}, "inputs": {}, "tolerance": tolerance}
    blob = None if inputs_file is None else find_blob(str(Path(inputs_file).expanduser()), None).absolute()
    header = read_header(blob) if blob else {}
    if blob and not header.keys() & definition.inputs.keys():
        raise BadInput(f"{inputs_file}: none of its tensors is named like an input of run. {choices('', header)}")
    is_in_project = not Path(inputs_file or "").expanduser().is_absolute()
    path = aliased(str(blob), current_folder() if is_in_project else None) if blob else ""
    roots = [blob.parents[without_alias(path).count("/")]] if blob else []
    for input_name, spec in definition.inputs.items():
        if input_name in header:
            template["inputs"][input_name] = {"type": "safetensors", "path": path, "tensor_key": input_name}
            sizes = zip(spec.shape or (), header[input_name][1], strict=False)
            template["axes"] |= {axis: size for axis, size in sizes if axis in definition.var_axes}
        elif definition.custom_inputs_entrypoint:
            continue  # an input that a workload does not list comes from the generator, if that supplies it
        elif spec.default is not None:
            template["inputs"][input_name] = {"type": "scalar", "value": spec.default}
        elif spec.shape is None and not spec.range and input_name not in named:
            raise BadInput(f"{name}: the scalar {input_name} has no value. Give it a default, or add {input_name}=…")
        else:
            template["inputs"][input_name] = {"type": "random"}
    if missing := [axis for axis in definition.var_axes if axis not in named and axis not in template["axes"]]:
        example = " ".join(f"{axis}=128,1000" for axis in missing)
        raise BadInput(f"{name}: no values for {', '.join(missing)}. Add them after the name: {example}")
    if definition.custom_inputs_entrypoint:  # the generator may use axes that no shape mentions
        template["axes"] |= {axis: 0 for axis in named if axis not in (*definition.axes, *definition.inputs, *dtypes)}
    problem = with_axes(Problem(definition, [Workload.parse(template, name)], roots), axes)
    for workload in problem.workloads:
        with blaming(origin_of(problem, workload)):
            check_blobs(problem, workload)
    return problem


class _Reader:
    """Reads a Definition from the annotations of `run`, and collects the axes that they mention."""

    def __init__(self, source: str, dtypes: dict[str, str]) -> None:
        """`dtypes` has the first value of each dtype axis."""
        self.source, self.dtypes = source, dtypes
        self.functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
        self.axes: dict[str, dict[str, str]] = {}

    def definition(self, name: str, mesh: Mesh | None) -> Definition:
        run = self.functions.get("run")
        if run is None:
            raise BadInput(f'{name}: define the reference as, say, `def run(x: "float32[M, N]") -> "float32[M, N]":`')
        data = {
            "name": name,
            "description": ast.get_docstring(run),
            "inputs": self.inputs(run),
            "outputs": self.outputs(run),
            "axes": self.axes,
            "reference": self.source,
            "mesh": mesh and mesh.shape,
            "custom_inputs_entrypoint": "inputs" if "inputs" in self.functions else None,
            "check_entrypoint": "check" if "check" in self.functions and not self.uses("check") else None,
        }
        return Definition.parse(data, name)

    def uses(self, name: str) -> bool:
        """A function that the source itself calls is a helper."""
        return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(ast.parse(self.source)))

    def inputs(self, run: ast.FunctionDef) -> dict[str, Any]:
        if run.args.vararg or run.args.kwarg:
            raise self.fault(run, "run must name each of its inputs, without * or **")
        positional = [*run.args.posonlyargs, *run.args.args]
        defaults = [*[None] * (len(positional) - len(run.args.defaults)), *run.args.defaults, *run.args.kw_defaults]
        inputs = {}
        for parameter, default in zip([*positional, *run.args.kwonlyargs], defaults, strict=True):
            if parameter.annotation is None:
                example = f'{parameter.arg}: "float32[M, N]" or {parameter.arg}: float = 1.0'
                raise self.fault(parameter, f"{parameter.arg} needs an annotation, such as {example}")
            _, spec = self.tensor(parameter.annotation)
            if default is not None and spec["shape"] is None:
                spec["default"] = self.number(default)
            inputs[parameter.arg] = spec
        return inputs

    def outputs(self, run: ast.FunctionDef) -> dict[str, Any]:
        parts: list[ast.expr]
        match run.returns:
            case None:
                raise self.fault(run, 'run needs a return annotation, such as -> "float32[M, N]" or -> None')
            case ast.Constant(value=None):
                parts = []
            case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Subscript(slice=ast.Tuple(elts=parts)) if all(
                isinstance(part, ast.Constant) or ast.unparse(part) in ("float", "int", "bool") for part in parts
            ):
                pass
            case single:
                parts = [single]
        outputs = {}
        for position, part in enumerate(parts):
            name, spec = self.tensor(part)
            name = name or ("out" if len(parts) == 1 else f"out{position}")
            if spec["strided"]:
                raise self.fault(part, "only an input can be strided. A kernel may return any layout")
            if name in outputs:
                raise self.fault(part, f"two outputs are called {name}")
            outputs[name] = spec
        return outputs

    def tensor(self, node: ast.expr) -> tuple[str | None, dict[str, Any]]:
        text = str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)
        if strided := _STRIDED.search(text):
            text = text[: strided.start(1)] + text[strided.end(1) :]
        placed = _PLACEMENT.search(text)
        parts = _ANNOTATION.fullmatch(_PLACEMENT.sub("", text, 1))
        if not parts or isinstance(node, ast.Subscript) or parts["dtype"] == "Tensor":
            raise self.fault(
                node,
                f'cannot read {text!r}. Write a string such as "float32[M, N]", "int64[M] in 0..V" or "int8[N] S[0]"',
            )
        try:
            require_plain_list(text)
            dtype = (
                parts["dtype"] if parts["shape"] is not None else _PYTHON_SCALARS.get(parts["dtype"], parts["dtype"])
            )
            if len(dtype) <= 2 and dtype.isupper() and dtype not in self.dtypes:
                raise ValueError(f"the dtype {dtype} has no values. Add them after the name: {dtype}=float32,bfloat16")
            spec: dict[str, Any] = {"dtype": known_dtype(self.dtypes.get(dtype, dtype)), "shape": None}
            spec |= {"placement": placed and placed[1], "strided": True if strided else None}
            spec["dtype_axis"] = dtype if dtype in self.dtypes else None
            if parts["shape"] is not None:
                sizes = parts["shape"].strip().removesuffix(",")
                spec["shape"] = [self.dimension(size.strip()) for size in sizes.split(",")] if sizes else []
            if parts["low"]:
                spec["range"] = [self.declare(parts["low"]), self.declare(parts["high"])]
        except ValueError as error:
            raise self.fault(node, str(error)) from None
        return parts["name"], spec

    def dimension(self, text: str) -> str:
        """The axis for a dimension. An expression becomes an axis named by its own text."""
        self.declare(text)
        if not text.isdecimal() and not text.isidentifier():
            self.axes[text] = {"type": "expr", "expression": text}
        return text

    def declare(self, text: str) -> str:
        expression = parse_expression(text)
        for name in sorted(expression.names, key=text.index):
            self.axes.setdefault(name, {"type": "var"})
        return expression.text

    def number(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return node.value
        try:
            return parse_expression(ast.unparse(node)).value({})
        except BadInput:
            raise self.fault(node, "a scalar input's default must be written as a number") from None

    def fault(self, node: ast.expr | ast.stmt | ast.arg, message: str) -> BadInput:
        place = Location.in_lines(self.source.split("\n"), node.lineno, "the reference", node.col_offset)
        return BadInput(f"{message}\n{place}")
