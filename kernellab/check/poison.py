"""Memory from `torch.empty` often holds the last call's right answer. In a checked call it holds poison."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..extents import span_bytes
from ..modes import EagerMode
from ..tensors.arena import GUARD_BYTES, Guard, poison_byte

_FACTORIES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class PoisonedAllocations(EagerMode):
    """It also puts a guard band after each. One before it would need a storage offset, which code can see."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._guarded: list[tuple[weakref.ref[torch.UntypedStorage], int, int, torch.Tensor]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Else torch.compile would fall back to eager, and what is checked would not be what is timed."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_factory = getattr(func, "namespace", "") == "aten" and func.__name__.partition(".")[0] in _FACTORIES
        if not is_factory or type(result) is not torch.Tensor or result.layout != torch.strided or result.is_meta:
            return result
        if not result.numel() or (result.is_cuda and torch.cuda.is_current_stream_capturing()):
            return result
        size, storage = span_bytes(result), result.untyped_storage()
        if not (kwargs or {}).get("pin_memory") and "out" not in (kwargs or {}):
            storage.resize_(0)  # so that growing it copies nothing
            storage.resize_(size + GUARD_BYTES)
            values = Guard.fill(_as_bytes(storage)[size:])
            self._guarded.append((weakref.ref(storage), size, result.element_size(), values))
        _as_bytes(storage)[:size].fill_(poison_byte(result.dtype))
        return result

    def breaches(self, outputs: Mapping[str, torch.Tensor]) -> Iterator[str]:
        """Around those of its tensors that became outputs."""
        for reference, size, element_bytes, values in self._guarded:
            for name, tensor in outputs.items():
                storage = tensor.untyped_storage()
                is_as_made = storage is reference() and storage.nbytes() == size + GUARD_BYTES
                if is_as_made and tensor.storage_offset() * tensor.element_size() + span_bytes(tensor) <= size:
                    yield from filter(None, [Guard(_as_bytes(storage)[size:], values).breach(name, element_bytes)])


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
