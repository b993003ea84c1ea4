import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from support import ADD, CASES, ROOT, TRITON_ADD, kernel, needs_triton, only, problem, statuses

import kernellab as kl
from kernellab.errors import BadInput
from kernellab.lang.python import reference_solution
from kernellab.spec.loading import built_in_problems

RIGHT = "def run(x, y): return x + y"
WRONG = "def run(x, y): return x - y"
FAULTY_CASES = {
    "add/clobbers_input": ("INCORRECT_NUMERICAL", "changed its input"),
    "add/crashes": ("RUNTIME_ERROR", "crashed"),
    "add/drops_tail": ("INCORRECT_NUMERICAL", "never written"),
    "add/hangs": ("TIMEOUT", "hangs.py, line"),
    "add/tires": ("INCORRECT_NUMERICAL", "wrong in timed call"),
    "add/wrong_dtype": ("INCORRECT_DTYPE", "should be float32"),
    "add/wrong_shape": ("INCORRECT_SHAPE", "has shape"),
    "causal_scores/finite_mask": ("INCORRECT_NUMERICAL", "should be -inf"),
    "layernorm/divides_by_n_minus_1": ("INCORRECT_NUMERICAL", "Allowed error"),
    "matmul/drops_last_column": ("INCORRECT_NUMERICAL", "wrong"),
    "offsets/sums_in_float": ("INCORRECT_NUMERICAL", "should be"),
    "softmax/pads_with_zero": ("INCORRECT_NUMERICAL", "wrong"),
    "softmax/uniform": ("INCORRECT_NUMERICAL", "wrong"),
}


def bench_case(name, **options):
    file = CASES / f"{name}.py"
    if "triton" in file.read_text():
        pytest.importorskip("triton")
    return kl.bench(kl.load_kernel(file, kl.load_problem(file.parent)), **options)


@pytest.mark.parametrize("name", sorted(f"{file.parent.name}/{file.stem}" for file in CASES.glob("*/*_ok.py")))
def test_right_kernels_pass_and_are_timed(device, name):
    results = bench_case(name, device=device)
    assert results.passed, results
    for trace in results.traces:
        times = trace.evaluation.performance
        assert times.speedup_factor == pytest.approx(times.reference_latency_ms / times.latency_ms)
        assert times.baseline == "reference" and trace.evaluation.environment.device == device


@pytest.mark.parametrize("name", FAULTY_CASES)
def test_faulty_kernels_get_a_reason_and_no_time(device, name):
    status, words = FAULTY_CASES[name]
    results = bench_case(name, device=device, timeout=1 if status == "TIMEOUT" else 60)
    failures = [trace.evaluation for trace in results.traces if not trace.passed]
    assert any(failure.status == status and words in failure.log for failure in failures), results
    assert all(failure.performance is None for failure in failures)


@needs_triton
def test_a_read_past_the_end_names_tensor_index_program_and_line():
    results = bench_case("add/reads_past_end", device="cpu")
    assert "RUNTIME_ERROR" in statuses(results)
    assert "Out-of-bounds load of x[" in repr(results) and "reads_past_end.py, line" in repr(results)


@pytest.mark.parametrize("built_in", built_in_problems(), ids=lambda each: each.name)
def test_each_built_in_reference_passes_as_a_kernel(device, built_in):
    results = kl.bench(kl.Kernel(reference_solution(built_in.definition), built_in), device=device)
    assert results.passed, results
    assert len(results.traces) == (3 if device == "cpu" else len(built_in.workloads))
    assert ("Only sampled on a CPU" in repr(results)) == (device == "cpu")
    if device == "cpu":
        assert sorted(each.workload for each in results.estimates) == sorted(each.uuid for each in built_in.workloads)
        assert all(each.latency_ms and not each.caveats for each in results.estimates), results


def test_gpu_sized_workloads_run_on_a_cpu_when_asked_for():
    sized = problem(axes="N=4,8")
    sized.workloads[1] = sized.workloads[1].model_copy(update={"gpu_sized": True})
    counts = [len(kl.bench(kernel(RIGHT, sized), device="cpu", all_workloads=a).traces) for a in (False, True)]
    assert counts == [1, 2]


def test_the_recorded_seed_gives_the_same_inputs_again(device):
    printing = kernel("def run(x, y):\n    print(x[0].item())\n    return x + y")
    first, other = (only(kl.bench(printing, device=device)) for _ in range(2))
    again = only(kl.bench(printing, seed=first.seed, device=device))
    x, _ = kl.gen_inputs(printing.problem.definition, printing.problem.workloads[0], device, seed=first.seed)
    values = [float(result.log.split("\n")[0]) for result in (first, again, other)]
    assert values[0] == values[1] == x[0].item() != values[2]


def test_a_speed_up_is_over_the_named_baseline():
    slow = kernel("import time\ndef run(x, y):\n    time.sleep(0.02)\n    return x + y", name="slow")
    results = kl.bench(kernel(RIGHT), baseline=slow, device="cpu")
    times = only(results).performance
    assert times.baseline == "slow" and min(times.baseline_samples_ms) >= 20
    assert results.estimates[0].baseline == "slow" and "against slow" in repr(results)


def test_a_wrong_baseline_is_not_used():
    results = kl.bench(kernel(RIGHT), baseline=kernel(WRONG, name="bad"))
    assert only(results).performance.baseline == "reference"
    assert "The baseline bad did not pass" in repr(results)


def test_torch_compile_as_the_baseline(device):
    results = kl.bench(kernel(RIGHT), baseline="compile", device=device, timeout=5)
    assert only(results).performance.baseline == "torch.compile", results


def test_an_input_that_the_reference_updates_is_compared_like_an_output(device):
    in_place = problem('def run(x: "float32[N]", y: "float32[N]") -> None:\n    x += y')
    right, idle = kernel("def run(x, y): x.add_(y)", in_place), kernel("def run(x, y): x + y", in_place, name="idle")
    assert statuses(kl.bench(right, idle, device=device)) == ["PASSED", "INCORRECT_NUMERICAL"]


def test_a_tiny_update_must_still_be_made_and_an_empty_one_need_not():
    step = problem('def run(x: "float32[N]", y: "float32[N]") -> None:\n    x -= 1e-6 * y', "N=0,1000")
    results = kl.bench(kernel("def run(x, y): pass", step))
    assert statuses(results) == ["PASSED", "INCORRECT_NUMERICAL"] and "left its input x as it was" in repr(results)
    assert not results


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(
    "line",
    [
        "torch.cuda.cudart()",
        "torch.cudnn_grid_sampler(x, y)",
        "torch.Event('cuda').record()",
        "(x := x.clone().requires_grad_()).sum().backward(); torch.optim.Adam([x], capturable=True).step()",
    ],
)
def test_what_has_no_stand_in_is_unsupported_on_a_cpu(line):
    assert statuses(kl.bench(kernel(f"def run(x, y): {line}"))) == ["UNSUPPORTED"]


def test_an_ignored_return_value_is_pointed_out():
    assert "run returned was ignored" in only(kl.bench(kernel("def run(x, y, BLOCK): return x + y"))).message


@needs_triton
def test_a_grid_of_floats_is_explained():
    dividing = kernel(TRITON_ADD.replace("triton.cdiv(len(x), 128)", "len(x) / 128"))
    assert "use triton.cdiv" in only(kl.bench(dividing, device="cpu")).message


def test_real_inputs_and_a_generator_reach_the_kernel(device, tmp_path):
    save_file({"x": torch.arange(5.0)}, tmp_path / "real.safetensors")
    source = ADD + "def inputs(axes, device): return {'y': torch.full((axes['N'],), 7.0, device=device)}"
    mixed = problem(source, "", inputs=tmp_path / "real.safetensors")
    assert kl.bench(kernel("def run(x, y): return torch.arange(7.0, 12.0).to(x)", mixed), device=device).passed


def test_saved_traces_are_strict_json_and_read_back_whole(tmp_path):
    results = kl.bench(kernel(RIGHT), kernel("def run(x, y): return x / 0", name="infinite"))
    results.save(tmp_path / "new" / "traces.jsonl")
    lines = (tmp_path / "new" / "traces.jsonl").read_text().splitlines()
    assert [kl.Trace(**json.loads(line, parse_constant=pytest.fail)) for line in lines] == results.traces


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"device": "tpu"}, "unknown device"),
        ({"device": "cuda:99"}, "there is no device cuda:99"),
        ({"timeout": 0}, "above 0"),
        ({"axes": "M=3"}, "the axis M is unknown"),
        ({"axes": "N=-1"}, "greater than or equal to 0"),
        ({"baseline": "eager"}, "the baseline must be"),
        ({"seed": "7"}, "whole number"),
    ],
)
def test_bad_options(options, wanted):
    with pytest.raises(BadInput, match=wanted):
        kl.bench(kernel(RIGHT), **options)


def test_kernels_that_cannot_share_a_run():
    with pytest.raises(BadInput, match="two different kernels are called k"):
        kl.bench(kernel(RIGHT), kernel(WRONG))
    with pytest.raises(BadInput, match="bench them apart"):
        kl.bench(kernel(RIGHT), kernel(RIGHT, problem(name="other"), name="j"))


def test_time_call_gives_each_call_fresh_copies(device):
    x, seen = torch.ones(10, device=device), []

    def clobber(nested, *, by):
        seen.append((nested["x"][0].data_ptr(), nested["x"][0].sum().item()))
        nested["x"][0].mul_(by)

    timing = kl.time_call(clobber, {"x": [x]}, by=3)
    assert len({address for address, _ in seen}) == len(seen) > len(timing.samples_ms) >= 5
    assert {total for _, total in seen} == {10} == {x.sum().item()}
    assert ("on the CPU" in repr(timing)) == (device == "cpu")


def test_benching_needs_no_jupyter_and_its_caller_no_torch():
    program = f"""
import sys, kernellab as kl
print(kl.bench(kl.kernel({RIGHT!r}, kl.load_problem("vector_add")), axes="N=3").passed)
print(sorted({{"torch", "IPython", "matplotlib"}} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n[]\n", "")


@pytest.mark.gpu
def test_a_gpu_run_never_imports_the_emulator():
    source = TRITON_ADD + "    import sys\n    assert 'kernellab.emulate' not in sys.modules\n"
    assert kl.bench(kernel(source), device="cuda:0").passed


@pytest.mark.gpu
def test_an_illegal_access_costs_only_its_own_workload():
    source = TRITON_ADD.replace("tl.store(out + i,", "tl.store(out + i + (n == 2).to(tl.int64) * 2**40,")
    results = kl.bench(kernel(source), axes="N=3,2,4", device="cuda:0")
    assert statuses(results) == ["PASSED", "RUNTIME_ERROR", "PASSED"]
