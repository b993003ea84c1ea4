"""Warnings about a stated tolerance that lets too much through."""

from collections.abc import Iterator

import torch

from ..spec.trace import Finding
from .compare import Comparison, compare
from .elements import spread_sample
from .survey import Survey
from .tolerance import Allowance

_ENOUGH = 16


def leniencies(
    name: str, got: torch.Tensor, expected: torch.Tensor, comparison: Comparison, default: Allowance
) -> Iterator[Finding]:
    """For an output that has passed `comparison`."""
    stated = comparison.allowance
    values = spread_sample(expected)
    if len(values) >= _ENOUGH and expected.is_floating_point():
        for words, constant in (("Zeros", 0.0), ("A constant", float(values.nanmedian()))):
            guess = torch.full_like(values, constant)
            if compare(guess, values, stated).passed and not compare(guess, values, default).passed:
                message = (
                    f"{words} would pass as {name}, so the stated tolerance tests little. Lower it, or leave it out."
                )
                yield Finding(kind="loose tolerance", message=message)
                break
    if comparison.wrong > 1 and (places := Survey(got, expected, stated).places()):
        message = (
            f"{comparison.wrong:,} elements of {name} miss the tolerance. The workload allows that many, but they are "
            f"all in {places}, which looks like a bug and not like rounding."
        )
        yield Finding(kind="clustered mismatches", message=message)
