"""Loads, stores, atomics and gathers. Each is checked against the tensor that its pointer came from."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

from .ir import NotLowered, Op
from .values import (
    Buffer,
    Code,
    Context,
    Handler,
    Index,
    Iota,
    Map,
    Uniform,
    Use,
    Value,
    View,
    expression_of,
    new_buffer,
    row_axis,
    with_item,
)

# What can be known about a whole row of a tile without visiting its elements. Nearly every row of pointers is `first
# + step * j`, and nearly every row of a mask is true on one span. Then a load is a copy and its bounds check is two
# comparisons. Both facts may rest on guards, such as "no offset overflows 32 bits"; a row whose guards fail at run
# time is handled element by element.

_T = TypeVar("_T")

CHUNK = 64
"""Rows are cut short in steps of this many elements, so that inner loops keep a constant length."""

_COSTLY = 12

# How each signed comparison reads as `sign * (left - right) + offset < 0`.
_BELOW_ZERO = {"slt": (1, 0), "sle": (1, -1), "sgt": (-1, 0), "sge": (-1, -1)}


def _remembered(method: Callable[["Row", Value, int, Index], _T]) -> Callable[["Row", Value, int, Index], _T]:
    """Recipes share their parts, so walking them as trees could take exponential time."""

    @functools.wraps(method)
    def lookup(row: "Row", value: Value, axis: int, index: Index) -> _T:
        key = (method, value, axis, index)
        if key not in row.answers:
            row.answers[key] = method(row, value, axis, index)
        return cast(_T, row.answers[key])

    return lookup


class Row:
    """Each method takes the axis that the row runs along, and the index of the row's first element."""

    def __init__(self, code: Code, length: int) -> None:
        self.code = code
        self.length = length
        self.guards: list[str] = []
        self.answers: dict[object, object] = {}

    @property
    def guard(self) -> str:
        return " && ".join(dict.fromkeys(self.guards)) or "1"

    @_remembered
    def step(self, value: Value, axis: int, index: Index) -> str | None:
        """The difference between neighbours, in the wrapping arithmetic of the value's type, if it is constant."""
        if axis not in value.varies:
            return "0"
        match value:
            case Iota():
                return "1"
            case View():
                return self.step(value.source, value.axes.index(axis), value.source_index(index))
            case Buffer(source=Value() as source):
                return self.step(source, axis, index)
            case Map() if value.element.ctype in ("i32", "i64"):
                step = self._step_of_map(value, axis, index)
                return step if step in (None, "0") else self.code.hoist(value.element.ctype, str(step))
        return None

    @_remembered
    def span(self, mask: Value, axis: int, index: Index) -> tuple[str, str] | None:
        """The start and end of where the mask is true, if that is all in one piece."""
        if axis not in mask.varies:
            return "0", self.code.hoist("int", f"{mask.at(self.code, index)} ? {self.length} : 0")
        match mask:
            case View():
                return self.span(mask.source, mask.axes.index(axis), mask.source_index(index))
            case Buffer(source=Value() as source):
                return self.span(source, axis, index)
            case Map(kind="andi", operands=(left, right)):
                of_left, of_right = self.span(left, axis, index), self.span(right, axis, index)
                if of_left and of_right:
                    start, end = f"MAX({of_left[0]}, {of_right[0]})", f"MIN({of_left[1]}, {of_right[1]})"
                    return self.code.hoist("int", start), self.code.hoist("int", end)
            case Map(kind=kind, operands=(left, right)) if kind in _BELOW_ZERO:
                steps = self._exact_step(left, axis, index), self._exact_step(right, axis, index)
                if all(steps):
                    sign, offset = _BELOW_ZERO[kind]
                    first = f"{sign} * ((i64){left.at(self.code, index)} - {right.at(self.code, index)}) + {offset}"
                    line = f"{first}, {sign} * ((i64){steps[0]} - {steps[1]}), {self.length}"
                    return self.code.hoist("int", f"negative_from({line})"), self.code.hoist(
                        "int", f"negative_until({line})"
                    )
        return None

    @_remembered
    def padding_from(self, value: Value, axis: int, index: Index) -> str | None:
        """A position from which on all elements are equal, as they are past the end of a masked load."""
        if axis not in value.varies:
            return "0"
        if isinstance(value, Buffer):
            return value.padding_from
        if isinstance(value, View):
            return self.padding_from(value.source, value.axes.index(axis), value.source_index(index))
        if value.element.name == "i1" and (span := self.span(value, axis, index)):
            return span[1]
        if isinstance(value, Map):
            starts = [self.padding_from(operand, axis, index) for operand in dict.fromkeys(value.operands)]
            latest = "0"
            for start in starts:
                if start is None:
                    return None
                latest = self.code.hoist("int", f"MAX({latest}, {start})")
            return latest
        return None

    def _step_of_map(self, value: Map, axis: int, index: Index) -> str | None:
        wrapping = f"({value.element.unsigned})"
        left, right = value.operands[0], value.operands[-1]
        if value.kind == "muli" and axis not in left.varies:
            left, right = right, left
        fixed = None if axis in right.varies else right.at(self.code, index)
        match value.kind:
            case "addi" | "subi":
                of_left, of_right = self.step(left, axis, index), self.step(right, axis, index)
                return of_left and of_right and f"{wrapping}{of_left} {'+' if value.kind == 'addi' else '-'} {of_right}"
            case "addptr" if value.element.pointee:
                base, offset = self.step(left, axis, index), self._exact_step(right, axis, index)
                return base and offset and f"{base} + {wrapping}(i64){offset} * {value.element.pointee.bytes}"
            case "muli" | "shli" if fixed:
                step = self.step(left, axis, index)
                return step and value.template.format(step, fixed)
            case "remsi" | "divsi" if fixed and (step := self._exact_step(left, axis, index)):
                self._require(f"same_quotient({left.at(self.code, index)}, {step}, {self.length}, {fixed})")
                return step if value.kind == "remsi" else "0"
            case "extsi":
                return self._exact_step(left, axis, index)
            case "trunci" | "bitcast":
                return self.step(left, axis, index)
        return None

    def _exact_step(self, value: Value, axis: int, index: Index) -> str | None:
        """A step that also holds without wrapping, as widening and comparing need."""
        step = self.step(value, axis, index) if value.element.name in ("i32", "i64") else None
        if step not in (None, "0"):
            self._require(f"stays_{value.element.name}({value.at(self.code, index)}, {step}, {self.length})")
        return step

    def _require(self, condition: str) -> None:
        self.guards.append(self.code.hoist("int", condition))


def materialize(code: Code, value: Value, name: str | None = None) -> Buffer:
    """The value in a buffer of its arithmetic type: the one called `name`, if that is given."""
    if isinstance(value, Buffer) and not (value.packed and value.element.is_narrow) and name in (None, value.name):
        return value
    buffer = new_buffer(code, value.shape, value.element, name)
    buffer.root, buffer.source = value.root, value
    axis, origin = row_axis(value.shape), ("0",) * len(value.shape)
    if not isinstance(value, Uniform) and value.count == value.shape[axis] > CHUNK:
        buffer.padding_from = _padding_of_row(code, value, axis, origin)
    if buffer.padding_from is None:
        with code.each(value.shape, independent=True) as index:
            code.line(f"{buffer.place(index)} = {value.at(code, index)};")
        return buffer
    # A row padded to a power of two can be half padding. One chunk of that is worked out, and the rest copied.
    with code.block():
        end = code.let("int", f"MIN(({buffer.padding_from} / {CHUNK} + 1) * {CHUNK}, {value.count})")
        with code.loop(end, step=CHUNK) as start:
            if value.cost >= _COSTLY:
                code.line(f"fetch_ahead(S, {start});")
            with code.loop(CHUNK, independent=True) as lane:
                index = with_item(origin, axis, f"({start} + {lane})")
                code.line(f"{buffer.place(index)} = {value.at(code, index)};")
        last = code.let(value.element.ctype, f"{buffer.name}[{end} - 1]")
        with code.loop(value.count, start=end, step=CHUNK) as start, code.loop(CHUNK, independent=True) as lane:
            code.line(f"{buffer.name}[{start} + {lane}] = {last};")
    return buffer


def _padding_of_row(code: Code, value: Value, axis: int, origin: Index) -> str | None:
    position = code.variable("int")
    with code.block():
        row = Row(code, value.count)
        start = row.padding_from(value, axis, origin)
        code.line(f"{position} = {row.guard} ? {start or 0} : {value.count};")
    return start and position


# Loads and stores.


class Access:
    """One operation's pointers and mask."""

    def __init__(
        self, context: Context, op: Op, action: str, pointers: Value, mask: Value | None, use: int = Use.READS
    ) -> None:
        assert pointers.element.pointee is not None
        self.code: Code = context.code
        self.prefetches = context.prefetches
        self.pointers, self.mask, self.element = pointers, mask, pointers.element.pointee
        self.axis = row_axis(pointers.shape)
        self.length = pointers.shape[self.axis] if pointers.shape else 1
        # Offsets with `//` or `%` are a Line only between their jumps, so their rows are taken a chunk at a time.
        self.jumps = self.axis in pointers.divided | (mask.divided if mask else frozenset())
        self.length = min(self.length, CHUNK) if self.jumps else self.length
        self.record = f"(Access){{{context.site(op, action)}, {pointers.root}, {self.element.bytes}, {self.length}}}"
        self.counters = {"load": ["loaded"], "store": ["stored"]}.get(action, ["loaded", "stored"])
        context.uses.append((pointers.root, Use(use), self.element.bytes))

    @contextmanager
    def rows(self) -> Iterator[Index]:
        """Loop over the rows, giving the index of each one's first element."""
        shape = self.pointers.shape
        with self.code.each(with_item(shape, self.axis, shape[self.axis] // self.length)) as index:
            yield (
                index
                if index[self.axis] == "0"
                else self.along(with_item(index, self.axis, "0"), f"{index[self.axis]} * {self.length}")
            )

    def along(self, start: Index, distance: str) -> Index:
        return with_item(start, self.axis, f"({start[self.axis]} + {distance})")

    def line(self, start: Index) -> tuple[str, str] | None:
        """The condition under which the row at `start` is a Line, and that Line."""
        row = Row(self.code, self.length)
        step = row.step(self.pointers, self.axis, start)
        span = row.span(self.mask, self.axis, start) if self.mask else ("0", str(self.length))
        if step is None or span is None:
            return None
        line = self.code.let("Line", f"{{{self.pointers.at(self.code, start)}, {step}, {span[0]}, {span[1]}}}")
        if self.length == self.pointers.count > CHUNK:
            stream = self.code.buffer("Stream", 1)
            self.code.line(f"follow({stream}, {line});")
            self.prefetches.append(f"prefetch({stream}, start, {CHUNK}, {self.element.bytes});")
        return row.guard, line

    def lanes(self, start: Index, is_fallback: bool) -> str:
        """Spell out the row's addresses and mask, and return them as arguments."""
        code = self.code
        if is_fallback and not self.jumps:
            code.line("rarely();")
        addresses, active = code.buffer("i64", self.length), code.buffer("i1", self.length) if self.mask else "0"
        for buffer, value in ((addresses, self.pointers), (active, self.mask)):
            if value is not None:
                with code.loop(self.length, independent=True) as lane:
                    code.line(f"{buffer}[{lane}] = {value.at(code, self.along(start, lane))};")
        return f"{addresses}, {active}"

    def active(self, index: Index) -> str:
        return self.mask.at(self.code, index) if self.mask else "1"

    def checked_pointer(self, index: Index, ctype: str) -> tuple[str, str]:
        """Also the arguments by which the race check is told of it."""
        address = self.pointers.at(self.code, index)
        self.code.line(f"if (!check_one(P, {self.record}, {address})) return;")
        for counter in self.counters:
            self.code.line(f"P->traffic.{counter} += {self.element.bytes};")
        return f"(({ctype} volatile *){address})", f"P, {self.record}, {address}"


def load(context: Context, op: Op, pointers: Value, mask: Value | None = None, other: Value | None = None) -> Value:
    if pointers.count == 1 and is_polling(op):  # it is how some kernels wait for a flag
        return _atomic(Access(context, op, "load", pointers, mask, Use.SIGNALS), _ACQUIRES, None, other)
    is_peeked = any(root == pointers.root and Use.PEEKS | Use.UPDATES in use for root, use, _ in context.uses)
    if (op.loop_depth and (pointers.root, op.outer_loop) in context.updating_loops) or is_polling(op):
        context.peeks_end.pop(pointers.root, None)
    elif is_peeked:
        context.peeks_end.setdefault(pointers.root, len(context.sites))
    access = Access(context, op, "load", pointers, mask, Use.READS | (Use.PEEKS if is_polling(op) else 0))
    if pointers.count == 1:
        return _load_one(access, other)
    loaded = _load_rows(access, access.element.to_bits(other.expression) if isinstance(other, Uniform) else "0")
    if other is None or mask is None or isinstance(other, Uniform):
        return loaded
    operands = (mask, loaded, other)
    return Map(shape=loaded.shape, element=loaded.element, kind="select", template="{0} ? {1} : {2}", operands=operands)


def _load_one(access: Access, other: Value | None) -> Value:
    code, element = access.code, access.element
    result = code.variable(element.ctype)
    with code.each(access.pointers.shape) as index:
        code.line(f"{result} = {other.at(code, index) if other else 0};")
        with code.block(f"if ({access.active(index)})"):
            pointer, watched = access.checked_pointer(index, element.stored)
            code.line(f"if (is_watched(P, {access.record})) kl_watch_load({watched}, 1);")
            code.line(f"{result} = {element.unpack(f'*{pointer}')};")
    return Uniform(shape=access.pointers.shape, element=element, expression=result)


def _load_rows(access: Access, fill: str) -> Buffer:
    code, element, shape = access.code, access.element, access.pointers.shape
    copy = Buffer(shape=shape, element=element, packed=True, name=code.buffer(element.stored, access.pointers.count))
    # A single row that nothing writes can be read where it lies.
    single = access.length == access.pointers.count
    found, end = code.variable(f"const {element.stored} *"), code.variable("int", str(access.length))
    with access.rows() as start:
        target = f"&{copy.place(start)}"
        if line := access.line(start):
            with code.block(f"if ({line[0]})"):
                code.line(f"{found} = load_line(P, {access.record}, {line[1]}, {target}, {fill}, {int(single)});")
                code.line(f"{end} = {line[1]}.end;")
        with code.block("else" if line else ""):
            lanes = access.lanes(start, is_fallback=line is not None)
            code.line(f"{found} = kl_load_lanes(P, {access.record}, {lanes}, {target}, {fill});")
        code.line(f"if (!{found}) return;")
    if not single:
        return copy
    return Buffer(shape=shape, element=element, packed=True, name=found, padding_from=end if access.mask else None)


def store(context: Context, op: Op, pointers: Value, value: Value, mask: Value | None = None) -> None:
    access = Access(context, op, "store", pointers, mask, Use.WRITES)
    code, element = access.code, access.element
    if pointers.count >= context.threads and (loads := _loads_before(context, op)):  # a smaller tile has copies
        context.in_place.setdefault(pointers.root, set()).update([op, *loads])
    if pointers.count == 1:
        with code.each(pointers.shape) as index, code.block(f"if ({access.active(index)})"):
            pointer, watched = access.checked_pointer(index, element.stored)
            stored = code.let(element.stored, value.stored_at(code, index))
            code.line(f"if (is_watched(P, {access.record})) kl_watch_store({watched}, 1, &{stored});")
            code.line(f"else *{pointer} = {stored};")
        return
    # Whole chunks of a plain row are computed straight into the tensor. The rest goes by way of `staged`.
    staged, chunk = code.buffer(element.stored, access.length), min(access.length, CHUNK)
    with access.rows() as start:
        guard, line = access.line(start) or ("0", code.let("Line", "{0}"))
        is_line = code.let("int", guard)
        direct = code.let("int", f"{is_line} ? writable_in_place(P, {access.record}, {line}) / {chunk} * {chunk} : 0")
        end = code.let("int", f"{is_line} ? {line}.end : {access.length}")
        with code.loop(end, step=chunk) as first:
            target = code.let(
                f"{element.stored} *", f"({first} < {direct} ? ({element.stored} *){line}.first : {staged}) + {first}"
            )
            with code.loop(chunk, independent=True) as lane:
                index = access.along(start, f"{first} + {lane}")
                code.line(f"{target}[{lane}] = {value.stored_at(code, index)};")
        with code.block(f"if ({is_line})"):
            code.line(f"P->traffic.stored += bytes_in({access.record}, {line});")
            code.line(
                f"if ({direct} < {end} && !kl_store_line(P, {access.record}, {line}, {staged}, {direct})) return;"
            )
        with code.block("else"):
            lanes = access.lanes(start, is_fallback=guard != "0")
            code.line(f"if (!kl_store_lanes(P, {access.record}, {lanes}, {staged})) return;")


def _loads_before(context: Context, store: Op) -> list[Op]:
    """Those in its block that have its pointers and its mask."""
    pointers, _, *mask = store.operands
    loads = [op for op in pointers.users if op.kind == "load" and op.operands[1:2] == mask]
    if not loads:
        return []
    blocks = (block.ops for op in context.module.operations() for region in op.regions for block in region)
    own = next(ops for ops in blocks if store in ops)
    return [load for load in loads if load in own[: own.index(store)]]


ACCESSES: dict[str, Handler] = {"load": load, "store": store}


# Atomic operations. They all run with the strongest ordering. The race check goes by the one that they ask for.

_ACQUIRES, _RELEASES = 1, 2
# By Triton's numbering of `sem` and `scope`.
_ORDERS = {1: 0, 2: _ACQUIRES, 3: _RELEASES, 4: _ACQUIRES | _RELEASES}
_OWN_PROGRAM = 2
# By Triton's numbering of its read-modify-write operations.
_UPDATES = {
    1: "{old} & {new}",
    2: "{old} | {new}",
    3: "{old} ^ {new}",
    4: "({unsigned}){old} + {new}",
    5: "{old} + {new}",
    6: "MAX({old}, {new})",
    7: "MIN({old}, {new})",
    8: "MAX(({unsigned}){old}, ({unsigned}){new})",
    9: "MIN(({unsigned}){old}, ({unsigned}){new})",
    10: "{new}",
}
_ADDITIONS = (4, 5)


def is_polling(op: Op) -> bool:
    """Whether the program learns from it what others have done."""
    is_volatile = op.kind == "load" and op.attribute("isVolatile") == "true"
    return (is_volatile or op.kind in ATOMICS) and any(result.users for result in op.results)


def _order(op: Op) -> int:
    """An atomic whose result is not used waits for nothing: what it comes after is chance."""
    order = _ORDERS[op.integer("sem")] if op.integer("scope") != _OWN_PROGRAM else 0
    return order if is_polling(op) else order & _RELEASES


def _updating(context: Context, op: Op, pointers: Value, mask: Value | None, action: str = "atomic update") -> Access:
    context.peeks_end.pop(pointers.root, None)  # the loads so far may be this one's peeks
    context.updating_loops.add((pointers.root, op.outer_loop if op.loop_depth else -1))
    use = (
        Use.UPDATES
        | (Use.SWAPS if op.kind == "atomic_cas" else 0)
        | (Use.SIGNALS if is_polling(op) else 0)
        | (Use.PEEKS if _follows_peek(context, op, pointers) else 0)
    )
    return Access(context, op, action, pointers, mask, use)


def _follows_peek(context: Context, op: Op, pointers: Value) -> bool:
    """A stale load is harmless if it only prepares a compare-and-swap, or spares an atomic such as a maximum."""
    if op.kind != "atomic_rmw":
        return op.kind == "atomic_cas"
    is_loaded = any(root == pointers.root and use & Use.READS for root, use, _ in context.uses)
    return is_loaded and op.integer("atomic_rmw_op") not in _ADDITIONS


def _atomic(access: Access, order: int, update: str | None, other: Value | None = None, **operands: Value) -> Value:
    """Retry `update`, if there is one, until no other thread has got in between. The result is the old values."""
    code, element, shape = access.code, access.element, access.pointers.shape
    result = new_buffer(code, shape, element)
    with code.each(shape) as index:
        code.line(f"{result.place(index)} = {other.at(code, index) if other else 0};")
        given = {name: value.at(code, index) for name, value in operands.items()}
        with code.block(f"if ({access.active(index)})"):
            pointer, watched = access.checked_pointer(index, element.unsigned)
            code.line(f"if (P->watcher) kl_begin_atomic({watched});")
            seen = stored = code.variable(element.unsigned, f"__atomic_load_n({pointer}, __ATOMIC_SEQ_CST)")
            if update:
                wanted = update.format(old=element.from_bits(seen), seen=seen, unsigned=element.unsigned, **given)
                stored = code.variable(element.unsigned)
                code.line(f"do {stored} = {element.to_bits(wanted)}; while (!EXCHANGE({pointer}, &{seen}, {stored}));")
            code.line(f"if (P->watcher) kl_end_atomic({watched}, {order}, {stored} != {seen});")
            code.line(f"{result.place(index)} = {element.from_bits(seen)};")
    return _as_value(access, result)


def _atomic_rmw(context: Context, op: Op, pointers: Value, new: Value, mask: Value | None = None) -> Value:
    access = _updating(context, op, pointers, mask)
    update = _UPDATES.get(op.integer("atomic_rmw_op"))
    if update is None:
        raise NotLowered(f"atomic operation number {op.integer('atomic_rmw_op')}")
    return _atomic(access, _order(op), access.element.rounded(update), new=new)


def _atomic_cas(context: Context, op: Op, pointers: Value, expected: Value, new: Value) -> Value:
    access = _updating(context, op, pointers, None)
    update = f"{{seen}} == {access.element.to_bits('{expected}')} ? {{new}} : {{old}}"
    return _atomic(access, _order(op), update, expected=expected, new=new)


def _atomic_load(context: Context, op: Op, pointers: Value, mask: Value | None = None) -> Value:
    return _atomic(_updating(context, op, pointers, mask, "load"), _order(op), None)


def _atomic_store(context: Context, op: Op, pointers: Value, value: Value, mask: Value | None = None) -> None:
    _atomic(_updating(context, op, pointers, mask, "store"), _order(op), "{new}", new=value)


def _atomic_poll(context: Context, op: Op, pointers: Value, expected: Value, timeout: Value | None = None) -> Value:
    access, code = Access(context, op, "load", pointers, None, Use.SIGNALS), context.code
    result, began = new_buffer(code, pointers.shape, op.result.element), code.let("u64", "kl_nanoseconds()")
    has_time = f"kl_nanoseconds() - {began} < (u64){expression_of(timeout)}" if timeout else "1"
    context.may_wait, turns = True, code.variable("u32")
    with code.each(pointers.shape) as index:
        pointer, watched = access.checked_pointer(index, access.element.ctype)
        has_come = f"({result.place(index)} = *{pointer} == {expected.at(code, index)})"
        code.line(f"while (!{has_come} && {has_time}) if (!keeps_waiting(P, &{turns})) return;")
        order = _ORDERS[op.integer("sem")]
        code.line(f"if (P->watcher) kl_begin_atomic({watched}), kl_end_atomic({watched}, {order}, 0);")
    code.line("kl_stop_waiting(P), __atomic_thread_fence(__ATOMIC_SEQ_CST);")
    return _as_value(access, result)


def _as_value(access: Access, result: Buffer) -> Value:
    if result.shape:
        return result
    return Uniform(shape=(), element=result.element, expression=access.code.let(result.element.ctype, result.place(())))


ATOMICS: dict[str, Handler] = {
    "atomic_rmw": _atomic_rmw,
    "atomic_cas": _atomic_cas,
    "atomic_load": _atomic_load,
    "atomic_store": _atomic_store,
    "atomic_poll": _atomic_poll,
}


# Gathers and histograms, which index into a tile.


def _gather(context: Context, op: Op, source: Value, indices: Value) -> Value:
    """A GPU reads whatever lies beside the tile. That is never meant, so here it is a fault."""
    code, axis = context.code, op.integer("axis")
    table, result = materialize(code, source), new_buffer(code, indices.shape, source.element)
    site = context.site(op, f"gather from {source.shape[axis]} elements")
    result.root = source.root
    with code.each(indices.shape) as index:
        chosen = code.let("i64", indices.at(code, index))
        code.line(f"if ((u64){chosen} >= {source.shape[axis]}) {{ kl_fail(P, {site}, -1, {chosen}); return; }}")
        code.line(f"{result.place(index)} = {table.place(with_item(index, axis, chosen))};")
    return result


def _histogram(context: Context, op: Op, source: Value, mask: Value | None = None) -> Value:
    """Values that have no bin are dropped."""
    code, counts = context.code, new_buffer(context.code, op.result.shape, op.result.element)
    code.line(f"__builtin_memset({counts.name}, 0, sizeof {counts.name});")
    with code.each(source.shape) as index:
        value, is_active = source.at(code, index), mask.at(code, index) if mask else "1"
        code.line(f"if ({is_active} && (u64){value} < {counts.count}) {counts.name}[{value}]++;")
    return counts


GATHERS: dict[str, Handler] = {"gather": _gather, "histogram": _histogram}
