"""The streams and events of host code. Only a non-blocking stream is apart: others wait for the default one."""

import itertools
from ctypes import c_int, c_uint64
from typing import Any

from .. import streams

_NON_BLOCKING, _WITHIN_DEVICE = 1, 3
_handles = itertools.count(1 << 12)
_apart: set[int] = set()
_events: dict[int, streams.Clock] = {}


def _stream(handle: int) -> object:
    return handle if handle in _apart else streams.entered[-1]


def create(answer: int, flags: int = 0) -> None:
    c_uint64.from_address(answer).value = handle = next(_handles)
    if flags & _NON_BLOCKING:
        _apart.add(handle)


def follow(name: str, arguments: Any) -> None:
    """A call of the runtime."""
    first, second = arguments[:2]
    match name:
        case "cudaMemcpyAsync":
            note_work(arguments[4], "a copy")
        case "cudaMemsetAsync":
            note_work(arguments[3], "a memset")
        case "cudaMemcpy" if c_int(arguments[3]).value == _WITHIN_DEVICE:
            pass  # the host does not wait for it
        case "cudaEventRecord" | "cudaEventRecordWithFlags":
            _events[first] = streams.recorded(_stream(second))
        case "cudaStreamWaitEvent" if second in _events:
            streams.wait(_stream(first), _events[second])
        case "cudaEventSynchronize" | "cudaEventQuery" if first in _events:
            streams.wait(None, _events[first])
        case "cudaStreamSynchronize" | "cudaStreamQuery" if first in _apart:
            streams.wait(None, streams.recorded(first))
        case "cudaStreamSynchronize" | "cudaStreamQuery" | "cudaMemcpy" | "cudaMemcpy2D" | "cudaMemcpyFromSymbol":
            streams.wait_for_current()
        case "cudaEventDestroy":
            _events.pop(first, None)
        case "cudaStreamDestroy":
            _apart.discard(first)
        case _ if name.endswith(("Synchronize", "WaitEvent")) or name == "cudaFree":  # on an event of torch's, perhaps
            streams.wait_for_all()


def note_work(handle: int, name: str, uses_tensors: bool = False) -> None:
    if handle in _apart and (order := streams.order()):
        order.note_work_apart(handle, name, uses_tensors)
