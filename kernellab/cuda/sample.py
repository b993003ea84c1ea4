"""What a few blocks of a launch did on the engine. The estimate of a GPU's time is made from this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .backend import Shape
    from .binary import Binary

SECTOR_BYTES = 32


class Tally(NamedTuple):
    """For one statement of PTX, in an average block. As in the engine's machine.h."""

    runs: float
    """By a warp, even with all its lanes switched off."""
    requests: float
    """To global memory."""
    bytes: float
    fetched: float
    """The sectors that came from L2, or went there."""
    late: float
    """The requests that had to wait for such a sector."""
    analysed: float
    """The requests over which the next four are summed."""
    sectors: float
    least_sectors: float
    lines: float
    collisions: float
    """Of an atomic: the most lanes with one address."""
    shared_requests: float
    shared_analysed: float
    passes_of_4: float
    passes_of_8: float
    passes_of_16: float
    bulk_bytes: float
    """What TMA moved in shared memory."""
    idle_waits: float
    """Waits for a copy with no work done since it began."""


@dataclass(frozen=True)
class Footprint:
    """What one block reads of a tensor, or writes."""

    address: int
    tensor_bytes: int
    is_write: bool
    bytes: float
    new_along: tuple[float, float]
    """The share of that which the next block in x, and in y, does not have in common with it."""
    is_common: bool
    """Whether all sampled blocks touch the same bytes."""


@dataclass(frozen=True)
class Sample:
    binary: "Binary"
    shape: "Shape"
    statements: Mapping[int, tuple[str, Tally]]
    """With their opcodes, by their line in the PTX."""
    footprints: Sequence[Footprint]
    configuration: str = ""
    """That which autotuning would choose."""


@dataclass
class Sampling:
    """While an Observer has one, launches are sampled, and mostly not run."""

    samples: list[Sample] = field(default_factory=list)
    made_up: list[tuple[int, int]] = field(default_factory=list)
    """The bytes of the integer tensors that a launch or an operator has left without their true values."""
    is_unreal: bool = False
    """Whether such values have been used, so that a fault proves nothing."""
    latest: dict[Any, list[Sample]] = field(default_factory=dict)
    """By kernel."""

    def note_use(self, begin: int, end: int) -> None:
        self.is_unreal |= any(start < end and begin < stop for start, stop in self.made_up)
