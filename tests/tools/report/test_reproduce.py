import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import kernel, problem

import kernellab as kl
from kernellab.cli import main
from kernellab.tools.report import bundle
from kernellab.tools.report import page as summary

QUICK = {"samples": 6, "warmup": 1}
BY_ENVIRONMENT = "import os\ndef run(x, y): return x + y + float(os.environ.get('OFF_BY', 0))"


@pytest.fixture
def reproduce(capfd):
    def run(*arguments):
        return main(["reproduce", *map(str, arguments)]), capfd.readouterr().out

    return run


def test_verdicts_and_environments_are_compared(reproduce, monkeypatch, device):
    add = problem()
    base, fickle = kernel("def run(x, y): return y + x", add, "base"), kernel(BY_ENVIRONMENT, add, "fickle")
    results = kl.bench(fickle, kernel("def run(x, y): return x", add, "bad"), baseline=base, device=device, **QUICK)
    report = kl.write_report(results)
    status, out = reproduce(report)
    assert status == 0 and "2 verdicts compared, and none changed" in out and "The environment is the same" in out
    assert out.count("over base") == 2 and f"seed {results.traces[0].evaluation.seed}" in out

    report.write_text(report.read_text().replace(f'"torch":"{torch.__version__}"', '"torch":"1.0"'))
    monkeypatch.setenv("OFF_BY", "1")
    status, out = reproduce(report)
    assert status == 1 and "INCORRECT_NUMERICAL (changed)" in out and "1 of 2 verdicts changed" in out
    assert ["torch", "1.0", torch.__version__] in [line.split() for line in out.splitlines()]


def test_without_a_gpu_the_estimates_of_the_workloads_that_ran_are_compared(reproduce):
    twice = kernel("def run(x, y): return x + 0 + y")
    status, out = reproduce(kl.write_report(kl.bench(twice, full_size="N=100000000", device="cpu")))
    assert status == 0 and out.count("0.50× (H100 estimate)") == 2 and "could not be compared" not in out, out


@pytest.mark.parametrize("check_only", [False, True])
def test_gpu_sized_workloads_are_sampled_again(reproduce, monkeypatch, check_only):
    fickle = kernel("import os\ndef run(x, y): return x[: len(x) if len(x) < 999 else int(os.environ['CUT'])] + y")

    def report(cut):
        monkeypatch.setenv("CUT", str(cut))
        return kl.write_report(
            kl.bench(fickle, full_size=f"N={10**7}", device="cpu", check_only=check_only), f"{cut}.html"
        )

    right, wrong = report(10**7), report(5)
    assert reproduce(wrong)[0] == 0
    status, out = reproduce(right)
    assert status == 1 and "only sampled" in out and "RUNTIME_ERROR (changed)" in out and "must match" in out
    monkeypatch.setenv("CUT", str(10**7))
    status, out = reproduce(wrong)
    assert status == 1 and "only sampled (changed)" in out


def test_an_input_beyond_the_limit_is_found_by_its_hash(reproduce, monkeypatch):
    Path("data").mkdir()
    save_file({"x": torch.ones(100)}, "data/x.safetensors")
    results = kl.bench(kernel("def run(x, y): return x + y", problem(inputs="data/x.safetensors")), **QUICK)
    for module in (bundle, summary):
        monkeypatch.setattr(module, "MAX_EMBEDDED_BYTES", 100)
    report = kl.write_report(results, "out/r.html")
    assert "which holds up to 100" in report.read_text()
    shutil.move("data", "moved")
    save_file({"x": torch.zeros(100)}, "out/x.safetensors")
    status, out = reproduce(report)
    assert status == 2 and "only the hash of" in out and "No verdict could be compared" in out
    assert reproduce(report, "--blobs", "moved")[0] == 0


def test_an_input_that_changed_since_the_run_is_not_passed_off_as_the_same():
    save_file({"x": torch.ones(100)}, "x.safetensors")
    results = kl.bench(kernel("def run(x, y): return x", problem(inputs="x.safetensors")), **QUICK)
    save_file({"x": torch.zeros(100)}, "x.safetensors")
    report = kl.write_report(results)
    assert bundle.Bundle.read(report).files == {} and "has changed or gone" in report.read_text()


def test_the_help_says_that_it_runs_the_reports_code(capsys):
    with pytest.raises(SystemExit):
        main(["reproduce", "--help"])
    assert "runs the code in the report" in " ".join(capsys.readouterr().out.split())


def test_what_an_interrupt_left_without_a_verdict_is_not_run(reproduce):
    marks = kernel("def run(x, y): open('ran', 'w').close()", name="hung")
    results = kl.bench(kernel("def run(x, y): return x + y"), marks, **QUICK)
    results.interrupted = bool(results.traces.pop())
    Path("ran").unlink()
    status, out = reproduce(kl.write_report(results))
    assert status == 0 and "was interrupted" in out and not Path("ran").exists()
