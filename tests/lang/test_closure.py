"""A cell is closed over what it uses. The proof is that a worker, which has none of the notebook's names, runs it."""

import pytest
import torch
from support import TRITON_ADD, needs_triton

DEFINITION = """
%%definition double N=33
def run(x: "float32[N]") -> "float32[N]":
    return 2 * x
"""

EARLIER_CELLS = {
    "a constant": ("TWO = 2", "x * TWO"),
    "nested containers": ("TABLE = {'a': [(1, 2.0)], 'b': {float('inf')}}", "x * TABLE['a'][0][1]"),
    "a module under another name": ("import torch.nn.functional as F", "F.relu(2 * x) - F.relu(-2 * x)"),
    "a submodule": ("import xml.sax.saxutils", "x * len(xml.sax.saxutils.escape('ab'))"),
    "an imported function": ("from math import sqrt as root", "x * root(4)"),
    "a dtype and a device": (
        "import torch; WIDE, HERE = torch.float64, torch.device('cpu')",
        "(2 * x.to(HERE, WIDE)).to(x)",
    ),
    "a numpy scalar": ("import numpy; TWO = numpy.float32(2)", "x * float(TWO)"),
    "helpers in a chain": ("K = 2\ndef inner(): return K\ndef outer(x): return x * inner()", "outer(x)"),
    "a recursive helper": ("def times(x, n): return x if n == 1 else x + times(x, n - 1)", "times(x, 2)"),
    "helpers that call each other": (
        "def even(n): return n == 0 or odd(n - 1)\ndef odd(n): return n != 0 and even(n - 1)",
        "x * (1 + even(4))",
    ),
    "the second lambda of a line": ("thrice, twice = (lambda x: 3 * x), (lambda x: 2 * x)", "twice(x)"),
    "a closure": ("def by(k):\n    def scale(x): return k * x\n    return scale\ntwice = by(2)", "twice(x)"),
    "a default that has changed since": ("K = 2\ndef scale(x, k=K): return k * x\nK = 3", "scale(x)"),
    "a helper whose name was reused": ("def f(x): return 2 * x\nold = f\ndef f(x): return 3 * x", "old(x)"),
    "a decorated helper": ("import functools\n@functools.cache\ndef two(): return 2", "x * two()"),
    "a partial": ("import functools, torch\ntwice = functools.partial(torch.mul, other=2)", "twice(x)"),
    "a class": ("import torch\nclass Twice(torch.nn.Module):\n    def forward(self, x): return 2 * x", "Twice()(x)"),
    "a dataclass": (
        "from dataclasses import dataclass\n@dataclass\nclass C:\n    k: int\nconfig = C(2)",
        "x * config.k",
    ),
    "an enum": ("import enum\nclass K(enum.IntEnum):\n    TWO = 2\nk = K.TWO", "x * int(k)"),
    "a named tuple": ("from typing import NamedTuple\nclass P(NamedTuple):\n    k: int\np = P(2)", "x * p.k"),
    "built-ins that IPython replaces": ("pass", "2 * x if open and exit and quit else x"),
    "a named tuple without a class": ("import collections\np = collections.namedtuple('P', 'k')(2)", "x * p.k"),
    "a shadowed built-in": ("def abs(x): return 2 * x", "abs(x)"),
    "a helper beside a magic": ("%pwd\ndef twice(x): return 2 * x", "twice(x)"),
    "another kernel": ("%%kernel inner\ndef run(x, out):\n    out.copy_(2 * x)", "inner(x)"),
    "a helper of another kernel": (
        "%%kernel inner\ndef twice(x): return 2 * x\ndef run(x): return x",
        "inner.twice(x)",
    ),
}


@pytest.mark.parametrize(("earlier", "expression"), EARLIER_CELLS.values(), ids=EARLIER_CELLS)
def test_what_earlier_cells_made_travels_with_the_kernel(shell, earlier, expression):
    ran = shell(DEFINITION, earlier, f"%%kernel k\ndef run(x):\n    return {expression}", "results = %bench k")
    assert shell.names["results"].passed, ran.text


def test_what_comes_with_torch_is_not_imported_again(shell):
    shell(DEFINITION, "import torch", "%%kernel k\ndef run(x):\n    return torch.nn.functional.relu(x)")
    assert "__import__" not in shell.names["k"].solution.sources[0].content


@needs_triton
def test_triton_helpers_constants_and_configs_travel_too(shell):
    earlier = """
    import triton, triton.language as tl
    TWO = tl.constexpr(2)
    CONFIGS = [triton.Config({"BLOCK": size}, num_warps=2) for size in (32, 64)]
    @triton.jit
    def twice(v):
        return v * TWO
    """
    cell = """
    %%kernel k
    @triton.autotune(CONFIGS, key=["n"])
    @triton.jit
    def scale(x, out, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, twice(tl.load(x + i, i < n)), i < n)

    def run(x, out):
        scale[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
    """
    ran = shell(DEFINITION, earlier, cell, "results = %bench k")
    assert shell.names["results"].passed, ran.text


@needs_triton
def test_an_autotuned_kernel_of_an_earlier_cell(shell):
    earlier = TRITON_ADD.replace("def run", "def unused")
    earlier = "@triton.autotune([triton.Config({'BLOCK': 64}), triton.Config({'BLOCK': 128})], key=['n'])\n" + earlier
    shell(DEFINITION, "import triton, triton.language as tl", earlier)
    shell("%%kernel k\ndef run(x, out): add[(1,)](x, x, out, len(x))", "results = %bench k")
    assert shell.names["results"].passed


def test_a_module_beside_the_notebook_is_written_into_the_solution(shell, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "beside.py").write_text("def twice(x): return 2 * x")
    shell(DEFINITION, "from beside import twice", "%%kernel k\ndef run(x): return twice(x)")
    shell("import copy\nimport kernellab as kl\nelsewhere = copy.copy(k)")
    (tmp_path / "beside.py").unlink()
    shell("results = kl.bench(elsewhere)")
    assert shell.names["results"].passed


def test_a_definition_is_closed_over_earlier_cells_as_well(shell):
    shell("K = 2\ndef scale(x): return K * x", DEFINITION.replace("2 * x", "scale(x)"))
    shell("%%kernel k\ndef run(x): return x + x", "results = %bench")
    assert shell.names["results"].passed


def test_a_constant_of_the_kernels_own_cell_stays(shell):
    shell(DEFINITION, "%%kernel k\nK = 2\ndef run(x): return K * x", "K = 3", "results = %bench k")
    assert shell.names["results"].passed


def test_only_what_is_used_is_written(shell):
    shell(DEFINITION, "USED, UNUSED = 2, 'a secret'", "%%kernel k\ndef run(x): return USED * x")
    source = shell.names["k"].solution.entry_file.content
    assert "USED = 2" in source and "secret" not in source


@pytest.mark.parametrize(
    "run",
    [
        "def top(x):\n    own = USED * x\n    return own\ndef run(x): return top(x)",
        "class top:\n    own = USED\n    factor = own\ndef run(x): return top.factor * x",
        "def load():\n    global own\n    import operator as own\nload()\ndef run(x): return own.mul(USED, x)",
    ],
)
def test_a_name_that_the_cell_binds_is_not_looked_for_in_the_notebook(shell, run):
    shell(DEFINITION, "USED, own = 2, 'a secret'", f"%%kernel k\n{run}")
    kernel = shell.names["k"]
    assert "secret" not in kernel.solution.entry_file.content
    assert kernel(torch.ones(3)).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("earlier", "wanted"),
    [
        ("import torch; w = torch.ones(3)", "w is a Tensor"),
        ("import torch; w = {'bias': [torch.ones(3)]}", "w uses a Tensor"),
        ("import torch; table = torch.ones(3)\ndef w(): return table", "w uses table, a Tensor"),
        ("import torch; w = torch.nn.Linear(2, 2)", "w is a Linear"),
        ("w = []; w.append(w)", "w contains itself"),
        ("pass", "w is not defined"),
        ("def w(): return missing", "missing, which w uses, is not defined"),
    ],
)
def test_what_cannot_be_written_down_is_named(shell, earlier, wanted):
    shell(DEFINITION, earlier)
    message = shell.error("%%kernel k\ndef run(x):\n    return x * w")
    assert wanted in message and "kernel k, line 3" in message
    assert "Traceback" not in message


def test_a_name_that_means_two_things_is_refused(shell):
    shell(DEFINITION, "K = 2\ndef scale(x): return K * x")
    assert "Rename K" in shell.error("%%kernel k\nK = 3\ndef run(x): return scale(x)")


def test_an_error_in_a_helper_points_at_the_helper(shell):
    ran = shell(
        DEFINITION, "\n\nA = 0\ndef bad(x):\n    return 1 / A", "%%kernel k\ndef run(x): return bad(x)", "%bench"
    )
    assert "kernel k, line 2" in ran.text and "an earlier cell, line 3\n" in ran.text
