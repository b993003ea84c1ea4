"""Replacing an attribute for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(owner: object, **replacements: object) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in replacements}
    try:
        for name, value in replacements.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)
