"""A function while it is being lowered: its values, the engine's instructions on them, and the names in scope."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntFlag
from typing import TypeAlias

from ...cuda.gpus import WARP
from ...locations import Location
from .syntax import Lacking, Statement, bits_of, literal, split
from .table import Entry, Kind, entry_for

# As in engine/machine.h.
WINDOWS = {"shared": 1 << 62, "local": 1 << 61}
REGISTER_BYTES = 4 * WARP
SPECIALS = ("%tid.x", "%tid.y", "%tid.z", "thread", "%ctaid.x", "%ctaid.y", "%ctaid.z")

HIDDEN = [f"%{name}.{axis}" for name in ("ntid", "nctaid", "cluster_nctaid") for axis in "xyz"]
HIDDEN += [
    "%dynamic_smem_size",
    "%total_smem_size",
    "%nsmid",
    "%envreg1",
    "%envreg2",
    "%is_explicit_cluster",
    "address",
]
"""Each launch puts these after the kernel's own parameters, in eight bytes each. The last says where they all are."""

ALL_LANES = 2**WARP - 1
_LANES: dict[str, Callable[[int], int]] = {
    "%laneid": lambda lane: lane,
    "%lanemask_eq": lambda lane: 1 << lane,
    "%lanemask_lt": lambda lane: (1 << lane) - 1,
    "%lanemask_le": lambda lane: (2 << lane) - 1,
    "%lanemask_ge": lambda lane: -1 << lane,
    "%lanemask_gt": lambda lane: -2 << lane,
    "WARP_SZ": lambda _: WARP,
    "%nwarpid": lambda _: 64,
    "%gridid": lambda _: 1,
}
_MOST_ROOTS = 63


class Flags(IntFlag):
    """SiteFlags in engine/machine.h."""

    NONE = 0
    READS = 1
    WRITES = 2
    STRONG = 4
    VOLATILE = 8
    ACQUIRES = 16
    RELEASES = 32
    ASYNC = 64
    UNCOUNTED = 128
    IN_LIBRARY = 256
    MAY_BE_SHARED = 512
    MAY_BE_GLOBAL = 1024
    CONSTANT = 2048
    BY_ROWS = 4096
    NEARBY = 8192


@dataclass(frozen=True)
class Site:
    """What the checker, and a report, know of an instruction."""

    place: Location | None = None
    flags: Flags = Flags.NONE
    action: str = ""
    size: int = 0
    roots: int = 0


@dataclass(eq=False, slots=True)
class Value:
    size: int
    """The bytes of a lane, 4 or 8, or 1 for a predicate."""
    bits: int = 0
    """As its register was declared. A temporary has none."""
    lanes: tuple[int, ...] | None = None
    imported: tuple[int, int] | None = None
    """The offset and size of the parameter that it holds."""
    roots: int = 0
    """A bit for each parameter or variable from whose address it is computed."""
    slot: int | None = None
    is_fixed: bool = False
    """Whether it stays the same while a thread runs."""


@dataclass(eq=False)
class Label:
    index: int = 0


@dataclass(eq=False, slots=True)
class Op:
    entry: Entry
    results: list[Value]
    operands: list[Value]
    sites: Sequence[tuple[Site, Value | None]]
    """Each with the address that it is about."""
    guard: Value | None = None
    is_negated: bool = False
    immediate: int | Label = 0
    mode: int = 0
    function: int = 0
    numbers: Sequence[int] | None = None
    """If it has these, they take the place of its results and operands, which go into a list."""
    statement: Statement | None = None


@dataclass(frozen=True)
class Symbol:
    """A variable in memory. Its space is "kernel" for a kernel's parameter, and "frame" on the stack of calls."""

    space: str
    address: int
    root: int = 0


@dataclass(frozen=True)
class Numbered:
    """The registers of a declaration such as `%r<9>`, which are made when they are first used."""

    make: Callable[[], "Named"]
    made: dict[str, "Named"] = field(default_factory=dict)


Named: TypeAlias = Value | tuple[Value, ...] | Symbol | Label | Numbered | list[str]
Operand: TypeAlias = Value | int


def size_of(type_: str) -> int:
    return 1 if type_ == "pred" else 8 if bits_of(type_) >= 64 else 4


@dataclass
class Shared:
    """What the functions of one kernel have in common."""

    parameter_bytes: int
    specials: dict[str, Value] = field(default_factory=dict)
    constants: dict[object, Value] = field(default_factory=dict)
    root_offsets: list[int] = field(default_factory=list)
    stack_pointer: Value = field(default_factory=lambda: Value(8, 64, slot=len(SPECIALS) * REGISTER_BYTES))

    def new_root(self, parameter_offset: int = -1) -> int:
        if len(self.root_offsets) == _MOST_ROOTS:
            return 0
        self.root_offsets.append(parameter_offset)
        return 1 << (len(self.root_offsets) - 1)

    def constant(self, size: int, value: int | tuple[int, ...], roots: int = 0) -> Value:
        if (key := (size, value, roots)) not in self.constants:
            lanes = (value,) * WARP if isinstance(value, int) else value
            self.constants[key] = Value(size, lanes=lanes, roots=roots, is_fixed=True)
        return self.constants[key]

    def parameter(self, offset: int, size: int) -> Value:
        if (key := (offset, size)) not in self.constants:
            roots = self.new_root(offset) if size == 8 and offset < self.parameter_bytes else 0
            self.constants[key] = Value(max(size, 4), imported=key, roots=roots, is_fixed=True)
        return self.constants[key]

    def hidden(self, name: str) -> Value:
        return self.parameter(self.parameter_bytes + 8 * HIDDEN.index(name), 8 if name == "address" else 4)


class Code:
    def __init__(self, shared: Shared, names: dict[str, Named]) -> None:
        self.shared, self.names = shared, ChainMap(names)
        self.ops: list[Op | Label] = []
        self.site = Site()
        self.guard: Value | None = None
        self.is_negated = False
        self.is_converged = False
        """Whether all lanes of the warp are known to be here."""

    # Instructions.

    def op(self, name: str, *operands: Operand, mode: int = 0) -> Value:
        """Arithmetic. It is done whatever the guard, as only an assignment of its result shows."""
        entry = entry_for(name)
        if len(operands) != len(entry.operand_sizes):
            raise Lacking
        values, result = list(map(self.sized, operands, entry.operand_sizes)), Value(entry.result_size)
        self.ops.append(Op(entry, [result], values, [(self.site, None)], mode=mode, function=entry.function))
        return result

    def emit(
        self, name: str, results: Sequence[Value] = (), operands: Sequence[Operand] = (), immediate: int | Label = 0
    ) -> Op:
        """Any other instruction, under the guard."""
        values = [self.sized(operand, 4) if isinstance(operand, int) else operand for operand in operands]
        op = Op(entry_for(name), list(results), values, [(self.site, None)], self.guard, self.is_negated, immediate)
        self.ops.append(op)
        self.is_converged = False
        return op

    def site_of(self, action: str, flags: Flags = Flags.NONE, size: int = 0) -> Site:
        return Site(self.site.place, self.site.flags | flags, action, size)

    def trap(self, action: str, value: Operand = 0) -> None:
        self.emit("trap", [], [self.sized(value, 8)]).sites = [(self.site_of(action), None)]

    def place(self, label: Label) -> None:
        self.ops.append(label)
        self.is_converged = False

    def together(self, name: str, members: Operand, *operands: Operand) -> tuple[Value, Value]:
        results = Value(4), Value(1)
        self.emit(name, results, [members, *(operands or [0])])
        return results

    @contextmanager
    def converged(self) -> Iterator[None]:
        """Around an instruction that needs the whole warp."""
        if not self.is_converged:
            self.together("bar.warp", ALL_LANES)
        yield
        self.is_converged = self.guard is None

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        before = self.guard, self.is_negated
        if self.guard:
            condition = self.op(
                "and.pred", condition, self.op("not.pred", self.guard) if self.is_negated else self.guard
            )
        self.guard, self.is_negated = condition, False
        yield
        self.guard, self.is_negated = before

    def sized(self, operand: Operand, size: int) -> Value:
        if isinstance(operand, int):
            return self.shared.constant(size, (ALL_LANES if operand else 0) if size == 1 else operand % 256**size)
        if operand.size != size:
            return self.op("cvt.u64.u32" if size == 8 else "cvt.u32.u64", operand)
        return operand

    def extended(self, value: Operand, type_: str, size: int = 4) -> Value:
        """An integer of that type, with its sign or zeros above it."""
        sign = "s" if type_[0] == "s" else "u"
        if bits_of(type_) < 32:
            value = self.op(f"cvt.u32.{sign}{bits_of(type_)}", value)
        value = self.sized(value, size_of(type_))
        return self.op(f"cvt.u64.{sign}32", value) if size > value.size else self.sized(value, size)

    def packed(self, parts: Sequence[Operand], bits: int, whole_bits: int) -> list[Operand]:
        """The first part is the lowest."""
        while bits < whole_bits:
            parts = [self.op(f"pack.u{bits}", low, high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
            bits *= 2
        return list(parts)

    def unpacked(self, wholes: Sequence[Operand], whole_bits: int, bits: int) -> Iterator[Operand]:
        for whole in wholes:
            yield whole
            for shift in range(bits, whole_bits, bits):
                yield self.op(f"shr.u{max(whole_bits, 32)}", whole, shift)

    # Operands.

    def find(self, name: str) -> Named | None:
        stem = name.rstrip("0123456789")
        for names in self.names.maps:
            if name in names and not isinstance(names[name], Numbered):
                return names[name]
            for end in range(len(name) - 1, len(stem) - 1, -1):
                if isinstance(numbered := names.get(name[:end] + "<"), Numbered):
                    if name not in numbered.made:
                        numbered.made[name] = numbered.make()
                    return numbered.made[name]
        vector, dot, element = name.rpartition(".")
        found = self.find(vector) if dot else None
        return found["xyzwrgba".index(element) % 4] if isinstance(found, tuple) else None

    def read(self, text: str, type_: str = "") -> Operand:
        """A register keeps its own size, which may be wider than the type."""
        if isinstance(found := self.find(text), Value):
            return found
        if isinstance(found, Symbol):
            return self.address_of(found, size_of(type_ or "u64"))
        if text[0] == "!":
            return self.op("not.pred", self.read(text[1:].strip()))
        if (number := literal(text, type_)) is not None:
            return number
        if sum_ := re.fullmatch(r"([\w$%]+)\s*([+-].*)", text):
            return self.op(f"add.u{8 * size_of(type_ or 'u64')}", self.read(sum_[1], type_), self.read(sum_[2]))
        return self.special(text)

    def read_as(self, text: str, type_: str) -> Value:
        return self.sized(self.read(text, type_), size_of(type_))

    def elements(self, text: str) -> list[str]:
        if text[0] in "{(":
            return split(text[1:-1])
        found = self.find(text)
        if isinstance(found, tuple):
            self.names |= {f"{text}#{at}": value for at, value in enumerate(found)}
            return [f"{text}#{at}" for at in range(len(found))]
        return [text]

    def read_all(self, text: str, type_: str) -> list[Value]:
        return [self.read_as(element, type_) for element in self.elements(text)]

    def register(self, text: str) -> Value:
        if not isinstance(found := self.find(text), Value):
            raise Lacking
        return found

    def assign(self, target: str | Value, value: Operand, type_: str = "u32") -> None:
        """A register that is wider than the type gets the value extended."""
        if target == "_":
            return
        register = self.register(target) if isinstance(target, str) else target
        if register.size == 8 and bits_of(type_) < 64 and not (isinstance(value, Value) and value.size == 8):
            value = self.op("cvt.u64.s32" if type_[0] == "s" else "cvt.u64.u32", value)
        value, last = self.sized(value, register.size), self.ops[-1] if self.ops else None
        is_new = isinstance(last, Op) and value in last.results and not value.bits
        if is_new and isinstance(last, Op) and (last.entry.result_size or last.guard == self.guard):
            last.results[last.results.index(value)] = register
        else:
            self.op({1: "mov.pred", 4: "mov.u32", 8: "mov.u64"}[register.size], value)
            last = self.ops[-1]
            assert isinstance(last, Op)
            last.results[0] = register
        last.guard, last.is_negated = self.guard, self.is_negated

    def address_of(self, symbol: Symbol, size: int = 8) -> Value:
        """In its own space."""
        if symbol.space in ("kernel", "frame"):
            base = self.shared.hidden("address") if symbol.space == "kernel" else self.shared.stack_pointer
            return self.sized(self.op("add.u64", base, symbol.address), size)
        return self.shared.constant(size, symbol.address % 256**size, symbol.root)

    def special(self, name: str) -> Operand:
        specials, (stem, _, axis) = self.shared.specials, name.partition(".")
        if name in SPECIALS:
            return specials.setdefault(name, Value(4, slot=SPECIALS.index(name) * REGISTER_BYTES, is_fixed=True))
        if name in HIDDEN:
            return self.shared.hidden(name)
        if name in _LANES:
            return self.shared.constant(4, tuple(_LANES[name](lane) % 2**32 for lane in range(WARP)))
        if stem in ("%clusterid", "%nclusterid", "%cluster_ctaid"):
            blocks = self.special(f"%nctaid.{axis}" if stem == "%nclusterid" else f"%ctaid.{axis}")
            return self.op(
                "rem.s32" if stem == "%cluster_ctaid" else "div.s32", blocks, self.special(f"%cluster_nctaid.{axis}")
            )
        if name in ("%cluster_ctarank", "%cluster_nctarank"):
            rank: Operand = int(name == "%cluster_nctarank")
            for axis in "zyx":
                own = self.special(f"%cluster_ctaid.{axis}") if name == "%cluster_ctarank" else 0
                rank = self.op("mad.lo.u32", rank, self.special(f"%cluster_nctaid.{axis}"), own)
            return rank
        if name == "%warpid":
            return self.op("shr.u32", self.special("thread"), 5)
        if name == "%smid":
            return self.op("rem.s32", self.special("%ctaid.x"), self.special("%nsmid"))
        if name.startswith(("%clock", "%globaltimer")):
            self.emit("clock", [time := Value(8)])
            return self.op("shr.u64", time, 32) if name.endswith("_hi") else time
        if name.startswith(("%envreg", "%pm")):
            return 0
        raise Lacking("a tile of over 32 threads" if "reserved_smem" in name else f"a read of {name}")


Rule: TypeAlias = Callable[[Code, Statement], None]
RULES: dict[str, Rule] = {}
"""How to lower each instruction, by the first word of its name."""


def lowers(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def is_plain(op: Op) -> bool:
    return op.guard is None and op.entry.kind <= Kind.MASKED
