"""Which bytes of an allocation an operator or a kernel touches."""

import ctypes
import struct
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy
import torch
from numpy.lib.stride_tricks import as_strided

from ..tensors import bytes_at

_MARKED = struct.Struct("3q")  # as in footprint.h


@dataclass(eq=False)
class Buffer:
    """Device memory that is not torch's. It answers as a storage does."""

    memory: Any
    is_shared: bool = False

    def __post_init__(self) -> None:
        allocations.add(self)
        if self.is_shared:
            shared_with_host.add(self)

    def data_ptr(self) -> int:
        return int(self.memory.ctypes.data)

    def nbytes(self) -> int:
        return int(self.memory.nbytes)


Allocation: TypeAlias = torch.UntypedStorage | Buffer
Edges: TypeAlias = Any
"""An ascending array of where runs of bytes begin and end, in turns."""

allocations: weakref.WeakSet[Allocation] = weakref.WeakSet()
"""Those that have been handed to kernels, which know only addresses."""
shared_with_host: weakref.WeakSet[Allocation] = weakref.WeakSet()
"""Pinned and managed memory."""


class Access(NamedTuple):
    allocation: Allocation
    edges: Edges
    writes: bool
    is_atomic: bool = False


def holding(ranges: Iterable[tuple[int, int]]) -> list[Allocation]:
    wanted, spans = list(ranges), ((each, each.data_ptr(), each.nbytes()) for each in allocations)
    return [each for each, at, size in spans if any(at <= begin < end <= at + size for begin, end in wanted)]


def contents(allocation: Allocation) -> Any:
    return bytes_at(allocation.data_ptr(), allocation.nbytes())


def edges_of(marks: Any) -> Edges:
    return numpy.flatnonzero(numpy.diff(marks, prepend=False, append=False))


def overlap(one: Edges, other: Edges) -> bool:
    before, within = numpy.searchsorted(other, one[::2], "right"), numpy.searchsorted(other, one[1::2])
    return bool((before % 2 | (within > before)).any())


def of_tensor(tensor: torch.Tensor, writes: bool) -> Access:
    storage, size = tensor.untyped_storage(), tensor.element_size()
    start = int(tensor.storage_offset()) * size
    if tensor.is_contiguous():
        return Access(storage, numpy.array([start, start + tensor.nbytes] if tensor.numel() else [], int), writes)
    marks = numpy.zeros(storage.nbytes(), bool)
    as_strided(marks[start:], (*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1))[...] = True
    return Access(storage, edges_of(marks), writes)


def of_elements(tensor: torch.Tensor, numbers: torch.Tensor) -> Access:
    """A read of the elements with these numbers in the tensor's storage."""
    starts = numpy.sort(numbers.numpy(), axis=None)
    is_apart = numpy.diff(starts) > 1
    edges = numpy.sort(
        numpy.concatenate([starts[:1], starts[1:][is_apart], starts[:-1][is_apart] + 1, starts[-1:] + 1])
    )
    return Access(tensor.untyped_storage(), edges * tensor.element_size(), False)


def of_rows(address: int, pitch: int, width: int, height: int, writes: bool) -> Iterator[Access]:
    starts = numpy.arange(height) * pitch + address
    for each in holding([(address, address + 1)]):
        yield Access(each, numpy.stack([starts, starts + width], 1).ravel() - each.data_ptr(), writes)


class Marks:
    """What a launch fills in as it runs."""

    def __init__(self, reached: Iterable[Allocation]) -> None:
        self._rows = {each: numpy.zeros((4, each.nbytes()), bool) for each in reached}
        table = [
            (each.data_ptr(), each.data_ptr() + each.nbytes(), rows.ctypes.data) for each, rows in self._rows.items()
        ]
        self._table = ctypes.create_string_buffer(b"".join(_MARKED.pack(*entry) for entry in [*table, (0, 0, 0)]))
        self.address = ctypes.addressof(self._table) if table else 0

    def accesses(self) -> Iterator[Access]:
        for allocation, rows in self._rows.items():
            for kind in numpy.flatnonzero(rows.any(1)):
                yield Access(allocation, edges_of(rows[kind]), writes=bool(kind % 2), is_atomic=bool(kind // 2))
