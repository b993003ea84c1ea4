"""The reasons for an estimate: a table for each launch, two kernels side by side, and advice."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..errors import clipped, describe_bytes
from ..spec.estimate import Estimate, LaunchEstimate, Unit
from .blocks import Block, Line, Section, Table, Tone, Words, duration, factor, note, percent, two_digits, with_prefix
from .grid import Entry, Grid, some_of

TITLE = "Why"

_IN_WORDS: dict[str, str] = {
    Unit.ISSUE: "there are more instructions than the schedulers can start",
    Unit.FLOAT32: "the float32 units are the busiest",
    Unit.FLOAT64: "the float64 units are the busiest",
    Unit.INTEGER: "as a rule, that of addresses and masks",
    Unit.SPECIAL: "exp, sqrt, divisions and conversions have few units",
    Unit.TENSOR: "they are the busiest",
    Unit.SHARED: "it serves 128 bytes in a cycle, and less with bank conflicts",
    Unit.L1: "global accesses go through it, one line of 128 bytes in a cycle",
    Unit.L2: "the blocks fetch more from it than it can serve",
    Unit.DRAM: "the time goes into moving bytes to and from the GPU's memory",
    Unit.ATOMICS: "they have to take turns",
    Unit.LATENCY: "warps wait for results, and there are too few others to run meanwhile",
    Unit.DISPATCH: "they end faster than new ones can start",
    Unit.LAUNCH: "there is so little work that the launch takes longer",
}
_MOST_KINDS, _MOST_LETTERS, _SHORT_MS = 7, 72, 0.01
_NOTHING = Words("")


def explanation(entry: Entry, can_fold: bool = True) -> Iterator[Block]:
    if entry.evaluation.counters:
        yield from _beside_counters(entry, entry.evaluation.counters)
        return
    if not (estimate := entry.estimate) or not estimate.latency_ms:
        yield from map(note, estimate.caveats if estimate else ["Only a kernel that is right gets an estimate."])
        return
    time = duration(estimate.latency_ms, is_rough=True)
    yield Line(Words(entry.kernel), Words(f"on {entry.label} takes an estimated {time} on the {estimate.target}."))
    yield from advice(entry, names_kernel=False)
    if len(estimate.launches) > 1:
        rows = [
            [Words(each.name), Words(f"{each.count:,}"), _time(each.latency_ms), Words(each.limiter)]
            for each in estimate.launches
        ]
        yield Table(["launch", "calls", "estimate", "limiter"], rows, numbers_from=1, numbers_to=3)
    for launch in estimate.launches:
        if launch is _longest(estimate) or (launch.grid and not can_fold):
            yield _table({launch.name: launch})
        elif launch.grid:
            yield Section(Words(launch.name), [_table({launch.name: launch})])


def _beside_counters(entry: Entry, counters: Sequence[LaunchEstimate]) -> Iterator[Block]:
    estimated = {launch.name.partition("<")[0]: launch for launch in entry.estimate.launches} if entry.estimate else {}
    yield from advice(entry, names_kernel=False)
    for launch in counters:
        columns = {"measured": launch} | ({"estimated": estimated[launch.name]} if launch.name in estimated else {})
        yield Line(Words(launch.name), Words(f"of {entry.kernel} on {entry.label}, by Nsight Compute:"))
        yield _table(columns, "time")
    yield note("The measured occupancy is the mean that was reached, and the estimated one is the most that fits.")


def side_by_side(entries: Mapping[str, Entry | None]) -> Iterator[Block]:
    """The longest launch of each, by the titles given. Nothing unless each has an estimate."""
    estimates = {title: entry.estimate for title, entry in entries.items() if entry and entry.estimate}
    if len(estimates) < len(entries) or not all(estimate.launches for estimate in estimates.values()):
        return
    table = _table({title: _longest(estimate) for title, estimate in estimates.items()})
    if any(len(estimate.launches) > 1 for estimate in estimates.values()):
        table.rows[:0] = [
            [Words("whole call"), *(_time(each.latency_ms or 0) for each in estimates.values())],
            [Words("longest launch"), *(Words(_longest(each).name) for each in estimates.values())],
        ]
    yield table


def advice(entry: Entry, most: int | None = None, names_kernel: bool = True) -> Iterator[Line]:
    if not (estimate := entry.estimate) or not (whole := estimate.latency_ms):
        return
    for one in estimate.advice[:most]:
        gain = factor(whole / max(whole - one.saves_ms, whole / 1000), is_rough=True)
        lead = f"{entry.kernel}, up to {gain} faster:" if names_kernel else f"Up to {gain} faster:"
        yield Line(Words(lead), Words(one.text))


def caveats(grid: Grid) -> Iterator[str]:
    """Each once, however many estimates have it."""
    where: dict[str, dict[str, None]] = {}
    for entry in grid.every:
        for text in entry.estimate.caveats if entry.estimate else ():
            where.setdefault(text, {})[f"{entry.kernel} on {entry.label}"] = None
    yield from (f"{some_of(list(places))}: {text}" for text, places in where.items())
    times = [entry.timed.latency_ms if entry.is_estimated and entry.timed else math.inf for entry in grid.every]
    axes = grid.recipe.definition.var_axes if grid.recipe else ()
    if times and axes and max(times) < _SHORT_MS and len(grid.every) == len(grid.entries):
        yield f"These workloads are small for the {grid.target}. To estimate a larger one, add --full-size {axes[0]}=…"


def _longest(estimate: Estimate) -> LaunchEstimate:
    return max(estimate.launches, key=lambda launch: launch.latency_ms)


def _time(milliseconds: float) -> Words:
    return Words(duration(milliseconds, is_rough=True))


def _total(launch: LaunchEstimate) -> Words:
    return Words(duration(launch.latency_ms, True), aside=f"in {launch.count:,} launches" if launch.count > 1 else "")


def _table(launches: Mapping[str, LaunchEstimate], first: str = "estimate") -> Table:
    columns = list(launches.values())
    rows = [
        [Words(first), *map(_total, columns)],
        [Words("limiter"), *(Words(f"{each.limiter}: {_IN_WORDS.get(each.limiter, '')}") for each in columns)],
    ]

    def group(title: str, cells: Callable[[LaunchEstimate], Mapping[str, Words]]) -> None:
        """The title leads a row for each name that any launch has."""
        every = list(map(cells, columns))
        if names := dict.fromkeys(name for own in every for name in own):
            rows.append([Words(title, Tone.QUIET), *[_NOTHING] * len(columns)])
            rows.extend([Words(f"\u2003{name}"), *(own.get(name, _NOTHING) for own in every)] for name in names)

    group("share of the time", lambda each: {n: Words(f"{x:.0%}", bar=x) for n, x in each.shares.items()})
    group("launch", _shape)
    group("bytes moved", _bytes)
    group("instructions of warps", _instructions)
    group("costliest lines", lambda each: _lines(each, _MOST_LETTERS // len(columns)))
    return Table(["", *(clipped(title, 40) for title in launches)], rows)


def _shape(launch: LaunchEstimate) -> dict[str, Words]:
    if not launch.grid or not launch.block:
        return {}
    limiter = launch.occupancy_limiter if launch.occupancy != 1 else ""
    return ({"configuration": Words(launch.configuration)} if launch.configuration else {}) | {
        "grid": Words(f"{_product(launch.grid)} blocks of {_product(launch.block)} threads"),
        "resources": Words(f"{launch.registers} registers, {describe_bytes(launch.shared_bytes or 0)} shared"),
        "occupancy": Words(percent(launch.occupancy or 0), aside=f"limited by {limiter}" if limiter else ""),
        "waves": Words(two_digits(max(launch.waves or 0, 0.01))),
    }


def _product(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes)).removesuffix("×1").removesuffix("×1")


def _bytes(launch: LaunchEstimate) -> dict[str, Words]:
    cells = {}
    for place, moved in launch.bytes.items():
        if moved.actual:
            ratio = f"{factor(max(moved.actual / moved.least, 1), is_rough=True)} the least" if moved.least else ""
            cells[place] = Words(describe_bytes(moved.actual), aside=ratio)
    return cells


def _instructions(launch: LaunchEstimate) -> dict[str, Words]:
    total = sum(launch.instructions.values())
    return {
        kind: Words(with_prefix(float(f"{count:.2g}")).strip(), aside=f"{count / total:.0%}")
        for kind, count in list(launch.instructions.items())[:_MOST_KINDS]
        if count > total / 200
    }


def _lines(launch: LaunchEstimate, letters: int) -> dict[str, Words]:
    return {
        f"{place}.": Words(f"{one.share:.0%} in line {one.source.line}:", aside=clipped(one.source.text, letters))
        for place, one in enumerate(launch.lines, 1)
    }
