"""How far `%bench`'s times can be trusted on a GPU. A trial is one workload, as a new worker is slow to start there."""

import math
import statistics

import torch

import kernellab as kl
from kernellab.spec.settings import Settings
from kernellab.spec.trace import Environment, Performance
from kernellab.tools.counters import aimed
from kernellab.views.blocks import duration

from .cases import Case
from .tables import print_table, print_target

TRIALS, REPEATS = 100, 30
WAIT_MS = 0.2
BUSY_WAIT = f"""
__device__ long long now() {{
    long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}}
// launch: grid=1, block=1
__global__ void wait(const float* x, float* out) {{
    for (long long end = now() + {round(WAIT_MS * 1e6)}; now() < end;) {{}}
}}
"""
# Real work, of which one more pass is a tenth more. The scalar only tells the trials apart.
WORK = """
def run(x: "float32[M, N]", trial: int = 0) -> "float32[M, N]":
    for _ in range({passes}):
        out = torch.softmax(x, -1)
    return out
"""
SHAPE = 8192, 2048
ROWS, PRODUCT = ("M=8192 N=4096", "x[M,N] w[N]", "[M,N]"), ("M=4096 K=4096 N=4096", "a[M,K] b[K,N]", "[M,N]", "a @ b")
AT_FULL_SIZE = [
    *((Case(f"add.{suffix}", "N=67108864", "x[N] y[N]", "[N]", "x + y"), "float32") for suffix in ("cu", "py")),
    *((Case(f"rmsnorm.{suffix}", *ROWS, "F.rms_norm(x, w.shape, w, 1e-6)"), "bfloat16") for suffix in ("cu", "py")),
    (Case("softmax.py", ROWS[0], "x[M,N]", "[M,N]", "x.softmax(-1)"), "float32"),
    *((Case(name, *PRODUCT), "float32") for name in ("matmul.cu", "matmul_registers.cu")),
    *((Case(name, *PRODUCT), "float16") for name in ("matmul_mma.cu", "matmul.py")),
]
ADD_SIZES = 2**10, 2**20, 2**23, 2**26


def main() -> None:
    if not torch.cuda.is_available():
        print("\nThe stopwatch on a GPU is left out: there is none.")
        return
    _trust()
    _against_other_clocks()
    _against_nsight()
    _against_the_estimate()


def _trust() -> None:
    zeros = kl.definition('def run(x: "float32[N]") -> "float32[N]": return x * 0', "N=16")
    (waited,) = (each.latency_ms for each in _timed(kl.kernel(BUSY_WAIT, zeros)))
    problem = kl.definition(WORK.format(passes=10), {"M": SHAPE[0], "N": SHAPE[1], "trial": list(range(TRIALS))})
    same, slower = (_timed(kl.kernel(WORK.format(passes=passes), problem)) for passes in (10, 11))
    false_alarms = sum(not each.is_tie for each in same)
    found = sum(not each.is_tie and each.speedup_factor < 1 for each in slower)
    ours = statistics.stdev(math.log(each.speedup_factor) for each in slower[:REPEATS])
    tritons = statistics.stdev(math.log(_tritons_ratio()) for _ in range(REPEATS))
    rows = [
        ("a 200 µs busy-wait", f"{waited * 1e3:.1f} µs", "within 2%", abs(waited / WAIT_MS - 1) <= 0.02),
        ("a kernel against itself, called different", f"{false_alarms} of {TRIALS}", "at most 5", false_alarms <= 5),
        ("a 10% difference, found", f"{found} of {TRIALS}", "at least 90", found >= 90),
    ]
    rows = [[*row, "met" if is_met else "MISSED"] for *row, is_met in rows]
    rows.append(["spread of repeated ratios", f"{ours:.2%}", f"(do_bench's is {tritons:.2%})", ""])
    print_table(f"The stopwatch on {torch.cuda.get_device_name()}", ["", "measured", "target", ""], rows)


def _against_other_clocks() -> None:
    from triton.testing import do_bench

    add = kl.kernel("def run(x, y): return x + y", kl.load_problem("vector_add"))
    rows = []
    for size, ours in zip(ADD_SIZES, _timed(add, {"N": list(ADD_SIZES)}), strict=True):
        x, y = torch.randn(2, size, device="cuda")
        tritons = do_bench(lambda x=x, y=y: x + y, return_mode="median")
        rows.append([f"{size:,}", *map(duration, (ours.latency_ms, tritons, _profiled_add(x, y)))])
    print_table("x + y with a cold cache", ["elements", "kernellab", "do_bench", "the kernel alone, by CUPTI"], rows)


def _against_nsight() -> None:
    """The kernel waits by the GPU's own timer, so it takes as long under ncu."""
    zeros = kl.definition('def run(x: "float32[N]") -> "float32[N]": return x * 0', "N=16")
    short = kl.kernel(BUSY_WAIT.replace(str(round(WAIT_MS * 1e6)), "4000"), zeros)
    result = kl.bench(short, device="cuda", counters=True).traces[0].evaluation
    if not result.counters:
        print("\nThe comparison with Nsight Compute is left out.", *result.notes, result.message)
        return
    ours, theirs = result.performance.latency_ms, result.counters[0].latency_ms
    print_table("A kernel of about 5 µs", [result.performance.timer, "ncu"], [[duration(ours), duration(theirs)]])
    print_target("Its time over Nsight Compute's", ours / theirs, "within 3%", abs(ours / theirs - 1) <= 0.03)


def _against_the_estimate() -> None:
    if not (target := aimed(Settings(), Environment(hardware=torch.cuda.get_device_name())).target):
        print("\nThe estimate is left out: this GPU is no known target.")
        return
    rows = []
    for case, dtype in AT_FULL_SIZE:
        results = kl.bench(kl.load_kernel(case.file, case.problem(dtype)), device="cuda", target=target)
        if not results.passed:
            raise SystemExit(repr(results))
        (row,) = results.records()
        rows.append([f"{case.kernel} {dtype} {case.axes}"])
        for measured, estimated in (("latency_ms", "estimate_ms"), ("baseline_latency_ms", "estimate_baseline_ms")):
            rows[-1] += [
                duration(row[measured]),
                f"{row[estimated] / row[measured] - 1:+.0%}" if row[estimated] else "",
            ]
    print_table("The estimate's error", ["kernel", "measured", "error", "torch eager", "error"], rows)


def _timed(kernel: kl.Kernel, axes: dict[str, list[int]] | None = None) -> list[Performance]:
    results = kl.bench(kernel, axes=axes, device="cuda")
    if not results.passed:
        raise SystemExit(repr(results))
    return [trace.evaluation.performance for trace in results.traces]


def _tritons_ratio() -> float:
    from triton.testing import do_bench

    x, medians = torch.randn(SHAPE, device="cuda"), []
    for passes in (10, 11):
        exec(WORK.format(passes=passes), scope := {"torch": torch})
        medians.append(do_bench(lambda run=scope["run"]: run(x), return_mode="median"))
    return medians[0] / medians[1]


def _profiled_add(x: torch.Tensor, y: torch.Tensor) -> float:
    filler = torch.empty(2 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(50):
            filler.zero_()
            x + y
        torch.cuda.synchronize()
    return statistics.median(event.device_time for event in profile.events() if "_add" in event.name) / 1e3
