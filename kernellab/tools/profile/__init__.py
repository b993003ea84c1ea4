"""`hotspots` and `%%hotspots`: time, FLOPs and bytes for each operator, from `torch.profiler` in the user's process.

`calls` records the calls and finds them in the profiler's trace, `result` holds the rows, `view` and `widget` show
them, and `pyprof` reads the same rows from PyProf's records.
"""

import argparse
import ast
import functools
import inspect
import json
import keyword
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from ...compat import is_profiling, toggle_profiling
from ...device import open_device
from ...device.gpu_clock import start_quietly
from ...errors import BadInput, plural, quoted
from ...lang.failures import errors_in_users_terms
from ...views.blocks import render_html
from ...views.options import LineParser, Magic
from ...views.show import VIEWS, LiveOutput, Notebook, View
from .calls import CallRecorder, module_paths, read_timeline
from .result import Hotspot, Hotspots, add_measured_bounds
from .view import page, text_page

_NOTICEABLE_SHARE, _NOTICEABLE_MS = 0.3, 5.0


def hotspots(fn: Callable[..., Any], /, *args: Any, warmup: int = 0, **kwargs: Any) -> Hotspots:
    """Profile one call of `fn(*args, **kwargs)`: a row for each operator, hottest first.

    It runs once, in this process. A first call pays for allocating, compiling and tuning, so where `fn` may safely
    run again, `warmup=N` calls it N times before.
    """
    if not callable(fn):
        raise BadInput(
            f"hotspots needs something to call, not a {type(fn).__name__}. "
            "Try hotspots(model, x) or hotspots(lambda: model(x))."
        )
    variables = {"model": getattr(fn, "__self__", fn)}
    with suppress(TypeError, ValueError):
        closure = inspect.getclosurevars(fn)
        variables = {**variables, **closure.globals, **closure.nonlocals}
    return _profile(functools.partial(fn, *args, **kwargs), variables, warmup)


def _profile(run: Callable[[], object], variables: Mapping[str, object], warmup: int) -> Hotspots:
    """A model among the `variables` is named after its variable."""
    if type(warmup) is not int or warmup < 0:
        raise BadInput(f"warmup is a number of calls, 0 or more, not {quoted(warmup)}")
    if is_profiling():
        raise BadInput("A profiler is already running, and torch allows only one. Stop it first.")
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if torch.cuda.is_available() else [ProfilerActivity.CPU]
    profiler = torch.profiler.profile(activities=activities)
    recorder = CallRecorder(lambda: toggle_profiling(False, {ProfilerActivity.CPU}))
    with errors_in_users_terms():
        for _ in range(warmup):
            run()
        with _running(profiler), recorder.recording():
            began = perf_counter()
            returned = run()
            elapsed_ms = 1e3 * (perf_counter() - began) - recorder.own_ms
    rows = read_timeline(_events(profiler), recorder.calls)

    modules = module_paths(recorder.modules.values(), variables)
    paths = {id(module): path for path, module in modules.items()}
    for row in rows:
        row.module, row._rerun = paths.get(id(row._module), ""), run
    devices = sorted({row.device for row in rows if row.device.startswith(("cpu", "cuda"))}, reverse=True)
    notes = list(_notes(rows, elapsed_ms, warmup))
    if recorder.is_cut_short:
        notes.insert(0, f"Only the first {len(recorder.calls):,} calls, views included, are here. Profile fewer steps.")
    for name in devices:
        try:
            add_measured_bounds(rows, name)
        except (torch.OutOfMemoryError, MemoryError):
            notes.append(f"There was too little free memory on {name} to measure its ceiling.")
    hardware = " and ".join(dict.fromkeys(open_device(name).hardware() for name in devices))
    return Hotspots(tuple(rows), sum(row.time_ms for row in rows), hardware, tuple(notes), returned, modules).sort()


@contextmanager
def _running(profiler: torch.profiler.profile) -> Iterator[None]:
    _wait_for_gpu()
    start_quietly(profiler.start)
    try:
        yield
        _wait_for_gpu()
    finally:
        profiler.stop()


def _wait_for_gpu() -> None:
    if not torch.cuda.is_initialized():
        return
    for index in range(torch.cuda.device_count()):
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)


def _events(profiler: torch.profiler.profile) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
        return json.loads(file.read_text("utf-8", "replace"), strict=False)["traceEvents"]


def _notes(rows: list[Hotspot], elapsed_ms: float, warmup: int) -> Iterator[str]:
    if warmup:
        yield f"One run, after {plural(warmup, 'run')} to warm up."
    else:
        yield "One run, without warm-up. A first run also allocates, compiles and tunes: run it again to compare."
    on_gpu = [row for row in rows if row.device.startswith("cuda")]
    outside_ms = elapsed_ms - sum(row.time_ms for row in rows)
    if outside_ms > max(_NOTICEABLE_SHARE * elapsed_ms, _NOTICEABLE_MS):
        causes = f"Python, {'launches' if on_gpu else 'views'}, compiling, other libraries or threads, the profiler"
        yield f"About {outside_ms:,.0f} ms more are in no row: {causes}."
    if on_gpu and not any(row.kernels for row in on_gpu):
        yield "The profiler saw no GPU kernels, so their times are missing. Another tool, such as nsys, may hold CUPTI."
    elif unseen := sum(not row.kernels and bool(row.bytes) for row in on_gpu):
        yield f"The profiler saw no kernel for {plural(unseen, 'call')} on a GPU, which count as no time."


# The magic.

_PARSER = LineParser("%%hotspots")
_PARSER.add_argument("--warmup", type=int, default=0, metavar="N", help="first run the cell N more times, unprofiled")


def _run_magic(notebook: Notebook, options: argparse.Namespace, words: list[str], cell: str) -> Hotspots:
    """Profile the cell: time, FLOPs, bytes and share of the roofline for each operator, hottest first.

        %%hotspots step
        loss = model(x).sum()
        loss.backward()

    The cell runs once, in the notebook's own process, and its assignments stay. The result is the cell's value,
    and is bound to the name, if one is given: step[0], step.filter("mlp"), step.by_operator(), step.to_csv(path).
    """
    name = _PARSER.one_name(words, "%%hotspots step") if words else None
    result = _profile_cell(notebook.shell, cell, name, options.warmup)
    LiveOutput(can_redraw=False).finish(result)
    return result


def _profile_cell(shell: Any, cell: str, name: str | None, warmup: int) -> Hotspots:
    """Its assignments land in the notebook, as any cell's do, and so does the result under `name`."""
    if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
        raise BadInput(f"{name!r} cannot name the result, as it must be a Python name. Use letters, digits and _.")
    source = "\n" * (1 + len(cell) - len(cell.lstrip("\n"))) + shell.transform_cell(cell)  # line 1 is the magic's
    file = shell.compile.cache(source, shell.execution_count - 1)
    with errors_in_users_terms():
        tree = shell.transform_ast(shell.compile.ast_parse(source, file))
        last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
        statements = shell.compile(tree, file, "exec")
        value = shell.compile(ast.fix_missing_locations(ast.Expression(last)), file, "eval")

    def run() -> object:
        exec(statements, shell.user_global_ns, shell.user_ns)
        return eval(value, shell.user_global_ns, shell.user_ns)

    result = _profile(run, shell.user_ns, warmup)
    if name:
        shell.user_ns[name] = result
    return result


MAGIC = Magic(_PARSER, _run_magic)


# The view is registered here, as every way to a Hotspots imports this module.


def _widget(profile: Hotspots) -> object:
    from .widget import HotspotsWidget  # ipywidgets takes a while to import

    return HotspotsWidget(profile) if profile else None


VIEWS[Hotspots] = View(text_page, lambda profile: render_html(page(profile)), _widget)
