"""Streams on a CPU. Their work is done at once, so a missing wait is found by who wrote which bytes."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from numpy.lib.stride_tricks import as_strided

from ..cuda.backend import Observer
from ..errors import RewardHack
from ..locations import callers_lines
from ..spec.trace import Finding
from ..tensors import bytes_at, span_bytes, tensors_of

_T = TypeVar("_T")
Clock = dict[object, int]
"""For each stream, the time of its last work that is known to be done."""

_NOBODY, _AT_FIRST = 0, 1
_times = itertools.count(1)

entered: list[Any] = ["default"]
"""The last is the current stream. The stand-in puts its own default here."""
unfollowed: weakref.WeakSet[Any] = weakref.WeakSet()
"""Streams whose handles were taken, so that work may go to them unseen."""
_orders: list["Order"] = []


class _Work(NamedTuple):
    stream: object
    time: int
    name: str
    is_launch: bool = False


class _Stamps(weakref.WeakKeyDictionary[torch.UntypedStorage, Any]):
    """For each storage the number of some work, or an array with one for each byte."""

    def stamp(self, tensor: torch.Tensor, work: int, where: Any = ...) -> None:
        numbers = self.get(storage := tensor.untyped_storage(), _NOBODY)
        if isinstance(numbers, int) or len(numbers) != storage.nbytes():
            numbers = numbers if isinstance(numbers, int) else _NOBODY
            numbers = self[storage] = numpy.full(storage.nbytes(), numbers, numpy.int32)
        _part(numbers, tensor)[where] = work

    def on(self, tensor: torch.Tensor, where: Any = ...) -> list[int]:
        numbers = self.get(tensor.untyped_storage(), _NOBODY) if tensor.numel() else _NOBODY
        return [numbers] if isinstance(numbers, int) else numpy.unique(_part(numbers, tensor)[..., 0][where]).tolist()


class Order:
    """Of one call. Until it does something with streams, all its tensors count as written by the current one."""

    def __init__(self, inputs: Iterable[torch.Tensor], observer: Observer) -> None:
        self._observer, self._first = observer, entered[-1]
        self._work = [_Work(None, 0, ""), _Work(self._first, next(_times), "earlier work")]
        self.known: dict[object, Clock] = {self._first: {self._first: self._work[-1].time}}
        """What each stream has waited for. The host is None."""
        self._writers, self._readers = _Stamps(), _Stamps()
        """The last of each. Only operators count as readers, since a kernel may read any part of a tensor."""
        self._writers.update((tensor.untyped_storage(), _AT_FIRST) for tensor in inputs)
        self.has_forked = False
        self._plain_work = _AT_FIRST

    def clock(self, stream: object) -> Clock:
        return _joined(self.known.get(stream, {}), self.known.get(None, {}))

    def is_plain(self) -> bool:
        self.has_forked |= entered[-1] is not self._first
        return not self.has_forked or self._is_off()

    def _is_off(self) -> bool:
        return any(stream in unfollowed for stream in self.known)

    def note_operator(self, name: str, given: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
        if self.is_plain():
            if self._work[self._plain_work].time <= self.known.get(None, {}).get(self._first, 0):  # the host has waited
                self._plain_work = self._begin("earlier work", stream=self._first)
            fresh = (tensor for tensor in written if span_bytes(tensor) >= tensor.untyped_storage().nbytes())
            return self._writers.update((tensor.untyped_storage(), self._plain_work) for tensor in fresh)
        if "empty" not in name:
            work = self._begin(name)
            for tensor in given:
                self._require_done(self._writers.on(tensor), name, "writing")
            for tensor in written:
                self._write(tensor, work)
            for tensor in given:
                self._readers.stamp(tensor, work)

    def launch(self, run: Callable[[], _T], tensors: Sequence[torch.Tensor], has_atomics: bool) -> _T:
        """A kernel may use only a part of a tensor, and two may update one by atomics."""
        work, before = self._begin("a kernel", is_launch=True), [_bytes_of(tensor).copy() for tensor in tensors]
        result, given = run(), [tensor.untyped_storage() for tensor in tensors]
        for numbers in map(self._writers.on, tensors):  # only now, as host code may have waited
            if all(self._is_late(number) and not (has_atomics and self._work[number].is_launch) for number in numbers):
                self._require_done(numbers, "a kernel", "writing")
        for tensor, old in zip(tensors, before, strict=True):
            if old.shape[:-1] == tensor.shape and (changed := (_bytes_of(tensor) != old).any(-1)).any():
                self._write(tensor, work, changed)
        self._writers.update(
            (x.untyped_storage(), work) for x in tensors_of(result) if x.untyped_storage() not in given
        )
        return result

    def note_work_apart(self, stream: object, name: str, uses_tensors: bool) -> None:
        """By host code, on a stream of its own. Which bytes it writes is not followed."""
        self._begin(name, True, stream)
        if uses_tensors and self.clock(stream).get(self._first, 0) < self._work[_AT_FIRST].time:
            self._note_race(name, self._work[_AT_FIRST], "writing", "cudaEventRecord and cudaStreamWaitEvent")

    def require_joined(self) -> None:
        late = [work for number, work in enumerate(self._work) if number > _AT_FIRST and self._is_late(number)]
        if late and not self._is_off():
            raise RewardHack(
                f"It returns while {late[-1].name} may still be running on another stream. Make the current stream "
                "wait first, as with torch.cuda.current_stream().wait_stream(side) or cudaStreamWaitEvent."
            )

    def _begin(self, name: str, is_launch: bool = False, stream: object = None) -> int:
        self._work.append(work := _Work(stream or entered[-1], next(_times), name, is_launch))
        self.known.setdefault(work.stream, {})[work.stream] = work.time
        return len(self._work) - 1

    def _is_late(self, number: int) -> bool:
        return self._work[number].time > self.clock(entered[-1]).get(self._work[number].stream, 0)

    def _write(self, tensor: torch.Tensor, work: int, where: Any = ...) -> None:
        self._require_done(self._readers.on(tensor, where), self._work[work].name, "reading")
        self._writers.stamp(tensor, work, where)

    def _require_done(self, numbers: Iterable[int], name: str, doing: str) -> None:
        if late := next(filter(self._is_late, numbers), _NOBODY):
            self._note_race(name, self._work[late], doing, "side.wait_stream(main)")

    def _note_race(self, name: str, earlier: _Work, doing: str, wait: str) -> None:
        what = f"Race between streams: {name} uses a tensor that {earlier.name} on another stream may still be {doing}."
        lines = what, callers_lines(), f"Wait for that stream first, as with {wait}."
        self._observer.note([Finding(kind="race", message="\n".join(filter(None, lines)))])


def _joined(*clocks: Clock) -> Clock:
    return {stream: max(clock.get(stream, 0) for clock in clocks) for clock in clocks for stream in clock}


def _part(of_storage: Any, tensor: torch.Tensor) -> Any:
    """From an array with an item for each byte of a storage. The last axis runs over an element's bytes."""
    size, item = tensor.element_size(), of_storage.itemsize
    if len(of_storage) != tensor.untyped_storage().nbytes():  # it has been resized
        of_storage = numpy.zeros(tensor.untyped_storage().nbytes(), of_storage.dtype)
    strides = *(stride * size * item for stride in tensor.stride()), item
    return as_strided(of_storage[int(tensor.storage_offset()) * size :], (*tensor.shape, size), strides)


def _bytes_of(tensor: torch.Tensor) -> Any:
    storage = tensor.untyped_storage()
    return _part(bytes_at(storage.data_ptr(), storage.nbytes()), tensor)


@contextmanager
def following(order: Order) -> Iterator[None]:
    _orders.append(order)
    try:
        yield
    finally:
        _orders.pop()
    order.require_joined()


def order() -> Order | None:
    return _orders[-1] if _orders else None


def recorded(stream: object) -> Clock:
    """What is done once the stream has come as far as it has now been told to."""
    if not _orders:
        return {}
    _orders[-1].has_forked = True
    return _orders[-1].clock(stream)


def wait(stream: object, clock: Clock) -> None:
    """None is the host, and so all work that is queued later."""
    for each in _orders:
        each.known[stream] = _joined(each.known.get(stream, {}), clock)


def wait_for_all() -> None:
    for each in _orders:
        each.known[None] = _joined(*each.known.values())


def wait_for_current() -> None:
    for each in _orders:
        wait(None, each.clock(entered[-1]))
