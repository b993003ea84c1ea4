import re

import pytest
import torch
from support import needs_triton, problem, write_problem

import kernellab as kl
from kernellab.errors import BadInput
from kernellab.notebook.starters import starter

languages = pytest.mark.parametrize("language", [pytest.param("triton", marks=needs_triton), "cuda"])

ODD = {
    "scalars, 0-d and several outputs": (
        """def run(x: "float16[M, 3]", s: "float64[]", k: int = 2, on: bool = True, new: float = 0.5
        ) -> ("int64[M, 3]", "lse: float32[M]", "bool[]", float): ...""",
        "M=0,5",
    ),
    "expressions and narrow types": (
        """def run(x: "float8_e5m2[N / 4 * 2, int]", q: "float4_e2m1[N]", t: "int8[2 * K] in 0..V"
        ) -> ("float8_e4m3fn[N / 4 * 2, int]", "float4_e2m1[N]"): ...""",
        "N=6 int=3 K=2 V=5",
    ),
    "the starter's own names": (
        """def run(i: "float32[M, BLOCK]", count: "float32[M, BLOCK]", m: "int32[block]", tl: "bool[max]",
            result: "int16[M]", grid: int = 1, debug: int = 1, run: int = 1, threadIdx: int = 1, inside: int = 1
        ) -> "options: float32[M, BLOCK]": ...""",
        "M=2 BLOCK=3 block=4 max=5",
    ),
    "no outputs": ('def run(y: "float32[N]", x: "bfloat16[N]") -> None:\n    x.add_(y)', "N=7"),
    "no tensors": ("def run(n: int = 1) -> None: ...", ""),
}


def filled_in(source, arithmetic):
    return re.sub(r"= [^=\n]*?(;?)  (#|//) replace.*", rf"= {arithmetic}\1", source)


def run_on_first_workloads(source, task, device, count=1):
    kernel = kl.kernel(source, task)
    for workload in task.workloads[:count]:
        inputs = kl.gen_inputs(task.definition, workload, device)
        outputs = kernel(*inputs, **workload.axes)
    return inputs, outputs


@languages
@pytest.mark.parametrize("name", ["swiglu", "embedding", "rmsnorm", "attention"])
def test_it_reaches_every_element_of_a_built_in_problem(name, language, device):
    task = kl.load_problem(name)
    source = filled_in(starter(task, language), "7")
    assert (run_on_first_workloads(source, task, device)[1] == 7).all()


@languages
@pytest.mark.parametrize("oddity", ODD)
def test_it_runs_as_it_is_for_an_odd_definition(oddity, language, device):
    task = problem(*ODD[oddity])
    source = starter(task, language)
    assert "extension.h" not in source
    _, outputs = run_on_first_workloads(source, task, device, count=2)
    assert len([outputs] if torch.is_tensor(outputs) else outputs or ()) == len(task.definition.outputs)


@languages
def test_names_that_no_parameter_can_have_bind_by_position(language, device, tmp_path):
    matrix = {"shape": ["N", "seq-len"], "dtype": "float16"}
    folder = write_problem(
        tmp_path,
        [{"uuid": "a", "axes": {"N": 3, "seq-len": 5}, "inputs": {"lambda": {"type": "scalar", "value": 2.0}}}],
        name="3 odd # names",
        axes={"N": {"type": "var"}, "seq-len": {"type": "var"}},
        inputs={"double": matrix, "lambda": {"shape": None, "dtype": "float32"}},
        outputs={"out.0": matrix},
    )
    task = kl.load_problem(folder)
    source = starter(task, language)
    assert source.startswith(f"%%kernel n3_odd_names_{language}\n")
    (x, _), out = run_on_first_workloads(filled_in(source, "double_i + double_i"), task, device)
    assert torch.equal(out, 2 * x)


@languages
def test_with_the_arithmetic_it_is_right(language, device):
    task = problem('def run(x: "float32[B, N, M]") -> "float32[B, M, N]": ...', "B=2 M=37 N=19")
    offset = "(b * N + n) * M + m"
    element = f"x[{offset}]" if language == "cuda" else f"tl.load(x + {offset}, mask=inside)"
    (x,), out = run_on_first_workloads(filled_in(starter(task, language), element), task, device)
    assert torch.equal(out, x.mT)


def test_an_input_that_the_reference_updates_is_written():
    task = problem('def run(x: "float32[N]", total: "float32[N]") -> "float32[N]":\n    total += x\n    return x')
    assert "(const float* x, float* total, float* out, int N," in starter(task, "cuda")


def test_the_magics_choose_the_latest_problem_and_an_unused_name(shell):
    magics = shell.ipython.magics_manager.registry["KernelLabMagics"]
    with pytest.raises(BadInput, match="no problem yet"):
        magics.starter("cuda", [])
    shell("%definition matmul", "%definition softmax", "softmax_cuda = 1")
    assert (
        magics.starter("cuda", ["softmax_cuda_2"]).data["source"].startswith("%%kernel softmax_cuda_3 --for softmax\n")
    )
    with pytest.raises(BadInput, match="Known: triton, cuda"):
        magics.starter("rust", [])
