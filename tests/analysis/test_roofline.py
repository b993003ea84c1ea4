"""The speed of light in a run's results."""

import json
import time

import pytest
import torch
from support import CUDA_ADD, TRITON_ADD, by_hand, kernel, needs_triton, observed, only, problem
from views.made_up import HOSTILE, Page, results

import kernellab as kl
from kernellab import cache
from kernellab.analysis import roofline
from kernellab.analysis.roofline import Ceilings
from kernellab.cuda.gpus import TARGETS
from kernellab.device import open_device
from kernellab.device.base import Reading
from kernellab.device.cpu import CpuDevice
from kernellab.errors import BadInput
from kernellab.run.results import Record
from kernellab.spec.trace import Ceiling, Cost, Traffic
from kernellab.tools.report.bundle import Bundle
from kernellab.tools.report.reproduce import Reproducer
from kernellab.views import roofline as roofline_view
from kernellab.views.grid import Grid

QUICK = {"samples": 3, "warmup": 1}


def test_the_score_is_half_at_the_baseline_and_one_at_the_bound():
    assert [roofline.score(time, 10, 2) for time in (2, 10, 26)] == [1, 0.5, 0.25]
    assert roofline.score(1, 10, 2) is None and roofline.score(5, 2, 2) is None


def test_bounds_on_a_gpu_need_neither_one_nor_the_memory():
    small, huge = kl.cost(kl.load_problem("matmul"), "M,K,N=(1,4096,4096),(2**20,2**20,2**20)", target="H100")
    assert (huge.cost.flops, huge.cost.bytes, huge.target.limit) == (2**61, 6 * 2**40, "compute")
    assert huge.target.latency_ms == pytest.approx(2**61 / 989e9)
    assert (small.target.latency_ms, small.target.limit) == (pytest.approx(2 * 4098 * 4096 / 3350e6), "memory")
    with pytest.raises(BadInput, match="Did you mean h100"):
        kl.bench(kernel("def run(x, y): return x + y"), target="h1000")


def test_a_run_has_its_figures_everywhere_and_keeps_its_target(device):
    source = "import sys\ndef run(x, y):\n    assert 'torch._dynamo' not in sys.modules\n    return (x + y) * 1"
    made = kl.bench(kernel(source, problem(axes="N=100,50000")), device=device, target="l4", **QUICK)
    record, light = made.records()[1], made.traces[1].evaluation.speed_of_light
    ours, theirs, least = record["latency_ms"], record["baseline_latency_ms"], record["bound_ms"]
    assert (record["flops"], record["least_bytes"]) == (50_000, 600_000)
    ceiling = light.bound.ceiling  # as measured just now, so either may be the limit
    bounds = {"memory": 600_000e3 / ceiling.bytes_per_s, "compute": 50_000e3 / ceiling.flops_per_s}
    assert least == pytest.approx(max(bounds.values())) == bounds[record["limit"]]
    assert (record["gb_per_s"], record["flops_per_s"]) == pytest.approx((0.6 / ours, 5e7 / ours))
    assert record["share_of_ceiling"] == pytest.approx(least / ours)
    assert record["sol_score"] == roofline.score(ours, theirs, least)
    assert (record["target"], record["target_bound_ms"]) == ("L4", pytest.approx(0.002))
    counts = [record[key] for key in ("launches", "torch_operators", "requested_bytes")]
    assert counts == ([0, 2, 1_000_000] if device == "cpu" else [None] * 3)
    page = Page(made._repr_html_()).text
    for shown in (repr(made), page):
        assert all(words in shown for words in ("≥ 2.00 µs", "secondary sources", "estimates"))
        assert ("time on this CPU" in shown) == (device == "cpu")
    assert ("CPU GB/s" in page) == (device == "cpu") and "GB/s" not in repr(made)

    bundle = Bundle(format_version=1, kernellab="", created="", records=[Record.unpack(Record.of(made).pack(), "")])
    (again,) = Reproducer(bundle, []).reruns()
    assert again.results.records()[1]["target_bound_ms"] == record["target_bound_ms"]


def test_a_reference_that_depends_on_values_is_counted_only_where_it_runs():
    reference = 'def run(x: "float32[N]", n: "int64[] in 10..11") -> "float32[]":\n    return x[: int(n)].sum()'
    some = problem(reference, "N=100,2**40")
    made = kl.bench(kernel("def run(x, n): return x[:10].sum()", some), device="cpu", target="h100", **QUICK)
    cost, (forecast,) = made.traces[0].evaluation.cost, made.forecasts
    assert (cost.flops, cost.bytes) == (10, 40 + 8 + 4)
    assert (forecast.axes, forecast.cost.flops, forecast.cost.bytes) == ({"N": 2**40}, None, 4)
    assert "depends on its inputs' values. The bounds count only the outputs' bytes" in repr(made)


def test_a_crash_while_counting_leaves_the_verdict():
    reference = """
    import os
    def run(x: "float32[N]") -> "float32[N]":
        if torch._C._len_torch_dispatch_stack():
            os._exit(3)
        return x + 1
    """
    result = only(kl.bench(kernel("def run(x): return x + 1", problem(reference)), device="cpu", **QUICK))
    assert result.performance and result.speed_of_light is None and "exit status 3" in result.cost.unknown


@needs_triton
def test_one_emulated_call_is_counted_with_its_torch_operators():
    tuned = "@triton.autotune([triton.Config({'BLOCK': size}) for size in (64, 128)], ['n'], do_bench=once)\n"
    once = "def once(call, **_):\n    call()\n    return [1.0] * 3\n"
    staged = TRITON_ADD.partition("def run")[0] + (
        "def run(x, y, out):\n    middle = torch.empty_like(x)\n"
        "    add[(2,)](x, torch.zeros_like(x), middle, len(x))\n    add[(2,)](middle, y, out, len(x))"
    )
    made = kl.bench(kernel(CUDA_ADD, name="fused"), kernel(once + tuned + staged), device="cpu", **QUICK)
    fused, apart = (trace.evaluation.traffic for trace in made.traces)
    assert fused == Traffic(launches=1, loaded=800, stored=400)
    assert apart == Traffic(launches=2, loaded=1600, stored=800, operators=1, operator_bytes=400)
    page = Page(made._repr_html_()).text
    assert all(words in page for words in ("2 + 1 op", "(2.33×)", "an estimate for torch's operators"))
    (line,) = roofline_view.summary(Grid(made).measured)
    assert "requests 2.33× the bytes that the problem needs" in line.rest.text


def test_cuda_traffic_is_of_global_memory_over_the_whole_grid():
    kernels = by_hand("""
        __global__ void direct(const float* x, float* out) {
            float sum = 0;
            for (int i = 0; i < 32; i++) sum += x[blockIdx.x * 32 + i];
            atomicAdd(out, sum);
        }
        __global__ void tiled(const float* x, float* out) {
            __shared__ float tile[32];
            tile[threadIdx.x] = x[blockIdx.x * 32 + threadIdx.x];
            __syncthreads();
            float sum = 0;
            for (int i = 0; i < 32; i++) sum += tile[i];
            atomicAdd(out, sum);
        }
    """)
    x, out, threads = torch.ones(500 * 32), torch.zeros(1), 500 * 32
    seen = observed(lambda: [each[500, 32](x, out) for each in (kernels.direct, kernels.tiled)])
    assert seen.traffic == [(4 * 33 * threads, 4 * threads), (4 * 2 * threads, 4 * threads)]


def test_a_ceiling_is_measured_once_and_again_when_its_file_is_stale_or_damaged(device, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLAB_CACHE", str(tmp_path))

    def ceiling():
        return Ceilings(open_device(device)).over(Cost(bytes=1000), "warm")

    first = ceiling()
    assert first.bytes_per_s > 1e8 and first.flops_per_s > 1e8 and ceiling() == first
    files = tmp_path.glob("*/ceilings/*/*.json")
    (file,) = (file for file in files if json.loads(file.read_text())[0] == first.flops_per_s)
    cache.put(file.parent, file.name, json.dumps([7, time.time() + 100]).encode())
    assert ceiling().flops_per_s == 7
    file.write_text(file.read_text().replace("7", "8"))
    assert ceiling().flops_per_s > 1e8
    cache.put(file.parent, file.name, json.dumps([7, 0]).encode())
    assert ceiling().flops_per_s > 1e8


@pytest.mark.parametrize(("together_ms", "best_ms", "days_kept"), [(1, 1, 30), (3, 2, 30), (2000, 2, 0)])
def test_threads_that_wait_for_a_core_do_not_lower_the_ceiling(together_ms, best_ms, days_kept, tmp_path, monkeypatch):
    class Clocked(CpuDevice):
        def stopwatch(self, cache):
            return lambda call: Reading(together_ms if torch.get_num_threads() > 1 else 2, call())

        def cache_bytes(self):
            return 2**16

        def monitor(self):
            return list  # as when a virtual machine's host takes the core

    monkeypatch.setenv("KERNELLAB_CACHE", str(tmp_path))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        ceiling = Ceilings(Clocked()).over(Cost(bytes=1000), "cold")
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert (ceiling.flops_per_s, ceiling.bytes_per_s) == (2e3 * 128**3 / best_ms, 2e3 * 2**18 / best_ms)
    expiries = [json.loads(file.read_text())[1] for file in tmp_path.glob("*/ceilings/*/*.json")]
    assert [round((expiry - time.time()) / 86400) for expiry in expiries] == [days_kept] * 2


@pytest.mark.gpu
def test_a_gpus_measured_ceiling_is_near_its_published_peaks():
    device = open_device("cuda:0")
    peaks = next((each for each in TARGETS.values() if each.name.split()[0] in device.hardware().split()), None)
    if peaks is None:
        pytest.skip("its peaks are not in the table")
    for dtype in ("float32", "float16"):
        ours, theirs = Ceilings(device).over(Cost(bytes=1 << 30, dtype=dtype), "cold"), peaks.ceiling(dtype)
        assert 0.5 < ours.bytes_per_s / theirs.bytes_per_s < 1.1 and 0.4 < ours.flops_per_s / theirs.flops_per_s < 1.1


def lit(made, cost, bytes_per_s):
    """With figures of the speed of light, as a run would add them."""
    ceiling = Ceiling(hardware="Some chip", bytes_per_s=bytes_per_s, flops_per_s=1e11)
    for at, trace in enumerate(made.traces):
        figures = {"cost": cost, "speed_of_light": roofline.speed_of_light(cost, ceiling, trace.evaluation.performance)}
        figures["target"] = roofline.bound(cost, TARGETS["h100"].ceiling(cost.dtype))
        made.traces[at] = trace.model_copy(update={"evaluation": trace.evaluation.model_copy(update=figures)})
    return made


def test_pages_draw_a_roofline_and_explain_what_is_odd():
    pytest.importorskip("matplotlib")
    many = lit(results([(rows, 8) for rows in range(1, 200)], ("a", HOSTILE)), Cost(flops=500, bytes=4000), 1e9)
    html = many._repr_html_()
    assert ("alt", "Roofline on the CPU, FLOP/s") in Page(html).attributes and len(html) < 144_000
    assert "onerror" not in dict(Page(html).attributes)
    assert "Over 100% on" in html and "of 199 workloads are shown" in html and "H100 SXM" in html
    unknown = lit(results([(1, 8)]), Cost(bytes=8, unknown="there is no formula for sort"), 1e12)
    for shown in (repr(unknown), unknown._repr_html_()):
        assert "The FLOPs are unknown: there is no formula for sort." in shown
    assert repr(unknown).count(" unknown ") == 1 and unknown._repr_html_().count(">unknown<") == 2
