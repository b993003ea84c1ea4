"""The GPU that kernels believe they have: which it is, the memory that it can reach, and 16-bit products."""

import functools
import linecache
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

import torch

from .. import host
from ..compat import is_in_compiled_function, tree_map_only
from ..cuda import gpus
from ..cuda.backend import Observer, Recorder
from ..errors import KernelFault
from ..locations import is_users
from ..tensors import byte_range, has_storage
from . import footprints, streams

_T = TypeVar("_T")


class Place(Enum):
    HOST = auto()
    PINNED = auto()
    """In the host's memory, where a GPU can reach it."""
    GPU = auto()


@dataclass
class _Posing:
    target: gpus.Architecture
    places: weakref.WeakKeyDictionary[torch.UntypedStorage, Place | None]
    recorder: Recorder | None = None


_posing = _Posing(gpus.TARGETS[gpus.DEFAULT_TARGET].architecture, weakref.WeakKeyDictionary())


def target() -> gpus.Architecture:
    return _posing.target


def pose_as(architecture: gpus.Architecture) -> None:
    _posing.target = architecture


def recorder() -> Recorder | None:
    return _posing.recorder


@contextmanager
def recording(given: Recorder) -> Iterator[None]:
    """Meanwhile CUDA is compiled for its GPU, and not run."""
    before, _posing.target, _posing.recorder = _posing.target, given.gpu, given
    try:
        yield
    finally:
        _posing.target, _posing.recorder = before, None


def threads() -> int:
    return min(torch.get_num_threads(), host.cores())


def multiprocessors(observer: Observer | None) -> int:
    """As many as really run at once, which a barrier across a persistent grid relies on. A sample has the target's."""
    return target().multiprocessors if observer and observer.sampling else threads()


# Where tensors would be. One of no known place passes for the GPU's, but proves no fault.


def place_of(value: Any) -> Place | None:
    """Compiled code drops a move to the GPU as doing nothing, so a tensor of the host's may have moved in there."""
    where = _posing.places.get(value.untyped_storage()) if _posing.places and has_storage(value) else None
    may_have_moved = where is Place.HOST and is_in_compiled_function() and _callers_move_tensors()
    return place_of(place(value, None)) if may_have_moved else where


def _callers_move_tensors() -> bool:
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
    return any(_MOVE.search("".join(linecache.getlines(file))) for file in files if is_users(file))


def is_on_host(value: Any) -> bool:
    return place_of(value) is Place.HOST


def is_in_host_memory(value: Any) -> bool:
    return place_of(value) in (Place.HOST, Place.PINNED)


def is_host_storage(storage: torch.UntypedStorage) -> bool:
    return _posing.places.get(storage) is Place.HOST


def place(value: _T, where: Place | None) -> _T:
    if has_storage(value):
        _posing.places[value.untyped_storage()] = where
        if where is Place.PINNED:
            footprints.shared_with_host.add(value.untyped_storage())
    return value


def forget_places() -> None:
    _posing.places.clear()


_MOVE = re.compile(r"\.to\((?!torch\.[bfiul]|dtype|\w+\.dtype\))|\.cuda\(|\.type(_as)?\(|as_tensor|asarray")
HOW_TO_MOVE = "Make it with device=x.device, or call .cuda() on its module, which moves only parameters and buffers."


def on_host_message(name: str) -> str:
    return f"{name} would be in the host's memory, which a GPU's kernel cannot reach. {HOW_TO_MOVE}"


# The tensors whose addresses users' code has taken. A kernel may reach these through a table of pointers.

_taken: weakref.WeakKeyDictionary[torch.UntypedStorage, set[tuple[int, int]]] = weakref.WeakKeyDictionary()
_MOST_VIEWS = 1024


def remember(tensor: torch.Tensor) -> None:
    """Not for Triton's own calls: it takes the address of every argument."""
    is_tritons = str(sys._getframe(2).f_globals.get("__name__")).startswith("triton.")
    if not is_tritons and tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        ranges = _taken.setdefault(storage := tensor.untyped_storage(), set())
        footprints.allocations.add(storage)
        ranges.add(byte_range(tensor) if len(ranges) < _MOST_VIEWS else _whole(storage))


def reachable() -> list[tuple[torch.UntypedStorage, int, int]]:
    """The storage, first byte and end of each remembered tensor that is still alive."""
    found = []
    for storage, ranges in list(_taken.items()):
        first, end = _whole(storage)  # it may have been resized, and moved
        found += [(storage, start, stop) for start, stop in ranges if first <= start <= stop <= end]
    return found


def tensor_at(address: int) -> torch.Tensor | None:
    """The bytes from there to the end of the tensor that holds it."""
    for storage, start, end in reachable():
        if start <= address < end:
            return torch.empty(0, dtype=torch.uint8).set_(storage, address - storage.data_ptr(), (end - address,), (1,))
    return None


def _whole(storage: torch.UntypedStorage) -> tuple[int, int]:
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


captures: list[Any] = []
"""The graph that is being captured, if any."""


def is_capturing() -> bool:
    return bool(captures)


def wait_on_host(what: str) -> None:
    refuse_while_capturing(what)
    streams.wait_for()


def refuse_while_capturing(what: str) -> None:
    if captures:
        raise KernelFault(f"{what} makes the host wait for the GPU, which a CUDA graph cannot capture.")


# Products and convolutions of 16-bit floats. A GPU sums them in float32 and rounds once. torch's own CPU code for them
# can also be a hundred times slower than for float32, so that a right kernel would run out of time.

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
_CONVOLUTIONS = ("convolution", "convolution_backward")


@functools.cache
def multiply_in_float32() -> torch.library.Library:
    """For as long as this process lives, which the result is kept for."""
    library = torch.library.Library("aten", "IMPL")
    for name in (*_PRODUCTS, *(f"{product}.out" for product in _PRODUCTS), *_CONVOLUTIONS):
        real = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
        library.impl(name, functools.partial(_in_float32, real), "CPU", with_keyset=True)
    return library


def _in_float32(real: Callable[..., Any], keys: Any, *args: Any, **kwargs: Any) -> Any:
    dtype, out = args[0].dtype, kwargs.get("out")
    is_narrow = dtype in (torch.float16, torch.bfloat16)
    if not is_narrow or any(value.dtype != dtype for value in (*args, out) if isinstance(value, torch.Tensor)):
        return real(keys, *args, **kwargs)  # mixed dtypes are torch's to refuse
    wide = [value.float() if isinstance(value, torch.Tensor) else value for value in args]
    if out is None:
        return tree_map_only(torch.Tensor, lambda result: result.to(dtype), real(keys, *wide, **kwargs))
    result = real(keys, *wide, **kwargs | {"out": wide[0].new_empty(0)})
    return out.resize_(result.shape).copy_(result)
