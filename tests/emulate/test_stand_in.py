"""Code that was written for a GPU. Where it takes `gpu`, it also runs on a real one."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl
from support import CUDA_ADD, TRITON_ADD, kernel, only, problem

import kernellab as kl
from kernellab.errors import KernelFault

GRAPHED = (
    TRITON_ADD.replace("def run(", "def launch(")
    + """
DEVICE = triton.runtime.driver.active.get_active_torch_device()
SMS = torch.cuda.get_device_properties(DEVICE).multi_processor_count
graphs = {}

def run(x, y):
    if not (torch.cuda.is_available() and x.is_cuda and x.device == DEVICE and SMS):
        return x
    if len(x) not in graphs:
        a, b, out = torch.empty(3, len(x), device="cuda")
        with torch.cuda.device(x.device), torch.cuda.stream(side := torch.cuda.Stream()):
            launch(a, b, out)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launch(a * 2, b, out)
            result = out - a
        graphs[len(x)] = graph, a, b, result
    graph, a, b, result = graphs[len(x)]
    a.copy_(x), b.copy_(y)
    graph.replay()
    return result.clone()
"""
)


@pytest.fixture
def emulated():
    """Overrides the folder's."""


@pytest.fixture
def gpu(device):
    with kl.cuda_stand_in() if device == "cpu" else nullcontext():
        yield


def test_a_solution_and_a_reference_take_their_gpu_paths(device):
    reference = 'def run(x: "float32[N]", y: "float32[N]") -> "float32[N]": return x.cuda() + y.to("cuda:0")'
    graphed = kernel(GRAPHED, problem(reference))
    evaluation = only(kl.bench(graphed, device=device, samples=6))
    assert evaluation.status == "PASSED" and not evaluation.findings, evaluation.message
    x, y = torch.randn(2, 100, device=device)
    torch.testing.assert_close(graphed(x, y), x + y)
    assert x.is_cuda == (device != "cpu")


def test_nothing_leaks_even_after_an_error():
    owners = [torch, torch.cuda, torch.Tensor, torch.accelerator, torch.autocast]
    before, has_gpu = [dict(vars(owner)) for owner in owners], torch.cuda.is_available()
    with pytest.raises(ZeroDivisionError), kl.cuda_stand_in():
        with kl.cuda_stand_in():
            kept = torch.cuda.is_available
        x = torch.ones(2, device="cuda")
        assert x.is_cuda and kept()
        raise ZeroDivisionError
    assert all(
        vars(owner)[name] is value for owner, was in zip(owners, before, strict=True) for name, value in was.items()
    )
    assert "is_cuda" not in vars(torch.Tensor) and x.device == torch.device("cpu") and kept() == has_gpu


def test_ways_to_name_the_gpu(gpu):
    x = torch.arange(4.0, device="cuda")
    with torch.device("cuda"):
        by_default = torch.ones(2)
    made = [
        *(by_default, torch.ones(2).cuda(), torch.ones(2).to(device=0), x.new_zeros(2, device=str(x.device))),
        torch.rand(2, device=torch.device("cuda", 0), generator=torch.Generator("cuda").manual_seed(1)),
        torch.ops.aten.empty([2], device=x.device),
        torch.nn.Linear(4, 2, device="cuda").to("cuda").cuda()(x),
        torch.ones(2, pin_memory=True).to("cuda", torch.half, non_blocking=True),
    ]
    assert all(each.is_cuda and each.device == torch.device("cuda:0") == x.device for each in made)
    assert (x.device.type, x.device.index, f"{x.device}", x.get_device()) == ("cuda", 0, "cuda:0", 0)
    assert torch.empty(2, device="meta").device.type == "meta"
    assert (
        torch.cuda.get_device_capability() >= (7, 0)
        and triton.runtime.driver.active.get_current_target().backend == "cuda"
    )
    assert torch.mm(x[None].bfloat16(), x[:, None].bfloat16(), out_dtype=torch.float32).dtype == torch.float32
    with torch.autocast("cuda", torch.bfloat16):
        assert (x[None] @ x[:, None]).dtype == torch.bfloat16


def doubled(x):
    return torch.zeros(2, device=x.device) + 2 * x.to(torch.float32)


def test_a_file_that_was_saved_on_a_gpu_loads(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    torch.save({"table": torch.arange(3)}, tmp_path / "table.pt")
    table = torch.load(tmp_path / "table.pt")["table"]
    assert table.is_cuda and table.tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchs_compilers_still_work(gpu):
    x = torch.ones(2, device="cuda")
    for function in (torch.jit.script(doubled), torch.compile(doubled, backend="aot_eager", fullgraph=True)):
        assert function(x).tolist() == [2, 2]


FIRST_COMPILED_UNDER_THE_STAND_IN = """
import torch, kernellab
def compiled(function):
    return torch.compile(function, backend="eager", fullgraph=True)(torch.ones(2)).tolist()
with kernellab.cuda_stand_in():
    print(compiled(lambda x: x.to("cuda").cuda().to(x.device).to(torch.half) + torch.ones(2, device="cuda")))
print(compiled(lambda x: torch.zeros_like(x) + torch.Tensor.new_ones(x, 2) * sum(map(int, "12"))))
"""


def test_torchs_compilers_are_unharmed_by_an_import_under_the_stand_in():
    done = subprocess.run([sys.executable, "-c", FIRST_COMPILED_UNDER_THE_STAND_IN], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[2.0, 2.0]", "[3.0, 3.0]"], done.stderr


def test_events_time_what_is_between_them(gpu):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.ones(1000, device="cuda").sum()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_a_capture_runs_nothing_and_a_replay_sees_new_values(gpu):
    cuda_add, triton_add = kernel(CUDA_ADD), kernel(TRITON_ADD)
    x, count = torch.ones(100, device="cuda"), torch.zeros(100, device="cuda")
    cuda_add(x, x), triton_add(x, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        triton_add.add[(1,)](count, x, count, 100, BLOCK=128)
        count[:50] *= 2
        result = cuda_add(count, x[torch.arange(100, device="cuda")])
        result.unsqueeze_(0)
    assert not count.any()
    graph.replay()
    x.fill_(10)
    graph.replay()
    assert count[[0, 99]].tolist() == [24, 11] and result[0, [0, 99]].tolist() == [34, 21]


WAITS = ["x.sum().item()", "x[x > 0]", "torch.cuda.synchronize()", "x.tolist()", "x.cpu()", "torch.ones(2).cuda()"]


@pytest.mark.parametrize("wait", [*WAITS, "torch.tensor([1], device='cuda')"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_capture_refuses_to_wait_and_does_not_outlive_the_stand_in(wait, mode):
    with pytest.raises(KernelFault, match="cannot capture"), kl.cuda_stand_in(), mode():
        x = torch.ones(4, device="cuda")
        lengths = torch.tensor([2, 3])
        torch.cuda.set_stream(torch.cuda.Stream())
        torch.cuda.CUDAGraph().capture_begin()
        assert torch.tensor(4.0).sqrt().item() == 2 and (lengths * 2)[1].item() == 6
        eval(wait, {"torch": torch, "x": x})
    assert not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize(
    ("stream", "fault", "said"),
    [
        ("Stream()", "x.sum().item()", "cannot capture"),
        ("Stream()", "1 / 0", "ZeroDivisionError"),
        ("default_stream()", "pass", "on the default stream"),
    ],
)
def test_a_fault_during_a_capture_is_the_verdict(stream, fault, said):
    begins = f"torch.cuda.set_stream(torch.cuda.{stream}); torch.cuda.CUDAGraph().capture_begin()"
    evaluation = only(kl.bench(kernel(f"def run(x, y): {begins}; {fault}"), device="cpu"))
    assert evaluation.status == "RUNTIME_ERROR" and said in evaluation.message


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_graph_may_have_a_compiled_function():
    with kl.cuda_stand_in():
        double, x = torch.compile(lambda x: x * 2, backend="eager"), torch.ones(2, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = double(x)
        x.fill_(3), graph.replay()
    assert result.tolist() == [6, 6]


def test_a_graph_may_have_a_sparse_operand():
    with kl.cuda_stand_in():
        x, weight = torch.ones(2, 2, device="cuda"), torch.eye(2, device="cuda").to_sparse()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = weight @ x
        x.fill_(3), graph.replay()
    assert result.tolist() == [[3, 3], [3, 3]]


def test_a_capture_leaves_statistics_and_random_numbers_alone():
    with kl.cuda_stand_in():
        norm, x, state = torch.nn.BatchNorm1d(3).cuda(), torch.ones(4, 3).cuda(), torch.get_rng_state()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            norm(x + torch.rand(4, 3, device="cuda"))
    assert not norm.running_mean.any() and torch.equal(state, torch.get_rng_state())


def test_transfers_copy_and_nothing_else_does(gpu, tmp_path):
    x = torch.ones(2, device="cuda")
    for host in (x.cpu(), x.to("cpu")):
        host.add_(1)
        host.cuda().add_(1), host.to("cuda").add_(1)
        assert host.tolist() == [2, 2] and host.cpu() is host
    assert x.tolist() == [1, 1] and x.cuda() is x and x.to(x.device) is x
    torch.save({"x": x, "device": x.device}, tmp_path / "saved")
    assert all(torch.load(tmp_path / "saved", map_location=place)["x"].is_cuda for place in ("cuda", x.device))
    with x.device, torch.autocast("cuda"):
        assert (x[None] @ x[:, None]).dtype == torch.float16


def test_a_launch_by_address_and_one_inside_torch_compile():
    add = kernel(TRITON_ADD).add

    @torch.compile(backend="eager")
    def compiled(x):
        add[(1,)](x, x, out := torch.empty_like(x), 100, BLOCK=128)
        return out + 1

    with kl.cuda_stand_in():
        x, out = torch.ones(100, device="cuda"), torch.zeros(100, device="cuda")
        assert compiled(x).unique().tolist() == [3]
        add.warmup(x, x, out, 100, BLOCK=128, grid=(1,))[1, 1, 1](x.data_ptr(), x.data_ptr(), out.data_ptr(), 100, 128)
        assert out.unique().tolist() == [2]


@triton.jit
def through_table(table, out, N: tl.constexpr):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.sum(tl.load(source + tl.arange(0, N))))


def test_a_table_of_pointers_is_followed_and_checked():
    with kl.cuda_stand_in():
        parts, out = [torch.full((4,), n, device="cuda") for n in (1.0, 2.0)], torch.empty(2, device="cuda")
        table = torch.tensor([part.data_ptr() for part in parts], device="cuda")
        through_table[(2,)](table, out, 4)
        assert out.tolist() == [4, 8]
        with pytest.raises(KernelFault, match="in none of the tensors"):
            through_table[(2,)](table, out, 8)
