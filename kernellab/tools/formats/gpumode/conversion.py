"""In a worker: running a GPU MODE problem on each of its cases, and writing a definition that fits them all."""

import ast
import keyword
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from ....check.guards import PoisonedAllocations
from ....compat import tree_flatten, tree_unflatten
from ....device.lazy import LazyTensors
from ....device.memory import poison_byte
from ....errors import BadInput
from ....lang.python import import_sources
from ....lang.source import as_identifier, unused_name
from ....locations import marker
from ....spec.base import BITS
from ....spec.definition import GPU_MODE, Definition
from ....spec.solution import SourceFile
from ....spec.workload import Workload
from ....tensors import dtype_name, tensors_of
from . import Cases

_TEST_BYTES = 64 << 20
"""A larger test is GPU-sized, like the benchmarks."""
_SCALARS = {bool: "bool", int: "int64", float: "float32"}
_REFERENCE = '''\
import torch
from torch.utils import _pytree

import reference as _own

_OTHER_ARGUMENTS = {others}


def inputs(axes, device):
    case = {{name: axes[name] for name in {keys}}} | _OTHER_ARGUMENTS[axes.get("case", 0)]{seed}
    leaves = _pytree.tree_leaves(_own.generate_input(**case))
    return {{name: leaf for name, leaf in zip({names}, leaves) if name}}


def pack({parameters}, axes):
    """What GPU MODE calls `data`. Its buffers for outputs are uninitialised."""
    return {data}


def unpack(output):
    return [leaf for leaf in _pytree.tree_leaves(output) if torch.is_tensor(leaf)]


def run({parameters}, *, axes):
    global _axes
    _axes = axes
    return unpack(_own.ref_kernel(pack({parameters}, axes)))


def check(inputs, got, expected):
    [{outputs}] = list(got.values())[:{count}]
    verdict = _own.check_implementation(pack(*inputs.values(), _axes), {output})
    # Older problems give only a message, which is empty if all is well.
    is_right, message = verdict if isinstance(verdict, tuple) else (not verdict, verdict)
    assert is_right, message
'''


@dataclass
class _Run:
    case: dict[str, Any]
    leaves: list[Any]
    """Of `data`, with meta tensors."""
    structure: Any
    outputs: list[torch.Tensor]
    output_structure: Any

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_of([self.leaves, self.outputs]))


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def convert(
    name: str, about: str, modules: Mapping[str, str], tests: Cases, benchmarks: Cases
) -> tuple[Definition, list[Workload]]:
    own = import_sources([SourceFile(path=path, content=text) for path, text in modules.items()], "reference.py")
    # Each round draws a seed of its own, so cases that differ only in theirs are one.
    distinct = {repr({**case, "seed": 0}): case for case in [*tests, *benchmarks]}
    runs = [_run(own, case) for case in distinct.values()]
    first = min(runs, key=lambda run: run.bytes)
    if any(_form(run) != _form(first) for run in runs):
        raise BadInput("the number of its tensors or of their dimensions differs between its cases, and must be fixed")
    runs += _probes(own, runs, first)
    axes = _Axes(runs)
    names, is_blank = list(_names(modules["reference.py"], first, axes.values)), _blanks(own, first.case)
    inputs, parts = dict[str, Any](), list[Any]()
    for at, (leaf, given) in enumerate(zip(first.leaves, names, strict=True)):
        if isinstance(leaf, torch.Tensor):
            spec = axes.spec(given, [run.leaves[at] for run in runs])
        else:
            spec = {"shape": None, "dtype": _SCALARS.get(type(leaf))}
        if is_blank[at]:
            sizes = "".join(f"{size}, " if size.isdecimal() else f"axes[{size!r}], " for size in spec["shape"])
            parts.append(_Code(f'torch.empty(({sizes}), dtype={leaf.dtype}, device="cuda")'))
        elif spec["dtype"]:
            inputs[given] = spec
            parts.append(_Code(given))
        else:
            parts.append(leaf)
    outputs = {}
    for at in range(len(first.outputs)):
        given = unused_name("out" if len(first.outputs) == 1 else f"out{at}", {*inputs, *axes.values}.__contains__)
        outputs[given] = axes.spec(given, [run.outputs[at] for run in runs])
    if not outputs or not inputs:
        raise BadInput("it needs an input, and ref_kernel must return a tensor")
    reference = marker(f"what kernellab adds to {name}") + _REFERENCE.format(
        others=axes.others,
        keys=axes.keys,
        seed='\n    case["seed"] = int(torch.randint(2**30, ()))' if "seed" in first.case else "",
        names=[given if given in inputs else None for given in names],
        parameters=", ".join(inputs),
        data=repr(tree_unflatten(parts, first.structure)),
        outputs=", ".join(outputs),
        count=len(outputs),
        output=repr(tree_unflatten(list(map(_Code, outputs)), first.output_structure)),
    )
    data = {"name": name, "description": about, "tags": [GPU_MODE], "inputs": inputs, "outputs": outputs}
    data |= {"axes": {axis: {"type": "var"} for axis in axes.values}, "reference": reference, "modules": modules}  # type: ignore[dict-item]
    definition = Definition.parse(data | {"custom_inputs_entrypoint": "inputs", "check_entrypoint": "check"}, name)
    tested = {repr({**case, "seed": 0}) for case in tests}
    workloads = [
        Workload(
            axes={axis: values[at] for axis, values in axes.values.items()},
            dtypes={axis: values[at] for axis, values in axes.dtypes.items()} or None,
            gpu_sized=run is not first and (key not in tested or run.bytes > _TEST_BYTES),
        )  # type: ignore[call-arg]
        for at, (key, run) in enumerate(zip(distinct, runs, strict=False))
    ]
    return definition, workloads


def _run(own: ModuleType, case: dict[str, Any]) -> _Run:
    """Large tensors are not computed, since only their shapes matter."""
    with LazyTensors(True, lambda: False), torch.no_grad():
        data = own.generate_input(**case)
        leaves, structure = tree_flatten(data)
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor | int | float | str | None):
                raise BadInput(f"its data holds a {type(leaf).__name__}, and a kernel takes tensors and numbers")
        returned = own.ref_kernel(data)
        outputs, output_structure = tree_flatten(tuple(returned) if isinstance(returned, tuple) else returned)
    if other := [leaf for leaf in outputs if not isinstance(leaf, torch.Tensor)]:
        raise BadInput(f"ref_kernel returns a {type(other[0]).__name__}, and a kernel gives tensors")
    return _Run(case, list(map(_hollow, leaves)), structure, list(map(_hollow, outputs)), output_structure)


def _probes(own: ModuleType, runs: Sequence[_Run], first: _Run) -> list[_Run]:
    """Further cases, to tell apart the arguments that are equal in all the given ones."""
    values, found = _Axes(runs).values, []
    for key in [key for key in values if key in first.case and list(values.values()).count(values[key]) > 1]:
        with suppress(Exception):  # they may have to be equal
            if _form(run := _run(own, first.case | {key: 2 * first.case[key]})) == _form(first):
                found.append(run)
    return found


def _hollow(leaf: Any) -> Any:
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if isinstance(leaf, torch.Tensor) else leaf


def _form(run: _Run) -> list[Any]:
    kinds = [
        leaf.dim() if isinstance(leaf, torch.Tensor) else _SCALARS.get(type(leaf), leaf)
        for leaf in (*run.leaves, *run.outputs)
    ]
    return [run.structure, run.output_structure, *kinds]


def _blanks(own: ModuleType, case: dict[str, Any]) -> list[bool]:
    """Which parts of `data` are as `torch.empty` left them. Those are buffers for outputs, and no inputs."""
    with PoisonedAllocations():
        leaves = tree_flatten(own.generate_input(**case))[0]
    return [
        isinstance(leaf, torch.Tensor)
        and leaf.dtype != torch.bool
        and bool(leaf.numel() and (leaf.reshape(-1).contiguous().view(torch.uint8) == poison_byte(leaf.dtype)).all())
        for leaf in leaves
    ]


def _names(source: str, run: _Run, axes: Mapping[str, Any]) -> Iterator[str]:
    """For each leaf of `data`: as in ref_kernel's `a, b = data`, with a dict's keys."""
    data, taken = (
        tree_unflatten(run.leaves, run.structure),
        {*axes, "axes", "case", "inputs", "pack", "torch", "unpack"},
    )
    parts = list(data) if isinstance(data, tuple | list) else [data]
    given = [f"data{at}" for at in range(len(parts))] if len(parts) > 1 else ["data"]
    function = next((node for node in ast.parse(source).body if getattr(node, "name", "") == "ref_kernel"), None)
    for node in ast.walk(function) if function else ():
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Name()) if len(targets) == len(parts):
                given = [ast.unparse(target) for target in targets]
                break
    for name, part in zip(given, parts, strict=True):
        for inner in _paths(name, part):
            taken.add(own := unused_name(as_identifier(inner), lambda word: word in taken or keyword.iskeyword(word)))
            yield own


def _paths(name: str, value: Any) -> Iterator[str]:
    if not isinstance(value, dict | tuple | list):
        yield name
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _paths(f"{name}_{key}", inner)


class _Axes:
    """The whole numbers among the cases' arguments, and an axis for each dimension that follows none of them."""

    def __init__(self, runs: Sequence[_Run]) -> None:
        cases = [{key: value for key, value in run.case.items() if key != "seed"} for run in runs]
        self.keys = [key for key in cases[0] if all(type(case.get(key)) is int and case[key] >= 0 for case in cases)]
        self.values = {key: [case[key] for case in cases] for key in self.keys}
        self.dtypes: dict[str, list[str]] = {}
        others = [{key: value for key, value in case.items() if key not in self.keys} for case in cases]
        self.others = [other for at, other in enumerate(others) if other not in others[:at]]
        """The remaining arguments. The axis `case` numbers them."""
        if len(self.others) > 1:
            self.values["case"] = list(map(self.others.index, others))

    def spec(self, name: str, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        dtypes = [dtype_name(tensor.dtype) for tensor in tensors]
        if unknown := set(dtypes) - BITS.keys():
            raise BadInput(f"its {name} is {unknown.pop()}, which kernellab cannot check")
        if dtype_axis := f"{name}_dtype" if len(set(dtypes)) > 1 else None:
            self.dtypes[dtype_axis] = dtypes
        shape = []
        for place, sizes in enumerate(map(list, zip(*(tensor.shape for tensor in tensors), strict=True))):
            axis = next((key for key, values in self.values.items() if values == sizes and key != "case"), None)
            if axis is None and len(set(sizes)) > 1:
                self.values[axis := f"{name}_{place}"] = sizes
            shape.append(axis or str(sizes[0]))
        return {"dtype": dtypes[0], "dtype_axis": dtype_axis, "shape": shape}
