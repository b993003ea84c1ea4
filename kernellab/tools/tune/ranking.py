"""Which combination of a tuned kernel is best, and which cannot be told from it."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...errors import BadInput, choices
from ...run.intervals import overlap
from ...run.results import Results
from ...spec.problem import describe_axes
from ...spec.solution import Tuning
from ...spec.trace import Interval, Performance
from ...views.grid import Entry, Grid


@dataclass(frozen=True)
class Standing:
    """A combination that is right on all of some workloads. Its figures are geometric means over them."""

    name: str
    tuning: Tuning
    times: Sequence[Performance]
    is_on_cpu: bool
    warnings: frozenset[str]
    """The kinds of its warnings."""

    @property
    def latency_ms(self) -> float:
        return _mean(timed.latency_ms for timed in self.times)

    @property
    def interval_ms(self) -> Interval | None:
        return _mean_interval([timed.latency_interval_ms for timed in self.times])

    @property
    def speedup(self) -> float:
        return _mean(timed.speedup_factor for timed in self.times)

    def beats(self, other: "Standing") -> bool:
        """By their own times, as a speed-up has the baseline's noise in it too."""
        ours, theirs = self.interval_ms, other.interval_ms
        return bool(ours and theirs and ours[1] < theirs[0] and not overlap(ours, theirs))

    @property
    def effect(self) -> str:
        """The values that matter on its device. Combinations with the same effect ran the same code."""
        idle = self.tuning.gpu_only if self.is_on_cpu else []
        return repr([value for name, value in self.tuning.values.items() if name not in idle])


def ranked(workloads: Sequence[Mapping[str, Entry]]) -> list[Standing]:
    """The best, then the rest by time. Each workload has the entries of one kernel's combinations, by name."""
    standings = []
    # The others are there to be checked on a CPU, and on a GPU would show little but the overhead of a launch.
    telling = [own for own in workloads if any(e.estimate and not e.estimate.was_run for e in own.values())]
    for name, first in workloads[0].items() if workloads else ():
        entries = [own[name] for own in workloads if name in own]
        if len(entries) == len(workloads) and first.tuning and all(entry.timed for entry in entries):
            times = [timed for own in telling or workloads if (timed := own[name].timed)]
            warnings = frozenset(finding.kind for entry in entries for finding in entry.evaluation.findings)
            is_on_cpu = first.evaluation.environment.device == "cpu" and not first.is_estimated
            standings.append(Standing(name, first.tuning, times, is_on_cpu, warnings))
    standings.sort(key=lambda standing: standing.latency_ms)
    # Among ties, prefer the one with the fewest warnings: a lead that is only noise is not worth one.
    best = min([*standings[:1], *tied_with_best(standings)], key=lambda standing: len(standing.warnings), default=None)
    return sorted(standings, key=lambda standing: standing is not best)


def tied_with_best(standings: Sequence[Standing]) -> list[Standing]:
    tied = {standing.effect for standing in standings if not standings[0].beats(standing)}
    return [other for other in standings[1:] if other.effect in tied]


def best_of(results: Results, kernel: str | None, axes: Mapping[str, object]) -> Standing:
    tuned = [(entry, entry.tuning.kernel) for entry in Grid(results).every if entry.tuning]
    names = list(dict.fromkeys(name for _, name in tuned))
    if not names:
        raise BadInput("Nothing was tuned in these results. Bench with --tune, or with tune=… in Python.")
    if kernel is None and len(names) > 1:
        raise BadInput(f"Several kernels were tuned: {', '.join(names)}. Name one, as in best({names[0]!r}).")
    if (kernel := kernel or names[0]) not in names:
        raise BadInput(f"{kernel} was not tuned in these results. {choices(str(kernel), names)}")
    workloads: dict[str, dict[str, Entry]] = {}
    for entry, name in tuned:
        if name == kernel and axes.items() <= {**entry.workload.point, **entry.workload.scalars}.items():
            workloads.setdefault(entry.label, {})[entry.kernel] = entry
    if not workloads:
        wanted = " ".join(f"{name}={value}" for name, value in axes.items())
        known = dict.fromkeys(describe_axes(entry.workload.axes) for entry, _ in tuned)
        raise BadInput(f"No workload has {wanted}. {choices(wanted, known)}")
    if standings := ranked(list(workloads.values())):
        return standings[0]
    if any(entry.evaluation.check_only for entry, _ in tuned):
        raise BadInput("Nothing was timed, so no combination is best. Bench without --check-only.")
    if len(workloads) == 1:
        raise BadInput(f"No combination of {kernel} is right there.")
    example = describe_axes(tuned[0][0].workload.axes).replace(" ", ", ")
    raise BadInput(
        f"No combination of {kernel} passed on all {len(workloads)} workloads. Choose one, as in best({example})."
    )


def _mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(max(value, 1e-9) for value in values)  # a GPU's events can read 0


def _mean_interval(intervals: Sequence[Interval | None]) -> Interval | None:
    known = [interval for interval in intervals if interval]
    return (
        (_mean(interval[0] for interval in known), _mean(interval[1] for interval in known))
        if known == intervals
        else None
    )
