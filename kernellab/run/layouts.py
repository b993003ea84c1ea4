"""Rounds in which an input that is marked `strided` arrives sliced, transposed and expanded."""

from collections.abc import Iterator
from contextlib import suppress

import torch

from ..check.conditioning import Leeway
from ..tensors import FP4
from .correctness import CorrectnessCheck, Failed

_PADDING = 3
_HINT = "Pass the kernel its strides, or call .contiguous() on it."


def require_right(check: CorrectnessCheck) -> None:
    """One input at a time, since a kernel may take the strides of one for those of another."""
    values, usual = check.rounds.values, check.usual()
    for name, spec in check.job.definition.inputs.items():
        if not (spec.strided and isinstance(dense := values[name], torch.Tensor) and dense.dtype != FP4):
            continue
        for words, values[name] in _layouts(dense.detach(), can_overlap=name not in usual.atols):  # noqa: B020
            judge = None
            with suppress(Exception):  # the reference may refuse it, as `view` does
                judge = check.judge(takes_looser=True)
            if judge is None:
                continue
            if 0 in values[name].stride():  # equal values can cancel, and leave only rounding
                judge.leeway = Leeway(check.rounds.unconstrained_names(), usual.atols)
            check.harness.announcer.begin_step(f"With {name} {words}, so that its strides are {values[name].stride()}:")
            try:
                check.round(judge)
            except Failed as failed:
                failed.verdict.message += f"\n{_HINT}"
                raise
        values[name] = dense
        check.harness.announcer.begin_step("")


def _layouts(dense: torch.Tensor, can_overlap: bool) -> Iterator[tuple[str, torch.Tensor]]:
    if dense.numel() < 2:
        return
    *rows, width = dense.shape
    if can_overlap:
        yield "expanded from one value, as sum().backward() gives", dense.flatten()[:1].expand(dense.shape)
    if rows:
        yield "sliced", _within((*rows, width + _PADDING), dense)[..., 1 : width + 1].copy_(dense)
        yield "transposed", dense.mT.contiguous().mT
    yield "sliced with a step", _within((*rows, 2 * width), dense)[..., ::2].copy_(dense)
    if rows and can_overlap:
        yield "expanded from one row", dense[:1].expand(dense.shape)


def _within(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """What lies between the elements shows if it is read. An integer there must still be a valid index."""
    return torch.full(shape, torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device=like.device)
