"""Faults and warnings without a GPU."""

import re

import pytest
import torch
from support import CUDA_ADD, by_hand, kernel, observed, only

import kernellab as kl
from kernellab.emulate.ptx.table import build_engine
from kernellab.errors import CompileError, KernelFault, Unsupported

PREAMBLE = "#include <assert.h>\n__constant__ float table[4]; __device__ float scratch[8];\n"
# The compiler would drop shared memory that nothing reads.
TAIL = "if (never) x[never] = s[never] + after[never]; }"
HEAD = "__global__ void k(float* x, int never) { __shared__ float s[64], after[64]; int t = threadIdx.x;\n"


def launch(body, blocks=2, threads=64, shared=0):
    """The body starts on line 4."""
    x = torch.zeros(128)
    return observed(lambda: by_hand(f"{PREAMBLE}{HEAD}{body}\n{TAIL}").k[blocks, threads, shared](x, 0)), x


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (
            "x[blockIdx.x * 64 + t + 1] = 1;",
            "write at x[128] by thread (63, 0, 0) of block (1, 0, 0): x has 128 elements",
        ),
        ("x[t] = x[t - 1];", "read at x[-1] by thread (0, 0, 0) of block (0, 0, 0)"),
        ("x[t * 100000] = 1;", "write at x[100000] by thread (1, 0, 0)"),
        ("atomicAdd(x + 128, 1.f);", "atomic update at x[128]"),
        (
            "s[t + 1] = 1; after[t] = 1;",
            "write in shared memory, at s[64] by thread (63, 0, 0) of block (0, 0, 0): s has 64",
        ),
        ("after[t - 1] = s[t] = 1;", "in shared memory, at after[-1]"),
        ("extern __shared__ float d[]; d[t] = 1;", "at d[4] by thread (4, 0, 0) of block (0, 0, 0): d has 4 elements"),
        ("x[t] = table[t];", "read at table[4]"),
        ("scratch[t] = 1;", "write at scratch[8]"),
        ("float* nothing = (float*)size_t(never); x[0] = nothing[t];", "through a null pointer"),
        ("memcpy(x + 120, s, 64);", "write at x[128]"),
        (
            "float own[4] = {}, next[4] = {}; own[t] = next[t % 4] = t; x[t] = own[never] + next[never];",
            "of a local array",
        ),
        ("*(float4*)(x + 2 * t) = float4{};", "Misaligned 16-byte write at x[2] by thread (1, 0, 0)"),
        ("*(float2*)(s + t) = float2{};", "Misaligned 8-byte write at s[1]"),
        ("if (t < 16) __syncthreads();\ns[t] = 1; __syncthreads();", "Divergent barrier"),
        ("for (int i = t; i < 96; i += 64) __syncthreads();\ns[t] = 1; __syncthreads();", "waits at another barrier"),
        ("if (t < 8) x[t] = __shfl_sync(~0u, t, 0);\n__syncthreads();", "lanes 0xffffffff, and lane 8 never comes"),
        ("__syncwarp(0xffff);", "leaves out lane 16"),
        ("assert(t + blockIdx.x < 64);", "`t + blockIdx.x < 64` failed in thread (63, 0, 0) of block (1, 0, 0)"),
        ("x[t] = 100 / (t - 5);", "division by zero in thread (5, 0, 0)"),
    ],
)
def test_a_fault_names_its_line_block_and_thread(body, said):
    with pytest.raises(KernelFault) as caught:
        launch(body, shared=16)
    assert said in str(caught.value)
    assert "k.cu, line 4" in str(caught.value)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s[t] = t;\nx[t] = s[t / 2];", {("race", 4, 5)}),
        ("s[t] = t; __syncwarp();\nx[t] = s[t % 32];", {("race", 4, 5)}),
        ("s[t] = t; __syncthreads();\nx[t] = s[63 - t];\ns[t] = 0;", {("race", 5, 6)}),
        ("s[0] = t;", {("race", 4)}),
        ("s[t] = t; __syncthreads(); float v = s[0]; if (t == 0) s[0] = v + 1; __syncthreads(); x[t] = s[0];", set()),
        ("s[0] = t == 63;", {("race", 4)}),
        ("s[0] = 7; x[blockIdx.x * 64 + t] = s[0];", set()),
        ("if (t == 0) s[0] = 0; __syncthreads(); if (t % 3) s[0] = 1; __syncthreads(); x[t] = s[0];", set()),
        ("if (t < 9) s[0] = 7;\nx[t] = s[0];", {("race", 4, 5)}),
        ("if (t == 0) s[0] = 0;\natomicAdd(s, 1);", {("race", 4, 5)}),
        ("s[t] = t; __syncwarp(t % 32 < 16 ? 0xffff : 0xffff0000);\nx[t] = s[t & 47];", {("race", 4, 5)}),
        ("if (t < 63) s[t] = t; __syncthreads();\nx[t] = s[t];", {("unwritten", 5)}),
        ("if (blockIdx.x == 0) s[t] = t;\nx[blockIdx.x * 64 + t] = s[t];", {("unwritten", 5)}),
        ("x[blockIdx.x] += t;", {("race", 4)}),
        ("if (t > 40) return; x[blockIdx.x * 64 + t] = __shfl_down_sync(~0u, t, 1);", {("absent lane", 4)}),
        ("x += blockIdx.x * 64; x[t] = t; __syncthreads(); s[t] = x[63 - t];", set()),
        ("atomicAdd(s + t, 1);", {("unwritten", 4)}),
        ("s[t] = t; __syncthreads(); x[t] = s[63 - t]; __syncthreads(); s[t] = 0;", set()),
        ("s[t] = t; __syncwarp(); x[t] = s[t ^ 31];", set()),
        ("s[t] = t; __syncwarp(t % 32 < 16 ? 0xffff : 0xffff0000); x[t] = s[t ^ 15];", set()),
        ("((char*)s)[t] = t; x[t] = ((char*)s)[t];", set()),
        ("if (t == 0) s[0] = 0; __syncthreads(); atomicAdd(s, 1);", set()),
        ("if (t >= 40) return; s[t] = 1; __syncthreads(); x[t] = s[39 - t];", set()),
        ('float* own = new float[4]; own[3] = t; x[t] = own[3] + "text"[t % 4]; delete[] own;', set()),
    ],
)
def test_warnings_give_their_lines(body, expected):
    seen, _ = launch(body)
    assert {(finding.kind, *sorted(line.line for line in finding.lines)) for finding in seen.findings} == expected


def test_blocks_that_add_to_one_place_race():
    seen, _ = launch("if (t == 0) x[0] += 1;", blocks=5000)
    assert re.search(
        r"x\[0\]: a \w+ by thread .* of block .* and a \w+ by thread .* of block", seen.findings[0].message
    )


def test_unwritten_shared_memory_is_not_the_last_blocks():
    _, x = launch("if (blockIdx.x == 0) s[t] = 1; x[blockIdx.x * 64 + t] = s[t];")
    assert x[:64].eq(1).all() and x[64:].isnan().all()


RACY = CUDA_ADD.replace("    if (i < N)", "__shared__ int s[256];\ns[threadIdx.x] = i;\nif (s[0] >= 0 && i < N)")


def test_a_race_with_a_right_result_fails_and_is_a_warning_under_a_leaderboards_rules(tmp_path):
    strict = only(kl.bench(kernel(RACY), device="cpu"))
    assert strict.status == "RUNTIME_ERROR" and strict.message.startswith("Race in shared memory")
    results = kl.bench(kernel(RACY), device="cpu", rules="sol")
    assert results.passed
    assert [[line.line for line in finding.lines] for finding in only(results).findings] == [[5, 6]]
    assert "It has warnings." in repr(results) and "Put __syncthreads() between them" in repr(results)
    results.save(tmp_path / "traces.jsonl")
    assert kl.Trace.model_validate_json((tmp_path / "traces.jsonl").read_text()) == results.traces[0]
    with pytest.warns(RuntimeWarning, match="Race in shared memory"):
        kernel(RACY)(torch.ones(4), torch.ones(4))


def test_what_a_kernel_prints_reaches_the_log_before_its_fault():
    source = "#include <cstdio>\n" + CUDA_ADD.replace("if (i < N)", 'if (i == 2) printf("x is %.0f\\n", x[i] * 0 + 7);')
    result = only(kl.bench(kernel(source), device="cpu"))
    assert result.status == "RUNTIME_ERROR"
    assert re.match(r"Out-of-bounds read at [xy]\[100\]", result.log) and result.log.endswith("x is 7")


def hosted(body):
    """The body is on line 4."""
    source = "#include <cstdlib>\n__global__ void k(float* p) { extern __shared__ float d[]; p[threadIdx.x] = 1; }\n"
    return kernel(f"{source}void run(float* out, int N) {{\n{body}\n}}")(torch.ones(64), torch.ones(64))


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("k<<<N / 256, 256>>>(out);", r"grid \(0, 1, 1\) is empty"),
        ("k<<<1, 2048>>>(out); if (cudaGetLastError()) exit(1);", "2,048 threads"),
        ("k<<<1, 1, 50000>>>(out);", "(?s)50,000 bytes of shared memory.*cudaFuncSetAttribute"),
        ("cudaMemset(out, 0, N * 8);", "past the end of its tensor"),
        ("float h[64]; cudaMemcpy(h, out, 4, cudaMemcpyHostToDevice);", "not to device memory"),
        ("out[3] = 1;", r"Host code touches out\[3\]"),
        ("exit(3);", r"called exit\(3\)"),
    ],
)
def test_faults_of_host_code(body, said):
    with pytest.raises(KernelFault, match=said) as caught:
        hosted(body)
    assert "k.cu, line 4" in str(caught.value)


def test_kernels_cannot_reach_host_memory_or_freed_memory():
    with pytest.raises(KernelFault, match="Out-of-bounds write"):
        hosted("float on_host[4]; k<<<1, 4>>>(on_host);")
    with pytest.raises(KernelFault, match="Out-of-bounds write"):
        hosted("float* p; cudaMalloc(&p, 16); cudaFree(p); k<<<1, 4>>>(p);")


def test_host_code_may_ask_for_more_shared_memory_and_handle_errors():
    asked = "cudaFuncSetAttribute(k, cudaFuncAttributeMaxDynamicSharedMemorySize, 99000); k<<<1, N, 99000>>>(out);"
    assert hosted(asked).eq(1).all()
    with pytest.warns(RuntimeWarning, match="A GPU refuses this launch"):
        assert hosted("k<<<1, 4096>>>(out); if (cudaGetLastError() != cudaSuccess) k<<<1, N>>>(out);").eq(1).all()


def test_too_much_shared_memory():
    with pytest.raises((CompileError, KernelFault), match="shared"):
        launch("__shared__ float big[60000]; big[t] = t; __syncthreads(); x[t] = big[63 - t];")
    with pytest.raises(KernelFault, match=r"512 static and 232,448 dynamic"):
        launch("s[t] = t;", shared=227 * 1024)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("if (N == 4) out[0] = tex1Dfetch<float>(N, 0);", r"the instruction tex\.1d"),
        ('if (N == 4) asm volatile("suld.b.1d.b32.trap %0, [%1, {0}];" : "=r"(i) : "l"(x));', "the instruction suld"),
    ],
)
def test_an_instruction_that_the_engine_lacks_is_unsupported_when_it_is_reached(body, said):
    lacking = kernel(CUDA_ADD.replace("    if (i < N)", f"{body}\n    if (i < N)"))
    assert lacking(torch.ones(3), torch.ones(3)).eq(2).all()
    with pytest.raises(Unsupported, match=rf"(?s)cannot run {said}.*k\.cu, line 4"):
        lacking(torch.ones(4), torch.ones(4))


def test_a_library_that_is_not_installed_is_unsupported(monkeypatch):
    monkeypatch.setattr("kernellab.cuda.toolkit.cutlass_folders", list)
    source = "#include <cutlass/cutlass.h>\n" + CUDA_ADD.replace("    if (i < N)", "cutlass::half_t h; if (i < N)")
    with pytest.raises(Unsupported, match="pip install nvidia-cutlass"):
        kernel(source)(torch.ones(4), torch.ones(4))


def test_what_is_not_used_does_no_harm():
    source = "#include <cublas_v2.h>\n" + CUDA_ADD.replace(
        "    if (i < N)", '    if (N < 0) asm("trap;");\n    if (i < N)'
    )
    assert kernel(source)(torch.ones(4), torch.ones(4)).eq(2).all()


def test_without_a_compiler_the_message_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr("kernellab.emulate.cuda.backend.engine", build_engine)  # as in a new process
    with pytest.raises(Unsupported, match=r"apt install g\+\+"):
        kernel(CUDA_ADD)(torch.ones(4), torch.ones(4))
