import torch
import triton
import triton.language as tl


@triton.jit
def mark(x, out, total, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_positive = tl.load(x + i, i < n, 0) > 0
    tl.store(out + i // 2 * 7919 % n, 1, is_positive)
    tl.atomic_add(total, tl.sum(is_positive.to(tl.int32)))


def run(x):
    out, total = torch.zeros_like(x), x.new_zeros(1, dtype=torch.int32)
    mark[(triton.cdiv(len(x), 1024),)](x, out, total, len(x), BLOCK=1024)
    return out
