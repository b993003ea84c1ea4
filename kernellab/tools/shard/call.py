"""One call on every rank, which to the judge looks like a call on whole tensors, and which ranks are to blame."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ...check.answer import Answer
from ...check.compare import Allowance, allowance, bias, compare, same_bits
from ...check.judge import Judge, Verdict, misfits
from ...device.base import Stopwatch
from ...device.memory import Arena
from ...errors import WrongOutputs
from ...lang.base import Built
from ...run.subject import Call, Subject
from ...spec.definition import Definition
from ...spec.mesh import Mesh, Placement
from ...spec.trace import Breakdown, Finding, Status
from ...spec.workload import Tolerance
from ...worker.messages import parts_that_raised
from .processes import Processes
from .ranks import Group, InTurn, named_ranks
from .tensors import joined, shard


class ShardedSubject(Subject):
    _group: Group

    def prepare(
        self, inputs: Sequence[Any], arena: Arena, outputs: Mapping[str, torch.Tensor], guarded: bool, poisoned: bool
    ) -> Call:
        values = dict(zip(self.job.definition.inputs, inputs, strict=True))
        return ShardedCall(self._group, self.job.definition, values, guarded, poisoned)

    def stopwatch(self, cache: str) -> Stopwatch:
        return lambda _: self._group.timed(cache)

    def breakdowns(self, prepare: Callable[[], Call], times_ms: Sequence[float]) -> list[Breakdown]:
        return [self._group.breakdown(times_ms)]

    def close(self) -> None:
        self._group.close()

    def _specialise(self, built: Built) -> Built:
        """Start the ranks. Each specialises the kernel for its own axes."""
        self.runs_here, job = self.job.settings.ranks == "turns", self.job.only(self.solution)
        if self.runs_here:
            self._group = InTurn(self.harness, job, built)
        else:
            self._group = self.remote_tuners = Processes(self.harness, job)
        return built


class ShardedCall(Call):
    def __init__(
        self, group: Group, definition: Definition, values: Mapping[str, Any], guarded: bool, poisoned: bool
    ) -> None:
        self._group, self._definition, self._values = group, definition, values
        self._mesh, self._placements = group.mesh, definition.placements
        self._shards = [
            {name: self._shard(name, value, rank) for name, value in values.items()} for rank in group.mesh.ranks
        ]
        self._misfit_ranks: list[int] = []
        group.place(self._shards, guarded, poisoned)
        super().__init__(group.run, list(values.values()), None, [])

    def tensors(self) -> list[torch.Tensor]:
        return self._group.tensors()

    def written(self) -> list[torch.Tensor]:
        return [self._whole(name, 0) for name in self._definition.outputs]

    def judged(self, judge: Judge) -> Verdict:
        """Every replica is judged, unless it is bit for bit the first."""
        if misfit := self._misfit(judge):
            return misfit
        for rank in dict.fromkeys([*(rank for _, rank in self._differing), 0]):
            outputs = [self._whole(name, rank) for name in self._definition.outputs]
            self.inputs = [self._whole(name, rank) for name in self._values]
            self.passed = outputs if self._group.takes_outputs else None
            if not (verdict := judge.verdict(outputs, self.inputs)).passed:
                break
        return verdict

    def blame(self, judge: Judge, failure: Verdict) -> tuple[list[int], str]:
        if failure.status != Status.INCORRECT_NUMERICAL:
            return self._misfit_ranks, ""
        return _blame(_RankTensors(self._mesh, self._placements, self._shards, self._results), judge.answer, failure)

    def warnings(self) -> list[Finding]:
        if not self._differing:
            return []
        name, rank = self._differing[0]
        twin = self._mesh.first_twin(rank, self._placements[name])
        message = f"{name} is replicated, but differs between ranks {twin} and {rank}, within the tolerance."
        return [Finding(kind="replicas differ", message=f"{message} Over many steps, replicas can drift apart.")]

    @cached_property
    def _results(self) -> list[dict[str, torch.Tensor]]:
        return self._group.results()

    @cached_property
    def _differing(self) -> list[tuple[str, int]]:
        """The tensors and ranks that are not the same as their first replica."""
        names = dict.fromkeys(name for results in self._results for name in results)
        twins = [
            (name, rank, self._mesh.first_twin(rank, self._placements[name]))
            for name in names
            for rank in self._mesh.ranks
        ]
        return [
            (n, rank)
            for n, rank, twin in twins
            if twin != rank and not same_bits(self._part(n, rank), self._part(n, twin))
        ]

    def _misfit(self, judge: Judge) -> Verdict | None:
        try:
            found = {rank: verdict for rank in self._mesh.ranks for verdict in self._misfits(judge, rank)}
        except WrongOutputs as error:
            found = {min(parts_that_raised(error), default=0): Verdict(Status.INCORRECT_SHAPE, f"{error}.")}
        if not found:
            return None
        first = next(iter(found.values()))
        self._misfit_ranks = list(found)
        alike = named_ranks(rank for rank, verdict in found.items() if verdict.message == first.message)
        return Verdict(
            first.status, f"On {alike}: {first.message} A kernel sees and makes its rank's part of each tensor."
        )

    def _misfits(self, judge: Judge, rank: int) -> Iterator[Verdict]:
        on_meta = {name: judge.answer.expected[name].to("meta") for name in self._definition.outputs}
        wanted = {
            name: whole[self._mesh.slices(rank, self._placements[name], whole.shape)] for name, whole in on_meta.items()
        }
        return itertools.islice(misfits(self._results[rank], wanted), 1)

    def _shard(self, name: str, value: Any, rank: int) -> Any:
        return shard(value, self._mesh, self._placements[name], rank) if isinstance(value, torch.Tensor) else value

    def _part(self, name: str, rank: int) -> Any:
        return (self._shards[rank] | self._results[rank])[name]

    def _whole(self, name: str, rank: int) -> Any:
        """A whole tensor, joined from the replica that this rank belongs to."""
        ranks = self._mesh.replica(rank, self._placements[name]) if name in self._placements else []
        if not any(name in self._results[member] for member in ranks):
            return self._values[name]
        return joined({member: self._part(name, member) for member in ranks}, self._mesh, self._placements[name])


# Which ranks a wrong result comes from.


@dataclass(frozen=True)
class _RankTensors:
    mesh: Mesh
    placements: Mapping[str, Placement]
    given: Sequence[Mapping[str, Any]]
    results: Sequence[Mapping[str, torch.Tensor]]
    """Each rank's outputs, and the inputs that it changed."""


def _blame(tensors: _RankTensors, answer: Answer, failure: Verdict) -> tuple[list[int], str]:
    wrong, sentences = set[int](), []
    for name in failure.objections:
        if name in failure.comparisons:
            ranks, sentence = _blame_for_values(tensors, answer, name, failure.comparisons[name].allowance)
        else:
            ranks = [rank for rank in tensors.mesh.ranks if name in tensors.results[rank]]
            sentence = f"{name} was changed by {named_ranks(ranks)}."
        wrong.update(ranks)
        sentences.append(sentence)
    return sorted(wrong), " ".join(sentences)


def _blame_for_values(tensors: _RankTensors, answer: Answer, name: str, allowed: Allowance) -> tuple[list[int], str]:
    mesh, placement, whole = tensors.mesh, tensors.placements[name], answer.expected[name]
    parts = [{**given, **results}[name] for given, results in zip(tensors.given, tensors.results, strict=True)]
    if mesh.count(placement, "P") == 1:
        wanted = [shard(whole, mesh, placement, rank) for rank in mesh.ranks]
    elif not (wanted := _summands(tensors, answer, name, allowed)):
        total = joined({rank: parts[rank] for rank in mesh.replica(0, placement)}, mesh, placement)
        if _agree(total, whole, allowance(whole, [], Tolerance(), False)) and whole.element_size() == 2:
            return [], f"{name}'s summands are each rounded to 16 bits, which explains this. Make {name} float32."
        return [], f"{name} is a partial sum, and the sum is wrong. Which rank's part is to blame cannot be told."
    wrong = [rank for rank in mesh.ranks if not _agree(parts[rank], wanted[rank], allowed)]
    if not wrong:
        return [], f"No one rank's part of {name} is outside the tolerance by itself."
    if len(wrong) < len(mesh.ranks):
        twins = {mesh.first_twin(rank, placement) for rank in mesh.ranks if rank not in wrong}
        disagree = any(mesh.first_twin(rank, placement) in twins for rank in wrong)
        lead = f"The replicas of {name} disagree: it" if disagree else name
        others = "others" if len(mesh.ranks) - len(wrong) > 1 else "other"
        return wrong, f"{lead} is wrong on {named_ranks(wrong)}, and right on the {others}."
    return wrong, f"{name} is wrong on every rank.{_missing_reduction(tensors, name, parts, whole, allowed)}"


def _summands(tensors: _RankTensors, answer: Answer, name: str, allowed: Allowance) -> list[torch.Tensor]:
    """The reference's results for each rank's inputs, if those add up to the whole, as a row-parallel layer's do."""
    placement = tensors.placements[name]
    with suppress(Exception):  # a reference need not work on parts
        parts = [answer.outputs_for(given)[name] for given in tensors.given]
        total = joined({rank: parts[rank] for rank in tensors.mesh.replica(0, placement)}, tensors.mesh, placement)
        if total.shape == answer.expected[name].shape and _agree(total, answer.expected[name], allowed):
            return parts
    return []


def _missing_reduction(
    tensors: _RankTensors, name: str, parts: Sequence[torch.Tensor], whole: torch.Tensor, allowed: Allowance
) -> str:
    placement = tensors.placements[name]
    for at in (at for at, entry in enumerate(placement) if entry == "R" and whole.element_size() > 1):
        summed: Placement = (*placement[:at], "P", *placement[at + 1 :])
        if _agree(
            joined({rank: parts[rank] for rank in tensors.mesh.replica(0, summed)}, tensors.mesh, summed),
            whole,
            allowed,
        ):
            return " The sum over the ranks is right: place it as P, or all-reduce it."
    return ""


def _agree(got: torch.Tensor, wanted: torch.Tensor, allowed: Allowance) -> bool:
    return compare(got, wanted, allowed).passed and bias(got, wanted, allowed) is None
