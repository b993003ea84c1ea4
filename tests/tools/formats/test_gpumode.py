import pytest
from support import kernel, statuses
from tools.formats.gpu_mode import REFERENCE, TASK, write_task

import kernellab as kl

SUBMISSION = """
#!POPCORN leaderboard scaled
from task import input_t

def custom_kernel(data: input_t):
    a, weights, output = data
    {}
"""
CUDA = """
// launch: grid=rows, block=256
__global__ void scale(const float* a, const float* weights_w, float weights_scale, float* out, int columns) {
    size_t row = size_t(blockIdx.x) * columns;
    for (int i = threadIdx.x; i < columns; i += 256) out[row + i] = a[row + i] * weights_w[i] * weights_scale;
}
"""


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    as_windows_saves_it = "\ufeff" + TASK.replace("\n", "\r\n")
    return kl.load_problem(write_task(tmp_path_factory.mktemp("task") / "scaled_py", as_windows_saves_it) / "task.yml")


def test_its_cases_are_the_workloads_and_its_buffer_is_no_input(task):
    specs = {name: str(spec) for name, spec in (task.definition.inputs | task.definition.outputs).items()}
    matrix = "float32[rows, columns]"
    assert specs == {"a": matrix, "weights_w": "float32[columns]", "weights_scale": "float32", "out": matrix}
    assert task.name == "scaled" and [(w.axes["rows"], w.axes["case"], w.gpu_sized) for w in task.workloads] == [
        (4, 0, False),
        (7, 1, False),
        (30000, 0, True),
    ]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ('return torch.mul(a, weights["w"] * weights["scale"], out=output)', "PASSED"),
        ('return (a * weights["w"] * weights["scale"]).double() + 0.005', "PASSED"),
        ('return output.add_(a * weights["w"] * weights["scale"])', "INCORRECT_NUMERICAL"),
        ("return a.double()", "INCORRECT_NUMERICAL"),
    ],
    ids=["right", "within its own check", "needs zeros", "wrong"],
)
def test_a_submission_is_judged_by_the_problems_own_check(task, device, body, status):
    results = kl.bench(kernel(SUBMISSION.format(body), task), axes="rows=5 columns=3", device=device, samples=3)
    assert statuses(results) == [status] * 2 and (status == "PASSED" or "the problem's own words" in repr(results))


def test_a_saved_problem_takes_cuda_and_is_estimated_at_its_benchmarks(task, tmp_path):
    task.save(tmp_path)
    results = kl.bench(kernel(CUDA, kl.load_problem(tmp_path)), device="cpu")
    assert results.passed and 2 < results.estimates[-1].latency_ms < results.estimates[-1].baseline_latency_ms


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"task": "tests: [\n  {a: 1"}, "not valid YAML in line 2"),
        ({"task": ""}, "should have the keys"),
        ({"task": TASK.replace('"py"', '"cu"')}, "its lang is 'cu'"),
        ({"task": TASK + "multi_gpu: true"}, "several GPUs"),
        ({"task": TASK.partition("tests")[0]}, "neither tests nor benchmarks"),
        ({"task": TASK.replace("../common", "gone")}, "gone_helpers.py: no such file"),
        ({"task": TASK.replace('"rows": 7', '"row": 7')}, "unexpected keyword argument 'row'"),
        ({"reference": REFERENCE.replace("ref_kernel", "other")}, "defines no ref_kernel"),
        ({"reference": REFERENCE + "def"}, "reference.py, line 17"),
        ({"reference": REFERENCE.replace('"fast"', "range(3)")}, "its data holds a range"),
        ({"reference": REFERENCE.replace('"fast"', "[a] * rows")}, "differs between its cases"),
    ],
)
def test_a_malformed_folder_is_refused_with_the_cause(tmp_path, changes, said):
    with pytest.raises(ValueError, match=said):
        kl.load_problem(write_task(tmp_path / "task", **changes))
