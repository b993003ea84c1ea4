"""Lowering the tensor cores' instructions. engine/matrices.cpp describes the fragments."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...cuda.gpus import WARP
from .code import Code, Flags, Operand, Value, lowers, size_of
from .memory import Pointer, load, pointer_at, space_of, store
from .syntax import Lacking, Statement, bits_of, literal

_TYPES = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8", "s4", "u4", "b1", "f64")
_IN_REGISTERS, _TRANSPOSES_A, _TRANSPOSES_B, _NEGATES, _HALF_SUMS = 1, 2, 4, 8, 16
_FIRST_WARPGROUP_BARRIER, _WARPGROUP = 16, 4 * WARP


def _shape(statement: Statement) -> tuple[int, int, int]:
    found = re.search(r"\.m(\d+)n(\d+)(?:k(\d+))?", statement.opcode)
    if not found or any(modifier.startswith(("sp", "kind", "block_scale")) for modifier in statement.modifiers):
        raise Lacking
    return int(found[1]), int(found[2]), int(found[3] or 0)


def _type_numbers(*types: str) -> list[int]:
    if not set(types) <= set(_TYPES):
        raise Lacking
    return [_TYPES.index(type_) for type_ in types]


@lowers("ldmatrix stmatrix")
def _move_tiles(code: Code, statement: Statement) -> None:
    if _shape(statement)[:2] != (8, 8):
        raise Lacking
    is_store, name = statement.name == "stmatrix", ".".join(filter(None, [statement.name, statement.one_of("trans")]))
    address, registers = statement.operands[:: 1 if is_store else -1]
    pointer, tiles = pointer_at(code, address, space_of(statement)), code.read_all(registers, "b32")
    rows, flags = pointer.address(code), (Flags.WRITES if is_store else Flags.READS) | Flags.MAY_BE_SHARED
    with code.converged():
        op = code.emit(name, [], [rows, *tiles], len(tiles)) if is_store else code.emit(name, tiles, [rows], len(tiles))
    op.sites = [(code.site_of("write" if is_store else "read", flags | Flags.BY_ROWS, 16), pointer.base)]


@lowers("movmatrix")
def _transpose(code: Code, statement: Statement) -> None:
    with code.converged():
        code.emit("movmatrix", [code.register(statement.operands[0])], [code.read(statement.operands[1])])


def _widened(code: Code, values: Sequence[Operand], type_: str) -> list[Operand]:
    return [code.op("cvt.f32.f16", half) for half in code.unpacked(values, 32, 16)] if type_ == "f16" else list(values)


def _assign_sums(code: Code, targets: str, sums: Sequence[Operand], type_: str) -> None:
    if type_ == "f16":
        sums = code.packed([code.op("narrow.nearest.f16", value) for value in sums], 16, 32)
    for target, value in zip(code.elements(targets), sums, strict=True):
        code.assign(target, value, type_)


def _multiply(
    code: Code,
    statement: Statement,
    types: Sequence[str],
    a: Sequence[Operand],
    b: Sequence[Operand],
    c: Sequence[Operand],
) -> list[Operand]:
    """8 or 16 rows by 8 columns."""
    sum_type = "f64" if types[0] == "f64" else "s32" if types[0] in _TYPES[5:] else "f32"

    def accumulate(a: Sequence[Operand], b: Sequence[Operand], c: Sequence[Operand]) -> list[Operand]:
        sums = [Value(size_of(sum_type)) for _ in c]
        with code.converged():
            code.emit(f"mma.{sum_type}", sums, [*a, *b, *c]).numbers = [*_type_numbers(*types), len(c) // 2, len(b)]
        return list(sums)

    if "xor" in statement.modifiers:
        not_a, not_b = ([code.op("not.b32", value) for value in values] for values in (a, b))
        return accumulate(a, not_b, accumulate(not_a, b, c))
    if "satfinite" in statement.modifiers and sum_type == "s32":
        return [code.op("add.sat.s32", *pair) for pair in zip(accumulate(a, b, [0] * len(c)), c, strict=True)]
    return accumulate(a, b, c)


@lowers("mma")
def _mma(code: Code, statement: Statement) -> None:
    shape, (d_type, *types, c_type) = _shape(statement), statement.types
    a, b, c = (
        code.read_all(text, type_) for text, type_ in zip(statement.operands[1:], statement.types[1:], strict=True)
    )
    sums = _widened(code, c, c_type)
    if shape == (8, 8, 4) and types[0] == "f16":
        layouts = [modifier for modifier in statement.modifiers if modifier in ("row", "col")]
        operands, results = [*_widened(code, [*a, *b], "f16"), *sums], [Value(4) for _ in sums]
        with code.converged():
            op = code.emit("mma.quads", results, operands)
        op.numbers = [layouts[0] == "row", layouts[1] == "col", d_type == "f16", c_type == "f16"]
        return _assign_sums(code, statement.operands[0], results, d_type)
    _assign_sums(code, statement.operands[0], _multiply(code, statement, types, a, b, sums), d_type)


# wmma. A GPU does it by mma, so its fragments are those of mma, side by side. With 8 rows and 32 columns, it computes
# the transposed product. A fragment of halves always has eight registers, and repeats itself to fill them.


@dataclass(frozen=True)
class _Tiling:
    left: int
    right: int
    k: int
    is_swapped: bool

    @classmethod
    def of(cls, statement: Statement) -> "_Tiling":
        m, n, k = _shape(statement)
        return cls(max(m, n), min(m, n), k, n > m)

    @property
    def groups(self) -> int:
        """Of eight rows, in one mma."""
        return min(self.left // 8, 2)

    def depth(self, type_: str) -> int:
        return self.k // (4 * max(32 // bits_of(type_), 1))

    def corners(self, which: str, type_: str) -> Iterator[tuple[int, int]]:
        """For each register, lane 0's line and its place in it. A sum's lines are those of the left operand."""
        blocks, groups = range(0, self.left, 8 * self.groups), range(0, 8 * self.groups, 8)
        if which in "cd":
            columns = (0,) if type_ == "f16" else (0, 1)
            return (
                (b + g, tile + c) for b in blocks for tile in range(0, self.right, 8) for g in groups for c in columns
            )
        steps = range(0, self.k, self.k // self.depth(type_))
        if (which == "a") != self.is_swapped:
            return ((block + group, step) for block in blocks for step in steps for group in groups)
        return ((tile, step) for tile in range(0, self.right, 8) for step in steps)


@lowers("wmma")
def _wmma(code: Code, statement: Statement) -> None:
    tiling, types = _Tiling.of(statement), statement.types
    if statement.modifiers[0] != "mma":
        return _move_fragment(code, statement, tiling)
    types = types if len(types) == 4 else (types[0], "f16", "f16", types[1])
    a, b, c = (code.read_all(text, type_) for text, type_ in zip(statement.operands[1:], types[1:], strict=True))
    (left, right), depth, groups = (b, a) if tiling.is_swapped else (a, b), tiling.depth(types[1]), tiling.groups
    before, sums = _widened(code, c, types[3]), list[Operand]()
    for block in range(tiling.left // 8 // groups):
        for tile in range(tiling.right // 8):
            rows, columns = left[block * groups * depth :][: groups * depth], right[tile * depth :][:depth]
            sums += _multiply(code, statement, types[1:3], rows, columns, before[len(sums) :][: 2 * groups])
    _assign_sums(code, statement.operands[0], sums, types[0])


def _move_fragment(code: Code, statement: Statement, tiling: _Tiling) -> None:
    (action, which, *_), type_, (m, n, k) = statement.modifiers, statement.types[0], _shape(statement)
    registers, address = statement.operands[:2][:: 1 if action == "load" else -1]
    bits, by_rows, is_sum = bits_of(type_), "row" in statement.modifiers, which in "cd"
    usual = {"a": (k, m), "b": (n, k)}.get(which, (n, m))[not by_rows]
    stride, pointer = (
        code.read(statement.operands[2]) if statement.operands[2:] else usual,
        pointer_at(code, address, space_of(statement)),
    )
    start = code.op("add.u64", code.extended(pointer.base, f"s{8 * pointer.base.size}", 8), pointer.offset)
    odd = code.op("or.b32", code.op("and.b32", start, 15), code.op("and.b32", code.op("mul.lo.u32", stride, bits), 127))
    with code.only_if(code.op("setp.ne.u32", odd, 0)):
        code.trap(
            "misaligned tile", code.op("pack.u32", start, code.op("shr.u32", code.op("mul.lo.u32", stride, bits), 3))
        )

    count = max(32 // bits, 1)
    is_along_lines = by_rows != (tiling.is_swapped if is_sum else which == "b")

    def pointers(line: int, place: int) -> Iterator[Pointer]:
        """One for the whole register, or else one for each of its elements."""
        for element in range(1 if is_along_lines else count):
            lines = tuple(line + lane // 4 for lane in range(WARP))
            places = tuple(place + element + lane % 4 * (2 if is_sum else count) for lane in range(WARP))
            major, minor = (
                code.shared.constant(4, each) for each in ((lines, places) if is_along_lines else (places, lines))
            )
            index = code.op("mad.lo.u32", major, stride, minor)
            index = index if bits >= 8 else code.op("shr.u32", index, 3 if bits == 1 else 1)
            yield Pointer(pointer.space, code.op("mad.wide.u32", index, max(bits // 8, 1), start))

    corners, texts, unit = (
        list(tiling.corners(which, type_)),
        code.elements(registers),
        bits * count if is_along_lines else bits,
    )
    with code.converged():
        for at, corner in enumerate(corners):
            if action == "load":
                parts = [load(code, each, unit, 1, Flags.READS | Flags.UNCOUNTED)[0] for each in pointers(*corner)]
                code.assign(texts[at], *code.packed(parts, unit, bits * count), type_)  # type: ignore[call-arg, arg-type]
            else:
                values = code.unpacked([code.read(texts[at], type_)], bits * count, unit)
                for each, part in zip(pointers(*corner), values, strict=True):
                    store(code, each, unit, [part], Flags.WRITES | Flags.UNCOUNTED)
        for at in range(len(corners), len(texts)):
            code.assign(texts[at], code.read(texts[at - len(corners)]))
        code.together("bar.warp", -1)


@lowers("wgmma")
def _wgmma(code: Code, statement: Statement) -> None:
    action = statement.modifiers[0]
    with code.converged():
        if action == "commit_group":
            code.emit("wgmma.commit_group")
        elif action == "wait_group":
            code.emit("wgmma.wait_group", immediate=literal(statement.operands[0]) or 0)
            # On a GPU the four warps' parts finish together, and one thread may say so for all of them.
            number = code.op("add.u32", code.op("shr.u32", code.special("thread"), 7), _FIRST_WARPGROUP_BARRIER)
            code.emit("barrier", [], [number, _WARPGROUP, code.sized(0, 1)], 1)
        elif action == "mma_async":
            _begin_product(code, statement)


def _begin_product(code: Code, statement: Statement) -> None:
    (sum_type, *types), (sums, a, b, adds, *rest) = statement.types, statement.operands
    scales, transposes = ([literal(text) for text in texts] for texts in (rest[:2], rest[2:]))
    left = code.read_all(a, "b32") if a[0] == "{" else [code.read_as(a, "b64")]
    flags = _IN_REGISTERS * (len(left) == 4) | _NEGATES * (scales.count(-1) == 1) | _HALF_SUMS * (sum_type == "f16")
    flags |= sum(flag for flag, is_set in zip((_TRANSPOSES_B, _TRANSPOSES_A), transposes[::-1], strict=False) if is_set)
    results, operands = code.read_all(sums, "b32"), [code.read_as(b, "b64"), code.read_as(adds, "pred"), *left]
    # The sums are operands too, so that their registers are kept for them.
    op = code.emit("wgmma.s32" if sum_type == "s32" else "wgmma.f32", results, [*operands, *results])
    op.numbers = [*_type_numbers(*types), _shape(statement)[1] // 8, flags]
    op.sites = [(code.site_of("wgmma", Flags.READS | Flags.ASYNC | Flags.MAY_BE_SHARED, 16), None)]
