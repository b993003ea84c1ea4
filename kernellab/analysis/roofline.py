"""The roofline: the least time that a cost takes under a ceiling, how near a kernel came, and measuring a ceiling."""

import functools
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..cache import CacheError, entry_for, put, whole_files
from ..spec.trace import Bound, Ceiling, Cost, Performance, SpeedOfLight

if TYPE_CHECKING:
    from ..device.base import Device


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


# How fast this machine moves bytes and multiplies matrices: the best that a few torch operators reach on it. torch is
# imported inside, as the functions above also serve processes that have none.

_SMALLEST_BYTES, _SMALLEST_SIDE, _LARGEST_SIDE = 1 << 18, 128, 8192
_LONG_ENOUGH_MS, _TRIES, _SPARE_TRIES = 1.0, 4, 10
_PLAINLY_SLOWER = 0.95
_FILE = "figure.json"
# A figure that was taken on a busy machine is too low, so it is soon tried again.
_KEPT_SECONDS, _KEPT_IF_DISTURBED_SECONDS = 30 * 86400, 600


class Ceilings:
    """Each figure is measured when it is first needed, and kept on disk."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._known: dict[str, float] = {}

    def over(self, cost: Cost, cache: str) -> Ceiling:
        size, bandwidth = self._best_bandwidth(cost.bytes, cache)
        # A kernel may widen its numbers, where the hardware is slow at narrow ones.
        narrow = "float16" if cost.dtype == "float16" else "bfloat16"
        dtypes = [cost.dtype] if cost.dtype in ("float32", "float64") else [narrow, "float32"]
        return Ceiling(
            hardware=self._device.hardware(),
            bytes_per_s=bandwidth,
            flops_per_s=max(self._kept(f"flops {dtype}", self._arithmetic, dtype) for dtype in dtypes),
            is_of_cache=size <= self._device.cache_bytes(),
        )

    def _best_bandwidth(self, needed: int, cache: str) -> tuple[int, float]:
        """A warm cache serves what fits into it faster than memory does, so the probes start at the workload's size.

        Small ones are slowed by their launch, so they go on growing until they get slower.
        """
        sizes, best = self._sizes, (0, 0.0)
        for size in [size for size in sizes if 4 * size > needed and cache == "warm"] or sizes[-1:]:
            rate = self._kept(f"bytes {size}", self._bandwidth, size)
            if rate < _PLAINLY_SLOWER * best[1]:
                break
            best = max(best, (size, rate), key=lambda probe: probe[1])
        return best

    @functools.cached_property
    def _sizes(self) -> list[int]:
        """In steps of four, up to one that no cache holds."""
        sizes, enough = [_SMALLEST_BYTES], min(4 * self._device.cache_bytes(), self._device.available_memory() // 32)
        while sizes[-1] < enough:
            sizes.append(4 * sizes[-1])
        return sizes

    def _bandwidth(self, size: int) -> float:
        import torch

        memory = torch.ones(size // 4, dtype=torch.float32, device=self._device.torch_device)
        first, second = memory.chunk(2)
        probes: list[tuple[Callable[[], Any], int]] = [
            (functools.partial(second.copy_, first), size),
            (functools.partial(torch.dot, first, second), size),
            (memory.neg_, 2 * size),
        ]
        return max(1e3 * moved / self._least_ms(probe) for probe, moved in probes)

    def _arithmetic(self, dtype: str) -> float:
        import torch

        best, side, milliseconds = 0.0, _SMALLEST_SIDE, 0.0
        while side <= _LARGEST_SIDE and milliseconds < _LONG_ENOUGH_MS:
            a, b, out = torch.ones(3, side, side, dtype=getattr(torch, dtype), device=self._device.torch_device)
            milliseconds = self._least_ms(functools.partial(torch.mm, a, b.T, out=out))
            best, side = max(best, 1e3 * 2 * side**3 / milliseconds), 2 * side
        return best

    def _least_ms(self, call: Callable[[], Any]) -> float:
        stopwatch, times = self._device.stopwatch("warm"), list[float]()
        for _ in range(_TRIES + _SPARE_TRIES):
            times += filter(None, [stopwatch(call).milliseconds])
            if len(times) >= _TRIES and sum(times) > _LONG_ENOUGH_MS:
                break
        return min(times)

    def _kept(self, name: str, measure: Callable[[Any], float], argument: Any) -> float:
        import torch

        if name not in self._known:
            best, expires = 0.0, 0.0
            entry = entry_for("ceilings", [self._device.hardware(), torch.__version__, name])
            if whole_files(entry):
                best, expires = json.loads((entry / _FILE).read_text())
            if time.time() > expires:
                rate, was_disturbed = self._measured(functools.partial(measure, argument))
                best = max(rate, best)
                expires = time.time() + (_KEPT_IF_DISTURBED_SECONDS if was_disturbed else _KEPT_SECONDS)
                try:
                    put(entry, _FILE, json.dumps([best, expires]).encode())
                except CacheError:
                    CacheError.latest = None  # the run needs only the figure
            self._known[name] = best
        return self._known[name]

    def _measured(self, measure: Callable[[], float]) -> tuple[float, bool]:
        """The rate, and whether other work disturbed it.

        On a busy CPU every parallel call can wait a time slice for one of its threads, which makes a short probe a
        thousand times slower. A single thread waits for no other, so it is tried too.
        """
        import torch

        disturbances, threads, alone = self._device.monitor(), torch.get_num_threads(), 0.0
        with self._device.steady():
            together = measure()
        if self._device.torch_device.type == "cpu" and threads > 1:
            torch.set_num_threads(1)
            try:
                alone = measure()
            finally:
                torch.set_num_threads(threads)
        return max(together, alone), alone > 2 * together or any(disturbances())


ceilings_of = functools.cache(Ceilings)
