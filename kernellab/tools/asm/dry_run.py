"""In a worker: calling a kernel's `run` on one workload, with its launches recorded and not run.

`LazyTensors` keeps a GPU-sized workload from costing memory or time. `dry_run` is what the worker is asked to call.
"""

import functools
import hashlib
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ... import host, lang
from ...cuda.backend import DEFAULT_SHARED, MAX_THREADS, Shape, Triple
from ...cuda.gpus import ARCHITECTURES, REGISTERS, WARP, Architecture
from ...cuda.program import Program
from ...device import cpu_device
from ...device.base import Device
from ...device.gpu import CudaDevice
from ...device.inputs import load_safetensors, make_inputs
from ...device.lazy import LARGE_WORKLOAD_BYTES, LazyTensors
from ...device.memory import allocate_outputs
from ...errors import BadInput, CompileError, choices
from ...lang.cuda.building import Module, instance
from ...lang.cuda.forms import shape_of
from ...lang.failures import describe, translate
from ...spec.definition import Definition
from ...spec.solution import Solution
from ...spec.workload import Workload
from ...tensors import torch_dtype
from ...worker.harness import Harness
from ...worker.messages import Role, Stage
from .launches import CudaRecorder, Launch, Launches, patched
from .result import Entry

_ALLOCATORS_ALIGNMENT = 16
_USUAL_THREADS = 256


@dataclass(frozen=True)
class ByHand:
    """How to launch CUDA that has no problem and no launch line."""

    template: dict[str, int | str]
    """The values of template parameters. A string is the name of a dtype."""
    block: Triple | None
    shared: int


@dataclass(frozen=True)
class AsmRequest:
    solution: Solution
    definition: Definition
    blob_roots: list[Path]
    arch: str
    config: int | None
    launch: Workload | ByHand


def dry_run(harness: Harness, request: AsmRequest) -> tuple[list[Entry], list[str]]:
    """The entries and the notes of an Assembly."""
    launches = Launches(ARCHITECTURES[request.arch])
    try:
        _record(harness, request, launches)
    except Exception as error:
        if not launches or isinstance(translate(error), CompileError) or isinstance(error, BadInput):
            raise
        launches.notes.append(f"The run stopped after these launches, which computed nothing. {describe(error)}")
    with harness.announcer.doing(Role.KERNELLAB):
        return launches.entries(), launches.notes


def _record(harness: Harness, request: AsmRequest, launches: Launches) -> None:
    owner, triton = request.solution.to_json(), None
    cuda = CudaRecorder(launches, functools.partial(harness.announcer.doing, stage=Stage.COMPILING))
    with harness.turn_of(Role.KERNEL, owner), ExitStack() as stack:
        stack.enter_context(_posing_as(launches.gpu))
        stack.enter_context(patched(torch, compile=functools.partial(_not_compiled, launches)))
        stack.enter_context(cpu_device().recording(cuda))
        # A kernel that is called by another opens its own device.
        stack.enter_context(patched(CudaDevice, cuda_backend=lambda _: cpu_device().cuda_backend()))
        if host.has_triton():
            from .triton_launches import TritonRecorder

            triton = TritonRecorder(launches, request.config, hashlib.sha256(owner.encode()).hexdigest())
            stack.enter_context(triton.recording())
        if isinstance(request.launch, ByHand):
            _add_every_kernel(Program.of(request.solution), request.launch, harness.device, cuda, launches)
        else:
            _run(harness, request, request.launch, launches)
    if request.config and not (triton and triton.has_tuned):
        raise BadInput(f"{request.solution.name} launches no autotuned kernel, so there is no configuration to choose.")


def _run(harness: Harness, request: AsmRequest, workload: Workload, launches: Launches) -> None:
    definition, cpu = request.definition, harness.device.torch_device
    with harness.announcer.doing(stage=Stage.LOADING):
        built = lang.build(request.solution, definition, harness.device).at(workload.axes)
    is_large = definition.count_bytes(workload.axes) > LARGE_WORKLOAD_BYTES
    stored = load_safetensors(definition, workload, request.blob_roots)
    with LazyTensors(is_large, lambda: bool(launches)) as mode:
        with harness.announcer.doing(Role.REFERENCE):
            stored = {name: t.clone() if t.data_ptr() % _ALLOCATORS_ALIGNMENT else t for name, t in stored.items()}
            inputs, _ = make_inputs(definition, workload, cpu, stored, None, 0)
            outputs = allocate_outputs(definition, workload.axes, cpu) if built.takes_outputs else []
        built.function(*inputs.values(), *outputs)
    if mode.has_read_made_up_value:
        launches.notes.append(
            "The run reads values that may not have been computed here. If its launches depend on them, "
            "they may differ on a GPU."
        )


def _add_every_kernel(
    program: Program, by_hand: ByHand, device: Device, recorder: CudaRecorder, launches: Launches
) -> None:
    """There is no `run` to call, so each `__global__` function counts as launched once."""
    template, block, shared = by_hand.template, by_hand.block, by_hand.shared
    module, names, left_out = Module(program, None), [], []
    known = dict.fromkeys(
        parameter.name for function in module.kernels for parameter in function.template if parameter.name
    )
    for name in template:
        if name not in known:
            raise BadInput(f"No kernel in {program.entry} has a template parameter {name}. {choices(name, known)}")
    values = {name: torch_dtype(value) if isinstance(value, str) else value for name, value in template.items()}
    for function in module.kernels:
        try:
            names.append(instance(function, [None] * len(function.parameters), values))
        except BadInput as error:  # a template parameter has no value
            left_out.append(str(error))
    if left_out and not names:
        raise BadInput(left_out[0])
    launches.notes += left_out
    module.load(device, names)
    for name in dict.fromkeys(names):
        binary = recorder.binaries[name]
        threads = bound if (bound := binary.launch_bound) < MAX_THREADS else _USUAL_THREADS
        shape = shape_of(1, list(block), shared) if block else Shape((1, 1, 1), (threads, 1, 1), shared)
        launches.add(Launch(binary, shape, has_grid=False))
    if names and not block:
        launches.notes.append(
            f"Nothing says how these kernels are launched, so a block is taken to have {_USUAL_THREADS} threads, or "
            "those of its __launch_bounds__. Say otherwise with --block and --shared."
        )


def _posing_as(gpu: Architecture) -> AbstractContextManager[None]:
    """Let torch.cuda describe the target, as host code chooses its grids by that. Memory sizes are an H100's."""
    major, minor = divmod(gpu.capability, 10)
    properties = SimpleNamespace(
        name=f"NVIDIA {gpu.gpu}",
        major=major,
        minor=minor,
        multi_processor_count=gpu.multiprocessors,
        max_threads_per_block=MAX_THREADS,
        max_threads_per_multi_processor=gpu.max_warps * WARP,
        regs_per_multiprocessor=REGISTERS,
        shared_memory_per_block=DEFAULT_SHARED,
        shared_memory_per_block_optin=gpu.max_block_shared_bytes,
        shared_memory_per_multiprocessor=gpu.shared_bytes,
        warp_size=WARP,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
    )
    return patched(
        torch.cuda,
        get_device_properties=lambda device=None: properties,
        get_device_capability=lambda device=None: (major, minor),
        get_device_name=lambda device=None: properties.name,
    )


def _not_compiled(launches: Launches, function: Any = None, **options: Any) -> Any:
    """On CPU tensors, torch.compile would spend half a minute on C++ that no GPU runs."""
    launches.notes.append("Kernels that torch.compile would generate are not shown.")
    return (lambda function: function) if function is None else function
