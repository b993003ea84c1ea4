"""The peaks of some NVIDIA GPUs. They are second-hand: published figures, without sparsity, that were not measured."""

from dataclasses import dataclass

from ..errors import BadInput, choices
from ..spec.trace import Ceiling


@dataclass(frozen=True)
class Peaks:
    name: str
    gb_per_s: float
    float32_tflops: float
    """Without TF32."""
    half_tflops: float
    """Of float16 and bfloat16 on tensor cores."""

    def ceiling(self, dtype: str) -> Ceiling:
        """Where a dtype has no figure, it gets one that it cannot exceed, so that the bound stays a lower bound."""
        if "float4" in dtype or "8" in dtype:
            tflops = self.half_tflops * (4 if "float4" in dtype else 2)
        else:
            tflops = self.half_tflops if "16" in dtype else self.float32_tflops
        return Ceiling(hardware=self.name, bytes_per_s=self.gb_per_s * 1e9, flops_per_s=tflops * 1e12)


TARGETS = {
    "t4": Peaks("T4", 320, 8.1, 65),
    "l4": Peaks("L4", 300, 30, 121),
    "a100": Peaks("A100 80 GB", 2039, 19.5, 312),
    "rtx4090": Peaks("RTX 4090", 1008, 83, 165),
    "h100": Peaks("H100 SXM", 3350, 67, 989),
    "h200": Peaks("H200", 4800, 67, 989),
    "b200": Peaks("B200", 7700, 75, 2250),
}


def target_named(name: str) -> Peaks:
    if (key := str(name).lower()) not in TARGETS:
        raise BadInput(f"unknown target {name!r}. {choices(key, TARGETS)}")
    return TARGETS[key]
