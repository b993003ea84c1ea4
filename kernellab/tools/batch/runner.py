"""A Runner that spreads jobs over a cluster's devices, and redoes those whose Dask worker is lost."""

import asyncio
import hashlib
import json
import math
import os
import secrets
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...errors import BadInput, KernelLabError, first_few
from ...run.job import Attempt, Job, trace_of
from ...run.results import Failure, load_failure
from ...spec.inputs import Excerpt, sha256_of
from ...spec.solution import Solution
from ...spec.trace import Status, Trace, shareable
from ...worker import interrupts
from ...worker.messages import Machine
from . import dask_worker
from .cluster import QUIET_SECONDS, Cluster, DaskWorkerLost, DevicePool, Node, On, Placement, connected, say

# A job that takes its machine down with it must not go on to take all the others.
MOST_LOSSES = 3
_TICK = 0.1
_MOST_NAMED = 8

_Queue = deque[tuple[Job, int]]
"""Jobs, each with the number of workers that it has lost."""
_Answer = tuple[Job, Any]
"""What the Dask worker returned, or a Trace that says why nothing did."""


@dataclass(frozen=True)
class Payload:
    """A job as it is sent: its JSON, and the sources and inputs that the JSON names by their hashes."""

    text: str
    files: dict[str, Excerpt | bytes]

    @classmethod
    def of(cls, job: Job, device: str) -> Self:
        """No path of this machine is in it. Each stored input is a file of its own, so that workloads share it."""
        data, files = job.model_dump(mode="json"), dict[str, Excerpt | bytes]()
        data["settings"]["device"] = device
        for source in dask_worker.sources_in(data):
            content = source["content"].encode(errors="surrogatepass")
            source["content"] = hashlib.sha256(content).hexdigest()
            files[source["content"]] = content
        data["input_files"] = []
        every = [workload["inputs"] for workload in [data["workload"], *(data["full_size"] or ())]]
        for inputs, name, source in [(own, *item) for own in every for item in own.items()]:
            if source["type"] == "safetensors" and name not in job.definition.inputs:
                del inputs[name]
            elif source["type"] == "safetensors":
                excerpt = Excerpt(_unchanged_file(job, source["path"]), frozenset([source["tensor_key"]]))
                source["path"] = sha256 = excerpt.sha256
                files[sha256] = excerpt
                data["input_files"].append({"path": sha256, "sha256": sha256, "size": excerpt.size})
        return cls(json.dumps(data), files)

    async def send_files(self, cluster: Cluster, node: Node, delivered: set[str]) -> None:
        """`delivered` is what the node is known to have, and is added to."""
        if unknown := [sha256 for sha256 in self.files if sha256 not in delivered]:
            for sha256 in await cluster.call(node, dask_worker.lacking, unknown):
                await _upload(cluster, node, sha256, self.files[sha256])
            delivered.update(unknown)


def _unchanged_file(job: Job, path: str) -> Path:
    for file in job.input_files:
        if file.path == path and (found := Path(file.found_at)).is_file() and sha256_of(found) == file.sha256:
            return found
    raise BadInput(f"{path}: changed or went missing during the run. Run again.")


async def _upload(cluster: Cluster, node: Node, sha256: str, content: Excerpt | bytes) -> None:
    name, pieces = (content.file, content.pieces()) if isinstance(content, Excerpt) else ("a source", [content])
    upload = secrets.token_hex(32)
    try:
        for piece in pieces:
            await cluster.call(node, dask_worker.append, upload, piece)
    except BaseException as error:
        with suppress(KernelLabError):
            cluster.start(cluster.call(node, dask_worker.discard, upload))
        if isinstance(error, OSError):
            raise BadInput(f"{name}: {error.strerror}") from None
        raise
    if not await cluster.call(node, dask_worker.finish, upload, sha256):
        raise BadInput(f"{name}: changed during the run. Run again.")


@dataclass(eq=False)
class _Running:
    job: Job
    placement: Placement
    answer: Future[Any]
    losses: int


class ClusterRunner:
    """A job is handed out only when a device is free for it, so a slow job holds up no other."""

    def __init__(self, cluster: Cluster, alike: bool = False) -> None:
        self._cluster, self._alike, self._run = cluster, alike, secrets.token_hex(8)
        self._pools: dict[str | None, DevicePool] = {}
        self._delivered: defaultdict[Node, set[str]] = defaultdict(set)
        self._upload_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._messages: deque[str] = deque()  # said later, as the client's thread may print under another cell
        self._used: set[str] = set()  # the devices that have answered, in words
        self._connection = ExitStack()

    @classmethod
    def connect(cls, on: On, alike: bool) -> Self:
        with ExitStack() as stack:
            runner = cls(stack.enter_context(connected(on)), alike)
            runner._connection = stack.pop_all()
        return runner

    def pool(self, device: str | None) -> DevicePool:
        if device not in self._pools:
            self._pools[device] = DevicePool(self._cluster, device, self._alike)
        return self._pools[device]

    def machines(self, device: str | None) -> list[Machine]:
        (pool := self.pool(device)).wait()
        every = [placement.info.environment for placement in pool.placements]
        kinds = {repr((environment.hardware, environment.libs)): environment for environment in reversed(every)}
        return [Machine(environment=environment) for environment in kinds.values()]

    def groups(self, solutions: Sequence[Solution]) -> list[list[Solution]]:
        """Apart, they spread over the devices, and a kernel's jobs can still share a worker process."""
        return [[solution] for solution in solutions]

    def notes(self) -> list[str]:
        notes = []
        if self._alike and (others := sorted({kind for pool in self._pools.values() for kind in pool.passed_over})):
            notes.append(
                "So that times compare, devices of another kind or with other libraries got no job: "
                f"{'; '.join(others)}."
            )
        if self._used:
            notes.append(f"Run on a Dask cluster: {first_few(sorted(self._used), _MOST_NAMED)}.")
        return notes

    def run(self, jobs: Iterable[Job]) -> Generator[tuple[Job, Trace], None, None]:
        with closing(self._answers(dask_worker.evaluate, jobs)) as answers:
            for job, answer in answers:
                traces = [answer] if isinstance(answer, Trace) else [_received(line, job) for line in answer]
                yield from ((job, trace) for trace in traces)

    def failure(self, job: Job) -> Failure:
        ((_, answer),) = self._answers(dask_worker.failure, [job])
        if isinstance(answer, Trace):
            raise KernelLabError(answer.evaluation and answer.evaluation.message)
        message, tensors = answer
        with tempfile.TemporaryDirectory() as folder:
            Path(path := os.path.join(folder, "failure.safetensors")).write_bytes(tensors)
            return load_failure(path, message)

    def close(self) -> None:
        with self._connection:
            for pool in self._pools.values():
                pool.close()

    def _answers(self, function: Callable[..., Any], jobs: Iterable[Job]) -> Generator[_Answer, None, None]:
        fresh, waiting, running = iter(jobs), _Queue(), list[_Running]()
        try:
            with interrupts.running(lambda: _in_words(running)):
                while True:
                    yield from self._hand_out(function, fresh, waiting, running)
                    if not running:
                        return
                    wait([attempt.answer for attempt in running], _TICK, FIRST_COMPLETED)
                    while self._messages:
                        say(self._messages.popleft())
                    yield from self._collect(waiting, running)
        finally:
            for attempt in running:
                attempt.answer.cancel()

    def _hand_out(
        self, function: Callable[..., Any], fresh: Iterator[Job], waiting: _Queue, running: list[_Running]
    ) -> Iterator[_Answer]:
        while True:
            if not waiting:
                if (job := next(fresh, None)) is None:
                    return
                waiting.append((job, 0))
            job, losses = waiting[0]
            pool, ranks = self.pool(job.settings.device), _ranks_at_once(job)
            if running:
                pool.refresh()
            else:
                pool.wait()
            placements, busy = (
                pool.placements_for(ranks),
                {resource for attempt in running for resource in attempt.placement.resources},
            )
            if placement := next((placement for placement in placements if busy.isdisjoint(placement.resources)), None):
                work = self._send(function, Payload.of(job, placement.info.device), placement)
                running.append(_Running(job, placement, self._cluster.start(work), losses))
            elif placements or not pool.placements:
                return
            else:
                message = f"{ranks} ranks need a Dask worker that has {ranks} GPUs to itself, and there is none."
                yield job, _verdict(job, pool.placements[0], Status.UNSUPPORTED, message)
            waiting.popleft()

    def _collect(self, waiting: _Queue, running: list[_Running]) -> Iterator[_Answer]:
        for attempt in list(running):
            job, placement, pool = attempt.job, attempt.placement, self.pool(attempt.job.settings.device)
            if not attempt.answer.done():
                pool.refresh()
                if pool.has(placement.node):
                    continue
            running.remove(attempt)
            if (answer := _answer_of(attempt)) is not None:
                self._used.add(str(placement))
                yield job, answer
                continue
            pool.forget(placement.node)
            pool.refresh()  # it raises if what was lost is the scheduler
            if attempt.losses + 1 < MOST_LOSSES:
                say(f"Dask worker {placement.node.address} was lost. Its job, of {job.solution.name}, is redone.")
                waiting.appendleft((job, attempt.losses + 1))
            else:
                message = f"{MOST_LOSSES} Dask workers were lost while they had this job. Does it use up their memory?"
                yield job, _verdict(job, placement, Status.RUNTIME_ERROR, message)

    async def _send(self, function: Callable[..., Any], payload: Payload, placement: Placement) -> Any:
        cluster, node, resource = self._cluster, placement.node, placement.info.resource
        if not placement.declared.keys() >= set(placement.resources):
            await cluster.call(node, dask_worker.declare, placement.resources)
        async with self._upload_locks[
            placement.info.machine
        ]:  # or each of its devices would be sent the same file at once
            await payload.send_files(cluster, node, self._delivered[node])
        task = asyncio.ensure_future(cluster.task(node, placement.needs, function, resource, self._run, payload.text))
        try:
            await asyncio.wait([task], timeout=QUIET_SECONDS)
            if not task.done() and not await cluster.call(node, dask_worker.is_serving, resource, self._run):
                self._messages.append(f"Waiting for {placement}, whose Dask worker is busy with other work.")
            return await task
        finally:
            task.cancel()


def _in_words(attempts: list[_Running]) -> str:
    return first_few([attempt.job.describe() for attempt in attempts], _MOST_NAMED, "; ")


def _ranks_at_once(job: Job) -> int:
    return math.prod(job.definition.mesh or ()) if job.settings.ranks == "processes" else 1


def _verdict(job: Job, placement: Placement, status: Status, message: str) -> Trace:
    return trace_of(job, placement.info.environment, Attempt.not_made(status, message))


def _received(answer: str, job: Job) -> Trace:
    """The other machine knows stored inputs only by their hashes."""
    trace = Trace.parse(json.loads(answer), "a Dask worker's answer")
    sampled = (workload for workload in job.full_size or () if workload.uuid == trace.workload.uuid)
    workload = next(sampled) if job.is_failed_sample(trace) else job.workload
    return shareable(trace.model_copy(update={"workload": workload}))


def _answer_of(attempt: _Running) -> Any:
    """None if its worker was lost."""
    if attempt.answer.cancel():
        return None
    try:
        return attempt.answer.result()
    except DaskWorkerLost:
        return None
    except Exception as error:
        kind = BadInput if isinstance(error, BadInput) else KernelLabError
        reason = str(error) if isinstance(error, KernelLabError) else repr(error)
        raise kind(f"A job for {attempt.placement} could not be run. {reason}") from None
