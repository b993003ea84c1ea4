"""The sampling loop, against a device whose clock is scripted."""

from contextlib import nullcontext

import pytest

from kernellab.devices.base import Reading
from kernellab.measure import sampling


class ScriptedDevice:
    """A call takes the milliseconds that it returns."""

    def __init__(self):
        self.now = 0.0

    def steady(self):
        return nullcontext()

    def stopwatch(self):
        def time(call):
            milliseconds = call()
            self.now += milliseconds / 1000
            return Reading(milliseconds, milliseconds)

        return time


@pytest.fixture
def scripted(monkeypatch):
    device = ScriptedDevice()
    monkeypatch.setattr(sampling, "perf_counter", lambda: device.now)
    return device


def test_subjects_take_turns_and_each_call_is_prepared_anew(scripted):
    events = []

    def subject(name):
        def prepare():
            events.append(f"prepare {name}")
            return lambda: events.append(f"call {name}") or 10.0

        return prepare

    sampling.sample(scripted, [subject("a"), subject("b")], budget=0.19)
    assert events == ["prepare a", "call a", "prepare b", "call b"] * 10


def test_the_first_calls_are_not_counted(scripted):
    times = iter([9.0] * sampling.WARM_UP_ROUNDS + [1.0] * 1000)
    (samples,), _ = sampling.sample(scripted, [lambda: lambda: next(times)], budget=0.1)
    assert set(samples.milliseconds) == {1.0}


@pytest.mark.parametrize(
    ("milliseconds", "limit", "count"),
    [(0.001, 15, sampling.MAX_SAMPLES), (1000, 15, sampling.MIN_SAMPLES), (6000, 15, 2), (20000, 15, 1)],
)
def test_how_many_samples_are_taken(scripted, milliseconds, limit, count):
    (samples,), _ = sampling.sample(scripted, [lambda: lambda: milliseconds], budget=0.1, limit=limit)
    assert len(samples.milliseconds) == count
