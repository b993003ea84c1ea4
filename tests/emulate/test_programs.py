"""Reductions, products, control flow and launching."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from support import CASES, ROOT

from kernellab.emulate import toolchain
from kernellab.errors import KernelFault, Unsupported


@triton.jit
def tile(x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    return (
        x + tl.arange(0, A)[:, None, None] * B * C + tl.arange(0, B)[None, :, None] * C + tl.arange(0, C)[None, None, :]
    )


@triton.jit
def store_flat(out, value):
    tl.store(out + tl.arange(0, value.numel), tl.reshape(value, (value.numel,)))


@triton.jit
def along(
    x, sums, highest, where, running, backward, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, AXIS: tl.constexpr
):
    values = tl.load(tile(x, A, B, C))
    store_flat(sums, tl.sum(values, AXIS))
    store_flat(highest, tl.max(values, AXIS))
    store_flat(where, tl.argmin(values, AXIS))
    store_flat(running, tl.cumsum(values, AXIS))
    store_flat(backward, tl.cumsum(values, AXIS, reverse=True))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        *(((4, 8, 128), axis, torch.float32) for axis in range(3)),
        ((2, 32, 2), 2, torch.int32),
        ((1, 512, 1), 1, torch.float16),
        ((2, 1, 16), 1, torch.float64),
        ((16, 4, 16), 0, torch.bfloat16),
    ],
)
def test_reductions_and_scans(shape, axis, dtype):
    x = torch.randint(-4, 5, shape).to(dtype)
    expected = [x.sum(axis), x.amax(axis), x.argmin(axis), x.cumsum(axis), x.flip(axis).cumsum(axis).flip(axis)]
    outputs = [torch.zeros(tensor.shape, dtype=torch.float64) for tensor in expected]
    along[(1,)](x, *outputs, *shape, axis)
    torch.testing.assert_close(outputs, [tensor.double() for tensor in expected], rtol=0, atol=0)


@triton.jit
def total(x, out, N: tl.constexpr):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, N))))


def test_a_long_bfloat16_sum_does_not_stall():
    out = torch.zeros(1)
    total[(1,)](torch.ones(65536, dtype=torch.bfloat16), out, 65536)
    assert out.item() == 65536


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    row = tl.load(x + j, j < n, other=-2.0).to(tl.float32)
    weights = tl.exp(tl.where(j < n + 70, row, 1.0) - tl.max(row))
    tl.store(out + j, weights / tl.sum(weights))


def test_padding_is_computed_like_any_other_element():
    x, out = torch.randn(512), torch.zeros(512)
    for n in (0, 2, 57, 58, 59, 63, 64, 65, 300, 442, 448, 511, 512):
        softmax[(1,)](x, out, n, 512)
        padded = torch.cat([x[:n], torch.full((70,), -2.0), torch.ones(512)])[:512]
        torch.testing.assert_close(out, padded.softmax(0), rtol=1e-5, atol=0)


@triton.jit
def product(a, b, c, Z: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    left, right, addend = tl.load(tile(a, Z, M, K)), tl.load(tile(b, Z, N, K)), tl.load(tile(c, Z, M, N))
    tl.store(tile(c, Z, M, N), tl.dot(left, tl.permute(right, (0, 2, 1)), addend, out_dtype=addend.dtype))


@pytest.mark.parametrize(
    ("sizes", "dtype", "result"),
    [
        ((1, 64, 128, 32), torch.float32, torch.float32),
        ((2, 16, 16, 16), torch.float32, torch.float32),
        ((1, 32, 32, 64), torch.bfloat16, torch.float32),
        ((1, 64, 64, 16), torch.bfloat16, torch.float32),
        ((2, 2, 32, 16), torch.bfloat16, torch.float32),
        ((1, 16, 2, 16), torch.float16, torch.float16),
        ((1, 16, 32, 32), torch.int8, torch.int32),
        ((1, 16, 64, 16), torch.float64, torch.float64),
        ((1, 16, 16, 32), torch.float8_e4m3fn, torch.float32),
    ],
)
def test_dot(sizes, dtype, result):
    z, m, n, k = sizes
    a, b, c = (torch.randint(-4, 5, shape).double() for shape in ((z, m, k), (z, n, k), (z, m, n)))
    out = c.to(result, copy=True)
    product[(1,)](a.to(dtype), b.to(dtype), out, *sizes)
    assert torch.equal(out.double(), a @ b.mT + c)


@triton.jit
def rearrange(x, joined, transposed):
    values = tl.load(tile(x, 4, 8, 2))
    even, odd = tl.split(values)
    store_flat(joined, tl.join(odd, even * 2))
    store_flat(transposed, tl.reshape(tl.permute(values, (1, 2, 0)), (16, 4)) + tl.arange(0, 4)[None, :])


def test_split_join_permute_and_reshape():
    x, joined, transposed = torch.randn(4, 8, 2), torch.zeros(4, 8, 2), torch.zeros(16, 4)
    rearrange[(1,)](x, joined, transposed)
    assert torch.equal(joined, torch.stack([x[..., 1], x[..., 0] * 2], dim=-1))
    assert torch.equal(transposed, x.permute(1, 2, 0).reshape(16, 4) + torch.arange(4))


@triton.jit
def recurrence(out, start, stop, step):
    a, b = tl.arange(0, 4), tl.full((4,), 1, tl.int32)
    last, shifted = -1, tl.arange(0, 4)
    for i in range(start, stop, step):
        a, b = b, a + b * i
        if i % 3 == 0:
            a, last = a + shifted, i
        shifted -= i
        for _ in range(2):
            shifted += 5
    while tl.max(b) > 20:
        a, b = b // 2, a % 7
    tl.store(out + tl.arange(0, 4), a * 1000 + b * 10 + last + shifted)


@pytest.mark.parametrize("bounds", [(0, 7, 2), (2, 9, 3), (5, 5, 2), (3, 8, 1)])
def test_loops_and_branches(bounds):
    a, b, last, shifted = torch.arange(4), torch.ones(4, dtype=torch.int64), -1, torch.arange(4)
    for i in range(*bounds):
        a, b = b, a + b * i
        if i % 3 == 0:
            a, last = a + shifted, i
        shifted = shifted - i + 10
    while b.max() > 20:
        a, b = b // 2, a % 7
    out = torch.zeros(4, dtype=torch.int64)
    recurrence[(1,)](out, *bounds)
    assert torch.equal(out, a * 1000 + b * 10 + last + shifted)


@triton.jit
def ping_pong(one, other, rounds):
    source, target = one + tl.arange(0, 4), other + tl.arange(0, 4)
    for i in range(rounds, 0, -1):
        tl.store(target, tl.load(source) + i)
        source, target = target + 1, source


def test_pointers_that_swap_in_a_loop_are_checked_against_the_right_tensor():
    one, other = torch.zeros(5), torch.zeros(5)
    ping_pong[(1,)](one, other, 2)
    assert (one.tolist(), other.tolist()) == ([3, 3, 3, 1, 0], [2, 2, 2, 2, 0])
    with pytest.raises(KernelFault, match=r"load of other\[5\]"):
        ping_pong[(1,)](one, other, 4)


@triton.jit(noinline=True)
def sign(value):
    if value < 0:
        return -1
    return 1


@triton.jit
def returns_early(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if x == 1:
        return
    tl.store(out + (x * tl.num_programs(1) + y) * tl.num_programs(2) + z, sign(y - 1) * sign(z - 2) * (x + 1))


def test_early_returns_calls_and_a_3d_grid():
    out = torch.zeros(3, 2, 4)
    returns_early[(3, 2, 4)](out)
    signs = torch.tensor([[-1.0], [1.0]]) * torch.tensor([-1, -1, 1, 1])
    assert torch.equal(out, torch.tensor([1, 0, 3])[:, None, None] * signs)


def test_an_empty_grid_runs_nothing_and_an_impossible_one_is_refused():
    returns_early[(0, 5)](torch.zeros(0))
    with pytest.raises(KernelFault, match="A GPU would refuse the grid"):
        returns_early[(1, 65536)](torch.zeros(1))


@triton.jit(debug=True)
def talks(x):
    values = tl.load(x + tl.arange(0, 2))
    tl.device_print('100%s "x"', values)
    tl.device_assert(values > 0, "positive, please")


def test_print_and_assert(capfd):
    with pytest.raises(KernelFault, match=r"(?s)assertion failed: positive, please.*tl.device_assert"):
        talks[(1,)](torch.tensor([1.5, -2]))
    assert capfd.readouterr().out.splitlines() == [
        'pid (0, 0, 0) idx (0) 100%s "x": 1.500000',
        'pid (0, 0, 0) idx (1) 100%s "x": -2.000000',
    ]


@triton.autotune([triton.Config({"BLOCK": size}, num_warps=2) for size in (3, 16, 64)], key=["n"], restore_value=["x"])
@triton.jit
def increment(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 3)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)


def test_autotune_and_do_bench():
    x = torch.zeros(1000)

    def launch():
        increment[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, 1000)

    launch()
    assert x.unique().tolist() == [1] and increment.best_config.kwargs["BLOCK"] in (16, 64)
    assert triton.testing.do_bench(launch, warmup=1, rep=1) > 0 and x[0] > 1


def test_the_generic_form_trick_still_works():
    from kernellab.emulate.triton import driver as backend

    seen = []
    original = backend.lower
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "lower", lambda text, *rest: seen.append(text) or original(text, *rest))
        total[(1,)](torch.ones(2), torch.ones(1), 2)
    assert '"builtin.module"() ({' in seen[0] and '"tt.reduce"(' in seen[0]


def test_another_process_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLAB_CACHE", str(tmp_path))  # other tests build into the shared one meanwhile

    def libraries():
        command = [sys.executable, "-m", "kernellab", "bench", CASES / "add", "--device", "cpu", "--check-only"]
        subprocess.run([*command, "--solution", CASES / "add/triton_ok.py"], cwd=ROOT, check=True)
        return {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/libraries/*/*.so")}

    assert libraries() == libraries() != {}


@pytest.mark.parametrize(("variable", "reason"), [("PATH", "none is installed"), ("CC", "does not run")])
def test_without_a_compiler_it_says_how_to_get_one(monkeypatch, tmp_path, variable, reason):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(os.environ, variable, str(tmp_path))
    with pytest.raises(Unsupported, match=f"(?s){reason}.*apt install gcc"):
        toolchain.build_library("int x;", [])
