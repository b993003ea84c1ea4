"""The estimates of a call's launches and operators, with their reasons and advice."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ...cuda.binary import origins
from ...cuda.gpus import Peaks
from ...cuda.sample import Sample
from ...locations import Location
from ...spec.estimate import Advice, LaunchEstimate, LineShare, Moved, Unit
from ...spec.trace import SourceLine
from ...tensors import dtype_name
from ..cost.function import Step
from .demand import Demand, demand_of
from .model import L2, LAUNCH_SECONDS, Load, Timed, dram_bytes, load_of, time_of, time_of_operator

_MOST_LISTED, _MOST_LINES, _MOST_ADVICE = 8, 4, 3
_LEAST_SHARE, _WORTH_ADVISING = 0.02, 1.15
_Key = TypeVar("_Key")


def of_launches(samples: Iterable[Sample], gpu: Peaks) -> Iterator[LaunchEstimate]:
    cache, demands = L2(gpu), dict[int, Demand]()
    for sample in samples:
        if id(sample.statements) not in demands:
            demands[id(sample.statements)] = demand_of(sample, gpu)
        yield _of_launch(sample, demands[id(sample.statements)], gpu, cache)


def _of_launch(sample: Sample, demand: Demand, gpu: Peaks, cache: L2) -> LaunchEstimate:
    residency, blocks = sample.binary.usage.residency(gpu.architecture, sample.shape), math.prod(sample.shape.grid)
    dram, least = dram_bytes(sample, residency.blocks, gpu, cache)
    spilled = demand.spilled_to_dram * blocks
    dram += spilled
    timed = time_of(load := load_of(sample, demand, dram, gpu), gpu)
    touched = sum(min(part.tensor_bytes, part.bytes * (1 if part.is_common else blocks)) for part in sample.footprints)
    return LaunchEstimate(
        name=sample.binary.name,
        configuration=sample.configuration,
        **_figures(timed),
        grid=sample.shape.grid,
        block=sample.shape.block,
        registers=residency.registers,
        shared_bytes=residency.shared_bytes,
        occupancy=round(residency.occupancy, 3),
        occupancy_limiter=" and ".join(residency.limited_by),
        waves=round(blocks / (load.resident * gpu.multiprocessors), 3),
        bytes={
            "DRAM": Moved(actual=round(dram), least=round(least)),
            "L2": Moved(actual=round(demand.l2_bytes * blocks), least=round(touched)),
            "shared memory": Moved(
                actual=round(demand.shared_bytes * blocks),
                least=round(max(demand.shared_bytes - 128 * demand.conflicts, 0) * blocks),
            ),
        },
        instructions={kind: round(count * blocks) for kind, count in _largest_first(demand.instructions) if count},
        lines=list(_costliest_lines(sample, demand, timed)),
        advice=[
            Advice(text=text, saves_ms=1e3 * (timed.seconds - time_of(better, gpu).seconds))
            for text, better in _improvements(
                load, demand, (dram - spilled - least) / (dram or 1), spilled / (dram or 1), gpu
            )
        ],
    )


def _largest_first(values: Mapping[_Key, float]) -> list[tuple[_Key, float]]:
    return sorted(values.items(), key=lambda item: -item[1])


def _figures(timed: Timed) -> dict[str, Any]:
    shares = {unit.value: round(min(busy / timed.seconds, 1), 3) for unit, busy in _largest_first(timed.busy)}
    shares = {name: share for name, share in shares.items() if share >= _LEAST_SHARE}
    return {"latency_ms": 1e3 * timed.seconds, "limiter": timed.limiter.value, "shares": shares}


def _costliest_lines(sample: Sample, demand: Demand, timed: Timed) -> Iterator[LineShare]:
    """Each resource counts by the square of its time, as in the model. DRAM goes by the lines' use of L2."""
    places, shares = origins(sample.binary.ptx, sample.binary.locate), defaultdict[Location, float](float)
    whole = sum(busy**2 for unit, busy in timed.busy.items() if unit != Unit.LAUNCH)
    for unit, busy in timed.busy.items():
        by_line = demand.cycles[Unit.L2 if unit in (Unit.DRAM, Unit.ATOMICS) else unit]
        total = sum(by_line.values())
        for line, cycles in by_line.items() if total else ():
            if 0 < line <= len(places) and (place := places[line - 1][0]):
                shares[place] += busy**2 / whole * cycles / total
    for place, share in _largest_first(shares)[:_MOST_LINES]:
        if share >= _LEAST_SHARE:
            yield LineShare(source=SourceLine.at(place), share=round(share, 3))


def _improvements(
    load: Load, demand: Demand, refetched: float, spilled: float, gpu: Peaks
) -> Iterator[tuple[str, Load]]:
    """Each piece of advice, with the launch as it would be at best. The two shares are of its bytes from DRAM."""

    def without(cycles: Mapping[Unit, float]) -> Load:
        return replace(load, cycles={unit: max(own - cycles.get(unit, 0), 0) for unit, own in load.cycles.items()})

    def spared(*units: Unit) -> Load:
        return without({unit: load.cycles[unit] for unit in units})

    yield (
        "Coalesce its global accesses, so that neighbouring threads touch neighbouring addresses.",
        without(demand.uncoalesced),
    )
    yield (
        "Remove its bank conflicts, by padding or swizzling its shared arrays.",
        without({Unit.SHARED: demand.conflicts}),
    )
    spills = demand.spills | {Unit.DRAM: load.cycles[Unit.DRAM] * spilled}
    yield "Keep its values in registers. It spills them, or indexes a local array.", without(spills)
    yield "Compute in float32. A literal such as 0.5 is a double in CUDA.", spared(Unit.FLOAT64)
    yield "Sum within each block first, so that fewer atomics meet on one address.", replace(load, serial_cycles=0)
    again = {Unit.DRAM: load.cycles[Unit.DRAM] * refetched}
    yield "Order its blocks so that those which read the same data run together.", without(again)
    if load.cycles[Unit.SHARED] + load.cycles[Unit.L1] > 4 * load.cycles[Unit.DRAM]:
        near = {Unit.SHARED: load.cycles[Unit.SHARED] - demand.conflicts}
        near |= {
            unit: load.cycles[unit] - demand.uncoalesced[unit] - demand.spills[unit] for unit in (Unit.L1, Unit.L2)
        }
        yield "Use each loaded value more often: give each thread, and each block, a larger tile.", without(near)
    if load.blocks < gpu.multiprocessors:
        share = load.blocks / gpu.multiprocessors / load.resident
        cycles = {unit: own * share for unit, own in load.cycles.items()}
        split = replace(
            load, cycles=cycles, blocks=load.blocks / share, alone=load.alone * share, waiting=load.waiting * share
        )
        yield (
            f"Split its work into more blocks. It has {load.blocks:,}, for {gpu.multiprocessors} multiprocessors.",
            split,
        )
        return
    yield (
        "Hide its waits for memory, with more warps at once or with loads that start earlier.",
        replace(load, waiting=0),
    )
    if (own := math.ceil(load.blocks / gpu.multiprocessors)) > 1:
        share = load.blocks / gpu.multiprocessors / own
        even = replace(
            load, cycles={unit: each * share for unit, each in load.cycles.items()}, blocks=own * gpu.multiprocessors
        )
        yield "Choose its tiles so that every multiprocessor gets the same number.", even
    if time_of(load, gpu).limiter == Unit.DISPATCH:
        fewer = replace(load, cycles={unit: 16 * each for unit, each in load.cycles.items()}, blocks=load.blocks / 16)
        yield "Give each block more work. These are so short that starting them takes longer.", fewer


def of_operators(steps: Iterable[Step], gpu: Peaks) -> Iterator[LaunchEstimate]:
    """Without a formula for its FLOPs, an operator counts by its bytes."""
    cache = L2(gpu)
    for step in steps:
        sizes = {touch.buffer: touch.region.bytes * touch.share for touch in (*step.reads, *step.writes)}
        cached = min(sum(size for buffer, size in sizes.items() if cache.has(buffer)), step.moved)
        cache.bring(dict(sizes.items()))
        dtype = dtype_name(step.dtype) if step.dtype else "float32"
        products, others = (step.work.products, step.work.others) if step.work else (0, 0)
        timed = time_of_operator(step.name, products, others, dtype, step.moved - cached, cached, gpu)
        yield LaunchEstimate(name=f"torch's {step.name}", **_figures(timed))


def merged(launches: Iterable[LaunchEstimate]) -> list[LaunchEstimate]:
    """Those with one name are one row, which has the details of the longest. The shortest rows become one."""
    groups: dict[str, list[LaunchEstimate]] = defaultdict(list)
    for launch in launches:
        groups[launch.name].append(launch)
    by_time = sorted(groups, key=lambda name: -sum(each.latency_ms for each in groups[name]))
    if len(by_time) > _MOST_LISTED:
        groups["the rest"] = [each for name in by_time[_MOST_LISTED - 1 :] for each in groups.pop(name)]
    rows = []
    for name, group in groups.items():
        longest, total = max(group, key=lambda each: each.latency_ms), sum(each.latency_ms for each in group)
        scale = total / longest.latency_ms
        advice = [Advice(text=one.text, saves_ms=one.saves_ms * scale) for one in longest.advice]
        row = longest if name == longest.name else LaunchEstimate(name=name, latency_ms=total, limiter=longest.limiter)
        rows.append(
            row.model_copy(
                update={"count": len(group), "latency_ms": total, "advice": advice if row is longest else []}
            )
        )
    return rows


def best_advice(launches: Sequence[LaunchEstimate], least_ms: float) -> list[Advice]:
    """`least_ms` is what one launch would take that moved only the bytes which the problem needs."""
    total, count = sum(launch.latency_ms for launch in launches), sum(launch.count for launch in launches)
    every = [
        Advice(text=f"In {launch.name}: {one.text}" if launches[1:] else one.text, saves_ms=one.saves_ms)
        for launch in launches
        for one in launch.advice
    ]
    if count > 1:
        for_memory = sum(
            launch.latency_ms for launch in launches if launch.limiter in (Unit.DRAM, Unit.L2, Unit.LAUNCH)
        )
        saves = max(for_memory - least_ms - 1e3 * LAUNCH_SECONDS, 1e3 * LAUNCH_SECONDS * (count - 1))
        every.append(Advice(text=f"Fuse its {count:,} launches, so that less passes through memory.", saves_ms=saves))
    worthy = [one for one in every if one.saves_ms >= total * (1 - 1 / _WORTH_ADVISING)]
    return sorted(worthy, key=lambda one: -one.saves_ms)[:_MOST_ADVICE]
