"""Timing any call or expression on fresh memory, in the caller's own process."""

import ast
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..compat import tree_flatten, tree_unflatten
from ..device import open_device
from ..device.memory import Arena
from ..errors import BadInput, quoted
from ..lang.failures import errors_in_users_terms
from ..spec.settings import Settings
from ..tensors import tensors_of
from .results import Timing
from .timing import Subjects, cautions, sample

CALL_BUDGET = 0.5


def time_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Timing:
    """Time `function(*args, **kwargs)`, as `%bench f(x, y)` does. The result is not checked.

    Every call gets its own copy of each tensor among the arguments, also inside lists, tuples and dicts, so the
    originals stay as they are. The clock is that of the device the tensors are on. It runs in this process.
    """
    if not callable(function):
        raise BadInput(f"time_call takes a function and then its arguments, not {quoted(function)}")
    return _time(function, args, kwargs, Settings(budget=CALL_BUDGET))


def _time(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings) -> Timing:
    call = _Call(function, args, kwargs)
    tensors = [leaf for leaf in call.leaves.values() if isinstance(leaf, torch.Tensor)]
    gpus = {str(tensor.device) for tensor in tensors if not tensor.is_cpu}
    if len(gpus) > 1:
        raise BadInput(f"the arguments are on several devices: {', '.join(sorted(gpus))}")
    returned = tree_flatten(call.prepare(0)())[0]  # the first call may compile
    gpus = gpus or {str(leaf.device) for leaf in returned if isinstance(leaf, torch.Tensor) and leaf.is_cuda}
    del returned
    # A call without tensors could be using any device, and only a GPU's clock sees a GPU's work.
    device = open_device(min(gpus) if gpus else "cpu" if tensors or not torch.cuda.is_initialized() else None)
    with device.active():
        disturbances = device.monitor()
        (samples,) = sample(device, call, settings)
    notes = [*disturbances(), *cautions("the call", samples, device.overhead_ms)]
    return Timing(
        samples.milliseconds, device.environment(), notes, settings.cache or device.default_cache, samples.timer
    )


class _Call(Subjects):
    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        leaves, self._structure = tree_flatten((args, kwargs))
        self.leaves = {str(number): leaf for number, leaf in enumerate(leaves)}
        self._function, self._arena = function, Arena()

    def prepare(self, subject: int) -> Callable[[], Any]:
        args, kwargs = tree_unflatten(self._arena.inputs(self.leaves), self._structure)
        return functools.partial(self._function, *args, **kwargs)


def time_expression(text: str, namespace: Mapping[str, Any], settings: Settings) -> Timing:
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except SyntaxError as error:
        raise BadInput(f"cannot read `{text}` as kernel names, axis values or a call: {error.msg}") from None
    scope = dict(namespace)
    lifter = _TensorLifter(tree, scope)
    with errors_in_users_terms():
        body = ast.unparse(lifter.visit(tree))
        function = eval(compile(f"lambda {', '.join(lifter.values)}: ({body})", "<%bench>", "eval"), scope)
        return _time(function, list(lifter.values.values()), {}, settings)


class _TensorLifter(ast.NodeTransformer):
    """Turns `x`, `batch["x"]` and `layer.weight` into parameters. Whatever is done with them is timed."""

    def __init__(self, tree: ast.AST, scope: dict[str, Any]) -> None:
        self._scope = scope
        self._own_names = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        self._own_names |= {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        self.values: dict[str, Any] = {}

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript) or not self._is_lookup(node):
            return self.generic_visit(node)
        value = self._evaluate(node)
        if not tensors_of(value):
            return node
        name = f"_argument_{len(self.values)}"
        self.values[name] = value
        return ast.Name(name)

    def _is_lookup(self, node: ast.expr) -> bool:
        """Whether it only fetches something that exists, without computing."""
        if isinstance(node, ast.Name):
            return node.id in self._scope and node.id not in self._own_names
        if isinstance(node, ast.Subscript) and not (
            isinstance(node.slice, ast.Constant) or self._is_lookup(node.slice)
        ):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and self._is_lookup(node.value):
            return not isinstance(self._evaluate(node.value), torch.Tensor)
        return False

    def _evaluate(self, node: ast.expr) -> Any:
        return eval(ast.unparse(node), self._scope)
