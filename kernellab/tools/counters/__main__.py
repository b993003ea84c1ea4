"""What ncu runs: a job's kernel once to build it, and once more with the profiler on."""

import sys
from pathlib import Path

import torch

from ... import lang
from ...device import open_device
from ...device.inputs import load_safetensors, make_inputs
from ...device.memory import Arena, allocate_outputs
from ...lang.python import reference_solution
from ...run.job import Job


def main(file: str, device_name: str) -> None:
    job, device = Job.model_validate_json(Path(file).read_text()), open_device(device_name)
    device.take_over_process()
    definition, workload, place = job.definition, job.workload, device.torch_device
    reference = lang.build(reference_solution(definition), definition, device)
    generator = reference.names.get(definition.custom_inputs_entrypoint or "")
    values, _ = make_inputs(definition, workload, place, load_safetensors(definition, workload), generator, job.seed)
    built = lang.build(job.solution, definition, device).at(workload.axes)
    for switch_on in (device.synchronize, torch.cuda.profiler.start):
        outputs = allocate_outputs(definition, workload.axes, place) if built.takes_outputs else []
        call = built.prepared(*Arena().inputs(values), *outputs)
        switch_on()
        call()
    torch.cuda.profiler.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
