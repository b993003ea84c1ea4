"""Tensors of any size, on memory that costs nothing until it is touched. They are for runs that compute little."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..compat import EagerMode, active_fake_mode, read_scalar, takes_device, tree_map_only
from ..tensors import tensors_of

SMALL_BYTES, SMALL_INTEGER_BYTES = 1 << 20, 64 << 20
"""Tensors up to these sizes are computed, since indices, lengths and masks may decide what a launch does."""
LARGE_WORKLOAD_BYTES = 8 << 20
"""In a workload up to this size, every tensor is computed."""
_MAP_NORESERVE, _MAP_FIXED, _MOST_TILES = 0x4000 if sys.platform == "linux" else 0, 0x10, 2048
_RANDOM_FILLS = {"normal_", "uniform_", "random_", "bernoulli_"}
_RANDOM_FACTORIES = {"rand", "randn", "randint"}


class LazyTensors(EagerMode):
    """An operation that takes or makes a large tensor gives zeros of the right layout, on pages yet untouched.

    Meta tensors would not do: Triton specialises on addresses, and C++ wants its tensors on a device.
    """

    def __init__(self, is_large: bool, has_launched: Callable[[], bool]) -> None:
        """Nothing is skipped unless the workload `is_large`."""
        super().__init__()
        self._is_large, self._has_launched = is_large, has_launched
        self._has_skipped = False
        self.has_read_made_up_value = False
        self.on_step: Callable[[list[torch.Tensor], list[torch.Tensor], bool], None] = lambda *_: None
        """It is told what each operation takes and gives, and whether it was skipped."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is read_scalar:
            self.has_read_made_up_value |= self._has_launched() or self._has_skipped
        if func.is_view or torch.Tag.inplace_view in func.tags or active_fake_mode():
            return func(*args, **kwargs)
        skipped = self._skipped(func, args, kwargs) if self._is_large and func is not read_scalar else None
        result = func(*args, **kwargs) if skipped is None else skipped
        is_made_up = skipped is not None and torch.Tag.nondeterministic_seeded not in func.tags
        self.on_step(tensors_of((args, kwargs)), tensors_of(result), is_made_up and "zero" not in func.__name__)
        return result

    def _skipped(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """None if it is small enough to be done."""
        given, name = tensors_of((args, kwargs)), func.overloadpacket.__name__
        takes_large = any(map(_is_large, given))
        if torch.Tag.pointwise in func.tags and len(given) == 1 and not takes_large:
            return None
        if name.endswith("_") and isinstance(args[0], torch.Tensor) and _is_large(args[0]):
            if name in _RANDOM_FILLS:
                _tile(args[0], lambda count: func(args[0].new_empty(count), *args[1:], **kwargs))
            return args[0]
        at = next((at for at, value in enumerate(args) if isinstance(value, list | tuple)), None)
        if name in (*_RANDOM_FACTORIES, "empty", "zeros") and at is not None:
            # Most runs do no more than this, which saves the second that meta kernels take to import.
            def sized(count: int) -> Any:
                return func(*args[:at], [count], *args[at + 1 :], **kwargs)

            if not _is_large(shaped := torch.empty(args[at], dtype=sized(0).dtype, device="meta")):
                return None
            return _tile(_untouched(shaped), sized) if name in _RANDOM_FACTORIES else _untouched(shaped)
        metas = {id(tensor): torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
                 for tensor in given}  # fmt: skip
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: metas[id(tensor)], (args, kwargs))
        if takes_device(func):
            meta_kwargs["device"] = torch.device("meta")
        try:
            shaped = func(*meta_args, **meta_kwargs)
        except (RuntimeError, NotImplementedError):  # its shape depends on values, or the real call fails too
            return None
        if not (takes_large or any(map(_is_large, tensors_of(shaped)))):
            return None
        written = {id(metas[id(tensor)]): tensor for tensor in given}
        results = tree_map_only(torch.Tensor, lambda m: written[id(m)] if id(m) in written else _untouched(m), shaped)
        self._has_skipped |= not all(map(_is_large, tensors_of(results)))
        return results


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() > (SMALL_BYTES if tensor.is_floating_point() else SMALL_INTEGER_BYTES)


def _untouched(meta: torch.Tensor) -> torch.Tensor:
    """Zeros in the layout of `meta`, which take no memory until they are written."""
    # A shared mapping counts towards neither the system's commitments nor the worker's limit on its data.
    pages = mmap.mmap(-1, max(meta.untyped_storage().nbytes(), 1), flags=mmap.MAP_SHARED | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    tensor = torch.empty(0, dtype=meta.dtype, device="cpu")
    return tensor.set_(storage, meta.storage_offset(), meta.shape, meta.stride())


def _tile(tensor: torch.Tensor, draw: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Fills an untouched tensor of integers with random ones, by mapping a few of them again and again."""
    size, address = tensor.nbytes, tensor.data_ptr()
    if (
        tensor.is_floating_point()
        or tensor.untyped_storage().resizable()
        or address % mmap.PAGESIZE
        or sys.platform != "linux"
    ):
        return tensor
    piece, libc = max(size // _MOST_TILES // SMALL_BYTES, 1) * SMALL_BYTES, ctypes.CDLL(None)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    with open(os.memfd_create("tile"), "wb", buffering=0) as file:
        file.write(draw(piece // tensor.element_size()).view(torch.uint8).numpy().tobytes())
        for start in range(0, size, piece):
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            libc.mmap(address + start, min(piece, size - start), access, flags, file.fileno(), 0)
    return tensor
