"""The shape of a launch, and the shapes that a GPU refuses."""

import math
from dataclasses import dataclass

Triple = tuple[int, int, int]

MAX_GRID: Triple = (2**31 - 1, 65535, 65535)
MAX_BLOCK: Triple = (1024, 1024, 64)
MAX_THREADS = 1024
DEFAULT_SHARED = 48 * 1024
"""More than this has to be asked for."""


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
