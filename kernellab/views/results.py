"""The pages for `%bench`."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import plural
from ..spec.problem import describe_axes
from ..spec.trace import Environment, Evaluation, Status
from .blocks import Block, Line, Listing, Progress, Table, Tone, Words, note
from .checker import accesses_blocks, findings_blocks

if TYPE_CHECKING:
    from ..run.results import Results, Timing

_MAX_LISTINGS = 3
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
    if rows:
        yield _table(rows)
    for name, own in by_kernel.items():
        yield from _listings(name, own)
        yield from findings_blocks(name, [(row.workload, row.evaluation) for row in own])
    yield from accesses_blocks({name: [(r.workload, r.evaluation) for r in own] for name, own in by_kernel.items()})
    yield from map(note, dict.fromkeys([*results.notes, *(text for row in rows for text in row.evaluation.notes)]))
    if rows and not running:
        first = rows[0].evaluation
        method = f" {_method(first.environment)}" if any(row.evaluation.performance for row in rows) else ""
        yield note(
            f"{first.environment.hardware}.{method}" + (f" Seed {first.seed}." if first.seed is not None else "")
        )


def timing_page(timing: Timing) -> Iterator[Block]:
    ordered = sorted(timing.samples_ms)
    low, high = (duration(ordered[len(ordered) * quarter // 4]) for quarter in (1, 3))
    place = " on the CPU" * _on_cpu(timing.environment)
    yield Line(
        Words(duration(timing.latency_ms) + place), Words(f"(the middle half of {len(ordered)} calls: {low} to {high})")
    )
    yield from map(note, timing.notes)
    yield note(f"{timing.environment.hardware}. {_method(timing.environment)} The result was not checked.")


def duration(milliseconds: float) -> str:
    for unit, scale in (("ns", 1e6), ("µs", 1e3), ("ms", 1.0)):
        if milliseconds * scale < 999.5:
            return f"{_three_digits(milliseconds * scale)} {unit}"
    return f"{_three_digits(milliseconds / 1e3)} s"


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.2g}"


def _on_cpu(environment: Environment) -> bool:
    return environment.device == "cpu"


def _method(environment: Environment) -> str:
    if _on_cpu(environment):
        return "Times are medians on fresh memory, and say little about a GPU."
    return "Times are medians on fresh memory, with a cold L2 cache."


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
        speed += " on the CPU" * _on_cpu(rows[0].evaluation.environment) + " (geometric mean)" * (len(rows) > 1)
    warned = " It has warnings." * any(row.evaluation.findings for row in rows)
    return Line(Words(f"✓ {name} is right", Tone.GOOD), Words(f"on {len(rows)} of {total}{speed}.{warned}"))


def _table(rows: Sequence[_Row]) -> Table:
    baselines = list(dict.fromkeys(row.evaluation.performance.baseline for row in rows if row.evaluation.performance))
    time = "CPU time" if _on_cpu(rows[0].evaluation.environment) else "time"
    header = ["workload", "kernel", "verdict", "max error"]
    if baselines:
        name = baselines[0] if len(baselines) == 1 else "baseline"
        header += [time, f"{name} {time}", f"speed-up over {name}"]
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
            speedup = f"{_three_digits(performance.speedup_factor)}×" + f" over {performance.baseline}" * (
                len(baselines) > 1
            )
            figures[1:] = duration(performance.latency_ms), duration(performance.reference_latency_ms), speedup
        body.append([Words(row.workload), Words(row.kernel), Words(status, _tone(status)), *map(Words, figures)])
    return Table(header, body, numbers_from=3)


def _listings(name: str, rows: Sequence[_Row]) -> Iterator[Block]:
    """Each distinct failure and each distinct output once, with the workloads that had it."""
    failures: dict[tuple[Status, str], list[str]] = defaultdict(list)
    outputs: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        evaluation = row.evaluation
        if evaluation.status != Status.PASSED:
            failures[evaluation.status, evaluation.message].append(row.workload)
        if printed := evaluation.log.removeprefix(evaluation.message).strip("\n"):
            outputs[printed].append(row.workload)

    def where(workloads: list[str]) -> str:
        return workloads[0] + (f" and {len(workloads) - 1} more" if len(workloads) > 1 else "")

    for number, ((status, message), workloads) in enumerate(list(failures.items())[:_MAX_LISTINGS]):
        yield Listing(Words(f"{name} on {where(workloads)}: {status}", _tone(status)), message, is_open=number == 0)
    for number, (printed, workloads) in enumerate(list(outputs.items())[:_MAX_LISTINGS]):
        yield Listing(Words(f"{name} printed, on {where(workloads)}"), printed, is_open=number == 0)
    if max(len(failures), len(outputs)) > _MAX_LISTINGS:
        yield note(f"The other messages of {name} are in the logs of its traces.")
