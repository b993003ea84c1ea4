"""Settings, which say how kernels are checked and timed, and a Recipe: all that a run of `bench` was asked to do."""

import math
import secrets
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import Field, field_serializer, model_validator

from ..errors import BadInput, choices, quoted
from .base import Model
from .definition import Definition
from .solution import Solution, SourceFile
from .trace import Ranks, Rules

DEFAULT_TIMEOUT, DEFAULT_BUILD_TIMEOUT = 60.0, 300.0
OF_TIMING = ("budget", "samples", "warmup", "cache")

_TIMEOUTS = ("timeout", "build_timeout")
_MAX_COUNT = 100_000


def _option(default: Any, usage: str, meaning: str, is_stored: bool = True) -> Any:
    return Field(default, title=usage, description=meaning, exclude=not is_stored)


class Settings(Model):
    """Each field is a keyword of `bench`, and an option of `%bench` and `kernellab bench` with help and completion."""

    device: str | None = _option(None, "--device D", "cpu or cuda:N (default: the first GPU, if there is one)")
    timeout: float = _option(DEFAULT_TIMEOUT, "--timeout S", "seconds that a kernel may run on one workload")
    build_timeout: float = _option(DEFAULT_BUILD_TIMEOUT, "--build-timeout S", "seconds that it may take to build")
    seed: int | None = _option(None, "--seed N", "the seed of the inputs (default: a new one, which traces record)")
    all_workloads: bool = _option(False, "--all", "also run GPU-sized workloads on a CPU", is_stored=False)
    rules: Rules = _option("strict", "--rules", "whose numerical verdicts to give: our own, or a leaderboard's")
    check_only: bool = _option(False, "--check-only", "check, and do not time")
    budget: float = _option(
        0.2, "--budget S", "seconds of sampling for each kernel and workload (0.01 beside an estimate)"
    )
    samples: int | None = _option(None, "--samples N", "take exactly this many samples")
    warmup: int | None = _option(None, "--warmup N", "make exactly this many untimed calls first")
    cache: Literal["warm", "cold"] | None = _option(None, "--cache", "default: cold on a GPU, warm on a CPU")
    ranks: Ranks = _option("turns", "--ranks", "how a mesh's ranks run: in turn, or on torch.distributed")
    target: str | None = _option(
        None, "--target GPU", "the GPU to estimate for, and on a CPU to compile for (default: h100)"
    )
    counters: bool = _option(False, "--counters", "on a GPU, also read Nsight Compute's counters for one call")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Make them from a user's keywords, with a new seed if they have none."""
        values = dict(given)
        for name, value in values.items():
            _check(name, value)
        if values.get("seed") is None:
            values["seed"] = secrets.randbelow(2**31)
        if values.get("device") is not None:
            values["device"] = str(values["device"])
        return cls.parse(values, "the settings")

    @classmethod
    def values_of(cls, name: str) -> tuple[str, ...]:
        """All that a setting can be, if it is one of a few words."""
        kind = cls.model_fields[name].annotation
        return next((get_args(part) for part in (kind, *get_args(kind)) if get_origin(part) is Literal), ())

    @model_validator(mode="before")
    @classmethod
    def _null_is_no_limit(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return data | {name: math.inf for name in _TIMEOUTS if name in data and data[name] is None}

    @field_serializer(*_TIMEOUTS)
    def _no_limit_is_null(self, seconds: float) -> float | None:
        return None if seconds == math.inf else seconds


def _check(name: str, value: Any) -> None:
    if name not in Settings.model_fields:
        raise BadInput(f"there is no setting {name}. {choices(name, Settings.model_fields)}")
    if value is None and Settings.model_fields[name].default is None:
        return
    is_number, known = isinstance(value, int | float), Settings.values_of(name)
    if known and value not in known:
        raise BadInput(f"unknown {name} {value!r}. {choices(str(value), known)}")
    if name in _TIMEOUTS and not (is_number and value > 0):
        raise BadInput(f"the {name.replace('_', ' ')} must be a number of seconds above 0, not {quoted(value)}")
    if name == "budget" and not (is_number and 0 <= value < math.inf):
        raise BadInput(f"the budget must be a number of seconds, not {value!r}")
    if name == "seed" and not isinstance(value, int):
        raise BadInput(f"the seed must be a whole number, not {value!r}")
    least = {"samples": 1, "warmup": 0}.get(name)
    if least is not None and not (isinstance(value, int) and least <= value <= _MAX_COUNT):
        raise BadInput(f"{name} must be a whole number from {least} to {_MAX_COUNT:,}, not {value!r}")


class Recipe(Model):
    definition: Definition
    solutions: list[Solution]
    baseline: Solution | None = None
    settings: Settings
    modules: list[SourceFile] = Field(default_factory=list)
    """The modules beside the notebook that the reference imports."""

    def solution(self, name: str) -> Solution | None:
        return next((solution for solution in self.solutions if solution.name == name), None)
