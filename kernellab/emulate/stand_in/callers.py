"""Who is answered by the stand-in. torch and kernellab go on seeing the machine as it is."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ... import compat
from ...cuda.backend import Observer

Patch = tuple[Any, str, Any]
"""An owner, the name of an attribute, and its new value."""

# transformers refuses to load a model if a new tensor is not on the default device. Helion traces on fake tensors,
# which tell the truth.
_KNOWING = ("torch.", "kernellab.", "transformers.", "helion.")


@dataclass
class State:
    depth: int = 0
    observer: Observer | None = None


state = State()


def is_user_calling(or_layer: bool = False) -> bool:
    """Whether the stand-in is on, and the function that asks was called by code that should see a GPU.

    torch's layers make and move their parameters as their user has told them to.
    """
    module = sys._getframe(2).f_globals.get("__name__") or ""
    is_users = module != "torch" and not module.startswith(_KNOWING)
    return bool(state.depth) and (is_users or (or_layer and module.startswith("torch.nn.modules.")))


def for_users(owner: Any, functions: Mapping[str, Callable[..., Any]], or_layers: bool = False) -> Iterator[Patch]:
    """Those that this torch lacks are left out."""
    for name, function in functions.items():
        if hasattr(owner, name):
            yield owner, name, _either(getattr(owner, name), function, or_layers)


def refused_without(owner: Any, name: str, *needed: Any) -> Iterator[Patch]:
    """If this torch lacks a private name that a function needs under the stand-in, calling the function says so."""
    if missing := [value for value in needed if not compat.exists(value)]:
        yield from for_users(owner, {name: missing[0]})


def _either(real: Callable[..., Any], made_up: Callable[..., Any], or_layers: bool) -> Callable[..., Any]:
    @functools.wraps(real)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (made_up if is_user_calling(or_layers) else real)(*args, **kwargs)

    return either
