"""The memory that a workload's calls get: at a new address each time, and between guard bands when asked."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from .pool import Slot, can_be_placed

GUARD_BYTES = 4096

_POSITIONS = 1280  # enough for all the calls of a run that does not fix its counts


class Guard:
    """Bytes beside a tensor. Each has its own random values, as zeros or NaNs would survive `out[i] = x[i] + y[i]`."""

    def __init__(self, band: torch.Tensor, values: torch.Tensor, is_before: bool = False) -> None:
        self._band, self._values, self._is_before = band, values, is_before

    @staticmethod
    def fill(band: torch.Tensor) -> torch.Tensor:
        """Returns the values, on the CPU."""
        values = torch.frombuffer(bytearray(os.urandom(len(band))), dtype=torch.uint8)
        band.copy_(values)
        return values

    def breach(self, name: str, element_bytes: int) -> str | None:
        now = self._band.cpu()
        if torch.equal(now, self._values):
            return None
        changed = (now != self._values).nonzero()[:, 0]
        reach = len(now) - int(changed[0]) if self._is_before else int(changed[-1]) + 1
        count = f"{'at least ' * (reach > len(now) - element_bytes)}{-(-reach // element_bytes):,}"
        side = "before the start" if self._is_before else "past the end"
        return f"The kernel wrote {side} of {name}, as far as {count} element{'s' * (count != '1')}."


class Arena:
    def __init__(self) -> None:
        self._slots: dict[str, Slot] = {}

    def inputs(self, values: Mapping[str, Any], rolls: Mapping[str, int] | None = None) -> list[Any]:
        """Copies, which are valid until the next call of this. A tensor that is passed twice stays one tensor."""
        placed: dict[int, torch.Tensor] = {}
        for name, value in values.items():
            if can_be_placed(value) and id(value) not in placed:
                layout = value.dtype, value.shape, value.stride(), value.requires_grad
                if name not in self._slots or self._slots[name].layout != layout:
                    self._slots[name] = Slot(value, _POSITIONS, GUARD_BYTES)
                placed[id(value)] = self._slots[name].place(value, (rolls or {}).get(name, 0))
        return [placed.get(id(value), value) for value in values.values()]

    def outputs(self, layouts: Mapping[str, torch.Tensor], device: torch.device, poisoned: bool) -> list[torch.Tensor]:
        """Zeroed or poisoned, with the shapes and dtypes of `layouts`."""
        for name in layouts.keys() - self._slots.keys():
            self._slots[name] = Slot(torch.empty_like(layouts[name], device=device), _POSITIONS, GUARD_BYTES)
        return [self._slots[n].place(fill=poison_byte(each.dtype) if poisoned else 0) for n, each in layouts.items()]

    def guard(self) -> list[tuple[str, int, Guard]]:
        """Lay bands around the tensors where they are now. Gives each with its tensor's name and element size."""
        guards = []
        for name, slot in self._slots.items():
            start, end, size = slot.start, slot.start + slot.bytes, slot.layout[0].itemsize
            before, after = slot.buffer[start - GUARD_BYTES : start], slot.buffer[end : end + GUARD_BYTES]
            guards += [(name, size, Guard(band, Guard.fill(band), band is before)) for band in (before, after)]
        return guards


def poison_byte(dtype: torch.dtype) -> int:
    """All ones are NaN in every float that has one."""
    return 0xFF if dtype.is_floating_point or dtype.is_complex else 1 if dtype == torch.bool else 0xA5
