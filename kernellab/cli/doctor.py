"""`kernellab doctor`: what runs on this machine, and how to get the rest. Each part is tried, not just looked for."""

import tempfile
import textwrap
from collections.abc import Callable

from .. import cache, host
from ..cuda import compiler, nvcc, nvrtc, toolkit
from ..cuda.program import Program
from ..errors import CompileError, KernelLabError, Unsupported
from ..tools.batch.cluster import import_dask

_HEADERS = "#include <cuda_fp16.h>\n#include <mma.h>\n#include <cuda/std/type_traits>\n"
_ARCHITECTURE = "sm_80"
_TRITON = """
@triton.jit
def fill(out):
    tl.store(out, 1.0)

def run(x, out):
    fill[(1,)](out)
"""
_CUDA = "// launch: grid=1, block=1\n__global__ void fill(float* out) { *out = 1; }\n"


def report() -> str:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_name(index) for index in range(count)]
    parts: dict[str, Callable[[], str]] = {
        "torch": lambda: f"{torch.__version__}, on {host.cpu_name()}",
        "GPU": lambda: ", ".join(gpus) or _no_gpu(torch.version.cuda),
        "Cache": _try_cache,
    }
    for device, place in {"cpu": "the CPU", **({"cuda": "the GPU"} if gpus else {})}.items():
        parts[f"Triton on {place}"] = lambda device=device: _try_kernel(_TRITON, device)  # type: ignore[misc]
        parts[f"CUDA on {place}"] = lambda device=device: _try_kernel(_CUDA, device)  # type: ignore[misc]
    parts |= {
        "NVRTC": _try_nvrtc,
        "nvcc": _try_nvcc,
        "CUTLASS": _find_cutlass,
        "torch's C++ headers": _find_torch_headers,
    }
    parts["Dask, for --on"] = lambda: f"distributed {import_dask().__version__}"
    lines = []
    for name, attempt in parts.items():
        try:
            mark, text = "ok", attempt()
        except KernelLabError as error:
            mark, text = "missing", str(error)
        lines.append(f"{mark:9}{name:21}{textwrap.indent(text, ' ' * 30).lstrip()}")
    return "\n".join(lines)


def _no_gpu(cuda_version: str | None) -> str:
    from ..device import unusable_gpu

    if reason := unusable_gpu():
        raise Unsupported(f"{reason} Until then, kernels run on the CPU.")
    why = "torch sees none. If there is one, check nvidia-smi" if cuda_version else "this torch is built without CUDA"
    raise Unsupported(f"{why}. Kernels run on the CPU.")


def _try_cache() -> str:
    with cache.writing(cache.root()), tempfile.TemporaryFile(dir=cache.root()) as file:
        file.write(b"probe")
    return f"{cache.root()}, kept to {cache.size_limit().human_readable(decimal=True)}"


def _try_kernel(source: str, device: str) -> str:
    from ..lang.kernel import definition, kernel
    from ..run.bench import bench

    problem = definition('def run(x: "float32[1]") -> "float32[1]": return torch.ones_like(x)')
    (trace,) = bench(kernel(source, problem), device=device).traces
    if trace.evaluation and not trace.passed:
        raise Unsupported(trace.evaluation.message)
    return "a kernel builds and runs"


def _try_nvrtc() -> str:
    version = nvrtc.version()
    try:
        nvrtc.build(Program({"probe.cu": _HEADERS + _CUDA}, "probe.cu"), ["fill"], _ARCHITECTURE)
    except (CompileError, Unsupported):
        raise Unsupported(f"{version} is there, but not all of CUDA's headers. {toolkit.how_to_get_nvcc()}") from None
    return version


def _try_nvcc() -> str:
    nvcc.build_library(Program({"probe.cu": _CUDA}, "probe.cu"), ["fill"], _ARCHITECTURE)
    found = toolkit.find_nvcc()
    return f"{found.version}, at {found.path}"


def _find_cutlass() -> str:
    if not (folders := toolkit.cutlass_folders()) or not (folders[0] / "cutlass").is_dir():
        raise Unsupported(f"Only kernels that include it need it. {toolkit.GET_CUTLASS}")
    return str(folders[0])


def _find_torch_headers() -> str:
    return str(compiler.header_folders()[0])
