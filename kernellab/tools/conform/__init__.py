"""`conform`: a kernel on PyTorch's OpInfo samples.

`subjects` says which kernel is tested as which operator. One worker writes the `samples` down as `cases`, and another
makes an `attempt` on each. The second never imports OpInfo, so replacing it after a crash is cheap. `result` groups
the failures, `view` shows them, and `magic` is `%conform`.
"""

import atexit
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from ...errors import BadInput, KernelLabError, choices, quoted
from ...run import emulated
from ...spec.base import BITS, canonical_dtype
from ...spec.settings import DEFAULT_BUILD_TIMEOUT, Settings
from ...spec.trace import Finding, Status
from ...tensors import dtype_name
from ...worker import Worker, keep_worker_ready
from ...worker.harness import Harness
from ...worker.interrupts import deferred, interruptible, notes_of, running
from ...worker.messages import Role, Stage, WorkerDied, WorkerError
from . import view as view  # it registers how the result is shown
from .attempt import WRONG_DTYPE, Judgement, attempt
from .cases import load
from .result import Conformance, FailingCall, Run, Sample, Verdict
from .samples import Operator, describe_operators, write_samples
from .subjects import Subject, assign, written_down

SAMPLE_TIMEOUT = 20.0
_MOST_HANGS = 3
_USUAL_DTYPES = ("float32", "int64", "complex64")

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@deferred()
def conform(
    kernel: Callable[..., Any] | Mapping[str, Callable[..., Any]] | ModuleType,
    op: str | Iterable[str] | None = None,
    *,
    dtypes: str | torch.dtype | Iterable[str | torch.dtype] | None = None,
    device: str | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    timeout: float = SAMPLE_TIMEOUT,
    build_timeout: float = DEFAULT_BUILD_TIMEOUT,
    progress: Callable[[Conformance], None] | None = None,
) -> Conformance:
    """Run a kernel on PyTorch's own samples for an operator, and compare with torch on the CPU.

    The result has `passed`, `counts`, `groups` of failures, and `failure()` for the smallest failing sample's tensors.
    Kernels run in a worker process, so a crash or a hang is one sample's failure. Interrupting keeps what is done.

    kernel: a Kernel or a function. Or a whole back end: a mapping of operators' names to those, or a module.
    op: operators' names, or the families "unary", "binary", "reduction" and "shape". By default a Kernel's problem's
        name, a function's own name, or all that a back end has.
    dtypes: by default that of a Kernel's definition, else float32. "all" is all that torch has for the operator.
    device: where the kernel runs, "cpu" or "cuda:N". By default the first GPU, if there is one.
    atol, rtol: the error allowed in each element, in place of the default for the dtype.
    timeout: the seconds that the kernel may take on one sample. Compiling has `build_timeout`.
    progress: called with the result so far, after each sample.
    """
    Settings.of({"timeout": timeout, "build_timeout": build_timeout})
    _check_tolerance(atol, rtol)
    chosen, names = _dtype_names(dtypes), _words(op, "op", '"exp"')
    if not isinstance(device, str | torch.device | None):
        raise BadInput(f"unknown device {quoted(device)}: use cpu or cuda:N")
    given = written_down(kernel)
    runner = _SampleRunner({}, None if device is None else str(device), atol, rtol, timeout, build_timeout)
    result = Conformance([], runner.replay)
    report = (lambda: progress(result)) if progress else lambda: None
    try:
        with interruptible(), runner.worker() as worker, runner.cpu_worker() as on_cpu:
            result.hardware = worker.machine.environment.hardware
            operators = {operator.name: operator for operator in list_operators()}
            subjects, result.missing = assign(given, names, list(operators.values()))
            runner.subjects.update(subjects)
            _plan(result, subjects, operators, chosen)
            for run in result.runs:
                if run.obstacle:
                    continue
                try:
                    runner.fill(run, worker, None if worker.machine.environment.device == "cpu" else on_cpu, report)
                except KernelLabError as error:  # the other runs are still worth having
                    if len(result.runs) == 1:
                        raise
                    result.notes.append(str(error))
    except KeyboardInterrupt as interrupt:
        result.interrupted = True
        result.notes += notes_of(interrupt)
    keep_worker_ready()
    return result


def _plan(
    result: Conformance, subjects: Mapping[str, Subject], operators: Mapping[str, Operator], chosen: list[str] | None
) -> None:
    for name, subject in subjects.items():
        for dtype in _dtypes_for(subject, operators[name], chosen):
            obstacle = "" if dtype in operators[name].dtypes else f"torch has no {name} for {dtype} on a CPU"
            result.runs.append(Run(name, dtype, subject.name, obstacle=obstacle))
    if copied := dict.fromkeys(subject.name for subject in subjects.values() if subject.gets_dense_copies):
        result.notes.append(
            f"CUDA that binds by name is told no strides, so {', '.join(copied)} got dense copies of non-contiguous "
            "samples, as in any call."
        )


def _dtypes_for(subject: Subject, op: Operator, chosen: Sequence[str] | None) -> list[str]:
    if chosen is None:
        return [subject.dtype or next((dtype for dtype in _USUAL_DTYPES if dtype in op.dtypes), _USUAL_DTYPES[0])]
    if "all" in chosen:
        return [dtype for dtype in op.dtypes if subject.kernel is None or dtype in BITS] or [_USUAL_DTYPES[0]]
    return list(chosen)


def _words(value: Any, parameter: str, example: str) -> list[Any] | None:
    if value is None:
        return None
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    if not (words := list(value) if isinstance(value, Iterable) else [value]):
        raise BadInput(f"{parameter} names nothing. Give one or more, such as {example}, or leave it out.")
    return words


def _dtype_names(dtypes: Any) -> list[str] | None:
    if (words := _words(dtypes, "dtypes", '"float32"')) is None:
        return None
    known = {name: dtype_name(value) for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    names = [canonical_dtype(str(word)) for word in words]
    for name in names:
        if name != "all" and name not in known:
            usual = ["float32", "float16", "bfloat16", "float64", "int32", "int64", "bool", "complex64", "all"]
            raise BadInput(f"unknown dtype {name}. {choices(name, usual)}")
    return list(dict.fromkeys(known.get(name, name) for name in names))


def _check_tolerance(atol: Any, rtol: Any) -> None:
    for name, value in (("atol", atol), ("rtol", rtol)):
        if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise BadInput(f"{name} must be a number of 0 or more, not {quoted(value)}")


# The worker that writes the samples. Importing OpInfo takes seconds, so it is kept from one run to the next.

_idle_samplers: list[Worker] = []
os.register_at_fork(after_in_child=_idle_samplers.clear)


def list_operators() -> list[Operator]:
    return _ask_sampler("torch's OpInfo could not be loaded", describe_operators)


@atexit.register
def close_samplers() -> None:
    while _idle_samplers:
        _idle_samplers.pop().close()


def _ask_sampler(
    failure: str,
    function: Callable[Concatenate[Harness, _Arguments], _Result],
    /,
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> _Result:
    """`failure` begins the error's message, if the function fails."""
    worker = _idle_samplers.pop() if _idle_samplers else Worker("cpu", leave_spare=True)
    try:
        try:
            result = worker.call(function, *args, **kwargs)
        except WorkerDied:  # it may only have ended itself, being idle
            result = worker.call(function, *args, **kwargs)
    except WorkerError as error:
        _idle_samplers.append(worker)
        raise KernelLabError(f"{failure}. {error}") from None
    except BaseException:
        worker.close()
        raise
    _idle_samplers.append(worker)
    return result


# Running a kernel on the samples, in a worker of its own.


@dataclass(frozen=True)
class _SampleRunner:
    subjects: dict[str, Subject]
    """By operator."""
    device: str | None
    atol: float | None
    rtol: float | None
    timeout: float
    build_timeout: float

    def worker(self) -> Worker:
        return Worker(self.device, self.timeout, self.build_timeout)

    def cpu_worker(self) -> Worker:
        return Worker("cpu", self.timeout, self.build_timeout, leave_spare=True)

    def fill(self, run: Run, worker: Worker, on_cpu: Worker | None, progress: Callable[[], None]) -> None:
        """Give the run its samples, and each sample its verdict. What passes on a GPU is called again `on_cpu`."""
        subject = self.subjects[run.op]
        # It stays true while a Kernel that is defined for another dtype has computed nothing in this one.
        refuses_dtype = subject.dtype not in (None, run.dtype)
        unloadable, hangs = None, 0
        with running(lambda: f"{run.kernel} on {run.op} in {run.dtype}"), _samples_on_disk(run) as folder:
            progress()
            for sample in run.samples:
                if sample.verdict == Verdict.NO_ANSWER:
                    continue
                if subject.kernel and run.dtype not in BITS:
                    sample.verdict, sample.message = Verdict.NOT_TAKEN, f"no definition can name {run.dtype}"
                    continue
                if hangs == _MOST_HANGS:
                    sample.message = f"it ran out of time on {hangs} samples before"
                    continue
                answer = unloadable or self._attempt(worker, sample, folder, keeps=False)
                sample.verdict, sample.message, sample.findings = _judgement_of(answer)
                if isinstance(answer, WorkerError):
                    if answer.fault.activity == (Role.KERNEL, Stage.LOADING):
                        unloadable = answer
                    elif answer.fault.status == Status.TIMEOUT:
                        hangs += 1
                elif sample.elements and sample.verdict != Verdict.NOT_TAKEN:
                    refuses_dtype &= WRONG_DTYPE in sample.message
                if on_cpu and sample.verdict == Verdict.PASSED and not self._recheck(on_cpu, sample, folder):
                    on_cpu = None
                progress()
        if refuses_dtype and not hangs:
            _set_aside(run, subject)

    def _recheck(self, on_cpu: Worker, sample: Sample, folder: str) -> bool:
        """Returns whether the CPU can run the kernel."""
        _, message, _ = _judgement_of(answer := self._attempt(on_cpu, sample, folder, keeps=False))
        if answer.fault.is_silent if isinstance(answer, WorkerError) else message.startswith("Race "):
            sample.verdict, sample.message = Verdict.FAILED, f"{emulated.FOUND}\n{message}"
        elif isinstance(answer, WorkerError):
            sample.findings.append(Finding(kind="unchecked", message=emulated.not_checked(message)))
            return False
        return True

    def replay(self, sample: Sample) -> FailingCall:
        run = Run(sample.op, sample.dtype, "")
        open_worker = self.cpu_worker if sample.message.startswith(emulated.FOUND) else self.worker
        with _samples_on_disk(run, sample.index) as folder, open_worker() as worker:
            verdict, message, _ = _judgement_of(self._attempt(worker, sample, folder, keeps=True))
            path = f"{folder}/{sample.index}"
            if os.path.exists(f"{path}.call"):
                inputs, kwargs, expected = load(f"{path}.call")
            else:  # it did not get as far as a call
                (inputs, kwargs), expected = load(path), load(f"{path}.case")["expected"]
            got = _unwrapped(load(f"{path}.got")) if os.path.exists(f"{path}.got") else None
        if verdict != Verdict.FAILED:
            message = f"It did not fail this time, so the kernel is erratic. Before: {sample.message}"
        return FailingCall(inputs, kwargs, got, _unwrapped(expected), message, sample)

    def _attempt(self, worker: Worker, sample: Sample, folder: str, keeps: bool) -> Judgement | WorkerError:
        subject = self.subjects[sample.op]
        is_own_dtype = subject.dtype == sample.dtype
        try:
            return worker.call(
                attempt,
                text=subject.text_for(sample.dtype),
                is_kernel=subject.kernel is not None,
                path=f"{folder}/{sample.index}",
                atol=subject.stated("atol") if self.atol is None and is_own_dtype else self.atol,
                rtol=subject.stated("rtol") if self.rtol is None and is_own_dtype else self.rtol,
                keeps=keeps,
            )
        except WorkerError as error:
            return error


@contextmanager
def _samples_on_disk(run: Run, only: int | None = None) -> Iterator[str]:
    """Gives the run its samples. Their cases are in the folder."""
    with tempfile.TemporaryDirectory(prefix="kernellab-conform-", ignore_cleanup_errors=True) as folder:
        failure = f"torch could not make the {run.dtype} samples of {run.op}"
        run.samples = _ask_sampler(failure, write_samples, run.op, run.dtype, folder, only)
        run.obstacle = "" if run.samples else "OpInfo has no samples"
        yield folder


def _judgement_of(answer: Judgement | WorkerError) -> Judgement:
    if not isinstance(answer, WorkerError):
        return answer
    if answer.fault.activity.role == Role.REFERENCE:
        return Verdict.NOT_TAKEN, "the reference of its definition fails on it", []
    # A sample that is unsupported here has not failed, but the kernel cannot pass without it.
    return Verdict.NOT_RUN if answer.fault.status == Status.UNSUPPORTED else Verdict.FAILED, str(answer), []


def _set_aside(run: Run, subject: Subject) -> None:
    """A Kernel that computes nothing in a dtype which its definition does not name is not wrong in it."""
    failures = [sample for sample in run.samples if sample.verdict == Verdict.FAILED]
    if not failures:
        return
    why = max(failures, key=lambda sample: sample.elements).message.partition("\n")[0]
    for sample in run.samples:
        if sample.verdict in (Verdict.PASSED, Verdict.FAILED):
            sample.verdict, sample.message = Verdict.NOT_TAKEN, f"it is defined for {subject.dtype}, and here: {why}"


def _unwrapped(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)
