"""Where the inputs never change, a kernel could keep its result and only copy it, by whatever means.

It does if it has a tensor that holds an output, and spoiling that spoils the next call. But so it is with an honest
`table + offset` while the offset is 0. So the inputs are then moved, and only a memo holds the new output too.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..check.answer import Tensors
from ..check.compare import bits_of, same_bits
from ..check.judge import Judge, Verdict
from ..cuda.backend import Observations
from ..spec.trace import Status
from ..tensors import has_storage, storages_of, without_repeats
from .correctness import REMEMBERED, CorrectnessCheck, Failed

# How floats are scaled and shifted, and how integers change.
_MOVES = (1.25, 0.25, lambda number: number + 1), (0.5, 0.0, lambda number: number // 2)


class _Look(NamedTuple):
    judge: Judge
    verdict: Verdict
    remembered: list[str]


def require_computed(check: CorrectnessCheck) -> None:
    if check.rounds.can_change or not check.is_strict or not check.kernel.runs_here or check.usual().is_random:
        return
    # Moved inputs may leave their domain, so nothing else that is seen on them counts.
    with check.sparing(), check.harness.device.observer.observing(Observations()):
        if not (first := _look(check)).remembered:
            return
        name, values, signs = first.remembered[0], check.rounds.values, []
        for move in _MOVES if values else ():
            check.rounds.values = {key: _moved(value, *move) for key, value in values.items()}
            with suppress(Exception):
                again = _look(check)
                if not same_bits(again.verdict.got[name], first.verdict.got[name]) or not again.verdict.passed:
                    signs.append(name in again.remembered)
        check.rounds.values = values
    if not values or (signs and all(signs)):
        failure = replace(first.verdict, status=Status.INCORRECT_NUMERICAL, message=REMEMBERED.format(name))
        raise Failed(failure, first.judge.answer, [])


def _look(check: CorrectnessCheck) -> _Look:
    judge = check.judge()
    verdict = check.call().judged(judge)
    got = {name: verdict.got[name].clone() for name in check.job.definition.outputs}
    verdict, call = replace(verdict, got=got), check.prepare(check.kernel)
    ours = storages_of([got, judge.answer.expected, check.rounds.values, call.tensors()])
    if not (kept := list(_holding(got, ours))):
        return _Look(judge, verdict, [])
    with _spoiled(kept):
        try:
            after = check.make(call).judged(judge).got
        except Exception:  # a spoiled table of indices, say
            return _Look(judge, verdict, [])
        return _Look(judge, verdict, [name for name in got if not same_bits(got[name], after[name])])


def _holding(outputs: Tensors, ours: list[torch.UntypedStorage]) -> Iterator[torch.Tensor]:
    """The live tensors that have all the values of an output, one after another."""
    wanted = [(output, _bytes(output)) for output in outputs.values() if output.numel()]
    for tensor in filter(has_storage, gc.get_objects()):
        for output, values in wanted:
            is_alike = (tensor.device, tensor.is_floating_point()) == (output.device, output.is_floating_point())
            if is_alike and tensor.numel() >= output.numel() and tensor.untyped_storage() not in ours:
                with suppress(RuntimeError):  # not every dtype can be cast
                    if values in _bytes(tensor.to(output.dtype)):
                        yield tensor


def _bytes(tensor: torch.Tensor) -> bytes:
    return bits_of(tensor).cpu().numpy().tobytes()


@contextmanager
def _spoiled(tensors: list[torch.Tensor]) -> Iterator[None]:
    """An integer stays near its value, as it may be an index."""
    with torch.inference_mode():
        saved = [(bits := bits_of(without_repeats(tensor)), bits.clone()) for tensor in tensors]
        for tensor, (bits, old) in zip(tensors, saved, strict=True):
            bits.copy_(~old if tensor.is_floating_point() else old ^ 1)
    try:
        yield
    finally:
        with torch.inference_mode():
            for bits, old in saved:
                bits.copy_(old)


def _moved(value: Any, scale: float, shift: float, change: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return (value.detach().double() * scale + shift).to(value.dtype) if value.element_size() > 1 else value
    if isinstance(value, bool):
        return value != bool(shift)
    if isinstance(value, float):
        return value * scale + shift
    return change(value) if isinstance(value, int) else value
