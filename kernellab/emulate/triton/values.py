"""Tensors during lowering. Most are recipes for one element, so that chains of operations fuse into one loop."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from .code import Code, Index, offset
from .elements import Element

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
