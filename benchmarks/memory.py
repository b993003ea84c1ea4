"""The peak memory of a run, against the bytes of its workload's tensors. Linux only."""

import re
from pathlib import Path

import psutil

import kernellab as kl

from .tables import print_table, print_target

SIZES = {"100 MB": 10**8, "1 GB": 10**9}
KERNELS = {
    "add, returning its output": (Path(__file__).with_name("kernels") / "add.py", "vector_add", "N={}", 12),
    "softmax, filling its output": (
        Path(__file__).parents[1] / "examples" / "fused_softmax.py",
        "softmax",
        "M={} N=1000",
        8000,
    ),
}
"""The file, the problem, its axes, and the bytes for each step of the open axis."""


def main() -> None:
    rows, ratios = [], []
    for name, (file, problem, axes, step) in KERNELS.items():
        kernel = kl.load_kernel(file, kl.load_problem(problem))
        _peak(kernel, axes.format(2))  # builds it, so that the compiler's memory does not pad the floor
        floor = _peak(kernel, axes.format(2))
        for label, size in SIZES.items():
            growth = _peak(kernel, axes.format(size // step)) - floor
            ratios.append(growth / size)
            rows.append([name, label, f"{growth / 1e6:,.0f} MB", f"{ratios[-1]:.2f}"])
    print_table("Peak memory, above that of a tiny workload", ["kernel", "tensors", "growth", "ratio"], rows)
    print_target("Largest growth over the tensors' bytes", max(ratios), "at most 4×", max(ratios) <= 4)


def _peak(kernel: kl.Kernel, axes: str) -> int:
    """The high-water marks of this process and all its descendants, read while the worker is still there."""
    peaks = []

    def read_peaks(results: kl.Results) -> None:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
        peaks.append(
            sum(int(kilobytes) * 1024 for text in statuses for kilobytes in re.findall(r"VmHWM:\s*(\d+)", text))
        )

    results = kl.bench(kernel, axes=axes, device="cpu", progress=read_peaks)
    if not results.passed:
        raise SystemExit(repr(results))
    return peaks[-1]
