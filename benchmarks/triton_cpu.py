"""Triton on the CPU, bounds checks on, against torch eager and against Triton's interpreter."""

import os
import runpy
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import kernellab as kl
from kernellab.views.results import duration

from .tables import print_table, print_target

ROUNDS = 9


@dataclass(frozen=True)
class Case:
    kernel: str
    """A file in kernels/. Like the reference, each allocates its own output."""
    axes: str
    inputs: str
    output: str
    eager: str

    @property
    def file(self) -> Path:
        return Path(__file__).with_name("kernels") / f"{self.kernel}.py"

    def problem(self, dtype: str) -> kl.Problem:
        inputs = ", ".join(f'{each[0]}: "{dtype}{each[1:]}"' for each in self.inputs.split())
        reference = f'import torch.nn.functional as F\ndef run({inputs}) -> "{dtype}{self.output}": return {self.eager}'
        return kl.definition(reference, self.axes, name=self.kernel)


def _softmax(columns: int) -> Case:
    return Case("softmax", f"M=4096 N={columns}", "x[M,N]", "[M,N]", "torch.softmax(x, -1)")


_MATMUL = Case("matmul", "M=512 K=512 N=512", "a[M,K] b[K,N]", "[M,N]", "a @ b")
TARGETED = [
    (Case("add", "N=4194304", "x[N] y[N]", "[N]", "x + y"), "float32"),
    (_softmax(1024), "float32"),
    (_softmax(781), "float32"),
    (Case("rmsnorm", "M=170 N=4096", "x[M,N] w[N]", "[M,N]", "F.rms_norm(x, w.shape, w, 1e-6)"), "bfloat16"),
    (_MATMUL, "float32"),
]
# These have no target. They show whether the tuning holds for other kernels.
OTHERS = [
    (Case("add", "N=4000037", "x[N] y[N]", "[N]", "x + y"), "bfloat16"),
    (Case("add", "N=4000037", "x[N] y[N]", "[N]", "x + y"), "float16"),
    (_softmax(520), "bfloat16"),
    (Case("bias_silu", "M=2048 N=1000", "x[M,N] b[N]", "[M,N]", "F.silu(x + b)"), "float32"),
    (Case("layernorm", "M=1024 N=3000", "x[M,N] w[N] b[N]", "[M,N]", "F.layer_norm(x, w.shape, w, b)"), "bfloat16"),
    (Case("transpose", "M=1500 N=1100", "x[M,N]", "[N,M]", "x.T.contiguous()"), "float32"),
    (Case("column_sum", "M=4096 N=1000", "x[M,N]", "[N]", "x.sum(0)"), "float32"),
    (Case("matmul", "M=500 K=300 N=700", "a[M,K] b[K,N]", "[M,N]", "a @ b"), "float32"),
]


def main() -> None:
    header = ["kernel", "kernellab", "torch eager", "ratio", "range"]
    rows, ratios, gains = [], [], []
    for number, (case, dtype) in enumerate(TARGETED):
        row, ratio, milliseconds = _against_eager(case, dtype)
        interpreted = _interpreted(number)
        ratios.append(ratio)
        gains.append(interpreted / milliseconds)
        rows.append([*row, duration(interpreted), f"{gains[-1]:,.0f}×"])
    print_table("Triton on the CPU", [*header, "interpreter", "gain"], rows)
    mean = statistics.geometric_mean(ratios)
    print_target("Time over torch eager's, geometric mean", mean, "at most 1.5×", mean <= 1.5)
    print_target("Least gain over the interpreter", min(gains), "at least 300×", min(gains) >= 300)
    print_table("Other kernels", header, (_against_eager(case, dtype)[0] for case, dtype in OTHERS))


def _against_eager(case: Case, dtype: str) -> tuple[list[str], float, float]:
    """The median of several runs of `bench`, which checks the kernel and then times the two in turn."""
    kernel, times = kl.load_kernel(case.file, case.problem(dtype)), []
    for _ in range(ROUNDS):
        results = kl.bench(kernel, device="cpu")
        if not results.passed:
            raise SystemExit(repr(results))
        times.append(results.traces[0].evaluation.performance)
    times.sort(key=lambda each: -each.speedup_factor)
    least, middle, most = (times[at] for at in (0, ROUNDS // 2, -1))
    row = [f"{case.kernel} {dtype} {case.axes}", duration(middle.latency_ms), duration(middle.reference_latency_ms)]
    row += [f"{1 / middle.speedup_factor:.2f}", f"{1 / least.speedup_factor:.2f}–{1 / most.speedup_factor:.2f}"]
    return row, 1 / middle.speedup_factor, middle.latency_ms


def _interpreted(number: int) -> float:
    """The interpreter must be chosen before Triton is imported, so it gets a process of its own."""
    command = [sys.executable, "-m", __name__, str(number)]
    return float(subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "1"}))


def _time_interpreter(case: Case, dtype: str) -> float:
    problem, run = case.problem(dtype), runpy.run_path(str(case.file))["run"]
    inputs, seconds = kl.gen_inputs(problem.definition, problem.workloads[0], "cpu"), []
    for _ in range(2):
        began = time.perf_counter()
        run(*inputs)
        seconds.append(time.perf_counter() - began)
    return min(seconds) * 1e3


if __name__ == "__main__":
    print(_time_interpreter(*TARGETED[int(sys.argv[1])]))
