"""The state that the parts of the lowering share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from .code import Code
from .elements import NotLowered
from .elementwise import KINDS
from .fusion import Fusion
from .ir import Block, Module, Op, Ref
from .values import Value

Handler = Callable[..., Value | Sequence[Value] | None]


class Site(TypedDict):
    """A place where a running kernel can fail."""

    action: str
    file: str
    line: int


class NotLoweredAt(Exception):
    def __init__(self, what: str, file: str, line: int) -> None:
        super().__init__(what)
        self.what, self.file, self.line = what, file, line


@dataclass
class Context:
    module: Module
    handlers: dict[str, Handler]
    code: Code = field(default_factory=Code)
    fusion: Fusion = field(default_factory=Fusion)
    values: dict[Ref, Value] = field(default_factory=dict)
    destinations: dict[Ref, str] = field(default_factory=dict)
    """Where a result will be wanted, so that it can be written there at once."""
    sites: list[Site] = field(default_factory=list)
    prefetches: list[str] = field(default_factory=list)
    """The body of `fetch_ahead`, which costly loops call so that memory is not idle while they compute."""
    written_roots: set[str] = field(default_factory=set)
    read_roots: set[str] = field(default_factory=set)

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
        try:
            handler = self.handlers.get("elementwise" if op.kind in KINDS else op.kind)
            if handler is None:
                raise NotLowered(f"the operation {op.name}")
            results = handler(self, op, *(self.values[operand] for operand in op.operands))
        except NotLowered as error:
            raise NotLoweredAt(str(error), *self.module.source_line(op)) from None
        self.values.update(zip(op.results, [results] if isinstance(results, Value) else results or (), strict=True))
