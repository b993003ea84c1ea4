import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from support import kernel, write_problem
from torch import nn
from torch.testing import assert_close

import kernellab as kl
from kernellab.errors import BadInput
from kernellab.spec.problem import with_axes


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.drop = nn.LayerNorm(16), nn.Linear(16, 48), nn.Dropout()
        self.mlp = nn.Sequential(nn.Linear(16, 40), nn.GELU(), nn.Linear(40, 16))
        self.register_buffer("unused", torch.ones(3))
        self.mask = torch.ones(32, 32).tril().bool()

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / 8**0.5).masked_fill(~self.mask[:length, :length].to(x.device), float("-inf"))
        mixed = (self.drop(scores.softmax(-1)) @ v).transpose(1, 2).reshape(batch * length, 16)
        mixed[0, 1:] = 1 - mixed[0, 1:]
        return self.mlp(mixed), None


def at_sizes(model, device="cpu"):
    inputs = [torch.randn(batch, length, 16, device=device) for batch, length in [(2, 5), (3, 7), (2, 9)]]
    return lambda: [model(x) for x in inputs]


def specs(problem):
    return {name: str(spec) for name, spec in (problem.definition.inputs | problem.definition.outputs).items()}


def own_kernel(problem):
    return kernel(problem.definition.reference, problem)


def test_a_row_becomes_a_problem_that_benches_and_goes_back(device):
    model = Block().eval().to(device)
    run = at_sizes(model, device)
    problem = kl.capture(kl.hotspots(run).filter(op="_softmax")[0])
    assert specs(problem) == {"x": "float32[B, H, N, N]", "out": "float32[B, H, N, N]"}
    assert [workload.axes for workload in problem.workloads] == [{"B": 2, "N": 5}, {"B": 3, "N": 7}, {"B": 2, "N": 9}]
    assert problem.definition.axes["H"].value == 2
    assert "return torch.softmax(x, -1)" in problem.definition.reference
    stored = kl.load_safetensors(problem.definition, problem.workloads[0], problem.blob_roots)
    assert stored["x"][0, 0, 0, 1] == float("-inf")
    assert kl.load_problem("captured/softmax").workloads == problem.workloads
    assert kl.bench(own_kernel(problem), device=device, budget=0.01).passed
    with kl.substitute({"softmax": own_kernel(problem)}) as calls:
        got = run()
    assert_close(got, run())
    assert (calls.hits.total(), calls.fallbacks.total()) == (3, 0)


def test_a_module_gets_a_reference_that_holds_at_other_sizes(device):
    model = Block().eval().to(device)
    problem = kl.capture(model, at_sizes(model, device))
    assert specs(problem)["out"] == "float32[B * M, N]"
    assert "unused" not in specs(problem) and "dropout" not in problem.definition.reference
    x = torch.randn(4, 11, 16, device=device)
    with kl.substitute({model: own_kernel(problem)}) as calls:
        got = model(x)
    assert_close(got, model(x))
    assert calls.hits == {"Block": 1}
    weights = [workload.inputs["qkv_weight"].path for workload in problem.workloads]
    assert len(set(weights)) == 1


def test_products_of_all_layers_with_transposed_weights():
    model = Block().eval()
    problem = kl.capture(kl.hotspots(at_sizes(model)).by_operator().filter(op="addmm")[0])
    assert specs(problem) == {
        "x": "float32[N]",
        "mat1": "float32[M, K]",
        "mat2": "float32[K, N]",
        "out": "float32[M, N]",
    }
    assert len(problem.workloads) == 9
    source = next(workload for workload in problem.workloads if workload.axes["N"] == 48).inputs["mat2"]
    with safe_open(problem.blob_roots[0] / source.path, "pt") as file:
        assert_close(file.get_tensor("mat2"), model.qkv.weight.T)
    assert source.strides == [1, 16]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_row_of_a_transformer_can_be_captured(mode, device):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).eval().to(device)
    x = torch.randn(2, 5, 16, device=device)

    def run():
        with mode():
            out = model(x)
            return out.requires_grad and torch.autograd.grad(out.square().sum(), list(model.parameters()))

    rows = [row for row in kl.hotspots(run).by_operator() if row.params and row.flops]
    assert len(rows) >= 4
    for row in rows:
        problem = kl.capture(row)
        stored = kl.load_safetensors(problem.definition, problem.workloads[0], problem.blob_roots)
        assert own_kernel(problem)(*(source.to(device) for source in stored.values())) is not None, row


def test_a_row_picks_its_own_kind_of_call_and_floats_that_differ_are_inputs():
    x = torch.randn(4, 6)

    def run():
        return x.softmax(0), x[:2].softmax(1), x[:3].softmax(1), x.double().softmax(1), x * 0.5, x * 3.0

    profile = kl.hotspots(run)
    row = profile.filter("softmax float32[2,")[0]
    assert [workload.axes for workload in kl.capture(row).workloads] == [{"M": 2}, {"M": 3}]
    assert [workload.scalars for workload in kl.capture("mul", profile).workloads] == [{"other": 0.5}, {"other": 3.0}]
    with pytest.warns(match="leaves out 3 of 4 calls"):
        assert "axes are fixed" in kl.capture(torch.softmax, run).definition.description


def test_composites_classes_and_summary_rows():
    model = Block().eval()
    profile = kl.hotspots(at_sizes(model))
    norm = kl.capture(profile.filter(op="native_layer_norm")[0], lambda: [at_sizes(model)() for _ in range(2)])
    assert "from 6 calls" in norm.definition.description
    assert list(specs(norm)) == ["x", "weight", "bias", "out"] and "F.layer_norm(" in norm.definition.reference
    assert specs(kl.capture(nn.GELU, profile)) == {"x": "float32[M, N]", "out": "float32[M, N]"}
    assert kl.capture(profile.by_module().filter(module="")[0], name="whole").name == "whole"
    images = nn.Conv2d(3, 4, 3, stride=2)
    conv = kl.capture(images, lambda: [images(torch.randn(1, 3, size, size)) for size in (9, 12, 20)])
    assert kl.bench(own_kernel(conv), device="cpu", budget=0.01).passed


def test_other_sizes_get_random_values_in_the_range_seen():
    table = nn.Embedding(10, 4)
    problem = kl.capture(table, lambda: [table(torch.tensor(shape)) for shape in ([2, 5], [3, 3, 7])])
    old, new = with_axes(problem, "M=3,50").workloads
    assert old == problem.workloads[1]
    assert (new.inputs["x"].type, new.inputs["weight"].type) == ("random", "safetensors")
    assert problem.definition.inputs["x"].range == ("2", "8")


def test_what_cannot_be_captured_says_why(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    x, branching, dropout = torch.randn(8, 8), Branching(), nn.Dropout()
    write_problem(tmp_path / "mine")
    before = (tmp_path / "mine" / "definition.json").read_text()
    for attempt, message in [
        (lambda: kl.capture(branching, branching, x), "reads a tensor's values"),
        (lambda: kl.capture(dropout, dropout, x), r"eval\(\)"),
        (lambda: kl.capture("exp", x.sin), "exp was not called"),
        (lambda: kl.capture("exp", x.cfloat().exp), "unknown dtype 'complex64'"),
        (lambda: kl.capture(dropout), "needs something that runs the model"),
        (lambda: kl.capture("exp", x.exp, folder="mine"), "other than a capture of the problem exp"),
        (lambda: kl.capture("exp", x.exp, name="../up"), "cannot be '../up'"),
    ]:
        with pytest.raises(BadInput, match=message):
            attempt()
    assert (tmp_path / "mine" / "definition.json").read_text() == before
    assert not (tmp_path / "captured").exists()


def test_a_notebooks_own_problem_is_not_replaced_unasked(shell):
    shell("import kernellab as kl, torch", "%definition softmax", "%%kernel mine\ndef run(x): return x.softmax(-1)")
    own = shell.names["mine"].problem
    for _ in range(2):
        with pytest.warns(UserWarning, match="has its own softmax, so the capture is called softmax_2"):
            shell("p = kl.capture('softmax', torch.randn(2, 3, 4).softmax, -1)")
    assert shell.names["mine"].problem is own and shell.names["p"].name == "softmax_2"
    assert "fixed shapes" in shell("%%kernel new\ndef run(x): return x.softmax(-1)", "%bench new --check-only").text
    assert "To free M, capture it again" in shell.error("%bench new M=9")


def test_a_whole_profile_or_a_missing_row_is_a_clear_error():
    profile = kl.hotspots(torch.ones(3).exp)
    with pytest.raises(ValueError, match=r"a profile of 1 row. Pick one, as in profile\[0\]"):
        kl.capture(profile)
    with pytest.raises(IndexError, match="There is no row 0: this has 0 rows"):
        profile.filter("gelu")[0]
    for wrong, named in [(profile, "a Hotspots$"), (torch.eye(2), "a Tensor$"), ("x" * 99, "'x{58}…$")]:
        with pytest.raises(ValueError, match=f"not {named}"):
            kl.bench(wrong)


def test_in_a_notebook_it_is_the_latest_problem(shell):
    shell("import kernellab as kl, torch")
    for width in (5, 6):
        shell(f"p = kl.capture('softmax', torch.randn(3, {width}).softmax, -1)")
        shell("%%kernel mine --for softmax\ndef run(x):\n    return x.softmax(-1)")
        shell(f"assert mine.problem is p and mine(torch.zeros(3, {width})).shape[1] == {width}")


def test_attention_rows_get_the_public_function(device):
    q = torch.randn(1, 2, 8, 16, device=device)
    (row,) = kl.hotspots(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True)).filter("scaled_dot")
    assert "F.scaled_dot_product_attention(query, key, value, is_causal=True)" in kl.capture(row).definition.reference
