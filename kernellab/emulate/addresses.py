"""The tensors whose addresses users' code has taken. A kernel may reach these through a table of pointers."""

import sys
import weakref

import torch

from ..extents import byte_range

_taken: weakref.WeakKeyDictionary[torch.UntypedStorage, set[tuple[int, int]]] = weakref.WeakKeyDictionary()
_MOST_VIEWS = 1024


def remember(tensor: torch.Tensor) -> None:
    """Triton takes the address of every argument, which tells nothing."""
    is_tritons = str(sys._getframe(2).f_globals.get("__name__")).startswith("triton.")
    if not is_tritons and tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        ranges = _taken.setdefault(storage := tensor.untyped_storage(), set())
        ranges.add(byte_range(tensor) if len(ranges) < _MOST_VIEWS else _whole(storage))


def reachable() -> list[tuple[torch.UntypedStorage, int, int]]:
    """Each live one's storage, first byte and end."""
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
