"""torch's operators as work of a GPU's: on which device their tensors would be, and what they touch and wait for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..compat import EagerMode, backward_pass, has_kernel_for, without_dispatch_modes
from ..cuda.backend import Observer
from ..errors import KernelFault, RewardHack
from ..locations import callers_lines
from ..tensors import has_storage, storages_of, tensors_of, written_arguments
from . import footprints, gpu, streams
from .gpu import Place, is_in_host_memory, is_on_host, place, place_of
from .late import LateOrder


def following_places(arguments: Any) -> AbstractContextManager[Any]:
    for tensor in _in_memory(arguments):
        place(tensor, Place.GPU)
    return _FollowingOperators()


@contextmanager
def checked_call(arguments: Any, observer: Observer) -> Iterator[None]:
    """To follow bytes is slow, so that is done only after a call that has used a second stream."""
    order = LateOrder(observer.note) if observer.is_late else streams.Order(observer.note, observer.has_forked)
    with streams.following(order):
        note_written("earlier work", _in_memory(arguments))
        with following_places(arguments):
            yield
    observer.has_forked, observer.shares_memory = order.has_forked, order.shares_memory
    if name := order.unjoined():
        raise RewardHack(
            f"It returns while {name} may still be running on another stream. Make the current stream "
            "wait first, as with torch.cuda.current_stream().wait_stream(side) or cudaStreamWaitEvent."
        )


@contextmanager
def without_other_modes() -> Iterator[Any]:
    """Code that switches the modes off, as to build a KernelBench model, still makes its tensors in some place."""
    with without_dispatch_modes() as modes:
        was_following = any(isinstance(mode, _FollowingOperators) for mode in modes)
        with _FollowingOperators() if was_following else nullcontext():
            yield modes


def note_written(name: str, tensors: list[torch.Tensor]) -> None:
    with streams.work(name) as working:
        working.accesses += [footprints.of_tensor(tensor, True) for tensor in tensors if working.is_followed]


def arrive(tensor: torch.Tensor, name: str, is_transfer: bool = False) -> torch.Tensor:
    """It has just been made on the GPU, out of nothing that was there. The host waits for a plain transfer."""
    if _allocated(_in_memory(place(tensor, Place.GPU))) and "empty" not in name:
        note_written(name, [tensor])
    if is_transfer:
        gpu.wait_on_host("Copying to the GPU")
    return tensor


def _allocated(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    for tensor in tensors:
        streams.allocated(tensor.untyped_storage(), tensor.nbytes)
    return tensors


def _in_memory(values: Any) -> list[torch.Tensor]:
    return [x for x in tensors_of(values) if has_storage(x) and x.is_cpu and not is_on_host(x)]


class _FollowingOperators(EagerMode):
    """What comes from the host's tensors alone is the host's, and what comes from the GPU's is the GPU's."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, kwargs = tensors_of([args, kwargs]), kwargs or {}
        places = {Place.HOST if is_in_host_memory(tensor) else place_of(tensor) for tensor in given}
        if {Place.GPU, Place.HOST} <= places and getattr(func, "namespace", "") == "aten":
            _require_one_device(func, args, given)
        with order.working() if (order := streams.current_order()) else nullcontext():
            result = func(*args, **kwargs) if gpu.is_capturing() else on_stream(func, args, kwargs)
        if kwargs.get("device") is None and (Place.GPU in places or places == {Place.HOST}):  # else it may have moved
            for tensor in made_by(result, given):
                place(tensor, Place.GPU if Place.GPU in places else Place.HOST)
        return result


def made_by(result: Any, given: list[torch.Tensor]) -> list[torch.Tensor]:
    old = storages_of(given)
    return [tensor for tensor in _in_memory(result) if tensor.untyped_storage() not in old]


_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
_TAKING_BOTH = ("copy", "set_", "is_set_to", "bernoulli", "_fused_", "_foreach_", "_nested_")
# These have no code of their own for each device, and call operators that have.
_COMPOSED = {"convolution", "convolution_backward", "matmul", "linear", "stack", "embedding", "native_group_norm"}


def _require_one_device(func: Any, args: Any, given: list[torch.Tensor]) -> None:
    """A 0-d tensor of the host's may stand for a number, and indices may be on the host."""
    name = func.overloadpacket.__name__
    if name.startswith("_ctc_loss"):  # its lengths may be anywhere, and under a mode torch divides by them as they are
        for tensor in filter(is_on_host, given):
            place(tensor, None)
    elif name in _INDEXING:
        given = tensors_of([args[0], args[2:3]])
    elif (name.startswith(_TAKING_BOTH) and not name.startswith("copysign")) or not (
        torch.Tag.pointwise in func.tags or name in _COMPOSED or has_kernel_for(func.name(), "CPU")
    ):
        return
    if any(is_in_host_memory(tensor) and tensor.dim() for tensor in given):
        raise KernelFault(
            f"{name} is given a tensor on the GPU and one that would be in the host's "
            f"memory, which a GPU refuses. {gpu.HOW_TO_MOVE}\n{callers_lines()}"
        )


# Streams.

_PICKING = {"index", "_unsafe_index", "index_select", "gather", "embedding", "take", "masked_select"}
_OF_SOME_ELEMENTS = "index", "scatter", "put", "masked", "embedding"
# Under inference_mode some of these arrive whole, and without the tags of their parts.
_WAITING = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "argwhere", "nonzero_numpy"}


def on_stream(func: Any, args: Any, kwargs: Any) -> Any:
    """Call it as work of the current stream, or as the host's on pinned memory, if that is sure."""
    streams.note_backward(backward_pass())
    if not streams.current_order() or not (given := _in_memory([args, kwargs])) or not hasattr(func, "overloadpacket"):
        return func(*args, **kwargs)
    name, is_hosts = func.overloadpacket.__name__, all(map(is_in_host_memory, given))
    is_sure = not gpu.is_capturing() if is_hosts else any(map(_is_on_gpu, given))
    if is_collective := "c10d" in func.namespace:  # it has a stream and a wait of its own
        streams.wait_for_all()
    is_waiting = not is_hosts and (waits(func, args, kwargs) or _is_blocking_transfer(name, args, kwargs))
    if is_sure and not (is_collective or "empty" in name or torch.Tag.inplace_view in func.tags):
        result = _as_work(func, args, kwargs, given, is_hosts, is_waiting or name in _WAITING)
    else:
        result = func(*args, **kwargs)
        _allocated(made_by(result, given) if is_sure and not is_hosts and kwargs.get("device") is None else [])
    if is_waiting:
        streams.wait_for()
    return result


def _as_work(func: Any, args: Any, kwargs: Any, given: list[torch.Tensor], is_hosts: bool, is_read: bool) -> Any:
    name, written = func.overloadpacket.__name__, _in_memory(written_arguments(func, args, kwargs))
    if not (written or made_by(result := func(*args, **kwargs), given) or is_read):
        return result  # a view, as a rule
    # Of a library's operator nothing is known, but the kernels that it launches are followed.
    is_aten = func.namespace == "aten"
    is_partial = not is_aten or (name.endswith("_") and any(word in name for word in _OF_SOME_ELEMENTS))
    with streams.work(name, storages_of(written), streams.HOST if is_hosts else None, False, is_partial) as working:
        if written:
            result = func(*args, **kwargs)
        if working.is_followed:
            working.accesses += _reads(func, args, kwargs, given if is_aten else [], written)
            made = [] if is_hosts else _allocated(made_by(result, given))
            working.accesses += [footprints.of_tensor(tensor, True) for tensor in made]
            working.accesses += [_write(name, tensor, working if is_partial else None) for tensor in written]
    return result


def _is_on_gpu(tensor: Any) -> bool:
    """One of no known place is, if a kernel has been given it."""
    if where := place_of(tensor):
        return where is Place.GPU
    return has_storage(tensor) and tensor.untyped_storage() in footprints.allocations


def _reads(func: Any, args: Any, kwargs: Any, given: Any, written: Any) -> Iterator[footprints.Access]:
    """What it changes in place counts as written only."""
    name = func.overloadpacket.__name__
    for tensor in [] if name.endswith("_like") or name.startswith("new_") else given:
        if any(tensor is each for each in written):
            continue
        if name in _PICKING and tensor is args[0]:
            with without_dispatch_modes():  # the same operator picks the elements' numbers
                numbers = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size(), device="cpu")
                numbers = numbers.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                options = {key: value for key, value in kwargs.items() if key != "out"}
                yield footprints.of_elements(tensor, func.overloadpacket(numbers, *args[1:], **options))
        elif "embedding_bag" not in name or tensor is not args[0]:
            yield footprints.of_tensor(tensor, False)


def _write(name: str, tensor: torch.Tensor, by_changes: streams.Working | None) -> footprints.Access:
    """What has been resized counts whole."""
    storage, is_atomic = tensor.untyped_storage(), "add" in name or "reduce" in name
    if not by_changes or (changes := by_changes.changes(storage)) is None:
        return footprints.of_tensor(tensor, True)
    return footprints.Access(storage, changes, True, is_atomic)


def _is_blocking_transfer(name: str, args: Any, kwargs: Any) -> bool:
    is_transfer = name == "copy_" and not all(map(_is_on_gpu, args[:2]))
    return is_transfer and not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))


def waits(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether the host needs its result."""
    name = func.overloadpacket.__name__
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name in _WAITING or (name == "where" and len(args) == 1 and not kwargs):
        return True
    return torch.Tag.dynamic_output_shape in func.tags and "output_size" not in kwargs and name != "one_hot"
