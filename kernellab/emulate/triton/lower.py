"""TTIR to C: one function that runs one program of the grid. Shapes, fusion and control flow lead up to `lower`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from . import arithmetic, memory
from .arithmetic import KINDS, is_costly, recipe
from .ir import Block, Module, NotLowered, Op, Ref, element
from .memory import materialize
from .values import (
    UNKNOWN_ROOT,
    Buffer,
    Code,
    Context,
    Handler,
    Iota,
    Map,
    Site,
    Uniform,
    Use,
    Value,
    expression_of,
    new_buffer,
    scalar,
    string_literal,
    view,
)

USES_LIBDEVICE = "/* Uses libdevice. */\n"


# Constants, and operations that only rearrange.


def _constant(context: Context, op: Op) -> Value:
    text = op.attribute("value").removeprefix("dense<").removesuffix(">")
    if text.startswith(("[", '"')):
        raise NotLowered("a constant tensor whose elements differ")
    return Uniform(shape=op.result.shape, element=op.result.element, expression=op.result.element.literal(text))


def _poison(context: Context, op: Op) -> Value:
    return Uniform(shape=op.result.shape, element=op.result.element, expression="0")


def _make_range(context: Context, op: Op) -> Value:
    return Iota(shape=op.result.shape, element=op.result.element, start=op.integer("start"))


def _splat(context: Context, op: Op, source: Value) -> Value:
    return view(source, op.result.shape, [])


def _unsplat(context: Context, op: Op, source: Value) -> Value:
    result = context.code.variable(source.element.ctype)
    with context.code.each(source.shape) as index:
        context.code.line(f"{result} = {source.at(context.code, index)};")
    return Uniform(shape=(), element=source.element, root=source.root, expression=result)


def _expand_dims(context: Context, op: Op, source: Value) -> Value:
    return view(source, op.result.shape, [axis for axis in range(len(op.result.shape)) if axis != op.integer("axis")])


def _broadcast(context: Context, op: Op, source: Value) -> Value:
    return view(source, op.result.shape, list(range(len(source.shape))))


def _trans(context: Context, op: Op, source: Value) -> Value:
    order = op.integers("order")
    return view(source, op.result.shape, [order.index(axis) for axis in range(len(order))])


def _reshape(context: Context, op: Op, source: Value) -> Value:
    shape = op.result.shape
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if isinstance(source, Uniform):
        return view(source, shape, [])
    if [shape[axis] for axis in long_axes] == [size for size in source.shape if size > 1]:
        return view(source, shape, [long_axes.pop(0) if size > 1 else "0" for size in source.shape])
    buffer = source if isinstance(source, Buffer) else materialize(context.code, source)
    return dataclasses.replace(buffer, shape=shape, source=None, padding_from=None)


def _split(context: Context, op: Op, source: Value) -> list[Value]:
    shape = op.result.shape
    halves = [view(source, shape or (1,), [*range(len(shape)), half]) for half in "01"]
    return halves if shape else [_unsplat(context, op, half) for half in halves]


def _join(context: Context, op: Op, first: Value, second: Value) -> Value:
    shape, axes = op.result.shape, list[int | str](range(len(first.shape)))
    side = view(Iota(shape=(2,), element=element("i32")), shape, [len(axes)])
    operands = (side, view(second, shape, axes), view(first, shape, axes))
    return Map(shape=shape, element=first.element, kind="select", template="{0} ? {1} : {2}", operands=operands)


def _cat(context: Context, op: Op, first: Value, second: Value) -> Value:
    code = context.code
    result = new_buffer(code, op.result.shape, first.element)
    for start, part in ((0, first), (first.count, second)):
        materialize(code, part, f"({result.name} + {start})")
    return result


_SHAPES: dict[str, Handler] = {
    "constant": _constant,
    "poison": _poison,
    "make_range": _make_range,
    "splat": _splat,
    "unsplat": _unsplat,
    "expand_dims": _expand_dims,
    "broadcast": _broadcast,
    "trans": _trans,
    "reshape": _reshape,
    "split": _split,
    "join": _join,
    "cat": _cat,
}


# Fusion: whether a value is kept in a buffer, or worked out again in each loop that reads it.

_FUSED = KINDS | {"expand_dims", "trans", "split", "join"}
_WORTH_KEEPING = 5
_LARGEST_RECIPE = 200


class Fusion:
    def __init__(self) -> None:
        self._readers: dict[Ref, frozenset[object]] = {}

    def should_keep(self, ref: Ref, value: Value) -> bool:
        if value.cost > _LARGEST_RECIPE:
            return True
        # Offsets and masks are mostly read a row at a time, and never element by element.
        return value.holds_data and value.cost >= _WORTH_KEEPING and len(self._loops_reading(ref)) > 1

    def _loops_reading(self, ref: Ref) -> frozenset[object]:
        """Up to two of the loops in which the value would be worked out."""
        pending = [ref]
        while pending:  # not recursive: an unrolled kernel's chains are longer than Python's stack
            current = pending[-1]
            later = [r for user in current.users if user.kind in _FUSED for r in user.results if r not in self._readers]
            if later:
                pending += later
                continue
            readers = {reader for user in current.users for reader in self._through(current, user)}
            self._readers[pending.pop()] = frozenset(list(readers)[:2])
        return self._readers[ref]

    def _through(self, ref: Ref, user: Op) -> frozenset[object]:
        if user.loop_depth > ref.loop_depth or user.kind == "broadcast":
            return frozenset([user, "repeatedly"])
        if user.kind not in _FUSED:
            return frozenset([user])
        readers = frozenset().union(*(self._readers[result] for result in user.results))
        return frozenset([user]) if is_costly(user) and len(readers) > 1 else readers


# Control flow.


class _Slot:
    """A value that control flow assigns to. Assignment has two steps, as a loop's variables may swap."""

    def __init__(self, code: Code, ref: Ref, root: str | None = None) -> None:
        self.code = code
        self.root_varies = root is None and ref.element.pointee is not None
        root = code.variable("int") if self.root_varies else root or UNKNOWN_ROOT
        self.value: Value
        if ref.shape:  # two buffers take turns, so a new value can be computed from the old without a copy
            self.current, self.spare = (
                code.variable(f"{ref.element.ctype} *", new_buffer(code, ref.shape, ref.element).name) for _ in range(2)
            )
            self.value = new_buffer(code, ref.shape, ref.element, self.current)
            self.value.root = root
        else:
            self.current, self.spare = code.variable(ref.element.ctype), ""
            self.value = Uniform(shape=(), element=ref.element, root=root, expression=self.current)

    def prepare(self, value: Value) -> list[str]:
        """Work out the new value, and return the statements that make it current."""
        code = self.code
        statements = [f"{self.value.root} = {code.let('int', value.root)};"] if self.root_varies else []
        if not value.shape:
            return [*statements, f"{self.current} = {code.let(value.element.ctype, expression_of(value))};"]
        materialize(code, value, self.spare)
        return [*statements, f"SWAP({self.current}, {self.spare});"]


class _ShiftSlot(_Slot):
    """Pointers or offsets that a loop moves by the same amount throughout. Only the amount is carried."""

    def __init__(self, code: Code, initial: Value) -> None:
        self.code, self.initial, self.spare = code, initial, ""
        shift = element(initial.element.ctype)
        self.current = code.variable(shift.ctype)
        operands = (initial, Uniform(shape=initial.shape, element=shift, expression=self.current))
        template = f"({shift.unsigned}){{0}} + {{1}}"
        self.value = Map(
            shape=initial.shape,
            element=initial.element,
            root=initial.root,
            kind="addi",
            template=template,
            operands=operands,
        )

    def prepare(self, value: Value) -> list[str]:
        code, origin = self.code, ("0",) * len(value.shape)
        shift = code.variable(value.element.ctype)
        with code.block():
            code.line(
                f"{shift} = ({value.element.unsigned}){value.at(code, origin)} - {self.initial.at(code, origin)};"
            )
        return [f"{self.current} = {shift};"]


def _assign(code: Code, slots: Sequence[_Slot], values: Sequence[Value]) -> None:
    statements = [statement for slot, value in zip(slots, values, strict=True) for statement in slot.prepare(value)]
    for statement in statements:
        code.line(statement)


def _is_uniform(ref: Ref) -> bool:
    return not ref.shape or (ref.producer is not None and ref.producer.kind in ("splat", "constant"))


def _shifts(result: Ref, argument: Ref) -> bool:
    """Whether `result` is `argument` plus something that is the same for all its elements."""
    while result is not argument:
        op = result.producer
        if op is None:
            return False
        if op.kind == "for":
            position, body = op.results.index(result), op.regions[0][0]
            if not _shifts(body.ops[-1].operands[position], body.arguments[position + 1]):
                return False
            result = op.operands[position + 3]
        elif op.kind in ("addptr", "addi", "subi") and _is_uniform(op.operands[1]):
            result = op.operands[0]
        else:
            return False
    return True


def _for(context: Context, op: Op, start: Value, end: Value, step: Value, *initial: Value) -> list[Value]:
    code, body = context.code, op.regions[0][0]
    slots: list[_Slot] = []
    for argument, result, value in zip(body.arguments[1:], body.ops[-1].operands, initial, strict=True):
        shifts = value.element.ctype in ("i32", "i64") and _shifts(result, argument)
        if shifts and value.shape:
            slots.append(_ShiftSlot(code, value))
            continue
        slots.append(_Slot(code, argument, value.root if shifts else None))
        _assign(code, slots[-1:], [value])
        if value.shape and result.loop_depth > op.loop_depth:
            context.destinations[result] = slots[-1].spare
    counter = code.name("v")
    first, limit, stride = (expression_of(bound) for bound in (start, end, step))
    # Counting in 64 bits, a loop that ends near the largest int32 does not wrap around.
    with code.block(f"for (i64 {counter} = {first}; {counter} < {limit}; {counter} += {stride})"):
        position = Uniform(shape=(), element=start.element, expression=code.let(start.element.ctype, counter))
        _assign(code, slots, context.block(body, [position, *(slot.value for slot in slots)]))
    return [slot.value for slot in slots]


def _while(context: Context, op: Op, *initial: Value) -> list[Value]:
    code, (test,), (body,) = context.code, *op.regions
    tested, results = [_Slot(code, ref) for ref in test.arguments], [_Slot(code, ref) for ref in op.results]
    _assign(code, tested, initial)
    may_wait = any(map(memory.is_polling, context.module.operations([op])))
    context.may_wait |= may_wait
    goes_on = f"keeps_waiting(P, &{code.variable('u32')})" if may_wait else "!abandoned(P)"
    with code.block("for (;;)"):
        code.line(f"if (!{goes_on}) return;")
        condition, *values = context.block(test, [slot.value for slot in tested])
        _assign(code, results, values)
        code.line(f"if (!{expression_of(condition)}) break;")
        _assign(code, tested, context.block(body, [slot.value for slot in results]))
    if may_wait:
        code.line("kl_stop_waiting(P);")
    return [slot.value for slot in results]


def _if(context: Context, op: Op, condition: Value) -> list[Value]:
    results = [_Slot(context.code, ref) for ref in op.results]
    for header, region in zip((f"if ({expression_of(condition)})", "else"), op.regions, strict=True):
        if region:
            with context.code.block(header):
                _assign(context.code, results, context.block(region[0]))
    return [slot.value for slot in results]


def _call(context: Context, op: Op, *arguments: Value) -> list[Value]:
    return inline(context, context.module.functions[op.string("callee")], arguments, op.results)


def _map_elementwise(context: Context, op: Op, *sources: Value) -> list[Value]:
    """The function takes `pack` neighbours of each source, and gives as many of each result."""
    code, pack = context.code, op.integer("pack")
    inputs = [materialize(code, source) for source in sources]
    outputs = [new_buffer(code, ref.shape, ref.element) for ref in op.results]
    last = next(block.ops[-1] for block in op.regions[0] if not block.ops[-1].successors)
    with code.loop(sources[0].count, step=pack) as first, code.block():
        arguments = [scalar(code, x.element, f"{x.name}[{first} + {lane}]") for x in inputs for lane in range(pack)]
        for number, value in enumerate(inline(context, op, arguments, last.operands)):
            code.line(f"{outputs[number // pack].name}[{first} + {number % pack}] = {expression_of(value)};")
    return list(outputs)


def inline(context: Context, function: Op, arguments: Sequence[Value], results: Sequence[Ref] = ()) -> list[Value]:
    """Lower a function's body here. It has several blocks when it returns early."""
    code, blocks = context.code, _in_order(function.regions[0])
    returned, end = [_Slot(code, ref) for ref in results], code.name("end")
    labels = {block.label: code.name("block") for block in blocks}
    slots = {block.label: [_Slot(code, ref) for ref in block.arguments] for block in blocks[1:]}

    def jump(label: str, values: Sequence[Value]) -> None:
        _assign(code, slots[label], values)
        code.line(f"goto {labels[label]};")

    for block in blocks:
        code.line(f"{labels[block.label]}:;")
        values = context.block(block, arguments if block is blocks[0] else [slot.value for slot in slots[block.label]])
        last = block.ops[-1]
        if last.kind in ("return", "map_elementwise.return"):
            _assign(code, returned, values)
            code.line(f"goto {end};")
        elif last.name == "cf.br":
            jump(last.successors[0], values)
        elif last.name == "cf.cond_br":
            split = 1 + len(slots[last.successors[0]])
            with code.block(f"if ({expression_of(values[0])})"):
                jump(last.successors[0], values[1:split])
            jump(last.successors[1], values[split:])
        else:
            raise NotLowered(f"the operation {last.name}")
    code.line(f"{end}:;")
    return [slot.value for slot in returned]


def _in_order(blocks: list[Block]) -> list[Block]:
    """Reverse post-order, in which a value's definition comes before its uses."""
    unvisited = {block.label: block for block in blocks}
    order: list[Block] = []

    def visit(label: str) -> None:
        if block := unvisited.pop(label, None):
            for successor in block.ops[-1].successors:
                visit(successor)
            order.insert(0, block)

    visit(blocks[0].label)
    return order


_CONTROL: dict[str, Handler] = {
    "for": _for,
    "while": _while,
    "if": _if,
    "call": _call,
    "map_elementwise": _map_elementwise,
}


# The whole kernel, and the remaining operations.

_MAX_STREAMS = 4


@dataclass(frozen=True)
class Lowered:
    source: str
    sites: list[Site]
    uses: list[tuple[int, int, int]]
    """For each argument, and last for any other tensor: the `uses`, `sizes` and `peeks_end` of program.h."""
    may_wait: bool
    makes_pointers: bool
    """Whether it has pointers that were made from integers, and so may rightly leave its arguments."""


def lower(ttir: str, threads: int) -> Lowered:
    context = Context(Module(ttir), _HANDLERS, Fusion().should_keep, threads)
    code, kernel = context.code, context.module.kernel
    arguments = []
    for number, ref in enumerate(kernel.regions[0][0].arguments):
        element, bits = ref.element, f"P->arguments[{number}].value"
        value = element.rounded(f"f64_value({bits})") if element.is_float else bits
        arguments.append(scalar(code, element, value, str(number) if element.pointee else UNKNOWN_ROOT))
    inline(context, kernel, arguments)
    buffers = "".join(f"    {buffer}\n" for buffer in code.buffers)
    prefetches = "".join(f"    {statement}\n" for statement in context.prefetches[:_MAX_STREAMS])
    kinds = {ref.producer.kind for ref in context.values if ref.producer}
    marker = USES_LIBDEVICE if "extern_elementwise" in kinds else ""
    source = marker + (
        f"typedef struct {{\n    char never_empty;\n{buffers}}} Scratch;\n\n"
        "const i64 scratch_bytes = sizeof(Scratch);\n\n"
        f"INLINE void fetch_ahead(Scratch *S, int start) {{\n{prefetches}}}\n\n"
        f"void program(Program *restrict P, Scratch *restrict S) {{\n{code.text()}\n}}\n"
    )
    uses = [_uses(context, str(number)) for number in range(len(arguments) + 1)]
    return Lowered(source, context.sites, uses, context.may_wait, makes_pointers="int_to_ptr" in kinds)


def _uses(context: Context, root: str) -> tuple[int, int, int]:
    uses = sizes = count = 0
    for its_root, use, size in context.uses:
        if its_root == root or not its_root.isdecimal():
            uses, sizes, count = uses | int(use), sizes | size, count + 1
    if root in context.in_place and count == len(context.in_place[root]):
        uses |= Use.IN_PLACE.value
    return uses, sizes, context.peeks_end.get(root, 0)


def _elementwise(context: Context, op: Op, *operands: Value) -> Value:
    code, shape, element, how = context.code, op.result.shape, op.result.element, recipe(op)
    root = _root(context, op, operands) if element.pointee else UNKNOWN_ROOT
    uniform = [operand.expression for operand in operands if isinstance(operand, Uniform)]
    if len(uniform) == len(operands):
        return Uniform(
            shape=shape, element=element, root=root, expression=code.let(element.ctype, how.template.format(*uniform))
        )
    value = Map(
        shape=shape,
        element=element,
        root=root,
        kind=how.kind,
        template=how.template,
        operands=operands,
        own_cost=how.cost,
    )
    if context.should_keep(op.result, value):
        return materialize(code, value, context.destinations.get(op.result))
    return value


def _root(context: Context, op: Op, operands: tuple[Value, ...]) -> str:
    if op.kind != "select":
        return operands[0].root
    condition, if_true, if_false = operands
    if if_true.root == if_false.root:
        return if_true.root
    if isinstance(condition, Uniform):
        return context.code.let("int", f"{condition.expression} ? {if_true.root} : {if_false.root}")
    return UNKNOWN_ROOT


def _program_id(context: Context, op: Op) -> Value:
    return scalar(context.code, op.result.element, f"P->id[{op.integer('axis')}]")


def _num_programs(context: Context, op: Op) -> Value:
    return scalar(context.code, op.result.element, f"P->grid[{op.integer('axis')}]")


def _assert(context: Context, op: Op, condition: Value) -> None:
    code, site = context.code, context.site(op, f"assertion failed: {op.string('message')}")
    with code.each(condition.shape) as index:
        code.line(f"if (!{condition.at(code, index)}) {{ kl_fail(P, {site}, -1, 0); return; }}")


def _print(context: Context, op: Op, *operands: Value) -> None:
    code, prefix = context.code, string_literal(op.string("prefix"))
    context.uses.append((UNKNOWN_ROOT, Use.UPDATES, 0))  # so that the race check does not repeat the launch
    if not operands:
        code.line(f'kl_print(P, "%s", {prefix});')
    for number, (value, signed) in enumerate(zip(operands, op.integers("isSigned"), strict=True)):
        with code.each(value.shape) as index:
            element, item = value.element, value.at(code, index)
            if op.attribute("hex") == "true" or element.pointee:
                style, item = f"0x%0{element.bytes * 2}llx", f"(long long){element.to_bits(item)}"
            elif element.is_float:
                style = "%f"
            else:
                style, item = (
                    ("%lld", f"(long long){item}") if signed else ("%llu", f"(long long){element.to_bits(item)}")
                )
            which = f"(operand {number}) " if len(operands) > 1 else ""
            layout = f" idx ({', '.join(['%d'] * len(index))})%s{which}{style}"
            code.line(f'kl_print(P, "{layout}", {", ".join([*index, prefix, item])});')


def _nothing(context: Context, op: Op, *operands: Value) -> None:
    """One thread runs a whole program, so there is nothing to wait for; and hints are not needed."""


def _assembly(context: Context, op: Op, *operands: Value) -> Value:
    """Before Triton 3.9, this is how a launch waits for the one before."""
    if not op.string("asm_string").startswith("griddepcontrol."):
        raise NotLowered(f"inline assembly ({op.name})")
    return scalar(context.code, op.result.element, "0")


_HANDLERS: dict[str, Handler] = {
    **memory.ATOMICS,
    **_CONTROL,
    **memory.GATHERS,
    **memory.ACCESSES,
    **arithmetic.PRODUCTS,
    **arithmetic.REDUCTIONS,
    **_SHAPES,
    **dict.fromkeys(KINDS, _elementwise),
    "get_program_id": _program_id,
    "get_num_programs": _num_programs,
    "assert": _assert,
    "print": _print,
    "elementwise_inline_asm": _assembly,
    "grid_dependency_wait": _nothing,
    "grid_dependency_launch_dependents": _nothing,
    "barrier": _nothing,
    "intr.assume": _nothing,
}
