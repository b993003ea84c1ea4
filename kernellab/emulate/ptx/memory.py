"""Lowering what concerns memory: addresses, loads, stores, atomics, fences, asynchronous copies and mbarriers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .arithmetic import FLUSHES
from .code import WINDOWS, Code, Flags, Op, Operand, Site, Symbol, Value, lowers
from .syntax import Lacking, Statement, bits_of, literal, split
from .table import entry_for
from .tensor_maps import DEVICE_TYPES, MAP_BYTES, field_offset

_SPACES = {"global": "global", "const": "global", "local": "local", "shared": "shared", "shared::cta": "shared"}
_SPACES |= {"shared::cluster": "cluster", "param": "param", "param::entry": "param", "param::func": "param"}
_RANK_SHIFT = 24
_ATOMICS = ("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
_COPY, _CONSTANT = "asynchronous copy", Flags.CONSTANT | Flags.UNCOUNTED


@dataclass(frozen=True)
class Pointer:
    space: str
    """"" if it is generic, and "cluster" for any block's shared memory."""
    base: Value
    offset: int = 0

    @property
    def flags(self) -> Flags:
        flags = Flags.MAY_BE_SHARED if self.space in ("", "shared", "cluster") else Flags.NONE
        return flags | Flags.MAY_BE_GLOBAL if self.space in ("", "global") else flags

    def as_generic(self, code: Code) -> "Pointer":
        window = WINDOWS.get("shared" if self.space == "cluster" else self.space, 0)
        base = code.op("cvt.u64.s32", self.base) if self.base.size == 4 else self.base
        return replace(self, base=base, offset=self.offset + window)

    def address(self, code: Code) -> Value:
        generic = self.as_generic(code)
        return code.op("add.u64", generic.base, generic.offset) if generic.offset else generic.base


def space_of(statement: Statement, which: int = 0) -> str:
    spaces = [_SPACES[modifier] for modifier in statement.modifiers if modifier in _SPACES]
    return spaces[which] if spaces else ""


def _base_and_offset(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"\s*([\w$%]+)\s*(.*?)\s*", text.strip("[]"))
    if not found:
        raise Lacking
    return found[1], (literal(found[2]) or 0) if found[2] else 0


def pointer_at(code: Code, text: str, space: str) -> Pointer:
    name, offset = _base_and_offset(text)
    if isinstance(symbol := code.find(name), Symbol):
        own = {"frame": "local", "kernel": "global"}.get(symbol.space, symbol.space)
        return Pointer(own, code.address_of(symbol, 4 if own == "shared" else 8), offset)
    base = code.read(name)
    return Pointer("" if space == "param" else space, base if isinstance(base, Value) else code.sized(base, 8), offset)


def _order(statement: Statement, flags: Flags) -> Flags:
    """With what .volatile, .relaxed, .acquire and .release add."""
    if statement.name in ("atom", "red") or statement.one_of("volatile", "relaxed", "acquire", "release", "mmio", "cv"):
        flags |= Flags.STRONG | (Flags.ACQUIRES if flags & Flags.READS else Flags.NONE)
    if statement.one_of("cta", "cluster"):
        flags |= Flags.NEARBY
    elif statement.one_of("release", "acq_rel"):
        flags |= Flags.RELEASES
    return flags | Flags.VOLATILE if "volatile" in statement.modifiers else flags


def _access(code: Code, pointer: Pointer, flags: Flags, unit: int, values: Sequence[Value]) -> Op:
    """A load into values of `unit` bytes, or a store of them."""
    is_direct = pointer.space in ("global", "shared") and not flags & Flags.STRONG
    way = "generic" if not is_direct else "global" if pointer.space == "global" else f"shared{8 * pointer.base.size}"
    at = pointer if way.startswith("shared") else pointer.as_generic(code)
    shape, size = f"{way}.{len(values)}x{unit}", unit * len(values)
    if flags & Flags.WRITES:
        op = code.emit(f"st.{shape}", [], [*values, at.base], at.offset)
    else:
        op = code.emit(f"ld.{shape}", values, [at.base], at.offset)
    op.sites = [(code.site_of("write" if flags & Flags.WRITES else "read", flags | pointer.flags, size), at.base)]
    return op


def _units(bits: int, count: int) -> tuple[int, int, int]:
    """The bytes of the values that the engine moves, and how many it moves at once and in all."""
    unit = 8 if bits == 64 else min(bits * count // 8, 4)
    return unit, min(16, bits * count // 8) // unit, bits * count // 8 // unit


def load(code: Code, pointer: Pointer, bits: int, count: int = 1, flags: Flags = Flags.READS) -> list[Operand]:
    unit, together, total = _units(bits, count)
    values = [Value(max(unit, 4)) for _ in range(total)]
    for at in range(0, total, together):
        _access(code, replace(pointer, offset=pointer.offset + at * unit), flags, unit, values[at : at + together])
    return list(code.unpacked(values, 8 * unit, bits))


def store(code: Code, pointer: Pointer, bits: int, parts: Sequence[Operand], flags: Flags = Flags.WRITES) -> None:
    unit, together, total = _units(bits, len(parts))
    values = [code.sized(value, max(unit, 4)) for value in code.packed(parts, bits, 8 * unit)]
    for at in range(0, total, together):
        _access(code, replace(pointer, offset=pointer.offset + at * unit), flags, unit, values[at : at + together])


def _element_type(statement: Statement) -> str:
    return "b64" if statement.types[0] == "b128" else statement.types[0]


@lowers("ld ldu")
def _load(code: Code, statement: Statement) -> None:
    targets, address, type_ = code.elements(statement.operands[0]), statement.operands[1], _element_type(statement)
    bits, (name, offset) = bits_of(type_), _base_and_offset(address)
    values: Sequence[Operand]
    if isinstance(symbol := code.find(name), Symbol) and symbol.space == "kernel":
        values = [
            code.shared.parameter(symbol.address + offset + at * bits // 8, bits // 8) for at in range(len(targets))
        ]
    else:
        flags = _order(statement, Flags.READS) | (_CONSTANT if "const" in statement.modifiers else Flags.NONE)
        values = load(code, pointer_at(code, address, space_of(statement)), bits, len(targets), flags)
    # Zeros lie above a value that was loaded alone, and only there.
    is_clean = type_[0] != "s" and (len(targets) == 1 or bits >= 32)
    for target, value in zip(targets, values, strict=True):
        is_wider = target != "_" and bits < min(code.register(target).bits, 32)
        code.assign(target, code.extended(value, type_) if is_wider and not is_clean else value, type_)


@lowers("st")
def _store(code: Code, statement: Statement) -> None:
    type_, pointer = _element_type(statement), pointer_at(code, statement.operands[0], space_of(statement))
    if "bulk" in statement.modifiers:
        raise Lacking
    values = [code.read(text, type_) for text in code.elements(statement.operands[1])]
    store(code, pointer, bits_of(type_), values, _order(statement, Flags.WRITES))
    _complete_async(code, statement, bits_of(type_) // 8 * len(values))


def _complete_async(code: Code, statement: Statement, size: int) -> None:
    """st.async and red.async are done at once."""
    if "async" in statement.modifiers:
        _on_mbarrier(code, "mbarrier.complete_tx", pointer_at(code, statement.operands[2], space_of(statement)), size)


@lowers("atom red")
def _atomic(code: Code, statement: Statement) -> None:
    type_, operation = statement.types[0], statement.one_of(*_ATOMICS)
    targets, address, *texts = statement.operands if statement.name == "atom" else ["_", *statement.operands]
    pointer, size = pointer_at(code, address, space_of(statement)).as_generic(code), bits_of(type_) // 8
    flags, values = _order(statement, Flags.READS | Flags.WRITES) | pointer.flags, code.read_all(texts[0], type_)
    olds = [Value(max(size, 4)) for _ in values]
    for at, (old, value) in enumerate(zip(olds, values, strict=True)):
        other = code.read_as(texts[1], type_) if operation == "cas" else value
        op = code.emit(f"atom.{size}", [old], [pointer.base, value, other], pointer.offset + at * size)
        op.function, op.mode = entry_for(f"{operation}.{type_}").function, FLUSHES if type_ == "f32" else 0
        op.sites = [(code.site_of("atomic update", flags | Flags.UNCOUNTED, size), pointer.base)]
    for target, old in zip(code.elements(targets), olds, strict=False):
        code.assign(target, old, type_)
    _complete_async(code, statement, size)


@lowers("membar fence")
def _fence(code: Code, statement: Statement) -> None:
    if any(modifier.startswith("async") for modifier in statement.modifiers) and "global" not in statement.modifiers:
        code.emit("fence.proxy")
    elif not any(modifier.startswith(("proxy", "mbarrier_init")) for modifier in statement.modifiers):
        code.emit("fence", immediate=int(not statement.one_of("cta", "cluster", "acquire")))


@lowers("cvta")
def _convert_address(code: Code, statement: Statement) -> None:
    (target, source), space = statement.operands, space_of(statement)
    window, value = WINDOWS.get("shared" if space == "cluster" else space), code.read(source, statement.types[0])
    if window:
        value = code.op("sub.u64" if "to" in statement.modifiers else "add.u64", value, window)
    elif space == "param" and "to" not in statement.modifiers:  # the address may have been kept in 32 bits
        start = code.shared.hidden("address")
        value = code.op("add.u64", start, code.op("sub.u32", value, start))
    code.assign(target, value, statement.types[0])


@lowers("isspacep")
def _is_in_space(code: Code, statement: Statement) -> None:
    high, space = code.op("shr.u64", code.read(statement.operands[1]), 32), space_of(statement)
    shared, local = (code.op("setp.eq.u64", high, WINDOWS[name] >> 32) for name in ("shared", "local"))
    if statement.one_of("const", "param"):
        raise Lacking
    result = (
        code.op("not.pred", code.op("or.pred", shared, local))
        if space == "global"
        else local
        if space == "local"
        else shared
    )
    code.assign(statement.operands[0], result, "pred")


@lowers("mapa getctarank")
def _map_address(code: Code, statement: Statement) -> None:
    type_, (target, address, *rank) = statement.types[0], (statement.operands[0], *statement.operands[1:])
    value = code.read(address, type_)
    if rank:
        own = code.op(f"and.{type_}", value, ~(255 << _RANK_SHIFT))
        shifted = code.op("shl.b32", code.op("add.u32", code.read(rank[0]), 1), _RANK_SHIFT)
        return code.assign(target, code.op(f"or.{type_}", own, shifted), type_)
    number = code.op("shr.u32", value, _RANK_SHIFT)
    is_own = code.op("setp.eq.u32", number, 0)
    code.assign(target, code.op("selp.u32", code.special("%cluster_ctarank"), code.op("sub.u32", number, 1), is_own))


@lowers("prefetch prefetchu applypriority discard nanosleep griddepcontrol setmaxnreg pmevent")
def _hint(code: Code, statement: Statement) -> None:
    """These change nothing that a thread can see."""


@lowers("createpolicy")
def _policy(code: Code, statement: Statement) -> None:
    code.assign(statement.operands[0], 0, "u64")


# Asynchronous copies.


def _copy_site(code: Code, pointer: Pointer, flags: Flags, size: int) -> tuple[Site, Value]:
    return code.site_of(_COPY, flags | pointer.flags, size), pointer.base


@lowers("cp")
def _copy(code: Code, statement: Statement) -> None:
    modifiers, operands = statement.modifiers, statement.operands
    family = "cp.async.bulk" if "bulk" in modifiers else "cp.async"
    if "prefetch" in modifiers:
        return
    if step := statement.one_of("commit_group", "wait_all"):
        code.emit(f"{family}.commit_group")
    if statement.one_of("wait_group", "wait_all"):
        name = f"{family}.wait_group.read" if "read" in modifiers else f"{family}.wait_group"
        code.emit(name, immediate=(literal(operands[0]) or 0) if operands else 0)
    elif "arrive" in modifiers:
        name = "cp.async.mbarrier.arrive.noinc" if "noinc" in modifiers else "cp.async.mbarrier.arrive"
        _on_mbarrier(code, name, pointer_at(code, operands[0], space_of(statement)))
    elif not step:
        (_copy_bulk if "bulk" in modifiers else _copy_small)(code, statement)


def _copy_small(code: Code, statement: Statement) -> None:
    to, source, stated, *rest = statement.operands
    size, extras = literal(stated) or 0, rest[: len(rest) - ("L2::cache_hint" in statement.modifiers)]
    read = code.read(extras[0]) if extras else size
    if isinstance(read, Value) and read.size == 1:
        read = code.op("selp.u32", 0, size, read)
    near, far = pointer_at(code, to, "shared"), pointer_at(code, source, "global")
    op = code.emit("cp.async", [], [near.address(code), far.address(code), code.sized(read, 4)], size)
    op.sites = [_copy_site(code, near, Flags.WRITES | Flags.ASYNC, size), _copy_site(code, far, Flags.READS, size)]


def _copy_bulk(code: Code, statement: Statement) -> None:
    modifiers, (to, source, *rest) = statement.modifiers, statement.operands
    if any(re.search("im2col|gather|scatter|cta_group|cp_mask", modifier) for modifier in modifiers):
        raise Lacking
    is_load, operation = space_of(statement) != "global", statement.one_of(*_ATOMICS)
    near = pointer_at(code, to if is_load else source, "cluster")
    name, *corner = split((source if is_load else to)[1:-1])
    far = pointer_at(code, name, "" if corner else space_of(statement, int(is_load)))
    type_ = statement.types[0] if statement.types else "u8"
    if corner:
        described: list[Operand] = [*code.read_all(corner[0], "s32")]
        described += [0] * (5 - len(described))
    else:
        described = [code.read_as(rest.pop(0), "u32"), DEVICE_TYPES.index(re.sub(r"^b(?=\d)", "u", type_))]
    barrier = pointer_at(code, rest.pop(0), "cluster").address(code) if is_load else code.sized(0, 8)
    blocks = code.read_as(rest[0], "u16") if "multicast::cluster" in modifiers else 0
    op = code.emit(
        "cp.async.bulk.tensor" if corner else "cp.async.bulk",
        [],
        [near.address(code), barrier, blocks, far.address(code), *described],
    )
    op.numbers, (near_flags, far_flags) = [], (Flags.WRITES, Flags.READS)[:: 1 if is_load else -1]
    if operation:  # only a tensor map knows its type, so there is a function for each
        op.numbers, far_flags = [len(op.operands)], far_flags | Flags.READS | Flags.STRONG
        op.operands += [code.sized(_reduction(operation, each), 8) for each in DEVICE_TYPES]
    far_site, far_base = _copy_site(code, far, far_flags | Flags.ASYNC, 16)
    op.sites = [_copy_site(code, near, near_flags | Flags.ASYNC, 16), (far_site, None if corner else far_base)]
    op.sites += [(code.site_of("read of a tensor map", size=MAP_BYTES), far.base)]


def _reduction(operation: str, type_: str) -> int:
    try:
        return entry_for(f"{operation}.{type_.removeprefix('t')}").function
    except Lacking:
        return 0


@lowers("tensormap")
def _edit_tensor_map(code: Code, statement: Statement) -> None:
    if "cp_fenceproxy" in statement.modifiers:
        to, source = (
            pointer_at(code, statement.operands[0], "global"),
            pointer_at(code, statement.operands[1], "shared"),
        )
        own = code.op("shl.b32", code.special("%laneid"), 2)
        to, source = (replace(at, base=code.op(f"add.u{8 * at.base.size}", at.base, own)) for at in (to, source))
        with code.converged():
            store(code, to, 32, load(code, source, 32))
        return
    pointer, (*which, value) = pointer_at(code, statement.operands[0], space_of(statement)), statement.operands[1:]
    offset = field_offset(statement.modifiers[2], (literal(which[0]) or 0) if which else 0)
    store(code, replace(pointer, offset=pointer.offset + offset), bits_of(statement.types[-1]), [code.read(value)])


# Mbarriers.


def _on_mbarrier(code: Code, name: str, pointer: Pointer, number: Operand = 1) -> Value:
    result = Value(1 if "test" in name else 8)
    op = code.emit(name, [result], [pointer.address(code), code.sized(number, 4)])
    op.sites = [(code.site_of("use of an mbarrier", Flags.UNCOUNTED, 8), pointer.base)]
    return result


@lowers("mbarrier")
def _mbarrier(code: Code, statement: Statement) -> None:
    action, operands = statement.modifiers[0], statement.operands
    if action == "pending_count":
        return code.assign(operands[0], code.op("shr.u64", code.read(operands[1]), 32))
    target, address, *numbers = ["_", *operands] if operands[0][0] == "[" else operands
    pointer, number = pointer_at(code, address, space_of(statement)), code.read(numbers[0]) if numbers else 1
    if action in ("test_wait", "try_wait"):
        action = "test_parity" if "parity" in statement.modifiers else "test_phase"
    elif action != "expect_tx" and "expect_tx" in statement.modifiers:
        _on_mbarrier(code, "mbarrier.expect_tx", pointer, number)
        number = 1
    code.assign(target, _on_mbarrier(code, f"mbarrier.{action}", pointer, number), "u64")
