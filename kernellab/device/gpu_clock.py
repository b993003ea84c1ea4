"""A GPU's two clocks. Events time each call as it is made, and CUPTI says afterwards when its work really ran."""

import itertools
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any, NamedTuple

import torch

from ..compat import gpu_sleep
from .base import Reading, Span, Timeline

# In clock cycles: about 0.1 ms and 15 ms.
FIRST_SLEEP, LONGEST_SLEEP = 200_000, 25_600_000
_NOTICEABLE_SECONDS = 30e-6


class EventStopwatch:
    """Events count the host's delay whenever the queue runs dry, which would inflate short kernels.

    So the GPU first sleeps, while the host queues the start, the call and the end. If the start has fired by then,
    the sleep was too short and is doubled. A callable that synchronises outlasts any sleep, hence the bound.
    """

    def __init__(self, flush_cache: Callable[[], object], align: Callable[[], object], timeline: Timeline | None):
        self._flush_cache, self._align, self._timeline = flush_cache, align, timeline
        self._sleep = FIRST_SLEEP

    def __call__(self, call: Callable[[], Any]) -> Reading:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._flush_cache()
        gpu_sleep(self._sleep)
        self._align()
        start.record()
        result = call()
        end.record()
        if self._timeline:
            gpu_sleep(1)  # in CUPTI's record, the call is what lies between two sleeps
        ran_dry = start.query()
        end.synchronize()
        began = time.perf_counter()
        torch.cuda.synchronize()
        on_other_streams = time.perf_counter() - began
        milliseconds = start.elapsed_time(end)
        if self._timeline:
            self._timeline.by_events.append(None if ran_dry else milliseconds)
        if ran_dry and self._sleep < LONGEST_SLEEP:
            self._sleep *= 2
            return Reading(None, result)
        if on_other_streams > _NOTICEABLE_SECONDS:
            milliseconds += 1e3 * on_other_streams
        return Reading(milliseconds, result, includes_host_time=ran_dry)


# CUPTI, by way of torch's profiler.

_LOG_LEVEL, _SILENT = "KINETO_LOG_LEVEL", "6"
_SLEEP_KERNEL = "spin_kernel"
_MARGIN_SECONDS = 0.01  # the profiler drops what seems to lie outside its window, and the two clocks differ a little
_RESOLUTION_NS = 1000
_EVENTS_ADD_MS, _EVENTS_ADD_SHARE = 0.015, 0.1
"""At most, while CUPTI records."""
NO_RECORD = "CUPTI recorded nothing. Another tool, such as nsys, may hold it"


class Activity(NamedTuple):
    """A kernel, copy or fill on the GPU, or a call of CUDA's on the host. The `call` numbers the latter."""

    call: int
    name: str
    is_on_gpu: bool
    start_ns: int
    end_ns: int


def start_quietly(start: Callable[[], object]) -> None:
    is_set = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, _SILENT)  # else it logs each start and stop, and that there is no GPU
    try:
        with warnings.catch_warnings(action="ignore"):  # of schedules, which are not used here
            start()
    finally:
        if not is_set:
            del os.environ[_LOG_LEVEL]


@contextmanager
def recording(timeline: Timeline) -> Iterator[None]:
    """Afterwards the timeline has its spans, or its trouble."""
    # torch.profiler's own class would import torch's compiler, which takes over a second.
    profiler = torch.autograd.profiler.profile(use_cpu=False, use_device="cuda", use_kineto=True)
    with ExitStack() as stack:
        start_quietly(lambda: stack.enter_context(profiler))
        time.sleep(_MARGIN_SECONDS)
        yield
        time.sleep(_MARGIN_SECONDS)
    timeline.spans, timeline.trouble = read_spans(activities_of(profiler), timeline.by_events)


def activities_of(profiler: Any) -> list[Activity]:
    """From its raw events, since `function_events` takes seconds to build their tree."""
    return [
        Activity(each.correlation_id(), each.name(), each.device_type().name == "CUDA", each.start_ns(), each.end_ns())
        for each in profiler.kineto_results.events()
        if not each.is_user_annotation()
    ]


def read_spans(activities: Sequence[Activity], by_events: Sequence[float | None]) -> tuple[list[Span | None], str]:
    """One for each call that a stopwatch timed. Or else none, and why the record cannot be trusted."""
    ordered, ran = sorted(activities), {each.call for each in activities if each.is_on_gpu}
    sleeps = [at for at, each in enumerate(ordered) if each.is_on_gpu and _SLEEP_KERNEL in each.name]
    if len(sleeps) != 2 * len(by_events):
        return [], "CUPTI's record could not be matched with the calls" if ran else NO_RECORD
    spans, unseen = [], []
    for first, last, milliseconds in zip(sleeps[::2], sleeps[1::2], by_events, strict=True):
        sleep, end = ordered[first], ordered[last]
        own = [each for each in ordered[first:last] if sleep.call < each.call < end.call]
        # A call that captures a graph launches without running, and has waited for the host.
        if milliseconds is not None and any("LaunchKernel" in each.name and each.call not in ran for each in own):
            return [], "CUPTI dropped some kernels"
        work = sorted((each for each in own if each.is_on_gpu), key=lambda each: each.start_ns)
        spans.append(span := _span(work, sleep, end) if work else None)
        if milliseconds is not None:
            unseen.append(milliseconds * (1 - _EVENTS_ADD_SHARE) - (span.milliseconds if span else 0))
    # Each subject has every other call, so the larger half is looked at.
    if median(itertools.islice(sorted(unseen), len(unseen) // 2, None) if unseen else [0]) > _EVENTS_ADD_MS:
        return [], "CUPTI saw less work than events did"
    return spans, ""


def _span(work: Sequence[Activity], sleep: Activity, end: Activity) -> Span:
    """Work on a stream that did not wait has run during the sleep. It counts, and the rest of the sleep does not."""
    last = max(each.end_ns for each in work)
    early = max((each.end_ns for each in work if each.start_ns < sleep.end_ns), default=sleep.end_ns)
    idle = max(min(sleep.end_ns, last) - early, 0)
    launches = [(each.name, (each.end_ns - each.start_ns) / 1e6) for each in work]
    return Span((last - work[0].start_ns - idle) / 1e6, launches, last <= end.start_ns + _RESOLUTION_NS)
