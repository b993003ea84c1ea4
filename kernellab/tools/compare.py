"""For CI: requiring that results are right and fast enough, and setting two runs side by side."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..errors import BadInput, quoted
from ..hooks import Displayed
from ..run.intervals import overlap
from ..run.results import Results
from ..spec.trace import Interval, Performance
from ..views.blocks import Block, Line, Table, Tone, Words, duration, factor, note
from ..views.grid import TOO_CLOSE, Entry, Grid
from ..views.show import VIEWS, View

_BETWEEN_RUNS = 1.025
"""Samples of one run agree better than two runs do, so each interval is widened by this on both sides."""


def _as_judged(entry: Entry) -> Entry:
    """On a CPU, Triton and CUDA go by their estimate. Torch's operators really run there, and go by their time."""
    traffic, launches = entry.evaluation.traffic, entry.estimate.launches if entry.estimate else ()
    has_launched = any(launch.grid for launch in launches) or bool(traffic and traffic.launches)
    return replace(entry, is_estimated=has_launched and entry.evaluation.environment.device == "cpu")


def _basis(entry: Entry) -> str:
    if entry.is_estimated:
        return f"estimated for the {entry.estimate.target}" if entry.estimate else "estimated"
    return f"measured on {entry.evaluation.environment.hardware}"


def shortfalls(results: Results, min_speedup: Any) -> Iterator[str]:
    """A sentence for each kernel and workload that is too slow, or whose speed-up is unknown."""
    require_speedup(min_speedup)
    grid = Grid(results)
    for name in grid.by_kernel:
        own = list(map(_as_judged, grid.of_kernel(name)))
        # What a CPU can run would show little on a GPU but the overhead of a launch.
        large = [entry for entry in own if entry.is_estimated and entry.is_only_sampled]
        for entry in large or [entry for entry in own if entry.passed]:
            if not (timed := entry.timed) or not timed.speedup_factor:
                why = " ".join(entry.estimate.caveats) if entry.estimate else "It was not timed."
                yield f"{name} on {entry.label} has no speed-up to hold against {min_speedup:g}×. {why}"
            elif timed.baseline != name and timed.speedup_factor < min_speedup:
                speedup = f"{timed.speedup_factor:.3g}×, {_basis(entry)}"
                yield f"{name} on {entry.label} has a speed-up of {speedup}, and must have {min_speedup:g}×."


def require_speedup(value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise BadInput(f"the least speed-up must be a number above 0, such as 0.9, not {quoted(value)}")


# Two runs.

WRONG, SLOWER, FASTER, MENDED = "now wrong", "slower", "faster", "now right"
GONE, UNCHECKED = "only in the old run", "no longer checked"


@dataclass(frozen=True)
class Change:
    """Of one kernel on one workload. Either side is None if that run lacks it."""

    old: Entry | None
    new: Entry | None

    @property
    def kind(self) -> str:
        old, new = self.old, self.new
        if new and new.has_failed and not (old and old.has_failed):
            return WRONG
        if not old or not new:
            return GONE if old else "only in the new run"
        if old.has_failed:
            return MENDED if new.passed else ""
        if not old.timed or not new.timed:
            return UNCHECKED if old.passed and not new.passed else ""
        if (_basis(old), _method(old.timed)) != (_basis(new), _method(new.timed)):
            return "not comparable"
        return self._of_speed(old.timed, new.timed, new.is_estimated)

    @staticmethod
    def _of_speed(old: Performance, new: Performance, is_estimated: bool) -> str:
        if is_estimated:
            is_same = not _are_apart(old.latency_interval_ms, new.latency_interval_ms, 1)
        else:
            is_same = not _are_apart(old.latency_interval_ms, new.latency_interval_ms, _BETWEEN_RUNS)
            # If the reference has moved with it, it is the machine that has changed.
            has_moved = _are_apart(old.speedup_interval, new.speedup_interval, _BETWEEN_RUNS)
            has_moved &= (new.speedup_factor < old.speedup_factor) == (new.latency_ms > old.latency_ms)
            is_same |= old.baseline == new.baseline == "reference" and not has_moved
        return TOO_CLOSE if is_same else SLOWER if new.latency_ms > old.latency_ms else FASTER


def _method(timed: Performance) -> tuple[str | None, bool]:
    return timed.cache, timed.timer == "cupti"


def _are_apart(one: Interval | None, other: Interval | None, margin: float) -> bool:
    if one is None or other is None:
        return False
    return not overlap((one[0] / margin, one[1] * margin), (other[0] / margin, other[1] * margin))


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """Two runs side by side. It is true unless a kernel has become wrong, or clearly slower."""

    _changes: list[Change]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return not any(change.kind in (WRONG, SLOWER) for change in self._changes)

    def __bool__(self) -> bool:
        return self.passed

    def records(self) -> list[dict[str, Any]]:
        """One flat dict for each kernel and workload, as `pandas.DataFrame` takes them."""
        rows = []
        for change in self._changes:
            row: dict[str, Any] = {"change": change.kind}
            for side, entry in {"old": change.old, "new": change.new}.items():
                row |= {"kernel": entry.kernel, "workload": entry.label} if entry else {}
                row[f"{side}_status"] = entry.evaluation.status.value if entry and not entry.is_only_sampled else None
                row[f"{side}_ms"] = entry and entry.timed and entry.timed.latency_ms
            rows.append(row)
        return rows


def compare(old: Any, new: Any) -> Comparison:
    """Two runs side by side, each given as `Results` or as the path of its traces.

    A time has changed only if the two differ by more than their uncertainty, and on the same hardware.
    """
    runs = [run if isinstance(run, Results) else Results.load(run) for run in (old, new)]
    before, after = map(_keyed, runs)
    kernels = [{key[:2] for key in entries} for entries in (before, after)]
    if len(kernels[0]) == len(kernels[1]) == 1:  # a run's one kernel may have been renamed
        before = {(key[0], *[name for _, name in kernels[1]], *key[2:]): entry for key, entry in before.items()}
    if not before.keys() & after.keys():
        raise BadInput("These runs have no kernel and workload in common.")
    changes = [Change(before.get(key), after.get(key)) for key in after | before]
    notes = [
        f"The {side} run was not finished." for side, run in zip(("old", "new"), runs, strict=True) if run.interrupted
    ]
    for change in changes:
        notes += _differences(change.old, change.new) if change.old and change.new else ()
    return Comparison(changes, list(dict.fromkeys(notes)))


def _keyed(results: Results) -> dict[tuple[Any, ...], Entry]:
    """Of several traces of one kernel on one workload, the last counts."""
    return {
        (each.problem, each.kernel, each.workload.describe(each.workload.scalars), each.workload.uuid): _as_judged(each)
        for each in Grid(results).every
    }


def _differences(old: Entry, new: Entry) -> Iterator[str]:
    if old.timed and new.timed and _basis(old) != _basis(new):
        yield f"Other hardware: the old times were {_basis(old)}, and the new ones {_basis(new)}."
    elif old.timed and new.timed and _method(old.timed) != _method(new.timed):
        yield "The runs differ in their timer or in --cache."
    before, after = (entry.evaluation.environment.libs for entry in (old, new))
    for name in sorted(before.keys() & after.keys()):
        if before[name] != after[name]:
            yield f"{name} was {before[name]}, and is {after[name]}."


def _page(comparison: Comparison) -> Iterator[Block]:
    kinds = [change.kind for change in comparison._changes]
    counts = [
        f"{kinds.count(kind)} {kind}" for kind in (WRONG, SLOWER, FASTER, MENDED, GONE, UNCHECKED) if kind in kinds
    ]
    lead = Words("✓ Nothing is worse.", Tone.GOOD) if comparison else Words("✗ Something is worse.", Tone.BAD)
    yield Line(lead, Words(f"Of {len(kinds)}: {', '.join(counts)}." if counts else ""))
    header = ["kernel", "workload", "old verdict", "new verdict", "old time", "new time", "change"]
    yield Table(header, list(map(_row, comparison._changes)), numbers_from=4, numbers_to=6)
    failed = [change.new for change in comparison._changes if change.new and change.kind == WRONG]
    if failed:
        yield Line(Words(f"{failed[0].kernel} on {failed[0].label}:"), Words(failed[0].message))
    bases = dict.fromkeys(_basis(change.new) for change in comparison._changes if change.new and change.new.timed)
    yield from map(note, [*comparison.notes, *(f"New times are {basis}." for basis in bases)])


def _row(change: Change) -> list[Words]:
    sides, kind = (change.old, change.new), change.kind
    entry = next(filter(None, reversed(sides)))
    times = [side.timed.latency_ms if side and side.timed else 0 for side in sides]
    if kind in (SLOWER, FASTER):
        kind = f"{factor(max(times) / max(min(times), 1e-9), entry.is_estimated)} {kind}"
    tone = {WRONG: Tone.BAD, SLOWER: Tone.BAD, FASTER: Tone.GOOD, MENDED: Tone.GOOD}.get(change.kind, Tone.QUIET)
    return [
        Words(entry.kernel),
        Words(entry.label),
        *(side.verdict if side else Words("") for side in sides),
        *(
            Words(duration(time, side.is_estimated) if side and time else "")
            for side, time in zip(sides, times, strict=True)
        ),
        Words(kind, tone),
    ]


VIEWS[Comparison] = View(_page)
