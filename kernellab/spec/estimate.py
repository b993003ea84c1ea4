"""An Estimate: how long a kernel would take on a GPU that was not there, and why."""

from enum import StrEnum
from typing import Self

from pydantic import Field

from ..locations import Location
from .base import Model
from .workload import Number


class Unit(StrEnum):
    """What can limit a launch."""

    ISSUE = "instruction issue"
    FLOAT32 = "float32 arithmetic"
    FLOAT64 = "float64 arithmetic"
    INTEGER = "integer arithmetic"
    SPECIAL = "special functions"
    TENSOR = "tensor cores"
    SHARED = "shared memory"
    L1 = "L1 cache"
    L2 = "L2 cache"
    DRAM = "DRAM bandwidth"
    ATOMICS = "atomics on one address"
    LATENCY = "latency"
    DISPATCH = "starting blocks"
    LAUNCH = "launch overhead"


class SourceLine(Model):
    file: str
    line: int
    text: str

    @classmethod
    def at(cls, place: Location) -> Self:
        return cls(file=place.origin, line=place.line, text=place.text.strip())


class Advice(Model):
    text: str
    saves_ms: float
    """At most."""


class Moved(Model):
    actual: int
    least: int


class LineShare(Model):
    source: SourceLine
    share: float


class LaunchEstimate(Model):
    """The launches of one kernel in a call, or the calls of one torch operator, which have no grid."""

    name: str
    count: int = 1
    latency_ms: float
    """Of all of them. The other figures are those of the longest."""
    limiter: str
    shares: dict[str, float] = Field(default_factory=dict)
    """How much of the time each resource is busy, the busiest first."""
    configuration: str = ""
    grid: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    occupancy: float | None = None
    occupancy_limiter: str = ""
    waves: float | None = None
    bytes: dict[str, Moved] = Field(default_factory=dict)
    instructions: dict[str, int] = Field(default_factory=dict)
    """By kind, one for each time that a warp runs one."""
    lines: list[LineShare] = Field(default_factory=list)
    advice: list[Advice] = Field(default_factory=list, exclude=True)


class Estimate(Model):
    kernel: str
    axes: dict[str, int]
    dtypes: dict[str, str] | None = None
    backward: bool | None = None
    scalars: dict[str, Number] = Field(default_factory=dict)
    workload: str
    """Its uuid."""
    target: str
    latency_ms: float | None = None
    baseline: str = "reference"
    baseline_latency_ms: float | None = None
    limiter: str | None = None
    """That of its longest launch."""
    baseline_limiter: str | None = None
    launches: list[LaunchEstimate] = Field(default_factory=list)
    advice: list[Advice] = Field(default_factory=list)
    caveats: list[str] = Field(default_factory=list)
    """What is unknown, or why there is no time."""
    was_run: bool = True
    """If not, it has no verdict: only a few blocks of each launch were tried."""
