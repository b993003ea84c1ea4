"""A Workload: one set of axis values, and where each input comes from. Also axis values as people write them."""

import ast
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    model_serializer,
    model_validator,
)

from ..errors import BadInput, quoted
from .base import BITS, Model, Name, Sparse, canonical_dtype, known_dtype
from .expressions import Expression, require_plain_list

Number = bool | int | float


def _read_scalar(value: Any) -> Number:
    if isinstance(value, bool | int | float):
        return value
    if value in ("inf", "-inf", "nan"):
        return float(value)
    raise ValueError(f"should be a number or a boolean, not {quoted(value)}")


def _write_scalar(value: Number) -> Number | str:
    """Strict JSON has no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    return value


Scalar = Annotated[Number, PlainValidator(_read_scalar), PlainSerializer(_write_scalar, when_used="json")]
Size = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Allowance = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class RandomInput(Model):
    type: Literal["random"] = "random"


class ScalarInput(Model):
    type: Literal["scalar"] = "scalar"
    value: Scalar


class SafetensorsInput(Sparse):
    written_if_set = ("strides",)

    type: Literal["safetensors"] = "safetensors"
    path: Name
    tensor_key: Name
    strides: list[Size] | None = None
    """With which it is passed. The file has it contiguous."""

    def __str__(self) -> str:
        return f"{self.tensor_key} of {self.path}"


class CustomInput(Model):
    type: Literal["custom"] = "custom"


Input = Annotated[RandomInput | ScalarInput | SafetensorsInput | CustomInput, Field(discriminator="type")]


class Tolerance(Model):
    """What a workload states. A field left as None is judged by the defaults, and is not written."""

    max_atol: Allowance | None = None
    max_rtol: Allowance | None = None
    required_matched_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    required_match_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """A misspelling in a third of the published workloads. It is kept apart, as SOL-ExecBench ignores it."""
    max_error_cap: Allowance | None = None
    allow_negative_inf: bool | None = None
    precision: Literal["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"] | None = None
    """That of an intermediate. The defaults are then no tighter than this dtype's."""

    @property
    def matched_ratio(self) -> float | None:
        return self.required_match_ratio if self.required_matched_ratio is None else self.required_matched_ratio

    @property
    def has_limits(self) -> bool:
        return any(limit is not None for limit in (self.max_atol, self.max_rtol, self.matched_ratio))

    @model_serializer(mode="wrap")
    def _only_what_was_set(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None}


class Workload(Sparse):
    """One size of a problem: a line of workload.jsonl."""

    written_if_set = ("dtypes", "backward")

    uuid: Name
    axes: dict[str, Size]
    inputs: dict[str, Input] = Field(default_factory=dict)
    tolerance: Tolerance = Tolerance()
    gpu_sized: bool = False
    """Too large to be worth a CPU's time, so left out there unless asked for."""
    dtypes: dict[Name, Annotated[str, AfterValidator(known_dtype)]] | None = None
    """The values of the definition's dtype axes."""
    backward: bool | None = None
    """Whether it is the gradients that are checked and timed."""

    @model_validator(mode="before")
    @classmethod
    def _default_uuid(cls, data: Any) -> Any:
        if isinstance(data, dict) and not data.get("uuid"):
            parts = [data.get("axes"), data.get("inputs"), *filter(None, [data.get("dtypes"), data.get("backward")])]
            content = json.dumps(parts, sort_keys=True, default=repr)
            return {**data, "uuid": hashlib.sha256(content.encode()).hexdigest()[:16]}
        return data

    @property
    def point(self) -> dict[str, Number | str]:
        """The values of its dtypes and axes."""
        return {**(self.dtypes or {}), **self.axes}

    def describe(self, also: Mapping[str, Number] | None = None) -> str:
        words = [f"{name}={value}" for name, value in {**self.point, **(also or {})}.items()]
        return " ".join([*words, "backward"] if self.backward else words)

    def backwards(self) -> "Workload":
        return self.model_copy(update={"uuid": f"{self.uuid}-backward", "backward": True})

    @property
    def scalars(self) -> dict[str, Number]:
        return {name: source.value for name, source in self.inputs.items() if isinstance(source, ScalarInput)}


# Axis values as people write them: "M=1,127 N=1024", or "M,N=(1,4096),(128,512)".

MAX_WORKLOADS = 100_000

Axes = str | Mapping[Any, Any]
"""Such a text, or a mapping such as `{"M": [1, 127], "N": 1024}` or `{"M,N": [(1, 4096), (128, 512)]}`."""

ASSIGNED = re.compile(r"(?:^|\s)([^\W\d]\w*(?:\s*,\s*[^\W\d]\w*)*)\s*=")


def sweep(axes: Axes) -> list[dict[str, Any]]:
    """Every combination of the values, in the order written. Each is a number, or the name of a dtype."""
    groups = [_rows(names, values) for names, values in (_parse(axes) if isinstance(axes, str) else axes.items())]
    names = [name for rows in groups for name in rows[0]]
    for name in names:
        if names.count(name) > 1:
            raise BadInput(f"the axis {name} is given twice")
    if (count := math.prod(map(len, groups))) > MAX_WORKLOADS:
        raise BadInput(f"those axis values make {count:,} workloads; the limit is {MAX_WORKLOADS:,}")
    return [{k: v for row in combination for k, v in row.items()} for combination in itertools.product(*groups)]


def _parse(text: str) -> list[tuple[str, list[Any]]]:
    before, *parts = ASSIGNED.split(text)
    if before.strip():
        raise BadInput(f"cannot read {before.strip()!r}: write axis values as M=1,127 or M,N=(1,4096),(128,512)")
    groups = []
    for names, values in zip(parts[::2], parts[1::2], strict=True):
        require_plain_list(f"{names}={values}")
        try:
            listed: Any = ast.parse(f"[{values}]", mode="eval").body
            groups.append((names, _value(listed)))
        except (SyntaxError, RecursionError, ValueError):
            raise BadInput(f"cannot read {names}={values.strip()}: give numbers, as in M=1,127,2**12") from None
    return groups


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple | ast.List):
        return [_value(item) for item in node.elts]
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        return node.value
    if canonical_dtype(text := ast.unparse(node)) in BITS:
        return text
    return Expression(ast.unparse(node)).value({})


def _rows(key: Any, values: Any) -> list[dict[str, Any]]:
    names = [name.strip() for name in key.split(",")] if isinstance(key, str) else list(key)
    label = ",".join(names)
    rows = []
    for value in values if isinstance(values, Iterable) and not isinstance(values, str) else [values]:
        row = [plain_number(item) for item in (value if isinstance(value, tuple | list) else [value])]
        row = [dtype if (dtype := canonical_dtype(str(item))) in BITS else item for item in row]
        if len(row) != len(names) or not all(isinstance(item, int | float) or str(item) in BITS for item in row):
            wanted = "a number" if len(names) == 1 else f"{len(names)} numbers in brackets"
            raise BadInput(f"each value of {label} must be {wanted}, not {value!r}")
        rows.append(dict(zip(names, row, strict=True)))
    if not rows:
        raise BadInput(f"{label} has no values")
    return rows


def plain_number(value: Any) -> Any:
    """NumPy's scalars as Python's."""
    return value.item() if hasattr(value, "item") else value
