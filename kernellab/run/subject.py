"""A Subject: a kernel, a reference or a baseline, built for one workload. A Call: one call of it, on fresh memory.

A tool that calls or times a kernel in its own way, by ranks or by stages, subclasses these two.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import torch

from .. import compat, hooks, lang
from ..check.guards import PoisonedAllocations
from ..check.judge import Judge, Verdict
from ..device.base import Stopwatch
from ..device.memory import Arena, Guard
from ..errors import StrayWrite
from ..lang.base import Built
from ..lang.failures import translate
from ..lang.python import compiles, reference_solution
from ..lang.source import DIVISIBLE
from ..spec.solution import Solution
from ..spec.trace import Breakdown, Finding
from ..tensors import tensors_of
from ..worker.harness import Harness
from ..worker.messages import Role, Stage
from .job import Job

_T = TypeVar("_T")
_REFUSAL = re.compile(r"assertion|Observed exception|needs a real GPU", re.IGNORECASE)


@dataclass
class Call:
    function: Callable[[], Any]
    inputs: list[Any]
    passed: list[torch.Tensor] | None
    guards: list[tuple[str, int, Guard]]
    returned: Any = None
    allocations: PoisonedAllocations | None = None

    @property
    def outputs(self) -> Any:
        return self.returned if self.passed is None else self.passed

    def tensors(self) -> list[torch.Tensor]:
        """All that it may still be writing to."""
        tensors = tensors_of([self.outputs, self.inputs])
        return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_meta]

    def written(self) -> list[torch.Tensor]:
        """The outputs that it was passed, as it left them."""
        return self.passed or []

    def judged(self, judge: Judge) -> Verdict:
        return judge.verdict(self.outputs, self.inputs)

    def blame(self, judge: Judge, failure: Verdict) -> tuple[list[int], str]:
        """The parts at fault, if it has any, and a sentence on them."""
        return [], ""

    def warnings(self) -> list[Finding]:
        return []

    def require_within_bounds(self, outputs: Mapping[str, torch.Tensor]) -> None:
        if breach := next(filter(None, self._breaches(outputs)), None):
            raise StrayWrite(f"{breach} Check the bounds of its stores. `--device cpu` names the line.")

    def _breaches(self, outputs: Mapping[str, torch.Tensor]) -> Iterator[str | None]:
        yield from (guard.breach(name, size) for name, size, guard in self.guards)
        yield from self.allocations.breaches(outputs) if self.allocations else ()


@dataclass(frozen=True)
class Tuner:
    name: str
    configurations: int
    groups: int
    """Of configurations that are one and the same program here."""


@dataclass(frozen=True)
class Choice:
    tuner: int
    group: int
    has_trials: bool = False
    """Whether it is tried once first, with the hooks of a real trial."""


@dataclass
class Forced:
    """What has come of a Choice so far."""

    has_run: bool = False
    unfit: int = 0


class Tuners(Protocol):
    """The autotuners that a kernel launches. Calls under `noting` find them."""

    def noting(self) -> AbstractContextManager[None]: ...

    def listed(self) -> list[Tuner]: ...

    def forcing(self, choice: Choice) -> AbstractContextManager[Forced]: ...


class Subject:
    remote_tuners: Tuners | None = None
    """If it runs in other processes."""
    runs_here = True
    """Whether its launches are made in this process, where their traffic can be counted."""

    def __init__(self, harness: Harness, job: Job, solution: Solution, role: Role, built: Built) -> None:
        self.harness, self.job, self.solution, self.role = harness, job, solution, role
        self.owner = solution.to_json()
        """Whose switches it runs under."""
        with harness.turn_of(role, self.owner, Stage.COMPILING):
            self.built = self._specialise(built)

    @property
    def input_generator(self) -> Any:
        """Of a reference whose definition has one."""
        return self.built.names.get(self.job.definition.custom_inputs_entrypoint or "")

    def prepare(
        self, inputs: Sequence[Any], arena: Arena, outputs: Mapping[str, torch.Tensor], guarded: bool, poisoned: bool
    ) -> Call:
        """`inputs` are in the `arena` already. `outputs` give only shapes and dtypes."""
        place = self.harness.device.torch_device
        passed = arena.outputs(outputs, place, poisoned) if self.built.takes_outputs else None
        function = functools.partial(self.built.function, *inputs, *(passed or ()))
        return Call(function, list(inputs), passed, arena.guard() if guarded else [])

    @property
    def own_check(self) -> Any:
        """Of a reference whose definition has one."""
        return self.built.names.get(self.job.definition.check_entrypoint or "")

    def stopwatch(self, cache: str) -> Stopwatch:
        return self.harness.device.stopwatch(cache)

    def breakdowns(self, prepare: Callable[[], Call], times_ms: Sequence[float]) -> list[Breakdown]:
        """The times of its parts, once it has been timed as a whole. It may `prepare` further calls."""
        return []

    def close(self) -> None:
        """Let go of what it holds for this workload."""

    def _specialise(self, built: Built) -> Built:
        return built.at(self.job.workload.axes)


def _uncompiled_if_refused(function: Callable[..., _T], harness: Harness, solution: Solution) -> Callable[..., _T]:
    """torch's compiler sees that tensors are on the CPU, so `assert x.is_cuda` fails there. Another fails again."""
    if not (harness.device.emulates and compiles(solution)):
        return function
    is_refused = False

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> _T:
        nonlocal is_refused
        try:
            if not is_refused:
                return function(*args, **kwargs)
        except Exception as error:
            if not (is_refused := bool(_REFUSAL.search(f"{type(error).__name__} {error} {translate(error)}"))):
                raise
        with compat.without_compiler():
            return function(*args, **kwargs)

    return call


def open_subject(harness: Harness, job: Job, solution: Solution, role: Role) -> closing[Subject]:
    definition, kind = job.definition, Subject
    if definition.forward:
        definition, kind = definition.forward, hooks.gradients.BackwardSubject
    elif definition.mesh and solution not in (reference_solution(definition, compiled) for compiled in (False, True)):
        kind = hooks.ShardedSubject
    elif any(DIVISIBLE in source.content for source in solution.sources):
        kind = hooks.PipelineSubject

    def build() -> Built:
        is_poisoned = role == Role.KERNEL and job.settings.rules == "strict" and harness.device.emulates
        with PoisonedAllocations() if is_poisoned else nullcontext():
            return lang.build(solution, definition, harness.device)

    # The tool has been imported before the kernel is loaded, so that the guards watch it too.
    built = harness.load(role, solution.to_json(), _uncompiled_if_refused(build, harness, solution))
    built = replace(built, function=_uncompiled_if_refused(built.function, harness, solution))
    return closing(kind(harness, job, solution, role, built))
