"""Pages as HTML that survives in an untrusted notebook: tables, `<details>` and literal inline styles only."""

from collections.abc import Iterable
from html import escape

from .blocks import Block, Line, Listing, Progress, Table, Tone, Words
from .text import printable

# Blue and vermilion stay apart for colour-blind readers, and are legible on light and dark backgrounds.
_STYLES = {
    Tone.QUIET: "color:#808080",
    Tone.GOOD: "color:#1a85cc",
    Tone.BAD: "color:#d55e00",
    Tone.UNSURE: "color:#a67c00",
}
_BAR_PIXELS = 200
_SHORT_CELL = 30


def render(blocks: Iterable[Block]) -> str:
    # The classes keep MathJax from reading a pair of dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_block, blocks))}</div>'


def _words(words: Words) -> str:
    text = escape(printable(words.text))
    return f'<span style="{_STYLES[words.tone]}">{text}</span>' if words.tone in _STYLES else text


def _block(block: Block) -> str:
    match block:
        case Line(lead, rest):
            return f'<div style="margin:2px 0">{f"<b>{_words(lead)}</b> " if lead else ""}{_words(rest)}</div>'
        case Listing(title, text, is_open):
            return (
                f'<details{" open" * is_open} style="margin:6px 0"><summary>{_words(title)}</summary>'
                f'<pre style="margin:4px 0 4px 16px;white-space:pre-wrap">{_words(Words(text))}</pre></details>'
            )
        case Progress(done, total):
            filled = _BAR_PIXELS * done // max(total, 1)
            return (
                '<div style="margin:6px 0">'
                f'<div style="display:inline-block;width:{_BAR_PIXELS}px;background-color:#c8c8c8">'
                f'<div style="width:{filled}px;height:8px;background-color:#1a85cc"></div></div> '
                f"{f'{done} of {total}' if total else 'Starting a worker'}</div>"
            )
        case Table(header, rows, numbers_from):
            head = _row("th", [Words(title) for title in header], numbers_from)
            body = "".join(_row("td", cells, numbers_from) for cells in rows)
            return f'<table style="margin:8px 0"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _row(tag: str, cells: list[Words], numbers_from: int | None) -> str:
    drawn = []
    for column, cell in enumerate(cells):
        side = "right" if numbers_from is not None and column >= numbers_from else "left"
        unbroken = ";white-space:nowrap" * (tag == "td" and len(cell.text) <= _SHORT_CELL)
        drawn.append(f'<{tag} style="text-align:{side}{unbroken}">{_words(cell)}</{tag}>')
    return f"<tr>{''.join(drawn)}</tr>"
