"""CUDA C++, in three forms: kernels with launch lines, kernels with a host function, and torch extensions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...cuda.program import UNIT_SUFFIXES, Program, with_local_headers
from ...cuda.source import blank, functions, without_directives
from ...errors import BadInput, misplaced_magic
from ...spec.definition import Definition
from ...spec.solution import BuildSpec, Solution, SourceFile
from ..base import NO_DEFINITION, Built, Language
from .forms import Form, extension_entry, form_of, nothing_to_call, plan_calls

if TYPE_CHECKING:
    from ...device.base import Device


_BEGINS_A_LINE = re.compile(
    r"""^[ \t]*( \#include[ \t]*[<"] | //[ \t]*launch: | __device__\b | PYBIND11_MODULE\b
               | ((extern[ \t]*"[^"]*"|static|inline|void|template[ \t]*<.*>)[ \t]*)*__global__\b )""",
    re.M | re.X,
)
# No statement of C++ begins so, though a line that continues one may begin with %.
_MAGIC = re.compile(r"(?:\A|[;{}][ \t]*\n)\s*(?:\w+\s*=\s*)?(%%?[A-Za-z]\w*)")


class Cuda(Language):
    names = ("cuda", "cuda_cpp")
    title = "CUDA"
    suffixes = (*UNIT_SUFFIXES, ".cuh", ".h", ".hpp")
    lexer = "cuda"
    must_launch = True
    needs_problem = False

    def recognises(self, source: str) -> bool:
        # Triple-quoted strings are skipped, as Python may hold CUDA in one, for load_inline or CuPy.
        return bool(_BEGINS_A_LINE.search(re.sub(r"(?s)(\"{3}|'{3}).*?\1", "", source)))

    def package(self, source: str, definition: Definition, name: str, namespace: Mapping[str, Any] | None) -> Solution:
        return _package(source, Path(self.file_name(name)), definition, name, looks_beside=namespace is not None)

    def package_file(self, source: str, file: Path, definition: Definition) -> Solution:
        return _package(source, file, definition, file.stem, looks_beside=True)

    def check(self, solution: Solution, definition: Definition) -> None:
        program = Program.of(solution)
        plan_calls(program, solution.entry_function, definition)
        if self.is_launched_only_by_hand(solution, definition):
            raise BadInput(nothing_to_call(program, solution.entry_function, definition))

    def build(self, solution: Solution, definition: Definition, device: Device) -> Built:
        from .building import build_solution  # it needs torch

        return build_solution(solution, definition, device)

    def gets_dense_copies(self, solution: Solution) -> bool:
        return form_of(Program.of(solution), solution.entry_function) != Form.EXTENSION

    def is_launched_only_by_hand(self, solution: Solution, definition: Definition) -> bool:
        return definition == NO_DEFINITION or form_of(Program.of(solution), solution.entry_function) == Form.BY_HAND

    def describe_launches(self, solution: Solution) -> tuple[list[str], str]:
        launches = [
            f"{function.short_name}[grid, block]({', '.join(p.name or '_' for p in function.parameters)})"
            for function in functions(solution.entry_file.content)
            if function.is_kernel
        ]
        return launches, "To be benched it needs a problem, and a `// launch:` line or a host function called run."


def _package(source: str, file: Path, definition: Definition, name: str, looks_beside: bool) -> Solution:
    files = with_local_headers({file: source}) if looks_beside else {file.name: source}
    program = Program(files, next(iter(files)))
    if magic := _MAGIC.search(without_directives(blank(source))):
        raise BadInput(f"{misplaced_magic(magic[1])}\n{program.place_at(program.entry, magic.start(1))}")
    function, takes_outputs = "run", True
    if form_of(program, function) == Form.EXTENSION:
        if definition == NO_DEFINITION:
            raise BadInput("A torch extension needs a problem. Write one with %%definition.")
        function, takes_outputs = extension_entry(program, definition)
    plan_calls(program, function, definition)
    spec = BuildSpec(
        languages=["cuda_cpp"],
        entry_point=f"{program.entry}::{function}",
        destination_passing_style=takes_outputs,
        binding="torch",
        compile_options={"cuda_cflags": ["-O3"]},  # by SOL-ExecBench's schema, the default adds --use_fast_math
    )
    sources = [SourceFile(path=path, content=content) for path, content in files.items()]
    return Solution(name=name, definition=definition.name, spec=spec, sources=sources)
