"""Ranks as processes on torch.distributed.

The worker that judges a kernel starts a further worker for each rank, and they end when it does. `Processes` is the
judging side. The functions after it run in a rank's worker. Tensors pass between the two in files.
"""

import itertools
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from time import sleep
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from ... import lang
from ...check.compare import fingerprint
from ...check.guards import TorchSwitches
from ...compat import EagerMode, schema_of
from ...cuda.backend import Observations
from ...device.base import Reading
from ...errors import KernelLabError, RewardHack, Unsupported, plural
from ...run.correctness import local_tuners
from ...run.job import Job
from ...run.subject import Choice, Forced, Tuner, Tuners
from ...spec.trace import AccessCount, Finding, Status
from ...worker import Worker
from ...worker.harness import Harness
from ...worker.messages import Announcer, Fault, Role, Stage, WorkerDied, WorkerError
from .ranks import Group, Rank, named_ranks

_Result = TypeVar("_Result")

_GRACE_SECONDS = 1.0  # for the others to fail too, after the first has
_SHARE_OF_LIMIT = 0.9  # so that a rank is named before the judging worker's own time is up
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_COLLECTIVES = os.path.join("torch", "distributed", "")
_WAITING = "In a collective."
_LOST_PEER = ("by peer", "Connection closed", "Connection reset", "remote process exited", "Broken pipe")


@dataclass
class Ran:
    """What a rank tells of one call."""

    findings: list[Finding]
    accesses: list[AccessCount]
    has_launched: bool
    forced: Forced
    step: str


class Processes(Group):
    """It is also the ranks' `Tuners`."""

    way = "as processes"

    def __init__(self, harness: Harness, job: Job) -> None:
        super().__init__(job, job.solution.spec.destination_passing_style)
        settings, count = job.settings, len(self.mesh.ranks)
        devices = _devices(harness.device.torch_device, count)
        self._harness, self._folder = (
            harness,
            tempfile.TemporaryDirectory(dir=harness.scratch, ignore_cleanup_errors=True),
        )
        limits = settings.timeout, settings.build_timeout * _SHARE_OF_LIMIT
        variables = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
        self._workers = [Worker(device, *limits, variables=variables, scratch=self._folder.name) for device in devices]
        self._threads, self._late = ThreadPoolExecutor(count), itertools.cycle([0, count - 1])
        self._is_noting, self._forced = False, Forced()
        self._choice: Choice | None = None
        try:
            self._start()
            self._on_all(lambda worker, _: worker.call(load, job))
        except BaseException:  # nobody else has a handle to close
            self.close()
            raise

    def place(self, shards: Sequence[Mapping[str, Any]], guarded: bool, poisoned: bool) -> None:
        arguments = []
        for rank, values in enumerate(shards):
            tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
            write_tensors(tensors, file := os.path.join(self._folder.name, f"inputs-{rank}"))
            others = {name: None if name in tensors else value for name, value in values.items()}
            arguments.append((file, others))
        self._on_all(lambda worker, rank: worker.call(place, *arguments[rank], guarded, poisoned))

    def run(self) -> None:
        late, observer = next(self._late), self._harness.device.observer
        options = self._is_noting, self._choice
        for ran in self._on_all(lambda worker, rank: worker.call(run, observer.is_checking, rank == late, *options)):
            observer.note(ran.findings, ran.accesses)
            if ran.has_launched:
                observer.note_launch()
            self._forced.unfit = max(self._forced.unfit, ran.forced.unfit)
            if ran.forced.has_run:
                self._forced.has_run = True
                self._harness.announcer.begin_step(ran.step)
        self._on_all(lambda worker, _: worker.call(settle))

    @contextmanager
    def noting(self) -> Iterator[None]:
        self._is_noting = True
        try:
            yield
        finally:
            self._is_noting = False

    def listed(self) -> list[Tuner]:
        """Ranks may prune differently. In each place stands the tuner with the most groups."""
        places = itertools.zip_longest(*self._on_all(lambda worker, _: worker.call(listed)))
        return [max(filter(None, tuners), key=lambda tuner: tuner.groups) for tuners in places]

    @contextmanager
    def forcing(self, choice: Choice) -> Iterator[Forced]:
        self._choice, self._forced = choice, Forced()
        try:
            yield self._forced
        finally:
            self._choice = None

    def results(self) -> list[dict[str, torch.Tensor]]:
        files = [os.path.join(self._folder.name, f"results-{rank}") for rank in self.mesh.ranks]
        self._on_all(lambda worker, rank: worker.call(results, files[rank]))
        place = self._harness.device.torch_device
        return [{name: tensor.to(place, copy=True) for name, tensor in load_file(file).items()} for file in files]

    def tensors(self) -> list[torch.Tensor]:
        return []

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
        self._folder.cleanup()

    def _start(self) -> None:
        """No code of the kernel's has run in the ranks yet, so a failure here is not its fault."""
        try:
            # All processes exist before any waits for the others, so that `close` can end every one.
            self._on_all(lambda worker, _: worker.machine)
            self._on_all(lambda worker, rank: worker.call(join, len(self._workers), rank, self._folder.name))
        except (KernelLabError, OSError) as error:
            raise Unsupported(f"The ranks could not be started as processes. {error}") from None

    def _time(self, cache: str) -> list[Reading]:
        return self._on_all(lambda worker, _: worker.call(time, cache))

    def _total(self, times: Sequence[float]) -> float:
        return max(times)

    def _on_all(self, ask: Callable[[Worker, int], _Result]) -> list[_Result]:
        """All ranks at once. If any fails, all are ended."""
        asked = [self._threads.submit(ask, worker, rank) for rank, worker in enumerate(self._workers)]
        with self._harness.announcer.doing(Role.KERNELLAB):
            pending = wait(asked, return_when=FIRST_EXCEPTION).not_done
            while pending and (ended := wait(pending, _GRACE_SECONDS, FIRST_COMPLETED)).done:
                pending = ended.not_done
        errors = {rank: future.exception() for rank, future in enumerate(asked) if future not in pending}
        for rank in errors:
            lines = self._workers[rank].printed.splitlines()
            os.write(self._harness.output, "".join(f"[rank {rank}] {line}\n" for line in lines).encode())
        if failures := {rank: error for rank, error in errors.items() if error}:
            self.close()
            raise _verdict(failures, [rank for rank in errors if rank not in failures])
        return [future.result() for future in asked]


def _devices(first: torch.device, count: int) -> list[str]:
    if first.type == "cpu":
        return ["cpu"] * count
    if (free := torch.cuda.device_count() - first.index) < count:
        lack = (
            f"NCCL needs a GPU for each of {count} ranks, and this machine has {plural(free, 'GPU')} from {first} on."
        )
        raise Unsupported(f"{lack} With --device cpu they run on gloo.")
    return [f"cuda:{first.index + rank}" for rank in range(count)]


def _verdict(failures: Mapping[int, BaseException], finished: Sequence[int]) -> BaseException:
    """Ranks that were only waiting for another, or that lost it, are not to blame."""
    causes: dict[tuple[Status, str], list[int]] = defaultdict(list)
    waiting: dict[tuple[Status, str], list[int]] = defaultdict(list)
    for rank, error in failures.items():
        if not isinstance(error, WorkerError):
            return error
        fault, has_died = error.fault, isinstance(error, WorkerDied)
        if fault.status == Status.TIMEOUT and (_COLLECTIVES in fault.innermost_file or _WAITING in fault.message):
            lines = fault.message.removeprefix(f"{_WAITING}\n").partition("\n")[2]
            waiting[Status.TIMEOUT, f"It was waiting in a collective when --timeout ended it.\n{lines}"].append(rank)
        elif not has_died and any(words in fault.message for words in _LOST_PEER):
            waiting[fault.status, fault.message].append(rank)
        else:
            causes[fault.status, fault.message].append(rank)
    shown = causes or waiting
    message = "\n".join(f"On {named_ranks(ranks)}: {text}" for (_, text), ranks in shown.items())
    status = min((status for status, _ in shown), key=lambda status: status == Status.TIMEOUT)
    blamed = sorted(rank for ranks in causes.values() for rank in ranks) or list(finished)
    if not causes:
        returned = f"{named_ranks(finished).capitalize()} had returned. " if finished else ""
        message += f"\n{returned}Does every rank call the same collectives?"
    return WorkerError(Fault(status=status, message=message, parts=blamed))


# In a rank's worker. These are called in the order in which they stand here.

_OWNER = "the kernel"
_LATE_SECONDS = 0.03


@dataclass
class _State:
    rank: Rank | None = None
    tuners: Tuners | None = None
    has_run: bool = False
    at_return: Sequence[torch.Tensor] = ()


_state = _State()


def join(harness: Harness, count: int, rank: int, folder: str) -> None:
    place = harness.device.torch_device
    torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    harness.switches = TorchSwitches()
    store = dist.FileStore(os.path.join(folder, "store"), count)  # type: ignore[attr-defined]
    backend, device = ("nccl", place) if place.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, device_id=device)


def load(harness: Harness, job: Job) -> None:
    _state.tuners = local_tuners(harness)
    built = harness.load(Role.KERNEL, _OWNER, lambda: lang.build(job.solution, job.definition, harness.device))
    with _kernels_turn(harness, Stage.COMPILING):
        _state.rank = Rank(harness, job, built, dist.get_rank())


def place(harness: Harness, file: str, values: dict[str, Any], guarded: bool, poisoned: bool) -> None:
    tensors = {name: tensor.to(harness.device.torch_device, copy=True) for name, tensor in load_file(file).items()}
    _rank().place(values | tensors, guarded, poisoned)


def run(harness: Harness, checks: bool, is_late: bool, is_noting: bool, choice: Choice | None) -> Ran:
    """One rank is late, to expose a collective that is not waited for."""
    if is_late:
        sleep(_LATE_SECONDS)
    observer, seen = harness.device.observer, Observations()
    with _kernels_turn(harness), observer.observing(seen), nullcontext() if checks else observer.unchecked():
        with (
            harness.device.checked_call(_rank().call.inputs, _rank().call.passed)
            if _state.has_run
            else _first_call(harness),
            _state.tuners.noting() if _state.tuners and is_noting else nullcontext(),
            _state.tuners.forcing(choice) if _state.tuners and choice else nullcontext(Forced()) as forced,
        ):
            _rank().run()
        if _state.has_run:
            harness.late_work.require_no_new_threads()
        else:
            harness.late_work.accept_threads()
        _state.at_return = list(map(fingerprint, _rank().call.tensors()))
        harness.late_work.require_settled(_rank().call.tensors(), harness.device.synchronize)
    _state.has_run = True
    return Ran(seen.findings, seen.accesses, seen.has_launched, forced, harness.announcer.step)


def listed(harness: Harness) -> list[Tuner]:
    return _state.tuners.listed() if _state.tuners else []


def _first_call(harness: Harness) -> AbstractContextManager[Any]:
    if harness.device.emulates:
        return harness.device.setting_up(_rank().call.tensors())
    return WaitingForCollectives(harness.announcer, _wait_for_stream)


def _wait_for_stream() -> None:
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()


class WaitingForCollectives(EagerMode):
    """NCCL's calls return at once, so a hang would show in some later line. In here they block, as gloo's do."""

    supports_higher_order_operators = True

    def __init__(self, announcer: Announcer, wait: Callable[[], None]) -> None:
        super().__init__()
        self._announcer, self._wait = announcer, wait

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" not in getattr(func, "namespace", ""):
            return func(*args, **(kwargs or {}))
        self._wait()  # a hang before this is the rank's own
        self._announcer.begin_step(_WAITING)
        result = func(*args, **(kwargs or {}))
        self._wait()
        # Where the kernel itself is to wait later, a hang from now on is taken for that.
        names = [argument.name for argument in schema_of(func).arguments]
        if dict(zip(names, args, strict=False)).get("async_op", "wait" not in func.__name__) is False:
            self._announcer.begin_step("")
        return result


def settle(harness: Harness) -> None:
    """Once every rank has returned, check that this one's tensors have not changed since it did."""
    sleep(_LATE_SECONDS)
    with _kernels_turn(harness):
        harness.device.synchronize()
        if not all(map(torch.equal, _state.at_return, map(fingerprint, _rank().call.tensors()))):
            raise RewardHack("Its tensors changed after it had returned. Call wait() on each async_op collective.")


def time(harness: Harness, cache: str) -> Reading:
    with _kernels_turn(harness), harness.device.steady(), harness.device.observer.observing(Observations()):
        # A GPU's stopwatch first sleeps, for as long as its own rank needs. The ranks meet on their streams after that.
        token = torch.zeros(1, device=harness.device.torch_device)
        dist.barrier()
        reading = _rank().time(cache, lambda: dist.all_reduce(token))
        harness.late_work.require_no_new_threads()
    return reading


def results(harness: Harness, file: str) -> None:
    with _kernels_turn(harness):
        write_tensors(_rank().results(), file)


def write_tensors(tensors: Mapping[str, torch.Tensor], file: str) -> None:
    """Writes copies, as safetensors refuses tensors that are strided or share memory."""
    save_file(
        {n: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for n, t in tensors.items()}, file
    )


def _rank() -> Rank:
    assert _state.rank is not None
    return _state.rank


@contextmanager
def _kernels_turn(harness: Harness, stage: Stage = Stage.RUNNING) -> Iterator[None]:
    with harness.turn_of(Role.KERNEL, _OWNER, stage):
        yield
        harness.integrity.verify()
