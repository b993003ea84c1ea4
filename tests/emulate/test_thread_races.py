"""Races between the threads of one Triton program. Each racing kernel has a twin that is right."""

import pytest
import torch
import triton
import triton.language as tl
from support import observed

from kernellab.device import cpu_device
from kernellab.emulate.ptx import launch as engine_launch
from kernellab.errors import Unsupported

N = 512
LEAVES_RELEASE_TO_THE_KERNEL = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


def messages(launch):
    return [finding.message for finding in observed(launch).findings]


@triton.jit
def meets(x, scratch, out, HOW: tl.constexpr, WAITS: tl.constexpr, N: tl.constexpr):
    row, j = tl.program_id(0) * N, tl.arange(0, N)
    value = tl.load(x + row + j)
    if HOW == "store, load" or HOW == "store, store" or HOW == "store, atomic":
        tl.store(scratch + row + j, value)
    elif HOW == "atomic, load":
        tl.atomic_add(scratch + row + j, value, sem="relaxed")
    elif HOW == "scalar":
        value += tl.load(scratch + row)
    if WAITS:
        tl.debug_barrier()
    if HOW == "store, load" or HOW == "atomic, load":
        tl.store(out + row + j, tl.load(scratch + row + (j + 64) % N))
    elif HOW == "store, store":
        tl.store(scratch + row + 300, -1.0)
    elif HOW == "store, atomic":
        tl.atomic_add(scratch + row + 300, 100.0, sem="relaxed")
    elif HOW == "load, store":
        tl.store(x + row + (j + 64) % N, value)
    else:
        tl.store(scratch + row, 7.0)
        tl.store(out + row + j, value)


@pytest.mark.parametrize("programs", [1, 5])
@pytest.mark.parametrize(
    "how", ["store, load", "store, store", "load, store", "store, atomic", "atomic, load", "scalar"]
)
def test_threads_that_meet_in_memory_need_a_barrier_and_the_replay_leaves_no_trace(how, programs):
    for waits in (False, True):
        tensors = torch.randn(3, programs * N, generator=torch.Generator().manual_seed(0))
        with cpu_device().observer.unchecked():
            meets[(programs,)](*(plain := tensors.clone()), how, waits, N)
        seen = observed(lambda: meets[(programs,)](*tensors, how, waits, N))  # noqa: B023
        assert torch.equal(tensors, plain) and len(seen.traffic) == 1
        assert len(seen.findings) == (not waits)
        for finding in seen.findings:
            assert finding.kind == "race" and len(finding.lines) == 2
            assert "in program (0, 0, 0)" in finding.message and "Put tl.debug_barrier() between" in finding.message


def test_it_is_found_in_every_call_and_is_a_warning_in_a_direct_one():
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"Race in global memory, at scratch\["):
            meets[(2,)](*torch.randn(3, 2 * N), "store, load", False, N)


def test_one_warp_keeps_in_step():
    assert not messages(lambda: meets[(2,)](*torch.randn(3, 2 * N), "store, load", False, N, num_warps=1))


@triton.jit
def accumulates(x, total, sums, tickets, order, SIZE: tl.constexpr, EXTRA: tl.constexpr):
    own, j = total + tl.program_id(0) * SIZE + tl.arange(0, SIZE), tl.arange(0, 512)
    for step in range(3):
        tl.store(own, tl.load(own) + tl.load(x + step * SIZE + tl.arange(0, SIZE)))
    if EXTRA == "atomics":
        tl.atomic_add(sums + j % 3, tl.load(x + j))
        tl.store(order + tl.atomic_add(tickets + 0 * j, 1), j)
    elif EXTRA == "print":
        tl.device_print("printed")
    elif EXTRA == "assembly":
        tl.store(own, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(own)], tl.float32, True, 1))


def accumulate(size, extra):
    x, total, ints = torch.randn(3 * N), torch.zeros(4, size), torch.zeros(1 + 4 * N, dtype=torch.int32)
    found = messages(lambda: accumulates[(4,)](x, total, torch.zeros(3), ints[:1], ints[1:], size, extra))
    assert torch.allclose(total, x[: 3 * size].view(3, size).sum(0), atol=1e-5)
    return found


@pytest.mark.parametrize(("size", "extra"), [(1, ""), (16, ""), (N, ""), (1, "atomics"), (16, "assembly")])
def test_the_unused_copies_of_a_small_tile_are_no_race(size, extra):
    assert not accumulate(size, extra)


@triton.jit
def scales(x, out, N: tl.constexpr):
    j = tl.program_id(0) * N + tl.arange(0, N)
    value = tl.load(x + j)
    tl.store(x + j, 2 * value)
    tl.store(out + j, value)


@triton.jit
def swaps(x, distance, N: tl.constexpr):
    one, other = x + tl.arange(0, N), x + distance + tl.arange(0, N)
    first, second = tl.load(one), tl.load(other)
    tl.store(one, second)
    tl.store(other, first)


def test_two_updates_in_place_race_if_they_overlap():
    assert [len(messages(lambda: swaps[(1,)](torch.randn(2 * N), by, N))) for by in (N, 64)] == [0, 1]  # noqa: B023


def test_a_plain_update_in_place_needs_no_replay(monkeypatch):
    monkeypatch.setattr(engine_launch, "engine", None)
    x, out = torch.ones(2, 4 * N)
    assert not messages(lambda: scales[(4,)](x, out, N)) and x.eq(2).all() and out.eq(1).all()


def test_a_replay_prints_nothing(capfd):
    assert not accumulate(1, "print") and capfd.readouterr().out.count("printed") == 4


@triton.jit
def scatters(places, values, out, N: tl.constexpr):
    j = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + tl.load(places + j), tl.load(values + j))


@pytest.mark.parametrize("distance", [4, 300])
def test_one_store_races_with_itself_on_a_repeated_place_in_whichever_program(distance):
    places, values = torch.arange(40 * N, dtype=torch.int32), torch.randn(40 * N)
    places[7 * N + distance] = 7 * N
    (message,) = messages(lambda: scatters[(40,)](places, values, torch.zeros(40 * N), N))
    assert f"out[{7 * N}] in program (7, 0, 0)" in message
    values[7 * N + distance] = values[7 * N]
    assert not messages(lambda: scatters[(40,)](places, values, torch.zeros(40 * N), N))


@triton.jit
def shifts(x, places, by, N: tl.constexpr):
    j = tl.arange(0, N)
    tl.store(x + (j + by) % N, tl.load(x + j) + 1)
    if tl.load(places):
        tl.store(x + 300, 0.0)


def test_a_launch_is_replayed_again_for_other_integers_or_once_it_takes_a_new_path():
    def after(*calls):
        def launch():
            for by, flag in calls:
                shifts[(1,)](torch.randn(N), torch.tensor([flag]), by, N)

        return len(messages(launch))

    assert [after((0, 0), (0, 0)), after((0, 0), (64, 0)), after((0, 0), (0, 1), (0, 1))] == [0, 1, 1]


@triton.jit
def hands_over(x, total, flags, HOW: tl.constexpr, WAITS: tl.constexpr, SIZE: tl.constexpr):
    program, j = tl.program_id(0), tl.arange(0, SIZE)
    value = tl.load(x + program * SIZE + j)
    if HOW == "lock":
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        tl.store(total + j, tl.load(total + j) + value)
    else:
        tl.store(x + program * SIZE + j, 2 * value)
    if WAITS:
        tl.debug_barrier()
    if HOW == "lock":
        tl.atomic_xchg(flags, 0)
    elif tl.atomic_add(flags, 1) == tl.num_programs(0) - 1:
        tl.store(total + j, tl.load(x + j))


@pytest.mark.parametrize("how", ["lock", "counter"])
@pytest.mark.parametrize(("waits", "size"), [(False, N), (True, N), (False, 1), (False, 32)])
def test_a_release_must_wait_for_the_stores_of_other_warps(how, waits, size):
    tensors = torch.randn(9, size), torch.zeros(size), torch.zeros(1, dtype=torch.int32)
    found = messages(lambda: hands_over[(9,)](*tensors, how, waits, size))
    assert len(found) == (LEAVES_RELEASE_TO_THE_KERNEL and not waits and size == N)
    assert all("Put tl.debug_barrier() before it" in message for message in found)


@triton.jit
def reads_then_frees(shared, lock, out, WAITS: tl.constexpr, SIZE: tl.constexpr, OUT: tl.constexpr):
    program, j = tl.program_id(0), tl.arange(0, SIZE)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    value = tl.zeros((SIZE,), shared.dtype.element_ty)
    if program % 2:
        tl.store(shared + j, program)
        tl.debug_barrier()
    else:
        value = tl.load(shared + j)
        if WAITS:
            tl.debug_barrier()
    tl.atomic_xchg(lock, 0)
    tl.store(out + program * OUT + tl.arange(0, OUT), value)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16])
@pytest.mark.parametrize(("waits", "size", "out"), [(False, N, N), (True, N, N), (False, 16, 16), (False, 1, N)])
def test_a_release_must_wait_for_the_loads_that_other_warps_use(waits, size, out, dtype):
    tensors = torch.zeros(size, dtype=dtype), torch.zeros(1, dtype=torch.int32), torch.zeros(6, out, dtype=dtype)
    found = messages(lambda: reads_then_frees[(6,)](*tensors, waits, size, out))
    assert len(found) == (LEAVES_RELEASE_TO_THE_KERNEL and not waits and out == N)
    assert all("value = tl.load" in message and "Put tl.debug_barrier() before it" in message for message in found)
    assert tensors[2].eq(tensors[2][:, :1]).all() and tensors[2].max() <= 5


def test_a_race_that_the_data_gives_to_one_program_or_to_one_step_of_many_is_found():
    @triton.jit(do_not_specialize=["step"])
    def permutes(x, places, step, N: tl.constexpr):
        row, j = tl.program_id(0) * N, tl.arange(0, N)
        tl.store(x + row + j, tl.load(x + row + (j + tl.load(places + step + tl.program_id(0))) % N) + 1)

    places = torch.zeros(100, dtype=torch.int32)
    places[70] = 64
    assert not messages(lambda: permutes[(40,)](torch.randn(40, N), places, 0, N))
    assert "program (13, 0, 0)" in messages(lambda: permutes[(40,)](torch.randn(40, N), places, 57, N))[0]
    assert messages(lambda: [permutes[(1,)](torch.randn(N), places, step, N) for step in range(100)])


def test_without_the_engine_the_kernel_runs_and_a_warning_says_what_was_not_checked(monkeypatch):
    def lacking():
        raise Unsupported("There is no g++.")

    monkeypatch.setattr(engine_launch, "engine", lacking)
    (message,) = accumulate(16, "")
    assert "threads of accumulates were not looked for" in message and "no g++" in message
