"""A Runner turns jobs into traces. The local one does so in a worker on this machine.

First comes the side that asks, then the functions that the worker runs for it.
"""

import functools
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from .. import hooks, lang
from ..analysis.roofline import ceilings_of
from ..cuda.backend import FAILED_BUILD, Observations
from ..errors import CompileError, KernelLabError, describe_bytes
from ..lang.failures import describe, refuses_training
from ..lang.python import reference_solution
from ..spec.definition import Definition
from ..spec.solution import Solution
from ..spec.trace import Ceiling, Cost, Finding, Outcome, Status, Trace
from ..spec.workload import Workload
from ..worker import Worker
from ..worker.interrupts import running
from ..worker.messages import Activity, Machine, Role, Stage, WorkerError
from .emulated import EmulatedCheck
from .job import Attempt, Job, Sampled, trace_of
from .results import Failure, load_failure, save_failure

if TYPE_CHECKING:
    from ..worker.harness import Harness
    from .correctness import CorrectnessCheck

# The inputs, the copy that a call gets, the next round's, and the outputs of kernel, baseline and reference.
_COPIES_IN_MEMORY = 4
_NOT_TINY_BYTES, _LARGE_BYTES = 4096, 16 << 20
_LEAST_BLOCK = 16
# What a kernel leaks is given back this often.
_MOST_JOBS_OF_A_PROCESS = 50

_listener: ContextVar[tuple[Callable[[str], None], bool]] = ContextVar("listener", default=(lambda _: None, False))


@contextmanager
def telling(tell: Callable[[str], None], verdicts_first: bool = False) -> Iterator[None]:
    """In here, `tell` gets what is done between traces. With `verdicts_first`, estimates are left for the end."""
    token = _listener.set((tell, verdicts_first))
    try:
        yield
    finally:
        _listener.reset(token)


def tell(words: str) -> None:
    _listener.get()[0](words)


class Runner(Protocol):
    def machines(self, device: str | None) -> list[Machine]:
        """Each kind on which a job that asks for `device` may run. Raises if there is none."""

    def groups(self, solutions: Sequence[Solution]) -> list[list[Solution]]:
        """Those that should share their jobs."""

    def run(self, jobs: Iterable[Job]) -> Generator[tuple[Job, Trace], None, None]:
        """A trace for each kernel of each job, with the job as it was given, in any order.

        `jobs` is lazy, and only a bounded number are taken ahead. Whatever a kernel or a reference does is a verdict:
        an error is raised only when the run cannot go on. Closing the generator ends what is still running.
        """

    def failure(self, job: Job) -> Failure:
        """Check a job's one kernel again, for the tensors on which it is wrong."""

    def notes(self) -> list[str]:
        """On where the jobs have run."""

    def close(self) -> None: ...


def open_runner(on: Any, alike: bool = False) -> Runner:
    """This machine, or the cluster that `on` names. With `alike`, all jobs run on one kind of hardware."""
    runner: Runner = LocalRunner() if on is None else hooks.ClusterRunner.connect(on, alike)
    return runner


class LocalRunner:
    """Runs one job at a time. Jobs in a row share a worker if they differ in nothing but their workload."""

    def __init__(self) -> None:
        self._unused: Worker | None = None
        self._series: _Series | None = None

    def machines(self, device: str | None) -> list[Machine]:
        self._unused = self._take_worker(device)
        return [self._unused.machine]

    def groups(self, solutions: Sequence[Solution]) -> list[list[Solution]]:
        """Together they need one worker, one check of the baseline and one count of the cost."""
        return [list(solutions)]

    def run(self, jobs: Iterable[Job]) -> Generator[tuple[Job, Trace], None, None]:
        for job in jobs:
            yield from ((job, trace) for trace in self._series_for(job).traces(job))

    def sample(self, job: Job, was_run: bool) -> Sampled:
        return (self._series or self._series_for(job)).sample(job.for_worker(), was_run)

    def failure(self, job: Job) -> Failure:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "failure.safetensors")
            return load_failure(path, self.save_failure(job, path))

    def save_failure(self, job: Job, path: str) -> str:
        """Returns the verdict's message."""
        again = self._series_for(job).attempt(job.only(job.solution).for_worker(), path).outcome
        if again.status != Status.INCORRECT_NUMERICAL:
            raise KernelLabError(
                f"Run again with the same seed, {job.solution.name} is {again.status}. {again.message}"
            )
        return again.message

    def notes(self) -> list[str]:
        return []

    def close(self) -> None:
        for held in filter(None, [self._unused, self._series]):
            held.close()
        self._unused = self._series = None

    def _take_worker(self, device: str | None) -> Worker:
        if (worker := self._unused) and worker.device == device:
            self._unused = None
            return worker
        self.close()
        return Worker(device)

    def _series_for(self, job: Job) -> "_Series":
        if self._series is None or self._series.shared != _shared_part(job):
            worker = self._take_worker(job.settings.device)
            self.close()
            self._series = _Series(worker, job)
        return self._series


class _Series:
    """The jobs of some kernels on the workloads of one problem, and what has been learnt of those kernels so far."""

    def __init__(self, worker: Worker, first: Job) -> None:
        self.worker, self.shared, self._count = worker, _shared_part(first), 0
        self._unloadable: dict[str, Attempt] = {}
        self._probed: set[str] = set()
        environment, self._on_cpu = worker.machine.environment, worker
        self._emulated: EmulatedCheck | None = None
        if environment.device != "cpu":
            self._on_cpu = Worker(
                "cpu", build_timeout=first.settings.build_timeout, modules=first.modules, leave_spare=True
            )
            self._emulated = EmulatedCheck(self._on_cpu, environment.hardware)
        worker.timeout, worker.build_timeout = first.settings.timeout, first.settings.build_timeout
        worker.add_modules(first.modules)

    def traces(self, job: Job) -> Iterator[Trace]:
        self._count += 1
        if self._count % _MOST_JOBS_OF_A_PROCESS == 0:
            self.close()
        here, baseline, counted = job.for_worker(), job.baseline, None
        # The baseline is checked first, as a speed-up over a wrong kernel would mean nothing.
        own = self._judge(here.only(baseline, baseline)) if baseline else None
        for solution in job.solutions:
            if own and solution == baseline:
                attempt = own
            else:
                attempt = self._against_baseline(here.only(solution, baseline), own)
            if attempt.outcome.performance:
                counted = counted or count(self.worker, here.only(solution), allocates=True)
                attempt.cost, attempt.ceiling = counted
                self._add_estimate(here.timed_as(solution, attempt.outcome), attempt)
            if attempt.passed and job.settings.counters:
                self._add_counters(here.only(solution), attempt)
            trace = trace_of(job.only(solution), self.worker.machine.environment, attempt)
            if attempt.passed and job.full_size:
                yield from self._with_samples(job.timed_as(solution, attempt.outcome), trace)
            else:
                yield trace

    def _with_samples(self, job: Job, trace: Trace) -> Iterator[Trace]:
        estimates = []
        for workload in job.full_size or ():
            larger = job.model_copy(update={"workload": workload})
            found = self.sample(larger.for_worker(), was_run=False)
            if found.failure:
                yield trace_of(larger, self.worker.machine.environment, found.failure)
                break
            if found.estimate and not job.settings.check_only:
                estimates.append(found.estimate)
        yield trace.model_copy(update={"sampled": estimates or None})

    def _add_counters(self, job: Job, attempt: Attempt) -> None:
        try:
            with running(lambda: f"ncu on {job.describe()}"):
                attempt.counters = self.worker.call(hooks.counters.measure, job)
        except WorkerError as error:
            attempt.outcome.notes.append(f"There are no counters. {error.fault.message}")

    def _add_estimate(self, job: Job, attempt: Attempt) -> None:
        if job.is_sampled_beside(self.worker.machine.environment.device) and not _listener.get()[1]:
            found = self.sample(job, was_run=True)
            attempt.estimate = found.estimate
            attempt.outcome.accesses.extend([] if attempt.outcome.accesses else found.accesses)

    def sample(self, job: Job, was_run: bool) -> Sampled:
        """In a call of its own, so that a crash there costs only the estimate."""
        try:
            with running(lambda: f"the estimate of {job.describe()}"):
                return self._on_cpu.call(sample, job, was_run)
        except WorkerError as error:
            return job.no_estimate(was_run, error.fault)

    def close(self) -> None:
        self.worker.close()
        self._on_cpu.close()

    def attempt(self, job: Job, save_failure_to: str | None = None) -> Attempt:
        try:
            with running(lambda: self._doing(job)):
                attempt = self.worker.call(evaluate, job, job.solution.name in self._probed, save_failure_to)
        except WorkerError as error:
            attempt = Attempt.of_fault(error.fault)
        attempt.printed = self.worker.printed
        if attempt.is_tuned:
            attempt = self._with_other_configurations(job, attempt, save_failure_to)
        if self._emulated and attempt.has_launched and job.settings.rules == "strict":
            attempt = self._emulated.after(job, attempt)
        return self._with_gradients(job, attempt, save_failure_to) if attempt.may_have_backward else attempt

    def _with_gradients(self, job: Job, forward: Attempt, save_failure_to: str | None) -> Attempt:
        try:
            with running(lambda: self._doing(job)):
                if not self.worker.call(brings_backward, job):
                    return forward
            backward = self.attempt(job.backward(), save_failure_to)
        except WorkerError as error:
            backward = Attempt.of_fault(error.fault)
        if backward.passed:
            forward.outcome.findings[:] = [one for one in forward.outcome.findings if one.kind != "no kernel"]
            forward.outcome.findings.extend(
                one for one in backward.outcome.findings if one not in forward.outcome.findings
            )
            forward.outcome.notes.append(f"The gradients of {job.solution.name} are right too.")
        elif backward.outcome.status == Status.INVALID_REFERENCE or refuses_training(backward.outcome.message):
            reason = backward.outcome.message.partition("\n")[0]
            forward.outcome.notes.append(f"The gradients of {job.solution.name} were not checked. {reason}")
        else:
            message = f"Its forward pass is right, and its backward pass is not.\n{backward.outcome.message}"
            return backward.model_copy(update={"outcome": backward.outcome.model_copy(update={"message": message})})
        return forward

    def _with_other_configurations(self, job: Job, first: Attempt, save_failure_to: str | None) -> Attempt:
        so_far = f"{job.describe()} is right with the configuration that was chosen."
        tell(so_far)
        self.worker.on_step = lambda step: tell(
            f"{so_far} Checking it {step[:1].lower()}{step[1:-1]}…" if step else so_far
        )
        try:
            with running(lambda: self._doing(job)):
                others = self.worker.call(evaluate_configurations, job, save_failure_to)
        except WorkerError as error:
            others = Attempt.of_fault(error.fault)
        finally:
            self.worker.on_step = lambda _: None
        if not others.passed:
            others.printed = self.worker.printed
            return others
        first.outcome.notes.extend(others.outcome.notes)
        return first

    def _against_baseline(self, job: Job, baselines_own: Attempt | None) -> Attempt:
        """Where the baseline fails, now or earlier, the reference takes its place."""
        failure = baselines_own
        if failure is None or failure.passed:
            failure = self._judge(job)
            if not (failure.failed_in and failure.failed_in.role == Role.BASELINE):
                return failure
        attempt, reason = self._judge(job.only(job.solution)), failure.outcome.message.partition("\n")[0]
        if job.baseline and attempt.passed:
            attempt.outcome.notes.append(
                f"The baseline {job.baseline.name} did not pass, so the speed-up is over the reference. "
                f"{failure.outcome.status}: {reason}"
            )
        return attempt

    def _judge(self, job: Job) -> Attempt:
        name = job.solution.name
        if reason := too_large(job.definition, job.workload, self.worker.machine):
            return Attempt.not_made(Status.UNSUPPORTED, f"{job.definition.name} {job.workload.describe()}: {reason}")
        attempt = self._unloadable.get(name) or self.attempt(job)
        if attempt.failed_in == Activity(Role.KERNEL, Stage.LOADING):
            self._unloadable[name] = attempt
        if attempt.passed and job.settings.rules == "strict" and name not in self._probed:
            attempt.outcome.findings.extend(self._probe(job))
        return attempt

    def _probe(self, job: Job) -> list[Finding]:
        """The rounds that only warn get a call of their own, so that a crash in them is a warning too."""
        try:
            with running(lambda: self._doing(job)):
                findings = self.worker.call(probe, job)
        except WorkerError as error:
            finding = Finding(kind="extreme inputs", message=error.fault.message)
            findings = [finding] if error.fault.activity.role == Role.KERNEL else []
        # Once a kernel has been tried on a workload that is not tiny, more would tell nothing new.
        if findings or job.definition.count_bytes(job.workload.axes) >= _NOT_TINY_BYTES:
            self._probed.add(job.solution.name)
        return findings

    def _doing(self, job: Job) -> str:
        role = self.worker.role
        return f"{role} for {job.describe()}" if role in (Role.REFERENCE, Role.BASELINE) else job.describe()


def count(worker: Worker, job: Job, allocates: bool) -> tuple[Cost, Ceiling | None]:
    """In a call of its own, so that a crash there costs only these figures."""
    try:
        return worker.call(count_cost, job, allocates)
    except WorkerError as error:
        return uncounted(job, error.fault.message.partition("\n")[0].rstrip(".")), None


def too_large(definition: Definition, workload: Workload, machine: Machine) -> str:
    """Why a workload cannot run there, if it does not fit."""
    size, free = definition.for_workload(workload).count_bytes(workload.axes), machine.available_memory
    if size * _COPIES_IN_MEMORY <= free:
        return ""
    return (
        f"too large for memory. Its tensors are {describe_bytes(size)}, "
        f"checking them takes about {describe_bytes(size * _COPIES_IN_MEMORY)}, "
        f"and {machine.environment.device} has {describe_bytes(free)} free. Try smaller axes."
    )


def _shared_part(job: Job) -> list[object]:
    return [value for name, value in job if name not in ("workload", "input_files", "full_size")]


# In the worker. A process without torch has to name these functions too, so they import what needs it inside.


def evaluate(harness: "Harness", job: Job, is_probed: bool, save_failure_to: str | None) -> Attempt:
    """Check a job's one kernel and, if it is right, time it. `is_probed` if it has passed on extreme inputs."""
    from . import extremes, layouts, remembered
    from .subject import open_subject
    from .timing import PairedTiming

    def check_and_time(check: "CorrectnessCheck", subjects: ExitStack) -> dict[str, Any]:
        baseline = None if job.baseline else check.reference
        if job.baseline and job.baseline != job.solution:
            baseline = subjects.enter_context(open_subject(harness, job, job.baseline, Role.BASELINE))
        with harness.device.observer.observing(check.seen):
            check.run()
            remembered.require_computed(check)
            with check.sparing():
                layouts.require_right(check)
            is_costly = check.is_slow or job.definition.count_bytes(job.workload.axes) > _LARGE_BYTES
            if check.is_strict and not (is_costly and is_probed):
                with check.sparing():
                    extremes.require_right(check, is_costly)
        performance = None if job.settings.check_only else PairedTiming(check, baseline).run()
        notes = list(performance.cautions) if performance else []
        check.require_same_distribution()
        check.seen.has_launched |= any(".replay(" in source.content for source in job.solution.sources)  # unseen
        check.findings += _idleness(job, check.seen)
        return {"performance": performance, "notes": notes, "whole_block": _whole_block(job, check.seen)}

    attempt = _attempt(harness, job, check_and_time, save_failure_to)
    attempt.may_have_backward = attempt.passed and may_have_backward(job)
    return attempt


def may_have_backward(job: Job) -> bool:
    from .. import tensors

    is_wanted = job.checks_gradients and job.settings.rules == "strict" and not job.definition.forward
    return is_wanted and job.definition.has_gradients and tensors.may_have_backward(job.solution.to_json())


def brings_backward(harness: "Harness", job: Job) -> bool:
    return bool(hooks.gradients.brings_backward(harness, job))


def evaluate_configurations(harness: "Harness", job: Job, save_failure_to: str | None) -> Attempt:
    from . import autotune

    def check_each(check: "CorrectnessCheck", _: ExitStack) -> dict[str, Any]:
        with harness.device.observer.observing(check.seen):
            return {"notes": autotune.require_right(check)}

    return _attempt(harness, job, check_each, save_failure_to)


def probe(harness: "Harness", job: Job) -> list[Finding]:
    from . import extremes
    from .correctness import open_check

    try:
        with (
            harness.device.observer.observing(Observations()),
            harness.device.observer.unchecked(),
            ExitStack() as subjects,
        ):
            return extremes.warnings(open_check(harness, job, subjects, Observations()))
    finally:
        harness.release_memory()


def count_cost(harness: "Harness", job: Job, allocates: bool) -> tuple[Cost, Ceiling | None]:
    """With `allocates`, on the inputs of the first round, and with this machine's ceiling. Else on shapes alone."""
    from ..analysis.cost.function import Untraceable, fake_inputs, function_cost
    from ..device.inputs import load_safetensors, make_inputs
    from .subject import open_subject

    definition, workload, device = job.definition, job.workload, harness.device
    with (
        device.observer.observing(Observations()),
        open_subject(harness, job, reference_solution(definition), Role.REFERENCE) as reference,
    ):
        try:
            # Watching slows the reference down, which is not for `--timeout` to judge.
            with harness.turn_of(Role.REFERENCE, reference.owner, Stage.LOADING):
                if allocates:
                    stored, generator = load_safetensors(definition, workload), reference.input_generator
                    values, _ = make_inputs(definition, workload, device.torch_device, stored, generator, job.seed)
                arguments = list(values.values()) if allocates else fake_inputs(definition, workload)
                cost = function_cost(reference.built.function, arguments, bool(definition.outputs))
                values, arguments = {}, []
        except Untraceable as reason:
            cost = uncounted(job, f"the reference cannot be traced, as {reason}")
        except Exception as error:
            cost = uncounted(job, f"tracing the reference failed: {describe(error).splitlines()[0]:.200}")
    is_one_device = allocates and job.settings.ranks == "turns"
    return cost, ceilings_of(device).over(cost, job.settings.cache or device.default_cache) if is_one_device else None


def uncounted(job: Job, reason: str) -> Cost:
    """Whatever the reference does, its outputs have to be written."""
    outputs = job.definition.model_copy(update={"inputs": {}}).count_bytes(job.workload.axes)
    return Cost(bytes=outputs, unknown=reason, is_traced=False)


def sample(harness: "Harness", job: Job, was_run: bool) -> Sampled:
    from .estimate import estimate

    try:
        return estimate(harness, job, was_run)
    finally:
        harness.device.release_memory()


def load(harness: "Harness", solution: Solution, definition: Definition) -> None:
    """Only run a solution's top-level code."""
    harness.load(Role.KERNEL, solution.to_json(), functools.partial(lang.build, solution, definition, harness.device))


_Work = Callable[["CorrectnessCheck", ExitStack], dict[str, Any]]
"""Checks a kernel, and gives further fields of its Outcome. It may open more subjects."""


def _attempt(harness: "Harness", job: Job, work: _Work, save_failure_to: str | None) -> Attempt:
    from .correctness import open_check

    seen, harness.device.observer.fault = Observations(), None
    try:
        with harness.device.observer.observing(Observations()), ExitStack() as subjects:  # a baseline's are dropped
            return _judged(open_check(harness, job, subjects, seen), subjects, work, save_failure_to)
    except BaseException as error:  # what the checker saw before it may be the cause
        findings = [one for one in seen.findings if one.kind != FAILED_BUILD or not isinstance(error, CompileError)]
        return Attempt.of_fault(harness.fault(error), findings=findings, accesses=seen.accesses)
    finally:
        harness.release_memory()


def _judged(check: "CorrectnessCheck", subjects: ExitStack, work: _Work, save_failure_to: str | None) -> Attempt:
    from .correctness import Failed

    def outcome(status: Status, findings: list[Finding], **fields: Any) -> Outcome:
        every, sources = [*check.seen.findings, *findings], check.rounds.sources
        return Outcome(status=status, findings=every, accesses=check.seen.accesses, input_sources=sources, **fields)

    try:
        fields = work(check, subjects)
    except Failed as failed:
        verdict, answer = failed.verdict, failed.answer
        if save_failure_to:
            expected = {name: {**answer.inputs, **verdict.expected}[name] for name in verdict.got}
            save_failure(save_failure_to, answer.inputs, verdict.got, expected)
        figures = {name: getattr(verdict, name) for name in ("message", "correctness", "mismatches", "tolerances")}
        return Attempt(outcome=outcome(verdict.status, [], **figures), wrong_parts=failed.parts)
    fields |= {"correctness": check.correctness, "tolerances": list(check.tolerances.values())}
    passed = outcome(Status.PASSED, check.findings, traffic=check.traffic(), **fields)
    is_tuned = bool(check.tuners and check.tuners.listed())
    return Attempt(outcome=passed, is_tuned=is_tuned, has_launched=check.seen.has_launched)


def _whole_block(job: Job, seen: Observations) -> int | None:
    sizes = [job.workload.axes[axis] for axis in job.definition.var_axes]
    blocks = [block for block in seen.blocks if block >= _LEAST_BLOCK]
    dividing = [max((block for block in blocks if size % block == 0), default=0) for size in sizes]
    return min(dividing, default=0) or None


def _idleness(job: Job, seen: Observations) -> list[Finding]:
    named = filter(None, map(lang.BY_NAME.get, job.solution.spec.languages))
    claimed = [language.title for language in named if language.must_launch]
    if not claimed or job.definition.forward or seen.has_launched or 0 in job.workload.axes.values():
        return []
    message = f"This {claimed[0]} solution launched no kernel of its own. Does it fall back to PyTorch here?"
    return [Finding(kind="no kernel", message=message)]
