"""Small helpers for torch's tensors: their dtypes, their extent in memory, and finding them inside other values."""

import ctypes
from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy
import torch
from torch.autograd.function import BackwardCFunction

from .compat import is_wrapped, lacks_backward, schema_of, tree_leaves

TENSOR_BASE: Any = torch.Tensor.__base__
"""The native class behind Tensor, whose methods cannot be replaced."""
FP4 = torch.float4_e2m1fn_x2
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = FP4 if name.startswith("float4") else getattr(torch, name)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def pack_fp4(values: torch.Tensor) -> torch.Tensor:
    """Round to the nearest 4-bit floats and pack them in pairs, the first of each in the low bits."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES, device=values.device)
    codes = torch.bucketize(values.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2, out_int32=True).to(torch.uint8)
    codes |= (values < 0).to(torch.uint8) << 3
    return (codes[..., 0::2] | codes[..., 1::2] << 4).view(FP4)


def unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)], device=packed.device)
    pairs = packed.view(torch.uint8)
    return table[torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2).int()]


def tensors_of(value: Any) -> list[torch.Tensor]:
    """In order, from any depth of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def storages_of(values: Any) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tree_leaves(values) if has_storage(tensor)]


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    arguments = schema_of(operator).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    changed = [given.get(argument.name) for argument in arguments if argument.alias_info and argument.is_write]
    if "batch_norm" in operator.__name__ and given.get("training"):  # its schema does not say so
        changed += [given.get("running_mean"), given.get("running_var")]
    return changed


def has_storage(value: Any) -> TypeGuard[torch.Tensor]:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_plain and not is_wrapped(value)


def bytes_at(address: int, size: int) -> Any:
    """The memory itself, as a NumPy array, so that no mode of torch's sees it being used."""
    return numpy.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), numpy.uint8)


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A view that can be written to, though the tensor be expanded."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(sizes, tensor.stride())


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span_bytes(tensor)


def may_have_backward(source: str) -> bool:
    """Of code that has been loaded. It spares most kernels the call that would tell."""
    homes = (kind.__module__ for kind in torch.autograd.Function.__subclasses__())
    return "autograd" in source or any(not home.startswith(("torch.", "kernellab.")) for home in homes)


def has_own_backward(outputs: Iterable[torch.Tensor]) -> bool:
    """Whether their graph has a node that somebody wrote, in Python or C++, and that torch did not derive."""
    seen, pending = set(), [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [after for after, _ in node.next_functions]
        if "CppNode" in node.name() or (isinstance(node, BackwardCFunction) and not lacks_backward(node)):
            return True
    return False
