import torch
import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def run(x, y):
    out = torch.empty_like(x)
    add[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), BLOCK=1024)
    return out
