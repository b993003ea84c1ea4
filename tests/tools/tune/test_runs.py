import json

import pytest
import torch
from support import ADD, CUDA_ADD, TRITON_ADD, kernel, needs_triton, problem, statuses

import kernellab as kl
from kernellab.cli import main
from kernellab.errors import BadInput

QUICK = {"samples": 6, "warmup": 0}
CUT_SHORT = """\
import os
LIMIT = 1000
def run(x, y):
    if LIMIT == 0:
        os.abort()
    assert LIMIT > 0
    return torch.where(torch.arange(len(x), device=x.device) < LIMIT, x + y, 0)
"""


@pytest.fixture(scope="module")
def tuned():
    return kl.bench(kernel(CUT_SHORT, problem(axes="N=4,100")), tune={"LIMIT": [0, -1, 10, 100]}, **QUICK)


def test_each_combination_gets_its_own_verdict_and_only_a_right_one_wins(tuned):
    broken = ["RUNTIME_ERROR"] * 2
    assert statuses(tuned) == [*broken, "PASSED", "PASSED", *broken, "INCORRECT_NUMERICAL", "PASSED"]
    assert "kernel k, line 6" in tuned.traces[1].evaluation.message
    assert tuned.best() == tuned.best("k", N=100) == {"LIMIT": 100} and not tuned.passed
    assert [(row["tuned_kernel"], row["LIMIT"]) for row in tuned.records()[:2]] == [("k", 0), ("k", -1)]
    best, x = tuned.best_kernel(), torch.ones(101)
    assert best.name == "k[LIMIT=100]" and best(x, x).tolist() == [2] * 100 + [0]
    assert tuned.failure("k").got["out"][10:].count_nonzero() == 0


def test_the_values_survive_a_file(tuned, tmp_path):
    tuned.save(tmp_path / "traces.jsonl")
    loaded = kl.Results.load(tmp_path / "traces.jsonl")
    assert loaded.records() == tuned.records() and loaded.best() == {"LIMIT": 100}
    assert repr(loaded).splitlines()[:10] == repr(tuned).splitlines()[:10]
    with pytest.raises(BadInput, match="traces hold no kernel"):
        loaded.best_kernel()


def test_a_report_shows_the_map_and_is_reproduced(tuned, tmp_path, capfd):
    pytest.importorskip("nbconvert")
    report = kl.write_report(tuned, tmp_path / "report.html")
    assert report.read_text().count("k is right with LIMIT=100") == 2 and "★" in report.read_text()
    assert main(["reproduce", str(report)]) == 0
    out = capfd.readouterr().out
    assert "8 verdicts compared, and none changed" in out and "k[LIMIT=-1]" in out


@needs_triton
def test_a_magic_tunes_triton_with_axes_and_names_on_either_side(shell, device):
    shell(f"%%definition add N=100\n{ADD}", f"%%kernel fused\n{TRITON_ADD}")
    ran = shell(f"r = %bench --device {device} --samples 6 --tune BLOCK=32, 48 N=70 num_warps=4,8 fused")
    results = shell.names["r"]
    assert statuses(results) == ["PASSED"] * 2 + ["COMPILE_ERROR"] * 2
    assert results.best(N=70)["BLOCK"] == 32
    assert "kernel fused, line 4" in results.traces[-1].evaluation.message
    assert ("by estimate" in ran.text) == (device == "cpu")
    assert "takes no options" in shell.error("%bench abs(1) --tune A=1")


def test_the_shell_tunes_a_launch_line(tmp_path, capfd, device):
    (file := tmp_path / "add.cu").write_text(CUDA_ADD)
    line = f"bench vector_add --solution {file} --tune block=64,2048 N=300 --json --samples 6 --device {device}"
    assert main(line.split()) == 1
    traces = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert [
        (trace["tuning"]["values"], trace["workload"]["axes"], trace["evaluation"]["status"]) for trace in traces
    ] == [
        ({"block": 64}, {"N": 300}, "PASSED"),
        ({"block": 2048}, {"N": 300}, "RUNTIME_ERROR"),
    ]


@pytest.mark.gpu
def test_triton_is_launched_with_the_tuned_warps():
    source = TRITON_ADD.replace("    add[", "    built = add[") + "    assert built.metadata.num_warps == 2\n"
    results = kl.bench(kernel(source), tune="num_warps=2,8", device="cuda:0", **QUICK)
    assert statuses(results) == ["PASSED", "RUNTIME_ERROR"]
