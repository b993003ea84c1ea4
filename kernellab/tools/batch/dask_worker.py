"""What runs in a Dask worker: keeping the files that it is sent, listing its devices, and running jobs."""

import asyncio
import hashlib
import json
import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import cache
from ...errors import BadInput, KernelLabError, quoted
from ...run.job import Job
from ...run.runner import LocalRunner
from ...spec.base import Model
from ...spec.inputs import sha256_of
from ...spec.trace import Environment
from ...worker import Worker, is_abandoned, keep_worker_ready
from ...worker.messages import WorkerError

if TYPE_CHECKING:
    from ...worker.harness import Harness

# The files that a machine of the cluster was sent, named by their SHA-256. They stay in the cache.

_HOUR = 3600


def place_of(sha256: str) -> Path:
    """Where a file is kept. Asking marks it as recently used, so that the cache keeps it."""
    place = cache.root() / cache.RECEIVED / _checked(sha256)
    with suppress(OSError):
        if time.time() - place.stat().st_mtime > _HOUR:  # seldom, as a file is hashed again when its time changes
            os.utime(place)
    return place


async def lacking(hashes: list[str]) -> list[str]:
    def is_here(sha256: str) -> bool:
        with suppress(OSError):
            return sha256_of(place_of(sha256)) == sha256
        return False

    return await asyncio.to_thread(lambda: [sha256 for sha256 in hashes if not is_here(sha256)])


async def append(upload: str, piece: bytes) -> None:
    def write() -> None:
        try:
            with cache.writing(_partial(upload)), _partial(upload).open("ab") as file:
                file.write(piece)
            cache.make_room(len(piece))
        except cache.CacheError:
            discard(upload)
            raise

    await asyncio.to_thread(write)


async def finish(upload: str, sha256: str) -> bool:
    """Keep the upload if it has this hash, and say whether it has."""
    partial = _partial(upload)
    if await asyncio.to_thread(sha256_of, partial) != sha256:
        discard(upload)
        return False
    with cache.writing(partial):
        partial.replace(place_of(sha256))
    return True


def discard(upload: str) -> None:
    with suppress(OSError):
        _partial(upload).unlink()


def _partial(upload: str) -> Path:
    return place_of(upload).with_suffix(".partial")


def _checked(name: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", name):
        raise BadInput(f"{quoted(name)} names no file that was sent")
    return name


# The devices that a Dask worker can use. A worker process lists them, so that the Dask worker never loads torch.

_found: dict[str | None, str] = {}


class DeviceInfo(Model):
    resource: str
    """The device's name among Dask's resources. It is the same for all Dask workers that see the device."""
    machine: str
    environment: Environment

    @property
    def device(self) -> str:
        return self.environment.device or "cpu"


async def discover(device: str | None) -> str:
    """As JSON: a DeviceInfo for each device that matches `device`, or the reason why there is none."""
    if device not in _found:
        _found[device] = await asyncio.to_thread(_list_devices, device)
    return _found[device]


def _list_devices(device: str | None) -> str:
    keep_worker_ready()  # the worker takes it at once, but the server has then prepared what all workers need
    try:
        with Worker(device) as worker:
            return json.dumps(
                [found.model_dump() for found in worker.call(_describe_devices, device in (None, "cuda"))]
            )
    except BadInput as error:
        return json.dumps(str(error))
    except WorkerError as error:  # Dask cannot send this kind of error back
        raise KernelLabError(error.fault.message) from None


def _describe_devices(harness: "Harness", every_gpu: bool) -> list[DeviceInfo]:
    import torch

    from ...device.gpu import CudaDevice

    if (opened := harness.device.torch_device).type == "cpu":
        found = {f"CPU-{_cores()}": harness.device.environment()}
    else:
        indices = range(torch.cuda.device_count()) if every_gpu else [opened.index]
        found = {f"GPU-{torch.cuda.get_device_properties(i).uuid}": CudaDevice(i).environment() for i in indices}
    return [
        DeviceInfo(resource=f"kernellab-{name}", machine=socket.gethostname(), environment=environment)
        for name, environment in found.items()
    ]


def _cores() -> str:
    """Dask workers that may run on the same cores of one machine have one CPU between them."""
    marks: list[object] = [socket.gethostname(), sorted(getattr(os, "sched_getaffinity", lambda _: ())(0))]
    with suppress(OSError):  # machines made from one image may share a name
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]


# What a Dask worker does with a job. It holds the device's resource meanwhile, so a device has one job at a time.

# After this long without a job, a worker process ends, and gives back its device's memory.
_IDLE_SECONDS = 3.0


def _unpack(text: str) -> Job:
    """The job of a `Payload`, with the files that it names by their hashes."""
    data = json.loads(text)
    try:
        for source in sources_in(data):
            source["content"] = place_of(source["content"]).read_bytes().decode(errors="surrogatepass")
    except OSError as error:
        raise KernelLabError(f"{error.filename}: went missing during the run. Run again.") from None
    for file in data["input_files"]:
        file["found_at"] = str(place_of(file["sha256"]))
    return Job.parse(data, "the job")


def sources_in(job: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Every source file in a job's JSON."""
    yield from job["modules"]
    for solution in filter(None, [*job["solutions"], job["baseline"]]):
        yield from solution["sources"]


class _Slot:
    """A device's worker process, which the jobs of one run may share."""

    def __init__(self) -> None:
        self._runner, self._lock = LocalRunner(), threading.Lock()
        self._timer = threading.Timer(_IDLE_SECONDS, self._clear)
        self.run = ""

    @contextmanager
    def taken_by(self, run: str) -> Iterator[LocalRunner]:
        with self._lock:
            self._timer.cancel()
            if run != self.run:
                self._runner.close()
            self.run = run
            try:
                with _ending_when_cancelled():
                    yield self._runner
            except BaseException:
                self._runner.close()
                raise
            finally:
                self._timer = threading.Timer(_IDLE_SECONDS, self._clear)
                self._timer.daemon = True
                self._timer.start()

    def _clear(self) -> None:
        with self._lock:
            if threading.current_thread() is self._timer:
                self._runner.close()


_slots: dict[str, _Slot] = {}


async def declare(resources: tuple[str, ...], dask_worker: Any) -> None:
    await dask_worker.set_resources(**dict.fromkeys(resources, 1))


def is_serving(resource: str, run: str) -> bool:
    return resource in _slots and _slots[resource].run == run


def evaluate(resource: str, run: str, payload: str) -> list[str]:
    with _slots.setdefault(resource, _Slot()).taken_by(run) as runner:
        return [trace.to_json() for _, trace in runner.run([_unpack(payload)])]


def failure(resource: str, run: str, payload: str) -> tuple[str, bytes]:
    """The verdict's message, and the file of the failing call's tensors."""
    with _slots.setdefault(resource, _Slot()).taken_by(run) as runner, tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "failure.safetensors")
        return runner.save_failure(_unpack(payload), path), Path(path).read_bytes()


@contextmanager
def _ending_when_cancelled() -> Iterator[None]:
    """Dask cannot stop a thread. It only marks a task that its client has cancelled, or has left behind by dying."""
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    token = is_abandoned.set(lambda: task.state == "cancelled" or worker.status.name in ("closing", "closed"))
    try:
        yield
    finally:
        is_abandoned.reset(token)
