"""An NVIDIA GPU: its clocks, its streams, and what else is going on with it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from .. import host
from ..compat import gpu_sleep, is_profiling
from ..cuda.backend import Backend
from ..cuda.driver import Gpu, GpuBackend
from ..errors import Unsupported
from ..spec.trace import Environment
from .base import Device, Stopwatch, Timeline
from .gpu_clock import LONGEST_SLEEP, NO_RECORD, EventStopwatch, recording

_gpu = cache(Gpu)


class CudaDevice(Device):
    default_cache = "cold"
    timer = "events"
    overhead_ms = 0.003

    def __init__(self, index: int) -> None:
        super().__init__()
        self.torch_device = torch.device("cuda", index)
        self._timeline: Timeline | None = None
        self._has_cupti = not torch.version.hip

    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.torch_device)

    def environment(self) -> Environment:
        environment = super().environment()
        own = {"hip": torch.version.hip} if torch.version.hip else {"cuda": str(torch.version.cuda)}
        return environment.model_copy(update={"libs": environment.libs | own})

    def available_memory(self) -> int:
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def cache_bytes(self) -> int:
        return int(torch.cuda.get_device_properties(self.torch_device).L2_cache_size)

    def stopwatch(self, cache: str, align: Callable[[], object] = lambda: None) -> Stopwatch:
        return EventStopwatch(self.eviction_buffer().zero_ if cache == "cold" else lambda: None, align, self._timeline)

    @contextmanager
    def timeline(self) -> Iterator[Timeline | None]:
        if not self._has_cupti or is_profiling():  # CUPTI has one subscriber
            yield None
            return
        self._timeline = timeline = Timeline()
        try:
            with recording(timeline):
                yield timeline
        finally:
            self._timeline = None
        self._has_cupti = timeline.trouble != NO_RECORD

    def monitor(self) -> Callable[[], Iterable[str]]:
        return lambda: disturbances(str(torch.cuda.get_device_properties(self.torch_device).uuid))

    def aim_at(self, target: str | None) -> None:
        """This one answers for itself."""

    @contextmanager
    def checked_call(self, inputs: Any, outputs: Any) -> Iterator[None]:
        """Hold back work on other streams, so that any which the current one does not wait for is plainly late.

        `with torch.cuda.stream(…)` switches by `set_stream`, and `with stream` by a method of its base class.
        """
        if self._timeline:  # CUPTI shows such work, and would take a sleep for the end of a call
            yield
            return
        delayed = {torch.cuda.current_stream()}

        def delaying(switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def switch_and_delay(stream: Any) -> Any:
                returned = switch(stream)
                if stream is not None and stream not in delayed and not torch.cuda.is_current_stream_capturing():
                    delayed.add(stream)
                    gpu_sleep(4 * LONGEST_SLEEP)
                return returned

            return switch_and_delay

        with (
            mock.patch.object(torch.cuda, "set_stream", delaying(torch.cuda.set_stream)),
            mock.patch.object(torch.cuda.Stream, "__enter__", delaying(torch.cuda.Stream.__enter__)),
        ):
            yield

    def delay(self, inputs: Iterable[torch.Tensor]) -> None:
        """Until then they hold NaN. Integers are left alone, as a wrong index would ruin the context."""
        floats = [x.detach() for x in inputs if x.is_floating_point() and x.element_size() > 1 and x.is_contiguous()]
        values = [tensor.clone() for tensor in floats]
        for tensor in floats:
            tensor.fill_(torch.nan)
        self.synchronize()
        gpu_sleep(2 * LONGEST_SLEEP)
        for tensor, value in zip(floats, values, strict=True):
            tensor.copy_(value)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def active(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.torch_device)

    def as_gpu(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def steady(self) -> AbstractContextManager[Any]:
        """A GPU's clocks are its owner's to set."""
        return nullcontext()

    def cuda_backend(self) -> Backend:
        if torch.version.hip:
            raise Unsupported("CUDA needs an NVIDIA GPU, and this torch is for ROCm. `--device cpu` checks it.")

        def stream() -> int:
            return torch.cuda.current_stream(self.torch_device).cuda_stream

        return GpuBackend(_gpu(self.torch_device.index), stream, self._joining_default_stream, self.observer)

    def take_over_process(self) -> None:
        torch.cuda.set_device(self.torch_device)

    def warm_up(self) -> None:
        torch.zeros(1, device=self.torch_device)  # creates the context
        if host.has_triton():
            from triton.runtime import driver

            driver.active.get_current_target()  # builds Triton's own helper library

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    @contextmanager
    def _joining_default_stream(self) -> Iterator[None]:
        current, default = torch.cuda.current_stream(self.torch_device), torch.cuda.default_stream(self.torch_device)
        is_apart = current != default and not torch.cuda.is_current_stream_capturing()
        if is_apart:
            default.wait_stream(current)
        yield
        if is_apart:
            current.wait_stream(default)


# What else is going on with a GPU. It only reads: a GPU's clocks are its owner's to set.

_THROTTLES = {0x4: "its power cap", 0x8: "a hardware limit", 0x20: "heat", 0x40: "heat", 0x80: "its power supply"}
_OWN_CONTEXTS = 3  # the notebook's, this worker's, and a spare worker's


def disturbances(uuid: str) -> Iterator[str]:
    with suppress(Exception):  # NVML may be missing, or may not answer in a container
        import pynvml

        pynvml.nvmlInit()
        device = pynvml.nvmlDeviceGetHandleByUUID(uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}")
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(device)
        if causes := dict.fromkeys(cause for bit, cause in _THROTTLES.items() if reasons & bit):
            yield f"The GPU was throttled by {' and '.join(causes)}. Let it cool, or ask its owner to fix its clocks."
        if _has_other_processes([process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(device)]):
            yield "Another process is on this GPU, and may have slowed the run. See nvidia-smi, or change --device."


def _has_other_processes(pids: list[int]) -> bool:
    if os.getpid() not in pids:  # in a container, NVML gives the host's numbers
        return len(pids) > _OWN_CONTEXTS
    server = os.getppid()
    return any(pid not in (os.getpid(), _parent(server)) and _parent(pid) != server for pid in pids)


def _parent(pid: int) -> int | None:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None
