"""Running host code, and answering its calls to CUDA's runtime."""

import ctypes
import functools
import mmap
import platform
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_float, c_int, c_int64, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy

from ... import host
from ...cuda import nvcc, toolkit
from ...cuda.backend import Observer, Shape
from ...cuda.compiler import run_tool, users_file
from ...cuda.program import open_library
from ...cuda.source import functions
from ...errors import KernelFault, Unsupported
from ...locations import Location
from ...spec.trace import Finding, SourceLine
from ...tensors import bytes_at
from .. import footprints, gpu, streams
from ..ptx import tensor_maps
from ..ptx.report import Memory
from ..toolchain import binary_tool
from . import streams as host_streams
from .kernels import DeviceKernel, LoadedUnit, with_reachable

ADDRESS_MASK = (1 << (47 if platform.machine() == "x86_64" else 48)) - 1
DEVICE_TAG = 2**64 - 1 - ADDRESS_MASK
"""Host code gets device pointers with these bits set, so that it cannot read through them. See engine/machine.h."""

_ALIGNMENT, _MOST_FRAMES = 256, 256
_SMALL_BYTES, _MOST_POISONED, _MAP_NORESERVE = 1 << 20, 1 << 28, 0x4000
_MOST_SAMPLED_BYTES = 64 << 20
_INVALID_VALUE, _NO_MEMORY, _INVALID_CONFIGURATION = 1, 2, 9
_ERRORS = {
    0: (b"cudaSuccess", b"no error"),
    _INVALID_VALUE: (b"cudaErrorInvalidValue", b"invalid argument"),
    _NO_MEMORY: (b"cudaErrorMemoryAllocation", b"out of memory"),
    _INVALID_CONFIGURATION: (b"cudaErrorInvalidConfiguration", b"invalid configuration argument"),
}
_TO_DEVICE, _FROM_DEVICE = (1, 3), (2, 3)
# Work is done at once, on one device, so these have nothing to do.
_IDLE = re.compile(
    r"cuda(\w*Synchronize|Stream(Destroy|WaitEvent|Query|SetAttribute)|Event(Destroy|Query)|SetDevice\w*|DeviceReset"
    r"|\w*Set(CacheConfig|SharedMemConfig|Limit)|Mem(PrefetchAsync|Advise)|Profiler\w+|CtxResetPersistingL2Cache)"
    r"|cuInit|nvtx\w+|cu(blas(Lt)?|dnn)(Create|Destroy|SetStream|SetMathMode)"
)
_LIBRARIES = {"cublas": "cuBLAS", "cudnn": "cuDNN", "cufft": "cuFFT", "curand": "cuRAND", "cusolver": "cuSOLVER"}
_LIBRARIES |= {"cusparse": "cuSPARSE", "nccl": "NCCL", "cuLaunch": "CUDA's driver", "cudaGraph": "graphs built by hand"}

_Answer = ctypes.CFUNCTYPE(c_uint64, c_char_p, POINTER(c_uint64))
_one_call_at_a_time = threading.RLock()
_allocations: dict[int, tuple[Memory, object]] = {}
"""What cudaMalloc and its like have given, by address. Host code may keep it from call to call."""


class _Connection(ctypes.Structure):
    """This and the next are as in runtime.cpp."""

    _fields_ = (("answer", _Answer), ("must_unwind", c_int64), ("gpu", c_int64 * 6))


class _Registered(ctypes.Structure):
    _fields_ = (("kind", c_char_p), ("address", c_void_p), ("name", c_char_p), ("unit", c_int64))


class _Refusal(Exception):
    """A call that a GPU answers with an error code."""

    def __init__(self, message: str, code: int = _INVALID_VALUE, advice: str = "") -> None:
        self.message, self.code, self.advice = message, code, advice


@dataclass
class Call:
    """One call from Python into host code."""

    observer: Observer
    memory: Callable[[], Iterable[Memory]]
    torch: Callable[[bytes], int] | None = None
    release: Callable[[int], None] | None = None
    """These answer the small torch headers."""
    fault: BaseException | None = None
    ending: str = ""
    """How the host code itself ended the call, if it did not return."""
    refusal: Finding | None = None
    last_error: int = 0
    is_async: bool = False
    stream: int = streams.DEFAULT
    """These two are of the request that is being answered."""
    event_times: dict[int, float] = field(default_factory=dict)


def _write(address: int, value: float, type_: Any = c_uint64) -> None:
    if address:
        type_.from_address(address).value = value


class Library:
    def __init__(self, path: Path, objects: nvcc.Objects) -> None:
        self.path, self.program, self.code = path, objects.program, open_library(path)
        self.code.kernellab_registered.restype = POINTER(_Registered)
        self.code.kernellab_guard.argtypes = [c_void_p, c_void_p]
        self._units = [LoadedUnit(unit, objects.program) for unit in objects.units]
        self._kernels: dict[int, DeviceKernel] = {}
        self._variables: dict[int, Memory] = {}
        self._managed: list[footprints.Buffer] = []
        self.definers: list[int] = []
        """The functions that define a torch extension's module and operators."""
        number = 0
        while entry := self.code.kernellab_registered(number):
            self._register(entry.contents)
            number += 1
        self._call = Call(Observer(), tuple)
        self._connection = _Connection(_Answer(self._answer))

    def _register(self, entry: _Registered) -> None:
        name = entry.name.decode()
        if entry.kind == b"definer":
            self.definers.append(entry.address)
        elif entry.kind == b"kernel":
            self._kernels[entry.address] = self._units[entry.unit].kernel(name)
        elif variable := self._units[entry.unit].module.variables.get(name):  # the compiler drops an unused one
            if entry.kind == b"managed":
                _write(entry.address, variable.begin)
                memory = bytes_at(variable.begin, variable.end - variable.begin)
                self._managed.append(footprints.Buffer(memory, is_shared=True))
            self._variables[variable.begin if entry.kind == b"managed" else entry.address] = variable
        elif entry.kind == b"variable":
            self._variables[entry.address] = Memory(name, 0, 0)

    def kernel_at(self, stub: int) -> DeviceKernel:
        if stub not in self._kernels:
            raise _Refusal("A GPU refuses this call: what it names as a kernel is none.")
        return self._kernels[stub]

    @contextmanager
    def calling(self, call: Call) -> Iterator[None]:
        """Around a call into the library. Raises the fault that it met, if any."""
        target = gpu.target()
        limits = target.max_warps, target.max_blocks, target.shared_bytes, target.max_block_shared_bytes
        with _one_call_at_a_time:
            self._call, self._connection.must_unwind = call, False
            self._connection.gpu = target.capability, target.multiprocessors, *limits
            self.code.kernellab_connect(ctypes.byref(self._connection))
            streams.host_lines.append(self._place)
            try:
                yield
            except RuntimeError:  # as pybind11 makes of a C++ exception
                if not (call.fault or call.refusal):
                    raise
                call.ending = "threw"
            finally:
                streams.host_lines.pop()
                self.code.kernellab_connect(None)
                self._call = Call(call.observer, tuple)
        # After a refusal, host code mostly throws, exits or goes on to a fault. The refusal is the cause worth telling.
        if call.refusal and (call.ending or call.last_error) and isinstance(call.fault, KernelFault | None):
            raise KernelFault(call.refusal.message)
        if call.fault:
            raise call.fault
        if call.ending:
            raise KernelFault(call.ending)
        call.observer.note(filter(None, [call.refusal]))

    def run(self, call: Call, function: int, argument: Any) -> None:
        with self.calling(call):
            self.code.kernellab_guard(function, argument)

    def _answer(self, raw_name: bytes, words: Any) -> int:
        """Nothing may be raised through the C++."""
        name, call = re.sub(r"_v\d$|_pt(sz|ds)$", "", raw_name.decode()), self._call
        try:
            if name.startswith("cuda"):
                host_streams.follow(name, words)
            if (call.fault and name not in ("release", "set_stream")) or _IDLE.fullmatch(name):
                return 0
            if method := getattr(self, f"_on_{name.removesuffix('Async')}", None):
                count, call.is_async = method.__code__.co_argcount - 1, name.endswith("Async")
                call.stream = words[count] if call.is_async else streams.DEFAULT  # it follows the usual arguments
                return method(*words[:count]) or 0
            library = next((title for prefix, title in _LIBRARIES.items() if name.startswith(prefix)), "")
            if not (recorder := gpu.recorder()):
                raise call.observer.lasting(
                    Unsupported(self._with_place(f"Without a GPU, kernellab cannot run {library or name}."))
                )
            if library:
                recorder.skipped(library)
        except _Refusal as refusal:
            places = list(filter(None, [self._place()]))
            message = "\n".join(filter(None, [refusal.message, *map(str, places), refusal.advice]))
            call.refusal = Finding(kind="refused", message=message, lines=list(map(SourceLine.at, places)))
            call.last_error = refusal.code
            return refusal.code
        except BaseException as error:
            call.fault, self._connection.must_unwind = error, True
        return 0

    def _place(self) -> Location | None:
        """The user's innermost line in the host code that is running."""
        frames, libc, found = (c_uint64 * _MOST_FRAMES)(), ctypes.CDLL(None), (c_uint64 * 4)()
        offsets = [
            hex(frame - found[1] - 1)  # a frame has where its call returns to
            for frame in frames[: libc.backtrace(frames, _MOST_FRAMES)]
            if libc.dladdr(c_void_p(frame), found) and ctypes.string_at(found[0]) == bytes(self.path)
        ]
        printed = run_tool(
            [binary_tool("addr2line"), "--inlines", "--exe", self.path, *offsets], self.path.parent
        ).stdout
        for file, line in re.findall(r"(?m)^(.*):(\d+)", printed):
            if (path := users_file(file, self.program)) and not self._is_in_kernel(path, int(line)):
                return self.program.place(path, int(line))
        return None

    def _is_in_kernel(self, path: str, line: int) -> bool:
        """nvcc gives a kernel's lines to the stub that launches it."""
        text = self.program.files[path]
        spans = (
            (text.count("\n", 0, each.offset) + 1, text.count("\n", 0, each.end) + 1)
            for each in functions(text)
            if each.is_kernel
        )
        return any(first <= line <= last for first, last in spans)

    def _with_place(self, message: str, advice: str = "") -> str:
        return "\n".join(map(str, filter(None, [message, self._place(), advice])))

    # How host code ends.

    def _on_threw(self, what: int) -> None:
        self._call.ending = f"The host code threw an exception: {ctypes.string_at(what).decode(errors='replace')}"

    def _on_exited(self, status: int) -> None:
        self._call.ending = self._with_place(f"The host code called exit({c_int(status).value}).")

    def _on_aborted(self) -> None:
        self._call.ending = self._with_place("The host code called abort().")

    def _on_asserted(self, condition: int) -> None:
        self._call.ending = self._with_place(
            f"The assertion `{ctypes.string_at(condition).decode(errors='replace')}` failed in the host code."
        )

    def _on_crashed(self, address: int) -> None:
        if address > ADDRESS_MASK and (memory := self._holding(address)):
            index = (address & ADDRESS_MASK) - memory.begin
            where = (
                f"{memory.name}[{index // memory.element_bytes}]"
                if memory.name.isidentifier() and memory.element_bytes
                else f"byte {index} of {memory.name}"
            )
            raise KernelFault(
                self._with_place(
                    f"Host code touches {where}, which is device memory.",
                    "Only kernels can reach it. Copy it with cudaMemcpy.",
                )
            )
        raise KernelFault(self._with_place(f"The host code crashed, on an access to the address {address:#x}."))

    def _on_torch(self, request: int) -> int:
        if not self._call.torch:
            raise Unsupported("Without a GPU, an extension can use torch only while one of its functions is called.")
        return self._call.torch(ctypes.string_at(request))

    def _on_release(self, handle: int) -> None:
        if self._call.release:
            self._call.release(handle)

    # Kernels.

    def _on_launch(self, stub: int, values: int, shared: int, is_cooperative: int, sizes: int, stream: int) -> None:
        grid, block, clustered = ((x, y, z) for x, y, z in (c_uint32 * 3 * 3).from_address(sizes))
        kernel, shape, cluster = self.kernel_at(stub), Shape(grid, block, shared), clustered if clustered[0] else None
        if recorder := gpu.recorder():
            return recorder.launched(kernel.binary, shape, kernel.allowed_shared)
        if refusal := kernel.refusal(shape, cluster, bool(is_cooperative)):
            raise _Refusal(refusal, _INVALID_CONFIGURATION)
        if shared > kernel.allowed_shared:
            static = kernel.binary.usage.static_shared
            advice = "Ask for more with cudaFuncAttributeMaxDynamicSharedMemorySize, in cudaFuncSetAttribute."
            raise _Refusal(shape.refusal(kernel.allowed_shared + static, static) or "", advice=advice)
        parameters = kernel.unit.module.syntax.functions[kernel.binary.symbol].parameters
        pointers = (c_void_p * len(parameters)).from_address(values)
        arguments = [
            ctypes.string_at(pointer, parameter.bytes) for pointer, parameter in zip(pointers, parameters, strict=True)
        ]
        kernel.run(self._call.observer, shape, arguments, self._memory(), cluster, bool(is_cooperative), stream)

    def _on_allow_shared(self, stub: int, size: int) -> None:
        kernel, size = self.kernel_at(stub), c_int64(size).value
        most = gpu.target().max_block_shared_bytes - kernel.binary.usage.static_shared
        if not 0 <= size <= most and not gpu.recorder():
            raise _Refusal(
                f"A GPU refuses this call: it asks for {size:,} bytes of shared memory, and the most is {most:,}."
            )
        kernel.allow(shared=size)

    def _on_allow_large_clusters(self, stub: int, allows: int) -> None:
        self.kernel_at(stub).allow(large_clusters=bool(allows))

    def _on_describe(self, stub: int, answer: int) -> None:
        kernel = self.kernel_at(stub)
        usage = kernel.binary.usage
        used = [usage.registers, usage.static_shared, usage.stack, kernel.most_threads, kernel.allowed_shared]
        (c_int64 * 5).from_address(answer)[:] = list(used)

    def _on_cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        self, answer: int, stub: int, threads: int, shared: int
    ) -> None:
        _write(answer, self.kernel_at(stub).resident_blocks(c_int(threads).value, shared), c_int)

    _on_cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = _on_cudaOccupancyMaxActiveBlocksPerMultiprocessor

    def _on_encode_tensor_map(self, answer: int, address: int, numbers: int, arrays: int) -> None:
        type_, rank, interleave, swizzle, fill = (c_uint32 * 5).from_address(numbers)
        layouts = (c_uint64, rank), (c_uint64, max(rank - 1, 0)), (c_uint32, rank), (c_uint32, rank)
        sizes, strides, box, steps = (
            list((item * min(count, 6)).from_address(at))
            for (item, count), at in zip(layouts, (c_uint64 * 4).from_address(arrays), strict=True)
        )
        type_, address = tensor_maps.FROM_HOST_TYPE.get(type_, type_), address & ADDRESS_MASK
        try:
            made = tensor_maps.encode(address, type_, sizes, strides, box, steps, interleave, swizzle, fill)
        except ValueError as error:
            raise _Refusal(f"A GPU refuses this call: {error}.") from None
        ctypes.memmove(answer, made, len(made))

    # Memory.

    def _memory(self) -> list[Memory]:
        return with_reachable(
            [*self._call.memory(), *(memory for memory, _ in _allocations.values()), *self._variables.values()]
        )

    def _holding(self, address: int) -> Memory | None:
        inside = (
            each for each in self._memory() if each.begin <= address & ADDRESS_MASK < each.end and each.space != "host"
        )
        return max(inside, key=lambda each: each.end, default=None)

    def _allocate(self, answer: int, size: int, name: str, tag: int) -> int:
        pages: Any
        try:
            if gpu.recorder() or self._call.observer.sampling:  # such a mapping costs nothing until it is written
                pages = numpy.frombuffer(
                    mmap.mmap(-1, size + _ALIGNMENT, flags=mmap.MAP_SHARED | _MAP_NORESERVE), numpy.uint8
                )
            else:
                pages = numpy.empty(size + 2 * _ALIGNMENT, numpy.uint8)
                pages[: _MOST_POISONED if self._call.observer.is_checking else 0] = 0xFF
        except (MemoryError, OSError, ValueError):
            raise Unsupported(
                self._with_place(f"There is not enough memory here for {size:,} bytes. Try smaller axes.")
            ) from None
        address = -(-pages.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        _allocations[address] = Memory(name, address, address + size), footprints.Buffer(pages, is_shared=not tag)
        _write(answer, address | tag)
        return 0

    def _on_cudaMalloc(self, answer: int, size: int) -> int:
        return self._allocate(answer, size, "the memory from cudaMalloc", DEVICE_TAG)

    def _on_cudaMallocManaged(self, answer: int, size: int) -> int:
        return self._allocate(answer, size, "the managed memory", 0)

    def _on_cudaMallocHost(self, answer: int, size: int) -> int:
        return self._allocate(answer, size, "the pinned memory", 0)

    def _on_cudaMallocPitch(self, answer: int, pitch: int, width: int, height: int) -> int:
        _write(pitch, padded := -(-width // 512) * 512)
        return self._on_cudaMalloc(answer, padded * height)

    def _on_cudaHostRegister(self, address: int, size: int) -> None:
        buffer = footprints.Buffer(bytes_at(address, size), is_shared=True)
        _allocations[address] = Memory("the pinned memory", address, address + size), buffer

    def _on_cudaHostGetDevicePointer(self, answer: int, address: int) -> None:
        _write(answer, address)

    def _on_cudaFree(self, address: int) -> None:
        if self._call.is_async and (held := _allocations.get(address & ADDRESS_MASK)):
            with streams.work("cudaFreeAsync", stream=self._call.stream) as working:
                working.accesses += footprints.of_rows(held[0].begin, 0, held[0].end - held[0].begin, 1, writes=True)
        if address and not _allocations.pop(address & ADDRESS_MASK, None):
            raise _Refusal("A GPU refuses this call: it frees what was not allocated, or was freed before.")

    _on_cudaHostAlloc, _on_cudaFreeHost, _on_cudaHostUnregister = _on_cudaMallocHost, _on_cudaFree, _on_cudaFree

    def _checked(self, address: int, size: int, must_be_on_device: bool) -> int:
        memory = self._holding(address)
        if not memory and (must_be_on_device or address > ADDRESS_MASK):
            raise _Refusal("A GPU refuses this call: a pointer in it leads not to device memory.")
        if memory and (address & ADDRESS_MASK) + size > memory.end:
            raise _Refusal(
                f"A GPU refuses this call: its {size:,} bytes go past the end of its tensor or allocation, "
                f"{memory.name}."
            )
        return address & ADDRESS_MASK

    def _skips(self, to: int, size: int) -> bool:
        """Whether a copy or a fill is too large for a run that only looks at its launches."""
        if (sampling := self._call.observer.sampling) and size > _MOST_SAMPLED_BYTES:
            sampling.is_unreal |= not ((memory := self._holding(to)) and memory.holds_floats)
            return True
        return bool(gpu.recorder()) and size > _SMALL_BYTES

    def _on_cudaMemcpy2D(
        self, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int, kind: int
    ) -> None:
        if not width * height or self._skips(to, to_pitch * (height - 1) + width):
            return
        is_within_device = min(to, source) > ADDRESS_MASK
        to = self._checked(to, to_pitch * (height - 1) + width, c_int(kind).value in _TO_DEVICE)
        source = self._checked(source, pitch * (height - 1) + width, c_int(kind).value in _FROM_DEVICE)
        with self._working("a copy", width, height, (to, to_pitch), (source, pitch)):
            for row in range(height):
                ctypes.memmove(to + row * to_pitch, source + row * pitch, width)
        # The host waits for a plain copy of its own memory, and for any copy to memory that is not pinned.
        if not self._holding(to) or not (is_within_device or self._call.is_async):
            streams.wait_for(self._call.stream)

    def _on_cudaMemcpy(self, to: int, source: int, size: int, kind: int) -> None:
        self._on_cudaMemcpy2D(to, 0, source, 0, size, 1, kind)

    def _on_cudaMemset2D(self, to: int, pitch: int, value: int, width: int, height: int) -> None:
        if width * height and not self._skips(to, pitch * (height - 1) + width):
            to = self._checked(to, pitch * (height - 1) + width, True)
            with self._working("a memset", width, height, (to, pitch)):
                for row in range(height):
                    ctypes.memset(to + row * pitch, value & 255, width)

    def _on_cudaMemset(self, to: int, value: int, size: int) -> None:
        self._on_cudaMemset2D(to, 0, value, size, 1)

    @contextmanager
    def _working(self, name: str, width: int, height: int, *places: tuple[int, int]) -> Iterator[None]:
        """Each place is an address and a pitch. The first is written."""
        accesses = [
            access
            for at, place in enumerate(places if streams.is_following() else ())
            for access in footprints.of_rows(*place, width, height, writes=not at)
        ]
        with streams.work(name, [access.allocation for access in accesses], self._call.stream) as working:
            yield
            working.accesses += accesses

    def _variable(self, symbol: int) -> Memory:
        if symbol not in self._variables:
            raise _Refusal("A GPU refuses this call: its symbol is not a __device__ or __constant__ variable.")
        return self._variables[symbol]

    def _on_cudaMemcpyToSymbol(self, symbol: int, source: int, size: int, offset: int, kind: int) -> None:
        if begin := self._variable(symbol).begin:
            self._on_cudaMemcpy(begin + offset, source, size, kind)

    def _on_cudaMemcpyFromSymbol(self, to: int, symbol: int, size: int, offset: int, kind: int) -> None:
        if begin := self._variable(symbol).begin:
            self._on_cudaMemcpy(to, begin + offset, size, kind)

    def _on_cudaGetSymbolAddress(self, answer: int, symbol: int) -> None:
        _write(answer, self._variable(symbol).begin | DEVICE_TAG)

    def _on_cudaGetSymbolSize(self, answer: int, symbol: int) -> None:
        _write(answer, self._variable(symbol).end - self._variable(symbol).begin)

    def _on_cudaPointerGetAttributes(self, answer: int, address: int) -> None:
        (c_uint64 * 3).from_address(answer)[:] = [2 if self._holding(address) else 0, address, address]

    def _on_cudaMemGetInfo(self, free: int, total: int) -> None:
        _write(free, available := host.available_memory())
        _write(total, available)

    # The device, streams, events and errors.

    def _on_cudaGetDevice(self, answer: int) -> None:
        _write(answer, 0, c_int)

    def _on_cudaGetDeviceCount(self, answer: int) -> None:
        _write(answer, 1, c_int)

    def _on_cudaRuntimeGetVersion(self, answer: int) -> None:
        major, minor, *_ = map(int, toolkit.find_nvcc().version.split("."))
        _write(answer, 1000 * major + 10 * minor, c_int)

    def _on_cudaStreamCreate(self, answer: int) -> None:
        host_streams.create(answer)

    def _on_cudaStreamCreateWithFlags(self, answer: int, flags: int) -> None:
        host_streams.create(answer, flags)

    def _on_current_stream(self) -> int:
        return streams.entered[-1]

    def _on_set_stream(self, stream: int) -> None:
        streams.entered[-1] = stream

    def _on_cudaEventCreate(self, answer: int) -> None:
        _write(answer, next(streams.handles))

    def _on_cudaStreamIsCapturing(self, stream: int, answer: int) -> None:
        _write(answer, 0, c_int)

    def _on_cudaEventRecord(self, event: int) -> None:
        self._call.event_times[event] = perf_counter()

    def _on_cudaEventElapsedTime(self, answer: int, start: int, end: int) -> None:
        times = self._call.event_times
        _write(answer, 1e3 * (times.get(end, 0) - times.get(start, 0)), c_float)

    _on_cudaDriverGetVersion, _on_cudaEventRecordWithFlags = _on_cudaRuntimeGetVersion, _on_cudaEventRecord
    _on_cudaStreamCreateWithPriority = _on_cudaStreamCreateWithFlags
    _on_cudaEventCreateWithFlags = _on_cudaEventCreate

    def _on_cudaPeekAtLastError(self) -> int:
        return self._call.last_error

    def _on_cudaGetLastError(self) -> int:
        error, self._call.last_error = self._call.last_error, 0
        return error

    def _on_cudaGetErrorName(self, code: int) -> int:
        return _error_text(c_int(code).value, 0)

    def _on_cudaGetErrorString(self, code: int) -> int:
        return _error_text(c_int(code).value, 1)

    def _on_cuGetErrorString(self, code: int, answer: int) -> None:
        _write(answer, self._on_cudaGetErrorString(code))

    _on_cuGetErrorName = _on_cuGetErrorString


@functools.cache
def _error_text(code: int, which: int) -> int:
    return ctypes.cast(c_char_p(_ERRORS.get(code, (b"cudaErrorUnknown", b"unknown error"))[which]), c_void_p).value or 0


def tagged(slots: bytes, memory: Sequence[Memory]) -> bytes:
    """The arguments of a host function, with its tensors as device pointers."""
    starts = {each.begin for each in memory if each.space != "host" and each.begin}
    return b"".join(
        (word | DEVICE_TAG if word in starts else word).to_bytes(8, "little") for word in memoryview(slots).cast("Q")
    )
