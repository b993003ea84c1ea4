import triton
import triton.language as tl


@triton.jit
def centre(x, n, BLOCK: tl.constexpr):
    row, total = x + tl.program_id(0).to(tl.int64) * n, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        total += tl.load(row + j, j < n, 0)
    mean = tl.sum(total) / n
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        tl.store(row + j, tl.load(row + j, j < n) - mean, j < n)


def run(x):
    centre[(len(x),)](x, x.shape[1], BLOCK=1024)
    return x
