"""Comparing one output with the reference's, a chunk at a time so that it takes little memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .elements import chunks, shape_of
from .tolerance import NEAR_MISS_FACTOR, NEAR_MISS_SHARE, Allowance


class Piece(NamedTuple):
    offset: int
    got: torch.Tensor
    expected: torch.Tensor
    error: torch.Tensor
    """0 where either value is not finite."""
    excess: torch.Tensor
    """The error as a multiple of what is allowed. An element is wrong where this is above 1."""


@dataclass
class Comparison:
    count: int
    allowance: Allowance
    wrong: int = 0
    wrong_zeros: int = 0
    worst_excess: float = 0.0
    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    has_nan: bool = False
    has_inf: bool = False
    bias: float | None = None

    @property
    def over_cap(self) -> bool:
        cap = self.allowance.stated.max_error_cap
        return cap is not None and self.max_absolute_error > cap

    @property
    def passed(self) -> bool:
        if self.over_cap or self.has_nan or self.has_inf or self.bias is not None:
            return False
        if not self.wrong:
            return True
        if (ratio := self.allowance.stated.matched_ratio) is not None:
            return (self.count - self.wrong) / self.count >= ratio
        if self.wrong_zeros == self.wrong:  # however near, that is something left out, and not rounding
            return False
        return self.wrong <= NEAR_MISS_SHARE * self.count and self.worst_excess <= NEAR_MISS_FACTOR


def compare(got: torch.Tensor, expected: torch.Tensor, allowance: Allowance) -> Comparison:
    """Integers and booleans must be equal, and so must infinities and NaNs, by position."""
    result = Comparison(math.prod(shape_of(expected)), allowance)
    for piece in pieces(got, expected, allowance):
        if largest := float(piece.error.max()):
            magnitude = piece.expected.to(piece.error.dtype).abs().clamp_(min=allowance.atol or 1e-30)
            result.max_absolute_error = max(result.max_absolute_error, largest)
            relative = float(piece.error.div(magnitude).nan_to_num_().max())
            result.max_relative_error = max(result.max_relative_error, relative)
        if (worst := float(piece.excess.max())) > 1:
            wrong = piece.excess > 1
            is_nan = piece.got.isnan() | piece.expected.isnan()
            result.wrong += int(wrong.sum())
            result.wrong_zeros += int((wrong & (piece.got == 0)).sum())
            result.has_nan |= bool((wrong & is_nan).any())
            result.has_inf |= bool((wrong & ~is_nan & (piece.got.isinf() | piece.expected.isinf())).any())
        result.worst_excess = max(result.worst_excess, worst)
    return result


def pieces(got: torch.Tensor, expected: torch.Tensor, allowance: Allowance) -> Iterator[Piece]:
    offset = 0
    for ours, theirs in zip(chunks(got), chunks(expected), strict=True):
        yield Piece(offset, ours, theirs, *_errors(ours, theirs, allowance))
        offset += len(theirs)


def _errors(got: torch.Tensor, expected: torch.Tensor, allowance: Allowance) -> tuple[torch.Tensor, torch.Tensor]:
    if not expected.is_floating_point():
        error = (got.double() - expected.double()).abs_()
        # Plainly wrong, however near, and ranked by how far.
        return error, (error + 2 * NEAR_MISS_FACTOR).where(got != expected, 0)
    error = (got - expected).abs_()
    allowed = expected.abs().mul_(allowance.rtol).add_(allowance.atol)
    excess = error / allowed
    if math.isfinite(excess.max()):
        return error, excess
    finite = got.isfinite() & expected.isfinite()
    same = (got == expected) | (got.isnan() & expected.isnan())
    return error.where(finite, 0).nan_to_num_(), excess.where(finite, math.inf).where(~same, 0)


def is_all_nan(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and all(bool(part.isnan().all()) for part in chunks(tensor))
