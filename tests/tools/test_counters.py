"""`--counters`, with a script in place of ncu that runs the real command and writes made-up figures in ncu's format."""

import shutil
import subprocess
import sys

import pytest
from support import CUDA_ADD, kernel, only, problem
from views.made_up import Page

import kernellab as kl
from kernellab.spec.settings import Settings
from kernellab.spec.trace import Environment
from kernellab.tools import counters

FIGURES = {
    "gpu__time_duration.sum": "12,500",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "81.50",
    "dram__bytes.sum.per_second": "2,000,000,000,000.00",
    "l1tex__data_pipe_lsu_wavefronts.avg.pct_of_peak_sustained_elapsed": "30",
    "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum.pct_of_peak_sustained_elapsed": "20",
    "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum": "1,000",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum": "750",
    "smsp__inst_executed.sum": "64",
    "launch__registers_per_thread": "16",
}
NCU = """#!{python}
import subprocess, sys
words = sys.argv[1:]
assert words[words.index("--clock-control") + 1] == "none"
done = subprocess.run(words[words.index({python!r}):], capture_output=True, text=True)
# Without a GPU it gets as far as switching the profiler on.
assert done.returncode == 0 or "in start" in done.stderr, done.stderr
metrics = words[words.index("--metrics") + 1].split(",")
rows = [["ID", "Kernel Name", "Block Size", "Grid Size", *metrics], [""] * (4 + len(metrics))]
rows += [["0", "add", "(256, 1, 1)", "(4, 1, 1)", *({figures}.get(name, "n/a") for name in metrics)]]
table = "".join(",".join(f'"{{cell}}"' for cell in row) + "\\n" for row in rows)
open(words[words.index("--log-file") + 1], "w").write("==PROF== Connected to process 1\\n" + ({error!r} or table))
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(counters, "aimed", lambda settings, _: settings)

    def run(error=""):
        (ncu := tmp_path / "ncu").write_text(NCU.format(python=sys.executable, figures=FIGURES, error=error))
        ncu.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        return kl.bench(kernel(CUDA_ADD, problem(axes="N=1000")), counters=True, device="cpu")

    return run


def test_the_counters_stand_beside_the_estimate(bench):
    results = bench()
    assert only(results).counters, only(results).notes
    (launch,) = only(results).counters
    assert (launch.latency_ms, launch.limiter, launch.grid, launch.registers) == (
        0.0125,
        "DRAM bandwidth",
        (4, 1, 1),
        16,
    )
    assert launch.shares == {"DRAM bandwidth": 0.815, "shared memory": 0.2, "L1 cache": 0.1}
    assert launch.bytes["DRAM"].actual == 25_000_000 and launch.bytes["shared memory"].least == 32_000
    for shown in (repr(results), Page(results._repr_html_()).text):
        assert all(words in shown for words in ("by Nsight Compute", "measured", "estimated", "4.0× the least"))


@pytest.mark.parametrize(
    ("error", "said"),
    [("==ERROR== ERR_NVGPUCTRPERM - The user does not", "RestrictProfiling"), ("==ERROR== Odd", "==ERROR== Odd")],
)
def test_without_counters_the_verdict_stands_and_the_reason_is_given(bench, error, said):
    results = bench(error)
    assert results.passed and only(results).counters is None and said in repr(results)


def test_without_ncu_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(counters, "_PLACES", ())
    monkeypatch.setenv("PATH", "")
    with pytest.raises(kl.KernelLabError, match="nsight-compute"):
        counters.measure(None, None)


def test_the_gpu_is_its_own_target_and_a_cpu_is_refused():
    names = {
        "NVIDIA H100 80GB HBM3": "h100",
        "Tesla T4": "t4",
        "NVIDIA GeForce RTX 5090": "rtx5090",
        "NVIDIA L40": None,
    }
    for name, target in names.items():
        assert counters.aimed(Settings(), Environment(hardware=name, device="cuda:0")).target == target
    with pytest.raises(ValueError, match="this runs on a CPU"):
        kl.bench(kernel("def run(x, y): return x + y"), counters=True, device="cpu")


needs_ncu = pytest.mark.skipif(not shutil.which("ncu"), reason="Nsight Compute is not installed")


@needs_ncu
@pytest.mark.parametrize("chip", ["tu104", "ga100", "ad102", "gh100", "gb100", "gb202"])
def test_nsight_compute_knows_each_metric(chip):
    wanted = {name for name in counters.METRICS if not name.startswith("launch__")}
    bases = ",".join({name.partition(".")[0] for name in wanted})
    command = ["ncu", "--query-metrics-mode", "suffix", "--chips", chip, "--metrics", bases]
    assert wanted <= set(subprocess.check_output(command, text=True).split())


@needs_ncu
@pytest.mark.gpu
def test_on_a_gpu_a_large_add_is_bound_by_dram():
    result = only(kl.bench(kernel(CUDA_ADD, problem(axes="N=2**26")), counters=True))
    (launch,) = result.counters
    assert launch.limiter == "DRAM bandwidth" and launch.bytes["DRAM"].actual == pytest.approx(12 * 2**26, rel=0.15)
    assert launch.latency_ms == pytest.approx(result.performance.latency_ms, rel=0.15)
