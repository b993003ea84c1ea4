"""A kernel's two builds: its C for this CPU, which is run, and its PTX for the target, which must fit there."""

import ctypes
import functools
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_int64, c_void_p
from dataclasses import fields
from pathlib import Path
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, CUDAOptions, get_ptxas
from triton.compiler.compiler import compile as compile_triton
from triton.runtime.errors import OutOfResources, PTXASError

from ...cuda import ptxas
from ...cuda.backend import MAX_THREADS
from ...cuda.compiler import run_tool
from ...cuda.gpus import TENSOR_MEMORY_COLUMNS, WARP, Architecture, Residency
from ..toolchain import build_library, find_compiler
from .lower import USES_LIBDEVICE


def build(source: Any, metadata: Any, gpu: Architecture, will_run: bool) -> tuple[Any, str]:
    """Both, side by side. It raises as Triton would on that GPU.

    Returns the target's kernel, or else a failure of Triton's passes, in words.
    """
    with ThreadPoolExecutor(1) as pool:
        native = pool.submit(lambda: will_run and metadata.c_source and (runtime(), _build_kernel(metadata.c_source)))
        compiled, failure = None, ""
        try:
            _require_fit(compiled := _compile_for(gpu, source, metadata), gpu)
        except RuntimeError as error:
            if type(error) is not RuntimeError:
                raise
            failure = f"Triton cannot compile {metadata.name} for {gpu.description}: {error}. It has printed why."
        native.result()
    return compiled, failure


# For the CPU.

_COMMON_FLAGS = ["-O2", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-D_GNU_SOURCE", "-w"]
# The parts of -O3 that matter here. All of it takes longer to build, and unrolls short loops before vectorising them.
_GCC_FLAGS = ["-ftree-vectorize", "-fvect-cost-model=dynamic", "-fpeel-loops", "-fdisable-tree-cunrolli"]
_MOST_TO_VECTORISE, _MOST_TO_OPTIMISE = 3000, 6000


def _read(*names: str) -> str:
    return "".join((Path(__file__).with_name("c") / name).read_text(encoding="utf-8") for name in names)


def _flags(lines: int = 0) -> list[str]:
    """A huge kernel, such as a sort or a long `static_range`, trades its speed for a build of a few seconds."""
    if lines > _MOST_TO_VECTORISE:
        return [*_COMMON_FLAGS, *(["-Og"] if lines <= _MOST_TO_OPTIMISE else ["-O0", "-DHUGE_KERNEL"])]
    return _COMMON_FLAGS if find_compiler().is_clang else _COMMON_FLAGS + _GCC_FLAGS


def build_runtime() -> Path:
    source = _read("program.h", "../../team.h", "../../footprint.h", "runtime.c", "races.c", "launch.c", "dot.c")
    return build_library(source, [*_flags(), "-ffp-contract=fast", "-fwrapv", "-pthread"])


@functools.cache
def runtime() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build_runtime()), ctypes.RTLD_GLOBAL)  # kernels find its functions when they are loaded
    library.kl_launch.argtypes = [c_void_p, c_int64, c_char_p, *[c_int] * 4, c_void_p, c_int, c_int, c_void_p, c_void_p]
    return library


def _build_kernel(source: str) -> Path:
    # No fusing of multiplies with adds: each operation rounds as it does in torch.
    flags = [*_flags(source.count("\n")), "-ffp-contract=off", "-fno-plt", "-lm"]
    headers = ["program.h", "../../floats.h", "functions.h"]
    if source.startswith(USES_LIBDEVICE):
        headers.append("libdevice.h")
    return build_library(_read(*headers) + source, flags)


class NativeKernel:
    """It is loaded at its first launch. One that is only sampled, or runs as PTX, never is."""

    def __init__(self, source: str) -> None:
        self._source = source

    @functools.cached_property
    def loaded(self) -> tuple[int | None, int]:
        """Its function, and the bytes of scratch memory that it needs."""
        runtime()
        library = ctypes.CDLL(str(_build_kernel(self._source)))
        return ctypes.cast(library.program, c_void_p).value, c_int64.in_dll(library, "scratch_bytes").value


# For the target.


class NeverLoaded(GPUTarget):
    """A GPU that is compiled for, and is not there."""


class TargetBackend(CUDABackend):
    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return isinstance(target, NeverLoaded)

    def hash(self) -> str:
        return f"{super().hash()}-with-log-and-lines"

    def make_cubin(self, ptx: str, metadata: dict[str, Any], options: Any, capability: int) -> bytes:
        """Triton's own drops ptxas's log, and prints all the PTX if it fails."""
        architecture = re.findall(r"(?m)^\.target (\w+)", ptx)[0]
        flags = [
            "-v",
            "-lineinfo",
            "--regAllocOptLevel=2",
            f"--gpu-name={architecture}",
            *(options.ptx_options or "").split(),
        ]
        with tempfile.TemporaryDirectory(prefix="kernellab-") as folder:
            Path(folder, "k.ptx").write_text(ptx, encoding="utf-8")
            done = run_tool([get_ptxas(capability).path, *flags, "k.ptx", "-o", "k.cubin"], Path(folder))
            if done.returncode:
                raise PTXASError(done.stdout)
            metadata["ptxas_log"] = done.stdout
            return Path(folder, "k.cubin").read_bytes()


def _compile_for(gpu: Architecture, source: Any, metadata: Any) -> Any:
    options = {field.name: getattr(metadata, field.name) for field in fields(CUDAOptions)} | {"enable_fp_fusion": True}
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    return compile_triton(source, NeverLoaded("cuda", gpu.capability, WARP), options)


def _require_fit(compiled: Any, gpu: Architecture) -> None:
    """As Triton checks it when it loads a kernel. Its autotuner, and users' own code, catch this very error."""
    metadata = compiled.metadata
    registers = ptxas.usage(metadata.ptxas_log, compiled.name).registers
    most_warps = MAX_THREADS // WARP
    while not Residency(gpu, most_warps * WARP, registers, 0).blocks:
        most_warps -= 1
    for name, needed, limit in (
        ("shared memory", metadata.shared, gpu.max_block_shared_bytes),
        ("tensor memory", getattr(metadata, "tmem_size", 0) or 0, TENSOR_MEMORY_COLUMNS),
        ("threads", metadata.num_warps * WARP, most_warps * WARP),
    ):
        if needed > limit:
            error = OutOfResources(needed, limit, name)
            error.gpu = gpu.description
            raise error
