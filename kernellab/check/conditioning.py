"""How far rounding alone moves an answer: what a kernel is excused on extreme inputs, and what an honest error is."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import compat
from ..spec.trace import Finding
from ..tensors import FP4, dtype_name, tensors_of
from .answer import Answer, Tensors
from .choices import Choosing
from .compare import Allowance, bits_of, spread_sample

_TRIALS, _NOISE_PERIOD = 16, 65521  # a prime, so that the noise does not repeat from row to row
_JUDGED_AFTER = 0, 1, 4, _TRIALS
"""A trial only excuses more, and a comparison costs as much as a trial."""
_ILL_CONDITIONED = 4
"""The tolerance is about eight roundings. So at this many times it, one rounding of the inputs takes half of it."""
_ENOUGH_FOR_A_MEAN = 256
_FAR_BEYOND_ROUNDING, _FAR_BEYOND_HONEST = 4.0, 3.0


@dataclass(frozen=True)
class Leeway:
    """What differs when a kernel is judged on extreme inputs."""

    rounded: Collection[str]
    """The inputs that are moved a little, to see what that does."""
    least_atol: Mapping[str, float]
    """That of normal inputs: a small result may be the difference of two of the usual size."""
    step: float | None = None
    """By how much they are moved, as a share. By default it is the tolerance's."""
    keeps_nan: bool = False
    """Whether a NaN in the reference's answer is the answer, and not the lack of one."""


def excused(
    answer: Answer, expected: Tensors, got: Tensors, allowed: Mapping[str, Allowance], leeway: Leeway, is_defined: bool
) -> Iterator[Tensors]:
    """`expected`, with the kernel's values wherever there is no finite, well-conditioned answer. More in each turn."""
    names = [name for name, tensor in expected.items() if tensor.dtype != FP4 and not tensor.is_complex()]
    ours, theirs, own = ({name: each[name].double() for name in names} for each in (got, expected, answer.expected))
    moved = {name: torch.zeros_like(theirs[name]) for name in names}

    def excusing(name: str) -> torch.Tensor:
        dtype, slack = expected[name].dtype, allowed[name].atol + allowed[name].rtol * theirs[name].abs()
        if not dtype.is_floating_point:
            is_excused = (moved[name] > 0) | (not is_defined)
        else:
            # Near its largest value, any kernel may round over the edge. But no rounding of a number gives NaN.
            limit = torch.finfo(dtype).max / 2 if dtype.itemsize > 1 else torch.inf
            has_no_answer = ~(theirs[name].abs() + moved[name] < limit)
            if leeway.keeps_nan:
                has_no_answer &= ~theirs[name].isnan()
            error = (ours[name] - theirs[name]).abs()
            is_loose = (moved[name] > _ILL_CONDITIONED * slack) | ((slack < error) & (error <= slack + moved[name]))
            is_excused = has_no_answer | (is_loose & ours[name].isfinite() & theirs[name].isfinite())
        return bits_of(got[name]).where(is_excused, bits_of(expected[name])).view(dtype)

    yield expected | {name: excusing(name) for name in names}
    chance = torch.Generator().manual_seed(0)
    step = leeway.step or max([2**-20, *(allowed[name].rtol for name in names if expected[name].element_size() > 1)])

    def others() -> Iterator[Tensors]:
        yield answer.precise
        for trial in range(_TRIALS):
            mode = Choosing(answer, shuffle=chance) if trial % 2 else _Rounding(step / 2, chance)
            yield answer.rerun(_moved_inputs(answer.inputs, leeway.rounded, step, chance), mode=mode)

    for count, other in enumerate(others()):
        for name in other.keys() & names:
            moved[name] = moved[name].maximum((other[name].double() - own[name]).abs_())
        if count in _JUDGED_AFTER:
            yield expected | {name: excusing(name) for name in names}


class _Rounding(compat.EagerMode):
    """Moves the result of each operator too, as a kernel may round what it keeps on the way."""

    def __init__(self, step: float, chance: torch.Generator) -> None:
        super().__init__()
        self._step, self._chance = step, chance

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in compat.schema_of(func).returns):
            given = {tensor.untyped_storage() for tensor in tensors_of([args, kwargs])}
            for tensor in tensors_of(result) if given else ():
                if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.untyped_storage() not in given:
                    tensor.copy_(_moved(tensor, self._step, self._chance))
        return result


def _moved(value: torch.Tensor, step: float, chance: torch.Generator) -> torch.Tensor:
    count, dtype = value.numel(), torch.float64 if value.element_size() > 4 else torch.float32
    noise = torch.rand(min(count, _NOISE_PERIOD), generator=chance, dtype=torch.float64, device="cpu")
    factors = noise.mul_(2 * step).add_(1 - step).to(value.device, dtype).repeat(count // _NOISE_PERIOD + 1)
    return (value.detach() * factors[:count].view(value.shape)).to(value.dtype)


def _moved_inputs(
    inputs: Mapping[str, Any], names: Collection[str], step: float, chance: torch.Generator
) -> dict[str, Any]:
    return {name: _moved(value, step, chance) if name in names else value for name, value in inputs.items()}


def imprecision(answer: Answer, name: str, got: torch.Tensor) -> Finding | None:
    """At 16 bits the tolerance has room for a sum that is rounded at every step, which an honest kernel's is not."""
    narrow = [dtype for dtype in (got.dtype, *answer.input_dtypes) if dtype in (torch.float16, torch.bfloat16)]
    if not narrow or not got.is_floating_point() or got.element_size() == 1 or got.numel() < _ENOUGH_FOR_A_MEAN:
        return None
    dtype, values = max(narrow, key=lambda one: torch.finfo(one).eps), spread_sample(answer.expected[name])
    info = torch.finfo(dtype)
    # A rounding is uniform within half a unit in the last place, which on average is 0.72 eps of the value.
    rounding = _root_mean_square(values.abs().clamp(min=info.smallest_normal)) * info.eps * 0.72 / 12**0.5
    if (
        not _root_mean_square(spread_sample(got) - values) > _FAR_BEYOND_ROUNDING * rounding
        or name not in answer.precise
    ):
        return None
    precise = spread_sample(answer.precise[name])
    floats = [key for key, value in answer.inputs.items() if isinstance(value, torch.Tensor) and value.dtype in narrow]
    wide = {key: answer.inputs[key].float() for key in floats}
    shaken = answer.rerun(_moved_inputs(answer.inputs | wide, wide, 0.36 * info.eps, torch.Generator().manual_seed(0)))
    others = [values, *([spread_sample(shaken[name])] if name in shaken else [])]
    honest = max(rounding, *(_root_mean_square(other - precise) for other in others))
    if not (ratio := _root_mean_square(spread_sample(got) - precise) / honest) > _FAR_BEYOND_HONEST:
        return None
    message = (
        f"The error of {name} is within the tolerance, but {ratio:.0f} times that of a kernel that computes in float32 "
        f"and rounds once. Is a sum kept in {dtype_name(dtype)}? That gets worse as sums get longer."
    )
    return Finding(kind="imprecise", message=message)


def _root_mean_square(values: torch.Tensor) -> float:
    finite = values[values.abs() < 1e30]
    return float(finite.square().mean().sqrt())
