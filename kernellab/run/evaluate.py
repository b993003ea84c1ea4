"""Build, check, time: one solution on one workload."""

import functools
import gc
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from .. import languages
from ..check.judge import Judge, Verdict
from ..cxx.observations import Observations, collecting
from ..devices.base import Device
from ..errors import CompileError, Unsupported
from ..languages.built import Built
from ..languages.failures import describe, is_out_of_memory, translate
from ..languages.python import reference_solution
from ..measure.sampling import HOST_TIME_NOTE, MAX_ROUNDS, Samples, sample
from ..spec.constraints import check_constraints
from ..spec.solution import Solution
from ..spec.trace import Evaluation, Performance, Status
from ..spec.workload import Workload
from ..tensors.inputs import load_safetensors, make_inputs
from ..tensors.outputs import empty_outputs
from ..tensors.pool import ShiftingMemoryPoolAllocator
from .activity import Activity, Announcer, Party, Stage
from .compile_clock import announce_torch_builds, announce_triton_builds
from .log import LATER_CALLS
from .messages import Job, Load, Outcome, Task
from .verdicts import evaluation, status_of_failure

TIMING_BUDGET = 0.1
"""Seconds for each kernel on each workload."""
_CALLS = 2 * MAX_ROUNDS + 4
_IGNORED_RETURN = (
    "The tensor that run returned was ignored: its parameters after the inputs, having no defaults, are the outputs."
)

_Called = tuple[Any, list[Any] | None, list[Any]]
"""What a call returned, the outputs that it was passed if any, and the inputs as it left them."""


class _Arguments:
    """Fresh memory for the calls on one workload."""

    def __init__(self, inputs: list[Any], outputs: list[torch.Tensor]) -> None:
        self._inputs = ShiftingMemoryPoolAllocator(inputs, [], _CALLS)
        self._outputs = ShiftingMemoryPoolAllocator([], outputs, _CALLS)

    def inputs(self) -> list[Any]:
        return self._inputs.get_unique_args()

    def call(self, built: Built) -> Callable[[], _Called]:
        """A call with all set up."""
        function, inputs = built.function, self.inputs()
        passed = self._outputs.get_unique_args() if built.takes_outputs else None
        arguments = (*inputs, *(passed or ()))
        return lambda: (function(*arguments), passed, inputs)


def _judged(judge: Judge, called: _Called) -> Verdict:
    returned, passed, inputs = called
    verdict = judge.verdict(returned if passed is None else passed, inputs)
    ignored = passed and isinstance(returned, torch.Tensor) and not any(returned is output for output in passed)
    if verdict.status != Status.PASSED and ignored:
        return replace(verdict, message=f"{verdict.message}\n{_IGNORED_RETURN}")
    return verdict


class Evaluator:
    def __init__(self, job: Job, device: Device, announcer: Announcer, output: int) -> None:
        self._job, self._device, self._announcer, self._output = job, device, announcer, output
        self._definition = job.definition
        self._reference = reference_solution(job.definition)
        self._loaded: dict[str, Built] = {}
        self._observed = Observations()
        self.environment = device.environment()
        announce_triton_builds(announcer)

    def answer(self, request: Load | Task) -> Outcome:
        self._observed = Observations()
        try:
            if isinstance(request, Load):
                self._load(request.solution, Party.KERNEL)
                return Outcome(evaluation=evaluation(Status.PASSED, self.environment))
            with collecting(Observations()):  # what is seen in a baseline is not the kernel's
                outcome = Outcome(evaluation=self._evaluate(request))
        except BaseException as error:  # a kernel may call exit()
            outcome = self._failure(error)
        self._announcer.announce(Activity(Party.KERNELLAB))
        observed = {"findings": self._observed.findings, "accesses": self._observed.accesses}
        outcome.evaluation = outcome.evaluation.model_copy(update=observed)
        if not outcome.worker_is_harmed:
            gc.collect()
            self._device.release_memory()
        return outcome

    def _evaluate(self, task: Task) -> Evaluation:
        doing, place = self._announcer.doing, self._device.torch_device
        kernel = self._load_for(task.workload, task.solution, Party.KERNEL)
        baseline_party = Party.BASELINE if task.baseline else Party.REFERENCE
        baseline = self._load_for(task.workload, task.baseline or self._reference, baseline_party)
        reference = self._load(self._reference, Party.REFERENCE)
        inputs, sources = self._make_inputs(task.workload, reference)
        needs_outputs = kernel.takes_outputs or baseline.takes_outputs
        fresh = _Arguments(
            list(inputs.values()), empty_outputs(self._definition, task.workload.axes, place) if needs_outputs else []
        )
        report = functools.partial(self._report, input_sources=sources)

        def run_reference(arguments: list[Any]) -> Any:
            return self._run(Party.REFERENCE, lambda: reference.function(*arguments))

        with doing(Party.REFERENCE):
            judge = Judge(self._definition, task.workload, place, inputs, run_reference, fresh.inputs())
        # The first call compiles and autotunes. Autotuning runs a kernel many times over, so it is not judged.
        with collecting(self._observed):
            self._run(Party.KERNEL, fresh.call(kernel))
            os.write(self._output, LATER_CALLS)
            verdict = _judged(judge, self._run(Party.KERNEL, fresh.call(kernel)))
        if verdict.status != Status.PASSED:
            return report(verdict)

        subjects = [(Party.KERNEL, kernel)]
        if task.baseline != task.solution:
            subjects.insert(0, (baseline_party, baseline))
            if task.baseline:
                self._run(baseline_party, fresh.call(baseline))
        prepares = [functools.partial(self._prepare, fresh, *subject) for subject in subjects]
        with doing(Party.KERNELLAB):
            samples, last = sample(self._device, prepares, TIMING_BUDGET, limit=self._job.timeout / 4)
        again = _judged(judge, last)
        if again.status != Status.PASSED:
            message = f"The kernel was right when checked, but not in its last timed call.\n{again.message}"
            return report(replace(again, message=message))
        names = [(task.baseline or self._reference).name, task.solution.name][-len(samples) :]
        notes = [
            HOST_TIME_NOTE.format(name=name) for name, s in zip(names, samples, strict=True) if s.includes_host_time
        ]
        return report(verdict, performance=_performance(samples[-1], samples[0], names[0]), notes=notes)

    def _load(self, solution: Solution, party: Party) -> Built:
        key = solution.to_json()
        if key not in self._loaded:
            with self._announcer.doing(party, Stage.LOADING):
                self._loaded[key] = languages.build(solution, self._definition, self._device)
            announce_torch_builds(self._announcer)
        return self._loaded[key]

    def _load_for(self, workload: Workload, solution: Solution, party: Party) -> Built:
        built = self._load(solution, party)
        with self._announcer.doing(party, Stage.COMPILING):
            return built.at(workload.axes)

    def _make_inputs(self, workload: Workload, reference: Built) -> tuple[dict[str, Any], dict[str, str]]:
        definition, job = self._definition, self._job
        generator = reference.names.get(definition.custom_inputs_entrypoint or "")
        # Random inputs are our own work, whose time is not the reference's to answer for.
        with self._announcer.doing(Party.REFERENCE, Stage.RUNNING if generator else Stage.LOADING):
            stored = load_safetensors(definition, workload, job.blob_roots)
            inputs, sources = make_inputs(definition, workload, self._device.torch_device, stored, generator, job.seed)
            given = {name: value for name, value in inputs.items() if value is not None}
            check_constraints(definition, definition.resolve_axes(workload.axes), given)
        return inputs, sources

    def _run(self, party: Party, call: Callable[[], Any]) -> Any:
        with self._announcer.doing(party):
            result = call()
            self._device.synchronize()
        return result

    def _prepare(self, fresh: _Arguments, party: Party, built: Built) -> Callable[[], Any]:
        self._announcer.announce(Activity(Party.KERNELLAB))
        call = fresh.call(built)
        self._announcer.announce(Activity(party))
        return call

    def _report(self, verdict: Verdict, **fields: Any) -> Evaluation:
        return evaluation(
            verdict.status, self.environment, message=verdict.message, correctness=verdict.correctness, **fields
        )

    def _failure(self, error: BaseException) -> Outcome:
        activity, ours, message = self._announcer.blame(error), translate(error), describe(error)
        status = status_of_failure(activity)
        out_of_memory = is_out_of_memory(error)
        if isinstance(ours, Unsupported) or (out_of_memory and activity.party in (Party.REFERENCE, Party.KERNELLAB)):
            status = Status.UNSUPPORTED
        elif isinstance(ours, CompileError) and activity.party != Party.REFERENCE:
            status = Status.COMPILE_ERROR
        if out_of_memory:
            message = f"Out of memory. {message}"
        if activity.party == Party.REFERENCE:
            message = f"The reference or its inputs failed: {message}"
        try:
            self._device.synchronize()  # an illegal access ruins a GPU's context for good
            harmed = out_of_memory or not isinstance(error, Exception)
        except RuntimeError:
            harmed = True
        result = evaluation(status, self.environment, message=message)
        return Outcome(evaluation=result, failed_in=activity, worker_is_harmed=harmed)


def _performance(kernel: Samples, baseline: Samples, baseline_name: str) -> Performance:
    resolution = 1e-6  # a GPU's events can read 0 for a call that queues nothing
    return Performance(
        latency_ms=kernel.median,
        reference_latency_ms=baseline.median,
        speedup_factor=max(baseline.median, resolution) / max(kernel.median, resolution),
        baseline=baseline_name,
        samples_ms=kernel.milliseconds,
        baseline_samples_ms=baseline.milliseconds,
    )
