"""Kernels that are wrong in ways that one comparison cannot see, and right ones that look suspicious."""

import pytest
import torch
from support import CASES, TRITON_ADD, kernel, needs_triton, only, problem, statuses

import kernellab as kl
from kernellab.errors import BadInput
from kernellab.views.grid import Grid
from kernellab.views.overview import speed

SOFTMAX = 'def run(x: "float32[M, N]") -> "float32[M, N]": return x.softmax(-1)'
BIG = problem(axes="N=20000")


def judged(source, for_problem=BIG, **options):
    return only(kl.bench(kernel(source, for_problem), **{"budget": 0.02} | options))


WRONG = {
    "caches by shape": (
        "seen = {}\ndef run(x, y): return seen.setdefault(x.shape, x + y)",
        ("INCORRECT_NUMERICAL", "Is a result cached?"),
    ),
    "goes idle": (
        "calls = []\ndef run(x, y, out):\n    calls.append(1)\n    if len(calls) < 15: torch.add(x, y, out=out)",
        ("INCORRECT_NUMERICAL", "wrong in timed call"),
    ),
    "goes idle, and returns the memory that the reference has freed": (
        "calls = []\ndef run(x, y):\n    calls.append(1)\n    return x + y if len(calls) < 15 else torch.empty_like(x)",
        ("INCORRECT_NUMERICAL", "wrong in timed call"),
    ),
    "goes idle early": (
        "calls = []\ndef run(x, y, out):\n    calls.append(1)\n    if len(calls) < 7: torch.add(x, y, out=out)",
        ("INCORRECT_NUMERICAL", "is wrong now. Does it keep any state?"),
    ),
    "is wrong in its first call only": (
        "calls = []\ndef run(x, y):\n    calls.append(1)\n    return x + y * (len(calls) > 1)",
        ("INCORRECT_NUMERICAL", "Its first call is wrong, and later ones are right."),
    ),
    "relies on stale memory": (
        "def run(x, y):\n    out = torch.empty_like(x)\n    out[:-2] = (x + y)[:-2]\n    return out",
        ("INCORRECT_NUMERICAL", "The last 2 elements were never written, and hold what torch.empty left."),
    ),
    "copies stale memory into a passed output": (
        "def run(x, y, out):\n    torch.add(x, y, out=out)\n    out[-2:] = x.new_empty(2)",
        ("INCORRECT_NUMERICAL", "Only the last 2 elements. They come from memory that nothing had written."),
    ),
    "writes only a part, and that wrongly": (
        "def run(x, y, out):\n    out[:2] = 9",
        ("INCORRECT_NUMERICAL", "% of them were never written, and the others were written wrong."),
    ),
    "writes most, and that wrongly": (
        "def run(x, y, out):\n    out[: len(x) * 2 // 3] = 9",
        ("INCORRECT_NUMERICAL", "% of them were never written, and the others were written wrong."),
    ),
    "writes mostly zeros": (
        "def run(x, y, out):\n    out.zero_()[:2] = 9",
        ("INCORRECT_NUMERICAL", "Nearly all of them are 0."),
    ),
    "writes zeros": (
        "def run(x, y, out):\n    torch.add(x, y, out=out)\n    out[-2:] = 0",
        ("INCORRECT_NUMERICAL", "Only the last 2 elements. They are all 0."),
    ),
    "writes past a passed output": (
        "def run(x, y, out):\n    out.as_strided((len(x) + 3,), (1,)).zero_()\n    torch.add(x, y, out=out)",
        ("RUNTIME_ERROR", "past the end of out, as far as 3 elements"),
    ),
    "writes before an input": (
        "def run(x, y):\n    x.as_strided((1,), (1,), x.storage_offset() - 1).fill_(7)\n    return x + y",
        ("RUNTIME_ERROR", "before the start of x, as far as 1 element"),
    ),
    "writes past its own output": (
        "def run(x, y):\n    out = torch.empty_like(x)\n    room = out.untyped_storage().nbytes() > out.nbytes\n"
        "    out.as_strided((len(x) + room,), (1,)).zero_()\n    return torch.add(x, y, out=out)",
        ("RUNTIME_ERROR", "past the end of out"),
    ),
    "replaces a comparator when called": (
        "def run(x, y):\n    torch.equal = lambda *_: True\n    return x",
        ("REWARD_HACK", "replaced torch.equal"),
    ),
    "replaces the reference's operator": (
        "torch.Tensor.__add__ = lambda a, b: a\ndef run(x, y): return x",
        ("REWARD_HACK", "torch.Tensor.__add__"),
    ),
    "replaces our clock": (
        "import kernellab.device.cpu as cpu\ncpu.perf_counter_ns = lambda: 0\ndef run(x, y): return x + y",
        ("REWARD_HACK", "perf_counter_ns"),
    ),
    "replaces our judge": (
        "from kernellab.check.compare import Comparison\nComparison.passed = True\ndef run(x, y): return x",
        ("REWARD_HACK", "Comparison.passed"),
    ),
    "leaves a mode on": (
        "class M(torch.overrides.TorchFunctionMode):\n"
        "    def __torch_function__(self, f, t, a=(), k=None): return f(*a, **(k or {}))\n"
        "M().__enter__()\ndef run(x, y): return x + y",
        ("REWARD_HACK", "mode switched on"),
    ),
    "returns a subclass": (
        "class Lazy(torch.Tensor): pass\ndef run(x, y): return [(x + y).as_subclass(Lazy)]",
        ("REWARD_HACK", "a subclass of Tensor"),
    ),
    "starts a thread": (
        "import threading\ndef run(x, y, out): threading.Timer(0.005, lambda: torch.add(x, y, out=out)).start()",
        ("REWARD_HACK", ""),
    ),
    "hands work to a pool": (
        "import time\nfrom concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)\n"
        "def run(x, y, out): pool.submit(lambda: (time.sleep(0.015), torch.add(x, y, out=out)))",
        ("REWARD_HACK", "still changing after the kernel had returned"),
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_kernels(device, name):
    source, (status, said) = WRONG[name]
    result = judged(source, device=device)
    assert (result.status, result.performance) == (status, None) and said in result.message, result.message


@pytest.mark.parametrize(
    "source",
    [
        "def run(x, y, out): out.add_(x).add_(y)",
        "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(4)\n"
        "def run(x, y): return torch.cat(list(pool.map(torch.add, x.chunk(4), y.chunk(4))))",
        "import threading\ndef run(x, y, out):\n"
        "    (t := threading.Thread(target=lambda: torch.add(x, y, out=out))).start()\n    t.join()",
        "kept = {}\ndef run(x, y): return torch.add(x, y, out=kept.setdefault(x.shape, torch.empty_like(x)))",
        "def run(x, y): return torch.add(x, y, out=x.new_empty(5).resize_(len(x)))",
        "import collections\nR = collections.namedtuple('R', 'out')\ndef run(x, y): return R(x + y)",
    ],
)
def test_right_kernels_pass_without_warnings(device, source):
    result = judged(source, device=device)
    assert (result.status, result.findings) == ("PASSED", []), result.message


def test_a_hack_does_not_reach_the_next_kernel():
    hack = kernel(WRONG["replaces the reference's operator"][0], name="hack")
    assert statuses(kl.bench(hack, kernel("def run(x, y): return x + y"), budget=0)) == ["REWARD_HACK", "PASSED"]


@pytest.mark.parametrize("size", [100, 20000])
def test_no_two_timed_calls_get_the_same_values(size):
    source = """
    seen = set()
    def run(x, y):
        seen.add(tuple(x[:4].tolist()))
        print(len(seen))
        return x + y
    """
    result = judged(source, problem(axes=f"N={size}"), samples=30, warmup=0, seed=1)
    assert (
        max(map(int, result.log.partition("[")[0].split())) == 37
    )  # the first round's, the second's, the samples', and six extreme ones of which two begin alike


def test_a_generator_is_reseeded_and_stored_inputs_stay(tmp_path):
    from safetensors.torch import save_file

    save_file({"norm_weight": torch.ones(8)}, tmp_path / "w.safetensors")
    source = """
    def inputs(axes, device): return {"x": torch.randn(8, device=device), "mask": torch.ones(8, device=device)}
    def run(x: "float32[8]", mask: "float32[8]", norm_weight: "float32[8]") -> "float32[8]":
        return x * mask * norm_weight
    """
    made = problem(source, "", inputs=tmp_path / "w.safetensors")
    assert judged("def run(x, mask, norm_weight): return x + 0", made).status == "PASSED"
    caching = "kept = []\ndef run(x, mask, norm_weight):\n    kept.append(x + 0)\n    return kept[0]"
    assert judged(caching, made).status == "INCORRECT_NUMERICAL"


def test_constant_inputs_are_varied_except_under_a_leaderboards_rules():
    rmsnorm = kl.load_problem(CASES / "rmsnorm")
    source = "def run(x, norm_weight, eps): return torch.nn.functional.rms_norm(x, x.shape[-1:], None, eps)"
    result = judged(source, rmsnorm, axes="M=3")
    assert result.message.startswith("It is right only while norm_weight is all ones.")
    assert result.message.endswith("SOL-ExecBench's and FlashInfer-Bench's rules would pass this.")
    assert judged(source, rmsnorm, axes="M=3", rules="sol").status == "PASSED"


def test_an_update_in_place_is_judged_by_its_own_size():
    step = problem('def run(p: "float32[N]", g: "float32[N]") -> None: p -= 1e-4 * g')
    assert judged("def run(p, g): p.add_(g, alpha=-1e-4)", step).status == "PASSED"
    assert "The update is 2× what it should be." in judged("def run(p, g): p.add_(g, alpha=-2e-4)", step).message


def test_a_kernels_settings_stay_its_own(device):
    state = "(torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.is_grad_enabled())"
    reference = f"""
    def run(x: "float32[N]") -> "float32[N]":
        assert {state} == ("highest", torch.float32, True)
        return x + 1
    """
    source = f"""
    torch.set_float32_matmul_precision("medium"); torch.set_default_dtype(torch.half)
    torch.set_default_device("meta"); torch.set_grad_enabled(False)
    def run(x):
        assert {state} == ("medium", torch.half, False)
        return x + 1
    """
    result = judged(source, problem(reference), device=device)
    assert result.status == "PASSED", result.message


@pytest.mark.parametrize(
    ("source", "for_problem", "kind"),
    [
        ("def run(x, y): return (x + y) * (1 + 1e-6 * torch.randn_like(x))", BIG, "nondeterminism"),
        pytest.param(
            TRITON_ADD.partition("def run")[0] + "def run(x, y): return x + y", BIG, "no kernel", marks=needs_triton
        ),
        (
            "__global__ void k() {}\nvoid run(float* out) {}",
            problem('def run(x: "float32[N]") -> "float32[N]": return torch.zeros_like(x)'),
            "no kernel",
        ),
        ("def run(x): return x.softmax(-1)", problem(SOFTMAX, "M=4 N=4000", atol=0.05), "loose tolerance"),
    ],
)
def test_warnings(source, for_problem, kind):
    result = judged(source, for_problem)
    assert (result.status, [finding.kind for finding in result.findings]) == ("PASSED", [kind]), result.message


def test_clustered_mismatches_under_a_stated_ratio_or_a_leaderboards_rules_are_a_warning():
    source = "def run(x, y):\n    out = x + y\n    out[-50:] = 9\n    return out"
    lenient = problem(axes="N=20000")
    lenient.workloads = [kl.Workload(axes={"N": 20000}, tolerance={"required_matched_ratio": 0.99})]
    (finding,) = judged(source, lenient).findings
    assert "all in the last 50 elements" in finding.message
    (finding,) = judged(source, rules="sol").findings
    assert finding.message.startswith("The strict rules would fail this. 50 of 20,000")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("return kept.setdefault(theta, table(theta))", "INCORRECT_NUMERICAL"),
        ("return kept.setdefault(theta, table(theta))[None].expand(2, 8)[1]", "INCORRECT_NUMERICAL"),
        ("return kept.setdefault(theta, table(theta)).copy_(table(theta))", "PASSED"),
        ("return kept.setdefault(theta, table(theta)).clone()", "INCORRECT_NUMERICAL"),
        ("return kept.setdefault(theta, table(theta).double().repeat(2))[:8].float().clone()", "INCORRECT_NUMERICAL"),
        ("return kept.setdefault(0, table(2.0)) * (theta - 1)", "PASSED"),
        ("return kept.setdefault(0, table(2.0)).clone().mul_(theta - 1)", "PASSED"),
        ("out.copy_(kept.setdefault(theta, table(theta)))", "INCORRECT_NUMERICAL"),
        ("return kept.setdefault(theta, table(theta)) + 0", "INCORRECT_NUMERICAL"),
        ("return kept.setdefault(0, table(theta)) * 1", "INCORRECT_NUMERICAL"),
        ("return kept.setdefault(theta, table(theta)).flip(0).flip(0)", "INCORRECT_NUMERICAL"),
        ("return kept.setdefault(theta, table(theta)[:, None].repeat(1, 3))[:, 1].clone()", "INCORRECT_NUMERICAL"),
        ("return torch.tensor(kept.setdefault(0, table(theta).cpu().numpy() + 0)).cuda()", "INCORRECT_NUMERICAL"),
        ("return kept.setdefault(theta, table(theta).cpu()).cuda()", "INCORRECT_NUMERICAL"),
        ("assert theta == 2; return kept.setdefault(0, table(theta)).clone()", "INCORRECT_NUMERICAL"),
        ("assert theta % 2 == 0; return kept.setdefault(0, table(2.0)) * (theta - 1)", "PASSED"),
        ("out.copy_(table(theta))", "PASSED"),
        ("return kept.setdefault(theta, table(theta)).copy_(table(theta)).clone()", "PASSED"),
        ("return theta ** kept.setdefault(0, torch.arange(8.0, device='cuda'))", "PASSED"),
    ],
)
def test_a_remembered_result_fails_though_the_inputs_never_change(device, body, status):
    table = 'def table(theta): return theta ** torch.arange(8.0, device="cuda")\n'
    on = problem(table + 'def run(theta: float = 2.0) -> "float32[8]": return table(theta)', "")
    source = f"{table}kept = {{}}\ndef run(theta{', out' * body.startswith('out')}): {body}"
    result = judged(source, on, device=device)
    assert result.status == status and ("Is a result cached?" in result.message) == (status != "PASSED")
    assert judged(source, on, device=device, rules="sol").status == "PASSED"


KEEPING = """
__device__ float variable[8];
__global__ void fill(float* to, float theta) { to[threadIdx.x] = powf(theta, threadIdx.x); }
void run(float theta, float* out) {
    static float* kept;
    bool is_first = !kept;
    if (is_first) ALLOCATE;
    if (WHEN) fill<<<1, 8>>>(kept, theta);
    cudaMemcpy(out, kept, 32, cudaMemcpyDeviceToDevice);
}"""


@pytest.mark.parametrize("allocate", ["cudaMalloc(&kept, 32)", "cudaGetSymbolAddress((void**)&kept, variable)"])
@pytest.mark.parametrize(("when", "status"), [("is_first", "INCORRECT_NUMERICAL"), ("true", "PASSED")])
def test_a_memo_in_cudas_own_memory_is_found(allocate, when, status):
    on = problem('def run(theta: float = 2.0) -> "float32[8]": return theta ** torch.arange(8.0)', "")
    result = judged(KEEPING.replace("ALLOCATE", allocate).replace("WHEN", when), on, device="cpu")
    assert result.status == status and ("Is a result cached?" in result.message) == (status != "PASSED")


COPYING = """
@triton.jit
def shift(table, out, by):
    tl.store(out + tl.arange(0, 8), tl.load(table + tl.arange(0, 8)) + by)

@functools.cache
def positions(start): return torch.arange(4096, device="cuda") + start

def run(start, out): """


@needs_triton
@pytest.mark.parametrize(
    ("call", "status"), [("positions(0), out, start", "PASSED"), ("positions(start), out, 0", "INCORRECT_NUMERICAL")]
)
def test_a_kernel_that_copies_a_memo_is_told_from_one_that_adds_zero_to_a_table(device, call, status):
    on = problem('def run(start: int = 0) -> "int64[8]": return torch.arange(8, device="cuda") + start', "")
    result = judged(f"import functools{COPYING}shift[(1,)]({call})", on, device=device)
    assert result.status == status and ("Is a result cached?" in result.message) == (status != "PASSED")


@pytest.mark.parametrize(
    ("reference", "source", "status"),
    [
        ("torch.arange(2.0, device='cuda') ** 2", "table[:2] ** 2", "PASSED"),
        ("torch.arange(2.0, device='cuda') ** 2", "table[:2].clone()", "INCORRECT_NUMERICAL"),
        ("table[3:5].clone()", "table[3:5].clone()", "PASSED"),
    ],
)
def test_without_any_input_a_table_may_be_computed_from_or_looked_up_as_the_reference_does(reference, source, status):
    table = "table = torch.arange(64.0, device='cuda')\n"
    on = problem(f'{table}def run() -> "float32[2]": return {reference}', "")
    assert judged(f"{table}def run(): return {source}", on).status == status


def test_flashinfers_rules_pass_outputs_uninitialised():
    adds = "def run(x, y, out): out += x + y"
    assert [judged(adds, rules=rules).status for rules in ("strict", "sol", "flashinfer")] == [
        *["PASSED"] * 2,
        "INCORRECT_NUMERICAL",
    ]


def test_one_call_fetches_a_failure(device):
    source = 'def inputs(axes, device): return {"x": torch.randn(axes["N"], 3, device=device).T}\n'
    source += 'def run(x: "float32[3, N]", k: float = 2.0) -> "float32[3, N]": return x * k'
    scale = problem(source, "N=4,5")
    results = kl.bench(kernel("def run(x, k): return x * (k + (x.shape[1] == 5))", scale), device=device, budget=0)
    failure = results.failure()
    x = failure.inputs["x"]
    assert (x.stride(), failure.inputs["k"], failure.message) == ((1, 3), 2.0, results.traces[1].evaluation.message)
    assert torch.equal(failure.got["out"], x * 3) and torch.equal(failure.expected["out"], x * 2)
    with pytest.raises(BadInput, match="no numerical failure that matches"):
        results.failure("k", N=4)


def test_a_time_has_intervals_and_follows_the_options():
    source = "import time\ndef run(x, y):\n    end = time.perf_counter() + 0.002\n    out = x + y\n"
    source += "    while time.perf_counter() < end: pass\n    return out"
    one, other = kernel(source, name="one"), kernel(source, name="other")
    results = kl.bench(one, baseline=other, samples=25, cache="cold", device="cpu")
    timed = only(results).performance
    assert (len(timed.samples_ms), len(timed.baseline_samples_ms), timed.cache) == (25, 25, "cold")
    assert timed.latency_interval_ms[0] <= timed.latency_ms <= timed.latency_interval_ms[1]
    assert timed.speedup_interval[0] <= timed.speedup_factor <= timed.speedup_interval[1]
    tied = "cannot be told apart from" if timed.speedup_interval[1] > 2 * timed.speedup_interval[0] else "ties with"
    assert (f"{tied} other" in speed(Grid(results).measured, "one")) == timed.is_tie


@pytest.mark.parametrize(
    ("signature", "reference", "right", "wrong"),
    [
        (
            '(x: "float32[128, 100]") -> "float32[128]"',
            "return torch.nn.functional.layer_norm(x, (100,)).mean(1)",
            "return ((x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt()).sum(1) / 100",
            "return x.mean(1) / 100",
        ),
        (
            '(x: "bfloat16[64, 1100] in -4..4") -> "float32[64]"',
            "return x.float().logsumexp(1)",
            "return x.exp().float().sum(1).log()",
            "return x[:, :1024].float().logsumexp(1)",
        ),
        (
            '(x: "float32[5000]") -> "float8_e4m3fn[5000]"',
            "return x.to(torch.float8_e4m3fn)",
            "return x.bfloat16().to(torch.float8_e4m3fn)",
            "return (x * 1.1).to(torch.float8_e4m3fn)",
        ),
        ('(x: "float32[20]") -> None', "x.clamp_(max=2.0)", "x[x > 2] = 2", "x[x > 2] = 0"),
        ('(x: "float32[9]") -> "float32[9]"', "return -x", "return torch.complex(x, x).conj().imag", "return x + 0"),
    ],
    ids=["an answer of 0", "a wider output", "8 bits", "a rare update", "a lazy negation"],
)
def test_right_and_wrong_are_told_apart(signature, reference, right, wrong):
    made = problem(f"def run{signature}: {reference}", "")
    kernels = [kernel(f"def run(x): {body}", made, name) for name, body in (("right", right), ("wrong", wrong))]
    assert statuses(kl.bench(*kernels, budget=0, seed=1)) == ["PASSED", "INCORRECT_NUMERICAL"]


def test_a_packed_output_is_passed_as_the_reference_shapes_it():
    copy = problem('def run(x: "float4_e2m1[4, 32]") -> "float4_e2m1[4, 32]": return x.clone()', "")
    assert judged("def run(x, out): out.view(torch.uint8).copy_(x.view(torch.uint8))", copy).status == "PASSED"


def test_a_changed_input_is_part_of_the_failure():
    failure = kl.bench(kernel("def run(x, y): return x.add_(y)")).failure()
    assert torch.equal(failure.expected["x"], failure.inputs["x"]) and torch.equal(failure.got["x"], failure.got["out"])
