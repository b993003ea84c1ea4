"""What a device does with CUDA C++: the shape of a launch, the back end that makes it, and what was seen in it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..spec.trace import AccessCount, Finding
from .program import Program, Type
from .sample import Sampling

if TYPE_CHECKING:
    import torch

    from .binary import Binary
    from .gpus import Architecture

_Fault = TypeVar("_Fault", bound=Exception)
Triple = tuple[int, int, int]

MAX_GRID: Triple = (2**31 - 1, 65535, 65535)
MAX_BLOCK: Triple = (1024, 1024, 64)
MAX_THREADS = 1024
DEFAULT_SHARED = 48 * 1024
"""A kernel has to opt in to more shared memory than this."""


@dataclass(frozen=True)
class Shape:
    grid: Triple
    block: Triple
    shared: int = 0

    def refusal(self, max_shared: int, static_shared: int = 0, max_threads: int = MAX_THREADS) -> str | None:
        """Why a GPU would refuse it, if it would."""
        threads, reason = math.prod(self.block), None
        if min(self.grid) < 1:
            reason = f"the grid {self.grid} is empty. Round up when you divide, and launch nothing for an empty tensor"
        elif min(self.block) < 1:
            reason = f"the block {self.block} has no threads"
        elif threads > MAX_THREADS:
            reason = f"the block {self.block} has {threads:,} threads, and the most is {MAX_THREADS:,}"
        elif threads > max_threads:
            reason = f"the block has {threads:,} threads, and __launch_bounds__ or registers allow {max_threads:,}"
        elif _exceeds(self.block, MAX_BLOCK):
            reason = f"the block {self.block} is beyond the limits {MAX_BLOCK}"
        elif _exceeds(self.grid, MAX_GRID):
            reason = f"the grid {self.grid} is beyond the limits {MAX_GRID}"
        elif self.shared + static_shared > max_shared:
            parts = f" ({static_shared:,} static and {self.shared:,} dynamic)" if static_shared else ""
            reason = f"it needs {self.shared + static_shared:,} bytes of shared memory{parts}, "
            reason += f"and a block may have {max_shared:,}"
        return reason and f"A GPU refuses this launch: {reason}."


def _exceeds(sizes: Triple, limits: Triple) -> bool:
    return any(size > limit for size, limit in zip(sizes, limits, strict=True))


# What is seen while kernels run.

FAILED_BUILD = "failed build"
"""The kind of a finding that holds only if the kernel has caught the error."""


@dataclass
class Observations:
    """What was seen in the launches of some calls."""

    findings: list[Finding] = field(default_factory=list)
    has_launched: bool = False
    blocks: set[int] = field(default_factory=set)
    traffic: list[tuple[int, int]] = field(default_factory=list)
    """The bytes that each emulated launch loaded and stored."""
    _accesses: dict[tuple[str, int, str, str, str], AccessCount] = field(default_factory=dict)

    @property
    def accesses(self) -> list[AccessCount]:
        return [count for _, count in sorted(self._accesses.items())]

    def take_fatal(self, races_fail: bool = True) -> Finding | None:
        """Removes the first finding that fails a kernel even if its result is right."""
        for finding in self.findings:
            if finding.kind == "does not compile" or (finding.kind == "race" and races_fail):
                self.findings.remove(finding)
                return finding
        return None

    def add(self, count: AccessCount) -> None:
        key = count.source.file, count.source.line, count.operation, count.memory, count.name
        if known := self._accesses.get(key):
            totals = {name: getattr(known, name) + getattr(count, name) for name in ("requests", "actual", "ideal")}
            count = count.model_copy(update=totals)
        self._accesses[key] = count


class Observer:
    """Each device has one. Its back ends report launches and findings to it, and it passes them to the caller."""

    def __init__(self) -> None:
        self.seen: Observations | None = None
        self.is_checking = True
        """Whether the emulator's checker is on."""
        self.is_reversed = False
        """Whether the emulator starts a launch's programs from the last."""
        self.has_forked = self.shares_memory = False
        """Whether the last checked call used a second stream, and whether it had pinned or managed memory."""
        self.is_late = False
        """Whether results reach such memory only once the host has waited for them."""
        self.depends_on_warps: set[str] = set()
        """The Triton kernels whose threads meet in global memory, so that `num_warps` may decide if they race."""
        self.building: Callable[[], AbstractContextManager[Any]] = nullcontext
        """For the emulator's own slow work within a launch, whose time is not the kernel's."""
        self.sampling: Sampling | None = None
        self.fault: Exception | None = None

    def lasting(self, fault: _Fault) -> _Fault:
        """For a fault that a GPU would not raise here. A kernel that catches it and falls back is not right."""
        self.fault = self.fault or fault
        return fault

    def raise_lasting_fault(self) -> None:
        fault, self.fault = self.fault, None
        if fault:
            raise fault

    @contextmanager
    def observing(self, seen: Observations) -> Iterator[Observations]:
        outer, self.seen = self.seen, seen
        try:
            yield seen
        finally:
            self.seen = outer

    def unchecked(self) -> AbstractContextManager[None]:
        return self._setting("is_checking", False)

    def in_reverse(self) -> AbstractContextManager[None]:
        return self._setting("is_reversed", True)

    def with_late_results(self) -> AbstractContextManager[None]:
        return self._setting("is_late", True)

    @contextmanager
    def _setting(self, name: str, value: bool) -> Iterator[None]:
        before, vars(self)[name] = vars(self)[name], value
        try:
            yield
        finally:
            vars(self)[name] = before

    @contextmanager
    def only_sampling(self) -> Iterator[Sampling]:
        self.sampling = Sampling()
        try:
            yield self.sampling
        finally:
            self.sampling = None

    def note_launch(self, blocks: Iterable[int] = ()) -> None:
        """`blocks` are the lengths of its tiles, or of its block of threads."""
        if self.seen:
            self.seen.has_launched = True
            self.seen.blocks.update(blocks)

    def note_traffic(self, loaded: int, stored: int) -> None:
        if self.seen:
            self.seen.traffic.append((loaded, stored))

    def note(self, findings: Iterable[Finding], accesses: Iterable[AccessCount] = ()) -> None:
        """In a direct call nobody observes, and findings become Python warnings."""
        if self.seen is None:
            for finding in findings:
                warnings.warn_explicit(finding.message, RuntimeWarning, "kernellab", 0)
            return
        for finding in findings:
            if all((known.kind, known.lines) != (finding.kind, finding.lines) for known in self.seen.findings):
                self.seen.findings.append(finding)
        for count in accesses:
            self.seen.add(count)


launch_watchers: list[Callable[[str, Iterable[Any]], AbstractContextManager[Any]]] = []
"""A profiler adds one here, as it cannot otherwise see a CUDA cell's launches. It takes a name and the arguments."""


def launching(name: str, arguments: Iterable[Any]) -> AbstractContextManager[Any]:
    return launch_watchers[-1](name, arguments) if launch_watchers else nullcontext()


# The interface of a back end: the GPU's driver, or the emulator.

SLOT_BYTES = 8


@dataclass(frozen=True)
class Arguments:
    slots: bytes
    """Each parameter's value, padded to SLOT_BYTES."""
    tensors: Mapping[str, torch.Tensor]
    """What the pointers among them point to, by parameter."""


@dataclass(frozen=True)
class KernelEntry:
    types: Sequence[Type]
    launch: Callable[[Shape, Arguments], None]


@dataclass(frozen=True)
class HostEntry:
    types: Sequence[Type]
    call: Callable[[Arguments], None]


@dataclass(frozen=True)
class Loaded:
    kernels: Mapping[str, KernelEntry]
    host_function: HostEntry | None


class Recorder(Protocol):
    """It is told of launches, which are then not run."""

    @property
    def gpu(self) -> Architecture: ...

    def compiling(self) -> AbstractContextManager[Any]: ...

    def loaded(self, name: str, binary: Binary) -> None: ...

    def launched(self, binary: Binary, shape: Shape, allowed_shared: int | None) -> None:
        """`allowed_shared` limits dynamic shared memory, where it is for the host code to raise that limit."""

    def skipped(self, library: str) -> None:
        """The host code has called a library that may launch kernels."""


class Backend(Protocol):
    def load(self, program: Program, kernels: Sequence[str], host_function: str | None) -> Loaded:
        """Build a program that has no torch in it. A kernel's name may have template arguments."""

    def load_extension(self, program: Program, function: str, argument_names: Sequence[str]) -> Callable[..., Any]:
        """Build a torch extension, and return one function of its module."""

    def stream(self) -> int:
        """The value for a `cudaStream_t` parameter."""
