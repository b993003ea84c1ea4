"""The verdict on what a kernel made of one set of inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from ..device.memory import named_outputs
from ..errors import WrongOutputs
from ..spec.definition import GPU_MODE
from ..spec.trace import ERROR_CEILING, AppliedTolerance, Correctness, Finding, Mismatch, Rules, Status
from ..spec.workload import Tolerance
from ..tensors import dtype_name
from . import distribution
from .answer import Answer, Tensors
from .choices import OtherAnswers
from .compare import (
    MAX_WIDENING,
    NAMES,
    NEAR_MISS_FACTOR,
    Allowance,
    Comparison,
    Leaderboard,
    allowance,
    bias,
    compare,
    one_sided_rounding,
    right_elements,
    same_bits,
    spread_sample,
    widened,
)
from .conditioning import Leeway, excused, imprecision
from .diagnosis import Clues, ErrorMap, diagnose

_FEW_ELEMENTS, _PEERS = 64, 4
_ENOUGH_TO_GUESS = 16
_UNREPEATABLE = (
    "The reference gives another {} each time. Does it read torch.empty? "
    "If it is meant to be random, let it draw from torch's generator."
)

OwnCheck = Callable[[Mapping[str, Any], Tensors, Tensors], str | None]
"""Runs a definition's `check`, and gives what it raised."""


def leniencies(
    name: str, got: torch.Tensor, expected: torch.Tensor, comparison: Comparison, default: Allowance
) -> Iterator[Finding]:
    """Warnings for an output that has passed `comparison`, where the stated tolerance may hide a bug."""
    stated = comparison.allowance
    values = spread_sample(expected)
    if len(values) >= _ENOUGH_TO_GUESS and expected.is_floating_point():
        for words, constant in (("Zeros", 0.0), ("A constant", float(values.nanmedian()))):
            guess = torch.full_like(values, constant)
            if compare(guess, values, stated).passed and not compare(guess, values, default).passed:
                message = (
                    f"{words} would pass as {name}, so the stated tolerance tests little. Lower it, or leave it out."
                )
                yield Finding(kind="loose tolerance", message=message)
                break
    if comparison.wrong > 1 and (places := ErrorMap(got, expected, stated).places()):
        message = (
            f"{comparison.wrong:,} elements of {name} miss the tolerance. The workload allows that many, but they are "
            f"all in {places}, which looks like a bug and not like rounding."
        )
        yield Finding(kind="clustered mismatches", message=message)


@dataclass
class Verdict:
    status: Status
    message: str = ""
    correctness: Correctness | None = None
    mismatches: list[Mismatch] = field(default_factory=list)
    got: Mapping[str, torch.Tensor] = field(default_factory=dict)
    comparisons: Mapping[str, Comparison] = field(default_factory=dict)
    objections: Mapping[str, str] = field(default_factory=dict)
    """By the name of each tensor that failed: a sentence, or nothing where `Judge.explain` has the words."""
    expected: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Of the right answers, the one that it was compared with."""

    @property
    def passed(self) -> bool:
        return self.status == Status.PASSED

    @property
    def tolerances(self) -> list[AppliedTolerance]:
        return [
            AppliedTolerance(
                name=name,
                atol=comparison.allowance.atol,
                rtol=comparison.allowance.rtol,
                worst=min(comparison.worst_excess, ERROR_CEILING),
            )
            for name, comparison in self.comparisons.items()
        ]


@dataclass
class Judge:
    answer: Answer
    stated: Tolerance
    rules: Rules = "strict"
    takes_looser: bool = False
    """Whether the default tolerance will do where the stated one does not."""
    other_inputs: Callable[[], Mapping[str, Any]] | None = None
    own_check: OwnCheck | None = None
    leeway: Leeway | None = None

    @property
    def goes_by_distribution(self) -> bool:
        """Then one call tells nothing of the values."""
        is_sampling = self.rules == "flashinfer" and self.answer.definition.op_type == "sampling"
        return self.answer.is_random and (is_sampling or (self.rules == "strict" and not self.own_check))

    def verdict(self, returned: Any, arguments: list[Any]) -> Verdict:
        """On a kernel's outputs, and the inputs as it left them."""
        answer = self.answer
        try:
            outputs = named_outputs(answer.definition, returned, answer.device)
        except WrongOutputs as error:
            return Verdict(Status.INCORRECT_SHAPE, f"{error}.")
        everything = dict(zip(answer.inputs, arguments, strict=False)) | outputs
        got = {name: everything[name].detach() for name in answer.expected}
        if misfit := next(misfits(got, answer.expected), None):
            may_pass = GPU_MODE in answer.definition.tags  # there the check has the only word
            is_shaped = all(got[name].shape == answer.expected[name].shape for name in got)
            if not (
                may_pass and self.own_check and (is_shaped or not self.own_check(answer.inputs, got, answer.expected))
            ):
                return misfit
        expected, comparisons, objections = answer.expected, dict[str, Comparison](), dict[str, str]()
        if self.rules != "strict" and not self.goes_by_distribution:
            leaderboard = Leaderboard(self.rules, answer.definition, self.stated)
            if self.rules == "flashinfer" and answer.definition.name.startswith(
                "dsa_topk_indexer"
            ):  # as that tool does
                expected, _ = self._nearest(got)
            comparisons = {name: compare(got[name], expected[name], leaderboard.allowance) for name in got}
            reasons = {name: leaderboard.objection(got[name], expected[name]) for name in got}
            objections = {n: f"By {NAMES[self.rules]}'s rules {n} fails: {why}." for n, why in reasons.items() if why}
        elif self.own_check and got:
            if (raised := self.own_check(answer.inputs, got, expected)) is not None:
                objections = {next(iter(got)): raised}
        elif not self.goes_by_distribution:
            expected, comparisons = self._nearest(got)
            objections = {name: "" for name, comparison in comparisons.items() if not comparison.passed}
        if self.rules == "strict":
            objections |= self._input_objections(arguments)
        status = Status.INCORRECT_NUMERICAL if objections else Status.PASSED
        got |= {name: everything[name].detach() for name in objections.keys() - got.keys()}
        return Verdict(status, "", _correctness(comparisons.values()), [], got, comparisons, objections, expected)

    def distribution_objection(self, kernel: Callable[[], Tensors]) -> str:
        allowed = {name: self.allowance(name, self.stated) for name in self.answer.expected}
        return distribution.objection(self.answer, kernel, allowed)

    def explain(self, verdict: Verdict, clues: Clues | None = None) -> Verdict:
        """Fill in the message and the mismatches of a numerical failure."""
        if verdict.status != Status.INCORRECT_NUMERICAL:
            return verdict
        answer, clues = self.answer, clues or Clues()
        if self.own_check and (raised := self.own_check(answer.inputs, answer.expected, answer.expected)) is not None:
            return Verdict(Status.INVALID_REFERENCE, f"The definition's check refuses the reference's answer. {raised}")
        if name := self._unrepeatable(verdict):
            if answer.is_random:
                words = (
                    f"The reference is random, and {NAMES[self.rules]}'s rules cannot judge that. Leave out --rules."
                )
                return Verdict(Status.INVALID_REFERENCE, words)
            return Verdict(Status.INVALID_REFERENCE, _UNREPEATABLE.format(name))
        lenient = self.lenient_leaderboards(verdict)
        if clues.rerun_poisoned:  # which reuses the outputs' memory
            verdict.got = {name: tensor.clone() for name, tensor in verdict.got.items()}
        lines = []
        for name, objection in verdict.objections.items():
            lines.append(objection)
            comparison = verdict.comparisons.get(name)
            if comparison and (comparison.wrong or not objection):
                words, mismatch = diagnose(
                    name, verdict.got[name], verdict.expected[name], comparison, answer.inputs, clues
                )
                lines.append(words)
                verdict.mismatches.append(mismatch)
        verdict.message = "\n".join(filter(None, [*lines, "" if self.takes_looser else lenient]))
        return verdict

    def lenient_leaderboards(self, verdict: Verdict) -> str:
        """A sentence naming those whose comparison these outputs would pass."""
        if self.answer.definition.forward or GPU_MODE in self.answer.definition.tags:
            return ""
        leaderboards = [
            Leaderboard(rules, self.answer.definition, self.stated) for rules in NAMES if self.rules == "strict"
        ]
        names = [
            f"{NAMES[leaderboard.rules]}'s"
            for leaderboard in leaderboards
            if not any(
                leaderboard.objection(verdict.got[name], wanted) for name, wanted in self.answer.expected.items()
            )
        ]
        return f"{' and '.join(names)} rules would pass this." if names else ""

    def warnings(self, verdict: Verdict, arguments: list[Any]) -> Iterator[Finding]:
        """About a verdict that passed."""
        if self.rules != "strict":
            strict = Judge(self.answer, self.stated, other_inputs=self.other_inputs, own_check=self.own_check)
            if not (second := strict.verdict(self._outputs(verdict), arguments)).passed:
                reason = strict.explain(second).message
                yield Finding(kind="lenient rules", message=f"The strict rules would fail this. {reason}")
        elif self.stated.has_limits:
            for name, comparison in verdict.comparisons.items():
                default = self.allowance(name, Tolerance())
                yield from leniencies(name, verdict.got[name], verdict.expected[name], comparison, default)
        elif not self.stated.precision and verdict.expected is self.answer.expected:
            found = (imprecision(self.answer, name, verdict.got[name]) for name in verdict.comparisons)
            yield from filter(None, found)

    def _outputs(self, verdict: Verdict) -> dict[str, torch.Tensor]:
        return {name: verdict.got[name] for name in self.answer.definition.outputs}

    def _input_objections(self, arguments: list[Any]) -> dict[str, str]:
        changed, updated = self.answer.changed_inputs(arguments).keys(), self.answer.expected.keys()
        left = updated & self.answer.inputs.keys() - changed  # however small the update
        left = {name for name in left if not same_bits(self.answer.inputs[name], self.answer.expected[name])}
        if self.leeway or self.answer.is_random:  # then it may be a matter of rounding, or of chance
            left = set()
        return {name: f"The kernel left its input {name} as it was, and the reference updates it." for name in left} | {
            name: f"The kernel changed its input {name}, which the reference leaves as it is."
            for name in sorted(changed - updated)
        }

    def _nearest(self, got: Tensors) -> tuple[Tensors, dict[str, Comparison]]:
        """The right answer that is nearest to the kernel's, and how they compare."""
        expected, comparisons = self.answer.expected, dict[str, Comparison]()
        for other in self._right_answers(got):
            changed = [name for name in got if name not in comparisons or other[name] is not expected[name]]
            expected = other
            comparisons |= {name: self._compare(name, got[name], expected[name]) for name in changed}
            if all(comparison.passed for comparison in comparisons.values()):
                break
        return expected, comparisons

    def _right_answers(self, got: Tensors) -> Iterator[Tensors]:
        yield (expected := self.answer.expected)
        allowed = {name: self.allowance(name, Tolerance() if self.leeway else self.stated) for name in got}
        for expected in self._others.nearer(got, lambda name, other: right_elements(got[name], other, allowed[name])):
            yield expected
        if self.leeway:
            yield from excused(self.answer, expected, got, allowed, self.leeway, not self._others.own.is_undefined)

    @cached_property
    def _others(self) -> OtherAnswers:
        return OtherAnswers(self.answer)

    def _compare(self, name: str, got: torch.Tensor, expected: torch.Tensor) -> Comparison:
        result = self._compare_under(self.stated, name, got, expected)
        if not result.passed and self.takes_looser and self.stated != Tolerance():
            default = self._compare_under(Tolerance(), name, got, expected)
            return default if default.passed else result
        return result

    def _compare_under(self, stated: Tolerance, name: str, got: torch.Tensor, expected: torch.Tensor) -> Comparison:
        allowed = self.allowance(name, stated)
        result = _compare_whole(got, expected, allowed)
        if result.passed or stated.max_atol is not None or not expected.is_floating_point() or result.one_sided:
            return result
        if expected.numel() < _FEW_ELEMENTS and self.other_inputs:
            # A lone sum may happen to be near 0, and its rounding is that of a typical one.
            allowed = self.allowance(name, stated, [peer[name] for peer in self._peers if name in peer])
            result = _compare_whole(got, expected, allowed)
        within_reach = result.worst_excess <= NEAR_MISS_FACTOR * (MAX_WIDENING + 1)
        if result.passed or not (within_reach or self.answer.is_cheap) or name not in self.answer.precise:
            return result
        precise = self.answer.precise[name]
        second = compare(got, expected, widened(allowed, self.answer.expected[name], precise))
        second.bias = result.bias and bias(got, precise.to(got.dtype), allowed) and result.bias
        if not second.passed and got.element_size() > 1 and _compare_whole(got, precise.to(got.dtype), allowed).passed:
            second = compare(got, precise.to(got.dtype), allowed)
        return second

    def allowance(self, name: str, stated: Tolerance, peers: Iterable[torch.Tensor] = ()) -> Allowance:
        answer = self.answer
        expected, before = answer.expected[name], answer.inputs.get(name)
        allowed = allowance(expected, answer.input_dtypes, stated, answer.has_products, before, peers)
        least = self.leeway.least_atol.get(name, 0) if self.leeway else 0
        return replace(allowed, atol=max(allowed.atol, least))

    @cached_property
    def _peers(self) -> list[Tensors]:
        return [self.answer.rerun(self.other_inputs()) for _ in range(_PEERS)] if self.other_inputs else []

    def _unrepeatable(self, verdict: Verdict) -> str | None:
        again = self.answer.rerun() if self.answer.is_cheap and verdict.comparisons else {}
        for name in verdict.objections.keys() & again.keys():
            if not compare(again[name], self.answer.expected[name], verdict.comparisons[name].allowance).passed:
                return name
        return None


def _compare_whole(got: torch.Tensor, expected: torch.Tensor, allowed: Allowance) -> Comparison:
    result = compare(got, expected, allowed)
    if result.passed and result.max_absolute_error:
        result.one_sided = one_sided_rounding(got, expected, allowed)
        result.bias = None if result.one_sided else bias(got, expected, allowed)
    return result


def misfits(got: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> Iterator[Verdict]:
    for name, wanted in expected.items():
        shape, wanted_shape = list(got[name].shape), list(wanted.shape)
        if shape != wanted_shape:
            hint = " Is it transposed?" if shape == [*wanted_shape[:-2], *wanted_shape[:-3:-1]] else ""
            yield Verdict(Status.INCORRECT_SHAPE, f"{name} has shape {shape}, and should have {wanted_shape}.{hint}")
        if got[name].layout != torch.strided:
            yield Verdict(Status.INCORRECT_SHAPE, f"{name} is a sparse tensor, and should be dense.")
        if got[name].dtype != wanted.dtype:
            message = f"{name} is {dtype_name(got[name].dtype)}, and should be {dtype_name(wanted.dtype)}."
            yield Verdict(Status.INCORRECT_DTYPE, message)


def _correctness(comparisons: Iterable[Comparison]) -> Correctness:
    every = list(comparisons)
    return Correctness(
        max_absolute_error=max((comparison.max_absolute_error for comparison in every), default=0.0),
        max_relative_error=max((comparison.max_relative_error for comparison in every), default=0.0),
        has_nan=any(comparison.has_nan for comparison in every),
        has_inf=any(comparison.has_inf for comparison in every),
    )
