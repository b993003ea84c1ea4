"""From an edit to its verdict in a real Jupyter kernel, against a cold `import torch, triton`."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from jupyter_client.manager import run_kernel

from .cases import KERNELS
from .tables import print_table, print_target

EDITS = 7
THINKING_SECONDS, VERDICT_TARGET = 1.0, 0.5


@dataclass(frozen=True)
class Subject:
    language: str
    definition: str
    file: str
    text: str
    edited: str
    """Each edit puts another number into the kernel's body, so that no cache has its build."""
    target: float
    """For the whole result. The verdict has VERDICT_TARGET."""
    options: str = ""

    def cell(self, edit: int) -> str:
        source = (KERNELS / self.file).read_text()
        assert self.text in source
        return "%%kernel fused\n" + source.replace(self.text, self.edited.format(edit + 1))


SOFTMAX = """%%definition softmax M=1,16,127 N=1000
def run(x: "float32[M, N]") -> "float32[M, N]":
    return torch.softmax(x, dim=-1)
"""
RMSNORM = """%%definition rmsnorm M=1,16,127 N=1000
def run(x: "bfloat16[M, N]", w: "bfloat16[N]") -> "bfloat16[M, N]":
    return torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)
"""
SUBJECTS = [
    Subject("Triton", SOFTMAX, "softmax.py", "tl.max(row)", "(tl.max(row) + {}.0)", 1),
    Subject("Triton", SOFTMAX, "softmax.py", "tl.max(row)", "(tl.max(row) - {}.0)", 0.5, " --check-only"),
    Subject("CUDA", RMSNORM, "rmsnorm.cu", "1e-6f", "1.000{}e-6f", 1),
    Subject("CUDA", RMSNORM, "rmsnorm.cu", "1e-6f", "1.001{}e-6f", 0.5, " --check-only"),
]


def main() -> None:
    for subject in SUBJECTS:
        _measure(subject)


def _measure(subject: Subject) -> None:
    with run_kernel(stderr=subprocess.DEVNULL) as client:
        shown_at = []

        def watch(message: dict) -> None:
            if "is right on 3 of 3" in message["content"].get("data", {}).get("text/plain", ""):
                shown_at.append(time.perf_counter())

        def run(*cells: str) -> None:
            for cell in cells:
                reply = client.execute_interactive(cell, output_hook=watch, timeout=600)["content"]
                if reply["status"] != "ok":
                    raise SystemExit("\n".join(reply["traceback"]))

        def edit(number: int) -> None:
            run(subject.cell(number), f"results = %bench fused{subject.options}\nassert results.passed")

        first = _seconds(run, "%load_ext kernellab", subject.definition) + _seconds(edit, 0)
        verdicts, edits, imports = [], [], []
        for number in range(1, EDITS + 1):
            time.sleep(THINKING_SECONDS)
            shown_at.clear()
            began = time.perf_counter()
            edits.append(_seconds(edit, number))
            verdicts.append(shown_at[0] - began)
            time.sleep(THINKING_SECONDS)
            imports.append(_seconds(subprocess.check_call, [sys.executable, "-c", "import torch, triton"]))
    rows = [
        [name, *(f"{figure(seconds):.2f}" for figure in (statistics.median, min, max))]
        for name, seconds in {
            "to the verdict": verdicts,
            "to the whole result": edits,
            "import torch, triton": imports,
        }.items()
    ]
    rows.append(["%load_ext to the first result, empty cache", f"{first:.2f}", "", ""])
    print_table(
        f"From an edit, on 3 workloads, {subject.language}{subject.options}",
        ["seconds", "median", "least", "most"],
        rows,
    )
    for name, seconds, target in (("verdict", verdicts, VERDICT_TARGET), ("whole result", edits, subject.target)):
        ratio = statistics.median(seconds) / statistics.median(imports)
        print_target(f"Edit to {name} over a cold import", ratio, f"under {target}×", ratio < target)


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
