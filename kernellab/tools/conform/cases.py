"""A `Case`, in which a sample goes from the sampling worker to the kernel's, and a sample described in words."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...errors import quoted
from ...tensors import describe, dtype_name, tensors_of

_PLAIN_DATA: list[Any] = [slice, (Ellipsis, "builtins.Ellipsis")]
_MEMORY_FORMAT = "\0memory format "
"""torch cannot save one, so it is written as this and its name."""


class NotTaken(Exception):
    """The kernel makes no claim on a sample. The message is a reason that other samples can share."""


@dataclass
class Case:
    path: str
    """The file of the arguments. The other fields are saved in PATH.case."""
    names: list[str]
    """What torch calls the positional arguments."""
    defaults: dict[str, Any]
    expected: list[Any]
    updated: list[torch.Tensor] | None
    """The tensors among the arguments after the call, if torch changes any."""
    is_elementwise: bool
    opinfo_tolerance: tuple[float, float]
    """The atol and rtol that OpInfo grants this operator in particular."""
    ordinary: str | None = None
    """The path of the same case with ordinary values, if it has extreme ones."""
    gradients: list[torch.Tensor | None] | None = None
    """Of each tensor among the arguments, by `gradients_of`, if torch has them."""
    on_host: Sequence[int] = ()
    """The positions of the tensors that torch wants on the CPU, wherever the others are."""

    def save(self) -> None:
        save(vars(self), f"{self.path}.case")

    @classmethod
    def load(cls, path: str) -> "Case":
        return cls(**load(f"{path}.case"))

    def arguments(self, device: torch.device | str = "cpu") -> tuple[list[Any], dict[str, Any]]:
        """A fresh copy each time. Whole storages move to the device, so strides, offsets and overlaps stay."""
        args, kwargs = load(self.path, device)
        for at in self.on_host:
            args[at] = load(self.path)[0][at]
        return args, kwargs | ({"device": str(device)} if kwargs.get("device") else {})


def require_gradients(arguments: Any) -> list[torch.Tensor]:
    """Marks the floats among the tensors, and gives all of those."""
    tensors = tensors_of(arguments)
    return [tensor.requires_grad_() if tensor.is_floating_point() else tensor for tensor in tensors]


def gradients_of(outputs: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    """For incoming gradients that depend only on each element's place, and that any float dtype holds exactly."""
    wanted, results = [t for t in tensors if t.requires_grad], [y for y in tensors_of(outputs) if y.requires_grad]
    incoming = [
        ((torch.arange(y.numel(), device=y.device) * 5 % 7 - 2.5) / 2).to(y.dtype).view(y.shape) for y in results
    ]
    found = iter(torch.autograd.grad(results, wanted, incoming, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in tensors]


def is_default(name: str, value: Any, defaults: dict[str, Any]) -> bool:
    is_plain = value is None or isinstance(value, int | float | str)
    return is_plain and name in defaults and value == defaults[name]


def save(data: Any, path: str | Path) -> None:
    torch.save(replaced(data, torch.memory_format, lambda layout: f"{_MEMORY_FORMAT}{layout}"), path)


def load(path: str | Path, device: torch.device | str = "cpu") -> Any:
    """Tensors and plain data only: nothing in the file is run."""
    with torch.serialization.safe_globals(_PLAIN_DATA):
        return replaced(torch.load(path, map_location=device, weights_only=True), str, _restored)


def _restored(text: str) -> Any:
    return getattr(torch, text.rpartition(".")[2]) if text.startswith(_MEMORY_FORMAT) else text


def replaced(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """Replace each leaf of one type. Unlike torch's pytrees, it keeps a `torch.Size` a `torch.Size`."""
    if type(value) is dict:
        return {key: replaced(item, kind, replacement) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(replaced(item, kind, replacement) for item in value)
    return replacement(value) if isinstance(value, kind) else value


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


# A sample in words: how it is called, and the traits that set it apart from an ordinary one.

EXTREME = "extreme values"
_EXTREME_MAGNITUDE = 500  # OpInfo's ordinary values are below 10, and its large ones begin at 501
_LARGE_ELEMENTS = 4096


def call_text(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    return ", ".join([*map(_text, args), *(f"{name}={_text(value)}" for name, value in kwargs.items())])


def traits_of(named: Mapping[str, Any], defaults: dict[str, Any], family: str | None) -> list[str]:
    """`named` are all the arguments, in order."""
    tensors = tensors_of(dict(named))
    operands = list(named.values())[: {"unary": 1, "binary": 2}.get(family or "", 0)]
    shapes = {tensor.shape for tensor in tensors_of(operands)}
    found = {
        "empty": any(not tensor.numel() for tensor in tensors),
        "0-d": any(not tensor.dim() for tensor in tensors),
        "non-contiguous": any(tensor.layout == torch.strided and not tensor.is_contiguous() for tensor in tensors),
        "broadcast": len(shapes) > 1,
        "scalar operand": any(not isinstance(operand, torch.Tensor) for operand in operands),
        "mixed dtypes": len({tensor.dtype for tensor in tensors_of(operands)}) > 1,
        EXTREME: any(map(_is_extreme, tensors)),
        "large": any(tensor.numel() > _LARGE_ELEMENTS for tensor in tensors),
    }
    options = list(named.items())[max(len(operands), 1) :]
    keywords = (
        word for name, value in options if not is_default(name, value, defaults) for word in _words(name, value)
    )
    return [*(trait for trait, holds in found.items() if holds), *keywords]


def _words(name: str, value: Any) -> Iterator[str]:
    yield f"{name}={value!r}" if value is None or isinstance(value, bool | str) else f"{name}=…"
    if name in ("dim", "dims"):
        dims = value if isinstance(value, tuple | list) else [value]
        if len(dims) > 1:
            yield "several dims"
        if any(isinstance(dim, int) and dim < 0 for dim in dims):
            yield "negative dim"


def _is_extreme(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return not bool(
        (tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).abs() < _EXTREME_MAGNITUDE).all()
    )


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        is_plain = value.layout != torch.strided or value.is_contiguous()
        return describe(value) + ("" if is_plain else f" with strides {value.stride()}")
    if isinstance(value, tuple | list) and tensors_of(value):
        return f"[{call_text(value, {})}]"
    if isinstance(value, float):
        return f"{value:.4g}" if not value.is_integer() else repr(value)
    return dtype_name(value) if isinstance(value, torch.dtype) else quoted(value)
