"""The pages for `%bench`."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import plural
from ..measure.intervals import overlap
from ..spec.problem import describe_axes
from ..spec.trace import Environment, Evaluation, Interval, Mismatch, Status
from .blocks import Block, Line, Listing, Progress, Table, Tone, Words, note
from .checker import accesses_blocks, findings_blocks

if TYPE_CHECKING:
    from ..run.results import Results, Timing

_MAX_LISTINGS, _MAX_TIES = 3, 6
_NOT_THE_KERNELS_FAULT = (Status.UNSUPPORTED, Status.INVALID_REFERENCE)


@dataclass(frozen=True)
class _Row:
    kernel: str
    workload: str
    evaluation: Evaluation


def results_page(results: Results) -> Iterator[Block]:
    rows = _rows(results)
    by_kernel: dict[str, list[_Row]] = defaultdict(list)
    for row in rows:
        by_kernel[row.kernel].append(row)
    running = not results.interrupted and len(rows) < max(results.planned, 1)
    if running:
        yield Progress(len(rows), results.planned)
    elif results.interrupted:
        yield Line(Words("Interrupted", Tone.UNSURE), Words(f"after {len(rows)} of {results.planned}." if rows else ""))
    else:
        yield from (_headline(name, own) for name, own in by_kernel.items())
        yield from _ties(rows)
    if rows:
        yield _table(rows)
    for name, own in by_kernel.items():
        yield from _listings(name, own)
        yield from findings_blocks(name, [(row.workload, row.evaluation) for row in own])
    yield from accesses_blocks({name: [(r.workload, r.evaluation) for r in own] for name, own in by_kernel.items()})
    yield from map(note, dict.fromkeys([*results.notes, *_cautions(rows)]))
    if results._replay and any(row.evaluation.status == Status.INCORRECT_NUMERICAL for row in rows):
        yield note("In Python, the result's failure() gives the failing inputs and both outputs.")
    if rows and not running:
        first = rows[0].evaluation
        timed = next((row.evaluation.performance for row in rows if row.evaluation.performance), None)
        method = f" {_method(first.environment, timed.cache)}" if timed else ""
        method += f" Judged by --rules {first.rules}." * (first.rules != "strict")
        yield note(
            f"{first.environment.hardware}.{method}" + (f" Seed {first.seed}." if first.seed is not None else "")
        )


def timing_page(timing: Timing) -> Iterator[Block]:
    interval = " to ".join(map(duration, timing.interval_ms or ()))
    place = " on the CPU" * _on_cpu(timing.environment)
    yield Line(
        Words(duration(timing.latency_ms) + place),
        Words(f"({interval}{', ' * bool(interval)}{plural(len(timing.samples_ms), 'sample')})"),
    )
    yield from (note(_sentence(text)) for text in timing.notes)
    yield note(
        f"{timing.environment.hardware}. {_method(timing.environment, timing.cache)} The result was not checked."
    )


def duration(milliseconds: float) -> str:
    for unit, scale in (("ns", 1e6), ("µs", 1e3), ("ms", 1.0)):
        if milliseconds * scale < 999.5:
            return f"{_three_digits(milliseconds * scale)} {unit}"
    return f"{_three_digits(milliseconds / 1e3)} s"


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.2g}"


def _on_cpu(environment: Environment) -> bool:
    return environment.device == "cpu"


def _method(environment: Environment, cache: str | None) -> str:
    method = "Times are medians on fresh memory, with 95% intervals"
    if _on_cpu(environment):
        return f"{method}{' and a cold cache' * (cache == 'cold')}, and say little about a GPU."
    return f"{method} and a {cache or 'cold'} L2 cache."


def _sentence(text: str) -> str:
    return f"The {text[4:]}" if text.startswith("the ") else text


def _cautions(rows: Sequence[_Row]) -> Iterator[str]:
    workloads: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        for text in row.evaluation.notes:
            workloads[text][row.workload] = None
    for text, where in workloads.items():
        is_everywhere = len(where) == len({row.workload for row in rows})
        yield _sentence(text) if is_everywhere else f"{_where(list(where))}: {_sentence(text)}"


def _where(workloads: list[str]) -> str:
    return workloads[0] + (f" and {len(workloads) - 1} more" if len(workloads) > 1 else "")


def _ties(rows: Sequence[_Row]) -> Iterator[Line]:
    """Kernels are timed apart, each against the baseline, so it is their speed-ups that can be compared."""
    by_workload: dict[str, dict[str, Interval]] = defaultdict(dict)
    for row in rows:
        if (timed := row.evaluation.performance) and timed.speedup_interval and timed.baseline != row.kernel:
            by_workload[row.workload][row.kernel] = timed.speedup_interval
    ties: dict[tuple[str, str], list[str]] = defaultdict(list)
    for workload, intervals in by_workload.items():
        for one, other in itertools.combinations(intervals, 2):
            if overlap(intervals[one], intervals[other]):
                ties[one, other].append(workload)
    for (one, other), workloads in list(ties.items())[:_MAX_TIES]:
        yield Line(None, Words(f"{one} and {other} tie on {_where(workloads)}: they cannot be told apart."))


def _with_margin(figure: str, value: float, interval: Interval | None) -> str:
    if interval is None or not value:
        return figure
    margin = 100 * max(value - interval[0], interval[1] - value) / value
    return f"{figure} ±{margin:.{int(margin < 9.95)}f}%"


def _error_map(mismatch: Mismatch) -> str:
    """It would add nothing where all is wrong alike."""
    lines = ["".join("·" if x <= 1 else "▒" if x <= 10 else "█" for x in row) for row in mismatch.error_map]
    if len(set("".join(lines))) < 2:
        return ""
    return "\n  ".join([f"Where in {mismatch.name} (· right, ▒ wrong, █ over 10× the allowed error):", *lines])


def _rows(results: Results) -> list[_Row]:
    scalars = [trace.workload.scalars for trace in results.traces]
    varying = {name for own in scalars for name, value in own.items() if value != scalars[0].get(name)}
    labels = [
        describe_axes({**trace.workload.axes, **{name: value for name, value in own.items() if name in varying}})
        for trace, own in zip(results.traces, scalars, strict=True)
    ]
    sharing = Counter(label for label, _ in {(a, t.workload.uuid) for a, t in zip(labels, results.traces, strict=True)})
    return [
        _Row(
            trace.solution or "",
            label if label and sharing[label] == 1 else f"{label} ({trace.workload.uuid[:8]})".strip(),
            trace.evaluation,
        )
        for trace, label in zip(results.traces, labels, strict=True)
        if trace.evaluation
    ]


def _tone(status: Status) -> Tone:
    return Tone.GOOD if status == Status.PASSED else Tone.UNSURE if status in _NOT_THE_KERNELS_FAULT else Tone.BAD


def _headline(name: str, rows: Sequence[_Row]) -> Line:
    tones = Counter(_tone(row.evaluation.status) for row in rows)
    total = plural(len(rows), "workload")
    if tones[Tone.BAD]:
        return Line(Words(f"✗ {name} failed", Tone.BAD), Words(f"on {tones[Tone.BAD]} of {total}."))
    if tones[Tone.UNSURE]:
        return Line(Words(f"? {name} could not be checked", Tone.UNSURE), Words(f"on {tones[Tone.UNSURE]} of {total}."))
    times = [row.evaluation.performance for row in rows if row.evaluation.performance]
    baselines = {performance.baseline for performance in times}
    speed = ""
    if len(baselines) == 1 and (baseline := baselines.pop()) != name:
        mean = statistics.geometric_mean(performance.speedup_factor for performance in times)
        speed = f", at {_three_digits(mean)}× the speed of {'the reference' if baseline == 'reference' else baseline}"
        if all(performance.is_tie for performance in times):
            speed = f", and ties with {'the reference' if baseline == 'reference' else baseline}"
        speed += " on the CPU" * _on_cpu(rows[0].evaluation.environment) + " (geometric mean)" * (
            len(rows) > 1 and "×" in speed
        )
    warned = " It has warnings." * any(row.evaluation.findings for row in rows)
    return Line(Words(f"✓ {name} is right", Tone.GOOD), Words(f"on {len(rows)} of {total}{speed}.{warned}"))


def _table(rows: Sequence[_Row]) -> Table:
    baselines = list(dict.fromkeys(row.evaluation.performance.baseline for row in rows if row.evaluation.performance))
    time = "CPU time" if _on_cpu(rows[0].evaluation.environment) else "time"
    header = ["workload", "kernel", "verdict", "max error"]
    if baselines:
        name = baselines[0] if len(baselines) == 1 else "baseline"
        header += [time, "samples", f"{name} {time}", f"speed-up over {name}"]
    body = []
    for row in rows:
        status, correctness, performance = row.evaluation.status, row.evaluation.correctness, row.evaluation.performance
        figures = [""] * (len(header) - 3)
        if correctness:
            figures[0] = (
                "NaN"
                if correctness.has_nan
                else "inf"
                if correctness.has_inf
                else f"{correctness.max_absolute_error:.2g}"
            )
        if performance:
            speedup = f"{_three_digits(performance.speedup_factor)}×"
            speedup = _with_margin(speedup, performance.speedup_factor, performance.speedup_interval)
            speedup = f"tie ({speedup})" if performance.is_tie else speedup
            ours, theirs = performance.latency_ms, performance.reference_latency_ms
            figures[1:] = (
                _with_margin(duration(ours), ours, performance.latency_interval_ms),
                str(len(performance.samples_ms) or ""),
                _with_margin(duration(theirs), theirs, performance.reference_latency_interval_ms),
                speedup + f" over {performance.baseline}" * (len(baselines) > 1),
            )
        body.append([Words(row.workload), Words(row.kernel), Words(status, _tone(status)), *map(Words, figures)])
    return Table(header, body, numbers_from=3)


def _listings(name: str, rows: Sequence[_Row]) -> Iterator[Block]:
    """Each distinct failure and each distinct output once, with the workloads that had it."""
    failures: dict[tuple[Status, str], list[str]] = defaultdict(list)
    outputs: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        evaluation = row.evaluation
        if evaluation.status != Status.PASSED:
            text = "\n".join([evaluation.message, *filter(None, map(_error_map, evaluation.mismatches))])
            failures[evaluation.status, text].append(row.workload)
        if printed := evaluation.log.removeprefix(evaluation.message).strip("\n"):
            outputs[printed].append(row.workload)

    for number, ((status, message), workloads) in enumerate(list(failures.items())[:_MAX_LISTINGS]):
        yield Listing(Words(f"{name} on {_where(workloads)}: {status}", _tone(status)), message, is_open=number == 0)
    for number, (printed, workloads) in enumerate(list(outputs.items())[:_MAX_LISTINGS]):
        yield Listing(Words(f"{name} printed, on {_where(workloads)}"), printed, is_open=number == 0)
    if max(len(failures), len(outputs)) > _MAX_LISTINGS:
        yield note(f"The other messages of {name} are in the logs of its traces.")
