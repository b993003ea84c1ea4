"""The estimate for a GPU that is not here: each kind of cost shows in it, under its own name."""

import json
import re
import resource
import subprocess
import sys

import pytest
from support import kernel, needs_triton, problem
from views.made_up import Page

import kernellab as kl
from kernellab.cuda.gpus import TARGETS
from kernellab.views.grid import Grid

LARGE = 1 << 26
COPY = 'def run(x: "float32[N]") -> "float32[N]":\n    return 2 * x'
SUM = 'def run(x: "float32[N]") -> "float32[1]":\n    return x.sum(0, keepdim=True)'
MATMUL = 'def run(a: "{0}[N, N]", b: "{0}[N, N]") -> "{0}[N, N]":\n    return a @ b'
EACH = """// launch: grid=cdiv(N, {block}), block={block}
__global__ void k(const float* x, float* out, int N) {{
    int i = blockIdx.x * {block} + threadIdx.x;
    if (i >= N) return;
    {body}
}}"""
DOUBLE = """import triton, triton.language as tl
{above}
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0){cast} * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)
def run(x, out):
    double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x){block})"""
DOT = """import triton, triton.language as tl
@triton.jit
def dot(a, b, c, n, T: tl.constexpr):
    rows, columns, k = tl.program_id(0) * T + tl.arange(0, T), tl.program_id(1) * T + tl.arange(0, T), tl.arange(0, 64)
    total = tl.zeros((T, T), tl.float32)
    for at in range(0, n, 64):
        total += tl.dot(tl.load(a + rows[:, None] * n + at + k), tl.load(b + (at + k[:, None]) * n + columns))
    tl.store(c + rows[:, None] * n + columns, total.to(tl.float16))
def run(a, b, c):
    dot[len(a) // TILE, len(a) // TILE](a, b, c, len(a), TILE, num_stages=3)
TILE = 128"""


def sized(source, small=1000, large=LARGE):
    return problem(source, f"N={small}", full_size=f"N={large}")


def each(body="out[i] = 2 * x[i];", block=256):
    return EACH.format(body=body, block=block)


def double(block=", 1024", above="", cast=""):
    return DOUBLE.format(block=block, above=above, cast=cast)


def bench(on, *, target=None, **sources):
    kernels = [kernel(source, on, name=name) for name, source in sources.items()]
    return kl.bench(*kernels, device="cpu", target=target, seed=1)


def at_full_size(results):
    assert results.passed, results
    return {estimate.kernel: estimate for estimate in results.estimates if not estimate.was_run}


def advice(estimate):
    return " ".join(one.text for one in estimate.advice)


@needs_triton
@pytest.mark.parametrize("target", ["h100", "t4", "rtx5090"])
def test_a_copy_takes_what_the_memory_allows_in_any_language(target):
    found = at_full_size(bench(sized(COPY), target=target, cuda=each(), tri=double(), eager="def run(x): return x + x"))
    least = 8 * LARGE / TARGETS[target].gb_per_s / 1e6
    for estimate in found.values():
        assert least < estimate.latency_ms < 1.7 * least and estimate.limiter == "DRAM bandwidth", estimate
        assert estimate.target == TARGETS[target].short_name and least < estimate.baseline_latency_ms < 1.3 * least
    assert found["tri"].launches[0].bytes["DRAM"].actual == pytest.approx(8 * LARGE, rel=0.02)


STRIDED = "int j = (N & (N - 1)) ? i : i % 1024 * (N / 1024) + i / 1024; out[j] = 2 * x[j];"
SPILLS = """float kept[32];
    for (int j = 0; j < 32; j++) kept[j] = x[i] * j;
    for (int j = 0; j < -N; j++) kept[j % 32] += kept[j * j % 32];
    out[i] = kept[2];"""
DOUBLES = "double v = x[i];\n    for (int j = 0; j < 32; j++) v = v * 1.0000000001 + 1e-60;\n    out[i] = 2 * v;"
CONFLICTS = """__shared__ volatile float s[256 * 32];
    s[threadIdx.x * 32] = x[i];
    for (int j = 0; j < 8; j++) s[threadIdx.x * 32] += 0;
    out[i] = 2 * s[threadIdx.x * 32];"""


@pytest.mark.parametrize(
    ("source", "limiters", "words"),
    [
        (each(STRIDED), ["L1 cache", "L2 cache"], "Coalesce"),
        (each(block=8), ["starting blocks"], "more work"),
        (each(SPILLS), ["L1 cache", "L2 cache"], "registers"),
        (each(DOUBLES), ["float64 arithmetic"], "float32"),
        (each(CONFLICTS), ["shared memory"], "bank conflicts"),
    ],
    ids=["uncoalesced", "tiny blocks", "local array", "doubles", "bank conflicts"],
)
def test_each_cost_is_named_with_its_remedy(source, limiters, words):
    found = at_full_size(bench(sized(COPY), target="l4" if "double v" in source else None, plain=each(), costly=source))
    plain, costly = found["plain"], found["costly"]
    assert costly.latency_ms > 2 * plain.latency_ms and costly.limiter in limiters and words in advice(costly), costly
    assert len(costly.advice) <= 3 and all(0 < one.saves_ms < costly.latency_ms for one in costly.advice)


def test_atomics_on_one_address_take_turns():
    zeroed = (
        "void run(const float* x, float* out, int N) { cudaMemset(out, 0, 4); k<<<(N + 255) / 256, 256>>>(x, out, N); }"
    )
    start = "__global__ void k(const float* x, float* out, int N) { int i = blockIdx.x * 256 + threadIdx.x;"
    start += "float v = i < N ? x[i] : 0;"
    by_warp = "for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d); if (i % 32 == 0)"
    sources = {
        name: f"{start} {first} atomicAdd(out, v); }}\n{zeroed}" for name, first in {"all": "", "warp": by_warp}.items()
    }
    found = at_full_size(bench(sized(SUM), **sources))
    assert found["all"].limiter == "atomics on one address" and "within each block" in advice(found["all"])
    assert found["all"].latency_ms == pytest.approx(32 * found["warp"].latency_ms, rel=0.1)


def test_one_more_block_than_fits_costs_a_wave():
    work = 'float v = x[i];\n    for (int j = 0; j < 400; j++) asm volatile("ex2.approx.f32 %0, %0;" : "+f"(v));'
    source = each(f"{work}\n    out[i] = 2 * x[i] + (v < 0);", block=1024)
    on = problem(COPY, f"N={132 * 1024},{133 * 1024}")
    fits, spills_over = bench(on, k=source).estimates
    assert 1.5 < (spills_over.latency_ms - 0.002) / (fits.latency_ms - 0.002) < 2.1
    assert "same number" in advice(spills_over)


@needs_triton
def test_tensor_cores_and_asynchronous_copies_come_near_the_library():
    on = sized(MATMUL.format("float16"), 128, 4096)
    found = at_full_size(bench(on, large=DOT, small=DOT.replace("TILE = 128", "TILE = 32")))
    large, small = found["large"], found["small"]
    assert 0.8 < large.latency_ms / large.baseline_latency_ms < 2.5 and small.latency_ms > 2 * large.latency_ms
    assert large.launches[0].shares["tensor cores"] > 0.3 and "larger tile" in advice(small)
    assert "tl.dot" in large.launches[0].lines[0].source.text


@needs_triton
def test_an_autotuned_kernel_gets_its_best_configuration():
    above = "@triton.autotune([triton.Config({'BLOCK': size}) for size in (16, 1024, 32)], ['n'])"
    found = at_full_size(bench(sized(COPY), tuned=double("", above), fixed=double()))
    assert "BLOCK=1024" in found["tuned"].launches[0].configuration
    assert found["tuned"].latency_ms == pytest.approx(found["fixed"].latency_ms)


@needs_triton
def test_tuning_goes_by_the_estimate_at_full_size():
    results = kl.bench(kernel(double(", BLOCK=64"), sized(COPY)), tune="BLOCK=16,1024 num_warps=1,4", device="cpu")
    assert results.best()["BLOCK"] == results.best(N=LARGE)["BLOCK"] == 1024
    assert "is best by estimate with BLOCK=1024" in repr(results) and "GPU-sized, geometric mean" in repr(results)


@needs_triton
def test_launches_and_operators_add_up():
    twice = double().replace("def run(x, out):", "def once(x, out):")
    twice += "\ndef run(x, out):\n    half = x / 2\n    once(half, out)\n    half.copy_(out)\n    once(half, out)"
    found = at_full_size(bench(sized(COPY), twice=twice))["twice"]
    assert [(each.name, each.count) for each in found.launches] == [
        ("double", 2),
        ("torch's div", 1),
        ("torch's copy", 1),
    ]
    assert 3.5 < found.latency_ms / found.baseline_latency_ms < 4.5 and "Fuse its 4 launches" in advice(found)


def test_what_is_unknown_is_said():
    on = problem('def run(x: "float32[N, N]") -> "float32[N, N]":\n    return x.matrix_exp()', "N=1")
    assert "In the reference, linalg_matrix_exp counts only by its bytes" in repr(
        bench(on, k="def run(x): return x.exp()")
    )
    outside = "import torch\ndef run(x): return torch.from_numpy(2 * x.cpu().numpy())"
    results = bench(problem(COPY, "N=100"), numpy=outside)
    assert results.estimates[0].latency_ms is None and "numpy on N=100: There is no estimate." in repr(results)


WIDE = 5 << 30


@pytest.mark.parametrize(
    ("index", "words"), [("int", "Out-of-bounds"), ("unsigned", "wrapped at 2**32"), ("size_t", None)]
)
def test_offsets_that_wrap_fail_at_full_size(index, words):
    source = f"""// launch: grid=cdiv(N, 256), block=256
__global__ void k(const float* x, float* out, long N) {{
    {index} i = ({index})blockIdx.x * 256 + threadIdx.x;
    if (i < N) out[i] = 2 * x[i];
}}"""
    results = bench(sized(COPY, large=WIDE), k=source)
    assert [trace.passed for trace in results.traces] == ([True, False] if words else [True])
    assert bool(results) == (not words) and (words or "only sampled") in repr(results)


@needs_triton
def test_a_grid_that_the_gpu_refuses_fails_even_when_only_checking():
    source = double().replace("program_id(0)", "program_id(1)").replace("meta: (", "meta: (1, ")
    results = kl.bench(kernel(source, sized(COPY, large=1 << 27)), device="cpu", check_only=True)
    assert not results and "would refuse the grid" in results.traces[-1].evaluation.message and not results.estimates


def test_the_largest_index_is_tried():
    text = 'def run(table: "float32[N, 64]", at: "int32[256] in 0..N") -> "float32[256, 64]":\n    return table[at]'
    source = """// launch: grid=256, block=64
__global__ void k(const float* table, const int* at, float* out) {
    out[blockIdx.x * 64 + threadIdx.x] = table[at[blockIdx.x] * 64 + (int)threadIdx.x];
}"""
    results = bench(sized(text, large=(1 << 25) + 1), k=source)
    assert [trace.passed for trace in results.traces] == [True, False]


@needs_triton
def test_a_sample_takes_little_memory_whatever_the_size(tmp_path):
    sized(COPY, large=WIDE).save(tmp_path / "copy")
    (tmp_path / "k.py").write_text(double(cast=".to(tl.int64)"))
    command = [sys.executable, "-m", "kernellab", "bench", "copy", "--solution", "k.py", "--json", "--device", "cpu"]
    (line,) = subprocess.check_output(command, cwd=tmp_path).splitlines()
    trace = json.loads(line)
    assert trace["evaluation"]["estimate"]["latency_ms"] < 0.01 < 10 < trace["sampled"][0]["latency_ms"]
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss < 4 << 20  # in kB, of tensors that are 40 GB


def test_the_page_ranks_by_the_estimate_and_says_what_it_is(tmp_path):
    sources = {"strided": each(STRIDED), "wrong": each("out[i] = x[i];"), "a": each(block=8), "b": each(block=9)}
    results = bench(sized(COPY), **sources)
    assert {each.kernel for each in results.estimates} == {"strided", "a", "b"}
    text = repr(results)
    assert re.findall(r"(?m)^(.)  (\w+) +(?:✓|✗|baseline)", text)[::4] == [("1", "reference"), (" ", "wrong")]
    assert re.search(r"(?m)^\d  b .*\n≈  a ", text) and "H100 estimate" in text
    page = Page(results._repr_html_()).text
    assert "The reference wins." in page and "CPU times" in page and "costliest lines" in page
    assert results.records()[0]["estimate_ms"] == results.estimates[0].latency_ms

    results.save(tmp_path / "saved.jsonl")
    assert kl.Results.load(tmp_path / "saved.jsonl").estimates == [
        each.model_validate_json(each.to_json()) for each in results.estimates
    ]

    pytest.importorskip("ipywidgets")
    from kernellab.views.widget import ResultsWidget

    now = bench(sized(COPY), strided=each(), a=each(block=8))
    widget = ResultsWidget(Grid(now), [results])
    assert widget._workload.value == f"N={LARGE}"
    widget._tabs.selected_index, widget._beside.value = widget._tabs.titles.index("Why"), "a"
    assert all(words in widget._panels["Why"].value for words in ("DRAM bandwidth:", "starting blocks:"))
    widget._tabs.selected_index = widget._tabs.titles.index("History")
    assert "× faster" in widget._panels["History"].value and "occupancy" in widget._diff.value
    widget._workload.value = "N=1000"
    assert "Ranked on N=1000" in widget._table.value
    widget._tabs.selected_index = widget._tabs.titles.index("CPU times")
    assert "CPU time" in widget._panels["CPU times"].value


@needs_triton
def test_a_custom_operator_is_what_is_inside_it():
    operator = double().replace("def run(x, out):", "def launch(x, out):")
    operator += """
@torch.library.custom_op("estimate::twice", mutates_args=(), device_types="cuda")
def twice(x: torch.Tensor) -> torch.Tensor:
    "It is opaque to torch.compile."
    launch(x.clone(), out := torch.empty_like(x))
    return out
def run(x):
    return twice(x)"""
    found = at_full_size(bench(sized(COPY), operator=operator))["operator"]
    assert [each.name for each in found.launches] == ["double", "torch's clone"] and not found.caveats
