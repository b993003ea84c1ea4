"""The `kernellab` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import __version__, doctor
from .errors import BadInput, KernelLabError
from .languages.cells import load_kernel
from .options import add_bench_options, bench_settings
from .problems import load_problem
from .run.bench import bench
from .run.results import Results
from .spec.files import read_json
from .spec.layouts import is_dataset
from .tutorials import copy_tutorials

ALL_PASSED, SOME_FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    try:
        if options.command == "lab":
            _lab(options.folder, rest)
        if unknown := [word for word in rest if word.startswith("-")]:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        if options.command == "doctor":
            print(doctor.report())
            return ALL_PASSED
        return _bench(options, " ".join([*options.axes, *rest]))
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
        "--folder", type=Path, default=Path("kernellab-tutorials"), help="for the copy (default: %(default)s)"
    )

    commands.add_parser("doctor", help="say what runs on this machine, and how to get the rest")

    check = commands.add_parser("bench", help="check and time a kernel on a problem", allow_abbrev=False)
    check.epilog = "Exit status: 0 if all passed, 1 if some did not, 2 for bad input, 130 if interrupted."
    add = check.add_argument
    add("problem", metavar="PROBLEM", help="a problem folder, a FlashInfer-Bench definition or a built-in problem")
    add("axes", metavar="AXIS=V,V", nargs="*", default=[], help="values in place of the problem's own")
    add(
        "--solution", metavar="FILE", action="append", required=True, help="a .py, .cu or .json kernel; may be repeated"
    )
    add("--json", action="store_true", help="print one trace on each line, and nothing else")
    add("-o", "--output", metavar="FILE", type=Path, help="also write the traces to this file")
    add("--blobs", metavar="DIR", action="append", default=[], help="a folder to look for safetensors inputs under")
    add_bench_options(check, baseline="FILE")
    return parser


def _lab(folder: Path, jupyter_options: list[str]) -> NoReturn:
    first = copy_tutorials(folder)[0]
    defaults = [f"--ServerApp.root_dir={folder.absolute()}", f"--LabApp.default_url=/lab/tree/{first.name}"]
    if not any(option.partition("=")[0] in ("--ip", "--ServerApp.ip") for option in jupyter_options):
        defaults.append("--ip=127.0.0.1")
    if os.geteuid() == 0:  # as in most containers, where Jupyter would otherwise refuse to start
        defaults.append("--allow-root")
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *defaults, *jupyter_options])


def _bench(options: argparse.Namespace, axes: str) -> int:
    problem = load_problem(_problem_path(options.problem, Path(options.solution[0])), blob_roots=options.blobs)
    kernels = [load_kernel(path, problem) for path in options.solution]
    baseline = options.baseline
    if baseline not in (None, "reference", "compile"):
        baseline = load_kernel(baseline, problem)
    if options.output:
        _check_output(options.output)
    progress = _Progress(options.json)
    try:
        results = bench(*kernels, axes=axes or None, baseline=baseline, progress=progress, **bench_settings(options))
    finally:
        progress.erase()
    if options.json:
        print(*results.notes, sep="\n", end="\n" * bool(results.notes), file=sys.stderr)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(repr(results).encode(encoding, errors="replace").decode(encoding))
    if options.output and results.traces:
        results.save(options.output)
    return INTERRUPTED if results.interrupted else ALL_PASSED if results.passed else SOME_FAILED


def _problem_path(problem: str, solution: Path) -> str:
    """In a dataset of many definitions, a solution's JSON says which it is for."""
    if is_dataset(Path(problem)) and solution.suffix.lower() == ".json":
        data = read_json(solution)
        if isinstance(data, dict) and isinstance(data.get("definition"), str):
            return str(Path(problem) / data["definition"])
    return problem


def _check_output(path: Path) -> None:
    """Before the run, so that its results are not lost after it."""
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not nearest.is_dir() or not os.access(path if path.exists() else nearest, os.W_OK):
        raise BadInput(f"{path}: cannot be written")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b'"evaluation": {' not in file.readline(1 << 20):
                raise BadInput(f"{path}: holds something other than traces, and is left as it is. Choose another name.")


class _Progress:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def __call__(self, results: Results) -> None:
        self.erase()
        if self._as_json and results.traces:
            print(results.traces[-1].to_json(), flush=True)
        if sys.stderr.isatty():
            print(f"{len(results.traces)} of {results.planned} done", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
