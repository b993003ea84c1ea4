"""The tables of times: the kernels ranked on one workload, and one kernel across the workloads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..errors import plural
from ..run.intervals import TIE_MARGIN, overlap
from ..spec.trace import Interval
from .blocks import (
    Block,
    Line,
    Listing,
    Table,
    Tone,
    Words,
    duration,
    factor,
    margin,
    note,
    percent,
    render_text,
    tie_word,
)
from .grid import CLOSE, TOO_CLOSE, Entry, Grid
from .overview import mean_speedup

_NOTHING = Words("")
_TIMED_AGAIN = (
    "The baseline is timed again beside each kernel. If that time differs from the one in the table, it follows the "
    "speed-up. Compare kernels by their own times."
)


@dataclass(frozen=True)
class _Row:
    name: Words
    verdict: Words
    time: tuple[float, Interval | None] | None = None
    speedup: Words = _NOTHING
    mean: Words = _NOTHING
    limiter: Words = _NOTHING


def ranking(grid: Grid, label: str) -> Iterator[Block]:
    """A kernel that fails on any workload is not ranked."""
    rows = [_kernel_row(grid, name, label) for name in grid.by_kernel]
    if grid.baseline and grid.baseline not in grid.by_kernel and (theirs := grid.baseline_time(label)):
        estimates = (entry.estimate for entry in grid.by_workload[label].values() if entry.is_estimated)
        limiter = next((each.baseline_limiter for each in estimates if each and each.baseline == grid.baseline), None)
        name, verdict = Words(grid.baseline, Tone.QUIET), Words("baseline", Tone.QUIET)
        rows.append(_Row(name, verdict, theirs, limiter=Words(limiter or "", Tone.QUIET)))
    rows.sort(key=lambda row: (row.time[0] if row.time else math.inf, row.verdict.tone == Tone.BAD))
    if not (best := rows[0].time):
        yield Table(["kernel", "verdict"], [[row.name, row.verdict] for row in rows])
        return
    cells: list[list[Words]] = []
    above: Interval | None = None
    for place, row in enumerate(rows, 1):
        rank, time, bar = _NOTHING, _NOTHING, _NOTHING
        if row.time:
            is_close = above and row.time[1] and overlap(above, row.time[1])
            rank, time, above = Words("≈" if is_close else str(place)), grid.time_cell(*row.time), row.time[1]
            bar = Words("", row.name.tone, bar=max(best[0], 1e-9) / max(row.time[0], 1e-9))
        cells.append([rank, row.name, row.verdict, time, row.speedup, row.mean, bar, row.limiter])
    heading = f"{grid.target} estimate" if grid.is_estimated else grid.time_heading
    header = ["", "kernel", "verdict", heading, "speed-up", "mean of all", "speed", limiter_heading(grid)]
    yield _without_empty_columns(header, cells, range(3, 6))
    yield note(" ".join(_legend(grid, label, cells)))


def _legend(grid: Grid, label: str, cells: list[list[Words]]) -> Iterator[str]:
    entries = grid.by_workload[label].values()
    yield f"Ranked on {label}" + (", which was only sampled." if all(e.is_only_sampled for e in entries) else ".")
    if any(row[5].text for row in cells):
        yield f"The mean is the geometric one of the speed-ups on {len(grid.by_workload)} workloads."
    if any(row[0].text == "≈" for row in cells):
        if grid.is_estimated:
            yield f"≈ is {TOO_CLOSE} against the row above: the estimates are within {percent(CLOSE - 1)}."
        else:
            yield "≈ cannot be told apart from the row above."
    if any(_other_baseline(grid, entry) for entry in entries) and not grid.is_estimated:
        yield _TIMED_AGAIN


def _kernel_row(grid: Grid, name: str, label: str) -> _Row:
    own, entry, words = grid.by_kernel[name], grid.by_workload[label].get(name), Words(name)
    worst = max(own, key=lambda each: (each.has_failed, not each.passed))
    verdict = worst.verdict
    if not worst.passed and len(own) > 1:
        verdict = replace(verdict, aside=f"on {sum(each.verdict == verdict for each in own)} of {len(own)}")
    elif worst.passed and any(each.evaluation.findings for each in own):
        verdict = Words(f"{verdict.text} ⚠", verdict.tone)
    if worst.has_failed or not entry or not (timed := entry.timed):
        return _Row(words, verdict, limiter=_limiter(entry) if entry and not worst.has_failed else _NOTHING)
    times = [each.timed for each in grid.of_kernel(name) if each.timed and each.timed.baseline != name]
    mean = mean_speedup(times) if len(times) == len(grid.by_workload) > 1 and not grid.is_estimated else 0
    time = timed.latency_ms, timed.latency_interval_ms
    return _Row(words, verdict, time, speedup_cell(grid, entry), Words(factor(mean) if mean else ""), _limiter(entry))


def speedup_cell(grid: Grid, entry: Entry) -> Words:
    if not (timed := entry.timed):
        return _NOTHING
    if timed.baseline == entry.kernel or not timed.speedup_factor:
        return Words("baseline" if timed.speedup_factor else "unknown", Tone.QUIET)
    text, other = factor(timed.speedup_factor, grid.is_estimated), _other_baseline(grid, entry)
    if timed.is_tie:
        text = TOO_CLOSE if grid.is_estimated else f"{tie_word(timed)}, {text}"
    tone = Tone.GOOD if timed.speedup_factor > 1 and not timed.is_tie else Tone.PLAIN
    return Words(text + other, tone, margin(timed.speedup_factor, timed.speedup_interval))


def _other_baseline(grid: Grid, entry: Entry) -> str:
    """The time that a speed-up is relative to, if that is not the one that the table gives for the baseline."""
    if not (timed := entry.timed) or timed.baseline == entry.kernel or not timed.speedup_factor:
        return ""
    time, shown = duration(timed.reference_latency_ms, grid.is_estimated), grid.baseline_time(entry.label)
    if timed.baseline != grid.baseline:
        return f" over {timed.baseline} at {time}"
    return "" if shown and math.isclose(shown[0], timed.reference_latency_ms, rel_tol=TIE_MARGIN) else f" over {time}"


def limiter_heading(grid: Grid) -> str:
    return "limiter" if grid.is_estimated else "nearest peak"


def _limiter(entry: Entry) -> Words:
    """Beside a measured time, only the roofline can be told."""
    if entry.is_estimated:
        return Words(entry.estimate.limiter or "no estimate") if entry.estimate else _NOTHING
    light = entry.evaluation.speed_of_light
    return Words(light.bound.limit, aside=percent(light.share)) if light else _NOTHING


def _without_empty_columns(header: list[str], rows: list[list[Words]], numbers: range) -> Table:
    kept = [at for at in range(len(header)) if any(row[at].text or row[at].bar is not None for row in rows)]
    first, end = (sum(at < edge for at in kept) for edge in (numbers.start, numbers.stop))
    return Table([header[at] for at in kept], [[row[at] for at in kept] for row in rows], first, end)


# One kernel across the workloads.


def workloads(grid: Grid, name: str, labels: Sequence[str]) -> Table:
    rows = []
    for label in labels:
        if (entry := grid.by_workload[label].get(name)) is None:
            rows.append([Words(label), Words("no verdict", Tone.QUIET), *[_NOTHING] * 4])
            continue
        timed, theirs = entry.timed, grid.baseline_time(label) if name != grid.baseline else None
        verdict = Words(f"{entry.verdict.text} ⚠", entry.verdict.tone) if entry.evaluation.findings else entry.verdict
        ours = (timed.latency_ms, timed.latency_interval_ms) if timed else None
        times = [grid.time_cell(*time) if time else _NOTHING for time in (ours, theirs)]
        rows.append([Words(label), verdict, *times, speedup_cell(grid, entry), _limiter(entry)])
    header = ["workload", name, grid.time_heading, grid.baseline or "", "speed-up"]
    return _without_empty_columns([*header, limiter_heading(grid)], rows, range(2, 5))


def every_workload(grid: Grid) -> Listing:
    """As terse text, which takes a tenth of the room that HTML would."""
    parts: list[Block] = []
    for name in grid.by_kernel:
        rows = []
        for entry in grid.of_kernel(name):
            time = entry.timed and f"{entry.verdict.text[0]} {duration(entry.timed.latency_ms, grid.is_estimated)}"
            rows.append([Words(entry.label), Words(time or entry.verdict.text), Words(speedup_cell(grid, entry).text)])
        parts += [Line(Words(name)), Table(["workload", grid.time_heading, "speed-up"], rows)]
    return Listing(Words(f"All {plural(len(grid.by_workload), 'workload')}"), render_text(parts), is_open=False)


def telling_workloads(grid: Grid, limit: int) -> list[str]:
    """At most `limit` of them: the latest during a run, and afterwards some failures and an even spread of the rest."""
    labels = list(grid.by_workload)
    if len(labels) <= limit or grid.is_running:
        return labels[-limit:]
    failed = [
        label
        for label, own in grid.by_workload.items()
        if not all(entry.passed or entry.is_only_sampled for entry in own.values())
    ]
    chosen = set(_spread(failed, limit // 2))
    chosen |= set(_spread([label for label in labels if label not in chosen], limit - len(chosen)))
    return [label for label in labels if label in chosen]


def _spread(labels: Sequence[str], count: int) -> Sequence[str]:
    if len(labels) <= count:
        return labels
    return [labels[round(step * (len(labels) - 1) / max(count - 1, 1))] for step in range(count)]
