"""Timing several callables in turn, so that the machine's drift falls on all alike."""

import gc
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from ..devices.base import Device

WARM_UP_ROUNDS = 3
MIN_SAMPLES, MAX_SAMPLES = 5, 200
# Room for the readings that a stopwatch discards while it adjusts itself.
MAX_ROUNDS = WARM_UP_ROUNDS + MAX_SAMPLES + 16

HOST_TIME_NOTE = "{name} waits for the GPU or is slow to launch, so its time includes time spent on the host."

Prepare = Callable[[], Callable[[], Any]]
"""Sets up fresh arguments, and returns the call to time."""


@dataclass
class Samples:
    milliseconds: list[float] = field(default_factory=list)
    includes_host_time: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.milliseconds)


def sample(
    device: Device, subjects: Sequence[Prepare], budget: float, limit: float = math.inf
) -> tuple[list[Samples], Any]:
    """Each subject's samples, and what the last call of the last subject returned.

    Sampling lasts about `budget` seconds, or as long as MIN_SAMPLES take. It settles for fewer to stay within `limit`.
    """
    stopwatches = [device.stopwatch() for _ in subjects]
    taken = [Samples() for _ in subjects]
    with device.steady(), _no_collections():
        began, result = perf_counter(), None
        for round_ in range(MAX_ROUNDS):
            for prepare, stopwatch, samples in zip(subjects, stopwatches, taken, strict=True):
                result = None  # two results at once would raise the peak of memory
                milliseconds, result, includes_host_time = stopwatch(prepare())
                # A slow call has been warmed up enough by the one before sampling.
                warming_up = round_ < WARM_UP_ROUNDS and perf_counter() - began < budget
                if milliseconds is not None and not warming_up:
                    samples.milliseconds.append(milliseconds)
                    samples.includes_host_time |= includes_host_time
            elapsed = perf_counter() - began
            out_of_time = elapsed * (round_ + 2) / (round_ + 1) > limit
            wanted = 1 if out_of_time else MIN_SAMPLES if elapsed >= budget else MAX_SAMPLES
            if all(len(samples.milliseconds) >= wanted for samples in taken):
                break
    return taken, result


@contextmanager
def _no_collections() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
