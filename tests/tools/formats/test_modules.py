"""Exports that are one file. Each is run in a process in which kernellab cannot be imported."""

import os
import runpy
import subprocess
import sys
import textwrap

import pytest
import torch
from support import CUDA_ADD, TRITON_ADD, kernel, needs_triton, problem
from tools.formats.gpu_mode import write_task
from tools.rms_norm import RMS_NORM, TRAINABLE

import kernellab as kl
from kernellab.cli import main

SUM = 'def run(x: "T[M, N]", scale: float = 2.0) -> ("sums: T[N]", "doubled: T[M, 2 * N]"):\n'
SUM += "    return scale * x.sum(0), x.repeat(1, 2)"
ADDS_UP = """
@triton.jit
def total(x, sums, scale, N: tl.constexpr):
    tl.atomic_add(sums + tl.arange(0, N), scale * tl.load(x + tl.program_id(0) * N + tl.arange(0, N)))

def run(x, scale, sums, doubled):
    total[(len(x),)](x, sums, scale, x.shape[1])
    doubled.copy_(x.repeat(1, 2))
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without_kernellab(program, device="cpu"):
    start = f"import sys, torch; sys.modules['kernellab'] = None; device = {device!r}\n"
    start += "from torch.testing import assert_close\n"
    variables = os.environ | ({"TRITON_INTERPRET": "1"} if device == "cpu" else {})
    done = subprocess.run([sys.executable, "-c", start + textwrap.dedent(program)], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@needs_triton
def test_a_module_has_an_operator_that_compiles_with_its_backward(device):
    kernel(TRAINABLE, problem(RMS_NORM, "M=3 N=10 T=float32,float16"), name="rms").export("own.py", "python")
    kernel(ADDS_UP, problem(SUM, "M=3 N=8 T=float32"), name="total").export("plain.py", format="python")
    program = """
    from unittest import TestCase
    from own import rms
    from plain import total

    x, w = torch.randn(8, 5, device=device).T.requires_grad_(), torch.randn(8, device=device, requires_grad=True)
    torch.library.opcheck(rms, (x, w))
    assert rms(x.half(), w.half()).dtype == torch.half
    for wrong in [(x.double(), w.double()), (x, w.half()), (x, w[1:]), (w, w)]:
        TestCase().assertRaisesRegex(ValueError, "rms takes x: T", rms, *wrong)
    def ours(x, w):
        sums, doubled = total(rms(x, w))
        return sums.sin().sum() + doubled.sum()
    y = torch.rms_norm(x, [8], w, 1e-6)
    wanted = (2 * y.sum(0)).sin().sum() + 2 * y.sum()
    gradients = torch.autograd.grad(wanted, [x, w])
    for function in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        assert_close(got := function(x, w), wanted, atol=1e-4, rtol=1e-4)
        assert_close(torch.autograd.grad(got, [x, w]), gradients, atol=1e-4, rtol=1e-4)
    """
    without_kernellab(program, device)


def test_cuda_is_built_by_torch_for_each_dtype_and_can_be_called_by_another_kernel(device):
    add = 'def run(x: "T[N]", y: "T[N]") -> "T[N]":\n    return x + y'
    source = CUDA_ADD.replace("float", "T").replace("__global__", "template <class T> __global__")
    inner = kernel(source, on := problem(add, "N=5 T=float32,float64"), name="inner")
    kernel("def run(x, y): return inner(x, y)", on, name="add", namespace={"inner": inner}).export("k.py", "python")
    without_kernellab("import k; assert k.add(*torch.empty(2, 9, device='meta')).shape == (9,)")
    if device != "cpu":
        return without_kernellab("import k; x = torch.ones(9, device=device); assert_close(k.add(x, x), 2 * x)", device)
    with kl.cuda_stand_in():
        x = torch.ones(9, dtype=torch.float64, device="cuda", requires_grad=True)
        (y := runpy.run_path("k.py")["add"](x, x)).sum().backward()
    assert y.tolist() == x.grad.tolist() == [2] * 9


def test_an_update_in_place_is_declared_and_has_no_backward():
    on = problem('def run(x: "float32[N]") -> None:\n    x.mul_(2)')
    kernel("def _forward(x): x += x\ndef run(x): _forward(x)", on, name="double").export("k.py", "python")
    without_kernellab("import k; k.double(x := torch.ones(2)); torch.library.opcheck(k.double, (x,)); assert x[0] == 2")
    without_kernellab("import k, pytest; pytest.raises(ValueError, k.double, torch.ones(4)[::2]).match('contiguous')")
    noisy = 'def run(x: "float32[N]") -> "float32[N]":\n    return x * torch.rand_like(x)'
    with pytest.warns(UserWarning, match="no backward, as its reference is random"):
        kernel(noisy, problem(noisy), name="noisy").export("noisy.py", "python")


def test_sizes_are_solved_for_or_refused_and_odd_kernels_work():
    halves = 'def run(ctx: "float32[M, 2 * N + 1]") -> "float32[M, N]":\n    return ctx[:, 1::2] * 1'
    kernel("def run(ctx, out): out.copy_(ctx[:, 1::2])", problem(halves, "M=2 N=4"), name="odd").export(
        "a.py", "python"
    )
    pooled = 'def run(x: "float32[N // 2]") -> "float32[N]":\n    return x.repeat(2)'
    kernel("def run(x, out): out.copy_(x.repeat(2))", problem(pooled, "N=8"), name="twice").export("b.py", "python")
    forward_only = "class F(torch.autograd.Function):\n    forward = staticmethod(lambda _, x: x.T.contiguous())\n"
    turn = problem('def run(x: "float32[M, N]") -> "float32[N, M]":\n    return x.T.clone()', "M=2 N=3")
    kernel(forward_only + "def run(x): return F.apply(x)", turn, name="turn").export("c.py", "python")
    program = """
    import a, b, c, pytest
    x = torch.arange(7.0).view(1, 7).requires_grad_()
    (a.odd(x).sum() + c.turn(x).sum()).backward()
    assert a.odd(x).tolist() == [[1, 3, 5]] and x.grad.tolist() == [[1, 2, 1, 2, 1, 2, 1]]
    assert len(b.twice(torch.ones(4))) == 8
    pytest.raises(ValueError, a.odd, torch.ones(1, 8))
    pytest.raises(ValueError, b.twice, torch.ones(5))
    """
    without_kernellab(program)


def test_only_an_unedited_export_of_the_same_kernel_is_replaced(tmp_path):
    add, other = (kernel("def run(x, y): return x + y", name=name) for name in ("add", "other"))
    file = add.export("k.py", "gpumode")
    assert add.export("k.py", "gpumode") == file
    (tmp_path / "empty.py").touch()
    (tmp_path / "edited.py").write_text("# mine\n" + (text := file.read_text()))
    for which, name, form in [(other, "k.py", "gpumode"), (add, "k.py", "python"), (add, "empty.py", "gpumode")]:
        with pytest.raises(ValueError, match="left as it is"):
            which.export(name, form)
    assert main(["export", "vector_add", "--solution", "missing.py", "-o", "edited.py", "--format", "gpumode"]) == 2
    with pytest.raises(ValueError, match="left as it is"):
        add.export("edited.py", "gpumode")
    assert file.read_text() == text
    for name, form, said in [
        ("k2.py", "sol", "would be a folder"),
        ("k2", "python", "one file"),
        ("k", "pyton", "mean"),
    ]:
        with pytest.raises(ValueError, match=said):
            add.export(name, form)


@needs_triton
def test_a_submission_for_gpu_mode_gets_zeroed_outputs(tmp_path):
    task = kl.load_problem(write_task(tmp_path / "scaled_py"))
    source = "def run(a, weights_w, weights_scale, out):\n    out += a * weights_w * weights_scale"
    file = kernel(source, task).export("submission.py", "gpumode")
    assert kl.bench(kl.load_kernel(file, task), check_only=True)
    program = """
    from submission import custom_kernel
    a = torch.ones(2, 3)
    assert_close(custom_kernel((a, {"w": a[0], "scale": 2.0, "mode": "fast"}, torch.full((2, 3), torch.nan))), 2 * a)
    """
    without_kernellab(program)
    (tmp_path / "add.py").write_text(TRITON_ADD)
    assert main(["export", "vector_add", "--solution", "add.py", "-o", "other.py", "--format", "gpumode"]) == 0
    without_kernellab("from other import *; x = torch.ones(3); assert_close(custom_kernel((x, x)), 2 * x)")


def test_a_submission_for_kernelbench_has_the_weights_of_its_model(tmp_path):
    model = """
    import torch
    class Model(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(width, width))
        def forward(self, x, mode, scale):
            return self.layers(x) * scale
    rows, width = 4, 8
    def get_inputs(): return [torch.randn(rows, width), "plain", 2.0]
    def get_init_inputs(): return [width]
    """
    (tmp_path / "task.py").write_text(textwrap.dedent(model))
    task = kl.load_problem("task.py")
    source = "def run(x, scale, w, b, out):\n    out += (x @ w.T + b) * scale"
    file = kernel(source, task).export("new.py", "kernelbench")
    assert kl.bench(kl.load_kernel(file, task), check_only=True)
    program = """
    import new, task
    def made(kind):
        torch.manual_seed(0)
        return kind(*task.get_init_inputs())
    with torch.no_grad():
        assert_close(made(new.ModelNew)(*(inputs := task.get_inputs())), made(task.Model)(*inputs))
    """
    without_kernellab(program)


def test_each_dtype_gets_a_folder_for_sol_execbench(tmp_path):
    with pytest.warns(UserWarning, match="only contiguous inputs"):
        on = problem('def run(x: "T[N] strided") -> "T[N]": return -x', "N=4,5 T=float32,float16")
        kernel("def run(x): return -x", on).export("all")
    for dtype in ("float32", "float16"):
        typed = kl.load_problem(tmp_path / "all" / dtype)
        assert (
            str(typed.definition.outputs["out"]) == f"{dtype}[N]" and [w.dtypes for w in typed.workloads] == [None] * 2
        )


def test_an_operator_for_cuda_alone_runs_under_the_stand_in():
    before = torch.library.custom_op(
        "stand_in::before", lambda x: x + 1, mutates_args=(), device_types="cuda", schema="(Tensor x) -> Tensor"
    )
    with kl.cuda_stand_in():

        @torch.library.custom_op("stand_in::inside", mutates_args=(), device_types="cuda")
        def inside(x: torch.Tensor) -> torch.Tensor:
            assert x.is_cuda
            return x + 1

        library = torch.library.Library("stand_in", "FRAGMENT")
        library.define("plain(Tensor x) -> Tensor")
        library.impl("plain", lambda x: x + 1, "CUDA")
        assert torch.ops.stand_in.plain(inside(before(torch.zeros(1, device="cuda")))).item() == 3
