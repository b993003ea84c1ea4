"""The C text of one kernel, as it is being written."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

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
