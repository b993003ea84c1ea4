"""A call's memory: at a new address each time, between guard bands when asked, and the outputs that go with it."""

import itertools
import os
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch

from ..errors import WrongOutputs, plural
from ..spec.base import Shape
from ..spec.definition import Definition
from ..tensors import FP4, span_bytes, torch_dtype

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


# Guard bands, and the arena that holds one workload's arguments between them.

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
        elements = -(-reach // element_bytes)
        count = f"at least {elements:,} elements" if reach > len(now) - element_bytes else plural(elements, "element")
        side = "before the start" if self._is_before else "past the end"
        return f"The kernel wrote {side} of {name}, as far as {count}."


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
            like = layouts[name]  # `empty_like` of a meta tensor would import sympy, which takes 0.4 s
            self._slots[name] = Slot(torch.empty(like.shape, dtype=like.dtype, device=device), _POSITIONS, GUARD_BYTES)
        return [self._slots[n].place(fill=poison_byte(like.dtype) if poisoned else 0) for n, like in layouts.items()]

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


# Outputs: allocating them, and naming what a call returned.


class Layout(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device


def allocate_outputs(definition: Definition, axes: Mapping[str, int], device: str | torch.device) -> list[torch.Tensor]:
    """Zeroed tensors for the definition's outputs, in its order. A scalar output gets a 0-d tensor."""
    return list(map(zeros, output_layouts(definition, axes, device)))


def output_layouts(definition: Definition, axes: Mapping[str, int], device: str | torch.device) -> list[Layout]:
    resolved, place = definition.resolve_axes(axes), torch.device(device)
    specs = definition.outputs.values()
    return [Layout(spec.resolve_shape(resolved) or (), torch_dtype(spec.dtype), place) for spec in specs]


def zeros(layout: Layout) -> torch.Tensor:
    return cleared(torch.empty(layout.shape, dtype=layout.dtype, device=layout.device))


def cleared(tensor: torch.Tensor) -> torch.Tensor:
    (tensor.view(torch.uint8) if tensor.dtype == FP4 else tensor).zero_()
    return tensor


def normalize_outputs(
    out: Any, *, device: str | torch.device, output_names: Sequence[str], output_dtypes: Mapping[str, torch.dtype]
) -> dict[str, torch.Tensor]:
    """A tensor, Python scalar, tuple, list or dict of outputs, as tensors on `device` by name."""
    if isinstance(out, Mapping):
        if missing := [name for name in output_names if name not in out]:
            raise WrongOutputs(f"run returned a dict without {', '.join(missing)}")
        values = [out[name] for name in output_names]
    else:
        values = list(out) if isinstance(out, tuple | list) else [] if out is None else [out]
    if len(values) != len(output_names):
        found = "None" if out is None else plural(len(values), "value")
        wanted = f"{plural(len(output_names), 'output')} ({', '.join(output_names)})"
        hint = ". Return them, or take them as further parameters without defaults" if out is None else ""
        raise WrongOutputs(f"run returned {found}, but the definition has {wanted}{hint}")
    tensors = {}
    for name, value in zip(output_names, values, strict=True):
        if isinstance(value, bool | int | float):
            # Forcing 2.5 into an integer output would hide the mistake.
            lossy = isinstance(value, float) and not output_dtypes[name].is_floating_point
            value = torch.tensor(value, dtype=None if lossy else output_dtypes[name])
        if not isinstance(value, torch.Tensor):
            raise WrongOutputs(f"run returned a {type(value).__name__} for {name}, which must be a tensor or a number")
        tensors[name] = value.to(device)
    return tensors


def named_outputs(definition: Definition, out: Any, device: torch.device) -> dict[str, torch.Tensor]:
    if not definition.outputs:  # all its work is in place, and what `x.add_(1)` returns is no output
        return {}
    dtypes = {name: torch_dtype(spec.dtype) for name, spec in definition.outputs.items()}
    return normalize_outputs(out, device=device, output_names=list(dtypes), output_dtypes=dtypes)
