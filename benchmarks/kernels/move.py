import triton
import triton.language as tl


@triton.jit
def move(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + (2 * i + 1) * 7919 % n, tl.load(x + 2 * i * 7919 % n, i < n // 2), i < n // 2)


def run(x):
    move[(triton.cdiv(len(x) // 2, 1024),)](x, len(x), BLOCK=1024)
    return x
