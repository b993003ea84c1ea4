"""The GPU that kernels believe they have: which it is, the memory that it can reach, graphs, and 16-bit products."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .. import host
from ..compat import EagerMode, has_kernel_for, schema_of, tree_leaves, tree_map_only, without_dispatch_modes
from ..cuda import gpus
from ..cuda.backend import Observer, Recorder
from ..errors import KernelFault
from ..locations import callers_lines
from ..tensors import byte_range, has_storage, tensors_of
from . import streams

_T = TypeVar("_T")


@dataclass
class _Posing:
    target: gpus.Architecture
    on_host: weakref.WeakSet[torch.UntypedStorage]
    recorder: Recorder | None = None


_posing = _Posing(gpus.TARGETS[gpus.DEFAULT_TARGET].architecture, weakref.WeakSet())


def target() -> gpus.Architecture:
    return _posing.target


def pose_as(architecture: gpus.Architecture) -> None:
    _posing.target = architecture


def recorder() -> Recorder | None:
    return _posing.recorder


@contextmanager
def recording(given: Recorder) -> Iterator[None]:
    """Meanwhile CUDA is compiled for its GPU, and not run."""
    before, _posing.target, _posing.recorder = _posing.target, given.gpu, given
    try:
        yield
    finally:
        _posing.target, _posing.recorder = before, None


def threads() -> int:
    return min(torch.get_num_threads(), host.cores())


def multiprocessors(observer: Observer | None) -> int:
    """As many as really run at once, which a barrier across a persistent grid relies on. A sample has the target's."""
    return target().multiprocessors if observer and observer.sampling else threads()


# The tensors that would be in the host's memory. Any other is taken to be on the GPU.


def is_on_host(value: Any) -> bool:
    return bool(_posing.on_host) and has_storage(value) and value.untyped_storage() in _posing.on_host


def is_host_storage(storage: torch.UntypedStorage) -> bool:
    return storage in _posing.on_host


def place(value: _T, on_host: bool) -> _T:
    """Say where a tensor is."""
    if has_storage(value):
        (_posing.on_host.add if on_host else _posing.on_host.discard)(value.untyped_storage())
    return value


def forget_places() -> None:
    _posing.on_host.clear()


def on_host_message(name: str) -> str:
    return f"{name} would be in the host's memory, which a GPU's kernel cannot reach. Make it with device=x.device."


@contextmanager
def checked_call(inputs: Any, outputs: Any, observer: Observer) -> Iterator[None]:
    order = streams.Order(_in_memory(inputs), observer)
    with streams.following(order), _FollowingOperators([inputs, outputs], order):
        yield


def _in_memory(values: Any) -> list[torch.Tensor]:
    return [x for x in tensors_of(values) if has_storage(x) and x.is_cpu and not is_on_host(x)]


class _FollowingOperators(EagerMode):
    """What comes from the host's tensors alone is the host's, and what comes from the arguments is the GPU's.

    The two may not meet, and only work on the latter is sure to be a stream's.
    """

    supports_higher_order_operators = True

    def __init__(self, arguments: Any, order: streams.Order) -> None:
        super().__init__()
        self._on_gpu, self._order = weakref.WeakSet(storages_of(_in_memory(arguments))), order

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, kwargs = tensors_of([args, kwargs]), kwargs or {}
        is_from_gpu, is_from_host = any(map(self._is_on_gpu, given)), bool(given) and all(map(is_on_host, given))
        if is_from_gpu and any(map(is_on_host, given)) and _refuses_host_tensors(func, args, given):
            raise KernelFault(
                f"{func.overloadpacket.__name__} is given a tensor on the GPU and one that would be in the host's "
                f"memory, which a GPU refuses. Make that with device=x.device.\n{callers_lines()}"
            )
        result, old = func(*args, **kwargs), storages_of(_in_memory(given))
        made = [tensor for tensor in _in_memory(result) if tensor.untyped_storage() not in old]
        if is_from_gpu and hasattr(func, "overloadpacket") and not _captures:
            self._follow_streams(func, args, kwargs, made)
        if kwargs.get("device") is None:  # else it may have moved
            for tensor in made if is_from_host else ():
                place(tensor, on_host=True)
            self._on_gpu.update(storages_of(made) if is_from_gpu else ())
        return result

    def _is_on_gpu(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage() if has_storage(tensor) and not is_on_host(tensor) else None
        return storage in self._on_gpu or storage in _of_graphs

    def _follow_streams(self, func: Any, args: Any, kwargs: Any, made: list[torch.Tensor]) -> None:
        name, written = func.overloadpacket.__name__, _in_memory(_written(func, args, kwargs))
        given = [] if name.endswith("_like") or name.startswith("new_") else _in_memory([args, kwargs])
        waits = _waits(func, args, kwargs)
        if name == "copy_" and not all(map(self._is_on_gpu, args[:2])):  # perhaps to or from the host
            waits = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
        if (made or written or waits) and torch.Tag.inplace_view not in func.tags:
            if any(word in name for word in _OF_SOME_ELEMENTS):
                given, written = given[1:], []
            self._order.note_operator(name, given, written + made)
        if "c10d" in func.namespace:  # a collective has a stream and a wait of its own
            streams.wait_for_all()
        elif waits:
            streams.wait_for_current()


_OF_SOME_ELEMENTS = "index", "scatter", "gather", "embedding", "take", "put", "masked"


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    arguments = schema_of(func).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    changed = [given.get(argument.name) for argument in arguments if argument.alias_info and argument.is_write]
    if "batch_norm" in func.__name__:  # its schema does not say so
        changed += [given.get("running_mean"), given.get("running_var")]
    return changed


_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
_TAKING_BOTH = ("copy", "set_", "is_set_to", "bernoulli", "_fused_", "_foreach_", "_nested_")
# These have no code of their own for each device, and call operators that have.
_COMPOSED = {"convolution", "convolution_backward", "matmul", "linear", "stack", "embedding", "native_group_norm"}


def _refuses_host_tensors(func: Any, args: Any, given: list[torch.Tensor]) -> bool:
    """A 0-d one may stand for a number, and indices may be on the host."""
    if getattr(func, "namespace", "") != "aten":
        return False
    name = func.overloadpacket.__name__
    if name.startswith("_ctc_loss"):  # its lengths may be anywhere, and under a mode torch divides by them as they are
        given = [place(tensor, on_host=False) for tensor in given]
    elif name in _INDEXING:
        given = tensors_of([args[0], args[2:3]])
    elif (name.startswith(_TAKING_BOTH) and not name.startswith("copysign")) or not (
        torch.Tag.pointwise in func.tags or name in _COMPOSED or has_kernel_for(func.name(), "CPU")
    ):
        return False
    return any(is_on_host(tensor) and tensor.dim() for tensor in given)


# The tensors whose addresses users' code has taken. A kernel may reach these through a table of pointers.

_taken: weakref.WeakKeyDictionary[torch.UntypedStorage, set[tuple[int, int]]] = weakref.WeakKeyDictionary()
_MOST_VIEWS = 1024


def remember(tensor: torch.Tensor) -> None:
    """Not for Triton's own calls: it takes the address of every argument."""
    is_tritons = str(sys._getframe(2).f_globals.get("__name__")).startswith("triton.")
    if not is_tritons and tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        ranges = _taken.setdefault(storage := tensor.untyped_storage(), set())
        ranges.add(byte_range(tensor) if len(ranges) < _MOST_VIEWS else _whole(storage))


def reachable() -> list[tuple[torch.UntypedStorage, int, int]]:
    """The storage, first byte and end of each remembered tensor that is still alive."""
    found = []
    for storage, ranges in list(_taken.items()):
        first, end = _whole(storage)  # it may have been resized, and moved
        found += [(storage, start, stop) for start, stop in ranges if first <= start <= stop <= end]
    return found


def tensor_at(address: int) -> torch.Tensor | None:
    """The bytes from there to the end of the tensor that holds it."""
    for storage, start, end in reachable():
        if start <= address < end:
            return torch.empty(0, dtype=torch.uint8).set_(storage, address - storage.data_ptr(), (end - address,), (1,))
    return None


def _whole(storage: torch.UntypedStorage) -> tuple[int, int]:
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


# CUDA graphs on a CPU: a list of operators and launches that can be run again on the same memory. A GPU runs nothing
# while it captures. Here the work is run, since later operators need the tensors of earlier ones, and is undone when
# the capture ends.

# Under inference_mode some of these arrive whole, and without the tags of their parts.
_WAITING = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "argwhere", "nonzero_numpy"}
_NAN_BYTE = 0xFF

_captures: list["Capture"] = []
_of_graphs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""The memory that graphs use, which is surely the GPU's."""


def is_capturing() -> bool:
    return bool(_captures)


def abandon_capture() -> None:
    """After an error between `capture_begin` and `capture_end`."""
    if _captures:
        _captures[-1].end()


def wait_on_host(what: str) -> None:
    refuse_while_capturing(what)
    streams.wait_for_current()


def refuse_while_capturing(what: str) -> None:
    if _captures:
        raise KernelFault(f"{what} makes the host wait for the GPU, which a CUDA graph cannot capture.")


def launch(run: Callable[[], _T], arguments: Any, has_atomics: bool) -> _T:
    """Every emulated launch goes through here."""

    def followed() -> _T:
        order = None if _captures else streams.order()
        return order.launch(run, _in_memory(arguments), has_atomics) if order and not order.is_plain() else run()

    if not _captures:
        return followed()
    with without_dispatch_modes():
        storages = storages_of(arguments) + [storage for storage, _, _ in reachable()]
        return _captures[-1].record(followed, storages, storages)


class Capture(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[tuple[Callable[[], Any], dict[int, torch.Tensor], list[torch.UntypedStorage]]] = []
        """Each with the tensors that it made, by their place in its result, and the memory to keep alive."""
        self._before: dict[torch.UntypedStorage, torch.UntypedStorage | None] = {}
        """None for memory that the capture allocated."""
        self._from_gpu: set[torch.UntypedStorage] = set()
        self._exit = ExitStack()

    def begin(self) -> None:
        if _captures:
            raise KernelFault("A CUDA graph is being captured already.")
        self._exit.enter_context(self)
        _captures.append(self)
        self._exit.callback(_captures.pop)
        self._exit.callback(torch.set_rng_state, torch.get_rng_state())

    def end(self) -> None:
        self._exit.close()
        for storage, before in self._before.items():
            if before is None:
                torch.empty(0, dtype=torch.uint8).set_(storage).fill_(_NAN_BYTE)  # so that a forgotten replay shows
            elif before.nbytes() == storage.nbytes():
                storage.copy_(before)
        self._before.clear()
        self._from_gpu.clear()

    def replay(self) -> None:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for run, made, _ in self._steps:
                again = tree_leaves(run()) if made else run()
                for at, tensor in made.items():
                    tensor.copy_(again[at])

    def record(
        self, run: Callable[[], _T], used: list[torch.UntypedStorage], written: list[torch.UntypedStorage]
    ) -> _T:
        for storage in written:
            if storage not in self._before:
                self._before[storage] = storage.clone()
        result = run()
        made = {at: leaf.detach() for at, leaf in enumerate(tree_leaves(result)) if _is_new(leaf, used)}
        self._before |= {tensor.untyped_storage(): None for tensor in made.values()}
        _of_graphs.update([*used, *storages_of(made)])
        if made or written:  # a view needs no replay
            self._steps.append((run, made, used))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_on_gpu = any(map(self._is_on_gpu, tree_leaves([args, kwargs])))
        if is_on_gpu and _waits(func, args, kwargs):
            refuse_while_capturing(f"The operator {func.overloadpacket.__name__}")
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        changed = _written(func, args, kwargs)
        # With shapes of their own, which a later `unsqueeze_` cannot change.
        calls = [(args, kwargs), tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))]

        def run() -> Any:
            positional, named = calls.pop(0) if len(calls) > 1 else calls[0]
            return func(*positional, **named)

        result = self.record(run, storages_of([args, kwargs]), storages_of(changed))
        self._from_gpu.update(storages_of(result) if is_on_gpu else ())
        return result

    def _is_on_gpu(self, value: Any) -> bool:
        """A 0-d tensor that owes nothing to a larger one may be meant for the host, where reading it is free."""
        return isinstance(value, torch.Tensor) and (value.dim() > 0 or value.untyped_storage() in self._from_gpu)


def storages_of(values: Any) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_of(values)]


def _is_new(value: Any, used: list[torch.UntypedStorage]) -> bool:
    return isinstance(value, torch.Tensor) and value.untyped_storage() not in used


def _waits(func: Any, args: Any, kwargs: Any) -> bool:
    name = func.overloadpacket.__name__
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name in _WAITING or (name == "where" and len(args) == 1 and not kwargs):
        return True
    return torch.Tag.dynamic_output_shape in func.tags and "output_size" not in kwargs and name != "one_hot"


# Products and convolutions of 16-bit floats. A GPU sums them in float32 and rounds once. torch's own CPU code for them
# can also be a hundred times slower than for float32, so that a right kernel would run out of time.

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
_CONVOLUTIONS = ("convolution", "convolution_backward")


@functools.cache
def multiply_in_float32() -> torch.library.Library:
    """For as long as this process lives, which the result is kept for."""
    library = torch.library.Library("aten", "IMPL")
    for name in (*_PRODUCTS, *(f"{product}.out" for product in _PRODUCTS), *_CONVOLUTIONS):
        real = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
        library.impl(name, functools.partial(_in_float32, real), "CPU", with_keyset=True)
    return library


def _in_float32(real: Callable[..., Any], keys: Any, *args: Any, **kwargs: Any) -> Any:
    dtype, out = args[0].dtype, kwargs.get("out")
    is_narrow = dtype in (torch.float16, torch.bfloat16)
    if not is_narrow or any(value.dtype != dtype for value in (*args, out) if isinstance(value, torch.Tensor)):
        return real(keys, *args, **kwargs)  # mixed dtypes are torch's to refuse
    wide = [value.float() if isinstance(value, torch.Tensor) else value for value in args]
    if out is None:
        return tree_map_only(torch.Tensor, lambda result: result.to(dtype), real(keys, *wide, **kwargs))
    result = real(keys, *wide, **kwargs | {"out": wide[0].new_empty(0)})
    return out.resize_(result.shape).copy_(result)
