"""Comparing one output with the reference's, a chunk at a time so that it takes little memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy
import torch

from ..tensors.dtypes import FP4, unpack_fp4
from .tolerance import NEAR_MISS_FACTOR, NEAR_MISS_SHARE, Allowance

_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 23}
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Miss:
    position: int
    got: float
    expected: float
    excess: float
    """The error as a multiple of what was allowed."""


@dataclass
class Comparison:
    shape: tuple[int, ...]
    allowance: Allowance
    exact: bool
    wrong: int = 0
    wrong_zeros: int = 0
    first: int = 0
    last: int = 0
    worst: Miss | None = None
    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    has_nan: bool = False
    has_inf: bool = False

    @property
    def over_cap(self) -> bool:
        cap = self.allowance.stated.max_error_cap
        return cap is not None and self.max_absolute_error > cap

    @property
    def passed(self) -> bool:
        if self.over_cap or self.has_nan or self.has_inf:
            return False
        if self.worst is None:
            return True
        count, ratio = math.prod(self.shape), self.allowance.stated.matched_ratio
        if ratio is not None:
            return (count - self.wrong) / count >= ratio
        return self.wrong <= NEAR_MISS_SHARE * count and self.worst.excess <= NEAR_MISS_FACTOR

    def describe(self, name: str) -> str:
        if self.worst is None:
            cap = self.allowance.stated.max_error_cap
            return f"{name} is off by up to {self.max_absolute_error:.3g}, above the workload's max_error_cap of {cap}."
        count, worst = math.prod(self.shape), self.worst
        if self.wrong == 1:
            where = f"1 of {count:,} elements of {name} is wrong." if count > 1 else f"{name} is wrong."
        else:
            ends = f"from {self._index(name, self.first)} to {self._index(name, self.last)}"
            where = f"{self.wrong:,} of {count:,} elements of {name} are wrong, {ends}."
        got, expected = (str(value) if self.exact else f"{value:.7g}" for value in (worst.got, worst.expected))
        lines = [
            where,
            f"{'Worst: ' * (self.wrong > 1)}{self._index(name, worst.position)} is {got}, and should be {expected}.",
        ]
        if self.wrong_zeros == self.wrong and not (self.exact and self.wrong == 1):
            lines.append("Every wrong element is 0. Were they never written?")
        if not self.exact:
            lines.append(f"Allowed error: {self.allowance.atol:.2g} + {self.allowance.rtol:.2g} × |expected|.")
        return "\n".join(lines)

    def _index(self, name: str, position: int) -> str:
        return f"{name}[{', '.join(map(str, numpy.unravel_index(position, self.shape)))}]" if self.shape else name


def compare(got: torch.Tensor, expected: torch.Tensor, allowance: Allowance) -> Comparison:
    """Integers and booleans must be equal, and so must infinities and NaNs, by position."""
    shape = tuple(expected.shape)
    if expected.dtype == FP4:
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
    result = Comparison(shape, allowance, exact=not expected.is_floating_point())
    offset = 0
    for got_part, expected_part in zip(_chunks(got), _chunks(expected), strict=True):
        _add_chunk(result, got_part, expected_part, offset)
        offset += len(expected_part)
    return result


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    as_integers = _BY_SIZE[one.element_size()]
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(
        one.view(as_integers), other.view(as_integers)
    )


def is_all_nan(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and all(bool(part.isnan().all()) for part in _chunks(tensor))


def _add_chunk(result: Comparison, got: torch.Tensor, expected: torch.Tensor, offset: int) -> None:
    if result.exact:
        error, magnitude = (got.double() - expected.double()).abs_(), expected.double().abs_()
        wrong, finite = got != expected, True
    else:
        error, magnitude = (got - expected).abs_(), expected.abs()
        finite = math.isfinite(error.max())
    allowed = magnitude * result.allowance.rtol + result.allowance.atol
    if not result.exact:
        wrong = error > allowed
    if not finite:
        odd = ~(got.isfinite() & expected.isfinite())
        mismatched = odd & (got != expected) & ~(got.isnan() & expected.isnan())
        wrong = wrong.where(~odd, mismatched)
        is_nan = got.isnan() | expected.isnan()
        result.has_nan |= bool((mismatched & is_nan).any())
        result.has_inf |= bool((mismatched & ~is_nan).any())
        error.masked_fill_(odd, 0).nan_to_num_()
        magnitude.masked_fill_(odd, 1)
    relative = (error / magnitude.clamp_(min=result.allowance.atol or 1e-30)).nan_to_num_()
    result.max_absolute_error = max(result.max_absolute_error, float(error.max()))
    result.max_relative_error = max(result.max_relative_error, float(relative.max()))
    if not wrong.any():
        return
    positions = wrong.nonzero()[:, 0]
    excess = error / allowed if finite else (error / allowed).masked_fill_(mismatched, math.inf)
    # Where nothing is allowed every excess is infinite, and the error itself must rank them.
    at = int(positions[(error if result.exact else excess)[positions].argmax()])
    miss = Miss(offset + at, got[at].item(), expected[at].item(), math.inf if result.exact else float(excess[at]))
    if result.worst is None:
        result.first = offset + int(positions[0])
    if result.worst is None or _rank(miss) > _rank(result.worst):
        result.worst = miss
    result.last = offset + int(positions[-1])
    result.wrong += len(positions)
    result.wrong_zeros += int((got[positions] == 0).sum())


def _rank(miss: Miss) -> tuple[float, float]:
    return miss.excess, abs(miss.got - miss.expected)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The elements in row-major order, in flat pieces of a dtype that torch can compute in."""
    size = _CHUNK.get(tensor.device.type, _CHUNK["cpu"])
    if tensor.numel() > size:
        rows = size // (tensor.numel() // len(tensor))
        for part in tensor.split(rows) if rows else tensor:
            yield from _chunks(part)
    elif tensor.dtype == FP4:
        yield unpack_fp4(tensor.view(torch.uint8).reshape(-1))
    elif tensor.numel():
        narrow = tensor.is_floating_point() and tensor.element_size() < 4
        yield (tensor.float() if narrow else tensor).reshape(-1)
