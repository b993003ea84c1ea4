"""The top of a tuned result: the best combination, over all and on each workload, a heat map, and what failed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from ...errors import clipped, plural
from ...run.intervals import is_vague
from ...spec.solution import Tuning, describe_value
from ...views import overview
from ...views.blocks import (
    Banner,
    Block,
    Line,
    Table,
    Tone,
    Words,
    duration,
    factor,
    faster_or_slower,
    note,
    tie_word,
)
from ...views.grid import TOO_CLOSE, Entry, Grid, baseline_name, some_of
from ...views.ranking import ranking, telling_workloads
from .ranking import Standing, ranked, tied_with_best

_MOST_WINNERS, _MOST_FAILURES = 4, 3


class TunedKernel:
    """The results of all combinations of one kernel."""

    def __init__(self, grid: Grid, kernel: str) -> None:
        self.kernel = kernel
        every = [entry for entry in grid.every if entry.tuning and entry.tuning.kernel == kernel]
        self.entries, self.is_estimated = [entry for entry in every if not entry.is_only_sampled], grid.is_estimated
        planned = [(solution.name, solution.tuning) for solution in grid.recipe.solutions] if grid.recipe else []
        known = [*planned, *((entry.kernel, entry.tuning) for entry in self.entries)]
        self.tunings: dict[str, Tuning] = {name: tuning for name, tuning in known if tuning and tuning.kernel == kernel}
        """The values of every combination, run or not, by its name."""
        self.by_workload: dict[str, dict[str, Entry]] = {}
        for entry in every:
            self.by_workload.setdefault(entry.label, {})[entry.kernel] = entry
        self.failing = {entry.kernel for entry in self.entries if not entry.passed}

    def standings(self, *labels: str) -> list[Standing]:
        return ranked([self.by_workload[label] for label in labels])

    @cached_property
    def overall(self) -> list[Standing]:
        return self.standings(*self.by_workload)

    def shortlist(self) -> list[str]:
        """The combinations worth a closer look: winners, and one for each kind of failure or warning. Never none."""
        rankings = [self.overall, *map(self.standings, self.by_workload)]
        winners = [standings[0] for standings in rankings if standings]
        kinds = {
            (entry.evaluation.status, next((finding.kind for finding in entry.evaluation.findings), None)): entry.kernel
            for entry in reversed(self.entries)
            if not entry.passed or entry.evaluation.findings
        }
        best = list(dict.fromkeys(winner.name for winner in winners))[:_MOST_WINNERS]
        return [*best, *list(kinds.values())[-_MOST_FAILURES:]] or [self.entries[0].kernel]


def tuned_kernels(grid: Grid) -> list[TunedKernel]:
    return [TunedKernel(grid, name) for name in dict.fromkeys(e.tuning.kernel for e in grid.entries if e.tuning)]


def shortlist(grid: Grid) -> set[str]:
    return {name for tuned in tuned_kernels(grid) for name in tuned.shortlist()}


# The verdicts and tables.

_CELLS_PER_ROW = 24
"""The room that heat maps get, for each row that a table of workloads would."""
_MOST_TIES = 2
_MOST_CHARACTERS = 160


def verdicts(grid: Grid) -> list[Line]:
    """One line for each tuned kernel, and one for all others."""
    rest = grid.untuned()
    lines = [_verdict(grid, tuned) for tuned in tuned_kernels(grid)]
    return [*lines, overview.run_verdict(rest)] if rest.entries else lines


def glance(grid: Grid, rows: int) -> Iterator[Block]:
    yield from [overview.headline(grid)] if overview.unfinished(grid) else map(Banner, verdicts(grid))
    yield from tables(grid, rows)
    if (rest := grid.untuned()).entries:
        yield from ranking(rest, rest.largest)
    yield from overview.remarks(grid.shortlisted())


def tables(grid: Grid, rows: int) -> Iterator[Block]:
    """`rows` is how many workloads a table may list."""
    every = tuned_kernels(grid)
    rows = max(rows // len(every), 1)
    for tuned in every:
        own, heat = grid.only(tuned.tunings), HeatMap(tuned)
        heading = grid.time_heading if own.baseline else "verdict"
        room = max(rows * _CELLS_PER_ROW // heat.width, 1)
        mapped = telling_workloads(own, max(min(room // heat.height, rows), 1))
        yield Line(Words(f"{tuned.kernel}: {heading} of each combination"))
        yield heat.table(mapped, room, heading)
        if grid.is_running:
            continue
        shown = []
        if heat.height > room:
            shown.append(f"the {room} quickest of {heat.height} rows")
        if len(mapped) < len(tuned.by_workload):
            shown.append(f"{len(mapped)} of {len(tuned.by_workload)} workloads")
        if shown:
            yield note(f"The map shows {', on '.join(shown)}. records() has them all.")
        if any(entry.timed for entry in tuned.entries):
            yield note(LEGEND)
            yield from _winners(tuned, telling_workloads(own, rows), grid)
        yield from _failures(tuned, max(rows // 2, 1))
        yield from _cautions(tuned)


def _verdict(grid: Grid, tuned: TunedKernel) -> Line:
    total = len(tuned.tunings)
    wrong = {entry.kernel for entry in tuned.entries if entry.has_failed}
    counts = {"failed": len(wrong), "could not be checked": len(tuned.failing - wrong)}
    tally = " ".join(f"{count} of {plural(total, 'combination')} {what}." for what, count in counts.items() if count)
    if not tuned.overall and (right := total - len(tuned.failing)):
        lead = f"✓ {tuned.kernel} is right with {right} of {plural(total, 'combination')}"
        lead += "." if tuned.is_estimated else ", and was not timed."
        return Line(Words(lead, Tone.GOOD), Words(tally))
    if not tuned.overall:
        mark, tone = ("✗", Tone.BAD) if wrong else ("?", Tone.UNSURE)
        where = " on every workload" if len(tuned.by_workload) > 1 else ""
        return Line(Words(f"{mark} No combination of {tuned.kernel} passed{where}.", tone), Words(tally))
    best, ties = tuned.overall[0], tied_with_best(tuned.overall)
    where, subject = " on the CPU" if best.is_on_cpu else " by estimate" if grid.is_estimated else "", "It"
    is_noisy = any(_is_noisy_tie(best, other) for other in ties)
    lead = f"✓ {tuned.kernel} is best{where} with {best.tuning.label}"
    if ties and len(ties) == len(tuned.overall) - 1:
        outcome = f"are {TOO_CLOSE}" if grid.is_estimated else "cannot be told apart" if is_noisy else "tie"
        lead = f"✓ The {len(tuned.overall)} right combinations of {tuned.kernel} {outcome}{where}"
        subject = f"With {best.tuning.label}, it"
    elif ties:
        how = "though noise hides any lead over" if is_noisy else "tied with"
        lead += f", {f'though {TOO_CLOSE} against' if grid.is_estimated else how} {_some(ties)}"
    elif len(tuned.overall) == 1:
        lead = f"✓ {tuned.kernel} is right with {best.tuning.label}"
    own = [entry for entry in tuned.entries if entry.kernel == best.name]
    rest = [f"{subject} {speed}."] if (speed := overview.speed(grid, best.name)) else []
    if any(entry.evaluation.findings for entry in own):
        rest.append("It has warnings.")
    return Line(Words(f"{lead}.", Tone.GOOD), Words(" ".join([*rest, tally]).strip()))


def _is_noisy_tie(best: Standing, other: Standing) -> bool:
    return any(map(is_vague, [(best.latency_ms, other.latency_ms), best.interval_ms, other.interval_ms]))


def _winners(tuned: TunedKernel, labels: Sequence[str], grid: Grid) -> Iterator[Block]:
    rows = [[Words(label), *_winner(tuned, tuned.standings(label), grid)] for label in labels]
    if len(tuned.by_workload) > 1 and not grid.results.interrupted:
        is_of_all = not tuned.overall or len(tuned.overall[0].times) == len(tuned.by_workload)
        rows.append(
            [Words(f"{'all' if is_of_all else 'GPU-sized'}, geometric mean"), *_winner(tuned, tuned.overall, grid)]
        )
    header = ["workload", "best right combination", grid.time_heading, f"beside {baseline_name(grid.baseline or '')}"]
    yield Table([*header, TOO_CLOSE if grid.is_estimated else "ties with"], rows, numbers_from=2, numbers_to=4)
    if len(labels) < len(tuned.by_workload):
        yield note(f"{len(labels)} of {len(tuned.by_workload)} workloads are listed. best(AXIS=V) gives any.")


def _winner(tuned: TunedKernel, standings: Sequence[Standing], grid: Grid) -> list[Words]:
    if not standings:
        return [Words("none", Tone.BAD), Words(""), Words(""), Words("")]
    best, ties = standings[0], tied_with_best(standings)
    speedup = tie_word(*best.times) or faster_or_slower(best.speedup, grid.is_estimated)
    if grid.is_estimated and speedup == "tie":
        speedup = TOO_CLOSE
    others = {timed.baseline for timed in best.times} - {grid.baseline}
    return [
        Words(best.tuning.label, aside="(fails on another workload)" if best.name in tuned.failing else ""),
        grid.time_cell(best.latency_ms, best.interval_ms if len(best.times) == 1 else None),
        Words(
            speedup if all(timed.speedup_factor for timed in best.times) else "unknown",
            aside=f"(beside {' and '.join(sorted(others))})" if others else "",
        ),
        Words(_some(ties)),
    ]


def _some(ties: Sequence[Standing]) -> str:
    if len(ties) > _MOST_TIES:
        return f"{len(ties)} others"
    return " and ".join(tie.tuning.label for tie in ties)


def _failures(tuned: TunedKernel, limit: int) -> Iterator[Block]:
    by_name: dict[str, list[Entry]] = {}
    for entry in tuned.entries:
        if not entry.passed:
            by_name.setdefault(entry.kernel, []).append(entry)
    rows = []
    for name, own in list(by_name.items())[:limit]:
        why = clipped(own[0].message.partition("\n")[0], _MOST_CHARACTERS)
        rows.append(
            [Words(tuned.tunings[name].label), Words(some_of([e.label for e in own])), own[0].verdict, Words(why)]
        )
    if rows:
        yield Table(["did not pass", "on", "verdict", "why"], rows)
    if len(by_name) > limit:
        yield note(f"{len(by_name) - limit} more did not pass. Their messages are in Correctness and in records().")


def _cautions(tuned: TunedKernel) -> Iterator[Line]:
    idle = dict.fromkeys(name for tuning in tuned.tunings.values() for name in tuning.gpu_only)
    if idle and not tuned.is_estimated and any(entry.evaluation.environment.device == "cpu" for entry in tuned.entries):
        verb = "changes" if len(idle) == 1 else "change"
        yield note(
            f"On a CPU, {' and '.join(idle)} {verb} nothing: combinations that differ only "
            "there run the same code, and tie. Tune on a GPU to choose."
        )
    if any(entry.timed and not entry.timed.latency_interval_ms for entry in tuned.entries):
        yield note("With under 6 samples a time has no interval, and ties with every other.")


# The heat map of a tuned kernel. It is a table, with one name across the top and the others down the side.

LEGEND = (
    "★ is the best on its workload, and ≈ cannot be told from it. The deeper the shade, the nearer to the "
    "quickest. An unshaded one takes at least twice as long."
)

_MOST_COLUMNS = 8
_Key = tuple[str, ...]


class HeatMap:
    def __init__(self, tuned: TunedKernel) -> None:
        self._tuned = tuned
        self._names = list(dict.fromkeys(name for tuning in tuned.tunings.values() for name in tuning.values))
        self._values = {
            kernel: {name: describe_value(tuning.values[name]) if name in tuning.values else "" for name in self._names}
            for kernel, tuning in tuned.tunings.items()
        }
        self._across = next(filter(self._fits_across, reversed(self._names)), None)
        self._down = [name for name in self._names if name != self._across]
        self._columns = self._distinct([self._across] if self._across else [])
        self._rows: dict[_Key, dict[_Key, str]] = {}
        for kernel, own in self._values.items():
            column = (own[self._across],) if self._across else ()
            self._rows.setdefault(tuple(own[name] for name in self._down), {})[column] = kernel

    @property
    def height(self) -> int:
        """In rows, for one workload."""
        return len(self._rows)

    @property
    def width(self) -> int:
        return 1 + len(self._down) + len(self._columns)

    def table(self, labels: Sequence[str], max_rows: int, heading: str) -> Table:
        """A workload with more than `max_rows` rows gets those with the quickest combinations."""
        body = []
        for label in labels:
            cells, places = self._cells(label)
            by_merit = sorted(
                self._rows, key=lambda key: min(places.get(k, math.inf) for k in self._rows[key].values())
            )
            chosen, above = set(by_merit[:max_rows]), tuple[str, ...]()
            for key in (key for key in self._rows if key in chosen):
                side = (label, *key)
                row = [Words("" if side[: at + 1] == above[: at + 1] else text) for at, text in enumerate(side)]
                body.append(row + [cells.get(self._rows[key].get(column, ""), Words("")) for column in self._columns])
                above = side
        header = [f"{self._across}={column[0]}" if column else heading for column in self._columns]
        return Table(["workload", *self._down, *header], body, numbers_from=1)

    def _distinct(self, names: Sequence[str]) -> list[_Key]:
        return list(dict.fromkeys(tuple(own[name] for name in names) for own in self._values.values()))

    def _fits_across(self, name: str) -> bool:
        """Whether a name can go across the top. One that is paired with another would leave most cells empty."""
        columns, rows = len(self._distinct([name])), len(self._distinct([n for n in self._names if n != name]))
        return 1 < columns <= _MOST_COLUMNS and columns * rows < 1.5 * len(self._values)

    def _cells(self, label: str) -> tuple[dict[str, Words], dict[str, int]]:
        """Each combination's cell, and the places of those that are right."""
        standings = self._tuned.standings(label)
        marks = {tie.name: "≈" for tie in tied_with_best(standings)}
        if standings:
            marks[standings[0].name] = "★"
        least = min((standing.latency_ms for standing in standings), default=0)
        cells = {
            name: _cell(entry, marks.get(name, ""), least) for name, entry in self._tuned.by_workload[label].items()
        }
        return cells, {standing.name: place for place, standing in enumerate(standings)}


def _cell(entry: Entry, mark: str, least: float) -> Words:
    if entry.timed is None:
        return entry.verdict
    ratio = max(entry.timed.latency_ms / least, 1)
    warning = "⚠" if entry.evaluation.findings else ""
    text = " ".join(filter(None, [mark, warning, duration(entry.timed.latency_ms, entry.is_estimated)]))
    return Words(text, Tone.PLAIN, factor(ratio, entry.is_estimated), shade=max(1 - math.log2(ratio), 0))
