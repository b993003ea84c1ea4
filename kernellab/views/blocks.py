"""The few things that a page is made of. Pages are built once, and `text` and `html` draw them."""

from dataclasses import dataclass
from enum import Enum


class Tone(Enum):
    PLAIN = "plain"
    QUIET = "quiet"
    GOOD = "good"
    BAD = "bad"
    UNSURE = "unsure"


@dataclass(frozen=True)
class Words:
    text: str
    tone: Tone = Tone.PLAIN


@dataclass(frozen=True)
class Line:
    lead: Words | None
    """Set in bold before the rest."""
    rest: Words = Words("")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Words]]
    numbers_from: int | None = None
    """The first of the columns that are aligned right."""


@dataclass(frozen=True)
class Listing:
    title: Words
    text: str
    is_open: bool = True


@dataclass(frozen=True)
class Progress:
    done: int
    total: int


Block = Line | Table | Listing | Progress


def note(text: str) -> Line:
    return Line(None, Words(text, Tone.QUIET))
