"""The least that any kernel needs, in FLOPs and in bytes, to compute what a PyTorch function does."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from ...compat import (
    Overload,
    active_fake_mode,
    call_kernel,
    has_kernel_for,
    takes_device,
    tree_map_only,
    without_compiler,
    without_function_modes,
)
from ...spec.base import is_packed
from ...spec.definition import Definition
from ...spec.trace import Cost
from ...spec.workload import Workload
from ...tensors import dtype_name, tensors_of, torch_dtype
from .flops import Invocation, Work, is_pointwise
from .operators import ALLOCATIONS, MOST_RUNS, Operand, Region, Watcher, is_dense, is_free, reads, work_of, writes


@dataclass
class Footprint:
    """A growing set of bytes. Of some, only the number is known."""

    regions: list[Region] = field(default_factory=list)
    at_least: int = 0
    _bytes: int | None = None

    def add(self, region: Region) -> None:
        if region.bytes:
            self.regions.append(region)
            self._bytes = None

    @property
    def bytes(self) -> int:
        if self._bytes is None:
            self._bytes = union_bytes(self.regions)
        return max(self._bytes, self.at_least)


def union_bytes(regions: Sequence[Region]) -> int:
    """Exact, or too low where the regions are too intricate."""
    regions = list(
        {(region.starts.tobytes(), region.dimensions): region for region in regions if region.bytes}.values()
    )
    if len(regions) < 2:
        return regions[0].bytes if regions else 0
    outermost = {region.dimensions[0] for region in regions}
    if len(outermost) == 1 and all(len(region.dimensions) > 1 for region in regions):
        (size, stride), inner = outermost.pop(), [Region(region.starts, region.dimensions[1:]) for region in regions]
        if max(region.end for region in inner) - min(region.starts.min() for region in inner) <= stride:
            return size * union_bytes(inner)
    if sum(region.bytes // region.run_bytes for region in regions) > MOST_RUNS:
        return max(region.bytes for region in regions)
    runs = [region.runs() for region in regions]
    starts = numpy.sort(numpy.concatenate(runs))
    ends = numpy.sort(numpy.concatenate([run + region.run_bytes for run, region in zip(runs, regions, strict=True)]))
    return int((ends - starts).sum() - numpy.maximum(ends[:-1] - starts[1:], 0).sum())


# Recording each operator that a function calls, with the memory that it touches.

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
    def __init__(self, on_meta: bool, allows_addresses: bool = False) -> None:
        """With `on_meta`, every tensor that an operator takes or makes is a meta tensor.

        `allows_addresses` is for a caller who sees the launches that they are taken for.
        """
        super().__init__()
        self.steps: list[Step] = []
        self.allows_addresses = allows_addresses
        self._on_meta, self._is_muted = on_meta, False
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
        if active_fake_mode():
            return func(*args, **kwargs)
        if not isinstance(func, Overload):
            raise Untraceable(f"it calls {func}")
        if self.allows_addresses and func.namespace not in ("aten", "prim", "prims", "profiler"):
            # A user's operator is no more than the launches and operators inside it.
            for key in (key for key in ("CPU", "CompositeExplicitAutograd") if has_kernel_for(func.name(), key)):
                with self:
                    return call_kernel(func, key, args, kwargs)
        with without_function_modes():
            if self._on_meta:
                args, kwargs = tree_map_only(torch.Tensor, _to_meta, (args, kwargs))
                if takes_device(func):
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
            [replace(self.touch(operand), scale=_scale(call, operand.tensor)) for operand in read]
            if call.is_aten
            else [],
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
        takes_address = name in _TO_ADDRESS and not recorder.allows_addresses
        if takes_address or (name in _TO_VALUES and args[0].is_floating_point() and args[0].numel() > 1):
            raise Untraceable("it computes outside torch's operators")
        if name in _TO_VALUES:
            recorder.steps.append(Step(name, Work(), [recorder.touch(Operand(args[0]))]))
        if name not in ("scaled_dot_product_attention", "rms_norm") or func not in _WHOLE or active_fake_mode():
            return func(*args, **kwargs)
        with recorder.muted():
            # A GPU fuses its backward, as a CPU does only for the layer norm, which moves the same bytes.
            weight = args[2] if len(args) > 2 else kwargs.get("weight")
            is_replaced = name == "rms_norm" and len(args) > 1 and torch.is_grad_enabled() and args[0].requires_grad
            returned = torch.layer_norm(args[0], args[1], weight) if is_replaced else func(*args, **kwargs)
            recorder.record(Invocation(_WHOLE[func], args, kwargs, returned))
        return returned


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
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


# Working back from a function's results to the work and the memory that they really depend on. A reference that casts
# a whole table and then looks up ten rows needs ten rows. So each step counts only for the share of its output that
# something needs, and asks that share of its inputs.

_MOST_REGIONS = 32
_JOINING = {"cat", "stack", "constant_pad_nd"}


class Demand:
    def __init__(self, steps: Sequence[Step], inputs: Collection[Buffer], results: Sequence[Touch]) -> None:
        self._inputs = inputs
        self._needed: dict[Buffer, Footprint] = defaultdict(Footprint)
        self._overwritten: dict[Buffer, list[Region]] = defaultdict(list)
        self._updated: dict[Buffer, Footprint] = defaultdict(Footprint)
        for touch in results:
            self._needed[touch.buffer].add(touch.region)
        self.shares = [(step, share) for step in reversed(steps) if (share := self._go_back_over(step))]
        """The steps that count, each with the share of it that does."""

    @property
    def input_bytes(self) -> int:
        """Those that must be read, and those that are updated in place."""
        return sum(min(self._read_bytes(buffer), buffer.bytes) + self._updated[buffer].bytes for buffer in self._inputs)

    @property
    def needs_blank_memory(self) -> bool:
        """Then something other than an operator has written it."""
        return any(buffer.is_blank and needed.bytes for buffer, needed in self._needed.items())

    def _read_bytes(self, buffer: Buffer) -> int:
        needed, fresh = self._needed[buffer], self._overwritten[buffer]
        if not fresh:
            return needed.bytes
        return max(union_bytes([*needed.regions, *fresh]), needed.bytes) - union_bytes(fresh)

    def _go_back_over(self, step: Step) -> float:
        share = max((self._share_of(step, touch) for touch in step.writes), default=1.0)
        if share:
            asked = list(self._asked_by(step, share))
            for touch in step.writes:
                self._supply(step, touch)
            for touch in asked:
                needed = self._needed[touch.buffer]
                if touch.share == 1:
                    needed.add(touch.region)
                else:
                    needed.at_least = max(needed.at_least, round(touch.share * touch.region.bytes))
        return share

    def _share_of(self, step: Step, written: Touch) -> float:
        needed, size = self._needed[written.buffer], written.region.bytes
        if written.buffer in self._inputs:
            return 1.0
        if not size or not needed.bytes:
            return 0.0
        if size >= written.buffer.bytes:
            return _share_of_lines(needed, size, *step.line) if step.line else min(needed.bytes / size, 1.0)
        if needed.bytes >= written.buffer.bytes or len(needed.regions) > _MOST_REGIONS:
            return 1.0
        placed = union_bytes(needed.regions) + size - union_bytes([*needed.regions, written.region])
        unplaced = needed.at_least * size / written.buffer.bytes
        return min(max(placed, unplaced) / size, 1.0)

    def _asked_by(self, step: Step, share: float) -> Iterator[Touch]:
        for touch in step.reads:
            if share == 1:
                yield touch
            elif touch.scale:
                needed = self._needed[step.writes[0].buffer]
                yield from (Touch(touch.buffer, region.scaled(touch.scale)) for region in needed.regions)
                yield Touch(touch.buffer, touch.region, share)
            elif step.name in _JOINING:  # what is left out may all come from this one
                spare = (1 - share) * step.writes[0].region.bytes
                yield Touch(touch.buffer, touch.region, max(1 - spare / max(touch.region.bytes, 1), 0))
            else:
                yield Touch(touch.buffer, touch.region, touch.share * share)

    def _supply(self, step: Step, written: Touch) -> None:
        """What a step writes is no longer asked of earlier ones."""
        buffer, region, needed = written.buffer, written.region, self._needed[written.buffer]
        if buffer in self._inputs:
            self._updated[buffer].add(region)
        is_simple = not needed.at_least and len(needed.regions) <= _MOST_REGIONS
        if region.bytes >= buffer.bytes or (is_simple and union_bytes([*needed.regions, region]) == region.bytes):
            self._needed[buffer], self._overwritten[buffer] = Footprint(), []
        elif all(touch.buffer is not buffer for touch in step.reads):
            self._overwritten[buffer].append(region)


def _share_of_lines(needed: Footprint, size: int, length: int, stride: int, width: int) -> float:
    if needed.bytes >= size or not 0 < sum(region.bytes for region in needed.regions) <= MOST_RUNS * width:
        return min(needed.bytes / size, 1.0)
    places = [(region.runs()[:, None] + numpy.arange(0, region.run_bytes, width)).ravel() for region in needed.regions]
    elements = numpy.concatenate(places) // width
    lines = len(numpy.unique(elements // (length * stride) * stride + elements % stride))
    return min(max(lines * length * width, needed.bytes) / size, 1.0)


# The cost of a whole function.


def function_cost(function: Callable[..., Any], arguments: Sequence[Any], has_outputs: bool = True) -> Cost:
    """Call it once and count. On meta tensors nothing is allocated. Raises Untraceable, or what the function does.

    Without `has_outputs`, what it returns is ignored, and only its updates of the arguments count.
    """
    given = [value for value in arguments if isinstance(value, torch.Tensor)]
    on_meta = any(tensor.is_meta for tensor in given)
    recorder = Recorder(on_meta)
    inputs = {recorder.touch(Operand(tensor)).buffer for tensor in given}
    try:
        with without_compiler(on_meta), recorder.recording():
            returned = function(*arguments)
    except (RuntimeError, NotImplementedError) as error:
        if on_meta and any(words in str(error).lower() for words in ("meta tensor", "data-independent", "data-dep")):
            raise Untraceable("what it does depends on its inputs' values") from None
        raise
    outputs = tensors_of(returned) if has_outputs else []
    demand = Demand(recorder.steps, inputs, [recorder.touch(Operand(tensor)) for tensor in outputs])
    if demand.needs_blank_memory:
        raise Untraceable("it computes outside torch's operators")

    products, others = Counter[torch.dtype | None](), 0
    for step, share in demand.shares:
        if step.work:
            products[step.dtype] += round(share * step.work.products)
            others += round(share * step.work.others)
    unknown = sorted({step.name for step, _ in demand.shares if step.work is None})
    # An input that is updated in place and then returned is written once.
    updated = {touch.buffer for step in recorder.steps for touch in step.writes} & inputs
    output_bytes = sum(tensor.nbytes for tensor in outputs if recorder.touch(Operand(tensor)).buffer not in updated)
    return Cost(
        flops=None if unknown else products.total() + others,
        product_flops=products.total(),
        bytes=demand.input_bytes + output_bytes,
        dtype=dtype_name(_fastest_dtype([dtype for dtype, flops in products.items() if dtype and flops], given)),
        unknown=f"there is no formula for {', '.join(unknown)}" if unknown else "",
        operators=len(recorder.steps),
        operator_bytes=sum(step.moved for step in recorder.steps),
    )


def _fastest_dtype(of_products: list[torch.dtype], inputs: list[torch.Tensor]) -> torch.dtype:
    """A reference often widens its inputs before a product, where a kernel need not."""
    floats = [tensor.dtype for tensor in inputs if tensor.is_floating_point() and tensor.ndim]
    if not of_products:
        return torch.float64 if set(floats) == {torch.float64} else torch.float32
    return min([*floats, *of_products], key=lambda dtype: dtype.itemsize)


def fake_inputs(definition: Definition, workload: Workload) -> list[object]:
    """With shapes, and no memory."""
    axes, arguments = definition.resolve_axes(workload.axes), list[object]()
    for name, spec in definition.inputs.items():
        if (shape := spec.resolve_shape(axes)) is not None:
            shape = (*shape[:-1], shape[-1] // 2) if is_packed(spec.dtype) and shape else shape
            arguments.append(torch.empty(shape, dtype=torch_dtype(spec.dtype), device="meta"))
        elif (value := workload.scalars.get(name, spec.default)) is not None:
            arguments.append(value)
        else:
            raise Untraceable(f"{name} has no value until the inputs are made")
    return arguments
