import pytest
from IPython.core import completer
from shells import Shell
from support import ADD

REFERENCE = '\ndef run(x: "int64[M, N // 2] in 0..V", eps: float = 1e-6) -> "lse: float32[K]":\n    return x["Z"]'
TIMING = ["--budget", "--samples", "--warmup", "--cache"]


@pytest.fixture(scope="module")
def notebook():
    with Shell() as opened:
        opened("%definition rmsnorm", "%%kernel normed\ndef run(x, weight, eps): return x")
        opened(f"%%definition sum_up N=4\n{ADD}", "fuzzy = solo = Nope = 1")
        opened("%%kernel fused\ndef run(x, y): return x + y")
        opened("%%kernel fast\nBLOCK = SPLIT = 1\ndef run(x, y): return x + BLOCK * SPLIT * y", "%reload_ext kernellab")
        yield opened


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "some").mkdir()
    (tmp_path / "some" / "real.safetensors").touch()


def offered(notebook, text):
    """The last word as each completion would leave it. The cursor is at the |, or else at the end."""
    before, _, after = text.partition("|")
    with completer.provisionalcompleter():
        found = list(notebook.ipython.Completer.completions(before + after, len(before)))
    return [(before[: each.start] + each.text).split()[-1] for each in found]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("%bench ", ["normed", "fused", "fast", "N="]),
        ("%bench fu", ["fused"]),
        ("x = 1\nif x:\n    r = %bench fused f", ["fast"]),
        ("%bench fused,f", ["fused,fast"]),
        ("%bench fu| --all", ["fused"]),
        ("%bench normed fused fast ", ["M=", "N=", "eps="]),
        ("%bench normed fused fast M,N=(1, 2) ", ["eps="]),
        ("%bench normed M,N", ["M,N="]),
        ("%bench fast --tune ", ["BLOCK=", "SPLIT=", "N="]),
        ("%bench fast --tune BLOCK=1,2 ", ["SPLIT=", "N="]),
        ("%bench --tune BLOCK,S", ["BLOCK,SPLIT="]),
        ("%bench fast --tune BLOCK=1 --seed 1 fu", ["fused"]),
        ("%bench --b", ["--baseline", "--backward", "--build-timeout", "--budget"]),
        ("%bench --budget 1 --bu", ["--build-timeout"]),
        ("%bench --all fu", ["fused"]),
        ("%bench --seed 1 fu", ["fused"]),
        ("%bench --rules ", ["strict", "sol", "flashinfer"]),
        ("%bench --target h", ["h100", "h200"]),
        ("%bench --rules=so", ["--rules=sol"]),
        ("%bench --cache c", ["cold"]),
        ("%bench --device cp", ["cpu"]),
        ("%bench fused --baseline ", ["normed", "fused", "fast", "compile", "reference"]),
        ("%bench f(x, y) --", TIMING),
        ("%asm ", ["normed", "fused", "fast"]),
        ("%asm normed ", ["M=", "N=", "eps="]),
        ("%asm fused --arch sm_8", ["sm_80", "sm_86", "sm_87", "sm_89"]),
        ("%conform fu", ["fused"]),
        ("%conform fused --dtype bf", ["bfloat16"]),
        ("%conform fused --op re", ["reduction"]),
        ("%%kernel f", ["fused", "fast"]),
        ("%%kernel k -|\npass", ["--for", "--lang"]),
        ("\n%%kernel k --lang t", ["triton"]),
        ("%%kernel k --for s", ["sum_up", "swiglu", "softmax", "some/"]),
        ("%definition so", ["softmax", "some/"]),
        ("%definition some/", ["some/real.safetensors"]),
        ("%definition matmul K=4 ", ["M=", "N="]),
        ("%%definition s", ["sum_up"]),
        ("%%definition p --", ["--atol", "--rtol", "--inputs", "--mesh", "--full-size"]),
        ("%%definition p --inputs some/r", ["some/real.safetensors"]),
        (f"%%definition p N=4 |{REFERENCE}", ["M=", "V=", "K=", "eps="]),
        ('%%definition p |\ndef run(x: "bf16[N]", scale: "fp32", mode: str): ...', ["N=", "scale="]),
    ],
)
def test_a_magics_line_offers_just_what_fits(notebook, text, words):
    assert offered(notebook, text) == words


@pytest.mark.parametrize(
    "text",
    [
        *("%bench fused fuz", "%bench --seed ", "%bench N=", "%bench N=1,", "%bench --nope=", "%bench fused # f"),
        *("%%kernel k ", "%%kernel k --for fuz", "%definition nothing ", "%definition softmax --"),
    ],
)
def test_where_nothing_fits_python_names_are_not_offered(notebook, text):
    assert offered(notebook, text) == []


@pytest.mark.parametrize(
    "text",
    [
        *("%bench f(fuz", "%bench f(x, fu", "%bench fuz", "%bench --budget 1 fuz", "%bench x + fu", "%bench fuzzy.rea"),
        *("%%kernel k\ndef run(x):\n    return fuz", "%%definition p\nfuz", "7 %fuz"),
    ],
)
def test_expressions_and_bodies_complete_as_python(notebook, text):
    assert any(word.endswith(("fuzzy", "fuzzy.real")) for word in offered(notebook, text))


def test_an_ipython_without_the_matcher_api_is_left_alone(monkeypatch):
    from kernellab.notebook import completion

    monkeypatch.delattr(completer, "context_matcher")
    assert completion.register(None, None, {}) is None
