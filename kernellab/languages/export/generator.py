"""A function for the reference that makes all of a problem's inputs, with nothing but torch."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from ...spec.definition import Definition, TensorSpec
from ...spec.dtypes import BITS, is_float, is_packed
from ...spec.expressions import parse_expression
from ...spec.problem import Problem
from ...spec.workload import CustomInput, Number, RandomInput, SafetensorsInput, Workload
from ...tensors.rules import NORMAL, default_range, rule_for
from .signatures import free_name


def with_generator(problem: Problem) -> Problem | None:
    """None where one function cannot make the inputs of all the workloads."""
    definition = problem.definition
    first, *others = (_expressions(definition, workload) for workload in problem.workloads)
    if first is None or any(other != first for other in others):
        return None
    defaults = {name: spec.default for name, spec in definition.inputs.items() if spec.default is not None}
    scalars = [_literal(defaults | workload.scalars) for workload in problem.workloads]
    distinct = list(dict.fromkeys(scalars))
    # A custom input has no value, so an extra axis says which scalars are a workload's.
    choice = free_name(
        "scalars", " ".join(axis for each in problem.workloads for axis in [*definition.axes, *each.axes])
    )
    function = free_name("all_inputs", definition.reference)
    lines = [f"def {function}(axes, device):", "    import torch", ""]
    if len(distinct) > 1:
        lines += ["    scalars = [", *(f"        {each}," for each in distinct), "    ]"]
        lines.append(f"    axes = {{**axes, **scalars[axes[{choice!r}]]}}")
    elif distinct != ["{}"]:
        lines.append(f"    axes = {{**axes, {distinct[0][1:]}")
    if own := definition.custom_inputs_entrypoint:
        lines.append(f"    made = {own}(axes, device)")
    lines += ["    return {", *(f"        {name!r}: {value}," for name, value in first.items()), "    }"]

    reference = definition.reference.rstrip() + "\n\n\n" + "\n".join(lines) + "\n"
    custom = dict.fromkeys(definition.inputs, CustomInput())
    workloads = [
        each.model_copy(
            update={"inputs": custom, "axes": each.axes | ({choice: distinct.index(values)} if distinct[1:] else {})}
        )
        for each, values in zip(problem.workloads, scalars, strict=True)
    ]
    definition = definition.model_copy(update={"reference": reference, "custom_inputs_entrypoint": function})
    return replace(problem, definition=definition, workloads=workloads)


def _expressions(definition: Definition, workload: Workload) -> dict[str, str] | None:
    axes, expressions = definition.resolve_axes(workload.axes), {}
    for name, spec in definition.inputs.items():
        source, made = workload.inputs.get(name), f"made[{name!r}]"
        if isinstance(source, SafetensorsInput):
            return None
        if isinstance(source, CustomInput):
            value = made
        elif name in workload.scalars or spec.default is not None:
            value = f"axes[{name!r}]"
        elif is_packed(spec.dtype) or _is_shaped(definition, name, axes):
            return None
        else:
            value = _random(spec)
        if source is None:
            value = f"{made} if {name!r} in made else {value}"
        if spec.shape is None:
            value = f"{'float' if is_float(spec.dtype) else 'bool' if spec.dtype == 'bool' else 'int'}({value})"
        elif not spec.shape and not isinstance(source, RandomInput):
            value = f"torch.as_tensor({value}, dtype=torch.{spec.dtype}, device=device)"
        expressions[name] = value
    return expressions


def _is_shaped(definition: Definition, name: str, axes: Mapping[str, int]) -> bool:
    spec = definition.inputs[name]
    return (
        is_float(spec.dtype) and not spec.range and rule_for(definition, name, spec.resolve_shape(axes)) is not NORMAL
    )


def _random(spec: TensorSpec) -> str:
    """As in tensors/inputs.py."""
    shape = f"[{', '.join(str(int(size)) if size.isdecimal() else f'axes[{size!r}]' for size in spec.shape or ())}]"
    bounds = [_over_axes(bound) for bound in spec.range or ()]
    if not is_float(spec.dtype):
        low, high = [f"int({each})" if "/" in each or "." in each else each for each in bounds] or default_range(
            spec.dtype
        )
        return f"torch.randint({low}, {high}, {shape}, dtype=torch.{spec.dtype}, device=device)"
    is_narrow = BITS[spec.dtype] < 16
    place = f"{shape}, dtype=torch.{'float32' if is_narrow else spec.dtype}, device=device"
    if bounds:
        values = f"torch.empty({place}).uniform_({', '.join(bounds)})"
    else:
        values = f"torch.randn({place})" + ".clamp_(-2, 2)" * is_narrow
    return values + f".to(torch.{spec.dtype})" * is_narrow


def _over_axes(expression: str) -> str:
    names = parse_expression(expression).names
    return re.sub(r"\w+", lambda word: f"axes[{word[0]!r}]" if word[0] in names else word[0], expression)


def _literal(values: Mapping[str, Number]) -> str:
    items = (
        f"{name!r}: {value if math.isfinite(value) else f'float({str(value)!r})'}" for name, value in values.items()
    )
    return "{" + ", ".join(items) + "}"
