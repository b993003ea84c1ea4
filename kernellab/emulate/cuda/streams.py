"""Host code's calls about streams and events."""

from ctypes import c_uint64
from typing import Any

from .. import gpu, streams

_NON_BLOCKING = 1


def create(answer: int, flags: int = 0) -> None:
    c_uint64.from_address(answer).value = handle = next(streams.handles)
    if not flags & _NON_BLOCKING:
        streams.blocking.add(handle)


def follow(name: str, arguments: Any) -> None:
    """A call of the runtime that may wait."""
    first, second = arguments[:2]
    if name == "cudaDeviceSynchronize":
        gpu.refuse_while_capturing(name)
    match name:
        case "cudaEventRecord" | "cudaEventRecordWithFlags":
            streams.events[first] = streams.recorded(second)
        case "cudaStreamWaitEvent":
            streams.wait(first, streams.events.get(second, {}))
        case "cudaEventSynchronize" | "cudaEventQuery":
            streams.wait(streams.HOST, streams.events.get(first, {}))
        case "cudaStreamSynchronize" | "cudaStreamQuery":
            streams.wait_for(first)
        case "cudaEventDestroy":
            streams.events.pop(first, None)
        case "cudaStreamDestroy" if first in streams.blocking:
            streams.wait(streams.DEFAULT, streams.recorded(first))
            streams.blocking.remove(first)
        case "cudaDeviceSynchronize" | "cudaThreadSynchronize" | "cudaFree" | "cudaFreeHost" | "cudaHostUnregister":
            streams.wait_for_all()
