import pytest
from support import kernel, problem
from views.made_up import HOSTILE, Page

import kernellab as kl
from kernellab.run.intervals import NOISE_NOTE
from kernellab.views.blocks import duration, render_text
from kernellab.views.grid import Grid
from kernellab.views.overview import run_verdict


def trace(solution="fast", size=8, status="PASSED", device="cpu", speedup=2.0, **fields):
    if status == "PASSED":
        fields["performance"] = {"latency_ms": 0.25, "reference_latency_ms": 0.25 * speedup, "speedup_factor": speedup}
        fields["performance"] |= {"samples_ms": [0.25] * 9, "speedup_interval": (speedup * 0.98, speedup * 1.03)}
        fields["performance"]["is_tie"] = speedup == 1
        fields["correctness"] = {"max_absolute_error": 1.5e-7}
    environment = {"hardware": "Some chip", "device": device}
    evaluation = {"status": status, "environment": environment, "timestamp": "", "seed": 7, **fields}
    return kl.Trace(definition="add", solution=solution, workload={"axes": {"N": size}}, evaluation=evaluation)


def test_the_text_of_a_result():
    failure = trace("bad", status="INCORRECT_SHAPE", message="Too short.", log="Too short.\nhello")
    assert repr(kl.Results([trace(), trace(size=1000, speedup=8), failure])) == (
        "✓ fast is right on 2 of 2 workloads, and is 4.00× faster than the reference on the CPU (geometric mean).\n"
        "✗ bad failed on 1 of 1 workload.\n"
        "\n"
        "   kernel     verdict        CPU time     speed-up  mean of all  speed\n"
        "-  ---------  -------------  --------  -----------  -----------  -------------\n"
        "1  fast       ✓ right          250 µs  8.00× ±3.0%        4.00×  ████████████\n"
        "2  reference  baseline        2.00 ms                            ██\n"
        "   bad        ✗ wrong shape\n"
        "\n"
        "Ranked on N=1000. The mean is the geometric one of the speed-ups on 2 workloads.\n"
        "\n"
        "workload  kernel  verdict          max error  CPU time  samples  reference CPU time  speed-up over reference\n"
        "--------  ------  ---------------  ---------  --------  -------  ------------------  -----------------------\n"
        "N=8       fast    PASSED             1.5e-07    250 µs        9              500 µs              2.00× ±3.0%\n"
        "N=1000    fast    PASSED             1.5e-07    250 µs        9             2.00 ms              8.00× ±3.0%\n"
        "N=8       bad     INCORRECT_SHAPE\n"
        "\n"
        "bad on N=8: INCORRECT_SHAPE\n"
        "    Too short.\n"
        "\n"
        "bad printed, on N=8\n"
        "    hello\n"
        "\n"
        "Some chip. Times are medians with 95% confidence intervals. CPU times say little about a GPU. Seed 7."
    )


def test_a_disturbance_is_said_once_and_many_stand_under_one_heading():
    once = repr(kl.Results([trace(size=size, notes=[NOISE_NOTE]) for size in (1, 2, 3)]))
    assert once.count(NOISE_NOTE) == 1 and "with care" not in once
    explained = repr(kl.Results([trace(notes=["The GPU was throttled.", NOISE_NOTE])]))
    assert "throttled" in explained and NOISE_NOTE not in explained
    many = repr(kl.Results([trace(size=1, notes=["A.", "B."]), trace(size=2, notes=["A.", "C."])]))
    assert "Read these times with care\n    A.\n    N=1: B.\n    N=2: C.\n" in many


def test_only_a_cpus_times_are_called_cpu_times():
    on_cpu, on_gpu = (Page(kl.Results([trace(device=device)])._repr_html_()).text for device in ("cpu", "cuda:0"))
    assert "CPU time" in on_cpu and "CPU" not in on_gpu and "cold L2" in on_gpu


def test_a_kernel_that_fails_anywhere_gets_no_overall_speed():
    assert "faster than" not in repr(kl.Results([trace(), trace(size=9, status="TIMEOUT")]))


def test_what_cannot_run_here_is_not_called_wrong():
    text = repr(kl.Results([trace(status="UNSUPPORTED", message="Needs a GPU.")]))
    assert "could not be checked" in text and "failed" not in text


def test_users_text_stays_text():
    results = kl.Results([trace(HOSTILE, status="RUNTIME_ERROR", message=HOSTILE, log=HOSTILE * 2)], notes=[HOSTILE])
    described = problem(f'def run(x: "float32[N]", y: "float32[N]") -> None:\n    {HOSTILE!r}', name=HOSTILE)
    for subject in (results, described, kernel("def run(x, y): ...", described, name=HOSTILE)):
        page = Page(subject._repr_html_())
        assert "img" not in page.tags and "<img src=x onerror=alert(1)> & $x$" in page.text
        assert "\x1b" not in repr(subject)


def test_a_problem_shows_what_makes_each_input():
    text = repr(kl.load_problem("cross_entropy"))
    assert "uniform in 0..V" in text and "normal" in text and "M=4096 V=32000 (GPU-sized)" in text


@pytest.mark.parametrize(
    ("milliseconds", "text"),
    [(0.00005, "50.0 ns"), (0.0012345, "1.23 µs"), (0.9996, "1.00 ms"), (123.4, "123 ms"), (2500, "2.50 s")],
)
def test_durations(milliseconds, text):
    assert duration(milliseconds) == text


@pytest.mark.parametrize(
    ("statuses", "line"),
    [
        ("PASSED PASSED", "✓ Both kernels are right. At best, a is 2.00× faster than the reference on the CPU."),
        ("PASSED TIMEOUT", "✗ b failed. a is right. It is 2.00× faster than the reference on the CPU."),
        ("TIMEOUT UNSUPPORTED", "✗ a failed. b could not be checked."),
        ("UNSUPPORTED UNSUPPORTED", "? a and b could not be checked."),
        ("TIMEOUT TIMEOUT TIMEOUT TIMEOUT", "✗ a, b and 2 more failed."),
    ],
)
def test_one_line_answers_for_all_kernels(statuses, line):
    traces = [trace(name, status=status) for name, status in zip("abcd", statuses.split(), strict=False)]
    assert render_text([run_verdict(Grid(kl.Results(traces)))]) == line


def test_a_speed_up_with_a_wide_interval_is_not_stated_firmly():
    data = trace(speedup=4).model_dump()
    data["evaluation"]["performance"] |= {"speedup_interval": (0.5, 40), "is_tie": True}
    text = Page(kl.Results([kl.Trace(**data), trace(size=9)])._repr_html_()).text
    assert "(geometric mean), though the times are very noisy" in text and "unclear, 4.00× ±100% or more" in text
    alone = repr(kl.Results([kl.Trace(**data)]))
    assert "cannot be told apart from the reference" in alone
    assert "unclear (4.00×" in alone and " tie" not in alone
