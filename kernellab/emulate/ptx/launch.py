"""Loading a module of PTX, and launching its kernels on the engine."""

import ctypes
import functools
import math
import re
import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p
from dataclasses import dataclass

import numpy

from ...compat import parallel_address
from ...cuda.backend import Observer, Shape, Triple
from ...cuda.binary import Locate, demangled, origins, readable
from ...cuda.program import Program
from .. import gpu, streams
from ..footprints import Buffer
from . import syntax
from .code import HIDDEN, WINDOWS, Flags
from .encode import encode
from .lower import lower, round_up
from .report import Event, Memory, Report
from .table import engine

_GAP = 256
_REGION = struct.Struct("4Q")
_Reporter = ctypes.CFUNCTYPE(None, ctypes.POINTER(Event))


class _Kernel(ctypes.Structure):
    """This and the next are as in engine/machine.h."""

    _fields_ = (
        *((name, c_char_p) for name in ("code", "lists", "sites", "constants", "imports", "root_offsets")),
        ("numbers", c_int64 * 8),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.POINTER(_Kernel)),
        ("parameters", c_void_p),
        ("regions", c_char_p),
        ("numbers", c_int64 * 24),
        ("parallel", c_void_p),
        ("report", _Reporter),
    )


@dataclass(frozen=True)
class Launch:
    shape: Shape
    arguments: Sequence[bytes]
    """Each has at least the bytes of its parameter."""
    memory: Sequence[Memory]
    """All that the kernel may reach, besides its module's variables."""
    most_resident: int
    """How many of its blocks the GPU holds at once."""
    cluster: Triple | None = None
    is_cooperative: bool = False
    scratch: object = None
    """Memory that is only this launch's, and lives as long as it does."""
    stream: int | None = None
    """None is the current one."""


class Module:
    """PTX with the memory of its variables."""

    def __init__(self, ptx: str, locate: Locate, program: Program | None = None) -> None:
        """Without a `program`, it is a compiler's own work, whose idle lanes may compute anything."""
        self.syntax, self.program = syntax.Module(ptx), program
        self.origins = [(place, is_in_library or not program) for place, is_in_library in origins(ptx, locate)]
        variables = [each for each in self.syntax.variables.values() if each.space in ("global", "const")]
        size = sum(round_up(each.bytes, _GAP) + _GAP for each in variables) + _GAP
        self._storage = Buffer(numpy.zeros(size, numpy.uint8))
        self.addresses = {name: 16 * number for number, name in enumerate(self.syntax.functions, 1)}
        self.variables: dict[str, Memory] = {}
        address = round_up(self._storage.data_ptr(), _GAP)
        for variable in variables:
            self.addresses[variable.name] = address
            self.variables[variable.name] = Memory(_source_name(variable.name), address, address + variable.bytes)
            address += round_up(variable.bytes, _GAP) + _GAP
        for variable in (variable for variable in variables if variable.initial):
            size = syntax.bits_of(variable.type) // 8
            items = re.sub(r"[{}\s]|generic", "", variable.initial).split(",")
            data = b"".join((self._initial(item, variable.type) % 256**size).to_bytes(size, "little") for item in items)
            ctypes.memmove(self.addresses[variable.name], data, len(data))
        self.kernel = functools.cache(functools.partial(Kernel, self))

    def _initial(self, text: str, type_: str) -> int:
        if text.isdigit() and syntax.is_integer(type_):
            return int(text)
        if masked := re.fullmatch(r"(0x[0-9a-fA-F]+)\((.*)\)", text):  # one byte of an address
            return self._initial(masked[2], type_) >> (int(masked[1], 16).bit_length() - 8)
        if named := re.fullmatch(r"\(?([A-Za-z_$][\w$]*)\)?(.*)", text):
            return self.addresses.get(named[1], 0) + (syntax.literal(named[2] or "0") or 0)
        return syntax.literal(text, type_) or 0


def _source_name(symbol: str) -> str:
    return demangled(symbol).rpartition("::")[2]


class Kernel:
    def __init__(self, module: Module, symbol: str) -> None:
        self.module, self.function, self._name = module, module.syntax.functions[symbol], readable(symbol)
        self.lowered = lowered = lower(module.syntax, symbol, module.addresses, module.origins)
        encoded = encode(lowered)
        self.sites, self.statements, self.may_wait = encoded.sites, encoded.statements, encoded.may_wait
        self.has_products = any(statement and "mma" in statement.name for statement in self.statements)
        self.areas = [(area, _source_name(area.symbol)) for area in lowered.areas]
        self.roots = {module.variables[name]: root for name, root in lowered.roots.items() if name in module.variables}
        offsets = lowered.shared.root_offsets
        counts = len(encoded.sites), len(encoded.constants), len(encoded.imports) // 12, len(offsets)
        self.native = _Kernel(
            *(encoded.code, encoded.lists, encoded.packed_sites, encoded.constants, encoded.imports),
            struct.pack(f"{len(offsets)}i", *offsets),
            (encoded.entry, *counts, encoded.register_bytes, lowered.local_bytes, encoded.may_wait),
        )

    @property
    def has_atomics(self) -> bool:
        return any(Flags.READS | Flags.WRITES | Flags.MAY_BE_GLOBAL in site.flags for site in self.sites)

    @property
    def is_repeatable(self) -> bool:
        """Whether a second launch from the same memory does just what the first did, and shows nothing."""
        return not self.has_atomics and not any(
            "vprintf" in each.text for each in self.module.syntax.functions.values()
        )

    def launch(self, launch: Launch, observer: Observer) -> Report:
        """Raises the fault that it meets."""
        prepared = Prepared(self, launch)
        ranges = ((memory.begin, memory.end) for memory in prepared.memory if observer.is_checking)
        with streams.launch(self._name, ranges, launch.stream, self.may_wait) as marks:
            clusters = range(math.prod(prepared.clusters))
            report = prepared.run(clusters, observer.is_checking, observer.is_reversed, marks=marks)
        if report.events:
            report.conclude(observer)
        return report


class Prepared:
    """A launch, with its parameters and its regions of memory as the engine takes them."""

    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.kernel, self.launch, shape, lowered = kernel, launch, launch.shape, kernel.lowered
        stated, own_bytes = (
            launch.cluster or kernel.function.directive("reqnctapercluster"),
            lowered.shared.parameter_bytes,
        )
        self.cluster = stated or (1, 1, 1)
        self.clusters = [blocks // size for blocks, size in zip(shape.grid, self.cluster, strict=True)]
        self._parameters = ctypes.create_string_buffer(own_bytes + 8 * len(HIDDEN))
        for (offset, size), value in zip(lowered.parameters, launch.arguments, strict=True):
            self._parameters[offset : offset + size] = value[:size]  # type: ignore[call-overload]
        self._workspace = (c_int64 * 2)()  # cooperative groups keep the grid's barrier here
        address = ctypes.addressof(self._parameters)
        barrier = ctypes.addressof(self._workspace) if launch.is_cooperative else 0
        self._shared_bytes = lowered.dynamic_start + shape.shared
        hidden = [*shape.block, *shape.grid, *self.cluster, shape.shared, self._shared_bytes]
        hidden += [gpu.target().multiprocessors, *divmod(barrier, 2**32), -bool(stated) % 2**32, address]
        self._parameters[own_bytes:] = struct.pack(f"{len(HIDDEN)}Q", *hidden)  # type: ignore[call-overload]

        memory = [
            *launch.memory,
            *kernel.module.variables.values(),
            Memory("the parameters", address, address + own_bytes),
        ]
        memory += [Memory("the grid's barrier", barrier, barrier + ctypes.sizeof(self._workspace))] if barrier else []
        roots = [kernel.roots.get(each, 0) for each in memory] + [area.roots for area, _ in kernel.areas]
        for area, name in kernel.areas:
            begin = WINDOWS[area.space] + area.offset
            size = shape.shared if area.size is None else area.size
            memory.append(Memory(name, begin, begin + size, space="dynamic" if area.size is None else area.space))
        self.memory, self._regions = (
            memory,
            b"".join(
                _REGION.pack(m.begin, m.end, own, m.space == "host") for m, own in zip(memory, roots, strict=True)
            ),
        )

    def points_into(self, memory: Memory) -> bool:
        """Whether a parameter does."""
        words = memoryview(self._parameters.raw).cast("Q")
        return any(
            memory.begin <= word % 2**47 < memory.end or memory.begin <= word % 2**48 < memory.end for word in words
        )

    def run(
        self,
        clusters: range,
        checks: bool = True,
        is_reversed: bool = False,
        only_bounds: bool = False,
        profile: int = 0,
        is_replay: bool = False,
        spoiled: tuple[int, int] = (-1, 0),
        marks: int = 0,
    ) -> Report:
        events: list[Event] = []
        shape, resident = self.launch.shape, max(self.launch.most_resident // math.prod(self.cluster), 1)
        sizes = len(self.memory), *shape.grid, *shape.block, *self.cluster, self._shared_bytes, resident
        threads = 1 if is_replay else gpu.threads()  # so that its blocks keep their order
        modes = checks, is_reversed, not self.kernel.module.program, only_bounds, is_replay, *spoiled
        request = _Request(
            *(ctypes.pointer(self.kernel.native), ctypes.addressof(self._parameters), self._regions),
            (*sizes, *modes, threads, clusters.start, len(clusters), profile, marks),
            parallel_address(),
            _Reporter(lambda event: events.append(Event.from_buffer_copy(event.contents))),
        )
        engine().kernellab_launch(ctypes.byref(request))
        return Report(events, self.kernel.sites, self.memory, shape, self.kernel.module.program)
