"""Why a time is less sure than it looks, and what to do about it."""

import statistics
from collections.abc import Iterator

from .intervals import median_interval, overlap, relative_width
from .sampling import MIN_SAMPLES, Samples

NOISY, DRIFTING = 0.05, 0.1


def cautions(name: str, samples: Samples, overhead_ms: float) -> Iterator[str]:
    """`overhead_ms` is about what it costs the device to do nothing."""
    times = samples.milliseconds
    if samples.includes_host_time:
        yield f"{name} waits for the GPU or is slow to launch, so its time includes time spent on the host."
    if len(times) < MIN_SAMPLES:
        yield f"{name} has too few samples for an interval. Raise --samples, or for a slow kernel --timeout."
    elif direction := _drift(times):
        advice = "Raise --warmup." if direction == "faster" else "The machine may be heating up, or getting busy."
        yield f"{name} got {direction} while it was timed. {advice}"
    elif relative_width(times) > NOISY:
        yield "The times are noisy. Close other programs, or raise --budget or --samples."
    if samples.median < 2 * overhead_ms:
        yield f"The time of {name} is mostly the overhead of a launch. Use a larger workload."


def _drift(times: list[float]) -> str | None:
    early, late = times[: len(times) // 3], times[-(len(times) // 3) :]
    intervals = median_interval(early), median_interval(late)
    if intervals[0] is None or intervals[1] is None or overlap(intervals[0], intervals[1]):
        return None
    before, after = statistics.median(early), statistics.median(late)
    return "slower" if after > before * (1 + DRIFTING) else "faster" if before > after * (1 + DRIFTING) else None
