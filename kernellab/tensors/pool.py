"""Fresh memory for every call, so that nothing can be remembered by address or left over from the last call."""

import itertools
import random
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch

from ..extents import span_bytes

ALIGNMENT = 256
MAX_SHIFT = 2048


class ShiftingMemoryPoolAllocator:
    """Hands out the same arguments at a new address each time, in little more memory than one copy of them.

    Each tensor moves on through its own buffer by a random multiple of 256 bytes, so the arguments of one call are
    valid until the next. The inputs are read afresh for every call; of the outputs only the layout is kept.
    """

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[torch.Tensor], total_iterations: int) -> None:
        self._total = total_iterations
        self._used = 0
        self._inputs = list(inputs)
        # A tensor that is passed twice stays one tensor.
        self._input_slots = {
            id(value): (Slot(value, total_iterations), value) for value in self._inputs if can_be_placed(value)
        }
        self._output_slots = [Slot(tensor, total_iterations) for tensor in outputs]

    def get_unique_args(self) -> list[Any]:
        """The inputs with their values restored, then the outputs zeroed."""
        if self._used >= self._total:
            raise RuntimeError(f"the memory pool is exhausted: it was made for {self._total} calls")
        fresh = {key: slot.place(value) for key, (slot, value) in self._input_slots.items()}
        outputs = [slot.place() for slot in self._output_slots]
        self._used += 1
        return [*(fresh.get(id(value), value) for value in self._inputs), *outputs]


def can_be_placed(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized


class Slot:
    """The buffer through which one tensor moves. It is handled as bytes, which works for every dtype."""

    def __init__(self, like: torch.Tensor, positions: int, margin: int = 0) -> None:
        """After `positions` moves it starts over. `margin` bytes, a multiple of 256, stay free on either side."""
        self.layout = like.dtype, like.shape, like.stride(), like.requires_grad
        self.bytes = span_bytes(like)
        chance = random.Random()  # not the global generator, which users seed
        shifts = chance.choices(range(ALIGNMENT, MAX_SHIFT + 1, ALIGNMENT), k=max(positions - 1, 0))
        size = self.bytes + sum(shifts) + ALIGNMENT + 2 * margin
        with torch.inference_mode(False):
            self.buffer = torch.empty(size, dtype=torch.uint8, device=like.device)
        # Start as far past a 256-byte boundary as the original does, so that its alignment is kept.
        first = margin + (like.data_ptr() - self.buffer.data_ptr()) % ALIGNMENT
        self._starts = itertools.cycle(itertools.accumulate(shifts, initial=first))
        self.start = first

    def place(self, source: torch.Tensor | None = None, roll: int = 0, fill: int = 0) -> torch.Tensor:
        """At the next position: the values of `source`, rolled as `torch.roll` does it, or else bytes of `fill`."""
        dtype, shape, strides, requires_grad = self.layout
        self.start = next(self._starts)
        window = self.buffer[self.start : self.start + self.bytes]
        if source is None:
            window.fill_(fill)
        else:
            flat = source.detach().resolve_conj().resolve_neg().as_strided((self.bytes // dtype.itemsize,), (1,))
            data, cut = flat.view(torch.uint8), roll * dtype.itemsize
            if cut:
                window[:cut].copy_(data[-cut:])
                window[cut:].copy_(data[:-cut])
            else:
                window.copy_(data)
        # Not a view of the buffer: autograd would tie one call's tensor to the next call's writes.
        tensor = torch.empty(0, dtype=dtype, device=self.buffer.device)
        tensor.set_(self.buffer.untyped_storage(), self.start // dtype.itemsize, shape, strides)
        return tensor.requires_grad_(requires_grad)
