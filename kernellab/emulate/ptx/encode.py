"""From lowered functions to the engine's bytes. Copies go, addresses are traced, and registers get slots."""

import bisect
import heapq
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...cuda.gpus import WARP
from .code import ALL_LANES, REGISTER_BYTES, SPECIALS, Flags, Label, Op, Site, Value, is_plain
from .lower import Lowered
from .syntax import Statement
from .table import Kind, entry_for

_INSTRUCTION, _SITE, _IMPORT = struct.Struct("QQ6iqiIHBBB?2x"), struct.Struct("QII"), struct.Struct("3i")
_MOVES = ("mov.u32", "mov.u64", "mov.pred")
_ANYWHERE = 1 << 63
_MOST_SITES, _PATTERNS = 1 << 15, 16
# The operands through which an address passes, by the start of an instruction's name.
_CARRIERS = dict.fromkeys(("mov.u", "add.u", "sub.u", "and.u", "or.u", "xor.u", "cvt.u", "selp."), slice(0, 2))
_CARRIERS["mad."] = slice(2, 3)


@dataclass(frozen=True)
class Encoded:
    code: bytes
    lists: bytes
    packed_sites: bytes
    constants: bytes
    imports: bytes
    entry: int
    register_bytes: int
    may_wait: bool
    sites: list[Site]
    statements: list[Statement | None]


def encode(lowered: Lowered) -> Encoded:
    end = (len(SPECIALS) + 2) * REGISTER_BYTES  # the stack pointer follows them
    items: list[Op | Label] = []
    for code in lowered.functions:
        own = _guard_products(_without_copies(code.ops))
        _excuse_peeks([op for op in own if isinstance(op, Op)])
        _trace_addresses([op for op in own if isinstance(op, Op)])
        own = _with_bases(own, lowered.shared.constant(8, 0))
        _share_patterns(own)
        slots, end = _allocate(own, end)
        if code.is_reentrant:
            pushes = [Op(entry_for("push"), [], [slot], [(Site(), None)], immediate=slot.size) for slot in slots]
            pops = [Op(entry_for("pop"), [slot], [], [(Site(), None)], immediate=slot.size) for slot in slots[::-1]]
            own = [own[0], *pushes, *own[1:-1], *pops, own[-1]]
        items += own
    ops: list[Op] = []
    for item in items:
        if isinstance(item, Label):
            item.index = len(ops)
        else:
            ops.append(item)
    entry = lowered.functions[-1].ops[0]
    assert isinstance(entry, Label)
    return _pack(ops, lowered.shared.constant(1, ALL_LANES), entry.index, end)


def _without_copies(items: list[Op | Label]) -> list[Op | Label]:
    """A register that only ever gets a constant, a parameter or a thread's index is replaced by that."""
    assignments = Counter(result for op in items if isinstance(op, Op) for result in op.results)
    same: dict[Value, Value] = {}
    kept: list[Op | Label] = []
    for op in items:
        if isinstance(op, Op) and op.entry.name in _MOVES and op.guard is None and assignments[op.results[0]] == 1:
            source = same.get(op.operands[0], op.operands[0])
            if source.is_fixed and op.results[0].slot is None:
                same[op.results[0]] = source
                continue
        kept.append(op)
    for op in kept:
        if isinstance(op, Op):
            op.operands = [same.get(operand, operand) for operand in op.operands]
            op.guard = op.guard and same.get(op.guard, op.guard)
            if op.sites[0][1]:
                op.sites = [(site, base and same.get(base, base)) for site, base in op.sites]
    return kept


def _guard_products(items: list[Op | Label]) -> list[Op | Label]:
    """Puts a check before each use of what may be the unfinished result of a wgmma."""
    ops = [op for op in items if isinstance(op, Op)]
    unfinished = {result for op in ops if op.entry.name in ("wgmma.f32", "wgmma.s32") for result in op.results}
    if not unfinished:
        return items
    moves = [op for op in ops if op.entry.name == "mov.u32"]
    while more := {op.results[0] for op in moves if op.operands[0] in unfinished} - unfinished:
        unfinished |= more
    guarded: list[Op | Label] = []
    for op in items:
        if isinstance(op, Op) and op.entry.name != "mov.u32":
            own = op.results if op.entry.name.startswith("wgmma") else []
            for operand in (operand for operand in op.operands if operand in unfinished and operand not in own):
                site = Site(op.sites[0][0].place)
                guarded.append(Op(entry_for("wgmma.require"), [], [operand], [(site, None)], op.guard, op.is_negated))
        guarded.append(op)
    return guarded


def _with_bases(items: list[Op | Label], zero: Value) -> list[Op | Label]:
    """An access to global memory adds a base itself. That saves the sum of a parameter and an offset before it."""
    uses = Counter(operand for op in items if isinstance(op, Op) for operand in op.operands)
    written: dict[Value, tuple[int, Op]] = {}  # since the last label or jump
    folded: set[Op | Label] = set()
    for at, op in enumerate(items):
        if isinstance(op, Label) or op.entry.kind > Kind.MASKED:
            written.clear()
            continue
        if op.entry.name.startswith(("ld.global", "st.global")):
            summed_at, sum_ = written.get(address := op.operands[-1], (0, op))
            op.operands.append(zero)
            if sum_.entry.name == "add.u64" and not sum_.guard and uses[address] == 1:
                offset, base = sorted(sum_.operands, key=lambda value: bool(value.imported))
                if base.imported and written.get(offset, (-1,))[0] < summed_at:
                    op.operands[-2:] = offset, base
                    folded.add(sum_)
        written |= dict.fromkeys(op.results, (at, op))
    return [op for op in items if op not in folded]


def _share_patterns(items: list[Op | Label]) -> None:
    """See `pattern_of` in engine/memory.cpp. A load goes by an earlier one only if the same lanes ran both."""
    places: dict[tuple[str, Value], int] = {}
    for op in items:
        if isinstance(op, Label) or op.entry.kind > Kind.MASKED:
            places.clear()
            continue
        if op.guard is None and re.match(r"ld\.(shared|global)\d*\.1x", op.entry.name):
            if (key := (op.entry.name, op.operands[0])) in places:
                op.mode = _PATTERNS + places[key]
            elif free := set(range(1, _PATTERNS)) - set(places.values()):
                op.mode = places[key] = min(free)
        for key in [key for key in places if key[1] in op.results]:
            del places[key]


def _excuse_peeks(ops: list[Op]) -> None:
    """A look at the old value before an atomic, as in a loop of compare-and-swap, is meant to race with atomics.

    The two may compute their address differently. So each value gets a hash that sums and casts keep, as 32 bits would.
    """
    if not any(op.entry.name.startswith("atom.") for op in ops):
        return
    hashes: dict[Value, int] = {}
    loads: dict[int, list[Op]] = {}

    def hash_of(value: Value) -> int:
        return value.lanes[0] if value.lanes else hashes.setdefault(value, hash((len(hashes), 0)))

    for at, op in enumerate(ops):
        name = op.entry.name
        if name.startswith(("ld.", "atom.")) and isinstance(op.immediate, int):
            peeks = loads.setdefault((hash_of(op.operands[0]) + op.immediate) % 2**32, [])
            if name.startswith("ld."):
                peeks.append(op)
            else:
                for peek in peeks:
                    peek.sites = [(replace(site, flags=site.flags | Flags.STRONG), base) for site, base in peek.sites]
        elif op.entry.kind == Kind.BARRIER:
            loads.clear()
        is_sum = re.fullmatch(r"(add|mov|cvt)(\.[us](32|64))+", name)
        for result in op.results:
            hashes[result] = sum(map(hash_of, op.operands)) if is_sum else hash((at, len(hashes), 1))


def _trace_addresses(ops: list[Op]) -> None:
    """Finds the parameters and variables that each value may point into, so that a stray access is known for one
    even where it lands in another tensor or array.
    """
    carried = {
        name: next((part for start, part in _CARRIERS.items() if name.startswith(start)), None)
        for name in {op.entry.name for op in ops}
    }
    flows = [(op, result, op.operands[carried[op.entry.name] or slice(0)]) for op in ops for result in op.results]
    for is_strict in (False, True):
        has_changed = True
        while has_changed:
            has_changed = False
            for op, result, sources in flows:
                roots = 0
                for source in sources:
                    roots |= source.roots
                if op.entry.name.startswith("sub") and sources and sources[1].roots:
                    roots = _ANYWHERE
                # Where an address meets a value of unknown origin, it may be either.
                if is_strict and result.roots:
                    choices = sources if op.entry.name.startswith(("mov", "selp")) else []
                    if (not roots and not choices) or any(not (one.roots or one.lanes) for one in choices):
                        roots = _ANYWHERE
                if roots & ~result.roots:
                    result.roots, has_changed = result.roots | roots, True


def _allocate(items: list[Op | Label], end: int) -> tuple[list[Value], int]:
    """Registers whose lives do not overlap share a slot, to stay in the cache. Returns a value for each slot."""
    places = {item: at for at, item in enumerate(items) if isinstance(item, Label)}
    lives: dict[Value, list[int]] = {}
    crossing: set[Value] = set()
    loops, block_start = [], 0
    for at, op in enumerate(items):
        if isinstance(op, Label):
            block_start = at
            continue
        for value in (*op.operands, op.guard, *op.results):
            if value is None or value.is_fixed or value.slot is not None:
                continue
            if (life := lives.get(value)) is None:
                life = lives[value] = [at, at]
                if value in op.operands or value is op.guard or (op.guard and value.bits):
                    crossing.add(value)
            elif life[0] < block_start:
                crossing.add(value)
            life[1] = at
        if isinstance(op.immediate, Label) and places.get(op.immediate, at) < at:
            loops.append([places[op.immediate], at])
    # A value that crosses between blocks may come round any loop that it lives in.
    merged: list[list[int]] = []
    for loop in sorted(loops):
        if merged and loop[0] <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], loop[1])
        else:
            merged.append(loop)
    starts = [start for start, _ in merged]
    for value in crossing:
        for side, at in enumerate(life := lives[value]):
            if (found := bisect.bisect_right(starts, at)) and at <= merged[found - 1][1]:
                life[side] = merged[found - 1][side]

    free: dict[int, list[int]] = defaultdict(list)
    taken: list[tuple[int, int, int]] = []
    slots = []
    for value, (first, last) in sorted(lives.items(), key=lambda item: item[1]):
        while taken and taken[0][0] < first:
            _, size, slot = heapq.heappop(taken)
            free[size].append(slot)
        if not free[value.size]:
            free[value.size].append(end)
            slots.append(Value(value.size, slot=end))
            end += max(value.size * WARP, REGISTER_BYTES)
        value.slot = free[value.size].pop()
        heapq.heappush(taken, (last, value.size, value.slot))
    return slots, end


def _pack(ops: list[Op], true: Value, entry: int, register_bytes: int) -> Encoded:
    constants: list[bytes] = []
    imports, lists, code, lowest = [], list[int](), [], 0
    sites: list[Site] = []
    numbers: dict[tuple[Site, ...], int] = {}
    used = {operand for op in ops for operand in op.operands}

    def slot_of(value: Value) -> int:
        nonlocal lowest
        if value.slot is None:
            constants.append(struct.pack(f"{WARP}{'Q' if value.size == 8 else 'I'}", *value.lanes or [0] * WARP))
            value.slot = lowest = lowest - len(constants[-1])
            if value.imported:
                imports.append(_IMPORT.pack(value.slot, *value.imported))
        return value.slot

    def final(site: Site, address: Value | None, results: Iterable[Value]) -> Site:
        if address is None:
            return site
        flags = site.flags if used.intersection(results) else site.flags & ~Flags.ACQUIRES
        return replace(site, flags=flags, roots=0 if address.roots & _ANYWHERE else address.roots)

    for op in ops:
        at, immediate = [slot_of(value) for value in op.results + op.operands], op.immediate
        if op.numbers is not None:
            immediate = len(lists)
            lists += at
            at = list(op.numbers)
        number = 0
        if not op.entry.result_size:
            own = tuple(final(site, address, op.results) for site, address in op.sites)
            if (number := numbers.setdefault(own, len(sites))) == len(sites):
                sites += own
        size = op.operands[1].size if op.entry.kind == Kind.TOGETHER else op.entry.result_size
        code.append(
            _INSTRUCTION.pack(
                *(op.entry.handler, op.function, *[*at, 0, 0, 0, 0, 0, 0][:6]),
                immediate.index if isinstance(immediate, Label) else (immediate + 2**63) % 2**64 - 2**63,
                *(slot_of(op.guard or true), ALL_LANES if op.guard and op.is_negated else 0),
                *(number % _MOST_SITES, op.entry.kind, op.mode, size, is_plain(op)),
            )
        )
    return Encoded(
        b"".join(code),
        struct.pack(f"{len(lists)}i", *lists),
        b"".join(_SITE.pack(site.roots, site.size, site.flags) for site in sites),
        b"".join(constants[::-1]),
        b"".join(imports),
        entry,
        register_bytes,
        any(site.flags & Flags.ACQUIRES for site in sites),
        sites,
        [op.statement for op in ops],
    )
