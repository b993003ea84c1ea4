"""Reading Python source without running it: its names, its syntax errors, and the kernels written into it."""

import ast
import itertools
import json
import re
import symtable
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

from ..errors import CompileError, misplaced_magic
from ..locations import Location
from ..spec.definition import Definition
from ..spec.solution import Solution

# Names: new ones for generated code, those that a text binds, and those that it needs from elsewhere.


def as_identifier(text: str) -> str:
    word = "_".join(re.findall(r"[A-Za-z0-9]+", text))
    return word if word[:1].isalpha() else f"n{word}"


def unused_name(wanted: str, is_used: Callable[[str], bool]) -> str:
    numbered = (f"{wanted}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if not is_used(name))


def parse(text: str, origin: str) -> ast.Module:
    """Raises CompileError with the line as the user knows it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(text, "<source>", "exec", dont_inherit=True)  # finds more than the parser does
            return ast.parse(text)
    except SyntaxError as error:
        place = Location.in_lines(text.split("\n"), error.lineno or 1, origin, (error.offset or 1) - 1)
        raise CompileError(describe_syntax_error(error, place)) from None
    except (RecursionError, MemoryError, ValueError) as error:
        raise CompileError(f"{origin} cannot be read as Python: {error or 'it is nested too deeply'}") from None


def describe_syntax_error(error: SyntaxError, place: Location) -> str:
    if magic := re.match(r"\s*(?:[\w.,\s]+=\s*)?((?:%%?|!)[A-Za-z]\w*)", place.text):
        return f"{misplaced_magic(magic[1])}\n{place}"
    shift = place.line - (error.lineno or 1)
    message = re.sub(r"(?<=line )\d+", lambda number: str(int(number[0]) + shift), error.msg)
    return f"{type(error).__name__}: {message}\n{place}"


def bound_names(text: str) -> set[str]:
    """Includes "*" if there is a star import, which may bind anything."""
    table = symtable.symtable(text, "<source>", "exec")
    symbols = (s for scope in _scopes(table) for s in scope.get_symbols() if scope is table or s.is_declared_global())
    names = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    starred = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(ast.parse(text)))
    return names | {"*"} if starred else names


def free_names(text: str) -> list[str]:
    """The global names that it reads without binding them, built-in ones included."""
    table, bound = symtable.symtable(text, "<source>", "exec"), bound_names(text)
    symbols = (symbol for scope in _scopes(table) for symbol in scope.get_symbols())
    # symtable takes any scope named "top" for the module, and calls its locals global too.
    read = (s.get_name() for s in symbols if s.is_referenced() and s.is_global() and not s.is_local())
    return [name for name in dict.fromkeys(read) if name not in bound]


def _scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _scopes(child)


# Kernels that were written into a source: those that a cell calls, and a pipeline's stages.

LOADER = "Kernel.from_json"
DIVISIBLE = "kernellab_parts"
"""The name under which a source holds its pipeline, whose parts are timed too."""

_LOADER_CALL = re.compile(re.escape(LOADER) + r"""\('\{"solution": (?:[^'\\]|\\.)*'\)""")


def with_embedded(solution: Solution) -> list[Solution]:
    """The solution, then every kernel within it, each once."""
    found = [solution]
    for outer in found:
        for inner in (inner for file in outer.sources for inner, _ in _embedded(file.content)):
            if inner not in found:
                found.append(inner)
    return found


def all_sources(title: str, source: str) -> Iterator[tuple[str, str]]:
    """A source with its title, then every file and reference of the kernels within it."""
    yield title, source
    for solution, definition in _embedded(source):
        for inner in [*files_of(solution), (f"the reference of {definition.name}", definition.reference)]:
            yield from all_sources(*inner)


def files_of(solution: Solution) -> list[tuple[str, str]]:
    """The title and text of each of its files."""
    return [(solution.name if file == solution.entry_file else file.path, file.content) for file in solution.sources]


def without_embedded(source: str) -> str:
    return _LOADER_CALL.sub(f"{LOADER}(…)", source)


def _embedded(source: str) -> Iterator[tuple[Solution, Definition]]:
    if LOADER not in source:
        return
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError):
        return
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
        match call.args:
            case [ast.Constant(value=str(text))] if ast.unparse(call.func).endswith(LOADER):
                with suppress(ValueError, LookupError, TypeError):  # a cell's author may have written the call
                    data = json.loads(text)
                    yield (
                        Solution.parse(data["solution"], "solution"),
                        Definition.parse(data["definition"], "definition"),
                    )
