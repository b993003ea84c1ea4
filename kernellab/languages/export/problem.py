"""A problem as SOL-ExecBench needs it: every input listed, and either all of them custom or none."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ...errors import BadInput
from ...spec.definition import Definition
from ...spec.dtypes import BITS, describe_bytes, is_float
from ...spec.problem import Problem, blaming, check_blobs, origin_of
from ...spec.workload import CustomInput, Input, RandomInput, SafetensorsInput, ScalarInput, Workload
from ...tensors.inputs import make_inputs
from ...tensors.rules import rule_for
from ..failures import errors_in_users_terms
from .generator import with_generator
from .signatures import reference_in_order

MAX_STORED_BYTES = 1_000_000_000


def portable_problem(problem: Problem, scratch: Path) -> Problem:
    """Any tensors that have to be stored are written into `scratch`."""
    for workload in problem.workloads:
        with blaming(origin_of(problem, workload)):
            check_blobs(problem, workload)
    given = problem.definition
    axes = {name: given.axes[name] for name in given.axis_order()}  # it works them out from the top
    definition = given.model_copy(update={"axes": axes, "reference": reference_in_order(given)})
    workloads = [_spelled_out(definition, workload) for workload in problem.workloads]
    problem = replace(problem, definition=definition, workloads=workloads)
    if all(_is_left_to_the_generator(definition, workload) for workload in workloads):
        return problem
    if any(_beyond_it(definition, workload) for workload in workloads) and (generated := with_generator(problem)):
        return generated
    return _with_stored_inputs(problem, scratch)


def _spelled_out(definition: Definition, workload: Workload) -> Workload:
    """Only what the definition's generator may make stays unlisted."""
    inputs: dict[str, Input] = {}
    for name, spec in definition.inputs.items():
        source = workload.inputs.get(name)
        if source is None and definition.custom_inputs_entrypoint:
            continue
        source = source or RandomInput()
        if isinstance(source, RandomInput) and spec.default is not None:
            source = ScalarInput(value=spec.default)
        if isinstance(source, ScalarInput):
            kind = float if is_float(spec.dtype) else bool if spec.dtype == "bool" else int
            source = ScalarInput(value=kind(source.value))
        inputs[name] = source
    return workload.model_copy(update={"inputs": inputs})


def _is_left_to_the_generator(definition: Definition, workload: Workload) -> bool:
    """SOL-ExecBench knows no defaults, so it would not pass them to the generator."""
    return bool(definition.inputs) and all(
        isinstance(workload.inputs.get(name), CustomInput) and spec.default is None
        for name, spec in definition.inputs.items()
    )


def _beyond_it(definition: Definition, workload: Workload) -> list[str]:
    """The inputs that SOL-ExecBench would not make as kernellab does, without a generator."""
    axes = definition.resolve_axes(workload.axes)
    by_its_rules = definition.model_copy(update={"input_rules": "sol-execbench"})

    def is_alike(name: str) -> bool:
        spec, shape = definition.inputs[name], definition.inputs[name].resolve_shape(axes)
        match workload.inputs.get(name):
            case SafetensorsInput():
                return True
            case ScalarInput(value=value):
                return math.isfinite(value)
            case RandomInput() if not spec.range and spec.dtype != "float64":
                return not is_float(spec.dtype) or rule_for(definition, name, shape) is rule_for(
                    by_its_rules, name, shape
                )
        return False

    return [name for name in definition.inputs if not is_alike(name)]


def _with_stored_inputs(problem: Problem, scratch: Path) -> Problem:
    """What is beyond SOL-ExecBench is drawn once, here."""
    definition, workloads, total = problem.definition, [], 0
    for number, workload in enumerate(problem.workloads):
        names, axes = _beyond_it(definition, workload), definition.resolve_axes(workload.axes)
        specs = [definition.inputs[name] for name in names]
        total += sum(math.prod(spec.resolve_shape(axes) or ()) * BITS[spec.dtype] // 8 for spec in specs)
        with blaming(origin_of(problem, workload)):
            if total > MAX_STORED_BYTES:
                raise BadInput(
                    f"SOL-ExecBench cannot make {', '.join(names)}, and storing them passes the limit of "
                    f"{describe_bytes(MAX_STORED_BYTES)}. Export fewer or smaller workloads."
                )
            with errors_in_users_terms():
                values, _ = make_inputs(definition, workload, torch.device("cpu"), {}, None, seed=0, only=names)
            inputs = workload.inputs | _store(values, scratch / f"inputs-{number}.safetensors")
        workloads.append(workload.model_copy(update={"inputs": {name: inputs[name] for name in definition.inputs}}))
    definition = definition.model_copy(update={"custom_inputs_entrypoint": None})
    return replace(problem, definition=definition, workloads=workloads)


def _store(values: dict[str, Any], file: Path) -> dict[str, Input]:
    inputs: dict[str, Input] = {}
    tensors = {}
    for name, value in values.items():
        if isinstance(value, torch.Tensor):
            tensors[name] = value.detach().clone(memory_format=torch.contiguous_format)
            inputs[name] = SafetensorsInput(path=str(file), tensor_key=name)
        elif value is not None and math.isfinite(value):
            inputs[name] = ScalarInput(value=value)
        else:
            raise BadInput(f"{name} is {value}, which SOL-ExecBench cannot take together with stored inputs.")
    if tensors:
        save_file(tensors, file)
    return inputs
