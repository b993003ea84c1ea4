"""SOL-ExecBench passes arguments by position, where kernellab also goes by name."""

import ast
import keyword
import re
from collections.abc import Sequence

from ...errors import BadInput
from ...spec.definition import Definition
from ...spec.solution import Solution
from ..parameters import bind, written_signature
from ..scopes import parse


def free_name(wanted: str, text: str) -> str:
    words = set(re.findall(r"\w+", text))
    while wanted in words:
        wanted += "_"
    return wanted


def reference_in_order(definition: Definition) -> str:
    """Its first `def run` has exactly the inputs' names as parameters."""
    tree, inputs = ast.parse(definition.reference), list(definition.inputs)
    runs = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "run"]
    written = written_signature(tree, "run")
    keywords = bind("run", written[0], definition, takes_outputs=False).keywords if written else None
    if keywords is None and [each.arg for each in (*runs[0].args.posonlyargs, *runs[0].args.args)] == inputs:
        return definition.reference
    for name in inputs:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise BadInput(f"SOL-ExecBench needs a parameter of run for each input, and none can be called {name!r}.")
    renamed = free_name("run_as_written", " ".join([definition.reference, *inputs]))
    for run in runs:
        run.name = renamed
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == "run":
            node.id = renamed
    return ast.unparse(tree) + _adapter("run", inputs, renamed, keywords)


def python_in_order(solution: Solution, definition: Definition) -> Solution:
    file, function = solution.entry_file, solution.entry_function
    written = written_signature(parse(file.content, file.path), function)
    takes_outputs = solution.spec.destination_passing_style
    keywords = bind(function, written[0], definition, takes_outputs).keywords if written else None
    if keywords is None:
        return solution
    entry = free_name(f"{function}_in_order", file.content)
    adapted = file.model_copy(update={"content": file.content.rstrip() + _adapter(entry, keywords, function, keywords)})
    spec = solution.spec.model_copy(update={"entry_point": f"{file.path}::{entry}"})
    sources = [adapted if source is file else source for source in solution.sources]
    return solution.model_copy(update={"spec": spec, "sources": sources})


def _adapter(name: str, parameters: Sequence[str], callee: str, keywords: Sequence[str] | None) -> str:
    arguments = parameters if keywords is None else map("=".join, zip(keywords, parameters, strict=True))
    return f"\n\n\ndef {name}({', '.join(parameters)}):\n    return {callee}({', '.join(arguments)})\n"
