"""What is said about a run as a whole: its verdict, the notes under its table, and times by stage or rank."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from .. import hooks
from ..errors import plural
from ..run.intervals import NOISE_NOTE, is_vague
from ..spec.trace import Breakdown, Environment, Performance
from ..worker.interrupts import STOPPED
from . import roofline, why
from .blocks import (
    Banner,
    Block,
    Line,
    Listing,
    Progress,
    Table,
    Tone,
    Words,
    duration,
    faster_or_slower,
    note,
    percent,
    time_cell,
)
from .grid import TOO_CLOSE, Entry, Grid, baseline_name, some_of
from .per_kernel import wasteful_accesses

NOT_TIMED = "Checked, but not timed (--check-only)."

_MAX_NAMES, _MAX_NOTES, _MAX_LOOSE_CAUTIONS = 3, 12, 2


# The verdict: is it right, and is it faster?


def headline(grid: Grid) -> Block:
    state = unfinished(grid) or run_verdict(grid)
    return Banner(state) if isinstance(state, Line) else state


def unfinished(grid: Grid) -> Block | None:
    done, planned = len(grid.entries), grid.results.planned
    if grid.results.interrupted:
        count = f"after {done} of {planned}." if planned else f"after {done}." if done else "before anything ran."
        return Line(Words("Interrupted", Tone.UNSURE), Words(count + what_was_stopped(grid.results.notes)))
    return Progress(done, planned) if grid.is_running else None


def what_was_stopped(texts: Iterable[str]) -> str:
    """The note that says what an interrupt stopped. It is shown in the headline."""
    return "".join(f" {text}" for text in texts if text.startswith(STOPPED))


def kernel_verdict(grid: Grid, name: str) -> Line:
    entries = grid.by_kernel[name]
    tones, total = Counter(entry.verdict.tone for entry in entries), plural(len(entries), "workload")
    if tones[Tone.BAD]:
        return Line(Words(f"✗ {name} failed", Tone.BAD), Words(f"on {tones[Tone.BAD]} of {total}."))
    if entries[0].is_unfinished:
        return Line(Words(f"? {name} is unfinished", Tone.UNSURE), Words(f"after {total}."))
    if tones[Tone.UNSURE]:
        return Line(Words(f"? {name} could not be checked", Tone.UNSURE), Words(f"on {tones[Tone.UNSURE]} of {total}."))
    rest = f"on {len(entries)} of {total}"
    rest += f", and {pace}." if (pace := speed(grid, name)) else "."
    if _has_warnings(entries):
        rest += " It has warnings."
    return Line(Words(f"✓ {name} is right", Tone.GOOD), Words(rest))


def run_verdict(grid: Grid) -> Line:
    """One line, however many kernels there are."""
    if len(grid.by_kernel) == 1:
        return kernel_verdict(grid, *grid.by_kernel)
    right = [name for name, own in grid.by_kernel.items() if all(entry.passed for entry in own)]
    wrong = [name for name, own in grid.by_kernel.items() if any(entry.has_failed for entry in own)]
    unsure = [name for name in grid.by_kernel if name not in right + wrong]
    rest = []
    if wrong:
        lead = Words(f"✗ {_names(wrong)} failed.", Tone.BAD)
        if unsure:
            rest.append(f"{_names(unsure)} could not be checked.")
    elif unsure:
        lead = Words(f"? {_names(unsure)} could not be checked.", Tone.UNSURE)
    else:
        lead = Words(f"✓ {'Both' if len(right) == 2 else f'All {len(right)}'} kernels are right.", Tone.GOOD)
    if right and (wrong or unsure):
        rest.append(f"{_names(right)} {'is' if len(right) == 1 else 'are'} right.")
    if best := fastest(grid):
        subject = "It" if right == [best] else f"At best, {best}" if len(_contenders(grid)) > 1 else best
        rest.append(f"{subject} {speed(grid, best)}.")
        times = _telling_times(grid, best)
        if right != [best] and 0 < mean_speedup(times) < 1 and not all(timed.is_tie for timed in times):
            rest.append(f"{capitalized(baseline_name(times[0].baseline))} wins.")
    if warned := [name for name in right if _has_warnings(grid.by_kernel[name])]:
        rest.append(f"{_names(warned)} {'has' if len(warned) == 1 else 'have'} warnings.")
    return Line(lead, Words(" ".join(rest)))


def speed(grid: Grid, name: str) -> str:
    """The words that follow a kernel's name, such as "is 2.00× faster than the reference". They may be empty."""
    if all(entry.evaluation.check_only for entry in grid.by_kernel[name]):
        return "was not timed"
    if not (times := _telling_times(grid, name)):
        return ""
    baseline, mean = baseline_name(times[0].baseline), mean_speedup(times)
    if grid.is_estimated:
        where = f"on the {grid.target}" + (f" at {grid.largest}" if len(grid.by_workload) > 1 else "")
        if not mean:
            return f"takes an estimated {duration(times[0].latency_ms, is_rough=True)} {where}"
        if times[0].is_tie:
            return f"is {TOO_CLOSE} against {baseline}, as estimated {where}"
        return f"is an estimated {faster_or_slower(mean, is_rough=True)} than {baseline} {where}"
    if grid.is_on_cpu:
        baseline += " on the CPU"
    is_noisy = any(is_vague(timed.speedup_interval) for timed in times)
    if all(timed.is_tie for timed in times):
        if is_noisy:
            return f"cannot be told apart from {baseline}, as the times are very noisy"
        return f"ties with {baseline}"
    text = f"is {faster_or_slower(mean)} than {baseline}"
    if len(times) > 1:
        text += " (geometric mean)"
    return f"{text}, though the times are very noisy" if is_noisy else text


def mean_speedup(times: Sequence[Performance]) -> float:
    """0 unless each has one, over the same baseline."""
    if len({timed.baseline for timed in times}) != 1 or not all(timed.speedup_factor > 0 for timed in times):
        return 0
    return statistics.geometric_mean(timed.speedup_factor for timed in times)


def fastest(grid: Grid) -> str | None:
    """Kernels are compared by their own times, because a speed-up also contains the baseline's noise."""
    means = {
        name: statistics.geometric_mean(max(timed.latency_ms, 1e-9) for timed in times)
        for name, times in _contenders(grid).items()
    }
    return min(means, key=means.__getitem__, default=None)


def _contenders(grid: Grid) -> dict[str, list[Performance]]:
    return {name: times for name in grid.by_kernel if (times := _telling_times(grid, name))}


def _telling_times(grid: Grid, name: str) -> list[Performance]:
    """What the verdict line goes by: each measured time, or the estimate on the largest workload.

    There are none for the baseline itself, or for a kernel that is not right everywhere.
    """
    own = grid.by_kernel[name]
    chosen = [grid.by_workload[grid.largest].get(name)] if grid.is_estimated else own
    times = [entry.timed for entry in chosen if entry and entry.timed and entry.timed.baseline != name]
    is_whole = len(times) == len(chosen) and all(entry.passed for entry in own)
    return times if is_whole and (grid.is_estimated or mean_speedup(times)) else []


def _has_warnings(entries: Sequence[Entry]) -> bool:
    return any(entry.evaluation.findings for entry in entries)


def _names(names: Sequence[str]) -> str:
    shown = [*names[: _MAX_NAMES - 1], f"{len(names) - _MAX_NAMES + 1} more"] if len(names) > _MAX_NAMES else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


# The lines under the table.


def remarks(grid: Grid) -> Iterator[Block]:
    """Those of a notebook's page."""
    if not grid.is_running:
        if grid.is_sharded:
            yield from hooks.shard_view.of_results(grid)
        if not grid.is_estimated:
            yield from roofline.summary(grid)
        if best := fastest(grid):
            yield from why.advice(grid.by_workload[grid.largest][best])
        if costly := wasteful_accesses(grid.by_kernel[best] if best else next(iter(grid.by_kernel.values()), [])):
            yield note(f"{costly[0]} Correctness has each line's cost.")
    yield from notes([*why.caveats(grid), *grid.results.notes])
    yield from cautions(grid)


def cautions(grid: Grid) -> Sequence[Block]:
    """The notes of the traces, mostly about disturbed timing. Each is said once, however many traces have it."""
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    for entry in grid.entries:
        own, timed = entry.evaluation.notes, entry.evaluation.performance
        if entry.is_estimated and timed:
            own = [text for text in own if text not in timed.cautions]
        # Beside a note that names a cause, the general one about noise would only repeat it.
        for text in [text for text in own if text != NOISE_NOTE] or own:
            labels[text][entry.label] = None
    lines = notes(
        capitalized(text)
        if len(where) == len(grid.measured.by_workload)
        else f"{some_of(list(where))}: {capitalized(text)}"
        for text, where in labels.items()
    )
    if len(lines) <= _MAX_LOOSE_CAUTIONS:
        return lines
    title = Words("Read these times with care", Tone.UNSURE)
    return [Listing(title, "\n".join(line.rest.text for line in lines), is_open=False)]


def notes(texts: Iterable[str]) -> list[Line]:
    distinct = [text for text in dict.fromkeys(texts) if not text.startswith(STOPPED)]
    shown = distinct[:_MAX_NOTES]
    if more := len(distinct) - len(shown):
        shown.append(f"{plural(more, 'more note')}: see the notes of the result and of its traces.")
    return list(map(note, shown))


_TIMERS = {"cupti": "by CUPTI ", "events": "by events "}


def conditions(grid: Grid) -> Line:
    """The last line of a result: the hardware, how times were taken, and the seed."""
    first = grid.entries[0].evaluation
    timed = next((entry.timed for entry in grid.every if entry.timed), None)
    hardware = "; ".join(dict.fromkeys(entry.evaluation.environment.hardware for entry in grid.entries))
    parts = [f"{hardware}."]
    if grid.is_estimated and timed:
        parts = [f"Checked on {hardware}. Times are estimates for the {grid.target}, from a model: no GPU was used."]
    elif timed and first.environment.device:  # traces from other tools do not say how they were timed
        parts.append(method(first.environment, timed.cache, timed.timer))
    if any(entry.evaluation.check_only for entry in grid.entries):
        parts.append(NOT_TIMED)
    if first.rules != "strict":
        parts.append(f"Judged by --rules {first.rules}.")
    if first.seed is not None and all(entry.evaluation.seed == first.seed for entry in grid.entries):
        parts.append(f"Seed {first.seed}.")
    return note(" ".join(parts))


def method(environment: Environment, cache: str | None, timer: str | None = None) -> str:
    text = "Times are medians with 95% confidence intervals"
    if environment.device != "cpu":
        return f"{text}, taken {_TIMERS.get(timer or '', '')}with a {cache or 'cold'} L2 cache."
    if cache == "cold":
        text += ", taken with a cold cache"
    return f"{text}. CPU times say little about a GPU."


def capitalized(text: str) -> str:
    """Only "the" gets a capital, because a kernel's name must keep its case."""
    return f"The {text[4:]}" if text.startswith("the ") else text


# The times of a pipeline's stages, or of a sharded kernel's ranks.

_REMARK_HEADINGS = {"stage": "outputs, with reuse"}
_ABOUT_PARTS = {
    "stage": (
        "Each stage is timed inside the pipeline, in separate runs, so the stages need not add up to the whole call. "
        "The pipeline's time in the first table is with reused buffers. Unlike a single kernel's time, it includes "
        "allocating and zeroing the outputs."
    ),
    "rank": (
        "When the ranks run in turn, a kernel's time is the sum over its ranks. When they run as processes, it is the "
        "slowest rank's time, including collectives. The reference runs unsharded, on one device."
    ),
}


def part_tables(grid: Grid, entries: Sequence[Entry]) -> Iterator[Block]:
    """A table for each kernel that has parts, with a group of rows for each workload. It is of measured times."""
    timed = [(entry, entry.timed.breakdowns) for entry in entries if entry.timed and entry.timed.breakdowns]
    timed = [(entry, ways) for entry, ways in timed if ways[0].kind != "launch" or ways[0].parts[1:]]
    for kernel in dict.fromkeys(entry.kernel for entry, _ in timed):
        own = [(entry.label, ways) for entry, ways in timed if entry.kernel == kernel]
        kind, names = own[0][1][0].kind, [way.name for way in own[0][1]]
        yield Line(Words(kernel), Words(f"{grid.time_heading} per {kind}"))
        rows = [row for label, ways in own if [way.name for way in ways] == names for row in _part_rows(label, ways)]
        header = ["workload", kind, _REMARK_HEADINGS.get(kind, "remark"), *names, "share"]
        if any(part.remark for _, ways in own for part in ways[0].parts):
            yield Table(header, rows, numbers_from=3)
        else:
            yield Table([*header[:2], *header[3:]], [[*row[:2], *row[3:]] for row in rows], numbers_from=2)
    yield from (note(text) for kind, text in _ABOUT_PARTS.items() if any(ways[0].kind == kind for _, ways in timed))


def _part_rows(label: str, ways: Sequence[Breakdown]) -> Iterator[list[Words]]:
    total = (max if ways[0].name == "as processes" else sum)(part.latency_ms for part in ways[0].parts)
    for at, parts in enumerate(zip(*(way.parts for way in ways), strict=False)):
        names = [Words(label if at == 0 else ""), Words(parts[0].name), Words(parts[0].remark, Tone.QUIET)]
        times = [time_cell(part.latency_ms, part.latency_interval_ms) for part in parts]
        yield [*names, *times, Words(percent(parts[0].latency_ms / total) if total else "")]
    times = [time_cell(way.latency_ms, way.latency_interval_ms) for way in ways]
    yield [Words(""), Words("whole call", Tone.QUIET), Words(""), *times, Words("")]
