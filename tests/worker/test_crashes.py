"""The notebook survives whatever a kernel does."""

import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from support import ADD, ROOT, TRITON_ADD, is_alive, kernel, needs_triton, only, problem, statuses, wait_for

import kernellab as kl
from kernellab.errors import BadInput
from kernellab.worker import LOG_LIMIT

THREE = "N=1,2,3"


def on_second_workload(statement):
    source = f"""
    import ctypes, os, signal, sys, time
    def run(x, y):
        if len(x) == 2:
            {statement}
        return x + y
    """
    return kernel(source, problem(axes=THREE))


@pytest.mark.parametrize(
    ("statement", "status", "wanted"),
    [
        ("ctypes.string_at(0)", "RUNTIME_ERROR", ["crashed: Segmentation fault", "line 4"]),
        ("os.abort()", "RUNTIME_ERROR", ["crashed: Abort", "line 4"]),
        ("sys.exit(3)", "RUNTIME_ERROR", ["exit(3)", "line 4"]),
        ("os._exit(0)", "RUNTIME_ERROR", ["exit status 0"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", "RUNTIME_ERROR", ["was killed"]),
        ("raise KeyboardInterrupt", "RUNTIME_ERROR", ["KeyboardInterrupt"]),
        ("1 / 0", "RUNTIME_ERROR", ["ZeroDivisionError", "line 4"]),
        ("input()", "RUNTIME_ERROR", ["EOFError"]),
        ("x.new_ones(2**45)", "RUNTIME_ERROR", ["Out of memory", "line 4"]),
        ("bytearray(2**62)", "RUNTIME_ERROR", ["Out of memory", "line 4"]),
        ("while True: pass", "TIMEOUT", ["still running after 2 s", "--timeout", "line 4"]),
        ("ctypes.PyDLL(None).sleep(1000)", "TIMEOUT", ["line 4"]),
    ],
)
def test_harm_is_a_verdict_and_the_next_workload_still_runs(device, statement, status, wanted):
    results = kl.bench(on_second_workload(statement), device=device, timeout=2 if status == "TIMEOUT" else 60)
    assert statuses(results) == ["PASSED", status, "PASSED"]
    failure = results.traces[1].evaluation
    assert all(part in failure.log for part in wanted), failure.log
    assert failure.performance is None and str(ROOT / "kernellab") not in failure.log


@needs_triton
def test_a_triton_kernel_that_never_ends_times_out(device):
    source = TRITON_ADD.replace("    i = tl", "    while tl.load(x, volatile=True) < 1e9:\n        n += 0\n    i = tl")
    assert statuses(kl.bench(kernel(source), device=device, timeout=1)) == ["TIMEOUT"]


def test_building_has_a_limit_of_its_own():
    slow = kernel("import time\ntime.sleep(2)\ndef run(x, y): return x + y", problem(axes=THREE))
    assert kl.bench(slow, timeout=1).passed
    results = kl.bench(slow, build_timeout=0.5)
    assert statuses(results) == ["TIMEOUT"] * 3
    assert "still loading" in results.traces[0].evaluation.log and "--build-timeout" in results.traces[0].evaluation.log


@needs_triton
def test_compiling_inside_the_first_call_counts_as_building(device):
    slow = "@triton.constexpr_function\ndef slow():\n    import time\n    time.sleep(2)\n    return 0\n"
    results = kl.bench(kernel(slow + TRITON_ADD.replace("(0, BLOCK)", "(slow(), BLOCK)")), timeout=1, device=device)
    assert results.passed, results


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("return x + z", "NameError"),
        ("import os; os.abort()", "The reference crashed"),
        ("while True: pass", "The reference was still running"),
        ("return x.double()", "the definition says float32[100]"),
        ("return x * torch.nan", "all NaN"),
    ],
)
def test_a_faulty_reference_is_not_blamed_on_the_kernel(body, wanted):
    faulty = problem(f'def run(x: "float32[N]", y: "float32[N]") -> "float32[N]":\n    {body}')
    result = only(kl.bench(kernel("def run(x, y): return x + y", faulty), timeout=1))
    assert result.status == "INVALID_REFERENCE" and wanted in result.log


def test_an_interrupt_keeps_the_results_so_far_and_ends_the_kernel(tmp_path):
    pid_file = tmp_path / "pid"
    hanging = on_second_workload(f"open({str(pid_file)!r}, 'w').write(str(os.getpid())); time.sleep(1000)")

    def interrupt():
        wait_for(lambda: pid_file.exists() and pid_file.read_text())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    results = kl.bench(hanging, timeout=1000)
    assert results.interrupted and not results.passed and statuses(results) == ["PASSED"]
    assert "Interrupted after 1 of 3" in repr(results)
    wait_for(lambda: not os.path.exists(f"/proc/{pid_file.read_text()}"))
    assert kl.bench(hanging, axes="N=5").passed


def test_an_interrupt_does_not_blame_the_kernel_for_a_reference_that_hangs(tmp_path):
    source = ADD.replace("return", f"while not x.is_meta: open({str(tmp_path / 'hanging')!r}, 'w').close()\n    return")

    def interrupt():
        wait_for((tmp_path / "hanging").exists)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    results = kl.bench(kernel("def run(x, y): return x + y", problem(source)), timeout=1000)
    assert "Interrupted after 0 of 1. Stopped while running the reference for k on N=100." in repr(results)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_no_process_outlives_its_owner(tmp_path, ending):
    psutil = pytest.importorskip("psutil")
    started = tmp_path / "started"
    source = f"""
import subprocess
def run(x, y):
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    open({str(started)!r}, "w").close()
    while True: pass
"""
    program = f"import kernellab as kl; kl.bench(kl.kernel({source!r}, kl.load_problem('vector_add')))"
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as owner:
        wait_for(started.exists, 120)
        descendants = psutil.Process(owner.pid).children(recursive=True)
        assert "sleep" in [process.name() for process in descendants]
        owner.send_signal(ending)
    wait_for(lambda: not any(is_alive(process) for process in descendants), 20)


def test_what_is_printed_lands_in_the_log_even_before_a_crash(capfd):
    printing = (
        "print('from Python'); print('an error', file=sys.stderr); ctypes.CDLL(None).printf(b'from C'); os.abort()"
    )
    logs = [trace.evaluation.log for trace in kl.bench(on_second_workload(printing)).traces]
    assert logs[1].endswith("from Python\nan error\nfrom C") and logs[0] == logs[2] == ""
    assert capfd.readouterr() == ("", "")


def test_a_line_that_every_call_prints_is_kept_once():
    log = only(kl.bench(kernel("def run(x, y):\n    print('hello')\n    return x + y"))).log
    assert log.count("hello") == 1 and "later calls repeated" in log


def test_a_flood_is_capped_and_keeps_its_start_and_end():
    flood = on_second_workload("print('first', *range(500_000), 'last', sep='\\n'); 1 / 0")
    log = kl.bench(flood).traces[1].evaluation.log
    assert (
        len(log) < LOG_LIMIT + 500 and "first\n0\n" in log and log.endswith("499999\nlast") and "bytes left out" in log
    )


def test_every_call_gets_new_addresses_and_zeroed_outputs(device):
    source = """
    seen = set()
    def run(x, y, out):
        assert not out.any()
        assert not seen & {x.data_ptr(), y.data_ptr(), out.data_ptr()}
        seen.update([x.data_ptr(), y.data_ptr(), out.data_ptr()])
        out += x + y
    """
    result = only(kl.bench(kernel(source), device=device))
    assert result.status == "PASSED" and len(result.performance.samples_ms) >= 5


def test_a_job_carries_the_current_folder_path_and_environment(tmp_path, monkeypatch):
    assert kl.bench(kernel("def run(x, y): return x + y")).passed  # so that a worker is waiting already
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "late_module.py").write_text("ONE = 1")
    (tmp_path / "one.txt").write_text("1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.setenv("LATE_ONE", "1")
    source = """
    import os, late_module
    ONE = late_module.ONE * int(os.environ["LATE_ONE"]) * int(open("one.txt").read())
    def run(x, y): return x + ONE * y
    """
    assert kl.bench(kernel(source)).passed


def test_what_one_run_did_to_its_worker_does_not_reach_the_next():
    assert kl.bench(kernel("torch.left_behind = 1\ndef run(x, y): return x + y")).passed
    assert kl.bench(kernel("assert not hasattr(torch, 'left_behind')\ndef run(x, y): return x + y")).passed
    assert not hasattr(torch, "left_behind")


def test_a_workload_too_large_for_memory_is_refused_before_anything_is_made(device):
    add = kernel("def run(x, y): return x + y")
    with pytest.raises(BadInput, match=r"add N=10000000000000: too large for memory. Its tensors are 120 TB"):
        kl.bench(add, axes="N=10**13", device=device)
    assert statuses(kl.bench(add, axes="N=10**13,4", device=device)) == ["UNSUPPORTED", "PASSED"]


def test_a_sample_that_outgrows_the_address_space_is_no_fault_of_the_kernel():
    wasteful = kernel("def run(x, y): return x.repeat(10**6)[: len(x)] + y")
    assert statuses(kl.bench(wasteful, axes="N=10**12,4", device="cpu")) == ["UNSUPPORTED", "PASSED"]


@needs_triton
def test_without_a_compiler_it_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    result = only(kl.bench(kernel(TRITON_ADD.replace("128", "8")), device="cpu"))
    assert result.status == "UNSUPPORTED" and "apt install gcc" in result.log


def test_the_worker_runs_the_callers_kernellab_and_not_another_on_the_path(tmp_path):
    (tmp_path / "kernellab").mkdir()
    (tmp_path / "kernellab" / "__init__.py").write_text("raise SystemExit('another version')")
    program = "from support import kernel, kl; print(kl.bench(kernel('def run(x, y): return x + y')).passed)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests", tmp_path]))}
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
