"""CPU tensors that say they are on a GPU, and "cuda" as another name for the CPU."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._device import DeviceContext, _device_constructors

from ..addresses import remember
from .patching import Patch, for_users, is_user_calling, state

_FACTORIES = """arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided
    eye full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like
    randint randint_like randn randn_like randperm scalar_tensor sparse_coo_tensor sparse_csr_tensor tensor
    tril_indices triu_indices zeros zeros_like"""
_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_LEGACY_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_BASE: Any = torch._C.TensorBase
_FIRST_GPU = torch.device("cuda", 0)


class FalseGpu(str):
    """What a tensor gives as its device. Being the string "cpu", it is the CPU to any function of torch's."""

    type = "cuda"
    index: Any = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FalseGpu) or other == _FIRST_GPU

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_FIRST_GPU)

    def __str__(self) -> str:
        return str(_FIRST_GPU)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        return repr(_FIRST_GPU)


GPU = FalseGpu("cpu")


def on_cpu(device: Any) -> Any:
    """Anything else than a GPU stays as it is."""
    kind = type(device)
    is_gpu = device.type == "cuda" if kind is torch.device else kind is int or (kind is str and device[:4] == "cuda")
    return "cpu" if kind is FalseGpu or (is_gpu and state.depth) else device


def patches() -> Iterator[Patch]:
    _device_constructors()  # torch remembers these, and must remember the real ones
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS), (torch.fft, "fftfreq rfftfreq")):
        for name in names.split():
            yield owner, name, _making_on_cpu(getattr(owner, name))
    for name, answer in (("is_cuda", True), ("is_cpu", False), ("device", GPU)):
        yield torch.Tensor, name, _false_property(getattr(_BASE, name), answer)
    yield torch.Tensor, "to", _taking_device(_BASE.to, "device")
    yield torch.Tensor, "cuda", lambda tensor, *_, **__: tensor
    yield torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor.clone()
    yield torch.Tensor, "data_ptr", _data_ptr
    yield from for_users(torch.Tensor, {"get_device": lambda _: 0, "record_stream": lambda *_: None})
    yield DeviceContext, "__init__", _taking_device(DeviceContext.__init__, "device")
    yield torch.autocast, "__init__", _taking_device(torch.autocast.__init__, "device_type")
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        yield torch, name, _with_out_dtype(getattr(torch, name))
    yield torch, "Generator", _Generator
    for name in _LEGACY_TYPES.split():
        yield torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor")


def _making_on_cpu(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def make(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        if "pin_memory" in kwargs and state.depth:
            del kwargs["pin_memory"]
        return real(*args, **kwargs)

    return _known_to_torchscript(make, real)


def _with_out_dtype(real: Callable[..., Any]) -> Callable[..., Any]:
    """torch has this form of a matrix product only for CUDA."""

    @functools.wraps(real)
    def multiply(*args: Any, **kwargs: Any) -> Any:
        if not state.depth or not ("out_dtype" in kwargs or (args and isinstance(args[-1], torch.dtype))):
            return real(*args, **kwargs)
        *operands, dtype = (*args, kwargs.pop("out_dtype")) if "out_dtype" in kwargs else args
        return real(*(each.to(dtype or each.dtype) for each in operands), **kwargs)

    return _known_to_torchscript(multiply, real)


def _known_to_torchscript(wrapper: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    """Or it would try to compile the wrapper."""
    if operator := _find_builtin(real):
        _register_builtin(wrapper, operator)
    return wrapper


def _taking_device(real: Callable[..., Any], keyword: str) -> Callable[..., Any]:
    @functools.wraps(real)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = on_cpu(kwargs[keyword])
        return real(self, on_cpu(args[0]), *args[1:], **kwargs) if args else real(self, **kwargs)

    return method


def _false_property(real: Any, answer: Any) -> property:
    return property(
        lambda tensor: answer if is_user_calling() and _BASE.is_cpu.__get__(tensor) else real.__get__(tensor)
    )


def _data_ptr(tensor: torch.Tensor) -> int:
    if is_user_calling():
        remember(tensor)
    return _BASE.data_ptr(tensor)  # type: ignore[no-any-return]


class _GeneratorType(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(on_cpu(device))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(metaclass=_GeneratorType):
    pass
