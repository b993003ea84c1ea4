import pytest
import torch
from support import kernel, needs_triton, only, problem, statuses
from tools.rms_norm import RMS_NORM, TRAINABLE

import kernellab as kl

PRODUCT = 'def run(x: "float32[M, N]", y: "float32[N]") -> "float32[M, N]":\n    return x * y'
FUNCTION = """
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, dy):
        x, y = ctx.saved_tensors
        {}

def run(x, y):
    return Product.apply(x, y)
"""
RIGHT = "return dy * y, (dy * x).sum(0)"
OPERATOR = """
@torch.library.custom_op("test::product", mutates_args=())
def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x * y
{}
def run(x, y):
    return product(x, y)
"""


def product(source, reference=PRODUCT):
    return kernel(source, problem(reference, "M=3 N=20"))


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        (FUNCTION.format(RIGHT), "PASSED", "The gradients of k are right too"),
        (FUNCTION.format("return torch.full_like(x, 123), (dy * x).sum(0)"), "INCORRECT_NUMERICAL", "of x is wrong"),
        (FUNCTION.format("return dy * y, None"), "INCORRECT_NUMERICAL", "The gradient of y is missing"),
        (FUNCTION.format("dy = dy.view(-1).view(dy.shape); " + RIGHT), "RUNTIME_ERROR", "With grad_out sliced"),
        (FUNCTION.format("dw = (dy * x).sum(0); return dy.mul_(y), dw"), "INCORRECT_NUMERICAL", "its input grad_out"),
        (FUNCTION.format("raise NotImplementedError"), "PASSED", "were not checked"),
        (
            FUNCTION.format("x = KEPT[0]; " + RIGHT).replace("ctx.save_for", "KEPT[:] = [x]; ctx.save_for")
            + "KEPT = []",
            "INCORRECT_NUMERICAL",
            "two such layers",
        ),
        (OPERATOR.format("# it has no autograd"), "PASSED", "k is right"),
        (OPERATOR.format("product.register_autograd(lambda _, dy: (dy, dy[0]))"), "INCORRECT_NUMERICAL", "x and of y"),
    ],
    ids=[
        "right",
        "123",
        "missing",
        "dense only",
        "in place",
        "left out",
        "shared state",
        "operator",
        "operator with one",
    ],
)
def test_a_kernels_own_backward_is_checked_by_default(device, source, status, said):
    results = kl.bench(product(source), device=device, check_only=True)
    assert only(results).status == status and said in repr(results), results


def test_a_failure_has_the_gradients_and_a_leaderboard_does_not_look():
    wrong = product(FUNCTION.format("return dy * y, (dy * x).mean(0)"))
    failure = kl.bench(wrong, check_only=True).failure()
    torch.testing.assert_close(failure.expected["grad_y"], (failure.inputs["grad_out"] * failure.inputs["x"]).sum(0))
    assert kl.bench(wrong, check_only=True, rules="sol")


def test_an_input_that_the_reference_detaches_needs_no_gradient():
    assert kl.bench(product(FUNCTION.format("return dy * y, None"), PRODUCT + ".detach()"), check_only=True)


@needs_triton
def test_backward_is_timed_apart_in_each_dtype(device, tmp_path):
    on = problem(RMS_NORM, "M=7 N=100 T=float32,bfloat16", full_size="M=65536 N=1024")
    results = kl.bench(kernel(TRAINABLE, on), backward=True, device=device).require()
    rows = [(row["T"], row["backward"]) for row in results.records() if row["M"] == 7 and row["latency_ms"]]
    assert rows == [("float32", False), ("bfloat16", False), ("float32", True), ("bfloat16", True)]
    if device == "cpu":
        large = {(each.dtypes["T"], bool(each.backward)): each for each in results.estimates if not each.was_run}
        assert [launch.name for launch in large["float32", True].launches] == ["backward", "torch's sum"]
        assert large["float32", False].latency_ms == pytest.approx(2 * large["bfloat16", False].latency_ms, rel=0.25)
        # torch's reads x and the gradient, and writes one.
        assert large["float32", True].baseline_latency_ms < 2 * large["float32", False].baseline_latency_ms
    results.save(tmp_path / "run.jsonl")
    assert "T=bfloat16 M=7 N=100 backward" in kl.Results.load(tmp_path / "run.jsonl")._repr_html_()


def test_backward_asks_it_of_any_kernel():
    assert statuses(kl.bench(product("def run(x, y): return y * x"), backward=True)) == ["PASSED"] * 2
    results = kl.bench(product("def run(x, y): return (x * y).detach()"), backward=True)
    assert statuses(results) == ["PASSED", "INCORRECT_NUMERICAL"] and "It has no backward" in repr(results)
    with pytest.raises(ValueError, match="has no gradients"):
        kl.bench(
            product("def run(x): return x.argmax()", 'def run(x: "float32[M, N]") -> "int64[]": ...'), backward=True
        )


def test_a_gradient_that_cancels_under_a_constant_one_is_no_failure():
    softmax = """
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.softmax(-1))
            return y
        @staticmethod
        def backward(ctx, dy):
            (y,) = ctx.saved_tensors
            return y * dy - y * (y * dy).flip(-1).sum(-1, keepdim=True)
    run = Softmax.apply
    """
    reference = 'def run(x: "float32[M, N]") -> "float32[M, N]":\n    return x.softmax(-1)'
    assert "are right too" in repr(kl.bench(product(softmax, reference), check_only=True).require())


@pytest.mark.parametrize(("factor", "passes"), [("1 - y * y", True), ("1 - y", False)])
def test_conform_compares_gradients(factor, passes):
    source = f"""
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.tanh())
            return y
        @staticmethod
        def backward(ctx, dy):
            (y,) = ctx.saved_tensors
            return dy * ({factor})
    def run(x): return Tanh.apply(x)
    """
    on = problem('def run(x: "T[N]") -> "T[N]": return x.tanh()', "N=4 T=float32,float64")
    result = kl.conform(kernel(source, on), op="tanh", dtypes=["float64"])
    assert result.passed == passes and (passes or "The gradient of input is wrong" in repr(result)), result


@needs_triton
def test_conform_fails_a_race_in_the_backward_pass():
    source = """
    @triton.jit
    def racy(place):
        tl.store(place, tl.program_id(0))

    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.tanh())
            return y
        @staticmethod
        def backward(ctx, dy):
            (y,) = ctx.saved_tensors
            racy[(2,)](y.new_zeros(1))
            return dy * (1 - y * y)
    def run(x): return Tanh.apply(x)
    """
    on = problem('def run(x: "float64[N]") -> "float64[N]": return x.tanh()', "N=4")
    result = kl.conform(kernel(source, on), op="tanh", dtypes=["float64"], device="cpu")
    assert not result.passed and "Race at place[0]" in repr(result), result


def test_substitute_can_train_with_the_kernels_own():
    doubling = product(FUNCTION.format("return 2 * dy * y, None"))
    x, y = torch.ones(3, 20, requires_grad=True), torch.ones(20)
    for backward, gradient in ((False, 1), (True, 2)):
        with kl.substitute({"mul": doubling}, backward=backward) as calls:
            loss = torch.mul(x, y).sum()
        assert calls.hits["mul"] == 1 and torch.autograd.grad(loss, x)[0].unique().tolist() == [gradient]
    plain = product("def run(x, y): return (x * y).detach()")
    with pytest.raises(ValueError, match="no backward of its own"), kl.substitute({"mul": plain}, backward=True):
        torch.mul(x, y)


@pytest.mark.parametrize(("backward", "status"), [(RIGHT, "PASSED"), ("return dy, dy[0]", "INCORRECT_NUMERICAL")])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_may_ask_for_a_gpu(backward, status, fullgraph):
    compiled = f"@torch.compile(backend='aot_eager', fullgraph={fullgraph})\ndef run(x, y):\n    assert x.is_cuda"
    source = FUNCTION.format(backward).replace("def run(x, y):", compiled)
    results = kl.bench(product(source), device="cpu", check_only=True)
    assert only(results).status == status and "gradient" in repr(results), results
