"""Loading a problem: a built-in one by its name, or any other by its path."""

import functools
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import hooks
from ..errors import BadInput, MissingFile, choices
from ..files import StrPath, read_json, read_json_lines, read_text
from ..locations import marker
from .annotations import annotated_problem
from .definition import Definition
from .problem import Problem, blaming, check_workload, with_axes
from .saving import finish_saving
from .workload import Workload


def load_problem(path_or_name: StrPath, *, blob_roots: Iterable[StrPath] = ()) -> Problem:
    """Load a problem folder, a FlashInfer-Bench definition, a KernelBench file, a GPU MODE folder, or a built-in one.

    Safetensors inputs are looked for under `blob_roots` first, then around the problem's own folder.
    """
    path = Path(path_or_name).expanduser()
    if path_or_name in _catalog() and not (path.is_dir() and holds_problem(path)):
        return _built_in(str(path_or_name))
    is_python = path.suffix.lower() == ".py"
    if is_python and not path.exists():
        raise MissingFile(f"{path}: no such file. {choices(path.name, python_files(path.parent), limit=3)}")
    if not path.exists() and not holds_problem(path):
        raise MissingFile(f"{path}: no such folder, file or built-in problem. {choices(path.name, _catalog())}")
    if is_python and path.is_file():
        problem: Problem = hooks.read_kernelbench(path)
    elif task := _gpu_mode_task(path):
        return hooks.read_gpumode(task)  # type: ignore[no-any-return]
    else:
        problem = read_problem(path)
        problem.blob_roots[:0] = [Path(root).absolute() for root in blob_roots]
    problem._home = (path if path.is_dir() else path.parent).absolute()
    return problem


def _gpu_mode_task(path: Path) -> Path | None:
    if path.suffix.lower() in (".yml", ".yaml") and path.is_file():
        return path
    is_task = (path / "task.yml").exists() or all((path / name).exists() for name in ("task.py", "reference.py"))
    return path / "task.yml" if is_task and not (path / "definition.json").exists() else None


def built_in_problems() -> list[Problem]:
    return [_built_in(name) for name in _catalog()]


def _built_in(name: str) -> Problem:
    entry = _catalog()[name]
    source = "import torch\n\n" + marker(f"the reference of {name}") + entry["reference"]
    problem = annotated_problem(name, source, entry["sizes"], tolerance={})
    large = with_axes(problem, entry["gpu_sizes"]).workloads
    problem.workloads += [workload.model_copy(update={"gpu_sized": True}) for workload in large]
    return problem


@functools.cache
def _catalog() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("catalog.toml").read_text(encoding="utf-8"))


# Problems on disk, in SOL-ExecBench's layout and in FlashInfer-Bench's.

_KERNELBENCH_NAMES = re.compile(r"^(?:class|def) +(Model|ModelNew|run|get_inputs|get_init_inputs)\b", re.MULTILINE)


def holds_problem(path: Path) -> bool:
    if path.is_dir():
        return (path / "definition.json").exists() or is_dataset(path) or bool(_gpu_mode_task(path))
    return path.exists() or (len(path.parts) > 1 and is_dataset(path.parent))


def read_problem(path: Path) -> Problem:
    """`path` is a problem folder, a definition's JSON file, or DATASET/NAME."""
    if (path / "definition.json").exists():
        return _read_folder(path / "definition.json", path / "workload.jsonl")
    if is_dataset(path):
        return _read_from_dataset(path, name=None)
    if path.is_dir():
        inside = sorted(found.parent.name for found in path.glob("*/definition.json"))
        whole = "or bench them all with a folder of solutions"
        hint = f" Name one of its problems, {whole}. {choices('', inside)}" if inside else ""
        if not inside and (files := python_files(path)):
            hint = f" For a KernelBench problem, name its file, as in {path / files[0]}"
        raise MissingFile(f"{path / 'definition.json'}: no such file.{hint}")
    if not path.exists() and is_dataset(path.parent):
        return _read_from_dataset(path.parent, path.name)
    for parent in path.resolve().parents:
        if parent.name == "definitions" and path.name != "definition.json":
            return _read_flashinfer(parent.parent, path)
    workloads = path.with_name("workload.jsonl")
    return _read_folder(path, workloads if workloads.exists() else None)


def find_problems(root: Path) -> Iterator[Path]:
    """The path of each problem in a tree, as `load_problem` takes it, whether or not it can be read."""
    for folder, inner, names in walk(root):
        if {"definition.json", "workload.jsonl", "task.yml"} & set(names):
            inner.clear()
            yield folder
        elif is_dataset(folder):
            inner.clear()
            for below, _, files in walk(folder / "definitions"):
                yield from (below / name for name in files if name.endswith(".json"))
        else:
            yield from (folder / name for name in names if name.endswith(".py") and _is_kernelbench(folder / name))


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, in order, without what is hidden, and through each linked folder once."""

    def refuse(error: OSError) -> None:
        raise BadInput(f"{error.filename}: cannot be read: {error.strerror}")

    seen = set()
    for folder, inner, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__")))
        yield Path(folder), inner, sorted(name for name in names if not name.startswith((".", "__")))


def _is_kernelbench(file: Path) -> bool:
    with suppress(BadInput):
        names = set(_KERNELBENCH_NAMES.findall(read_text(file)))
        return bool(names) and not names & {"ModelNew", "run"}
    return True  # reading it will say what is wrong


def is_dataset(path: Path) -> bool:
    return (path / "definitions").is_dir()


def python_files(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.glob("*.py"))


def _read_folder(definition_file: Path, workload_file: Path | None) -> Problem:
    finish_saving(definition_file.parent)
    definition = _read_definition(definition_file, input_rules="sol-execbench")
    folder = definition_file.absolute().parent
    # Published blob paths begin `data/…` or `blob/…`, from somewhere above the problem's own folder.
    above = [parent for parent in folder.parents[:-1] if (parent / "data").is_dir() or (parent / "blob").is_dir()]
    return _with_workloads(definition, [workload_file] if workload_file else [], [folder, *above])


def _read_from_dataset(root: Path, name: str | None) -> Problem:
    files = {file.stem: file for file in sorted((root / "definitions").rglob("*.json"))}
    if name is None and len(files) == 1:
        name = next(iter(files))
    if name not in files:
        fault = f"there is no definition {name!r}" if name else f"name one of its definitions, as {root / 'NAME'}"
        raise BadInput(f"{root}: {fault}. {choices(name or '', files)}")
    return _read_flashinfer(root, files[name])


def _read_flashinfer(root: Path, definition_file: Path) -> Problem:
    definition = _read_definition(definition_file, input_rules="flashinfer")
    for folder in ("workloads", "traces"):
        files = sorted(file for file in (root / folder).rglob("*.jsonl") if file.stem == definition.name)
        if files:
            break
    return _with_workloads(definition, files, [root.absolute()])


def _read_definition(path: Path, input_rules: str) -> Definition:
    data = read_json(path)
    if isinstance(data, dict):
        data = {"input_rules": input_rules, **data}
    return Definition.parse(data, str(path))


def _with_workloads(definition: Definition, files: Iterable[Path], blob_roots: list[Path]) -> Problem:
    problem = Problem(definition, [], blob_roots)
    seen = set()
    for file in files:
        for where, data in read_json_lines(file):
            is_trace = isinstance(data, dict) and "workload" in data
            workload = Workload.parse(data["workload"] if is_trace else data, where)
            with blaming(where):
                check_workload(definition, workload)
            # A file of traces repeats each workload once for every solution.
            if not (is_trace and workload.to_json() in seen):
                seen.add(workload.to_json())
                problem.workloads.append(workload)
                problem._origins.setdefault(workload.uuid, where)
    return problem
