"""Races between the threads of one program, which the C cannot show, since it runs a program as a whole.

Only a program that touches an element twice can have one. Such a launch is replayed as PTX, from the memory that it
began with: once with each program's threads in order, and once from the last. Triton gives several threads a copy of a
small tile, and most copies are never used. So a race that the engine sees counts only if the two end differently.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...compat import without_dispatch_modes, without_function_modes
from ...cuda.backend import Observations, Observer
from ...errors import Unsupported
from ...spec.trace import Finding
from ...tensors import bytes_at
from .values import Use

if TYPE_CHECKING:
    from ..ptx.launch import Prepared
    from ..ptx.report import Event, Report

_Race = tuple["Report", "Event"]

# Of a larger launch, only a few programs are replayed.
_SMALL_TRAFFIC, _MOST_PROGRAMS, _MOST_TRAFFIC = 16 << 20, 8, 256 << 20
_PART_TRAFFIC = 1 << 18
# A seed or a step count is new in every call. Smaller tensors get more sets of them.
_SETS_OF_SCALARS = 16, 256
# Floats get other values altogether. An index or a count stays near its own.
_SPOILED_FLOAT, _SPOILED_INTEGER = 0x4242424242424242, 1
_ROUNDING = 0.05
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)

_EARLY_RELEASE = (
    "The atomic that lets the other program go on is one thread's, and does not wait for the other threads. "
    "Put tl.debug_barrier() before it."
)


class Region(NamedTuple):
    begin: int
    end: int
    dtype: torch.dtype
    uses: int


@dataclass(frozen=True)
class Suspects:
    """What a launch has shown. It has none if it has a fault or a race already."""

    programs: dict[Any, int] = field(default_factory=dict)
    """For each place in the kernel, a program that came back to an element there."""
    traffic: int = 0


class ThreadCheck:
    """Of one compiled kernel. Launches with the same sizes and integers are taken to be alike."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._seen: Observations | None = None
        self._cleared: dict[object, dict[object, set[object]]] = {}
        """The places that were replayed without a finding, by sizes and then by integers."""

    def run(
        self,
        launch: Callable[..., Suspects],
        prepare: Callable[[], "Prepared"],
        observer: Observer,
        key: tuple[object, object],
        regions: Sequence[Region],
    ) -> None:
        """`launch` may be given a function that undoes it."""
        if observer.seen is not self._seen:
            self._seen, self._cleared = observer.seen, {}
        alike, scalars = self._cleared.setdefault(key[0], {}), key[1]
        affordable = _MOST_TRAFFIC // (1 + sum(region.end - region.begin for region in regions))
        if scalars in alike or len(alike) >= min(max(affordable, _SETS_OF_SCALARS[0]), _SETS_OF_SCALARS[1]):
            if launch().programs.keys() - alike.get(scalars, set()):
                alike.pop(scalars, None)  # its memory is spent, so the next one is replayed
            return
        changed = [region for region in _aliased(regions) if region.uses & (Use.WRITES | Use.UPDATES)]
        # A plain update in place hardly ever needs a replay, and then its results will do as inputs.
        is_plain = all(region.uses == Use.WRITES or region.uses & Use.IN_PLACE for region in changed)
        before = Saved([region for region in changed if region.uses != Use.WRITES and not is_plain])
        suspects = launch() if is_plain else launch(before.restore)
        if suspects.programs:
            try:
                with observer.building():
                    prepared, meets = prepare(), functools.partial(observer.depends_on_warps.add, self._name)
                    with _borrowing(
                        changed, before, launch if prepared.kernel.is_repeatable else None, observer
                    ) as memory:
                        race = _replay(prepared, _programs(prepared, suspects), changed, memory, meets)
                if race:
                    return observer.note([race])
            except Unsupported as error:
                message = f"Races between the threads of {self._name} were not looked for. {error}"
                observer.note([Finding(kind="unchecked", message=message)])
        alike[scalars] = set(suspects.programs)


@contextmanager
def _borrowing(
    changed: Sequence[Region], before: "Saved", launch: Callable[[], object] | None, observer: Observer
) -> Iterator[Sequence["Saved"]]:
    """Afterwards the memory has the launch's results again. To repeat the `launch` spares a second copy."""
    after = Saved([region for region in changed if not (launch and region in before.regions)])
    try:
        yield after, before
    finally:
        before.restore()
        after.restore()
        if launch and before.regions:
            with observer.unchecked(), observer.observing(Observations()):
                launch()


def _programs(prepared: "Prepared", suspects: Suspects) -> list[range]:
    total, traffic = math.prod(prepared.clusters), max(suspects.traffic, 1)
    affordable = _MOST_TRAFFIC * total // traffic
    if prepared.kernel.may_wait:  # what a program does then depends on those before it
        return [range(min(total, affordable))]
    if traffic <= _SMALL_TRAFFIC:  # in parts, as the engine's records are six times what it touches
        step = max(total * _PART_TRAFFIC // traffic, 1)
        return [range(first, min(first + step, total)) for first in range(0, total, step)]
    numbers = dict.fromkeys([*sorted(suspects.programs.values()), total - 1, total // 2])
    return [range(number, number + 1) for number in list(numbers)[: min(affordable, _MOST_PROGRAMS)]]


def _replay(
    prepared: "Prepared",
    programs: Sequence[range],
    changed: Sequence[Region],
    memory: Sequence["Saved"],
    note_meeting: Callable[[], None],
) -> Finding | None:
    def replay(**how: Any) -> list["Report"]:
        for saved in memory:
            saved.restore()
        return [prepared.run(part, is_replay=True, **how) for part in programs if part]

    forwards, has_signals = replay(), prepared.kernel.may_wait
    races = list(_races(forwards))
    if races or has_signals:
        note_meeting()
    if not races:
        return None
    results, backwards = Saved(changed), replay(is_reversed=True)
    endings = [[report.events[-1].kind for report in reports] for reports in (forwards, backwards)]
    has_finished = set(endings[0] + endings[1]) == {"traffic"}
    is_alike = endings[0] == endings[1] and (not has_finished or results.is_unchanged(prepared.kernel.has_atomics))
    for report, event in _early_releases(races, list(_races(backwards))) if has_signals and has_finished else ():
        if report.follows_write(event):
            return report.finding(event, _EARLY_RELEASE)
        # The late warps may only load copies. If so, other values there change nothing.
        replay(spoiled=(event.other_site, _SPOILED_FLOAT if report.is_of_floats(event) else _SPOILED_INTEGER))
        if not results.is_unchanged(has_atomics=False):
            return report.finding(event, _EARLY_RELEASE)
    if is_alike:
        return None
    within = [(report, event) for report, event in races if event.is_in_one_block]
    within.sort(key=lambda race: race[0].likelihood_of_copies(race[1]))
    return next((report.finding(event) for report, event in within), None)


def _races(reports: Sequence["Report"]) -> Iterator[_Race]:
    return ((report, event) for report in reports for event in report.global_races())


def _early_releases(forwards: Sequence[_Race], backwards: Sequence[_Race]) -> list[_Race]:
    """A program's first thread makes its scalar atomics. So these races are gone when that thread runs last."""
    remaining = [{event.site, event.other_site} for _, event in backwards if not event.is_in_one_block]
    by_access = {
        (not report.follows_write(event), report.sites[event.other_site].place): (report, event)
        for report, event in reversed(forwards)
        if not event.is_in_one_block and {event.site, event.other_site} not in remaining
    }
    return [by_access[access] for access in sorted(by_access, key=lambda access: access[0])]


def _aliased(regions: Sequence[Region]) -> Iterator[Region]:
    """Each, with the uses of all that overlap it."""
    for region in regions:
        uses = region.uses
        for other in regions:
            if other is not region and other.uses and other.begin < region.end and region.begin < other.end:
                uses = (uses | other.uses) & ~Use.IN_PLACE.value
        if region.uses and region.begin < region.end:
            yield region._replace(uses=uses)


class Saved:
    """A copy that torch knows nothing of, so that it is not counted as the kernel's work."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.regions = regions
        self._live = [bytes_at(begin, end - begin) for begin, end, *_ in regions]
        self._copies = [live.copy() for live in self._live]

    def restore(self) -> None:
        for live, copy in zip(self._live, self._copies, strict=True):
            if not _are_equal(live, copy):  # an input may be mapped read-only
                live[:] = copy

    def is_unchanged(self, has_atomics: bool) -> bool:
        return all(
            _are_equal(live, copy) or (has_atomics and _is_reordered(live, copy, region.dtype))
            for region, live, copy in zip(self.regions, self._live, self._copies, strict=True)
        )


def _are_equal(one: Any, other: Any) -> bool:
    """numpy would make a third array of their size."""
    return not _memcmp(one.ctypes.data, other.ctypes.data, one.size)


def _is_reordered(one: Any, other: Any, dtype: torch.dtype) -> bool:
    """Atomics may rightly come in any order. That changes which thread gets which ticket, and how sums round."""
    with without_dispatch_modes(), without_function_modes():
        first, second = (torch.from_numpy(data).view(dtype).double().sort().values for data in (one, other))
        scale = first.nan_to_num(0, 0, 0).abs().max().item() if dtype.is_floating_point else 0
        return torch.allclose(first, second, rtol=0, atol=_ROUNDING * scale, equal_nan=True)
