import math

import pytest
import torch

from kernellab import Definition, Workload
from kernellab.check.judge import Judge
from kernellab.tensors.dtypes import dtype_name, pack_fp4


def verdict(got, expected, x=None, reference=None, **tolerance):
    """On `got`, where the reference gives `expected` for the input `x`."""
    x = torch.zeros(1, dtype=torch.int8, device=expected.device) if x is None else x

    def spec(tensor):
        return {"shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype)}

    definition = Definition(
        name="p", axes={}, inputs={"x": spec(x)}, outputs={"out": spec(expected)}, reference="def run(x): ..."
    )
    run = (lambda arguments: reference(*arguments)) if reference else lambda _: expected
    return Judge(definition, Workload(axes={}, tolerance=tolerance), x.device, {"x": x}, run, [x.clone()]).verdict(
        got, [x]
    )


def passes(*arguments, **options):
    return verdict(*arguments, **options).status == "PASSED"


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize(
    ("dtype", "rounding", "fault"),
    [
        (torch.float64, 1e-12, 1e-7),
        (torch.float32, 1e-5, 1e-3),
        (torch.float16, 2e-3, 3e-2),
        (torch.bfloat16, 1e-2, 0.1),
    ],
)
def test_the_tolerance_follows_dtype_and_scale(device, dtype, rounding, fault, scale):
    exact = torch.randn(50, 100, dtype=torch.float64, device=device) * scale
    assert passes((exact * (1 + rounding)).to(dtype), exact.to(dtype))
    assert not passes((exact * (1 + fault)).to(dtype), exact.to(dtype))


def test_one_plainly_wrong_element_in_a_million_fails_and_is_named(device):
    expected = torch.ones(1000, 1000, device=device)
    got = expected.clone()
    got[999, 7] = 1.5
    result = verdict(got, expected)
    assert "out[999, 7] is 1.5, and should be 1." in result.message and result.correctness.max_absolute_error == 0.5


def test_integers_are_exact_even_beyond_a_doubles_reach(device):
    expected = torch.tensor([2**60, 5], device=device)
    assert passes(expected.clone(), expected)
    assert f"is {2**60 + 1}, and should be {2**60}" in verdict(expected + (expected > 5), expected).message
    assert not passes(expected > 9, expected > 1)


@pytest.mark.parametrize("expected", [1.0, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("got", [1.0, math.inf, -math.inf, math.nan])
def test_non_finite_values_must_match_by_position(device, got, expected):
    pair = (torch.tensor([*[1.0] * 999, value], device=device) for value in (got, expected))
    assert passes(*pair, required_matched_ratio=0.5) == (str(got) == str(expected))


def test_a_masks_huge_values_do_not_loosen_the_rest():
    expected = torch.where(torch.arange(1000) < 500, 1.0, torch.finfo(torch.float32).min)
    assert not passes(expected + 0.1, expected)


def test_what_a_workload_states_holds():
    expected = torch.ones(100)
    five_off = expected + (torch.arange(100) < 5)
    assert passes(expected + 0.05, expected, max_atol=0.06) and not passes(expected + 0.05, expected, max_atol=0.01)
    assert passes(expected * 1.05, expected, max_rtol=0.06) and not passes(
        expected + 1e-6, expected, max_atol=0, max_rtol=0
    )
    for key in ("required_matched_ratio", "required_match_ratio"):
        assert passes(five_off, expected, **{key: 0.95}) and not passes(five_off, expected, **{key: 0.96})
    assert not passes(five_off, expected, required_matched_ratio=0.9, max_error_cap=0.5)


def test_tf32_rounding_is_allowed_only_where_there_are_products():
    x = torch.randn(64, 64)
    tf32 = (x.view(torch.int32) & ~0x1FFF).view(torch.float32)
    assert passes(tf32 @ tf32, x @ x, x, lambda x: x @ x)
    assert not passes(tf32 * tf32, x * x, x, lambda x: x * x)


def test_a_kernel_more_accurate_than_the_reference_passes():
    def sloppy_sum(x):
        return sum(x.unbind(1))

    x = torch.randn(2000, 1000).bfloat16()
    exact = x.double().sum(1).bfloat16()
    assert not passes(exact, sloppy_sum(x), x) and passes(exact, sloppy_sum(x), x, sloppy_sum)
    assert not passes(exact * 1.25, sloppy_sum(x), x, sloppy_sum)


@pytest.mark.parametrize("convert", [lambda t: t.to(torch.float8_e4m3fn), lambda t: t.to(torch.float8_e5m2), pack_fp4])
def test_the_narrowest_floats(device, convert):
    values = torch.randn(8, 64, device=device)
    assert passes(convert(values), convert(values)) and not passes(convert(-values), convert(values))


def test_layout_does_not_matter_and_nothing_broadcasts():
    expected = torch.randn(300, 700)
    assert passes(expected.T.contiguous().T, expected) and passes(torch.ones(0, 3), torch.ones(0, 3))
    assert verdict(torch.ones(1), torch.ones(5)).status == "INCORRECT_SHAPE"
    assert verdict((expected, expected), expected).status == "INCORRECT_SHAPE"
