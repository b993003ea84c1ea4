"""A compiled kernel, and what `ptxas -v` says that it uses."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...errors import Unsupported
from ...locations import Location

Locate = Callable[[str, int], Location | None]
"""From a file and a line as the compiler names them to the user's own. None in a library."""


@dataclass(frozen=True)
class Usage:
    registers: int
    spill_stores: int
    spill_loads: int
    stack: int
    static_shared: int
    barriers: int


@dataclass(frozen=True)
class Binary:
    name: str
    symbol: str
    ptx: str
    """With the cubin and the log, of a module that may hold other kernels too."""
    cubin: bytes
    log: str
    locate: Locate
    extras: dict[str, Any] = field(default_factory=dict)
    """Fields of its entry that only its language knows."""

    @cached_property
    def usage(self) -> Usage:
        parts = self.log.split("Compiling entry function ")
        own = next((part for part in parts if part.startswith(f"'{self.symbol}'")), "")
        used = re.search(r"Used \d+ registers.*", own)
        if not used:
            raise Unsupported(f"ptxas did not report on {self.name}. It said:\n{self.log[-1000:]}")
        return Usage(
            registers=_sum("registers", used[0]),
            spill_stores=_sum("bytes spill stores", own),  # with those of the functions that it calls
            spill_loads=_sum("bytes spill loads", own),
            stack=_sum("bytes cumulative stack size", used[0]) or _sum("bytes stack frame", own),
            static_shared=_sum("bytes smem", used[0]),
            barriers=_sum("barriers", used[0]),
        )


def _sum(what: str, text: str) -> int:
    return sum(map(int, re.findall(rf"(\d+) {what}", text)))
