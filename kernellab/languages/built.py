"""What a language hands back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Built:
    function: Callable[..., Any]
    """Takes the inputs in the definition's order, then the outputs if `takes_outputs`."""
    takes_outputs: bool
    names: Mapping[str, Any]
    """What the source defines."""
