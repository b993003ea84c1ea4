"""A GPU lets races and stray accesses by. So a kernel that has passed on one is called once more, on the CPU.

First comes the side that asks, then what the CPU's worker runs for it.
"""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from ..cuda.backend import Observations
from ..cuda.gpus import target_like
from ..errors import Unsupported
from ..spec.trace import Status
from ..worker import Worker
from ..worker.interrupts import running
from ..worker.messages import Stage, WorkerError
from .job import Attempt, Job

if TYPE_CHECKING:
    from ..worker.harness import Harness

_SECONDS, _MOST_BYTES = 10.0, 256 << 20
FOUND = "Its result on the GPU was right. Called again on the CPU, where each access is checked:"
_SAMPLED = "At this size, races were not looked for, and stray reads only in a few blocks. Bench a smaller one too."


class EmulatedCheck:
    def __init__(self, worker: Worker, hardware: str) -> None:
        """The `worker` is on the CPU, and `hardware` is the GPU's name."""
        self._worker, self._target, worker.timeout = worker, target_like(hardware), _SECONDS
        self._too_large: dict[str, int] = {}

    def after(self, job: Job, passed: Attempt) -> Attempt:
        name, size = job.solution.name, job.definition.count_bytes(job.workload.axes)
        is_whole = size < self._too_large.get(name, _MOST_BYTES)
        settings = job.settings.model_copy(update={"target": job.settings.target or self._target})
        try:
            with running(lambda: f"{job.describe()}, on the CPU"):
                self._worker.call(call_again, job.model_copy(update={"settings": settings}), is_whole)
            passed.outcome.notes.extend([] if is_whole else [_SAMPLED])
        except WorkerError as error:
            if (fault := error.fault).is_silent:
                failure = Attempt.of_fault(fault.model_copy(update={"message": f"{FOUND}\n{fault.message}"}))
                return failure.model_copy(update={"printed": passed.printed})
            if fault.status == Status.TIMEOUT and fault.activity.stage == Stage.RUNNING and is_whole:
                self._too_large[name] = size
                return self.after(job, passed)
            passed.outcome.notes.append(not_checked(fault.message))
        return passed


def not_checked(reason: str) -> str:
    """The GPU has shown that the kernel runs, so any other trouble is ours."""
    return "Races and stray reads were not looked for, as that takes the CPU. " + reason.partition("\n")[0]


def call_again(harness: "Harness", job: Job, is_whole: bool) -> None:
    from .estimate import sample_for_faults

    harness.device.observer.fault = None
    try:
        if is_whole:
            _call_whole(harness, job)
        elif job.definition.mesh:
            raise Unsupported("This size is too large for it.")
        else:
            sample_for_faults(harness, job)
    finally:
        harness.release_memory()


def _call_whole(harness: "Harness", job: Job) -> None:
    """With each autotune configuration. Its values have been judged, so the reference is not run."""
    from .correctness import open_check
    from .subject import Choice

    with ExitStack() as subjects:
        check = open_check(harness, job, subjects, Observations())
        if not (tuners := check.tuners):
            return check.require_no_race()
        with tuners.noting():
            check.require_no_race()
        for number, tuner in enumerate(tuners.listed()):
            for group in range(tuner.groups):
                with tuners.forcing(Choice(number, group)):
                    check.require_no_race()
