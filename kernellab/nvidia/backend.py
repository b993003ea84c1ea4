"""CUDA C++ on a GPU."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

from ..cxx import torch_build
from ..cxx.backend import Arguments, HostEntry, KernelEntry, Loaded
from ..cxx.diagnostics import Rejected
from ..cxx.observations import note_launch
from ..cxx.program import Program
from ..cxx.types import Export, Type, open_library
from ..errors import KernelFault, Unsupported
from . import nvcc, nvrtc
from .driver import Function, Gpu

# What host code launches cannot be seen from here, so its text has to tell.
_LAUNCH = r"<<<|Launch\w*Kernel|\b(cublas|cudnn|cutlass|cub|thrust)"


@dataclass(frozen=True)
class GpuBackend:
    gpu: Gpu
    stream: Callable[[], int]
    joining_default_stream: Callable[[], AbstractContextManager[Any]]
    """Host code that names no stream launches on the default one, which need not be torch's current one."""

    def load(self, program: Program, kernels: Sequence[str], host_function: str | None) -> Loaded:
        if host_function or not nvrtc.understands(program):
            return self._load_library(program, kernels, host_function)
        try:
            cubin = nvrtc.build(program, kernels, self.gpu.architecture)
        except (Rejected, Unsupported) as error:
            if nvrtc.may_suit_nvcc(error):
                with suppress(Unsupported):
                    return self._load_library(program, kernels, None)
            raise
        entries = map(self._kernel, self.gpu.load(cubin.code, cubin.symbols), cubin.types)
        return Loaded(dict(zip(kernels, entries, strict=True)), None)

    def load_extension(self, program: Program, function: str, argument_names: Sequence[str]) -> Callable[..., Any]:
        run = torch_build.import_function(nvcc.build_extension(program, self.gpu.architecture), function)
        may_launch = program.mentions(_LAUNCH)

        def call(*arguments: Any) -> Any:
            if may_launch:
                note_launch()
            with self.joining_default_stream():
                return run(*arguments)

        return call

    def _kernel(self, handle: Any, types: list[Type]) -> KernelEntry:
        function = Function(self.gpu, handle)
        return KernelEntry(types, lambda shape, arguments: function.launch(shape, arguments.slots, self.stream()))

    def _load_library(self, program: Program, kernels: Sequence[str], host_function: str | None) -> Loaded:
        path = nvcc.build_library(program, [*kernels, *filter(None, [host_function])], self.gpu.architecture)
        library = open_library(path)
        library.kernellab_last_error.restype = library.kernellab_call.restype = ctypes.c_char_p
        library.kernellab_driver_function.restype = ctypes.c_void_p
        self.gpu.enter()
        entries = {}
        for number, name in enumerate(kernels):
            export = Export.read(library, number)
            if not (handle := library.kernellab_driver_function(ctypes.c_void_p(export.address))):
                raise Unsupported(f"CUDA cannot load {name}: {(library.kernellab_last_error() or b'').decode()}")
            entries[name] = self._kernel(handle, export.types)
        if not host_function:
            return Loaded(entries, None)
        return Loaded(entries, self._host_entry(library, Export.read(library, len(kernels)), program.mentions(_LAUNCH)))

    def _host_entry(self, library: ctypes.CDLL, export: Export, may_launch: bool) -> HostEntry:
        def call(arguments: Arguments) -> None:
            if may_launch:
                note_launch()
            self.gpu.enter()
            with self.joining_default_stream():
                thrown = library.kernellab_call(ctypes.c_void_p(export.call), arguments.slots)
            error = library.kernellab_last_error()
            if thrown is not None:
                raise KernelFault(f"The host code threw an exception: {thrown.decode(errors='replace')}")
            if error:
                raise KernelFault(f"A launch or a call to CUDA's runtime failed: {error.decode()}")

        return HostEntry(export.types, call)
