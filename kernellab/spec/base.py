"""What the formats share: their base class, their version and the dtypes that they can name."""

import json
import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_serializer, model_validator

from ..errors import BadInput, choices, quoted

FORMAT_VERSION = 1


def _readable(version: int) -> int:
    if version > FORMAT_VERSION:
        raise ValueError(f"this is format {version}, and this kernellab reads up to {FORMAT_VERSION}: upgrade it")
    return version


FormatVersion = Annotated[int, AfterValidator(_readable)]
Name = Annotated[str, Field(min_length=1)]


class Model(BaseModel):
    """Keeps the keys it does not know, so that nothing is lost between reading a file and writing it."""

    model_config = ConfigDict(extra="allow", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        optional = {name for name, field in cls.model_fields.items() if not field.is_required()}
        return {key: value for key, value in data.items() if not (key in optional and value in (None, ""))}

    @classmethod
    def parse(cls, data: Any, where: str) -> Self:
        """Validate `data`, or raise one message that names `where` and each field at fault."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            faults = [_describe(fault) for fault in error.errors()]
            more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
            raise BadInput(f"{where}: {'; '.join(faults[:5])}{more}") from None

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(self.model_dump(mode="json"), indent=indent, allow_nan=False)


class Sparse(Model):
    """Has fields that few files use."""

    written_if_set: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None or key not in self.written_if_set}


def _describe(fault: Any) -> str:
    field = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "missing":
        return f"the field {field} is missing"
    if fault["type"] == "value_error":
        message = str(fault["ctx"]["error"])
    elif fault["type"] == "union_tag_invalid":
        message = f"unknown type {fault['ctx']['tag']!r}; use one of {fault['ctx']['expected_tags']}"
    elif fault["type"] == "union_tag_not_found":
        message = 'the field "type" is missing'
    else:
        wanted = "Input should be a JSON object" if fault["type"] == "model_type" else fault["msg"]
        message = f"{wanted.removeprefix('Input ')}, not {quoted(fault['input'])}"
    return f"{field}: {message}" if field else message


# The dtypes.

BITS = {
    "float64": 64,
    "float32": 32,
    "float16": 16,
    "bfloat16": 16,
    "float8_e4m3fn": 8,
    "float8_e5m2": 8,
    "float4_e2m1": 4,
    "float4_e2m1fn_x2": 4,
    "int64": 64,
    "int32": 32,
    "int16": 16,
    "int8": 8,
    "uint8": 8,
    "bool": 8,
}
_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}
_ALIASES |= {"short": "int16", "int": "int32", "long": "int64"}
_ALIASES |= {"float8_e4m3": "float8_e4m3fn", "float8e4nv": "float8_e4m3fn", "float8e5": "float8_e5m2"}
_PREFIXES = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}

Shape = tuple[int, ...]


def canonical_dtype(name: str) -> str:
    """`float16` for `fp16`, `f16`, `half` or `torch.half`. A name that is no alias stays as it is."""
    name = re.sub(r"^[a-z]+(?=\d)", lambda prefix: _PREFIXES.get(prefix[0], prefix[0]), name.removeprefix("torch."))
    return _ALIASES.get(name, name)


def known_dtype(name: str) -> str:
    if (dtype := canonical_dtype(name)) not in BITS:
        raise ValueError(f"unknown dtype {name!r}. {choices(dtype, BITS)}")
    return dtype


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_packed(dtype: str) -> bool:
    """Whether two values share a byte."""
    return BITS[dtype] == 4


def shape_fits(found: Shape, declared: Shape, dtype: str) -> bool:
    """Published definitions count a packed dtype's last dimension in bytes or in values, so both fit."""
    if is_packed(dtype) and found and (*found[:-1], 2 * found[-1]) == declared:
        return True
    return found == declared
