import json
import subprocess
import sys
import textwrap

import pytest
import torch
from support import only, slow, statuses

import kernellab as kl
from kernellab.cli import main
from kernellab.errors import BadInput
from kernellab.tools.formats.kernelbench.conversion import as_problem
from kernellab.tools.formats.kernelbench.model import Constants

QUICK = {"samples": 1, "warmup": 0}


def text(forward, init="pass", constants="n = 4", inputs="[torch.rand(n, 3)]", parameters="x"):
    """With one line of `init`, `forward` begins on line 8."""
    return (
        "import torch\nimport torch.nn as nn\nclass Model(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{textwrap.indent(init, ' ' * 8)}\n"
        f"    def forward(self, {parameters}):\n{textwrap.indent(forward, ' ' * 8)}\n"
        f"{constants}\ndef get_inputs():\n    return {inputs}\ndef get_init_inputs():\n    return []\n"
    )


BLOCK = '''\
import torch
import torch.nn as nn

class Model(nn.Module):
    """Convolves,
    and normalises."""
    def __init__(self, channels, bias_shape, stride):
        super(Model, self).__init__()
        self.conv = nn.Conv1d(3, channels, kernel_size, stride=stride).cuda()
        self.norm = nn.BatchNorm1d(channels)
        self.drop = nn.Dropout(0.5)
        self.gain = nn.Parameter(torch.ones(bias_shape, device="cuda"))

    def forward(self, x, shift):
        return self.drop(self.norm(self.conv(x.cuda()))) * self.gain + shift

batch_size = 2**20
channels, length = 64, 4096 * 4
kernel_size = 3
stride = 2
bias_shape = (channels, 1)

def get_inputs():
    return [torch.rand(batch_size, 3, length), 0.5]

def get_init_inputs():
    return [channels, bias_shape, stride]
'''
BLOCK_KERNEL = """\
import torch.nn.functional as F
def run(x, shift, gain, conv_weight, conv_bias, norm_weight, norm_bias):
    y = F.batch_norm(F.conv1d(x, conv_weight, conv_bias, 2), None, None, norm_weight, norm_bias, training=True)
    return y * gain + shift
"""
MODEL_NEW = """\
import torch
class ModelNew(torch.nn.Module):
    def __init__(self, channels, bias_shape, stride):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(bias_shape))
        self.first = torch.nn.Conv1d(3, channels, 3, stride=stride)
        self.second = torch.nn.BatchNorm1d(channels)

    def forward(self, x, shift):
        return shift + self.scale * self.second(self.first(x))
"""
TINY = "batch_size=3 channels=5 length=18 kernel_size=3"


@pytest.fixture(scope="module")
def block_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernelbench") / "7_Block.py"
    path.write_text(BLOCK)
    return path


@pytest.fixture(scope="module")
def block(block_file):
    return kl.load_problem(block_file)


def converted(source):
    """What the worker does, in this process."""
    return as_problem(source, "m.py")


def shapes(problem):
    return {name: str(spec) for name, spec in (problem.definition.inputs | problem.definition.outputs).items()}


def reference(problem):
    exec(problem.definition.reference, names := {})
    return names


def agrees_with_the_model(problem, source, prepare=lambda model: model):
    """The file itself, on the same seed, is the oracle for inputs, initialisation and result."""
    exec(source, file := {})
    torch.manual_seed(1)
    model, arguments = prepare(file["Model"](*file["get_init_inputs"]())), file["get_inputs"]()
    names, definition = reference(problem), problem.definition
    torch.manual_seed(1)
    axes = definition.resolve_axes(problem.workloads[-1].axes)
    inputs = names[definition.custom_inputs_entrypoint](axes, torch.device("cpu"))
    before = {name: torch.as_tensor(value).clone() for name, value in inputs.items()}
    expected = torch.utils._pytree.tree_leaves(model(*arguments))
    for _ in range(2):
        torch.testing.assert_close(torch.utils._pytree.tree_leaves(names["run"](**inputs)), expected)
    torch.testing.assert_close({name: torch.as_tensor(value) for name, value in inputs.items()}, before)


def test_terabytes_load_with_parameters_as_inputs_and_constants_as_axes(block):
    assert shapes(block) == {
        "x": "float32[batch_size, 3, length]",
        "shift": "float32",
        "gain": "float32[channels, 1]",
        "conv_weight": "float32[channels, 3, kernel_size]",
        "conv_bias": "float32[channels]",
        "norm_weight": "float32[channels]",
        "norm_bias": "float32[channels]",
        "out": "float32[batch_size, channels, (length - kernel_size + 2) // 2]",
    }
    small, own = block.workloads
    assert own.axes == {"batch_size": 2**20, "channels": 64, "length": 16384, "kernel_size": 3}
    assert (small.gpu_sized, own.gpu_sized, own.scalars) == (False, True, {"shift": 0.5})
    assert block.definition.count_bytes(small.axes) < 2e6 < 1e12 < block.definition.count_bytes(own.axes)
    assert (block.name, block.definition.axes["stride"].value) == ("7_Block", 2)
    assert block.definition.description.startswith("Convolves, and normalises. Dropout is off")


def test_verdicts_are_the_same_after_saving(block, tmp_path, device):
    block.save(tmp_path)
    saved = kl.load_problem(tmp_path)
    assert saved == block
    sources = {
        "right": BLOCK_KERNEL,
        "no_gain": BLOCK_KERNEL.replace("y * gain", "y"),
        "no_weight": BLOCK_KERNEL.replace("None, norm_weight", "None, None"),
        "model_new": MODEL_NEW,
        "wrong_model_new": MODEL_NEW.replace("shift + self", "self"),
    }
    kernels = [kl.kernel(source, saved, name=name) for name, source in sources.items()]
    results = kl.bench(*kernels, axes=TINY, device=device, **QUICK)
    assert statuses(results) == ["PASSED", *["INCORRECT_NUMERICAL"] * 2, "PASSED", "INCORRECT_NUMERICAL"], results


def test_the_cost_of_the_files_own_size_leaves_out_building_the_model(block):
    cost = kl.cost(block)[-1].cost
    assert cost.product_flops == 2 * 2**20 * 64 * 8191 * 3 * 3
    assert cost.operators == 4


def test_command_line(block_file, tmp_path, capsys):
    (tmp_path / "k.py").write_text(MODEL_NEW)
    arguments = ["bench", str(block_file), "--solution", str(tmp_path / "k.py"), "--json", "--device", "cpu"]
    assert main([*arguments, "--samples", "1", "--warmup", "0", "batch_size=2"]) == 0
    assert json.loads(capsys.readouterr().out)["workload"]["axes"]["batch_size"] == 2


def test_notebook_runs_none_of_the_files_code(shell, tmp_path):
    (tmp_path / "1_Twice.py").write_text(text("return x @ x.T") + "import sys; sys.file_was_run = True")
    shell("%definition 1_Twice.py")
    shell("%%kernel k\ndef run(x):\n    return x @ x.T")
    shell("results = %bench n=2,5 --samples 1 --warmup 0")
    assert statuses(shell.names["results"]) == ["PASSED"] * 2
    assert not hasattr(sys, "file_was_run")


def test_other_problems_need_no_worker():
    code = "import kernellab, sys; kernellab.load_problem('softmax'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "kernellab.run", "kernellab.worker", "kernellab.tools"} & set(modules)


MODELS = {
    "tied weights": (
        text(
            "return self.b(self.a(x))",
            "self.a = nn.Embedding(n, 3); self.b = nn.Linear(3, n, bias=False); self.b.weight = self.a.weight",
            inputs="[torch.randint(0, n, (5,))]",
        ),
        {"x": "int64[5]", "a_weight": "float32[n, 3]", "out": "float32[5, n]"},
    ),
    "recurrent, with nested outputs": (
        text("return self.rnn(x)", "self.rnn = nn.LSTM(3, 2, bias=False)", inputs="[torch.rand(n, 1, 3)]"),
        {"x": "float32[n, 1, 3]", "rnn_weight_ih_l0": "float32[8, 3]", "rnn_weight_hh_l0": "float32[8, 2]"}
        | {"out0": "float32[n, 1, 2]", "out1": "float32[1, 1, 2]", "out2": "float32[1, 1, 2]"},
    ),
    "attributes, and state that is overwritten": (
        text(
            "self.h.add_(x.relu_()); self.h = self.h * self.more[0]; return self.h",
            "self.h = torch.randn(n, 3); self.more = (torch.randn(()),)",
        ),
        {"x": "float32[n, 3]", "h": "float32[n, 3]", "more_0": "float32[]", "out": "float32[n, 3]"},
    ),
    "statistics that are read": (
        text("return self.bn(x)", "self.bn = nn.BatchNorm1d(3, affine=False).eval()"),
        {"x": "float32[n, 3]", "bn_running_mean": "float32[3]", "bn_running_var": "float32[3]"}
        | {"bn_num_batches_tracked": "int64[]", "out": "float32[n, 3]"},
    ),
    "statistics that are written and read": (
        text("return self.bn(x) + self.bn.running_mean", "self.bn = nn.BatchNorm1d(3, affine=False)"),
        {"x": "float32[n, 3]", "bn_running_mean": "float32[3]", "bn_running_var": "float32[3]"}
        | {"bn_num_batches_tracked": "int64[]", "out": "float32[n, 3]"},
    ),
    "awkward names and arguments": (
        text(
            "return torch.cat(pair).sum(0).mul(n) * self.out * getattr(self, '0') * (mode == 'a')",
            "self.out = nn.Parameter(torch.rand(3)); self.register_buffer('0', torch.rand(3))",
            inputs="[[torch.rand(n, 3), torch.rand(1, 3).softmax(-1)], n, 'a']",
            parameters="pair, n, mode",
        ),
        {"pair_0": "float32[n, 3]", "pair_1": "float32[1, 3]", "n_": "int64", "out": "float32[3]"}
        | {"layer_0": "float32[3]", "out_": "float32[3]"},
    ),
    "values that are read": (
        text("return x[x > 0.5].sum() * self.rate", "self.rate = torch.linspace(0, 1, 3)[1].item()"),
        {"x": "float32[n, 3]", "out": "float32[]"},
    ),
}


@pytest.mark.parametrize(("source", "expected"), MODELS.values(), ids=MODELS)
def test_the_reference_is_the_model(source, expected):
    problem = converted(source)
    assert shapes(problem) == expected
    agrees_with_the_model(problem, source)


def test_recurrent_weights_pass_bench(device):
    problem = converted(MODELS["recurrent, with nested outputs"][0])
    results = kl.bench(kl.kernel(problem.definition.reference, problem), device=device, **QUICK)
    assert only(results).status == "PASSED", results


def test_a_constructor_that_needs_the_cpu_makes_inputs_for_another_device():
    problem = converted(text("return x * self.w", "self.w = torch.from_numpy(torch.ones(3).numpy())"))
    inputs = reference(problem)[problem.definition.custom_inputs_entrypoint]({"n": 2}, torch.device("meta"))
    assert {name: (*value.shape, value.is_meta) for name, value in inputs.items()} == {
        "x": (2, 3, True),
        "w": (3, True),
    }


@slow
def test_a_pretrained_model(tmp_path, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=64, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    init = f"self.model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})"
    source = "import transformers\n" + text("return self.model(x).logits", init, inputs="[torch.randint(11, (2, n))]")
    (tmp_path / "m.py").write_text(source)
    problem = kl.load_problem(tmp_path / "m.py")
    assert shapes(problem)["out"] == "float32[2, n, 11]"
    agrees_with_the_model(problem, source)
    right = source.replace("class Model", "class ModelNew")
    kernels = [
        kl.kernel(code, problem, name=f"k{n}") for n, code in enumerate([right, right.replace("(x)", "(x // 2)")])
    ]
    results = kl.bench(*kernels, device=device, **QUICK)
    assert statuses(results) == ["PASSED", "INCORRECT_NUMERICAL"], results


def test_training_mode_is_kept_unless_it_is_random():
    init = "self.drop = nn.Dropout({}); self.bn = nn.BatchNorm1d(3)"
    steady, random = (text("return self.bn(self.drop(x)) + self.training", init.format(p)) for p in (0, 0.5))
    agrees_with_the_model(converted(steady), steady)
    agrees_with_the_model(converted(random), random, lambda model: (model.eval(), model.bn.train())[0])


def test_a_model_is_built_once_a_size_and_sees_that_sizes_constants():
    source = text("return x * twice", "built.append(n)", "n = 4; twice = 2 * n; built = []")
    names = reference(converted(source))
    assert [names["run"](torch.ones(n, 3))[0, 0] for n in (2, 2, 5, 2)] == [4, 4, 10, 4]
    assert names["built"] == [2, 5]


@pytest.mark.parametrize(
    ("source", "varying", "output"),
    [
        (text("return x.flatten()", constants="shape = (4, 6)", inputs="[torch.rand(shape)]"), 2, "shape_0 * shape_1"),
        (text("return x[::3, 0]", constants="n = 96"), 1, "(n + 2) // 3"),
        (text("return x[:, 0]", inputs="[torch.rand(2 * n + 1, 3)]"), 1, "2 * n + 1"),
        (text("return (x @ x)[0]", constants="n = m = 4", inputs="[torch.rand(n, m)]"), 1, "n"),
        (text("return x[:10, 0]"), 0, "4"),  # it follows n only so far
        (text("return x[:n, 0]", inputs="[torch.rand(99, 3)]"), 0, "4"),  # no kernel could know it
        (text("return x[0, 0]", inputs="[torch.rand(1, 8).view(1, n, -1)[:, :1]]"), 0, "2"),  # 8 / n is no line
        (text("return x[:, 0]", "self.all = nn.ParameterList(torch.ones(1) for _ in range(n))"), 0, "4"),
        ("n = 4\n" + text("return x[:, 0] * by", constants="", parameters="x, by=n"), 0, "4"),
    ],
)
def test_only_what_can_be_worked_out_varies(source, varying, output):
    problem = converted(source)
    assert (len(problem.definition.var_axes), shapes(problem)["out"]) == (varying, f"float32[{output}]")
    agrees_with_the_model(problem, source)


def test_the_small_workload_is_one_that_the_model_allows():
    source = text("return x.view(m, -1, 4096).flatten(1)", constants="m = n = 2**16", inputs="[torch.rand(m, n)]")
    assert converted(source).workloads[0].axes == {"m": 32, "n": 4096}


def test_constants():
    source = "a, b = 2 * 4, 0.5\nc = d = 3\ne = True\nf = -1\ng = a + c\nh = 1\nh += d\ni = [5, a]"
    constants = Constants(source)
    assert constants.values == {"a": 8, "c": 3, "d": 3, "i_0": 5}
    assert constants.changeable == ["a", "c", "i_0"]
    exec(f"{source}\n{constants.resizer(['a'])}_resize([1])", names := {})
    assert (names["g"], names["i"]) == (4, [5, 1])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (text("return x + torch.randn_like(x)"), r"(?s)draws random numbers.*m\.py, line 8"),
        (text("return x * w", constants="n = 4; w = torch.rand(3)"), r"(?s)the global w.*m\.py, line 8"),
        (text("return x", inputs="torch.rand(3)"), r"(?s)get_inputs must return a list.*m\.py, line 10"),
        (text("return x[x > 0].sum()", constants="n = 2**40"), r"(?s)needs its tensors' values.*m\.py, line 8"),
        (text("return torch.fft.fft(x)"), "out is complex64"),
        (text("return self.a(x)", "self.a = nn.LazyLinear(2)"), "lazy module"),
        (text("pass"), "returns nothing"),
        (text("return x") + "def run(): pass", "defines run"),
        (text("return x") + "Model = 3", "subclass of torch.nn.Module"),
    ],
)
def test_models_that_make_no_problem(source, message):
    with pytest.raises(BadInput, match=message):
        converted(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (MODEL_NEW, "has no Model or get_inputs or get_init_inputs. If it is a kernel"),
        ("x = (", r"(?s)SyntaxError.*m\.py, line 1"),
        (text("return x.nothing"), r"(?s)AttributeError.*m\.py, line 8\n    return x.nothing$"),
        (text("return x.nothing") + "torch.allclose = print", r"(?s)AttributeError.*m\.py, line 8"),
        (text("return x") + "import os; os._exit(3)", "3"),
    ],
)
def test_files_that_fail(source, message, tmp_path):
    (tmp_path / "m.py").write_text(source)
    with pytest.raises(BadInput, match=message):
        kl.load_problem(tmp_path / "m.py")


def test_paths_that_nearly_name_a_file(block_file):
    with pytest.raises(BadInput, match=r"Did you mean 7_Block\.py"):
        kl.load_problem(block_file.with_name("7_block.py"))
    with pytest.raises(BadInput, match=r"name its file, as in .*7_Block\.py"):
        kl.load_problem(block_file.parent)


def test_model_new_that_does_not_fit(block):
    with pytest.raises(BadInput, match=r"not from a KernelBench file\. Add `def run"):
        kl.kernel(MODEL_NEW, kl.load_problem("softmax"))
    kernel = kl.kernel(MODEL_NEW.replace("stride=stride", "stride=stride, bias=False"), block)
    message = only(kl.bench(kernel, axes=TINY, device="cpu", **QUICK)).message
    assert "conv.bias[5]" in message
    assert "Or define run" in message


def doubled_layer(init, forward):
    layer = "self.a = nn.Linear(3, 8, bias=False)"
    new = text(f"return {forward}", f"{layer}; {init}").replace("class Model", "class ModelNew")
    kernel = kl.kernel(new, converted(text("return 2 * self.a(x)", layer)))
    return only(kl.bench(kernel, device="cpu", check_only=True))


@pytest.mark.parametrize(
    ("init", "forward", "status"),
    [
        (
            "self.two = torch.tensor(2.0); self.spare = torch.empty(99)",
            "self.a(x) * self.two",
            "PASSED",
        ),
        ("self.doubled = 2 * self.a.weight.data", "x @ self.doubled.T", "UNSUPPORTED"),
        ("self.a.weight.data *= 2", "self.a(x)", "UNSUPPORTED"),
    ],
)
def test_model_new_may_have_tensors_of_its_own_unless_they_come_from_the_weights(init, forward, status):
    result = doubled_layer(init, forward)
    assert result.status == status and (status == "PASSED" or "constructor cannot prepare" in result.message)


@pytest.mark.parametrize(
    ("init", "scale", "status"),
    [
        ("self.two = torch.ones(8) * 2", "self.two", "RUNTIME_ERROR"),
        ("self.two = torch.full_like(self.a.weight[:, 0], 2)", "self.two", "RUNTIME_ERROR"),
        ("self.two = torch.ones(8) * 2", "self.two.to(x.device)", "PASSED"),
        ("self.two = torch.ones(8).cuda() * 2", "self.two", "PASSED"),
        ("self.two = torch.ones(()) * 2", "self.two", "PASSED"),
        ("self.register_buffer('two', torch.ones(8) * 2)", "self.two", "PASSED"),
        ("self.two = nn.Parameter(torch.ones(8) * 2)", "self.two", "PASSED"),
    ],
)
def test_what_model_new_computes_in_its_constructor_is_on_the_host_until_it_is_moved(init, scale, status):
    result = doubled_layer(init, f"self.a(x) * {scale}")
    assert result.status == status and (status == "PASSED" or "in the host's memory" in result.message)
