"""`--counters`: Nsight Compute's counters for one call, in the shape of an estimate's launches.

The worker starts `ncu`, which runs this package's `__main__` on the job.
"""

import csv
import glob
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ...cuda.gpus import target_like
from ...errors import BadInput, Unsupported
from ...run.job import Job
from ...spec.estimate import LaunchEstimate, Moved, Unit
from ...spec.settings import Settings
from ...spec.trace import Environment

if TYPE_CHECKING:
    from ...worker.harness import Harness

_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_SHARES = {
    Unit.ISSUE: f"sm__issue_active{_OF_PEAK}",
    Unit.FLOAT32: f"sm__pipe_fma_cycles_active{_OF_PEAK}",
    Unit.FLOAT64: f"sm__pipe_fp64_cycles_active{_OF_PEAK}",
    Unit.INTEGER: f"sm__pipe_alu_cycles_active{_OF_PEAK}",
    Unit.SPECIAL: f"sm__inst_executed_pipe_xu{_OF_PEAK}",
    Unit.TENSOR: f"sm__pipe_tensor_cycles_active{_OF_PEAK}",
    Unit.SHARED: "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum.pct_of_peak_sustained_elapsed",
    Unit.L1: f"l1tex__data_pipe_lsu_wavefronts{_OF_PEAK}",
    Unit.L2: f"lts__throughput{_OF_PEAK}",
    Unit.DRAM: f"gpu__dram_throughput{_OF_PEAK}",
}
_FIGURES = {
    "time": "gpu__time_duration.sum",
    "dram rate": "dram__bytes.sum.per_second",
    "sectors": "lts__t_sectors.sum",
    "passes": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "instructions": "smsp__inst_executed.sum",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "registers": "launch__registers_per_thread",
    "static": "launch__shared_mem_per_block_static",
    "dynamic": "launch__shared_mem_per_block_dynamic",
    "waves": "launch__waves_per_multiprocessor",
}
METRICS = [*_SHARES.values(), *_FIGURES.values()]
_BUSY = 0.6
"""Nsight Compute's own rule: where nothing is as busy as this, the launch waits for latencies."""
_MOST_LAUNCHES = 64
_PLACES = ("/usr/local/cuda/bin/ncu", "/opt/nvidia/nsight-compute/*/ncu")
_GET_NCU = "It comes with the CUDA toolkit, or with `conda install -c conda-forge nsight-compute`. Put it on the PATH."
_GET_PERMISSION = (
    "The driver lets only administrators read them. Run as root (in a container, with --cap-add SYS_ADMIN), or load "
    "the module nvidia with NVreg_RestrictProfilingToAdminUsers=0."
)


def aimed(settings: Settings, environment: Environment) -> Settings:
    """With this GPU as the target if it is a known one, so that there is an estimate to set the counters beside."""
    if environment.device == "cpu":
        raise BadInput("--counters reads a GPU's counters, and this runs on a CPU. The estimate has the same table.")
    return settings.model_copy(update={"target": settings.target or target_like(environment.hardware)})


def measure(harness: "Harness", job: Job) -> list[LaunchEstimate]:
    from ...analysis.estimate.explain import merged

    if not (ncu := shutil.which("ncu") or next((path for place in _PLACES for path in glob.glob(place)), None)):
        raise Unsupported(f"Nsight Compute (ncu) is not installed. {_GET_NCU}")
    if job.definition.mesh:
        raise Unsupported("They are not read for a mesh.")
    folder = Path(harness.scratch)
    (file := folder / "job.json").write_text(job.to_json())
    (log := folder / "counters.csv").write_text("")
    command = [ncu, "--log-file", str(log), "--csv", "--page", "raw", "--print-units", "base"]
    command += ["--print-kernel-base", "function", "--metrics", ",".join(METRICS), "--profile-from-start", "off"]
    command += ["--launch-count", str(_MOST_LAUNCHES), "--clock-control", "none"]  # the clocks are the owner's to set
    command += ["--cache-control", "none" if job.settings.cache == "warm" else "all"]
    command += [sys.executable, "-m", __name__, str(file), str(harness.device.torch_device)]
    variables = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *sys.path]), "LC_NUMERIC": "C"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, errors="replace")
    if "ERR_NVGPUCTRPERM" in (text := f"{done.stderr}\n{log.read_text(errors='replace')}"):
        raise Unsupported(_GET_PERMISSION)
    if not (launches := list(read_launches(text))):
        raise Unsupported(f"ncu measured no kernel. It says: {' '.join(text.split())[-300:]}")
    return merged(launches)


def read_launches(text: str) -> Iterator[LaunchEstimate]:
    """From ncu's raw page as CSV, among its messages. The first row has the units."""
    rows = csv.DictReader(line for line in text.splitlines() if line.startswith('"'))
    return (_launch(row) for row in rows if row["ID"])


def _launch(row: Mapping[str, str]) -> LaunchEstimate:
    def number(metric: str) -> float:
        written = row.get(metric, "").replace(",", "")
        return float(written) if written[:1].isdigit() else 0  # what a GPU lacks is "n/a"

    figures = {name: number(metric) for name, metric in _FIGURES.items()}
    shares = {unit: number(metric) / 100 for unit, metric in _SHARES.items()}
    shares[Unit.L1] -= shares[Unit.SHARED]  # they are one unit
    busiest = sorted(shares, key=lambda unit: -shares[unit])
    grid, block = (tuple(map(int, re.findall(r"\d+", row[f"{name} Size"]))) for name in ("Grid", "Block"))
    return LaunchEstimate.model_validate(
        {
            "name": row["Kernel Name"],
            "latency_ms": figures["time"] / 1e6,
            "limiter": busiest[0] if shares[busiest[0]] >= _BUSY else Unit.LATENCY,
            "shares": {unit.value: round(shares[unit], 3) for unit in busiest if shares[unit] >= 0.02},
            "grid": grid,
            "block": block,
            "registers": figures["registers"],
            "shared_bytes": figures["static"] + figures["dynamic"],
            "occupancy": round(figures["occupancy"] / 100, 3),
            "waves": figures["waves"],
            "bytes": {
                "DRAM": Moved(actual=round(figures["dram rate"] * figures["time"] / 1e9), least=0),
                "L2": Moved(actual=32 * int(figures["sectors"]), least=0),
                "shared memory": Moved(
                    actual=128 * int(figures["passes"]), least=128 * int(figures["passes"] - figures["conflicts"])
                ),
            },
            "instructions": {"all": figures["instructions"]},
        }
    )
