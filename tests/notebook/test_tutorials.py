"""Each tutorial, with its solution, in a kernel of its own. What its text claims must be what its cells show."""

import html
import json
import re

import nbformat
import pytest
from shells import Jupyter
from support import ROOT, needs_triton

import kernellab as kl
from benchmarks.tutorials import NOTEBOOKS, cells_of

TUTORIALS = sorted(NOTEBOOKS.glob("*.ipynb"))


def right(kernel, count):
    return f"✓ {kernel} is right on {count} of {count} workload"


def failed(kernel, count, of):
    return f"✗ {kernel} failed on {count} of {of} workload"


def costs(access, cost):
    return f"↑ {access}: {cost}"


def page_of(ran):
    """The words of a cell's HTML, including its closed sections."""
    markup = "".join(bundle.get("text/html", "") for bundle in ran.shown)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def hurried(source):
    """No claim rests on how precise a time is."""
    return re.sub(r"(?m)^( *(?:\w+ = )?%bench (?!.*--(?:budget|samples)).*)", r"\1 --budget 0.02", source)


# For each tutorial and cell, patterns that its output must match.
CLAIMS = {
    "01_first_kernel": {
        "bench-fused": [right("fused", 3)],
        "bench-both": [right("fused", 2), right("thread_per_row", 2)],
        "call": [r"tensor\(\[1\.0*, 1\.0*, 1\.0*, 1\.0*\]"],
        "time-call": ["The result was not checked"],
        "bench-padded": [
            failed("padded", 1, 2),
            "N=1024 +padded +PASSED",
            r"a factor of its own, from 0\.9\d+ to 0\.9",
        ],
        "solution-2": ["✓ add is right"],
    },
    "02_finding_a_bug": {
        "bench-round-size": [right("norm", 1)],
        "bench-odd-size": [failed("norm", 1, 1), r"load of x\[64000\] in program \(63, 0, 0\)", "norm, line 6"],
        "bench-masked": [failed("norm", 1, 2), "N=1024 +norm +PASSED", "With x all negative", "a factor of its own"],
        "suspicion": ["reference: False", "suspicion: True"],
        "bench-mended": [right("norm", 3)],
        "bench-exercise": [
            failed("tiles", 2, 3),
            "N=64 +tiles +PASSED",
            r"N=80: INCORRECT_NUMERICAL\n.*\n.*never written",
        ],
        "solution-2": [right("tiles", 3)],
    },
    "03_cuda_naive_to_tiled": {
        "bench-naive": [right("naive", 2), "the store of out is uncoalesced. It takes 32.0 sectors"],
        "bench-racy": [failed("tiled", 2, 2), "is nan", "memory that nothing had written", "Race in shared memory"],
        "bench-tiled": [right("tiled", 2), "the load of tile has bank conflicts. It takes 32.0 passes"],
        "banks": [f"32: {'0 ' * 31}0\n", "33: 0 1 2 3 .* 30 31\n"],
        "bench-padded": [right("padded", 2), "N=256: every load and store costs close to the ideal"],
        "bench-all": ["✓ naive is right", "✓ tiled is right", "✓ padded is right", "(than|against) naive"],
        "solution-2": [right("swizzled", 2), "N=256: every load and store costs close to the ideal"],
    },
    "04_fresh_memory": {
        "plot": ["<Figure", r"( *[\d.]+ MB: a fresh piece takes [\d.]+× .*\n){5}"],
        "warm-and-cold": [r"(?s)20 samples.*20 samples"],
        "halve-by-timeit": [r"x holds 0\.0\n"],
        "halve-by-bench": [r"x holds 1\.0\n"],
        "fooled": ["It computed in 1 of 301 calls"],
        "not-fooled": [r"It computed in ([1-9]\d*) of \1 calls"],
        "bench-by-shape": [failed("by_shape", 1, 1), "Is a result cached"],
        "solution-2": [failed("tires", 1, 1), "wrong in timed call"],
    },
    "05_flash_attention": {
        "bench-fused": [right("fused", 2)],
        "recurrence": ["^True$"],
        "bench-online": [right("online", 3)],
        "bench-flash": [right("flash", 2)],
        "bench-builtin": ["✓ flash is right", "(than|against|with) builtin"],
        "solution-2": [right("causal_flash", 2)],
    },
    "06_your_own_problem": {
        "bench-first-try": [failed("pooled", 1, 1), "They are NaN. Look for 0 / 0"],
        "empty-lines": [r"NaN: \[0\]", r"for them: \[0\.0\]"],
        "bench-mended": [right("pooled", 1)],
        "records": ["'status': 'PASSED'"],
        "report": ["Wrote .*line_means.html"],
        "solution-3": [right("maxima", 1)],
    },
    "07_roofline_and_asm": {
        "bound": [r"0\.8 FLOPs for each of 403 MB", "120 µs, set by memory"],
        "bench-two-steps": [right("two_steps", 1)],
        "bench-sixteen-rows": [right("sixteen_rows", 1)],
        "asm-sixteen-rows": ["Registers spill", "STL", "LDL"],
        "asm-one-row": ["No spills", "All global accesses are 128 bits"],
        "bench-all": [right(name, 1) for name in ("two_steps", "sixteen_rows", "one_row")],
        "asm-odd": ["No 128-bit global accesses", "not multiples of 16: n=4040"],
        "solution-2": ["All global accesses are 128 bits"],
        "solution-3": [right("known_width", 1)],
    },
    "08_model_to_kernel": {
        "by-module": [r"1\.mlp\.2 +16 ", r"2\.mlp\.2 +16 "],
        "capture": [r"x +float32\[B, M, N\]", "Fixed axes: N=256", "B=2 M=50; B=4 M=128"],
        "bench": [right("fused", 2)],
        "substitute": ["The outputs match", "Gelu +fused +4 +0"],
        "gradients": ["The gradients match"],
        "conform": ["✗ plain", "non-contiguous"],
        "solution-3": [right("by_row", 2)],
        "solution-4": ["softmax +by_row +4 +0"],
    },
    "09_tensor_parallelism": {
        "bench-columns": [right("columns", 1), r"\| 0 \| 1 \| 2 \| 3 \|", "time per rank"],
        "bench-rows": [failed("rows", 1, 1), "the sum is wrong"],
        "bench-mended": [right("rows", 1)],
        "bench-processes": [failed("to_first", 1, 1), "disagree: it is wrong on rank 1", right("to_all", 1)],
        "solution-2": [right("mine", 1)],
    },
    "10_tensor_cores": {
        "bench-tiled": [right("tiled", 2)],
        "bench-hasty": [failed("hasty", 2, 2), "still in flight"],
        "bench-overlapped": [right("overlapped", 2)],
        "bench-tensor-cores": [right("tensor_cores", 2), "the load of of_a has bank conflicts"],
        "asm": ["HMMA", "LDGSTS"],
        "solution-2": [right("padded", 2), r"(?s)\A(?!.*the load of of_)"],
    },
    "11_training_and_export": {
        "bench-hasty": [failed("hasty", 2, 2), "Its forward pass is right", "With grad_out expanded"],
        "bench-rms": ["✓ rms is right", "N=4096 backward"],
        "export": ["def rms\\(x: torch.Tensor", "register_fake", "register_autograd"],
        "run-test": ["It passes"],
        "solution-3": [right("only_x", 1), "gradients of only_x are right"],
    },
}

# The same, for what a tutorial's text says is in a tab.
CLAIMS_OF_TABS = {
    "03_cuda_naive_to_tiled": {
        "bench-naive": [costs("load x", "4.0 sectors"), costs("store out", "32.0 sectors")],
        "bench-tiled": [costs("load tile", "32.0 passes"), costs("store out", "4.0 sectors")],
    },
    "07_roofline_and_asm": {
        "bench-two-steps": [r" 2 16\.8 MB \(2\.66×\)"],
        "bench-sixteen-rows": [r" 1 6\.42 MB \(1\.02×\)"],
    },
}


def ranked(*rows):
    """Each row is a kernel's name and its limiter."""
    return "(?s)" + ".*".join(rf"\n\S  {name} [^\n]*  {limiter}(?=\n)" for name, limiter in rows)


# What the texts say of estimates, which only a CPU shows.
CLAIMS_OF_ESTIMATES = {
    "01_first_kernel": {
        "bench-fused": [
            "too close to call against the reference",
            r"M=65536 .* DRAM bandwidth",
            "M=1 .* launch overhead",
        ],
        "bench-both": [
            ranked(("fused", "DRAM bandwidth"), ("thread_per_row", "L1 cache")),
            r"[3-9]\.\d× slower",
            "Coalesce",
        ],
    },
    "03_cuda_naive_to_tiled": {
        "bench-all": [
            ranked(("padded", "DRAM bandwidth"), ("naive", "L1 cache"), ("tiled", "shared memory")),
            "tiled is right.*too close to call against naive",
            r"padded is right.* 1\.[4-6]× faster than naive",
        ]
    },
    "05_flash_attention": {
        "bench-fused": [r"estimated (3\.[6-9]|4\.[0-4])× faster"],
        "bench-online": ["Split its work into more blocks. It has 16,"],
    },
    "07_roofline_and_asm": {"bench-all": [r"\n1  one_row ", "sixteen_rows, up to .* It spills them"]},
    "10_tensor_cores": {
        "bench-tiled": [r"only sampled +[1-9]\d ms"],
        "bench-tensor-cores": [r"only sampled +[1-4]\.\d ms .* shared memory"],
    },
}


@needs_triton
@pytest.mark.parametrize("notebook", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_shows_what_it_claims(notebook, device, tmp_path, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cells, claims = cells_of(notebook), CLAIMS[notebook.stem]
    with Jupyter(tmp_path) as jupyter:
        ran = {name: jupyter(hurried(source)) for name, source in cells.items()}
    shown = {name: cell.printed + cell.text for name, cell in ran.items()}

    estimated = CLAIMS_OF_ESTIMATES.get(notebook.stem, {}) if device == "cpu" else {}
    for name, patterns in [*claims.items(), *estimated.items()]:
        for pattern in patterns:
            assert re.search(pattern, shown[name]), f"{name} does not show {pattern!r}:\n{shown[name]}"
    for name, patterns in CLAIMS_OF_TABS.get(notebook.stem, {}).items():
        for pattern in patterns:
            assert re.search(pattern, page_of(ran[name])), f"{name} does not show {pattern!r}:\n{page_of(ran[name])}"
    for name, text in shown.items():
        assert "UsageError" not in text, f"{name}: {text}"
        if "✗" in text:
            assert any("✗" in pattern for pattern in claims.get(name, ())), f"{name} fails unannounced:\n{text}"
        else:
            assert "warning" not in text.lower(), f"{name} warns:\n{text}"
        if re.search("✓|samples", text) and "--device cpu" not in cells[name]:
            assert ("CPU: " in text) == (device == "cpu"), f"{name} did not run on {device}:\n{text}"

    if "save" in cells:
        assert kl.Results.load(tmp_path / "line_means.jsonl").passed
        assert kl.load_problem(tmp_path / "line_means").name == "line_means"
        assert "mean_of_line" in (tmp_path / "line_means.html").read_text()


@pytest.mark.parametrize("notebook", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_is_unrun_and_has_an_exercise_and_live_links(notebook):
    content = json.loads(notebook.read_text())
    nbformat.validate(content)
    assert not any(cell.get("outputs") for cell in content["cells"])
    text = "\n".join("".join(cell["source"]) for cell in content["cells"])
    assert "## Exercise" in text and "solution-1" in cells_of(notebook)
    links, names = set(re.findall(r"\]\((\w+\.ipynb)\)", text)), [path.name for path in TUTORIALS]
    assert set(names[TUTORIALS.index(notebook) + 1 :][:1]) <= links <= set(names)


def test_binder_opens_the_first_tutorial():
    config = json.loads((ROOT / "binder" / "jupyter_server_config.json").read_text())
    assert {app["default_url"] for app in config.values()} == {f"/lab/tree/notebooks/{TUTORIALS[0].name}"}
