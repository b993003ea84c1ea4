"""`asm`: what NVIDIA's compilers make of a kernel, without a GPU.

A worker calls the kernel's `run` in a `dry_run`. There `triton_launches` and `launches` compile each launch for the
target and record it. The latter makes an `Entry` of the `result` from the compiler's `listings`. `view` shows the
result, and `magic` is `%asm`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ... import lang
from ...cuda.gpus import ARCHITECTURES, Architecture, architecture
from ...errors import BadInput, CompileError, KernelFault, KernelLabError, Unsupported, quoted
from ...lang.cuda.forms import shape_of
from ...lang.kernel import Kernel
from ...lang.python import home_modules
from ...locations import without_folders
from ...spec.base import known_dtype
from ...spec.problem import (
    Problem,
    blaming,
    check_blobs,
    check_workload,
    describe_axes,
    local_problem,
    origin_of,
    with_axes,
)
from ...spec.settings import DEFAULT_BUILD_TIMEOUT, DEFAULT_TIMEOUT, Settings
from ...spec.trace import Status
from ...spec.workload import Axes, Workload, sweep
from ...worker import Worker
from ...worker.messages import Fault, WorkerError
from . import view as view  # it registers how the result is shown
from .dry_run import AsmRequest, ByHand, dry_run
from .result import Assembly

_USUAL_ARCHITECTURE = "sm_90"
_ERRORS = {Status.COMPILE_ERROR: CompileError, Status.UNSUPPORTED: Unsupported, Status.INVALID_REFERENCE: BadInput}
_TOO_MUCH_SHARED = re.compile(r"uses too much shared data \((0x\w+) bytes, (0x\w+) max")
_DTYPE_VALUE = re.compile(r"(\w+)\s*=\s*(?!True|False)([A-Za-z][\w.]*)")


def asm(
    kernel: Kernel,
    arch: str | None = None,
    *,
    axes: Axes | None = None,
    config: int | None = None,
    block: int | Sequence[int] | None = None,
    shared: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    build_timeout: float = DEFAULT_BUILD_TIMEOUT,
) -> Assembly:
    """What NVIDIA's compilers make of each Triton or CUDA kernel that `kernel` launches. It needs no GPU.

    The result is a sequence of entries, with `registers`, `spill_bytes`, `shared_bytes`, `occupancy`, `ptx` and
    `sass`. The kernel's `run` is called in a worker process, where its launches are compiled and not run.

    arch: "sm_75" to "sm_121". By default that of the first GPU, or "sm_90".
    axes: one value for each of some axes, as "M=4096" or {"M": 4096}. The largest workload that fits them is taken.
    config: which configuration of an autotuned kernel to show, from 1. By default the first that fits.
    block, shared: the launch of CUDA that is only launched by hand. There, `axes` gives template parameters.
    timeout: the seconds that `run` may take. Compiling has `build_timeout`.
    """
    if not isinstance(kernel, Kernel):
        raise BadInput(f"asm takes a kernel made by kernel() or load_kernel(), not {quoted(kernel)}")
    if config is not None and (type(config) is not int or config < 1):
        raise BadInput(f"configurations are counted from 1, so {quoted(config)} is none")
    Settings.of({"timeout": timeout, "build_timeout": build_timeout})
    gpu, notes = _own_architecture() if arch is None else (architecture(arch), [])
    if kernel._is_only_launched_by_hand:
        problem, label = kernel.problem, ""
        shape = shape_of(1, 1 if block is None else block, shared)
        launch: Workload | ByHand = ByHand(
            _template_values(axes or ""), None if block is None else shape.block, shape.shared
        )
    elif block is not None or shared:
        raise BadInput(f"{kernel.name} says itself how it launches. block and shared are for CUDA that does not.")
    else:
        with blaming(kernel.name):
            lang.check(kernel.solution, kernel.problem.definition)
        workload = _largest_workload(kernel.problem, axes or "")
        typed = kernel.problem.definition.typed(workload.dtypes)
        problem = local_problem(replace(kernel.problem, definition=typed, workloads=[workload]))
        launch, label = problem.workloads[0], problem.workloads[0].describe()

    request = AsmRequest(kernel.solution, problem.definition, problem.blob_roots, gpu.name, config, launch)
    subject = f"{kernel.name} for {gpu.name}" + (f" on {label}" if label else "")
    with Worker("cpu", timeout, build_timeout, modules=home_modules(problem), leave_spare=True) as worker:
        try:
            entries, remarks = worker.call(dry_run, request)
        except WorkerError as error:
            raise _as_users_error(error.fault, worker.printed, subject, problem) from None
    notes += dict.fromkeys(remarks)
    if not entries:
        what = f"{subject} launches no Triton or CUDA kernel of its own, so there is nothing to show."
        raise BadInput(" ".join([what, *notes]))
    return Assembly(kernel.name, gpu.name, label, entries, notes)


def _own_architecture() -> tuple[Architecture, list[str]]:
    """That of the first GPU, or else the usual one. The list is of notes."""
    is_nvidias = torch.cuda.is_available() and not torch.version.hip
    name = "sm_{}{}".format(*torch.cuda.get_device_capability(0)) if is_nvidias else _USUAL_ARCHITECTURE
    if name in ARCHITECTURES:
        return ARCHITECTURES[name], []
    return ARCHITECTURES[_USUAL_ARCHITECTURE], [f"This machine's GPU is an {name}, whose limits are not known here."]


def _one_point(axes: Axes) -> dict[str, Any]:
    if not isinstance(axes, str | Mapping):
        raise BadInput(f'give axes as "M=4096 N=1024" or {{"M": 4096}}, not {quoted(axes)}')
    first, *more = sweep(axes)
    if more:
        raise BadInput(f"asm shows one workload, so give each axis one value, as in {describe_axes(first)}")
    return first


def _largest_workload(problem: Problem, axes: Axes) -> Workload:
    definition, point = problem.definition, _one_point(axes)
    if not problem.workloads and (missing := [axis for axis in definition.var_axes if axis not in point]):
        example = " ".join(f"{axis}=128" for axis in missing)
        raise BadInput(f"{problem.name} has no workloads. Give its axes values, as in {example}")
    workload = max(with_axes(problem, point).workloads, key=lambda workload: definition.count_bytes(workload.axes))
    with blaming(origin_of(problem, workload)):
        check_workload(definition, workload)
        check_blobs(problem, workload)
    return workload


def _template_values(axes: Axes) -> dict[str, int | str]:
    if isinstance(axes, Mapping):
        axes = " ".join(f"{name}={value}" for name, value in axes.items())
    dtypes: dict[str, str] = {}
    if isinstance(axes, str):
        try:
            dtypes = {name: known_dtype(dtype) for name, dtype in _DTYPE_VALUE.findall(axes)}
        except ValueError as error:
            raise BadInput(f"A template parameter takes a whole number or a dtype: {error}") from None
        axes = _DTYPE_VALUE.sub("", axes)
    numbers = _one_point(axes)
    for name, value in numbers.items():
        if not isinstance(value, int):
            raise BadInput(f"The template parameter {name} takes a whole number or a dtype, not {value}.")
    return numbers | dtypes


def _as_users_error(fault: Fault, printed: str, subject: str, problem: Problem) -> KernelLabError:
    """The error is saved with the notebook, so the problem's folders are taken out of it."""
    if fault.bad_input:
        return BadInput(fault.bad_input)
    folders = [*problem.blob_roots, *filter(None, [problem._home])]
    log = without_folders("\n".join(filter(None, [fault.message, printed])), folders)
    return _ERRORS.get(fault.status, KernelFault)(f"{subject}: {_reworded(log)}")


def _reworded(message: str) -> str:
    """ptxas complains of too much static shared memory in hexadecimal, and by the kernel's mangled name."""
    if not (found := _TOO_MUCH_SHARED.search(message)):
        return message
    return (
        f"It does not fit: a kernel has {int(found[1], 16):,} bytes of static shared memory, and may have "
        f"{int(found[2], 16):,}. Use less, or make it dynamic with `extern __shared__`."
    )
