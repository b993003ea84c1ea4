"""A kernel and its problem as a folder that SOL-ExecBench runs.

Its formats are kernellab's own, but it is stricter about them. `problem` rewrites the problem to suit it, and
`extension` makes CUDA a torch extension. This file rewrites the solution, and `export` writes the folder.
`modules` has the exports that are one file, and `source` the kernel's part of those.
"""

import re
import tempfile
from pathlib import Path

from ....errors import BadInput, choices
from ....lang import check, language_of
from ....lang.base import NO_DEFINITION
from ....lang.carry import LEFT_IN_PLACE, local_modules
from ....lang.cuda import Cuda
from ....lang.python import Python, bind, reference_modules, written_signature
from ....lang.source import parse
from ....spec.definition import Definition
from ....spec.problem import Problem, by_dtypes
from ....spec.saving import EXPORTED, with_copied_inputs, write_problem
from ....spec.solution import Solution, SourceFile
from .extension import as_extension
from .modules import WRITERS, export_file
from .problem import adapter, free_name, portable_problem

_IMPORTS_US = re.compile(r"^\s*(import|from)\s+kernellab\b", re.M)
_BUILDS_CXX = re.compile(r"\bload_inline\s*\(|\bcpp_extension(\.load\s*\(|\s+import\b.*\bload\b)")


def caveats(solution: Solution, problem: Problem) -> list[str]:
    """What will keep SOL-ExecBench from judging the export as kernellab does."""
    definition = problem.definition
    python = "\n".join(source.content for source in solution.sources if source.path.endswith(".py"))
    found = [
        f"{who} imports kernellab, as a cell does that calls another kernel. Install it beside SOL-ExecBench."
        for who, source in ((solution.name, python), (f"The reference of {definition.name}", definition.reference))
        if _IMPORTS_US.search(source)
    ]
    if _BUILDS_CXX.search(python):
        found.append(f"{solution.name} builds C++ from Python, which SOL-ExecBench forbids. Write it as a CUDA cell.")
    if modules := [module.path for module in reference_modules(problem, leaves=False)]:
        found.append(f"A definition is one file, so it lacks {', '.join(modules)}, which its reference imports.")
    if lacking := [module.path.removesuffix(LEFT_IN_PLACE) for module in local_modules([solution.sources])]:
        found.append(f"{solution.name} imports {', '.join(lacking)} from this machine, which the export lacks.")
    if definition.check_entrypoint:
        found.append(f"SOL-ExecBench will not call the check of {definition.name}, and compares the outputs itself.")
    if any(spec.strided for spec in definition.inputs.values()) or any(
        getattr(source, "strides", None) for workload in problem.workloads for source in workload.inputs.values()
    ):
        found.append(f"SOL-ExecBench passes only contiguous inputs, and {definition.name} has strided ones.")
    if any(spec.dtype == "uint8" for spec in (definition.inputs | definition.outputs).values()):
        found.append("SOL-ExecBench does not know uint8.")
    if not definition.outputs:
        found.append(f"{definition.name} has no outputs, and SOL-ExecBench compares nothing else: any kernel passes.")
    return found


def python_in_order(solution: Solution, definition: Definition) -> Solution:
    """SOL-ExecBench passes arguments by position, so an entry point that is bound by name gets a wrapper."""
    file, function = solution.entry_file, solution.entry_function
    written = written_signature(parse(file.content, file.path), function)
    takes_outputs = solution.spec.destination_passing_style
    keywords = bind(function, written[0], definition, takes_outputs).keywords if written else None
    if keywords is None:
        return solution
    entry = free_name(f"{function}_in_order", file.content)
    adapted = file.model_copy(update={"content": file.content.rstrip() + adapter(entry, keywords, function, keywords)})
    spec = solution.spec.model_copy(update={"entry_point": f"{file.path}::{entry}"})
    sources = [adapted if source is file else source for source in solution.sources]
    return solution.model_copy(update={"spec": spec, "sources": sources})


# The first stands in for a name that SOL-ExecBench does not know.
_LANGUAGES: dict[type, tuple[str, ...]] = {
    Python: ("pytorch", "triton", "cute_dsl", "cutile", "cudnn_frontend"),
    Cuda: ("cuda_cpp", "cutlass", "cudnn", "cublas"),
}
_HARDWARE = ("LOCAL", "B200")


def portable_solution(solution: Solution, problem: Problem) -> Solution:
    check(solution, problem.definition)
    language = language_of(solution)
    kind = next((kind for kind in _LANGUAGES if isinstance(language, kind)), None)
    # A subclass may build in its own way, so it is exported only if SOL-ExecBench knows it by name.
    if kind is None or (type(language) is not kind and language.names[0] not in _LANGUAGES[kind]):
        raise BadInput(f"{solution.name} is written in {language.title}, which SOL-ExecBench cannot run.")
    solution = as_extension(solution, problem) if kind is Cuda else python_in_order(solution, problem.definition)
    spec = solution.spec
    options = spec.compile_options
    changes = {
        "languages": _among(spec.languages, _LANGUAGES[kind]),
        "target_hardware": _among([name.upper().removeprefix("NVIDIA_") for name in spec.target_hardware], _HARDWARE),
        "dependencies": list(filter(None, spec.dependencies)),
        "binding": "torch" if kind is Cuda else None,
        "compile_options": options and {key: flags or [] for key, flags in options.items()},
    }
    sources = [SourceFile(path=source.path, content=source.content or "\n") for source in solution.sources]
    return solution.model_copy(
        update={"definition": problem.name, "spec": spec.model_copy(update=changes), "sources": sources}
    )


def _among(names: list[str], known: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(name if name in known else known[0] for name in names or known[:1]))


def export(solution: Solution, problem: Problem, path: Path, form: str) -> tuple[Path, list[str]]:
    """Returns the kernel's file, and warnings."""
    if form in WRITERS:
        return path, export_file(solution, problem, path, form)
    if form != "sol":
        raise BadInput(f"unknown format {form!r}. {choices(str(form), ['sol', *WRITERS])}")
    if path.suffix == ".py":
        raise BadInput(f"{path} would be a folder for SOL-ExecBench. For one file, the format is {', '.join(WRITERS)}.")
    if problem.definition.modules:
        raise BadInput(f"{problem.name} needs several files, and SOL-ExecBench's problems are one.")
    # It has one dtype for each tensor, so each gets a folder.
    done = [_export_folder(solution, typed, path / name) for name, typed in by_dtypes(problem).items()]
    return done[0]


def _export_folder(solution: Solution, problem: Problem, folder: Path) -> tuple[Path, list[str]]:
    """Returns the solution's file, and what will keep SOL-ExecBench from judging it. Bad input writes nothing."""
    if not problem.workloads and problem.definition != NO_DEFINITION:
        raise BadInput(f"{problem.name} has no workloads to export.")
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Name a folder to export into.")
    exported = portable_solution(solution, problem).model_copy(update=EXPORTED)
    with tempfile.TemporaryDirectory() as scratch:
        portable = portable_problem(problem, Path(scratch))
        definition = portable.definition.model_copy(update=EXPORTED)
        workloads, blobs = with_copied_inputs(folder, definition, portable.workloads, portable.blob_roots)
        write_problem(folder, definition, workloads, blobs, exported)
    return folder / "solution.json", caveats(solution, problem)
