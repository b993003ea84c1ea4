import random

import pytest
import torch
import triton
import triton.language as tl
from support import observed

from kernellab.device import cpu_device


def races(launch):
    """In both orders of the programs. `launch` makes its own tensors."""
    found = observed(launch).findings
    with cpu_device().observer.in_reverse():
        return found + observed(launch).findings


def ints(count):
    return torch.zeros(count, dtype=torch.int32)


@triton.jit
def scripted(data, script, STEPS: tl.constexpr):
    """Each step is a kind (nothing, load, store or atomic), a start, a stride, a count and a value."""
    j = tl.arange(0, 128)
    for step in range(STEPS):
        at = script + (tl.program_id(0) * STEPS + step) * 6
        kind, place, mask = tl.load(at), data + tl.load(at + 1) + j * tl.load(at + 2), j < tl.load(at + 3)
        if kind == 1:
            tl.store(at + 5, tl.sum(tl.load(place, mask, 0).to(tl.int32)))
        if kind == 2:
            tl.store(place, tl.load(at + 4), mask)
        if kind == 3:
            tl.atomic_add(place, 0, mask)
        tl.debug_barrier()


def test_random_accesses_race_exactly_when_two_programs_share_an_element_that_one_stores():
    chance, outcomes = random.Random(0), set()
    for _ in range(400):
        programs, size, script, touched = chance.randint(2, 6), chance.choice([400, 3000, 20_000]), [], {}
        for program in range(programs):
            for step in range(3):
                kind, stride, count = chance.choice([0, 1, 1, 2, 3]), chance.choice([1, 1, 3]), chance.randint(1, 90)
                stride = 70 if size > 7000 and stride == 3 else stride
                start = chance.randrange(size - stride * count)
                script.append([kind, start, stride, count, 1 + 3 * program + step, 0])
                for element in range(start, start + stride * count, stride) if kind else ():
                    touched.setdefault(element, set()).add((program, kind))
        expected = any(a != b and kind == 2 for each in touched.values() for a, kind in each for b, _ in each)
        outcomes.add(expected)
        seen = observed(lambda: scripted[(programs,)](ints(size), torch.tensor(script, dtype=torch.int32), 3))  # noqa: B023
        assert bool(seen.findings) == expected, script
    assert outcomes == {False, True}


@triton.jit
def scatters(data, places, seen, COUNT: tl.constexpr):
    """Two stores, a load, and a third store from the first line."""
    j = tl.program_id(0) * 4 * COUNT + tl.arange(0, COUNT)
    for turn in range(2):
        tl.store(data + tl.load(places + j + 3 * turn * COUNT), j + turn)
        tl.debug_barrier()
        if turn == 0:
            tl.store(data + tl.load(places + j + COUNT), -j)
            tl.debug_barrier()
            tl.store(seen + j, tl.load(data + tl.load(places + j + 2 * COUNT)))
            tl.debug_barrier()


@pytest.mark.parametrize("count", [4, 512])
def test_scattered_stores_keep_their_order_and_race_on_any_one_shared_element(count):
    chance = torch.Generator().manual_seed(0)
    for case in range(40):
        own = torch.randperm(6 * count * 50, generator=chance)[: 6 * count].view(3, 2 * count)
        picks = torch.rand(3, 4, 2 * count, generator=chance).argsort()[..., :count]
        places = own[:, None].expand(-1, 4, -1).gather(2, picks)
        if is_race := case % 2:
            places[0, case // 2 % 4, -1] = places[2, case % 3 % 2, 0]
        data, seen = (ints(300 * count), ints(12 * count))
        assert bool(observed(lambda: scatters[(3,)](data, places, seen, count)).findings) == is_race  # noqa: B023
        if not is_race:
            with cpu_device().observer.unchecked():
                scatters[(3,)](plain := ints(300 * count), places, plainly_seen := ints(12 * count), count)
            assert torch.equal(data, plain) and torch.equal(seen, plainly_seen)


@triton.jit
def single_steps(data, script, STEPS: tl.constexpr):
    for step in range(STEPS):
        at = script + (tl.program_id(0) * STEPS + step) * 3
        if tl.load(at):
            tl.store(data + tl.load(at + 1), 1 + tl.program_id(0) * STEPS + step)
        else:
            tl.store(at + 2, tl.load(data + tl.load(at + 1)))


def test_single_elements_of_one_cell_race_exactly_when_shared_and_stored():
    chance, outcomes = random.Random(0), set()
    for _ in range(400):
        script = [[[chance.randint(0, 1), 3 * chance.randrange(6) + own, 0] for _ in range(10)] for own in range(3)]
        chance.choice(script[0])[1] = chance.randrange(18)
        steps = [(program, is_store, place) for program, own in enumerate(script) for is_store, place, _ in own]
        expected = any(a != b and is_store and here == there for a, is_store, here in steps for b, _, there in steps)
        outcomes.add(expected)
        found = races(lambda: single_steps[(3,)](ints(18), torch.tensor(script, dtype=torch.int32), 10))  # noqa: B023
        assert len(found) == 2 * expected, script
    assert outcomes == {False, True}


@triton.jit
def only_stores(data, places, values, start, COUNT: tl.constexpr, PRINTS: tl.constexpr = False):
    j = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    tl.store(data + tl.load(places + j), tl.load(values + j))
    if tl.program_id(0) == 3:
        tl.store(data + start + tl.arange(0, 8), -1)
        if PRINTS:
            tl.device_print("printed")


@pytest.mark.parametrize("programs", [4, 4000])
def test_a_scatter_that_reads_nothing_back_races_on_a_shared_place_with_different_values(programs):
    count = programs * 64
    for at, place, value, is_race in [
        (0, 0, 0, False),
        *((at, 70, value, value != 70) for at in (0, count - 1) for value in (70, 5)),  # against another's scatter
        *((0, count + 2, value, value != -1) for value in (-1, 5)),  # against a row
    ]:
        places, values, data = torch.arange(count), torch.arange(count, dtype=torch.int32), ints(count + 8)
        places[at], values[at] = place, value
        seen = observed(lambda: only_stores[(programs,)](data, places, values, count, 64))  # noqa: B023
        assert bool(seen.findings) == is_race and seen.traffic[0][1] == 4 * len(data), (at, place, value)
        assert data[72 : count - 1].equal(values[72:-1])


@triton.jit
def counts_and_scatters(counts, data, ATOMIC: tl.constexpr):
    own = counts + tl.program_id(0)
    if ATOMIC:
        tl.atomic_add(own, 1)
    else:
        tl.store(own, tl.load(own) + 1)
    tl.store(data + 3 * tl.arange(0, 16), 1)


def test_a_scatter_with_a_shared_place_updates_once_and_prints_once(capfd):
    for atomic in (False, True):
        counts = ints(4)
        assert not observed(lambda: counts_and_scatters[(4,)](counts, ints(48), atomic)).findings  # noqa: B023
        assert counts.tolist() == [1] * 4
    data = ints(300)
    assert observed(lambda: only_stores[(4,)](data, ints(256), torch.arange(256), 290, 64, True)).findings
    assert capfd.readouterr().out.count("printed") == 1


def _moving():
    @triton.jit
    def move(data, total, sources, targets, ONLY_FLAGS: tl.constexpr):
        j = tl.program_id(0) * 16 + tl.arange(0, 16)
        value = 1 if ONLY_FLAGS else tl.load(data + tl.load(sources + j))
        tl.store(data + tl.load(targets + j), value)
        tl.atomic_add(total, 1)

    return move


@pytest.mark.parametrize("shared", ["nothing", "two loads", "a load and a store", "two stores"])
def test_a_gather_and_a_scatter_of_one_tensor_race_on_one_shared_element_also_after_clean_launches(shared):
    move, places = _moving(), torch.randperm(256, generator=torch.Generator().manual_seed(0)).view(2, 128)
    for is_last in (False, False, True):
        if is_last and shared != "nothing":
            places[int(shared != "two loads"), 127] = places[int(shared == "two stores"), 0]
        data, total = torch.arange(256), ints(1)
        seen = observed(lambda: move[(8,)](data, total, *places, False))  # noqa: B023
        assert len(seen.findings) == (is_last and "store" in shared) and total == 8
        assert data[places[1, 1:-1]].equal(places[0, 1:-1])


def test_flags_may_be_set_by_many_programs_but_a_constant_update_in_place_may_not():
    data, places = ints(8), torch.arange(128) * 3 % 7
    assert not races(lambda: _moving()[(8,)](data, ints(1), places, places, True))
    assert data.tolist() == [1] * 7 + [0]

    @triton.jit
    def clamp(data, places):
        own = data + tl.load(places + tl.program_id(0) * 4 + tl.arange(0, 4))
        tl.store(own, tl.maximum(tl.load(own), 5))

    assert races(lambda: clamp[(2,)](data, places))


def _in_place():
    @triton.jit
    def in_place(data, other, starts, places, count, HOW: tl.constexpr):
        j = tl.arange(0, 1024)
        if HOW == "scattered":
            own = data + tl.load(places + tl.program_id(0) * 1024 + j)
        else:
            own = data + tl.load(starts + tl.program_id(0)) + j * (2 if HOW == "strided" else 1)
        value = tl.load(own, j < count + (HOW == "loads more")) + 1
        if HOW == "aliased":
            value += tl.load(other + 1000 * tl.program_id(0) + j, j < count)
        if HOW != "some store" or tl.program_id(0) == 0:
            tl.store(own, value, j < count)

    return in_place


@pytest.mark.parametrize("how", ["rows", "strided", "scattered", "some store"])
def test_an_update_in_place_races_on_one_shared_element_and_is_made_once(how):
    step = 2 if how == "strided" else 1
    for overlap in (0, 1, 0):
        starts = torch.tensor([0, (1000 - overlap) * step, 5000], dtype=torch.int32)
        places, data, kernel = (starts[:, None] + torch.arange(1024)).flip(0), ints(8000), _in_place()
        seen = observed(lambda: kernel[(3,)](data, ints(1), starts, places, 1000, how))  # noqa: B023
        assert len(seen.findings) == overlap and len(seen.traffic) == 1
        assert data[0] == 1 and data[5000] == (how != "some store")
        assert all(f"Race at data[{999 * step}]" in finding.message for finding in seen.findings)


def test_an_update_in_place_that_loads_other_elements_too_races_on_those():
    starts, data = torch.tensor([0, 1000, 2000], dtype=torch.int32), ints(5000)
    assert races(lambda: _in_place()[(3,)](data, ints(1), starts, starts, 1000, "loads more"))
    assert races(lambda: _in_place()[(3,)](data, data[500:], starts, starts, 1000, "aliased"))
    assert not races(lambda: _in_place()[(3,)](data, data.clone(), starts, starts, 1000, "aliased"))


@triton.jit
def reads_its_neighbour(x, y):
    program = tl.program_id(0)
    tl.store(y + program, 1)
    tl.store(y + 4 + program, tl.load(x + (program + 1) % 4))


def test_a_race_names_the_element_both_programs_and_both_lines_also_through_an_alias():
    x = ints(8)
    assert not races(lambda: reads_its_neighbour[(4,)](ints(8), x))
    (finding,) = observed(lambda: reads_its_neighbour[(4,)](x.view(2, 4), x)).findings
    assert finding.kind == "race" and finding.message.startswith("Race at x[")
    assert "a load by program (" in finding.message and "a store by program (" in finding.message
    assert sorted(line.text[:14] for line in finding.lines) == ["tl.store(y + 4", "tl.store(y + p"]


def test_in_a_direct_call_a_race_is_a_warning_and_a_timed_call_does_not_look():
    x = ints(8)
    with pytest.warns(RuntimeWarning, match="Race at"):
        reads_its_neighbour[(4,)](x, x)
    with cpu_device().observer.unchecked():
        assert not races(lambda: reads_its_neighbour[(4,)](x, x))


@triton.jit
def overlapping(out, differs_at, READS: tl.constexpr):
    j = tl.program_id(0) * 100 + tl.arange(0, 256)
    if READS == "before":
        tl.store(out + 5000 + tl.program_id(0), tl.sum(tl.load(out + j)))
    tl.store(out + j, j + (j == differs_at) * tl.program_id(0))
    if READS == "after":
        tl.store(out + 5000 + tl.program_id(0), tl.sum(tl.load(out + j)))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.int64])
def test_storing_the_same_value_is_no_race_but_one_differing_element_is(dtype):
    assert not races(lambda: overlapping[(40,)](torch.zeros(6000, dtype=dtype), -1, "after"))
    assert "out[717]" in races(lambda: overlapping[(40,)](torch.zeros(6000, dtype=dtype), 717, "after"))[0].message
    assert races(lambda: overlapping[(40,)](torch.zeros(6000, dtype=dtype), -1, "before"))


@triton.jit
def halves_of_words(out, SHARED: tl.constexpr):
    program = tl.program_id(0)
    if program == 0:
        tl.store(out + 1, -1)
    else:
        tl.store(out.to(tl.pointer_type(tl.int8)) + (7 if SHARED else 8) + program - 1, program)


def test_accesses_of_different_sizes_race_by_their_bytes():
    assert not races(lambda: halves_of_words[(5,)](ints(3), False))
    assert races(lambda: halves_of_words[(5,)](ints(3), True))


@triton.jit
def locked(total, locks, TAKE: tl.constexpr, GIVE: tl.constexpr, SCOPE: tl.constexpr, FAULT: tl.constexpr):
    program, j = tl.program_id(0), tl.arange(0, 128)
    lock, own = locks + program % 3, total + (0 if FAULT == "other lock" else program % 3 * 128) + j
    if FAULT == "clears first" and program < 3:
        tl.store(own, 0)
    while tl.atomic_cas(lock, 0, 1, sem=TAKE, scope=SCOPE) == 1:
        pass
    tl.store(own, tl.load(own) + 1)
    tl.debug_barrier()
    if FAULT == "plain unlock":
        tl.store(lock, 0)
    else:
        tl.atomic_xchg(lock, 0, sem=GIVE, scope=SCOPE)
    if FAULT == "reads later":
        tl.store(total + 384 + program, tl.sum(tl.load(own)))


@pytest.mark.parametrize(
    ("take", "give", "scope", "fault", "is_race"),
    [
        ("acq_rel", "acq_rel", "gpu", "", False),
        ("acquire", "release", "sys", "", False),
        ("relaxed", "release", "gpu", "", True),
        ("acquire", "relaxed", "gpu", "", True),
        ("acq_rel", "acq_rel", "cta", "", True),
        *(
            ("acq_rel", "acq_rel", "gpu", f, True)
            for f in ("other lock", "clears first", "plain unlock", "reads later")
        ),
    ],
)
def test_a_lock_orders_what_it_guards_and_no_more(take, give, scope, fault, is_race):
    total = ints(1000)
    assert bool(races(lambda: locked[(300,)](total, ints(3), take, give, scope, fault))) == is_race
    assert is_race or total[:384].eq(200).all()


@triton.jit
def last_one_sums(parts, counter, out, COUNTS: tl.constexpr):
    program, count = tl.program_id(0), tl.num_programs(0)
    tl.store(parts + program, program)
    done = tl.atomic_add(counter, 1)
    if (done if COUNTS else program) == count - 1:
        total = 0
        for other in range(count):
            total += tl.load(parts + other)
        tl.store(out, total)
        tl.store(counter, 0)


def test_the_last_to_arrive_may_read_what_all_stored_and_the_highest_number_may_not():
    out = ints(1)
    assert not races(lambda: last_one_sums[(20_000,)](ints(20_000), ints(1), out, True))
    assert out.item() == sum(range(20_000))
    assert observed(lambda: last_one_sums[(8,)](ints(8), ints(1), out, False)).findings


@triton.jit
def tickets(counter, out):
    ticket = tl.atomic_add(counter, 1, sem="relaxed")
    tl.store(out + ticket, tl.program_id(0))
    if ticket == tl.num_programs(0) - 1:
        tl.store(counter, 0)


def test_the_last_ticket_may_reset_a_relaxed_counter():
    """Many times, as two cores must draw their tickets at the same moment."""
    assert not races(lambda: [tickets[(500,)](ints(1), ints(500)) for _ in range(500)])


@triton.jit
def reads_a_total(total, counter, out, HOW: tl.constexpr):
    program, j = tl.program_id(0), tl.arange(0, 128)
    if HOW == "before":
        tl.store(out + program, tl.sum(tl.load(total + j)))
    if HOW == "maximum":
        tl.atomic_max(total + j, program + 1)
    else:
        tl.atomic_add(total + j + (program * 128 if HOW == "own" else 0), 1, sem="relaxed")
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="relaxed" if HOW == "relaxed" else "acq_rel") == tl.num_programs(0) - 1
    if HOW != "before" and (is_last if HOW == "last" or HOW == "relaxed" else True):
        mine = total + j + (program * 128 if HOW == "own" else 0)
        tl.store(out + program, tl.sum(tl.load(mine, volatile=HOW == "volatile")))


@pytest.mark.parametrize("how", ["before", "after", "maximum", "relaxed", "last", "own", "volatile"])
def test_a_load_races_with_another_programs_atomic_unless_they_are_ordered(how):
    found = races(lambda: reads_a_total[(300,)](ints(300 * 128), ints(1), ints(300), how))
    assert len(found) == (0 if how in ("last", "own", "volatile") else 2)
    for finding in found:
        assert "an atomic update by" in finding.message and "a load by" in finding.message
        assert "last program to arrive" in finding.message and len(finding.lines) == 2


@triton.jit
def last_ticket_loads(counter, out):
    if tl.atomic_add(counter, 1, sem="relaxed") == tl.num_programs(0) - 1:
        tl.store(out, tl.load(counter))


def test_the_last_ticket_may_load_a_relaxed_counter():
    assert not races(lambda: last_ticket_loads[(20_000,)](ints(1), ints(1)))


@triton.jit
def loads_or_adds(data, script, STEPS: tl.constexpr):
    j = tl.arange(0, 128)
    for step in range(STEPS):
        at = script + (tl.program_id(0) * STEPS + step) * 5
        place, mask = data + tl.load(at + 1) + j * tl.load(at + 2), j < tl.load(at + 3)
        if tl.load(at):
            tl.atomic_add(place, 1, mask)
        else:
            tl.store(at + 4, tl.sum(tl.load(place, mask, 0)))
        tl.debug_barrier()


def test_random_loads_race_exactly_when_another_program_adds_to_their_element():
    chance, outcomes = random.Random(0), set()
    for _ in range(400):
        programs, size, script, touched = chance.randint(2, 6), chance.choice([400, 3000]), [], {}
        for program in range(programs):
            for _ in range(3):
                adds, stride, count = chance.randint(0, 1), chance.choice([1, 1, 3]), chance.choice([1, 7, 90])
                script.append([adds, start := chance.randrange(size - stride * count), stride, count, 0])
                for element in range(start, start + stride * count, stride):
                    touched.setdefault(element, set()).add((program, adds))
        expected = any(a != b and adds > also for each in touched.values() for a, adds in each for b, also in each)
        outcomes.add(expected)
        found = races(lambda: loads_or_adds[(programs,)](ints(size), torch.tensor(script, dtype=torch.int32), 3))  # noqa: B023
        assert len(found) == 2 * expected, script
    assert outcomes == {False, True}


@triton.jit
def peeks(best, SWAPS: tl.constexpr):
    value = tl.program_id(0) * 7 % 100
    if SWAPS:
        seen = tl.atomic_cas(best, 0, value)
        while seen < value:
            tl.atomic_cas(best, seen, value)
            seen = tl.load(best)
    elif tl.load(best) < value:
        tl.atomic_max(best, value)


@pytest.mark.parametrize("swaps", [False, True])
def test_a_load_that_only_spares_or_prepares_an_atomic_is_no_race(swaps):
    best = ints(1)
    assert not races(lambda: peeks[(500,)](best.zero_(), swaps)) and best.item() == 99


@triton.jit
def peeks_and_reads(best, counter, out, WHO: tl.constexpr):
    value = tl.program_id(0) + 1
    if tl.load(best) < value:
        tl.atomic_max(best, value)
    if WHO == "all" or tl.atomic_add(counter, 1) == tl.num_programs(0) - 1:
        tl.store(out + tl.program_id(0), tl.load(best))


def test_a_peek_does_not_excuse_a_later_load_of_the_unfinished_result():
    assert not races(lambda: peeks_and_reads[(50,)](ints(1), ints(1), ints(50), "last"))
    assert len(races(lambda: peeks_and_reads[(50,)](ints(1), ints(1), ints(50), "all"))) == 2


@triton.jit
def swaps_and_reads(slots, out, HOW: tl.constexpr, SEM: tl.constexpr):
    program = tl.program_id(0)
    if HOW == "claims":
        tl.atomic_cas(slots + program % 3, 0, program + 1, sem=SEM)
    else:
        seen = tl.load(slots + program % 3)
        while tl.atomic_cas(slots + program % 3, seen, seen + 1, sem=SEM) != seen:
            seen = tl.load(slots + program % 3)
    tl.debug_barrier()
    for step in range(program % 2 + 1):
        tl.store(out + 2 * program + step, tl.load(slots + program % 3))


@pytest.mark.parametrize("sem", ["acq_rel", "relaxed"])
def test_after_a_compare_and_swap_a_claimed_slot_may_be_loaded_and_an_unfinished_count_may_not(sem):
    assert not races(lambda: swaps_and_reads[(50,)](ints(3), ints(100), "claims", sem))
    assert "Load the total" in races(lambda: swaps_and_reads[(50,)](ints(3), ints(100), "counts", sem))[0].message


@triton.jit
def chain(values, flags, STEP: tl.constexpr, VOLATILE: tl.constexpr):
    program = tl.program_id(0)
    other, value = program + STEP, 1
    if other >= 0 and other < tl.num_programs(0):
        while (tl.load(flags + other, volatile=True) if VOLATILE else tl.atomic_add(flags + other, 0)) == 0:
            pass
        value += tl.load(values + other)
    tl.store(values + program, value)
    tl.atomic_xchg(flags + program, 1)


@pytest.mark.parametrize(("step", "volatile"), [(-1, False), (1, False), (-1, True)])
def test_programs_may_wait_for_earlier_and_for_later_ones(step, volatile):
    values = ints(60)
    assert not races(lambda: chain[(60,)](values, ints(60), step, volatile))
    assert sorted(values.tolist()) == list(range(1, 61))


@triton.jit
def through_a_table(table, SAME: tl.constexpr):
    target = tl.load(table + (0 if SAME else tl.program_id(0))).to(tl.pointer_type(tl.int32))
    tl.store(target + tl.arange(0, 16), tl.program_id(0))


def test_races_are_found_through_a_table_of_pointers():
    import kernellab as kl

    with kl.cuda_stand_in():
        targets = [torch.zeros(16, dtype=torch.int32, device="cuda") for _ in range(3)]
        table = torch.tensor([target.data_ptr() for target in targets], device="cuda")
        assert not races(lambda: through_a_table[(3,)](table, False)) and targets[2].eq(2).all()
        assert "through a pointer" in races(lambda: through_a_table[(3,)](table, True))[0].message
