"""The back end for CUDA on the CPU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ...cuda import compiler, nvcc, nvrtc
from ...cuda.backend import SLOT_BYTES, Arguments, HostEntry, KernelEntry, Loaded, Observer, Shape
from ...cuda.program import Export, Program, Type
from ...errors import KernelFault, Unsupported
from .. import gpu, graphs, streams
from ..ptx.table import engine
from .build import build
from .kernels import DeviceKernel, LoadedUnit, memory_of_all, with_reachable
from .runtime import Call, Library, tagged


class Emulator:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def stream(self) -> int:
        return streams.entered[-1]

    def load(self, program: Program, kernels: Sequence[str], host_function: str | None) -> Loaded:
        target, names = gpu.target().target, [*kernels, *filter(None, [host_function])]
        with self._compiling():
            if not host_function and (cubin := nvrtc.build_if_able(program, kernels, target)):
                unit = LoadedUnit(cubin.unit, program)
                compiled = zip(kernels, cubin.symbols, cubin.types, strict=True)
                return Loaded(
                    {name: self._entry(name, unit.kernel(symbol, name), types) for name, symbol, types in compiled},
                    None,
                )
            library = Library(*build(program, lambda own, flags: nvcc.compile_library(own, names, target, flags)))
        exports = [Export.read(library.code, number) for number in range(len(names))]
        entries = {
            name: self._entry(name, library.kernel_at(one.address), one.types)
            for name, one in zip(kernels, exports, strict=False)
        }
        if not host_function:
            return Loaded(entries, None)
        return Loaded(
            entries,
            HostEntry(exports[-1].types, _capturable(functools.partial(self._call, library, exports[-1]))),
        )

    def load_module(self, program: Program) -> ModuleType:
        from .extension import load_module

        with self._compiling():
            return load_module(program, self._observer)

    def load_extension(self, program: Program, function: str, argument_names: Sequence[str]) -> Callable[..., Any]:
        run: Callable[..., Any] = compiler.function_of(self.load_module(program), function).named(argument_names)
        return streams.joining_default()(run)

    def _entry(self, name: str, kernel: DeviceKernel, types: list[Type]) -> KernelEntry:
        def launch(shape: Shape, arguments: Arguments) -> None:
            if recorder := gpu.recorder():
                return recorder.launched(kernel.binary, shape, None)
            if refusal := kernel.refusal(shape):
                raise KernelFault(refusal)
            slots = [arguments.slots[at : at + SLOT_BYTES] for at in range(0, len(arguments.slots), SLOT_BYTES)]
            kernel.run(self._observer, shape, slots, with_reachable(memory_of_all(arguments.tensors)))

        if recorder := gpu.recorder():
            recorder.loaded(name, kernel.binary)
        return KernelEntry(types, _capturable(launch))

    def _call(self, library: Library, export: Export, arguments: Arguments) -> None:
        memory = memory_of_all(arguments.tensors)
        with streams.joining_default():
            library.run(Call(self._observer, lambda: memory), export.call, tagged(arguments.slots, memory))

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """The engine is built meanwhile, if this is its first use. A build that cannot be made here may be caught."""
        try:
            if recorder := gpu.recorder():
                with recorder.compiling():
                    yield
            else:
                with ThreadPoolExecutor(1) as pool:
                    built = pool.submit(engine)
                    yield
                built.result()
        except Unsupported as reason:
            raise self._observer.lasting(reason) from None


def _capturable(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        return graphs.launch(lambda: function(*arguments), dict(arguments[-1].tensors))

    return call
