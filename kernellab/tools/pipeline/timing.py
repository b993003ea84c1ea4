"""In a worker: timing a pipeline's stages, with reused buffers and with fresh memory."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from ...device.base import Device, Stopwatch
from ...lang.source import DIVISIBLE
from ...run.intervals import median_figures
from ...run.subject import Call, Subject
from ...run.timing import Subjects, sample
from ...spec.settings import Settings
from ...spec.trace import Breakdown, Part

Timer = Callable[[int, Callable[[], Any]], Any]
"""Makes the call that is the part at a position, and returns its result."""

_ATTEMPTS = 10  # a GPU's stopwatch discards readings while it adjusts itself


class Divisible(Protocol):
    """What a solution holds under the name DIVISIBLE to have its parts timed. A Pipeline is one."""

    _PART: str
    """What its parts are called, such as "stage"."""
    _WAYS: Sequence[str]
    """The names of the ways in which it can run. Each is timed."""
    _PARTS_SHARE_CACHE: bool
    """Whether a part finds the cache as the one before it left it, or is timed as if it ran alone."""

    def _running(self, way: str, timer: Timer | None = None) -> AbstractContextManager[Any]:
        """For a while, the solution's calls run that way, with each part handed to `timer` once in a call."""

    def _parts(self, way: str) -> list[tuple[str, str]]:
        """The name of each, and a remark on its latest run."""


class PipelineSubject(Subject):
    def breakdowns(self, prepare: Callable[[], Call], times_ms: Sequence[float]) -> list[Breakdown]:
        """This is separate from the paired timing, which must not include the clocks between the parts."""
        divisible: Any = self.built.names.get(DIVISIBLE)
        if not hasattr(type(divisible), "_running"):
            return []
        with self.harness.turn_of(self.role, self.owner):
            return time_parts(divisible, prepare, self.harness.device, self.job.settings)


def time_parts(
    divisible: Divisible, prepare: Callable[[], Call], device: Device, settings: Settings
) -> list[Breakdown]:
    with ExitStack() as running:
        ways = _Ways(divisible, prepare, device, settings.cache or device.default_cache, running)
        taken = sample(device, ways, settings, limit=settings.timeout / 4)
    return [ways.breakdown(way, samples.milliseconds) for way, samples in enumerate(taken)]


class _Ways(Subjects):
    """Each timed call of the whole is followed by one in which the parts are timed where they stand."""

    is_one_call = False

    def __init__(
        self, divisible: Divisible, prepare: Callable[[], Call], device: Device, cache: str, running: ExitStack
    ) -> None:
        self._divisible, self._prepare, self._running = divisible, prepare, running
        self._device, self._cache = device, cache
        self.count = len(divisible._WAYS)
        self._stopwatches: dict[int, Stopwatch] = {}
        self._rounds: list[list[list[float]]] = [[] for _ in divisible._WAYS]

    def prepare(self, subject: int) -> Callable[[], Any]:
        self._running.enter_context(self._divisible._running(self._divisible._WAYS[subject]))
        return self._prepare().function

    def called(self, subject: int, result: Any) -> None:
        self._running.close()
        for _ in range(_ATTEMPTS):
            if None not in (readings := self._read_parts(subject)):
                return self._rounds[subject].append([reading or 0.0 for reading in readings])

    def breakdown(self, subject: int, whole: list[float]) -> Breakdown:
        way = self._divisible._WAYS[subject]
        columns = zip(*self._rounds[subject][-len(whole) :], strict=True)  # the earlier rounds were for warming up
        parts = [
            Part(name=name, remark=remark, **median_figures(times))
            for (name, remark), times in zip(self._divisible._parts(way), columns, strict=False)
        ]
        return Breakdown(name=way, kind=self._divisible._PART, parts=parts, **median_figures(whole))

    def _read_parts(self, subject: int) -> list[float | None]:
        readings: dict[int, float | None] = {}

        def timer(position: int, call: Callable[[], Any]) -> Any:
            if position not in self._stopwatches:
                follows = position and self._divisible._PARTS_SHARE_CACHE
                self._stopwatches[position] = self._device.stopwatch("warm" if follows else self._cache)
            reading = self._stopwatches[position](call)
            readings[position] = reading.milliseconds
            return reading.result

        with self._divisible._running(self._divisible._WAYS[subject], timer):
            self._prepare().function()
        return [readings[position] for position in sorted(readings)]
