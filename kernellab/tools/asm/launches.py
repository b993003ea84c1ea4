"""The launches that a dry run records, whether the target would refuse each, and the `Entry` that each becomes."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from ...cuda.backend import Shape
from ...cuda.binary import Binary, Place
from ...cuda.gpus import TENSOR_MEMORY_COLUMNS, Architecture
from ...errors import Unsupported
from .listings import Listing, Ptx, sass
from .result import Entry, Instruction, SourceLine, Tuning

_CONTEXT_LINES = 4


@contextmanager
def patched(owner: object, **replacements: object) -> Iterator[None]:
    """Replace some attributes for a while."""
    originals = {name: getattr(owner, name) for name in replacements}
    try:
        for name, value in replacements.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)


@dataclass
class Launch:
    binary: Binary
    shape: Shape
    allowed_shared: int | None = None
    """The limit on dynamic shared memory, where the user's host code is the one that has to raise it."""
    has_grid: bool = True
    tuning: Tuning | None = None
    count: int = 1

    def refusal(self, gpu: Architecture) -> str | None:
        """Why that GPU would not launch it."""
        if refusal := self.binary.usage.refusal(gpu, self.shape, self.binary.launch_bound):
            return refusal
        if self.allowed_shared is not None and self.shape.shared > self.allowed_shared:
            return (
                f"it asks for {self.shape.shared:,} bytes of dynamic shared memory, and may have "
                f"{self.allowed_shared:,}. Raise cudaFuncAttributeMaxDynamicSharedMemorySize with cudaFuncSetAttribute."
            )
        if (columns := self.binary.extras.get("tensor_memory_columns", 0)) > TENSOR_MEMORY_COLUMNS:
            return f"it needs {columns:,} columns of tensor memory, and there are {TENSOR_MEMORY_COLUMNS}."
        return None


class Launches:
    """Launches of one binary that differ only in their grid count as one."""

    def __init__(self, gpu: Architecture) -> None:
        self.gpu = gpu
        self.notes: list[str] = []
        self._distinct: dict[object, Launch] = {}

    def __len__(self) -> int:
        return len(self._distinct)

    def add(self, launch: Launch) -> None:
        binary, shape = launch.binary, launch.shape
        key = binary.symbol, binary.cubin, shape.block, shape.shared, launch.refusal(self.gpu)
        if (first := self._distinct.setdefault(key, launch)) is not launch:
            first.count += 1
            first.shape = max(first.shape, shape, key=lambda launched: math.prod(launched.grid))

    def entries(self) -> list[Entry]:
        return [_entry(launch, self.gpu) for launch in self._distinct.values()]


def _entry(launch: Launch, gpu: Architecture) -> Entry:
    binary, usage, notes = launch.binary, launch.binary.usage, []
    ptx = Ptx(binary)
    virtual, native = ptx.listing, None
    try:
        native = sass(binary, ptx)
    except Unsupported as reason:
        notes.append(f"There is no SASS, so the figures on instructions are from the PTX. {reason}")
    source = _source(binary, [place for _, place in virtual.lines + (native.lines if native else []) if place])
    numbers = {place: number for number, place in enumerate(source)}

    def linked(listing: Listing | None) -> list[Instruction]:
        return (
            [Instruction(text, numbers[place] if place else None) for text, place in listing.lines] if listing else []
        )

    return Entry(
        name=binary.name,
        arch=gpu.name,
        grid=launch.shape.grid if launch.has_grid else None,
        block=launch.shape.block,
        registers=usage.registers,
        spill_bytes=usage.spill_stores,
        spill_load_bytes=usage.spill_loads,
        local_bytes=usage.stack,
        shared_bytes=usage.static_shared + launch.shape.shared,
        barriers=usage.barriers,
        refusal=launch.refusal(gpu),
        ptx=virtual.text,
        sass=native.text if native else None,
        source=list(source.values()),
        ptx_lines=linked(virtual),
        sass_lines=linked(native),
        launches=launch.count,
        tuning=launch.tuning,
        notes=notes,
        **binary.extras,
    )


def _source(binary: Binary, places: list[Place]) -> dict[Place, SourceLine]:
    """The lines that have instructions, and the short stretches between them."""
    lines = {}
    for file in dict.fromkeys(file for file, _ in places):
        numbers = sorted({number for place_file, number in places if place_file == file})
        for number, following in zip(numbers, [*numbers[1:], math.inf], strict=True):
            for at in range(number, int(following) if following - number <= _CONTEXT_LINES + 1 else number + 1):
                if (found := binary.locate(file, at)) and (at == number or not found.text.startswith("# line ")):
                    lines[file, at] = SourceLine(found.origin, found.line, found.text)
    return lines


class CudaRecorder:
    """What the CPU's CUDA back end tells of its launches, in place of running them."""

    def __init__(self, launches: Launches, compiling: Callable[[], AbstractContextManager[Any]]) -> None:
        self._launches, self.compiling, self.gpu = launches, compiling, launches.gpu
        self.binaries: dict[str, Binary] = {}
        """The compiled kernels, by the names that they were loaded under."""

    def loaded(self, name: str, binary: Binary) -> None:
        self.binaries[name] = binary

    def launched(self, binary: Binary, shape: Shape, allowed_shared: int | None) -> None:
        self._launches.add(Launch(binary, shape, allowed_shared))

    def skipped(self, library: str) -> None:
        if (note := f"Kernels that are launched through {library} are not shown.") not in self._launches.notes:
            self._launches.notes.append(note)
