"""All that differs between a GPU and a CPU."""

import platform
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from .. import __version__, host
from ..cuda.backend import Backend, Observer
from ..spec.trace import Environment


class Reading(NamedTuple):
    milliseconds: float | None
    """None when the stopwatch had to adjust itself, and the call is worth timing again."""
    result: Any
    """What the call returned, so that freeing it is not timed."""
    includes_host_time: bool = False


Stopwatch = Callable[[Callable[[], Any]], Reading]


class Span(NamedTuple):
    """From the start of a call's first work on a GPU to the end of its last, over all streams."""

    milliseconds: float
    launches: list[tuple[str, float]]
    is_awaited: bool
    """Whether the current stream waited for all of it."""


@dataclass
class Timeline:
    """Of the calls that stopwatches have timed while it was open. The last two fields are filled as it closes."""

    by_events: list[float | None] = field(default_factory=list)
    """None where the host was too slow."""
    spans: list[Span | None] = field(default_factory=list)
    trouble: str = ""


class Device(ABC):
    torch_device: torch.device
    default_cache: Literal["warm", "cold"]
    timer: str
    """What its stopwatches read."""
    overhead_ms: float
    """About the time of a launch that does nothing."""
    emulates = False
    """Whether Triton and CUDA run through the emulators, which count their traffic."""

    def __init__(self) -> None:
        self.observer = Observer()
        self._eviction_buffer: Callable[[], torch.Tensor | None] = lambda: None

    def eviction_buffer(self) -> torch.Tensor:
        """Twice the size of the cache. Stopwatches share it, and it is freed with the last of them."""
        if (buffer := self._eviction_buffer()) is None:
            buffer = torch.zeros(2 * self.cache_bytes(), dtype=torch.uint8, device=self.torch_device)
            self._eviction_buffer = weakref.ref(buffer)
        return buffer

    @abstractmethod
    def hardware(self) -> str: ...

    @abstractmethod
    def available_memory(self) -> int: ...

    @abstractmethod
    def cache_bytes(self) -> int:
        """The size of its largest cache."""

    @abstractmethod
    def stopwatch(self, cache: str, align: Callable[[], object] = lambda: None) -> Stopwatch:
        """A timer for repeated calls of one callable, with a "warm" or a "cold" cache.

        `align` is the last thing before each call, so that several processes can start together.
        """

    def timeline(self) -> AbstractContextManager[Timeline | None]:
        """A finer record of what the stopwatches that are made in here time, if one can be had."""
        return nullcontext()

    def delay(self, inputs: Iterable[torch.Tensor]) -> None:
        """Let their values arrive late, as they do when the work before a call is still running."""
        return

    @abstractmethod
    def monitor(self) -> Callable[[], Iterable[str]]:
        """Call this before timing, and what it returns after, for sentences on what disturbed the run."""

    def own_memory(self) -> list[torch.Tensor]:
        """The bytes that CUDA code has from cudaMalloc and as variables, where they can be listed."""
        return []

    def setting_up(self, arguments: Any = ()) -> AbstractContextManager[Any]:
        """Around a kernel's top-level code and its first call, whose tensors it may keep."""
        return nullcontext()

    @abstractmethod
    def checked_call(self, inputs: Any, outputs: Any) -> AbstractContextManager[Any]:
        """Around a call that is checked and not timed, to bring out faults that would otherwise hide."""

    @abstractmethod
    def aim_at(self, target: str | None) -> None:
        """From now on, answer for this GPU where there is no real one."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work, and raise if some of it failed."""

    @abstractmethod
    def active(self) -> AbstractContextManager[Any]:
        """Send kernel launches to this device for a while, in a process that is the user's."""

    @abstractmethod
    def as_gpu(self) -> AbstractContextManager[Any]:
        """For a while, let kernels and references that were written for a GPU believe that they have one."""

    @abstractmethod
    def steady(self) -> AbstractContextManager[Any]:
        """Hold off, for a while, what would make times erratic or is not part of them."""

    @abstractmethod
    def cuda_backend(self) -> Backend:
        """What builds and launches CUDA C++ here."""

    @abstractmethod
    def take_over_process(self) -> None:
        """Set up a worker process to run on this device and nothing else."""

    @abstractmethod
    def warm_up(self) -> None:
        """Do ahead of time what the first kernel would wait for."""

    @abstractmethod
    def release_memory(self) -> None: ...

    def environment(self) -> Environment:
        libs = {"kernellab": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
        if host.has_triton():
            import triton

            libs["triton"] = triton.__version__
        return Environment(hardware=self.hardware(), libs=libs, device=str(self.torch_device))
