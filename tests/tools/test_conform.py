import os
import signal
import sys
import time
import types

import pytest
import torch
from support import PlayedGpu, kernel, needs_triton, problem, slow

import kernellab as kl
from kernellab.errors import BadInput
from kernellab.tools.conform import close_samplers, list_operators
from kernellab.tools.conform.attempt import Closeness
from kernellab.tools.conform.result import Run, Sample, Seen, group
from kernellab.views.show import as_html

EXP = 'def run(x: "float32[N]") -> "float32[N]":\n    return x.exp()'
ROWS = 'def run(x: "float32[M, N]") -> "float32[M, N]":\n    return {}'
TRITON_EXP = """
@triton.jit
def exp(x, out, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.exp(tl.load(x + i * stride, i < n)), i < n)

def launch(x, out, stride):
    exp[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), stride, BLOCK=1024)
    return out
"""
CUDA_COPY = """
// launch: grid=cdiv(N, 256), block=256
__global__ void copy(const float* x, float* out, int N) {
    volatile __shared__ float last;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (N < 0) last = i;
    if (i < N) out[i] = last == -1 ? 0 : x[i];
}
"""
INF, NAN = float("inf"), float("nan")


@pytest.fixture(scope="module", autouse=True)
def no_sampler_is_left():
    yield
    close_samplers()


def conform(subject, op=None, device="cpu", **options):
    return kl.conform(subject, op, device=device, **options)


def traits(result):
    return [found.trait for found in result.groups]


def calls(result, verdict):
    return [sample.call for sample in result.samples if sample.verdict == verdict]


def reasons(result):
    return {sample.message for sample in result.samples if sample.verdict == "not taken"}


def own(source, axes="M=2 N=3"):
    """A kernel that is its own definition's reference."""
    return kernel(source, problem(source, axes))


@needs_triton
def test_an_exp_that_ignores_strides_fails_on_non_contiguous_samples(device):
    wrong = kernel(TRITON_EXP + "def run(x, out): launch(x, out, 1)", problem(EXP))
    result = conform(wrong, "exp", device)
    assert not result.passed and not result and traits(result) == ["non-contiguous"], result
    assert all("strides" in call for call in calls(result, "failed"))
    assert not any("strides" in call for call in calls(result, "passed"))
    failure = result.failure("non-contiguous")
    (x,) = failure.inputs
    assert x.numel() == min(sample.elements for sample in result.groups[0].samples) and x.stride() == (2,)
    torch.testing.assert_close(failure.expected, x.exp(), equal_nan=True)
    torch.testing.assert_close(failure.got, x.as_strided(x.shape, (1,)).exp(), equal_nan=True)


@needs_triton
def test_a_right_exp_passes(device):
    source = TRITON_EXP + "def run(x): return launch(x, torch.empty(len(x), device=x.device), x.stride(0))"
    result = conform(kernel(source, problem(EXP, name="exp")), device=device)
    assert result.passed, result
    seen = {trait for sample in result.samples if sample.verdict == "passed" for trait in sample.traits}
    assert seen >= {"empty", "0-d", "non-contiguous", "extreme values"}
    assert reasons(result) == {"x cannot be viewed as [N]"}


def test_cuda_passes_on_empty_samples_and_tells_of_dense_copies_and_warnings(device):
    copy = kernel(CUDA_COPY, problem(EXP.replace("exp()", "clone()")))
    result = conform(copy, "clone", device, dtypes=["float32", "float16"])
    assert result.matrix == {"clone": {"float32": "passed", "float16": "not taken"}}, result
    assert any("empty" in sample.traits for sample in result.samples if sample.verdict == "passed")
    assert "dense copies" in str(result)
    if device == "cpu":  # a GPU has no checker
        assert "It has warnings" in str(result) and str(result).count("warning, unwritten") == 1
    assert not result.counts["no answer"]  # some have a memory_format
    assert not result.passed and not result.groups and result["clone", torch.float32].passed


def racing_copy():
    return kernel(CUDA_COPY.replace("if (N < 0) last", "last"), problem(EXP.replace("exp()", "clone()")))


def test_a_race_fails_a_sample_whose_values_are_right(device):
    result = conform(racing_copy(), "clone", device, dtypes=["float32"])
    assert result.matrix == {"clone": {"float32": "failed"}} and "Race in shared memory" in str(result), result


class PassingGpu(PlayedGpu):
    def call(self, *_, **__):
        return "passed", "", []


def test_what_passes_on_a_gpu_fails_on_the_cpu_only_for_what_a_gpu_lets_by(monkeypatch):
    monkeypatch.setattr("kernellab.tools.conform._SampleRunner.worker", lambda _: PassingGpu("cpu"))
    result = conform(racing_copy(), "clone", dtypes=["float32"])
    assert "Race in shared memory" in str(result) and "on the GPU was right" in str(result), result
    assert "Race in shared memory" in result.failure().message
    result = conform(lambda x: torch.cuda.cudart(), "exp")
    assert result.passed and str(result).count("were not looked for") == 1, result


def test_torchs_own_operators_pass_all_four_families(device):
    names = ["frexp", "bitwise_and", "amax", "repeat"]
    result = conform(torch, names, device)
    assert result.passed and set(calls(result, "passed")) == {sample.call for sample in result.samples}, result
    assert result.matrix["bitwise_and"] == {"int64": "passed"}
    families = {op.family for op in list_operators() if op.name in names}
    assert not any("jiterator" in op.name for op in list_operators())
    assert families == {"unary", "binary", "reduction", "shape"}


@slow
@pytest.mark.parametrize("family", ["unary", "binary", "reduction", "shape"])
def test_torchs_own_operators_pass_a_whole_family(family):
    result = conform(torch, family)
    print(str(result).partition("\n")[0])
    assert result.passed and not (result.missing or result.notes or result.counts["not taken"]), result
    assert {run.verdict for run in result.runs} == {"passed"}, result


def test_arguments_come_in_torchs_order_and_not_in_opinfos():
    result = conform({"where": lambda condition, x, y: torch.where(condition, x, y), "einsum": torch.einsum})
    assert result.counts["passed"] == len(result.samples), result


def test_slices_reach_the_kernel():
    result = conform(torch.Tensor.__getitem__)
    assert result.counts["passed"] == len(result.samples) and any("slice" in sample.call for sample in result.samples)


def test_a_kernel_fixed_to_the_last_dimension_is_tried_on_that_only():
    softmax = problem(ROWS.format("x.softmax(-1)"), "M=2 N=3")
    result = conform(kernel("def run(x): return x.softmax(-1)", softmax), "softmax")
    assert result.passed and "float32[5, 10, 5], 2" in calls(result, "passed")
    assert calls(result, "not taken") == ["float32[5, 5], 0", "float32[5, 5] with strides (10, 2), 0"]
    assert not conform(kernel("def run(x): return x.softmax(0)", softmax), "softmax").passed


@slow
def test_a_definition_may_be_the_operator_with_an_option_set():
    result = conform(own(ROWS.format("torch.nn.functional.gelu(x, approximate='tanh')")), "gelu")
    assert result.passed and {call.rpartition("=")[2] for call in calls(result, "not taken")} == {"'none'"}


@slow
def test_agreeing_on_single_elements_is_no_pass():
    row_sum = own('def run(x: "float32[M, N]") -> "float32[M]":\n    return x.sum(-1)')
    result = conform(row_sum, "sum,mean")
    assert result.matrix == {"sum": {"float32": "passed"}, "mean": {"float32": "not taken"}} and not result.passed
    assert not any("keepdim=True" in call for call in calls(result, "passed") if "[3, " in call)


@slow
def test_scalar_inputs_bind_to_torchs_arguments_and_outputs_may_be_several():
    source = """
    def run(x: "float32[M, N, K]", dim: int, keepdim: bool = False) -> ("float32[M, N]", "int64[M, N]"):
        return x.max(dim, keepdim)
    """
    right = conform(own(source, "M=2 N=3 K=4 dim=2"), "max.reduction_with_dim")
    assert right.passed and any("True" in call for call in calls(right, "passed")), right
    deaf = kernel("def run(x, dim, keepdim): return x.max(dim)", problem(source, "M=2 N=3 K=4 dim=2"))
    assert traits(conform(deaf, "max.reduction_with_dim")) == ["keepdim=True"]


@slow
def test_a_reference_that_shares_a_kernels_fault_on_extreme_values_does_not_excuse_it():
    source = 'def run(x: "float32[N]") -> "float32[N]":\n    return x.clamp(-100, 100).round()'
    result = conform(own(source, "N=3"), "round.decimals_0")
    assert traits(result) == ["extreme values"] and not result.passed


def test_a_range_in_the_definition_bounds_the_claim():
    source = 'def run(x: "float32[M, N] in 100..200") -> "float32[M, N]":\n    return x.softmax(-1)'
    result = conform(own(source), "softmax")
    assert not result.passed and not result.groups and reasons(result) == {"x is not in 100..200"}


def test_another_dtype_is_tried_when_asked_for():
    softmax = problem(ROWS.format("x.softmax(-1)"), "M=2 N=3", name="softmax")
    coarse = kernel("def run(x): return x.float().softmax(-1).to(x.dtype)", softmax)
    result = conform(coarse, dtypes=["bf16", torch.float64, "int32"])
    assert result.matrix == {"softmax": {"bfloat16": "passed", "float64": "failed", "int32": "no answer"}}
    fixed = conform(kernel("def run(x): return x.float().softmax(-1)", softmax), dtypes="half")
    assert fixed.matrix == {"softmax": {"float16": "not taken"}} and not fixed.passed


def lacks_keepdim(x, dim=None):
    return x.sum(dim)


def declines(x, dim):
    if dim < 0:
        raise NotImplementedError("negative")
    return x.softmax(dim) if x.dim() else NotImplemented


def test_a_function_takes_what_its_signature_takes():
    result = conform({"sum": lacks_keepdim, "softmax": declines, "log_softmax": lambda x: x.log_softmax(-1)})
    assert result["sum"].passed and reasons(result["sum"]) == {"it has no parameter keepdim"}
    assert "float32[3, 5], dim=-1, keepdim=False" in calls(result["sum"], "passed")
    assert reasons(result["softmax"]) == {"it raises NotImplementedError: negative", "it returns NotImplemented"}
    assert result["log_softmax"].counts["passed"] == 0 and not result.passed and "not proven" in str(result)


def test_a_mapping_gives_a_matrix_and_groups_by_what_samples_share():
    def same_shapes_only(x, y: torch.Tensor):
        return torch.maximum(x, y) if x.shape == y.shape else x

    backend = {
        "sum": lambda x, dim=None, keepdim=False: x.sum(dim),
        "maximum": same_shapes_only,
        "flip": torch.ops.aten.flip.default,
        "softmax": lambda x, dim: x.softmax(dim) if x.numel() else x[:1],
        "log_softmax": lambda x, dim: torch.empty_like(x),
        "cumsum": lambda x, dim, dtype=None: x.cumsum_(dim).to(dtype),
    }
    result = conform(backend)
    assert {op: traits(result[op]) for op in backend} == {
        "sum": ["keepdim=True"],
        "maximum": ["broadcast"],
        "flip": [],
        "softmax": ["empty"],
        "log_softmax": ["any sample"],
        "cumsum": ["any sample"],
    }
    assert "it is nan" in result["log_softmax"].groups[0].samples[-1].message
    assert "changes an input" in result["cumsum"].groups[0].samples[-1].message
    failure = result["sum"].failure("keepdim")
    assert failure.kwargs["keepdim"] is True and failure.got.shape != failure.expected.shape
    assert "fails 5 of 6 operators" in str(result) and "<table" in as_html(result)
    with pytest.raises(BadInput, match="Did you mean broadcast"):
        result.failure("broadcasts")
    with pytest.raises(BadInput, match="No sample failed"):
        result["flip"].failure()


@slow
def test_a_family_counts_the_operators_that_a_back_end_lacks():
    backend = types.ModuleType("backend")
    backend.amax, backend.exp = torch.amax, torch.exp
    result = conform(backend, "reduction")
    assert list(result.matrix) == ["amax"] and "sum" in result.missing
    assert f"passes 1 of {len(result.missing) + 1} operators" in str(result)


def test_what_torch_cannot_answer_is_never_a_pass():
    result = conform({"bernoulli": torch.bernoulli, "empty_like": torch.empty_like})
    assert not result.groups and result["empty_like"].counts["passed"] == 0 and not result["empty_like"].passed
    assert {sample.message for sample in result["bernoulli"].samples if sample.elements} == {"torch's result is random"}


def test_a_crash_or_a_hang_is_one_samples_failure():
    def fragile(x, dim):
        if not x.numel():
            os.kill(os.getpid(), signal.SIGSEGV)
        while not x.dim():
            time.sleep(1)
        return x.softmax(dim)

    result = conform(fragile, "softmax", timeout=1)
    messages = {found.trait: found.samples[0].message for found in result.groups}
    assert "crashed" in messages["empty"] and "still running" in messages["0-d"] and len(messages) == 2
    assert result.counts["passed"] == len(result.samples) - 2
    failure = result.failure("empty")
    assert failure.got is None and failure.inputs[0].shape == failure.expected.shape == (5, 0, 0)


@slow
def test_a_kernel_that_keeps_hanging_is_given_up():
    result = conform(lambda x, dim: time.sleep(600), "softmax", timeout=0.1)
    assert result.counts["failed"] == 3 and result.counts["not run"] == len(result.samples) - 3
    assert "ran out of time on 3 samples before" in str(result)


@needs_triton
def test_a_write_out_of_bounds_fails_its_sample(device):
    source = """
    @triton.jit
    def rows(x, out, n, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i, i < n))

    def run(x, out):
        rows[(1,)](x.softmax(-1).contiguous(), out, x.numel(), BLOCK=256)
    """
    result = conform(kernel(source, problem(ROWS.format("x.softmax(-1)"), "M=2 N=3")), "softmax", device)
    assert "float32[5, 5], 1" in calls(result, "failed"), result
    assert "is wrong" not in result.groups[0].samples[-1].message


def test_an_interrupt_keeps_what_is_done():
    def stop_after_three(result):
        if result.counts["passed"] == 3:
            raise KeyboardInterrupt

    result = conform({"softmax": torch.softmax, "sum": torch.sum}, progress=stop_after_three)
    assert result.interrupted and not result.passed and result.counts["passed"] == 3
    assert result.matrix["sum"] == {"float32": "not run"} and "Interrupted" in str(result)


def test_a_kernel_that_was_interrupted_in_one_dtype_has_no_tick_in_another():
    def stop_in_the_second(result):
        if result.runs[1].samples:
            raise KeyboardInterrupt

    result = conform(torch.exp, dtypes="float32,float64", progress=stop_in_the_second)
    assert result.runs[0].verdict == "passed" and "✓" not in str(result)


def test_tolerances_can_be_stated():
    def rough(x, dim):
        return x.softmax(dim) * 1.001

    result = conform({"softmax": rough, "log_softmax": lambda x, dim: x.log_softmax(dim) * 1.01}, rtol=2e-3)
    assert result["softmax"].passed and "rtol 0.002" in result["log_softmax"].groups[0].samples[0].message


@pytest.mark.parametrize(
    ("got", "expected", "words"),
    [
        ([NAN, INF, -INF, 1.00001], [NAN, INF, -INF, 1.0], None),
        ([0.0], [NAN], "it is 0, where torch gives nan"),
        ([INF], [-INF], "it is inf, where torch gives -inf"),
        ([3e38], [INF], "where torch gives inf"),
        ([1e20, 0.002], [1e20, 0.001], r"1 of 2 elements"),
        ([2**60 + 1], [2**60], "1 of 1 element"),
        ([1], [1.0], "dtype int64"),
    ],
)
def test_closeness(got, expected, words):
    found = Closeness((0, 0), True, None, None).difference([torch.tensor(got)], [torch.tensor(expected)])
    assert found is None if words is None else words in found


def test_each_fault_gets_a_group_and_chance_gets_none():
    def grouped(*samples):
        return group([Seen(frozenset(traits.split()), bool(failed)) for traits, failed in samples])

    two_faults = [("", 0), ("large", 0), ("large strided", 1), ("strided", 1), ("empty", 1), ("empty strided", 1)]
    assert grouped(*two_faults) == {"strided": [2, 3, 5], "empty": [4]}
    assert grouped(("", 0), ("", 1), ("large", 1), ("large", 0)) == {"other": [1, 2]}
    assert grouped(("", 0), ("", 1), ("0-d", 1), ("0-d", 1)) == {"other": [1, 2, 3]}
    assert grouped(("", 0), ("", 1), *[("0-d", 1)] * 5) == {"0-d": [2, 3, 4, 5, 6], "other": [1]}
    assert grouped(("", 1), ("large", 1), ("empty", 0)) == {"any sample": [0, 1]}
    assert grouped(("", 0), ("empty", 0)) == grouped() == {}


def test_a_groups_first_sample_shows_its_trait_alone():
    made = [([], 5, "passed"), (["a", "b"], 1, "failed"), (["a", "empty"], 0, "failed"), (["b"], 2, "failed")]
    made += [(["a"], size, "failed") for size in (9, 4)]
    run = Run("op", "float32", "k", [Sample("op", "float32", 0, "", *fields) for fields in made])
    assert {found.trait: [sample.elements for sample in found.samples] for found in run.groups} == {
        "a": [4, 9, 0, 1],
        "b": [2],
    }


TENSOR = torch.ones(3)


@pytest.mark.parametrize(
    ("subject", "options", "words"),
    [
        (torch.exp, {"op": "expp"}, "no operator expp. Did you mean exp"),
        (torch.exp, {"op": torch.exp}, "given by its name"),
        (torch.exp, {"op": []}, "op names nothing"),
        (lambda x: x, {}, "Say which operator lambda is"),
        (torch.exp, {"dtypes": "flaot32"}, "Did you mean float32"),
        (torch.exp, {"timeout": NAN}, "seconds above 0"),
        (torch.exp, {"atol": -1}, "0 or more"),
        (torch.exp, {"device": "tpu"}, "unknown device"),
        ("exp", {}, "takes a kernel, a function, or a mapping"),
        ({}, {}, "no kernel for any"),
        ({"exp": torch.exp}, {"op": "sin"}, "no kernel for sin"),
        ({"abs": torch.abs, "absolute": torch.abs}, {}, "both the operator abs"),
        (lambda x: x + TENSOR, {"op": "exp"}, "must be source.*TENSOR, a Tensor"),
        (torch.nn.PReLU(), {"op": "gelu"}, "call it inside a function"),
    ],
)
def test_bad_input(subject, options, words):
    with pytest.raises(BadInput, match=words):
        conform(subject, **options)


def test_an_operator_that_the_worker_lacks_is_refused_and_not_failed():
    @torch.library.custom_op("conform_test::exp", mutates_args=())
    def registered(x: torch.Tensor) -> torch.Tensor:
        return x.exp()

    for subject in (registered, torch.ops.conform_test.exp):
        with pytest.raises(BadInput, match=r"conform_test\.exp.* is registered in this process"):
            conform(subject, "exp")


def test_the_magic(shell):
    shell(f"%%definition softmax M=2 N=3\n{ROWS.format('x.softmax(-1)')}", "%%kernel rows\ndef run(x): return x")
    ran = shell("result = %conform rows --device cpu")
    assert len(ran.shown) == 1 and "rows fails softmax" in ran.text and not shell.names["result"].passed
    shell("import torch\ndef total(x, dim=None):\n    return x.sum(dim)\nbackend = {'sum': total, 'amax': torch.amax}")
    assert "passes sum" in shell("%conform backend --op sum --device cpu").text
    assert "fails 1 of 2 operators" in shell("%conform softmax=rows flip=torch.flip --device cpu").text
    assert "There is no kernel row. Did you mean rows?" in shell.error("%conform row --op exp")
    assert "give one name" in shell.error("%conform rows total")
    assert "There is no torch.expp" in shell.error("%conform torch.expp")


def test_opinfo_stays_out_of_this_process():
    assert list_operators()
    assert "torch.testing._internal.common_utils" not in sys.modules


def test_a_tensor_that_torch_wants_on_the_cpu_stays_there(device, tmp_path):
    from kernellab.tools.conform.cases import Case
    from kernellab.tools.conform.samples import write_samples
    from kernellab.worker import Worker

    with Worker("cpu") as worker:
        samples = worker.call(write_samples, "tensor_split", "float32", str(tmp_path))
    cases = [Case.load(f"{tmp_path}/{sample.index}") for sample in samples]
    assert {tuple(case.on_host) for case in cases} == {(), (1,)}
    for case in cases:
        args, kwargs = case.arguments(device)
        assert len(torch.tensor_split(*args, **kwargs)) == len(case.expected)
