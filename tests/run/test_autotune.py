import pytest
from support import ADD, kernel, needs_triton, only, problem

import kernellab as kl
from kernellab.run.runner import telling

pytestmark = needs_triton

TUNED = """
@triton.autotune([{configs}], key=["n"]{options})
@triton.jit
def add(x, y, out, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    {body}
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

def run({parameters}):
    add[lambda meta: (triton.cdiv(len(x), {block}),)](x, y, {out}, len(x))
"""
IN_PLACE = 'def run(x: "float32[N]", y: "float32[N]") -> None:\n    x += y'


def tuned(blocks=(256, 64, 32), body="", block="meta['B']", options="", in_place=False, warps=(4,)):
    configs = ", ".join(f"triton.Config({{'B': {size}}}, num_warps={count})" for size in blocks for count in warps)
    names = {"parameters": "x, y", "out": "x"} if in_place else {"parameters": "x, y, out", "out": "out"}
    source = TUNED.format(configs=configs, body=body, block=block, options=options, **names)
    return kernel(source, problem(IN_PLACE if in_place else ADD, "N=250"))


def test_a_wrong_configuration_fails_and_is_named(device):
    results = kl.bench(tuned(block=256), device=device, check_only=True)
    assert only(results).status == "INCORRECT_NUMERICAL"
    if device == "cpu":  # a GPU chooses the wrong one itself
        assert only(results).message.startswith("With configuration 2 of 3 of add (B=64, num_warps=4")
    assert not results.failure().got["out"][64:].any()


def test_a_crash_in_a_later_configuration_names_it():
    crashing = only(kl.bench(tuned(body="if B == 32: tl.store(out + n, 0.0)"), device="cpu", check_only=True))
    assert crashing.status == "RUNTIME_ERROR" and crashing.message.startswith("With configuration 3 of 3")


def test_a_configuration_that_cannot_be_chosen_is_left_out(device):
    pruning = ", prune_configs_by={'early_config_prune': lambda configs, *_, **__: configs[:3]}"
    wrong_if_small = tuned((64, 256, 512, 32), "tl.static_assert(B != 64)", block=256, options=pruning)
    evaluation = only(kl.bench(wrong_if_small, device=device, check_only=True))
    assert evaluation.status == "PASSED" and "1 does not fit the GPU or compile" in evaluation.notes[0]


def test_configurations_that_differ_in_warps_run_once_and_the_first_verdict_shows_meanwhile():
    told, printing = [], "if tl.program_id(0) == 0: tl.static_print(B)"
    with telling(told.append):
        evaluation = only(kl.bench(tuned((256, 64), printing, warps=(64, 2, 4, 8)), device="cpu"))
    assert evaluation.performance and told[0] == "k on N=250 is right with the configuration that was chosen."
    assert "2 do not fit" in evaluation.notes[-1]
    assert not any("num_warps=4" in words or "num_warps=8" in words for words in told)


def test_each_count_of_warps_is_checked_if_threads_meet_in_memory():
    def clearing_first(then):
        body = f"m = tl.arange(0, B); tl.store(out + (m + 64) % B, 0.0, (m + 64) % B < n){then}"
        return only(kl.bench(tuned((256,), body, warps=(1, 4)), device="cpu", check_only=True))

    assert clearing_first("; tl.debug_barrier()").status == "PASSED"
    racing = clearing_first("")
    assert racing.status == "RUNTIME_ERROR" and "num_warps=4" in racing.message and "debug_barrier" in racing.message


@pytest.mark.parametrize("rules", ["strict", "sol"])
def test_trials_that_spoil_an_argument_fail(device, rules):
    careless, careful = (tuned(in_place=True, options=options) for options in ("", ", restore_value=['x']"))
    spoiled = only(kl.bench(careless, device=device, check_only=True, rules=rules))
    assert spoiled.status == "INCORRECT_NUMERICAL" and "restore_value" in spoiled.message
    assert kl.bench(careful, device=device, check_only=True, rules=rules).passed


def test_a_leaderboard_sees_only_the_configuration_that_is_chosen():
    assert kl.bench(tuned(block=256), device="cpu", check_only=True, rules="sol").passed


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("tl.static_assert(B != 64)", "PASSED", "1 does not fit the GPU or compile"),
        ("if B == 32: n -= 1", "INCORRECT_NUMERICAL", "With configuration 3 of 3 of add (B=32"),
        ("if B == 32: tl.store(out + n, 0.0)", "RUNTIME_ERROR", "With configuration 3 of 3 of add (B=32"),
    ],
)
def test_ranks_as_processes_have_every_configuration_checked(body, status, words):
    source = 'def run(x: "float32[N] S[0]", y: "float32[N] S[0]") -> "float32[N] S[0]": return x + y'
    sharded = kernel(tuned(body=body).solution.sources[0].content, problem(source, "N=250", mesh=2))
    evaluation = only(kl.bench(sharded, ranks="processes", device="cpu", check_only=True))
    assert evaluation.status == status and words in " ".join([evaluation.message, *evaluation.notes])
