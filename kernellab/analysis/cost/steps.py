"""Writing down the operators that a function calls, and the memory that each touches."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .invocation import Invocation, Work
from .operands import ALLOCATIONS, Operand, is_free, reads, writes
from .operators import is_dense, work_of
from .pointwise import is_pointwise
from .regions import Region
from .watching import Watcher

MOST_STEPS = 50_000

_WHOLE = {
    torch.nn.functional.scaled_dot_product_attention: torch.ops.aten.scaled_dot_product_attention.default,
    torch.nn.functional.rms_norm: torch.ops.aten.rms_norm.default,
    torch.rms_norm: torch.ops.aten.rms_norm.default,
}
_TO_ADDRESS, _TO_VALUES = {"data_ptr", "__dlpack__"}, {"tolist", "numpy", "__array__"}
_BY_LINE = {"softmax", "log_softmax", "safe_softmax"}
_BY_ROW = {"native_layer_norm", "rms_norm", "fused_rms_norm"}


class Untraceable(Exception):
    """Why a function's operators do not tell its cost."""


@dataclass(eq=False)
class Buffer:
    """A storage, which this does not keep alive."""

    bytes: int
    is_blank: bool = False
    """Whether it was allocated, and no operator has written to it."""


@dataclass(frozen=True)
class Touch:
    buffer: Buffer
    region: Region
    share: float = 1.0
    scale: Fraction | None = None
    """Where each element of the step's output comes from the one in the same place here: how much wider that is."""


@dataclass(frozen=True)
class Step:
    name: str
    work: Work | None
    reads: list[Touch]
    writes: list[Touch] = field(default_factory=list)
    dtype: torch.dtype | None = None
    """That of its products."""
    moved: int = 0
    line: tuple[int, int, int] | None = None
    """Where one output needs a whole line of inputs, as in softmax: the line's length and stride, and bytes each."""


class Recorder(Watcher):
    def __init__(self, is_hollow: bool) -> None:
        """With `is_hollow`, every tensor that an operator takes or makes is a meta tensor."""
        super().__init__()
        self.steps: list[Step] = []
        self._is_hollow, self._is_muted = is_hollow, False
        self._buffers = weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer]()

    def touch(self, operand: Operand) -> Touch:
        storage = operand.tensor.untyped_storage()
        buffer = self._buffers.setdefault(storage, Buffer(0))
        buffer.bytes = storage.nbytes()
        return Touch(buffer, operand.region(), operand.share if operand.indices is None else 1.0)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Functions(self), self:
            yield

    @contextmanager
    def muted(self) -> Iterator[None]:
        before, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "_schema"):
            raise Untraceable(f"it calls {func}")
        with torch._C.DisableTorchFunction():
            if self._is_hollow:
                args, kwargs = tree_map_only(torch.Tensor, _hollow, (args, kwargs))
                if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
                    kwargs = {**kwargs, "device": torch.device("meta")}
            if torch.is_inference_mode_enabled() and not self._is_muted:
                with self:  # here composite operators arrive whole
                    if (returned := func.decompose(*args, **kwargs)) is not NotImplemented:
                        return returned
            returned = func(*args, **kwargs)
            if not self._is_muted:
                self.record(Invocation(func, args, kwargs, returned))
        return returned

    def record(self, call: Invocation) -> None:
        if not is_dense(call):
            raise Untraceable("it uses sparse or nested tensors")
        if call.name in ALLOCATIONS:
            self.touch(Operand(call.output)).buffer.is_blank = call.output.numel() > 0
        if is_free(call):
            return
        if len(self.steps) == MOST_STEPS:
            raise Untraceable(f"it calls over {MOST_STEPS:,} operators")
        work, read, written = work_of(call), list(reads(call)), list(writes(call))
        step = Step(
            call.name,
            work,
            # An operator from outside torch may look at any part of its arguments, or at none.
            [replace(self.touch(each), scale=_scale(call, each.tensor)) for each in read] if call.is_aten else [],
            list(map(self.touch, written)),
            call.inputs[0].dtype if work and work.products else None,
            sum(operand.bytes for operand in (*read, *written)),
            _line(call),
        )
        for touch in step.writes:
            touch.buffer.is_blank = False
        self.steps.append(step)


class _Functions(TorchFunctionMode):
    """Sees what never reaches the dispatcher, and functions that each device takes apart in its own way."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs, name = self._recorder, kwargs or {}, getattr(func, "__name__", "")
        # Integers are mostly read to steer a loop, and floats to compute with.
        if name in _TO_ADDRESS or (name in _TO_VALUES and args[0].is_floating_point() and args[0].numel() > 1):
            raise Untraceable("it computes outside torch's operators")
        if name in _TO_VALUES:
            recorder.steps.append(Step(name, Work(), [recorder.touch(Operand(args[0]))]))
        if name not in ("scaled_dot_product_attention", "rms_norm") or func not in _WHOLE:
            return func(*args, **kwargs)
        with recorder.muted():
            returned = func(*args, **kwargs)
            recorder.record(Invocation(_WHOLE[func], args, kwargs, returned))
        return returned


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _scale(call: Invocation, tensor: torch.Tensor) -> Fraction | None:
    if not call.outputs or not is_pointwise(call) or call.output.untyped_storage().nbytes() != call.output.nbytes:
        return None
    is_alike = (tensor.shape, tensor.stride(), tensor.storage_offset()) == (call.output.shape, call.output.stride(), 0)
    return Fraction(tensor.element_size(), call.output.element_size()) if is_alike else None


def _line(call: Invocation) -> tuple[int, int, int] | None:
    if call.name not in _BY_LINE | _BY_ROW or not call.output.ndim or not call.output.is_contiguous():
        return None
    if call.name in _BY_ROW:
        return torch.Size(call["normalized_shape"]).numel(), 1, call.output.element_size()
    return call.output.shape[call["dim"]], call.output.stride(call["dim"]), call.output.element_size()
