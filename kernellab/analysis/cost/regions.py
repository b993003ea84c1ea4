"""Sets of bytes within one storage, kept as strides so that a large tensor takes no more room than a small one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Self

import numpy
import torch

MOST_RUNS = 1 << 21

Dimension = tuple[int, int]
"""A size, and a stride in bytes."""


@dataclass(frozen=True)
class Region:
    """The bytes at each of `starts`, plus any multiples of the strides. The last stride is 1."""

    starts: Any
    dimensions: tuple[Dimension, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, without: Iterable[int] = (), offsets: Any = (0,)) -> Self:
        """A tensor's bytes. Or its slices at these `offsets`, in elements, `without` some of its dimensions."""
        width, dropped = tensor.element_size(), set(without)
        kept = [each for at, each in enumerate(zip(tensor.shape, tensor.stride(), strict=True)) if at not in dropped]
        starts = (numpy.asarray(offsets if tensor.numel() else (), numpy.int64) + int(tensor.storage_offset())) * width
        merged = [(width, 1)]
        for stride, size in sorted((stride * width, size) for size, stride in kept if size > 1 and stride):
            inner_size, inner_stride = merged[-1]
            if stride % inner_stride == 0 and stride <= inner_size * inner_stride:  # they touch, or overlap
                merged[-1] = inner_size + (size - 1) * stride // inner_stride, inner_stride
            else:
                merged.append((size, stride))
        return cls(starts, tuple(reversed(merged)))

    @property
    def bytes(self) -> int:
        return len(self.starts) * math.prod(size for size, _ in self.dimensions)

    @property
    def end(self) -> int:
        return int(self.starts.max()) + sum((size - 1) * stride for size, stride in self.dimensions) + 1

    @property
    def run_bytes(self) -> int:
        return self.dimensions[-1][0]

    def scaled(self, factor: Fraction) -> "Region":
        """The same elements, where each is `factor` times as wide."""
        outer = [(size, int(stride * factor)) for size, stride in self.dimensions[:-1]]
        return Region(self.starts * factor.numerator // factor.denominator, (*outer, (int(self.run_bytes * factor), 1)))

    def runs(self) -> Any:
        """Where each of its contiguous pieces starts."""
        starts = self.starts
        for size, stride in self.dimensions[:-1]:
            starts = (starts[:, None] + numpy.arange(size) * stride).ravel()
        return starts


@dataclass
class Footprint:
    """A growing set of bytes. Of some, only the number is known."""

    regions: list[Region] = field(default_factory=list)
    at_least: int = 0
    _bytes: int | None = None

    def add(self, region: Region) -> None:
        if region.bytes:
            self.regions.append(region)
            self._bytes = None

    @property
    def bytes(self) -> int:
        if self._bytes is None:
            self._bytes = union_bytes(self.regions)
        return max(self._bytes, self.at_least)


def union_bytes(regions: Sequence[Region]) -> int:
    """Exact, or too low where the regions are too intricate."""
    regions = list({(each.starts.tobytes(), each.dimensions): each for each in regions if each.bytes}.values())
    if len(regions) < 2:
        return regions[0].bytes if regions else 0
    outermost = {each.dimensions[0] for each in regions}
    if len(outermost) == 1 and all(len(each.dimensions) > 1 for each in regions):
        (size, stride), inner = outermost.pop(), [Region(each.starts, each.dimensions[1:]) for each in regions]
        if max(each.end for each in inner) - min(each.starts.min() for each in inner) <= stride:
            return size * union_bytes(inner)
    if sum(each.bytes // each.run_bytes for each in regions) > MOST_RUNS:
        return max(each.bytes for each in regions)
    runs = [each.runs() for each in regions]
    starts = numpy.sort(numpy.concatenate(runs))
    ends = numpy.sort(numpy.concatenate([run + each.run_bytes for run, each in zip(runs, regions, strict=True)]))
    return int((ends - starts).sum() - numpy.maximum(ends[:-1] - starts[1:], 0).sum())
