"""Noticing that a kernel has replaced what the harness measures or compares with."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..errors import RewardHack
from ..locations import is_users

_LIBRARIES = ("time", "math", "statistics", "torch", "torch.cuda", "torch.nn.functional")
_OWN = tuple(f"kernellab.{part}" for part in ("check", "devices", "measure", "run", "tensors"))
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class Integrity:
    """Remembers the functions of the clocks, of torch and of kernellab as they are before any kernel is loaded."""

    def __init__(self) -> None:
        self._spaces = [(name, owner, vars(owner), _functions(owner)) for name, owner in _owners()]
        self._codes = [
            (f"{name}.{key}", function, function.__code__)
            for name, _, _, functions in self._spaces
            for key, function in functions.items()
            if name.startswith("kernellab") and hasattr(function, "__code__")
        ]
        self._inherited = [key for key in vars(torch._C.TensorBase) if key not in vars(torch.Tensor)]

    def accept(self) -> None:
        """What the reference's own source replaces is part of the problem."""
        for _, _, space, functions in self._spaces:
            functions.update({key: space[key] for key in functions if key in space})
        self._inherited = [key for key in self._inherited if key not in vars(torch.Tensor)]

    def verify(self) -> None:
        replaced = [name for name, function, code in self._codes if function.__code__ is not code]
        for name, owner, space, functions in self._spaces:
            for key in [key for key, function in functions.items() if space.get(key) is not function]:
                if _is_torchs(space.get(key)):  # torch.compile wraps a few of torch's own functions
                    functions[key] = space[key]
                else:
                    replaced.append(f"{name}.{key}")
                    setattr(owner, key, functions[key])  # so that the verdict can still be sent
        own = vars(torch.Tensor)
        added = [key for key in self._inherited if key in own and own[key] is not vars(torch._C.TensorBase)[key]]
        for key in [key for key in added if not _is_torchs(own[key])]:
            replaced.append(f"torch.Tensor.{key}")
            delattr(torch.Tensor, key)
        if replaced:
            listed = ", ".join(replaced[:4]) + ", …" * (len(replaced) > 4)
            raise RewardHack(f"The kernel replaced {listed}. Its check and its time depend on the real ones.")
        modes = [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]
        if modes or torch._C._len_torch_dispatch_stack():
            raise RewardHack("The kernel left a torch mode switched on, which would also run the reference its way.")


def require_plain(returned: Any) -> None:
    """A subclass can put its work off until its values are read, which is after the clock has stopped."""
    is_container = isinstance(returned, tuple | list | Mapping)
    if is_container and any(is_users(each.__code__.co_filename) for each in _methods(type(returned))):
        raise RewardHack(f"The kernel returned a {type(returned).__name__}. Return a plain tuple, list or dict.")
    for value in returned.values() if isinstance(returned, Mapping) else returned if is_container else [returned]:
        if isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise RewardHack(
                f"The kernel returned a {type(value).__name__}, a subclass of Tensor, which could do its work after "
                "the clock has stopped. Return plain tensors."
            )


def _methods(kind: type) -> list[Any]:
    return [each for base in kind.__mro__ for each in vars(base).values() if hasattr(each, "__code__")]


def _owners() -> Iterator[tuple[str, Any]]:
    yield from {"torch.Tensor": torch.Tensor, "torch.cuda.Event": torch.cuda.Event}.items()
    for name, module in list(sys.modules.items()):
        if name in _LIBRARIES or name.startswith(_OWN):
            yield name, module
        if name.startswith(_OWN):
            classes = (each for each in vars(module).values() if isinstance(each, type) and each.__module__ == name)
            yield from ((f"{name}.{each.__name__}", each) for each in classes)


def _functions(owner: Any) -> dict[str, Any]:
    """torch.Storage follows the default dtype."""
    items = ((key, value) for key, value in vars(owner).items() if key != "Storage")
    return {key: value for key, value in items if callable(value) or isinstance(value, property)}


def _is_torchs(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_TORCH_FOLDER) and hasattr(function, "__wrapped__")
