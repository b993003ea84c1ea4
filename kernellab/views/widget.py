"""A result with tabs and pickers, shown while the notebook's kernel is running. A tab is drawn when it is opened."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets  # type: ignore[import-untyped]

from . import overview, per_kernel, ranking, results, roofline, why
from .blocks import Block, Line, Tone, Words, printable, render_html
from .grid import Entry, Grid

if TYPE_CHECKING:
    from ..run.results import Results

WAITING = Line(
    Words("Waiting for the notebook's kernel.", Tone.UNSURE),
    Words("If it has been shut down, save and reload the page to see the whole result."),
)


class Controls:
    """The base of every widget here: it makes the parts, and closes them all at the end."""

    root: Any

    def __init__(self) -> None:
        self._made = list[Any]()
        self._is_adjusting = False
        self._marks: dict[Any, list[str]] = {}

    def close(self) -> None:
        for widget in self._made:
            for part in (widget, getattr(widget, "layout", None), getattr(widget, "style", None)):
                if part is not None:
                    part.close()

    def _make(self, kind: Any, **traits: Any) -> Any:
        self._made.append(kind(**traits))
        return self._made[-1]

    def _html(self, blocks: Sequence[Block] = ()) -> Any:
        return self._make(ipywidgets.HTML, value=render_html(blocks), layout={"margin": "0"})

    def _box(self, children: Sequence[Any], is_row: bool = False) -> Any:
        layout = {"flex_flow": "row wrap", "margin": "6px 0"} if is_row else {}
        return self._make(ipywidgets.HBox if is_row else ipywidgets.VBox, children=children, layout=layout)

    def _picker(self, name: str, on_change: Callable[[], None], width: str = "auto", kind: Any = None) -> Any:
        layout = {"width": width, "max_width": "100%", "margin": "2px 16px 2px 0", "align_self": "flex-start"}
        picker = self._make(
            kind or ipywidgets.Dropdown, description=name, layout=layout, style={"description_width": "initial"}
        )
        picker.observe(lambda _: None if self._is_adjusting else on_change(), "value")
        return picker.add_class(f"kl-{name}")

    def _echo(self, text_box: Any) -> Any:
        """A hidden box to put beside it. CSS cannot read typed text, so the browser copies that to an attribute."""
        echo = self._make(ipywidgets.Text, placeholder=text_box.value, layout={"display": "none"})
        self._made.append(ipywidgets.jsdlink((text_box, "value"), (echo, "placeholder")))
        return echo.add_class(f"kl-{text_box.description}-echo")

    def _fill(self, panel: Any, blocks: Iterable[Block], *pickers: Any) -> None:
        """CSS hides the blocks as soon as one of `pickers` changes, so that a busy kernel leaves nothing stale."""
        rules = ""
        for picker in pickers:
            moved = f".kl-live:has({_when_moved(picker)})"
            rules += f"{moved} .{_mark(picker)}{{display:none}}"
            rules += f"{moved} .{_mark(picker)}+.kl-waiting{{display:block!important}}"
        panel.value = (
            f'<style>{rules}</style><div class="{" ".join(map(_mark, pickers))}">{render_html(blocks)}</div>'
            f'<div class="kl-waiting" style="display:none">{render_html([WAITING])}</div>'
        )

    def _hide_with(self, widget: Any, *pickers: Any) -> None:
        """Hide it whenever the browser hides what was just filled in for `pickers`."""
        for stale in self._marks.get(widget, ()):
            widget.remove_class(stale)
        self._marks[widget] = list(map(_mark, pickers))
        for mark in self._marks[widget]:
            widget.add_class(mark)

    def _offer(self, picker: Any, names: dict[Any, str], value: Any) -> None:
        self._is_adjusting = True
        try:
            picker.options = [(printable(name), option) for option, name in names.items()]
            picker.value = value
        finally:
            self._is_adjusting = False


def _mark(picker: Any) -> str:
    state = picker.index if isinstance(picker, ipywidgets.Dropdown) else zlib.crc32(ascii(picker.value).encode())
    return f"kl-for-{picker.description}-{state}"


def _when_moved(picker: Any) -> str:
    """A CSS selector that matches once the picker no longer has its present value. A text box needs an `_echo`."""
    own = f".kl-{picker.description}"
    if isinstance(picker, ipywidgets.Checkbox):
        return f"{own} input:not(:checked)" if picker.value else f"{own} input:checked"
    if isinstance(picker, ipywidgets.Text):
        escaped = "".join(f"\\{ord(character):06x}" for character in picker.value)
        return f'{own}-echo input:not([placeholder="{escaped}"])'
    return f"{own} option:nth-child({picker.index + 1}):not(:checked)"


_TUNING_ROWS, _MAX_LINES, _MAX_CHARACTERS, _MAX_VERSIONS = 48, 2000, 20_000, 200
_ONE_KERNEL = results.Detail(rows=32, kernels=1)


class ResultsWidget(Controls):
    def __init__(self, grid: Grid, earlier: Sequence[Results]) -> None:
        super().__init__()
        self._grid = grid
        self._versions = functools.cache(lambda kernel: per_kernel.versions(grid, kernel, earlier))
        first = results.focus(grid.shortlisted())
        self._kernel = self._picker("Kernel", self._kernel_changed)
        self._workload = self._picker("Workload", self._draw)
        self._old, self._new = (self._picker(name, self._draw_tab, "180px") for name in ("From", "To"))
        self._beside = self._picker("Beside", self._draw_tab)
        self._diff, self._table = self._html(), self._html()
        self._version_pickers = self._box([self._old, self._new], is_row=True)

        self._pages: dict[str, Callable[[Entry], Iterator[Block]]] = {
            "Correctness": self._correctness,
            "Performance": self._performance,
            **({why.TITLE: self._why} if grid.has_reasons else {}),
            "History": self._history,
            **({results.CPU_TITLE: self._cpu_times} if grid.is_estimated else {}),
            roofline.TITLE: self._speed_of_light,
        }
        self._panels = {title: self._html([WAITING]) for title in self._pages}
        tabs = dict(self._panels)
        tabs["History"] = self._box([tabs["History"], self._version_pickers, self._diff])
        if grid.target and len(grid.by_kernel) > 1:
            tabs[why.TITLE] = self._box([self._beside, tabs[why.TITLE]])
        self._tabs = self._make(ipywidgets.Tab, children=list(tabs.values()), titles=list(tabs))
        opened = why.TITLE if grid.is_estimated and len(grid.by_workload) == 1 else "Performance"
        self._tabs.selected_index = 0 if per_kernel.needs_attention(first) else list(tabs).index(opened)
        self._tabs.observe(lambda _: self._draw_tab(), "selected_index")

        marks = {name: overview.kernel_verdict(grid, name).lead for name in grid.by_kernel}
        self._offer(
            self._kernel, {name: f"{lead.text[0]} {name}" for name, lead in marks.items() if lead}, first.kernel
        )
        self._offer(self._beside, {"": "no other kernel"} | {name: name for name in grid.by_kernel}, "")
        self._kernel_changed(first.label)
        pickers = self._box([self._kernel, self._workload], is_row=True)
        self.root = self._box([*self._top(), pickers, self._tabs, self._html([overview.conditions(grid)])])

    def _top(self) -> list[Any]:
        grid = self._grid
        if grid.is_tuned:
            return [self._html(list(results.glance(grid, results.Detail(rows=_TUNING_ROWS))))]
        return [self._html([overview.headline(grid)]), self._table, self._html(list(overview.remarks(grid)))]

    def _kernel_changed(self, label: str | None = None) -> None:
        """The chosen workload is kept, unless the kernel is fine on it and needs attention on another."""
        own = {entry.label: entry for entry in self._grid.of_kernel(self._kernel.value)}
        entry, telling = (
            own.get(label or self._workload.value),
            per_kernel.most_telling(self._grid.by_kernel[self._kernel.value]),
        )
        if entry is None or (per_kernel.needs_attention(telling) and not per_kernel.needs_attention(entry)):
            entry = telling
        self._offer(self._workload, {name: f"{own[name].verdict.text[0]} {name}" for name in own}, entry.label)
        every = self._versions(self._kernel.value)
        self._version_pickers.layout.display = None if len(every) > 1 else "none"
        if len(every) > 1:
            for picker, version in zip((self._old, self._new), per_kernel.default_pair(every), strict=True):
                self._offer(picker, {known.number: known.name for known in every}, version.number)
        for follower in (self._workload, self._version_pickers):
            self._hide_with(follower, self._kernel)
        self._draw()

    def _draw(self) -> None:
        if not self._grid.is_tuned:
            # The workload on which a kernel fails may be a poor one to rank the others on.
            has_times = self._grid.by_workload[self._workload.value][self._kernel.value].timed
            label = self._workload.value if has_times else self._grid.largest
            self._table.value = render_html(ranking.ranking(self._grid, label))
        self._draw_tab()

    def _draw_tab(self) -> None:
        title = list(self._pages)[self._tabs.selected_index or 0]
        entry = self._grid.by_workload[self._workload.value][self._kernel.value]
        pickers = [self._kernel, self._workload, *([self._beside] if title == why.TITLE else [])]
        self._fill(self._panels[title], self._pages[title](entry), *pickers)

    def _correctness(self, entry: Entry) -> Iterator[Block]:
        yield from per_kernel.diagnosis(self._grid, entry, _MAX_CHARACTERS)
        if entry.is_only_sampled:
            entry = per_kernel.most_telling(self._grid.by_kernel[entry.kernel])
            yield from per_kernel.diagnosis(self._grid, entry, _MAX_CHARACTERS)
        yield from per_kernel.marked_source(self._grid, entry, _MAX_LINES)

    def _performance(self, entry: Entry) -> Iterator[Block]:
        return results.times(self._grid.shortlisted(entry.kernel), entry, _ONE_KERNEL)

    def _why(self, entry: Entry) -> Iterator[Block]:
        other = self._grid.by_workload[entry.label].get(self._beside.value)
        both = list(why.side_by_side({entry.kernel: entry, other.kernel: other})) if other and other != entry else []
        yield from both or why.explanation(entry)

    def _cpu_times(self, entry: Entry) -> Iterator[Block]:
        return results.cpu_times(self._grid.shortlisted(entry.kernel), entry, _ONE_KERNEL)

    def _speed_of_light(self, entry: Entry) -> Iterator[Block]:
        return results.speed_of_light(self._grid.shortlisted(entry.kernel), entry)

    def _history(self, entry: Entry) -> Iterator[Block]:
        every = self._versions(entry.kernel)
        if len(every) > 1:
            old, new = every[self._old.value - 1], every[self._new.value - 1]
            changes = per_kernel.changes(entry, old, new, _MAX_LINES)
            self._fill(self._diff, changes, self._kernel, self._workload, self._old, self._new)
        else:
            self._diff.value = ""
        return per_kernel.version_table(self._grid, entry, every, _MAX_VERSIONS)
