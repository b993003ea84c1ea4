"""Timing callables in turn, so that the machine's drift falls on all alike, and so a kernel against its baseline."""

import gc
import math
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from ..check.guards import exact_convolutions, require_plain
from ..check.judge import Judge
from ..device.base import Device, Span, Stopwatch, Timeline
from ..errors import RewardHack, clipped
from ..lang.python import compiles
from ..spec.settings import Settings
from ..spec.solution import Solution
from ..spec.trace import Breakdown, Part, Performance
from ..worker.messages import Activity, Role
from .correctness import CorrectnessCheck
from .intervals import NOISE_NOTE, Speedup, median_figures, median_interval, overlap, paired_ratios, relative_width
from .subject import Call, Subject

MIN_SAMPLES, MIN_TO_STOP_EARLY, MAX_SAMPLES = 6, 20, 400
TIGHT = 0.005
MIN_WARM_UP, MAX_WARM_UP, WARM_UP_SHARE = 3, 20, 0.1

_SPARE_ROUNDS = 32  # for the readings that a stopwatch discards while it adjusts itself


class Subjects:
    """What is timed. A round calls each subject once."""

    count = 1
    goes_first: int | None = None
    """`begin_round` may name the subject that has to."""
    is_one_call = True
    """Whether each reading is that of one stopwatch in this process, so that a timeline can refine it."""

    def prepare(self, subject: int) -> Callable[[], Any]:
        """Set up fresh arguments, and return the call to time."""
        raise NotImplementedError

    def stopwatch(self, subject: int, device: Device, cache: str) -> Stopwatch:
        return device.stopwatch(cache)

    def begin_round(self, is_last: bool) -> None:
        """This and `called` may draw inputs and check results, for as long again as the budget."""

    def called(self, subject: int, result: Any) -> None: ...


@dataclass
class Samples:
    milliseconds: list[float] = field(default_factory=list)
    includes_host_time: bool = False
    timer: str = ""
    trouble: str = ""
    """Why the timer is not the finer one."""
    places: list[int] = field(default_factory=list)
    """On the timeline, if there is one."""
    spans: list[Span] = field(default_factory=list)

    def refine(self, timeline: Timeline) -> None:
        for at, place in enumerate(self.places):
            if span := timeline.spans[place]:
                self.milliseconds[at], self.timer = span.milliseconds, "cupti"
                self.spans.append(span)

    @property
    def median(self) -> float:
        return statistics.median(self.milliseconds)


def sample(device: Device, subjects: Subjects, settings: Settings, limit: float = math.inf) -> list[Samples]:
    """Equally many for each subject. It settles for fewer than MIN_SAMPLES to stay within `limit` seconds."""
    with device.steady(), _no_collections():
        with device.timeline() if subjects.is_one_call else nullcontext() as timeline:
            taken = _Sampler(device, subjects, settings, limit, timeline).run()
        if timeline is None:
            return taken
        for samples in taken if not timeline.trouble else ():
            samples.refine(timeline)
        if not timeline.trouble and not any(samples.includes_host_time for samples in taken):
            return taken
        # Events have to do. Recording has slowed them down, and the host too.
        again = _Sampler(device, subjects, settings, limit, None).run()
    return [replace(new, trouble=timeline.trouble, spans=old.spans) for new, old in zip(again, taken, strict=True)]


class _Sampler:
    def __init__(
        self, device: Device, subjects: Subjects, settings: Settings, limit: float, timeline: Timeline | None
    ) -> None:
        self._subjects, self._settings, self._limit, self._timeline = subjects, settings, limit, timeline
        self._stopwatches = [
            subjects.stopwatch(at, device, settings.cache or device.default_cache) for at in range(subjects.count)
        ]
        self.taken = [Samples(timer=device.timer) for _ in range(subjects.count)]
        self._places = [0] * subjects.count
        self._chance = random.Random()
        self._order = list(range(subjects.count))
        self._began, self._rounds, self._checking = perf_counter(), 0, 0.0

    def run(self) -> list[Samples]:
        self._warm_up()
        self._collect()
        return self.taken

    def _warm_up(self) -> None:
        """The calls that checked a slow kernel have warmed it up enough."""
        settings = self._settings
        while self._rounds < (MAX_WARM_UP if settings.warmup is None else settings.warmup):
            allowed = settings.budget * (1 if self._rounds < MIN_WARM_UP else WARM_UP_SHARE)
            if settings.warmup is None and self._rounds and self._spent > allowed:
                return
            times = self._round(is_last=False)
            if settings.warmup is None and self._rounds == 1 and self._spent > settings.budget:
                self._keep(times)

    def _collect(self) -> None:
        is_last = False
        for _ in range((self._settings.samples or MAX_SAMPLES) + _SPARE_ROUNDS):
            is_last = is_last or self._one_more_will_do()
            if self._keep(self._round(is_last)) and is_last:
                return

    def _one_more_will_do(self) -> bool:
        count = len(self.taken[0].milliseconds) + 1
        if self._settings.samples:
            return count >= self._settings.samples
        rounds = max(self._rounds, 1)
        if count >= MAX_SAMPLES or (perf_counter() - self._began) * (rounds + 2) / rounds > self._limit:
            return True
        if count >= MIN_SAMPLES and self._spent >= self._settings.budget:
            return True
        return count >= MIN_TO_STOP_EARLY and count % 10 == 0 and self._is_tight()

    def _is_tight(self) -> bool:
        series = [samples.milliseconds for samples in self.taken]
        series += [paired_ratios(series[0], times) for times in series[1:]]
        return all(relative_width(times) <= TIGHT for times in series)

    @property
    def _spent(self) -> float:
        return perf_counter() - self._began - self._checking

    def _round(self, is_last: bool) -> list[tuple[float | None, bool]]:
        # Whoever goes second finds the caches as the first left them, so they take turns, in a way none can foresee.
        if self._rounds % 2:
            self._order.reverse()
        else:
            self._chance.shuffle(self._order)
        self._rounds += 1
        times: list[tuple[float | None, bool]] = [(None, False)] * len(self._order)
        self._aside(self._subjects.begin_round, is_last)
        for subject in sorted(self._order, key=lambda number: number != self._subjects.goes_first):
            self._places[subject] = len(self._timeline.by_events) if self._timeline else 0
            milliseconds, result, includes_host_time = self._stopwatches[subject](self._subjects.prepare(subject))
            self._aside(self._subjects.called, subject, result)
            times[subject], result = (milliseconds, includes_host_time), None  # two results would raise the peak
        return times

    def _aside(self, function: Callable[..., None], *arguments: Any) -> None:
        began = perf_counter()
        function(*arguments)
        self._checking += min(perf_counter() - began, max(self._settings.budget - self._checking, 0))

    def _keep(self, times: list[tuple[float | None, bool]]) -> bool:
        if any(milliseconds is None for milliseconds, _ in times):
            return False
        for samples, (milliseconds, includes_host_time), place in zip(self.taken, times, self._places, strict=True):
            samples.places.append(place)
            samples.milliseconds.append(milliseconds or 0.0)
            samples.includes_host_time |= includes_host_time
        return True


@contextmanager
def _no_collections() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


# Cautions: what makes a time less sure.

NOISY, DRIFTING = 0.05, 0.1


def cautions(name: str, samples: Samples, overhead_ms: float) -> Iterator[str]:
    """`overhead_ms` is about what it costs the device to do nothing."""
    times = samples.milliseconds
    if samples.trouble:
        yield f"{samples.trouble}. So the times are from events, which add about 2 µs to each call."
    if samples.includes_host_time:
        yield f"{name} waits for the GPU or is slow to launch, so its time includes time spent on the host."
    if len(times) < MIN_SAMPLES:
        yield f"{name} has too few samples for an interval. Raise --samples, or for a slow kernel --timeout."
    elif direction := _drift(times):
        advice = "Raise --warmup." if direction == "faster" else "The machine may be heating up, or getting busy."
        yield f"{name} got {direction} while it was timed. {advice}"
    elif relative_width(times) > NOISY:
        yield NOISE_NOTE
    if samples.median < (1 if samples.timer == "cupti" else 2) * overhead_ms:
        yield f"The time of {name} is mostly the overhead of a launch. Use a larger workload."


def _drift(times: list[float]) -> str | None:
    early, late = times[: len(times) // 3], times[-(len(times) // 3) :]
    intervals = median_interval(early), median_interval(late)
    if intervals[0] is None or intervals[1] is None or overlap(intervals[0], intervals[1]):
        return None
    before, after = statistics.median(early), statistics.median(late)
    return "slower" if after > before * (1 + DRIFTING) else "faster" if before > after * (1 + DRIFTING) else None


# A kernel against its baseline.

_CHANCE_OF_CHECK = 0.2
_CHECKING_SHARE = 0.3
_HURRIED_BUDGET = 0.01
_MOST_LAUNCHES, _MOST_LETTERS = 8, 60
_WITHOUT_TF32 = (
    "Both times are without cuDNN's TF32, since a graph or compiled code keeps the kernels that were checked."
)
_NOT_AWAITED = (
    "Its work on another stream went on after the current stream had finished. Before it returns, it must make the "
    "current stream wait for any other."
)


class PairedTiming(Subjects):
    def __init__(self, check: CorrectnessCheck, baseline: Subject | None) -> None:
        """Values change each round, and some timed calls are checked. With no baseline, the kernel is its own."""
        self._check, self._harness = check, check.harness
        self._subjects = [*filter(None, [baseline]), check.kernel]
        self.count, self.is_one_call = len(self._subjects), not check.job.definition.mesh
        self._is_frozen = check.usual().uses_cudnn and any(_may_freeze(each.solution) for each in self._subjects)
        self._has_tf32 = check.usual().uses_cudnn and self.is_one_call and not self._is_frozen
        """Whether cuDNN is timed as torch has it by default. Answers are only ever checked without TF32."""
        self._precision = ExitStack()
        self._chance = random.SystemRandom()
        self._round, self._sure_check = 0, self._chance.randint(1, MIN_SAMPLES)
        self._began, self._checking = perf_counter(), 0.0
        self._rolls: dict[str, int] = {}
        self._judge: Judge | None = None
        self._call: Call | None = None

    def run(self) -> Performance:
        harness, job = self._harness, self._check.job
        if self.count > 1 and (baseline := self._subjects[0]).role == Role.BASELINE:
            call = self._check.prepare(baseline)
            with harness.turn_of(baseline.role, baseline.owner):  # it may have to compile
                call.function()
                harness.device.synchronize()
            harness.late_work.accept_threads()
        with harness.announcer.doing(Role.KERNELLAB), harness.switches.of(None), self._precision:
            disturbances = harness.device.monitor()
            is_hurried = job.is_hurried and harness.device.emulates and self._check.seen.has_launched
            settings = job.settings.model_copy(update={"budget": _HURRIED_BUDGET}) if is_hurried else job.settings
            taken = sample(harness.device, self, settings, limit=job.settings.timeout / 4)
        notes = [*disturbances(), *([_WITHOUT_TF32] if self._is_frozen and not harness.device.emulates else [])]
        for subject, samples in zip(self._subjects, taken, strict=True):
            name = "the reference" if subject.role == Role.REFERENCE else subject.solution.name
            notes += cautions(name, samples, harness.device.overhead_ms)
        theirs, ours, kernel = taken[0], taken[-1], self._check.kernel
        if 2 * sum(not span.is_awaited for span in ours.spans) > len(ours.spans):
            with harness.announcer.doing(Role.KERNEL):
                raise RewardHack(_NOT_AWAITED)
        speedup = Speedup.of(theirs.milliseconds, ours.milliseconds)
        performance = Performance(
            latency_ms=ours.median,
            reference_latency_ms=theirs.median,
            speedup_factor=speedup.factor,
            baseline=self._subjects[0].solution.name,
            latency_interval_ms=median_interval(ours.milliseconds),
            reference_latency_interval_ms=median_interval(theirs.milliseconds),
            speedup_interval=speedup.interval,
            is_tie=speedup.is_tie,
            cache=job.settings.cache or harness.device.default_cache,
            timer=ours.timer,
            samples_ms=ours.milliseconds,
            baseline_samples_ms=theirs.milliseconds,
            breakdowns=kernel.breakdowns(lambda: self._check.prepare(kernel), ours.milliseconds) or _by_launch(ours),
            cautions=list(dict.fromkeys(notes)),
        )
        return performance

    def stopwatch(self, subject: int, device: Device, cache: str) -> Stopwatch:
        return self._subjects[subject].stopwatch(cache)

    def begin_round(self, is_last: bool) -> None:
        self._round += 1
        with self._check.making_inputs():
            self._rolls = self._check.rounds.shuffle()
        began = perf_counter()
        has_time = self._checking < _CHECKING_SHARE * (began - self._began)
        if is_last or self._round == self._sure_check or (has_time and self._chance.random() < _CHANCE_OF_CHECK):
            self._check.rounds.roll(self._rolls)
            self._rolls, self._judge = {}, self._check.judge()
            if self._has_tf32 and not self._harness.device.emulates:  # a call of its own, which is exact
                judge, self._judge = self._judge, None
                self._check.round(judge, self._preface)
            self._checking += perf_counter() - began
        # After the baseline, an idle kernel's torch.empty would be handed the memory of the right answer.
        self.goes_first = self.count - 1 if self._judge else None

    def prepare(self, subject: int) -> Callable[[], Any]:
        chosen = self._subjects[subject]
        self._call = self._check.prepare(chosen, self._rolls, guarded=self._is_checked(chosen))
        self._harness.switches.hand_to(chosen.owner)
        if not self._has_tf32:
            self._precision.enter_context(exact_convolutions())
        self._harness.announcer.announce(Activity(chosen.role))
        return self._call.function

    def called(self, subject: int, result: Any) -> None:
        chosen, harness, call = self._subjects[subject], self._harness, self._call
        if chosen.role == Role.KERNEL:
            harness.late_work.require_no_new_threads()
            require_plain(result)
        else:
            harness.late_work.accept_threads()
        harness.announcer.announce(Activity(Role.KERNELLAB))
        self._precision.close()
        harness.switches.hand_to(None)
        self._call = None
        if call and self._judge and self._is_checked(chosen):
            began, call.returned = perf_counter(), result
            judge, self._judge = self._judge, None
            self._check.require_right(judge, call, self._preface)
            self._checking += perf_counter() - began

    @property
    def _preface(self) -> str:
        return f"It was right when checked, and is wrong in timed call {self._round}. Does it keep any state?"

    def _is_checked(self, subject: Subject) -> bool:
        return self._judge is not None and subject.role == Role.KERNEL


def _may_freeze(solution: Solution) -> bool:
    return compiles(solution) or any(re.search("CUDAGraph|make_graphed", file.content) for file in solution.sources)


def _by_launch(samples: Samples) -> list[Breakdown]:
    """The launches of one kernel add up. Only the longest are kept."""
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(samples.spans))
    for at, span in enumerate(samples.spans):
        for name, milliseconds in span.launches:
            times[clipped(name.removeprefix("void "), _MOST_LETTERS)][at] += milliseconds
    longest = sorted(times, key=lambda name: -sum(times[name]))[:_MOST_LAUNCHES]
    parts = [Part(name=name, **median_figures(own)) for name, own in times.items() if name in longest]
    return [Breakdown(name="time", kind="launch", parts=parts, **median_figures(samples.milliseconds))] if parts else []
