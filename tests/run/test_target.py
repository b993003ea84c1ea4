"""Without a GPU, what the target would refuse is refused."""

import pytest
import torch
from support import CUDA_ADD, TRITON_ADD, kernel, needs_triton, only, problem

import kernellab as kl
from kernellab.errors import KernelFault

pytestmark = needs_triton

PRODUCT = """
def run(a: "float16[64, K]", b: "float16[K, 64]") -> "float16[64, 64]":
    return a @ b
"""
TILED = """
@triton.jit
def product(a, b, out, K, STEP: tl.constexpr):
    r, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, K, STEP):
        k = start + tl.arange(0, STEP)
        total += tl.dot(tl.load(a + r[:, None] * K + k), tl.load(b + k[:, None] * 64 + r))
    tl.store(out + r[:, None] * 64 + r, total)

def run(a, b, out):
    product[(1,)](a, b, out, a.shape[1], STEP={step}, num_stages={stages})
"""


def verdict(source, for_problem=None, **settings):
    return only(kl.bench(kernel(source, for_problem), device="cpu", check_only=True, **settings))


def test_shared_memory_is_held_against_the_target():
    source, on = TILED.format(step=256, stages=3), problem(PRODUCT, "K=512")
    assert verdict(source, on).status == "PASSED"
    refused = verdict(source, on, target="l4")
    assert refused.status == "RUNTIME_ERROR"
    assert "131,072 bytes of shared memory, and the L4 (sm_89) allows 101,376" in refused.message
    assert "kernel k, line 10" in refused.message and "fewer num_stages" in refused.message


def test_a_direct_call_is_refused_too_and_a_kernel_may_catch_tritons_error():
    source, on, x = TILED.format(step=512, stages=4), problem(PRODUCT, "K=512"), torch.ones(64, 512).half()
    with pytest.raises(KernelFault, match="the H100"):
        kernel(source, on)(x, x.T.contiguous())
    careful = source.replace("def run", "def greedy") + (
        "\ndef run(a, b, out):\n    try:\n        greedy(a, b, out)\n"
        "    except triton.OutOfResources:\n        product[(1,)](a, b, out, a.shape[1], STEP=256)\n"
    )
    assert verdict(careful, on).status == "PASSED"


def test_a_kernel_that_asks_is_told_of_the_target():
    asks = "def run(x, y):\n    assert torch.cuda.get_device_capability() == (7, 5)\n    return x + y"
    assert verdict(asks, target="t4").status == "PASSED" and verdict(asks).status == "RUNTIME_ERROR"


@pytest.mark.parametrize(
    ("old", "new", "status", "said"),
    [
        ("x + i, i < n", 'x + i, i < n, cache_modifier=".cg", eviction_policy="evict_last"', "COMPILE_ERROR", "ptxas"),
        ("BLOCK=128", "BLOCK=128, num_warps=64", "RUNTIME_ERROR", "2,048 threads in a block"),
    ],
)
def test_what_ptxas_or_the_driver_refuses(old, new, status, said):
    refused = verdict(TRITON_ADD.replace(old, new))
    assert refused.status == status and said in refused.message and "line 7" in refused.message


def test_what_only_the_gpus_passes_refuse_fails_though_its_result_is_right():
    useless = "tl.where(i < 0, i.to(tl.float32).to(tl.float8e4nv, fp_downcast_rounding='rtz').to(tl.float32), 0) +"
    refused = verdict(TRITON_ADD.replace("out + i,", f"out + i, {useless}"))
    assert refused.status == "COMPILE_ERROR" and "cannot compile add for the H100" in refused.message


def test_a_cuda_block_with_too_many_registers():
    hungry = CUDA_ADD.replace("256", "1024").replace(
        "    if (i < N) out[i] = x[i] + y[i];",
        """float held[96], sum = 0;
        _Pragma("unroll") for (int j = 0; j < 96; j++) held[j] = x[j];
        for (int turn = 0; turn < N; turn++) _Pragma("unroll") for (int j = 0; j < 96; j++) held[j] *= y[turn];
        _Pragma("unroll") for (int j = 0; j < 96; j++) sum += held[j];
        if (i < N) out[i] = N < 0 ? sum : x[i] + y[i] + (sum == 12345.f);""",
    )
    refused = verdict(hungry)
    assert refused.status == "RUNTIME_ERROR" and "1,024 threads need" in refused.message


ADDING_ZEROS = TRITON_ADD.replace("def run(x, y, out)", "def launch(x, y, out)") + (
    "def run(x, y, out):\n    n = len(x)\n    launch(x + y, {}, out)"
)


@pytest.mark.parametrize(
    "zeros",
    [
        "torch.zeros(n)",
        "(torch.arange(n) * 0).float()",
        "torch.zeros(2 * n)[n:]",
        "(x * 0).cpu()",
        "torch.zeros(n, device='cpu')",
        "torch.from_numpy(torch.zeros(n).numpy())",
        "torch.zeros_like(x.cpu())",
        "torch.zeros(n, device=torch.device('cpu'))",
        "(x * 0).to(torch.device('cpu'))",
        "torch.zeros(n, device=torch.ones(1).device)",
        "torch.nn.LayerNorm(n).bias",
        "torch.nn.LayerNorm(n).cuda().to('cpu').bias",
        "torch.Tensor([0] * n)",
        "torch.FloatTensor(n).zero_()",
        "(x * 0).type(torch.FloatTensor)",
    ],
)
def test_a_tensor_in_the_hosts_memory_is_refused(zeros):
    refused = verdict(ADDING_ZEROS.format(zeros))
    assert refused.status == "RUNTIME_ERROR" and refused.message.startswith("y would be in the host's memory")


KEPT = {
    "from its top level": "Z = {}\n" + ADDING_ZEROS.format("Z"),
    "from its first call": "import functools\nzeros = functools.cache(lambda: {})\n" + ADDING_ZEROS.format("zeros()"),
}


@pytest.mark.parametrize("how", KEPT)
@pytest.mark.parametrize(
    ("zeros", "said"),
    [
        ("torch.arange(100.0) * 0", "y would be in the host's memory"),
        ("(torch.arange(100.0) * 0).cuda()", None),
        ("torch.nn.LayerNorm(100).double().float().bias", "y would be in the host's memory"),
        ("torch.nn.LayerNorm(100).cuda().double().float().bias", None),
        ("torch.jit.trace(lambda a: a * 2, z := torch.zeros(100, device='cuda'))(z)", None),
        ("torch.set_default_tensor_type(torch.cuda.FloatTensor) or torch.zeros(100) * 2", None),
        ("torch.zeros(100, device='cuda') + torch.zeros(100)", "add is given a tensor on the GPU and one"),
        ("torch.empty(100, device='cuda')", "memory that nothing had written"),
    ],
)
def test_a_tensor_that_is_kept_is_watched_as_it_is_made(how, zeros, said):
    found = verdict(KEPT[how].replace("{}", zeros))
    assert found.status == "PASSED" if said is None else said in found.message, found.message


@pytest.mark.parametrize(
    ("result", "is_refused"),
    [
        ("x + y + torch.zeros(len(x))", True),
        ("(x + y).where(torch.arange(len(x)) >= 0, 0)", True),
        ("torch.cat([x + y, torch.zeros(1)])[:-1]", True),
        ("(x + y).index_select(0, torch.arange(len(x)))", True),
        ("torch.zeros_like(x).scatter_add(0, torch.arange(len(x)), x + y)", True),
        ("(x + y).masked_fill(torch.zeros(len(x), dtype=torch.bool), 0)", True),
        ("x + y + 0 * torch.layer_norm(x, x.shape, torch.ones(len(x)))", True),
        ("x + y + torch.zeros(2)[(x > 0).long()]", True),
        ("(x + y).index_put((torch.arange(len(x)),), torch.zeros(len(x)), True)", True),
        ("torch.zeros_like(x).index_put((torch.arange(len(x)),), x + y)", False),
        ("(x + y).view_as(torch.zeros(len(x)))", False),
        ("x + y + torch.zeros(())", False),
        ("x + y + torch.cuda.FloatTensor([0]) + torch.zeros(1).type('torch.cuda.FloatTensor')", False),
        ("torch.compile(lambda x: x + torch.zeros(len(x)), backend='eager')(x + y)", True),
        ("torch.compile(lambda x, h: x + h.to(x.device), backend='eager')(x + y, torch.zeros(len(x)))", False),
        ("x + y + 0 * torch.nn.Linear(len(x), 1)(x)", True),
        ("x + y + 0 * torch.nn.Linear(len(x), 1).to(x.device)(x)", False),
        ("x + y + 0 * torch.nn.GRU(len(x), 1).cuda()(x[None])[0][0]", False),
        ("x + y + torch.zeros(len(x), device=torch.device(x.device)) * (x.device != torch.device('cpu'))", False),
        ("x + y + torch.zeros(len(x)).pin_memory()", True),
        ("x + y + (h if (h := torch.zeros(len(x)).pin_memory()).is_cuda or not h.is_pinned() else h.cuda())", False),
        ("x + torch.autograd.grad(((w := x.clone().requires_grad_()).cpu() * y.cpu()).sum(), w)[0]", False),
        ("x + torch.autograd.grad((((w := x.cpu().requires_grad_()) * 1).cuda() * y).sum(), w)[0].cuda()", False),
        ("x + y + (h if (h := torch.zeros(len(x))).device == x.device or h.is_cuda else h.cuda())", False),
        ("((h := torch.zeros(len(x))) + (x + y).to(h.device)).cuda()", False),
        ("x + y + torch.zeros(len(x)).type(x.type())", False),
        ("(x + y)[torch.arange(len(x))]", False),
        ("x + y + torch.empty_like(x).copy_(torch.zeros(len(x)))", False),
        ("((x + y).cpu() + torch.zeros(len(x))).to(x.device)", False),
        ("(torch.from_numpy((x + y).cpu().numpy()) + torch.zeros(len(x))).to(x.device)", False),
    ],
)
def test_torchs_operators_refuse_a_mix_of_devices_where_a_gpu_does(result, is_refused, device):
    found = only(kl.bench(kernel(f"import torch\ndef run(x, y):\n    return {result}"), device=device, budget=0))
    assert found.status == ("RUNTIME_ERROR" if is_refused else "PASSED"), found.message
    assert not (is_refused and device == "cpu") or ("device=x.device" in found.message and "line 3" in found.message)


@pytest.mark.parametrize(
    ("fullgraph", "body", "status"),
    [
        (False, "assert x.is_cuda and isinstance(x.device, torch.device); return x + y", "PASSED"),
        (False, "assert x.device.type == 'cuda'; return x + y", "PASSED"),
        (True, "assert x.is_cuda and y.is_cuda; return x + y", "PASSED"),
        (True, "assert x.is_cuda and x.dim() == 2; return x + y", "RUNTIME_ERROR"),
        (True, "assert x.is_cuda; return x - y", "INCORRECT_NUMERICAL"),
        (True, "assert x.dim() == 1; torch._dynamo.graph_break(); return x + y", "RUNTIME_ERROR"),
        (True, "return x + y if x.is_cuda else y + x", "PASSED"),
        (True, "return x - y if x.device.type == 'cuda' else x + y", "INCORRECT_NUMERICAL"),
    ],
)
def test_compiled_code_that_asks_where_its_tensors_are(fullgraph, body, status):
    found = verdict(f"@torch.compile(backend='eager', fullgraph={fullgraph})\ndef run(x, y):\n    {body}")
    assert found.status == status, found.message


@pytest.mark.parametrize(
    ("top", "result", "said"),
    [
        ("@torch.jit.script\ndef moved(w, x):\n    assert x.is_cuda\n    return w.to(x.device)", "moved(HOST, x)", ""),
        ("def made(x):\n    with x.device:\n        return torch.zeros(100)", "made(x)", ""),
        ("CPU = torch.device('cpu')", "HOST.to(torch.device(x.device))", ""),
        ("CPU = torch.device('cpu')", "torch.zeros(100, device=torch.Generator('cuda').device)", ""),
        ("CPU = torch.device('cpu')", "torch.zeros(\n100,\ndevice=CPU)", "host's memory"),
        ("", "torch.compile(lambda x: x * HOST, backend='eager')(x)", "host's memory"),
        ("", "torch.compile(lambda x: x * HOST.to(x.device), backend='eager')(x)", ""),
        ("", "torch.compile(lambda x: x * torch.zeros(100).cuda(), backend='eager')(x)", ""),
        ("import copy", "copy.deepcopy(HOST)", "host's memory"),
        ("import copy", "copy.deepcopy(HOST.cuda())", ""),
        ("", "x.numpy().sum() * 0", "Tensor.cpu()"),
        ("import numpy", "numpy.asarray(x).sum() * 0", "Tensor.cpu()"),
        ("", "float(x.numpy(force=True).sum() + x.cpu().numpy().sum()) * 0", ""),
    ],
)
def test_where_a_tensor_is_in_other_words(top, result, said):
    found = verdict(f"HOST = torch.zeros(100)\n{top}\ndef run(x, y):\n    return x + y + {result}")
    assert (found.status == "PASSED") == (not said) and said in found.message, found.message


def test_a_subclass_that_cannot_be_watched_is_no_fault_of_the_kernels():
    source = "class Own(torch.Tensor): pass\ndef run(x, y): return MAKE.as_subclass(torch.Tensor) + y"
    assert verdict(source.replace("MAKE", "Own(x)")).status == "UNSUPPORTED"
    assert verdict(source.replace("MAKE", "x.as_subclass(Own)")).status == "PASSED"


def test_every_way_of_putting_a_tensor_on_the_gpu_works():
    ways = """
    host = torch.zeros(n)
    module = lambda: torch.nn.ParameterList([torch.zeros(n)])
    with torch.device("cuda"):
        by_default, taken = torch.zeros(n), torch.as_tensor(host)
    for zeros in (
        taken,
        by_default, host.cuda(), host.to(x), host.to(x.device), host.to("cuda", torch.float32), host.type_as(x),
        host.to(torch.device(x.device)), host.to(device=0), host.pin_memory(), torch.zeros(n, pin_memory=True),
        torch.as_tensor(host, device=x.device), torch.zeros_like(host, device="cuda"), x.new_zeros(n),
        torch.zeros(n, device=torch.device(x.device)), x * torch.tensor(0.0), torch.empty_like(x).copy_(host),
        host.half().type_as(x), module().cuda()[0], module().to(x.device)[0], module().to("cuda")[0],
    ):
        launch(x + y, zeros, out)
    """
    result = verdict(ADDING_ZEROS.replace("    launch(x + y, {}, out)", ways))
    assert result.status == "PASSED", result.message


def test_a_cuda_kernel_cannot_reach_the_hosts_memory_either():
    add = kl.kernel(CUDA_ADD.partition("\n")[2], name="k").add
    with kl.cuda_stand_in(), pytest.raises(KernelFault, match="that tensor is on the CPU"):
        add[1, 32](torch.ones(4, device="cuda"), torch.ones(4), torch.ones(4, device="cuda"), 4)
