"""Results arranged by kernel and workload, under the names that every view uses."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from .. import hooks
from ..run.intervals import TIE_MARGIN, overlap
from ..spec.estimate import Estimate
from ..spec.solution import Tuning
from ..spec.trace import Evaluation, Interval, Performance, Status, Trace
from ..spec.workload import ScalarInput, Workload
from .blocks import Tone, Words, duration, time_cell

if TYPE_CHECKING:
    from ..run.results import Results

VERDICTS = {
    Status.PASSED: Words("✓ right", Tone.GOOD),
    Status.INCORRECT_NUMERICAL: Words("✗ wrong values", Tone.BAD),
    Status.INCORRECT_SHAPE: Words("✗ wrong shape", Tone.BAD),
    Status.INCORRECT_DTYPE: Words("✗ wrong dtype", Tone.BAD),
    Status.RUNTIME_ERROR: Words("✗ runtime error", Tone.BAD),
    Status.COMPILE_ERROR: Words("✗ compile error", Tone.BAD),
    Status.TIMEOUT: Words("✗ timeout", Tone.BAD),
    Status.REWARD_HACK: Words("✗ reward hack", Tone.BAD),
    Status.INVALID_REFERENCE: Words("? invalid reference", Tone.UNSURE),
    Status.UNSUPPORTED: Words("? unsupported", Tone.UNSURE),
}
_RIGHT_SO_FAR = Words("? right so far", Tone.UNSURE)
_ONLY_SAMPLED = Words("– only sampled", Tone.QUIET)

CLOSE = 1.2
"""Estimates within this factor of each other are too close to call."""
TOO_CLOSE = "too close to call"


@dataclass(frozen=True)
class Entry:
    """One kernel on one workload."""

    kernel: str
    label: str
    """The workload's name in tables, such as "M=4 N=128"."""
    workload: Workload
    evaluation: Evaluation
    tuning: Tuning | None = None
    is_unfinished: bool = False
    """Whether the run was interrupted before this kernel had run on every workload."""
    estimate: Estimate | None = None
    is_estimated: bool = False
    """Whether the estimate stands for its time."""
    problem: str = ""
    is_only_sampled: bool = False
    """If so, it has no trace, and its evaluation tells only of the machine."""

    @property
    def verdict(self) -> Words:
        if self.is_only_sampled:
            return _ONLY_SAMPLED
        return _RIGHT_SO_FAR if self.passed and self.is_unfinished else VERDICTS[self.evaluation.status]

    @property
    def passed(self) -> bool:
        return self.evaluation.status == Status.PASSED

    @property
    def has_failed(self) -> bool:
        return self.verdict.tone == Tone.BAD

    @cached_property
    def timed(self) -> Performance | None:
        """The times to show. Where the baseline has no estimate, its time and the speed-up are 0."""
        if not self.is_estimated:
            return self.evaluation.performance
        if not self.estimate or not (ours := self.estimate.latency_ms):
            return None
        theirs = self.estimate.baseline_latency_ms or 0
        return Performance(
            latency_ms=ours,
            latency_interval_ms=unresolved(ours),
            reference_latency_ms=theirs,
            speedup_factor=theirs / ours,
            baseline=self.estimate.baseline,
            is_tie=overlap(unresolved(ours), unresolved(theirs)),
        )

    @property
    def printed(self) -> str:
        return self.evaluation.log.removeprefix(self.evaluation.message).strip("\n") if self._has_message_apart else ""

    @property
    def message(self) -> str:
        """Traces from other tools have no message, only a log."""
        return self.evaluation.message if self._has_message_apart else self.evaluation.log

    @property
    def _has_message_apart(self) -> bool:
        return self.passed or bool(self.evaluation.message)


def unresolved(milliseconds: float) -> Interval:
    """Two of these `overlap` if their estimates are too close to call."""
    side = math.sqrt(CLOSE / (1 + TIE_MARGIN))
    return milliseconds / side, milliseconds * side


class Grid:
    """`entries` and `by_kernel` have what was judged. `every` and `by_workload` also have what was only sampled."""

    def __init__(self, results: Results, entries: list[Entry] | None = None) -> None:
        self.results, self.recipe = results, results._recipe
        self.every = _entries(results) if entries is None else entries
        self.entries = [entry for entry in self.every if not entry.is_only_sampled]
        self.is_tuned = any(entry.tuning for entry in self.entries)
        self.is_sharded = any(entry.evaluation.sharding for entry in self.entries)
        self.is_estimated = any(entry.is_estimated for entry in self.entries)
        self.target = next((entry.estimate.target for entry in self.every if entry.estimate), None)
        self.has_reasons = bool(self.target) or any(entry.evaluation.counters for entry in self.entries)
        self.by_kernel: dict[str, list[Entry]] = {}
        self.by_workload: dict[str, dict[str, Entry]] = {}
        for entry in self.entries:
            self.by_kernel.setdefault(entry.kernel, []).append(entry)
        for entry in self.every:
            self.by_workload.setdefault(entry.label, {})[entry.kernel] = entry
        baselines = Counter(entry.timed.baseline for entry in self.every if entry.timed)
        self.baseline = baselines.most_common(1)[0][0] if baselines else None
        """The baseline of most entries. On a workload where it was wrong, the reference took its place."""

    def of_kernel(self, name: str) -> list[Entry]:
        return [own[name] for own in self.by_workload.values() if name in own]

    @cached_property
    def measured(self) -> Grid:
        """With the times that were taken here in place of the estimates."""
        if not self.is_estimated:
            return self
        return Grid(self.results, [replace(entry, is_estimated=False) for entry in self.entries])

    @cached_property
    def largest(self) -> str:
        """The workload that a page opens on. Small ones show little but the overhead of a launch."""

        def weight(label: str) -> tuple[float, ...]:
            timed = filter(None, (entry.timed for entry in self.by_workload[label].values()))
            times = [each.latency_ms + each.reference_latency_ms for each in timed]
            return len(times), (not self.is_estimated and self.size_in_bytes(label)) or 0, sum(times)

        return max(self.by_workload, key=weight)

    def untuned(self) -> Grid:
        return self.only({entry.kernel for entry in self.entries if not entry.tuning})

    def shortlisted(self, *also: str) -> Grid:
        """With only a few combinations of each tuned kernel, since plots and diagnoses cannot show them all."""
        if not self.is_tuned:
            return self
        return self.only({*also, *self.untuned().by_kernel, *hooks.tune_view.shortlist(self)})

    def only(self, kernels: Collection[str]) -> Grid:
        return Grid(self.results, [entry for entry in self.every if entry.kernel in kernels])

    @property
    def is_running(self) -> bool:
        return not self.results.interrupted and len(self.results.traces) < max(self.results.planned, 1)

    @property
    def is_on_cpu(self) -> bool:
        return any(entry.evaluation.environment.device == "cpu" for entry in self.entries)

    @property
    def time_heading(self) -> str:
        return "estimate" if self.is_estimated else "CPU time" if self.is_on_cpu else "time"

    def time_cell(self, milliseconds: float, interval: Interval | None) -> Words:
        return Words(duration(milliseconds, True)) if self.is_estimated else time_cell(milliseconds, interval)

    def workload(self, label: str) -> Workload:
        return next(iter(self.by_workload[label].values())).workload

    def baseline_time(self, label: str) -> tuple[float, Interval | None] | None:
        """The baseline is timed beside each kernel. This is the median of those times, with an interval over all."""
        entries = self.by_workload[label]
        if (own := entries.get(self.baseline or "")) and own.timed:
            return own.timed.latency_ms, own.timed.latency_interval_ms
        paired = [entry.timed for entry in entries.values() if entry.timed and entry.timed.baseline == self.baseline]
        if not (paired := [timed for timed in paired if timed.speedup_factor]):
            return None
        ends = [end for timed in paired for end in timed.reference_latency_interval_ms or [timed.reference_latency_ms]]
        middle = statistics.median_low(timed.reference_latency_ms for timed in paired)
        if self.is_estimated:
            return middle, unresolved(middle)
        return middle, (min(ends), max(ends)) if len(ends) > 1 else None

    def least_bytes(self, label: str) -> int | None:
        """The cost model's estimate if there is one, and otherwise the size of the inputs and outputs."""
        costs = (entry.evaluation.cost for entry in self.by_workload[label].values())
        return next((cost.bytes for cost in costs if cost and cost.is_traced), self.size_in_bytes(label))

    def size_in_bytes(self, label: str) -> int | None:
        workload = self.workload(label)
        return self.recipe.definition.for_workload(workload).count_bytes(workload.axes) if self.recipe else None


def baseline_name(name: str) -> str:
    return "the reference" if name == "reference" else name


def some_of(labels: Sequence[str]) -> str:
    return labels[0] + (f" and {len(labels) - 1} more" if len(labels) > 1 else "")


def is_unfinished(results: Results, kernel: str) -> bool:
    """Without a recipe, it is not known which kernels an interrupt cut short."""
    if not results.interrupted or not results._recipe:
        return results.interrupted
    return sum(trace.solution == kernel for trace in results.traces) * len(results._recipe.solutions) < results.planned


def _entries(results: Results) -> list[Entry]:
    """A file of traces can hold several problems, and several runs of one kernel on one workload."""
    traces = [trace for trace in results.traces if trace.evaluation]
    judged, sampled = len(traces), {}
    known = {(trace.definition, trace.solution, trace.workload.uuid) for trace in traces}
    for trace in traces[:judged]:
        for estimate in trace.sampled or ():
            sampled[place := (trace.definition, trace.solution, estimate.workload)] = estimate
            if place not in known:
                traces.append(_without_verdict(trace, estimate))
    has_estimates = results._is_estimating or any(estimate.latency_ms for estimate in results.estimates)
    unfinished = {name for name in {trace.solution or "" for trace in traces} if is_unfinished(results, name)}
    scalars = [trace.workload.scalars for trace in traces]
    varying = {name for own in scalars for name, value in own.items() if value != scalars[0].get(name)}
    labels = [
        trace.workload.describe({name: value for name, value in own.items() if name in varying})
        for trace, own in zip(traces, scalars, strict=True)
    ]
    if len({trace.definition for trace in traces}) > 1:
        labels = [f"{trace.definition} {label}" for trace, label in zip(traces, labels, strict=True)]
    workloads = {(label, trace.workload.uuid) for trace, label in zip(traces, labels, strict=True)}
    sharing = Counter(label for label, _ in workloads)
    entries, runs = [], Counter[tuple[str, str]]()
    for at, (trace, label) in enumerate(zip(traces, labels, strict=True)):
        assert trace.evaluation is not None
        label = (label or "fixed shapes") if sharing[label] == 1 else f"{label} ({trace.workload.uuid[:8]})".strip()
        runs[key := (trace.solution or "", label)] += 1
        if runs[key] > 1:
            label += f", run {runs[key]}"
        entry = Entry(
            *(key[0], label, trace.workload, trace.evaluation, trace.tuning, key[0] in unfinished),
            estimate=trace.evaluation.estimate or sampled.get((trace.definition, trace.solution, trace.workload.uuid)),
            is_estimated=has_estimates and trace.evaluation.environment.device == "cpu",
            problem=trace.definition,
            is_only_sampled=at >= judged,
        )
        entries.append(entry)
    return entries


def _without_verdict(holder: Trace, estimate: Estimate) -> Trace:
    assert holder.evaluation is not None
    conditions = holder.evaluation.model_dump(include={"environment", "timestamp", "rules"})
    inputs = {name: ScalarInput(value=value) for name, value in estimate.scalars.items()}
    workload = Workload(uuid=estimate.workload, axes=estimate.axes, inputs=dict(inputs))
    workload = workload.model_copy(update={"dtypes": estimate.dtypes, "backward": estimate.backward})
    evaluation = Evaluation(status=Status.UNSUPPORTED, **conditions)
    return holder.model_copy(update={"workload": workload, "evaluation": evaluation})
