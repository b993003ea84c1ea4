"""Loads and stores. Each is checked against the tensor that its pointer came from."""

from collections.abc import Iterator
from contextlib import contextmanager

from .code import Code, Index, row_axis, with_item
from .context import Context, Handler
from .ir import Op
from .rows import CHUNK, Row
from .values import Buffer, Map, Uniform, Value


class Access:
    """One operation's pointers and mask."""

    def __init__(self, context: Context, op: Op, action: str, pointers: Value, mask: Value | None) -> None:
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
        if action != "store":
            context.read_roots.add(pointers.root)
        if action != "load":
            context.written_roots.add(pointers.root)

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

    def checked_pointer(self, index: Index, ctype: str) -> str:
        address = self.pointers.at(self.code, index)
        self.code.line(f"if (!check_one(P, {self.record}, {address})) return;")
        for counter in self.counters:
            self.code.line(f"P->traffic.{counter} += {self.element.bytes};")
        return f"(({ctype} volatile *){address})"


def load(context: Context, op: Op, pointers: Value, mask: Value | None = None, other: Value | None = None) -> Value:
    access = Access(context, op, "load", pointers, mask)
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
            pointer = access.checked_pointer(index, element.stored)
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
    access = Access(context, op, "store", pointers, mask)
    code, element = access.code, access.element
    if pointers.count == 1:
        with code.each(pointers.shape) as index, code.block(f"if ({access.active(index)})"):
            code.line(f"*{access.checked_pointer(index, element.stored)} = {value.stored_at(code, index)};")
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


HANDLERS: dict[str, Handler] = {"load": load, "store": store}
