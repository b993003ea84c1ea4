"""The numerical verdicts of SOL-ExecBench and FlashInfer-Bench. Both compare everything as float32."""

from dataclasses import dataclass

import torch

from ..spec.definition import Definition
from ..spec.trace import Rules
from ..spec.workload import Tolerance
from .elements import chunks
from .tolerance import Allowance

NAMES: dict[Rules, str] = {"sol": "SOL-ExecBench", "flashinfer": "FlashInfer-Bench"}

_DEFAULT = 0.01


@dataclass(frozen=True)
class Leaderboard:
    rules: Rules
    definition: Definition
    stated: Tolerance

    @property
    def allowance(self) -> Allowance:
        stated = self.stated
        atol, rtol = (_DEFAULT if each is None else each for each in (stated.max_atol, stated.max_rtol))
        return Allowance(atol, rtol, stated)

    def objection(self, got: torch.Tensor, expected: torch.Tensor) -> str | None:
        """Why it would fail this output, if it would."""
        is_sol, allowance = self.rules == "sol", self.allowance
        atol, rtol = allowance.atol, allowance.rtol
        count, wrong, largest, any_got, any_expected = 0, 0, 0.0, False, False
        for ours, theirs in zip(chunks(got), chunks(expected), strict=True):
            ours, theirs = ours.float(), theirs.float()
            any_got, any_expected = any_got or bool(ours.any()), any_expected or bool(theirs.any())
            if is_sol and self.stated.allow_negative_inf:
                kept = ~(ours.isneginf() & theirs.isneginf())
                ours, theirs = ours[kept], theirs[kept]
            if not (ours.isfinite().all() and (not is_sol or theirs.isfinite().all())):
                return "it has values that are not finite"
            error, size = (ours - theirs).abs_(), theirs.abs()
            misses = error > atol + rtol * size if is_sol else (error > atol) & (error / (size + 1e-8) > rtol)
            count, wrong = count + len(error), wrong + int(misses.sum())
            largest = max(largest, float(error.max()) if len(error) else 0)
        if is_sol and any_expected and not any_got:
            return "it is all zeros"
        if is_sol and self.stated.max_error_cap is not None and largest > self.stated.max_error_cap:
            return f"an error of {largest:.3g} is above max_error_cap"
        if count and 1 - wrong / count < self._ratio:
            return f"{1 - wrong / count:.2%} of its elements match, and {self._ratio:.0%} must"
        return None

    @property
    def _ratio(self) -> float:
        if self.rules == "sol":  # which does not know the misspelt key
            return 0.99 if self.stated.required_matched_ratio is None else self.stated.required_matched_ratio
        is_moe = self.definition.op_type == "moe" or "moe_fp8_block_scale" in self.definition.name
        return (0.95 if is_moe else 1.0) if self.stated.matched_ratio is None else self.stated.matched_ratio
