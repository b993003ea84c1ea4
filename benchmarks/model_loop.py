"""The whole loop on a real model: profile it, capture its activation, bench a kernel, and put that in its place."""

import statistics
import tempfile

import torch

import kernellab as kl

from .hotspots import MODEL, load_model, milliseconds
from .tables import print_table

LENGTHS, NEW_TOKENS, RUNS = (16, 128), 16, 9
GELU = """
@triton.jit
def gelu(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, i < n)
    tl.store(out + i, v * tl.sigmoid(1.5957691216 * (v + 0.044715 * v * v * v)), i < n)

def run(x, out):
    gelu[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
"""


def main() -> None:
    if (model := load_model()) is None:
        return
    torch.manual_seed(0)
    prompts = [torch.randint(model.config.vocab_size, (1, length), device=model.device) for length in LENGTHS]
    activation = type(model.eval().transformer.h[0].mlp.act)

    @torch.inference_mode()
    def forward() -> list[torch.Tensor]:
        return [model(tokens).logits for tokens in prompts]

    def generate() -> torch.Tensor:
        return model.generate(prompts[0], do_sample=False, max_new_tokens=NEW_TOKENS, pad_token_id=0)

    profile = kl.hotspots(forward, warmup=2)
    with tempfile.TemporaryDirectory() as folder:
        fused = kl.kernel(GELU, kl.capture(activation, profile, folder=folder), name="fused")
        speedups = [record["speedup"] for record in kl.bench(fused, budget=0.2).records()]
    with kl.substitute({activation: fused}) as calls:
        logits, text = forward(), generate()
        counts = f"{calls.hits.total()}, {calls.fallbacks.total()}"
        within = [milliseconds(forward) for _ in range(RUNS)]
    plain = [milliseconds(forward) for _ in range(RUNS)]
    error = max(float((ours - theirs).abs().max()) for ours, theirs in zip(logits, profile.returned, strict=True))
    rows = [
        ["the activation's share of the time", f"{profile.filter('mlp.act').time_ms / profile.time_ms:.1%}"],
        ["speed-ups in bench", ", ".join(f"{each:.1f}×" for each in speedups)],
        ["hits, fallbacks", counts],
        ["largest difference in a logit", f"{error:.1g} of {max(float(each.abs().max()) for each in logits):.0f}"],
        ["the same tokens generated", str(torch.equal(text, generate()))],
        ["time inside substitute, over without", f"{statistics.median(within) / statistics.median(plain):.2f}×"],
    ]
    print_table(f"{MODEL} with a fused GELU, on {model.device}", ["", ""], rows)
