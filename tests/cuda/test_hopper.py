"""TMA, mbarriers, wgmma and clusters."""

import pytest
import torch
from support import by_hand, kernel, needs_sm, observed, problem

from kernellab.errors import KernelFault

pytestmark = needs_sm(90)

PRODUCT = 'def run(a: "float16[M, K]", b: "float16[N, K]") -> "float32[M, N]": return a.float() @ b.float().T'
GEMM = r"""
#include <cuda.h>
#include <cuda_fp16.h>
using Map = const __grid_constant__ CUtensorMap;
__device__ unsigned in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ void fetch(void* to, const CUtensorMap& map, int column, int row, unsigned barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 :: "r"(in_shared(to)), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}
__device__ size_t described(const half* tile) { return in_shared(tile) >> 4 | 1 << 16 | 64ull << 32 | 1ull << 62; }

__global__ void gemm(Map a, Map b, float* out, int M, int N, int K) {
    __shared__ __align__(1024) half of_a[64][64], of_b[8][64];
    __shared__ size_t full;
    unsigned t = threadIdx.x, barrier = in_shared(&full), phase = 0;
    if (t == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(barrier));
    float d[4] = {};
    for (int k = 0; k < K; k += 64, phase ^= 1) {
        __syncthreads();
        if (t == 0) {
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 9216;" :: "r"(barrier));
            fetch(of_a, a, k, blockIdx.y * 64, barrier), fetch(of_b, b, k, blockIdx.x * 8, barrier);
        }
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                     :: "r"(barrier), "r"(phase) : "memory");
        asm volatile("wgmma.fence.sync.aligned;");
        for (int at = 0; at < 64; at += 16)
            asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                         : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                         : "l"(described(&of_a[0][at])), "l"(described(&of_b[0][at])));
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) :: "memory");
    }
    for (int at = 0; at < 4; at++) {
        int row = blockIdx.y * 64 + t / 32 * 16 + t % 32 / 4 + at / 2 * 8, column = blockIdx.x * 8 + t % 4 * 2 + at % 2;
        if (row < M && column < N) out[row * N + column] = d[at];
    }
}

CUtensorMap mapped(const half* matrix, cuuint64_t rows, cuuint64_t columns, unsigned box_rows) {
    CUtensorMap map;
    cuuint64_t sizes[] = {columns, rows}, strides[] = {2 * columns};
    unsigned box[] = {64, box_rows}, steps[] = {1, 1};
    cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, (void*)matrix, sizes, strides, box, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, {}, {});
    return map;
}
void run(const half* a, const half* b, float* out, int M, int N, int K) {
    gemm<<<dim3((N + 7) / 8, (M + 63) / 64), 128>>>(mapped(a, M, K, 64), mapped(b, N, K, 8), out, M, N, K);
}
"""


def multiply(source, k=136, device="cpu"):
    a, b = (torch.randint(-3, 4, (rows, k), device=device).half() for rows in (70, 20))
    return kernel(source, problem(PRODUCT, "M=64 N=8 K=64"))(a, b), a.float() @ b.float().T


def test_a_product_by_tma_and_wgmma_with_ragged_edges(device):
    results = []
    assert not observed(lambda: results.extend(multiply(GEMM, device=device))).findings
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("wait_group.sync.aligned 0", "wait_group.sync.aligned 1", "result of a wgmma is used .* still in flight"),
        ("[%0], 9216", "[%0], 9232", "Deadlock: .* waits for an mbarrier"),
    ],
)
def test_wrong_waits_fail(right, wrong, said):
    with pytest.raises(KernelFault, match=said):
        observed(lambda: multiply(GEMM.replace(right, wrong)))


def test_a_wait_for_the_wrong_phase_is_a_race():
    findings = observed(lambda: multiply(GEMM.replace("phase ^= 1", "phase = 0"), k=128)).findings
    assert "Race in shared memory" in findings[0].message and "still in flight" in findings[0].message


def test_a_tensor_map_that_the_driver_refuses():
    with pytest.raises(KernelFault, match="multiples of 16 bytes"):
        multiply(GEMM, k=68)


CLUSTER = """#include <cooperative_groups.h>
__global__ void __cluster_dims__(4) k(int* out) {
    __shared__ int own[32], total;
    auto cluster = cooperative_groups::this_cluster();
    int t = threadIdx.x;
    own[t] = 100 * blockIdx.x + t, total = 0;
    cluster.sync();
    out[64 * blockIdx.x + t] = cluster.map_shared_rank(own, (cluster.block_rank() + 1) % 4)[t];
    atomicAdd(cluster.map_shared_rank(&total, 0), 1);
    cluster.sync();
    out[64 * blockIdx.x + 32 + t] = total;
}"""


def test_blocks_of_a_cluster_reach_one_anothers_shared_memory(device):
    out = torch.zeros(8, 2, 32, dtype=torch.int32, device=device)
    assert not observed(lambda: by_hand(CLUSTER).k[8, 32](out)).findings
    assert out[:, 0, 5].tolist() == [100 * block + 5 for block in (1, 2, 3, 0, 5, 6, 7, 4)]
    assert out[:, 1, 0].tolist() == [128, 0, 0, 0] * 2


def test_faults_of_clusters():
    out = torch.zeros(8, 2, 32, dtype=torch.int32)
    with pytest.raises(KernelFault, match="not made of whole clusters"):
        by_hand(CLUSTER).k[6, 32](out)
    unordered = by_hand(CLUSTER.replace("cluster.sync();", "__syncthreads();", 1))
    assert "race" in {finding.kind for finding in observed(lambda: unordered.k[8, 32](out)).findings}


STORE = r"""__global__ void k(float* out, int stride, int step) {
    __shared__ __align__(128) float tile[128];
    tile[threadIdx.x] = threadIdx.x + step * blockIdx.x;
    asm volatile("BEFORE" ::: "memory");
    __syncthreads();
    if (threadIdx.x) return;
    asm volatile("AFTER COPY [%0], [%1], 512; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 :: "l"(out + stride * blockIdx.x), "r"(unsigned(__cvta_generic_to_shared(tile))) : "memory");
}"""
FENCE, COPY = "fence.proxy.async.shared::cta;", "cp.async.bulk.global.shared::cta.bulk_group"


def stored(before=FENCE, after="", copy=COPY, stride=128, step=1):
    source, out = STORE.replace("BEFORE", before).replace("AFTER", after).replace("COPY", copy), torch.zeros(256)
    return observed(lambda: by_hand(source).k[2, 128](out, stride, step)).findings, out


@pytest.mark.parametrize(("before", "after"), [(FENCE, ""), ("", FENCE), ("fence.proxy.async;", "")])
def test_a_proxy_fence_may_be_on_either_side_of_the_barrier(before, after):
    findings, out = stored(before, after)
    assert not findings and out[[5, 133]].tolist() == [5, 6]


@pytest.mark.parametrize("before", ["", "fence.acq_rel.gpu;", "fence.proxy.async.global;"])
def test_tma_needs_a_proxy_fence_after_a_threads_writes(before):
    (finding,), _ = stored(before)
    assert finding.kind == "race" and "fence.proxy.async" in finding.message and len(finding.lines) == 2


def test_wgmma_needs_one_too():
    start = 'asm volatile("wgmma.fence'
    patched = GEMM.replace(start, f"if (t < 64) of_b[0][t] = 0;\n__syncthreads();\n{start}")
    assert "a wgmma by thread" in observed(lambda: multiply(patched)).findings[0].message
    assert not observed(lambda: multiply(patched.replace("wgmma.fence", f"{FENCE} wgmma.fence"))).findings


def test_blocks_that_copy_to_one_place_race_unless_they_add_or_agree():
    (finding,), _ = stored(stride=64)
    assert "Race in global memory" in finding.message and "Blocks run in any order" in finding.message
    assert not stored(stride=0, step=0)[0]
    findings, out = stored(copy=COPY.replace("cp.", "cp.reduce.") + ".add.f32", stride=0)
    assert not findings and out[5] == 11


SIGNAL = r"""__global__ void k(float* out, int* flag) {
    __shared__ __align__(128) float tile[4];
    if (blockIdx.x) {
        while (!atomicAdd(flag, 0));
        __threadfence();
        out[4] = out[3];
        return;
    }
    for (int at = 0; at < 4; at++) tile[at] = at;
    asm volatile("fence.proxy.async; cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
                 :: "l"(out), "r"(unsigned(__cvta_generic_to_shared(tile))) : "memory");
    ((volatile float*)tile)[3] = -1;
    asm volatile("WAIT fence.proxy.async;" ::: "memory");
    __threadfence();
    atomicAdd(flag, 1);
}"""


def test_a_wait_for_reads_frees_shared_memory_and_does_not_complete_a_store():
    def signalled(wait):
        module, out = by_hand(SIGNAL.replace("WAIT", wait)), torch.zeros(5)
        return observed(lambda: module.k[2, 1](out, torch.zeros(1, dtype=torch.int32))).findings, out.tolist()

    assert signalled("cp.async.bulk.wait_group 0;") == ([], [0, 1, 2, 3, 3])
    (finding,), out = signalled("")
    assert "wait_group without .read" in finding.message and out[:4] == [0, 1, 2, 3]
