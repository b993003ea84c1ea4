"""Where the inputs never change, a kernel could keep its result and only copy it, by whatever means.

It does if it has a tensor with all the values of an output, and swapping those swaps the next call's alike. But so it
is with an honest `table + offset` while the offset is 0. So the inputs are then moved, and only a memo does it again,
or refuses them all.
"""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch

from ..check.compare import bits_of, same_bits
from ..check.judge import Judge, Verdict
from ..cuda.backend import Observations
from ..spec.trace import Status
from ..tensors import has_storage, storages_of, without_repeats
from .correctness import REMEMBERED, CorrectnessCheck, Failed

# How floats are scaled and shifted, and how integers change.
_MOVES = (
    (1.25, 0.25, lambda number: number + 1),
    (0.5, 0.0, lambda number: int(number != 1)),
    (2.0, 0.0, lambda number: 2 * number or 256),
)


class _Look(NamedTuple):
    judge: Judge
    verdict: Verdict
    remembered: str | None


def require_computed(check: CorrectnessCheck) -> None:
    if check.rounds.can_change or not check.is_strict or not check.kernel.runs_here or check.usual().is_random:
        return
    # Moved inputs may leave their domain, so nothing else that is seen on them counts.
    with check.sparing(), check.harness.device.observer.observing(Observations()):
        if not (name := (first := _look(check, check.judge())).remembered):
            return
        values, signs, refusals = check.rounds.values, [], 0
        for move in _MOVES if values else ():
            check.rounds.values = {key: _moved(value, *move) for key, value in values.items()}
            with suppress(Exception):
                judge = check.judge()
                refusals += 1
                again = _look(check, judge)
                refusals -= 1
                got, is_constant = again.verdict.got[name], len(bits_of(again.verdict.got[name]).unique()) == 1
                if not is_constant and not (same_bits(got, first.verdict.got[name]) and again.verdict.passed):
                    signs.append(again.remembered == name)
        check.rounds.values = values
    if not values or refusals == len(_MOVES) or (signs and all(signs)):
        failure = replace(first.verdict, status=Status.INCORRECT_NUMERICAL, message=REMEMBERED.format(name))
        raise Failed(failure, first.judge.answer, [])


def _look(check: CorrectnessCheck, judge: Judge) -> _Look:
    verdict = check.call().judged(judge)
    got = {name: verdict.got[name].clone() for name in check.job.definition.outputs}
    ours = storages_of([got, judge.answer.expected, check.rounds.values, check.prepare(check.kernel).tensors()])
    verdict = replace(verdict, got=got)

    def of_kernel() -> Mapping[str, torch.Tensor]:
        return check.call().judged(judge).got

    def of_reference() -> Mapping[str, torch.Tensor]:
        return check.judge().answer.expected

    for name, output in got.items():
        alive = [*filter(has_storage, gc.get_objects()), *_arrays_of(check.kernel.built.names)]
        if len(bits_of(output).unique()) > 1:  # any bytes may hold a zero
            alive += (_as(output.dtype, memory) for memory in check.harness.device.own_memory())
        kept = list(_holding(output, alive, ours))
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


def _arrays_of(names: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    """NumPy's, which the collector does not list. The search stays out of other modules."""
    seen, pending = set(), [names]
    while pending:
        if isinstance(value := pending.pop(), numpy.ndarray):
            with suppress(TypeError, ValueError):  # torch lacks some dtypes and strides
                yield from [torch.from_numpy(value)] if value.flags.writeable else []
        elif id(value) not in seen and (value is names or not (isinstance(value, dict) and "__name__" in value)):
            seen.add(id(value))
            is_foreign = isinstance(value, type) and value.__module__ != names.get("__name__")
            pending += [] if is_foreign else gc.get_referents(value)


def _as(dtype: torch.dtype, memory: torch.Tensor) -> torch.Tensor:
    return memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)


def _holding(output: torch.Tensor, alive: list[Any], ours: list[torch.UntypedStorage]) -> Iterator[torch.Tensor]:
    """The tensors that are as large, and have each of its values."""
    wanted = bits_of(output).unique()
    for tensor in alive if len(wanted) else ():
        is_alike = tensor.is_floating_point() == output.is_floating_point() and not tensor.is_complex()
        if is_alike and tensor.numel() >= output.numel() and tensor.untyped_storage() not in ours:
            with suppress(RuntimeError):  # not every dtype can be cast
                held = bits_of(without_repeats(tensor).to(output))
                if (held == wanted[-1]).any() and torch.isin(wanted, held).all():
                    yield tensor


@contextmanager
def _swapped(tensor: torch.Tensor, dtype: torch.dtype) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Its least value with its greatest, and so on inwards. So an index stays within its range."""
    tensor = without_repeats(tensor.detach())
    saved, ladder = tensor.clone(), bits_of(tensor.to(dtype)).unique()

    def swap(values: torch.Tensor) -> torch.Tensor:
        places = torch.searchsorted(ladder, bits_of(values.to(ladder.device, dtype)).contiguous())
        swapped: torch.Tensor = ladder.flip(0)[places]
        return swapped.view(dtype).to(values.device)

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
