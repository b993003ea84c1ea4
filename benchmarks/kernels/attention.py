import torch
import triton
import triton.language as tl


@triton.jit
def attend(q, k, v, out, S, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(1) * S * D
    features = tl.arange(0, D)[None, :]
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    queries = tl.load(q + head + rows * D + features, rows < S, 0.0)
    most = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    weighted = tl.zeros((BM, D), tl.float32)
    for start in range(0, S, BN):
        others = start + tl.arange(0, BN)
        offsets = head + others[:, None] * D + features
        keys = tl.load(k + offsets, others[:, None] < S, 0.0)
        values = tl.load(v + offsets, others[:, None] < S, 0.0)
        scores = tl.where(others[None, :] < S, tl.dot(queries, tl.trans(keys)) * scale, -float("inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        correction = tl.exp(most - new_most)
        weights = tl.exp(scores - new_most[:, None])
        total = total * correction + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * correction[:, None])
        most = new_most
    tl.store(out + head + rows * D + features, weighted / total[:, None], rows < S)


def run(q, k, v):
    (batch, heads, S, D), out = q.shape, torch.empty_like(q)
    attend[(triton.cdiv(S, 64), batch * heads)](q, k, v, out, S, D**-0.5, D=D, BM=64, BN=64)
    return out
