"""The least time that a cost takes under a ceiling, and how near a kernel came to it."""

from ..spec.trace import Bound, Ceiling, Cost, Performance, SpeedOfLight


def bound(cost: Cost, ceiling: Ceiling) -> Bound:
    """Of unknown FLOPs, those in the products that are known still take their time."""
    memory = cost.bytes / ceiling.bytes_per_s
    compute = (cost.flops or cost.product_flops) / ceiling.flops_per_s
    limit = "compute" if compute > memory else "memory"
    return Bound(ceiling=ceiling, latency_ms=1e3 * max(memory, compute), limit=limit)  # type: ignore[arg-type]


def speed_of_light(cost: Cost, ceiling: Ceiling, timed: Performance) -> SpeedOfLight:
    least, seconds = bound(cost, ceiling), max(timed.latency_ms, 1e-6) / 1e3
    return SpeedOfLight(
        bound=least,
        bytes_per_s=cost.bytes / seconds,
        flops_per_s=None if cost.flops is None else cost.flops / seconds,
        share=least.latency_ms / 1e3 / seconds,
        score=score(timed.latency_ms, timed.reference_latency_ms, least.latency_ms),
    )


def score(kernel_ms: float, baseline_ms: float, least_ms: float) -> float | None:
    """SOL-ExecBench's: 0.5 at the baseline's time, and 1 at the bound. It means nothing once either beats the bound."""
    if kernel_ms < least_ms or baseline_ms <= least_ms:
        return None
    return 1 / (1 + (kernel_ms - least_ms) / (baseline_ms - least_ms))
