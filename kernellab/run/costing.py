"""A worker's count of what a workload costs."""

import torch

from ..analysis.cost import function_cost
from ..analysis.cost.steps import Untraceable
from ..languages.failures import describe
from ..spec.definition import Definition
from ..spec.dtypes import is_packed
from ..spec.trace import Cost
from ..spec.workload import Workload
from ..tensors.dtypes import torch_dtype
from ..tensors.inputs import load_safetensors, make_inputs
from .activity import Party, Stage
from .harness import Harness, Subject
from .verdicts import uncounted


def count_cost(harness: Harness, reference: Subject, workload: Workload, allocates: bool) -> Cost:
    """With `allocates`, on the inputs of the workload's first round. Otherwise on their shapes alone."""
    job, definition = harness.job, harness.job.definition
    try:
        # Watching slows the reference down, which is not for `--timeout` to judge.
        with harness.turn_of(Party.REFERENCE, reference.owner, Stage.LOADING):
            if allocates:
                stored = load_safetensors(definition, workload, job.blob_roots)
                generator = reference.built.names.get(definition.custom_inputs_entrypoint or "")
                values, _ = make_inputs(definition, workload, harness.device.torch_device, stored, generator, job.seed)
                arguments = list(values.values())
            else:
                arguments = _hollow_inputs(definition, workload)
            return function_cost(reference.built.function, arguments, bool(definition.outputs))
    except Untraceable as reason:
        return uncounted(definition, workload, f"the reference cannot be traced, as {reason}")
    except Exception as error:
        return uncounted(definition, workload, f"tracing the reference failed: {describe(error).splitlines()[0]:.200}")


def _hollow_inputs(definition: Definition, workload: Workload) -> list[object]:
    axes, arguments = definition.resolve_axes(workload.axes), list[object]()
    for name, spec in definition.inputs.items():
        if (shape := spec.resolve_shape(axes)) is not None:
            shape = (*shape[:-1], shape[-1] // 2) if is_packed(spec.dtype) and shape else shape
            arguments.append(torch.empty(shape, dtype=torch_dtype(spec.dtype), device="meta"))
        elif (value := workload.scalars.get(name, spec.default)) is not None:
            arguments.append(value)
        else:
            raise Untraceable(f"{name} has no value until the inputs are made")
    return arguments
