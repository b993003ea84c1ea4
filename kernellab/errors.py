"""The errors kernellab raises, and helpers for their messages. A message says what went wrong, and what to try."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class KernelLabError(Exception):
    """The base of every error that kernellab raises on purpose."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through our frames."""
        return [f"{type(self).__name__}: {self}"]


class BadInput(KernelLabError, ValueError):
    """A file, cell or argument that cannot be used as it is."""


class MissingFile(BadInput, FileNotFoundError):
    """A path that leads nowhere."""


class NoSuchName(KernelLabError, AttributeError):
    """An attribute that a kernel's source does not define."""


class NoSuchRow(BadInput, IndexError):
    """A position beyond the end of a result."""


class CompileError(KernelLabError):
    """Source that does not build."""


class Unsupported(KernelLabError):
    """Code that may well be right, but that this machine cannot run."""


class KernelFault(KernelLabError, RuntimeError):
    """A running kernel broke a rule: it left its tensors, or an assertion failed."""


class SilentFault(KernelFault):
    """One that a GPU would let by, perhaps with the right result."""


class StrayWrite(KernelFault):
    """A write beside a tensor. It may have gone further, so the process cannot be trusted."""


class RewardHack(KernelLabError):
    """A kernel did something that would make its verdict or its time a lie."""


class WrongOutputs(KernelLabError, RuntimeError):
    """A kernel returned something other than the definition's outputs."""


def choices(wrong: str, known: Iterable[str], limit: int = 20) -> str:
    """The end of a message about an unknown name: the nearest known one, and what is on offer."""
    names = list(known)
    if not names:
        return "There are none."
    nearest = get_close_matches(wrong, [name for name in names if wrong in name] or names, n=1)
    guess = f"Did you mean {nearest[0]}? " if nearest else ""
    return f"{guess}Known: {first_few(names, limit)}."


def misplaced_magic(magic: str) -> str:
    return f"{magic} is a notebook command, and cannot be part of this source. It belongs in a cell of its own."


def quoted(value: object) -> str:
    """A wrong argument, for a message. What shows itself as a page, or on several lines, is named by its type."""
    kind = type(value)
    if hasattr(kind, "_repr_html_") or "\n" in (text := repr(value)):
        return f"{'an' if kind.__name__[0] in 'AEIOUaeiou' else 'a'} {kind.__name__}"
    return clipped(text, 60)


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def first_few(items: Sequence[str], limit: int, between: str = ", ") -> str:
    shown = between.join(items[:limit])
    return f"{shown} and {len(items) - limit} more" if len(items) > limit else shown


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"
