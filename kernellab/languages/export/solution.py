"""A solution within SOL-ExecBench's enums, whose entry point takes its arguments in the definition's order."""

from typing import Any

from ...errors import BadInput
from ...spec.problem import Problem
from ...spec.solution import Solution, SourceFile
from .. import check, cuda, language_for_file, python
from .extension import as_extension
from .signatures import python_in_order

# The first stands in for a name that SOL-ExecBench does not know.
_LANGUAGES = {
    python: ("pytorch", "triton", "cute_dsl", "cutile", "cudnn_frontend"),
    cuda: ("cuda_cpp", "cutlass", "cudnn", "cublas"),
}
_HARDWARE = ("LOCAL", "B200")


def portable_solution(solution: Solution, problem: Problem) -> Solution:
    check(solution, problem.definition)
    language: Any = language_for_file(solution.entry_file.path)
    if language not in _LANGUAGES:
        raise BadInput(f"SOL-ExecBench runs Python and C++, and {solution.entry_file.path} is neither.")
    solution = as_extension(solution, problem) if language is cuda else python_in_order(solution, problem.definition)
    spec = solution.spec
    options = spec.compile_options
    changes = {
        "languages": _among(spec.languages, _LANGUAGES[language]),
        "target_hardware": _among([name.upper().removeprefix("NVIDIA_") for name in spec.target_hardware], _HARDWARE),
        "dependencies": list(filter(None, spec.dependencies)),
        "binding": "torch" if language is cuda else None,
        "compile_options": options and {key: flags or [] for key, flags in options.items()},
    }
    sources = [SourceFile(path=source.path, content=source.content or "\n") for source in solution.sources]
    return solution.model_copy(
        update={"definition": problem.name, "spec": spec.model_copy(update=changes), "sources": sources}
    )


def _among(names: list[str], known: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(name if name in known else known[0] for name in names or known[:1]))
