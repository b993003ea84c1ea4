"""Rounds on inputs that normal noise never gives: zeros, one sign, other scales, a large mean and NaN."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from ..check.compare import TF32
from ..check.conditioning import Leeway
from ..spec.trace import Finding, Status
from .correctness import CorrectnessCheck, Failed

_MOST_GROUPS = 3
_MEAN = 300.0
_OF_A_SIGN = "Do masked lanes and starting values stay neutral? 0 is not for a {}, or once a mean is subtracted."
_OF_ZEROS = "Look for 0 / 0, a missing eps or floor, or > in place of >=."


@dataclass(frozen=True)
class Extreme:
    words: str
    """With {} for the inputs' names."""
    change: Callable[[torch.Tensor], object]
    """In place."""
    hint: str
    """The usual cause of a failure."""
    kind: str = "extreme inputs"
    """Of the warning."""
    step: float | None = None
    keeps_nan: bool = False
    gain: float = 1
    """By how much the terms of a sum grow, and with them what is left where they cancel."""


def require_right(check: CorrectnessCheck, is_costly: bool) -> None:
    """Raises Failed, or whatever the kernel raises."""
    if _is_lenient(check):
        return
    try:
        _run_rounds(check, _failing, 1 if is_costly else _MOST_GROUPS, None)
    except Failed as failed:  # the values may not be the cause
        failed.verdict.got = {name: tensor.clone() for name, tensor in failed.verdict.got.items()}
        check.harness.announcer.begin_step("")
        check.round(check.judge(), "It was right in its first calls, and is wrong now. Does it keep any state?")
        raise


def warnings(check: CorrectnessCheck) -> list[Finding]:
    """The first of each kind."""
    found: dict[str, Finding] = {}

    def extremes(has_products: bool, dtype: torch.dtype) -> Iterator[Extreme]:
        every = [*(_failing(has_products, dtype) if _is_lenient(check) else ()), *_warning(has_products, dtype)]
        return (extreme for extreme in every if extreme.kind not in found)

    _run_rounds(check, extremes, _MOST_GROUPS, found)
    return list(found.values())


def _is_lenient(check: CorrectnessCheck) -> bool:
    """A stated tolerance was set for normal inputs, and a definition's own check may have been."""
    return check.job.workload.tolerance.has_limits or check.job.definition.check_entrypoint is not None


def _failing(has_products: bool, dtype: torch.dtype) -> Iterator[Extreme]:
    yield Extreme("rows of zeros in {}", _zero_rows, _OF_ZEROS)
    yield Extreme("{} all zeros", torch.Tensor.zero_, _OF_ZEROS)
    gain = 8 if has_products else 1  # products of one sign add up, where others mostly cancel
    yield Extreme(
        "{} all negative", lambda values: values.abs_().add_(1).neg_(), _OF_A_SIGN.format("maximum"), gain=gain
    )
    yield Extreme("{} all positive", lambda values: values.abs_().add_(1), _OF_A_SIGN.format("minimum"), gain=gain)
    yield _smaller(1e-3)
    yield _larger(10 if has_products else 100)  # a product has the scale of both its operands


def _warning(has_products: bool, dtype: torch.dtype) -> Iterator[Extreme]:
    is_half = dtype == torch.float16
    hint = "Comparisons, tl.max, tl.maximum and fmaxf drop a NaN that torch keeps. A product with 0 spreads one."
    yield Extreme("a NaN in {}", _one_nan, hint, "NaN", keeps_nan=True)
    if dtype.itemsize > 2:  # what varies around the mean would be lost in 16 bits, or in a step of the tolerance
        step = max(4 * torch.finfo(dtype).eps, TF32 if has_products else 0)
        hint = "Large terms cancel, as in E[x²] - E[x]². Subtract the mean first."
        yield Extreme(f"{_MEAN:g} added to {{}}", lambda values: values.add_(_MEAN), hint, step=step)
    yield _smaller(1e-5 if is_half else 1e-10)
    yield _larger(1e3 if is_half else 1e4)


def _smaller(factor: float) -> Extreme:
    hint = "Is its eps the reference's, and in the same place? Does a square underflow?"
    return Extreme(f"{{}} multiplied by {factor:g}", lambda values: values.mul_(factor), hint)


def _larger(factor: float) -> Extreme:
    hint = "Does something overflow, as exp does unless the maximum is subtracted, or as float16 does at 65,504?"
    return Extreme(f"{{}} multiplied by {factor:,g}", lambda values: values.mul_(factor), hint, "overflow", gain=factor)


def _zero_rows(values: torch.Tensor) -> None:
    """The first half, so that whole blocks are 0 too. Of a single row, its first half."""
    rows = (
        values.view(-1, values.shape[-1]) if values.dim() > 1 and values.numel() > values.shape[-1] else values.view(-1)
    )
    rows[: (len(rows) + 1) // 2] = 0


def _one_nan(values: torch.Tensor) -> None:
    values.view(-1)[values.numel() // 3] = math.nan


def _groups(values: Mapping[str, torch.Tensor], shapes: Mapping[str, Sequence[str] | None]) -> list[list[str]]:
    """Inputs of one shape change together, as `x + residual` needs. Weights stay as they are meanwhile."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in (name for name, value in values.items() if value.numel()):
        groups.setdefault(tuple(shapes[name] or ()), []).append(name)
    return sorted(groups.values(), key=lambda names: values[names[0]].dim() < 2)


def _run_rounds(
    check: CorrectnessCheck,
    extremes: Callable[[bool, torch.dtype], Iterator[Extreme]],
    most_groups: int,
    found: dict[str, Finding] | None,
) -> None:
    """With `found`, a wrong result is noted there by its kind, and is not raised."""
    rounds, specs = check.rounds, check.job.definition.inputs
    names = rounds.unconstrained_names()
    groups = _groups({name: rounds.values[name] for name in names}, {name: specs[name].shape for name in names})
    if not groups or (usual := check.usual()).is_random:
        return

    def run(group: list[str], extreme: Extreme) -> None:
        group = group[:1] if extreme.keeps_nan else group
        words = extreme.words.format(" and ".join(group))
        for name in group:
            extreme.change(rounds.values[name].detach())
        try:
            judge = None
            with suppress(Exception):  # the reference may refuse such inputs
                judge = check.judge(takes_looser=True)
            if judge:
                judge.leeway = Leeway(
                    names,
                    {name: atol * extreme.gain for name, atol in usual.atols.items()},
                    extreme.step,
                    extreme.keeps_nan,
                )
                check.harness.announcer.begin_step(f"With {words}:")
                check.round(judge)
        except Failed as failed:
            if failed.verdict.status == Status.INVALID_REFERENCE:
                return
            advice = f'If {group[0]} is never like that, give it a range: "{specs[group[0]]} in -4..4".'
            lines = failed.verdict.message.split("\n")
            if found is None:
                failed.verdict.message = "\n".join([*lines, extreme.hint, advice])
                raise
            brief = [" ".join(lines[:2]), *[line for line in lines if line.startswith("  ")][:1], extreme.hint]
            found[extreme.kind] = Finding(kind=extreme.kind, message="\n".join(brief))
        finally:
            del judge
            rounds.draw(group)
        check.harness.announcer.begin_step("")

    for group in groups[:most_groups]:
        for extreme in extremes(usual.has_products, rounds.values[group[0]].dtype):
            run(group, extreme)
