"""What orders memory between blocks, and between a copy and its reader."""

import pytest
import torch
from support import by_hand, kernel, observed, only, problem

import kernellab as kl
from kernellab.errors import KernelFault

LAST_BLOCK = """if (t == 0) { x[1 + b] = b; FENCE; is_last = atomicAdd(flag, 1) == gridDim.x - 1; } __syncthreads();
    if (is_last && t == 9) { FENCE; for (int at = 0; at < gridDim.x; at++) x[0] += x[1 + at]; }"""
LOCKED = "if (t == 0) { while (atomicCAS(flag, 0, 1)) {} FENCE; x[0] += b; FENCE; atomicExch(flag, 0); }"
CHAINED = "if (t == 0) { while (*(volatile int*)flag < b) {} FENCE; x[0] += b; FENCE; *(volatile int*)flag = b + 1; }"
RELEASED = """cuda::atomic_ref<int, cuda::thread_scope_device> turn(*flag);
    if (t == 0) { while (turn.load(cuda::memory_order_acquire) < b) {} x[0] += b; turn.store(b + 1, ORDER); }"""
BLOCKS = 40


def races(body, device="cpu"):
    head = "#include <cuda/atomic>\n" if "cuda::" in body else ""
    head += "__global__ void k(int* x, int* flag) { __shared__ int is_last; int t = threadIdx.x, b = blockIdx.x;\n"
    x, flag = (torch.zeros(size, dtype=torch.int32, device=device) for size in (BLOCKS + 1, 1))
    seen = observed(lambda: by_hand(f"{head}{body}\n}}").k[BLOCKS, 64](x, flag))
    return [finding.message for finding in seen.findings], x[0]


@pytest.mark.parametrize("body", [LAST_BLOCK, LOCKED, CHAINED, RELEASED], ids=["last", "lock", "chain", "release"])
def test_fences_order_blocks_and_without_them_it_is_a_race(body, device):
    fenced = body.replace("FENCE", "__threadfence()").replace("ORDER", "cuda::memory_order_release")
    assert races(fenced, device) == ([], sum(range(BLOCKS)))
    for weak in ("", "__threadfence_block()") if "FENCE" in body else ("",):
        found, _ = races(body.replace("FENCE", weak).replace("ORDER", "cuda::memory_order_relaxed"))
        assert found and found[0].startswith("Race in global memory, at x[")


WAIT, SET = "while (*(volatile int*)flag < b) {} __threadfence();", "*(volatile int*)flag = b + 1;"
BARRIERS = ["__syncthreads();", 'asm volatile("bar.sync 1, 64;" ::: "memory");']


@pytest.mark.parametrize("barrier", BARRIERS, ids=["whole", "named"])
@pytest.mark.parametrize(("signaller", "worker"), [(0, 40), (40, 0)])
@pytest.mark.parametrize(
    ("steps", "is_race"),
    [
        ("wait barrier work barrier fence set", False),
        ("wait barrier work fences barrier set", False),
        ("waits work barrier fence set", False),
        ("wait work barrier fence set", True),
        ("wait barrier work fence set", True),
        ("wait barrier work fences set", True),
        ("wait barrier work fence barrier set", True),
    ],
)
def test_a_flag_orders_only_the_warps_that_have_met_the_one_that_sets_or_awaits_it(
    steps, is_race, signaller, worker, barrier
):
    code = {
        "wait": f"if (t == {signaller}) {{ {WAIT} }}",
        "waits": WAIT,
        "barrier": barrier,
        "work": f"if (t == {worker}) x[0] += b + 1;",
        "fence": f"if (t == {signaller}) __threadfence();",
        "fences": "__threadfence();",
        "set": f"if (t == {signaller}) {SET}",
    }
    found, total = races(" ".join(code[step] for step in steps.split()))
    assert bool(found) == is_race
    assert "put __syncthreads()" in found[0] if is_race else total == sum(range(BLOCKS + 1))


GATHERING = """__device__ int flags[8]; __device__ float parts[256];
// launch: grid=1, block=8
__global__ void reset() { RESET; }
// launch: grid=8, block=32
__global__ void k(const float* x, const float* y, float* out) {
    int t = threadIdx.x, b = blockIdx.x;
    volatile int* polled = flags;
    parts[b * 32 + t] = x[b * 32 + t];
    __syncthreads();
    if (t == 0) { __threadfence(); SET; }
    if (b < 7) return;
    while (WAITS) {}
    __threadfence();
    __syncthreads();
    for (int i = t; i < 256; i += 32) out[i] = parts[i] + y[i];
}"""


@pytest.mark.parametrize(
    ("resets", "sets", "waits", "passes"),
    [
        (True, "polled[b] = 1", "t < 8 && !polled[t]", True),
        (True, "atomicAdd(flags, 1)", "__ldcv(flags) < 8", True),
        (False, "atomicAdd(flags, 1)", "*polled < 8", False),
        (True, "atomicAdd(flags, 1)", "*polled < 4", False),
        (True, "atomicAdd_block(flags, 1)", "*polled < 8", False),
    ],
)
def test_the_last_block_must_wait_for_all_the_others(resets, sets, waits, passes):
    source = GATHERING.replace("RESET", "flags[threadIdx.x] = 0" if resets else "")
    gathering = kernel(source.replace("SET", sets).replace("WAITS", waits), problem(axes="N=256"))
    found = only(kl.bench(gathering, device="cpu", check_only=True))
    assert (found.status == "PASSED") == passes, found.message
    assert passes or "Race in global memory" in found.message + str(found.findings)


def test_a_flag_passes_on_only_what_its_own_warp_has_learnt():
    relay = f"""if (b == 0 && t == 0) {{ x[0] = 1; __threadfence(); atomicExch(x + 1, 1); }}
    if (b == 1) {{ if (t == 0) while (!*(volatile int*)(x + 1)) {{}} BARRIER
        if (t == 40) {{ __threadfence(); {SET} }} }}
    if (b == 2 && t == 0) {{ {WAIT} x[0] += 1; }}"""
    assert races(relay.replace("BARRIER", BARRIERS[0])) == ([], 2)
    assert races(relay.replace("BARRIER", ""))[0]


@pytest.mark.parametrize(
    ("body", "is_race"),
    [
        ("if (t == 0) x[b] = x[b + 1] + 1;", True),
        ("if (t + b == 0) x[0] = 5; atomicAdd(x, 1);", True),
        ("if (b == 0 && t < 32) x[t] = t + 1; else if (b == 0) x[t / 2] += 1;", True),
        ("x[0] = 7;", False),
        ("int old = x[3], seen; do old = atomicCAS(x + 3, seen = old, max(old, t)); while (old != seen);", False),
        ("int* at = x + t % 8 + 2; if (*at < b) atomicMax(at, b);", False),
        ("if (x[t % 8 + 1] < b) atomicMax(x + t % 8, b);", True),
        ("atomicAdd(x, 1); if (x[0] == t) atomicAdd(flag, 1);", True),
        ("int old = x[0]; __syncthreads(); atomicAdd(x, old);", True),
        ("atomicAdd(x + t % 8, b);", False),
        ("if (t == 0) x[b] = b + 1; __syncthreads(); if (t == 63) x[b] *= 2;", False),
    ],
)
def test_races_in_global_memory(body, is_race):
    assert bool(races(body)[0]) == is_race


COOPERATIVE = """#include <cooperative_groups.h>
__global__ void k(const float* x, const float* y, float* out, int N) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[N - 1 - i] = x[N - 1 - i];
    cooperative_groups::this_grid().sync();
    out[i] += y[i];
}
void run(const float* x, const float* y, float* out, int N) {
    void* arguments[] = {&x, &y, &out, &N};
    if (N > 64) cudaLaunchCooperativeKernel((void*)k, N / 64, 64, arguments);
    else k<<<1, 64>>>(x, y, out, N);
}"""


def test_a_barrier_across_the_grid(device):
    add, (x, y), got = kernel(COOPERATIVE), torch.randn(2, 64 * 20, device=device), []
    assert not observed(lambda: got.append(add(x, y))).findings
    assert torch.equal(got[0], x + y)


def test_a_barrier_across_the_grid_needs_a_cooperative_launch_that_fits():
    for size, said in ((64, "needs cudaLaunchCooperativeKernel"), (64 * 5000, "needs all its 5,000 blocks at once")):
        with pytest.raises(KernelFault, match=said):
            kernel(COOPERATIVE)(torch.ones(size), torch.ones(size))


@pytest.mark.parametrize(
    ("waiting", "said"),
    [
        ("__pipeline_wait_prior(0); __syncthreads();", None),
        ("__pipeline_wait_prior(1); __syncthreads();", "still in flight"),
        ("__syncthreads();", "still in flight"),
        ("__syncthreads(); __pipeline_wait_prior(0);", "Race in shared memory"),
    ],
)
def test_a_copy_arrives_only_when_it_is_waited_for(waiting, said):
    kernels = by_hand(f"""#include <cuda_pipeline_primitives.h>
    __global__ void k(const float* x, float* out) {{
        __shared__ float s[2][64];
        int t = threadIdx.x;
        for (int at = 0; at < 2; at++) __pipeline_memcpy_async(&s[at][t], x + t, 4), __pipeline_commit();
        {waiting}
        out[t] = s[0][63 - t] + s[1][63 - t];
    }}""")
    x, out = torch.arange(64.0), torch.zeros(64)
    findings = observed(lambda: kernels.k[1, 64](x, out)).findings
    assert torch.equal(out, 2 * x.flip(0)) == (said is None)
    assert said in findings[0].message if said else not findings


def test_a_wait_on_a_plain_load_ends_and_is_a_race():
    found, total = races("if (b + t == 0) { while (!__ldcg(flag)) __nanosleep(9); x[0] = 5; } if (b == 30) *flag = 1;")
    assert total == 5 and "at flag[0]" in found[0]
