"""On one real cluster, whose workers declare no resources. The tests that kill workers come last."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file
from support import ADD, is_alive, kernel, only, problem, statuses, wait_for, write_problem

import kernellab as kl
from kernellab.cli import main
from kernellab.errors import BadInput, KernelLabError, Unsupported
from kernellab.spec import inputs as blobs
from kernellab.tools.batch import runner
from kernellab.tools.batch.cluster import Cluster
from kernellab.tools.report.bundle import Bundle

pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")
from clusters import CORES, LocalDask  # noqa: E402

RIGHT = "def run(x, y): return x + y"
QUICK = {"samples": 2, "warmup": 0, "device": "cpu"}
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="two devices take two cores")


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with LocalDask(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(started, tmp_path, monkeypatch):
    started.have(a=CORES[0], b=CORES[-1])
    monkeypatch.chdir(tmp_path)
    return started


def held(folder, for_problem=None, name="held", when="True"):
    """A kernel that leaves a file, WORKER.PID, and then waits until there is one called `go`."""
    source = f"""
        import os, pathlib, time
        def run(x, y):
            folder = pathlib.Path({str(folder)!r})
            while {when} and not (folder / "go").exists():
                (folder / f"{{os.environ['WORKER']}}.{{os.getpid()}}").touch()
                time.sleep(0.01)
            return x + y
    """
    return kernel(source, for_problem, name)


def holders(folder):
    return {int(file.suffix[1:]): file.stem for file in folder.glob("?.[0-9]*")}


@contextlib.contextmanager
def meanwhile(folder, function, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(function, *arguments, **options)
        finally:
            (folder / "go").touch()


def test_verdicts_stream_back_name_their_hardware_and_a_failure_can_be_fetched(cluster, device):
    add = problem(axes="N=8,9,4096")
    add.workloads[2] = add.workloads[2].model_copy(update={"gpu_sized": True})
    wrong = kernel("def run(x, y): return x + y * (len(x) != 9)", add, "wrong")
    crashes, counts = kernel("import os\ndef run(x, y): os.abort()", add, "crashes"), []
    options = {
        **QUICK,
        "device": device,
        "target": "h100",
        "progress": lambda so_far: counts.append(len(so_far.traces)),
    }
    results = kl.bench(wrong, crashes, on=cluster.address, **options)

    large = [] if device == "cpu" else ["PASSED", "RUNTIME_ERROR"]
    assert statuses(results) == ["PASSED", "RUNTIME_ERROR", "INCORRECT_NUMERICAL", "RUNTIME_ERROR", *large]
    assert counts == list(range(results.planned + 1)) and cluster.addresses().keys() == {"a", "b"}
    assert [forecast.axes for forecast in results.forecasts] == ([{"N": 4096}] if device == "cpu" else [])
    hardware = results.traces[0].evaluation.environment.hardware
    assert hardware.endswith(", 1 thread") if device == "cpu" else hardware == torch.cuda.get_device_name(0)
    assert hardware in " ".join(repr(results).split()) and f"{device} of {socket.gethostname()}" in results.notes[-1]
    failure = results.failure()
    assert torch.equal(failure.got["out"], failure.inputs["x"]) and len(failure.expected["out"]) == 9


def test_a_datasets_samples_are_made_on_the_cluster_with_their_stored_inputs(cluster):
    stored = {"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}}
    large = {"uuid": "large", "axes": {"N": 1000}, "inputs": stored, "gpu_sized": True}
    save_file(
        {"x": torch.ones(1000)},
        write_problem(Path("set/add"), [{"uuid": "a", "axes": {"N": 8}}, large]) / "x.safetensors",
    )
    Path("mine").mkdir()
    Path("mine/add.py").write_text("def run(x, y): return x[:8] + y")
    board = kl.bench_dataset("set", "mine", on=cluster.address, progress=lambda _: None, **QUICK)
    failed, passed = board.results().traces
    assert passed.passed and not board and failed.workload.inputs["x"].path.endswith("x.safetensors")
    assert "must match" in failed.evaluation.message
    here = kl.bench(kl.load_kernel("mine/add.py", kl.load_problem("set/add")), **QUICK)
    assert statuses(here) == ["PASSED", "RUNTIME_ERROR"] and main(["reproduce", str(kl.write_report(here))]) == 0


def test_a_sweep_comes_back_as_it_is_here(cluster):
    tuned = kernel("BY = 1\ndef run(x, y): return x + BY * y", problem(axes="N=8"))
    here, there = (kl.bench(tuned, tune="BY=1,2", seed=1, on=on, **QUICK) for on in (None, cluster.client))
    assert there.best() == {"BY": 1} and there.best_kernel().solution == here.best_kernel().solution
    for ours, theirs in zip(here.traces, there.traces, strict=True):
        assert ours.model_dump(exclude={"evaluation"}) == theirs.model_dump(exclude={"evaluation"})
        filled = [{name for name, value in trace.evaluation if value} - {"notes"} for trace in (ours, theirs)]
        assert filled[0] == filled[1]


def test_a_dashboards_address_is_refused_at_once():
    with pytest.raises(BadInput, match="not its dashboard's"):
        kl.bench(kernel(RIGHT), on="http://127.0.0.1:1")


def test_inputs_and_modules_travel_once_and_nothing_else_does(cluster, tmp_path, monkeypatch):
    (library := tmp_path / "library" / "tools").mkdir(parents=True)
    (library / "__init__.py").write_text("from .sums import plus")
    (library / "sums.py").write_text("def plus(x, y): return x + y")
    (library / "unused.py").write_text("TOKEN = 'hush'")
    tensors = {"x": torch.arange(500.0), "y": torch.ones(500), "other": torch.tensor(list(b"hush"), dtype=torch.uint8)}
    save_file(tensors, tmp_path / "real.safetensors", {"token": "hush"})
    monkeypatch.syspath_prepend(library.parent)
    monkeypatch.setenv("A_TOKEN", "hush")
    monkeypatch.setattr(blobs, "_PIECE_BYTES", 1000)
    sent, call, task = [], Cluster.call, Cluster.task
    monkeypatch.setattr(Cluster, "call", lambda self, *rest: sent.append(rest) or call(self, *rest))
    monkeypatch.setattr(Cluster, "task", lambda self, *rest: sent.append(rest) or task(self, *rest))

    source = "import tools\n" + ADD.replace("x + y", "tools.plus(x, y)")
    add = problem(source, "", inputs=tmp_path / "real.safetensors")
    knows = "import os, sys\nprint(os.getcwd(), sys.path, os.environ.get('A_TOKEN'))\n"
    knows += "def run(x, y): return torch.arange(1.0, 501.0)"
    kernels = [kernel(knows, add, name) for name in "klm"]
    results = kl.bench(*kernels, on=cluster.client, **QUICK)
    assert results.passed and results.traces[0].workload == add.workloads[0]
    assert "real.safetensors" in results.traces[0].evaluation.input_sources["x"]
    everything = repr([message[1:] for message in sent]) + "".join(trace.evaluation.log for trace in results.traces)
    assert "None" in results.traces[0].evaluation.log
    assert "hush" not in everything and str(tmp_path) not in everything
    for name, address in cluster.addresses().items():
        pieces = b"".join(
            message[-1] for message in sent if message[0].address == address and isinstance(message[-1], bytes)
        )
        if pieces:
            assert [pieces.count(save({key: tensors[key]})) for key in "xy"] == [1, 1]
            assert pieces.count(b"def plus") == 1
            assert not any(file.suffix for file in cluster.received(name))
    assert 1 <= everything.count("def plus") <= 2

    sent.clear()
    assert kl.bench(kernels[0], on=cluster.client, **QUICK).passed
    pieces = [message[-1] for message in sent if isinstance(message[-1], bytes)]
    assert all(b"def run" in piece for piece in pieces) and cluster.client.status == "running"


def test_the_magic_takes_a_variable_and_its_report_can_be_reproduced(cluster, shell, capfd):
    Path("helper.py").write_text("def plus(x, y): return x + y")
    shell.names["client"] = cluster.client
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        shell("%%definition add N=8\nimport helper\n" + ADD.replace("x + y", "helper.plus(x, y)"))
        ran = shell(f"%%kernel k\n{RIGHT}", "results = %bench k --on client --samples 2 --device cpu")
    assert shell.names["results"].passed and "Run on a Dask cluster" in ran.text
    assert "no variable of that name" in shell.error("%bench k --on clinet")
    assert "a Client or a cluster, not" in shell.error("%bench k --on k")
    shell("%report remote.html")
    (record,) = Bundle.read(Path("remote.html")).records
    assert record.traces == shell.names["results"].traces
    assert main(["reproduce", "remote.html"]) == 0


def test_the_command(cluster, tmp_path, capfd):
    write_problem(tmp_path / "add")
    Path("right.py").write_text("import os\nprint(os.environ['WORKER'])\n" + RIGHT)
    assert main(f"bench add --solution right.py --json --samples 2 --on {cluster.address}".split()) == 0
    assert json.loads(capfd.readouterr().out)["evaluation"]["log"] in ("a", "b")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("kernellab.__version__ = '0.0.1'", f"it has kernellab 0.0.1, and this is {kl.__version__}"),
        ("sys.modules['kernellab'] = None", f"it cannot import kernellab .* Install kernellab {kl.__version__} there"),
    ],
)
def test_another_kernellab_or_none_is_refused(cluster, change, complaint):
    b = cluster.addresses()["b"]
    undo = f"import sys; sys.modules['kernellab'] = sys.kept; sys.kept.__version__ = {kl.__version__!r}"
    cluster.client.run(eval, f"exec({f'import kernellab, sys; sys.kept = kernellab; {change}'!r})", workers=[b])
    try:
        with pytest.raises(BadInput, match=f"Dask worker {b}: {complaint}"):
            kl.bench(kernel(RIGHT), on=cluster.client, **QUICK)
    finally:
        cluster.client.run(eval, f"exec({undo!r})", workers=[b])


def test_a_device_that_no_worker_has_is_refused(cluster):
    with pytest.raises(BadInput, match=r"No worker of .* there is no device cuda:99"):
        kl.bench(kernel(RIGHT), on=cluster.client, device="cuda:99")


def test_an_address_that_leads_nowhere(capfd, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
    (tmp_path / "right.py").write_text(RIGHT)
    assert main(["bench", "vector_add", "--solution", str(tmp_path / "right.py"), "--on", address]) == 2
    assert f"Cannot reach {address}: Connection refused" in capfd.readouterr().err
    for word in ("", "127.0.0.1", "127.0.0.1:99999", "two words"):
        with pytest.raises(BadInput, match="is not the address of a Dask scheduler"):
            kl.bench(kernel(RIGHT), on=word)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(Unsupported, match=r"pip install 'kernellab\[cluster\]'"):
        kl.bench(kernel(RIGHT), on=address)


@pytest.mark.parametrize("greeting", [b"", b"SSH-2.0-OpenSSH\r\n"])
def test_something_else_that_listens_is_not_waited_for(greeting, monkeypatch):
    monkeypatch.setattr("kernellab.tools.batch.cluster._CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        run = pool.submit(kl.bench, kernel(RIGHT), on=f"127.0.0.1:{server.getsockname()[1]}")
        with server.accept()[0] as caller, pytest.raises(BadInput, match="No Dask scheduler answers"):
            caller.sendall(greeting)
            run.result()


def test_ranks_run_as_processes_there(cluster):
    total = problem('def run(x: "float32[N] S[0]") -> "float32[1]": return x.sum()[None]', "N=8", mesh=2)
    source = "def run(x):\n    torch.distributed.all_reduce(out := x.sum()[None])\n    return out"
    assert kl.bench(kernel(source, total), ranks="processes", on=cluster.client, **QUICK).passed


def test_an_interrupt_ends_what_runs_and_starts_no_more(cluster, tmp_path):
    def interrupt():
        wait_for(lambda: holders(tmp_path))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    results = kl.bench(held(tmp_path, problem(axes="N=1,2,3,4,5,6")), on=cluster.client, timeout=600, **QUICK)
    assert results.interrupted and not results.traces and "Stopped while running held on N=" in repr(results)
    wait_for(lambda: not any(cluster.client.run(lambda dask_worker: len(dask_worker.state.tasks)).values()))
    wait_for(lambda: not any(map(psutil.pid_exists, holders(tmp_path))))
    assert len(holders(tmp_path)) <= 2


@needs_two_cores
def test_each_device_has_one_job_whoever_sends_it(cluster, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(runner, "QUIET_SECONDS", 0.2)
    monkeypatch.setattr(runner, "say", said.append)
    first, second = held(tmp_path, problem(axes="N=1,2,3")), held(tmp_path)
    with meanwhile(tmp_path, kl.bench, first, on=cluster.client, **QUICK) as ours:
        wait_for(lambda: len(holders(tmp_path)) == 2)
        said.clear()
        with meanwhile(tmp_path, kl.bench, second, on=cluster.address, **QUICK) as theirs:
            wait_for(lambda: said)
            assert "busy with other work" in said[0] and sorted(holders(tmp_path).values()) == ["a", "b"]
    assert ours.result().passed and theirs.result().passed


def test_a_worker_killed_midway_leaves_exactly_one_trace_for_each_job(cluster, tmp_path, capfd):
    write_problem(tmp_path / "set" / "add", [{"uuid": str(size), "axes": {"N": size}} for size in range(1, 7)])
    (mine := tmp_path / "mine" / "add").mkdir(parents=True)
    (mine / "held.py").write_text(held(tmp_path, when="len(x) == 4").solution.entry_file.content)
    (mine / "right.py").write_text(RIGHT)
    command = f"bench set --solution mine -o traces.jsonl --samples 2 --device cpu --on {cluster.address}".split()
    with meanwhile(tmp_path, main, command) as run:
        wait_for(lambda: holders(tmp_path))
        ((pid, name),) = holders(tmp_path).items()
        orphan, address, before = psutil.Process(pid), cluster.addresses()[name], Path("traces.jsonl").read_text()
        cluster.kill(name)
        wait_for(lambda: len(set(holders(tmp_path).values())) == 2)
    assert run.result() == 0 and before and f"Dask worker {address} was lost" in capfd.readouterr().err
    done = [(trace.solution, trace.workload.uuid) for trace in kl.Results.load("traces.jsonl").traces]
    assert sorted(done) == [(name, size) for name in ("mine/held", "mine/right") for size in "123456"]
    wait_for(lambda: not is_alive(orphan))
    again = kl.bench_dataset("set", "mine", "traces.jsonl", samples=2, device="cpu", on=cluster.client)
    assert again.reused == 12


def test_a_job_that_keeps_losing_workers_gets_a_verdict_and_no_worker_is_an_error(
    started, tmp_path, monkeypatch, capfd
):
    name = next(iter(started.workers), "a")
    started.have(**{name: CORES[0]})
    monkeypatch.setattr(runner, "MOST_LOSSES", 1)
    monkeypatch.setattr("kernellab.tools.batch.cluster.JOIN_SECONDS", 0.3)
    so_far = []
    options = {"on": started.client, "progress": so_far.append, **QUICK}
    with meanwhile(tmp_path, kl.bench, held(tmp_path, problem(axes="N=1,2")), **options) as run:
        wait_for(lambda: holders(tmp_path))
        started.kill(name)
    with pytest.raises(KernelLabError, match="has no worker left"):
        run.result()
    assert only(so_far[-1]).status == "RUNTIME_ERROR" and "Dask workers were lost" in only(so_far[-1]).message
    with pytest.raises(KernelLabError, match=r"has no worker, after 0\.3 s\. Start one with `dask worker"):
        kl.bench(kernel(RIGHT), on=started.client)
    assert "for a worker to join" in capfd.readouterr().err


def test_a_lost_scheduler_is_one_message(started, tmp_path):
    started.have(a=CORES[0])
    write_problem(tmp_path / "add", [{"axes": {"N": 1}}])
    (tmp_path / "held.py").write_text(held(tmp_path).solution.entry_file.content)
    command = [sys.executable, "-m", "kernellab", "bench", "add", "--solution", "held.py", "--device", "cpu"]
    with subprocess.Popen([*command, "--on", started.address], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_for(lambda: holders(tmp_path))
            started.scheduler.kill()
            said = run.communicate(timeout=60)[1]
        finally:
            run.kill()
    assert run.returncode == 1 and "no longer answers" in said and "Traceback" not in said, said
