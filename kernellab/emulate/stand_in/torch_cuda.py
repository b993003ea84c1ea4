"""The functions and classes of torch.cuda: devices, streams, events and graphs."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import ContextDecorator
from time import perf_counter
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.nn.attention

from ... import compat, host
from ...cuda.gpus import REGISTERS, WARP
from .. import gpu, graphs, streams
from ..gpu import (
    is_capturing,
    multiprocessors,
    refuse_while_capturing,
)
from .callers import Patch, for_users, state
from .tensors import GPU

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
    device = GPU

    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timing, self.cuda_event = enable_timing, next(streams.handles)
        self._seconds: float | None = None
        weakref.finalize(self, streams.events.pop, self.cuda_event, None)

    def record(self, stream: Any = None) -> None:
        self._seconds, streams.events[self.cuda_event] = perf_counter(), streams.recorded(_handle(stream))

    def elapsed_time(self, end_event: Self) -> float:
        if not (self._is_timing and end_event._is_timing) or self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be made with enable_timing=True, and recorded.")
        return (end_event._seconds - self._seconds) * 1e3

    def query(self) -> bool:
        streams.wait(streams.HOST, streams.events.get(self.cuda_event, {}))
        return True

    def wait(self, stream: Any = None) -> None:
        streams.wait(_handle(stream), streams.events.get(self.cuda_event, {}))

    def synchronize(self) -> None:
        refuse_while_capturing("Synchronising")
        self.query()


def _handle(stream: Any) -> int | None:
    return stream and int(stream.cuda_stream)


class Stream:
    device_index, device = 0, GPU

    def __init__(self, device: Any = None, priority: int = 0, stream_id: int | None = None, **_: Any) -> None:
        self.cuda_stream = self.stream_id = next(streams.handles) if stream_id is None else stream_id
        self.priority = priority

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.cuda_stream == self.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream

    def __enter__(self) -> Self:
        streams.enter(self.cuda_stream)
        return self

    def __exit__(self, *_: Any) -> None:
        streams.entered.pop()

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def query(self) -> bool:
        streams.wait_for(self.cuda_stream)
        return True

    def wait_stream(self, stream: Self) -> None:
        streams.wait(self.cuda_stream, streams.recorded(stream.cuda_stream))

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def synchronize(self) -> None:
        refuse_while_capturing("Synchronising")
        self.query()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -5


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, *_: Any, **__: Any) -> None:
        super().__init__(stream_id=stream_ptr)


class CUDAGraph:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._capture: graphs.Capture | None = None

    def capture_begin(self, *_: Any, **__: Any) -> None:
        self._capture = graphs.Capture()
        self._capture.begin()

    def capture_end(self) -> None:
        self._captured().end()
        self._captured().require_joined()

    def replay(self) -> None:
        self._captured().replay(state.observer)

    def reset(self) -> None:
        self._capture = None

    def pool(self) -> tuple[int, int]:
        return 0, 0

    def instantiate(self) -> None:
        pass

    def register_generator_state(self, generator: Any) -> None:
        pass

    def _captured(self) -> graphs.Capture:
        if self._capture is None:
            raise RuntimeError("This CUDA graph has captured nothing.")
        return self._capture


class GraphBlock:
    def __init__(self, cuda_graph: CUDAGraph, pool: Any = None, stream: Any = None, *_: Any, **__: Any) -> None:
        self._graph, self._stream = cuda_graph, stream or Stream()

    def __enter__(self) -> None:
        streams.wait_for_all()
        self._stream.__enter__()
        self._graph.capture_begin()

    def __exit__(self, error: Any, *_: Any) -> None:
        try:
            if error:
                graphs.abandon_capture()
            else:
                self._graph.capture_end()
        finally:
            self._stream.__exit__()


def patches() -> Iterator[Patch]:
    constants = dict.fromkeys([*_DOING_NOTHING.split(), compat.GPU_SLEEP]) | dict.fromkeys(_GIVING_ZERO.split(), 0)
    constants |= dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"], True)
    constants |= {"device_count": 1}
    constants |= {"default_stream": Stream(stream_id=streams.DEFAULT), "graph_pool_handle": (0, 0)}
    functions: dict[str, Any] = {name: functools.partial(_constant, value) for name, value in constants.items()}
    functions |= {
        "synchronize": _synchronize,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: divmod(gpu.target().capability, 10),
        "mem_get_info": lambda device=None: (host.available_memory(),) * 2,
        "current_stream": lambda device=None: Stream(stream_id=streams.entered[-1]),
        "set_stream": lambda stream: streams.entered.__setitem__(-1, stream.cuda_stream),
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
    classes = {
        "Event": Event,
        "Stream": Stream,
        "ExternalStream": ExternalStream,
        "CUDAGraph": CUDAGraph,
        "graph": GraphBlock,
    }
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
