"""A whole result as one static page: first for a saved notebook or a report, then for a terminal."""

from __future__ import annotations

import itertools
import json
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .. import hooks
from ..errors import plural
from ..spec.trace import Interval, Mismatch, Status
from . import overview, per_kernel, ranking, roofline, why
from .blocks import (
    Block,
    Line,
    Listing,
    Section,
    Table,
    Tone,
    Words,
    duration,
    html_fragment,
    margin,
    note,
    render_html,
    speedup_with_margin,
    tie_word,
)
from .grid import Entry, Grid, some_of
from .per_kernel import FAILURE_HINT, distinct_findings, largest_error

if TYPE_CHECKING:
    from ..run.results import Results, Timing


# The page in a notebook or a report.


@dataclass(frozen=True)
class Detail:
    """How much of a result is shown. A page that is too large is drawn again with less."""

    rows: int = 16
    lists_every_row: bool = True
    kernels: int = 8
    """How many get a diagnosis and a history. Every failure's message is shown in any case."""
    causes: int = 3
    """How many diagnoses each of those kernels gets."""
    reasons: int = 10
    """How many kernels get the tables of their estimates."""
    lines: int = 150
    characters: int = 6000
    has_histograms: bool = True
    has_plots: bool = True
    has_error_maps: bool = True


_NO_ROOM_FOR_PLOTS = "The plots are left out, to keep the notebook small. `kernellab report` draws them."
_NO_ROOM_FOR_MAPS = "The error maps are left out, to keep the notebook small."
_MOST_OPEN_LINES, _MOST_CPU_ROWS = 12, 8
CPU_TITLE = "CPU times"

FULL = Detail()
_CUTS: list[dict[str, Any]] = [
    {"has_histograms": False},
    {"causes": 1},
    {"reasons": 4},
    {"reasons": 1},
    {"has_error_maps": False},
    {"rows": 10},
    {"has_plots": False},
    {"lines": 40, "characters": 2000},
    {"rows": 6, "kernels": 1, "lines": 20},
    {"characters": 400},
    {"rows": 2, "lists_every_row": False, "characters": 160},
]
_EVER_SMALLER = list(itertools.accumulate(_CUTS, lambda detail, cut: replace(detail, **cut), initial=FULL))


def glance(grid: Grid, detail: Detail = FULL) -> Iterator[Block]:
    """The top of the page: the verdict, the table and its notes. It has no plots, so it is quick to draw."""
    if grid.is_tuned:
        yield from hooks.tune_view.glance(grid, detail.rows)
        return
    yield overview.headline(grid)
    if grid.entries:
        yield from ranking.ranking(grid, grid.largest)
    yield from overview.remarks(grid)


def fitted_html(grid: Grid, earlier: Sequence[Results], room: int) -> str:
    """The page with as much detail as fits into `room` bytes of a saved notebook."""
    for detail in _EVER_SMALLER:
        page = render_html(_page(grid, earlier, detail))
        if len(json.dumps(page, ensure_ascii=False).encode()) + 10 * page.count("\n") <= room:
            break
    return page


def history_section(grid: Grid, earlier: Sequence[Results]) -> str:
    """The page's last `<details>`, with none inside it. Empty if no kernel has another version."""
    return html_fragment(_history(grid.shortlisted(), earlier, FULL)) if grid.entries else ""


def focus(grid: Grid) -> Entry:
    """Where a reader should look first."""
    if any(map(per_kernel.needs_attention, grid.entries)):
        return per_kernel.most_telling(grid.entries)
    return _on_largest(grid, grid.by_kernel[overview.fastest(grid) or grid.entries[0].kernel][0])


def _on_largest(grid: Grid, entry: Entry) -> Entry:
    """The same kernel's, if it has one there."""
    return grid.by_workload[grid.largest].get(entry.kernel, entry)


def times(grid: Grid, first: Entry, detail: Detail = FULL) -> Iterator[Block]:
    """One kernel's on each workload, and plots of them all."""
    labels = ranking.telling_workloads(grid, detail.rows)
    yield ranking.workloads(grid, first.kernel, labels)
    if len(labels) < len(grid.by_workload):
        yield note(f"{len(labels)} of {plural(len(grid.by_workload), 'workload')} are shown. records() has them all.")
    if not grid.is_estimated:
        labels = [first.label, *ranking.telling_workloads(grid, max(detail.rows // 4, 1))]
        yield from overview.part_tables(grid, [entry for entry in grid.entries if entry.label in labels])
    if not grid.baseline:
        return
    if not detail.has_plots:
        yield note(_NO_ROOM_FOR_PLOTS)
    elif len(grid.by_workload) > 1 or not grid.is_estimated:
        from . import figures  # matplotlib takes a while to import

        yield from figures.sweep_plots(grid, first.kernel)
        if detail.has_histograms and not grid.is_estimated:
            own = grid.by_workload[first.label if first.timed and first.label in grid.by_workload else grid.largest]
            chosen = sorted(own.values(), key=lambda entry: entry.kernel != first.kernel)
            yield from figures.distributions(grid, chosen[: detail.kernels])


def cpu_times(grid: Grid, first: Entry, detail: Detail | None = FULL) -> Iterator[Block]:
    """Of a result that shows estimates. Without `detail` there are only tables, which are quick to draw."""
    grid = grid.measured
    own = grid.by_workload.get(first.label, {}).get(first.kernel) or _on_largest(grid, first)
    if len(grid.by_kernel) > 1:
        yield from ranking.ranking(grid, own.label if own.label in grid.by_workload else grid.largest)
    if detail:
        yield from times(grid, own, detail)
    else:
        yield ranking.workloads(grid, own.kernel, ranking.telling_workloads(grid, _MOST_CPU_ROWS))
        yield from overview.part_tables(grid, list(grid.by_workload[grid.largest].values()))
    yield from overview.cautions(grid)
    yield overview.conditions(grid)


def speed_of_light(grid: Grid, first: Entry, detail: Detail = FULL) -> Iterator[Block]:
    grid = grid.measured
    if not (roofline.measured(grid) or grid.results.forecasts):
        yield note("Only a kernel that is right and was timed can be compared with the hardware's peaks.")
        return
    if detail.has_plots:
        from . import figures

        yield from figures.roofline_plot(grid, first.kernel)
    labels = ranking.telling_workloads(grid, max(2 * detail.rows // max(len(grid.by_kernel), 2), 1))
    labels = [label for label in grid.by_workload if label in labels or label == first.label]
    yield from roofline.tables(grid, labels)
    if len(labels) < len(grid.by_workload):
        yield note(f"{len(labels)} of {plural(len(grid.by_workload), 'workload')} are shown. records() has them all.")


def _page(grid: Grid, earlier: Sequence[Results], detail: Detail) -> Iterator[Block]:
    yield from glance(grid, detail)
    if not grid.entries or grid.is_running:
        return
    whole, grid = grid, grid.shortlisted()
    first = focus(grid)
    has_trouble = per_kernel.needs_attention(first)
    yield Section(Words("Correctness"), list(_correctness(grid, whole, detail)), is_open=has_trouble)
    blocks = list(times(grid, first, detail))
    if detail.lists_every_row and len(grid.by_workload) > (1 if len(grid.by_kernel) > 1 else detail.rows):
        blocks.insert(1, ranking.every_workload(grid))
    is_open = not has_trouble and (len(grid.by_workload) > 1 or not grid.is_estimated)
    yield Section(Words("Performance" if grid.baseline else "Workloads"), blocks, is_open)
    if grid.has_reasons:
        yield Section(Words(why.TITLE), list(_reasons(grid, first, detail)), is_open=not has_trouble)
    if grid.is_estimated:
        yield Section(Words(CPU_TITLE), list(cpu_times(grid, first, None)))
    if roofline.measured(grid) or grid.results.forecasts:
        plotted = replace(detail, has_plots=detail.has_plots and not grid.is_estimated)
        yield Section(Words(roofline.TITLE), list(speed_of_light(grid, first, plotted)))
    yield from _history(grid, earlier, detail)
    yield overview.conditions(grid)


def _reasons(grid: Grid, first: Entry, detail: Detail) -> Iterator[Block]:
    own = [entry for entry in grid.by_workload[grid.largest].values() if entry.estimate or entry.evaluation.counters]
    for at, entry in enumerate(sorted(own, key=lambda entry: entry.kernel != first.kernel)[: detail.reasons]):
        blocks = list(why.explanation(entry))
        yield from [Section(Words(entry.kernel), blocks)] if at else blocks
    if len(own) > detail.reasons:
        yield note("The other kernels are left out, to keep the notebook small. `estimates` has them all.")


def _telling(grid: Grid) -> list[Entry]:
    """One entry for each kernel, the most urgent first."""
    first, telling = focus(grid), map(per_kernel.most_telling, grid.by_kernel.values())
    return sorted(
        telling, key=lambda entry: (entry.kernel != first.kernel, entry.passed, not per_kernel.needs_attention(entry))
    )


def _correctness(grid: Grid, whole: Grid, detail: Detail) -> Iterator[Block]:
    """A diagnosis for each kind of failure or warning of a kernel, and the message of every other failure."""
    diagnosed: list[Entry] = []
    for first in _telling(grid)[: detail.kernels]:
        own = grid.by_kernel[first.kernel]
        kinds = {entry.evaluation.status: entry for entry in reversed(own) if not entry.passed}
        causes = [first, *kinds.values(), *(entry for entry, _ in distinct_findings(own))]
        for entry in list({entry.label: entry for entry in causes}.values())[: detail.causes]:
            diagnosed.append(entry)
            yield from per_kernel.diagnosis(grid, entry, detail.characters, detail.has_error_maps)
        if source := list(per_kernel.marked_source(grid, first, detail.lines)):
            is_open = per_kernel.needs_attention(first) or bool(first.evaluation.accesses)
            yield Section(Words(f"The source of {first.kernel}"), source, is_open)
    shown = {(entry.kernel, entry.label) for entry in diagnosed}
    if others := [entry for entry in whole.entries if not entry.passed and (entry.kernel, entry.label) not in shown]:
        messages = "\n".join(_messages(others, detail.characters))
        has_other_kernels = not {entry.kernel for entry in others} <= {entry.kernel for entry in diagnosed}
        is_open = (has_other_kernels and not grid.is_tuned) or messages.count("\n") < _MOST_OPEN_LINES
        yield Listing(Words(plural(len(others), "more failure"), Tone.BAD), messages, is_open)
    if len(grid.by_kernel) > detail.kernels:
        yield note("The source and diagnosis of the other kernels are left out, to keep the notebook small.")
    if not detail.has_error_maps and any(entry.evaluation.mismatches for entry in diagnosed):
        yield note(_NO_ROOM_FOR_MAPS)


def _messages(failures: Sequence[Entry], max_characters: int) -> Iterator[str]:
    labels = defaultdict(list)
    for entry in sorted(failures, key=lambda entry: entry.kernel):
        labels[entry.kernel, entry.verdict.text, entry.message].append(entry.label)
    for (kernel, verdict, message), where in labels.items():
        yield f"{verdict}: {kernel} on {'; '.join(where)}"
        yield textwrap.indent(per_kernel.shortened(message, max_characters), "  ")


def _history(grid: Grid, earlier: Sequence[Results], detail: Detail) -> list[Block]:
    blocks: list[Block] = []
    for entry in _telling(grid)[: detail.kernels]:
        if len(every := per_kernel.versions(grid, entry.kernel, earlier)) > 1:
            entry = entry if per_kernel.needs_attention(entry) else _on_largest(grid, entry)
            blocks += per_kernel.version_table(grid, entry, every, detail.rows)
            blocks += per_kernel.changes(entry, *per_kernel.default_pair(every), detail.lines)
    return [Section(Words("History"), blocks)] if blocks else []


# The page in a terminal: the verdicts, one table, and only what needs attention under it.

_MAX_LISTINGS, _MAX_WARNINGS, _MAX_ACCESSES = 3, 4, 3


def results_page(results: Results) -> Iterator[Block]:
    grid = Grid(results)
    if state := overview.unfinished(grid):
        yield state
    elif grid.is_tuned:
        yield from hooks.tune_view.verdicts(grid)
    else:
        yield from (overview.kernel_verdict(grid, name) for name in grid.by_kernel)
        if len(grid.by_kernel) > 1 and grid.baseline:
            yield from ranking.ranking(grid, grid.largest)
    if grid.is_tuned:
        yield from hooks.tune_view.tables(grid, sys.maxsize)
        grid = grid.shortlisted()
        if (untuned := grid.untuned()).entries:
            yield _table(untuned)
    elif grid.entries:
        yield _table(grid)
        if grid.is_sharded:
            yield from hooks.shard_view.of_results(grid)
        yield from overview.part_tables(grid.measured, grid.measured.entries)
        yield from roofline.target_bounds(grid.measured)
        yield from _reasons_in_brief(grid)
    for name, own in grid.by_kernel.items():
        yield from _listings(name, own)
        yield from _warnings(name, own)
    for name, own in grid.by_kernel.items():
        yield from _access_costs(name, own)
    yield from overview.notes([*why.caveats(grid), *results.notes])
    yield from overview.cautions(grid)
    if results._replay and any(entry.evaluation.status == Status.INCORRECT_NUMERICAL for entry in grid.entries):
        yield note(FAILURE_HINT)
    if grid.entries and not grid.is_running:
        yield overview.conditions(grid)


def timing_page(timing: Timing) -> Iterator[Block]:
    time, details = duration(timing.latency_ms), plural(len(timing.samples_ms), "sample")
    if timing.environment.device == "cpu":
        time += " on the CPU"
    if timing.interval_ms:
        details = f"{' to '.join(map(duration, timing.interval_ms))}, {details}"
    yield Line(Words(time), Words(f"({details})"))
    yield from (note(overview.capitalized(text)) for text in timing.notes)
    method = overview.method(timing.environment, timing.cache, timing.timer)
    yield note(f"{timing.environment.hardware}. {method} The result was not checked.")


def _reasons_in_brief(grid: Grid) -> Iterator[Block]:
    """Advice, and with --target the tables of the best kernel."""
    entries = dict(grid.by_workload[grid.largest])
    for name in [name for name, entry in entries.items() if entry.evaluation.counters]:
        yield from why.explanation(entries.pop(name))
    best = entries.pop(focus(grid).kernel, None) if roofline.target_name(grid) else None
    if best and best.estimate:
        yield from why.explanation(best, can_fold=False)
    for entry in entries.values():
        yield from why.advice(entry, 1 if len(grid.by_kernel) > 1 else None)


def _table_of_estimates(grid: Grid) -> Table:
    header = ["workload", "kernel", "verdict", "max error", "CPU time", f"{grid.target} estimate", grid.baseline or ""]
    rows = []
    for entry in (entry for own in grid.by_workload.values() for entry in own.values()):
        errors, here, timed = entry.evaluation.correctness, entry.evaluation.performance, entry.timed
        row = [entry.label, entry.kernel, "only sampled" if entry.is_only_sampled else entry.evaluation.status]
        row += [largest_error(errors) if errors else "", duration(here.latency_ms) if here else ""]
        times = (timed.latency_ms, timed.reference_latency_ms) if timed else (0, 0)
        row += [duration(time, is_rough=True) if time else "" for time in times]
        limiter = (entry.estimate and entry.estimate.limiter) or ""
        rows.append([*map(Words, row), ranking.speedup_cell(grid, entry), Words(limiter)])
    return Table([*header, "speed-up", "limiter"], rows, numbers_from=3, numbers_to=8)


def _table(grid: Grid) -> Table:
    if grid.is_estimated and grid.baseline:
        return _table_of_estimates(grid)
    has_baselines = len({entry.timed.baseline for entry in grid.entries if entry.timed}) > 1
    header = ["workload", "kernel", "verdict", "max error"]
    if grid.baseline:
        name, time = "baseline" if has_baselines else grid.baseline, grid.time_heading
        header += [time, "samples", f"{name} {time}", f"speed-up over {name}"]
    body = []
    for entry in grid.entries:
        errors = entry.evaluation.correctness
        row = [entry.label, entry.kernel, entry.evaluation.status, largest_error(errors) if errors else ""]
        if timed := entry.timed:
            speedup = speedup_with_margin(timed)
            if tie := tie_word(timed):
                speedup = f"{tie} ({speedup})"
            if has_baselines:
                speedup += f" over {timed.baseline}"
            row += [
                _time(timed.latency_ms, timed.latency_interval_ms),
                str(len(timed.samples_ms) or ""),
                _time(timed.reference_latency_ms, timed.reference_latency_interval_ms),
                speedup,
            ]
        body.append(list(map(Words, row + [""] * (len(header) - len(row)))))
    return Table(header, body, numbers_from=3)


def _time(milliseconds: float, interval: Interval | None) -> str:
    return f"{duration(milliseconds)} {margin(milliseconds, interval)}".strip()


def _listings(name: str, entries: Sequence[Entry]) -> Iterator[Block]:
    """Each distinct failure and each distinct output once, with the workloads that had it."""
    failures: dict[tuple[Status, str], list[str]] = defaultdict(list)
    outputs: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        if not entry.passed:
            text = "\n".join([entry.message, *filter(None, map(_error_map, entry.evaluation.mismatches))])
            failures[entry.evaluation.status, text].append(entry.label)
        if entry.printed:
            outputs[entry.printed].append(entry.label)

    for (status, message), labels in list(failures.items())[:_MAX_LISTINGS]:
        yield Listing(Words(f"{name} on {some_of(labels)}: {status}"), message)
    for printed, labels in list(outputs.items())[:_MAX_LISTINGS]:
        yield Listing(Words(f"{name} printed, on {some_of(labels)}"), printed)
    if max(len(failures), len(outputs)) > _MAX_LISTINGS:
        yield note(f"The other messages of {name} are in its traces, under `log`.")


def _error_map(mismatch: Mismatch) -> str:
    """Empty if the whole tensor is equally wrong, as the map would then show nothing."""
    lines = ["".join("·" if x <= 1 else "▒" if x <= 10 else "█" for x in row) for row in mismatch.error_map]
    if len(set("".join(lines))) < 2:
        return ""
    return "\n  ".join([f"Where in {mismatch.name} (· right, ▒ wrong, █ over 10× the allowed error):", *lines])


def _warnings(name: str, entries: Sequence[Entry]) -> Iterator[Block]:
    findings = distinct_findings(entries)
    for entry, finding in findings[:_MAX_WARNINGS]:
        yield Listing(Words(f"{name} on {entry.label}: warning, {finding.kind}", Tone.UNSURE), finding.message)
    if len(findings) > _MAX_WARNINGS:
        yield note(f"The other warnings of {name} are in its traces, under `findings`.")


def _access_costs(name: str, entries: Sequence[Entry]) -> Iterator[Line]:
    wasteful = per_kernel.wasteful_accesses(entries)
    yield from map(note, wasteful[:_MAX_ACCESSES])
    if len(wasteful) > _MAX_ACCESSES:
        yield note(f"The other costly loads and stores of {name} are in its traces, under `accesses`.")
    if not wasteful and (entry := per_kernel.busiest(entries)):
        yield note(f"{name} on {entry.label}: every load and store costs close to the ideal.")
