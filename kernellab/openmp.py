"""The pool of threads that torch computes on. Emulated kernels use it too, as a second pool would fight it."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Looking symbols up through torch finds whichever OpenMP library it was built with."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") and hasattr(library, "omp_get_thread_num") else None


@functools.cache
def parallel_address() -> int | None:
    """That of GOMP_parallel, which runs a C function on every thread. None if torch has no OpenMP."""
    library = _library()
    return None if library is None else ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value


@contextmanager
def threads_apart() -> Iterator[None]:
    """Keep the pool's threads on different cores.

    They spin while they wait for one another. When the system puts two on one core, as it may for a second after they
    wake, every parallel operation takes a time slice: milliseconds where it should take microseconds.
    """
    library, count = _library(), torch.get_num_threads()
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

    library.GOMP_parallel(_Task(task), None, count, 0)
