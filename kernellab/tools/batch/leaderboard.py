"""What `bench_dataset` returns. It keeps totals, and leaves the traces in their file."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...errors import BadInput, choices
from ...hooks import Displayed
from ...run.intervals import is_vague
from ...run.results import Results
from ...spec.estimate import Estimate
from ...spec.trace import Status, Trace, identity_of, read_traces
from ...views.grid import CLOSE

Verdict = Literal["right", "failed", "unchecked", "unfinished"]

_NOT_THE_KERNELS_FAULT = (Status.UNSUPPORTED, Status.INVALID_REFERENCE)
_MOST_CHARACTERS = 300


@dataclass(eq=False)
class Standing:
    """One solution, over its problem's workloads."""

    problem: str
    solution: str
    author: str
    workloads: int
    """Those that get a verdict. A GPU-sized one does if its sample fails."""
    _unestimated: list["Standing"] = field(default_factory=list, repr=False)
    """The problem's solutions that lack an estimate at full size. They all share this list."""
    statuses: Counter[Status] = field(default_factory=Counter)
    status: Status | None = None
    message: str = ""
    """The first failure's, or failing that the first reason why it could not be checked."""
    warnings: set[str] = field(default_factory=set)
    baselines: Counter[str] = field(default_factory=Counter)
    ties: int = 0
    cautions: int = 0
    """How many of its times are less sure than they look."""
    is_vague: bool = False
    _log_speedups: float = 0.0
    _log_times: float = 0.0
    _estimated: list[float] = field(default_factory=list)
    """The speed-ups by the estimate, of its workloads on a CPU."""
    _at_full_size: list[float] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        if self.status not in (None, Status.PASSED):
            return "unchecked" if self.status in _NOT_THE_KERNELS_FAULT else "failed"
        return "right" if self.statuses.total() == self.workloads else "unfinished"

    @property
    def speedup(self) -> float | None:
        """The geometric mean, of a solution that is right on every workload and was timed against one baseline."""
        is_fair = self.verdict == "right" and list(self.baselines.values()) == [self.workloads]
        return math.exp(self._log_speedups / self.workloads) if is_fair else None

    @property
    def estimated_speedup(self) -> float | None:
        """At full size if all its rivals have one there, since small workloads show little but the launch."""
        if self.speedup and self._at_full_size and not any(rival.speedup for rival in self._unestimated):
            return statistics.geometric_mean(self._at_full_size)
        is_whole = self.speedup and len(self._estimated) == self.workloads
        return statistics.geometric_mean(self._estimated) if is_whole else None

    @property
    def latency_ms(self) -> float:
        """The geometric mean, where there is a `speedup`."""
        return math.exp(self._log_times / self.workloads)

    @property
    def is_tie(self) -> bool:
        return self.ties == self.workloads

    def add(self, trace: Trace, check_only: bool) -> None:
        result = trace.evaluation
        assert result is not None
        self.statuses[result.status] += 1
        self.warnings |= {finding.kind for finding in result.findings}
        if _severity(result.status) > _severity(self.status):
            self.status, where = result.status, trace.workload.describe()
            if not trace.passed:
                message = result.message.strip()
                self.message = (f"{where}: {message}" if where else message)[:_MOST_CHARACTERS]
        if (timed := result.performance) and timed.speedup_factor > 0 and not check_only:
            self.baselines[timed.baseline] += 1
            self.ties += timed.is_tie
            self.is_vague |= is_vague(timed.speedup_interval)
            self.cautions += bool(result.notes)
            estimate = result.estimate if result.environment.device == "cpu" else None
            self._estimated += _speedups([estimate] if estimate else [])
            self._at_full_size += (larger := _speedups(trace.sampled or []))
            if len(larger) < len(trace.sampled or []):
                self._unestimated.append(self)
            self._log_speedups += math.log(timed.speedup_factor)
            self._log_times += math.log(max(timed.latency_ms, 1e-9))


def _speedups(estimates: list[Estimate]) -> list[float]:
    pairs = ((estimate.baseline_latency_ms, estimate.latency_ms) for estimate in estimates)
    return [baseline / own for baseline, own in pairs if baseline and own]


def _severity(status: Status | None) -> int:
    """A solution's status is the most severe of its workloads'."""
    if status is None:
        return 0
    if status == Status.PASSED:
        return 1
    return 2 if status in _NOT_THE_KERNELS_FAULT else 3


@dataclass(frozen=True)
class Author:
    """One row of the ranking, with the author's best solution to each problem that it tried."""

    name: str
    best: list[Standing]
    baseline: str
    scores: Mapping[Standing, float]
    is_estimated: bool

    def count(self, verdict: Verdict) -> int:
        return sum(standing.verdict == verdict for standing in self.best)

    @property
    def faster(self) -> int:
        if self.is_estimated:
            return sum(speedup > CLOSE for _, speedup in self._timed())
        return sum(speedup > 1 and not standing.is_tie for standing, speedup in self._timed())

    @property
    def speedup(self) -> float | None:
        speedups = [speedup for _, speedup in self._timed()]
        return statistics.geometric_mean(speedups) if speedups else None

    @property
    def rank(self) -> tuple[int, float]:
        """The key to sort by, best first."""
        scores = [self.scores[standing] for standing, _ in self._timed()]
        return -self.count("right"), -statistics.geometric_mean(scores) if scores else 0

    @property
    def has_cautions(self) -> bool:
        return not self.is_estimated and any(standing.cautions for standing, _ in self._timed())

    def _timed(self) -> list[tuple[Standing, float]]:
        return [
            (standing, (self.is_estimated and standing.estimated_speedup) or standing.speedup)
            for standing in self.best
            if standing.speedup and self.baseline in standing.baselines
        ]


@dataclass(repr=False, eq=False)
class Leaderboard(Displayed):
    """How each solution did on its problem, and each author on the dataset. Prints as tables."""

    planned: int = 0
    """The number of jobs. A job is one solution on one workload."""
    done: int = 0
    reused: int = 0
    """Those of `done` that an earlier run did."""
    interrupted: bool = False
    faults: list[str] = field(default_factory=list)
    """The problems, workloads and solutions that could not be run, each with its file and the reason."""
    unmatched: list[Path] = field(default_factory=list)
    """Solutions that are for none of the problems."""
    unsolved: list[str] = field(default_factory=list)
    """Problems without a solution."""
    notes: list[str] = field(default_factory=list)
    latest: Trace | None = None
    _problems: int = 0
    _standings: dict[tuple[str, str | None], Standing] = field(default_factory=dict)
    _baseline: str = "reference"
    _check_only: bool = False
    _rules: str = "strict"
    _hardware: dict[str, bool] = field(default_factory=dict)
    """The hardware that jobs ran on, and whether each is a CPU."""
    _output: Path = Path()
    _counted: set[str] = field(default_factory=set)

    @property
    def passed(self) -> bool:
        """Whether the run was finished, nothing was broken, and every job passed."""
        verdicts = {standing.verdict for standing in self._standings.values()}
        return not self.interrupted and not self.faults and verdicts == {"right"}

    def __bool__(self) -> bool:
        return self.passed

    def records(self) -> list[dict[str, Any]]:
        """One flat dict for each solution, as `pandas.DataFrame` takes them."""
        return [
            {name: getattr(standing, name) for name in ("problem", "solution", "author", "verdict", "workloads")}
            | {"passed": standing.statuses[Status.PASSED], "speedup": standing.speedup}
            | {"estimate_speedup": standing.estimated_speedup}
            | {"baseline": next(iter(standing.baselines)) if standing.speedup else None, "message": standing.message}
            | {"hardware": "; ".join(self._hardware)}
            for standing in self._standings.values()
        ]

    def results(self, problem: str | None = None) -> Results:
        """The traces that count here, or one problem's, read from their file."""
        problems = dict.fromkeys(name for name, _ in self._standings)
        if problem is not None and problem not in problems:
            raise BadInput(f"no solution of {problem!r} was run. {choices(problem, problems)}")
        chosen = (trace for trace in read_traces(self._output) if problem in (None, trace.definition))
        traces = {identity_of(trace): trace for trace in chosen if identity_of(trace) in self._counted}
        planned = sum(
            standing.workloads for standing in self._standings.values() if problem in (None, standing.problem)
        )
        return Results(list(traces.values()), planned if self.interrupted else 0, self.interrupted)

    def _add(self, trace: Trace) -> None:
        assert trace.evaluation is not None
        standing = self._standings[trace.definition, trace.solution]
        if trace.job and trace.job.beside:
            self.planned, standing.workloads = self.planned + 1, standing.workloads + 1
        standing.add(trace, self._check_only)
        self._hardware[trace.evaluation.environment.hardware] = trace.evaluation.environment.device == "cpu"
        self._counted.add(identity_of(trace))
        self.done, self.latest = self.done + 1, trace

    def _goes_by_estimates(self) -> bool:
        timed = [standing for standing in self._standings.values() if standing.speedup]
        return bool(timed) and all(standing.estimated_speedup for standing in timed)

    def _scores(self) -> dict[Standing, float]:
        """Speed-ups over the median time of each problem's baseline, so that its noise cannot reorder solutions."""
        speedups = {standing: standing.speedup for standing in self._standings.values() if standing.speedup}
        if self._goes_by_estimates():
            # The CPU's times only break ties.
            return {each: (each.estimated_speedup or 0) * speedup**1e-6 for each, speedup in speedups.items()}
        if len(self._hardware) > 1:  # times on different devices do not compare
            return speedups
        times = defaultdict(list)
        for standing, speedup in speedups.items():
            times[standing.problem].append(speedup * standing.latency_ms)
        middle = {problem: statistics.median(own) for problem, own in times.items()}
        return {standing: middle[standing.problem] / standing.latency_ms for standing in speedups}

    def _best_first(self) -> list[Standing]:
        order, scores = ["right", "unfinished", "unchecked", "failed"], self._scores()
        return sorted(self._standings.values(), key=lambda s: (order.index(s.verdict), -scores.get(s, 0), s.solution))

    def _authors(self) -> list[Author]:
        """By problems right, then by speed."""
        best: dict[str, dict[str, Standing]] = defaultdict(dict)
        for standing in self._best_first():
            best[standing.author].setdefault(standing.problem, standing)
        scores, is_estimated = self._scores(), self._goes_by_estimates()
        authors = [Author(name, list(own.values()), self._baseline, scores, is_estimated) for name, own in best.items()]
        return sorted(authors, key=lambda author: (author.rank, author.name))
