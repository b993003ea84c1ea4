"""CUDA that is only launched by hand has no `run` to tell its launches, so each kernel is taken as it stands."""

from collections.abc import Mapping, Sequence

from ...cxx.launches import MAX_THREADS, Shape
from ...cxx.program import Program
from ...devices.base import Device
from ...errors import BadInput, choices
from ...languages.cuda.launch_lines import shape_of
from ...languages.cuda.module import Module
from ...languages.cuda.packing import instance
from ...tensors.dtypes import torch_dtype
from .cuda_launches import CudaRecorder
from .entries import Launch, Launches, launch_bound

_USUAL_THREADS = 256


def add_every_kernel(
    program: Program,
    template: Mapping[str, int | str],
    block: Sequence[int] | None,
    shared: int,
    device: Device,
    recorder: CudaRecorder,
    launches: Launches,
) -> None:
    """In `template`, text is the name of a dtype."""
    module, names, left_out = Module(program, None), [], []
    known = dict.fromkeys(each.name for function in module.kernels for each in function.template if each.name)
    for name in template.keys() - known.keys():
        raise BadInput(f"No kernel in {program.entry} has a template parameter {name}. {choices(name, known)}")
    values = {name: torch_dtype(value) if isinstance(value, str) else value for name, value in template.items()}
    for function in module.kernels:
        try:
            names.append(instance(function, [None] * len(function.parameters), values))
        except BadInput as untold:
            left_out.append(str(untold))
    if left_out and not names:
        raise BadInput(left_out[0])
    launches.notes += left_out
    module.load(device, names)
    for name in dict.fromkeys(names):
        binary = recorder.binaries[name]
        threads = bound if (bound := launch_bound(binary)) < MAX_THREADS else _USUAL_THREADS
        shape = shape_of(1, list(block), shared) if block else Shape((1, 1, 1), (threads, 1, 1), shared)
        launches.add(Launch(binary, shape, has_grid=False))
    if names and not block:
        launches.notes.append(
            f"Nothing says how these kernels are launched, so a block is taken to have {_USUAL_THREADS} threads, or "
            "those of its __launch_bounds__. Say otherwise with --block and --shared."
        )
