"""After a pass on a GPU. Without one, a worker plays it that is on the CPU and lets everything by."""

import pytest
from support import ADD, CUDA_ADD, TRITON_ADD, PlayedGpu, kernel, needs_triton, only, problem

import kernellab as kl
from kernellab.run import emulated, runner
from kernellab.run.job import Attempt
from kernellab.spec.trace import Outcome

# Each of these gives the right result on a GPU.
STRAY_READ = CUDA_ADD.replace(
    "if (i < N) out[i] = x[i] + y[i];", "float a = __ldcv(x + i);\n    if (i < N) out[i] = a + y[i];"
)
SHARED_RACE = """\
// launch: grid=cdiv(N, 256), block=256
__global__ void add(const float* x, const float* y, float* out, int N) {
    __shared__ volatile int last;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    last = i;
    if (i < N && last >= 0) out[i] = x[i] + y[i];
}
"""
PROGRAMS_RACE = """\
@triton.jit
def add(x, y, out, last, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(last, tl.program_id(0))
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

def run(x, y, out):
    add[(triton.cdiv(len(x), 128),)](x, y, out, x.new_empty(1), len(x), BLOCK=128)
"""
UNMASKED = TRITON_ADD.replace("tl.load(x + i, i < n)", "tl.load(x + i)")
TUNED = "@triton.autotune([triton.Config({'BLOCK': 128}), triton.Config({'BLOCK': 256})], key=[])\n" + UNMASKED.replace(
    ", BLOCK=128", ""
).replace("(triton.cdiv(len(x), 128),)", "lambda meta: (triton.cdiv(len(x), meta['BLOCK']),)")


def passes(harness, job, is_probed, save_failure_to) -> Attempt:
    return Attempt(outcome=Outcome(status="PASSED"), has_launched=True)


@pytest.fixture
def play_gpu(monkeypatch):
    monkeypatch.setattr(runner, "Worker", PlayedGpu)
    return lambda source, axes, **settings: kl.bench(
        kernel(source, problem(axes=axes)), device="cpu", check_only=True, **settings
    )


@pytest.fixture
def lenient(play_gpu, monkeypatch):
    monkeypatch.setattr(runner, "evaluate", passes)
    return play_gpu


@pytest.fixture
def on_gpu(device, request):
    if device == "cpu":
        return request.getfixturevalue("lenient")
    return lambda source, axes: kl.bench(kernel(source, problem(axes=axes)), device=device, check_only=True)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        pytest.param(STRAY_READ, ["Out-of-bounds", "x[1000]", "line 4"], id="CUDA's stray read"),
        pytest.param(SHARED_RACE, ["Race in shared memory", "line 5"], id="CUDA's race"),
        pytest.param(
            UNMASKED, ["Out-of-bounds load of x[1000]", "line 4"], id="Triton's stray read", marks=needs_triton
        ),
        pytest.param(PROGRAMS_RACE, ["Race at last[0]", "line 4"], id="Triton's race", marks=needs_triton),
    ],
)
def test_what_a_gpu_lets_by_fails(on_gpu, source, words):
    evaluation = only(on_gpu(source, "N=1000"))
    assert evaluation.status == "RUNTIME_ERROR"
    assert all(word in evaluation.message for word in ["on the GPU was right", *words]), evaluation.message


@needs_triton
def test_each_configuration_is_called(on_gpu):
    message = only(on_gpu(TUNED, "N=384")).message
    assert "BLOCK=256" in message
    assert "Out-of-bounds load of x[384]" in message


def test_a_right_kernel_passes_without_a_note(on_gpu):
    evaluation = only(on_gpu(CUDA_ADD, "N=1000"))
    assert (evaluation.status, evaluation.notes) == ("PASSED", [])


@needs_triton
def test_only_a_kernel_with_launches_is_called_again_and_the_cpu_poses_as_that_gpu(play_gpu):
    on_a100 = "    if torch.cuda.get_device_capability() == (8, 0):\n        add[(8,)](x, y, out, 1024, BLOCK=128)\n"
    assert "Out-of-bounds" in only(play_gpu(TRITON_ADD + on_a100, "N=1000")).message
    evaluation = only(
        play_gpu("def run(x, y):\n    assert torch.cuda.get_device_capability() != (8, 0)\n    return x + y", "N=9")
    )
    assert (evaluation.status, evaluation.notes) == ("PASSED", [])


def test_a_leaderboards_rules_do_not_ask(lenient):
    assert only(lenient(STRAY_READ, "N=1000", rules="sol")).status == "PASSED"


@pytest.mark.parametrize(
    "line", ["torch.cuda.cudart()", "raise ValueError('no')", "import ctypes; ctypes.string_at(0)"]
)
def test_what_only_the_cpu_cannot_do_is_a_note(lenient, line):
    evaluation = only(lenient(f"def run(x, y):\n    {line}", "N=9"))
    assert evaluation.status == "PASSED"
    assert "were not looked for" in evaluation.notes[0]


def test_a_large_workload_is_sampled(lenient):
    assert "x[100000001]" in only(lenient(STRAY_READ, "N=100000001")).message
    evaluation = only(lenient(CUDA_ADD, "N=100000001"))
    assert evaluation.status == "PASSED"
    assert "races were not looked for" in evaluation.notes[0]


@needs_triton
def test_a_kernel_that_is_too_slow_for_the_cpu_is_sampled_from_that_size_on(lenient, monkeypatch):
    monkeypatch.setattr(emulated, "_SECONDS", 1.0)
    slow = "import time\n" + TRITON_ADD + "    time.sleep(1.5 * (len(x) == 2000))\n"
    notes = {trace.workload.axes["N"]: trace.evaluation.notes for trace in lenient(slow, "N=2000,1000,3000").traces}
    assert {size: bool(said) for size, said in notes.items()} == {1000: False, 2000: True, 3000: True}


@needs_triton
@pytest.mark.parametrize("ranks", ["turns", "processes"])
def test_each_rank_of_a_sharded_kernel_is_called(lenient, ranks):
    sharded = problem(ADD.replace("[N]", "[N] S[0]"), "N=2000", mesh=2)
    results = kl.bench(kernel(PROGRAMS_RACE, sharded), device="cpu", check_only=True, ranks=ranks)
    assert "Race at last[0]" in only(results).message
