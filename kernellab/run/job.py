"""A Job: some kernels on one workload, with all that another machine needs to run them. Each kernel gets a trace."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from .. import hooks
from ..analysis import roofline
from ..cuda.gpus import DEFAULT_TARGET, target_named
from ..errors import BadInput
from ..spec.base import Model
from ..spec.definition import Definition
from ..spec.estimate import Estimate, LaunchEstimate
from ..spec.inputs import InputFile, sha256_of
from ..spec.settings import Settings
from ..spec.solution import Solution, SourceFile
from ..spec.trace import (
    AccessCount,
    Bound,
    Ceiling,
    Cost,
    Environment,
    Evaluation,
    Outcome,
    Status,
    Trace,
    scrubbed,
    with_aliases,
)
from ..spec.workload import SafetensorsInput, Workload
from ..worker.messages import Activity, Fault

_MOST_SAMPLED = 32


class Job(Model):
    definition: Definition
    solutions: list[Solution]
    workload: Workload
    baseline: Solution | None = None
    """None for the reference."""
    settings: Settings
    modules: list[SourceFile] = Field(default_factory=list)
    """The local ones that the reference imports, or that a solution imports and does not hold."""
    input_files: list[InputFile] = Field(default_factory=list)
    """Each is read at its `found_at`. Whoever moves a job to another machine points that at the copy there."""
    is_hurried: bool = False
    """Whether an emulated kernel is timed only briefly, as its estimate is what will be shown."""
    checks_gradients: bool = True
    """Whether a kernel's own backward is checked along with it. If not, other jobs do that."""
    full_size: list[Workload] | None = None
    """Of its dtypes, to be sampled if a kernel is right. The first that fails gets a trace before the job's own."""

    @model_validator(mode="before")
    @classmethod
    def _for_its_workload(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("definition"), Definition):
            return data | {"definition": data["definition"].for_workload(data["workload"])}
        return data

    def backward(self) -> Self:
        """To check its gradients, and not time them."""
        settings = self.settings.model_copy(update={"check_only": True})
        return self.model_copy(
            update={"definition": self.definition.backward(), "settings": settings, "baseline": None}
        )

    def is_sampled_beside(self, device: str | None) -> bool:
        """Whether its launches are also sampled for the target, when it runs on that device."""
        return not self.definition.mesh and (device == "cpu" or bool(self.settings.target))

    def timed_as(self, solution: Solution, outcome: Outcome) -> Self:
        """That kernel's job, with the baseline only if that was what it was timed against."""
        is_against = self.baseline and outcome.performance and outcome.performance.baseline == self.baseline.name
        return self.only(solution, self.baseline if is_against else None)

    def estimate(self, was_run: bool, **found: Any) -> Estimate:
        workload, target = self.workload, target_named(self.settings.target or DEFAULT_TARGET).short_name
        found |= {"axes": workload.axes, "scalars": workload.scalars, "workload": workload.uuid, "target": target}
        found |= {"dtypes": workload.dtypes, "backward": workload.backward}
        baseline = self.baseline.name if self.baseline else "reference"
        return scrubbed(Estimate(kernel=self.solution.name, baseline=baseline, was_run=was_run, **found))

    def no_estimate(self, was_run: bool, fault: Fault) -> "Sampled":
        reason = fault.message.partition("\n")[0]
        return Sampled(estimate=self.estimate(was_run, caveats=[f"There is no estimate. {reason}"]))

    @property
    def solution(self) -> Solution:
        """Of a job that has only one."""
        (solution,) = self.solutions
        return solution

    @property
    def seed(self) -> int:
        return self.settings.seed or 0

    def describe(self) -> str:
        names = ", ".join(solution.name for solution in self.solutions)
        return " on ".join(filter(None, [names, self.workload.describe()]))

    def only(self, solution: Solution, baseline: Solution | None = None) -> Self:
        return self.model_copy(update={"solutions": [solution], "baseline": baseline})

    def is_failed_sample(self, trace: Trace) -> bool:
        return bool(self.full_size) and trace.workload.gpu_sized

    def for_worker(self) -> Self:
        """With a workload that names its stored inputs by where they are."""
        places = {file.path: file.found_at for file in self.input_files}
        for file in self.input_files:
            if not Path(file.found_at).is_file() or sha256_of(Path(file.found_at)) != file.sha256:
                raise BadInput(f"{file.found_at}: changed or went missing during the run. Run again.")
        inputs = {
            name: source.model_copy(update={"path": places.get(source.path, source.path)})
            for name, source in self.workload.inputs.items()
            if isinstance(source, SafetensorsInput)
        }
        workload = self.workload.model_copy(update={"inputs": self.workload.inputs | inputs})
        return self.model_copy(update={"workload": workload, "modules": [], "full_size": None})


class Attempt(BaseModel):
    """All that is gathered about one kernel of a job, for its trace."""

    outcome: Outcome
    failed_in: Activity | None = None
    """If it did not get as far as a verdict on its results."""
    wrong_parts: list[int] = []
    is_tuned: bool = False
    """Whether it has further configurations, which are yet to be checked."""
    has_launched: bool = False
    """Whether it has passed, with a kernel of its own."""
    may_have_backward: bool = False
    printed: str = ""
    cost: Cost | None = None
    ceiling: Ceiling | None = None
    estimate: Estimate | None = None
    counters: list[LaunchEstimate] | None = None

    @classmethod
    def of_fault(cls, fault: Fault, **seen: object) -> Self:
        outcome = Outcome.model_validate({"status": fault.status, "message": fault.message, **seen})
        return cls(outcome=outcome, failed_in=fault.activity, wrong_parts=fault.parts)

    @classmethod
    def not_made(cls, status: Status, reason: str) -> Self:
        return cls(outcome=Outcome(status=status, message=reason))

    @property
    def passed(self) -> bool:
        return self.outcome.status == Status.PASSED


class Sampled(BaseModel):
    """What comes of sampling a kernel's launches."""

    estimate: Estimate | None = None
    accesses: list[AccessCount] = []
    failure: Attempt | None = None


def trace_of(job: Job, environment: Environment, attempt: Attempt) -> Trace:
    """The one place where an Evaluation is made. None of this machine's folders is in it."""
    folders = [Path(file.found_at).parent for file in job.input_files]
    found, settings, cost = dict(scrubbed(attempt.outcome, folders)), job.settings, attempt.cost
    workload, found["input_sources"] = with_aliases(job.workload, attempt.outcome.input_sources)
    if job.definition.mesh:
        found["message"], found["sharding"] = hooks.shard.with_ranks(found["message"], job, attempt)
    if cost and attempt.ceiling and attempt.outcome.performance:
        found["speed_of_light"] = roofline.speed_of_light(cost, attempt.ceiling, attempt.outcome.performance)
    evaluation = Evaluation(
        **found,
        environment=environment,
        timestamp=datetime.now(UTC).isoformat(),
        log="\n".join(filter(None, [found["message"], scrubbed(attempt.printed, folders)])),
        seed=settings.seed,
        rules=settings.rules,
        check_only=settings.check_only,
        cost=scrubbed(cost, folders),
        target=bound_on(settings.target, cost) if cost else None,
        estimate=attempt.estimate,
        counters=attempt.counters,
    )
    solution = job.solution
    return Trace(
        definition=job.definition.name,
        solution=solution.name,
        workload=workload,
        evaluation=evaluation,
        tuning=solution.tuning,
    )


def worth_sampling(definition: Definition, workloads: Sequence[Workload]) -> list[Workload]:
    """In their order. Of very many, the largest, as those are where offsets wrap."""
    by_size = sorted(workloads, key=lambda workload: -definition.for_workload(workload).count_bytes(workload.axes))
    return [workload for workload in workloads if workload in by_size[:_MOST_SAMPLED]]


def bound_on(target: str | None, cost: Cost) -> Bound | None:
    return roofline.bound(cost, target_named(target).ceiling(cost.dtype)) if target else None
