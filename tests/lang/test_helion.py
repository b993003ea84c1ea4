import pytest
import torch
from support import kernel, problem

import kernellab as kl

pytest.importorskip("helion")

ADD = """
@helion.kernel
def add(x, y):
    out = torch.empty_like(x)
    for tile in hl.tile(out.size()):
        out[tile] = x[tile] {} y[tile]
    return out

def run(x, y):
    return add(x, y)
"""


def test_a_cell_is_checked_timed_and_called_without_a_search(device):
    right, wrong = (kernel(ADD.format(sign), name=name) for sign, name in (("+", "right"), ("-", "wrong")))
    assert right.solution.spec.languages == ["helion"]
    results = kl.bench(right, wrong, device=device, timeout=30)
    assert [trace.evaluation.status for trace in results.traces] == ["PASSED", "INCORRECT_NUMERICAL"], results
    assert not results.traces[0].evaluation.findings and (device != "cpu" or results.estimates[0].launches[0].grid)
    x = torch.ones(100, device=device)
    torch.testing.assert_close(right(x, x), 2 * x)


def test_a_product(device):
    source = """
    @helion.kernel
    def run(a, b):
        out = torch.empty_like(a)
        for rows, columns in hl.tile(out.size()):
            out[rows, columns] = hl.dot(a[rows, :], b[:, columns]).to(out.dtype)
        return out
    """
    on = problem('def run(a: "float16[N, N]", b: "float16[N, N]") -> "float16[N, N]": return a @ b', "N=32")
    kl.bench(kernel(source, on), device=device, check_only=True).require()
