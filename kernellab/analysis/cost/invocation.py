"""One call of an operator, as the formulas read it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

_Rule = TypeVar("_Rule")


class Invocation:
    """Arguments go by the names in the operator's schema, or by position. Only shapes, strides and dtypes are read."""

    def __init__(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], returned: Any) -> None:
        schema = operator._schema
        namespace, _, name = schema.name.partition("::")
        self.operator, self.is_aten = operator, namespace == "aten"
        self.name: str = name.strip("_") if self.is_aten else f"{namespace}.{name}"
        """Without the underscores of a private or an in-place variant, which computes the same."""
        self.arguments = {
            each.name: args[at] if at < len(args) else kwargs.get(each.name, each.default_value)
            for at, each in enumerate(schema.arguments)
        }
        self.mutated = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self.destinations = [each.name for each in schema.arguments if each.is_out]
        self.outputs = tensors_in(returned) or tensors_in([self.arguments[name] for name in self.mutated])

    def __getitem__(self, key: str | int) -> Any:
        """None for an argument that this operator does not have."""
        return list(self.arguments.values())[key] if isinstance(key, int) else self.arguments.get(key)

    def count_given(self, *names: str) -> int:
        return sum(self[name] is not None for name in names)

    @property
    def output(self) -> torch.Tensor:
        return self.outputs[0]

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in([value for name, value in self.arguments.items() if name not in self.destinations])


class Work(NamedTuple):
    products: int = 0
    """The FLOPs of matrix products, two for each multiply-add."""
    others: int = 0


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def entering(table: dict[str, _Rule], names: str) -> Callable[[_Rule], _Rule]:
    """A decorator that enters a rule under each of these names."""

    def enter(rule: _Rule) -> _Rule:
        table.update(dict.fromkeys(names.split(), rule))
        return rule

    return enter
