"""The tensors of a failing call, on their way from a worker to the notebook."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(repr=False)
class Failure:
    """By name, on the CPU. `got` and `expected` hold the outputs, and any input that either side changed."""

    inputs: dict[str, Any]
    got: dict[str, torch.Tensor]
    expected: dict[str, torch.Tensor]
    message: str

    def __repr__(self) -> str:
        groups = {"inputs": self.inputs, "got": self.got, "expected": self.expected}
        return "\n".join([self.message, *(f".{group}: {', '.join(names)}" for group, names in groups.items())])


def save_failure(
    path: str, inputs: Mapping[str, Any], got: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]
) -> None:
    import torch
    from safetensors.torch import save_file

    groups = {"inputs": inputs, "got": got, "expected": expected}
    values = {f"{group}/{name}": value for group, named in groups.items() for name, value in named.items()}
    tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
    # The file holds dense tensors only, and a bug may depend on the strides.
    index = {key: value.stride() if key in tensors else value for key, value in values.items()}
    dense = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    save_file(dense, path, {"index": json.dumps(index)})


def load_failure(path: str, message: str) -> Failure:
    import torch
    from safetensors import safe_open

    groups: dict[str, dict[str, Any]] = {"inputs": {}, "got": {}, "expected": {}}
    with safe_open(path, framework="pt") as file:
        for key, value in json.loads(file.metadata()["index"]).items():
            if isinstance(value, list):
                dense = file.get_tensor(key)
                keeps_strides = 0 not in value and tuple(value) != dense.stride()
                strided = torch.empty_strided(dense.shape, value, dtype=dense.dtype) if keeps_strides else None
                value = dense.clone() if strided is None else strided.copy_(dense)
            group, _, name = key.partition("/")
            groups[group][name] = value
    return Failure(**groups, message=message)
