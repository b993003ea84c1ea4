"""A GPU MODE folder as a problem. Its task.yml is read here, and its code is run only in a worker, by `conversion`."""

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ....errors import BadInput, CompileError
from ....files import read_text
from ....lang.failures import describe
from ....lang.source import bound_names, parse
from ....spec.definition import Definition
from ....spec.problem import Problem, blaming
from ....spec.workload import Workload
from ....worker import Worker
from ....worker.messages import Role, Stage, WorkerError

if TYPE_CHECKING:
    from ....worker.harness import Harness

_NEEDED = ("generate_input", "ref_kernel", "check_implementation")
_MOST_CASES = 256

Cases = list[dict[str, Any]]


def read_gpumode(file: Path) -> Problem:
    """`file` is its task.yml."""
    text = read_text(file)
    with blaming(str(file)):
        task = _task(text)
        tests, benchmarks = _cases(task, "tests"), _cases(task, "benchmarks")
        if not tests + benchmarks:
            raise BadInput("it has neither tests nor benchmarks")
        name, about = file.absolute().parent.name.removesuffix("_py"), str(task.get("description") or "").strip()
        modules = _modules(task, file.parent)
        try:
            with Worker(leave_spare=True) as worker:
                return Problem(*worker.call(_convert, name, about, modules, tests, benchmarks))
        except WorkerError as error:
            raise BadInput(error.fault.bad_input or str(error)) from None


def _task(text: str) -> dict[str, Any]:
    try:
        task = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" in line {mark.line + 1}" if mark else ""
        raise BadInput(f"it is not valid YAML{where}: {getattr(error, 'problem', error)}") from None
    if not isinstance(task, dict):
        raise BadInput("it should have the keys files, lang, tests and benchmarks")
    if task.get("lang", "py") != "py":
        raise BadInput(f"its lang is {task['lang']!r}, and kernellab reads only those with lang: py")
    if task.get("multi_gpu"):
        raise BadInput("it is for several GPUs, and kernellab reads only those for one")
    return task


def _cases(task: dict[str, Any], key: str) -> Cases:
    cases = task.get(key) or []
    if not isinstance(cases, list) or not all(isinstance(case, dict) for case in cases):
        raise BadInput(f'its {key} should be a list of arguments for generate_input, such as {{"size": 128}}')
    if len(cases) > _MOST_CASES:
        raise BadInput(f"it has {len(cases):,} {key}, and the limit is {_MOST_CASES}")
    for name, value in (item for case in cases for item in case.items()):
        if not all(isinstance(part, int | float | str) for part in (value if isinstance(value, list) else [value])):
            raise BadInput(f"in its {key}, {name} should be a number, a text or a list of those")
    return cases


def _modules(task: dict[str, Any], folder: Path) -> dict[str, str]:
    """reference.py, task.py and what they import. The harness is not needed."""
    files = task.get("files")
    if not isinstance(files, list) or not all(isinstance(f, dict) and f.keys() >= {"name", "source"} for f in files):
        raise BadInput("its files should be a list, in which each has a name and a source")
    sources = {str(file["name"]): str(file["source"]) for file in files if file["source"] != "@SUBMISSION@"}
    if "reference.py" not in sources:
        raise BadInput("its files lack reference.py")
    modules: dict[str, str] = {}
    for name in (pending := ["reference.py", "task.py", "utils.py"]):
        if name in sources and name not in modules:
            modules[name] = read_text(folder / sources[name])
            try:
                nodes = list(ast.walk(parse(modules[name], name)))
            except CompileError as error:
                raise BadInput(str(error)) from None
            pending += [f"{node.module}.py" for node in nodes if isinstance(node, ast.ImportFrom)]
            pending += [f"{alias.name}.py" for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    if missing := [name for name in _NEEDED if name not in bound_names(modules["reference.py"])]:
        raise BadInput(f"its reference.py defines no {' or '.join(missing)}")
    return modules


def _convert(
    harness: "Harness", name: str, about: str, modules: dict[str, str], tests: Cases, benchmarks: Cases
) -> tuple[Definition, list[Workload]]:
    from .conversion import convert  # only the worker needs torch

    try:
        with harness.turn_of(Role.REFERENCE, name, Stage.LOADING):
            return convert(name, about, modules, tests, benchmarks)
    except (Exception, SystemExit) as error:
        harness.integrity.accept()
        raise BadInput(describe(error)) from None
