import torch
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + k[:, None] * N + columns, (k[:, None] < K) & (columns < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


def run(a, b):
    (M, K), N = a.shape, b.shape[1]
    out = torch.empty(M, N, dtype=a.dtype, device=a.device)
    matmul[(triton.cdiv(M, 64), triton.cdiv(N, 64))](a, b, out, M, N, K, BM=64, BN=64, BK=32)
    return out
