"""Launch lines and axis expressions, written as C++."""

import ast
import re
from collections.abc import Callable

_INFIX = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.LShift: "<<", ast.RShift: ">>"}
_CALLED = {ast.FloorDiv: "floor_div", ast.Mod: "floor_mod", ast.Pow: "power"}
_FUNCTIONS = {"cdiv": "cdiv", "min": "least", "max": "most"}
# Each comes before those that it calls.
_HELPERS = {
    "cdiv": "-floor_div(-a, b)",
    "floor_mod": "a - floor_div(a, b) * b",
    "floor_div": "std::floor(double(a) / b)",
    "power": "std::pow(double(a), double(b))",
    "least": "a < b ? a : b",
    "most": "a < b ? b : a",
}


def as_cxx(tree: ast.expr, name_of: Callable[[str], str], keeps_fractions: bool = False) -> str:
    """A launch line's `/` divides as in C++, and an axis's `keeps_fractions`."""

    def operand(node: ast.expr) -> str:
        is_compound = isinstance(node, ast.UnaryOp) or (isinstance(node, ast.BinOp) and type(node.op) in _INFIX)
        return f"({write(node)})" if is_compound else write(node)

    def write(node: ast.expr) -> str:
        match node:
            case ast.Name(id=name):
                return name_of(name)
            case ast.Constant(value=int() | float() as value):
                return literal(value)
            case ast.UnaryOp(op=op, operand=inner):
                return ("-" if isinstance(op, ast.USub) else "+") + operand(inner)
            case ast.BinOp(left=left, op=ast.Div(), right=right) if keeps_fractions:
                return f"double({write(left)}) / {operand(right)}"
            case ast.BinOp(left=left, op=ast.Pow(), right=ast.UnaryOp() as right):
                return f"power(double({write(left)}), {write(right)})"
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _CALLED:
                return f"{_CALLED[type(op)]}({write(left)}, {write(right)})"
            case ast.BinOp(left=left, op=op, right=right):
                return f"{operand(left)} {_INFIX[type(op)]} {operand(right)}"
            case ast.Call(func=ast.Name(id=name), args=[*earlier, last]):
                first = earlier[0] if len(earlier) == 1 else ast.Call(node.func, earlier, [])
                return f"{_FUNCTIONS[name]}({write(first)}, {write(last)})"
            case ast.Tuple(elts=parts):
                return ", ".join(map(write, parts))
        raise AssertionError(f"the parser let {ast.unparse(node)} through")

    return write(tree)


def literal(value: float) -> str:
    text = f"{value}L" if isinstance(value, int) else repr(value)
    return f"({text})" if value < 0 else text


def helpers_for(code: str) -> list[str]:
    """The definitions of the functions that `code` calls."""
    lines: list[str] = []
    for name, value in _HELPERS.items():
        if re.search(rf"\b{name}\(", "\n".join([code, *lines])):
            head = f"template <class A, class B> static auto {name}(A a, B b)"
            lines.insert(0, f"{head} {{ return decltype(a + b)({value}); }}")
    return lines
