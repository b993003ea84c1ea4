"""Running the PTX that Triton made for the target: where the C cannot do, and to sample it."""

import functools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ...compat.triton import allocator
from ...cuda.backend import Observer, Shape, Triple
from ...cuda.binary import Binary
from ...cuda.gpus import WARP
from ...errors import KernelFault, Unsupported
from ...locations import Location
from .. import gpu
from ..cuda.kernels import memory_of, with_reachable
from ..ptx import tensor_maps
from ..ptx.launch import Launch, Module, Prepared
from ..ptx.sampling import run_or_sample
from .arguments import Given, tensor_of, without_descriptors
from .threads import Suspects

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


class TargetKernel:
    def __init__(self, compiled: Any, locate: Callable[[str, int], Location | None]) -> None:
        self._compiled, self._metadata, self._locate = compiled, compiled.metadata, locate

    @functools.cached_property
    def kernel(self) -> Any:
        return Module(self._compiled.asm["ptx"], self._locate).kernel(self._compiled.name)

    @functools.cached_property
    def _binary(self) -> Binary:
        name, asm = self._compiled.name, self._compiled.asm
        return Binary(name, name, asm["ptx"], asm["cubin"], self._metadata.ptxas_log, self._locate)

    def sample(self, grid: Triple, arguments: Given, observer: Observer) -> None:
        run_or_sample(self.kernel, self._binary, self._launch(grid, arguments), observer)

    def run(self, grid: Triple, arguments: Given, observer: Observer, stream: int) -> Suspects:
        report = self.kernel.launch(replace(self._launch(grid, arguments), stream=stream), observer)
        races = [event for event in report.global_races() if event.is_in_one_block]
        programs = {event.site: event.block // self._metadata.num_ctas for event in races}
        return Suspects(programs, sum(report.events[-1].values[:2])) if races else Suspects()

    def prepared(self, grid: Triple, arguments: Given) -> Prepared:
        return Prepared(self.kernel, self._launch(grid, arguments))

    def _launch(self, grid: Triple, arguments: Given) -> Launch:
        metadata, target = self._metadata, gpu.target()
        block = self.kernel.function.directive("reqntid") or (metadata.num_warps * WARP, 1, 1)
        shape = Shape((grid[0] * metadata.num_ctas, grid[1], grid[2]), block, metadata.shared)
        scratch_bytes = math.prod(shape.grid) * metadata.global_scratch_size
        scratch = allocator()(scratch_bytes, metadata.global_scratch_align, 0) if scratch_bytes else None
        arguments = [*arguments, ("the scratch memory", "*", scratch), ("", "*", None)]
        tensors = {name: tensor_of(value) for name, _, value in arguments if isinstance(tensor_of(value), torch.Tensor)}
        memory = with_reachable(memory_of(name, tensor) for name, tensor in tensors.items())
        resident = self._binary.usage.residency(target, shape).blocks * target.multiprocessors
        cluster = (metadata.num_ctas, 1, 1) if metadata.num_ctas > 1 else None
        return Launch(
            shape, list(self._packed(arguments)), memory, resident, cluster, metadata.launch_cooperative_grid, scratch
        )

    def _packed(self, arguments: Given) -> Iterator[bytes]:
        maps = list(getattr(self._metadata, "tensordesc_meta", None) or ())
        for _, type_, value in arguments if maps else without_descriptors(arguments):
            if type_.startswith("tensordesc"):
                yield _tensor_map(value, maps.pop(0))
                yield from (struct.pack("q", number) for number in (*value.shape, *value.strides))
            elif type_ in _FLOATS:
                yield bytes(torch.tensor([value], dtype=_FLOATS[type_], device="cpu").view(torch.uint8).tolist())
            else:
                tensor = tensor_of(value)
                yield struct.pack("Q", int(value or 0) % 2**64 if tensor is None else memory_of("", tensor).begin)


def _tensor_map(descriptor: Any, layout: dict[str, Any]) -> bytes:
    if layout.get("is_im2col") or layout["fp4_padded"]:
        raise Unsupported("Without a GPU, kernellab cannot copy by an im2col or a padded tensor map.")
    type_ = (
        tensor_maps.DEVICE_TYPES.index("tf32")
        if getattr(descriptor, "round_f32_to_tf32", False)
        else layout["elem_type"]
    )
    sizes, strides = descriptor.shape[::-1], [stride * layout["elem_size"] for stride in descriptor.strides[-2::-1]]
    try:
        address, fill = memory_of("", tensor_of(descriptor)).begin, descriptor.padding == "nan"
        return tensor_maps.encode(
            address, type_, sizes, strides, layout["block_size"][::-1], [1] * len(sizes), 0, layout["swizzle"], fill
        )
    except ValueError as error:
        raise KernelFault(f"A GPU refuses this descriptor: {error}.") from None
