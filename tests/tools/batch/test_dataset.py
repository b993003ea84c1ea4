import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file
from support import ROOT, cuda_add, definition_data, is_alive, wait_for, write_problem
from support import write_files as write

import kernellab as kl
from kernellab.cli import main
from kernellab.errors import BadInput
from kernellab.run.job import Job
from kernellab.run.runner import LocalRunner
from kernellab.spec.settings import Settings
from kernellab.spec.trace import read_traces
from kernellab.tools.batch.discovery import Contents, Matcher
from kernellab.tools.batch.ledger import TraceFile

RIGHT = "def run(x, y): return x + y\n"
WRONG_ON_9 = "def run(x, y): return x + y * (len(x) != 9)\n"
WAITS_ON_9 = """\
import os, time
def run(x, y):
    while len(x) == 9 and os.path.exists("hold"):
        open("held", "w").close()
        time.sleep(0.05)
    return x + y
"""
ONE, TWO = [{"uuid": "a", "axes": {"N": 8}}], [{"uuid": "a", "axes": {"N": 8}}, {"uuid": "b", "axes": {"N": 9}}]
KERNELBENCH = """\
import torch
class Model(torch.nn.Module):
    def forward(self, x): return x.relu()
def get_inputs(): return [torch.randn(4, 3)]
def get_init_inputs(): return []
"""
OUT = Path("traces.jsonl")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def problem(name, workloads=ONE, at=None, **changes):
    write_problem(Path("set", at or name), workloads, name=name, **changes)


def solution(name, definition, source=RIGHT, **more):
    spec = {"languages": ["pytorch"], "entry_point": "kernel.py::run", "destination_passing_style": False}
    sources = [{"path": "kernel.py", "content": source}]
    return {"name": name, "definition": definition, "spec": spec, "sources": sources, **more}


def run(**options):
    options = {"device": "cpu", "samples": 1, "warmup": 0, "rules": "sol", "progress": lambda _: None} | options
    return kl.bench_dataset("set", options.pop("solutions", "mine"), OUT, **options)


def jobs_in_file():
    return sorted((trace.definition, trace.solution, trace.workload.uuid) for trace in read_traces(OUT))


def matched(*places):
    contents = Contents.of(Path("set"), [])
    matches, unmatched = Matcher(contents).match(list(map(Path, places)))
    return [(match.item.name, match.solution.name) for match in matches], list(map(str, unmatched)), contents.faults


def test_a_run_that_is_killed_midway_ends_with_one_trace_for_each_job(capfd):
    for name in "pqr":
        problem(name, TWO)
    write({"mine/p.py": RIGHT, "mine/q.py": WAITS_ON_9, "mine/r.py": RIGHT, "hold": ""})
    line = shlex.split("bench set --solution mine -o traces.jsonl --device cpu --check-only --rules sol")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-m", "kernellab", *line], env=environment) as process:
        try:
            wait_for(Path("held").exists)
            before, descendants = OUT.read_bytes(), psutil.Process(process.pid).children(recursive=True)
            assert main(line) == 2 and "another run is writing" in capfd.readouterr().err
        finally:
            process.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, descendants)))
    assert before.count(b"\n") == 3 and OUT.read_bytes() == before
    Path("hold").unlink()
    assert not (killed := kl.Results.load(OUT)).passed and "Interrupted after 3 of 6" in repr(killed)
    OUT.write_bytes(before + before[:200])  # as if it had been killed in the middle of a line
    assert kl.Results.load(OUT).traces == killed.traces

    assert main([*line, "--json"]) == 0
    out, err = capfd.readouterr()
    assert jobs_in_file() == [(name, "mine", uuid) for name in "pqr" for uuid in "ab"]
    assert OUT.read_bytes().startswith(before) and out == OUT.read_text()
    assert "6 jobs, 3 of them from an earlier run" in err and "cut short" in err and kl.Results.load(OUT).passed


def test_a_redo_that_is_killed_loads_as_one_trace_for_each_job():
    def redo_and_kill(**options):
        run(progress=lambda board: board.done == 1 and Path("killed").write_bytes(OUT.read_bytes()), **options)
        return kl.Results.load("killed")

    problem("p", TWO)
    write({"mine/p.py": RIGHT})
    checked = run(check_only=True).results()
    timed = redo_and_kill()
    assert len(Path("killed").read_text().splitlines()) == 3 and not timed.passed and "1 of 2" in timed.notes[0]
    assert [trace.evaluation.check_only for trace in timed.traces] == [False, True]

    checked.save("checked")
    checked.save("checked")
    Path("joined").write_text(OUT.read_text() + Path("checked").read_text())
    assert [trace.evaluation.check_only for trace in kl.Results.load("joined").traces] == [False, False]
    before = OUT.read_bytes()
    with pytest.raises(BadInput, match="left as it is"):
        checked.save(OUT)
    assert OUT.read_bytes() == before

    problem("p", [workload | {"tolerance": {"max_atol": 1}} for workload in TWO])
    assert [trace.workload.tolerance.max_atol for trace in redo_and_kill(check_only=True).traces] == [1, None]
    problem("p", [workload | {"uuid": "a"} for workload in TWO])
    OUT.unlink()
    assert run(check_only=True).done == len(kl.Results.load(OUT).traces) == 2


def test_what_changes_is_run_again_and_replaces_its_trace():
    stored = {"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}}
    reference = "import helper\ndef run(x, y): return x + y\n"
    problem("p", [ONE[0] | {"inputs": stored}], reference=reference)
    write({"mine/p.py": "import util\n" + RIGHT, "mine/util.py": "", "set/p/helper.py": ""})
    save_file({"x": torch.ones(8)}, "set/p/x.safetensors")
    options = {"check_only": True}
    changes = {
        "solution": lambda: write({"mine/p.py": "import util\n\n" + RIGHT}),
        "its helper": lambda: write({"mine/util.py": "import os"}),
        "reference's helper": lambda: write({"set/p/helper.py": "import os"}),
        "definition": lambda: problem("p", [ONE[0] | {"inputs": stored}], reference=reference + "#"),
        "blob": lambda: save_file({"x": torch.zeros(8)}, "set/p/x.safetensors"),
        "workload": lambda: write({"set/p/workload.jsonl": ONE[0] | {"inputs": stored, "tolerance": {"max_atol": 1}}}),
        "seed": lambda: options.update(seed=-1),
        "timeout": lambda: options.update(timeout=50),
        "timed": lambda: options.update(check_only=False),
        "samples": lambda: options.update(samples=2),
    }
    assert run(**options).passed
    for name, change in changes.items():
        change()
        board = run(**options)
        assert (board.passed, board.reused, jobs_in_file()) == (True, 0, [("p", "mine", "a")]), name

    before, (trace,) = OUT.read_bytes(), read_traces(OUT)
    assert len(trace.evaluation.performance.samples_ms) == 2 and not trace.evaluation.check_only
    assert trace.workload.inputs["x"].path == "x.safetensors"
    assert trace.evaluation.input_sources["x"] == "x of x.safetensors"
    os.utime("set/p/x.safetensors")
    for same in ({}, {"seed": None}, {"check_only": True, "samples": 7}):
        assert run(**options | same).reused == 1 and OUT.read_bytes() == before


def test_no_trace_is_lost_before_its_replacement_is_there_and_none_is_doubled():
    problem("p", TWO)
    write({"mine/p.py": WRONG_ON_9})
    assert not run(check_only=True).passed
    first, second = OUT.read_text().splitlines(keepends=True)
    trace = json.loads(first)
    elsewhere = trace | {"evaluation": trace["evaluation"] | {"environment": {"hardware": "H100"}}}
    others = "".join(
        json.dumps(other) + "\n" for other in (elsewhere, trace | {"job": None}, trace | {"solution": "x"})
    )
    OUT.write_text(first + others + second + first)
    OUT.chmod(0o640)
    board = run(check_only=True)
    assert board.reused == 2 and OUT.read_text() == others + second + first and OUT.stat().st_mode & 0o777 == 0o640
    assert len(board.results().traces) == 2 and "3 traces of other" in repr(board)
    assert run(check_only=True, retry=True).reused == 1
    second = OUT.read_text().splitlines(keepends=True)[-1]

    def interrupt(board):
        if board.done:
            raise KeyboardInterrupt

    write({"mine/p.py": RIGHT})
    board = run(check_only=True, progress=interrupt)
    assert board.interrupted and not board.passed and "Interrupted after 1 of 2 jobs" in repr(board)
    assert OUT.read_text() == others + second + board.latest.to_json() + "\n"
    assert board.records()[0]["verdict"] == "unfinished"


def test_one_bad_file_or_kernel_does_not_stop_the_rest_and_the_leaderboard_says_so(capfd):
    lost = {"uuid": "c", "axes": {"N": 8}, "inputs": {"x": {"type": "safetensors", "path": "gone", "tensor_key": "x"}}}
    problem("p", TWO)
    problem("q", [*ONE, lost])
    problem("r", reference="def run(x, y): raise ValueError('<b>')")
    problem("unsolved")
    write({"set/broken/definition.json": "{", "alice/broken.py": RIGHT, "alice/typo.py": RIGHT, "bob/q.py": "run = "})
    write({"alice/p.py": WRONG_ON_9, "alice/q.py": RIGHT, "bob/p.py": RIGHT, "bob/r.py": RIGHT, "bob/cut.json": "{"})
    line = "bench set --solution alice --solution bob -o traces.jsonl --html board.html --device cpu --samples 1"
    assert main(line.split()) == 1
    out, err = capfd.readouterr()
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[0] == "✗ 1 of 5 solutions is right. 2 failed. 1 unchecked. 1 unfinished. 3 files could not be run."
    assert "# author problems right failed unchecked missing faster estimated on the GPU" in lines
    assert any(line.startswith("1 bob 1 of 5 1 1 2 ") for line in lines) and "alice 0 of 5 1 1 3 0" in lines
    assert {"alice ✗ wrong values 1 of 2", "q alice ? unfinished 1 of 2", "r bob ? invalid reference 0 of 1"} < {*lines}
    for wanted in ("set/broken/definition.json, line 1", "bob/cut.json, line 1", "line 2: gone: no such file"):
        assert wanted in out
    assert "none of the problems: alice/typo.py." in out and "without a solution: unsolved." in out
    assert "[7/7] bob on r" in err and len(jobs_in_file()) == 7
    assert any(line.startswith("p bob ✓ right 2 of 2 ⚠ ") for line in lines)  # one sample is too few
    page = Path("board.html").read_text()
    assert "&lt;b&gt;" in page and "ValueError: <b>" not in page and "say little about a GPU" in page

    before = OUT.read_bytes()
    assert main(["bench", "set/p", "--solution", "bob/p.py", "-o", "traces.jsonl"]) == 2 and OUT.read_bytes() == before


def test_a_name_that_is_not_utf8_is_one_fault(capfd):
    problem("add")
    odd = os.fsdecode(b"\xff")
    write(dict.fromkeys(("mine/add.py", f"mine/add/{odd}.py", f"mine/{odd}/add.py", f"mine/{odd}.py"), RIGHT))
    assert main(["bench", "set", "--solution", "mine", "--check-only", "--html", "board.html"]) == 1
    assert capfd.readouterr().out.count("this name is not UTF-8") == 2
    assert "\\xff" in Path("board.html").read_text()
    assert main(["bench", "set/add", "--solution", f"mine/{odd}.py"]) == 2


def test_a_job_can_be_run_alone_with_the_modules_beside_its_problem(capfd):
    problem("add", reference="import beside\ndef run(x, y): return beside.add(x, y)")
    write({"set/add/beside.py": "def add(x, y): return x + y", "mine/add.py": RIGHT, "yours/add.py": f"# 2\n{RIGHT}"})
    both = ["--solution", "mine/add.py", "--solution", "yours/add.py"]
    assert main(["bench", "set/add", *both, "--check-only", "--json"]) == 0
    assert [json.loads(line)["solution"] for line in capfd.readouterr().out.splitlines()] == both[1::2]
    results = kl.bench(kl.load_kernel("mine/add.py", kl.load_problem("set/add")), check_only=True)
    assert [module.path for module in results._recipe.modules] == ["beside.py"]


def test_solutions_do_not_share_a_process(device):
    problem("p")
    spoils = "import torch\ntorch.spoiled = True\n" + RIGHT
    write({"mine/p/a.py": spoils, "mine/p/b.py": "import torch\nassert not hasattr(torch, 'spoiled')\n" + RIGHT})
    assert run(device=device).passed


def test_flashinfers_layout_ranks_an_authors_best_solution():
    for name in "pq":
        line = {"definition": name, "workload": ONE[0], "solution": None}
        write({f"set/definitions/op/{name}.json": definition_data(name=name), f"set/workloads/op/{name}.jsonl": line})
    slow = "import time\ndef run(x, y):\n    time.sleep(0.05)\n    return x + y"
    write(
        {
            "set/solutions/a/1.json": solution("a_slow", "p", slow, author="ann"),
            "set/solutions/a/2.json": solution("quick", "p", author="ann"),
            "set/solutions/b.json": solution("other", "q", slow, author="al"),
        }
    )
    board = run(solutions="set", samples=3)
    speedups = {record["solution"]: record["speedup"] for record in board.records()}
    ann, al = board._authors()
    assert board.passed and (ann.name, al.name) == ("ann", "al") and ann.speedup == pytest.approx(1)
    (trace,) = board.results("q").traces
    assert speedups["other"] == pytest.approx(trace.evaluation.performance.speedup_factor)


def test_kernelbench_files_are_read_only_if_they_have_a_solution():
    new = KERNELBENCH.replace("class Model", "class ModelNew")
    write({"set/level1/19_ReLU.py": KERNELBENCH, "set/level1/2_Other.py": KERNELBENCH + "open('read', 'w')"})
    write({"set/setup.py": "", "mine/level_1_problem_19_sample_0_kernel.py": new})
    board = run(check_only=True)
    assert board.passed and board.unsolved == ["2_Other"] and not Path("read").exists()
    assert jobs_in_file()[0][:2] == ("19_ReLU", "mine/sample_0") and run(check_only=True).reused == 1


def test_how_files_are_matched_to_problems():
    problem("long_name", at="L1/p")
    problem("q", at="L1/twin")
    problem("q", at="L2/copy")
    problem("r", at="L2/twin")
    cuda = "// launch: grid=1, block=32\n__global__ void add(const float* x, const float* y, float* out) {}"
    write(
        {
            "mine/long_name.py": "import util\n" + RIGHT,
            "mine/util.py": "",
            "mine/p.cu": cuda,
            "mine/q/base.py": RIGHT,
            "mine/q/fast.py": "import base\n" + RIGHT,
            "mine/q/signature.py": "def run(x): return x",
            "mine/ann/copy/kernel.py": RIGHT,
            "mine/r/solution.json": solution("packed", "r"),
            "mine/r/kernel.py": RIGHT,
            "mine/r/config.json": {"iterations": 5},
            "mine/s/again.json": solution("packed", "r", WRONG_ON_9),
            "mine/s/nowhere.json": solution("nowhere", "z"),
            "mine/twin.py": RIGHT,
            "mine/.ipynb_checkpoints/q.py": RIGHT,
        }
    )
    Path("mine/loop").symlink_to(".")
    found, unmatched, faults = matched("mine", "mine/q/base.py")
    assert [name for of, name in found if of == "q"] == ["mine/ann/kernel", "mine/base", "mine/fast"]
    assert [pair for pair in found if pair[0] != "q"] == [
        ("long_name", "mine"),
        ("long_name", "mine.cu"),
        ("r", "packed"),
    ]
    assert unmatched == ["mine/s/nowhere.json"]
    assert [fault.partition(":")[0] for fault in faults] == ["mine/twin.py", "mine/q/signature.py", "mine/s/again.json"]


def test_solutions_beside_their_problems_and_problems_of_one_name():
    problem("p", at="a")
    problem("p", TWO, at="b")
    write({"set/a/reference.py": RIGHT, "set/a/s.json": solution("s", "misnamed"), "set/a/own.py": RIGHT})
    write({"set/b/own.py": RIGHT, "set/b/t.json": solution("t", "p")})
    found, unmatched, (fault,) = matched("set")
    assert (found, unmatched) == ([("p", "s"), ("p", "set/own")], []) and "set/b: another problem is called p" in fault


def test_with_one_problem_the_files_need_not_name_it():
    write_problem(Path("set"))
    write({"mine/one.py": RIGHT, "mine/two.py": RIGHT})
    assert [name for _, name in matched("mine")[0]] == ["mine/one", "mine/two"]


TRACE = json.dumps(
    {
        "definition": "p",
        "workload": ONE[0],
        "evaluation": {"status": "TIMEOUT", "environment": {"hardware": "H100"}, "timestamp": "then"},
    }
).encode()


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        *((TRACE + b"\n" + TRACE[:cut], TRACE + b"\n") for cut in (0, 1, 16, 40, -1)),
        (TRACE[:30], b""),
        (TRACE + b"\n\0\0\0", TRACE + b"\n"),
        (TRACE, TRACE + b"\n"),
        (b"\xef\xbb\xbf" + TRACE + b"\r\n\r\n",) * 2,
    ],
)
def test_the_end_of_a_file_is_made_ready_for_more(content, kept):
    OUT.write_bytes(content)
    file = TraceFile(OUT)
    for _ in range(2):
        assert len(list(file.read())) == kept.count(b"TIMEOUT") and OUT.read_bytes() == kept
    file.close()


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b'{"definition": "p", "name": "a solution"}',
        json.dumps({"definition": "p", "workload": ONE[0]}).encode() + b"\n",
        TRACE[:40] + b"\n" + TRACE[:40],
        TRACE + TRACE,
        TRACE.decode().encode("utf-16"),
    ],
)
def test_a_file_of_something_else_is_left_as_it_is(content):
    OUT.write_bytes(content)
    file = TraceFile(OUT)
    with pytest.raises(BadInput, match=r"(?s)something other than traces.*line 1"):
        list(file.read())
    file.close()
    assert OUT.read_bytes() == content


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("mine --solution mine", "holds no problem"),
        ("set --solution set", "holds no solution"),
        ("set --solution mine --solution gone", "gone: no such folder"),
        ("set --solution mine N=4", "takes no axis values"),
        ("set --solution mine --baseline mine/p.py", "baseline of a dataset"),
        ("set --solution mine --baseline compile --check-only", "takes no baseline"),
        ("set --solution mine --tune BLOCK=1,2", "a dataset cannot be tuned"),
        ("set --solution mine --timeout 0", "timeout must be"),
        ("set --solution mine --device cuda:99", "no device cuda:99"),
        ("set --solution mine -o mine/p.py", "something other than traces"),
        ("set --solution mine -o mine", "cannot be written"),
        ("set --solution mine --html mine/p.py", "something other than a leaderboard"),
        ("set --solution mine --html x -o x", "a file each"),
        ("set/p --solution mine/p.py --retry", "give --solution a folder"),
    ],
)
def test_bad_input_is_status_2(line, wanted, capfd):
    problem("p")
    write({"mine/p.py": RIGHT})
    assert main(["bench", *line.split()]) == 2 and wanted in capfd.readouterr().err
    assert Path("mine/p.py").read_text() == RIGHT


def test_a_gpus_sizes_are_only_sampled_on_a_cpu_unless_asked_for():
    problem("p", [*TWO, {"uuid": "c", "axes": {"N": 10}, "gpu_sized": True}])
    write({"mine/p.py": RIGHT})
    board = run(check_only=True)
    assert "Only sampled on a CPU: 1 GPU-sized workload" in repr(board) and board.results().passed and board.done == 2
    board = run(check_only=True, all_workloads=True)
    assert (board.passed, board.reused, board.done, len(jobs_in_file())) == (True, 1, 3, 3)


WIDE = [*TWO, {"uuid": "wide", "axes": {"N": 5 << 30}, "gpu_sized": True}]


def test_offsets_that_wrap_at_full_size_fail_a_solution_in_this_run_and_when_it_is_resumed():
    problem("p", WIDE)
    write({"mine/p/narrow.cu": cuda_add("int"), "mine/p/wide.cu": cuda_add("size_t")})
    for options, reused in ({}, 0), ({}, 5), ({"retry": True}, 3):
        board = run(check_only=True, **options)
        assert [(row["verdict"], row["passed"], row["workloads"]) for row in board.records()] == [
            ("failed", 2, 3),
            ("right", 2, 2),
        ]
        assert (board.planned, board.done, board.reused, len(jobs_in_file())) == (5, 5, reused, 5)
        assert "N=5368709120: Out-of-bounds" in repr(board)
        for results in board.results(), kl.Results.load(OUT):
            assert [trace.workload.uuid for trace in results.traces if not trace.passed] == ["wide"]
            assert not results.interrupted
    write({"mine/p/narrow.cu": cuda_add("long")})
    assert run(check_only=True).passed and kl.Results.load(OUT).passed and len(jobs_in_file()) == 4


def test_a_run_that_is_killed_after_a_failed_sample_does_its_job_again():
    problem("p", WIDE)
    write({"mine/p.cu": cuda_add("int")})
    run(check_only=True)
    OUT.write_text("".join(OUT.read_text().splitlines(keepends=True)[:-1]))
    assert kl.Results.load(OUT).interrupted
    board = run(check_only=True)
    assert (board.passed, board.reused) == (False, 1) and [job[2] for job in jobs_in_file()] == ["a", "b", "wide"]


def test_solutions_are_ranked_at_full_size_unless_one_has_no_estimate_there():
    def estimates():
        board = run()
        return [round(row["estimate_speedup"], 1) for row in board.records()], repr(board)

    problem("p", WIDE)
    write({"mine/p/plain.cu": cuda_add("size_t"), "mine/p/tiny.cu": cuda_add("size_t", block=8)})
    (plain, tiny), page = estimates()
    assert plain > 4 * tiny and "CPU speed-up" not in page.partition("\nproblem ")[0]
    write({"mine/p/unknown.py": "def run(x, y): return x + y if len(x) < 10 else x"})
    (plain, tiny, _), _ = estimates()
    assert plain < 2 * tiny


def test_a_check_for_another_target_is_another_job():
    problem("p")
    write({"mine/p.py": RIGHT})
    assert [run(check_only=True, target=target).reused for target in ("h100", "h100", "t4")] == [0, 1, 0]


def test_a_job_runs_from_its_json_alone():
    data = {"definition": definition_data(), "solutions": [solution("s", "add")], "workload": ONE[0]}
    job = Job(**data, settings=Settings(seed=3, rules="sol", budget=0, check_only=True))
    with closing(LocalRunner()) as runner:
        ((same, trace),) = runner.run([Job.model_validate_json(job.to_json())])
    assert same == job and trace.passed and trace.evaluation.seed == 3


def test_check_only_in_a_notebook(shell):
    shell('%%definition add N=8\ndef run(x: "float32[N]", y: "float32[N]") -> "float32[N]": return x + y')
    shell("%%kernel k\n" + RIGHT)
    shell("results = %bench k --check-only\nassert results.passed; results.save('traces.jsonl')")
    results = kl.Results.load(OUT)
    assert results.traces[0].evaluation.check_only and results.traces[0].evaluation.performance is None
    assert all("and was not timed" in page for page in (repr(results), results._repr_html_()))


def test_check_only_tells_which_combinations_are_right():
    write({"k.py": "B = 1\ndef run(x, y): return x + y * (B < 3)"})
    kernel = kl.load_kernel("k.py", kl.load_problem("vector_add"))
    results = kl.bench(kernel, axes="N=8", tune="B=1,2,3", check_only=True)
    assert all("right with 2 of 3 combinations, and was not" in page for page in (repr(results), results._repr_html_()))
    with pytest.raises(BadInput, match="Nothing was timed"):
        results.best()
