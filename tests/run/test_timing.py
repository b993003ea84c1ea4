"""The sampling loop and its statistics, against a device whose clock is scripted."""

import itertools
import math
import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import kernellab as kl
from kernellab.device.base import Reading
from kernellab.errors import BadInput
from kernellab.run import timing as sampling
from kernellab.run.intervals import Speedup, median_interval
from kernellab.run.timing import Samples, Subjects, cautions, sample
from kernellab.spec.settings import Settings


class ScriptedDevice:
    """A call takes the milliseconds that it returns."""

    default_cache, timer, timeline = "cold", "script", nullcontext

    def __init__(self):
        self.now, self.caches = 0.0, []

    def steady(self):
        return nullcontext()

    def stopwatch(self, cache):
        self.caches.append(cache)

        def time(call):
            milliseconds = call()
            self.now += milliseconds / 1000
            return Reading(milliseconds, milliseconds)

        return time


class Script(Subjects):
    def __init__(self, *times):
        self.count, self.events = len(times), []
        self._times = [itertools.repeat(each) if isinstance(each, int | float) else each for each in times]

    def begin_round(self, is_last):
        self.events.append("last" if is_last else "round")

    def prepare(self, subject):
        self.events.append(subject)
        return lambda: next(self._times[subject])


def noisy(milliseconds, spread, seed=0):
    chance = random.Random(seed)
    return (milliseconds * chance.lognormvariate(0, spread) for _ in itertools.count())


@pytest.fixture
def scripted(monkeypatch):
    device = ScriptedDevice()
    monkeypatch.setattr(sampling, "perf_counter", lambda: device.now)
    return device


def test_each_round_calls_each_subject_and_each_goes_first_equally_often(scripted):
    sample(scripted, script := Script(1, 1), Settings(samples=40, warmup=0))
    marks, firsts, seconds = (script.events[at::3] for at in range(3))
    assert marks == ["round"] * 39 + ["last"]
    assert firsts.count(0) == 20 and seconds == [1 - each for each in firsts]


def test_the_first_calls_are_not_counted(scripted):
    (samples,) = sample(scripted, Script(itertools.chain([5.0] * 3, itertools.repeat(1.0))), Settings())
    assert set(samples.milliseconds) == {1.0}


def test_counts_and_the_cache_can_be_fixed(scripted):
    (samples,) = sample(scripted, Script(itertools.count(1)), Settings(budget=0, samples=3, warmup=2, cache="warm"))
    sample(scripted, Script(1), Settings())
    assert samples.milliseconds == [3, 4, 5] and scripted.caches == ["warm", "cold"]


@pytest.mark.parametrize(
    ("times", "count"),
    [(0.01, sampling.MIN_TO_STOP_EARLY), (noisy(0.01, 0.5), sampling.MAX_SAMPLES), (1000, 6), (6000, 2)],
    ids=["steady", "noisy", "slow", "very slow"],
)
def test_how_many_samples_are_taken(scripted, times, count):
    (samples,) = sample(scripted, Script(times), Settings(), limit=15)
    assert len(samples.milliseconds) == count


def test_sampling_goes_on_until_the_interval_is_tight_or_the_budget_ends(scripted):
    (samples,) = sample(scripted, Script(noisy(0.1, 0.03)), Settings(budget=1))
    low, high = median_interval(samples.milliseconds)
    assert 50 < len(samples.milliseconds) < 500 and high - low < 0.0011
    scripted.now = 0
    sample(scripted, Script(noisy(2, 0.3)), Settings(budget=0.5))
    assert 0.5 < scripted.now < 0.51


def test_intervals_are_those_of_the_binomial_tables():
    assert median_interval(range(1, 6)) is None
    assert [median_interval(range(1, n + 1)) for n in (6, 10, 20, 100)] == [(1, 6), (2, 9), (6, 15), (40, 61)]


@pytest.mark.parametrize(("slowdown", "least", "most"), [(1.0, 0, 10), (1.1, 190, 200)])
def test_ties_and_differences_on_a_machine_that_drifts(scripted, slowdown, least, most, monkeypatch):
    orders = random.Random(0)
    monkeypatch.setattr(sampling, "random", SimpleNamespace(Random=lambda: orders))

    def on_the_machine(times):
        return (each * (1.5 + math.sin(scripted.now * 40)) for each in times)

    different = 0
    for seed in range(200):
        script = Script(on_the_machine(noisy(1, 0.08, seed)), on_the_machine(noisy(slowdown, 0.08, seed + 500)))
        baseline, kernel = sample(scripted, script, Settings())
        different += not Speedup.of(baseline.milliseconds, kernel.milliseconds).is_tie
    assert least <= different <= most


@pytest.mark.parametrize(
    ("times", "said"),
    [
        ([1.0] * 30, []),
        ([1.0, 2.0, 3.0] * 10, ["noisy"]),
        ([2 - i / 30 for i in range(30)], ["got faster while it was timed. Raise --warmup"]),
        ([1 + i / 30 for i in range(30)], ["got slower"]),
        ([0.004] * 30, ["overhead of a launch"]),
        ([1.0] * 3, ["too few samples"]),
    ],
)
def test_an_unsteady_run_says_why(times, said):
    notes = list(cautions("k", Samples(times), overhead_ms=0.003))
    assert len(notes) == len(said) and all(part in note for part, note in zip(said, notes, strict=True))


@pytest.mark.parametrize(
    "bad", [{"budget": -1}, {"budget": math.nan}, {"samples": 0}, {"warmup": 1.5}, {"cache": "hot"}]
)
def test_a_bad_setting_is_bad_input(bad):
    with pytest.raises(BadInput, match=next(iter(bad))):
        Settings.of(bad)


def test_a_subject_can_insist_on_going_first(scripted):
    script = Script(1, 1)
    script.goes_first = 1
    sample(scripted, script, Settings(samples=10, warmup=0))
    assert set(script.events[1::3]) == {1}


CONVOLUTION = """
def run(x: "float32[1, 1, N]") -> "float32[1, 1, N]":
    print("reference", torch.backends.cudnn.allow_tf32)
    return {}
"""


@pytest.mark.parametrize(
    ("body", "first_line", "timed_with_tf32"),
    [
        ("torch.conv1d(x, x.new_ones(1, 1, 1))", "", {"reference", "kernel"}),
        ("torch.conv1d(x, x.new_ones(1, 1, 1))", "torch.backends.cudnn.allow_tf32 = False", {"reference"}),
        ("torch.conv1d(x, x.new_ones(1, 1, 1))", "graph = torch.cuda.CUDAGraph()", set()),
        ("x * 1", "", set()),
    ],
)
def test_convolutions_are_checked_exactly_and_timed_with_torchs_defaults(device, body, first_line, timed_with_tf32):
    source = CONVOLUTION.format(body)
    convolves = kl.kernel(first_line + source.replace("reference", "kernel"), kl.definition(source, "N=8"))
    for check_only, expected in ((True, set()), (False, timed_with_tf32)):
        (trace,) = kl.bench(convolves, device=device, check_only=check_only, samples=2).traces
        lines = trace.evaluation.log.splitlines()
        assert trace.passed and {line.split()[0] for line in lines if line.endswith("True")} == expected
