import torch
import triton
import triton.language as tl


@triton.jit
def column_sum(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    tile = tl.load(x + rows * N + columns[None, :], (rows < M) & (columns[None, :] < N), 0.0)
    tl.atomic_add(out + columns, tl.sum(tile, 0), columns < N)


def run(x):
    M, N = x.shape
    out = torch.zeros(N, dtype=x.dtype, device=x.device)
    column_sum[(triton.cdiv(M, 128), triton.cdiv(N, 128))](x, out, M, N, BM=128, BN=128)
    return out
