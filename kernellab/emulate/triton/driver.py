"""The driver that Triton sees, and switching Triton over to it."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.backends import Backend, backends
from triton.backends.driver import DriverBase
from triton.compiler import CompiledKernel

from ... import host
from .backend import TARGET, CpuBackend
from .launcher import Launcher
from .native import NativeKernel

_MAX_THREADS = 1024
_TUNING_SECONDS, _TUNING_CALLS = 0.02, 10


class _Utilities:
    def get_device_properties(self, device: Any) -> dict[str, int]:
        """An H100's limits, with a multiprocessor for each core."""
        return {"max_shared_mem": 232448, "max_num_regs": 65536, "warpSize": 32, "multiprocessor_count": host.cores()}

    def load_binary(self, name: str, source: bytes, shared: int, device: Any) -> tuple[Any, ...]:
        kernel = NativeKernel(source.decode())
        registers = spills = 0
        return kernel, kernel, registers, spills, _MAX_THREADS

    def unload_module(self, module: Any) -> None:
        """Reached only by a GPU's kernel that is collected while this driver is active. It stays loaded."""


class _Event:
    def __init__(self, enable_timing: bool = True) -> None:
        self.seconds = 0.0

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end.seconds - self.seconds) * 1e3


class _Interface:
    """What `triton.testing.do_bench` needs of a device."""

    Event = _Event

    def synchronize(self) -> None:
        """A launch returns when it is done."""


class CpuDriver(DriverBase):
    utils = _Utilities()
    launcher_cls = Launcher

    @classmethod
    def is_active(cls) -> bool:
        """Triton must never pick this driver by itself."""
        return False

    def map_python_to_cpp_type(self, type_: str) -> str:
        return type_

    def get_current_target(self) -> Any:
        return TARGET

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_device(self) -> str:
        """A kernel keeps its builds by this, so it must differ from every GPU's number."""
        return str(TARGET.backend)

    def get_current_stream(self, device: Any) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _time_for_autotuning

    def get_device_interface(self) -> _Interface:
        return _Interface()

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: None) -> None:
        """CPU times are taken with warm caches."""


def _time_for_autotuning(call: Callable[[], Any], quantiles: Sequence[float], **options: Any) -> list[float]:
    call()  # builds it
    times: list[float] = []
    while sum(times) < _TUNING_SECONDS and len(times) < _TUNING_CALLS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return [sorted(times)[int(quantile * (len(times) - 1))] * 1e3 for quantile in quantiles]


@functools.cache
def cpu_driver() -> CpuDriver:
    backends[TARGET.backend] = Backend(CpuBackend, CpuDriver)
    if unload := getattr(CompiledKernel, "__del__", None):
        # Triton unloads a kernel through whichever driver is active by then, which may not be the one that loaded it.
        CompiledKernel.__del__ = functools.partialmethod(_unload_unless_ours, unload)
    return CpuDriver()


def _unload_unless_ours(kernel: Any, unload: Callable[[Any], None]) -> None:
    if not isinstance(getattr(kernel, "module", None), NativeKernel | None):
        unload(kernel)
