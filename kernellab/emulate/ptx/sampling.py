"""Running a few blocks of a launch of any size, with their bounds checked, and counting what they do."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy

from ...cuda.backend import Observer
from ...cuda.binary import Binary
from ...cuda.sample import SECTOR_BYTES, Footprint, Sample, Sampling, Tally
from ...errors import KernelFault, Unsupported
from .. import gpu
from .launch import Kernel, Launch, Prepared
from .report import Memory

_MOST_SECTORS, _MOST_SPREAD, _MOST_SAMPLES_OF_A_KERNEL = 4096, 12, 8
# Limits are in warps' instructions and not in seconds, so that an estimate is the same every time.
_ENOUGH, _CHEAP_TO_FINISH = 60_000, 20_000_000
_GOLDEN = (math.sqrt(5) - 1) / 2


class _Profile(ctypes.Structure):
    """As in engine/machine.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("tallies", "sectors", "reaches", "most_sectors", "cached_sectors", "sector_count", "thinning")
    )


@dataclass(frozen=True)
class _Counted:
    """Of one cluster."""

    tallies: Any
    sectors: Any
    """Twice the number of each, plus one if it was written."""
    thinning: int
    reaches: Any
    """For each region of memory, the end of the highest access."""
    has_stalled: bool

    def within(self, memory: Memory, is_write: bool, thinning: int) -> Any:
        numbers = self.sectors[self.sectors % 2 == is_write] // 2
        numbers = numbers[(numbers >= memory.begin // SECTOR_BYTES) & (numbers * SECTOR_BYTES < memory.end)]
        hashes = (numbers ^ numbers >> numpy.uint64(29)) * numpy.uint64(0x9E3779B97F4A7C15) >> numpy.uint64(32)
        return numbers[hashes % 2**thinning == 0]


def run_or_sample(kernel: Kernel, binary: Binary, launch: Launch, observer: Observer) -> None:
    if observer.sampling:
        _sample(kernel, binary, launch, observer, observer.sampling)
    else:
        kernel.launch(launch, observer)


def _sample(kernel: Kernel, binary: Binary, launch: Launch, observer: Observer, sampling: Sampling) -> None:
    """It is finished too, if that is cheap and it makes integers, which a later launch may take as indices."""
    prepared, earlier = Prepared(kernel, launch), sampling.latest.setdefault(kernel, [])
    passed = [memory for memory in launch.memory if prepared.points_into(memory)]
    for memory in passed:
        sampling.note_use(memory.begin, memory.end)
    if len(earlier) >= _MOST_SAMPLES_OF_A_KERNEL:
        sampling.made_up += [(memory.begin, memory.end) for memory in passed if not memory.holds_floats]
        return sampling.samples.append(replace(earlier[-1], shape=launch.shape))

    total, width = math.prod(prepared.clusters), prepared.clusters[0]
    counted: dict[int, _Counted] = {}

    def count(number: int) -> _Counted:
        if number not in counted:
            counted[number] = _count(prepared, binary, number, observer)
        return counted[number]

    spread = []
    for number in range(total) if total <= _MOST_SPREAD else _spread(total):
        spread.append(count(number))
        if sum(each.tallies[:, 0].sum() for each in spread) > _ENOUGH * (1 if spread[1:] else 8):
            break
    first = next(iter(counted))
    steps = [step if first // step % size + 1 < size else -step for step, size in ((1, width), (width, total // width))]
    neighbours = [count(first + step) if 0 <= first + step < total else None for step in steps]
    _require_no_wrap(launch.memory, count(total - 1))

    # A block that waits for one which was not run has counted only its beginning.
    finished = [each for each in spread if not each.has_stalled] or [count(0)]
    mean = numpy.mean([each.tallies for each in finished], axis=0) / math.prod(prepared.cluster)
    footprints = list(_footprints(launch.memory, list(counted.values()), neighbours, math.prod(prepared.cluster)))
    earlier.append(Sample(binary, launch.shape, _by_line(kernel, mean), footprints))
    sampling.samples.append(earlier[-1])

    written = {footprint.address for footprint in footprints if footprint.is_write}
    integers = [(each.begin, each.end) for each in launch.memory if each.begin in written and not each.holds_floats]
    is_exact = not kernel.has_products and not any(each.has_stalled for each in counted.values())
    if integers and is_exact and not kernel.may_wait and mean[:, 0].sum() * total < _CHEAP_TO_FINISH:
        for done, next_done in zip([-1, *sorted(counted)], [*sorted(counted), total], strict=True):
            if done + 1 < next_done:
                prepared.run(range(done + 1, next_done), only_bounds=True).conclude(Observer())
    elif not is_exact or len(counted) < total:
        sampling.made_up += integers


def _spread(total: int) -> Iterator[int]:
    """However many are taken, they lie evenly over the grid."""
    return (int((0.5 + at * _GOLDEN) % 1 * total) for at in range(_MOST_SPREAD))


def _count(prepared: Prepared, binary: Binary, number: int, observer: Observer) -> _Counted:
    tallies = numpy.zeros((len(prepared.kernel.statements), len(Tally._fields)), numpy.int64)
    sectors, reaches = numpy.zeros(_MOST_SECTORS, numpy.uint64), numpy.zeros(len(prepared.memory), numpy.uint64)
    cached = binary.usage.residency(gpu.target(), prepared.launch.shape).l1_bytes // SECTOR_BYTES
    profile = _Profile(tallies.ctypes.data, sectors.ctypes.data, reaches.ctypes.data, _MOST_SECTORS, cached)
    report = prepared.run(range(number, number + 1), only_bounds=True, profile=ctypes.addressof(profile))
    if (ending := report.events[-1].kind) == "out of time":
        raise observer.lasting(Unsupported(f"A block of {binary.name} runs for too long to be sampled."))
    if ending != "stalled":
        report.conclude(observer)
    return _Counted(tallies, sectors[: profile.sector_count], profile.thinning, reaches, ending == "stalled")


def _require_no_wrap(memory: Sequence[Memory], last: _Counted) -> None:
    """An unsigned offset that wraps stays within its tensor. It shows in where the last block ends."""
    for each, reach in zip(memory, last.reaches.tolist(), strict=False):
        count, reached = ((end - each.begin) // (each.element_bytes or 1) for end in (each.end, reach))
        if each.element_bytes and reach and reached < count and (count - reached) % 2**32 == 0 and count > 2**32:
            raise KernelFault(
                f"The last block ends at {each.name}[{reached - 1}], and {each.name} has {count:,} elements: an offset "
                "has wrapped at 2**32.\nCompute it in 64 bits, with size_t or .to(tl.int64)."
            )


def _by_line(kernel: Kernel, mean: Any) -> dict[int, tuple[str, Tally]]:
    """A statement may have become several instructions."""
    rows: dict[int, tuple[str, Any]] = {}
    for statement, row in zip(kernel.statements, mean, strict=True):
        if statement and statement.line in rows:
            rows[statement.line][1][1:] += row[1:]
            if row[1:].any() or "mma" in statement.name:
                rows[statement.line] = statement.opcode, rows[statement.line][1]
        elif statement:
            rows[statement.line] = statement.opcode, row
    return {line: (opcode, Tally(*row.tolist())) for line, (opcode, row) in rows.items()}


def _footprints(
    memory: Sequence[Memory], every: list[_Counted], neighbours: list[_Counted | None], blocks: int
) -> Iterator[Footprint]:
    thinning = max(each.thinning for each in every)
    for region in {each.begin: each for each in memory}.values():
        for is_write in (False, True):
            own, *others = touched = [each.within(region, is_write, thinning) for each in every]
            if not (size := numpy.mean(list(map(len, touched))) * 2**thinning * SECTOR_BYTES):
                continue
            x, y = (
                1 - numpy.isin(own, other.within(region, is_write, thinning)).mean() if other and len(own) else 1
                for other in neighbours
            )
            is_common = all(len(other) == len(own) and numpy.isin(other, own).all() for other in others)
            own_bytes = float(size if is_common else size / blocks)
            yield Footprint(region.begin, region.end - region.begin, is_write, own_bytes, (x, y), is_common)
