"""`asm`, from a kernel to its entries and their view."""

import json
import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import CUDA_ADD, TRITON_ADD, by_hand, kernel, needs_triton, problem, slow

import kernellab as kl
from kernellab.cuda import sass
from kernellab.cuda.gpus import ARCHITECTURES
from kernellab.cuda.program import Program
from kernellab.device import cpu_device
from kernellab.device.lazy import LazyTensors
from kernellab.errors import BadInput, CompileError, KernelFault
from kernellab.tools.asm.launches import CudaRecorder, Launches
from kernellab.tools.asm.listings import global_access, uses_tensor_cores
from kernellab.tools.asm.result import Instruction, SourceLine

MATMUL = """\
@triton.autotune([triton.Config({"K": 1024}), triton.Config({"K": 32}), triton.Config({"K": 64})], key=[])
@triton.jit
def product(a, b, out, n, K: tl.constexpr):
    tl.static_assert(K < 1024)
    i, k = tl.arange(0, 64), tl.arange(0, K)
    left = tl.load(a + i[:, None] * n + k[None, :])
    right = tl.load(b + k[:, None] * n + i[None, :])
    total = tl.dot(left, right)
    tl.store(out + i[:, None] * n + i[None, :], total)

def run(a, b, out):
    product[(1,)](a, b, out, a.shape[1])
"""
SPILLING = """\
// launch: grid=1, block=THREADS, shared=N, THREADS=1024
template <int THREADS> __global__ void __launch_bounds__(THREADS) crowded(const float4* x, float* out) {
    __shared__ float tile[100];
    float4 kept[24];
    for (int i = 0; i < 24; i++) kept[i] = x[threadIdx.x + i * THREADS];
    tile[threadIdx.x % 100] = kept[0].x;  // <script>alert(1)</script>
    __syncthreads();
    for (int i = 0; i < 24; i++) out[i] = (((tile[i] + kept[i].x) * kept[i].y) + kept[i].z) * kept[i].w;
}
"""
HOST = """\
namespace { template <class T, int STEP> __global__ void scale(const T* x, T* out) {
    extern __shared__ char room[];
    out[threadIdx.x * STEP] = x[threadIdx.x] * room[threadIdx.x];
} }
__global__ void unused(float* out) { *out = 0; }
void run(const float* x, float* out, long N) {
    cudaDeviceProp gpu;
    cudaGetDeviceProperties(&gpu, 0);
    float* scratch;
    cudaMalloc(&scratch, N * sizeof(float));
    cudaMemsetAsync(scratch, 0, N * sizeof(float));
    int resident;
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, scale<float, 1>, 64, 70000);
    cudaFuncSetAttribute(scale<float, 1>, cudaFuncAttributeMaxDynamicSharedMemorySize, 70000);
    for (int i = 0; i < 3; i++) scale<float, 1><<<gpu.multiProcessorCount * resident, 64, 70000>>>(x, scratch);
    scale<float, 2><<<dim3(N >> 20, 2), dim3(32, 4), 70000>>>(scratch, out);
}
"""
EXTENSION = """\
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
template <class T> __global__ void twice(const T* x, T* out) { out[blockIdx.x] = x[blockIdx.x] * 2; }
torch::Tensor run(torch::Tensor x, torch::Tensor y) {
    TORCH_CHECK(x.is_cuda());
    const at::cuda::OptionalCUDAGuard guard(device_of(x));
    auto out = torch::empty_like(x);
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "twice", [&] {
        twice<<<x.numel(), 32, 0, at::cuda::getCurrentCUDAStream()>>>(x.data_ptr<scalar_t>(), out.data_ptr<scalar_t>());
    });
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
"""
TILES = """\
template <class T, int TILE> __global__ void flip(T* x) {
    __shared__ T tile[TILE][TILE];
    tile[threadIdx.y][threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
extern "C" __global__ void __launch_bounds__(64) clear(float* x) { *x = 0; }
"""


def lines_with(entry, pattern, listing="sass_lines"):
    return {entry.source[line.source].number for line in getattr(entry, listing) if re.search(pattern, line.text)}


@pytest.fixture(scope="module")
def crowded():
    return kl.asm(kernel(SPILLING, problem(axes="N=1000")), "sm_80")


@needs_triton
def test_triton_on_a_workload_that_no_memory_holds():
    source = """
    @triton.jit
    def total(x, out, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        row = tl.load(x + i, i < n)
        largest = tl.max(row)
        tl.store(out + i, row - largest, i < n)

    def run(x, y):
        assert x.is_cuda and torch.cuda.get_device_capability() == (8, 6)
        out = torch.zeros(len(x), device="cuda")
        for blocks in (1, len(x) // 1024):
            total[(blocks,)](x, out, len(x), BLOCK=1024)
        total[(torch.cuda.get_device_properties(0).multi_processor_count,)](y[1:], out, 1000, BLOCK=1024, num_warps=8)
        assert out[0].item() == 1, "not computed"
    """
    wide, narrow = result = kl.asm(kernel(source, problem(axes="N=100,2**36")), arch="sm_86")
    assert (wide.name, wide.grid, wide.block, wide.launches) == ("total", (2**26, 1, 1), (128, 1, 1), 2)
    assert (narrow.grid, narrow.threads, narrow.unaligned) == ((82, 1, 1), 256, ["the address of x", "n=1000"])
    assert 0 < wide.registers <= 40 and wide.spill_bytes == 0 and wide.shared_bytes == 16 and wide.occupancy == 1
    assert ".target sm_86" in wide.ptx and "tt.reduce" in wide.ttir and "#ttg.blocked" in wide.ttgir
    assert "LDG.E.128" in wide.sass and "LDG.E.128" not in narrow.sass
    # tl.max is inlined from Triton's own files.
    assert lines_with(wide, "LDG") == {4} and lines_with(wide, "SHFL") == lines_with(wide, "shfl", "ptx_lines") == {5}
    assert "All global accesses are 128 bits" in str(wide)
    assert re.search(r"No 128-bit.*not multiples of 16: the address of x, n=1000", str(narrow))
    assert re.search(r"(?s)stopped after these launches.*not computed.*line 14", str(result))


@needs_triton
def test_autotuning_and_tensor_cores():
    tuned = kernel(MATMUL, kl.load_problem("matmul"))
    (first,) = kl.asm(tuned, "sm_90")
    assert "configuration 2 of 3: K=32" in str(first) and "Configuration 1 cannot run" in str(first)
    assert re.search(r"Tensor cores are used: \d+ × HGMMA\S*, on line 8\.", str(first))
    (third,) = kl.asm(tuned, "sm_100", config=3)
    assert third.tuning.shown == 3 and third.tensor_memory_columns == 64 and "UTCHMMA" in str(third)
    with pytest.raises(BadInput, match="no configuration 4: product has 3"):
        kl.asm(tuned, config=4)


@needs_triton
@pytest.mark.parametrize(
    ("body", "error", "said"),
    [
        ("import ctypes; ctypes.string_at(0)", KernelFault, "crashed: Segmentation fault.\n.*line 7"),
        ("while True: pass", KernelFault, "still running after 0.5 s"),
        ("add[(1,)](x, y, out, 1, BLOCK=100)", CompileError, "k for sm_90 on N=100: .*power of 2\n.*line 3"),
        ("out.copy_(torch.compile(torch.add)(x, y))", BadInput, "no Triton or CUDA kernel of its own.*torch.compile"),
    ],
)
def test_a_run_that_fails_is_an_error_in_the_users_terms(body, error, said):
    failing = kernel(TRITON_ADD.rpartition("add[")[0] + body)
    with pytest.raises(error, match=said):
        kl.asm(failing, "sm_90", timeout=0.5 if "while" in body else 60)


def test_spills_and_shared_memory_of_a_launch_line(crowded):
    (entry,) = crowded
    assert (entry.name, entry.threads, entry.shared_bytes, entry.fits) == ("crowded<1024>", 1024, 1400, True)
    assert entry.registers <= 64 and entry.local_bytes >= entry.spill_bytes >= 4 * (24 * 4 - 64)
    assert lines_with(entry, "ld.global.v4", "ptx_lines") == {5} and lines_with(entry, "bar.sync", "ptx_lines") == {7}
    assert not entry.sass or (lines_with(entry, "LDG"), lines_with(entry, "BAR")) == ({5}, {7})
    assert "probe" not in entry.ptx
    assert f"Registers spill. A thread stores {entry.spill_bytes} bytes" in str(crowded)


def test_a_kernel_that_does_not_fit():
    large = kernel(SPILLING, problem(axes="N=80000"))
    (entry,) = result = kl.asm(large, "sm_75")
    assert (entry.fits, entry.occupancy) == (False, 0)
    assert "does not fit sm_75: it needs 80,400 bytes of shared memory" in str(result)
    hungry = kernel(SPILLING.replace("__launch_bounds__(THREADS)", ""))
    assert re.search(r"1,024 threads need \d+ registers each", kl.asm(hungry, "sm_75")[0].refusal)
    with pytest.raises(CompileError, match=r"for sm_80: It does not fit.* 65,536 bytes of static.* 49,152"):
        kl.asm(by_hand(TILES), "sm_80", axes="TILE=128")


def test_the_launches_of_host_code():
    first, second = kl.asm(kernel(HOST, problem(axes="N=2**35")), "sm_80")
    assert (first.name, first.grid, first.launches, first.shared_bytes) == ("scale<float, 1>", (216, 1, 1), 3, 70000)
    assert (first.occupancy, first.limited_by) == (4 / 64, ["shared memory"])
    assert (second.name, second.grid, second.block) == ("scale<float, 2>", (2**15, 2, 1), (32, 4, 1))
    assert max(line.number for line in first.source) == 4
    assert "cudaFuncSetAttribute" in second.refusal and "unused" not in second.ptx
    assert lines_with(second, "st.global", "ptx_lines") == {3} and (not second.sass or lines_with(second, "STG") == {3})


@slow
def test_the_launches_of_a_torch_extension():
    (entry,) = kl.asm(kernel(EXTENSION, problem(axes="N=2**30")), "sm_90", build_timeout=900)
    assert (entry.name, entry.grid, entry.occupancy, entry.limited_by) == (
        "twice<float>",
        (2**30, 1, 1),
        0.5,
        ["blocks"],
    )


def test_kernels_that_are_launched_by_hand():
    tiles = by_hand(TILES)
    (clear,) = result = kl.asm(tiles, "sm_90")
    assert (clear.name, clear.grid, clear.threads) == ("clear", None, 64) and "parameter TILE of flip" in str(result)
    flip, clear = kl.asm(tiles, "sm_90", axes={"TILE": 16, "T": torch.float64}, block=(16, 16), shared=100)
    assert (flip.name, flip.block, flip.shared_bytes) == ("flip<double, 16>", (16, 16, 1), 2148)
    assert "__launch_bounds__" in clear.refusal
    assert kl.asm(tiles, "sm_90", axes="T=fp64 TILE=8")[0].name == "flip<double, 8>"
    caller = "def run(x, y): tiles.flip[2, (8, 8)](x, TILE=8)"
    (flip,) = kl.asm(kernel(caller, namespace={"tiles": tiles}), "sm_90")
    assert (flip.name, flip.grid, flip.shared_bytes) == ("flip<float, 8>", (2, 1, 1), 256)


def test_without_a_disassembler_the_ptx_serves(monkeypatch):
    monkeypatch.setattr("kernellab.cuda.sass._disassemblers", list)
    monkeypatch.setattr("kernellab.cuda.sass._machine_code", sass._machine_code.__wrapped__)
    launches = Launches(ARCHITECTURES["sm_90"])
    with cpu_device().recording(CudaRecorder(launches, nullcontext)):
        by_hand(CUDA_ADD).add[1, 256](*torch.ones(3, 4), 4)
    (entry,) = launches.entries()
    assert entry.sass is None and "nvdisasm is not installed" in str(entry) and "Loads: 2 of 32 bits" in str(entry)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"arch": "hopper"}, "unknown architecture 'hopper'"),
        ({"axes": "N=1,2"}, "one value, as in N=1"),
        ({"axes": "M=1"}, "the axis M is unknown"),
        ({"axes": 5}, "give axes as"),
        ({"block": 32}, "says itself how it launches"),
        ({"config": 0}, "counted from 1"),
        ({"timeout": -1}, "seconds above 0"),
    ],
)
def test_bad_input(options, said):
    with pytest.raises(BadInput, match=said):
        kl.asm(kernel(CUDA_ADD), **options)


def test_fake_tensors_have_real_layouts_and_small_ones_real_values():
    with LazyTensors(True, lambda: False) as mode:
        x = torch.empty(2**20, 2**16).normal_()
        copy, lengths = x.T.clone(), torch.arange(4).cumsum(0)
        assert lengths[3].item() == 6 and not mode.has_read_made_up_value
        assert copy.stride() == (1, 2**16) and (x.data_ptr() % 16, x[:, 1:].data_ptr() % 16) == (0, 4)
        assert x.sum().item() == 0 and mode.has_read_made_up_value


@pytest.mark.parametrize(
    ("text", "access", "is_tensor_core"),
    [
        ("@!P0 LDG.E.U16.CONSTANT R2, desc[UR4][R2.64]", ("load", 16), False),
        ("LDG.E.LTC128B R2, [R2.64]", ("load", 32), False),
        ("LDGSTS.E.BYPASS.128 [R3], desc[UR4][R2.64]", ("load", 128), False),
        ("UTMASTG.2D [UR4]", ("store", None), False),
        ("LDS.128 R4, [R0]", None, False),
        ("LDGDEPBAR", None, False),
        ("HFMA2.MMA R7, -RZ, RZ, 1.875, 0", None, False),
        ("HMMA.1688.F32.TF32 R4, R8, R12, R4", None, True),
        ("@%p1 st.global.v2.b32 [ %rd1 + 0 ], { %r1, %r2 }", ("store", 64), False),
        ("cp.async.cg.shared.global [ %r1 + 0 ], [ %rd1 + 0 ], 0x10, %r2", ("load", 128), False),
        ("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%r1]", ("load", None), False),
        ("wgmma.fence.sync.aligned", None, False),
        ("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 { %f1 }", None, True),
    ],
)
def test_reading_instructions(text, access, is_tensor_core):
    found = global_access(text)
    assert (found and (found.direction, found.bits), uses_tensor_cores(text)) == (access, is_tensor_core)


@pytest.mark.parametrize("count", [1, 25])
def test_the_view_is_escaped_and_bounded(crowded, count):
    assert "&lt;script&gt;" in crowded._repr_html_() and not re.search("<(script|style)", crowded._repr_html_())
    source = [SourceLine("k.cu", number, "<é>" * 100) for number in range(300)]
    lines = [Instruction('LDL "<&>"' * 30, number % 300) for number in range(900)]
    huge = replace(crowded[0], name="<b>" * 99, source=source, sass_lines=lines, ptx_lines=lines, ttgir="<i>\n" * 9999)
    result = replace(crowded, entries=[huge] * count)
    bundle = {"text/plain": repr(result).splitlines(True), "text/html": result._repr_html_().splitlines(True)}
    assert len(json.dumps(bundle, indent=6, ensure_ascii=False).encode()) < 150_000
    assert "<i>" not in result._repr_html_() and "<b><b>" not in result._repr_html_()


def test_an_error_names_no_folder_of_the_problem():
    stored = replace(problem(), blob_roots=[Path("/data/private")])
    failing = kernel("def run(x, y):\n    print('/data/private/x')\n    raise OSError('/data/private/y')", stored)
    with pytest.raises(KernelFault, match=r"(?s)OSError: …/y.*…/x$"):
        kl.asm(failing, "sm_90")


def test_the_magic_shows_once(shell):
    shell.names["plain"] = kernel(CUDA_ADD)
    for line in ("%asm plain N=4096 --arch sm_80  # an A100", "entries = %asm plain --arch sm_80 N=4096"):
        (shown,) = shell(line).shown
        assert "for sm_80 (A100) on N=4096" in shown["text/plain"] and "kl-beside" in shown["text/html"]
    assert shell.names["entries"][0].grid == (16, 1, 1)
    assert "give one name" in shell.error("%asm") and "Traceback" not in shell.error("%asm plain --block a")


@pytest.mark.gpu
def test_the_driver_reports_the_same():
    from cuda.bindings import driver

    from kernellab.cuda import nvrtc
    from kernellab.cuda.driver import Gpu

    def compare(entry, handle):
        function, names = driver.CUfunction(int(handle)), driver.CUfunction_attribute

        def attribute(name):
            return driver.cuFuncGetAttribute(getattr(names, f"CU_FUNC_ATTRIBUTE_{name}"), function)[1]

        assert (entry.registers, entry.local_bytes) == (attribute("NUM_REGS"), attribute("LOCAL_SIZE_BYTES"))
        dynamic = entry.shared_bytes - attribute("SHARED_SIZE_BYTES")
        driver.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
        error, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, entry.threads, dynamic)
        capacity = torch.cuda.get_device_properties(0).max_threads_per_multi_processor
        assert not error and entry.occupancy == blocks * entry.threads / capacity and entry.sass
        return dynamic

    gpu = Gpu(0)
    for threads, shared in [(1024, 1000), (96, 0), (32, 0), (128, 60_000)]:
        cuda = kernel(SPILLING.replace("THREADS=1024", f"THREADS={threads}"), problem(axes=f"N={shared}"))
        cubin = nvrtc.build(Program.of(cuda.solution), [f"crowded<{threads}>"], gpu.architecture)
        assert compare(kl.asm(cuda)[0], *gpu.load(cubin.code, cubin.symbols)) == shared

    tuned, x = kernel(MATMUL, kl.load_problem("matmul")), torch.zeros(128, 4096, dtype=torch.float16, device="cuda")
    compiled = tuned.product.fn[(1,)](x, x, x, 4096, K=64)
    assert compare(kl.asm(tuned, config=3)[0], compiled.function) == compiled.metadata.shared
