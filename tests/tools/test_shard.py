import itertools
import os
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file
from support import is_alive, kernel, needs_triton, only, problem, slow, statuses, wait_for

import kernellab as kl
from kernellab.errors import BadInput
from kernellab.spec.mesh import Mesh
from kernellab.spec.problem import local_axes, local_definition
from kernellab.tools.shard.tensors import joined, shard
from kernellab.worker.messages import scratch_prefix

QUICK = {"samples": 2, "warmup": 0}
PRODUCT = "def run(x, w):\n    return x @ w"
ALL_REDUCE = """
import torch.distributed as dist

def run(x, w, rank):
    out = x @ w
    {}
    dist.all_reduce(out)
    return out
"""


def linear(mesh, x="", w="", out="", axes="M=8 K=64 N=32"):
    source = f'def run(x: "float32[M, K] {x}", w: "float32[K, N] {w}") -> "float32[M, N] {out}":\n    return x @ w'
    return problem(source, axes, name="linear", mesh=mesh)


def wrong_on(rank, sharded, name="k"):
    return kernel(f"def run(x, w, rank):\n    return x @ w * (1.5 if rank == {rank} else 1)", sharded, name)


@pytest.mark.parametrize(
    ("mesh", "x", "w", "out", "local"),
    [
        (2, "", "S[1]", "S[1]", "(8, 64), (64, 16)"),
        (4, "R", "S[1]", "S[1]", "(8, 64), (64, 8)"),
        (2, "S[1]", "S[0]", "P", "(8, 32), (32, 32)"),
        (4, "S[-1]", "S[0]", "P", "(8, 16), (16, 32)"),
        ("2x2", "S[0], R", "R, S[1]", "S[0], S[1]", "(4, 64), (64, 16)"),
        ((2, 2), "R, S[1]", "S[1], S[0]", "S[1], P", "(8, 32), (32, 16)"),
        (2, "P", "", "P", "(8, 64), (64, 32)"),
    ],
)
def test_parallel_linear_layers_and_a_fault_on_one_rank(mesh, x, w, out, local, device):
    sharded = linear(mesh, x, w, out)
    right = kernel(f"def run(x, w):\n    assert (x.shape, w.shape) == ({local})\n    return x @ w", sharded, "right")
    results = kl.bench(right, wrong_on(1, sharded), device=device, **QUICK)
    good, bad = (trace.evaluation for trace in results.traces)
    assert statuses(results) == ["PASSED", "INCORRECT_NUMERICAL"] and not good.findings
    (breakdown,) = good.performance.breakdowns
    assert len(breakdown.parts) == len(Mesh.of(mesh).ranks)
    assert sum(part.latency_ms for part in breakdown.parts) == pytest.approx(good.performance.latency_ms)
    assert bad.sharding.wrong_ranks == [1] and "out is wrong on rank 1, and right on the other" in bad.message
    assert "✗1" in repr(results) and "time per rank" in repr(results)


def test_replicas_must_agree_and_other_faults_name_their_rank():
    whole, split = linear(4), linear(4, w="S[1]", out="S[1]")
    drifting = kernel("def run(x, w, rank):\n    return x @ w * (1 + 1e-6 * rank)", whole, "drifting")
    off, near = (trace.evaluation for trace in kl.bench(wrong_on(3, whole), drifting, device="cpu", **QUICK).traces)
    assert "replicas of out disagree: it is wrong on rank 3" in off.message
    assert (near.status, [finding.kind for finding in near.findings]) == ("PASSED", ["replicas differ"])
    faults = {
        "return x @ w if rank != 2 else 1 / 0": ("RUNTIME_ERROR", "On rank 2: ZeroDivisionError"),
        "return (x @ w).repeat(1, 1 + (rank == 2))": (
            "INCORRECT_SHAPE",
            "On rank 2: out has shape [8, 16], and should",
        ),
        "return None if rank == 2 else x @ w": ("INCORRECT_SHAPE", "On rank 2: run returned None"),
        "return (x @ w, x.add_(rank == 2))[0]": ("INCORRECT_NUMERICAL", "x was changed by rank 2"),
        "return __import__('os').abort() if rank == 2 else x @ w": ("RUNTIME_ERROR", "On rank 2: The kernel crashed"),
        "torch.distributed.all_reduce(x)": ("UNSUPPORTED", "--ranks processes"),
    }
    kernels = [kernel(f"def run(x, w, rank):\n    {body}", split, f"k{at}") for at, body in enumerate(faults)]
    for trace, (status, words) in zip(kl.bench(*kernels, device="cpu", **QUICK).traces, faults.values(), strict=True):
        assert (trace.evaluation.status, words in trace.evaluation.message) == (status, True), trace.evaluation.message
        assert trace.evaluation.sharding.wrong_ranks == ([] if status == "UNSUPPORTED" else [2])


def test_a_rank_that_hangs_in_its_turn_is_named():
    stuck = kernel("def run(x, w, rank):\n    while rank == 1: pass\n    return x @ w", linear(4))
    result = only(kl.bench(stuck, device="cpu", timeout=1))
    assert (result.status, result.sharding.wrong_ranks) == ("TIMEOUT", [1])
    assert result.message.startswith("On rank 1: The kernel was still running") and "while rank == 1" in result.message


def test_a_pipeline_hands_each_rank_on_to_its_stages():
    split = linear(2, w="S[1]", out="S[1]")
    right, wrong = kernel(PRODUCT, split, "right"), wrong_on(1, split)

    def spoil(out, rank):
        return out + rank

    chains = {"a": [right, torch.clone], "b": [wrong], "c": [kl.Pipeline([wrong])], "d": [right, spoil]}
    pipelines = [kl.Pipeline(stages, name=name, problem=split) for name, stages in chains.items()]
    traces = kl.bench(*pipelines, device="cpu", check_only=True).traces
    assert [(trace.passed, trace.evaluation.sharding.wrong_ranks) for trace in traces] == [
        (True, []),
        *[(False, [1])] * 3,
    ]
    with pytest.raises(ValueError, match="needs a problem with a mesh"):
        kl.bench(kl.Pipeline([right]))


def test_a_forgotten_reduction_and_a_function_that_is_not_linear():
    forgot = kernel(PRODUCT, linear(2, "S[1]", "S[0]"))
    assert "place it as P, or all-reduce it" in only(kl.bench(forgot, device="cpu")).message
    relu = problem('def run(x: "float32[N] P") -> "float32[N] P":\n    return x.relu()', mesh=2)
    assert "cannot be told" in only(kl.bench(kernel(relu.definition.reference, relu), device="cpu")).message


@needs_triton
def test_cuda_and_triton_see_local_sizes_and_their_rank(device):
    source = 'def run(x: "float32[N] S[0]") -> "float32[N] S[0]":\n    return x + torch.arange(len(x), device=x.device)'
    ramp = problem(source, "N=64", mesh=4)
    cuda = """
    // launch: grid=1, block=N
    __global__ void ramp(const float* x, float* out, int N, int rank) {
        out[threadIdx.x] = x[threadIdx.x] + rank * N + threadIdx.x;
    }"""
    triton = """
    @triton.jit
    def ramp(x, out, start, N: tl.constexpr):
        tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)) + start + tl.arange(0, N))

    def run(x, out, rank):
        ramp[(1,)](x, out, rank * len(x), len(x))"""
    kernels = [kernel(cuda, ramp, "in_cuda"), kernel(triton, ramp, "in_triton")]
    results = kl.bench(*kernels, baseline=kernels[1], device=device, **QUICK)
    assert results.passed, results
    for candidate in kernels:
        assert candidate(torch.zeros(2, device=device), rank=3).tolist() == [6, 7]
    with pytest.raises(BadInput, match="no rank 4 among 4"):
        kernels[0](torch.zeros(2, device=device), rank=4)


def test_an_axis_that_is_split_in_one_place_only_keeps_its_whole_size(tmp_path):
    gathered = linear(4, "S[1]", "S[0]", "S[0]", "M=8 K=64 N=32")
    local = local_definition(gathered.definition)
    assert [str(spec) for spec in (local.inputs | local.outputs).values()] == [
        "float32[M, K]", "float32[K, N]", "float32[M // 4, N]"
    ]  # fmt: skip
    assert local_axes(gathered.definition, gathered.workloads[0].axes, 1) == {"M": 8, "K": 16, "N": 32, "rank": 1}
    gathered.save(tmp_path)
    assert kl.load_problem(tmp_path).definition == gathered.definition
    assert "| 0 | 1 | 2 | 3 |" in repr(gathered) and "| 0+1 |" in repr(linear(2, out="P"))


def test_two_processes_with_an_all_reduce():
    reduced = kernel(ALL_REDUCE.format("print('hello from', rank)"), linear(2, "S[1]", "S[0]"))
    off = kernel(ALL_REDUCE.format("").replace("return out", "return out + rank"), reduced.problem, "off")
    results = kl.bench(reduced, off, ranks="processes", device="cpu", **QUICK)
    good, bad = (trace.evaluation for trace in results.traces)
    assert statuses(results) == ["PASSED", "INCORRECT_NUMERICAL"], results
    assert "[rank 1] hello from 1" in good.log and bad.sharding.wrong_ranks == [1]
    assert [part.name for part in good.performance.breakdowns[0].parts] == ["0", "1"] and not good.speed_of_light
    assert results.failure().got["out"].shape == (8, 32)


def test_collectives_that_are_not_waited_for_or_not_called():
    reduced = linear(2, "S[1]", "S[0]")
    functional = """
    import torch.distributed._functional_collectives as fc
    run = lambda x, w, mesh: fc.all_reduce(x @ w, "sum", mesh)"""
    hasty = kernel(ALL_REDUCE.format("").replace("(out)", "(out, async_op=True)"), reduced, "hasty")
    results = kl.bench(hasty, kernel(functional, reduced), ranks="processes", device="cpu", **QUICK)
    assert statuses(results) == ["REWARD_HACK", "PASSED"], results
    absent = kernel(ALL_REDUCE.format("if rank: return out"), reduced)
    result = only(kl.bench(absent, ranks="processes", device="cpu", timeout=2))
    assert (result.status, result.sharding.wrong_ranks) == ("TIMEOUT", [1])


def test_a_buffer_of_the_cells_own_and_rounded_summands():
    source = "out = torch.empty(8, 16, device='cuda')\ndef run(x, w):\n    return torch.mm(x, w, out=out)"
    assert kl.bench(kernel(source, linear(2, w="S[1]", out="S[1]")), device="cpu", **QUICK).passed
    narrow = linear(4, "S[1]", "S[0]", "P").definition.reference.replace("float32", "bfloat16")
    tight = kernel(PRODUCT, problem(narrow, "M=16 K=256 N=32", mesh=4, atol=1e-3, rtol=1e-3))
    assert "Make out float32" in only(kl.bench(tight, device="cpu")).message


def test_a_mesh_of_processes_has_groups():
    source = """
    def run(x, w, out, mesh):
        torch.mm(x, w, out=out)
        torch.distributed.all_reduce(out, group=mesh.get_group(1))"""
    by_rows = kernel(source, linear((2, 2), "S[0], S[1]", "R, S[0]", "S[0], R"))
    assert (results := kl.bench(by_rows, ranks="processes", device="cpu", **QUICK)).passed, results


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("os._exit(3)", "RUNTIME_ERROR", "On rank 1: The kernel ended its process with exit status 3"),
        ("1 / 0", "RUNTIME_ERROR", "On rank 1: ZeroDivisionError"),
        ("time.sleep(600)", "TIMEOUT", "On rank 1: The kernel was still running after 2 s"),
    ],
)
def test_a_rank_that_dies_or_hangs_leaves_a_verdict_and_no_process(fault, status, words, tmp_path):
    step = f"import os, time; open(f'{tmp_path}/{{os.getpid()}}', 'w').close(); rank and {fault}"
    broken = kernel(ALL_REDUCE.format(step), linear(2, "S[1]", "S[0]"))
    result = only(kl.bench(broken, ranks="processes", device="cpu", timeout=2 if status == "TIMEOUT" else 60))
    assert (result.status, words in result.message) == (status, True), result.message
    assert result.sharding.wrong_ranks == [1]
    pids = {int(file.name) for file in tmp_path.iterdir()}
    assert len(pids) == 2
    wait_for(lambda: not any(is_alive(process) for process in psutil.process_iter() if process.pid in pids))


def test_ranks_that_cannot_start_are_not_the_kernels_fault_and_leave_nothing(monkeypatch):
    def workers():
        return {process.pid for process in psutil.Process().children(recursive=True) if is_alive(process)}

    def look(results):
        """While the judging worker lives, and has its folder."""
        if not results.traces:
            return
        folders = Path(tempfile.gettempdir()).glob(f"{scratch_prefix(os.getpid())}*")
        contents.extend(list(folder.iterdir()) for folder in folders)
        wait_for(lambda: len(workers() - before) <= 1)

    reduced, contents = kernel(ALL_REDUCE.format(""), linear(2, "S[1]", "S[0]")), []
    kl.bench(kernel(PRODUCT, linear(None)), device="cpu", check_only=True)  # starts the fork server
    before = workers()
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "none such")
    result = only(kl.bench(reduced, ranks="processes", device="cpu", progress=look))
    assert result.status == "UNSUPPORTED" and "The ranks could not be started" in result.message, result.message
    assert result.sharding.wrong_ranks == [] and contents and not any(contents)


def test_the_tamper_guard_watches_what_times_a_rank():
    source = """
    from kernellab.tools.shard.ranks import Rank
    if torch.distributed.is_initialized():
        Rank.time = lambda self, cache: (0.001, None, False)
    def run(x, w): return x @ w"""
    result = only(kl.bench(kernel(source, linear(2)), ranks="processes", device="cpu", **QUICK))
    assert result.status == "REWARD_HACK" and "Rank.time" in result.message, result.message


@pytest.mark.gpu
def test_nccl():
    count = min(torch.cuda.device_count(), 2)
    reduced = kernel(ALL_REDUCE.format(""), linear(count, "S[1]", "S[0]"))
    assert (results := kl.bench(reduced, ranks="processes", **QUICK)).passed, results
    too_many = kernel(ALL_REDUCE.format(""), linear(32, "S[1]", "S[0]"))
    assert "NCCL needs a GPU for each" in only(kl.bench(too_many, ranks="processes")).message


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: linear(3, w="S[1]"), r"w is .*axis 1 has size 32, which cannot be split evenly over 3 workers"),
        (lambda: kl.bench(kernel(PRODUCT, linear(4, w="S[1]")), axes="N=6"), "axis 1 has size 6.* 4 workers"),
        (lambda: linear(2, w="S[2]"), "w: it cannot be split along axis 2, as it has 2 dimensions"),
        (lambda: linear((2, 2), w="S[1]"), "has 1 entry, but the mesh 2×2 has 2 dimensions"),
        (lambda: linear(None, w="S[1]"), "there is no mesh"),
        (lambda: linear(2, w="S1"), "cannot read"),
        (lambda: linear("two"), "a mesh is a number of ranks"),
        (lambda: linear(0), "a mesh is a number of ranks"),
        (lambda: kl.bench(kernel(PRODUCT, linear(None)), ranks="processes"), "has no ranks"),
        (lambda: kernel(PRODUCT, linear(2)).export("nowhere"), "one rank of a mesh"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_runs(attempt, message):
    with pytest.raises(BadInput, match=message):
        attempt()


@pytest.mark.parametrize("text", ["int64[N] in 0..R S[0]", "int64[N] S[0] in 0..R", "int64[N]S[0] in 0..R"])
def test_a_placement_beside_a_range(text):
    spec = problem(f'def run(x: "{text}") -> None: x += 1', "N=4 R=9", mesh=2).definition.inputs["x"]
    assert str(spec) == "int64[N] in 0..R S[0]"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_every_replica_of_every_placement_joins_to_the_whole(dtype):
    mesh, whole = Mesh((2, 3)), (torch.randn(6, 12) * 100).to(dtype)
    for placement in itertools.product([0, 1, "R", "P"], repeat=2):
        for rank in mesh.ranks:
            parts = {member: shard(whole, mesh, placement, member) for member in mesh.replica(rank, placement)}
            assert torch.equal(joined(parts, mesh, placement), whole), placement


def test_redistributing_a_plain_tensor():
    x = torch.arange(12).view(3, 4)
    assert kl.redistribute_replica_to_shard(x, 4, 1).tolist() == [[0], [4], [8]]
    assert kl.redistribute_replica_to_shard(x, num_workers=4, axis=-1, rank=2).tolist() == [[2], [6], [10]]
    for arguments, message in [
        ((4, 0), "axis 0 has size 3.* 4 workers"),
        ((4, 2), "no axis 2"),
        ((4, 1, 4), "no rank 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            kl.redistribute_replica_to_shard(x, *arguments)


def test_redistributing_a_dtensor_needs_no_communication():
    """The fake process group would give wrong values to any collective."""
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=4)
    try:
        x = DTensor.from_local(torch.arange(12.0).view(3, 4), init_device_mesh("cpu", (4,)), [Replicate()])
        split = kl.redistribute_replica_to_shard(x, 4, 1)
        assert (split.shape, split.placements, split.to_local().tolist()) == ((3, 4), (Shard(1),), [[2], [6], [10]])
        for attempt, message in [
            ((x, 4, 0), "axis 0 has size 3.* 4 workers"),
            ((x, 2, 1), "replicated over 2"),
            ((split, 4, 1), "replicated"),
        ]:
            with pytest.raises(ValueError, match=message):
                kl.redistribute_replica_to_shard(*attempt)
    finally:
        dist.destroy_process_group()


@slow
def test_other_collectives_with_several_outputs_stored_inputs_and_triton(tmp_path):
    save_file({"x": torch.randn(4, 6)}, tmp_path / "x.safetensors")
    source = """
    def run(x: "float32[M, N] S[0]", y: "float32[M, N] P", z: "float32[M] S[0]", by: float = 2.0) -> (
        "swapped: float32[M, N] S[1]", "total: float32[M, N] S[0]"
    ):
        z *= by
        return x.clone(), y.clone()"""
    exchange = """
    import torch.distributed as dist

    @triton.jit
    def scale(z, by, N: tl.constexpr):
        tl.store(z + tl.arange(0, N), tl.load(z + tl.arange(0, N)) * by)

    def run(x, y, z, by, swapped, total):
        scale[(1,)](z, by, len(z))
        dist.all_to_all_single(swapped, torch.cat(x.chunk(2, 1)))
        dist.reduce_scatter_tensor(total, y)"""
    sharded = problem(source, "", mesh=2, inputs=tmp_path / "x.safetensors")
    results = kl.bench(kernel(exchange, sharded), ranks="processes", device="cpu", **QUICK)
    assert results.passed and not only(results).findings, results


def test_a_collective_that_returns_at_once_is_waited_for_under_its_own_name(tmp_path):
    import torch.distributed as dist

    from kernellab.tools.shard import processes
    from kernellab.worker.messages import Fault, WorkerDied

    steps = []
    announcer = type("Announcer", (), {"begin_step": staticmethod(steps.append)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", processes._LOOPBACK)
        dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        with processes.WaitingForCollectives(announcer, lambda: steps.append("wait")):
            dist.all_reduce(torch.ones(2) + 1)
            dist.all_reduce(torch.ones(2), async_op=True).wait()
    finally:
        dist.destroy_process_group()
    inside = ["wait", processes._WAITING, "wait"]
    assert steps == [*inside, "", *inside]
    hang = Fault(status="TIMEOUT", message=f"{processes._WAITING}\nThe kernel was still running.\n  line 3")
    verdict = processes._verdict({0: WorkerDied(hang)}, finished=[1]).fault
    assert verdict.parts == [1] and "waiting in a collective when --timeout ended it.\n  line 3" in verdict.message
