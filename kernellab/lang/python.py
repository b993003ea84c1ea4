"""Kernels that are Python source with a function `run`: the languages, and packaging, binding and importing one."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from inspect import Parameter, Signature
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .. import hooks
from ..cache import cached
from ..errors import BadInput, CompileError
from ..files import write_text
from ..locations import Location, marker
from ..spec.definition import GPU_MODE, Definition
from ..spec.problem import OF_A_RANK, RANK, Problem
from ..spec.solution import BuildSpec, Solution, SourceFile
from .base import Built, Language
from .carry import local_modules
from .carry.closure import close_over, is_importable
from .source import bound_names, parse, unused_name

if TYPE_CHECKING:
    from ..device.base import Device

_ENTRY = "main.py"


class Python(Language):
    """Any Python that defines `run`. A library that is used from Python can subclass it and keep all its methods."""

    names = ("python",)
    title = "Python"
    suffixes = (".py",)
    imports: tuple[str, ...] = ()
    """Those that a cell need not write, beside torch's and Triton's."""

    def package(self, source: str, definition: Definition, name: str, namespace: Mapping[str, Any] | None) -> Solution:
        return self.package_as(source, definition, name, f"kernel {name}", namespace)

    def package_as(
        self, source: str, definition: Definition, name: str, origin: str, namespace: Mapping[str, Any] | None
    ) -> Solution:
        """`origin` is what messages call the source."""
        solution = self._without_modules(source, definition, name, origin, namespace)
        return solution if namespace is None else _with_modules(solution, [Path()])

    def package_file(self, source: str, file: Path, definition: Definition) -> Solution:
        try:
            solution = self._without_modules(source, definition, file.stem, file.name, None)
        except CompileError:  # this is a verdict, which comes when it is built
            spec = BuildSpec(languages=[self._stated_name(may_use_triton=True)], entry_point=f"{file.name}::run")
            sources = [SourceFile(path=file.name, content=source)]
            return Solution(name=file.stem, definition=definition.name, spec=spec, sources=sources)
        return _with_modules(solution, [file.parent], [file.name])  # an import of its own name means a library

    def check(self, solution: Solution, definition: Definition) -> None:
        file, takes_outputs = solution.entry_file, solution.spec.destination_passing_style
        with suppress(CompileError):  # this is a verdict, and not bad input
            tree = parse(file.content, file.path)
            _written_binding(tree, file.content, file.path, solution.entry_function, definition, takes_outputs)

    def build(self, solution: Solution, definition: Definition, device: Device) -> Built:
        module = import_sources(solution.sources, solution.entry_file.path)
        return _built(module, solution.entry_function, definition, solution.spec.destination_passing_style)

    def _without_modules(
        self, source: str, definition: Definition, name: str, origin: str, namespace: Mapping[str, Any] | None
    ) -> Solution:
        text = close_over(source, origin, namespace, self.imports)
        tree = parse(text, origin)
        libraries = {"torch"} | (_imported(tree) & {"triton", "kernellab"})
        text, added = (_adapt_custom_kernel if GPU_MODE in definition.tags else _adapt_model_new)(
            text, origin, definition
        )
        entry = _RUNS_SUBMISSION if f"def {_RUNS_SUBMISSION}(" in text else "run"
        binding = (
            _written_binding(tree, text, origin, entry, definition, takes_outputs=None) if entry == "run" else None
        )
        spec = BuildSpec(
            languages=[self._stated_name("triton" in libraries)],
            entry_point=f"{_ENTRY}::{entry}",
            destination_passing_style=binding is not None and binding.takes_outputs,
            dependencies=sorted(libraries),
        )
        sources = [SourceFile(path=_ENTRY, content=text), *added]
        return Solution(name=name, definition=definition.name, spec=spec, sources=sources)

    def _stated_name(self, may_use_triton: bool) -> str:
        """The name for `spec.languages`. SOL-ExecBench has no "python", so plain Python goes by its imports."""
        if type(self) is not Python:
            return self.names[0]
        return "triton" if may_use_triton else "pytorch"


class PyTorch(Python):
    names = ("pytorch",)
    title = "PyTorch"


class Triton(Python):
    names = ("triton",)
    title = "Triton"
    must_launch = True


def _with_modules(solution: Solution, homes: list[Path], hidden: Iterable[str] = ()) -> Solution:
    entry, *others = solution.sources
    provided = [SourceFile(path=path, content="") for path in (*hidden, *(other.path for other in others))]
    return solution.model_copy(update={"sources": [entry, *local_modules([[entry, *provided]], homes), *others]})


def _imported(tree: ast.Module) -> set[str]:
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}


# Which parameter of `run` takes which of the definition's inputs and outputs.


@dataclass(frozen=True)
class ParameterBinding:
    takes_outputs: bool
    keywords: list[str] | None
    """The parameter for each argument, where passing them in order will not do."""
    of_rank: tuple[str, ...] = ()
    """Which of `rank` and `mesh` a sharded kernel takes. For a GPU MODE problem it may be `axes`."""

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        keywords = self.keywords
        if keywords is None:
            return function
        return lambda *arguments: function(**dict(zip(keywords, arguments, strict=True)))


def bind(name: str, signature: Signature, definition: Definition, takes_outputs: bool | None) -> ParameterBinding:
    """Bind by name where the names are the definition's, and otherwise by position.

    If `takes_outputs` is None, it is inferred from the parameters.
    """
    inputs, outputs = list(definition.inputs), list(definition.outputs)
    parameters = {p.name: p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    in_order = [p.name for p in parameters.values() if p.kind != p.KEYWORD_ONLY]
    offered = OF_A_RANK if definition.mesh else ("axes",) if GPU_MODE in definition.tags else ()
    of_rank = tuple(n for n in offered if n in parameters and n not in inputs + outputs)
    parameters = {name: parameter for name, parameter in parameters.items() if name not in of_rank}
    positional = [name for name in in_order if name in parameters]
    required = [p.name for p in parameters.values() if p.default is p.empty]
    takes_more = any(p.kind == p.VAR_POSITIONAL for p in signature.parameters.values())

    for_inputs = inputs if set(inputs) <= parameters.keys() else positional[: len(inputs)]
    rest = [parameter for parameter in parameters if parameter not in for_inputs]
    stated = takes_outputs is not None
    if takes_outputs is None:
        takes_outputs = any(parameter in required for parameter in rest)
    for_outputs = (outputs if set(outputs) <= set(rest) else rest[: len(outputs)]) if takes_outputs else []
    chosen, wanted = for_inputs + for_outputs, inputs + (outputs if takes_outputs else [])

    misplaced = any(mine != its and mine in (*inputs, *outputs) for mine, its in zip(chosen, wanted, strict=False))
    too_few = len(chosen) < len(wanted) and not takes_more
    defaulted = any(parameter not in required for parameter in for_outputs)
    if too_few or not set(required) <= set(chosen) or (not stated and (misplaced or defaulted)):
        returning, passing = (f"{name}({', '.join(names)})" for names in (inputs, inputs + outputs))
        if not stated:
            advice = (
                f"Write {returning} and return the outputs, or {passing} and fill them. Other parameters need defaults."
            )
        elif takes_outputs:
            advice = f"Write {passing}, or set spec.destination_passing_style to false if it returns the outputs."
        else:
            advice = f"It must be {returning}."
        raise BadInput(f"{name}({', '.join(parameters)}) does not fit {definition.name}. {advice}")
    return ParameterBinding(takes_outputs, None if chosen == in_order[: len(chosen)] else chosen, of_rank)


def calling(function: Callable[..., Any], definition: Definition) -> tuple[str, dict[str, Any], str]:
    """A cell whose `run` calls a function, the namespace that it needs, and the function's name."""
    owner, member = _home_of(function)
    own_name = member.removeprefix("ops.aten.") or getattr(function, "__name__", "function")
    names, keywords = list(definition.inputs), None
    if signature := _signature_of(function):
        binding = bind(own_name, signature, definition, None)
        names, keywords = [*names, *(definition.outputs if binding.takes_outputs else ())], binding.keywords
    passed = [f"{keyword}={value}" for keyword, value in zip(keywords, names, strict=True)] if keywords else names
    name = unused_name("given", names.__contains__)
    call = f"{'.'.join(filter(None, [name, member]))}({', '.join(passed)})"
    return f"def run({', '.join(names)}):\n    return {call}\n", {name: owner}, own_name


def _home_of(function: Callable[..., Any]) -> tuple[Any, str]:
    """The class or module that holds it, and its name there, if it cannot tell itself. A torch operator cannot."""
    if isinstance(owner := getattr(function, "__self__", None), type):  # as in Function.apply
        return owner, function.__name__
    if type(function).__name__ in ("OpOverload", "OpOverloadPacket"):
        import torch

        from ..compat import custom_operator

        if (path := f"ops.{function}").startswith("ops.aten."):
            return torch, path
        function = custom_operator("::".join(path.split(".")[1:3])) or function  # its module has to be imported
    is_anonymous = not hasattr(function, "__name__") and not isinstance(function, functools.partial)
    for home, module in list(sys.modules.items()) if is_anonymous else ():
        for name, value in list(getattr(module, "__dict__", {}).items()) if is_importable(home) else ():
            if value is function:
                return module, name
    return function, ""


def written_signature(tree: ast.Module, name: str) -> tuple[Signature, int] | None:
    """A function's signature and line, read without running anything. It sees through `run = wrapper(function)`."""
    for position in reversed(range(len(tree.body))):
        match node := tree.body[position]:
            case ast.FunctionDef() if node.name == name:
                return _signature(node.args), node.lineno
            case ast.Assign(targets=[ast.Name(id=target)], value=value) if target == name:
                while isinstance(value, ast.Call) and len(value.args) == 1 and "partial" not in ast.unparse(value.func):
                    value = value.args[0]
                if isinstance(value, ast.Lambda):
                    return _signature(value.args), node.lineno
                earlier = ast.Module(tree.body[:position], [])
                return written_signature(earlier, value.id) if isinstance(value, ast.Name) else None
    return None


def _signature(arguments: ast.arguments) -> Signature:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[Parameter.empty] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    parameters = [
        Parameter(a.arg, Parameter.POSITIONAL_OR_KEYWORD, default=d) for a, d in zip(positional, defaults, strict=True)
    ]
    if arguments.vararg:
        parameters.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(Parameter(argument.arg, Parameter.KEYWORD_ONLY, default=default or Parameter.empty))
    return Signature(parameters)


def _signature_of(function: Callable[..., Any]) -> Signature | None:
    with suppress(ValueError):  # built-in functions, such as torch.add, tell nothing
        return inspect.signature(function)
    return None


def _built(module: ModuleType, name: str, definition: Definition, takes_outputs: bool) -> Built:
    function = getattr(module, name, None)
    if not callable(function):
        raise CompileError(f"The kernel defines no function {name}.")
    if not (signature := _signature_of(function)):
        return Built(function, takes_outputs, vars(module))
    binding = bind(name, signature, definition, takes_outputs)

    def for_rank(axes: Mapping[str, int]) -> Callable[..., Any]:
        values: dict[str, Any] = {key: axes[RANK] if key == RANK else axes for key in binding.of_rank}
        if "mesh" in values:
            values["mesh"] = hooks.device_mesh(*definition.mesh or ())
        return binding.adapt(functools.partial(function, **values))

    return Built(binding.adapt(function), takes_outputs, vars(module), for_rank if binding.of_rank else None)


def _written_binding(
    tree: ast.Module, text: str, origin: str, name: str, definition: Definition, takes_outputs: bool | None
) -> ParameterBinding | None:
    written = written_signature(tree, name)
    if written is None:
        if name not in (names := bound_names(text)) and "*" not in names:
            inputs = ", ".join(definition.inputs)
            raise BadInput(f"{origin} defines no {name}. Add `def {name}({inputs}):`, returning the outputs.")
        return None
    try:
        return bind(name, written[0], definition, takes_outputs)
    except BadInput as error:
        raise BadInput(f"{error}\n{Location.in_lines(text.split(chr(10)), written[1], origin)}") from None


# A KernelBench solution defines the class ModelNew, and is given a `run`.

TAG = "kernelbench-file"
"""Marks a definition whose reference was made from a KernelBench file."""

# The solution gets its own copy of the reference, in which ModelNew takes the place of Model.
_ADAPTER = '''\
import torch as _torch

import kernelbench_problem as _problem


def _seeded(seed, make=None):
    """As KernelBench builds a model. What it leaves uninitialised is the same every time."""
    was_deterministic = _torch.are_deterministic_algorithms_enabled()
    with _torch.random.fork_rng():
        _torch.manual_seed(seed)
        _torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return _problem._model.build(make)
        finally:
            _torch.use_deterministic_algorithms(was_deterministic)


def _is_changed(own, original):
    """Whether it was drawn as Model's was, and then scaled or shifted."""
    pair = _torch.stack([tensor.detach().flatten()[:4096].cpu().double() for tensor in (own, original)])
    return pair.shape[1] > 8 and not _torch.equal(*pair) and _torch.corrcoef(pair)[0, 1].abs() > 0.999


def _model_new():
    def make():
        return ModelNew(*_problem.get_init_inputs()).to("cuda" if _torch.cuda.is_available() else "cpu")

    wanted, has_statistics = _seeded(0)[1], _problem._model.keeps_statistics
    _problem._model.keeps_statistics = True
    try:
        model, found, places = _seeded(0, make)
        kept = [path for path in found if has_statistics or not path.endswith(("_mean", "_var", "_tracked"))]
        order = list(wanted) if wanted.keys() <= found.keys() else kept
        own = [path for path in kept if path not in order]
        again = _seeded(1, make)[1] if own else {}
    finally:
        _problem._model.keeps_statistics = has_statistics
    if [found[path].shape for path in order] != [tensor.shape for tensor in wanted.values()]:
        ours, theirs = (", ".join(f"{p}{list(t.shape)}" for p, t in each.items()) or "none" for each in (found, wanted))
        why = f"it needs their names or their order, and their shapes. Model has {theirs}; ModelNew has {ours}"
    else:
        prepared = [path for path in own if not found[path].isclose(again[path], 0, 0, equal_nan=True).all()]
        prepared += [path for path, original in zip(order, wanted.values()) if _is_changed(found[path], original)]
        if not prepared:
            return model, wanted, [dict(zip(found, places))[path] for path in order]
        why = f"its constructor cannot prepare {', '.join(prepared)}. Do that in forward"
    from kernellab.errors import Unsupported

    raise Unsupported(f"ModelNew is lent the tensors of Model, so {why}. Or define run, which takes them as inputs.")


_problem._model.hollow = _model_new
run = _problem.run
'''


def _adapt_model_new(text: str, origin: str, definition: Definition) -> tuple[str, list[SourceFile]]:
    """The source with a `run` for its ModelNew, and the files that this needs. Any other source stays as it is."""
    names = bound_names(text)
    if "custom_kernel" in names and "run" not in names:  # the problem was not read from a GPU MODE folder
        inputs = ", ".join(definition.inputs)
        adapter = f"def run({inputs}):\n    return custom_kernel(({inputs}))\n"
        return f"{text.rstrip()}\n\n\n{marker(f'what kernellab adds to {origin}')}{adapter}", []
    if "run" in names or "ModelNew" not in names:
        return text, []
    if TAG not in definition.tags:
        raise BadInput(
            f"{origin} defines ModelNew, but {definition.name} is not from a KernelBench file. "
            f"Add `def run({', '.join(definition.inputs)}):`, returning the outputs."
        )
    problem = SourceFile(path="kernelbench_problem.py", content=definition.reference)
    return f"{text.rstrip()}\n\n\n{marker(f'what kernellab adds to {origin}')}{_ADAPTER}", [problem]


# A GPU MODE submission defines `custom_kernel(data)`, and is given a `run`.

_RUNS_SUBMISSION = "run_custom_kernel"  # it may have a `run` of its own
_FOR_CUSTOM_KERNEL = """\
import gpumode_problem as _problem


def {1}({0}, *, axes):
    return _problem.unpack(custom_kernel(_problem.pack({0}, axes)))
"""


def _adapt_custom_kernel(text: str, origin: str, definition: Definition) -> tuple[str, list[SourceFile]]:
    """Any kernel may import the problem's files, as for the types in task.py."""
    files = [SourceFile(path=path, content=content) for path, content in (definition.modules or {}).items()]
    if "custom_kernel" not in bound_names(text):
        return text, files
    adapter = marker(f"what kernellab adds to {origin}") + _FOR_CUSTOM_KERNEL.format(
        ", ".join(definition.inputs), _RUNS_SUBMISSION
    )
    return f"{text.rstrip()}\n\n\n{adapter}", [
        *files,
        SourceFile(path="gpumode_problem.py", content=definition.reference),
    ]


# A definition's reference, which is run as a Python kernel too.

_COMPILE_BASELINE = """

import torch

run = torch.compile(run, dynamic=False)
"""


def reference_solution(definition: Definition, compiled: bool = False) -> Solution:
    """The definition's reference as a kernel like any other, or `torch.compile` of it."""
    content = definition.reference + (_COMPILE_BASELINE if compiled else "")
    modules = [SourceFile(path=path, content=text) for path, text in (definition.modules or {}).items()]
    entry = unused_name("reference", lambda name: f"{name}.py" in (definition.modules or ())) + ".py"
    return Solution(
        name="torch.compile" if compiled else "reference",
        definition=definition.name,
        spec=BuildSpec(languages=["pytorch"], entry_point=f"{entry}::run", destination_passing_style=False),
        sources=[SourceFile(path=entry, content=content), *modules],
    )


def import_reference(definition: Definition) -> ModuleType:
    solution = reference_solution(definition)
    return import_sources(solution.sources, solution.entry_file.path)


def compiles(solution: Solution) -> bool:
    """Whether it uses torch.compile, whose kernels are not emulated."""
    for source in solution.sources:
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse(source.content)) if "compile" in source.content else ():
                if isinstance(node, ast.Attribute) and ast.unparse(node) == "torch.compile":
                    return True
                if isinstance(node, ast.ImportFrom) and re.match(r"from torch import .*\bcompile\b", ast.unparse(node)):
                    return True
    return False


def reference_modules(problem: Problem, solutions: Iterable[Solution | None] = (), **options: bool) -> list[SourceFile]:
    """The user's modules that the reference imports, or that `solutions` import and do not hold.

    They are from the problem's folder, the current one or Python's path. `options` are those of `local_modules`.
    """
    importers = [reference_solution(problem.definition), *filter(None, solutions)]
    homes = [*filter(None, [problem._home]), Path()]
    return local_modules((solution.sources for solution in importers), homes, **options)


def home_modules(problem: Problem) -> list[SourceFile]:
    """What a worker on this machine needs beyond the notebook's own path: the modules in a loaded problem's folder."""
    return reference_modules(problem, prunes=False) if problem._home else []


# Importing a solution's files, apart from every other solution's.

_loads = itertools.count()


def write_sources(sources: Sequence[SourceFile]) -> Path:
    """A folder named by its contents. Triton reads a kernel's source from its file, and so do error messages."""

    def write(folder: Path) -> None:
        for source in sources:
            write_text(folder / source.path, source.content)
        # A file by this name keeps Python from adding bytecode, which the cache could not vouch for.
        for parent in {(folder / source.path).parent for source in sources}:
            (parent / "__pycache__").touch()

    return cached("sources", [(source.path, source.content) for source in sources], write)


def import_sources(sources: Sequence[SourceFile], entry: str) -> ModuleType:
    """Run the file `entry` afresh, inside a package of its own. `import utils` there finds its own utils.py."""
    folder, entry_path = write_sources(sources), PurePosixPath(entry)
    package = f"kernellab_solution_{next(_loads)}"
    homes: dict[str, str] = {}  # for each name that the solution's files provide, the package that holds it
    for base in (PurePosixPath(), entry_path.parent):
        for path in (PurePosixPath(source.path) for source in sources):
            if path.suffix == ".py" and path != entry_path and path.is_relative_to(base):
                homes[path.relative_to(base).parts[0].removesuffix(".py")] = ".".join([package, *base.parts])

    def own_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in homes:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{homes[top]}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{homes[top]}.{top}"]

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            if homes:
                vars(module)["__builtins__"] = {**vars(builtins), "__import__": own_import}
            exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))

    for inner in {folder / parent for source in sources for parent in PurePosixPath(source.path).parents}:
        sys.path_importer_cache[str(inner)] = FileFinder(str(inner), (Loader, [".py"]))
    sys.modules[package] = module_from_spec(ModuleSpec(package, None, is_package=True))
    sys.modules[package].__path__ = [str(folder)]

    name = ".".join([package, *entry_path.parent.parts, entry_path.stem.replace(".", "_")])
    loader = Loader(name, str(folder / entry))
    spec = spec_from_file_location(name, folder / entry, loader=loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module
