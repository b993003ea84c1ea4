"""What the race check adds to a Triton call whose bounds are checked, in time and in memory."""

import re
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

import kernellab as kl
from kernellab.device import cpu_device
from kernellab.views.blocks import duration

from .cases import Case
from .tables import print_table, print_target

CALLS = 9
CASES = [
    (Case("add.py", "N=4194304", "x[N] y[N]", "[N]", ""), "float32"),
    (Case("softmax.py", "M=4096 N=781", "x[M,N]", "[M,N]", ""), "float32"),
    (Case("matmul.py", "M=512 K=512 N=512", "a[M,K] b[K,N]", "[M,N]", ""), "float32"),
    (Case("transpose.py", "M=1500 N=1100", "x[M,N]", "[N,M]", ""), "float32"),
    (Case("in_place.py", "N=4194304", "x[N]", "[N]", ""), "bfloat16"),
    (Case("locked_sum.py", "M=4096 N=1000", "x[M,N]", "[N]", ""), "float32"),
    (Case("scatter.py", "N=1000000", "x[N]", "[N]", ""), "float32"),
    (Case("scatter_in_place.py", "N=1000000", "x[N]", "[N]", ""), "float32"),
    (Case("flags.py", "N=1000000", "x[N]", "[N]", ""), "float32"),
    (Case("move.py", "N=2000000", "x[N]", "[N]", ""), "float32"),
    (Case("two_passes.py", "M=1024 N=4000", "x[M,N]", "[M,N]", ""), "float32"),
]


def main() -> None:
    rows, times, memories = [], [], []
    for number, (case, dtype) in enumerate(CASES):
        for factor in (1, 10):
            (off, on), (held_off, held_on) = _times(number, factor), (_held(number, factor, mode) for mode in (0, 1))
            times.append(on / off)
            memories.append(held_on / held_off)
            name = f"{case.file.stem} {dtype} {_larger(case, factor).axes}"
            rows.append([name, duration(off), duration(on), f"{times[-1]:.2f}", f"{memories[-1]:.2f}"])
    print_table("The race check", ["kernel", "without", "with", "time", "memory"], rows)
    print_target("Largest ratio of times", max(times), "at most 3×", max(times) <= 3)
    print_target("Largest ratio of memory", max(memories), "at most 3×", max(memories) <= 3)


def _larger(case: Case, factor: int) -> Case:
    return replace(case, axes=re.sub(r"\d+", lambda size: str(int(size[0]) * factor), case.axes, count=1))


def _call(kernel: kl.Kernel, inputs: list[torch.Tensor], checks: bool) -> float:
    with nullcontext() if checks else cpu_device().observer.unchecked():
        began = time.perf_counter()
        kernel(*inputs)
        return (time.perf_counter() - began) * 1e3


def _loaded(number: int, factor: int) -> tuple[kl.Kernel, kl.Problem]:
    case, dtype = CASES[number]
    problem = _larger(case, factor).problem(dtype)
    return kl.load_kernel(case.file, problem), problem


def _inputs(problem: kl.Problem) -> list[torch.Tensor]:
    return kl.gen_inputs(problem.definition, problem.workloads[0], "cpu")


def _times(number: int, factor: int) -> list[float]:
    """Direct calls, without the check and with it in turn."""
    kernel, problem = _loaded(number, factor)
    inputs = _inputs(problem)
    pairs = [[_call(kernel, inputs, checks) for checks in (False, True)] for _ in range(CALLS + 1)]
    return [statistics.median(times) for times in zip(*pairs[1:], strict=True)]


def _held(number: int, factor: int, checks: int) -> float:
    return float(subprocess.check_output([sys.executable, "-m", __name__, *map(str, (number, factor, checks))]))


def _peak_growth(number: int, factor: int, checks: int) -> int:
    """In kB, from before the inputs are made to the end of one call, once the kernel has been built."""
    kernel, problem = _loaded(number, factor)
    _call(kernel, _inputs(problem), False)
    cpu_device().release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the high-water mark
    before = _high_water_mark()
    _call(kernel, _inputs(problem), bool(checks))
    return _high_water_mark() - before


def _high_water_mark() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    print(_peak_growth(*map(int, sys.argv[1:])))
