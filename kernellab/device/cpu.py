"""The CPU: wall-clock times, and Triton and CUDA through the emulators."""

import ctypes
import os
import resource
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from time import perf_counter_ns
from typing import Any

import torch

from .. import host
from ..compat import openmp
from ..cuda.backend import Backend, Recorder
from ..cuda.gpus import DEFAULT_TARGET, target_named
from ..errors import Unsupported, plural
from .base import Device, Reading, Stopwatch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_OWN_MAPPING_BYTES, _USUAL_MMAP_MAX = 16 << 20, 65536
_STACKS_PER_THREAD = 32 << 20
_NOTICEABLE_SHARE = 0.15
_LIBC = ctypes.CDLL(None)
_OpenMpTask = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class CpuDevice(Device):
    torch_device = torch.device("cpu")
    default_cache = "warm"
    timer = "wall clock"
    overhead_ms = 0.005
    _owns_allocator = False
    emulates = True

    def hardware(self) -> str:
        return f"CPU: {host.cpu_name()}, {plural(torch.get_num_threads(), 'thread')}"

    def available_memory(self) -> int:
        return host.available_memory()

    def cache_bytes(self) -> int:
        return host.largest_cache_bytes()

    def stopwatch(self, cache: str, align: Callable[[], object] = lambda: None) -> Stopwatch:
        buffer = self.eviction_buffer() if cache == "cold" else None

        def time(call: Callable[[], Any]) -> Reading:
            if buffer is not None:
                buffer.add_(1)  # a plain fill could go around the cache
            align()
            start = perf_counter_ns()
            result = call()
            return Reading((perf_counter_ns() - start) / 1e6, result)

        return time

    def monitor(self) -> Callable[[], Iterable[str]]:
        began, throttled, waited = perf_counter_ns(), host.throttled_seconds(), host.seconds_waiting_for_core()

        def disturbances() -> Iterator[str]:
            noticeable = _NOTICEABLE_SHARE * (perf_counter_ns() - began) / 1e9
            if host.throttled_seconds() - throttled > noticeable:
                yield "The container's CPU quota throttled the run. Lower OMP_NUM_THREADS, or raise the quota."
            elif host.seconds_waiting_for_core() - waited > noticeable:
                yield "Other processes competed for the cores. Close them, and run it again."

        return disturbances

    def own_memory(self) -> list[torch.Tensor]:
        from ..emulate.footprints import Buffer, allocations

        arrays = (each.memory for each in list(allocations) if isinstance(each, Buffer))
        return [torch.from_numpy(array) for array in arrays if array.flags.owndata]

    def setting_up(self, arguments: Any = ()) -> AbstractContextManager[Any]:
        from ..emulate import operators

        return operators.following_places(arguments)

    def checked_call(self, inputs: Any, outputs: Any) -> AbstractContextManager[Any]:
        from ..emulate import operators

        return operators.checked_call([inputs, outputs], self.observer)

    def aim_at(self, target: str | None) -> None:
        from ..emulate import gpu

        gpu.pose_as(target_named(target or DEFAULT_TARGET).architecture)

    def synchronize(self) -> None:
        """A call returns when it is done."""

    @contextmanager
    def active(self) -> Iterator[None]:
        if not (host.has_triton() and torch.cuda.is_available()):
            self.emulate_triton()  # for good: there is no other driver to go back to
            yield
            return
        from triton.runtime import driver

        native = driver.active
        self.emulate_triton()
        try:
            yield
        finally:
            driver.set_active(native)

    def emulate_triton(self) -> None:
        """From now on, Triton kernels launched in this process run on the CPU."""
        if host.has_triton():
            from triton.runtime import driver

            from ..emulate.triton.driver import cpu_driver

            cpu_driver().observer = self.observer
            driver.set_active(cpu_driver())

    def as_gpu(self) -> AbstractContextManager[Any]:
        from ..emulate import stand_in

        return stand_in.standing_in(self.observer)

    @contextmanager
    def steady(self) -> Iterator[None]:
        with _threads_apart(), self.observer.unchecked(), _reusing_memory() if self._owns_allocator else nullcontext():
            yield

    def cuda_backend(self) -> Backend:
        from ..emulate.cuda.backend import Emulator

        return Emulator(self.observer)

    def recording(self, recorder: Recorder) -> AbstractContextManager[None]:
        from ..emulate import gpu

        return gpu.recording(recorder)

    def take_over_process(self) -> None:
        from ..emulate import gpu, stand_in

        gpu.multiply_in_float32()
        torch.set_num_threads(min(torch.get_num_threads(), host.cores()))
        self.emulate_triton()
        stand_in.enter(self.observer)
        self._owns_allocator = hasattr(_LIBC, "mallopt")
        if self._owns_allocator:
            _LIBC.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
            _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        if mapped := host.mapped_memory():
            # Let an allocation fail before the system starts killing processes, which may include the notebook.
            limit = mapped + host.available_memory() + _STACKS_PER_THREAD * torch.get_num_threads()
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(
                resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
            )

    def warm_up(self) -> None:
        self.cuda_backend()
        if host.has_triton():
            from ..emulate.triton.build import build_runtime

            self.emulate_triton()
            with suppress(Unsupported):  # the first kernel will say what is missing
                build_runtime()  # not loaded yet: its file may be damaged while this worker waits

    def release_memory(self) -> None:
        if hasattr(_LIBC, "malloc_trim"):
            _LIBC.malloc_trim(0)


@contextmanager
def _reusing_memory() -> Iterator[None]:
    """As torch does on a GPU. Otherwise a callable that allocates its outputs is timed with the page faults of a new
    mapping, and one that is handed them looks faster than it is. Only for a while, as holes in the heap waste memory.
    """
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    try:
        yield
    finally:
        _LIBC.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)


@contextmanager
def _threads_apart() -> Iterator[None]:
    """Keep torch's threads on different cores.

    They spin while they wait for one another. When the system puts two on one core, as it may for a second after they
    wake, every parallel operation takes a time slice: milliseconds where it should take microseconds.
    """
    library, count = openmp(), torch.get_num_threads()
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if library is None or not 1 < count <= len(cores):
        yield
        return
    before: dict[int, set[int]] = {}

    def pin(thread: int) -> None:
        before[thread] = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores[thread::count])

    try:
        _on_each_thread(library, count, pin)
        yield
    finally:
        _on_each_thread(library, count, lambda thread: os.sched_setaffinity(0, before.get(thread, cores)))


def _on_each_thread(library: ctypes.CDLL, count: int, action: Callable[[int], None]) -> None:
    def task(_: object) -> None:
        with suppress(OSError):
            action(library.omp_get_thread_num())

    library.GOMP_parallel(_OpenMpTask(task), None, count, 0)
