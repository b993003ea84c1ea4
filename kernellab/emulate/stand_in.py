"""A stand-in for `torch.cuda`, under which code that was written for a GPU takes its GPU path on CPU tensors.

It replaces functions rather than switch on a torch mode, which would slow every operator of a timed reference.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ContextDecorator, contextmanager, suppress
from dataclasses import dataclass
from time import perf_counter
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.nn.attention

from .. import compat, host
from ..cuda.backend import FAILED_BUILD, Observer
from ..cuda.gpus import REGISTERS, WARP
from ..errors import CompileError, Unsupported
from ..spec.trace import Finding
from ..tensors import TENSOR_BASE
from . import gpu, streams
from .gpu import (
    Capture,
    is_capturing,
    is_on_host,
    multiprocessors,
    place,
    refuse_while_capturing,
    remember,
    wait_on_host,
)

# Who is answered by the stand-in. torch and kernellab go on seeing the machine as it is.

Patch = tuple[Any, str, Any]
"""An owner, the name of an attribute, and its new value."""

# transformers refuses to load a model if a new tensor is not on the default device. Helion traces on fake tensors,
# which tell the truth.
_KNOWING = ("torch.", "kernellab.", "transformers.", "helion.")


@dataclass
class State:
    depth: int = 0
    observer: Observer | None = None


state = State()


def is_user_calling() -> bool:
    """Whether the stand-in is on, and the function that asks was called by code that should see a GPU."""
    module = sys._getframe(2).f_globals.get("__name__") or ""
    return bool(state.depth) and module != "torch" and not module.startswith(_KNOWING)


def for_users(owner: Any, functions: Mapping[str, Callable[..., Any]]) -> Iterator[Patch]:
    """Those that this torch lacks are left out."""
    for name, function in functions.items():
        if hasattr(owner, name):
            yield owner, name, _either(getattr(owner, name), function)


def _refused_without(owner: Any, name: str, *needed: Any) -> Iterator[Patch]:
    """If this torch lacks a private name that a function needs under the stand-in, calling the function says so."""
    if missing := [value for value in needed if not compat.exists(value)]:
        yield from for_users(owner, {name: missing[0]})


def _either(real: Callable[..., Any], made_up: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (made_up if is_user_calling() else real)(*args, **kwargs)

    return either


# Tensors: those that are asked for on a GPU are made on the CPU, and say that they are on the GPU.

_FACTORIES = """arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided
    eye full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like
    randint randint_like randn randn_like randperm scalar_tensor sparse_coo_tensor sparse_csr_tensor tensor
    tril_indices triu_indices zeros zeros_like"""
_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_LEGACY_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_REAL_GENERATOR = torch.Generator
_FIRST_GPU = torch.device("cuda", 0)


class FalseGpu(str):
    """What a tensor gives as its device. Being the string "cpu", it is the CPU to any function of torch's."""

    type = "cuda"
    index: Any = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FalseGpu) or other == (
            _FIRST_GPU if is_user_calling() or not isinstance(other, str) else "cpu"
        )

    def __ne__(self, other: object) -> bool:
        return not (isinstance(other, FalseGpu) or other == _FIRST_GPU)

    def __enter__(self) -> None:
        """The CPU is the default device already."""

    def __exit__(self, *_: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.device, ("cpu",)

    def __hash__(self) -> int:
        return hash(_FIRST_GPU)

    def __str__(self) -> str:
        return str(_FIRST_GPU)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        return repr(_FIRST_GPU)


GPU = FalseGpu("cpu")


def on_cpu(device: Any) -> Any:
    """Anything other than a GPU stays as it is."""
    kind = type(device)
    is_gpu = device.type == "cuda" if kind is torch.device else kind is int or (kind is str and device[:4] == "cuda")
    return "cpu" if kind is FalseGpu or (is_gpu and state.depth) else device


def _tensor_patches() -> Iterator[Patch]:
    if compat.exists(compat.DeviceMode, compat.device_constructors):
        compat.device_constructors()  # torch remembers these, and must remember the real ones
        yield compat.DeviceMode, "__init__", _defaulting_to_cpu(compat.DeviceMode.__init__)
    else:
        yield from _refused_without(torch, "set_default_device", compat.DeviceMode, compat.device_constructors)
    yield from _refused_without(torch.jit, "script", compat.find_script_builtin, compat.register_script_builtin)
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS), (torch.fft, "fftfreq rfftfreq")):
        for name in names.split():
            yield owner, name, _making_on_cpu(getattr(owner, name))
    for name, answer in (("is_cuda", True), ("is_cpu", False), ("device", GPU)):
        yield torch.Tensor, name, _false_property(getattr(TENSOR_BASE, name), answer)
    yield torch.Tensor, "to", _to
    yield torch.Tensor, "_real_to", TENSOR_BASE.to  # older Dynamos trace only the built-ins that they find on the class
    yield torch.Tensor, "cuda", _copy_to_gpu
    yield from for_users(torch.Tensor, {"type_as": _to, "type": _type})
    yield from for_users(torch.Tensor, {"cpu": _copy_to_host, "tolist": _to_list})
    yield torch, "load", _loading_on_cpu(torch.load)
    yield torch.Tensor, "pin_memory", lambda tensor, *_, **__: _reachable_copy(tensor)
    yield torch.Tensor, "data_ptr", _data_ptr
    yield from for_users(torch.Tensor, {"get_device": lambda _: 0, "record_stream": lambda *_: None})
    yield torch.autocast, "__init__", _autocasting_on_cpu(torch.autocast.__init__)
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        yield torch, name, _with_out_dtype(getattr(torch, name))
    yield torch, "Generator", _Generator
    for name in _LEGACY_TYPES.split():
        yield torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor")


def _making_on_cpu(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def make(*args: Any, **kwargs: Any) -> Any:
        if (device := kwargs.get("device")) is not None:
            kwargs["device"] = on_cpu(device)
        is_pinned = state.depth and kwargs.pop("pin_memory", False)  # a GPU can reach such memory
        made = real(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return made
        if device is not None:
            return _copy_to_gpu(made)  # as_tensor may return its argument
        is_from_nothing = not any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
        if is_user_calling() and is_from_nothing and not is_pinned and not _has_default_device():
            place(made, on_host=True)
        return made

    return _known_to_torchscript(make, real)


def _has_default_device() -> bool:
    with suppress(Unsupported):
        return any(isinstance(mode, compat.DeviceMode) for mode in compat.function_modes())
    return True


def _with_out_dtype(real: Callable[..., Any]) -> Callable[..., Any]:
    """torch has this form of a matrix product only for CUDA."""

    @functools.wraps(real)
    def multiply(*args: Any, **kwargs: Any) -> Any:
        if not state.depth or not ("out_dtype" in kwargs or (args and isinstance(args[-1], torch.dtype))):
            return real(*args, **kwargs)
        *operands, dtype = (*args, kwargs.pop("out_dtype")) if "out_dtype" in kwargs else args
        return real(*(operand.to(dtype or operand.dtype) for operand in operands), **kwargs)

    return _known_to_torchscript(multiply, real)


def _known_to_torchscript(wrapper: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    """Register the wrapper as the built-in operator, or TorchScript would try to compile it."""
    wrapper.__qualname__ = real.__name__  # by which pickle finds it
    with suppress(Unsupported):
        if operator := compat.find_script_builtin(real):
            compat.register_script_builtin(wrapper, operator)
    return wrapper


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A transfer makes a copy, as it does between a GPU and its host."""
    wanted = kwargs.get("device", args[0] if args else None)
    if "device" in kwargs:
        kwargs["device"] = on_cpu(wanted)
    elif args:
        args = on_cpu(wanted), *args[1:]
    moved = TENSOR_BASE.to(tensor, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        return moved
    if isinstance(wanted, torch.Tensor):
        return place(moved, on_host=True) if is_on_host(wanted) and moved is not tensor else _copy_to_gpu(moved)
    if isinstance(wanted, str | torch.device) and str(wanted) == "cpu" and is_user_calling():
        # torch.device(x.device) is the CPU too, so only the word itself is sure to mean the host.
        return _copy_to_host(moved) if isinstance(wanted, str) else _reachable_copy(_copy_to_host(moved))
    if wanted is None or isinstance(wanted, torch.dtype):
        return place(moved, on_host=True) if is_on_host(tensor) else moved
    return _copy_to_gpu(moved)


def _type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A legacy type, or its name, also says on which device, and here those of both are alike."""
    dtype = dtype.replace(".cuda", "") if isinstance(dtype, str) else dtype
    result = TENSOR_BASE.type(tensor, dtype, *args, **kwargs)
    return result if dtype is None or isinstance(dtype, torch.dtype) else _copy_to_gpu(result)


def _reachable_copy(tensor: torch.Tensor) -> torch.Tensor:
    return place(tensor.clone(), on_host=False)


def _copy_to_gpu(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return _reachable_copy(tensor) if not torch.compiler.is_dynamo_compiling() and is_on_host(tensor) else tensor


def _copy_to_host(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    if is_on_host(tensor):
        return tensor
    copy: torch.Tensor = TENSOR_BASE.to(tensor, "cpu", copy=True)
    wait_on_host("Copying to the CPU")
    return place(copy, on_host=True)


def _to_list(tensor: torch.Tensor) -> Any:
    if not is_on_host(tensor):
        wait_on_host("tolist")
    return TENSOR_BASE.tolist(tensor)


def _loading_on_cpu(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real(f, on_cpu(map_location), *args, **kwargs)

    return load


def _defaulting_to_cpu(real: Callable[..., None]) -> Callable[..., None]:
    return lambda context, device: real(context, on_cpu(device))


def _autocasting_on_cpu(real: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(real)
    def begin(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if on_cpu(device_type) is not device_type:
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        real(context, device_type, dtype, *args, **kwargs)

    return begin


def _false_property(real: Any, answer: Any) -> property:
    """The cost model's meta tensors say `is_cuda` too, but keep their device, so that no memory is allocated on it."""

    def get(tensor: torch.Tensor) -> Any:
        is_pretending = is_user_calling() and (
            TENSOR_BASE.is_cpu.__get__(tensor) or (answer is True and tensor.is_meta)
        )
        return answer if is_pretending and not is_on_host(tensor) else real.__get__(tensor)

    return property(get)


def _data_ptr(tensor: torch.Tensor) -> int:
    if is_user_calling():
        remember(tensor)
    return TENSOR_BASE.data_ptr(tensor)  # type: ignore[no-any-return]


class _GeneratorType(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return _REAL_GENERATOR(on_cpu(device))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _REAL_GENERATOR)


class _Generator(metaclass=_GeneratorType):
    pass


# The functions and classes of torch.cuda: devices, streams, events and graphs.

_DOING_NOTHING = """init set_device empty_cache ipc_collect reset_peak_memory_stats reset_max_memory_allocated
    set_per_process_memory_fraction set_sync_debug_mode"""
_GIVING_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved"


class Block(ContextDecorator):
    """A `with` block that changes nothing, as when choosing among one device."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        pass


class Event:
    cuda_event, device = 0, GPU

    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timing = enable_timing
        self._seconds: float | None = None
        self.clock: streams.Clock = {}

    def record(self, stream: Any = None) -> None:
        self._seconds, self.clock = perf_counter(), streams.recorded(stream or streams.entered[-1])

    def elapsed_time(self, end_event: Self) -> float:
        if not (self._is_timing and end_event._is_timing) or self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be made with enable_timing=True, and recorded.")
        return (end_event._seconds - self._seconds) * 1e3

    def query(self) -> bool:
        streams.wait(None, self.clock)
        return True

    def wait(self, stream: Any = None) -> None:
        streams.wait(stream or streams.entered[-1], self.clock)

    def synchronize(self) -> None:
        refuse_while_capturing("Synchronising")
        self.query()


class Stream:
    stream_id = device_index = 0
    device = GPU

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.priority = priority

    def __enter__(self) -> Self:
        streams.entered.append(self)
        return self

    def __exit__(self, *_: Any) -> None:
        streams.entered.pop()

    @property
    def cuda_stream(self) -> int:
        if self is not streams.entered[-1]:
            streams.unfollowed.add(self)
        return 0

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def query(self) -> bool:
        return self.record_event().query()

    def wait_stream(self, stream: Self) -> None:
        stream.record_event().wait(self)

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def synchronize(self) -> None:
        self.record_event().synchronize()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -5


streams.entered[0] = _DEFAULT_STREAM = Stream()


class CUDAGraph:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._capture: Capture | None = None

    def capture_begin(self, *_: Any, **__: Any) -> None:
        self._capture = Capture()
        self._capture.begin()

    def capture_end(self) -> None:
        self._captured().end()

    def replay(self) -> None:
        self._captured().replay()

    def reset(self) -> None:
        self._capture = None

    def pool(self) -> tuple[int, int]:
        return 0, 0

    def instantiate(self) -> None:
        pass

    def register_generator_state(self, generator: Any) -> None:
        pass

    def _captured(self) -> Capture:
        if self._capture is None:
            raise RuntimeError("This CUDA graph has captured nothing.")
        return self._capture


class GraphBlock:
    def __init__(self, cuda_graph: CUDAGraph, *_: Any, **__: Any) -> None:
        self._graph = cuda_graph

    def __enter__(self) -> None:
        self._graph.capture_begin()

    def __exit__(self, *_: Any) -> None:
        self._graph.capture_end()


def _api_patches() -> Iterator[Patch]:
    constants = dict.fromkeys([*_DOING_NOTHING.split(), compat.GPU_SLEEP]) | dict.fromkeys(_GIVING_ZERO.split(), 0)
    constants |= dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"], True)
    constants |= {"device_count": 1}
    constants |= {"default_stream": _DEFAULT_STREAM, "graph_pool_handle": (0, 0)}
    functions: dict[str, Any] = {name: functools.partial(_constant, value) for name, value in constants.items()}
    functions |= {
        "synchronize": _synchronize,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: divmod(gpu.target().capability, 10),
        "mem_get_info": lambda device=None: (host.available_memory(),) * 2,
        "current_stream": lambda device=None: streams.entered[-1],
        "set_stream": functools.partial(streams.entered.__setitem__, -1),
        "stream": lambda stream: stream or Block(),
        "is_current_stream_capturing": is_capturing,
        "make_graphed_callables": lambda callables, *_, **__: callables,
        "manual_seed": torch.default_generator.manual_seed,
        "manual_seed_all": torch.default_generator.manual_seed,
        "initial_seed": torch.default_generator.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
    }
    yield from for_users(torch.cuda, functions)
    yield from for_users(torch.cuda.nvtx, dict.fromkeys(["range_push", "range_pop", "mark"], functions["init"]))
    yield from for_users(torch.cuda.nvtx, {"range": Block})
    yield from for_users(torch.nn.attention, {"sdpa_kernel": Block})  # the CPU has its own kinds of attention
    yield from for_users(torch.backends.cuda, {"sdp_kernel": Block})
    accelerator = {"current_accelerator": lambda *_, **__: GPU, "current_device_index": functions["current_device"]}
    yield from for_users(torch.accelerator, functions | accelerator)
    classes = {"Event": Event, "Stream": Stream, "ExternalStream": Stream, "CUDAGraph": CUDAGraph, "graph": GraphBlock}
    for name, kind in (classes | {"device": Block, "device_of": Block}).items():
        yield torch.cuda, name, kind


def _constant(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _synchronize(device: Any = None) -> None:
    refuse_while_capturing("Synchronising")
    streams.wait_for_all()


def _properties(device: Any = None) -> SimpleNamespace:
    target = gpu.target()
    name = f"kernellab's CPU stand-in for an NVIDIA {target.gpu}"
    return SimpleNamespace(
        name=name,
        major=target.capability // 10,
        minor=target.capability % 10,
        multi_processor_count=multiprocessors(state.observer),
        total_memory=_memory(),
        L2_cache_size=50 << 20,
        warp_size=WARP,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=target.max_warps * WARP,
        regs_per_multiprocessor=REGISTERS,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=target.max_block_shared_bytes,
        shared_memory_per_multiprocessor=target.shared_bytes,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=name,
    )


_memory = functools.cache(host.available_memory)


def _building_cuda_here(real: Callable[..., Any]) -> Callable[..., Any]:
    """Around the function of torch's that `load` and `load_inline` both end in."""

    @functools.wraps(real)
    def build(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(real).bind(*args, **kwargs).arguments
        has_cuda = any(str(source).endswith((".cu", ".cuh")) for source in given["sources"])
        if not (state.depth and state.observer and (has_cuda or given["with_cuda"])):
            return real(*args, **kwargs)
        from .cuda.backend import Emulator
        from .cuda.extension import program_of

        options = {
            "cuda_cflags": given["extra_cuda_cflags"],
            "cflags": given["extra_cflags"],
            "ld_flags": given["extra_ldflags"],
        }
        program = program_of(list(map(str, given["sources"])), options, given["extra_include_paths"] or ())
        try:
            return Emulator(state.observer).load_module(program)
        except CompileError as error:
            if state.observer.seen:
                message = f"Its CUDA was not built, and it caught the error and went on without it.\n{error}"
                state.observer.note([Finding(kind=FAILED_BUILD, message=message)])
            raise

    return build


def _operator_patches() -> Iterator[Patch]:
    """An operator that is registered for CUDA alone gets the same function for the CPU."""
    register, implement = compat.CustomOperator.register_kernel, torch.library.Library.impl

    def register_kernel(operator: Any, device_types: Any, fn: Any = None) -> Any:
        if fn is None:
            return functools.partial(register_kernel, operator, device_types)
        registered = register(operator, device_types, fn)
        compat.lend_cuda_kernels_to_cpu()
        return registered

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        implement(library, op_name, fn, dispatch_key, **options)
        if dispatch_key == "CUDA" and library.ns != "aten" and not fn.__module__.startswith("torch."):
            with suppress(RuntimeError):  # it has one already. One that comes later takes the place of this
                implement(library, op_name, fn, "CompositeExplicitAutograd")

    yield compat.CustomOperator, "register_kernel", register_kernel
    yield torch.library.Library, "impl", impl


# Switching the stand-in on and off.

_ABSENT = object()
_lock = threading.Lock()
_replaced: list[Patch] = []


@contextmanager
def standing_in(observer: Observer) -> Iterator[None]:
    """It nests, and holds for all threads."""
    enter(observer)
    try:
        yield
    finally:
        _leave()


def enter(observer: Observer) -> None:
    with _lock:
        state.observer = observer
        if not state.depth:
            compat.lend_cuda_kernels_to_cpu()
            for owner, name, replacement in _patches():
                _replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
                setattr(owner, name, replacement)
        state.depth += 1


def _leave() -> None:
    with _lock:
        state.depth -= 1
        if state.depth:
            return
        gpu.abandon_capture()
        gpu.forget_places()
        while _replaced:
            owner, name, original = _replaced.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        # If torch.compile was first imported under the stand-in, it knows our functions and not torch's own.
        compat.trace_like(
            (getattr(owner, name), ours) for owner, name, ours in _patches() if callable(ours) and hasattr(owner, name)
        )


@functools.cache
def _patches() -> list[Patch]:
    compat.wrap_extension_builder(_building_cuda_here)
    return [*_tensor_patches(), *_api_patches(), *_operator_patches()]
