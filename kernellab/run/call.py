"""Timing any call on fresh memory, in the caller's own process."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..devices import open_device
from ..errors import BadInput
from ..measure.sampling import HOST_TIME_NOTE, MAX_ROUNDS, sample
from ..tensors.pool import ShiftingMemoryPoolAllocator
from .results import Timing

_BUDGET = 0.5


def time_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Timing:
    """Time `function(*args, **kwargs)`, as `%bench f(x, y)` does. The result is not checked.

    Every call gets its own copy of each tensor among the arguments, also inside lists, tuples and dicts, so the
    originals stay as they are. The clock is that of the device the tensors are on. It runs in this process.
    """
    if not callable(function):
        raise BadInput(f"time_call takes a function and then its arguments, not {function!r:.60}")
    leaves, structure = tree_flatten((args, kwargs))
    gpus = {str(leaf.device) for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_cpu}
    if len(gpus) > 1:
        raise BadInput(f"the arguments are on several devices: {', '.join(sorted(gpus))}")
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves)
    pool = ShiftingMemoryPoolAllocator(leaves, [], MAX_ROUNDS + 1)

    def prepare() -> Callable[[], Any]:
        fresh_args, fresh_kwargs = tree_unflatten(pool.get_unique_args(), structure)
        return functools.partial(function, *fresh_args, **fresh_kwargs)

    returned = tree_flatten(prepare()())[0]  # the first call may compile
    gpus = gpus or {str(leaf.device) for leaf in returned if isinstance(leaf, torch.Tensor) and leaf.is_cuda}
    del returned
    # A call without tensors could be using any device, and only a GPU's clock sees a GPU's work.
    device = open_device(min(gpus) if gpus else "cpu" if has_tensors or not torch.cuda.is_initialized() else None)
    with device.active():
        (samples,), _ = sample(device, [prepare], _BUDGET)
    notes = [HOST_TIME_NOTE.format(name="The call")] if samples.includes_host_time else []
    return Timing(samples.milliseconds, device.environment(), notes)
