"""Triton's PTX on the engine: for what C cannot say, and as a second opinion on both."""

import weakref

import pytest
import torch
import triton
import triton.language as tl
from support import observed
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

import kernellab as kl
from kernellab.device import cpu_device
from kernellab.emulate.ptx.launch import Prepared
from kernellab.emulate.triton import launch
from kernellab.errors import KernelFault


@triton.jit
def reversed_bits(x, SIZE: tl.constexpr):
    value = tl.load(x + tl.arange(0, SIZE))
    tl.store(x + tl.arange(0, SIZE), tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [value], tl.int32, True, 1))


def test_inline_assembly_runs_and_is_checked():
    reversed_bits[(1,)](x := torch.tensor([2, 6, -1, 0], dtype=torch.int32), 4)
    assert x.tolist() == [1 << 30, 3 << 29, -1, 0]
    with pytest.raises(KernelFault, match=r"(?s)read at x\[4\].*test_on_engine.py, line \d+\n +value ="):
        reversed_bits[(1,)](x, 8)


@triton.jit
def bumped(x, out, READS_BACK: tl.constexpr):
    j = tl.arange(0, 4)
    value = tl.inline_asm_elementwise("add.s32 $0, $1, 1;", "=r,r", [tl.load(x + j)], tl.int32, True, 1)
    tl.store(x + j, value)
    if READS_BACK:
        tl.store(out + tl.arange(0, 128), tl.load(x + tl.arange(0, 128) % 4))


def test_of_the_races_in_a_program_those_that_triton_itself_makes_are_left_out():
    def found(programs, reads_back):
        return observed(lambda: bumped[(programs,)](*torch.zeros(2, 128, dtype=torch.int32), reads_back)).findings

    assert not found(1, False)
    assert "Blocks run in any order" in found(2, False)[0].message
    assert "tl.debug_barrier()" in found(1, True)[0].message


@gluon.jit
def transposed(x, out):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    rows, columns = gl.arange(0, 32, gl.SliceLayout(1, layout)), gl.arange(0, 32, gl.SliceLayout(0, layout))
    at = rows[:, None] * 32 + columns[None, :]
    tile = gl.allocate_shared_memory(gl.float32, [32, 32], gl.SwizzledSharedLayout(1, 1, 8, [1, 0]), gl.load(x + at))
    gl.store(out + at, tile.permute((1, 0)).load(layout))


def test_gluon():
    x, out = torch.randn(2, 32, 32)
    assert not observed(lambda: transposed[(1,)](x, out)).findings
    assert torch.equal(out, x.T)


@triton.jit
def highest(target):
    target.atomic_max([0, 0], target.load([16, 0]))


def test_a_reduction_that_only_tma_has():
    x = torch.randn(32, 16).half()
    wanted = x.view(2, 16, 16).amax(0)
    with kl.cuda_stand_in():
        highest[(1,)](TensorDescriptor.from_tensor(x, [16, 16]))
    assert torch.equal(x[:16], wanted)


# Each kernel fills `out` from two square matrices, of a side that is no power of two.

SIDE = 80


@triton.jit
def elementwise(a, b, out, n):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    x, y = tl.load(a + at, at < n * n).to(tl.float32), tl.load(b + at, at < n * n, 1).to(tl.float32)
    whole = (x * 100).to(tl.int32)
    mixed = tl.where(x > y, tl.sigmoid(x) * tl.sqrt(tl.abs(y)), tl.erf(x) + tl.cos(y)) + whole // 7 % 5 + (whole & 3)
    tl.store(out + at, mixed + x.to(tl.bfloat16) + tl.rand(7, at), at < n * n)


@triton.jit
def by_rows(a, b, out, n):
    columns = tl.arange(0, 128)
    at, inside = tl.program_id(0) * n + columns, columns < n
    x, y = tl.load(a + at, inside, -1e4).to(tl.float32), tl.load(b + at, inside, 0).to(tl.float32)
    tl.store(out + at, tl.softmax(x) + tl.cumsum(y) + tl.argmax(x, 0) + tl.sort(y), inside)


@triton.jit
def scattered(a, b, out, n):
    columns = tl.arange(0, 128)
    at, inside = tl.program_id(0) * n + columns, columns < n
    tl.atomic_add(out + (tl.abs(tl.load(a + at, inside)) * 9).to(tl.int32), tl.load(b + at, inside), inside)


@triton.jit
def tile_of(matrix, row, column, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return matrix + rows * n + columns, (rows < n) & (columns < n)


@triton.jit
def product(a, b, out, n):
    row, column, total = tl.program_id(0) // 2 * 64, tl.program_id(0) % 2 * 64, tl.zeros((64, 64), tl.float32)
    for k in range(0, n, 32):
        left, right = tile_of(a, row, k, n, 64, 32), tile_of(b, k, column, n, 32, 64)
        total = tl.dot(tl.load(left[0], left[1], 0), tl.load(right[0], right[1], 0), total)
    to, inside = tile_of(out, row, column, n, 64, 64)
    tl.store(to, total, inside)


@triton.jit
def attention(a, b, out, n):
    at, inside = tile_of(a, tl.program_id(0) * 64, 0, n, 64, 64)
    queries, total = tl.load(at, inside, 0), tl.zeros((64, 64), tl.float32)
    for start in range(0, n, 64):
        at, has_key = tile_of(b, start, 0, n, 64, 64)
        keys = tl.load(at, has_key, 0)
        weights = tl.floor(tl.dot(queries, keys.T) * 0.25 + 0.3)
        total = tl.dot((weights - tl.max(weights, 1)[:, None]).to(keys.dtype), keys, total)
    to, inside = tile_of(out, tl.program_id(0) * 64, 0, n, 64, 64)
    tl.store(to, total, inside)


@triton.jit
def described(a, b, out, n):
    row, total = tl.program_id(0) * 64, tl.zeros((64, 64), tl.float32)
    for k in range(0, n, 64):
        total = tl.dot(a.load([row, k]), b.load([k, 0]), total)
    tl.make_tensor_descriptor(out, [n, n], [n, 1], [64, 64]).store([row, 0], total)


@pytest.mark.parametrize("target", ["a100", "h100"])
@pytest.mark.parametrize(
    ("function", "programs", "dtype"),
    [
        (elementwise, 13, torch.float16),
        (by_rows, SIDE, torch.float32),
        (scattered, SIDE, torch.float32),
        (product, 4, torch.bfloat16),
        (product, 4, torch.float32),
        (attention, 2, torch.float16),
        (described, 2, torch.float16),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_c_and_the_ptx_agree(function, programs, dtype, target, monkeypatch):
    a, b = (torch.randn(2, SIDE, SIDE) * 8).round().div(8).to(dtype)
    given = [TensorDescriptor.from_tensor(each, [64, 64]) if function is described else each for each in (a, b)]
    by_c, by_ptx = torch.zeros(2, SIDE, SIDE)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    cpu_device().aim_at(target)
    try:
        with kl.cuda_stand_in():
            function[(programs,)](*given, by_c, SIDE)
            monkeypatch.setattr(launch.Launcher, "needs_engine", True)
            seen = observed(lambda: function[(programs,)](*given, by_ptx, SIDE))
    finally:
        cpu_device().aim_at(None)
    assert seen.accesses and not seen.findings and by_c.any()
    torch.testing.assert_close(by_ptx, by_c, rtol=1e-5, atol=1e-4)


def test_scratch_memory_lives_until_its_launch_has_run(monkeypatch):
    given, alive, real = [], [], Prepared.run

    def allocate(size, *_):
        given.append(weakref.ref(memory := torch.empty(size, dtype=torch.int8)))
        return memory

    def run(*args, **kwargs):
        alive.append(given[-1]() is not None)
        return real(*args, **kwargs)

    triton.set_allocator(allocate)
    monkeypatch.setattr(launch.Launcher, "needs_engine", True)
    monkeypatch.setattr(Prepared, "run", run)
    a, b = (TensorDescriptor.from_tensor(each, [64, 64]) for each in torch.randn(2, SIDE, SIDE).half())
    observed(lambda: described[(2,)](a, b, torch.zeros(SIDE, SIDE), SIDE))
    assert alive and all(alive)
