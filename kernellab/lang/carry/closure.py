"""Closing a cell over what it uses: modules, constants, helpers and kernels from earlier cells go into its source."""

import ast
import builtins
import dataclasses
import enum
import functools
import inspect
import linecache
import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ...errors import BadInput, CompileError
from ...locations import Location, marker
from ..source import LOADER, bound_names, free_names, parse
from . import pruned_above

# Writing a value as a Python expression.

_USUAL_HOMES = ("torch", "torch.nn.functional", "triton", "triton.language", "typing", "operator", "numpy")


class Unwritable(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


def find_importable(value: Any) -> tuple[str, str] | None:
    """The module and name under which another process finds the same object."""
    name = getattr(value, "__name__", None)
    for home in (*_USUAL_HOMES, getattr(value, "__module__", None), type(value).__module__):
        module = sys.modules.get(home) if isinstance(home, str) and is_importable(home) else None
        if isinstance(name, str) and module and vars(module).get(name) is value:
            return module.__name__, name
    return None


def is_importable(module: str) -> bool:
    return module != "__main__" and not module.startswith("kernellab_solution_")


def _is_tensor_method(value: Any) -> bool:
    name, tensor = getattr(value, "__name__", None), getattr(sys.modules.get("torch"), "Tensor", None)
    return isinstance(name, str) and tensor is not None and getattr(tensor, name, None) is value


class Literals:
    def __init__(self, need_module: Callable[[str], str], define: Callable[[Any], str]) -> None:
        """`need_module` imports a module and returns its name. `define` writes a notebook's function or class."""
        self._module, self._define = need_module, define

    def write(self, value: Any) -> str:
        kind, write = type(value), self.write
        if value is None or value is ... or kind in (bool, int, str, bytes, range):
            return repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f'float("{value}")'
        if kind is complex:
            return f"complex({write(value.real)}, {write(value.imag)})"
        if kind is slice:
            return f"slice({write(value.start)}, {write(value.stop)}, {write(value.step)})"
        if kind is dict:
            return "{" + ", ".join(f"{write(key)}: {write(item)}" for key, item in value.items()) + "}"
        if kind is list:
            return f"[{', '.join(map(write, value))}]"
        if kind is tuple:
            return f"({write(value[0])},)" if len(value) == 1 else f"({', '.join(map(write, value))})"
        if kind in (set, frozenset):
            return f"{kind.__name__}([{', '.join(sorted(map(write, value)))}])"
        if isinstance(value, ModuleType) and is_importable(value.__name__):
            return self._module(value.__name__)
        if found := find_importable(value):
            return f"{self._module(found[0])}.{found[1]}"
        if _is_tensor_method(value):
            return f"{self._module('torch')}.Tensor.{value.__name__}"
        return self._library_value(value) or self._record(value) or self._layer(value) or self._define(value)

    def _layer(self, value: Any) -> str | None:
        """A layer of torch.nn that holds nothing but its arguments, such as GELU()."""
        if not type(value).__module__.startswith("torch.nn.modules.") or not hasattr(value, "state_dict"):
            return None
        if value.state_dict():
            return None
        arguments = {key: vars(value)[key] for key in inspect.signature(type(value)).parameters if key in vars(value)}
        with suppress(TypeError):
            # The rebuilt layer must equal this one, which it does not if this has hooks, say.
            if vars(type(value)(**arguments).train(value.training)) == vars(value):
                layer = self._call(type(value), (), arguments)
                return layer if value.training else f"{layer}.eval()"
        return None

    def _library_value(self, value: Any) -> str | None:
        """Goes by the names of types, so that nothing is imported just to be compared with."""
        match type(value).__module__.partition(".")[0], type(value).__name__:
            case "torch", "dtype" | "Size" | "memory_format":
                self._module("torch")
                return repr(value)
            case "torch", "device":
                return f"{self._module('torch')}.device({str(value)!r})"
            case "triton", "constexpr":
                return f"{self._module('triton.language')}.constexpr({self.write(value.value)})"
            case "triton", "dtype":
                return f"{self._module('triton.language')}.dtype({value.name!r})"
            case "triton", "Config":
                return self._call(type(value), (), {key: item for key, item in vars(value).items() if item is not None})
            case "numpy", name if getattr(value, "shape", None) == () and name != "ndarray":
                return f"{self._module('numpy')}.{name}({self.write(value.item())})"
        return None

    def _record(self, value: Any) -> str | None:
        if isinstance(value, PurePath):
            return f"{self._module('pathlib')}.Path({str(value)!r})"
        if isinstance(value, functools.partial):
            return self._call(functools.partial, (value.func, *value.args), value.keywords)
        if isinstance(value, enum.Enum):
            return f"{self.write(type(value))}[{value.name!r}]"
        if isinstance(value, SimpleNamespace):
            return self._call(SimpleNamespace, (), vars(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._call(
                type(value), (), {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
            )
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._call(type(value), (), dict(zip(value._fields, value, strict=True)))
        return None

    def _call(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> str:
        written = [*map(self.write, arguments), *(f"{key}={self.write(item)}" for key, item in keywords.items())]
        return f"{self.write(function)}({', '.join(written)})"


# Finding the source of a function or class that an earlier cell defined.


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


# Finding the formula that gave a constant its value, so that it follows when the names in that are tuned.

_PURE_FUNCTIONS = ("min", "max", "tl.constexpr", "triton.cdiv", "triton.next_power_of_2")
_PLAIN = ast.Name | ast.Constant | ast.BinOp | ast.UnaryOp | ast.IfExp | ast.Compare | ast.Tuple | ast.List | ast.Dict
_SIGNS = ast.operator | ast.unaryop | ast.cmpop | ast.Load
_MAX_EXPONENT = 64


def is_formula(node: ast.AST) -> bool:
    """Whether it is arithmetic on names and literals, which does nothing but give a value."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in _PURE_FUNCTIONS and not node.keywords and all(map(is_formula, node.args))
    return isinstance(node, _PLAIN | _SIGNS) and all(map(is_formula, ast.iter_child_nodes(node)))


def find_derivation(name: str, namespace: Mapping[str, Any]) -> str | None:
    """The latest formula over other numbers that a cell assigned to `name`, if it still gives the present value."""
    formula = _latest_assignment(name, namespace.get("In"))
    if formula is None or not is_formula(formula):
        return None
    functions = {part for call in ast.walk(formula) if isinstance(call, ast.Call) for part in ast.walk(call.func)}
    names = {node.id for node in ast.walk(formula) if isinstance(node, ast.Name) and node not in functions}
    if not names or name in names or not all(_is_number(namespace.get(used)) for used in names):
        return None
    scope = {used: namespace[used] for used in (*names, "tl", "triton") if used in namespace}

    def value_of(node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "<formula>", "eval"), scope)

    with suppress(Exception):
        for node in reversed(list(ast.walk(formula))):  # the numbers may have changed since, and 2 ** N may never end
            is_power = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow | ast.LShift)
            if is_power and value_of(node.right) > _MAX_EXPONENT:  # type: ignore[attr-defined]
                return None
        if not namespace.keys() & {"min", "max"} and repr(value_of(formula)) == repr(namespace[name]):
            return ast.unparse(formula)
    return None


def _is_number(value: Any) -> bool:
    return type(value.value if type(value).__name__ == "constexpr" else value) in (bool, int, float)


def _latest_assignment(name: str, cells: Any) -> ast.expr | None:
    for cell in reversed(cells if isinstance(cells, list) else []):
        with suppress(SyntaxError, ValueError, TypeError):
            for statement in reversed(ast.parse(cell).body if name in cell else []):
                match statement:
                    case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
                        pairs = [(target, value)]
                        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                            pairs = list(zip(target.elts, value.elts, strict=False))
                        for variable, formula in pairs:
                            if isinstance(variable, ast.Name) and variable.id == name:
                                return formula
    return None


# The prelude: the code that goes above a cell, and binds the names that it takes from the notebook.

IMPLICIT_IMPORTS = {"torch": "import torch", "triton": "import triton", "tl": "import triton.language as tl"}
_COME_WITH_TORCH = ("torch.nn", "torch.nn.functional")
_MAX_VALUE_LENGTH = 1_000_000


def close_over(source: str, origin: str, namespace: Mapping[str, Any] | None, imports: Iterable[str] = ()) -> str:
    """A module that runs anywhere. Without a `namespace`, only `torch`, `triton`, `tl` and `imports` are supplied."""
    lines = source.split("\n")
    futures = ""
    for node in parse(marker(origin) + source, origin).body:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":  # these must stay first
            futures += ast.unparse(node) + "\n"
            for line in range(node.lineno, (node.end_lineno or 0) + 1):
                lines[line - 2] = ""
    cell = marker(origin) + "\n".join(lines).rstrip() + "\n"
    return futures + _Prelude(cell, origin, namespace, imports).text() + cell


class _Prelude:
    def __init__(self, cell: str, origin: str, namespace: Mapping[str, Any] | None, imports: Iterable[str]) -> None:
        self._implicit = IMPLICIT_IMPORTS | {line.split()[-1]: line for line in imports}
        self._cell, self._origin, self._namespace = cell, origin, namespace
        self._own_names = bound_names(cell)
        self._own_imports = {
            alias.asname or alias.name.partition(".")[0]
            for node in ast.parse(cell).body
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        }
        self._imports: dict[str, None] = {}
        self._statements: list[str] = []
        self._bound: dict[str, Any] = {}
        self._defined: dict[int, str] = {}
        self._deriving: list[str] = []
        self._unwritable: list[Any] = []
        self._literals = Literals(self._need_module, self._define)

    def text(self) -> str:
        users: list[str] = []  # the cell's name that led to each unwritable value
        for name in free_names(self._cell):
            try:
                self._supply(name, self._namespace or {}, self._cell)
            except Unwritable as error:
                raise BadInput(f"{self._explain(name, error.value)}\n{self._place(name)}") from None
            except RecursionError:
                raise BadInput(f"{name} contains itself, and cannot be written down.\n{self._place(name)}") from None
            except NameError as error:
                if self._namespace is not None and "*" not in self._own_names:
                    user = "" if error.name == name else f", which {name} uses,"
                    message = f"NameError: {error.name}{user} is not defined in this cell or an earlier one."
                    raise CompileError(f"{message}\n{self._place(name)}") from None
            users += [name] * (len(self._unwritable) - len(users))
        parts = ["\n".join(self._imports), *self._statements]
        text = "".join(part.rstrip() + "\n\n" for part in parts if part)
        text = pruned_above(text, self._cell) if self._statements else text
        for number, (name, value) in enumerate(zip(users, self._unwritable, strict=True)):
            if f"_unwritable_{number}_" in text:
                raise BadInput(f"{self._explain(name, value)}\n{self._place(name)}")
        return text

    def _supply(self, name: str, namespace: Mapping[str, Any], user: str) -> None:
        """Write what binds `name`, which the source text `user` reads from `namespace`."""
        if re.fullmatch(r"__\w+__", name):
            return
        if name not in namespace or _stands_in_for_builtin(name, namespace[name]):
            if name in self._implicit:
                self._imports[self._implicit[name]] = None
            elif not _is_builtin(name) and name not in self._own_imports:
                raise NameError(name=name)
            return
        value = namespace[name]
        if isinstance(value, ModuleType):
            self._import_submodules(name, value, user)
        if not self._claim(name, value):
            return
        if isinstance(value, ModuleType) and is_importable(value.__name__):
            self._imports[f"import {_imported_as(value.__name__, name)}"] = None
        elif found := find_importable(value):
            self._imports[f"from {found[0]} import {_imported_as(found[1], name)}"] = None
        elif formula := self._derivation(name, namespace):
            self._statements.append(f"{name} = {formula}")
        else:
            written = self._literals.write(value)
            if len(written) > _MAX_VALUE_LENGTH:
                raise Unwritable(value)
            if written != name:
                self._statements.append(f"{name} = {written}")

    def _derivation(self, name: str, namespace: Mapping[str, Any]) -> str | None:
        """A constant keeps its formula where the names in that can be written down too."""
        if (formula := find_derivation(name, namespace)) is None:
            return None
        names = free_names(formula)
        is_circular = any(used in self._deriving for used in names)
        is_taken = any(self._bound.get(used, namespace.get(used)) is not namespace.get(used) for used in names)
        if is_circular or is_taken or self._own_names & (set(names) - (self._own_imports & IMPLICIT_IMPORTS.keys())):
            return None
        self._deriving.append(name)
        for used in names:
            self._supply(used, namespace, formula)
        self._deriving.pop()
        return formula

    def _claim(self, name: str, value: Any) -> bool:
        """Reserve a global name for `value`. False if it has been already."""
        if name in self._bound and self._bound[name] is value:
            return False
        same_import = name in self._own_imports and (isinstance(value, ModuleType) or find_importable(value))
        if name in self._bound or (name in self._own_names and not same_import):
            reason = "a helper from an earlier cell uses the notebook's, and the two would become one"
            raise BadInput(f"Rename {name} in this cell: {reason}.\n{self._place(name)}")
        self._bound[name] = value
        return True

    def _need_module(self, module: str) -> str:
        self._imports[f"import {module}"] = None
        return module

    def _import_submodules(self, name: str, module: ModuleType, user: str) -> None:
        """`import scipy.special` leaves only the name scipy behind."""
        for chain in re.findall(rf"(?<![\w.]){name}((?:\.\w+)+)", user):
            path = module.__name__
            for part in chain.split(".")[1:]:
                path += f".{part}"
                is_needless = part.startswith("_") or path in _COME_WITH_TORCH
                if getattr(sys.modules.get(path), "__spec__", None) and not is_needless:
                    self._imports[f"__import__({path!r})"] = None

    def _define(self, value: Any) -> str:
        """Write down a kernel, or a function or class of the notebook's, and return an expression for it."""
        if hasattr(type(value), "_to_json"):
            return f"{self._need_module('kernellab')}.{LOADER}({value._to_json()!r})"
        if hasattr(type(value), "_to_arguments"):  # a pipeline, or a stage of one
            arguments = (f"{key}={self._literals.write(item)}" for key, item in value._to_arguments().items())
            return f"{self._need_module('kernellab')}.{value._PUBLIC_NAME}({', '.join(arguments)})"
        if id(value) in self._defined:
            return self._defined[id(value)]
        if isinstance(value, type) and value.__bases__ == (tuple,) and hasattr(value, "_fields"):
            layout = (
                f"{value.__name__!r}, {value._fields!r}, defaults={self._literals.write(value.__new__.__defaults__)}"
            )
            if not any(isinstance(item, FunctionType) and name[0] != "_" for name, item in vars(value).items()):
                return f"{self._need_module('collections')}.namedtuple({layout})"
        helper = find_helper(value, (self._namespace or {}).get("In", ()))
        if helper is None:  # an error, unless it is in an entry that nothing uses
            self._unwritable.append(value)
            return f"_unwritable_{len(self._unwritable) - 1}_"
        if helper.function not in (None, value) and not helper.is_decorated:  # wrapped after it was defined
            if type(value).__name__ != "JITFunction":
                raise Unwritable(value)
            return f"{self._need_module('triton')}.jit({self._define(helper.function)})"
        # A name that now means something else, or is the cell's own, cannot be bound at the top level.
        namespace = helper.function.__globals__ if helper.function else self._namespace or {}
        enclosed = _enclosed_values(helper)
        if helper.name and not enclosed and namespace.get(helper.name) is value and helper.name not in self._own_names:
            self._claim(helper.name, value)
            self._defined[id(value)] = helper.name
            self._supply_for(helper, namespace, enclosed)
            self._statements.append(
                marker("an earlier cell", helper.line) + helper.text + self._defaults(helper, value)
            )
            return helper.name
        name = self._defined[id(value)] = f"_helper_{len(self._defined)}"
        self._supply_for(helper, namespace, enclosed)
        body = "".join(f"{key} = {self._enclosed(f'{key}_of{name}', item)}\n" for key, item in enclosed.items())
        body += (helper.text if helper.name else f"function = {helper.text}\n") + self._defaults(helper, value)
        body += f"return {helper.name or 'function'}\n"
        self._statements.append(
            f"{marker('a helper from an earlier cell')}def {name}():\n{textwrap.indent(body, '    ')}{name} = {name}()"
        )
        return name

    def _enclosed(self, name: str, value: Any) -> str:
        """A container is bound at the top level, where pruning can leave out its unused entries."""
        written = self._literals.write(value)
        if isinstance(ast.parse(written, mode="eval").body, ast.Dict | ast.List | ast.Tuple | ast.Call):
            self._statements.append(f"{name} = {written}")
            return name
        return written

    def _supply_for(self, helper: Helper, namespace: Mapping[str, Any], enclosed: Mapping[str, Any]) -> None:
        for name in free_names(helper.text):
            if name not in enclosed:
                self._supply(name, namespace, helper.text)

    def _defaults(self, helper: Helper, value: Any) -> str:
        """Defaults were worked out when the function was defined, from names that may have changed since."""
        if helper.function is not value or not value.__defaults__:
            return ""
        arguments = next(node for node in ast.walk(ast.parse(helper.text)) if isinstance(node, ast.arguments))
        pairs = zip(arguments.defaults, value.__defaults__, strict=False)
        if all(isinstance(node, ast.Constant) or _still_names(node, held, value.__globals__) for node, held in pairs):
            return ""
        return f"{helper.name or 'function'}.__defaults__ = {self._literals.write(value.__defaults__)}\n"

    def _explain(self, name: str, value: Any) -> str:
        holder = next((key for key, item in reversed(self._bound.items()) if item is value), None)
        kind = f"a {type(value).__name__}"
        subject = f"{name} is {kind}" if holder == name else f"{name} uses {holder + ', ' if holder else ''}{kind}"
        advice = "Make it an input of the definition, or create it in this cell."
        if callable(value) and innermost_function(value):
            subject, advice = (
                f"{subject} that was wrapped after its `def`,",
                "Wrap it in this cell, or with a decorator.",
            )
        return f"{subject} from an earlier cell, which cannot be written into the kernel's source. {advice}"

    def _place(self, name: str) -> Location:
        nodes = ast.walk(ast.parse(self._cell))
        uses = [(n.lineno, n.col_offset) for n in nodes if isinstance(n, ast.Name) and n.id == name]
        line, column = min(uses, default=(2, None))
        return Location.in_lines(self._cell.split("\n"), line, self._origin, column)


def _imported_as(original: str, name: str) -> str:
    return name if name == original else f"{original} as {name}"


def _still_names(node: ast.expr, value: Any, namespace: Mapping[str, Any]) -> bool:
    return isinstance(node, ast.Name) and node.id in namespace and namespace[node.id] is value


def _is_builtin(name: str) -> bool:
    return hasattr(builtins, name) or name in ("exit", "quit")  # IPython hides these two while a cell runs


def _stands_in_for_builtin(name: str, value: Any) -> bool:
    """IPython puts its own `open`, `exit` and `quit` into every notebook."""
    home = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else type(value).__module__
    return _is_builtin(name) and home.startswith("IPython.")


def _enclosed_values(helper: Helper) -> dict[str, Any]:
    """What a nested function took from the function around it."""
    if helper.function is None:
        return {}
    cells = zip(helper.function.__code__.co_freevars, helper.function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if name != helper.name}
