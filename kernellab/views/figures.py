"""Plots, as small PNGs. They are transparent, with grey lettering, so that they suit light and dark themes.

Titles and legends are left to the HTML around them. This module imports matplotlib, so others import it late.
"""

import functools
import io
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec

import matplotlib.style
import numpy
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure as Drawing
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from PIL import Image

from ..errors import plural
from ..spec.trace import Interval, Performance
from .blocks import COLOURS, Block, Figure, Gallery, Tone, duration, note, time_unit, with_prefix
from .grid import Entry, Grid, baseline_name
from .roofline import measured

_WIDTH, _SWEEP_WIDTH, _ROOFLINE_WIDTH, MAP_WIDTH = 260, 360, 420, 620


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    interval: Interval


@dataclass(frozen=True)
class Series:
    colour: str
    marker: str
    points: tuple[Point, ...]


@dataclass(frozen=True)
class Sweep:
    """The horizontal axis. With `labels`, an x is an index into them."""

    name: str
    labels: tuple[str, ...] = ()
    is_continuous: bool = True


# The plots of a result, with their titles and legends.

# After Okabe and Ito's palette for colour-blind readers. The markers tell the kernels apart without any colour.
_LOOKS = [
    ("#1a85cc", "o", "●"),
    ("#e09100", "s", "■"),
    ("#009e73", "^", "▲"),
    ("#cc79a7", "D", "◆"),
    ("#d55e00", "v", "▼"),
    ("#56b4e9", "P", "✚"),
    ("#8f6bd6", "*", "★"),
    ("#8c9e2c", "<", "◀"),
    ("#b0703c", ">", "▶"),
    ("#2ab5b0", "p", "⬟"),
]
_BASELINE_LOOK = COLOURS[Tone.QUIET], "X", "✖"
_MAX_LABELS, _MAX_LETTERS = 5, 44


def sweep_plots(grid: Grid, first: str) -> Iterator[Block]:
    """Time, throughput and speed-up across the workloads. If not all kernels fit, `first` is among those drawn."""
    with_times = [name for name in grid.by_kernel if any(entry.timed for entry in grid.of_kernel(name))]
    looks, (sweep, places) = _looks(grid, first), _sweep(grid)

    def series(value: Callable[[Performance], tuple[float, Interval | None]], names: list[str]) -> list[Series]:
        every = []
        for name in names:
            values = [(places[entry.label], *value(entry.timed)) for entry in grid.of_kernel(name) if entry.timed]
            points = (_point(x, y, None if grid.is_estimated else interval) for x, y, interval in values if y)
            every.append(Series(*looks[name][:2], tuple(points)))
        return every

    def plot(title: str, every: list[Series], name: Callable[[float], str], level: float | None = None) -> None:
        if any(curve.points for curve in every):
            plots.append(Figure(title, _draw_sweep(sweep, tuple(every), name, level), _SWEEP_WIDTH))

    shown, plots = [name for name in with_times if name in looks], list[Figure]()
    times = series(lambda timed: (timed.latency_ms, timed.latency_interval_ms), shown)
    legend = [(looks[name][2], looks[name][0], name) for name in shown]
    if grid.baseline and grid.baseline not in grid.by_kernel:
        times.append(_baseline_series(grid, places))
        legend.append((_BASELINE_LOOK[2], _BASELINE_LOOK[0], grid.baseline))
    where = f" on the {grid.target}, estimated" if grid.is_estimated else " on the CPU" if grid.is_on_cpu else ""
    plot(f"Time{where}", times, _short_duration)
    speedups = series(lambda t: (t.speedup_factor, t.speedup_interval), [n for n in shown if n != grid.baseline])
    title = f"Speed-up over {baseline_name(grid.baseline or '')}" + (", estimated" if grid.is_estimated else "")
    plot(title, speedups, _short_factor, 1)
    about = [] if grid.is_estimated else ["Vertical bars and bands are 95% confidence intervals."]
    if grid.recipe and not grid.is_estimated:
        sizes = {places[label]: grid.least_bytes(label) or 0 for label in places}
        plot(f"Throughput{where}, GB/s", [_rates(curve, sizes) for curve in times], _short_number)
        about.append("Throughput is the bytes that a workload needs, divided by the time.")
    yield Gallery(plots, legend)
    if len(shown) < len(with_times):
        about.append(f"{len(shown)} of {len(with_times)} kernels are drawn.")
    if about:
        yield note(" ".join(about))


def roofline_plot(grid: Grid, first: str) -> Iterator[Block]:
    """A workload without FLOPs is left out, as the axes are logarithmic."""
    looks, points, roofs = _looks(grid, first), defaultdict(list), set()
    for entry, cost, speed in measured(grid):
        if entry.kernel in looks and cost.flops and cost.bytes and speed.flops_per_s:
            points[entry.kernel].append(_point(cost.flops / cost.bytes, speed.flops_per_s, None))
            roofs.add((speed.bound.ceiling.bytes_per_s, speed.bound.ceiling.flops_per_s))
    if points:
        every = tuple(Series(*looks[name][:2], tuple(own)) for name, own in points.items())
        png = _draw_roofline(every, tuple(sorted({min(roofs), max(roofs)})), _short_count)
        title = "Roofline on the CPU, FLOP/s" if grid.is_on_cpu else "Roofline, FLOP/s"
        yield Gallery([Figure(title, png, _ROOFLINE_WIDTH)], [(looks[n][2], looks[n][0], n) for n in points])


def distributions(grid: Grid, entries: Sequence[Entry]) -> Iterator[Block]:
    """A histogram for each of these entries, which share a workload, and one for the first entry's baseline."""
    sampled = [(entry, entry.timed) for entry in entries if entry.timed and entry.timed.samples_ms]
    if not sampled:
        if len(entries) == 1 and grid.baseline and not entries[0].passed:
            yield note(f"{entries[0].kernel} has no time on {entries[0].label}: {entries[0].verdict.text[2:]}.")
        return
    (first, beside), looks = sampled[0], _looks(grid, sampled[0][0].kernel)
    subjects = [
        (entry.kernel, timed.samples_ms, timed.latency_interval_ms, looks[entry.kernel][0])
        for entry, timed in sampled
        if entry.kernel in looks
    ]
    whose = ""
    if beside.baseline_samples_ms and all(name != beside.baseline for name, *_ in subjects):
        interval = beside.reference_latency_interval_ms
        subjects.append((beside.baseline, beside.baseline_samples_ms, interval, _BASELINE_LOOK[0]))
        whose = f" Those of {baseline_name(beside.baseline)} were taken in turn with those of {first.kernel}."
    on_cpu = " (CPU)" if grid.is_on_cpu else ""
    plots = [
        Figure(
            f"{name}: {duration(statistics.median(samples))}{on_cpu}, {plural(len(samples), 'sample')}",
            _draw_histogram(tuple(samples), interval, colour),
            _WIDTH,
        )
        for name, samples, interval, colour in subjects
    ]
    yield Gallery(plots)
    about = f"Samples of the {grid.time_heading} on {first.label}.{whose}"
    yield note(f"{about} The line is the median, and the band is its confidence interval.")


def _looks(grid: Grid, first: str) -> dict[str, tuple[str, str, str]]:
    timed = [name for name in grid.by_kernel if any(entry.timed for entry in grid.of_kernel(name))]
    if first in timed[len(_LOOKS) :]:
        timed[len(_LOOKS) - 1] = first
    return dict(zip(timed, _LOOKS, strict=False))


def _sweep(grid: Grid) -> tuple[Sweep, dict[str, float]]:
    """The horizontal axis and each workload's place on it. If only one of the problem's axes varies, it is that."""
    points: dict[str, dict[str, Any]] = {
        label: {**workload.point, **workload.scalars, "pass": "backward" if workload.backward else "forward"}
        for label, workload in zip(grid.by_workload, map(grid.workload, grid.by_workload), strict=True)
    }
    names = dict.fromkeys(name for point in points.values() for name in point)
    varying = [name for name in names if len({point.get(name) for point in points.values()}) > 1]
    values = [point.get(name, "") for point in points.values() for name in varying]
    if len(varying) == 1 and all(not isinstance(value, str) and abs(value) < 1e30 for value in values):
        places = {label: float(point[varying[0]]) for label, point in points.items()}
        if len(set(places.values())) == len(places):
            return Sweep(varying[0]), places
    shown = varying or [name for name in names if name != "pass"]
    labels = tuple(", ".join(str(point.get(name, "")) for name in shown) for point in points.values())
    if len(labels) <= _MAX_LABELS and len(labels) * max(map(len, labels)) <= _MAX_LETTERS:
        return Sweep(", ".join(shown), labels, is_continuous=False), {label: at for at, label in enumerate(points)}
    has_kinds = any(isinstance(value, str) and value for value in values)
    if grid.recipe and len(set((sizes := {label: grid.size_in_bytes(label) or 0 for label in points}).values())) > 1:
        return Sweep("bytes of inputs and outputs", is_continuous=len(sizes) <= _MAX_LABELS and not has_kinds), dict(
            sizes
        )
    return Sweep("workload, in order", is_continuous=False), {label: at for at, label in enumerate(points, 1)}


def _point(place: float, value: float, interval: Interval | None) -> Point:
    return Point(place, value, interval or (value, value))


def _baseline_series(grid: Grid, places: dict[str, float]) -> Series:
    points = [_point(places[label], *time) for label in grid.by_workload if (time := grid.baseline_time(label))]
    if grid.is_estimated:
        points = [_point(point.x, point.y, None) for point in points]
    return Series(*_BASELINE_LOOK[:2], tuple(points))


def _rates(times: Series, sizes: dict[float, int]) -> Series:
    def rate(place: float, milliseconds: float) -> float:
        return sizes[place] / max(milliseconds, 1e-6) / 1e6

    points = (Point(p.x, rate(p.x, p.y), (rate(p.x, p.interval[1]), rate(p.x, p.interval[0]))) for p in times.points)
    return replace(times, points=tuple(points))


def _short_duration(milliseconds: float) -> str:
    unit, scale = time_unit(milliseconds)
    return f"{milliseconds * scale:.3g} {unit}"


def _short_number(value: float) -> str:
    return f"{value:,.5g}"


def _short_count(value: float) -> str:
    return with_prefix(value).strip()


def _short_factor(value: float) -> str:
    return f"{value:.4g}×"


# Drawing with matplotlib. The arguments are hashable and the PNGs cached, because a widget asks for a plot again.

_INK = COLOURS[Tone.QUIET]
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "text.parse_math"], False),
    **dict.fromkeys(["figure.facecolor", "axes.facecolor"], "none"),
    "font.size": 8.5,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": _INK,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.5,
}
_CSS_DPI, _SHARPNESS, _PALETTE = 96, 2, 64
_MANY_POINTS, _WIDE_RANGE, _MAX_TICKS = 24, 12, 6

_Arguments = ParamSpec("_Arguments")


def _as_png(draw: Callable[_Arguments, Drawing]) -> Callable[_Arguments, bytes]:
    def encode(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> bytes:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about letters that the font lacks
            canvas = FigureCanvasAgg(draw(*args, **kwargs))
            canvas.draw()
        image, file = Image.fromarray(numpy.asarray(canvas.buffer_rgba())), io.BytesIO()
        image.quantize(_PALETTE, Image.Quantize.FASTOCTREE).save(file, "png")
        return file.getvalue()

    remembered: Any = functools.lru_cache(64)(encode)
    return remembered  # type: ignore[no-any-return]


@_as_png
def _draw_sweep(
    sweep: Sweep, every: tuple[Series, ...], name_value: Callable[[float], str], level: float | None
) -> Drawing:
    """Values across the workloads, with their intervals. A dashed line marks `level`."""
    figure, axes = _canvas(_SWEEP_WIDTH, 220, left=62, bottom=42, right=24)
    for number, series in enumerate(every):
        points = sorted(series.points, key=lambda point: point.x)
        aside = (number - (len(every) - 1) / 2) * min(0.12, 0.6 / len(every)) if sweep.labels else 0
        x, y = [point.x + aside for point in points], [point.y for point in points]
        low, high = ([point.interval[side] for point in points] for side in (0, 1))
        is_crowded = len(points) > _MANY_POINTS
        line = {"linestyle": "-" if sweep.is_continuous else "none", "linewidth": 0.8 if is_crowded else 1.3}
        marks = {
            "antialiased": not is_crowded,
            "marker": series.marker,
            "markersize": 2 if is_crowded and not sweep.is_continuous else 5.5,
        }
        skip = len(points) // 8 if is_crowded and sweep.is_continuous else 1
        axes.plot(x, y, color=series.colour, markevery=skip, markeredgewidth=0, **line, **marks)  # type: ignore[arg-type]
        if not is_crowded:
            axes.vlines(x, low, high, color=series.colour, linewidth=1.1)
        elif sweep.is_continuous:
            axes.fill_between(x, low, high, color=series.colour, alpha=0.2, linewidth=0)
    points = [point for series in every for point in series.points]
    values = [point.y for point in points]
    if level is not None:
        axes.axhline(level, color=_INK, linewidth=0.8, linestyle="--")
        values.append(level)
    _scale_values(axes, values, name_value)
    _scale_sweep(axes, sweep, sorted({point.x for point in points}))
    return figure


@_as_png
def _draw_roofline(
    every: tuple[Series, ...], roofs: tuple[tuple[float, float], ...], name_value: Callable[[float], str]
) -> Drawing:
    """A roof is a peak in bytes per second and one in FLOP/s. If there are two roofs, the lower is dashed."""
    figure, axes = _canvas(_ROOFLINE_WIDTH, 210, left=50, bottom=40)
    points = [point for series in every for point in series.points]
    places = [*(point.x for point in points), *(peak / bandwidth for bandwidth, peak in roofs)]
    left, right = min(places) / 16, max(places) * 4
    low = min(min(point.y for point in points) / 2, left * roofs[0][0])
    high = 3 * max(*(point.y for point in points), *(peak for _, peak in roofs))
    for (bandwidth, peak), side in zip(roofs, (-1, 1), strict=False):
        ridge, style = peak / bandwidth, "-" if (bandwidth, peak) == roofs[-1] else "--"
        axes.plot([left, ridge, right], [left * bandwidth, peak, peak], color=_INK, linewidth=1.1, linestyle=style)
        middle = math.sqrt(left * ridge)
        beside = {"xytext": (-4 * side, 2 * side), "textcoords": "offset points", "fontsize": 7}
        beside |= {"ha": "right", "va": "bottom"} if side > 0 else {"ha": "left", "va": "top"}
        axes.annotate(f"{name_value(bandwidth)}B/s", (middle, middle * bandwidth), **beside)  # type: ignore[arg-type]
    top = roofs[-1][1]
    axes.annotate(f"{name_value(top)}FLOP/s", (right, top), (0, 3), textcoords="offset points", ha="right", fontsize=7)
    for series in every:
        x, y = [point.x for point in series.points], [point.y for point in series.points]
        size = 2.5 if len(x) > _MANY_POINTS else 5
        axes.plot(x, y, color=series.colour, marker=series.marker, markersize=size, markeredgewidth=0, linestyle="none")
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(low, high), xlabel="FLOPs per byte needed")
    _label(axes.xaxis, _round_numbers(left, right), _short)
    _label(axes.yaxis, _round_numbers(low, high), name_value)
    axes.grid(axis="y")
    return figure


@_as_png
def _draw_histogram(samples: tuple[float, ...], interval: Interval | None, colour: str) -> Drawing:
    """The line is the median and the band its interval. A long tail would squeeze the rest, so it is only counted."""
    figure, axes = _canvas(_WIDTH, 120, left=30, bottom=36)
    median = statistics.median(samples)
    first, third = numpy.percentile(samples, [25, 75])
    end = max(third + 5 * (third - first), 1.05 * median, interval[1] if interval else 0)
    unit, scale = time_unit(median)
    kept = [sample * scale for sample in samples if sample <= end]
    span = min(min(kept), 0.995 * median * scale), max(max(kept), 1.005 * median * scale)
    counts, edges = numpy.histogram(kept, min(max(len(kept) // 3, 8), 32), span)
    axes.stairs(counts, edges, fill=True, color=colour, alpha=0.75)
    if interval:
        axes.axvspan(interval[0] * scale, interval[1] * scale, color=_INK, alpha=0.25, linewidth=0)
    axes.axvline(median * scale, color=_INK, linewidth=1.2)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.5g}"))
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    slower = len(samples) - len(kept)
    axes.set_xlabel(f"{unit} ({slower} slower, up to {duration(max(samples))})" if slower else unit)
    return figure


@_as_png
def error_map(patches: tuple[tuple[float, ...], ...], shape: tuple[int, ...]) -> Drawing:
    columns = shape[-1] if shape else 1
    rows = max(math.prod(shape) // max(columns, 1), 1)
    figure, axes = _canvas(MAP_WIDTH, 190 if rows > 1 else 100, left=62, bottom=38, right=80)
    top = 10 ** max(math.ceil(math.log10(max(1, *map(max, patches)))), 1)
    shades = matplotlib.colormaps["plasma"](numpy.linspace(0.9, 0.25, 12))  # its ends vanish on white and on black
    image = axes.imshow(
        numpy.ma.masked_less_equal(numpy.array(patches), 1),
        cmap=ListedColormap(shades).with_extremes(bad=(0.5, 0.5, 0.5, 0.18)),
        norm=LogNorm(1, top),
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=True, min_n_ticks=1))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.set_xlabel("column" if len(shape) > 1 else "element")
    axes.set_ylabel("row" if len(shape) == 2 else "rows, flattened" if len(shape) > 2 else "")
    axes.yaxis.set_visible(len(shape) > 1)
    box = axes.get_position()
    bar = figure.colorbar(image, figure.add_axes((box.x1 + 0.02, box.y0, 0.018, box.height)))
    bar.outline.set_visible(False)  # type: ignore[operator]
    _label(bar.ax.yaxis, [1, top], lambda value: f"{_short(value)}×")
    return figure


@_as_png
def time_bars(labels: tuple[str, ...], layers: tuple[tuple[str, tuple[float, ...]], ...]) -> Drawing:
    """Stacked bars from the top down. A layer is a colour, and milliseconds for each label."""
    figure, axes = _canvas(MAP_WIDTH, 16 + 17 * len(labels), left=200, bottom=8, right=60)
    ends = numpy.zeros(len(labels))
    for colour, times in layers:
        axes.barh(range(len(labels)), times, 0.7, ends, color=colour)
        ends = ends + times
    for at, end in enumerate(ends):
        axes.annotate(duration(end), (end, at), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0, max(ends) or 1), ylim=(len(labels) - 0.5, -0.5), xticks=[])
    axes.spines["bottom"].set_visible(False)
    return figure


def _canvas(width: int, height: int, left: int, bottom: int, right: int = 14) -> tuple[Drawing, Axes]:
    """The margins are fixed, because matplotlib's own layout would double the time to draw."""
    figure = Drawing((width / _CSS_DPI, height / _CSS_DPI), dpi=_CSS_DPI * _SHARPNESS)
    box = left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + 8) / height
    return figure, figure.add_axes(box)


def _scale_values(axes: Axes, values: Sequence[float], name_value: Callable[[float], str]) -> None:
    low, high = min(values), max(values)
    if low > 0 and high / low > _WIDE_RANGE:
        axes.set_yscale("log")
        ticks = _round_numbers(*axes.get_ylim())
    else:
        axes.set_ylim(0, min(axes.get_ylim()[1] + 0.05 * high, 1.5 * high) or 1)
        ticks = [tick for tick in MaxNLocator(4).tick_values(*axes.get_ylim()) if tick <= axes.get_ylim()[1]]
    _label(axes.yaxis, ticks, lambda value: name_value(value) if value else "0")
    axes.grid(axis="y")


def _scale_sweep(axes: Axes, sweep: Sweep, values: Sequence[float]) -> None:
    axes.set_xlabel(sweep.name)
    if sweep.labels:
        axes.set_xlim(-0.5, len(sweep.labels) - 0.5)
        axes.set_xticks(range(len(sweep.labels)), sweep.labels, fontsize=8)
        return
    is_logarithmic = (
        values[0] > 0 and values[-1] / values[0] > _WIDE_RANGE and values[len(values) // 2] < values[-1] / 3
    )
    if is_logarithmic:
        axes.set_xscale("log")
    low, high = axes.get_xlim()
    if len(values) <= 2 * _MAX_TICKS:
        places = [math.log(value / low, high / low) if is_logarithmic else value / (high - low) for value in values]
        kept = [0]
        for at, place in enumerate(places):
            if place - places[kept[-1]] > 1 / _MAX_TICKS:
                kept.append(at)
        ticks = [values[at] for at in kept]
    else:
        ticks = _round_numbers(low, high) if is_logarithmic else list(MaxNLocator(4).tick_values(low, high))
    _label(axes.xaxis, ticks, _short)


def _round_numbers(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for leads in ((1, 2, 5), (1, 3), (1,)):
        ticks = [value for power in powers for lead in leads if low <= (value := lead * 10.0**power) <= high]
        if len(ticks) <= _MAX_TICKS:
            break
    return ticks[:: math.ceil(len(ticks) / _MAX_TICKS) or 1]


def _label(axis: Axis, ticks: Sequence[float], name_value: Callable[[float], str]) -> None:
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: name_value(value)))


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e5, "k")):
        if abs(value) >= size:
            return f"{value / (1e3 if suffix == 'k' else size):.3g}{suffix}"
    return f"{value:g}"
