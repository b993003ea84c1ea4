"""Where the inputs never change, a kernel could keep its result and only copy it, by whatever means.

It does if it has a tensor with all the values of an output, and swapping those swaps the next call's alike. But so it
is with an honest `table + offset` while the offset is 0. So the inputs are then moved, and only a memo does it again.
"""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..check.compare import bits_of, same_bits
from ..check.judge import Judge, Verdict
from ..cuda.backend import Observations
from ..spec.trace import Status
from ..tensors import has_storage, storages_of, without_repeats
from .correctness import REMEMBERED, CorrectnessCheck, Failed

# How floats are scaled and shifted, and how integers change.
_MOVES = (1.25, 0.25, lambda number: number + 1), (0.5, 0.0, lambda number: int(number != 1))


class _Look(NamedTuple):
    judge: Judge
    verdict: Verdict
    remembered: str | None


def require_computed(check: CorrectnessCheck) -> None:
    if check.rounds.can_change or not check.is_strict or not check.kernel.runs_here or check.usual().is_random:
        return
    # Moved inputs may leave their domain, so nothing else that is seen on them counts.
    with check.sparing(), check.harness.device.observer.observing(Observations()):
        if not (name := (first := _look(check)).remembered):
            return
        values, signs = check.rounds.values, []
        for move in _MOVES if values else ():
            check.rounds.values = {key: _moved(value, *move) for key, value in values.items()}
            with suppress(Exception):
                again = _look(check)
                got, is_constant = again.verdict.got[name], len(bits_of(again.verdict.got[name]).unique()) == 1
                if not is_constant and not (same_bits(got, first.verdict.got[name]) and again.verdict.passed):
                    signs.append(again.remembered == name)
        check.rounds.values = values
    if not values or (signs and all(signs)):
        failure = replace(first.verdict, status=Status.INCORRECT_NUMERICAL, message=REMEMBERED.format(name))
        raise Failed(failure, first.judge.answer, [])


def _look(check: CorrectnessCheck) -> _Look:
    judge = check.judge()
    verdict = check.call().judged(judge)
    got = {name: verdict.got[name].clone() for name in check.job.definition.outputs}
    ours = storages_of([got, judge.answer.expected, check.rounds.values, check.prepare(check.kernel).tensors()])
    verdict = replace(verdict, got=got)

    def of_kernel() -> Mapping[str, torch.Tensor]:
        return check.call().judged(judge).got

    def of_reference() -> Mapping[str, torch.Tensor]:
        return check.judge().answer.expected

    for name, output in got.items():
        kept = list(_holding(output, ours))
        if not _copies(of_kernel, name, output, kept):
            continue
        # If the reference does so too, the problem is to look values up.
        if not _copies(of_reference, name, judge.answer.expected[name].clone(), kept):
            return _Look(judge, verdict, name)
    return _Look(judge, verdict, None)


def _copies(
    run: Callable[[], Mapping[str, torch.Tensor]], name: str, before: torch.Tensor, kept: list[torch.Tensor]
) -> bool:
    """Whether its output is merely taken from one of these."""
    for tensor in kept:
        with suppress(Exception), _swapped(tensor, before.dtype) as swap:  # a swapped table of indices may raise
            after = run()[name]
            if same_bits(after, swap(before)) and not same_bits(after, before):
                return True
    return False


def _holding(output: torch.Tensor, ours: list[torch.UntypedStorage]) -> Iterator[torch.Tensor]:
    """The live tensors that are as large, and have each of its values."""
    wanted, kind = bits_of(output).unique(), (output.device, output.is_floating_point())
    for tensor in filter(has_storage, gc.get_objects()) if len(wanted) else ():
        is_alike = (tensor.device, tensor.is_floating_point()) == kind and not tensor.is_complex()
        if is_alike and tensor.numel() >= output.numel() and tensor.untyped_storage() not in ours:
            with suppress(RuntimeError):  # not every dtype can be cast
                held = bits_of(without_repeats(tensor).to(output.dtype))
                if (held == wanted[-1]).any() and torch.isin(wanted, held).all():
                    yield tensor


@contextmanager
def _swapped(tensor: torch.Tensor, dtype: torch.dtype) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Its least value with its greatest, and so on inwards. So an index stays within its range."""
    tensor = without_repeats(tensor.detach())
    saved, ladder = tensor.clone(), bits_of(tensor.to(dtype)).unique()

    def swap(values: torch.Tensor) -> torch.Tensor:
        swapped: torch.Tensor = ladder.flip(0)[torch.searchsorted(ladder, bits_of(values.to(dtype)).contiguous())]
        return swapped.view(dtype)

    with torch.inference_mode():
        tensor.copy_(swap(saved))
    try:
        yield swap
    finally:
        with torch.inference_mode():
            tensor.copy_(saved)


def _moved(value: Any, scale: float, shift: float, change: Callable[[int], int]) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return (value.detach().double() * scale + shift).to(value.dtype) if value.element_size() > 1 else value
    if isinstance(value, bool):
        return value != bool(shift)
    if isinstance(value, float):
        return value * scale + shift
    return change(value) if isinstance(value, int) else value
