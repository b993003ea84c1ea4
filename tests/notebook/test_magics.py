import re

import pytest
from support import ADD, CASES, CUDA_ADD, TRITON_ADD, needs_triton

from kernellab.views.options import split_words

DEFINE = "%%definition add N=5,300" + ADD
RIGHT = "%%kernel right\ndef run(x, y): return x + y"
WRONG = "%%kernel wrong\ndef run(x, y): return x - y"


def benched(shell, line=""):
    shell(f"results = %bench {line}")
    return [(trace.solution, *trace.workload.axes.values(), trace.passed) for trace in shell.names["results"].traces]


def test_without_a_name_every_kernel_of_the_latest_problem_runs(shell):
    shell("%definition vector_add", RIGHT.replace("right", "elsewhere"), DEFINE, RIGHT, WRONG)
    assert benched(shell) == [("right", 5, True), ("wrong", 5, False), ("right", 300, True), ("wrong", 300, False)]
    assert benched(shell, "elsewhere N=2**3  # a comment") == [("elsewhere", 8, True)]


def test_running_a_cell_again_replaces_the_kernel(shell):
    shell(DEFINE, WRONG, WRONG.replace("x - y", "y + x"))
    assert benched(shell, "N=4") == [("wrong", 4, True)]


def test_a_cell_that_no_longer_builds_does_not_leave_its_old_kernel_behind(shell):
    shell(DEFINE, RIGHT)
    assert "kernel right, line 2" in shell.error(RIGHT.replace("x + y", "x +"))
    assert "did not build" in shell.error("%bench right") and "right" not in shell.names


def test_a_cell_that_did_not_build_is_mentioned_only_for_its_own_problem(shell):
    shell(DEFINE)
    shell.error(WRONG.replace("x - y", "x -"))
    assert "The cell of wrong did not build" in shell.error("%bench")
    assert "wrong is left out" in shell(RIGHT, "%bench N=1").printed
    assert "wrong" not in shell("%definition vector_add", RIGHT, "%bench N=1").printed


def test_a_changed_definition_judges_the_kernels_written_before(shell):
    shell(DEFINE, RIGHT, WRONG, DEFINE.replace("x + y", "x - y"))
    assert benched(shell, "N=4") == [("right", 4, False), ("wrong", 4, True)]


def test_top_level_code_that_crashes_does_so_away_from_the_notebook(shell):
    shell(DEFINE)
    message = shell.error("%%kernel k\nimport os\nos.abort()\ndef run(x, y): ...")
    assert "crashed" in message and "kernel k, line 3" in message


def test_a_problem_loads_from_a_folder_with_a_space_in_its_name(shell, tmp_path):
    (tmp_path / "my problem").symlink_to(CASES / "add")
    shell('%definition "my problem"', RIGHT)
    assert all(passed for *_, passed in benched(shell))


def test_the_list_has_built_in_problems_and_the_notebooks_own(shell):
    names = [line.split()[0] for line in shell(DEFINE, "%definition").text.splitlines() if line]
    assert {"add", "vector_add", "attention"} <= set(names)


def test_a_stated_tolerance_is_used(shell):
    nearly = RIGHT.replace("x + y", "x + y + 0.05")
    shell(DEFINE, nearly)
    assert benched(shell, "N=9") == [("right", 9, False)]
    shell(DEFINE.replace("N=5,300", "N=9 --atol 0.1"))
    assert benched(shell) == [("right", 9, True)]


def test_a_kernel_of_the_notebook_as_the_baseline(shell):
    ran = shell(DEFINE, RIGHT, RIGHT.replace("right", "other"), "%bench right --baseline other N=4")
    assert "too close to call against other" in ran.text


@pytest.mark.parametrize("call", ["f(x, 2)", "f(batch['x'], by=2)", "f(holder.x, 2) if x.ndim >= 1 else None"])
def test_a_call_is_timed_on_fresh_copies(shell, call):
    shell("""
    import torch, types
    x = torch.ones(4); batch = {"x": x}; holder = types.SimpleNamespace(x=x); seen = []
    def f(t, by): seen.append(t.data_ptr()); t.mul_(by)
    """)
    ran = shell(f"timing = %bench {call}")
    assert len(set(shell.names["seen"])) == len(shell.names["seen"]) > 5 and shell.names["x"].sum() == 4
    assert "on the CPU" in ran.text and "not checked" in ran.text and shell.names["timing"].latency_ms > 0


def test_a_call_sees_the_locals_of_the_function_it_is_in(shell):
    shell("def timed(size):\n    result = %bench sum(range(size))\n    return result\ntiming = timed(10)")
    assert shell.names["timing"].samples_ms


@needs_triton
def test_a_plain_triton_cell_runs_on_cpu_tensors(shell):
    if shell.ipython.ev("__import__('torch').cuda.is_available()"):
        pytest.skip("with a GPU, plain cells run there")
    shell("import torch, triton, triton.language as tl\n" + TRITON_ADD, "x, out = torch.ones(2, 9); run(x, x, out)")
    assert shell.names["out"].tolist() == [2] * 9
    assert "Out-of-bounds store of out[3]" in shell.error("run(x, x, out[:3])")


@pytest.mark.parametrize(
    ("cell", "wanted"),
    [
        ("%bench rihgt", "Did you mean right?"),
        ("%bench right --timout 3", "Did you mean --timeout?"),
        ("%bench right --timeout soon", "invalid float value"),
        ("%bench right M=3", "the axis M is unknown"),
        ("%bench right N=", "N has no values"),
        ("%bench right N=10,000", "is ambiguous"),
        ("%asm right --block 1,024", "is ambiguous"),
        ("%%definition p N=3 --mesh 1,000" + ADD, "is ambiguous"),
        ("%bench right N=abc", "N=abc"),
        ("%bench right --baseline nothing", "no kernel nothing"),
        ("%bench len", "no kernel len"),
        ("%bench len([1]) N=3", "takes no options"),
        ("%bench len([1]", "cannot read"),
        ("%bench nothing(1)", "'nothing' is not defined"),
        ("%bench right(1, 2)", "x must be float32[N]"),
        ("%%kernel\ndef run(x, y): ...", "give one name"),
        ("%%kernel 2fast\ndef run(x, y): ...", "must be a Python name"),
        ("%%kernel torch\ndef run(x, y): ...", "would hide the module"),
        ("%%kernel k --for sofmax\ndef run(x): ...", "Did you mean softmax?"),
        ("%%kernel k --lang rust\ndef run(x, y): ...", "unknown language"),
        ("%%kernel k\ndef run(x): ...", "kernel k, line 2"),
        ("%%definition p" + ADD, "no values for N"),
        ("%%definition p N=3 M=4" + ADD, "the axis M is unknown"),
        ("%%definition p N=3" + ADD.replace("float32", "flaot32"), "Did you mean float32?"),
        ("%%definition p N=3\ndef run(x): ...", "line 2"),
        ("%%definition p N=3 --inputs nothing.safetensors" + ADD, "no such file"),
        ("%definition no/such/folder", "no/such/folder"),
    ],
)
def test_bad_input_gets_one_message_and_no_traceback_through_our_frames(shell, cell, wanted):
    shell(DEFINE, RIGHT)
    message = shell.error(cell)
    assert wanted in message and "kernellab/" not in message.replace("/sources/", "")


@pytest.mark.parametrize("line", ["%bench k", "r = %bench k  # it's", "%%time"])
@pytest.mark.parametrize(
    "cell",
    ["%%kernel k\ndef run(x, y): return x + y", f"%%kernel k\n{CUDA_ADD}", f"%%definition p N=3{ADD}"],
    ids=["python", "cuda", "reference"],
)
def test_a_magic_inside_a_cell_is_told_to_take_its_own(shell, cell, line):
    shell(DEFINE)
    first, *rest = cell.strip().split("\n")
    for lines in ([first, *rest, line], [first, line, *rest]):
        message = shell.error("\n".join(lines))
        assert "in a cell of its own" in message and f"line {lines.index(line) + 1}\n    {line}" in message


def test_a_line_that_goes_on_with_a_remainder_is_no_magic(shell):
    shell(DEFINE, "%%kernel a\ndef run(x, y): return (x\n%y)")
    shell("%%kernel b\n" + CUDA_ADD.replace("x[i]", "x[i\n%N] /* ;\n%bench */"))
    assert {"a", "b"} <= shell.names.keys()


def test_magics_before_any_problem_say_what_to_do(shell):
    assert "%%definition" in shell.error("%bench") and "%%definition" in shell.error(RIGHT)


@pytest.mark.parametrize(("magic", "option"), [("bench", "--baseline"), ("kernel", "--for"), ("definition", "--atol")])
def test_help_has_an_example_and_the_options(shell, magic, option):
    text = (shell.ipython.find_cell_magic(magic) or shell.ipython.find_line_magic(magic)).__doc__
    assert f"    %{magic} " in text.replace("%%", "%") and option in text


@pytest.mark.parametrize(
    ("magic", "opening", "option"),
    [
        ("%bench", "Check kernels", "--baseline NAME"),
        ("%asm", "Show what", "--arch A"),
        ("%conform", "Run a kernel", "--op NAME,NAME"),
        ("%%hotspots", "Profile the cell", "--warmup N"),
    ],
)
def test_a_question_mark_shows_the_help_and_nothing_of_the_machinery(shell, magic, opening, option):
    text = re.sub(r"\x1b\[[0-9;]*m", "", shell(f"{magic}?").printed)
    assert text.startswith(f"Docstring:\n{opening}") and f"\n    {magic} " in text and f"\n  {option}" in text
    assert not any(words in text for words in ("_ToolMagic", "imports its tool", "Call signature", "usage:"))
    source = shell(f"{magic}??").printed
    assert opening in source and "_ToolMagic" not in source


def test_reloading_the_extension_keeps_the_kernels(shell):
    shell(DEFINE, RIGHT, "%reload_ext kernellab")
    assert benched(shell, "N=1") == [("right", 1, True)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a  b # c", ["a", "b"]),
        ("M = 1, 2 N=3", ["M=1,2", "N=3"]),
        ("M,N=(1, 2), (3, 4) k", ["M,N=(1, 2),(3, 4)", "k"]),
        ("f('a # b', x) --seed 1", ["f('a # b', x)", "--seed", "1"]),
    ],
)
def test_splitting_a_line(line, words):
    assert split_words(line) == words
