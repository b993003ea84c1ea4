import torch
import triton
import triton.language as tl


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * n + columns
    row = tl.load(x + offsets, columns < n, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + offsets, weights / tl.sum(weights), columns < n)


def run(x):
    out = torch.empty_like(x)
    softmax[(x.shape[0],)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out
