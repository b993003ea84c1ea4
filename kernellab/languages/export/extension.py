"""CUDA as SOL-ExecBench builds it: a torch extension, from all the sources of the top folder and no others."""

from pathlib import PurePosixPath

from ...cxx.program import UNIT_SUFFIXES, Program, is_cuda_file
from ...errors import BadInput
from ...spec.problem import Problem
from ...spec.solution import Solution, SourceFile
from ..cuda.forms import Form, form_of, plan_calls, with_module
from .binding import Binding

_FOLDER = "source"
# torch's builds turn these off, and a cell without its headers has them.
_HALF_OPERATORS = [
    f"-U__CUDA_NO_{what}__"
    for what in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
]


def as_extension(solution: Solution, problem: Problem) -> Solution:
    program, function = Program.of(solution), solution.entry_function
    form = form_of(program, function)
    if form == Form.MALFORMED:
        raise BadInput(f"The brackets of {program.entry} do not match. Bench it to see where.")
    if program.mentions(r"\btvm::ffi\b|\bTVM_FFI_"):
        raise BadInput(f"SOL-ExecBench runs extensions that are bound to torch, and {solution.name} uses tvm-ffi.")
    if form == Form.EXTENSION:
        program = with_module(program, function)
        compiled = {path for path in program.files if "/" not in path and path.endswith(UNIT_SUFFIXES)}
        if compiled == set(program.units):
            return _with_files(solution, dict(program.files))
        files = _moved(program) | dict(_includer(number, unit) for number, unit in enumerate(program.units))
        return _with_files(solution, files, entry_point=f"{_FOLDER}/{solution.spec.entry_point}", **_options(program))
    binding = Binding(problem, plan_calls(program, function, problem.definition))
    files = {"binding.cpp": binding.module(), "launch.cu": binding.launchers(f"{_FOLDER}/{program.entry}")}
    files |= _moved(program) | dict(_includer(*each) for each in enumerate(program.units) if each[1] != program.entry)
    options = _options(program, *_HALF_OPERATORS)
    return _with_files(solution, files, entry_point="binding.cpp::run", destination_passing_style=True, **options)


def _moved(program: Program) -> dict[str, str]:
    """Out of the top folder, where one that another includes would be compiled a second time."""
    return {f"{_FOLDER}/{path}": text for path, text in program.files.items()}


def _includer(number: int, unit: str) -> tuple[str, str]:
    return f"unit_{number}.{'cu' if is_cuda_file(unit) else 'cpp'}", f'#include "{_FOLDER}/{unit}"\n'


def _options(program: Program, *for_cuda: str) -> dict[str, object]:
    """For the moved files."""

    def moved(flag: str) -> str:
        return f"-I{PurePosixPath(_FOLDER, flag[2:])}" if flag.startswith("-I") else flag

    cuda, host = ([f"-I{_FOLDER}", *map(moved, flags)] for flags in (program.cuda_flags, program.host_flags))
    return {"compile_options": {"cuda_cflags": [*cuda, *for_cuda], "cflags": host, "ld_flags": [*program.link_flags]}}


def _with_files(solution: Solution, files: dict[str, str], **changes: object) -> Solution:
    sources = [SourceFile(path=path, content=text) for path, text in files.items()]
    return solution.model_copy(update={"sources": sources, "spec": solution.spec.model_copy(update=changes)})
