import json

import pytest
import torch
from support import CUDA_ADD, kernel, needs_triton, only, problem, statuses

import kernellab as kl

ADD = 'def run(x: "T[N]", y: "T[N]") -> "T[N]":\n    return x + y'
TEMPLATE = CUDA_ADD.replace("float", "T").replace("__global__", "template <class T> __global__")


def test_a_template_follows_the_dtype_in_one_result_and_in_direct_calls(device):
    add = kernel(TEMPLATE, problem(ADD, "N=5,300 T=float32,bf16,torch.half"))
    results = kl.bench(add, device=device, samples=3).require()
    assert [(row["T"], row["N"]) for row in results.records()] == [
        (dtype, size) for dtype in ("float32", "bfloat16", "float16") for size in (5, 300)
    ]
    assert [row["least_bytes"] for row in results.records()[::2]] == [
        60,
        30,
        30,
    ] and "T=float16" in results._repr_html_()
    for dtype in (torch.half, torch.float32, torch.bfloat16):
        x = torch.ones(3, dtype=dtype, device=device)
        torch.testing.assert_close(add(x, x), 2 * x)
    with pytest.raises(ValueError, match="x must be float32 or bfloat16 or float16, not float64"):
        add(x.double(), x.double())
    with pytest.raises(ValueError, match=r"y must be bfloat16\[N\]"):
        add(x, x.float())
    assert "T=float16" in repr(kl.asm(add, axes="T=float16"))


def test_each_dtype_has_its_own_verdict_and_survives_a_save(tmp_path):
    problem(ADD, {"N": 50, "T": [torch.float32, "float16"]}).save(tmp_path)
    narrow = kernel("def run(x, y): return (x + y).half().to(x.dtype)", kl.load_problem(tmp_path))
    results = kl.bench(narrow, check_only=True)
    assert statuses(results) == ["INCORRECT_NUMERICAL", "PASSED"]
    assert results.failure(T="float32").inputs["x"].dtype == torch.float32
    assert statuses(kl.bench(narrow, axes="T=bfloat16", check_only=True)) == ["PASSED"]
    assert json.loads((tmp_path / "definition.json").read_text())["inputs"]["x"]["dtype"] == "float32"


def test_a_generator_is_told_the_dtype():
    on = problem(ADD + '\ndef inputs(axes, device): return {"x": torch.ones(axes["N"], dtype=axes["T"])}', "N=2 T=f16")
    assert kl.gen_inputs(on.definition, on.workloads[0], "cpu")[0].dtype == torch.half


@pytest.mark.parametrize(
    ("source", "axes", "said"),
    [
        (ADD, "N=4", "the dtype T has no values"),
        (ADD, "N=4 T=float32,4", "T takes dtypes, not 4"),
        (ADD, "N=float32 T=float32", "N takes numbers|both a dtype and an axis"),
        (ADD, "N=4 T=flaot32", "flaot32"),
        (ADD.replace('-> "T[N]"', '-> "T[N] strided"'), "N=4 T=float32", "only an input can be strided"),
    ],
)
def test_bad_input_is_named(source, axes, said):
    with pytest.raises(ValueError, match=said):
        problem(source, axes)


STRIDED = 'def run(x: "float32[M, N] strided in -2..2") -> "float32[M, N]":\n    return x + 1'
BY_STRIDES = """
@triton.jit
def plus(x, out, down, across, N: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, N)
    tl.store(out + row * N + i, tl.load(x + row * down + i * across) + 1)

def run(x, out):
    plus[(len(x),)](x, out, {}, x.shape[1])
"""


@needs_triton
@pytest.mark.parametrize(
    ("strides", "said"),
    [
        ("*x.stride()", ""),
        ("x.stride(0), min(x.stride(1), 1)", "With x transposed"),
        ("x.stride(0) and x.shape[1], x.stride(1)", "With x sliced,"),
        ("x.stride(0) or x.shape[1], x.stride(1)", "With x expanded"),
    ],
)
def test_a_strided_input_arrives_in_each_layout(device, strides, said):
    result = only(kl.bench(kernel(BY_STRIDES.format(strides), problem(STRIDED, "M=3 N=8")), device=device, samples=3))
    assert (result.status == "PASSED") == (not said) and said in result.message


def test_capture_keeps_the_strides_that_it_saw(tmp_path):
    x, y = torch.randn(6, 4).T, torch.randn(6).expand(4, 6)
    (row,) = kl.hotspots(torch.add, x, y)
    kl.capture(row, folder=tmp_path / "add")
    saved = kl.load_problem(tmp_path / "add")
    stored = kl.load_safetensors(saved.definition, saved.workloads[0], saved.blob_roots)
    for got, seen in zip(kl.gen_inputs(saved.definition, saved.workloads[0], "cpu", stored), (x, y), strict=True):
        assert got.stride() == seen.stride() and torch.equal(got, seen)
    assert kl.bench(kl.kernel(torch.add, saved), samples=3)
    assert not kl.bench(kernel("def run(a, b): return (a.view(-1) + b.view(-1)).view(a.shape)", saved))
