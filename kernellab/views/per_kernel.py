"""One kernel in detail: why it is right or wrong on a workload, its annotated source, and its earlier versions."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

from ..errors import clipped
from ..lang.source import DIVISIBLE, with_embedded
from ..locations import places_in, users_parts
from ..run.intervals import overlap
from ..spec.solution import Solution
from ..spec.trace import (
    ERROR_CEILING,
    AccessCount,
    AppliedTolerance,
    Correctness,
    Finding,
    Mismatch,
    Status,
)
from ..spec.workload import Number
from . import why
from .blocks import (
    Block,
    Callout,
    Code,
    CodeLine,
    Figure,
    Gallery,
    Line,
    Table,
    Tone,
    Words,
    factor,
    faster_or_slower,
    note,
)
from .grid import TOO_CLOSE, Entry, Grid

if TYPE_CHECKING:
    from ..run.results import Results

FAILURE_HINT = "In Python, call failure() on the result to get the failing inputs and both outputs."

_ONLY_SAMPLED = "A few blocks of each launch were run, and stayed within bounds. Their values were not checked."

_MAX_TENSORS, _MAX_FINDINGS = 3, 4
_FIGURES = re.compile(r"\n(  .* is \S+, and should be \S+|Allowed error: .*)")


# Which of a kernel's workloads to show.


def needs_attention(entry: Entry) -> bool:
    return not (entry.passed or entry.is_only_sampled) or bool(entry.evaluation.findings or entry.printed)


def most_telling(entries: Sequence[Entry]) -> Entry:
    """The first that failed, else the first with a warning or printed output, else the one with the most work."""

    def urgency(entry: Entry) -> tuple[bool, ...]:
        return entry.has_failed, not entry.passed, bool(entry.evaluation.findings), bool(entry.printed)

    if any(map(needs_attention, entries)):
        return max(entries, key=urgency)
    return busiest(entries) or max(entries, key=lambda entry: entry.timed.latency_ms if entry.timed else 0)


def busiest(entries: Sequence[Entry]) -> Entry | None:
    """The workload that passed with the most memory requests, because a tiny one shows little."""
    counted = [entry for entry in entries if entry.evaluation.accesses and entry.passed]
    return max(counted, key=lambda entry: sum(count.requests for count in entry.evaluation.accesses), default=None)


def distinct_findings(entries: Sequence[Entry]) -> list[tuple[Entry, Finding]]:
    """Each finding once, from the first workload that had it."""
    distinct: dict[object, tuple[Entry, Finding]] = {}
    for entry in entries:
        for finding in entry.evaluation.findings:
            key = finding.kind, frozenset((line.file, line.line) for line in finding.lines)
            distinct.setdefault(key, (entry, finding))
    return list(distinct.values())


# The diagnosis of one workload.


def diagnosis(grid: Grid, entry: Entry, max_characters: int, has_maps: bool = True) -> Iterator[Block]:
    evaluation = entry.evaluation
    if entry.is_only_sampled:
        yield Line(Words(f"{entry.kernel} has no verdict"), Words(f"on {entry.label}. {_ONLY_SAMPLED}"))
    elif entry.passed:
        error = f" Its largest error is {largest_error(evaluation.correctness)}." if evaluation.correctness else ""
        lead = f"? {entry.kernel} is unfinished. It was right" if entry.is_unfinished else f"✓ {entry.kernel} is right"
        yield Line(Words(lead, entry.verdict.tone), Words(f"on {entry.label}.{error}"))
    else:
        title = Words(f"{entry.verdict.text}: {entry.kernel} on {entry.label}", entry.verdict.tone)
        yield Callout(title, shortened(_without_figures(entry), max_characters))
    for finding in evaluation.findings[:_MAX_FINDINGS]:
        yield Callout(Words(f"⚠ warning: {finding.kind}", Tone.UNSURE), shortened(finding.message, max_characters))
    if entry.printed:
        yield Callout(Words("It printed"), shortened(entry.printed, max_characters))
    for mismatch in evaluation.mismatches[:_MAX_TENSORS]:
        yield from _where_wrong(mismatch, has_maps)
    if evaluation.tolerances:
        yield from _tolerances(entry)
    if evaluation.status == Status.INCORRECT_NUMERICAL and grid.results._replay:
        yield note(FAILURE_HINT)


def marked_source(grid: Grid, entry: Entry, max_lines: int) -> Iterator[Block]:
    if not (solution := grid.recipe and grid.recipe.solution(entry.kernel)):
        return
    remarks: dict[tuple[str, int], list[Words]] = defaultdict(list)
    for place in dict.fromkeys(places_in(entry.message)):
        remarks[place].append(Words(entry.message.partition("\n")[0], entry.verdict.tone))
    for finding in entry.evaluation.findings:
        for place in dict.fromkeys((line.file, line.line) for line in finding.lines):
            remarks[place].append(Words(f"warning: {finding.kind}", Tone.UNSURE))
    for count in entry.evaluation.accesses:
        tone = Tone.UNSURE if _is_wasteful(count) else Tone.QUIET
        remarks[count.source.file, count.source.line].append(Words(_describe_cost(count), tone))
    yield from annotated(solution, remarks, max_lines)
    if entry.evaluation.accesses:
        yield note(_COSTS_LEGEND)


def largest_error(correctness: Correctness) -> str:
    return "NaN" if correctness.has_nan else "inf" if correctness.has_inf else f"{correctness.max_absolute_error:.2g}"


def shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[the trace has {len(text) - limit:,} more characters]\n{text[-limit // 2 :]}"


def _without_figures(entry: Entry) -> str:
    """The message without its lines on the worst elements and the tolerance, which are shown in full below it."""
    evaluation = entry.evaluation
    has_tables = 0 < len(evaluation.mismatches) <= _MAX_TENSORS and 0 < len(evaluation.tolerances) <= _MAX_TENSORS
    return _FIGURES.sub("", entry.message) if has_tables else entry.message


def _where_wrong(mismatch: Mismatch, has_map: bool) -> Iterator[Block]:
    from . import figures  # matplotlib takes a while to import

    if has_map and mismatch.error_map and mismatch.error_map[0]:
        png = figures.error_map(tuple(map(tuple, mismatch.error_map)), tuple(mismatch.shape))
        title = f"Where {mismatch.name} is wrong, in multiples of the allowed error (grey is right)"
        yield Gallery([Figure(title, png, figures.MAP_WIDTH)])
    rows = [
        [
            f"{mismatch.name}{wrong.index}",
            *map(_value, (wrong.got, wrong.wanted)),
            _value(abs(wrong.got - wrong.wanted), 3),
        ]
        for wrong in mismatch.worst
    ]
    if rows:
        yield Table(["worst elements", "got", "expected", "error"], [list(map(Words, row)) for row in rows], 1)


def _value(value: Number, digits: int = 7) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _tolerances(entry: Entry) -> Iterator[Block]:
    stated, rules = entry.workload.tolerance, entry.evaluation.rules
    for applied in entry.evaluation.tolerances[:_MAX_TENSORS]:
        if not applied.atol and not applied.rtol:
            yield Line(Words("Tolerance:"), Words(f"{applied.name} must be exact."))
        elif rules == "flashinfer":
            yield Line(Words("Tolerance:"), Words(f"{applied.name} may be off by max({_terms(applied, ', ')})."))
        else:
            yield Line(
                Words("Tolerance:"),
                Words(f"{applied.name} may be off by {_terms(applied, ' + ')}. {_share_used(applied)}"),
            )
    if fields := stated.model_dump():
        yield note(
            f"The workload sets its own tolerance: {', '.join(f'{name}={value}' for name, value in fields.items())}."
        )


def _terms(applied: AppliedTolerance, between: str) -> str:
    return f"{applied.atol:.2g}{between}{applied.rtol:.2g} × |expected|"


def _share_used(applied: AppliedTolerance) -> str:
    if applied.worst >= ERROR_CEILING:
        return f"The worst element is off by over {factor(applied.worst)} that."
    if applied.worst > 1:
        return f"The worst element is off by {factor(applied.worst)} that."
    return f"The worst element uses {100 * applied.worst:.3g}% of that." if applied.worst else "It is exact."


# The cost of loads and stores.

_COSTS_LEGEND = (
    "Each cost is the average for one request by a warp, counted in a sample of blocks. Global memory is read and "
    "written in sectors of 32 bytes. Shared memory takes one more pass for each bank conflict."
)
_WASTEFUL = 1.5


def wasteful_accesses(entries: Sequence[Entry]) -> list[str]:
    """A description of each load or store of one kernel that costs far more than it has to, the worst first."""
    if (entry := busiest(entries)) is None:
        return []
    accesses, found = entry.evaluation.accesses, []
    has_files = len({count.source.file for count in accesses}) > 1
    for count in sorted(filter(_is_wasteful, accesses), key=lambda count: count.ideal - count.actual):
        place = f"line {count.source.line}" + (f" of {count.source.file}" if has_files else "")
        fault = "is uncoalesced" if count.memory == "global" else "has bank conflicts"
        found.append(
            f"{entry.kernel} on {entry.label}, {place}: the {count.operation} of {count.name} {fault}. "
            f"It takes {_average(count)} per request, {count.actual / count.ideal:.1f}× the ideal."
        )
    return found


def _describe_cost(count: AccessCount) -> str:
    cost = f"{count.operation} {count.name}: {_average(count)}"
    if not _is_wasteful(count):
        return cost
    cause = "uncoalesced" if count.memory == "global" else "bank conflicts"
    return f"{cost}, {count.actual / count.ideal:.1f}× the ideal ({cause})"


def _average(count: AccessCount) -> str:
    return f"{count.actual / count.requests:.1f} {'sectors' if count.memory == 'global' else 'passes'}"


def _is_wasteful(count: AccessCount) -> bool:
    return count.actual >= _WASTEFUL * count.ideal


# A kernel's source, numbered as in its cell.

Remarks = Mapping[tuple[str, int], Sequence[Words]]
"""By cell or file, and line."""

_MAX_LINE = 240
_SEVERITY = [Tone.BAD, Tone.UNSURE]
_CHANGES = {"+": Tone.GOOD, "-": Tone.BAD}


def annotated(solution: Solution, remarks: Remarks, limit: int) -> Iterator[Block]:
    """The source with each remark under its line. If it has over `limit` lines, those nearest to a remark."""
    lines = _numbered(solution)
    marked = [at for at, (origin, number, _) in enumerate(lines) if (origin, number) in remarks] or [0]
    nearest = sorted(range(len(lines)), key=lambda at: min(abs(at - mark) for mark in marked))[:limit]
    has_parts, drawn, previous = len({origin for origin, _, _ in lines}) > 1, [], -1
    for at in sorted(nearest):
        origin, number, text = lines[at]
        if has_parts and (previous < 0 or lines[previous][0] != origin):
            drawn.append(CodeLine("", [Words(origin, Tone.QUIET)], Tone.QUIET))
        if at > previous + 1:
            drawn.append(CodeLine("⋮", []))
        own = remarks.get((origin, number), ())
        tone = next((tone for tone in _SEVERITY if any(remark.tone == tone for remark in own)), Tone.PLAIN)
        indent = " " * min(len(text) - len(text.lstrip()), 24)
        below = [Words(f"{indent}↑ {clipped(remark.text, _MAX_LINE)}", remark.tone) for remark in own]
        drawn.append(CodeLine(str(number), [_code(text)], tone, below))
        previous = at
    if drawn:
        yield Code(drawn)
    if len(lines) > limit:
        yield note(f"{limit} of {len(lines):,} lines are shown.")


def difference(old: Solution, new: Solution, limit: int) -> Iterator[Block]:
    before, after = ([text for _, _, text in _numbered(solution)] for solution in (old, new))
    changes = list(difflib.unified_diff(before, after, lineterm="", n=2))[3:]
    drawn = [
        CodeLine("⋮", [])
        if line[0] == "@"
        else CodeLine(line[0], [Words(clipped(line[1:], _MAX_LINE))], _CHANGES.get(line[0], Tone.PLAIN))
        for line in changes[:limit]
    ]
    if drawn:
        yield Code(drawn)
    elif old.sources == new.sources:
        yield note("The two have the same source.")
    else:
        yield note(
            "Their code is the same. A constant from another cell, or how a pipeline's stages connect, may differ."
        )
    if len(changes) > limit:
        yield note(f"{limit} of {len(changes):,} lines of the difference are shown.")


def _numbered(solution: Solution) -> list[tuple[str, int, str]]:
    """Blank lines at either end of a part are left out. The magic's own line is one of those."""
    lines = []
    for origin, first, part in dict.fromkeys(_parts(solution)):
        own = list(enumerate(part.rstrip().split("\n"), first))
        start = next((at for at, (_, text) in enumerate(own) if text.strip()), len(own))
        lines += [(origin, number, text) for number, text in own[start:]]
    return lines


def _parts(solution: Solution) -> Iterator[tuple[str, int, str]]:
    """The user's code in it and in the kernels that it calls, without what kernellab generates for a pipeline."""
    for called in with_embedded(solution):
        for file in sorted(called.sources, key=lambda file: file != called.entry_file):
            yield from (part for part in users_parts(file.content, file.path) if DIVISIBLE not in part[2])


def _code(text: str) -> Words:
    return Words(clipped(text, _MAX_LINE), Tone.QUIET if text.lstrip().startswith(("# ", "//")) else Tone.PLAIN)


# The versions of a kernel that a notebook has benched.


@dataclass
class Version:
    number: int
    solution: Solution
    benched_at: str = ""
    is_current: bool = False
    entries: dict[str, Entry] = field(default_factory=dict)
    """The latest for each workload, by `_conditions`. Only runs against the current definition count."""

    @property
    def name(self) -> str:
        return f"v{self.number}"

    def on(self, like: Entry) -> Entry | None:
        """Its result on the same workload and machine. A failure has no estimate, and so no target."""
        key = _conditions(like)
        found = (entry for own, entry in reversed(self.entries.items()) if own.startswith(key) or key.startswith(own))
        return self.entries.get(key) or next(found, None)


def versions(grid: Grid, kernel: str, earlier: Sequence[Results]) -> list[Version]:
    """Going back to an earlier text makes no new version."""
    if (current := grid.recipe) is None:
        return []
    found: dict[str, Version] = {}
    for results in (*earlier, grid.results):
        recipe = results._recipe
        if not recipe or recipe.definition.name != current.definition.name or not (solution := recipe.solution(kernel)):
            continue
        version = found.setdefault(solution.to_json(), Version(len(found) + 1, solution))
        version.is_current = results is grid.results
        for entry in (grid if version.is_current else Grid(results)).of_kernel(kernel):
            version.benched_at = entry.evaluation.timestamp
            if recipe.definition == current.definition:
                version.entries[_conditions(entry)] = entry
    return list(found.values())


def version_table(grid: Grid, entry: Entry, every: Sequence[Version], max_rows: int) -> Iterator[Block]:
    if len(every) < 2:
        advice = f"This is the only version of {entry.kernel} so far. Edit its cell and bench it again to compare."
        yield note(advice if every else "Results that were loaded from a file have no source, so there is no history.")
        return
    rows = []
    for version in every[-max_rows:]:
        row = [Words(version.name, aside="current" if version.is_current else ""), Words(_clock(version.benched_at))]
        if (then := version.on(entry)) is None:
            rows.append([*row, Words("not run on this workload", Tone.QUIET), Words(""), Words("")])
            continue
        timed = then.timed if then.is_estimated == entry.is_estimated else None
        time = grid.time_cell(timed.latency_ms, timed.latency_interval_ms) if timed else Words("")
        rows.append([*row, then.verdict, time, Words("" if version.is_current else _against(then, entry))])
    yield Line(Words(entry.kernel), Words(f"on {entry.label}"))
    is_compared = any(row[-1].text for row in rows)
    header = ["version", "last benched", "verdict", grid.time_heading]
    if is_compared:
        header.append("current version is")
    yield Table(header, [row[: len(header)] for row in rows], numbers_from=3)
    if is_compared and not grid.is_estimated:
        yield note("The versions were timed in separate runs, so part of a difference may come from the machine.")
    if len(every) > max_rows:
        yield note(f"The latest {max_rows} of {len(every)} are shown.")


def default_pair(every: Sequence[Version]) -> tuple[Version, Version]:
    """The version that was benched before this one, and this one."""
    *_, before, current = sorted(every, key=lambda version: (version.is_current, version.benched_at))
    return before, current


def changes(entry: Entry, old: Version, new: Version, max_lines: int) -> Iterator[Block]:
    yield Line(Words(f"From {old.name} to {new.name}"))
    yield from difference(old.solution, new.solution, max_lines)
    yield from why.side_by_side({old.name: old.on(entry), new.name: new.on(entry)})


def _conditions(entry: Entry) -> str:
    target = entry.estimate.target if entry.estimate else ""
    return f"{entry.workload.uuid} {entry.evaluation.environment.hardware} {entry.evaluation.rules} {target}"


def _against(then: Entry, now: Entry) -> str:
    if not then.timed or not now.timed or not now.timed.latency_ms or then.is_estimated != now.is_estimated:
        return ""
    if then.timed.cache != now.timed.cache:
        return f"timed with a {now.timed.cache} cache"
    before, after = then.timed.latency_interval_ms, now.timed.latency_interval_ms
    if before and after and overlap(before, after):
        return TOO_CLOSE if now.is_estimated else "as fast"
    return faster_or_slower(then.timed.latency_ms / now.timed.latency_ms, now.is_estimated)


def _clock(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%H:%M:%S") if timestamp else ""
