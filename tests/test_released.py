"""What users stored with a release opens whole, and the names that its manual shows are there.

The files under `released/` were written by that release. They are never edited or written again.
"""

import importlib
import inspect
import json
import operator
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, needs_triton

import kernellab as kl
from kernellab.cli import main

TRACES = ["traces.jsonl", "tuned.jsonl", "pipeline.jsonl", "sharded.jsonl", "dataset.jsonl"]
PROBLEMS = ["dataset/axpy", "exported"]
SIGNATURES = {
    "Pipeline": "stages returns",
    "Results.best": "kernel axes",
    "Results.best_kernel": "kernel axes",
    "Results.failure": "kernel axes",
    "Results.load": "path",
    "Results.records": "",
    "Results.save": "path",
    "Kernel.export": "folder",
    "Kernel.from_json": "text",
    "Problem.save": "folder",
    "ShiftingMemoryPoolAllocator": "inputs outputs total_iterations",
    "Stage": "",
    "allocate_outputs": "definition axes device",
    "asm": "kernel arch axes",
    "bench": """kernels axes tune baseline device timeout build_timeout seed all_workloads rules budget samples warmup
        cache check_only target ranks on progress""",
    "bench_dataset": "dataset solutions output baseline all_workloads retry blob_roots on progress",
    "capture": "",
    "compare": "",
    "conform": "op dtypes",
    "cost": "problem axes target",
    "cuda_stand_in": "",
    "definition": "source axes name atol rtol inputs mesh namespace",
    "gen_inputs": "definition workload device safe_tensors custom_inputs_fn seed",
    "hotspots": "fn args warmup kwargs",
    "kernel": "source problem name language namespace",
    "load_kernel": "path problem",
    "load_problem": "path_or_name blob_roots",
    "load_safetensors": "definition workload blob_roots",
    "normalize_outputs": "out device output_names output_dtypes",
    "read_pyprof": "",
    "redistribute_replica_to_shard": "x num_workers axis rank",
    "substitute": "",
    "time_call": "function args kwargs",
    "write_report": "source output execute",
}
CLASSES = {"Definition", "Kernel", "KernelLabError", "Problem", "Results", "Solution", "Trace", "Workload"}
BENCH_OPTIONS = """--baseline --tune --device --on --timeout --build-timeout --seed --all --rules --check-only --budget
    --samples --warmup --cache --ranks --target"""


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "released" / "format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def lines_of(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def holds(whole, part):
    """Whether `whole` has all that `part` has. A later version may add keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def data_of(report):
    return json.loads(Path(report).read_text().partition('id="kernellab-report">')[2].partition("</script>")[0])


def test_every_released_file_has_a_test(released):
    of_problems = {f"{folder}/{name}" for folder in PROBLEMS for name in ("definition.json", "workload.jsonl")}
    others = {"exported/solution.json", "solutions/axpy.py", "saved.ipynb", "report.html"}
    assert {path.as_posix() for path in Path().rglob("*.*")} == {*TRACES, *of_problems, *others}


@pytest.mark.parametrize("name", TRACES)
def test_traces_load_show_and_save_whole(released, name):
    results = kl.Results.load(name)
    assert results.passed == (name != "traces.jsonl") and "✓" in repr(results)
    assert [row["kernel"] for row in results.records()] == [line["solution"] for line in lines_of(name)]
    results.save("again.jsonl")
    assert holds(lines_of("again.jsonl"), lines_of(name))


@pytest.mark.parametrize("folder", PROBLEMS)
def test_problems_load_and_save_whole(released, folder):
    kl.load_problem(folder).save("again")
    assert holds(lines_of("again/workload.jsonl"), lines_of(f"{folder}/workload.jsonl"))
    assert holds(*(json.loads(Path(each, "definition.json").read_text()) for each in ("again", folder)))


@needs_triton
def test_an_export_with_a_kernel_inside_it_runs(released):
    kernel = kl.load_kernel("exported/solution.json", kl.load_problem("exported"))
    assert kl.bench(kernel, device="cpu", check_only=True).passed
    assert kernel(torch.ones(3), torch.ones(3)).tolist() == [3, 3, 3]


def test_a_dataset_knows_its_jobs_by_their_stamps(released):
    board = kl.bench_dataset("dataset", "solutions", "now.jsonl", device="cpu", samples=6)
    stamps = [[line["job"] for line in lines_of(name)] for name in ("now.jsonl", "dataset.jsonl")]
    assert board.passed and holds(*stamps)


def test_a_saved_notebook_gives_a_report_of_all_its_results(released):
    pytest.importorskip("nbconvert")
    report = kl.write_report("saved.ipynb", execute=False)
    records = data_of(report)["records"]
    assert holds(records, data_of("report.html")["records"]) and len(records) == 4


@needs_triton
def test_a_report_reproduces(released, capsys):
    assert main(["reproduce", "report.html"]) == 0
    assert "12 verdicts compared, and none changed" in capsys.readouterr().out


def test_the_public_names_and_their_arguments():
    assert set(kl.__all__) == CLASSES | {name.partition(".")[0] for name in SIGNATURES}
    assert all(isinstance(getattr(kl, name), type) for name in CLASSES)
    for name, wanted in SIGNATURES.items():
        assert set(wanted.split()) <= set(inspect.signature(operator.attrgetter(name)(kl)).parameters), name
    assert callable(importlib.import_module("kernellab.analysis.cost").operator_cost)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("bench", f"{BENCH_OPTIONS} --solution --json --output --blobs --html --retry"),
        ("report", "--output --no-execute"),
        ("reproduce", "--device --all --blobs"),
        ("lab", "--folder"),
        ("doctor", "--help"),
    ],
)
def test_the_commands_and_their_options(command, options, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(options.split()) <= set(capsys.readouterr().out.split())


def test_the_magics_and_their_options(shell):
    magics = shell.ipython.magics_manager.magics
    for kind, name, options in [
        ("line", "bench", BENCH_OPTIONS),
        ("line", "definition", ""),
        ("cell", "definition", "--atol --rtol --inputs --mesh"),
        ("cell", "kernel", "--for --lang"),
        ("line", "asm", "--arch --config --block --shared --timeout --build-timeout"),
        ("cell", "hotspots", "--warmup"),
        ("line", "conform", "--op --dtype"),
        ("line", "report", ""),
    ]:
        assert set(options.split()) <= set(magics[kind][name].__doc__.split()), name
