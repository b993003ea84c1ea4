import triton
import triton.language as tl


@triton.jit
def negate(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at = x + i * 7919 % n
    tl.store(at, -tl.load(at, i < n), i < n)


def run(x):
    negate[(triton.cdiv(len(x), 1024),)](x, len(x), BLOCK=1024)
    return x
