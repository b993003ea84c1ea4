"""One rank's memory and calls, and the group of all ranks of a kernel on a workload."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...check.compare import same_bits
from ...check.guards import PoisonedAllocations, require_plain
from ...compat import awaited, tree_map_only, without_dispatch_modes
from ...device.base import Reading, Stopwatch
from ...device.memory import Arena, allocate_outputs, named_outputs
from ...errors import Unsupported
from ...lang.base import Built
from ...lang.failures import NEEDS_PROCESSES
from ...run.intervals import median_figures
from ...run.job import Job
from ...run.subject import Call
from ...spec.mesh import Mesh
from ...spec.problem import local_axes, local_definition
from ...spec.trace import Breakdown, Part
from ...worker.harness import Harness

_Result = TypeVar("_Result")


@functools.cache
def device_mesh(*shape: int) -> Any:
    """Cached, as making one is itself a collective, and makes a process group for each row and column."""
    if not (dist.is_available() and dist.is_initialized()):
        raise Unsupported(NEEDS_PROCESSES)
    return dist.device_mesh.init_device_mesh("cuda" if dist.get_backend() == "nccl" else "cpu", shape)


class Rank:
    """One rank's memory and calls. It is the same whether the rank has a process to itself or not."""

    call: Call

    def __init__(self, harness: Harness, job: Job, built: Built, rank: int) -> None:
        self._is_strict = job.settings.rules == "strict"
        self._harness, self._definition = harness, local_definition(job.definition)
        own = local_axes(job.definition, job.workload.axes, rank)
        self._built, self._arena = built.at(own), Arena()
        self._function = self._built.function
        if job.settings.ranks == "processes":
            self._function = functools.partial(_awaiting, self._function)
        self._layouts = dict(
            zip(self._definition.outputs, allocate_outputs(self._definition, own, "meta"), strict=True)
        )
        self._stopwatch: Stopwatch | None = None

    def place(self, values: Mapping[str, Any], guarded: bool, poisoned: bool) -> None:
        self._given, self._is_checked = values, guarded
        inputs, device = self._arena.inputs(values), self._harness.device.torch_device
        passed = self._arena.outputs(self._layouts, device, poisoned) if self._built.takes_outputs else None
        function = functools.partial(self._function, *inputs, *(passed or ()))
        self.call = Call(function, inputs, passed, self._arena.guard() if guarded else [])

    def run(self) -> None:
        call = self.call
        call.allocations = PoisonedAllocations() if self._is_checked and self._is_strict else None
        with call.allocations or nullcontext():
            call.returned = call.function()
        self._keep()

    def time(self, cache: str, align: Callable[[], object] = lambda: None) -> Reading:
        self._stopwatch = self._stopwatch or self._harness.device.stopwatch(cache, align)
        milliseconds, self.call.returned, includes_host_time = self._stopwatch(self.call.function)
        self._keep()
        return Reading(milliseconds, None, includes_host_time)

    def results(self) -> dict[str, torch.Tensor]:
        """Its outputs, and the inputs that it changed."""
        place = self._harness.device.torch_device
        self.call.require_within_bounds(named_outputs(self._definition, self.call.outputs, place))
        outputs = named_outputs(self._definition, self.call.passed or self._returned, place)
        inputs = zip(self._given.items(), self.call.inputs, strict=True)
        changed = {
            name: now for (name, was), now in inputs if isinstance(was, torch.Tensor) and not same_bits(was, now)
        }
        return {name: tensor.detach() for name, tensor in (outputs | changed).items()}

    def _keep(self) -> None:
        """Copy what it returned. That may be a buffer of the cell's, which the next rank in turn overwrites."""
        require_plain(self.call.returned)
        with without_dispatch_modes():  # it is not the kernel's traffic
            self._returned = tree_map_only(torch.Tensor, torch.clone, self.call.returned)


def _awaiting(function: Callable[..., Any], *arguments: Any) -> Any:
    return awaited(function(*arguments))


class Group(ABC):
    """All the ranks of one kernel on one workload."""

    way: str
    """How they run, as a result's table says it."""

    def __init__(self, job: Job, takes_outputs: bool) -> None:
        self.mesh, self.takes_outputs = Mesh.of(job.definition.mesh), takes_outputs
        self._rounds: list[list[float]] = []

    @abstractmethod
    def place(self, shards: Sequence[Mapping[str, Any]], guarded: bool, poisoned: bool) -> None:
        """Give each rank its inputs, for the next `run` or `timed`."""

    @abstractmethod
    def run(self) -> None: ...

    @abstractmethod
    def results(self) -> list[dict[str, torch.Tensor]]: ...

    @abstractmethod
    def tensors(self) -> list[torch.Tensor]:
        """The tensors in this process that the ranks may still be writing to."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _time(self, cache: str) -> list[Reading]: ...

    @abstractmethod
    def _total(self, times: Sequence[float]) -> float: ...

    def timed(self, cache: str) -> Reading:
        readings = self._time(cache)
        times = [reading.milliseconds for reading in readings if reading.milliseconds is not None]
        if len(times) < len(readings):
            return Reading(None, None)
        self._rounds.append(times)
        return Reading(self._total(times), None, any(reading.includes_host_time for reading in readings))

    def breakdown(self, whole: Sequence[float]) -> Breakdown:
        columns = zip(*self._rounds[-len(whole) :], strict=True)  # the earlier rounds were for warming up
        parts = [Part(name=str(rank), **median_figures(times)) for rank, times in enumerate(columns)]
        return Breakdown(name=self.way, kind="rank", parts=parts, **median_figures(whole))


class InTurn(Group):
    way = "in turn"

    def __init__(self, harness: Harness, job: Job, built: Built) -> None:
        super().__init__(job, built.takes_outputs)
        self._announcer = harness.announcer
        self._ranks = [Rank(harness, job, built, rank) for rank in self.mesh.ranks]

    def place(self, shards: Sequence[Mapping[str, Any]], guarded: bool, poisoned: bool) -> None:
        for rank, values in zip(self._ranks, shards, strict=True):
            rank.place(values, guarded, poisoned)

    def run(self) -> None:
        self._on_all(Rank.run)

    def results(self) -> list[dict[str, torch.Tensor]]:
        return self._on_all(Rank.results)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for rank in self._ranks for tensor in rank.call.tensors()]

    def close(self) -> None:
        self._ranks.clear()

    def _time(self, cache: str) -> list[Reading]:
        """The rank that goes first finds the code cold, so a different one does in each round."""
        return self._on_all(lambda rank: rank.time(cache), first=len(self._rounds) % len(self._ranks))

    def _total(self, times: Sequence[float]) -> float:
        return sum(times)

    def _on_all(self, action: Callable[[Rank], _Result], first: int = 0) -> list[_Result]:
        results = {}
        for number in [*self.mesh.ranks[first:], *self.mesh.ranks[:first]]:
            with self._announcer.in_part(number):
                results[number] = action(self._ranks[number])
        return [results[number] for number in self.mesh.ranks]


def named_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"
