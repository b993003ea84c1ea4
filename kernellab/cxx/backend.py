"""What a device does with CUDA C++."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from .launches import Shape
from .program import Program
from .types import Type

if TYPE_CHECKING:
    import torch

SLOT_BYTES = 8


@dataclass(frozen=True)
class Arguments:
    slots: bytes
    """Each parameter's value, padded to SLOT_BYTES."""
    tensors: Mapping[str, torch.Tensor]
    """What the pointers among them point to, by parameter."""


@dataclass(frozen=True)
class KernelEntry:
    types: Sequence[Type]
    launch: Callable[[Shape, Arguments], None]


@dataclass(frozen=True)
class HostEntry:
    types: Sequence[Type]
    call: Callable[[Arguments], None]


@dataclass(frozen=True)
class Loaded:
    kernels: Mapping[str, KernelEntry]
    host_function: HostEntry | None


class Backend(Protocol):
    def load(self, program: Program, kernels: Sequence[str], host_function: str | None) -> Loaded:
        """Build a program that has no torch in it. A kernel's name may have template arguments."""

    def load_extension(self, program: Program, function: str, argument_names: Sequence[str]) -> Callable[..., Any]:
        """Build a torch extension, and return one function of its module."""

    def stream(self) -> int:
        """The value for a `cudaStream_t` parameter."""
