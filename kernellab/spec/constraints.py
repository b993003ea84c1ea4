"""Holding a workload to its definition's constraints."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ..errors import BadInput
from .definition import Definition
from .expressions import Constraint


def unreadable_constraints(definition: Definition) -> list[str]:
    """Those that are prose, or use more than a constraint may. They are not checked."""
    return [text for text in definition.constraints if _read(text, definition) is None]


def check_constraints(definition: Definition, axes: Mapping[str, int], inputs: Mapping[str, Any]) -> None:
    """Raise for a constraint that does not hold. One that reads an input missing from `inputs` is left for later."""
    shapes = {
        name: SimpleNamespace(shape=spec.resolve_shape(axes))
        for name, spec in (definition.inputs | definition.outputs).items()
        if spec.shape is not None
    }
    names = {**shapes, **axes, **inputs}
    for text in definition.constraints:
        constraint = _read(text, definition)
        if constraint is None or not constraint.names <= names.keys():
            continue
        if constraint.reads_values and not constraint.names & shapes.keys() <= inputs.keys():
            continue
        try:
            holds = bool(constraint.value(names))
        except (TypeError, AttributeError, RuntimeError) as error:
            raise BadInput(f"cannot check the constraint `{text}`: {error}") from None
        if not holds:
            given = ", ".join(f"{name}={axes[name]}" for name in sorted(constraint.names & axes.keys()))
            raise BadInput(f"the constraint `{text}` does not hold" + (f" for {given}" if given else ""))


def _read(text: str, definition: Definition) -> Constraint | None:
    try:
        constraint = Constraint(text)
    except BadInput:
        return None
    return constraint if constraint.names <= {*definition.axes, *definition.inputs, *definition.outputs} else None
