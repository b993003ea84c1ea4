import torch
import triton
import triton.language as tl


@triton.jit
def rmsnorm(x, w, out, n, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * n + columns
    row = tl.load(x + offsets, columns < n, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / n + eps)
    tl.store(out + offsets, row * scale * tl.load(w + columns, columns < n), columns < n)


def run(x, w):
    out = torch.empty_like(x)
    rmsnorm[(x.shape[0],)](x, w, out, x.shape[1], 1e-6, BLOCK=triton.next_power_of_2(x.shape[1]))
    return out
