"""The compiler and the driver that Triton sees on a CPU, and switching Triton over to them."""

import functools
import hashlib
import linecache
import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from triton import knobs
from triton.backends import Backend, backends
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import CompiledKernel
from triton.runtime.cache import FileCacheManager
from triton.runtime.jit import JITFunction

from ...compat import hide_from_compiler, is_compiler_loaded
from ...compat.triton import DOES_NOT_FIT, Builder, cache_manager, is_driver_of, load_function, replace_autotuning_trial
from ...cuda.backend import MAX_THREADS, Observer
from ...cuda.gpus import REGISTERS, WARP
from ...errors import Unsupported
from .. import gpu, streams
from ..stand_in.callers import state
from ..stand_in.tensors import GPU
from .build import NativeKernel, NeverLoaded, TargetBackend
from .ir import NotLowered
from .launch import Launcher
from .lower import lower

# The compiler's back end: Triton's own up to TTIR, then C.


class FalseCudaTarget(GPUTarget):
    """Under the stand-in for torch.cuda, code that asks Triton is told of NVIDIA's back end too."""


_NAME = "kernellab_cpu"
# Nothing uses it, but a persistent kernel's wrapper divides by it.
_SHARED_BYTES = 1024
# Below 90, Triton itself rewrites tensor descriptors into plain pointers.
_TTIR_CAPABILITY = 80


class CpuBackend(CUDABackend):
    def __init__(self, target: GPUTarget) -> None:
        super().__init__(target)
        # Triton caches the C. The library is cached by that text, so edits that do not change it need no build.
        self.binary_ext = "c"

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend == _NAME or isinstance(target, FalseCudaTarget)

    def parse_options(self, options: dict[str, Any]) -> Any:
        """The C never fuses, so Triton's warning that its default will change does not apply."""
        return super().parse_options({**options, "enable_fp_fusion": False})

    def hash(self) -> str:
        return f"{_own_source_hash()}-{self.target.backend}-{self.target.arch}"

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        return ()

    def add_stages(self, stages: dict[str, Any], options: Any, language: Any) -> None:
        if language.name == "TRITON":
            stages["ttir"] = functools.partial(self._make_ttir, options)
        else:
            stages.update(dict.fromkeys(("glir", "ttgir"), lambda module, metadata: module))  # by Triton's version
        stages["c"] = functools.partial(self._make_c, language.name == "TRITON")

    def _make_ttir(self, options: Any, module: Any, metadata: dict[str, Any]) -> Any:
        metadata["needs_allocator"] = "tt.make_tensor_descriptor" in (text := module.str_nodebug())
        # Triton cannot make pointers of a descriptor's 16-bit minimum or maximum.
        if re.search(r"tt\.descriptor_reduce m(in|ax)\b.*f16", text):
            return module
        return self.make_ttir(module, metadata, options, _TTIR_CAPABILITY)

    def _make_c(self, is_triton: bool, module: Any, metadata: dict[str, Any]) -> bytes:
        """There is none for Gluon, or for what only PTX can say. Such a kernel runs on the engine."""
        target = GPUTarget(_NAME, self.target.arch, WARP)
        metadata.update(
            name=module.get_entry_func_name(), shared=_SHARED_BYTES, warp_size=WARP, target=target, c_source=""
        )
        metadata.setdefault("needs_allocator", False)
        with suppress(NotLowered):
            if is_triton:
                lowered = lower(generic_form(module), metadata["num_warps"] * WARP)
                sites = [{**site, "text": linecache.getline(site["file"], site["line"])} for site in lowered.sites]
                metadata.update(sites=sites, uses=lowered.uses, may_wait=lowered.may_wait, c_source=lowered.source)
                metadata["makes_pointers"] = lowered.makes_pointers
        return str(metadata["c_source"]).encode()


def generic_form(module: Any) -> str:
    """The bindings have no switch for it, but MLIR prints a module that fails verification in generic form.

    An attribute without a dialect prefix makes it fail.
    """
    module.set_attr("generic", Builder(module.context).get_bool_attr(True))
    return str(module.str())


@functools.cache
def _own_source_hash() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


# Autotuning on a CPU takes the first configuration that fits the target. Its time here would say nothing of a GPU's.

_CHOSEN, _PASSED_OVER = [0.0] * 3, [math.inf] * 3
_SETTLED = "a configuration was chosen"  # kept among the arguments, which are made anew for each launch


def _trial(tuner: Any, *args: Any, config: Any, **meta: Any) -> list[float]:
    """In place of timing one configuration. Triton's own flow stays, with its pruning, hooks and cache."""
    if _SETTLED in tuner.nargs:
        return _PASSED_OVER
    if conflicts := meta.keys() & config.kwargs.keys():
        raise ValueError(f"{', '.join(conflicts)} is both given to the kernel and set by triton.autotune.")
    keywords = {**meta, **config.all_kwargs()}
    if config.pre_hook:  # it may set a descriptor's block shape
        config.pre_hook({**tuner.nargs, **keywords})
    try:
        load_function()(tuner.fn.run(*args, **{**keywords, "warmup": True}))
    except DOES_NOT_FIT:
        return _PASSED_OVER
    tuner.nargs[_SETTLED] = True
    return _CHOSEN


# The driver.


class _Utilities:
    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {
            "max_shared_mem": gpu.target().max_block_shared_bytes,
            "max_num_regs": REGISTERS,
            "warpSize": WARP,
            "multiprocessor_count": gpu.multiprocessors(cpu_driver().observer),
        }

    def load_binary(self, name: str, source: bytes, shared: int, device: Any) -> tuple[Any, ...]:
        if is_compiler_loaded():
            hide_from_compiler(JITFunction.run)  # it is hidden already, or this raises
        kernel = NativeKernel(source.decode())
        registers, spills = 32, 0  # a persistent kernel's wrapper divides by the first
        return kernel, kernel, registers, spills, MAX_THREADS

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
    observer: Observer
    """Set by the device that makes this driver the active one."""

    def launcher_cls(self, source: Any, metadata: Any) -> Launcher:
        return Launcher(lambda: self.observer, source, metadata)

    @classmethod
    def is_active(cls) -> bool:
        """Triton must never pick this driver by itself."""
        return False

    def map_python_to_cpp_type(self, type_: str) -> str:
        return type_

    def get_current_target(self) -> Any:
        capability = gpu.target().capability
        return FalseCudaTarget("cuda", capability, WARP) if state.depth else GPUTarget(_NAME, capability, WARP)

    def get_active_torch_device(self) -> Any:
        return GPU if state.depth else torch.device("cpu")

    def get_current_device(self) -> str:
        """A kernel keeps its builds by this, so it must differ from every GPU's number."""
        return f"kernellab {bool(state.depth)} {gpu.target().capability}"

    def get_current_stream(self, device: Any) -> int:
        return streams.entered[-1]

    def get_benchmarker(self) -> Callable[..., list[float]]:
        from triton.testing import do_bench

        return do_bench  # type: ignore[no-any-return]

    def get_device_interface(self) -> _Interface:
        return _Interface()

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: None) -> None:
        """CPU times are taken with warm caches."""


@functools.cache
def cpu_driver() -> CpuDriver:
    backends[_NAME], backends["kernellab_target"] = Backend(CpuBackend, CpuDriver), Backend(TargetBackend, CpuDriver)
    supports = CUDABackend.supports_target
    CUDABackend.supports_target = staticmethod(
        lambda target: supports(target) and not isinstance(target, FalseCudaTarget | NeverLoaded)
    )
    replace_autotuning_trial(CpuDriver, _trial)
    knobs.cache.manager_class = functools.partial(_cache_manager, knobs.cache.manager_class or FileCacheManager)
    # Without a GPU, torch.compile does not know a launch for one, and would compile Triton's Python and ours.
    with suppress(Unsupported):  # `load_binary` says so, if the compiler is in use
        hide_from_compiler(JITFunction.run)
    if unload := getattr(CompiledKernel, "__del__", None):
        # Triton unloads a kernel through whichever driver is active by then, which may not be the one that loaded it.
        CompiledKernel.__del__ = functools.partialmethod(_unload_unless_ours, unload)
    return CpuDriver()


def _cache_manager(usual: Callable[..., Any], key: str, **purpose: bool) -> Any:
    """What the user's own process builds for a GPU stays in Triton's cache."""
    manager = cache_manager if is_driver_of(CpuDriver) else usual
    return manager(key, **purpose)


def _unload_unless_ours(kernel: Any, unload: Callable[[Any], None]) -> None:
    if not isinstance(getattr(kernel, "module", None), NativeKernel | None):
        unload(kernel)
