"""Softmax with one program for each row. Try it with `kernellab bench softmax --solution fused_softmax.py`."""

import triton
import triton.language as tl


@triton.jit
def rows(x, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * n + columns
    row = tl.load(x + offsets, mask=columns < n, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + offsets, weights / tl.sum(weights), mask=columns < n)


def run(x, out):
    block = triton.next_power_of_2(x.shape[1])
    # A long row needs more warps, or it would not fit into their registers.
    rows[(x.shape[0],)](x, out, x.shape[1], BLOCK=block, num_warps=max(block // 1024, 4))
