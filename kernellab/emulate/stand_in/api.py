"""`torch.cuda` for one GPU on which all work is done at once."""

import functools
from collections.abc import Iterator
from contextlib import ContextDecorator
from time import perf_counter
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.nn.attention

from ... import host
from ..graphs import Capture, is_capturing, refuse_while_capturing
from ..limits import CAPABILITY, MAX_SHARED_BYTES, REGISTERS, WARP_SIZE, multiprocessors
from .patching import Patch, for_users
from .tensors import GPU

_NAME = "kernellab's CPU stand-in for an NVIDIA H100"
_DOING_NOTHING = """init set_device empty_cache ipc_collect reset_peak_memory_stats reset_max_memory_allocated _sleep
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

    def record(self, stream: Any = None) -> None:
        self._seconds = perf_counter()

    def elapsed_time(self, end_event: Self) -> float:
        if not (self._is_timing and end_event._is_timing) or self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be made with enable_timing=True, and recorded.")
        return (end_event._seconds - self._seconds) * 1e3

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        _synchronize()


class Stream:
    cuda_stream = stream_id = device_index = 0
    device = GPU

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.priority = priority

    def __enter__(self) -> Self:
        _streams.append(self)
        return self

    def __exit__(self, *_: Any) -> None:
        _streams.pop()

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event

    def query(self) -> bool:
        return True

    def wait_stream(self, stream: Self) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        _synchronize()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -5


_DEFAULT_STREAM = Stream()
_streams = [_DEFAULT_STREAM]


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


def patches() -> Iterator[Patch]:
    constants = dict.fromkeys(_DOING_NOTHING.split()) | dict.fromkeys(_GIVING_ZERO.split(), 0)
    constants |= dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"], True)
    constants |= {"device_count": 1, "get_device_name": _NAME, "get_device_capability": divmod(CAPABILITY, 10)}
    constants |= {"default_stream": _DEFAULT_STREAM, "graph_pool_handle": (0, 0)}
    functions: dict[str, Any] = {name: functools.partial(_constant, value) for name, value in constants.items()}
    functions |= {
        "synchronize": _synchronize,
        "get_device_properties": _properties,
        "mem_get_info": lambda device=None: (host.available_memory(),) * 2,
        "current_stream": lambda device=None: _streams[-1],
        "set_stream": functools.partial(_streams.__setitem__, -1),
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


def _properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(
        name=_NAME,
        major=CAPABILITY // 10,
        minor=CAPABILITY % 10,
        multi_processor_count=multiprocessors(),
        total_memory=_memory(),
        L2_cache_size=50 << 20,
        warp_size=WARP_SIZE,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=REGISTERS,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=MAX_SHARED_BYTES,
        shared_memory_per_multiprocessor=MAX_SHARED_BYTES + 1024,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=_NAME,
    )


_memory = functools.cache(host.available_memory)
