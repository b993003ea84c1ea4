"""Working back from a function's results to the work and the memory that they really depend on.

A reference that casts a whole table and then looks up ten rows needs ten rows. So each step counts only for the share
of its output that something needs, and asks that share of its inputs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy

from .regions import MOST_RUNS, Footprint, Region, union_bytes
from .steps import Buffer, Step, Touch

_MOST_REGIONS = 32
_JOINING = {"cat", "stack", "constant_pad_nd"}


class Demand:
    def __init__(self, steps: Sequence[Step], inputs: Collection[Buffer], results: Sequence[Touch]) -> None:
        self._inputs = inputs
        self._needed: dict[Buffer, Footprint] = defaultdict(Footprint)
        self._overwritten: dict[Buffer, list[Region]] = defaultdict(list)
        self._updated: dict[Buffer, Footprint] = defaultdict(Footprint)
        for touch in results:
            self._needed[touch.buffer].add(touch.region)
        self.shares = [(step, share) for step in reversed(steps) if (share := self._go_back_over(step))]
        """The steps that count, each with the share of it that does."""

    @property
    def input_bytes(self) -> int:
        """Those that must be read, and those that are updated in place."""
        return sum(min(self._read_bytes(buffer), buffer.bytes) + self._updated[buffer].bytes for buffer in self._inputs)

    @property
    def needs_blank_memory(self) -> bool:
        """Then something other than an operator has written it."""
        return any(buffer.is_blank and needed.bytes for buffer, needed in self._needed.items())

    def _read_bytes(self, buffer: Buffer) -> int:
        needed, fresh = self._needed[buffer], self._overwritten[buffer]
        if not fresh:
            return needed.bytes
        return max(union_bytes([*needed.regions, *fresh]), needed.bytes) - union_bytes(fresh)

    def _go_back_over(self, step: Step) -> float:
        share = max((self._share_of(step, touch) for touch in step.writes), default=1.0)
        if share:
            asked = list(self._asked_by(step, share))
            for touch in step.writes:
                self._supply(step, touch)
            for touch in asked:
                needed = self._needed[touch.buffer]
                if touch.share == 1:
                    needed.add(touch.region)
                else:
                    needed.at_least = max(needed.at_least, round(touch.share * touch.region.bytes))
        return share

    def _share_of(self, step: Step, written: Touch) -> float:
        needed, size = self._needed[written.buffer], written.region.bytes
        if written.buffer in self._inputs:
            return 1.0
        if not size or not needed.bytes:
            return 0.0
        if size >= written.buffer.bytes:
            return _share_of_lines(needed, size, *step.line) if step.line else min(needed.bytes / size, 1.0)
        if needed.bytes >= written.buffer.bytes or len(needed.regions) > _MOST_REGIONS:
            return 1.0
        placed = union_bytes(needed.regions) + size - union_bytes([*needed.regions, written.region])
        unplaced = needed.at_least * size / written.buffer.bytes
        return min(max(placed, unplaced) / size, 1.0)

    def _asked_by(self, step: Step, share: float) -> Iterator[Touch]:
        for touch in step.reads:
            if share == 1:
                yield touch
            elif touch.scale:
                needed = self._needed[step.writes[0].buffer]
                yield from (Touch(touch.buffer, region.scaled(touch.scale)) for region in needed.regions)
                yield Touch(touch.buffer, touch.region, share)
            elif step.name in _JOINING:  # what is left out may all come from this one
                spare = (1 - share) * step.writes[0].region.bytes
                yield Touch(touch.buffer, touch.region, max(1 - spare / max(touch.region.bytes, 1), 0))
            else:
                yield Touch(touch.buffer, touch.region, touch.share * share)

    def _supply(self, step: Step, written: Touch) -> None:
        """What a step writes is no longer asked of earlier ones."""
        buffer, region, needed = written.buffer, written.region, self._needed[written.buffer]
        if buffer in self._inputs:
            self._updated[buffer].add(region)
        is_simple = not needed.at_least and len(needed.regions) <= _MOST_REGIONS
        if region.bytes >= buffer.bytes or (is_simple and union_bytes([*needed.regions, region]) == region.bytes):
            self._needed[buffer], self._overwritten[buffer] = Footprint(), []
        elif all(touch.buffer is not buffer for touch in step.reads):
            self._overwritten[buffer].append(region)


def _share_of_lines(needed: Footprint, size: int, length: int, stride: int, width: int) -> float:
    if needed.bytes >= size or not 0 < sum(region.bytes for region in needed.regions) <= MOST_RUNS * width:
        return min(needed.bytes / size, 1.0)
    places = [(each.runs()[:, None] + numpy.arange(0, each.run_bytes, width)).ravel() for each in needed.regions]
    elements = numpy.concatenate(places) // width
    lines = len(numpy.unique(elements // (length * stride) * stride + elements % stride))
    return min(max(lines * length * width, needed.bytes) / size, 1.0)
