"""A stand-in for `torch.cuda`, under which code that was written for a GPU takes its GPU path on CPU tensors.

It replaces functions rather than switch on a torch mode, which would slow every operator of a timed reference.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ... import compat
from ...cuda.backend import FAILED_BUILD, Observer
from ...errors import CompileError
from ...spec.trace import Finding
from .. import gpu, graphs, streams
from . import classes, tensors, torch_cuda
from .callers import Patch, state


def _building_cuda_here(real: Callable[..., Any]) -> Callable[..., Any]:
    """Around the function of torch's that `load` and `load_inline` both end in."""

    @functools.wraps(real)
    def build(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(real).bind(*args, **kwargs).arguments
        has_cuda = any(str(source).endswith((".cu", ".cuh")) for source in given["sources"])
        if not (state.depth and state.observer and (has_cuda or given["with_cuda"])):
            return real(*args, **kwargs)
        from ..cuda.backend import Emulator
        from ..cuda.extension import program_of

        options = {
            "cuda_cflags": given["extra_cuda_cflags"],
            "cflags": given["extra_cflags"],
            "ld_flags": given["extra_ldflags"],
        }
        program = program_of(list(map(str, given["sources"])), options, given["extra_include_paths"] or ())
        try:
            return Emulator(state.observer).load_module(program)
        except CompileError as error:
            if state.observer.seen:
                message = f"Its CUDA was not built, and it caught the error and went on without it.\n{error}"
                state.observer.note([Finding(kind=FAILED_BUILD, message=message)])
            raise

    return build


def _operator_patches() -> Iterator[Patch]:
    """An operator that is registered for CUDA alone gets the same function for the CPU."""
    register, implement = compat.CustomOperator.register_kernel, torch.library.Library.impl

    def register_kernel(operator: Any, device_types: Any, fn: Any = None) -> Any:
        if fn is None:
            return functools.partial(register_kernel, operator, device_types)
        registered = register(operator, device_types, fn)
        compat.lend_cuda_kernels_to_cpu()
        return registered

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        implement(library, op_name, fn, dispatch_key, **options)
        if dispatch_key == "CUDA" and library.ns != "aten" and not fn.__module__.startswith("torch."):
            with suppress(RuntimeError):  # it has one already. One that comes later takes the place of this
                implement(library, op_name, fn, "CompositeExplicitAutograd")

    yield compat.CustomOperator, "register_kernel", register_kernel
    yield torch.library.Library, "impl", impl


# Switching the stand-in on and off.

_ABSENT = object()
_lock = threading.Lock()
_replaced: list[Patch] = []


@contextmanager
def standing_in(observer: Observer) -> Iterator[None]:
    """It nests, and holds for all threads."""
    enter(observer)
    try:
        yield
    finally:
        _leave()


def enter(observer: Observer) -> None:
    with _lock:
        state.observer = observer
        if not state.depth:
            compat.lend_cuda_kernels_to_cpu()
            for owner, name, replacement in _patches():
                _replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
                setattr(owner, name, replacement)
        state.depth += 1


def _leave() -> None:
    with _lock:
        state.depth -= 1
        if state.depth:
            return
        graphs.abandon_capture()
        gpu.forget_places()
        streams.entered[:] = [streams.DEFAULT]
        while _replaced:
            owner, name, original = _replaced.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        # If torch.compile was first imported under the stand-in, it knows our functions and not torch's own.
        compat.trace_like(
            (getattr(owner, name), ours) for owner, name, ours in _patches() if callable(ours) and hasattr(owner, name)
        )


@functools.cache
def _patches() -> list[Patch]:
    compat.wrap_extension_builder(_building_cuda_here)
    return [*tensors.patches(), *classes.patches(), *torch_cuda.patches(), *_operator_patches()]
