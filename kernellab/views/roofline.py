"""The "Speed of light" tables: the least time that a workload needs, and how near to it each kernel comes."""

from collections.abc import Iterator, Sequence

from ..errors import describe_bytes, plural
from ..spec.problem import describe_axes
from ..spec.trace import Bound, Cost, SpeedOfLight, Traffic
from .blocks import Block, Line, Table, Tone, Words, duration, factor, note, percent, three_digits, with_prefix
from .grid import Entry, Grid, baseline_name, some_of

TITLE = "Speed of light"

_WASTEFUL = 1.5
"""From this multiple of the bytes needed, a kernel's memory traffic is pointed out."""

Measured = tuple[Entry, Cost, SpeedOfLight]


def measured(grid: Grid) -> list[Measured]:
    every = ((entry, entry.evaluation.cost, entry.evaluation.speed_of_light) for entry in grid.entries)
    return [(entry, cost, light) for entry, cost, light in every if cost and light]


def target_name(grid: Grid) -> str | None:
    bounds = [
        *(entry.evaluation.target for entry in grid.entries),
        *(forecast.target for forecast in grid.results.forecasts),
    ]
    return next((bound.ceiling.hardware for bound in bounds if bound), None)


def _bound_cell(bound: Bound | None) -> Words:
    if bound is None:
        return Words("")
    return Words(f"≥ {duration(bound.latency_ms)}", aside=f"({bound.limit})")


def summary(grid: Grid) -> Iterator[Line]:
    """One line for the top of a notebook's page, about the largest workload."""
    if not (rows := [row for row in measured(grid) if row[1].is_traced and row[1].bytes]):
        return
    best, cost, light = max(rows, key=lambda row: (row[1].flops or 0, row[1].bytes, row[2].share))
    parts = []
    if light.share <= 1:
        share = percent(light.share)
        if not share.startswith("<"):
            share = f"{'at least' if cost.flops is None else 'about'} {share}"
        peak = "memory bandwidth" if light.bound.limit == "memory" else "peak FLOP/s"
        parts.append(f"{best.kernel} reaches {share} of this {_machine(grid)}'s {peak}")
    counted = {name: entry.evaluation.traffic for name, entry in grid.by_workload[best.label].items()}
    requested = {name: traffic.requested for name, traffic in counted.items() if traffic and traffic.is_complete}
    if requested and (ratio := max(requested.values()) / cost.bytes) >= _WASTEFUL:
        name = max(requested, key=requested.__getitem__)
        parts.append(f"{name} requests {factor(ratio)} the bytes that the problem needs")
    if parts:
        yield note(f"On {best.label}, {', and '.join(parts)}.")


def tables(grid: Grid, labels: Sequence[str]) -> Iterator[Block]:
    """For a notebook: what each kernel achieves on these workloads, and what each workload needs."""
    shown = set(labels)
    rows = [row for row in measured(grid) if row[0].label in shown]
    if rows:
        yield _kernel_table(grid, rows)
        yield from map(note, _about_kernels(grid, rows))
    if rows or target_name(grid):
        yield _bounds_table(grid, rows, has_reference=True)
        yield from map(note, _about_bounds(grid, rows))
        yield note("The last column counts the reference's operators, and their bytes as a multiple of those needed.")


def target_bounds(grid: Grid) -> Iterator[Block]:
    """For a terminal: what --target asked for, and nothing without it."""
    if target_name(grid):
        rows = measured(grid)
        yield _bounds_table(grid, rows, has_reference=False)
        yield from map(note, _about_bounds(grid, rows))


# What each kernel achieves.


def _kernel_table(grid: Grid, rows: Sequence[Measured]) -> Table:
    on_cpu = "CPU " if grid.is_on_cpu else ""
    header = ["workload", "kernel", f"{on_cpu}GB/s", f"{on_cpu}FLOP/s", "of peak", "score"]
    if has_traffic := any(entry.evaluation.traffic for entry, *_ in rows):
        header += ["launches", "bytes requested"]
    body = []
    for entry, cost, light in rows:
        bandwidth, share = three_digits(light.bytes_per_s / 1e9), percent(light.share)
        row = [
            Words(entry.label),
            Words(entry.kernel),
            Words(bandwidth if cost.is_traced else f"≥ {bandwidth}"),
            _count(light.flops_per_s),
            Words(f"≥ {share}" if cost.flops is None else share, Tone.UNSURE if light.share > 1 else Tone.PLAIN),
            Words("–" if light.score is None else f"{light.score:.2f}"),
        ]
        if has_traffic:
            row += _traffic_cells(entry.evaluation.traffic, cost)
        body.append(row)
    return Table(header, body, numbers_from=2)


def _traffic_cells(traffic: Traffic | None, cost: Cost) -> list[Words]:
    if traffic is None:
        return [Words("")] * 2
    if not traffic.is_complete:
        return [Words("unknown", Tone.UNSURE)] * 2
    counts = [f"{traffic.launches:,}"] if traffic.launches else []
    if traffic.operators:
        counts.append(plural(traffic.operators, "op"))
    requested = Words(describe_bytes(traffic.requested), aside=_multiple_of_needed(traffic.requested, cost))
    return [Words(" + ".join(counts)), requested]


def _about_kernels(grid: Grid, rows: Sequence[Measured]) -> Iterator[str]:
    ceilings = [light.bound.ceiling for *_, light in rows]
    bandwidths = [ceiling.bytes_per_s / 1e9 for ceiling in ceilings]
    bandwidth = " to ".join(dict.fromkeys(map(three_digits, (min(bandwidths), max(bandwidths))))) + " GB/s"
    if any(ceiling.is_of_cache for ceiling in ceilings):
        bandwidth += " (counting its cache, for data that fits there)"
    flops = with_prefix(max(ceiling.flops_per_s for ceiling in ceilings))
    yield (
        f"This {_machine(grid)}'s measured peaks are {bandwidth} and {flops}FLOP/s. A kernel scores 0.5 if it is as "
        f"fast as {baseline_name(grid.baseline or 'reference')}, and 1 if it reaches the peak."
    )
    yield from _about_missing_scores(rows)
    counted = [traffic for entry, *_ in rows if (traffic := entry.evaluation.traffic)]
    if any(traffic.is_complete for traffic in counted):
        yield "The factor in brackets is the bytes requested, as a multiple of the bytes needed."
    if any(traffic.operators and traffic.is_complete for traffic in counted):
        yield "Bytes requested include an estimate for torch's operators (ops): each is taken to move its tensors once."
    if not all(traffic.is_complete for traffic in counted):
        yield "Bytes requested are unknown where a kernel runs code that is not emulated, such as torch.compile's."


def _about_missing_scores(rows: Sequence[Measured]) -> Iterator[str]:
    causes = {
        "memory": "Some of the data came from a cache, the kernel skips values that do not matter,",
        "compute": "The kernel does less arithmetic than the reference, it uses a faster format such as TF32,",
    }
    for limit, cause in causes.items():
        if over := [entry.label for entry, _, light in rows if light.share > 1 and light.bound.limit == limit]:
            where = some_of(list(dict.fromkeys(over)))
            yield f"Over 100% on {where}, so there is no score. {cause} or the peak was measured too low."
    if beaten := [entry.label for entry, _, light in rows if light.share <= 1 and light.score is None]:
        yield f"No score on {some_of(list(dict.fromkeys(beaten)))}: the baseline itself beats the estimated bound."


# What each workload needs.


def _bounds_table(grid: Grid, rows: Sequence[Measured], has_reference: bool) -> Table:
    header = ["workload", "FLOPs", "bytes needed", f"time on this {_machine(grid)}"]
    if target := target_name(grid):
        header.append(f"time on {target}")
    if has_reference:
        header.append("reference")
    workloads: dict[str, tuple[Cost, Bound | None, Bound | None]] = {
        entry.label: (cost, light.bound, entry.evaluation.target) for entry, cost, light in rows
    }
    for forecast in grid.results.forecasts:
        workloads[f"{describe_axes(forecast.axes)} (not run)"] = forecast.cost, None, forecast.target
    body = []
    for label, (cost, here, on_target) in workloads.items():
        row = [Words(label), _count(cost.flops), Words(describe_bytes(cost.bytes)), _bound_cell(here)]
        if target:
            row.append(_bound_cell(on_target))
        if has_reference:
            operators = plural(cost.operators, "op") if cost.is_traced else ""
            row.append(Words(operators, aside=_multiple_of_needed(cost.operator_bytes, cost)))
        body.append(row)
    return Table(header, body, numbers_from=1)


def _about_bounds(grid: Grid, rows: Sequence[Measured]) -> Iterator[str]:
    costs = [*(cost for _, cost, _ in rows), *(forecast.cost for forecast in grid.results.forecasts)]
    text = "These times are lower bounds, from estimates of the FLOPs and bytes needed."
    if target := target_name(grid):
        text += f" The {target}'s peaks are from secondary sources, and launch overhead is left out."
        if any(cost.dtype == "float32" and cost.product_flops > 0 for cost in costs):
            text += " Its float32 matrix products are counted without TF32."
    yield text
    for reason, is_traced in dict.fromkeys((cost.unknown, cost.is_traced) for cost in costs if cost.unknown):
        rest = "The bounds leave them out." if is_traced else "The bounds count only the outputs' bytes."
        yield f"The FLOPs are unknown: {reason.rstrip('.')}. {rest}"


def _multiple_of_needed(count: int, cost: Cost) -> str:
    return f"({factor(count / cost.bytes)})" if cost.is_traced and cost.bytes else ""


def _count(value: float | None) -> Words:
    return Words("unknown", Tone.UNSURE) if value is None else Words(with_prefix(value).strip())


def _machine(grid: Grid) -> str:
    return "CPU" if grid.is_on_cpu else "GPU"
