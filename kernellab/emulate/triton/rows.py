"""What can be known about a whole row of a tile without visiting its elements.

Nearly every row of pointers is `first + step * j`, and nearly every row of a mask is true on one span. Then a load
is a copy and its bounds check is two comparisons. Both facts may rest on guards, such as "no offset overflows 32
bits"; a row whose guards fail at run time is handled element by element.
"""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

from .code import Code, Index, row_axis, with_item
from .values import Buffer, Iota, Map, Uniform, Value, View, new_buffer

_T = TypeVar("_T")

CHUNK = 64
"""Rows are cut short in steps of this many elements, so that inner loops keep a constant length."""

_COSTLY = 12

# How each signed comparison reads as `sign * (left - right) + offset < 0`.
_BELOW_ZERO = {"slt": (1, 0), "sle": (1, -1), "sgt": (-1, 0), "sge": (-1, -1)}


def _remembered(method: Callable[["Row", Value, int, Index], _T]) -> Callable[["Row", Value, int, Index], _T]:
    """Recipes share their parts, so walking them as trees could take exponential time."""

    @functools.wraps(method)
    def lookup(row: "Row", value: Value, axis: int, index: Index) -> _T:
        key = (method, value, axis, index)
        if key not in row.answers:
            row.answers[key] = method(row, value, axis, index)
        return cast(_T, row.answers[key])

    return lookup


class Row:
    """Each method takes the axis that the row runs along, and the index of the row's first element."""

    def __init__(self, code: Code, length: int) -> None:
        self.code = code
        self.length = length
        self.guards: list[str] = []
        self.answers: dict[object, object] = {}

    @property
    def guard(self) -> str:
        return " && ".join(dict.fromkeys(self.guards)) or "1"

    @_remembered
    def step(self, value: Value, axis: int, index: Index) -> str | None:
        """The difference between neighbours, in the wrapping arithmetic of the value's type, if it is constant."""
        if axis not in value.varies:
            return "0"
        match value:
            case Iota():
                return "1"
            case View():
                return self.step(value.source, value.axes.index(axis), value.source_index(index))
            case Buffer(source=Value() as source):
                return self.step(source, axis, index)
            case Map() if value.element.ctype in ("i32", "i64"):
                step = self._step_of_map(value, axis, index)
                return step if step in (None, "0") else self.code.hoist(value.element.ctype, str(step))
        return None

    @_remembered
    def span(self, mask: Value, axis: int, index: Index) -> tuple[str, str] | None:
        """The start and end of where the mask is true, if that is all in one piece."""
        if axis not in mask.varies:
            return "0", self.code.hoist("int", f"{mask.at(self.code, index)} ? {self.length} : 0")
        match mask:
            case View():
                return self.span(mask.source, mask.axes.index(axis), mask.source_index(index))
            case Buffer(source=Value() as source):
                return self.span(source, axis, index)
            case Map(kind="andi", operands=(left, right)):
                one, other = self.span(left, axis, index), self.span(right, axis, index)
                if one and other:
                    start, end = f"MAX({one[0]}, {other[0]})", f"MIN({one[1]}, {other[1]})"
                    return self.code.hoist("int", start), self.code.hoist("int", end)
            case Map(kind=kind, operands=(left, right)) if kind in _BELOW_ZERO:
                steps = self._exact_step(left, axis, index), self._exact_step(right, axis, index)
                if all(steps):
                    sign, offset = _BELOW_ZERO[kind]
                    first = f"{sign} * ((i64){left.at(self.code, index)} - {right.at(self.code, index)}) + {offset}"
                    line = f"{first}, {sign} * ((i64){steps[0]} - {steps[1]}), {self.length}"
                    return self.code.hoist("int", f"negative_from({line})"), self.code.hoist(
                        "int", f"negative_until({line})"
                    )
        return None

    @_remembered
    def padding_from(self, value: Value, axis: int, index: Index) -> str | None:
        """A position from which on all elements are equal, as they are past the end of a masked load."""
        if axis not in value.varies:
            return "0"
        if isinstance(value, Buffer):
            return value.padding_from
        if isinstance(value, View):
            return self.padding_from(value.source, value.axes.index(axis), value.source_index(index))
        if value.element.name == "i1" and (span := self.span(value, axis, index)):
            return span[1]
        if isinstance(value, Map):
            starts = [self.padding_from(operand, axis, index) for operand in dict.fromkeys(value.operands)]
            latest = "0"
            for start in starts:
                if start is None:
                    return None
                latest = self.code.hoist("int", f"MAX({latest}, {start})")
            return latest
        return None

    def _step_of_map(self, value: Map, axis: int, index: Index) -> str | None:
        wrapping = f"({value.element.unsigned})"
        left, right = value.operands[0], value.operands[-1]
        if value.kind == "muli" and axis not in left.varies:
            left, right = right, left
        fixed = None if axis in right.varies else right.at(self.code, index)
        match value.kind:
            case "addi" | "subi":
                one, other = self.step(left, axis, index), self.step(right, axis, index)
                return one and other and f"{wrapping}{one} {'+' if value.kind == 'addi' else '-'} {other}"
            case "addptr" if value.element.pointee:
                base, offset = self.step(left, axis, index), self._exact_step(right, axis, index)
                return base and offset and f"{base} + {wrapping}(i64){offset} * {value.element.pointee.bytes}"
            case "muli" | "shli" if fixed:
                step = self.step(left, axis, index)
                return step and value.template.format(step, fixed)
            case "remsi" | "divsi" if fixed and (step := self._exact_step(left, axis, index)):
                self._require(f"same_quotient({left.at(self.code, index)}, {step}, {self.length}, {fixed})")
                return step if value.kind == "remsi" else "0"
            case "extsi":
                return self._exact_step(left, axis, index)
            case "trunci" | "bitcast":
                return self.step(left, axis, index)
        return None

    def _exact_step(self, value: Value, axis: int, index: Index) -> str | None:
        """A step that also holds without wrapping, as widening and comparing need."""
        step = self.step(value, axis, index) if value.element.name in ("i32", "i64") else None
        if step not in (None, "0"):
            self._require(f"stays_{value.element.name}({value.at(self.code, index)}, {step}, {self.length})")
        return step

    def _require(self, condition: str) -> None:
        self.guards.append(self.code.hoist("int", condition))


def materialize(code: Code, value: Value, name: str | None = None) -> Buffer:
    """The value in a buffer of its arithmetic type: the one called `name`, if that is given."""
    if isinstance(value, Buffer) and not (value.packed and value.element.is_narrow) and name in (None, value.name):
        return value
    buffer = new_buffer(code, value.shape, value.element, name)
    buffer.root, buffer.source = value.root, value
    axis, origin = row_axis(value.shape), ("0",) * len(value.shape)
    if not isinstance(value, Uniform) and value.count == value.shape[axis] > CHUNK:
        buffer.padding_from = _padding_of_row(code, value, axis, origin)
    if buffer.padding_from is None:
        with code.each(value.shape, independent=True) as index:
            code.line(f"{buffer.place(index)} = {value.at(code, index)};")
        return buffer
    # A row padded to a power of two can be half padding. One chunk of that is worked out, and the rest copied.
    with code.block():
        end = code.let("int", f"MIN(({buffer.padding_from} / {CHUNK} + 1) * {CHUNK}, {value.count})")
        with code.loop(end, step=CHUNK) as start:
            if value.cost >= _COSTLY:
                code.line(f"fetch_ahead(S, {start});")
            with code.loop(CHUNK, independent=True) as lane:
                index = with_item(origin, axis, f"({start} + {lane})")
                code.line(f"{buffer.place(index)} = {value.at(code, index)};")
        last = code.let(value.element.ctype, f"{buffer.name}[{end} - 1]")
        with code.loop(value.count, start=end, step=CHUNK) as start, code.loop(CHUNK, independent=True) as lane:
            code.line(f"{buffer.name}[{start} + {lane}] = {last};")
    return buffer


def _padding_of_row(code: Code, value: Value, axis: int, origin: Index) -> str | None:
    position = code.variable("int")
    with code.block():
        row = Row(code, value.count)
        start = row.padding_from(value, axis, origin)
        code.line(f"{position} = {row.guard} ? {start or 0} : {value.count};")
    return start and position
