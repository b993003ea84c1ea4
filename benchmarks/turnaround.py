"""From an edit to its verdict in a real Jupyter kernel, against a cold `import torch, triton`."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from jupyter_client.manager import run_kernel

from .tables import print_table, print_target

EDITS = 7
THINKING_SECONDS = 1.0
DEFINITION = """%%definition softmax M=1,16,127 N=1000
def run(x: "float32[M, N]") -> "float32[M, N]":
    return torch.softmax(x, dim=-1)
"""


def edited_cell(edit: int) -> str:
    """Each edit changes a constant in the kernel's body, so that no cache has its build."""
    source = (Path(__file__).with_name("kernels") / "softmax.py").read_text()
    assert "tl.max(row)" in source
    return "%%kernel fused\n" + source.replace("tl.max(row)", f"(tl.max(row) + {edit + 1}.0)")


def main() -> None:
    with run_kernel(stderr=subprocess.DEVNULL) as client:

        def run(*cells: str) -> None:
            for cell in cells:
                reply = client.execute_interactive(cell, output_hook=lambda _: None, timeout=600)["content"]
                if reply["status"] != "ok":
                    raise SystemExit("\n".join(reply["traceback"]))

        def edit(number: int) -> None:
            run(edited_cell(number), "results = %bench fused --device cpu\nassert results.passed")

        first = _seconds(run, "%load_ext kernellab", DEFINITION) + _seconds(edit, 0)
        edits, imports = [], []
        for number in range(1, EDITS + 1):
            time.sleep(THINKING_SECONDS)
            edits.append(_seconds(edit, number))
            time.sleep(THINKING_SECONDS)
            imports.append(_seconds(subprocess.check_call, [sys.executable, "-c", "import torch, triton"]))
    rows = [
        [name, *(f"{figure(seconds):.2f}" for figure in (statistics.median, min, max))]
        for name, seconds in (("%%kernel and %bench, 3 workloads", edits), ("import torch, triton", imports))
    ]
    rows.append(["%load_ext to the first verdict, empty cache", f"{first:.2f}", "", ""])
    print_table("From an edit to its verdict", ["seconds", "median", "least", "most"], rows)
    ratio = statistics.median(edits) / statistics.median(imports)
    print_target("Edit to verdict over a cold import", ratio, "under 1×", ratio < 1)


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
