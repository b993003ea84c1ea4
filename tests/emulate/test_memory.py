"""Loads and stores take several paths. Each must move the right elements, and miss no access out of bounds."""

import random
import re

import pytest
import torch
import triton
import triton.language as tl
from support import observed

from kernellab.errors import KernelFault, Unsupported

SIZE = 600


def pattern(i, j, a, b, c, d, low, high, STYLE: tl.constexpr):
    """Offsets and a mask. It runs as Triton in the kernel, and as Python for the expected result."""
    if STYLE == 0:
        return a + i * b + j * c, (j >= low) & (j < high)
    elif STYLE == 1:
        return a + (j + b * b) % d * c + i, (j * c <= high) & (i != 2)
    elif STYLE == 2:
        return a + (j + i * 3) // d * b + j, low > j * c - i
    elif STYLE == 3:
        return a + (j ^ d) + i * b, (j < low) | (j > high)
    else:
        return a - (j << 1) + i * c, (high > j) & (j + i > low)


jit_pattern = triton.jit(pattern)


@triton.jit(do_not_specialize=["a", "b", "c", "d", "low", "high"])
def move(
    memory, tile, a, b, c, d, low, high, STYLE: tl.constexpr, R: tl.constexpr, C: tl.constexpr, STORE: tl.constexpr
):
    i, j = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    offsets, mask = jit_pattern(i, j, a, b, c, d, low, high, STYLE)
    if STORE:
        tl.store(memory + offsets, tl.load(tile + i * C + j), mask)
    else:
        tl.store(tile + i * C + j, tl.load(memory + offsets, mask, other=-1))


@pytest.mark.parametrize("store", [False, True], ids=["load", "store"])
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"), [(1, 256, torch.float32), (4, 16, torch.float16), (8, 1, torch.int64)]
)
@pytest.mark.parametrize("style", range(5))
def test_random_patterns(style, rows, columns, dtype, store):
    chance, outcomes = random.Random(style), set()
    for _ in range(300):
        a, b, c = chance.randrange(-20, SIZE + 20), chance.randrange(-9, 30), chance.choice([1, 1, 1, 0, -1, 2, -3])
        d = chance.choice([1, 3, 16, 64, 1000])
        low, high = chance.choice([-1, 0, chance.randrange(columns + 2)]), chance.randrange(-1, columns + 9)
        grids = pattern(torch.arange(rows)[:, None], torch.arange(columns)[None, :], a, b, c, d, low, high, style)
        offsets, mask = (grid.expand(rows, columns).flatten() for grid in grids)
        padded = torch.arange(3 * SIZE).to(dtype)
        memory, tile, expected = padded[SIZE : 2 * SIZE], -2 - torch.arange(rows * columns).to(dtype), padded.clone()
        stray = [offset for offset in offsets[mask].tolist() if not 0 <= offset < SIZE]
        arguments = (memory, tile, a, b, c, d, low, high, style, rows, columns, store)
        outcomes.add(bool(stray))
        if stray:
            with pytest.raises(KernelFault, match=re.escape(f"{'store' if store else 'load'} of memory[{stray[0]}]")):
                move[(1,)](*arguments)
            expected[SIZE : 2 * SIZE] = memory
        elif store:
            seen = observed(lambda: move[(1,)](*arguments))  # noqa: B023
            assert not seen.findings or offsets[mask].unique().numel() < mask.sum(), arguments[2:]
            for offset, value in zip(offsets[mask].tolist(), tile[mask].tolist(), strict=True):
                expected[SIZE + offset] = value
        else:
            move[(1,)](*arguments)
            assert torch.equal(tile, memory[offsets.clamp(0, SIZE - 1)].where(mask, -1)), arguments[2:]
        assert torch.equal(padded, expected), arguments[2:]
    assert outcomes == {False, True}


@triton.jit
def element_of(x, at):
    return tl.load(x + at)


@triton.jit
def reads_by_program(x, out):
    tl.store(out, element_of(x, tl.program_id(0) + 10 * tl.program_id(1)))


def test_a_violation_names_tensor_index_program_and_line():
    line = element_of.starting_line_number + 2
    expected = (
        r"Out-of-bounds load of x\[24\] in program \(4, 2, 0\): x has 24 elements "
        r"\(shape \(4, 6\), strides \(6, 1\)\).\n"
        rf".*test_memory.py, line {line}\n +return tl.load\(x \+ at\)"
    )
    for _ in range(20):  # whichever thread fails first, the first program to fail is named
        with pytest.raises(KernelFault, match=expected):
            reads_by_program[(10, 50)](torch.ones(4, 6), torch.ones(1))


@triton.jit
def scaled_offsets(x, out, first, step):
    j = tl.arange(0, 4)
    offsets = first + j * step
    tl.store(out + j, tl.load(x + offsets, offsets < 8, other=-1))


def test_offsets_wrap_at_32_bits_as_on_a_gpu():
    with pytest.raises(KernelFault, match=r"(?s)x\[-2147483648\].*tl.int64"):
        scaled_offsets[(1,)](torch.ones(8), torch.ones(4), 0, 2**30)


@triton.jit
def rotate(source, target):
    i = tl.arange(0, 256)
    value = tl.load(source + i)
    tl.debug_barrier()
    tl.store(target + (i + 100) % 256, value)


@triton.jit
def exchange(one, other):
    i = tl.arange(0, 256)
    first, second = tl.load(one + i), tl.load(other + i)
    tl.store(one + i, second)
    tl.store(other + i, first)


@triton.jit
def copy(source, target):
    i = tl.arange(0, 256)
    value = tl.load(source + i) + 0.0
    tl.debug_barrier()
    tl.store(target + i, value)


def test_a_load_is_complete_before_a_later_store():
    x, y = torch.arange(256.0), torch.zeros(256)
    rotate[(1,)](x, x)
    exchange[(1,)](x, y)
    assert torch.equal(y, torch.arange(256.0).roll(100)) and not x.any()
    z = torch.arange(300.0)
    copy[(1,)](z, z[44:])
    assert torch.equal(z[44:], torch.arange(256.0))


@triton.jit
def gather_or_keep(table, indices, out):
    i = tl.arange(0, 8)
    index = tl.load(indices + i)
    tl.store(out + i, tl.load(table + index, index >= 0, other=i * 1.5))


def test_indirect_loads():
    table, out = torch.arange(10.0, 15.0), torch.zeros(8)
    gather_or_keep[(1,)](table, torch.tensor([4, -1, 0, 0, 2, -9, 1, 3]), out)
    assert out.tolist() == [14, 1.5, 10, 10, 12, 7.5, 11, 13]
    with pytest.raises(KernelFault, match=r"table\[5\]"):
        gather_or_keep[(1,)](table, torch.arange(8), out)


@triton.jit
def from_either(one, other, out, reach):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(tl.where(i < 2, one + i, other + i * reach)))


@triton.jit
def through_table(addresses, out):
    tl.store(out, tl.load(tl.load(addresses).to(tl.pointer_type(tl.float32))))


def test_pointers_of_mixed_origin_are_checked_against_all_arguments():
    out = torch.zeros(4)
    from_either[(1,)](torch.ones(4), torch.arange(8.0), out, 2)
    assert out.tolist() == [1, 1, 4, 6]
    with pytest.raises(KernelFault, match="in none of the tensors"):
        from_either[(1,)](torch.ones(4), torch.arange(8.0), out, 2**28)
    hidden = torch.ones(1)
    with pytest.raises(Unsupported, match="not an argument"):
        through_table[(1,)](torch.tensor([hidden.data_ptr()]), out)


@triton.jit
def fold(values, sums, highest, lowest, n):
    i = tl.arange(0, 8)
    value = tl.load(values + tl.program_id(0) * 8 + i)
    tl.atomic_add(sums + i, value, i < n)
    if value.dtype.primitive_bitwidth >= 32:
        tl.atomic_max(highest + i, value)
        tl.atomic_min(lowest + i, value)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.int32, torch.int64])
def test_atomics_lose_no_update(dtype):
    values = torch.randint(-3, 4, (20_000, 8)).to(dtype)
    sums, highest, lowest = torch.zeros(3, 8, dtype=dtype)
    fold[(len(values),)](values, sums, highest, lowest, 7)
    assert sums.tolist() == [*values.long().sum(0)[:7].tolist(), 0]
    assert dtype.itemsize < 4 or (highest.unique().tolist(), lowest.unique().tolist()) == ([3], [-3])
    with pytest.raises(KernelFault, match=r"atomic update of sums\[7\]"):
        fold[(1,)](values, sums[:7], highest, lowest, 8)


@triton.jit
def bit_atomics(x, old):
    tl.store(old, tl.atomic_and(x, 6))
    tl.store(old + 1, tl.atomic_or(x, 9))
    tl.store(old + 2, tl.atomic_xor(x, 5))
    tl.store(old + 3, tl.atomic_cas(x, 99, 1))
    tl.store(old + 4, tl.atomic_xchg(x, 42))


def test_atomics_return_the_old_value():
    x, old = torch.tensor([12], dtype=torch.int32), torch.zeros(5, dtype=torch.int32)
    bit_atomics[(1,)](x, old)
    assert (old.tolist(), x.item()) == ([12, 4, 13, 8, 8], 42)


@triton.jit
def count_under_lock(lock, count, failing):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    at = count + (tl.program_id(0) == failing)
    tl.store(at, tl.load(at) + 1)
    tl.atomic_xchg(lock, 0)


def test_a_lock_works_and_a_fault_while_holding_it_is_no_hang():
    lock, count = torch.zeros(2, 1, dtype=torch.int32)
    count_under_lock[(5000,)](lock, count, -1)
    assert count.item() == 5000
    with pytest.raises(KernelFault, match=r"count\[1\]"):
        count_under_lock[(5000,)](lock, count, 2500)


@triton.jit
def move_about(x, out, n):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    total = tl.load(x + i, i < n) + tl.load(x + i * i % n, i % 2 == 0) + tl.load(x)
    tl.store(out + i, total, i < n)
    tl.store(out + i * i % n, total, i % 4 == 0)
    tl.atomic_add(out + i, total, i < 3)


def test_the_bytes_of_every_kind_of_access_are_counted():
    seen = observed(lambda: move_about[(2,)](torch.ones(200), torch.ones(200), 200))
    assert seen.traffic == [(4 * (200 + 128 + 2 + 3), 4 * (200 + 64 + 3))]
