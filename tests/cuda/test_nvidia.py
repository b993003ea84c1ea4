"""The GPU's side, as far as it goes without one: real builds, and launches on a fake driver."""

import ctypes
import struct
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import CUDA_ADD, ROOT, kernel, slow

import kernellab as kl
from kernellab.cuda import compiler, nvcc, nvrtc, toolkit
from kernellab.cuda.backend import Arguments, Observer
from kernellab.cuda.driver import GpuBackend
from kernellab.cuda.program import Export, Kind, Program, Type
from kernellab.errors import CompileError, KernelFault, Unsupported

pytestmark = pytest.mark.skipif(not toolkit.header_folders(), reason="NVIDIA's packages are not installed")
HERE = Path(__file__).parent
USUAL = """
#include <algorithm>
#include <cassert>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <limits>
#include <math.h>
#include <mma.h>
#include <stdio.h>
#include "own.h"
extern "C" __global__ void plain(const __half2* __restrict__ x, std::int64_t n, uint8_t flag, Pair* pairs) {
    assert(n > 0);
    printf("%f %f", std::max(-INFINITY, std::exp(FLT_MAX)), std::numeric_limits<float>::lowest() * M_PI * SCALE);
}
namespace space { template <class T, int N> __global__ void general(T* x, double y) { x[N] = y; } }
"""


def program(source, **options):
    return Program({"k.cu": source, "own.h": "struct Pair { int a, b, c; };"}, "k.cu", **options)


def architecture_of(cubin):
    """The ELF header's flags hold it, in a byte that depends on the version of the format."""
    (flags,) = struct.unpack_from("I", cubin, 48)
    return f"sm_{flags >> 8 * (cubin[8] >= 8) & 255}"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_builds_the_usual_and_tells_the_signatures(architecture):
    usual = program(USUAL, cuda_flags=["-O3", "--use_fast_math", "-DSCALE=2"])
    assert nvrtc.understands(usual)
    cubin = nvrtc.build(usual, ["plain", "space::general<__nv_bfloat16, 3>"], architecture)
    assert architecture_of(cubin.unit.cubin) == architecture
    assert cubin.symbols[0] == "plain" and all(symbol.encode() in cubin.unit.cubin for symbol in cubin.symbols)
    assert cubin.types == [
        [
            Type(Kind.HALF, 2, True, 4),
            Type(Kind.SIGNED, 1, False, 8),
            Type(Kind.UNSIGNED, 1, False, 1),
            Type(Kind.OTHER, 1, True, 12),
        ],
        [Type(Kind.BFLOAT16, 1, True, 2), Type(Kind.FLOAT, 1, False, 8)],
    ]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_nvcc_builds_a_library_for_the_architecture(architecture):
    source = f"#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != {architecture[3:5]}0\n#error\n#endif\n{CUDA_ADD}"
    source += "void run(float* out, int N) { add<<<1, N>>>(out, out, out, N); }"
    library = ctypes.CDLL(
        str(nvcc.build_library(program(source, link_flags=["-lcuda", "-lm"]), ["add", "run"], architecture))
    )
    assert [len(Export.read(library, number).types) for number in (0, 1)] == [4, 2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it relies on the launch failing")
def test_a_host_function_gets_its_arguments_and_its_errors_are_told():
    source = f"#include <stdexcept>\n{CUDA_ADD}void run(float* out, int N) {{ *out = N; "
    source += 'if (N == 2) throw std::runtime_error("two"); if (N == 3) add<<<1, 1>>>(out, out, out, 1); }'
    gpu = SimpleNamespace(architecture="sm_90", enter=lambda: None)
    run, out = (
        GpuBackend(gpu, lambda: 0, nullcontext, Observer()).load(program(source), [], "run").host_function,
        torch.zeros(1),
    )
    for count, said in {
        2: "threw an exception: two",
        3: "A launch or a call to CUDA's runtime failed: .*(driver|device)",
    }.items():
        with pytest.raises(KernelFault, match=said):
            run.call(Arguments(struct.pack("QQ", out.data_ptr(), count), {}))
        assert out.item() == count


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA libraries to link")
@slow
def test_nvcc_builds_a_torch_extension_that_loads():
    # All of torch/extension.h would take nvcc minutes.
    source = f"#include <pybind11/pybind11.h>\n#include <c10/cuda/CUDAStream.h>\n{CUDA_ADD}"
    source += """int run(int n) {
        if (n < 0) add<<<1, 1, 0, c10::cuda::getCurrentCUDAStream()>>>(nullptr, nullptr, nullptr, 0);
        return n * c10::elementSize(c10::kFloat);
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }"""
    library = nvcc.build_extension(program(source, cuda_flags=["-O3", "-std=c++17"], link_flags=["-lcublas"]), "sm_90")
    assert compiler.import_module(library).run(2) == 8


def test_what_nvrtc_cannot_take_goes_to_nvcc(monkeypatch):
    backend = GpuBackend(SimpleNamespace(architecture="sm_80"), lambda: 0, nullcontext, Observer())
    with pytest.raises(CompileError, match=r'(?s)"count" is undefined.*k\.cu, line 4'):
        backend.load(program(CUDA_ADD.replace("< N", "< count")), ["add"], None)
    monkeypatch.setattr(GpuBackend, "_load_library", lambda *_: "by nvcc")
    assert backend.load(program(f"#include <map>\n{CUDA_ADD}"), ["add"], None) == "by nvcc"
    assert backend.load(program(CUDA_ADD, cuda_flags=["-Xptxas=-v"]), ["add"], None) == "by nvcc"


def test_without_nvcc_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(toolkit, "_nvcc_version", lambda _: None)
    with pytest.raises(Unsupported, match=r"pip install 'kernellab\[cuda\]'"):
        nvcc.build_library(program(CUDA_ADD), ["add"], "sm_80")


def test_what_only_a_gpus_compiler_rejects_is_rejected_without_one():
    source = "float on_host(float a) { return a; }\n" + CUDA_ADD.replace("x[i] +", "on_host(x[i]) +")
    with pytest.raises(CompileError, match=r"(?s)__host__ function.*line 5"):
        kernel(source)(torch.ones(4), torch.ones(4))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real driver")
def test_launches_as_the_driver_sees_them(tmp_path):
    fake = tmp_path / "libcuda.so.1"
    build = ["gcc", "-shared", "-fPIC", f"-I{toolkit.header_folders()[0]}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*build, HERE / "fake_driver.c", "-o", fake], check=True)
    script = "import runpy; runpy.run_path('tests/cuda/launch_on_fake.py')"
    done = subprocess.run([sys.executable, "-c", script, fake], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert {line for line in lines if line.startswith("context")} == {"context 101"}
    lines = [line for line in lines if not line.startswith("context")]
    _, x, out = lines.pop(4).split()
    assert lines[:4] == [
        "load ELF",
        "function _Z5scaleIfEvPKT_fmsPS0_",
        "allow 50000",
        f"launch 7 grid 16 2 1 block 32 2 1 shared 50000 stream 1234 with {x} 3fc00000 3e8 fffe {out}",
    ]
    assert lines[4].startswith(f"launch 7 grid 2 2 1 block 32 2 1 shared 5000 stream 1234 with {x} 3fc00000 64 fffe")
    assert "registers allow 512" in lines[5]
    assert "(1,024 static and 166,000 dynamic), and a block may have 166,912" in lines[6]
    assert lines[7:] == ["CUDA's driver failed in cuLaunchKernel: CUDA_ERROR_ILLEGAL_ADDRESS"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "host", ["", "void run(float* x, float* y, float* out, int N) { add<<<N / 256, 256>>>(x, y, out, N); }"]
)
def test_a_launch_keeps_its_place_in_torchs_current_stream(host):
    add = kernel(CUDA_ADD + host)
    x = torch.zeros(1 << 20, device="cuda")
    add(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x += 1
        assert add(x, x).eq(2).all()


@pytest.mark.parametrize(("version", "is_taken"), [(13010, True), (12080, False)])
def test_a_toolkits_headers_stand_in_for_the_part_that_torch_brings(tmp_path, monkeypatch, version, is_taken):
    partial, whole = tmp_path / "pip/include", tmp_path / "cuda/include"
    for folder, number in ((partial, 13000), (whole, version)):
        folder.mkdir(parents=True)
        (folder / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {number}\n")
    (whole / "crt").mkdir()
    (whole / "crt/mma.h").touch()
    (whole / "cccl").mkdir()
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", {"cudart": partial}.get)
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: toolkit.Nvcc(tmp_path / "cuda/bin/nvcc", ""))
    assert toolkit.header_folders.__wrapped__() == ([whole, whole / "cccl"] if is_taken else [partial])


def test_fast_math_is_only_for_a_solution_that_asks():
    spec = {"languages": ["cuda_cpp"], "entry_point": "k.cu::run"}
    solution = kl.Solution(name="k", definition="p", spec=spec, sources=[{"path": "k.cu", "content": ""}])
    assert Program.of(solution).cuda_flags == ["-O3"]
