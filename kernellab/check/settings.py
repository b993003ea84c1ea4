"""torch's global switches. Each kernel, the reference and kernellab itself keep their own."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: Any, name: str) -> _Switch:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _default_device() -> Any:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def _switches() -> Iterator[_Switch]:
    backends = torch.backends
    # torch's older switches for TF32 also set the newer, and raise when the two disagree. So they come first.
    yield torch.get_float32_matmul_precision, lambda value: torch.set_float32_matmul_precision(value or "highest")
    yield lambda: backends.cudnn.allow_tf32, lambda value: setattr(backends.cudnn, "allow_tf32", bool(value))
    operations = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
    operations += [(backend, each) for backend in ("cuda", "mkldnn") for each in ("matmul", "conv", "rnn")]
    for pair in operations:
        getter, setter = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
        yield functools.partial(getter, *pair), functools.partial(setter, *pair)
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
    yield torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms
    yield torch.is_grad_enabled, torch._C._set_grad_enabled
    yield torch.get_default_dtype, torch.set_default_dtype
    yield _default_device, torch.set_default_device
    yield torch.get_num_threads, torch.set_num_threads
    yield lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal


class Settings:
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
