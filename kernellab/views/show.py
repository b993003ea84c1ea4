"""Showing a result, in a notebook or anywhere else. IPython is imported only once there is a notebook."""

import time
from typing import Any

from ..languages.kernel import Kernel
from ..run.results import Results, Timing
from ..spec.problem import Problem
from . import html, text
from .blocks import Block
from .problems import Catalog, catalog_page, kernel_page, problem_page
from .results import results_page, timing_page

_PAGES: dict[type, Any] = {
    Results: results_page,
    Timing: timing_page,
    Problem: problem_page,
    Catalog: catalog_page,
    Kernel: kernel_page,
}
_REDRAW_SECONDS = 0.2

_shown_in_this_cell: list[object] = []


def as_text(subject: object) -> str:
    return text.render(_page(subject))


def as_html(subject: object) -> str:
    return html.render(_page(subject))


def display(subject: object) -> None:
    """A magic shows its result itself, assigned or not. It must not then show again as the cell's value."""
    from IPython import display as ipython

    if any(subject is shown for shown in _shown_in_this_cell):
        _shown_in_this_cell.clear()
    else:
        ipython.display(_bundle(subject), raw=True)


def cell_finished(*_: Any) -> None:
    _shown_in_this_cell.clear()


class LiveOutput:
    """One output of a cell, redrawn as results come in. A terminal cannot redraw, and gets only the end."""

    def __init__(self, can_redraw: bool) -> None:
        self._can_redraw = can_redraw
        self._handle: Any = None
        self._next_redraw = 0.0

    def update(self, subject: object) -> None:
        if self._can_redraw and (began := time.monotonic()) >= self._next_redraw:
            self._draw(_bundle(subject))
            # Drawing competes with the timing for the cores, so the longer it takes the rarer it is done.
            self._next_redraw = began + max(_REDRAW_SECONDS, 20 * (time.monotonic() - began))

    def begin(self) -> None:
        self.update(Results())
        self._next_redraw = 0.0

    def finish(self, subject: object) -> None:
        self._draw(_bundle(subject))
        _shown_in_this_cell.append(subject)

    def erase(self) -> None:
        if self._handle is not None:
            self._draw({"text/plain": ""})

    def _draw(self, bundle: dict[str, str]) -> None:
        from IPython import display as ipython

        if self._handle is None:
            self._handle = ipython.display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def _page(subject: object) -> list[Block]:
    return next(list(page(subject)) for kind, page in _PAGES.items() if isinstance(subject, kind))


def _bundle(subject: object) -> dict[str, str]:
    page = _page(subject)
    return {"text/plain": text.render(page), "text/html": html.render(page)}
