"""The model: from what each block demands to the time of a launch. docs/reference/estimate.md describes it."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from ...cuda.gpus import Peaks
from ...cuda.sample import Footprint, Sample
from ...spec.estimate import Unit
from .demand import Demand

LAUNCH_SECONDS = 2e-6
DRAM_SHARE = 0.9
"""Of the published bandwidth, as a copy reaches it."""
_POWER, _POWER_IF_PIPELINED = 2, 4
"""Resources overlap imperfectly, so their demands add up as a norm. The first is fitted."""
_DISPATCH_CYCLES, _ATOMIC_CYCLES = 118, 2

PIPES = (Unit.ISSUE, Unit.FLOAT32, Unit.FLOAT64, Unit.INTEGER, Unit.SPECIAL, Unit.TENSOR)


class L2:
    """Which tensors the earlier steps of a call have left in the cache. It begins cold."""

    def __init__(self, gpu: Peaks) -> None:
        self.bytes = gpu.l2_mb * 2**20 / 2  # its two halves may hold the same lines
        self._held: dict[Hashable, float] = {}

    def has(self, key: Hashable) -> bool:
        return key in self._held

    def bring(self, sizes: Mapping[Hashable, float]) -> None:
        self._held = {key: size for key, size in self._held.items() if key not in sizes} | dict(sizes)
        while sum(self._held.values()) > self.bytes:
            del self._held[next(iter(self._held))]


@dataclass(frozen=True)
class Load:
    """All that the time of a launch depends on."""

    cycles: Mapping[Unit, float]
    """For one block."""
    blocks: float
    warps: int
    resident: int
    alone: float
    waiting: float
    is_in_step: bool
    is_pipelined: bool
    serial_cycles: float
    """Of the atomics on the busiest address."""


@dataclass(frozen=True)
class Timed:
    seconds: float
    busy: dict[Unit, float] = field(default_factory=dict)
    """The seconds that each resource would take if it were the only one."""

    @property
    def limiter(self) -> Unit:
        return max(self.busy, key=self.busy.__getitem__)


def dram_bytes(sample: Sample, resident: int, gpu: Peaks, cache: L2) -> tuple[float, float]:
    """What it moves, and the least that it could. Each wave of blocks fetches again what does not stay in L2."""
    blocks = math.prod(sample.shape.grid)
    wave, moved, least = min(resident * gpu.multiprocessors, blocks), 0.0, 0.0
    sizes: dict[Hashable, float] = {}
    for part in sample.footprints:
        whole = part.bytes if part.is_common else min(part.tensor_bytes, part.bytes * blocks)
        sizes[part.address] = max(whole, sizes.get(part.address, 0))
        if not cache.has(part.address):
            each = min(whole, _of_a_wave(part, wave, min(wave, sample.shape.grid[0]), whole / blocks))
            moved += whole if min(whole, 2 * each) <= cache.bytes else max(whole, each * blocks / wave)
            least += whole
    cache.bring(sizes)
    return moved, least


def _of_a_wave(part: Footprint, wave: int, width: int, least_new: float) -> float:
    new_x, new_y = part.new_along
    return max(part.bytes * (1 + (width - 1) * new_x) * (1 + (wave / width - 1) * new_y), wave * least_new)


def load_of(sample: Sample, demand: Demand, dram: float, gpu: Peaks) -> Load:
    residency, blocks = sample.binary.usage.residency(gpu.architecture, sample.shape), math.prod(sample.shape.grid)
    cycles = {unit: demand.total(unit) for unit in (*PIPES, Unit.SHARED, Unit.L1, Unit.L2)}
    cycles[Unit.DRAM] = dram / blocks / (DRAM_SHARE * gpu.gb_per_s * 1e9 / gpu.multiprocessors / gpu.hertz)
    near, far = demand.waiting
    waiting = near + (far - near) * min(dram / blocks / max(demand.l2_bytes, 1), 1)
    hot = [part for part in sample.footprints if part.is_write and part.is_common]
    sectors = sum(part.bytes for part in hot) / 32
    serial = demand.collisions * blocks * _ATOMIC_CYCLES / sectors if hot and blocks > 1 else 0
    return Load(
        *(cycles, blocks, residency.warps_per_block, max(residency.blocks, 1), demand.alone, waiting),
        *(demand.is_in_step, demand.is_pipelined, max(serial, demand.collisions * _ATOMIC_CYCLES / max(sectors, 32))),
    )


def time_of(load: Load, gpu: Peaks) -> Timed:
    """That of the busiest multiprocessor, which runs full waves of blocks and then the rest."""
    own = math.ceil(load.blocks / gpu.multiprocessors)
    crowd, (waves, rest) = load.blocks / own / gpu.multiprocessors, divmod(own, load.resident)
    parts = [(count, *_wave(load, blocks, crowd)) for count, blocks in ((waves, load.resident), (1, rest)) if blocks]
    busy = {unit: cycles * own for unit, cycles in load.cycles.items()}
    busy[Unit.DRAM] *= crowd
    busy[Unit.LATENCY] = sum(count * latency for count, _, latency in parts)
    busy |= {Unit.DISPATCH: _DISPATCH_CYCLES * own, Unit.ATOMICS: load.serial_cycles}
    cycles = max(sum(count * cycles for count, cycles, _ in parts), busy[Unit.DISPATCH], busy[Unit.ATOMICS])
    seconds = {unit: cycles / gpu.hertz for unit, cycles in busy.items()}
    return Timed(LAUNCH_SECONDS + cycles / gpu.hertz, seconds | {Unit.LAUNCH: LAUNCH_SECONDS})


def _wave(load: Load, blocks: int, crowd: float) -> tuple[float, float]:
    """The cycles for so many blocks at once, and those that each warp spends waiting.

    A group of warps is either being served or waiting, and the other groups are served meanwhile.
    """

    def norm(values: Iterable[float]) -> float:
        return float(sum(value**power for value in values) ** (1 / power))

    power, cycles = _POWER_IF_PIPELINED if load.is_pipelined else _POWER, load.cycles
    schedulers = min(blocks * load.warps, 4) / 4
    computing = max(cycles[unit] for unit in PIPES) / schedulers
    served = norm([computing, cycles[Unit.SHARED] + cycles[Unit.L1], max(cycles[Unit.L2], cycles[Unit.DRAM] * crowd)])
    groups = 1 if load.is_in_step else load.warps
    waits = load.waiting + norm([served / groups, load.alone]) - served / groups
    return served / groups + norm([(blocks * groups - 1) * served / groups, waits]), waits


# Torch's own operators are taken to be as good as NVIDIA's libraries usually are.

_LIBRARY_SHARES = {"tensor": 0.72, "float32": 0.65, "bytes": 0.85, "attention or convolution": 0.45}
_OPERATOR_SECONDS = LAUNCH_SECONDS + 0.5e-6


def time_of_operator(
    name: str, products: int, others: int, dtype: str, moved: float, cached: float, gpu: Peaks
) -> Timed:
    """`moved` bytes go to or from DRAM, and `cached` ones only as far as L2."""
    has_tensor_cores, bandwidth = "16" in dtype or "8" in dtype, gpu.gb_per_s * 1e9 * _LIBRARY_SHARES["bytes"]
    peak, kind = gpu.ceiling(dtype).flops_per_s, "tensor" if has_tensor_cores else "float32"
    if "conv" in name and dtype == "float32" and gpu.capability >= 80:  # torch lets cuDNN use TF32
        peak, has_tensor_cores = gpu.half_tflops * 1e12 / 2, True
    if dtype == "float64":
        peak *= gpu.architecture.float64_lanes / gpu.architecture.float32_lanes
    peak *= _LIBRARY_SHARES["attention or convolution" if "conv" in name or "attention" in name else kind]
    unit = Unit.TENSOR if has_tensor_cores else Unit.FLOAT64 if dtype == "float64" else Unit.FLOAT32
    busy = {Unit.DRAM: moved / bandwidth, Unit.L2: (moved + cached) / (2 * bandwidth)}
    busy[Unit.FLOAT32] = others / (gpu.float32_tflops * 1e12)
    busy[unit] = busy.get(unit, 0) + products / peak
    return Timed(_OPERATOR_SECONDS + max(busy.values()), busy | {Unit.LAUNCH: _OPERATOR_SECONDS})
