"""What `bench` and `time_call` return."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import BadInput
from ..measure.intervals import median_interval
from ..spec.display import Displayed
from ..spec.files import StrPath, write_text
from ..spec.trace import Environment, Interval, Status, Trace
from .failure import Failure


@dataclass(repr=False, eq=False)
class Results(Displayed):
    """A trace for each kernel on each workload. Prints as a table."""

    traces: list[Trace] = field(default_factory=list)
    planned: int = 0
    """How many traces there will be when all has run."""
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)
    """What was left out or ignored."""
    _replay: Callable[[Trace], Failure] | None = field(default=None, kw_only=True)

    @property
    def passed(self) -> bool:
        """Whether the run was finished, and every kernel was right on every workload."""
        finished = not self.interrupted and len(self.traces) >= max(self.planned, 1)
        return finished and all(trace.passed for trace in self.traces)

    def __bool__(self) -> bool:
        """So that `assert bench(kernel)` can fail."""
        return self.passed

    def failure(self, kernel: str | None = None, /, **axes: int) -> Failure:
        """The `inputs` of a numerical failure, with what the kernel `got` and what the reference `expected`.

        It is the first failure, or the first of that `kernel` with those `axes`. The check is run again to fetch it.
        """
        for trace in self.traces:
            is_chosen = kernel in (None, trace.solution) and axes.items() <= trace.workload.axes.items()
            is_numerical = trace.evaluation and trace.evaluation.status == Status.INCORRECT_NUMERICAL
            if is_chosen and is_numerical and self._replay:
                return self._replay(trace)
        raise BadInput(f"These results have no numerical failure{' that matches' * bool(kernel or axes)}.")

    def save(self, path: StrPath) -> None:
        """Write the traces as JSON, one on each line."""
        write_text(Path(path).expanduser(), "".join(trace.to_json() + "\n" for trace in self.traces))


@dataclass(repr=False, eq=False)
class Timing(Displayed):
    """The times of one call, whose result was not checked."""

    samples_ms: list[float]
    environment: Environment
    notes: list[str] = field(default_factory=list)
    cache: str = "warm"

    @property
    def interval_ms(self) -> Interval | None:
        """Of the median, with 95% confidence."""
        return median_interval(self.samples_ms)

    @property
    def latency_ms(self) -> float:
        """The median."""
        return statistics.median(self.samples_ms)
