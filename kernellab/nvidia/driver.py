"""Loading and launching kernels through CUDA's driver, in the context that torch uses."""

import ctypes
import functools
from typing import Any

from ..cxx.backend import SLOT_BYTES
from ..cxx.launches import DEFAULT_SHARED, Shape
from ..cxx.observations import note_launch
from ..errors import KernelFault, Unsupported
from .toolkit import INSTALL


class Gpu:
    def __init__(self, index: int) -> None:
        _call("cuInit", 0)
        self._device = _call("cuDeviceGet", index)
        self._context = _call("cuDevicePrimaryCtxRetain", self._device)
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        # The suffix unlocks the instructions that only this very architecture has, such as wgmma.
        self.architecture = f"sm_{major}{minor}" + "a" * (major >= 9)
        self.max_shared = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    def enter(self) -> None:
        """A thread on which torch has done nothing yet has no context."""
        _call("cuCtxSetCurrent", self._context)

    def load(self, cubin: bytes, symbols: list[str]) -> list[Any]:
        self.enter()
        module = _call("cuModuleLoadData", cubin)
        return [_call("cuModuleGetFunction", module, symbol.encode()) for symbol in symbols]

    def _attribute(self, name: str) -> int:
        attribute = getattr(_bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", attribute, self._device))


class Function:
    def __init__(self, gpu: Gpu, handle: Any) -> None:
        self._gpu, self._handle = gpu, _bindings().CUfunction(int(handle))
        self._static_shared, self._max_threads = (
            _call("cuFuncGetAttribute", _function_attribute(name), self._handle)
            for name in ("SHARED_SIZE_BYTES", "MAX_THREADS_PER_BLOCK")
        )
        self._allowed_shared = DEFAULT_SHARED - self._static_shared

    def launch(self, shape: Shape, slots: bytes, stream: int) -> None:
        if refusal := shape.refusal(self._gpu.max_shared, self._static_shared, self._max_threads):
            raise KernelFault(refusal)
        self._gpu.enter()
        if shape.shared > self._allowed_shared:
            _call(
                "cuFuncSetAttribute", self._handle, _function_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES"), shape.shared
            )
            self._allowed_shared = shape.shared
        note_launch()
        # The driver takes the address of each value, and knows from the kernel how many bytes to read there.
        values = ctypes.create_string_buffer(slots)
        first = ctypes.addressof(values)
        addresses = (ctypes.c_void_p * (len(slots) // SLOT_BYTES))(*range(first, first + len(slots), SLOT_BYTES))
        parameters = ctypes.addressof(addresses) if slots else 0
        _call("cuLaunchKernel", self._handle, *shape.grid, *shape.block, shape.shared, stream, parameters, 0)


def _function_attribute(name: str) -> Any:
    return getattr(_bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def _call(name: str, *arguments: Any) -> Any:
    error, *results = getattr(_bindings(), name)(*arguments)
    if error:
        raise KernelFault(f"CUDA's driver failed in {name}: {error.name}")
    return results[0] if results else None


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Unsupported(f"Launching CUDA kernels needs the package cuda-bindings. To get it: {INSTALL}") from None
    return driver
