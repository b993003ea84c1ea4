import json
import os
import select
import signal
import subprocess
import sys

import pytest
from support import CASES, ROOT, definition_data, needs_triton, wait_for, write_problem

import kernellab as kl
from kernellab.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_problem(tmp_path / "add", [{"uuid": name, "axes": {"N": size}} for name, size in (("a", 8), ("b", 9))])
    (tmp_path / "right.py").write_text("def run(x, y):\n    print('chatter')\n    return x + y")
    (tmp_path / "wrong.py").write_text("def run(x, y): return x + y * (len(x) == 8)")


@pytest.fixture
def bench(capfd):
    def run(line):
        return main(["bench", *line.split()]), *capfd.readouterr()

    return run


def test_json_is_one_trace_on_each_line_and_nothing_else(bench, tmp_path):
    status, out, err = bench("add --solution right.py --solution wrong.py --json -o traces.jsonl")
    traces = [json.loads(line) for line in out.splitlines()]
    found = [(t["solution"], t["workload"]["uuid"], t["evaluation"]["status"] == "PASSED") for t in traces]
    assert found == [("right", "a", True), ("wrong", "a", True), ("right", "b", True), ("wrong", "b", False)]
    assert (status, err) == (1, "") and (tmp_path / "traces.jsonl").read_text() == out


def test_the_table(bench):
    status, out, _ = bench("add --solution right.py N=3 --device cpu --baseline right.py")
    assert status == 0 and "N=3" in out and "CPU time" in out and "chatter" in out


@needs_triton
def test_the_demo_is_a_verdict_one_table_and_little_else(bench):
    status, out, _ = bench(f"softmax --solution {ROOT / 'examples' / 'fused_softmax.py'}")
    verdict, table, *rest = out.split("\n\n")
    assert status == 0 and verdict.startswith("✓ fused_softmax is right") and table.startswith("workload")
    # How the timing was disturbed depends on the machine.
    of_timing = (
        "noisy",
        "competed",
        "quota",
        "while it was timed",
        "with care",
        "too few samples",
        "overhead of a launch",
    )
    others = [line for line in "\n".join(rest).splitlines() if not any(words in line for words in of_timing)]
    assert len(others) <= 3 and "---" not in "".join(rest) and "Seed" in others[-1], out


def test_a_flashinfer_dataset_and_its_solution(bench, tmp_path):
    workload = {"uuid": "w", "axes": {"N": 4}, "inputs": {"x": {"type": "random"}, "y": {"type": "random"}}}
    spec = {"language": "python", "entry_point": "m.py::run", "destination_passing_style": False}
    sources = [{"path": "m.py", "content": "def run(x, y): return x + y"}]
    for path, data in {
        "set/definitions/op/add.json": definition_data(name="add"),
        "set/definitions/op/other.json": definition_data(name="other"),
        "set/workloads/op/add.jsonl": {"definition": "add", "workload": workload, "solution": None},
        "set/solutions/s.json": {"name": "s", "definition": "add", "spec": spec, "sources": sources},
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(json.dumps(data))
    assert bench("set --solution set/solutions/s.json")[0] == 0


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("nothing --solution right.py", "nothing: no such folder"),
        ("add --solution nothing.py", "nothing.py: no such file"),
        ("add --solution add", "add: holds no solution"),
        ("add --solution add/workload.jsonl", "must be a .py"),
        ("add --solution add/definition.json", "the field spec is missing"),
        ("rmsnorm --solution right.py", "right.py, line 1"),
        ("add --solution right.py M=1", "the axis M is unknown"),
        ("add --solution right.py N=10**13", "too large for memory"),
        ("add --solution right.py --device cuda:99", "no device cuda:99"),
        ("add --solution right.py -o add", "add: cannot be written"),
        ("add --solution right.py -o right.py", "right.py: holds something other than traces"),
    ],
)
def test_bad_input_is_one_message_and_status_2(bench, line, wanted):
    status, out, err = bench(line + " --json")
    assert (status, out) == (2, "") and wanted in err and err.count("kernellab:") == 1


def test_an_interrupt_keeps_what_was_done(tmp_path):
    source = "def run(x, y):\n    while len(x) == 9: open('hanging', 'w').close()\n    return x + y"
    (tmp_path / "hangs.py").write_text(source)
    command = [sys.executable, "-m", "kernellab", "bench", "add", "--solution", "hangs.py", "-o", "traces.jsonl"]
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, stdout=subprocess.PIPE) as process:
        wait_for((tmp_path / "hanging").exists)
        while not select.select([process.stdout], [], [], 0.001)[0]:
            process.send_signal(signal.SIGINT)
        assert b"Interrupted after 1 of 2" in (out := process.stdout.read()) and b"while running hangs on N=9" in out
    assert process.returncode == 130 and len((tmp_path / "traces.jsonl").read_text().splitlines()) == 1
    assert not (loaded := kl.Results.load("traces.jsonl")).passed and "Interrupted after 1 of 2" in repr(loaded)


def test_without_triton_pytorch_kernels_run_and_triton_ones_are_unsupported(tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{tmp_path / 'hidden'}"}
    solutions = ["--solution", "right.py", "--solution", CASES / "add" / "triton_ok.py"]
    command = [sys.executable, "-m", "kernellab", "bench", "add", "N=8", "--json", *solutions]
    lines = subprocess.run(command, env=environment, capture_output=True, text=True).stdout.splitlines()
    right, needs_triton = (json.loads(line)["evaluation"] for line in lines)
    assert (right["status"], needs_triton["status"]) == ("PASSED", "UNSUPPORTED")
    assert "On Linux" in needs_triton["log"]


def test_doctor_says_what_works_and_how_to_get_the_rest(capsys, monkeypatch):
    monkeypatch.setattr("kernellab.cuda.toolkit._nvcc_version", lambda _: None)
    assert main(["doctor"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "ok CUDA on the CPU a kernel builds and runs" in lines
    assert any(line.startswith("ok Cache /") and line.endswith("kept to 2.0GB") for line in lines)
    assert any(line.startswith("ok Dask, for --on distributed 20") for line in lines)
    assert any(line.startswith("missing nvcc") and line.endswith("pip install 'kernellab[cuda]'") for line in lines)
