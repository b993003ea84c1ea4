"""The `kernellab` command: its parser, then a function for each subcommand."""

import argparse
import os
import sys
import sysconfig
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .. import __version__
from ..errors import BadInput, KernelLabError
from ..files import as_utf8, read_json
from ..lang import ANY_SUFFIX
from ..lang.kernel import Kernel, load_kernel
from ..run.bench import bench
from ..run.results import Results
from ..run.runner import telling
from ..spec.loading import is_dataset, load_problem
from ..spec.problem import Problem
from ..spec.trace import Trace, traces_output
from ..tools.report import add_report_commands
from ..views.blocks import erase_count, render_text, show_count, show_line
from ..views.options import add_bench_options, bench_settings
from ..worker.interrupts import deferred
from . import doctor

ALL_PASSED, SOME_FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    try:
        if options.command == "lab":
            _lab(options.folder, rest)
        if unknown := [word for word in rest if word.startswith("-") or options.command not in ("bench", "asm")]:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        if options.command == "doctor":
            print(doctor.report())
            return ALL_PASSED
        if options.command == "report":
            return _report(options)
        if options.command == "reproduce":
            return _reproduce(options)
        if options.command == "compare":
            return _compare(options)
        if options.command == "export":
            return _export(options)
        axes = " ".join([*options.axes, *rest])
        if options.command == "asm":
            return _asm(options, axes)
        if options.min_speedup is not None:
            _check_speedup(options)
        if any(Path(path).expanduser().is_dir() for path in options.solution):
            return _bench_dataset(options, axes)
        return _bench(options, axes)
    except KernelLabError as error:
        print(f"kernellab: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, BadInput) else SOME_FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `kernellab bench --json | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SOME_FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernellab", description="Check and time GPU kernels, with or without a GPU.")
    parser.add_argument("--version", action="version", version=f"kernellab {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    lab = commands.add_parser("lab", help="open JupyterLab on a copy of the tutorials", allow_abbrev=False)
    lab.epilog = "Other options, such as --port, go to JupyterLab."
    lab.add_argument(
        "--folder", type=Path, default=Path("kernellab-tutorials"), help="where to put the copy (default: %(default)s)"
    )

    commands.add_parser("doctor", help="show what works on this machine, and how to install what is missing")

    check = commands.add_parser("bench", help="check and time kernels on a problem or a dataset", allow_abbrev=False)
    check.epilog = "Exit status: 0 if all passed, 1 if some did not, 2 for bad input, 130 if interrupted."
    add = check.add_argument
    add(
        "problem",
        metavar="PROBLEM",
        help="a built-in problem, a problem folder, a FlashInfer-Bench definition, a KernelBench file, a GPU MODE "
        "folder, or a dataset",
    )
    add("axes", metavar="AXIS=V,V", nargs="*", default=[], help="run on these axis values instead of the problem's own")
    add(
        "--solution",
        metavar="PATH",
        action="append",
        required=True,
        help=f"a {ANY_SUFFIX} kernel, a solution's .json file, or a folder of them for a resumable run with a "
        "leaderboard; may be repeated",
    )
    add("--json", action="store_true", help="print each result (a trace) as a line of JSON, and nothing else")
    add("-o", "--output", metavar="FILE", type=Path, help="also write the traces to this file")
    add("--blobs", metavar="DIR", action="append", default=[], help="a folder in which to look for safetensors inputs")
    add("--html", metavar="FILE", type=Path, help="with a folder of solutions: also write the leaderboard as a page")
    add("--retry", action="store_true", help="with a folder of solutions: run what did not pass again")
    add("--min-speedup", metavar="X", type=float, help="exit with 1 unless each speed-up is at least this, such as 0.9")
    add_bench_options(check, baseline="FILE")

    compare = commands.add_parser("compare", help="set two files of traces side by side")
    compare.epilog = "Exit status: 1 if a kernel has become wrong or clearly slower, 2 for bad input, and else 0."
    compare.add_argument("old", metavar="OLD", type=Path)
    compare.add_argument("new", metavar="NEW", type=Path)

    asm = commands.add_parser(
        "asm", help="show a kernel's registers, spills and occupancy on a GPU", allow_abbrev=False
    )
    export = commands.add_parser("export", help="write a kernel so that it runs without kernellab", allow_abbrev=False)
    for command in (asm, export):
        command.add_argument("problem", metavar="PROBLEM", help="as for bench")
        command.add_argument("--solution", metavar="FILE", required=True, help=f"a {ANY_SUFFIX} or .json file")
    asm.add_argument("axes", metavar="AXIS=V", nargs="*", default=[], help="default: the largest workload")
    asm.add_argument("--arch", metavar="A", help="such as sm_80 (default: the GPU's, or sm_90)")
    asm.add_argument("--config", metavar="N", type=int, help="which configuration of an autotuned kernel")
    asm.add_argument("--show", choices=("ptx", "sass"), help="print this listing, and nothing else")
    export.add_argument("-o", "--output", metavar="PATH", required=True, help="a folder for sol, and else a .py file")
    export.add_argument("--format", choices=("sol", "python", "gpumode", "kernelbench"), default="sol")

    add_report_commands(commands)
    return parser


def _lab(folder: Path, jupyter_options: list[str]) -> NoReturn:
    from ..notebook.server import copy_tutorials  # Jupyter's server takes a second to import

    first = copy_tutorials(folder)[0]
    defaults = [f"--ServerApp.root_dir={folder.absolute()}", f"--LabApp.default_url=/lab/tree/{first.name}"]
    if not any(option.partition("=")[0] in ("--ip", "--ServerApp.ip") for option in jupyter_options):
        defaults.append("--ip=127.0.0.1")
    if os.geteuid() == 0:  # as in most containers, where Jupyter would otherwise refuse to start
        defaults.append("--allow-root")
    # For `!pip` and `!kernellab` in a cell, when the environment was never activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *defaults, *jupyter_options])


@deferred()
def _bench(options: argparse.Namespace, axes: str) -> int:
    if options.html or options.retry:
        raise BadInput("--html and --retry are for a dataset: give --solution a folder")
    problem = load_problem(_problem_path(options.problem, Path(options.solution[0])), blob_roots=options.blobs)
    if options.baseline in (None, "reference", "compile"):
        kernels, baseline = _kernels(options.solution, problem), options.baseline
    else:
        *kernels, baseline = _kernels([*options.solution, options.baseline], problem)
    output = options.output and traces_output(options.output.expanduser(), {problem.name})
    if output:
        output.check()
    printed: set[tuple[object, ...]] = set()

    def print_new(traces: Sequence[Trace]) -> None:
        for trace in traces if options.json else ():
            key = trace.solution, trace.workload.uuid, trace.evaluation and trace.evaluation.status
            if key not in printed:
                printed.add(key)
                erase_count()
                print(trace.to_json(), flush=True)

    def progress(results: Results) -> None:
        # Each kernel's last trace is still to get the estimates of the workloads that are not run.
        is_last = results._recipe and len(results.traces) > results.planned - len(results._recipe.solutions)
        print_new([] if is_last and results._is_estimating else results.traces[-1:])
        _show_progress(results)

    try:
        with telling(show_line):
            results = bench(
                *kernels, axes=axes or None, baseline=baseline, progress=progress, **bench_settings(options)
            )
    finally:
        erase_count()
    try:
        if options.json:
            print_new(results.traces)
            for note in results.notes:
                print(note, file=sys.stderr)
        else:
            _print(repr(results))
    finally:  # also if nothing reads what is printed
        if output and results.traces:
            output.write_after_run(results._as_lines())
    is_slow = options.min_speedup is not None and _is_too_slow(results, options.min_speedup)
    return INTERRUPTED if results.interrupted else ALL_PASSED if results.passed and not is_slow else SOME_FAILED


def _check_speedup(options: argparse.Namespace) -> None:
    from ..tools.compare import require_speedup

    require_speedup(options.min_speedup)
    if options.check_only:
        raise BadInput("--check-only times nothing, so it takes no --min-speedup")


def _is_too_slow(results: Results, min_speedup: float) -> bool:
    from ..tools.compare import shortfalls

    found = list(shortfalls(results, min_speedup))
    sys.stderr.writelines(f"kernellab: {sentence}\n" for sentence in found)
    return bool(found)


def _kernels(paths: Sequence[str], problem: Problem) -> list[Kernel]:
    """Kernels that would share a name, as add.py and add.cu do, are named by the part of the path that differs."""
    kernels = [load_kernel(path, problem) for path in paths]
    shared = {a.name for a in kernels for b in kernels if a.name == b.name and a.solution != b.solution}
    files = [os.path.abspath(os.path.expanduser(path)) for path in paths]

    def renamed(kernel: Kernel, file: str) -> Kernel:
        alike = [path for path, other in zip(files, kernels, strict=True) if other.name == kernel.name]
        name = as_utf8(os.path.relpath(file, os.path.commonpath(alike)))
        return Kernel(kernel.solution.model_copy(update={"name": name}), problem)

    pairs = zip(kernels, files, strict=True)
    return [renamed(kernel, file) if kernel.name in shared else kernel for kernel, file in pairs]


@deferred()
def _bench_dataset(options: argparse.Namespace, axes: str) -> int:
    from ..tools.batch import view
    from ..tools.batch.dataset import bench_dataset
    from ..tools.batch.leaderboard import Leaderboard

    if axes:
        raise BadInput(f"{axes}: a folder of solutions runs on the problems' own workloads, and takes no axis values")
    page = options.html and view.document_output(options.html.expanduser())
    if page:
        page.check()
        if options.output and options.output.resolve() == options.html.resolve():
            raise BadInput(f"{options.html}: the traces and the page need a file each")

    def print_trace(board: Leaderboard) -> None:
        if board.latest:
            print(board.latest.to_json(), flush=True)

    board = bench_dataset(
        options.problem,
        options.solution,
        options.output,
        baseline=options.baseline,
        retry=options.retry,
        blob_roots=options.blobs,
        progress=print_trace if options.json else None,
        **bench_settings(options),
    )
    try:
        if options.json:
            print(board, file=sys.stderr)
        else:
            _print(repr(board))
    finally:
        if page:
            page.write_after_run(view.document(board))
    is_slow = options.min_speedup is not None and _is_too_slow(board.results(), options.min_speedup)
    return INTERRUPTED if board.interrupted else ALL_PASSED if board.passed and not is_slow else SOME_FAILED


def _problem_path(problem: str, solution: Path) -> str:
    """In a dataset of many definitions, a solution's JSON says which it is for."""
    if is_dataset(Path(problem)) and solution.suffix.lower() == ".json":
        data = read_json(solution)
        if isinstance(data, dict) and isinstance(data.get("definition"), str):
            return str(Path(problem) / data["definition"])
    return problem


def _compare(options: argparse.Namespace) -> int:
    from ..tools.compare import compare

    _print(repr(comparison := compare(options.old, options.new)))
    return ALL_PASSED if comparison else SOME_FAILED


def _one_kernel(options: argparse.Namespace) -> Kernel:
    return load_kernel(options.solution, load_problem(_problem_path(options.problem, Path(options.solution))))


def _asm(options: argparse.Namespace, axes: str) -> int:
    from ..tools.asm import asm

    entries = asm(_one_kernel(options), options.arch, axes=axes or None, config=options.config)
    _print("\n".join(getattr(entry, options.show) or "" for entry in entries) if options.show else repr(entries))
    return ALL_PASSED if all(entry.fits for entry in entries) else SOME_FAILED


def _export(options: argparse.Namespace) -> int:
    with warnings.catch_warnings(record=True) as caveats:
        _print(f"Wrote {_one_kernel(options).export(options.output, options.format)}")
    sys.stderr.writelines(f"kernellab: {caveat.message}\n" for caveat in caveats)
    return ALL_PASSED


def _report(options: argparse.Namespace) -> int:
    from ..tools.report.write import write_report

    _print(f"Wrote {write_report(options.notebook, options.output, execute=options.execute)}")
    return ALL_PASSED


def _reproduce(options: argparse.Namespace) -> int:
    from ..tools.report.bundle import Bundle
    from ..tools.report.reproduce import Reproducer, closing_page, rerun_page

    bundle = Bundle.read(options.report)
    if not any(record.recipe for record in bundle.records):
        raise BadInput(f"{options.report}: holds no benchmark to run again")
    roots = [Path(folder).absolute() for folder in (*options.blobs, options.report.parent, ".")]
    reruns = []
    for rerun in Reproducer(bundle, roots, options.device, options.all, _show_progress).reruns():
        erase_count()
        reruns.append(rerun)
        _print(render_text(rerun_page(rerun, len(reruns))) + "\n")
        if rerun.results.interrupted:
            return INTERRUPTED
    _print(render_text(closing_page(reruns)))
    if any(rerun.changes() for rerun in reruns):
        return SOME_FAILED
    return BAD_INPUT if any(rerun.obstacle for rerun in reruns) else ALL_PASSED


def _print(message: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(message.encode(encoding, errors="replace").decode(encoding), flush=True)


def _show_progress(results: Results) -> None:
    show_count(len(results.traces), results.planned)
