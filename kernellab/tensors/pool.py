"""Fresh memory for every call, so that nothing can be remembered by address or left over from the last call."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import torch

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
            id(value): _Slot(value, total_iterations, restore=True)
            for value in self._inputs
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized
        }
        self._output_slots = [_Slot(tensor, total_iterations, restore=False) for tensor in outputs]

    def get_unique_args(self) -> list[Any]:
        """The inputs with their values restored, then the outputs zeroed."""
        if self._used >= self._total:
            raise RuntimeError(f"the memory pool is exhausted: it was made for {self._total} calls")
        fresh = {key: slot.place(self._used) for key, slot in self._input_slots.items()}
        outputs = [slot.place(self._used) for slot in self._output_slots]
        self._used += 1
        return [*(fresh.get(id(value), value) for value in self._inputs), *outputs]


class _Slot:
    """The buffer through which one tensor moves. It is handled as bytes, which works for every dtype."""

    def __init__(self, tensor: torch.Tensor, iterations: int, restore: bool) -> None:
        self.requires_grad = tensor.requires_grad
        tensor = tensor.detach().resolve_conj().resolve_neg()
        self.dtype, self.shape, self.strides = tensor.dtype, tensor.shape, tensor.stride()
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        elements = last + 1 if tensor.numel() else 0
        self.bytes = elements * tensor.element_size()
        self.source = tensor.as_strided((elements,), (1,)).view(torch.uint8) if restore else None
        chance = random.Random()  # not the global generator, which users seed
        shifts = [chance.randrange(ALIGNMENT, MAX_SHIFT + 1, ALIGNMENT) for _ in range(iterations)]
        with torch.inference_mode(False):
            self.buffer = torch.empty(self.bytes + sum(shifts) + ALIGNMENT, dtype=torch.uint8, device=tensor.device)
        # Start as far past a 256-byte boundary as the original does, so that its alignment is kept.
        self.starts = list(
            itertools.accumulate(shifts, initial=(tensor.data_ptr() - self.buffer.data_ptr()) % ALIGNMENT)
        )

    def place(self, iteration: int) -> torch.Tensor:
        start = self.starts[iteration]
        window = self.buffer[start : start + self.bytes]
        if self.source is None:
            window.zero_()
        else:
            window.copy_(self.source)
        # Not a view of the buffer: autograd would tie one call's tensor to the next call's writes.
        tensor = torch.empty(0, dtype=self.dtype, device=self.buffer.device)
        tensor.set_(self.buffer.untyped_storage(), start // tensor.element_size(), self.shape, self.strides)
        return tensor.requires_grad_(self.requires_grad)
