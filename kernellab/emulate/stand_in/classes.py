"""The classes of torch's that say where what they make is: Generator, Tensor, and old types such as FloatTensor."""

import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...tensors import TENSOR_BASE, tensors_of
from ..gpu import Place, is_in_host_memory, place
from .callers import Patch, for_users, is_user_calling
from .tensors import copy_to_host, has_default_device, on_cpu, to_cuda

_LEGACY_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_REAL_GENERATOR = torch.Generator


def patches() -> Iterator[Patch]:
    yield torch, "Generator", _constructor(_REAL_GENERATOR, lambda device="cpu": _REAL_GENERATOR(on_cpu(device)))
    yield torch.Tensor, "__init__", _constructed
    for name in (f"{kind}Tensor" for kind in _LEGACY_TYPES.split()):
        for owner, where in ((torch, Place.HOST), (torch.cuda, Place.GPU)):
            yield owner, name, _legacy_type(getattr(torch, name), where)
    yield from for_users(torch.Tensor, {"type": _type}, or_layers=True)
    yield from for_users(torch, {"set_default_tensor_type": _set_default_type})


class _Constructor(type):
    real: Any
    make: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


def _constructor(real: Any, make: Callable[..., Any], **more: Any) -> _Constructor:
    return _Constructor(real.__name__, (), {"real": real, "make": make, "__module__": "torch", **more})


def _legacy_type(real: Any, where: Place) -> _Constructor:
    """Such as torch.LongTensor, which also says on which device."""

    def make(*args: Any, **kwargs: Any) -> Any:
        made = real(*args, **kwargs | {"device": "cpu"} if "device" in kwargs else kwargs)
        is_sure = not (torch.compiler.is_dynamo_compiling() or tensors_of(args))
        return place(made, where) if is_sure else made

    return _constructor(real, make, is_cuda=where is Place.GPU)


def _constructed(tensor: torch.Tensor, *args: Any, **_: Any) -> None:
    if type(tensor) is torch.Tensor and is_user_calling(or_layer=True) and not tensors_of(args):
        place(tensor, None if has_default_device() else Place.HOST)


def _type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name: str = TENSOR_BASE.type(tensor)
        return name if is_in_host_memory(tensor) else name.replace("torch.", "torch.cuda.")
    if isinstance(dtype, torch.dtype) or not isinstance(kind := _type_named(dtype), _Constructor):
        return TENSOR_BASE.type(tensor, dtype, *args, **kwargs)
    return (to_cuda if kind.is_cuda else copy_to_host)(TENSOR_BASE.type(tensor, kind.real, *args, **kwargs))


def _set_default_type(dtype: Any) -> None:
    torch.set_default_dtype((kind := _type_named(dtype)).dtype)
    torch.set_default_device("cuda" if kind.is_cuda else None)


def _type_named(kind: Any) -> Any:
    return pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
