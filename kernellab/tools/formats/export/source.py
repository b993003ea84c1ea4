"""A kernel as Python that needs no kernellab. It ends in `_forward`, which takes the inputs and returns the outputs."""

import io
import posixpath
import re
import textwrap
import tokenize
from collections.abc import Iterator
from contextlib import suppress

from ....cuda.program import Program, is_cuda_file
from ....errors import BadInput
from ....lang import check, language_of
from ....lang.carry.uses import whole_mark
from ....lang.cuda import Cuda
from ....lang.kernel import Kernel
from ....lang.python import Python, bind, written_signature
from ....lang.source import LOADER, parse
from ....locations import without_markers
from ....spec.base import is_packed
from ....spec.definition import GPU_MODE, ConstAxis, Definition, ExprAxis, TensorSpec, VarAxis
from ....spec.expressions import parse_expression
from ....spec.problem import Problem, by_dtypes
from ....spec.solution import Solution
from .extension import as_extension

_EMBEDDED = re.compile(rf"""\bkernellab\.{re.escape(LOADER)}\(('(?:[^'\\]|\\.)*')\)""")
_ADAPTER = "# line 1 of what kernellab adds to"
_OURS = ("_forward", "_backward", "_save", "_gradients", "_own_memory", "_reference", "_tensor", "_problem")
_BUILD = '''\
import functools
import hashlib

import torch
from torch.utils.cpp_extension import load_inline

_SOURCES = {{
{sources}}}


@functools.cache
def _extension(cpp, cuda):
    """It is built at the first call, and needs the CUDA toolkit."""
    cpp, cuda = ("\\n".join(_SOURCES[path] for path in paths) for paths in (cpp, cuda))
    name = "{name}_" + hashlib.sha256((cpp + cuda).encode()).hexdigest()[:12]
    return load_inline(name, cpp, cuda, extra_cflags={host}, extra_cuda_cflags={cuda}, no_implicit_headers=True)
'''


def standalone(solution: Solution, problem: Problem, reserved: str = "") -> str:
    """The source does not bind the `reserved` name."""
    check(solution, problem.definition)
    language = language_of(solution)
    if isinstance(language, Cuda):
        code, function, takes_outputs = _cuda(solution, problem)
        keywords = None
    elif isinstance(language, Python):
        code, function = own_text(solution), solution.entry_function
        written, takes_outputs = (
            written_signature(parse(code, solution.name), function),
            solution.spec.destination_passing_style,
        )
        keywords = bind(function, written[0], problem.definition, takes_outputs).keywords if written else None
        for name in (reserved, *_OURS):
            code, function = (_renamed(text, name, f"{name}_kernel") for text in (code, function))
    else:
        raise BadInput(f"{solution.name} is written in {language.title}, which cannot be exported.")
    forward = "\n".join(_forward(problem, function, takes_outputs, keywords))
    has_torch = re.search(r"(?m)^import torch$", code)
    return f"{code.strip()}\n\n\n" + ("" if has_torch else "import torch\n\n\n") + f"{forward}\n"


def own_text(solution: Solution) -> str:
    """As its author wrote it, with the kernels that it calls written out."""
    text = without_markers(solution.entry_file.content.partition(_ADAPTER)[0])
    text = re.sub(rf"(?m)^{re.escape(whole_mark('').strip())}.*\n", "", text)
    above: list[str] = []

    def written_out(found: re.Match[str]) -> str:
        inner = Kernel.from_json(parse(found[1], solution.name).body[0].value.value)  # type: ignore[attr-defined]
        above.append(
            in_own_scope(name := f"_kernel_{len(above)}", standalone(inner.solution, inner.problem), "_forward")
        )
        return f"{name}()"

    text = re.sub(r"(?m)^import kernellab\n", "", _EMBEDDED.sub(written_out, text))
    if re.search(r"(?m)\bkernellab\.[A-Za-z]|^\s*(import|from) kernellab\b", text):
        raise BadInput(f"{solution.name} uses kernellab itself, as a pipeline does. Export the kernels that it calls.")
    return "\n\n".join([*above, text.strip()]) + "\n"


def in_own_scope(name: str, source: str, result: str) -> str:
    """A function that runs a module's source, so that its names meet no others."""
    source = re.sub(r"(?m)^from __future__ import .*\n", "", without_markers(source))
    if re.search(r"(?m)^\s*global |^from .* import \*", source):
        return f"def {name}():\n    exec({literal(source)}, names := {{}})\n    return names[{result!r}]\n"
    return f"def {name}():\n{textwrap.indent(source.strip(), '    ')}\n\n    return {result}\n"


def literal(text: str) -> str:
    return f'r"""\n{text.strip()}\n"""' if '"""' not in text else repr(text)


def _renamed(code: str, old: str, new: str) -> str:
    lines, tokens = code.split("\n"), list(tokenize.generate_tokens(io.StringIO(code).readline))
    for before, token in reversed(list(zip([None, *tokens], tokens, strict=False))):
        if token.type == tokenize.NAME and token.string == old and not (before and before.string == "."):
            (row, start), (_, end) = token.start, token.end
            is_imported = re.match(r"\s*from \S+ import ", token.line) and before and before.string != "as"
            lines[row - 1] = lines[row - 1][:start] + (f"{old} as {new}" if is_imported else new) + lines[row - 1][end:]
    return "\n".join(lines)


def _cuda(solution: Solution, problem: Problem) -> tuple[str, str, bool]:
    """The code that builds it, an expression for its function, and whether that takes the outputs."""
    sources, builds = dict[str, str](), dict[str, tuple[tuple[str, ...], ...]]()
    for dtypes, typed in by_dtypes(problem).items():
        program = Program.of(extension := as_extension(solution, typed))
        units = {f"{dtypes}/{path}".lstrip("/"): _flattened(program, path, {path}) for path in program.units}
        builds[dtypes] = tuple(
            tuple(path for path in units if is_cuda_file(path) == is_cuda) for is_cuda in (False, True)
        )
        sources |= units
    host, cuda = ([flag for flag in flags if flag[:2] != "-I"] for flags in (program.host_flags, program.cuda_flags))
    listed = "".join(f"    {path!r}: {literal(text)},\n" for path, text in sources.items())
    code = _BUILD.format(sources=listed, name=re.sub(r"\W", "_", solution.name), host=host, cuda=cuda)
    if list(builds) == [""]:
        chosen = repr(builds[""])
    else:
        code += f"\n\n_BY_DTYPES = {builds!r}\n"
        tensors = ", ".join(_teller(problem.definition, axis) for axis in next(iter(problem.workloads)).dtypes or ())
        chosen = f'_BY_DTYPES["_".join(str(tensor.dtype)[6:] for tensor in [{tensors}])]'
    return code, f"_extension(*{chosen}).{extension.entry_function}", extension.spec.destination_passing_style


def _flattened(program: Program, path: str, seen: set[str]) -> str:
    """With the solution's own headers written in, each once."""

    def included(found: re.Match[str]) -> str:
        places = (
            posixpath.normpath(posixpath.join(folder, found[1])) for folder in (posixpath.dirname(path), "source")
        )
        if (inner := next((place for place in places if place in program.files), None)) is None:
            return found[0]
        if inner in seen:
            return ""
        seen.add(inner)
        return _flattened(program, inner, seen)

    return re.sub(r'(?m)^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', included, program.files[path])


# The function that allocates the outputs, and calls the kernel.


def _forward(problem: Problem, function: str, takes_outputs: bool, keywords: list[str] | None) -> Iterator[str]:
    definition = problem.definition
    yield f"def _forward({', '.join(definition.inputs)}):"
    for name in tensor_inputs(definition):
        if not definition.inputs[name].strided:
            yield f"    {name} = {name}.contiguous()"
    passed, outputs = (
        [*definition.inputs, *(definition.outputs if takes_outputs else ())],
        ", ".join(definition.outputs),
    )
    call = f"{function}({', '.join(map('='.join, zip(keywords, passed, strict=True)) if keywords else passed)})"
    if takes_outputs and definition.outputs:
        yield "    # It was checked with zeroed outputs. If it writes every element, torch.empty is quicker."
        yield from allocations(problem, "zeros")
    if takes_outputs or not definition.outputs:
        yield f"    {call}"
        yield f"    return {outputs}".rstrip()
    elif len(definition.outputs) == 1:
        yield f"    return {call}"
    else:
        yield f"    found = {call}"
        yield f"    return tuple(map(found.get, {list(definition.outputs)}) if isinstance(found, dict) else found)"


def tensor_inputs(definition: Definition) -> list[str]:
    return [name for name, spec in definition.inputs.items() if spec.shape is not None]


def allocations(problem: Problem, factory: str) -> Iterator[str]:
    """Lines that bind each output's name."""
    definition = problem.definition
    device = next((f"{name}.device" for name in tensor_inputs(definition)), '"cuda"')
    for name, spec in definition.outputs.items():
        sizes = [_size(problem, size) for size in spec.shape or ()]
        shape = f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"
        yield f"    {name} = torch.{factory}({shape}, dtype={_dtype(definition, spec)}, device={device})"


def checks(problem: Problem, updated: list[str], message: str) -> Iterator[str]:
    """Lines that refuse other dtypes and shapes, which a kernel would take for its own without a word."""
    definition, conditions = problem.definition, []
    for name in tensor_inputs(definition):
        spec = definition.inputs[name]
        if spec.dtype_axis and _teller(definition, spec.dtype_axis) == name:
            dtypes = dict.fromkeys((each.dtypes or {}).get(spec.dtype_axis, spec.dtype) for each in problem.workloads)
            conditions.append(f"{name}.dtype in [{', '.join(f'torch.{dtype}' for dtype in dtypes)}]")
        elif not is_packed(spec.dtype):
            conditions.append(f"{name}.dtype == {_dtype(definition, spec)}")
        if name in updated and not spec.strided:  # a copy would be updated in its place
            conditions.append(f"{name}.is_contiguous()")
            message += f", with {name} contiguous"
        conditions.append(f"{name}.dim() == {len(spec.shape or ())}")
        for at, size in enumerate(spec.shape or () if not is_packed(spec.dtype) else ()):
            wanted = _size(problem, size)
            if isinstance(definition.axes.get(size), ExprAxis):
                with suppress(BadInput):  # then no output depends on its parts either
                    wanted = _formula(problem, size)
            if wanted != f"{name}.shape[{at}]":
                conditions.append(f"{name}.shape[{at}] == {wanted}")
    if conditions:
        yield "    if not (\n        " + "\n        and ".join(conditions) + "\n    ):"
        yield f"        raise ValueError({message!r})"


def _dtype(definition: Definition, spec: TensorSpec) -> str:
    return f"{_teller(definition, spec.dtype_axis)}.dtype" if spec.dtype_axis else f"torch.{spec.dtype}"


def _teller(definition: Definition, axis: str) -> str:
    if name := next((name for name in tensor_inputs(definition) if definition.inputs[name].dtype_axis == axis), None):
        return name
    raise BadInput(f"No input tells the dtype {axis}. To export, give it one value.")


def _size(problem: Problem, size: str) -> str:
    """An expression of the inputs' shapes."""
    definition = problem.definition
    places = {
        axis: f"{name}.shape[{at}]"
        for name, spec in reversed(definition.inputs.items())
        for at, axis in reversed(list(enumerate(spec.shape or ())))
        if isinstance(definition.axes.get(axis), VarAxis | ExprAxis)
    }
    if size in places:
        return places[size]
    if not isinstance(definition.axes.get(size), VarAxis):
        return _formula(problem, size)
    for axis, place in places.items():  # as N from a dimension of 2 * N + 1
        if isinstance(spec := definition.axes[axis], ExprAxis) and re.fullmatch(r"[\w\s*+()-]+", spec.expression):
            formula = parse_expression(spec.expression)
            if formula.names == {size}:
                first, second, third = (formula.value({size: value}) for value in range(3))
                if 0 < second - first == third - second:
                    return f"(({place} - {first}) // {second - first})"
    every = [definition.resolve_axes(workload.axes) for workload in problem.workloads]
    table = {tuple(axes[axis] for axis in places): axes[size] for axes in every}
    if not table or any(table[tuple(axes[axis] for axis in places)] != axes[size] for axes in every):
        raise BadInput(f"The inputs' shapes do not tell {size}, which an output's shape needs. Give it one value.")
    if len(set(table.values())) == 1 and GPU_MODE not in definition.tags:
        return str(every[0][size])
    return f"{table}[{', '.join(places.values())},]"  # it is known only for the problem's own sizes


def _formula(problem: Problem, size: str) -> str:
    match problem.definition.axes.get(size):
        case ConstAxis(value=value):
            return str(value)
        case ExprAxis(expression=text):
            names = parse_expression(text).names
            written = re.sub(r"[^\W\d]\w*", lambda word: _size(problem, word[0]) if word[0] in names else word[0], text)
            return f"int({written})" if re.search(r"(?<!/)/(?!/)|\d\.", text) else f"({written})"
    return size
