"""The pages that `%definition` and `%%kernel` show: the list of problems, one problem, and one kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .. import hooks
from ..errors import plural
from ..hooks import Displayed
from ..lang import BY_NAME, language_of
from ..lang.carry.uses import carried_whole
from ..lang.python import reference_modules
from ..lang.source import with_embedded
from ..locations import without_markers
from ..spec.definition import ConstAxis, Definition, ExprAxis
from ..spec.inputs import describe_random
from ..spec.problem import Problem, problem_warnings
from ..spec.workload import CustomInput, SafetensorsInput, ScalarInput, Workload
from .blocks import Block, Line, Listing, Table, Words, note

if TYPE_CHECKING:
    from ..lang.kernel import Kernel

_MAX_WORKLOADS = 8


@dataclass(repr=False)
class Catalog(Displayed):
    problems: list[Problem]


def catalog_page(catalog: Catalog) -> Iterator[Block]:
    rows = [
        [
            Words(problem.name),
            Words(f"run({', '.join(problem.definition.inputs)})"),
            Words((problem.definition.description or "").partition("\n")[0]),
        ]
        for problem in catalog.problems
    ]
    yield Table(["problem", "reference", "what it computes"], rows)
    yield note("Choose one with %definition NAME.")


def problem_page(problem: Problem) -> Iterator[Block]:
    definition, workloads = problem.definition, problem.workloads
    yield Line(Words(problem.name), Words(definition.description or ""))
    rows = []
    for name, spec in definition.inputs.items():
        sources = dict.fromkeys(_source(definition, workload, name) for workload in workloads)
        rows.append(["input", name, str(spec), _first_of(list(sources), limit=3)])
    rows += [["output", name, str(spec), ""] for name, spec in definition.outputs.items()]
    yield Table(["", "name", "type", "values"], [list(map(Words, row)) for row in rows])
    fixed = [f"{name}={axis.value}" for name, axis in definition.axes.items() if isinstance(axis, ConstAxis)]
    fixed += [
        f"{n}={a.expression}" for n, a in definition.axes.items() if isinstance(a, ExprAxis) and n != a.expression
    ]
    if fixed:
        yield Line(None, Words(f"Fixed axes: {', '.join(fixed)}"))
    count = plural(len(workloads), "workload")
    labels = [w.describe() + (" (GPU-sized)" if w.gpu_sized else "") for w in workloads if w.point]
    yield Line(None, Words(f"{count}: {_first_of(labels, _MAX_WORKLOADS)}" if labels else count))
    if definition.mesh and workloads:
        yield from hooks.shard_view.of_workload(definition, workloads[0])
    yield from map(note, problem_warnings(problem))
    yield from _taken_whole([definition.reference, *(module.content for module in reference_modules(problem))])
    yield Listing(Words("The reference"), without_markers(definition.reference).strip(), is_open=False)


def kernel_page(kernel: Kernel) -> Iterator[Block]:
    spec, definition = kernel.solution.spec, kernel.problem.definition
    if kernel._is_only_launched_by_hand:
        launches, advice = language_of(kernel.solution).describe_launches(kernel.solution)
        for launch in launches:
            yield Line(Words(f"{kernel.name}.{launch}"), Words("launches by hand."))
        yield note(advice)
        return
    named = BY_NAME.get(next(iter(spec.languages), ""))
    language = named.title if named else "/".join(spec.languages)
    call = f"{kernel.name}({', '.join(definition.inputs)})"
    yield Line(Words(call), Words(f"is a {language} kernel for {definition.name}."))
    yield from _taken_whole(source.content for part in with_embedded(kernel.solution) for source in part.sources)


def _taken_whole(texts: Iterable[str]) -> Iterator[Block]:
    if names := carried_whole(texts):
        yield note(
            f"Taken whole: {', '.join(names)}. kernellab cannot tell which parts of it the code uses, so reports, "
            "exports and cluster jobs will contain all of it."
        )


def _first_of(texts: list[str], limit: int) -> str:
    return "; ".join(texts if len(texts) <= limit else [*texts[:limit], "…"])


def _source(definition: Definition, workload: Workload, name: str) -> str:
    source, spec = workload.inputs.get(name), definition.inputs[name]
    if isinstance(source, ScalarInput):
        return str(source.value)
    if isinstance(source, SafetensorsInput):
        return "from a safetensors file"
    if isinstance(source, CustomInput):
        return "from the generator"
    own = describe_random(definition, name, spec.resolve_shape(definition.resolve_axes(workload.axes)))
    own = own if spec.default is None else str(spec.default)
    return f"from the generator, else {own}" if source is None and definition.custom_inputs_entrypoint else own
