"""Pinned and managed memory, which NumPy and C++ touch unseen. Here a GPU's results reach it as late as they may.

While the host runs, the bytes that unfinished work has written are as they were. Those that it uses must not change.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy

from ..spec.trace import Finding
from . import footprints
from .streams import HOST, Clock, Order

# Host code may poll a flag, with no call that we would see. A GPU ends its work by itself.
_PATIENCE_SECONDS = 0.5


class _Withheld(NamedTuple):
    allocation: footprints.Allocation
    user: str
    used: Any
    written: Any
    """These two are masks of its bytes."""
    left: Any
    """What the used ones held when the host went on."""
    landed: Any
    """All its bytes, once the work is done."""


class LateOrder(Order):
    def __init__(self, note: Callable[[list[Finding]], None]) -> None:
        super().__init__(note, follows=True)
        self._withheld: list[_Withheld] = []
        self._seen: Mapping[footprints.Allocation, Any] = {}
        """By the host, before the latest work."""
        self._timer: threading.Timer | None = None
        self._depth, self._is_polled = 0, False

    def wait(self, stream: int, clock: Clock) -> None:
        with self.working():
            super().wait(stream, clock)

    @contextmanager
    def working(self) -> Iterator[None]:
        if not self._depth:
            self._stop_timer()
            self._seen = weakref.WeakKeyDictionary(
                {each: footprints.contents(each).copy() for each in list(footprints.shared_with_host)}
            )
            self._land()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not (self._depth or self._is_polled):
            self._withhold()

    def finish(self) -> None:
        self._stop_timer()
        self._land()

    def _stop_timer(self) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()

    def _withhold(self) -> None:
        for allocation in list(footprints.shared_with_host):
            if late := list(self.late_on(allocation, self.clock(HOST))):
                contents, (used, written) = footprints.contents(allocation), numpy.zeros((2, allocation.nbytes()), bool)
                for done in late:
                    for begin, end in done.edges.reshape(-1, 2):
                        used[begin:end] = True
                        written[begin:end] |= done.writes
                landed, seen = contents.copy(), self._seen.get(allocation, ())
                # An earlier call may have left the same result.
                is_stale = len(seen) != len(landed) or (seen[written] == landed[written]).all()
                contents[written] = ~landed[written] if is_stale else seen[written]
                self._withheld.append(_Withheld(allocation, late[0].work.name, used, written, contents[used], landed))
        self._timer = threading.Timer(_PATIENCE_SECONDS, self._give_in) if self._withheld else None
        if self._timer:
            self._timer.start()

    def _give_in(self) -> None:
        self._is_polled = True
        self._land()

    def _land(self) -> None:
        ranges = []
        while self._withheld:
            allocation, user, used, written, left, landed = self._withheld.pop()
            contents = footprints.contents(allocation)
            if (changed := contents[used] != left).any():
                message = (
                    f"Race between the host and a stream: host code writes pinned or managed memory that {user} may "
                    "still be using.\nWait for that stream first, as with stream.synchronize()."
                )
                self._note([Finding(kind="race", message=message)])
                written[used] &= ~changed
            edges = numpy.flatnonzero(numpy.diff(written, prepend=False, append=False)).reshape(-1, 2)
            ranges += [(contents[begin:end], landed[begin:end]) for begin, end in edges]
        for place, values in sorted(ranges, key=lambda pair: -len(pair[0])):  # a flag that is polled comes last
            place[:] = values
