"""Exports that are one Python file: a module with a torch operator, and submissions for GPU MODE and KernelBench."""

import ast
import hashlib
import keyword
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ....errors import BadInput, KernelLabError
from ....files import Output
from ....lang.python import TAG, home_modules
from ....lang.source import as_identifier, bound_names
from ....locations import without_markers
from ....run.job import Job
from ....spec.base import is_float
from ....spec.definition import GPU_MODE, Definition
from ....spec.inputs import input_files
from ....spec.problem import Problem
from ....spec.settings import Settings
from ....spec.solution import Solution
from ....worker import Worker
from ....worker.messages import WorkerError
from .source import allocations, checks, in_own_scope, literal, own_text, standalone, tensor_inputs

if TYPE_CHECKING:
    from ....worker.harness import Harness

_Written = tuple[str, list[str]]
"""The text, and warnings."""


def export_file(solution: Solution, problem: Problem, path: Path, form: str) -> list[str]:
    """It replaces only the same export, and only if nobody has edited that. Returns warnings."""
    if path.suffix != ".py":
        raise BadInput(
            f"An export as {form} is one file. Name it, as in {as_identifier(solution.name)}.py, not {path}."
        )

    def mark(text: bytes) -> bytes:
        digest = hashlib.sha256(text).hexdigest()[:12]
        return f"\n# Exported by kernellab: {solution.name!r}, as {form} ({digest})\n".encode()

    def is_ours(file: Path) -> bool:
        text = file.read_bytes()
        return text.endswith(mark(text[: -len(mark(b""))]))

    output = Output(path, f"an unedited export of {solution.name}", is_ours, is_code=True)
    output.check()
    text, warnings = WRITERS[form](solution, problem)
    output.write(text + mark(text.encode()).decode())
    own = (source.path for source in solution.sources if source != solution.entry_file and source.path.endswith(".py"))
    given = {*(problem.definition.modules or ()), "kernelbench_problem.py", "gpumode_problem.py"}
    if modules := sorted({name.partition("/")[0].removesuffix(".py") for name in own if name not in given}):
        warnings.append(f"{path.name} imports your {', '.join(modules)}, which it does not hold.")
    return warnings


# A module with an operator.

_OPERATOR = '''

def _own_memory(results, given):
    """An operator's results are as its fake says, and share memory with nothing."""
    taken, own = {{tensor.untyped_storage().data_ptr() for tensor in given}}, []
    for tensor in map(torch.Tensor.contiguous, results):
        own.append(tensor.clone() if tensor.untyped_storage().data_ptr() in taken else tensor)
        taken.add(tensor.untyped_storage().data_ptr())
    return own


@torch.library.custom_op("{library}::{name}", mutates_args={updated})
def {name}({annotated}) -> {returns}:
    """{about}"""
{checks}
    {body}


@{name}.register_fake
def _({annotated}):
{allocations}
    return {outputs}
'''
_BACKWARD = '''

@torch.library.custom_op("{library}::{name}_backward", mutates_args=())
def _backward({annotated}) -> list[torch.Tensor]:
    """{whose}, after another forward pass. As an operator, it is opaque to torch.compile."""
    with torch.inference_mode(False), torch.enable_grad():  # an operator runs below autograd
        _leaves = [{leaves}] = [tensor.detach().requires_grad_() for tensor in ({leaves},)]
        {outputs} = {forward}({inputs})
        _outputs, _incoming = zip(*[pair for pair in [{pairs}] if pair[0].requires_grad])
        _found = torch.autograd.grad(_outputs, _leaves, _incoming, materialize_grads=True)
    return _own_memory(_found, [{tensors}, {incoming}])


@_backward.register_fake
def _({inputs}, {incoming}):
    return [tensor.new_empty(tensor.shape) for tensor in ({leaves},)]


def _save(ctx, inputs, output):
    ctx.save_for_backward(*filter(torch.is_tensor, inputs))
    ctx.numbers = [value for value in inputs if not torch.is_tensor(value)]


def _gradients(_ctx, {every_incoming}):
    [{tensors}], [{numbers}] = _ctx.saved_tensors, _ctx.numbers
    [{gradients}] = _backward({inputs}, {incoming})
    return {returned}


{name}.register_autograd(_gradients, setup_context=_save)
'''


@dataclass(frozen=True)
class Behaviour:
    updated: list[str]
    """The inputs that the reference changes."""
    is_random: bool
    has_backward: bool


def behaviour(harness: "Harness", job: Job) -> Behaviour:
    from ....cuda.backend import Observations
    from ....run.correctness import open_check
    from ....run.runner import may_have_backward
    from ...gradients import brings_backward

    with harness.device.observer.observing(Observations()), ExitStack() as subjects:
        answer = open_check(harness, job, subjects, Observations()).judge().answer
    updated = [name for name in answer.expected if name in answer.inputs]
    can_differentiate = job.definition.has_gradients and not updated
    return Behaviour(
        updated,
        answer.is_random,
        can_differentiate and may_have_backward(job) and brings_backward(harness, job, runs_it=True),
    )


def _observe(solution: Solution, problem: Problem) -> Behaviour:
    if not problem.workloads:
        raise BadInput(f"{problem.name} has no workloads to try {solution.name} on.")
    workload = min(problem.workloads, key=lambda each: problem.definition.count_bytes(each.axes))
    files = input_files([workload], problem.blob_roots)
    job = Job(
        definition=problem.definition, solutions=[solution], workload=workload, settings=Settings(), input_files=files
    )
    try:
        with Worker(modules=home_modules(problem), leave_spare=True) as worker:
            return worker.call(behaviour, job.for_worker())
    except WorkerError as error:
        raise KernelLabError(f"{solution.name} is run once to be exported, and that failed. {error}") from None


def _annotated(definition: Definition, with_defaults: bool) -> str:
    parameters: list[str] = []
    for name, spec in reversed(definition.inputs.items()):
        number = "float" if is_float(spec.dtype) else "bool" if spec.dtype == "bool" else "int"
        with_defaults = with_defaults and spec.shape is None and spec.default is not None
        default = f" = {spec.default!r}".replace("inf", "torch.inf") if with_defaults else ""
        parameters.insert(0, f"{name}: {number if spec.shape is None else 'torch.Tensor'}{default}")
    return ", ".join(parameters)


def _python(solution: Solution, problem: Problem) -> _Written:
    definition, name = problem.definition, as_identifier(solution.name)
    if any(source.path.endswith("_problem.py") for source in solution.sources):
        raise BadInput(f"{solution.name} is written for a leaderboard's harness. Export it in that format.")
    name += "_" if keyword.iskeyword(name) or name in (*definition.inputs, "torch") else ""
    text, found, count = standalone(solution, problem, name), _observe(solution, problem), len(definition.outputs)
    inputs, outputs = ", ".join(definition.inputs), ", ".join(definition.outputs)
    specs = ", ".join(f"{key}: {spec}" for key, spec in definition.inputs.items())
    dense = f"_own_memory([{outputs}], [{', '.join(tensor_inputs(definition))}])"
    dense = f"tuple({dense})" if count > 1 else f"{dense}[0]"
    # Operators of one name may come from several exports.
    common = {"library": f"kernels_{hashlib.sha256(text.encode()).hexdigest()[:6]}", "name": name, "inputs": inputs}
    text += _OPERATOR.format(
        **common,
        updated=tuple(found.updated),
        annotated=_annotated(definition, with_defaults=True),
        returns=f"tuple[{', '.join(['torch.Tensor'] * count)}]" if count > 1 else "torch.Tensor" if count else "None",
        about=f"({specs}) -> {', '.join(map(str, definition.outputs.values())) or None}",
        body=f"{outputs} = _forward({inputs})\n    return {dense}" if count else f"_forward({inputs})",
        checks="\n".join(checks(problem, found.updated, f"{name} takes {specs}")),
        allocations="\n".join(allocations(problem, "empty")),
        outputs=outputs or None,
    )
    if not definition.has_gradients:
        return text, []
    if definition.modules and not found.has_backward:
        return text, [f"The operator {name} has no backward, as its reference needs GPU MODE's files."]
    if found.updated or found.is_random:
        why = "updates an input in place" if found.updated else "is random, and a backward would draw again"
        return text, [f"The operator {name} has no backward, as its reference {why}."]
    if not found.has_backward:
        reference = in_own_scope("_load_reference", definition.reference, "run")
        text += f"\n\n{reference}\n\n_reference = _load_reference()\n"
    return text + _backward(definition, found.has_backward, common), []


def _backward(definition: Definition, is_own: bool, common: dict[str, str]) -> str:
    backward, tensors = definition.backward(), tensor_inputs(definition)
    incoming = dict(
        zip(definition.differentiable(definition.outputs), list(backward.inputs)[len(definition.inputs) :], strict=True)
    )
    gradients = dict(zip(definition.differentiable(definition.inputs), backward.outputs, strict=True))
    return _BACKWARD.format(
        **common,
        annotated=_annotated(backward, with_defaults=False),
        whose="The kernel's own gradients" if is_own else "The reference's gradients",
        forward="_forward" if is_own else "_reference",
        leaves=", ".join(gradients),
        outputs=", ".join(definition.outputs),
        pairs=", ".join(f"({name}, {gradient})" for name, gradient in incoming.items()),
        incoming=", ".join(incoming.values()),
        every_incoming=", ".join(incoming.get(name, f"_{name}") for name in definition.outputs),
        tensors=", ".join(tensors),
        numbers=", ".join(name for name in definition.inputs if name not in tensors),
        gradients=", ".join(gradients.values()),
        returned=", ".join(gradients.get(name, "None") for name in definition.inputs),
    )


# Leaderboards.


def _function(definition: Definition, name: str) -> ast.FunctionDef:
    """The last of that name in the reference, which is the one that kernellab wrote."""
    body = ast.parse(definition.reference).body
    return next(node for node in reversed(body) if isinstance(node, ast.FunctionDef) and node.name == name)


def _places(pattern: ast.expr, value: str) -> Iterator[str]:
    """Lines that bind the names in a display such as `(a, {"w": w})` to their parts of `value`."""
    match pattern:
        case ast.Name(id=name):
            yield f"{name} = {value}"
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            yield from (line for at, part in enumerate(parts) for line in _places(part, f"{value}[{at}]"))
        case ast.Dict(keys=keys, values=parts):
            for key, part in zip(keys, parts, strict=True):
                yield from _places(part, f"{value}[{ast.unparse(key) if key else ''}]")


def _gpumode(solution: Solution, problem: Problem) -> _Written:
    definition = problem.definition
    if solution.entry_file.path.endswith(".py") and "custom_kernel" in bound_names(text := own_text(solution)):
        return text, []
    names = ", ".join(definition.inputs)
    if GPU_MODE in definition.tags:
        packed: ast.Return = _function(definition, "pack").body[-1]  # type: ignore[assignment]
        lines = list(_places(packed.value or ast.Tuple([]), "_data"))
    else:
        lines = [f"{names} = _data"]
    # The buffer that `data` may hold is uninitialised, so it is not used.
    body = "".join(f"    {line}\n" for line in [*lines, f"return _forward({names})"])
    return f"{standalone(solution, problem, 'custom_kernel')}\n\ndef custom_kernel(_data):\n{body}", []


_MODEL_NEW = """

def _tensor(model, path):
    for key in path.split("."):
        if isinstance(model, torch.nn.Module):
            model = getattr(model, key)
        else:
            model = model[key if isinstance(model, dict) else int(key)]
    return model


class ModelNew({base}):
    def forward(self, *_arguments):
{body}"""


def _kernelbench(solution: Solution, problem: Problem) -> _Written:
    definition, base, above = problem.definition, "torch.nn.Module", ""
    if solution.entry_file.path.endswith(".py") and "ModelNew" in bound_names(text := own_text(solution)):
        return text, []
    lines = [f"[{', '.join(definition.inputs)}] = _arguments"]
    if TAG in definition.tags:
        call: ast.Call = _function(definition, "run").body[-1].value  # type: ignore[attr-defined]
        lines = list(_places(call.args[1], "_arguments"))
        for name in (node.id for node in ast.walk(call.args[2]) if isinstance(node, ast.Name)):
            lines.append(f"{name} = _tensor(self, {(definition.inputs[name].description or '').split()[-1]!r})")
        # Model's constructor makes the weights, as the same seed must give the same ones.
        own = without_markers(definition.reference.partition("# line 1 of what kernellab adds")[0])
        base, above = "_problem['Model']", f"\n\nexec({literal(own)}, _problem := {{'__name__': __name__}})\n"
    body = "".join(f"        {line}\n" for line in [*lines, f"return _forward({', '.join(definition.inputs)})"])
    return standalone(solution, problem, "ModelNew") + above + _MODEL_NEW.format(base=base, body=body), []


WRITERS: dict[str, Callable[[Solution, Problem], _Written]] = {
    "python": _python,
    "gpumode": _gpumode,
    "kernelbench": _kernelbench,
}
