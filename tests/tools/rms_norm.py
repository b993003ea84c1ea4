"""An RMS norm, and a Triton kernel for it that has its own backward."""

RMS_NORM = """
def run(x: "T[M, N]", w: "T[N]", eps: float = 1e-6) -> "T[M, N]":
    return torch.nn.functional.rms_norm(x, w.shape, w, eps)
"""
TRAINABLE = """
@triton.jit
def forward(x, w, y, n, eps, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + i, i < n, 0).to(tl.float32)
    scaled = row * tl.rsqrt(tl.sum(row * row) / n + eps)
    tl.store(y + tl.program_id(0) * n + i, scaled * tl.load(w + i, i < n, 0), i < n)

@triton.jit
def backward(x, w, dy, dx, dw, n, eps, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + i
    row, incoming = tl.load(x + at, i < n, 0).to(tl.float32), tl.load(dy + at, i < n, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / n + eps)
    weighted = incoming * tl.load(w + i, i < n, 0)
    tl.store(dx + at, scale * (weighted - row * scale * scale * tl.sum(weighted * row) / n), i < n)
    tl.store(dw + at, incoming * row * scale, i < n)

class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, eps):
        ctx.save_for_backward(x, w)
        ctx.eps, y = eps, torch.empty_like(x)
        forward[(len(x),)](x, w, y, len(w), eps, triton.next_power_of_2(len(w)))
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        dx, dw = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
        backward[(len(x),)](x, w, dy.contiguous(), dx, dw, len(w), ctx.eps, triton.next_power_of_2(len(w)))
        return dx, dw.sum(0), None

def run(x, w, eps):
    return Norm.apply(x, w, eps)
"""
