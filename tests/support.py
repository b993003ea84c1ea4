"""Small things that many tests use."""

import json
import os
import textwrap
import time
from pathlib import Path

import pytest

import kernellab as kl
from kernellab import host
from kernellab.worker import Worker

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"

needs_triton = pytest.mark.skipif(not host.has_triton(), reason="Triton is not installed")
slow = pytest.mark.skipif(
    not os.environ.get("KERNELLAB_SLOW_TESTS"), reason="too slow for every run: set KERNELLAB_SLOW_TESTS=1"
)


def needs_sm(capability):
    """It matters only on a GPU. What is Hopper's alone, no later GPU has."""
    import torch

    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    lacks = major != 9 if capability == 90 else 10 * major + minor < capability
    return pytest.mark.skipif(lacks, reason=f"it needs sm_{capability}")


ADD = """
def run(x: "float32[N]", y: "float32[N]") -> "float32[N]":
    return x + y
"""
CUDA_ADD = """\
// launch: grid=cdiv(N, 256), block=256
__global__ void add(const float* x, const float* y, float* out, int N) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < N) out[i] = x[i] + y[i];
}
"""
TRITON_ADD = """\
@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

def run(x, y, out):
    add[(triton.cdiv(len(x), 128),)](x, y, out, len(x), BLOCK=128)
"""


class PlayedGpu(Worker):
    """It is on the CPU, and says that it is not."""

    @property
    def machine(self):
        real = super().machine
        gpu = real.environment.model_copy(update={"device": "cuda:0", "hardware": "NVIDIA A100-SXM4-80GB"})
        return real.model_copy(update={"environment": gpu})


def problem(source=ADD, axes="N=100", name="add", **options):
    return kl.definition(textwrap.dedent(source), axes, name=name, **options)


def kernel(source, for_problem=None, name="k", **options):
    return kl.kernel(textwrap.dedent(source).lstrip("\n"), for_problem or problem(), name=name, **options)


def statuses(results):
    return [trace.evaluation.status for trace in results.traces]


def only(results):
    (trace,) = results.traces
    return trace.evaluation


def definition_data(**changes):
    return {**json.loads((CASES / "add" / "definition.json").read_text()), **changes}


def write_problem(folder, workloads=({"uuid": "a", "axes": {"N": 8}, "inputs": {}},), **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "definition.json").write_text(json.dumps(definition_data(**changes), indent=1))
    (folder / "workload.jsonl").write_text("".join(json.dumps(workload) + "\n" for workload in workloads))
    return folder


def cuda_add(index, block=256):
    """With offsets of that type."""
    return f"""// launch: grid=cdiv(N, {block}), block={block}
__global__ void k(const float* x, const float* y, float* out, long N) {{
    {index} i = ({index})blockIdx.x * {block} + threadIdx.x;
    if (i < N) out[i] = x[i] + y[i];
}}"""


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_alive(process):
    import psutil

    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def by_hand(source):
    """CUDA kernels with no problem, in a file called k.cu."""
    return kl.kernel(textwrap.dedent(source).lstrip("\n"), name="k")


def observed(launch):
    """What the checker sees while `launch` runs."""
    from kernellab.cuda.backend import Observations
    from kernellab.device import cpu_device

    with cpu_device().observer.observing(Observations()) as seen:
        launch()
    return seen
