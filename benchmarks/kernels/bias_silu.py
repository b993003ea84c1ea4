import torch
import triton
import triton.language as tl


@triton.jit
def bias_silu(x, b, out, count, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i, i < count) + tl.load(b + i % n, i < count)
    tl.store(out + i, values * tl.sigmoid(values), i < count)


def run(x, b):
    out = torch.empty_like(x)
    bias_silu[(triton.cdiv(x.numel(), 1024),)](x, b, out, x.numel(), len(b), BLOCK=1024)
    return out
