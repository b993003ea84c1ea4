"""In a worker on the CPU: calling a kernel with its launches sampled, for its estimate and for faults at full size."""

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import host, lang
from ..analysis.cost.function import Recorder, Step, Untraceable
from ..analysis.estimate import explain
from ..cuda.backend import Observations
from ..cuda.gpus import DEFAULT_TARGET, Peaks, target_named
from ..cuda.sample import Sample, Sampling
from ..device.inputs import load_safetensors, make_inputs
from ..device.lazy import LARGE_WORKLOAD_BYTES, LazyTensors
from ..device.memory import allocate_outputs
from ..errors import Unsupported
from ..lang.base import Built
from ..lang.failures import is_out_of_memory, translate
from ..lang.python import compiles, reference_solution
from ..spec.estimate import LaunchEstimate
from ..spec.expressions import parse_expression
from ..spec.solution import Solution
from ..spec.trace import Status, scrubbed
from ..tensors import byte_range
from ..worker.harness import Harness
from ..worker.messages import Role, Stage
from .job import Attempt, Job, Sampled

_FAULTS = (Status.RUNTIME_ERROR, Status.COMPILE_ERROR)
_MADE_UP = "Some of its indices or sizes come from work that was not done here, so the estimate may be far off."


@dataclass
class _Call:
    seen: Observations = field(default_factory=Observations)
    sampling: Sampling = field(default_factory=Sampling)
    steps: list[Step] = field(default_factory=list)

    def launches(self, gpu: Peaks) -> list[LaunchEstimate]:
        return explain.merged(
            [*explain.of_launches(self.sampling.samples, gpu), *explain.of_operators(self.steps, gpu)]
        )

    def caveats(self, whose: str) -> Iterator[str]:
        if unknown := sorted({step.name for step in self.steps if step.work is None}):
            yield f"In {whose}, {', '.join(unknown)} counts only by its bytes: there is no formula for its FLOPs."
        if self.sampling.is_unreal:
            yield _MADE_UP


def estimate(harness: Harness, job: Job, was_run: bool) -> Sampled:
    """Of a job's one kernel. If the workload was not run, a fault that the sample proves is its verdict."""
    gpu, call = target_named(job.settings.target or DEFAULT_TARGET), _Call()
    baseline = job.baseline or reference_solution(job.definition)
    harness.device.aim_at(job.settings.target)
    try:
        _sample(harness, job, job.solution, Role.KERNEL, gpu, call)
        with harness.announcer.doing(Role.KERNELLAB, Stage.COMPILING):
            launches = call.launches(gpu)
        if not launches:
            raise Unsupported("It calls no kernel and no operator of torch's.")
    except Exception as error:
        fault = harness.fault(Unsupported(f"{str(error).capitalize()}.") if isinstance(error, Untraceable) else error)
        if fault.status == Status.COMPILE_ERROR and not translate(error):  # a sample only has a build's time limit
            fault = fault.model_copy(update={"status": Status.RUNTIME_ERROR})
        is_proven = fault.status in _FAULTS and fault.activity.role == Role.KERNEL and not call.sampling.is_unreal
        if is_proven and not was_run and not is_out_of_memory(error) and "can't allocate" not in fault.message:
            return Sampled(failure=Attempt.of_fault(fault))
        return job.no_estimate(was_run, fault)
    theirs, more = (launches, []) if baseline == job.solution else _of_baseline(harness, job, baseline, gpu)
    made = job.estimate(
        was_run,
        latency_ms=_time(launches),
        baseline_latency_ms=_time(theirs),
        limiter=_limiter(launches),
        baseline_limiter=_limiter(theirs),
        launches=launches,
        advice=explain.best_advice(launches, job.definition.count_bytes(job.workload.axes) / gpu.gb_per_s / 1e6),
        caveats=list(dict.fromkeys([*call.caveats(job.solution.name), *more])),
    )
    return Sampled(estimate=made, accesses=scrubbed(call.seen.accesses))


def sample_for_faults(harness: Harness, job: Job) -> None:
    """Raises what a job's one kernel raises."""
    call = _Call()
    harness.device.aim_at(job.settings.target)
    try:
        _sample(harness, job, job.solution, Role.KERNEL, target_named(job.settings.target or DEFAULT_TARGET), call)
    except Exception:
        if not call.sampling.is_unreal:
            raise


def _time(launches: list[LaunchEstimate]) -> float | None:
    return sum(launch.latency_ms for launch in launches) or None


def _limiter(launches: list[LaunchEstimate]) -> str | None:
    return max(launches, key=lambda launch: launch.latency_ms).limiter if launches else None


def _of_baseline(harness: Harness, job: Job, baseline: Solution, gpu: Peaks) -> tuple[list[LaunchEstimate], list[str]]:
    """And its caveats."""

    def once() -> tuple[list[LaunchEstimate], list[str]]:
        call, role = _Call(), Role.BASELINE if job.baseline else Role.REFERENCE
        name = baseline.name if job.baseline else "the reference"
        try:
            _sample(harness, job, baseline, role, gpu, call)
            return call.launches(gpu), list(call.caveats(name))
        except Exception as error:
            reason = f"{error}." if isinstance(error, Untraceable) else harness.fault(error).message.partition("\n")[0]
            return [], [f"There is no estimate for {name}: {reason[:1].lower()}{reason[1:]}"]

    key = baseline.to_json() + job.workload.to_json() + gpu.name
    return harness.load(Role.KERNELLAB, key, once)


def _sample(harness: Harness, job: Job, solution: Solution, role: Role, gpu: Peaks, call: _Call) -> None:
    if compiles(solution):
        raise Unsupported("The kernels that torch.compile would make are not known here.")
    definition, observer, axes = job.definition, harness.device.observer, job.workload.axes
    observer.fault, owner = None, f"sampled {solution.to_json()} {job.workload.dtypes} {job.workload.backward}"
    with observer.observing(call.seen), observer.only_sampling() as call.sampling:
        # A copy of its own, since code asks at its import how many multiprocessors there are.
        built = harness.load(role, owner, lambda: lang.build(solution, definition, harness.device))
        with harness.turn_of(role, owner, Stage.COMPILING):
            built = built.at(axes)
        lazy = LazyTensors(definition.count_bytes(axes) > LARGE_WORKLOAD_BYTES, lambda: bool(call.sampling.samples))
        lazy.on_step = functools.partial(_follow_made_up, call.sampling)
        try:
            with lazy, torch.no_grad():
                with harness.announcer.doing(Role.REFERENCE, Stage.LOADING):
                    arguments = _arguments(harness, job, built)
                # What it does only once, such as preparing weights or a workspace, is no part of a call.
                for _ in range(2 if _may_keep_state(solution) else 1):
                    unseen = Recorder(on_meta=False, allows_addresses=True).recording()
                    with harness.turn_of(role, owner, Stage.COMPILING), _choosing(call.sampling, gpu), unseen:
                        function = built.prepared(*arguments)
                    call.seen.accesses.clear()
                    call.sampling.samples.clear()
                    recorder = Recorder(on_meta=False, allows_addresses=True)
                    with (
                        harness.turn_of(role, owner, Stage.COMPILING),
                        _choosing(call.sampling, gpu),
                        recorder.recording(),
                    ):
                        function()
                        observer.raise_lasting_fault()
                call.steps = [step for step in recorder.steps if step.moved]
        finally:
            call.sampling.is_unreal |= lazy.has_read_made_up_value


def _may_keep_state(solution: Solution) -> bool:
    return any(
        re.search(r"\b(class|global|static|is None|not in|cache)\b|lru_cache", s.content) for s in solution.sources
    )


def _arguments(harness: Harness, job: Job, built: Built) -> list[Any]:
    definition, workload, place = job.definition, job.workload, harness.device.torch_device
    inputs, _ = make_inputs(definition, workload, place, load_safetensors(definition, workload), None, 0)
    for name, spec in definition.inputs.items():
        value, is_drawn = inputs[name], getattr(workload.inputs.get(name), "type", "random") == "random"
        if spec.range and is_drawn and isinstance(value, torch.Tensor) and not value.is_floating_point():
            # The last block, which is always sampled, gets the largest index.
            end = parse_expression(spec.range[1]).value(definition.resolve_axes(workload.axes))
            value.view(-1)[-1:].fill_(int(end) - 1)
    return [*inputs.values(), *(allocate_outputs(definition, workload.axes, place) if built.takes_outputs else [])]


def _follow_made_up(sampling: Sampling, given: list[torch.Tensor], made: list[torch.Tensor], is_skipped: bool) -> None:
    """Any floats are as good as others. Integers are not."""
    ranges = [byte_range(tensor) for tensor in given if tensor.layout == torch.strided and tensor.is_cpu]
    if is_skipped or any(start < end and begin < stop for begin, end in ranges for start, stop in sampling.made_up):
        sampling.made_up += [byte_range(tensor) for tensor in made if not tensor.is_floating_point()]


def _choosing(sampling: Sampling, gpu: Peaks) -> AbstractContextManager[Any]:
    if not host.has_triton():
        return nullcontext()
    from ..compat.triton import intercepting_autotuners

    return intercepting_autotuners(functools.partial(_with_best_configuration, sampling, gpu))


def _with_best_configuration(sampling: Sampling, gpu: Peaks, real: Any, tuner: Any, args: Any, kwargs: Any) -> Any:
    from ..compat.triton import DOES_NOT_FIT, candidates_of
    from .tuners import build_ahead, describe

    if len(candidates := candidates_of(tuner, args, kwargs)) < 2:
        return real(tuner, *args, **kwargs)
    build_ahead(tuner, candidates, args, kwargs)
    tried: list[tuple[float, list[Sample], Any]] = []
    for config in candidates:
        with _only(tuner, config), _apart(sampling) as own, suppress(*DOES_NOT_FIT):
            returned = real(tuner, *args, **kwargs)
            own = [replace(sample, configuration=describe(config)) for sample in own]
            tried.append((sum(launch.latency_ms for launch in explain.of_launches(own, gpu)), own, returned))
    if not tried:
        return real(tuner, *args, **kwargs)
    _, samples, returned = min(tried, key=lambda each: each[0])
    sampling.samples += samples
    return returned


@contextmanager
def _only(tuner: Any, config: Any) -> Iterator[None]:
    configs, tuner.configs = tuner.configs, [config]
    try:
        yield
    finally:
        tuner.configs = configs


@contextmanager
def _apart(sampling: Sampling) -> Iterator[list[Sample]]:
    before, made_up, sampling.samples = sampling.samples, len(sampling.made_up), []
    try:
        yield sampling.samples
    finally:
        sampling.samples = before
        sampling.is_unreal |= len(sampling.made_up) > made_up
