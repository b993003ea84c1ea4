"""Checking one kernel on one workload, in rounds: thrice on the same inputs, with constants varied, on new values."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch

from .. import compat, host
from ..analysis.cost.operators import TrafficCounter
from ..check.answer import Answer, Tensors
from ..check.compare import bits_of, fingerprint, spread_sample
from ..check.diagnosis import Clues
from ..check.guards import PoisonedAllocations, require_plain
from ..check.judge import Judge, Verdict
from ..cuda.backend import FAILED_BUILD, Observations
from ..device.inputs import Rounds, load_safetensors
from ..device.memory import Arena, allocate_outputs
from ..errors import CompileError, SilentFault
from ..lang.failures import describe
from ..lang.python import compiles, reference_solution
from ..spec.definition import check_constraints
from ..spec.solution import Solution
from ..spec.trace import AppliedTolerance, Correctness, Finding, Status, Traffic
from ..spec.workload import Tolerance
from ..tensors import tensors_of, without_repeats
from ..worker.harness import Harness
from ..worker.messages import LATER_CALLS, Role, Stage
from .job import Job
from .subject import Call, Subject, Tuners, open_subject

_SLOW_SECONDS = 1.0
_DRAWS_FOR_AN_UPDATE = 16
_IGNORED_RETURN = (
    "The tensor that run returned was ignored: its parameters after the inputs, having no defaults, are the outputs."
)
_WRONG_FIRST_CALL = (
    "Its first call is wrong, and later ones are right. If it autotunes, each trial adds to the last: name what it "
    "updates in restore_value or reset_to_zero. If it captures a graph, replay that before returning."
)
_DOES_NOT_WAIT = (
    "It is wrong when the current stream is still writing its inputs. If it works on another stream, make that wait "
    "first, as with side.wait_stream(torch.cuda.current_stream())."
)
_READS_EARLY = (
    "With results reaching pinned and managed memory only once the host waits for them, as by stream.synchronize() or "
    "cudaStreamSynchronize:"
)
_OTHER_BRANCH = "Compiled code takes its tensors for the CPU's here. Without the compiler, where is_cuda is true:"
REMEMBERED = (
    "It returned an earlier call's {} without computing it again. Is a result cached? That would be timed as a "
    "lookup, and a caller who changes the tensor would spoil it for the next."
)


class Failed(Exception):
    def __init__(self, verdict: Verdict, answer: Answer, parts: list[int]) -> None:
        self.verdict, self.answer, self.parts = verdict, answer, parts


@dataclass(frozen=True)
class Usual:
    """What is kept of the answer to normal inputs."""

    atols: dict[str, float]
    has_products: bool
    is_random: bool
    uses_cudnn: bool


def local_tuners(harness: Harness) -> Tuners | None:
    if not host.has_triton():
        return None
    from .tuners import LocalTuners

    return LocalTuners(harness)


class CorrectnessCheck:
    def __init__(self, harness: Harness, job: Job, kernel: Subject, reference: Subject, seen: Observations) -> None:
        """`seen` is where the kernel's launches are noted."""
        self.harness, self.job, self.kernel, self.reference = harness, job, kernel, reference
        definition, workload, place = job.definition, job.workload, harness.device.torch_device
        self._generator, self._unchecked = reference.input_generator, harness.device.observer.unchecked
        with self.making_inputs():
            stored = load_safetensors(definition, workload)
            self.rounds = Rounds(definition, workload, place, stored, self._generator, job.seed)
            given = {name: value for name, value in self.rounds.values.items() if value is not None}
            check_constraints(definition, definition.resolve_axes(workload.axes), given)
        self._arena = Arena()
        self._output_layouts: dict[str, torch.Tensor] = {}
        self.is_strict = job.settings.rules == "strict"
        self.is_slow = False
        """Whether a call takes too long for rounds that are not essential."""
        self.tuners = kernel.remote_tuners or local_tuners(harness)
        self.seen = seen
        self._usual: Usual | None = None
        self._spoiled: Tensors = {}
        self._earlier: Mapping[str, torch.Tensor] = {}
        self.correctness = Correctness()
        self.tolerances: dict[str, AppliedTolerance] = {}
        self.findings: list[Finding] = []
        self._counter = TrafficCounter(seen) if harness.device.emulates and kernel.runs_here else None

    def run(self) -> None:
        """Raises Failed, or whatever the kernel raises."""
        self._first_round()
        with self.sparing():
            if self.is_strict and self.rounds.constant_names():
                self._varied_round()
            if self.rounds.can_change and not self.is_slow:
                self._draw()
                with self._in_reverse():  # a block that waits too little reads what the last call left
                    self.round(self.judge(), "It passed on the first inputs, and fails on new values.")

    def require_same_distribution(self) -> None:
        """If the reference is random. It comes after the timing, so that it also sees a kernel that has tired."""
        if not self.usual().is_random or not (judge := self.judge()).goes_by_distribution:
            return
        latest = Verdict(Status.PASSED)

        def draw() -> Tensors:
            nonlocal latest
            self.harness.announcer.begin_step("")
            call = self._run(self.prepare(self.kernel))
            if not (latest := call.judged(judge)).passed:
                self.require_right(judge, call)
            return {name: tensor.clone() for name, tensor in latest.got.items()}

        with self._unchecked():
            if message := judge.distribution_objection(draw):
                raise Failed(replace(latest, status=Status.INCORRECT_NUMERICAL, message=message), judge.answer, [])

    def require_no_race(self) -> None:
        """One call whose values are not judged."""
        definition, harness = self.job.definition, self.harness
        outputs = allocate_outputs(definition, self.job.workload.axes, "meta")
        self._output_layouts = dict(zip(definition.outputs, outputs, strict=True))
        with harness.device.observer.observing(self.seen), compat.without_compiler():
            self._run(self.prepare(self.kernel), is_first=True)
        self._require_no_fatal_finding()

    def sparing(self) -> AbstractContextManager[Any]:
        """The emulator's checker has seen the kernel at work by now, and a slow kernel is spared it."""
        return self._unchecked() if self.is_slow else nullcontext()

    def _in_reverse(self) -> AbstractContextManager[Any]:
        return self.harness.device.observer.in_reverse() if self.is_strict else nullcontext()

    def usual(self) -> Usual:
        if self._usual is None:
            self.judge()
        assert self._usual is not None
        return self._usual

    def traffic(self) -> Traffic | None:
        """Of its second call: the first may autotune."""
        has_compiled_code = compiles(self.kernel.solution)
        return self._counter.traffic(has_compiled_code) if self._counter else None

    def making_inputs(self) -> AbstractContextManager[None]:
        """Random inputs are our own work, whose time is not the reference's to answer for."""
        if self._generator:
            return self.harness.turn_of(Role.REFERENCE, self.reference.owner)
        return self.harness.announcer.doing(Role.REFERENCE, Stage.LOADING)

    def judge(self, takes_looser: bool = False) -> Judge:
        """For the current values."""
        harness, values = self.harness, self.rounds.values

        def run_reference(arguments: list[Any]) -> Any:
            with harness.turn_of(Role.REFERENCE, self.reference.owner):
                returned = self.reference.built.function(*arguments)
                harness.device.synchronize()
            return returned

        def other_inputs() -> dict[str, Any]:
            with self.making_inputs():
                return self.rounds.another()

        arguments, place = self._arena.inputs(values), harness.device.torch_device
        job, updated = self.job, self._usual.atols.keys() & values.keys() if self._usual else set()
        with harness.announcer.doing(Role.REFERENCE):
            answer = Answer(job.definition, job.workload.axes, place, values, run_reference, arguments, updated)
        for name in job.definition.outputs:  # a packed dtype's shape is the reference's to decide
            like = answer.expected[name]
            self._output_layouts[name] = torch.empty(like.shape, dtype=like.dtype, device="meta")
        own_check = self._run_own_check if self.reference.own_check and self.is_strict else None
        judge = Judge(answer, job.workload.tolerance, job.settings.rules, takes_looser, other_inputs, own_check)
        if self._usual is None or not self._usual.atols:
            atols = {name: judge.allowance(name, Tolerance()).atol for name in answer.expected}
            self._usual = Usual(atols, answer.has_products, answer.is_random, answer.uses_cudnn)
        return judge

    def prepare(
        self, subject: Subject, rolls: Mapping[str, int] | None = None, guarded: bool = False, poisoned: bool = False
    ) -> Call:
        inputs = self._arena.inputs(self.rounds.values, rolls)
        poisoned |= self.job.settings.rules == "flashinfer"  # which passes its outputs from torch.empty
        return subject.prepare(inputs, self._arena, self._output_layouts, guarded, poisoned)

    def call(self, is_first: bool = False) -> Call:
        """One of the kernel, on the current values."""
        return self._run(self.prepare(self.kernel, guarded=True), is_first)

    def round(self, judge: Judge, preface: str = "") -> None:
        self.require_right(judge, self.call(), preface)

    def require_right(self, judge: Judge, call: Call, preface: str = "") -> None:
        self._spoil(call, self._passing_verdict(judge, call, preface))

    def _passing_verdict(self, judge: Judge, call: Call, preface: str) -> Verdict:
        self.harness.integrity.verify()
        verdict = call.judged(judge)
        call.require_within_bounds(verdict.got)
        if not verdict.passed:
            raise self._failure(judge, call, verdict, preface)
        self._require_no_fatal_finding()  # beside a wrong result they are warnings, so that its author learns of both
        if not judge.leeway:
            self.correctness = _worse(self.correctness, verdict.correctness or Correctness())
            for applied in verdict.tolerances:
                if applied.worst >= self.tolerances.get(applied.name, applied).worst:
                    self.tolerances[applied.name] = applied
        self._earlier = {name: spread_sample(tensor) for name, tensor in judge.answer.expected.items()}
        return verdict

    def _failure(self, judge: Judge, call: Call, verdict: Verdict, preface: str) -> Failed:
        self._require_settled(call, waits=True)
        for name in self._spoiled.keys() & verdict.objections.keys():
            if torch.equal(fingerprint(verdict.got[name]), self._spoiled[name]):
                return Failed(
                    replace(verdict, message=f"{preface}\n{REMEMBERED.format(name)}".strip()), judge.answer, []
                )
        parts, blame = call.blame(judge, verdict)
        rerun = functools.cache(self._rerun_poisoned) if call.passed else None
        lines = [self.harness.announcer.step, preface, blame]
        verdict = judge.explain(verdict, Clues({} if judge.leeway else self._earlier, rerun))
        lines = [verdict.message] if verdict.status == Status.INVALID_REFERENCE else [*lines, verdict.message]
        returned = call.returned
        if call.passed and isinstance(returned, torch.Tensor) and not any(returned is out for out in call.passed):
            lines.append(_IGNORED_RETURN)
        return Failed(replace(verdict, message="\n".join(filter(None, lines))), judge.answer, parts)

    def _spoil(self, call: Call, verdict: Verdict) -> None:
        """Flip the bits of what it returned. A kernel that refills its buffer is none the worse."""
        if not self.is_strict or call.passed is not None:
            return
        outputs = {name: verdict.got[name] for name in self.job.definition.outputs if verdict.got[name].numel()}
        with torch.inference_mode():
            for tensor in {tensor.data_ptr(): tensor for tensor in outputs.values()}.values():
                bits_of(without_repeats(tensor)).bitwise_not_()
        self._spoiled = {name: fingerprint(tensor) for name, tensor in outputs.items()}

    def _run_own_check(self, inputs: Mapping[str, Any], got: Tensors, expected: Tensors) -> str | None:
        copies = [
            {
                name: value.detach().clone() if isinstance(value, torch.Tensor) else value
                for name, value in given.items()
            }
            for given in (inputs, got, expected)
        ]
        with self.harness.turn_of(Role.REFERENCE, self.reference.owner):
            try:
                returned = self.reference.own_check(*copies)
            except Exception as error:
                return describe(error).removeprefix("AssertionError: ")
            if returned is not None:  # `return torch.allclose(…)` would pass everything
                raise TypeError(f"check fails a kernel by raising, as `assert` does, but it returned {returned!r:.60}.")
        return None

    def _first_round(self) -> None:
        judge = self.judge()
        for _ in range(_DRAWS_FOR_AN_UPDATE):  # clipping in place, say, leaves some inputs as they are
            if not judge.answer.expected and self.rounds.can_change:
                self._draw()
                judge = self.judge()
        with self.harness.announcer.doing(Role.REFERENCE):
            judge.answer.require_something_to_test()
        # This call compiles and autotunes. What is wrong with a kernel shows better in the next, which is watched.
        call = self.prepare(self.kernel)
        self.harness.device.synchronize()  # a stream that does not wait for its inputs has a round of its own
        call = self._run(call, is_first=True)
        first = call.judged(judge)
        first_got = {} if first.passed else {name: tensor.clone() for name, tensor in first.got.items()}
        first = replace(first, got=first_got)
        del call
        os.write(self.harness.output, LATER_CALLS)
        began = perf_counter()
        with self.tuners.noting() if self.tuners else nullcontext():
            call = self._run(self.prepare(self.kernel, guarded=True), counter=self._counter)
        self.is_slow = perf_counter() - began > _SLOW_SECONDS
        preface = "Its first call was right, and its second is not." if first.passed else ""
        verdict = self._passing_verdict(judge, call, preface)
        if not first.passed:
            first = judge.explain(first)
            raise Failed(replace(first, message=f"{_WRONG_FIRST_CALL}\n{first.message}"), judge.answer, [])
        bits = {name: fingerprint(tensor) for name, tensor in verdict.got.items()}
        self.findings += [*judge.warnings(verdict, call.inputs), *call.warnings()]
        self._spoil(call, verdict)
        del call, verdict
        preface = "It was right once, and is wrong on the same inputs again."
        if self.seen.traffic and "triton" in self.kernel.solution.spec.languages and self.is_strict:
            preface += " This time its programs started from the last, as they may on a GPU."
        with self.sparing(), self._in_reverse():
            again = self._passing_verdict(judge, call := self.call(), preface)
        differing = [name for name in bits if not torch.equal(bits[name], fingerprint(again.got[name]))]
        if differing and not judge.answer.is_random:
            message = f"{differing[0]} differs between identical runs, and is right each time. Atomics can do that."
            self.findings.append(Finding(kind="nondeterminism", message=message))
        self._spoil(call, again)
        if self.is_strict and not self.harness.device.emulates:
            call = self.prepare(self.kernel)
            self.harness.device.delay(tensors_of(call.inputs))
            self.require_right(judge, self._run(call, is_first=True), _DOES_NOT_WAIT)
        observer, is_compiled = self.harness.device.observer, compiles(self.kernel.solution)
        if observer.has_forked or (self.harness.device.emulates and is_compiled):
            self._eager_round(judge if is_compiled and _asks_for_device(self.kernel.solution) else None)
        if self.is_strict and observer.shares_memory and not is_compiled:  # compiled code would read it unseen
            self.harness.announcer.begin_step(_READS_EARLY)
            with observer.with_late_results():
                self.round(judge)
            self.harness.announcer.begin_step("")

    def _eager_round(self, judge: Judge | None) -> None:
        """For what a spared call or compiled code hides: where tensors are, and which bytes each stream touches.

        It rounds more often than compiled code does, so its values count only where it may take another branch.
        """
        with compat.without_compiler():
            call = self.call()
            if judge:
                self.require_right(judge, call, _OTHER_BRANCH)
        self._require_no_fatal_finding()

    def _require_no_fatal_finding(self) -> None:
        if fatal := self.seen.take_fatal(races_fail=self.is_strict):
            raise (SilentFault if fatal.kind == "race" else CompileError)(fatal.message)

    def _varied_round(self) -> None:
        self._draw()
        values = self.rounds.values
        constants = [
            f"{name} is all {'ones' if values[name].any() else 'zeros'}" for name in self.rounds.constant_names()
        ]
        self.rounds.vary_constants()
        try:
            judge = self.judge(takes_looser=True)
        except Exception:  # the reference may insist on its constants
            return self._draw()
        preface = f"It is right only while {' and '.join(constants)}."
        try:
            self.round(judge, f"{preface} With other values there:")
        except Failed as failed:
            failed.verdict.message = f"{failed.verdict.message}\n{self._what_leaderboards_see(failed.verdict)}".strip()
            raise
        del judge
        self._draw()

    def _what_leaderboards_see(self, failure: Verdict) -> str:
        """Whether the leaderboards, which never vary the constants, would pass it."""
        failure.got = {name: tensor.clone() for name, tensor in failure.got.items()}
        self._draw()
        judge, call = self.judge(), self._run(self.prepare(self.kernel))
        return judge.lenient_leaderboards(call.judged(judge))

    def _draw(self) -> None:
        with self.making_inputs():
            self.rounds.draw()

    def _run(self, call: Call, is_first: bool = False, counter: TrafficCounter | None = None) -> Call:
        harness = self.harness
        counting = counter.counting() if counter else nullcontext()
        with self._watching(call, is_first), harness.turn_of(Role.KERNEL, self.kernel.owner), counting:
            call.returned = call.function()
            harness.device.observer.raise_lasting_fault()
        with harness.announcer.doing(Role.KERNEL):
            if is_first:
                harness.late_work.accept_threads()
            else:
                harness.late_work.require_no_new_threads()
            harness.integrity.verify()
            require_plain(call.returned)
            self._require_settled(call)
        return call

    @contextmanager
    def _watching(self, call: Call, is_first: bool) -> Iterator[None]:
        """On a GPU the first call is left alone, as it may time an autotuner's trials."""
        device = self.harness.device
        call.allocations = PoisonedAllocations() if self.is_strict and (device.emulates or not is_first) else None
        with (
            device.setting_up(call.tensors()) if is_first else device.checked_call(call.inputs, call.passed),
            call.allocations or nullcontext(),
        ):
            yield

    def _require_settled(self, call: Call, waits: bool = False) -> None:
        self.harness.late_work.require_settled(call.tensors(), self.harness.device.synchronize, waits)

    def _rerun_poisoned(self) -> dict[str, torch.Tensor]:
        with suppress(Exception):
            call = self._run(self.prepare(self.kernel, poisoned=True))
            return dict(zip(self.job.definition.outputs, call.written(), strict=True))
        return {}


def open_check(harness: Harness, job: Job, subjects: ExitStack, seen: Observations) -> CorrectnessCheck:
    harness.device.aim_at(job.settings.target)
    reference = subjects.enter_context(open_subject(harness, job, reference_solution(job.definition), Role.REFERENCE))
    with harness.device.observer.observing(Observations()) as loading:
        kernel = subjects.enter_context(open_subject(harness, job, job.solution, Role.KERNEL))
    seen.findings += [finding for finding in loading.findings if finding.kind == FAILED_BUILD]
    return CorrectnessCheck(harness, job, kernel, reference, seen)


def _asks_for_device(solution: Solution) -> bool:
    branch = r"\b(if|elif)\b.*\.(is_cuda|is_cpu|device(\.type| [=!]= torch))"
    return any(re.search(branch, source.content) for source in solution.sources)


def _worse(one: Correctness, other: Correctness) -> Correctness:
    return Correctness(
        max_absolute_error=max(one.max_absolute_error, other.max_absolute_error),
        max_relative_error=max(one.max_relative_error, other.max_relative_error),
    )
