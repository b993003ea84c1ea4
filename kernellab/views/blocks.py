"""The blocks that every page is made of, such as lines and tables, and how they are drawn as text and as HTML."""

from __future__ import annotations

import base64
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from html import escape

from ..errors import clipped
from ..run.intervals import is_vague
from ..spec.trace import Interval, Performance

# Numbers in words.


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.2g}"


def time_unit(milliseconds: float) -> tuple[str, float]:
    """The unit that suits this time, and how many of that unit make a millisecond."""
    units = (("ns", 1e6), ("µs", 1e3), ("ms", 1.0))
    return next(((name, scale) for name, scale in units if milliseconds * scale < 999.5), ("s", 1e-3))


def two_digits(value: float) -> str:
    """All that an estimate is worth."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def duration(milliseconds: float, is_rough: bool = False) -> str:
    unit, scale = time_unit(float(f"{milliseconds:.2g}") if is_rough else milliseconds)
    return f"{(two_digits if is_rough else three_digits)(milliseconds * scale)} {unit}"


def factor(value: float, is_rough: bool = False) -> str:
    return f"{(two_digits if is_rough else three_digits)(value)}×"


def percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.0995 else f"{100 * share:.2g}%" if share >= 1e-4 else "<0.01%"


def with_prefix(value: float) -> str:
    """As in "12.3 G", for a unit to follow."""
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5:
            return f"{value:.3g} {prefix}"
        value /= 1000
    return f"{value:,.3g} P"


def faster_or_slower(speedup: float, is_rough: bool = False) -> str:
    return f"{factor(max(speedup, 1 / max(speedup, 1e-12)), is_rough)} {'faster' if speedup >= 1 else 'slower'}"


def speedup_with_margin(timed: Performance) -> str:
    return f"{factor(timed.speedup_factor)} {margin(timed.speedup_factor, timed.speedup_interval)}".strip()


def tie_word(*times: Performance) -> str:
    """If all of these overlap their baselines: "tie", or "unclear" for very noisy times. Otherwise empty."""
    if not all(timed.is_tie for timed in times):
        return ""
    return "unclear" if any(is_vague(timed.speedup_interval) for timed in times) else "tie"


def margin(value: float, interval: Interval | None) -> str:
    """The longer side of the interval, as in "±2.5%"."""
    if interval is None or not value:
        return ""
    percent = 100 * max(value - interval[0], interval[1] - value) / value
    return "±100% or more" if percent >= 100 else f"±{percent:.{int(percent < 9.95)}f}%"


# The blocks that a page is made of.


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
    aside: str = ""
    """Follows in smaller type."""
    shade: float | None = None
    """From 0 to 1, for a cell of a heat map."""
    bar: float | None = None
    """From 0 to 1: the length of a bar before the text, in a table."""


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
    numbers_to: int | None = None
    """The first column after those, if text follows the numbers."""

    @property
    def numbers(self) -> range:
        return range(len(self.header))[self.numbers_from : self.numbers_to if self.numbers_from is not None else 0]


@dataclass(frozen=True)
class Listing:
    title: Words
    text: str
    is_open: bool = True


@dataclass(frozen=True)
class Progress:
    done: int
    total: int


@dataclass(frozen=True)
class Banner:
    """The line that answers the reader's question."""

    line: Line


@dataclass(frozen=True)
class Callout:
    title: Words
    text: str


@dataclass(frozen=True)
class Figure:
    title: str
    png: bytes
    width: int
    """In CSS pixels."""


@dataclass(frozen=True)
class Gallery:
    figures: Sequence[Figure]
    legend: Sequence[tuple[str, str, str]] = ()
    """Symbol, colour and name."""


@dataclass(frozen=True)
class Tile:
    words: Words
    colour: str
    hint: str


@dataclass(frozen=True)
class Tiling:
    title: Words
    rows: Sequence[Sequence[Tile]]


@dataclass(frozen=True)
class Tilings:
    """Rectangles side by side, each cut into coloured tiles."""

    tilings: Sequence[Tiling]


@dataclass(frozen=True)
class CodeLine:
    number: str
    pieces: Sequence[Words]
    tone: Tone = Tone.PLAIN
    remarks: Sequence[Words] = ()


@dataclass(frozen=True)
class Code:
    lines: Sequence[CodeLine]


@dataclass(frozen=True)
class Pair:
    """A line of source, and what it was compiled to. With a `summary`, the output is folded away behind that."""

    number: str
    source: Words
    output: Sequence[Words]
    summary: Words | None = None


@dataclass(frozen=True)
class SideBySide:
    pairs: Sequence[Pair]


@dataclass(frozen=True)
class Section:
    title: Words
    blocks: Sequence[Block]
    is_open: bool = False


Block = Line | Table | Listing | Progress | Banner | Callout | Gallery | Tilings | Code | SideBySide | Section


def note(text: str) -> Line:
    return Line(None, Words(text, Tone.QUIET))


def time_cell(milliseconds: float, interval: Interval | None) -> Words:
    return Words(duration(milliseconds), aside=margin(milliseconds, interval))


# Blocks as plain text. Only the simpler ones have such a form.

_SHADES, _BAR_LETTERS = " ░▒▓█", 12
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Without control characters, so that what a kernel prints cannot steer the terminal."""
    return _CONTROL.sub("", text)


def render_text(blocks: Iterable[Block]) -> str:
    parts: list[str] = []
    previous = None
    for block in blocks:
        if parts and not (isinstance(block, Line) and isinstance(previous, Line)):
            parts.append("")
        parts.append(_block_text(block))
        previous = block
    return printable("\n".join(parts))


def _cell_text(cell: Words) -> str:
    shade = "" if cell.shade is None else " " + _SHADES[round(cell.shade * (len(_SHADES) - 1))]
    bar = "" if cell.bar is None else f"{'█' * round(cell.bar * _BAR_LETTERS) or '▏':<{_BAR_LETTERS}} "
    return bar + f"{cell.text} {cell.aside}".strip(" ") + shade


def _block_text(block: Block) -> str:
    match block:
        case Line(lead, rest):
            return f"{lead.text if lead else ''} {rest.text}".strip()
        case Banner(line):
            return _block_text(line)
        case Listing(title, text):
            return f"{title.text}\n{textwrap.indent(text, '    ')}"
        case Tilings(tilings):
            drawn = (
                (tiling.title, (" | ".join(tile.words.text for tile in row) for row in tiling.rows))
                for tiling in tilings
            )
            return "\n".join(
                f"{title.text} {title.aside}" + "".join(f"\n    | {row} |" for row in rows) for title, rows in drawn
            )
        case Progress(done, total):
            return f"Running: {done} of {total} done" if total else "Starting a worker"
        case Table(header, rows):
            cells = [header, *([_cell_text(cell) for cell in row] for row in rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            cells.insert(1, ["-" * width for width in widths])
            sides = [">" if at in block.numbers else "<" for at in range(len(header))]
            lines = ("  ".join(f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True)) for row in cells)
            return "\n".join(line.rstrip() for line in lines)
    raise TypeError(f"a {type(block).__name__} has no form as text")


# A progress count on the terminal's last line. If stderr is not a terminal, nothing is written.


def show_count(done: int, planned: int, what: str = "done") -> None:
    show_line(f"{done} of {planned} {what}")


def show_line(text: str) -> None:
    erase_count()
    _write_to_terminal(clipped(text, shutil.get_terminal_size().columns - 1))


def erase_count() -> None:
    _write_to_terminal("\r\x1b[K")


def _write_to_terminal(text: str) -> None:
    if sys.stderr.isatty():
        print(text, end="", file=sys.stderr, flush=True)


# Blocks as HTML that survives in an untrusted notebook: tables, `<details>`, images and literal inline styles only.
# Text keeps the theme's colour, and all backgrounds are translucent, so one page serves light and dark themes.

# Blue and vermilion stay apart for colour-blind readers, and are legible on light and dark backgrounds.
COLOURS = {Tone.QUIET: "#7d7d7d", Tone.GOOD: "#1a85cc", Tone.BAD: "#d55e00", Tone.UNSURE: "#a67c00"}

_RULE = "1px solid rgba(128,128,128,0.3)"
_MONOSPACE = "font-family:monospace;font-size:12px;line-height:1.5"
_BAR_PIXELS, _CELL_BAR_PIXELS, _TILING_PIXELS = 240, 80, 144
_SHORT_CELL = 26
_DEEPEST_SHADE = 0.6


def render_html(blocks: Iterable[Block]) -> str:
    # The classes keep MathJax from reading a pair of dollar signs as a formula.
    return f'<div class="kl-page tex2jax_ignore mathjax_ignore" style="line-height:1.45">{html_fragment(blocks)}</div>'


def html_fragment(blocks: Iterable[Block]) -> str:
    return "".join(map(_block_html, blocks))


def _escaped(text: str) -> str:
    return escape(printable(text))


def _words(words: Words) -> str:
    text = _escaped(words.text)
    if words.tone in COLOURS:
        text = f'<span style="color:{COLOURS[words.tone]}">{text}</span>'
    if words.aside:
        text += f' <small style="color:{COLOURS[Tone.QUIET]}">{_escaped(words.aside)}</small>'
    return text


def _line(line: Line) -> str:
    return f"<b>{_words(line.lead)}</b> {_words(line.rest)}" if line.lead else _words(line.rest)


def _tint(tone: Tone, opacity: float = 0.1) -> str:
    return _translucent(COLOURS.get(tone, COLOURS[Tone.QUIET]), opacity)


def _translucent(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"background-color:rgba({red},{green},{blue},{round(opacity, 2)})"


def _box(tone: Tone, content: str, style: str = "") -> str:
    edge = f"border-left:3px solid {COLOURS.get(tone, COLOURS[Tone.QUIET])}"
    return f'<div style="margin:6px 0;padding:6px 10px;{edge};{_tint(tone)};{style}">{content}</div>'


def _preformatted(text: str) -> str:
    return f'<div style="{_MONOSPACE};white-space:pre-wrap;overflow-x:auto">{_escaped(text)}</div>'


def _details(title: str, content: str, is_open: bool) -> str:
    return (
        f'<details{" open" if is_open else ""} style="margin:6px 0"><summary style="cursor:pointer">{title}</summary>'
        f'<div style="margin:4px 0 4px 14px">{content}</div></details>'
    )


def _block_html(block: Block) -> str:
    match block:
        case Line(None, Words(_, Tone.QUIET)):
            return f'<div style="margin:2px 0;font-size:12px">{_line(block)}</div>'
        case Line():
            return f'<div style="margin:4px 0">{_line(block)}</div>'
        case Banner(line):
            return _box(line.lead.tone if line.lead else Tone.QUIET, _line(line), "font-size:15px")
        case Callout(title, text):
            return _box(title.tone, f"<b>{_words(title)}</b>{_preformatted(text)}")
        case Listing(title, text, is_open):
            return _details(_words(title), _preformatted(text), is_open)
        case Section(title, blocks, is_open):
            return _details(f"<b>{_words(title)}</b>", html_fragment(blocks), is_open)
        case Progress(done, total):
            return _box(Tone.QUIET, _progress(done, total), "font-size:15px")
        case Table():
            return _table(block)
        case Gallery():
            return _gallery(block)
        case Tilings(tilings):
            return f'<div style="margin:6px 0">{"".join(map(_tiling, tilings))}</div>'
        case SideBySide(pairs):
            style = f"margin:6px 0;border-bottom:{_RULE};{_MONOSPACE};white-space:pre-wrap"
            return f'<div class="kl-beside" style="{style}">{"".join(map(_pair, pairs))}</div>'
        case Code(lines):
            style = f"margin:6px 0;padding:4px 0;border:{_RULE};{_MONOSPACE};white-space:pre-wrap"
            width = max(len(line.number) for line in lines)
            return f'<div class="kl-code" style="{style}">{"".join(_code_line(line, width) for line in lines)}</div>'


def _progress(done: int, total: int) -> str:
    filled = _BAR_PIXELS * done // max(total, 1)
    return (
        f'<div style="display:inline-block;width:{_BAR_PIXELS}px;background-color:rgba(128,128,128,0.3)">'
        f'<div style="width:{filled}px;height:8px;background-color:{COLOURS[Tone.GOOD]}"></div></div> '
        f"{f'{done} of {total} done' if total else 'Starting a worker'}"
    )


def _table(table: Table) -> str:
    head = _row("th", list(map(Words, table.header)), table.numbers)
    body = "".join(_row("td", cells, table.numbers) for cells in table.rows)
    style = "margin:6px 0;border-collapse:collapse;font-size:13px;table-layout:auto"
    return (
        f'<div style="overflow-x:auto"><table style="{style}">'
        f'<thead style="border-bottom:{_RULE}">{head}</thead><tbody>{body}</tbody></table></div>'
    )


def _row(tag: str, cells: Sequence[Words], numbers: range) -> str:
    drawn = []
    for column, cell in enumerate(cells):
        side = "right" if column in numbers else "left"
        style = ";white-space:nowrap" if len(cell.text) <= _SHORT_CELL and tag == "td" else ""
        content = _words(cell)
        if cell.shade is not None:  # grey would be lost on the shade
            content = f"{_escaped(cell.text)} <small>{_escaped(cell.aside)}</small>"
            style += f";{_tint(Tone.GOOD, _DEEPEST_SHADE * cell.shade)}"
        elif style and cell.aside:  # in a table that would be too wide, the aside goes under the text
            style, content = "", '<span style="white-space:nowrap">' + content.replace(" <small", "</span> <small", 1)
        if cell.bar is not None:
            content = f"{_bar(cell.bar, cell.tone)} {content}"
        drawn.append(f'<{tag} style="text-align:{side};padding:3px 10px{style}">{content}</{tag}>')
    return f"<tr>{''.join(drawn)}</tr>"


def _bar(length: float, tone: Tone) -> str:
    colour = COLOURS[Tone.QUIET if tone == Tone.QUIET else Tone.GOOD]
    style = f"width:{max(round(length * _CELL_BAR_PIXELS), 1)}px;height:9px;background-color:{colour}"
    return f'<div style="display:inline-block;width:{_CELL_BAR_PIXELS}px"><div style="{style}"></div></div>'


def _gallery(gallery: Gallery) -> str:
    legend = "".join(
        f'<span style="margin-right:16px"><span style="color:{colour}">{symbol}</span> {_escaped(name)}</span> '
        for symbol, colour, name in gallery.legend
    )
    figures = "".join(
        '<div class="kl-figure" style="display:inline-block;vertical-align:top;margin:4px 8px 4px 0;'
        f'max-width:{figure.width}px"><div style="font-size:12px"><b>{_escaped(figure.title)}</b></div>'
        f'<img alt="{_escaped(figure.title)}" width="{figure.width}" style="margin:0;max-width:100%" '
        f'src="data:image/png;base64,{base64.b64encode(figure.png).decode()}"></div>'
        for figure in gallery.figures
    )
    return f'<div style="margin:6px 0"><div class="kl-legend">{legend}</div>{figures}</div>'


def _tiling(tiling: Tiling) -> str:
    width, height = max(_TILING_PIXELS // len(tiling.rows[0]), 28), max(_TILING_PIXELS * 2 // 3 // len(tiling.rows), 22)
    size = f"display:inline-block;width:{width}px;line-height:{height}px;margin:1px;text-align:center;overflow:hidden"
    rows = (
        "".join(
            f'<div title="{_escaped(tile.hint)}" style="{size};vertical-align:top;{_translucent(tile.colour, 0.25)}">'
            f"{_words(tile.words)}</div>"
            for tile in row
        )
        for row in tiling.rows
    )
    drawn = "".join(f'<div style="white-space:nowrap">{row}</div>' for row in rows)
    style = "display:inline-block;vertical-align:top;margin:4px 20px 4px 0;font-size:12px"
    return f'<div class="kl-tiling" style="{style}"><div><b>{_words(tiling.title)}</b></div>{drawn}</div>'


def _pair(pair: Pair) -> str:
    output = "\n".join(map(_words, pair.output))
    if pair.summary:
        summary = f'<summary style="cursor:pointer">{_words(pair.summary)}</summary>'
        output = f'<details class="kl-instructions">{summary}{output}</details>'
    cells = [(4, _words(Words(pair.number, Tone.QUIET))), (51, _words(pair.source)), (44, output)]
    drawn = "".join(
        f'<div style="display:inline-block;vertical-align:top;width:{width - 1}%;margin-right:1%">{content}</div>'
        for width, content in cells
    )
    return f'<div style="border-top:{_RULE}">{drawn}</div>'


def _code_line(line: CodeLine, width: int) -> str:
    drawn = _words(Words(f" {line.number:>{width}}  ", Tone.QUIET)) + "".join(map(_words, line.pieces))
    drawn += "".join(f"\n{' ' * (width + 3)}{_words(remark)}" for remark in line.remarks)
    return f"<div>{drawn}</div>" if line.tone == Tone.PLAIN else f'<div style="{_tint(line.tone)}">{drawn}</div>'
