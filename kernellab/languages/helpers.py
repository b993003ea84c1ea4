"""Recovering the source of a function or class that an earlier cell defined."""

import ast
import inspect
import linecache
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any


@dataclass(frozen=True)
class Helper:
    name: str | None
    """The name that `text` binds. None if it is a lambda expression."""
    text: str
    line: int
    function: Any = None
    """The plain function under any decorators. None for a class."""
    is_decorated: bool = False


def innermost_function(value: Any) -> FunctionType | None:
    """The user's function under Triton's decorators and those that use `functools.wraps`."""
    while True:
        if type(value).__module__.startswith("triton.") and hasattr(value, "fn"):
            value = value.fn
        elif callable(value) and hasattr(value, "__wrapped__"):
            value = value.__wrapped__
        else:
            return value if isinstance(value, FunctionType) else None


def find_helper(value: Any, cells: Iterable[str]) -> Helper | None:
    """`cells` are the notebook's cells so far, oldest first."""
    if isinstance(value, type):
        methods = (innermost_function(member) for member in vars(value).values())
        files = ["".join(linecache.getlines(method.__code__.co_filename)) for method in methods if method]
        for text in (*files, *reversed(list(cells))):
            for node in reversed(_nodes(text)):
                if isinstance(node, ast.ClassDef) and node.name == value.__qualname__:
                    return Helper(node.name, *_statement(text, node))
        return None
    function = innermost_function(value)
    if function is None:
        return None
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    for node in reversed(_nodes(text)):  # the innermost comes first
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name and _first_line(node) == code.co_firstlineno:
            return Helper(node.name, *_statement(text, node), function, bool(node.decorator_list))
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and _is_source_of(node, function):
            return Helper(None, f"({ast.unparse(node)})", node.lineno, function)
    return None


def _nodes(text: str) -> list[ast.AST]:
    with suppress(SyntaxError, ValueError):
        return list(ast.walk(ast.parse(text)))
    return []


def _first_line(node: ast.FunctionDef | ast.ClassDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


def _statement(text: str, node: ast.FunctionDef | ast.ClassDef) -> tuple[str, int]:
    first = _first_line(node)
    written = textwrap.dedent("\n".join(text.split("\n")[first - 1 : node.end_lineno])) + "\n"
    # A string or comment at the margin defeats dedenting.
    return (written if _nodes(written) else ast.unparse(node) + "\n"), first


def _is_source_of(node: ast.Lambda, function: FunctionType) -> bool:
    """A line can hold several lambdas. The right one's body spans the function's instructions."""
    body = node.body
    spans = [(p[0], p[2], p[1], p[3]) for p in function.__code__.co_positions() if None not in p and p[2] != p[3]]
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    same_parameters = [a.arg for a in node.args.args] == inspect.getfullargspec(function).args
    inside = all(start <= span[:2] and span[2:] <= end for span in spans)  # type: ignore[operator]
    return node.lineno == function.__code__.co_firstlineno and same_parameters and inside
