"""Each tutorial from a new kernel's start to the end of its exercise: the time, and the peak memory. Linux only."""

import json
import os
import re
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from jupyter_client.manager import KernelManager

from .tables import print_table, print_target

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
SECONDS, BYTES = 120, 1.5e9
POLL_SECONDS = 0.1


def cells_of(notebook: Path) -> dict[str, str]:
    """The code to run, by cell id. The blocks of a folded solution are `solution-1`, `solution-2`, …"""
    code = {}
    for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and source:
            code[cell["id"]] = source
        elif solution := re.search(r"<summary>Solution</summary>(.*?)</details>", source, re.DOTALL):
            blocks = re.findall(r"^```\w+\n(.*?)^```", solution[1], re.DOTALL | re.MULTILINE)
            code |= {f"solution-{number}": block for number, block in enumerate(blocks, 1)}
    return code


def main() -> None:
    figures = {notebook.stem: _measure(notebook) for notebook in sorted(NOTEBOOKS.glob("*.ipynb"))}
    rows = ([name, f"{seconds:.0f} s", f"{peak / 1e6:,.0f} MB"] for name, (seconds, peak) in figures.items())
    print_table("Tutorials with their solutions, on the CPU", ["tutorial", "time", "peak PSS"], rows)
    slowest, largest = map(max, zip(*figures.values(), strict=True))
    print_target("Longest time over two minutes", slowest / SECONDS, "under 1×", slowest < SECONDS)
    print_target("Largest peak over 1.5 GB", largest / BYTES, "under 1×", largest < BYTES)


def _measure(notebook: Path) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        # A learner may start with any tutorial, so none finds another's builds.
        caches = dict.fromkeys(("KERNELLAB_CACHE", "TRITON_CACHE_DIR"), f"{folder}/cache")
        manager, began = KernelManager(ip="127.0.0.1"), time.perf_counter()
        manager.start_kernel(cwd=folder, env={**os.environ, **caches, "CUDA_VISIBLE_DEVICES": ""})
        client = manager.client()
        client.start_channels()
        try:
            with _PeakMemory(psutil.Process(manager.provisioner.pid)) as memory:
                client.wait_for_ready(SECONDS)
                for name, source in cells_of(notebook).items():
                    reply = client.execute_interactive(source, output_hook=lambda _: None, timeout=5 * SECONDS)
                    if reply["content"]["status"] != "ok":
                        raise SystemExit(f"{notebook.name}, cell {name}: {reply['content'].get('evalue')}")
                return time.perf_counter() - began, memory.peak
        finally:
            client.stop_channels()
            manager.shutdown_kernel()


class _PeakMemory:
    """Of a process and its descendants. PSS counts once what a forked worker shares with its parent."""

    def __init__(self, root: psutil.Process) -> None:
        self.peak, self._root, self._done = 0, root, threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "_PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(POLL_SECONDS):
            total = 0
            for process in [self._root, *self._root.children(recursive=True)]:
                with suppress(psutil.Error):  # compilers and workers come and go
                    total += process.memory_full_info().pss
            self.peak = max(self.peak, total)
