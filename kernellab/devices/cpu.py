"""The CPU: wall-clock times with warm caches, and Triton and CUDA through the emulators."""

import ctypes
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter_ns
from typing import Any

import torch

from .. import host
from ..cxx.backend import Backend
from ..cxx.observations import unchecked
from ..errors import Unsupported, plural
from ..openmp import threads_apart
from .base import Device, Reading, Stopwatch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_STACKS_PER_THREAD = 32 << 20
_LIBC = ctypes.CDLL(None)


class CpuDevice(Device):
    torch_device = torch.device("cpu")

    def hardware(self) -> str:
        return f"CPU: {host.cpu_name()}, {plural(torch.get_num_threads(), 'thread')}"

    def available_memory(self) -> int:
        return host.available_memory()

    def stopwatch(self) -> Stopwatch:
        return _time

    def synchronize(self) -> None:
        """A call returns when it is done."""

    @contextmanager
    def active(self) -> Iterator[None]:
        if not (host.has_triton() and torch.cuda.is_available()):
            emulate_triton()  # for good: there is no other driver to go back to
            yield
            return
        from triton.runtime import driver

        native = driver.active
        emulate_triton()
        try:
            yield
        finally:
            driver.set_active(native)

    @contextmanager
    def steady(self) -> Iterator[None]:
        with threads_apart(), unchecked():
            yield

    def cuda_backend(self) -> Backend:
        from ..emulate.cuda.backend import Emulator

        return Emulator()

    def take_over_process(self) -> None:
        torch.set_num_threads(min(torch.get_num_threads(), host.cores()))
        emulate_triton()
        if hasattr(_LIBC, "mallopt"):
            # Reuse freed memory, as torch does on a GPU. Otherwise a callable that allocates its outputs is timed
            # with the page faults of a new mapping, and one that is handed them looks faster than it is.
            _LIBC.mallopt(_M_MMAP_MAX, 0)
            _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        if mapped := host.mapped_memory():
            # Let an allocation fail before the system starts killing processes, which may include the notebook.
            limit = mapped + host.available_memory() + _STACKS_PER_THREAD * torch.get_num_threads()
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(
                resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
            )

    def warm_up(self) -> None:
        if host.has_triton():
            from ..emulate.triton.native import runtime

            emulate_triton()
            with suppress(Unsupported):  # the first kernel will say what is missing
                runtime()

    def release_memory(self) -> None:
        if hasattr(_LIBC, "malloc_trim"):
            _LIBC.malloc_trim(0)


def emulate_triton() -> None:
    """From now on, Triton kernels launched in this process run on the CPU."""
    if host.has_triton():
        from triton.runtime import driver

        from ..emulate.triton.driver import cpu_driver

        driver.set_active(cpu_driver())


def _time(call: Callable[[], Any]) -> Reading:
    start = perf_counter_ns()
    result = call()
    return Reading((perf_counter_ns() - start) / 1e6, result)
