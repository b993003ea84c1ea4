"""NVIDIA's GPUs: what a multiprocessor of each architecture holds, the occupancy that follows, and published peaks."""

import functools
import re
from dataclasses import dataclass, replace
from enum import StrEnum

from ..errors import BadInput, choices, quoted
from ..spec.trace import Ceiling
from .backend import MAX_THREADS

WARP = 32
REGISTERS = 64 * 1024
"""The registers of a multiprocessor, in every architecture here."""
TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class Architecture:
    capability: int
    max_warps: int
    max_blocks: int
    shared_bytes: int
    gpu: str
    """A well-known GPU of this architecture. Host code that asks about its device is told of this one."""
    multiprocessors: int
    l1_bytes: int
    """Of a multiprocessor, with its shared memory."""
    float32_lanes: int = 128
    float64_lanes: int = 2

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def description(self) -> str:
        return f"the {self.gpu} ({self.name})"

    @property
    def target(self) -> str:
        """The name to give a compiler. The suffix unlocks what only this very architecture has, such as wgmma."""
        return f"{self.name}a" if self.capability >= 90 else self.name

    @property
    def reserved_shared_bytes(self) -> int:
        """What the driver takes for each block."""
        return 1024 if self.capability >= 80 else 0

    @property
    def max_block_shared_bytes(self) -> int:
        return self.shared_bytes - self.reserved_shared_bytes


ARCHITECTURES = {
    entry.name: entry
    for entry in (
        Architecture(75, 32, 16, 64 << 10, "T4", 40, 96 << 10, 64),
        Architecture(80, 64, 32, 164 << 10, "A100", 108, 192 << 10, 64, 32),
        Architecture(86, 48, 16, 100 << 10, "RTX 3090", 82, 128 << 10),
        Architecture(87, 48, 16, 164 << 10, "Jetson AGX Orin", 16, 192 << 10),
        Architecture(89, 48, 24, 100 << 10, "RTX 4090", 128, 128 << 10),
        Architecture(90, 64, 32, 228 << 10, "H100", 132, 256 << 10, 128, 64),
        Architecture(100, 64, 32, 228 << 10, "B200", 148, 256 << 10, 128, 64),
        Architecture(103, 64, 32, 228 << 10, "B300", 148, 256 << 10),
        Architecture(110, 48, 24, 228 << 10, "Jetson Thor", 20, 256 << 10),
        Architecture(120, 48, 24, 100 << 10, "RTX 5090", 170, 128 << 10),
        Architecture(121, 48, 24, 100 << 10, "GB10", 48, 128 << 10),
    )
}


def architecture(name: str) -> Architecture:
    """Accepts "sm_90", "sm_90a", "90" or "9.0"."""
    found = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", str(name).lower())
    if not found or (known := ARCHITECTURES.get(f"sm_{found[1]}{found[2]}")) is None:
        listed = ", ".join(f"{entry.name} ({entry.gpu})" for entry in ARCHITECTURES.values())
        raise BadInput(f"unknown architecture {quoted(name)}. Known: {listed}.")
    return known


# Occupancy.

_PARTITIONS = 4
"""Each partition of a multiprocessor has a quarter of the registers, and a warp lives in one."""
_REGISTER_UNIT = 256


class Resource(StrEnum):
    WARPS = "warps"
    REGISTERS = "registers"
    SHARED_MEMORY = "shared memory"
    BLOCKS = "blocks"
    BARRIERS = "barriers"


@dataclass(frozen=True)
class Residency:
    """How many blocks of a kernel fit on a multiprocessor, with the largest shared-memory carveout (the default)."""

    architecture: Architecture
    threads: int
    registers: int
    """Per thread."""
    shared_bytes: int
    barriers: int = 1

    @property
    def warps_per_block(self) -> int:
        return max(-(-self.threads // WARP), 1)

    @property
    def limits(self) -> dict[Resource, int]:
        """The blocks that each resource has room for. One that the kernel does not use is left out."""
        gpu, warps = self.architecture, self.warps_per_block
        limits = {Resource.WARPS: gpu.max_warps // warps if 0 < self.threads <= MAX_THREADS else 0}
        if per_warp := _round_up(self.registers * WARP, _REGISTER_UNIT):
            limits[Resource.REGISTERS] = REGISTERS // _PARTITIONS // per_warp * _PARTITIONS // warps
        if shared := _round_up(self.shared_bytes + gpu.reserved_shared_bytes, self._shared_unit):
            limits[Resource.SHARED_MEMORY] = gpu.shared_bytes // shared
        limits[Resource.BLOCKS] = gpu.max_blocks
        if self.barriers and gpu.capability >= 90:
            limits[Resource.BARRIERS] = (2 if gpu.capability < 110 else 1) * gpu.max_blocks // self.barriers
        return limits

    @property
    def blocks(self) -> int:
        return min(self.limits.values())

    @property
    def warps(self) -> int:
        return self.blocks * self.warps_per_block

    @property
    def occupancy(self) -> float:
        return self.warps / self.architecture.max_warps

    @property
    def l1_bytes(self) -> int:
        """Each block's share of the cache that their shared memory leaves."""
        own = self.shared_bytes + self.architecture.reserved_shared_bytes
        return self.architecture.l1_bytes // max(self.blocks, 1) - own

    @property
    def limited_by(self) -> list[Resource]:
        return [resource for resource, blocks in self.limits.items() if blocks == self.blocks]

    def with_one_more_block(self) -> "Residency | None":
        """The least cut in registers and shared memory that makes room for it, if any does."""
        wanted, gpu = self.blocks + 1, self.architecture
        warps_per_partition = -(-wanted * self.warps_per_block // _PARTITIONS)
        registers = REGISTERS // _PARTITIONS // warps_per_partition // _REGISTER_UNIT * _REGISTER_UNIT // WARP
        shared = gpu.shared_bytes // wanted // self._shared_unit * self._shared_unit - gpu.reserved_shared_bytes
        leaner = replace(self, registers=min(self.registers, registers), shared_bytes=min(self.shared_bytes, shared))
        return leaner if leaner.blocks >= wanted else None

    @property
    def _shared_unit(self) -> int:
        return 128 if self.architecture.capability >= 80 else 256


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


# Some NVIDIA GPUs. The figures are second-hand: those of NVIDIA's data sheets and architecture white papers, at the
# boost clock and without sparsity. None was measured here. The limits above are those of CUDA's cuda_occupancy.h.


@dataclass(frozen=True)
class Peaks:
    name: str
    capability: int
    gb_per_s: float
    float32_tflops: float
    """Without TF32."""
    half_tflops: float
    """For float16 and bfloat16 on tensor cores, with sums in float32."""
    multiprocessors: int
    l2_mb: int

    @property
    def short_name(self) -> str:
        return self.name.removesuffix(" SXM").removesuffix(" 80 GB")

    @property
    def hertz(self) -> float:
        return self.float32_tflops * 1e12 / (2 * self.architecture.float32_lanes * self.multiprocessors)

    @functools.cached_property
    def architecture(self) -> Architecture:
        return replace(
            ARCHITECTURES[f"sm_{self.capability}"], gpu=self.short_name, multiprocessors=self.multiprocessors
        )

    def ceiling(self, dtype: str) -> Ceiling:
        """Where a dtype has no figure, it gets one that it cannot exceed, so that the bound stays a lower bound."""
        if "float4" in dtype or "8" in dtype:
            tflops = self.half_tflops * (4 if "float4" in dtype else 2)
        else:
            tflops = self.half_tflops if "16" in dtype else self.float32_tflops
        return Ceiling(hardware=self.name, bytes_per_s=self.gb_per_s * 1e9, flops_per_s=tflops * 1e12)


TARGETS = {
    "t4": Peaks("T4", 75, 320, 8.1, 65, 40, 4),
    "l4": Peaks("L4", 89, 300, 30, 121, 58, 48),
    "a100": Peaks("A100 80 GB", 80, 2039, 19.5, 312, 108, 40),
    "a4000": Peaks("RTX A4000", 86, 448, 19.2, 76.7, 48, 4),
    "a6000": Peaks("RTX A6000", 86, 768, 38.7, 155, 84, 6),
    "rtx3090": Peaks("RTX 3090", 86, 936, 35.6, 71, 82, 6),
    "rtx4090": Peaks("RTX 4090", 89, 1008, 83, 165, 128, 72),
    "rtx5090": Peaks("RTX 5090", 120, 1792, 104.8, 209.5, 170, 96),
    "h100": Peaks("H100 SXM", 90, 3350, 67, 989, 132, 50),
    "h200": Peaks("H200", 90, 4800, 67, 989, 132, 50),
    "b200": Peaks("B200", 100, 7700, 75, 2250, 148, 126),
}


DEFAULT_TARGET = "h100"


def target_like(hardware: str) -> str | None:
    """The target that a GPU of this name is."""
    return next((key for key, gpu in TARGETS.items() if re.search(rf"\b{gpu.short_name}\b", hardware)), None)


def target_named(name: str) -> Peaks:
    if (key := str(name).lower()) not in TARGETS:
        raise BadInput(f"unknown target {name!r}. {choices(key, TARGETS)}")
    return TARGETS[key]
