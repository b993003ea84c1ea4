"""The arguments of a launch, as Triton takes them apart for a compiled kernel."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

Given = Sequence[tuple[str, str, Any]]
"""The name, type and value of each argument."""

_HAS_TF32_FLAG = hasattr(TensorDescriptor, "round_f32_to_tf32")


def tensor_of(value: Any) -> Any:
    """`triton.reinterpret` wraps a tensor, and so does a descriptor."""
    return value if isinstance(value, torch.Tensor) else getattr(value, "base", None)


def leaves(signature: Iterable[tuple[str, Any]], values: Sequence[Any]) -> Iterator[tuple[str, str, Any]]:
    """The name, type and value of each that is neither a constant nor a tuple."""
    for (name, type_), value in zip(signature, values, strict=True):
        if isinstance(type_, tuple):
            yield from leaves(((f"{name}[{position}]", part) for position, part in enumerate(type_)), value)
        elif type_ != "constexpr":
            yield name, type_, value


def without_descriptors(arguments: Iterable[tuple[str, str, Any]]) -> Iterator[tuple[str, str, Any]]:
    """As for a GPU without TMA."""
    for name, type_, value in arguments:
        if type_.startswith("tensordesc"):
            flags = [value.padding == "nan", *([value.round_f32_to_tf32] if _HAS_TF32_FLAG else [])]
            yield name, "*", value.base
            yield from (
                (name, "i64", part) for part in (*value.shape, *value.strides, *flags, *value.shape, *value.strides)
            )
        else:
            yield name, type_, value
