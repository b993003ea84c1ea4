"""A kernel on one workload, and its time against torch eager's."""

from dataclasses import dataclass
from pathlib import Path

import kernellab as kl
from kernellab.views.blocks import duration

KERNELS = Path(__file__).with_name("kernels")
ROUNDS = 9
HEADER = ["kernel", "kernellab", "torch eager", "ratio", "range"]


@dataclass(frozen=True)
class Case:
    kernel: str
    """A file in kernels/."""
    axes: str
    inputs: str
    output: str
    eager: str

    @property
    def file(self) -> Path:
        return KERNELS / self.kernel

    def problem(self, dtype: str) -> kl.Problem:
        inputs = ", ".join(f'{each[0]}: "{dtype}{each[1:]}"' for each in self.inputs.split())
        reference = f'import torch.nn.functional as F\ndef run({inputs}) -> "{dtype}{self.output}": return {self.eager}'
        return kl.definition(reference, self.axes, name=self.file.stem)


def against_eager(case: Case, dtype: str) -> tuple[list[str], float, float]:
    """The median of several runs of `bench`, which checks the kernel and then times the two in turn."""
    kernel, times = kl.load_kernel(case.file, case.problem(dtype)), []
    for _ in range(ROUNDS):
        results = kl.bench(kernel, device="cpu", budget=0.2)
        if not results.passed:
            raise SystemExit(repr(results))
        times.append(results.traces[0].evaluation.performance)
    times.sort(key=lambda each: -each.speedup_factor)
    least, middle, most = (times[at] for at in (0, ROUNDS // 2, -1))
    row = [f"{case.file.stem} {dtype} {case.axes}", duration(middle.latency_ms), duration(middle.reference_latency_ms)]
    row += [f"{1 / middle.speedup_factor:.2f}", f"{1 / least.speedup_factor:.2f}–{1 / most.speedup_factor:.2f}"]
    return row, 1 / middle.speedup_factor, middle.latency_ms
