"""The state of the lowering: the C text so far, and tensors. Most are recipes for one element, so that loops fuse."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import IntFlag
from functools import cached_property
from typing import TypedDict, TypeVar

from .ir import Block, Element, Module, NotLowered, Op, Ref

Index = tuple[str, ...]
_T = TypeVar("_T")

# tl.sort works on tiles of 2 × 2 × 2 × …, and a compiler takes minutes over loops nested ten deep.
_DEEPEST_NEST = 4
_FIELD = re.compile(r"\(int\)\(\(u32\)(\w+) / (\d+) % (\d+)\)")


@dataclass
class _Scope:
    is_fence: bool
    lines: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    elements: dict[object, str] = field(default_factory=dict)


class Code:
    """Statements go where the writer stands. Pure expressions go to the outermost loop that they can, once each.

    A `block` is a fence that nothing is hoisted past, so that no read moves above the write it depends on.
    """

    def __init__(self) -> None:
        self.buffers: list[str] = []
        self._scopes = [_Scope(is_fence=True)]
        self._depths: dict[str, int] = {}
        self._numbers = itertools.count()

    def text(self) -> str:
        return "\n".join(f"    {line}" for line in self._scopes[0].lines)

    def name(self, prefix: str) -> str:
        name = f"{prefix}{next(self._numbers)}"
        self._depths[name] = len(self._scopes) - 1
        return name

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def let(self, ctype: str, expression: str) -> str:
        name = self.name("v")
        self.line(f"{ctype} const {name} = {expression};")
        return name

    def variable(self, ctype: str, initial: str = "0") -> str:
        name = self.name("v")
        self.line(f"{ctype} {name} = {initial};")
        return name

    def hoist(self, ctype: str, expression: str) -> str:
        used = (self._depths.get(name, 0) for name in re.findall(r"\bv\d+\b", expression))
        depth = max([self._fence_depth(), *used])
        scope, key = self._scopes[depth], f"{ctype} {expression}"
        if key not in scope.names:
            name = scope.names[key] = self.name("v")
            self._depths[name] = depth
            scope.lines.append(f"{ctype} const {name} = {expression};")
        return scope.names[key]

    @property
    def known_elements(self) -> dict[object, str]:
        """The tensor elements already worked out inside the current fence."""
        return self._scopes[self._fence_depth()].elements

    def buffer(self, ctype: str, count: int) -> str:
        """An array in the thread's scratch memory."""
        name = f"b{next(self._numbers)}"
        self.buffers.append(f"{ctype} {name}[{count}] ALIGNED;")
        return f"S->{name}"

    @contextmanager
    def block(self, header: str = "", is_fence: bool = True) -> Iterator[None]:
        self._scopes.append(_Scope(is_fence))
        yield
        body = self._scopes.pop().lines
        self._scopes[-1].lines += [f"{header} {{".lstrip(), *(f"    {line}" for line in body), "}"]

    @contextmanager
    def loop(self, end: int | str, start: int | str = 0, step: int = 1, independent: bool = False) -> Iterator[str]:
        """An `independent` loop's iterations share no memory, so it can be vectorised without asking."""
        if (start, end) == (0, 1):
            yield "0"
            return
        counter = self.name("v")
        self._depths[counter] += 1
        header = f"for (int {counter} = {start}; {counter} < {end}; {counter} += {step})"
        with self.block(f"INDEPENDENT {header}" if independent else header, is_fence=False):
            yield counter

    @contextmanager
    def each(self, shape: Sequence[int], independent: bool = False) -> Iterator[Index]:
        """Loop over every index of `shape`, inside a fence."""
        if sum(size > 1 for size in shape) > _DEEPEST_NEST:
            with self.block(), self.loop(math.prod(shape), independent=independent) as counter:
                yield tuple(_field(counter, math.prod(shape[at + 1 :]), size) for at, size in enumerate(shape))
            return
        with self.block(), ExitStack() as loops:
            innermost = row_axis(shape)
            yield tuple(
                loops.enter_context(self.loop(size, independent=independent and axis == innermost))
                for axis, size in enumerate(shape)
            )

    def _fence_depth(self) -> int:
        return max(depth for depth, scope in enumerate(self._scopes) if scope.is_fence)


def row_axis(shape: Sequence[int]) -> int:
    """The axis along which neighbouring elements lie: the last that is longer than 1."""
    return max((axis for axis, size in enumerate(shape) if size > 1), default=len(shape) - 1)


def offset(index: Index, shape: Sequence[int]) -> str:
    """In row-major order. Neighbouring parts of one counter are put together again, so that its loop vectorises."""
    parts: list[tuple[str, int]] = []
    for axis, position in enumerate(index):
        if position == "0":
            continue
        stride, low = math.prod(shape[axis + 1 :]), _FIELD.fullmatch(position)
        if low and parts and (high := _FIELD.fullmatch(parts[-1][0])) and high[1] == low[1]:
            unit, size = int(low[2]), int(low[3])
            if (int(high[2]), parts[-1][1]) == (unit * size, stride * size):
                parts.pop()
                position = _field(low[1], unit, size * int(high[3]))
        parts.append((position, stride))
    return " + ".join(position if stride == 1 else f"{position} * {stride}" for position, stride in parts) or "0"


def _field(counter: str, unit: int, size: int) -> str:
    return f"(int)((u32){counter} / {unit} % {size})" if size > 1 else "0"


def with_item(items: Sequence[_T], axis: int, item: _T) -> tuple[_T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def string_literal(text: str) -> str:
    """Users' text stays text: all but letters, digits and spaces is escaped."""
    return (
        '"'
        + "".join(chr(b) if b < 128 and (chr(b).isalnum() or b == 32) else f"\\{b:03o}" for b in text.encode())
        + '"'
    )


# Tensors. A recipe is worked out in the loop that reads it, so that a chain of operations becomes one loop.

UNKNOWN_ROOT = "-1"


@dataclass(eq=False, kw_only=True)
class Value:
    shape: tuple[int, ...]
    element: Element
    root: str = UNKNOWN_ROOT
    """For a pointer, a C expression for the number of the argument that it points into."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def varies(self) -> frozenset[int]:
        """The axes along which elements may differ."""
        return frozenset(axis for axis, size in enumerate(self.shape) if size > 1)

    @cached_property
    def divided(self) -> frozenset[int]:
        """The axes along which an integer was divided, as when a flat index is taken apart."""
        return frozenset()

    @cached_property
    def cost(self) -> int:
        """Roughly the instructions that one element takes."""
        return 0

    @cached_property
    def holds_data(self) -> bool:
        """False for what is made of ranges and scalars alone, as offsets and masks mostly are."""
        return self.element.is_float

    def at(self, code: Code, index: Index) -> str:
        """A C expression for one element."""
        known = code.known_elements
        if (self, index) not in known:
            known[self, index] = self._at(code, index)
        return known[self, index]

    def stored_at(self, code: Code, index: Index) -> str:
        """The same element as it is kept in memory."""
        return self.element.pack(self.at(code, index))

    def _at(self, code: Code, index: Index) -> str:
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class Uniform(Value):
    """A scalar, or a tensor that is one value throughout."""

    expression: str

    @cached_property
    def varies(self) -> frozenset[int]:
        return frozenset()

    def at(self, code: Code, index: Index) -> str:
        return self.expression


@dataclass(eq=False, kw_only=True)
class Iota(Value):
    start: int = 0

    def _at(self, code: Code, index: Index) -> str:
        return f"({index[0]} + {self.start})" if self.start else index[0]


@dataclass(eq=False, kw_only=True)
class Buffer(Value):
    """Elements in memory, in row-major order."""

    name: str
    packed: bool = False
    """Narrow floats as they were loaded, rather than as `float`."""
    source: Value | None = None
    """The recipe that filled it, which still tells how an offset or mask is built."""
    padding_from: str | None = None
    """For a single row: from this position on, all elements are equal."""

    @cached_property
    def holds_data(self) -> bool:
        return True

    def stored_at(self, code: Code, index: Index) -> str:
        return self.place(index) if self.packed else super().stored_at(code, index)

    def place(self, index: Index) -> str:
        return f"{self.name}[{offset(index, self.shape)}]"

    def _at(self, code: Code, index: Index) -> str:
        return code.hoist(
            self.element.ctype, self.element.unpack(self.place(index)) if self.packed else self.place(index)
        )


@dataclass(eq=False, kw_only=True)
class Map(Value):
    """An elementwise operation on operands of its own shape."""

    kind: str
    template: str
    operands: tuple[Value, ...]
    own_cost: int = 1

    @cached_property
    def varies(self) -> frozenset[int]:
        return frozenset().union(*(operand.varies for operand in self.operands))

    @cached_property
    def divided(self) -> frozenset[int]:
        if self.kind in ("divsi", "remsi"):
            return self.varies
        return frozenset().union(*(operand.divided for operand in self.operands))

    @cached_property
    def cost(self) -> int:
        return self.own_cost + sum(operand.cost for operand in set(self.operands))

    @cached_property
    def holds_data(self) -> bool:
        return self.element.is_float or any(operand.holds_data for operand in self.operands)

    def _at(self, code: Code, index: Index) -> str:
        return code.hoist(self.element.ctype, self.template.format(*(o.at(code, index) for o in self.operands)))


@dataclass(eq=False, kw_only=True)
class View(Value):
    """The same elements under other indices: a broadcast, a transpose, a new axis or a slice."""

    source: Value
    axes: tuple[int | str, ...]
    """For each axis of the source, the axis of the view that indexes it, or a fixed position as text."""

    @cached_property
    def varies(self) -> frozenset[int]:
        return self._own_axes(self.source.varies)

    @cached_property
    def divided(self) -> frozenset[int]:
        return self._own_axes(self.source.divided)

    @cached_property
    def cost(self) -> int:
        return self.source.cost

    @cached_property
    def holds_data(self) -> bool:
        return self.source.holds_data

    def _own_axes(self, of_source: frozenset[int]) -> frozenset[int]:
        return frozenset(axis for at, axis in enumerate(self.axes) if at in of_source and isinstance(axis, int))

    def stored_at(self, code: Code, index: Index) -> str:
        return self.source.stored_at(code, self.source_index(index))

    def source_index(self, index: Index) -> Index:
        return tuple(index[axis] if isinstance(axis, int) else axis for axis in self.axes)

    def _at(self, code: Code, index: Index) -> str:
        return self.source.at(code, self.source_index(index))


def view(source: Value, shape: tuple[int, ...], axes: list[int | str]) -> Value:
    if isinstance(source, Uniform):
        return Uniform(shape=shape, element=source.element, root=source.root, expression=source.expression)
    fixed = tuple("0" if size == 1 else axis for axis, size in zip(axes, source.shape, strict=True))
    return View(shape=shape, element=source.element, root=source.root, source=source, axes=fixed)


def scalar(code: Code, element: Element, expression: str, root: str = UNKNOWN_ROOT) -> Uniform:
    return Uniform(shape=(), element=element, root=root, expression=code.let(element.ctype, expression))


def expression_of(value: Value) -> str:
    assert isinstance(value, Uniform), "every scalar is lowered to a Uniform"
    return value.expression


def new_buffer(code: Code, shape: tuple[int, ...], element: Element, name: str | None = None) -> Buffer:
    return Buffer(shape=shape, element=element, name=name or code.buffer(element.ctype, math.prod(shape)))


# The state of one kernel's lowering, which each operation's handler is given.

Handler = Callable[..., Value | Sequence[Value] | None]


class Use(IntFlag):
    """As in program.h."""

    WRITES = 1
    UPDATES = 2
    SIGNALS = 4
    READS = 8
    PEEKS = 16
    IN_PLACE = 32
    SWAPS = 64


class Site(TypedDict):
    """A place where a running kernel can fail."""

    action: str
    file: str
    line: int


@dataclass
class Context:
    module: Module
    handlers: dict[str, Handler]
    should_keep: Callable[[Ref, Value], bool]
    """Whether a result goes into a buffer, and is not worked out again in each loop that reads it."""
    threads: int
    """Those of one program on a GPU. The C does not depend on them."""
    code: Code = field(default_factory=Code)
    values: dict[Ref, Value] = field(default_factory=dict)
    destinations: dict[Ref, str] = field(default_factory=dict)
    """Where a result will be wanted, so that it can be written there at once."""
    sites: list[Site] = field(default_factory=list)
    prefetches: list[str] = field(default_factory=list)
    """The body of `fetch_ahead`, which costly loops call so that memory is not idle while they compute."""
    uses: list[tuple[str, Use, int]] = field(default_factory=list)
    """For each access: its root, what it does, and the bytes of an element."""
    in_place: dict[str, set[Op]] = field(default_factory=dict)
    """By root, the loads and stores that pair up: on the same elements, by the same threads."""
    peeks_end: dict[str, int] = field(default_factory=dict)
    """By root, the first site that loads the result of atomics such as a maximum, after the peeks that spare them."""
    updating_loops: set[tuple[str, int]] = field(default_factory=set)
    """Each root with the outermost loops that have atomics on it."""
    may_wait: bool = False
    """Whether it has a loop in which it may wait for another program."""

    def site(self, op: Op, action: str) -> int:
        file, line = self.module.source_line(op)
        self.sites.append(Site(action=action, file=file, line=line))
        return len(self.sites) - 1

    def block(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        """Lower all but the block's terminator, and return that one's operands."""
        self.values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops[:-1]:
            self._operation(op)
        return [self.values[operand] for operand in block.ops[-1].operands]

    def _operation(self, op: Op) -> None:
        if op.kind not in self.handlers:
            raise NotLowered(f"the operation {op.name}")
        results = self.handlers[op.kind](self, op, *(self.values[operand] for operand in op.operands))
        self.values.update(zip(op.results, [results] if isinstance(results, Value) else results or (), strict=True))
