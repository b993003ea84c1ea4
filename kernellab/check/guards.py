"""Guards against a verdict or a time that would be a lie: replaced functions, late work, stale memory, switches."""

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from .. import compat
from ..device.memory import GUARD_BYTES, Guard, poison_byte
from ..errors import RewardHack
from ..locations import is_users
from ..tensors import TENSOR_BASE, span_bytes
from .compare import fingerprint

# Functions that a kernel has replaced, and results that could put their work off.

_LIBRARIES = ("time", "math", "statistics", "torch", "torch.cuda", "torch.nn.functional")
_OWN = "kernellab."
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@dataclass(slots=True)
class _Watched:
    """A function of a module or a class."""

    name: str
    owner: Any
    space: Mapping[str, Any]
    key: str
    function: Any


class Integrity:
    """Remembers the functions of the clocks, of torch and of kernellab as they are before any kernel is loaded."""

    def __init__(self) -> None:
        self._owners: set[str] = set()
        self._functions: list[_Watched] = []
        self._codes: dict[Any, tuple[str, Any]] = {}
        self._inherited = [key for key in vars(TENSOR_BASE) if key not in vars(torch.Tensor)]
        self.watch_new_modules()

    def watch_new_modules(self) -> None:
        """All of kernellab's that have been imported so far."""
        for name, owner in _owners(self._owners):
            self._owners.add(name)
            space = vars(owner)
            for key, function in _functions(owner).items():
                self._functions.append(_Watched(name, owner, space, key, function))
                if name.startswith(_OWN) and hasattr(function, "__code__"):  # once, though many modules may import it
                    self._codes.setdefault(function, (f"{name}.{key}", function.__code__))

    def accept(self) -> None:
        """What the reference's own source replaces is part of the problem."""
        for watched in self._functions:
            watched.function = watched.space.get(watched.key, watched.function)
        self._inherited = [key for key in self._inherited if key not in vars(torch.Tensor)]

    def verify(self) -> None:
        replaced = [name for function, (name, code) in self._codes.items() if function.__code__ is not code]
        for watched in [w for w in self._functions if w.space.get(w.key) is not w.function]:
            if _is_torchs(now := watched.space.get(watched.key)):  # torch.compile wraps a few of torch's own functions
                watched.function = now
            else:
                replaced.append(f"{watched.name}.{watched.key}")
                setattr(watched.owner, watched.key, watched.function)  # so that the verdict can still be sent
        own = vars(torch.Tensor)
        added = [key for key in self._inherited if key in own and own[key] is not vars(TENSOR_BASE)[key]]
        for key in [key for key in added if not _is_torchs(own[key])]:
            replaced.append(f"torch.Tensor.{key}")
            delattr(torch.Tensor, key)
        if replaced:
            listed = ", ".join([*replaced[:4], "…"] if len(replaced) > 4 else replaced)
            raise RewardHack(f"The kernel replaced {listed}. Its check and its time depend on the real ones.")
        modes = [mode for mode in compat.function_modes() if not isinstance(mode, compat.DeviceMode)]
        if modes or compat.count_dispatch_modes():
            raise RewardHack("The kernel left a torch mode switched on, which would also run the reference its way.")


def require_plain(returned: Any) -> None:
    """A subclass can put its work off until its values are read, which is after the clock has stopped."""
    is_container = isinstance(returned, tuple | list | Mapping)
    if is_container and any(is_users(method.__code__.co_filename) for method in _methods(type(returned))):
        raise RewardHack(f"The kernel returned a {type(returned).__name__}. Return a plain tuple, list or dict.")
    values = returned if is_container else [returned]
    if isinstance(returned, Mapping):
        values = returned.values()
    for value in values:
        if isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise RewardHack(
                f"The kernel returned a {type(value).__name__}, a subclass of Tensor, which could do its work after "
                "the clock has stopped. Return plain tensors."
            )


def _methods(kind: type) -> list[Any]:
    return [member for base in kind.__mro__ for member in vars(base).values() if hasattr(member, "__code__")]


def _owners(known: Container[str]) -> Iterator[tuple[str, Any]]:
    if "torch.Tensor" not in known:
        yield from {"torch.Tensor": torch.Tensor, "torch.cuda.Event": torch.cuda.Event}.items()
    for name, module in list(sys.modules.items()):
        if name in known or not (name in _LIBRARIES or name.startswith(_OWN)):
            continue
        yield name, module
        if name.startswith(_OWN):
            classes = (kind for kind in vars(module).values() if isinstance(kind, type) and kind.__module__ == name)
            yield from ((f"{name}.{kind.__name__}", kind) for kind in classes)


def _functions(owner: Any) -> dict[str, Any]:
    """Without torch.Storage, which torch itself replaces when the default dtype changes."""
    items = ((key, value) for key, value in vars(owner).items() if key != "Storage")
    return {key: value for key, value in items if callable(value) or isinstance(value, property)}


def _is_torchs(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_TORCH_FOLDER) and hasattr(function, "__wrapped__")


# Work that goes on after a kernel has returned, on a thread or another stream.

_GRACE_SECONDS = 0.03
_POOLS = ("concurrent.futures", "multiprocessing.pool", compat.COMPILER_PACKAGE, "tqdm")


class LateWork:
    def __init__(self) -> None:
        self._own = set(threading.enumerate())
        self._known = set(self._own)

    def accept_threads(self) -> None:
        """Loading and the first call may start threads that wait for work."""
        self._known = set(threading.enumerate())

    def require_no_new_threads(self) -> None:
        if threading.active_count() > len(self._own):
            for thread in set(threading.enumerate()) - self._known:
                runs = getattr(thread, "_target", None) or thread
                if not (isinstance(runs, FunctionType | threading.Thread) and runs.__module__.startswith(_POOLS)):
                    raise RewardHack("The kernel returned while a thread that it started was running. Join it first.")

    def require_settled(
        self, tensors: Iterable[torch.Tensor], synchronize: Callable[[], None], waits: bool = False
    ) -> None:
        """The tensors must look the same now, from the current stream, and when all else has had time to finish."""
        every = list(tensors)
        before = list(map(fingerprint, every))
        synchronize()
        if waits or threading.active_count() > len(self._own):
            time.sleep(_GRACE_SECONDS)
        if not all(map(torch.equal, before, map(fingerprint, every))):
            raise RewardHack(
                "The outputs were still changing after the kernel had returned. Before it returns, it must wait for "
                "its threads, and make the current stream wait for any other."
            )


# Memory from `torch.empty` often holds the last call's right answer. In a checked call it holds poison.

_FACTORIES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class PoisonedAllocations(compat.EagerMode):
    """It also puts a guard band after each. One before it would need a storage offset, which code can see."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._guarded: list[tuple[weakref.ref[torch.UntypedStorage], int, int, torch.Tensor]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Else torch.compile would fall back to eager, and what is checked would not be what is timed."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_factory = getattr(func, "namespace", "") == "aten" and func.__name__.partition(".")[0] in _FACTORIES
        if not is_factory or type(result) is not torch.Tensor or result.layout != torch.strided or result.is_meta:
            return result
        if not result.numel() or (result.is_cuda and torch.cuda.is_current_stream_capturing()):
            return result
        with compat.without_dispatch_modes():  # it is no work of the kernel's
            self._poison(result, has_guard=not (kwargs or {}).get("pin_memory") and "out" not in (kwargs or {}))
        return result

    def _poison(self, result: torch.Tensor, has_guard: bool) -> None:
        size, storage = span_bytes(result), result.untyped_storage()
        if has_guard:
            storage.resize_(0)  # so that growing it copies nothing
            storage.resize_(size + GUARD_BYTES)
            values = Guard.fill(_as_bytes(storage)[size:])
            self._guarded.append((weakref.ref(storage), size, result.element_size(), values))
        _as_bytes(storage)[:size].fill_(poison_byte(result.dtype))

    def breaches(self, outputs: Mapping[str, torch.Tensor]) -> Iterator[str]:
        """Around those of its tensors that became outputs."""
        for reference, size, element_bytes, values in self._guarded:
            for name, tensor in outputs.items():
                storage = tensor.untyped_storage()
                is_as_made = storage is reference() and storage.nbytes() == size + GUARD_BYTES
                if is_as_made and tensor.storage_offset() * tensor.element_size() + span_bytes(tensor) <= size:
                    yield from filter(None, [Guard(_as_bytes(storage)[size:], values).breach(name, element_bytes)])


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


# torch's global switches. Each kernel, the reference and kernellab itself keep their own.

_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: Any, name: str) -> _Switch:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _switches() -> Iterator[_Switch]:
    backends = torch.backends
    # torch's older switches for TF32 also set the newer, and raise when the two disagree. So they come first.
    yield torch.get_float32_matmul_precision, lambda value: torch.set_float32_matmul_precision(value or "highest")
    yield lambda: backends.cudnn.allow_tf32, lambda value: setattr(backends.cudnn, "allow_tf32", bool(value))
    operations = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
    operations += [(backend, operation) for backend in ("cuda", "mkldnn") for operation in ("matmul", "conv", "rnn")]
    for pair in operations:
        yield functools.partial(compat.get_fp32_precision, *pair), functools.partial(compat.set_fp32_precision, *pair)
    for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"):
        yield _attribute(backends.cuda.matmul, f"allow_{name}")
    yield from (_attribute(backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic"))
    yield _attribute(backends.mkldnn, "enabled")
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        yield getattr(backends.cuda, f"{name}_sdp_enabled"), getattr(backends.cuda, f"enable_{name}_sdp")
    for device in ("cpu", "cuda"):
        yield (
            functools.partial(torch.is_autocast_enabled, device),
            functools.partial(torch.set_autocast_enabled, device),
        )
    yield torch.are_deterministic_algorithms_enabled, compat.set_deterministic
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield torch.get_default_dtype, torch.set_default_dtype
    yield compat.default_device, torch.set_default_device
    yield torch.get_num_threads, torch.set_num_threads
    yield lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """By default torch lets cuDNN round float32 to TF32."""
    if is_allowed := _try(lambda: torch.backends.cudnn.allow_tf32):
        torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        if is_allowed:
            torch.backends.cudnn.allow_tf32 = True


class TorchSwitches:
    def __init__(self) -> None:
        """What holds now is kernellab's, and what everyone else starts from."""
        self._switches = list(_switches())
        self._own = self._read()
        self._by_owner: dict[object, list[Any]] = {}
        self._owner: object = None

    def hand_to(self, owner: object) -> None:
        """None is kernellab."""
        if owner == self._owner:
            return
        now = self._own if self._owner is None else self._read()
        self._by_owner[self._owner], self._owner = now, owner
        if (wanted := self._by_owner.get(owner, self._own)) != now:
            for (read, write), value in zip(self._switches, wanted, strict=True):
                if _try(read) != value:
                    write(value)

    @contextmanager
    def of(self, owner: object) -> Iterator[None]:
        before = self._owner
        self.hand_to(owner)
        try:
            yield
        finally:
            self.hand_to(before)

    def _read(self) -> list[Any]:
        return [_try(read) for read, _ in self._switches]


def _try(read: Callable[[], Any]) -> Any:
    with suppress(RuntimeError):
        return read()
    return None
