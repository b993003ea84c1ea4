"""Helion, which turns tiled PyTorch into Triton. It is an optional extra."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from ..errors import Unsupported
from ..spec.definition import Definition
from ..spec.solution import Solution
from .base import Built
from .python import Python

if TYPE_CHECKING:
    from ..device.base import Device


class Helion(Python):
    names = ("helion",)
    title = "Helion"
    must_launch = True
    imports = ("import helion", "import helion.language as hl")

    def recognises(self, source: str) -> bool:
        return bool(re.search(r"(?m)^\s*(@helion\.|import helion\b|from helion\b)", source))

    def build(self, solution: Solution, definition: Definition, device: Device) -> Built:
        # Its default is a search of minutes. A kernel's own `config` or `autotune_effort` comes before this.
        os.environ.setdefault("HELION_AUTOTUNE_EFFORT", "none")
        try:
            import helion  # noqa: F401
        except ModuleNotFoundError:
            raise Unsupported("Helion is not installed. To get it: pip install 'kernellab[helion]'") from None
        return super().build(solution, definition, device)
