"""Running a built kernel over its grid, and putting a fault into words."""

import ctypes
import linecache
import operator
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from triton.runtime import _allocation
from triton.tools.tensor_descriptor import TensorDescriptor

from ...cxx.observations import note_traffic
from ...errors import KernelFault, KernelLabError, Unsupported, plural
from ...extents import byte_range
from ...locations import Location, jit_functions
from ...openmp import parallel_address
from .. import addresses, graphs
from ..limits import multiprocessors
from .native import Fault, NativeKernel, Traffic, runtime

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_FAILED, _NO_MEMORY = 1, 2
_OTHER = struct.Struct("Qqq")
_HAS_TF32_FLAG = hasattr(TensorDescriptor, "round_f32_to_tf32")


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._function = source.fn
        self._metadata = metadata
        self._signature = tuple(source.signature.values())
        listed = list(parameters(source.signature.items()))
        self._names = [name for name, _ in listed]
        self._is_pointer = [type_.startswith("*") for _, type_ in listed]
        self._is_float = [type_.startswith(("fp", "bf")) for _, type_ in listed]
        self._layout = struct.Struct("".join("dqq" if is_float else "Qqq" for is_float in self._is_float))

    def __call__(self, x: int, y: int, z: int, stream: Any, kernel: NativeKernel, *rest: Any) -> None:
        try:
            x, y, z = operator.index(x), operator.index(y), operator.index(z)
        except TypeError:
            raise KernelFault(f"A grid is made of integers, not {(x, y, z)}. To divide, use triton.cdiv.") from None
        if not (0 <= x <= _GRID_LIMITS[0] and 0 <= y <= _GRID_LIMITS[1] and 0 <= z <= _GRID_LIMITS[2]):
            raise KernelFault(f"A GPU would refuse the grid {(x, y, z)}: its limits are {_GRID_LIMITS}.")
        if self._metadata.needs_allocator and isinstance(_allocation._allocator.get(), _allocation.NullAllocator):
            raise KernelFault("On a GPU, tl.make_tensor_descriptor needs memory. Call triton.set_allocator first.")
        values = list(_values(self._signature, rest[4:]))  # before them come Triton's metadata and hooks
        fields: list[int | float] = []
        for number, value in enumerate(values):
            if self._is_pointer[number]:
                values[number] = value = addresses.tensor_at(value) if isinstance(value, int) else value
                fields += (*self._extent(number, value), self._metadata.written[number])
            else:
                fields += (value if self._is_float[number] else int(value) % 2**64, 0, 0)
        others = addresses.reachable() if self._metadata.makes_pointers else []
        packed = self._layout.pack(*fields) + b"".join(_OTHER.pack(start, end, True) for _, start, end in others)

        def touched() -> list[torch.UntypedStorage]:
            return graphs.storages_of(list(map(_tensor, values))) + [storage for storage, _, _ in others]

        graphs.launch(lambda: self._run(kernel, (x, y, z), packed, values), touched)

    def _run(self, kernel: NativeKernel, grid: tuple[int, int, int], packed: bytes, values: list[Any]) -> None:
        (x, y, _), fault, traffic = grid, Fault(), Traffic()
        outcome = runtime().kl_launch(
            *(kernel.program, kernel.scratch_bytes, packed, len(packed) // _OTHER.size, *grid),
            *(parallel_address(), multiprocessors(), ctypes.byref(fault), ctypes.byref(traffic)),
        )
        note_traffic(traffic.loaded, traffic.stored)
        if outcome == _NO_MEMORY:
            raise MemoryError(f"the kernel's tiles need {kernel.scratch_bytes:,} bytes")
        if outcome == _FAILED:
            raise self._explain(fault, values, (fault.program % x, fault.program // x % y, fault.program // x // y))

    def _extent(self, number: int, value: Any) -> tuple[int, int]:
        tensor = _tensor(value)
        if not isinstance(tensor, torch.Tensor) or not tensor.is_cpu:
            raise KernelFault(f"{self._names[number]} must be a CPU tensor, since this kernel runs on the CPU.")
        return byte_range(tensor)

    def _explain(self, fault: Fault, values: list[Any], program: tuple[int, int, int]) -> KernelLabError:
        site = self._metadata.sites[fault.site]
        action, place = site["action"], self._place(site)
        if action.startswith("assertion"):
            return KernelFault(f"In program {program}, an {action}\n{place}")
        if action.startswith("gather"):
            return KernelFault(f"In program {program}, index {fault.address} is outside a {action}.\n{place}")
        if fault.root < 0:
            if self._metadata.makes_pointers and not addresses.reachable():
                reason = (
                    "Without a GPU, a kernel can reach a tensor that is not an argument only if data_ptr() was called "
                    "on it in the kernel's `run`, or inside kernellab.cuda_stand_in()."
                )
                return Unsupported(f"{reason}\n{place}")
            return KernelFault(f"Out-of-bounds {action} in program {program}: it is in none of the tensors.\n{place}")
        name, tensor = self._names[fault.root], _tensor(values[fault.root])
        index = (fault.address - tensor.data_ptr()) // tensor.element_size()
        extent = plural(tensor.numel(), "element")
        if tensor.dim() > 1 or not tensor.is_contiguous():
            extent += f" (shape {tuple(tensor.shape)}, strides {tensor.stride()})"
        advice = "Check its mask and offsets." + (
            " Offsets of 2**31 and more need tl.int64." if index < -(2**30) else ""
        )
        return KernelFault(
            f"Out-of-bounds {action} of {name}[{index}] in program {program}: {name} has {extent}.\n{place}\n{advice}"
        )

    def _place(self, site: dict[str, Any]) -> Location:
        """Triton's cache ignores file names, so the recorded file may be an earlier cell with the same text."""
        for function in jit_functions(self._function):
            file, first = function.fn.__code__.co_filename, function.starting_line_number
            inside = first <= site["line"] < first + len(function.raw_src)
            if inside and linecache.getline(file, site["line"]) == site["text"]:
                return Location.in_file(file, site["line"])
        return Location.in_file(site["file"], site["line"])


def _tensor(value: Any) -> Any:
    """`triton.reinterpret` wraps a tensor."""
    return value if isinstance(value, torch.Tensor) else getattr(value, "base", None)


def parameters(items: Any) -> Iterator[tuple[str, str]]:
    """The name and type of each argument that the compiled kernel has."""
    for name, type_ in items:
        if isinstance(type_, tuple):
            yield from parameters((f"{name}[{position}]", part) for position, part in enumerate(type_))
        elif type_.startswith("tensordesc"):
            rank = type_.partition("[")[2].partition("]")[0].count(",") + 1
            yield name, "*"
            yield from [(name, "i64")] * (4 * rank + 1 + _HAS_TF32_FLAG)
        elif type_ != "constexpr":
            yield name, type_


def _values(signature: Sequence[Any], arguments: Sequence[Any]) -> Iterator[Any]:
    for type_, value in zip(signature, arguments, strict=True):
        if isinstance(type_, tuple):
            yield from _values(type_, value)
        elif isinstance(value, TensorDescriptor):  # as Triton takes one apart for a GPU without TMA
            flags = [value.padding == "nan", *([value.round_f32_to_tf32] if _HAS_TF32_FLAG else [])]
            yield from (value.base, *value.shape, *value.strides, *flags, *value.shape, *value.strides)
        elif type_ != "constexpr":
            yield value
