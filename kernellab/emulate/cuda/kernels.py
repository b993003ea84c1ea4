"""Compiled kernels on the emulated GPU: whether it would take a launch, and running or recording one."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ...cuda.backend import DEFAULT_SHARED, MAX_THREADS, Observer, Shape, Triple
from ...cuda.binary import Binary, readable
from ...cuda.compiler import Unit, locate
from ...cuda.gpus import WARP
from ...cuda.program import Program
from ...errors import KernelFault
from ...tensors import byte_range
from .. import footprints, gpu
from ..ptx.launch import Launch, Module
from ..ptx.report import Memory
from ..ptx.sampling import run_or_sample

_PORTABLE_CLUSTER, _LARGEST_CLUSTER = 8, 16


@dataclass
class LoadedUnit:
    unit: Unit
    program: Program

    @functools.cached_property
    def module(self) -> Module:
        return Module(self.unit.ptx, functools.partial(locate, self.program), self.program)

    def kernel(self, symbol: str, name: str = "") -> "DeviceKernel":
        unit = self.unit
        binary = Binary(
            name or readable(symbol), symbol, unit.ptx, unit.cubin, unit.log, functools.partial(locate, self.program)
        )
        return DeviceKernel(self, binary)


@dataclass
class DeviceKernel:
    unit: LoadedUnit
    binary: Binary
    largest_cluster: int = _PORTABLE_CLUSTER
    _allowed_shared: int | None = field(default=None, init=False)

    @property
    def allowed_shared(self) -> int:
        """The dynamic shared memory that host code may give it."""
        default = max(DEFAULT_SHARED - self.binary.usage.static_shared, 0)
        return default if self._allowed_shared is None else self._allowed_shared

    def allow(self, shared: int | None = None, large_clusters: bool = False) -> None:
        self._allowed_shared = self._allowed_shared if shared is None else shared
        self.largest_cluster = _LARGEST_CLUSTER if large_clusters else self.largest_cluster

    def resident_blocks(self, threads: int, shared: int) -> int:
        """On one multiprocessor."""
        return self.binary.usage.residency(gpu.target(), Shape((1, 1, 1), (threads, 1, 1), shared)).blocks

    @property
    def most_threads(self) -> int:
        counts = range(MAX_THREADS, 0, -WARP)
        return min(next((count for count in counts if self.resident_blocks(count, 0)), 0), self.binary.launch_bound)

    def refusal(self, shape: Shape, cluster: Triple | None = None, is_cooperative: bool = False) -> str | None:
        usage, target = self.binary.usage, gpu.target()
        if refusal := shape.refusal(target.max_block_shared_bytes, usage.static_shared, self.binary.launch_bound):
            return refusal
        cluster = cluster or self.unit.module.syntax.functions[self.binary.symbol].directive("reqnctapercluster")
        if why := usage.refusal(target, shape, self.binary.launch_bound):
            why = f"on {target.description}, {why}"
        elif cluster and any(blocks % size for blocks, size in zip(shape.grid, cluster, strict=True)):
            why = f"the grid {shape.grid} is not made of whole clusters of {cluster}."
        elif cluster and math.prod(cluster) > (most := self.largest_cluster if target.capability >= 90 else 1):
            why = f"a cluster has {math.prod(cluster)} blocks, and the most is {most}."
        elif is_cooperative and math.prod(shape.grid) > (most := self._most_resident(shape)):
            why = f"a cooperative launch needs all its {math.prod(shape.grid):,} blocks at once, "
            why += f"and {target.description} holds {most:,}."
        return why and f"A GPU refuses this launch: {why}"

    def run(
        self,
        observer: Observer,
        shape: Shape,
        arguments: Sequence[bytes],
        memory: Sequence[Memory],
        cluster: Triple | None = None,
        is_cooperative: bool = False,
        stream: int | None = None,
    ) -> None:
        observer.note_launch(shape.block)
        launch = Launch(shape, arguments, memory, self._most_resident(shape), cluster, is_cooperative, stream=stream)
        run_or_sample(self.unit.module.kernel(self.binary.symbol), self.binary, launch, observer)

    def _most_resident(self, shape: Shape) -> int:
        return self.resident_blocks(math.prod(shape.block), shape.shared) * gpu.target().multiprocessors


def memory_of(name: str, tensor: torch.Tensor, is_on_host: bool | None = None) -> Memory:
    if not tensor.is_cpu:
        raise KernelFault(f"{name} must be a CPU tensor, since this kernel runs on the CPU.")
    is_on_host = gpu.is_on_host(tensor) if is_on_host is None else is_on_host
    footprints.allocations.add(tensor.untyped_storage())
    space = "host" if is_on_host else "global"
    return Memory(name, *byte_range(tensor), tensor.element_size(), space, tensor.is_floating_point())


def memory_of_all(tensors: Mapping[str, torch.Tensor]) -> list[Memory]:
    return [memory_of(name, tensor) for name, tensor in tensors.items()]


def with_reachable(memory: Iterable[Memory]) -> list[Memory]:
    """And the other tensors whose addresses Python code has taken, as for a table of pointers."""
    known = list(memory)
    others = ((begin, end) for storage, begin, end in gpu.reachable() if not gpu.is_host_storage(storage))
    apart = (pair for pair in others if all(pair[1] <= each.begin or each.end <= pair[0] for each in known))
    return known + [Memory("a tensor whose data_ptr() was taken", *pair) for pair in apart]
