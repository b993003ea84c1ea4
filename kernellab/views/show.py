"""Showing a result: the view of each type, and a cell's output with its widget and its metadata for reports.

IPython is imported only once there is a notebook.
"""

import ast
import contextvars
import functools
import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..lang.kernel import Kernel
from ..lang.source import all_sources, with_embedded
from ..locations import marker, users_parts
from ..run.results import EXPORTING, METADATA_KEY, Record, Results, Timing
from ..spec.definition import Definition
from ..spec.problem import Problem
from ..spec.settings import Recipe
from ..spec.solution import Solution
from ..worker.interrupts import deferred
from .blocks import Block, Line, Words, render_html, render_text
from .grid import Grid
from .problems import Catalog, catalog_page, kernel_page, problem_page
from .results import fitted_html, glance, results_page, timing_page

# The bytes that a result may add to a saved notebook, and how many of them its record and its plain text may take.
ROOM, _RECORD_ROOM, _TEXT_ROOM = 144_000, 40_000, 12_000
_REPORT_ROOM = 2_000_000


# How each type of result is shown.


@dataclass(frozen=True)
class View:
    """How one type of result is shown. Each function takes the result."""

    page: Callable[[Any], Iterable[Block]]
    html: Callable[[Any], str] | None = None
    """Given if a notebook shows more than `page`."""
    widget: Callable[[Any], Any] | None = None
    """Makes the widget that replaces the HTML while the notebook's kernel is running. It may return None."""
    kernels: Callable[[Any], Iterable[str]] = lambda _: ()
    """The names of the kernels that the result is about, so that a report can see when they have changed."""
    metadata: Callable[[Any], dict[str, Any]] = lambda _: {}
    """For a report's summary."""


VIEWS: dict[type, View] = {
    Results: View(results_page, lambda results: fitted_html(Grid(results), (), ROOM)),
    Timing: View(timing_page),
    Problem: View(problem_page),
    Catalog: View(catalog_page),
    Kernel: View(kernel_page),
}
"""A tool adds its own."""


def as_text(subject: object) -> str:
    return render_text(list(_view(subject).page(subject)))


def as_html(subject: object) -> str:
    view = _view(subject)
    return view.html(subject) if view.html else render_html(list(view.page(subject)))


def _view(subject: object) -> View:
    return next(VIEWS[kind] for kind in type(subject).__mro__ if kind in VIEWS)


# The output of a cell.


class Notebook(Protocol):
    """What a tool may know of a notebook."""

    shell: Any
    problems: dict[str, Problem]

    def choose(self, problem: Problem) -> Problem:
        """Make it the latest problem."""

    def find_kernel(self, name: str, namespace: Mapping[str, Any]) -> Kernel: ...


notebooks: list[Notebook] = []
"""The notebooks in this process that have loaded the extension."""
_shown_in_this_cell: list[object] = []
shown_results: list[Results] = []
"""The results that this notebook has shown, in order. A kernel's history is read from them."""


@deferred()
def display(subject: object) -> None:
    """A magic shows its result itself, assigned or not. It must not then show again as the cell's value."""
    if any(subject is shown for shown in _shown_in_this_cell):
        _shown_in_this_cell.clear()
    else:
        LiveOutput(can_redraw=False).show(subject)


def cell_finished(*_: Any) -> None:
    _shown_in_this_cell.clear()


class LiveOutput:
    """One output of a cell, redrawn as results come in. A terminal cannot redraw, and gets only the end."""

    def __init__(self, can_redraw: bool) -> None:
        self._can_redraw = can_redraw
        self._handle: Any = None
        self._throttle = Throttle()
        self._results = Results()

    def update(self, results: Results) -> None:
        self._results = results
        if self._can_redraw:  # the verdict need not wait for the plots
            self._throttle(lambda: self._draw_glance(results), at_once=len(results.traces) in (0, results.planned))

    def interim(self, words: str) -> None:
        self.progress(lambda: [*glance(Grid(self._results)), Line(None, Words(words))])

    def progress(self, draw: Callable[[], Sequence[Block]]) -> None:
        if self._can_redraw:
            self._throttle(lambda: self.redraw(draw()))

    def _draw_glance(self, results: Results) -> None:
        self._draw({"text/plain": _short_text(results), "text/html": render_html(glance(Grid(results)))})

    def redraw(self, blocks: Sequence[Block]) -> None:
        self._draw({"text/plain": render_text(blocks), "text/html": render_html(blocks)})

    def begin(self) -> None:
        self.update(Results())

    def finish(self, subject: object) -> None:
        self._throttle.cancel()
        self.show(subject)
        _shown_in_this_cell.append(subject)

    def show(self, subject: object) -> None:
        if isinstance(subject, Results) and any(trace.evaluation for trace in subject.traces):
            self._show_results(subject)
            return
        make_widget, page = _view(subject).widget, as_html(subject)
        widget = make_widget(subject) if make_widget and wants_widgets() else None
        self._draw_with(widget, as_text(subject), page, _for_reports(subject))

    def erase(self) -> None:
        self._throttle.cancel()
        if self._handle is not None:
            self._draw({"text/plain": ""})

    def _show_results(self, results: Results) -> None:
        if results not in shown_results:
            shown_results.append(results)
        grid, earlier = Grid(results), shown_results[: shown_results.index(results)]
        record, plain = Record.of(results), _short_text(results)
        is_exporting = bool(os.environ.get(EXPORTING))  # then no notebook is saved, and there is room for all
        packed = record.pack(None if is_exporting else _RECORD_ROOM)
        room = _REPORT_ROOM if is_exporting else ROOM - len(packed) - 2 * len(plain)
        page, metadata = fitted_html(grid, earlier, room), _for_reports(results, record=packed)
        widget = None
        if wants_widgets():
            from .widget import ResultsWidget  # ipywidgets takes a while to import

            widget = ResultsWidget(grid, earlier)
        self._draw_with(widget, plain, page, metadata)

    def _draw_with(self, widget: Any, plain: str, page: str, metadata: dict[str, Any] | None) -> None:
        self._draw({"text/plain": plain, "text/html": replaceable(page) if widget else page}, metadata)
        if widget:
            display_beside(widget)

    def _draw(self, bundle: dict[str, str], metadata: dict[str, Any] | None = None) -> None:
        from IPython import display as ipython

        if self._handle is None:
            self._handle = ipython.display(bundle, raw=True, metadata=metadata, display_id=self._can_redraw or None)
        else:
            self._handle.update(bundle, raw=True, metadata=metadata)


def _made_from(subject: object) -> dict[str, list[str]]:
    """The digests of the notebook's code that a result shows or judges."""
    from IPython import get_ipython

    shell, solutions, definition = get_ipython(), [], None
    if shell is None:
        return {}
    if isinstance(subject, Results) and (recipe := subject._recipe):
        solutions, definition = [*recipe.solutions, *filter(None, [recipe.baseline])], recipe.definition
    elif isinstance(subject, Problem):
        definition = subject.definition
    elif names := list(_view(subject).kernels(subject)):
        solutions = [kernel.solution for name in names if isinstance(kernel := shell.user_ns.get(name), Kernel)]
    else:
        return {}
    return code_digests(solutions, definition, shell.history_manager.input_hist_raw)


def _for_reports(subject: object, **ours: Any) -> dict[str, Any] | None:
    """An output's metadata."""
    ours |= _view(subject).metadata(subject)
    if origins := _made_from(subject):
        ours["made_from"] = origins
    if isinstance(subject, Results) and subject._recipe and (files := file_digests(subject._recipe, Path())):
        ours["files"] = files
    return {METADATA_KEY: ours} if ours else None


def _short_text(results: Results) -> str:
    whole = as_text(results)
    if len(whole.encode()) <= _TEXT_ROOM:
        return whole
    start = whole.encode()[: _TEXT_ROOM // 4].decode(errors="ignore").rpartition("\n")[0]
    return f"{start}\n[print() the result to see the rest]"


# Limiting how often an output is redrawn.

_LEAST_SECONDS, _CATCH_UP_SECONDS = 0.2, 1.0


class Throttle:
    def __init__(self) -> None:
        self._lock, self._next = threading.RLock(), 0.0
        self._timer: threading.Timer | None = None

    def __call__(self, draw: Callable[[], None], at_once: bool = False) -> None:
        """If the last drawing was too recent, this one is put off, and dropped if another comes first."""
        with self._lock:
            self.cancel()
            if at_once or time.monotonic() >= self._next:
                began = time.monotonic()
                draw()
                # Drawing competes with the timing for the cores, so the longer it takes the rarer it is done.
                self._next = began + max(_LEAST_SECONDS, 20 * (time.monotonic() - began))
            else:
                context = contextvars.copy_context()  # Jupyter finds the cell through it
                self._timer = threading.Timer(_CATCH_UP_SECONDS, context.run, [self._catch_up, draw])
                self._timer.daemon = True
                self._timer.start()

    def cancel(self) -> None:
        """Nothing that was put off is drawn after this."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    def _catch_up(self, draw: Callable[[], None]) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                draw()


# Putting a widget in the place of a static result, in JupyterLab and Notebook 7. One output that holds both would
# reopen as "model not found". So there are two outputs, and CSS shows the second only while it is a widget whose
# kernel lives. Where that CSS does not apply, the widget stays hidden.

_VIEW = "application/vnd.jupyter.widget-view+json"
_STATIC = ".jp-OutputArea-child:has(.kl-static)"
_LIVE = ".kl-live:not(.jupyter-widgets-disconnected)"
_CSS = (
    f"{_STATIC}:has(+ .jp-OutputArea-child {_LIVE}),"
    f"{_STATIC} + .jp-OutputArea-child:has(.lm-Panel.jp-OutputArea-output,.kl-gone):not(:has({_LIVE})){{display:none}}"
    f"{_STATIC} + .jp-OutputArea-child {_LIVE}{{display:flex!important}}"
    # Notebook 7 puts a long output into a small box that scrolls.
    "[data-notebook] .jp-mod-outputsScrolled .jp-Cell-outputArea:has(.kl-live){max-height:none!important}"
    ".kl-live .widget-html-content{width:100%;min-width:0}"
    ".kl-live .kl-page{color:var(--jp-content-font-color1)}"
    ".kl-live .widget-tab-contents{padding:8px 12px!important}"
    ".kl-live tbody tr:nth-child(even){background:rgba(128,128,128,.08)}"
)


class Live(Protocol):
    root: Any

    def close(self) -> None: ...


_widgets: dict[str, tuple[str, list[Live]]] = {}
"""By cell: the request that last ran it, and the widgets that it made."""


def wants_widgets() -> bool:
    """Only JupyterLab and Notebook 7 put this key into their requests."""
    return "deletedCells" in _request().get("metadata", {})


def replaceable(page: str) -> str:
    return f'<div class="kl-static"><style>{_CSS}</style>{page}</div>'


def display_beside(widget: Live) -> None:
    """Call this right after displaying the `replaceable` page."""
    from IPython.display import display

    request = _request()
    cell, run = request["metadata"].get("cellId", ""), request["header"]["msg_id"]
    if cell not in _widgets or _widgets[cell][0] != run:
        for replaced in _widgets.get(cell, ("", []))[1]:  # or every page load would fetch them all
            replaced.close()
        _widgets[cell] = run, []
    _widgets[cell][1].append(widget)
    widget.root.add_class("kl-live")
    widget.root.layout.display = "none"
    view = {"model_id": widget.root.model_id, "version_major": 2, "version_minor": 0}
    display({_VIEW: view, "text/html": '<span class="kl-gone"></span>', "text/plain": ""}, raw=True)


def _request() -> dict[str, Any]:
    from IPython import get_ipython

    return getattr(get_ipython(), "parent_header", None) or {}


# Which of a notebook's code an output was made from, so that a report can tell when that was edited or deleted.
# The output's metadata gets a short digest of each such piece of code: a cell, or one of its top-level statements.

_KERNEL_LINE = re.compile(r"""\s*%%kernel(?: +--\w+[ =]+(?:".*?"|'.*?'|\S+))* +["']?(?P<name>\w+)""")

_DIGEST_LENGTH = 6  # too short to say much about a secret in the text


@dataclass(frozen=True)
class _Piece:
    text: str
    binds: frozenset[str] = frozenset()
    alters: frozenset[str] = frozenset()
    """The variables in which it sets an entry or an attribute."""

    @property
    def digest(self) -> str:
        return hashlib.sha256("\n".join(code_lines(self.text)).encode(errors="replace")).hexdigest()[:_DIGEST_LENGTH]


def code_digests(
    solutions: Iterable[Solution], definition: Definition | None, ran: Sequence[str]
) -> dict[str, list[str]]:
    """The digests of the code behind each kernel and the reference. `ran` are the cells so far, oldest first."""
    pieces = [piece for cell in reversed(ran) for piece in reversed(_pieces(cell))]

    def digests_behind(source: str) -> set[str]:
        return {piece.digest for _, text in all_sources("", source) for piece in _behind(text, pieces)}

    found: dict[str, set[str]] = {}
    for solution in solutions:
        name = solution.tuning.kernel if solution.tuning else solution.name
        if name not in found:
            found[name] = digests_behind(solution.entry_file.content)
        if solution.tuning and (cell := next((p for p in pieces if kernel_named_by(p.text) == name), None)):
            found[name].add(cell.digest)  # tuning has rewritten its text
    if definition:
        found[f"the reference of {definition.name}"] = digests_behind(definition.reference)
    return {name: sorted(digests) for name, digests in found.items() if digests}


def file_digests(recipe: Recipe, folder: Path) -> dict[str, str]:
    """Of the modules and headers that a run took along, as they now are in `folder`."""
    solutions = [part for whole in filter(None, [*recipe.solutions, recipe.baseline]) for part in with_embedded(whole)]
    taken = [file for solution in solutions for file in solution.sources if file != solution.entry_file]
    paths, digests = {file.path for file in (*taken, *recipe.modules)}, {}
    for path in sorted(paths):
        with suppress(OSError):  # it may have come from elsewhere on Python's path
            digests[path] = hashlib.sha256((folder / path).read_bytes()).hexdigest()[:_DIGEST_LENGTH]
    return digests


def changed_since(origins: Mapping[str, Sequence[str]], cells: Iterable[str]) -> list[str]:
    """The names from `code_digests` whose code is no longer all in these cells."""
    present = {piece.digest for cell in cells for piece in _pieces(cell)}
    return [name for name, digests in origins.items() if not present.issuperset(digests)]


def kernel_named_by(cell: str) -> str | None:
    found = _KERNEL_LINE.match(cell)
    return found["name"] if found else None


def split_source(source: str) -> tuple[str, str]:
    """What kernellab wrote above a cell's text, and that text."""
    for origin, first, text in users_parts(source, ""):
        if origin and not origin.endswith("an earlier cell"):
            return source.partition(marker(origin, first))[0], text
    return "", source


def code_lines(text: str) -> list[str]:
    """Without blank lines, trailing spaces and `__future__` imports, which are moved when a cell is built."""
    return [line.rstrip() for line in text.strip().split("\n") if line.strip() and "from __future__" not in line]


def _behind(source: str, pieces: Sequence[_Piece]) -> Iterator[_Piece]:
    """The pieces that this source came from. In `pieces`, the latest comes first."""
    above, own = split_source(source)
    lines = [line.strip() for line in code_lines(own)]
    if lines and (home := next((p for p in pieces if all(line in p.text for line in lines)), None)):
        yield home
    for name in {name for statement in _pieces(above) for name in statement.binds}:
        if setter := next((piece for piece in pieces if name in piece.binds), None):
            yield setter
            yield next(piece for piece in pieces if name in piece.binds | piece.alters)


@functools.lru_cache(4096)
def _pieces(cell: str) -> list[_Piece]:
    """The cell, then its statements, if it is Python."""
    from IPython.core.inputtransformer2 import TransformerManager

    pieces = [_Piece(cell)]
    with suppress(SyntaxError, ValueError, RecursionError):
        python = "" if cell.lstrip().startswith("%%") else TransformerManager().transform_cell(cell)
        lines = python.split("\n")
        for node in ast.parse(python).body:
            first = min(line.lineno for line in [node, *getattr(node, "decorator_list", ())])
            pieces.append(_Piece("\n".join(lines[first - 1 : node.end_lineno]), *_targets(node)))
    return pieces


def _targets(statement: ast.stmt) -> tuple[frozenset[str], frozenset[str]]:
    binds, alters, nodes = set(), set(), list[ast.AST]([statement])
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                binds.add(name)
            case ast.Subscript(value=inner, ctx=ast.Store()) | ast.Attribute(value=inner, ctx=ast.Store()):
                alters |= {part.id for part in ast.walk(inner) if isinstance(part, ast.Name)}
            case ast.AST() if not isinstance(node, ast.comprehension):
                nodes += ast.iter_child_nodes(node)
    return frozenset(binds), frozenset(alters)
