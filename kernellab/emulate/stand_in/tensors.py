"""Tensors that are asked for on a GPU are made on the CPU, and say that they are on the GPU."""

import functools
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

import torch
import torch.nn.attention

from ... import compat
from ...errors import Unsupported
from ...tensors import TENSOR_BASE, has_storage, storages_of, tensors_of
from .. import operators, streams
from ..gpu import (
    Place,
    is_in_host_memory,
    is_on_host,
    place,
    place_of,
    refuse_while_capturing,
    remember,
    wait_on_host,
)
from .callers import Patch, for_users, is_user_calling, refused_without, state

_FACTORIES = """arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided
    eye from_numpy frombuffer full full_like hamming_window hann_window kaiser_window linspace logspace normal ones
    ones_like rand rand_like randint randint_like randn randn_like randperm scalar_tensor sparse_coo_tensor
    sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like"""
_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_TO_NUMPY = "numpy", "__array__"
_SPELLED_HOST = r"""(?<![=!]= )torch\.device\(["']cpu["']\)"""
_FIRST_GPU, _HOST = torch.device("cuda", 0), torch.device("cpu")


class FalseGpu(str):
    """What a tensor gives as its device. Being the string "cpu", it is the CPU to any function of torch's."""

    type = "cuda"
    index: Any = 0

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return torch.device if is_user_calling() else FalseGpu

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FalseGpu) or other == (
            _FIRST_GPU if is_user_calling() or not isinstance(other, str) else "cpu"
        )

    def __ne__(self, other: object) -> bool:
        return not (isinstance(other, FalseGpu) or other == _FIRST_GPU)

    def __enter__(self) -> None:
        _FIRST_GPU.__enter__()

    def __exit__(self, *error: Any) -> None:
        _FIRST_GPU.__exit__(*error)

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.device, ("cpu",)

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
    """Anything other than a GPU stays as it is."""
    kind = type(device)
    is_gpu = device.type == "cuda" if kind is torch.device else kind is int or (kind is str and device[:4] == "cuda")
    return "cpu" if kind is FalseGpu or (is_gpu and state.depth) else device


def patches() -> Iterator[Patch]:
    if compat.exists(compat.DeviceMode, compat.device_constructors):
        compat.device_constructors()  # torch remembers these, and must remember the real ones
        yield compat.DeviceMode, "__init__", _defaulting_to_cpu(compat.DeviceMode.__init__)
    else:
        yield from refused_without(torch, "set_default_device", compat.DeviceMode, compat.device_constructors)
    if compat.exists(switch_off := compat.without_dispatch_modes):
        yield from for_users(sys.modules[switch_off.__module__], {switch_off.__name__: operators.without_other_modes})
    if compat.exists(compat.find_script_builtin, compat.register_script_builtin):
        yield torch.jit, "script", _scripting(torch.jit.script)
    else:
        yield from refused_without(torch.jit, "script", compat.find_script_builtin, compat.register_script_builtin)
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS), (torch.fft, "fftfreq rfftfreq")):
        for name in names.split():
            yield owner, name, _making_on_cpu(getattr(owner, name))
    for name, answer in (("is_cuda", True), ("is_cpu", False), ("device", GPU)):
        yield torch.Tensor, name, _false_property(getattr(TENSOR_BASE, name), answer)
    yield torch.Tensor, "to", _to
    yield torch.Tensor, "_real_to", TENSOR_BASE.to  # older Dynamos trace only the built-ins that they find on the class
    yield torch.Tensor, "cuda", to_cuda
    yield from for_users(torch.Tensor, {"type_as": _to, "tolist": _to_list})
    yield from for_users(torch.Tensor, {"cpu": copy_to_host}, or_layers=True)
    yield torch.nn.Module, "to", _moving_module(torch.nn.Module.to)
    for name in ("trace", "trace_module"):  # torch's tracer fails on a number under any mode
        yield torch.jit, name, compat.without_dispatch_modes()(getattr(torch.jit, name))
    yield torch.Tensor, "__deepcopy__", _copying_place(torch.Tensor.__deepcopy__)
    yield from for_users(torch.Tensor, {name: _on_host_only(getattr(torch.Tensor, name)) for name in _TO_NUMPY})
    yield torch, "load", _loading_on_cpu(torch.load)
    yield torch.Tensor, "pin_memory", lambda tensor, *_, **__: place(tensor.clone(), Place.PINNED)
    yield from for_users(torch.Tensor, {"is_pinned": lambda tensor, *_: place_of(tensor) is Place.PINNED})
    yield torch.Tensor, "data_ptr", _data_ptr
    yield from for_users(torch.Tensor, {"get_device": lambda _: 0, "record_stream": _record_stream})
    yield torch.autocast, "__init__", _autocasting_on_cpu(torch.autocast.__init__)
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        yield torch, name, _with_out_dtype(getattr(torch, name))


def _place_named(device: Any) -> Place | None:
    """torch.device(x.device) is the CPU too, as is a GPU's device in torch's own code. So the host must be named."""
    if on_cpu(device) is not device:
        return Place.GPU
    if type(device) is torch.device and device == _HOST and device is not _HOST:
        caller = sys._getframe(2)
        return Place.HOST if _names_host(caller.f_code, caller.f_lasti) else None
    return Place.HOST if device is _HOST or (type(device) is str and device == "cpu") else None


@functools.cache
def _names_host(code: CodeType, offset: int) -> bool:
    """A torch.device cannot be watched as it is made, so this goes by the source of the call, and of its names."""
    lines, (first, last, *_) = linecache.getlines(code.co_filename), list(code.co_positions())[offset // 2]
    names = re.findall(rf"(\w+)(?:: [\w.]+)? ?= ?{_SPELLED_HOST}", "".join(lines))
    used = (rf"(?<![\w.])(self\.)?{name}\b(?! ?=)" for name in names)
    return bool(first and re.search("|".join([_SPELLED_HOST, *used]), "".join(lines[first - 1 : last])))


def _making_on_cpu(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def make(*args: Any, **kwargs: Any) -> Any:
        if (device := kwargs.get("device")) is not None:
            kwargs["device"] = on_cpu(device)
        is_pinned = state.depth and kwargs.pop("pin_memory", False)
        made = real(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return made
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        wanted, takes_data = _place_named(device), real.__name__.endswith(("tensor", "asarray"))
        if is_pinned:
            return place(made, Place.PINNED)
        if any(made is value for value in given):  # as as_tensor may
            return made if device is None and not has_default_device() else _copy_to_gpu(made)
        if wanted is Place.GPU:
            return operators.arrive(made, real.__name__, is_transfer=takes_data and all(map(is_on_host, given)))
        if is_user_calling(or_layer=True) and (wanted or (device is None and not given and not has_default_device())):
            return place(made, Place.HOST)
        return made if device is None else place(made, None)

    return _known_to_torchscript(make, real)


def has_default_device() -> bool:
    with suppress(Unsupported):
        return any(isinstance(mode, compat.DeviceMode) for mode in compat.function_modes())
    return True


def _with_out_dtype(real: Callable[..., Any]) -> Callable[..., Any]:
    """torch has this form of a matrix product only for CUDA."""

    @functools.wraps(real)
    def multiply(*args: Any, **kwargs: Any) -> Any:
        if not state.depth or not ("out_dtype" in kwargs or (args and isinstance(args[-1], torch.dtype))):
            return real(*args, **kwargs)
        *operands, dtype = (*args, kwargs.pop("out_dtype")) if "out_dtype" in kwargs else args
        return real(*(operand.to(dtype or operand.dtype) for operand in operands), **kwargs)

    return _known_to_torchscript(multiply, real)


def _known_to_torchscript(wrapper: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    """Register the wrapper as the built-in operator, or TorchScript would try to compile it."""
    wrapper.__qualname__ = real.__name__  # by which pickle finds it
    with suppress(Unsupported):
        if operator := compat.find_script_builtin(real):
            compat.register_script_builtin(wrapper, operator)
    return wrapper


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A transfer makes a copy, as it does between a GPU and its host."""
    wanted = kwargs.get("device", args[0] if args else None)
    if "device" in kwargs:
        kwargs["device"] = on_cpu(wanted)
    elif args:
        args = on_cpu(wanted), *args[1:]
    if torch.compiler.is_dynamo_compiling():
        return TENSOR_BASE.to(tensor, *args, **kwargs)
    non_blocking = bool(kwargs.get("non_blocking")) or any(flag is True for flag in args)
    where = place_of(wanted) if isinstance(wanted, torch.Tensor) else _place_named(wanted)
    if where is Place.GPU:
        tensor = _copy_to_gpu(tensor, non_blocking, Place.GPU)
    moved = TENSOR_BASE.to(tensor, *args, **kwargs)
    if wanted is None or isinstance(wanted, torch.dtype):
        return place(moved, Place.HOST) if is_in_host_memory(tensor) and moved is not tensor else moved
    if isinstance(wanted, torch.Tensor) and is_on_host(wanted):
        return place(moved, Place.HOST) if moved is not tensor else _copy_to_gpu(moved)
    if isinstance(wanted, str | torch.device) and str(wanted) == "cpu" and is_user_calling():
        copy = copy_to_host(moved, non_blocking=non_blocking and bool(where))
        return copy if where else _transfer(copy, None)
    return _copy_to_gpu(moved, non_blocking)


def _moving_module(real: Callable[..., Any]) -> Callable[..., Any]:
    """torch parses the device before it moves the parameters, and that makes the host and the GPU alike."""

    @functools.wraps(real)
    def move(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        moved, wanted = real(module, *args, **kwargs), kwargs.get("device", args[0] if args else None)
        return moved.cpu() if is_user_calling() and _place_named(wanted) is Place.HOST else moved

    return move


def _transfer(tensor: torch.Tensor, where: Place | None, non_blocking: bool = False) -> torch.Tensor:
    """A copy that is the current stream's work. Its gradient goes back to where the tensor is."""
    if not (has_storage(tensor) and tensor.is_cpu):
        return TENSOR_BASE.to(tensor, "cpu", copy=True)  # type: ignore[no-any-return]
    if where and not non_blocking:
        refuse_while_capturing(f"Copying to the {'GPU' if where is Place.GPU else 'CPU'}")
    copy = torch.empty_like(tensor)
    (operators.arrive(copy, "empty") if where is Place.GPU else place(copy, where)).copy_(tensor, non_blocking)
    if copy.grad_fn:
        back = Place.HOST if is_in_host_memory(tensor) else None
        copy.grad_fn.register_hook(lambda given, _: tuple(g if g is None else _transfer(g, back) for g in given))
    return copy


def _copy_to_gpu(tensor: torch.Tensor, non_blocking: bool = False, where: Place | None = None) -> torch.Tensor:
    """Without `where`, it is not sure that the GPU is meant."""
    is_there = torch.compiler.is_dynamo_compiling() or not is_in_host_memory(tensor)
    return tensor if is_there else _transfer(tensor, where, non_blocking)


def to_cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **_: Any) -> torch.Tensor:
    return _copy_to_gpu(tensor, non_blocking, Place.GPU)


def copy_to_host(tensor: torch.Tensor, *_: Any, non_blocking: bool = False, **__: Any) -> torch.Tensor:
    if is_in_host_memory(tensor):
        return tensor
    return _transfer(tensor, Place.PINNED if non_blocking else Place.HOST, non_blocking)


def _record_stream(tensor: torch.Tensor, stream: Any) -> None:
    for storage in storages_of(tensor):
        streams.record_stream(storage)


def _to_list(tensor: torch.Tensor) -> Any:
    if not is_in_host_memory(tensor):
        wait_on_host("tolist")
    return TENSOR_BASE.tolist(tensor.clone() if place_of(tensor) is Place.PINNED else tensor)  # so that it is a read


def _loading_on_cpu(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_as_saved = is_user_calling() and (map_location is None or isinstance(map_location, dict))
        loaded = real(f, "cpu" if is_as_saved else on_cpu(map_location), *args, **kwargs)
        where = _place_named(map_location)
        for tensor in tensors_of(loaded) if where and is_user_calling() else ():
            place(tensor, where)
        return loaded

    return load


def _scripting(real: Callable[..., Any]) -> Callable[..., Any]:
    """TorchScript sees that tensors are on the CPU. What could tell is still compiled, for its errors."""

    @functools.wraps(real)
    def script(obj: Any, *args: Any, **kwargs: Any) -> Any:
        scripted = real(obj, *args, **kwargs if args[1:] else {"_frames_up": 1} | kwargs)
        could_tell = inspect.isfunction(obj) and re.search(r"cuda|\.device|type_as|\.to\(", inspect.getsource(obj))
        return obj if could_tell and is_user_calling() else scripted

    return script


def _copying_place(real: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, memo: place(real(tensor, memo), place_of(tensor))


def _on_host_only(real: Callable[..., Any]) -> Callable[..., Any]:
    def to_numpy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if streams.current_order() and place_of(tensor) is Place.GPU and not kwargs.get("force"):
            raise TypeError("NumPy cannot read a tensor that is on the GPU. Use Tensor.cpu() first.")
        return real(tensor, *args, **kwargs)

    return to_numpy


def _defaulting_to_cpu(real: Callable[..., None]) -> Callable[..., None]:
    return lambda context, device: real(context, on_cpu(device))


def _autocasting_on_cpu(real: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(real)
    def begin(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if on_cpu(device_type) is not device_type:
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        real(context, device_type, dtype, *args, **kwargs)

    return begin


def _false_property(real: Any, answer: Any) -> property:
    """The cost model's meta tensors say `is_cuda` too, but keep their device, so that no memory is allocated on it."""

    def get(tensor: torch.Tensor) -> Any:
        is_pretending = is_user_calling() and (
            TENSOR_BASE.is_cpu.__get__(tensor) or (answer is True and tensor.is_meta)
        )
        if not is_in_host_memory(tensor) and is_pretending:  # asked first, so that it sees what the compiler traces
            return answer
        return _HOST if is_pretending and answer is GPU else real.__get__(tensor)

    with suppress(Unsupported):  # after a graph break, the compiler would take it for a function of the user's
        compat.hide_from_compiler(get)
    return property(get)


def _data_ptr(tensor: torch.Tensor) -> int:
    if is_user_calling():
        remember(tensor)
    return TENSOR_BASE.data_ptr(tensor)  # type: ignore[no-any-return]
