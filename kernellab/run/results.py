"""What `bench` and `time_call` return."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from ..spec.display import Displayed
from ..spec.files import StrPath, write_text
from ..spec.trace import Environment, Trace


@dataclass(repr=False, eq=False)
class Results(Displayed):
    """A trace for each kernel on each workload. Prints as a table."""

    traces: list[Trace] = field(default_factory=list)
    planned: int = 0
    """How many traces there will be when all has run."""
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)
    """What was left out or ignored."""

    @property
    def passed(self) -> bool:
        """Whether the run was finished, and every kernel was right on every workload."""
        finished = not self.interrupted and len(self.traces) >= max(self.planned, 1)
        return finished and all(trace.passed for trace in self.traces)

    def __bool__(self) -> bool:
        """So that `assert bench(kernel)` can fail."""
        return self.passed

    def save(self, path: StrPath) -> None:
        """Write the traces as JSON, one on each line."""
        write_text(Path(path).expanduser(), "".join(trace.to_json() + "\n" for trace in self.traces))


@dataclass(repr=False, eq=False)
class Timing(Displayed):
    """The times of one call, whose result was not checked."""

    samples_ms: list[float]
    environment: Environment
    notes: list[str] = field(default_factory=list)

    @property
    def latency_ms(self) -> float:
        """The median."""
        return statistics.median(self.samples_ms)
