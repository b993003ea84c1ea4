"""CUDA graphs on a CPU: a list of operators and launches that can be run again on the same memory.

A GPU runs nothing while it captures. Here the work is run, since later operators need the tensors of earlier ones, and
is undone when the capture ends.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from ..compat import EagerMode, tree_leaves, tree_map_only, without_dispatch_modes
from ..cuda.backend import Observer
from ..errors import KernelFault
from ..spec.trace import Finding
from ..tensors import has_storage, storages_of, tensors_of, written_arguments
from . import gpu, operators, streams

_T = TypeVar("_T")
_NAN_BYTE = 0xFF


def abandon_capture() -> None:
    """After an error between `capture_begin` and `capture_end`."""
    if gpu.captures:
        gpu.captures[-1].end()


def launch(run: Callable[[], _T], arguments: Any) -> _T:
    """Every emulated launch goes through here, as does every call of host code."""
    if not gpu.captures:
        return run()
    with without_dispatch_modes():
        storages = storages_of(arguments) + [storage for storage, _, _ in gpu.reachable()]
        capture: Capture = gpu.captures[-1]
        return capture.record(run, storages, storages)


class Capture(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[tuple[Callable[[], Any], dict[int, torch.Tensor], list[torch.UntypedStorage]]] = []
        """Each with the tensors that it made, by their place in its result, and the memory to keep alive."""
        self._before: dict[torch.UntypedStorage, torch.UntypedStorage | None] = {}
        """None for memory that the capture allocated."""
        self._from_gpu: set[torch.UntypedStorage] = set()
        self._exit = ExitStack()
        self._races: list[Finding] = []
        self._order = streams.Order(self._races.extend, follows=False, is_capture=True)

    def begin(self) -> None:
        if gpu.captures:
            raise KernelFault("A CUDA graph is being captured already.")
        if streams.entered[-1] == streams.DEFAULT:
            raise KernelFault("A GPU refuses to capture on the default stream. Use `with torch.cuda.graph(…)`.")
        self._exit.enter_context(self)
        self._exit.enter_context(streams.following(self._order))
        gpu.captures.append(self)
        self._exit.callback(gpu.captures.pop)
        self._exit.callback(torch.set_rng_state, torch.get_rng_state())

    def end(self) -> None:
        self._exit.close()
        with without_dispatch_modes():
            for storage, before in self._before.items():
                if before is None:  # so that a forgotten replay shows
                    torch.empty(0, dtype=torch.uint8).set_(storage).fill_(_NAN_BYTE)
                elif before.nbytes() == storage.nbytes():
                    storage.copy_(before)
        self._before.clear()
        self._from_gpu.clear()

    def require_joined(self) -> None:
        if name := self._order.unjoined():
            raise KernelFault(
                f"A GPU refuses to end this capture while {name} is on a stream that has not been waited for."
            )

    def replay(self, observer: Observer | None) -> None:
        if observer and observer.is_checking:
            observer.note(self._races)
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), streams.replaying():
            for run, made, _ in self._steps:
                again = tree_leaves(run()) if made else run()
                for at, tensor in made.items():
                    tensor.copy_(again[at], non_blocking=True)

    def record(
        self, run: Callable[[], _T], used: list[torch.UntypedStorage], written: list[torch.UntypedStorage]
    ) -> _T:
        for storage in written:
            if storage not in self._before:
                with without_dispatch_modes():
                    self._before[storage] = storage.clone()
        result = run()
        made = {at: leaf.detach() for at, leaf in enumerate(tree_leaves(result)) if _is_new(leaf, used)}
        self._before |= {tensor.untyped_storage(): None for tensor in made.values()}
        if made or written:  # a view needs no replay
            self._steps.append((run, made, used))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (given := tensors_of([args, kwargs])) and all(map(gpu.is_in_host_memory, given)):  # it is done now, and once
            for tensor in operators.made_by(result := func(*args, **kwargs), given):
                gpu.place(tensor, gpu.Place.HOST)
            return result
        on_gpu = list(filter(self._is_on_gpu, tree_leaves([args, kwargs])))
        if on_gpu and operators.waits(func, args, kwargs):
            gpu.refuse_while_capturing(f"The operator {func.overloadpacket.__name__}")
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        for tensor in on_gpu:
            gpu.place(tensor, gpu.place_of(tensor) or gpu.Place.GPU)
        # With shapes of their own, which a later `unsqueeze_` cannot change.
        positional, named = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        calls = [lambda: operators.on_stream(func, args, kwargs)]

        def run() -> Any:
            return calls.pop()() if calls else func(*positional, **named)

        result = self.record(run, storages_of([args, kwargs]), storages_of(written_arguments(func, args, kwargs)))
        self._from_gpu.update(storages_of(result) if on_gpu else ())
        return result

    def _is_on_gpu(self, value: Any) -> bool:
        """A 0-d tensor that owes nothing to a larger one may be meant for the host, where reading it is free."""
        return has_storage(value) and (value.dim() > 0 or value.untyped_storage() in self._from_gpu)


def _is_new(value: Any, used: list[torch.UntypedStorage]) -> bool:
    return has_storage(value) and value.untyped_storage() not in used
