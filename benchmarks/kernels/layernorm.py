import torch
import triton
import triton.language as tl


@triton.jit
def layernorm(x, w, b, out, n, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < n
    offsets = tl.program_id(0) * n + columns
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / n, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / n + eps)
    tl.store(out + offsets, centred * scale * tl.load(w + columns, inside) + tl.load(b + columns, inside), inside)


def run(x, w, b):
    out = torch.empty_like(x)
    layernorm[(x.shape[0],)](x, w, b, out, x.shape[1], 1e-5, BLOCK=triton.next_power_of_2(x.shape[1]))
    return out
