"""What a CI job uses: a package's own function, `require`, `--min-speedup`, `compare` and `asm`."""

import functools
import importlib

import pytest
import torch
from support import CUDA_ADD, kernel, problem, write_files

import kernellab as kl
from kernellab.cli import main

SLOW_CUDA = CUDA_ADD.replace("256", "4")
LARGE = {"full_size": "N=2**24"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_function_of_ones_own_is_a_kernel():
    text = """import torch
SECRET = "unused"
def plus(y, x, *, alpha=1): return x + alpha * y
@torch.library.custom_op("own::summed", mutates_args=())
def summed(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor: return a + b
def into(a, b, result): torch.add(a, b, out=result)
class Plus(torch.autograd.Function):
    forward = staticmethod(lambda ctx, a, b: a + b)
    backward = staticmethod(lambda ctx, dy: (dy, dy))
"""
    write_files({"own_package/__init__.py": "", "own_package/ops.py": text})
    ops, on = importlib.import_module("own_package.ops"), problem()
    functions = [ops.plus, ops.into, ops.Plus.apply, torch.add, functools.partial(ops.plus, alpha=1)]
    kernels = [kl.kernel(function, on) for function in [*functions, torch.ops.own.summed, torch.ops.aten.add.Tensor]]
    assert [each.name for each in kernels] == ["plus", "into", "apply", "add", "function", "summed", "add.Tensor"]
    assert kl.bench(*kernels, check_only=True).require() and "SECRET" not in kernels[0].solution.to_json()
    with pytest.raises(AssertionError, match=r"(?s)✗ twice failed.*out\[\d+\] is"):
        kl.bench(kl.kernel(functools.partial(ops.plus, alpha=2), on, name="twice")).require()
    with pytest.raises(ValueError, match="a worker process cannot import"):
        kl.kernel(torch.nn.Bilinear(1, 1, 1).forward, on)
    with pytest.raises(ValueError, match="does not fit add"):
        kl.kernel(ops.into, problem('def run(x: "int64[]") -> "int64[]": ...', ""))


def test_cuda_is_held_to_its_estimate_at_full_size():
    results = kl.bench(kernel(CUDA_ADD), device="cpu", **LARGE)
    assert results.require(min_speedup=0.8) is results and results.records()[0]["speedup"] < 0.8
    with pytest.raises(AssertionError, match=r"k on N=16777216 has a speed-up of 0\.0\d+×, estimated for the H100"):
        kl.bench(kernel(SLOW_CUDA), device="cpu", **LARGE).require(0.8)
    with pytest.raises(AssertionError, match="was not timed"):
        kl.bench(kernel(CUDA_ADD), check_only=True).require(0.8)
    with pytest.raises(ValueError, match="a number above 0"):
        results.require("fast")


def test_the_shell_fails_a_slow_kernel_only_if_asked(device, capsys):
    write_files({"slow.py": "import time\ndef run(x, y):\n    time.sleep(0.02)\n    return x + y"})
    command = ["bench", "vector_add", "N=10", "--solution", "slow.py", "--device", device, "--samples", "3"]
    assert main(command) == 0 and main([*command, "--min-speedup", "0.5"]) == 1
    assert "must have 0.5×" in capsys.readouterr().err and main([*command, "--min-speedup", "0"]) == 2


def test_two_runs_by_their_estimates(capsys):
    sources = {
        "good": CUDA_ADD,
        "same": CUDA_ADD + "//",
        "slow": SLOW_CUDA,
        "wrong": CUDA_ADD.replace("] + y", "] - y"),
    }
    for name, source in sources.items():
        kl.bench(kernel(source, name=name), device="cpu", **LARGE).save(f"{name}.jsonl")
    expected = {"good same": "too close to call", "slow good": "× faster", "wrong good": "now right"}
    for pair, words in (expected | {"good slow": "× slower", "good wrong": "now wrong"}).items():
        assert main(["compare", *(f"{name}.jsonl" for name in pair.split())]) == (pair not in expected)
        assert words in capsys.readouterr().out, pair
    other = kl.compare("good.jsonl", kl.bench(kernel(CUDA_ADD), device="cpu", target="t4", **LARGE))
    assert (
        other and "Other hardware" in repr(other) and {row["change"] for row in other.records()} == {"not comparable"}
    )
    assert main(["compare", "good.jsonl", "missing.jsonl"]) == 2


def measured(ours, theirs, spread=1.01, hardware="A GPU", uuid="w"):
    around = lambda value: (value / spread, value * spread)  # noqa: E731
    times = {"latency_ms": ours, "reference_latency_ms": theirs, "speedup_factor": theirs / ours}
    times |= {"latency_interval_ms": around(ours), "speedup_interval": around(theirs / ours)}
    result = {"status": "PASSED", "performance": times, "timestamp": "", "environment": {"hardware": hardware}}
    return kl.Results([kl.Trace(definition="p", solution="k", workload={"axes": {}, "uuid": uuid}, evaluation=result)])


@pytest.mark.parametrize(
    ("new", "change"),
    [
        (measured(1.2, 1), "slower"),
        (measured(0.8, 1), "faster"),
        (measured(1.04, 1), "too close to call"),
        (measured(1.2, 1, spread=1.3), "too close to call"),
        (measured(1.5, 1.5), "too close to call"),
        (measured(9, 1, hardware="Another"), "not comparable"),
    ],
)
def test_a_measured_change_must_be_beyond_its_uncertainty(new, change):
    comparison = kl.compare(measured(1, 1), new)
    assert [row["change"] for row in comparison.records()] == [change] and comparison.passed == (change != "slower")


def test_runs_with_nothing_in_common_are_refused():
    with pytest.raises(ValueError, match="in common"):
        kl.compare(measured(1, 1), measured(1, 1, uuid="other"))


def test_asm_from_a_shell(capsys):
    write_files({"add.cu": CUDA_ADD})
    command = ["asm", "vector_add", "--solution", "add.cu", "N=4096", "--arch", "sm_80"]
    assert main(command) == 0 and "Compiled for sm_80 (A100) on N=4096" in capsys.readouterr().out
    assert main([*command, "--show", "ptx"]) == 0 and ".target sm_80" in capsys.readouterr().out
