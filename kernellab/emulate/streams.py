"""Streams on a CPU. Their work is done at once, so a missing wait is found by which bytes each piece of work touches.

Streams and events go by their handles, which Python and host code share.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import KernelFault
from ..locations import callers_lines
from ..spec.trace import Finding
from . import footprints
from .footprints import Access, Allocation, Edges, overlap

Clock = dict[int, int]
"""For each stream, the time of its last work that is known to be done."""

DEFAULT, HOST = 0, -1
_LEGACY, _PER_THREAD = 1, 2
_RECORD_STREAM = (
    "A tensor was freed while that stream used it, and torch gives its memory to a new one. Keep it until the stream "
    "has been waited for, or call its record_stream."
)

handles, _times = itertools.count(1 << 12), itertools.count(1)
entered = [DEFAULT]
"""The last is the current stream."""
blocking: set[int] = set()
"""Streams that wait for the default one, as it does for them. torch's do not."""
events: dict[int, Clock] = {}
host_lines: list[Callable[[], object]] = []
"""While host code runs, the last gives its line."""
_orders: list["Order"] = []
_replays: list[int] = []


class _Work(NamedTuple):
    stream: int
    name: str
    clock: Clock


class _Done(NamedTuple):
    """An access without its allocation, which it would keep alive."""

    work: _Work
    edges: Edges
    writes: bool
    is_atomic: bool


@dataclass
class Working:
    """Work that is under way. It says what it has touched in `accesses`."""

    is_followed: bool = False
    accesses: list[Access] = field(default_factory=list)
    before: dict[Allocation, Any] = field(default_factory=dict)

    def changes(self, allocation: Allocation) -> Edges | None:
        old, new = self.before.get(allocation), footprints.contents(allocation)
        return footprints.edges_of(old != new) if old is not None and len(old) == len(new) else None


class Order:
    """What the streams have waited for in one call, or in one capture. Bytes are followed only if `follows`."""

    def __init__(self, note: Callable[[list[Finding]], None], follows: bool, is_capture: bool = False) -> None:
        self.follows, self.is_capture, self.has_forked, self._note = follows, is_capture, False, note
        self.first, self._start = entered[-1], next(_times)
        self._known: dict[int, Clock] = {self.first: {self.first: self._start}}
        self._has_raced, self.shares_memory, self.backward = False, False, -1
        self._latest: dict[int, _Work] = {}
        self._done = weakref.WeakKeyDictionary[Allocation, dict[int, list[_Done]]]()
        self._freed: dict[tuple[int, int], dict[int, list[_Done]]] = {}
        self._reused = weakref.WeakSet[Allocation]()
        self.freeing = weakref.WeakKeyDictionary[Allocation, Any]()

    def working(self) -> AbstractContextManager[Any]:
        """Around all that the GPU does, which sees its own results at once."""
        return nullcontext()

    def finish(self) -> None:
        """When the call has ended."""

    def allocate(self, storage: Allocation, size: int) -> None:
        """torch gives a freed tensor's memory to the next of its size on the stream that made it, without a wait."""
        if storage not in self._done:
            self._done[storage] = done = self._freed.pop(key := (entered[-1], size), {})
            self._reused.update([storage] if any(self.late_on(storage, self.clock(key[0]))) else [])
            self.freeing[storage] = weakref.finalize(storage, self._freed.__setitem__, key, done)

    def clock(self, stream: int) -> Clock:
        """What is done before the stream's next work."""
        implied = {DEFAULT} if stream in blocking else blocking if stream == DEFAULT else set()
        return _joined(*(self._known.get(each, {}) for each in {stream, HOST, *implied}))

    def wait(self, stream: int, clock: Clock) -> None:
        self._known[stream] = _joined(self.clock(stream), clock)

    def wait_for_all(self) -> None:
        self.wait(HOST, _joined(*self._known.values()))

    def unjoined(self) -> str | None:
        """The name of some work that the current stream has not waited for."""
        clock = self.clock(entered[-1])
        return next((work.name for work in self._latest.values() if _is_late(work, clock)), None)

    def begin(self, name: str, stream: int) -> _Work:
        self.has_forked |= stream != self.first
        self.shares_memory |= bool(footprints.shared_with_host)
        if self.is_capture and self.clock(stream).get(self.first, 0) < self._start:
            raise KernelFault(
                f"While a graph is captured, {name} goes to another stream, so the graph will not have it. Launch it "
                f"on the current stream, which C++ gets from at::cuda::getCurrentCUDAStream().\n{callers_lines()}"
            )
        self._known[stream] = clock = self.clock(stream) | {stream: next(_times)}
        self._latest[stream] = work = _Work(stream, name, clock)
        return work

    def late_on(self, allocation: Allocation, clock: Clock) -> Iterator[_Done]:
        for of_stream in self._done.get(allocation, {}).values():
            yield from itertools.takewhile(lambda done: _is_late(done.work, clock), reversed(of_stream))

    def end(self, work: _Work, working: Working, may_wait: bool) -> None:
        for access in working.accesses if may_wait else ():  # a kernel that waits for a flag of another's
            for done in self.late_on(access.allocation, work.clock) if access.is_atomic else ():
                if done.writes and overlap(access.edges, done.edges):
                    self.wait(work.stream, done.work.clock)
        work = work._replace(clock=self._known[work.stream])
        for access in working.accesses:
            if not self._has_raced and (earlier := self._racing(access, work.clock, working)):
                self._has_raced = True
                self._note([_race(work, access, earlier, access.allocation in self._reused)])
            streams = self._done.setdefault(access.allocation, {})
            streams.setdefault(work.stream, []).append(_Done(work, *access[1:]))

    def _racing(self, access: Access, clock: Clock, working: Working) -> _Done | None:
        """To store the value that is there is no race."""
        late = [
            done
            for done in self.late_on(access.allocation, clock)
            if (access.writes or done.writes) and not (access.is_atomic and done.is_atomic)
            if overlap(access.edges, done.edges)
        ]
        changes = working.changes(access.allocation) if late and access.writes else None
        return next((done for done in late if changes is None or overlap(changes, done.edges)), None)


def _is_late(work: _Work, clock: Clock) -> bool:
    return work.clock[work.stream] > clock.get(work.stream, 0)


def _joined(*clocks: Clock) -> Clock:
    joined: Clock = {}
    for stream, time in itertools.chain.from_iterable(map(dict.items, clocks)):
        joined[stream] = max(time, joined.get(stream, 0))
    return joined


def _race(work: _Work, access: Access, earlier: _Done, is_reused: bool) -> Finding:
    is_hosts = work.stream == HOST
    what = (
        f"Race between {'the host and a stream' if is_hosts else 'streams'}: {work.name} "
        f"{'writes' if access.writes else 'reads'} memory that {earlier.work.name} on {'a' if is_hosts else 'another'} "
        f"stream may still be {'writing' if earlier.writes else 'reading'}."
    )
    how = "stream.synchronize()" if is_hosts else "side.wait_stream(main) or cudaStreamWaitEvent"
    advice = _RECORD_STREAM if is_reused else f"Wait for that stream first, as with {how}."
    lines = what, host_lines and host_lines[-1](), callers_lines(), advice
    return Finding(kind="race", message="\n".join(map(str, filter(None, lines))))


@contextmanager
def following(order: Order) -> Iterator[None]:
    _orders.append(order)
    try:
        yield
    finally:
        _orders.remove(order)
        order.finish()


@contextmanager
def replaying() -> Iterator[None]:
    """A graph is one stream's work, whichever streams it was captured from."""
    _replays.append(entered[-1])
    try:
        yield
    finally:
        _replays.pop()


def _named(stream: int | None) -> int:
    """None is the current one."""
    if stream is None or stream == _PER_THREAD or (_replays and stream != HOST):
        return (_replays or entered)[-1]
    return DEFAULT if stream == _LEGACY else stream


def current_order() -> Order | None:
    return _orders[-1] if _orders else None


def is_following() -> bool:
    return bool(_orders) and _orders[-1].follows


# Work.


def allocated(storage: Allocation, size: int) -> None:
    if is_following():
        _orders[-1].allocate(storage, size)


def record_stream(storage: Allocation) -> None:
    if _orders and storage in _orders[-1].freeing:
        _orders[-1].freeing.pop(storage).detach()


@contextmanager
def work(
    name: str,
    changed: Iterable[Allocation] = (),
    stream: int | None = None,
    may_wait: bool = False,
    needs_changes: bool = False,
) -> Iterator[Working]:
    """`changed` has all that it may write."""
    working = Working(is_following())
    if not _orders:
        yield working
        return
    order = _orders[-1]
    with order.working():
        begun = order.begin(name, _named(stream))
        for each in changed if order.follows else ():
            if needs_changes or any(order.late_on(each, begun.clock)):
                working.before[each] = footprints.contents(each).copy()
        yield working
        order.end(begun, working, may_wait)


@contextmanager
def launch(name: str, ranges: Iterable[tuple[int, int]], stream: int | None, may_wait: bool) -> Iterator[int]:
    """Of a kernel that can reach these addresses. It gives that of the marks to fill in, or 0."""
    if not _orders:  # as while it is timed
        yield 0
        return
    reached = footprints.holding(ranges) if is_following() else []
    with work(f"the kernel {name}", reached, stream, may_wait) as working:
        marks = footprints.Marks(reached)
        yield marks.address
        working.accesses += marks.accesses()


# Waits. The host's are waits of all work that is queued later.


def enter(stream: int) -> None:
    entered.append(stream)
    if _orders:
        _orders[-1].has_forked |= stream != _orders[-1].first


def recorded(stream: int | None = None) -> Clock:
    """What is done once the stream has come as far as it has now been told to."""
    if not _orders:
        return {}
    _orders[-1].follows |= _orders[-1].is_capture  # whatever joins a capture has waited for all before this
    wait(stream, {})  # in the default stream, even this orders the blocking ones
    return _orders[-1].clock(_named(stream))


def wait(stream: int | None, clock: Clock) -> None:
    if _orders:
        _orders[-1].wait(_named(stream), clock)


def wait_for(stream: int | None = None) -> None:
    wait(HOST, recorded(stream))


def wait_for_all() -> None:
    if _orders:
        _orders[-1].wait_for_all()


def note_backward(number: int) -> None:
    """A backward pass runs on the streams of its forward one, and orders them with the current one."""
    if _orders and number > _orders[-1].backward:
        _orders[-1].backward = number
        wait_for_all()


@contextmanager
def joining_default() -> Iterator[None]:
    """Around a solution's host function, as on a GPU."""
    if is_apart := entered[-1] != DEFAULT and not (_orders and _orders[-1].is_capture):
        wait(DEFAULT, recorded())
    yield
    if is_apart:
        wait(None, recorded(DEFAULT))
