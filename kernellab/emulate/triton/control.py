"""Loops, branches and calls, and the variables that carry values through them."""

from collections.abc import Sequence

from .code import Code
from .context import Context, Handler
from .elements import NotLowered, element
from .ir import Block, Op, Ref
from .rows import materialize
from .values import UNKNOWN_ROOT, Map, Uniform, Value, expression_of, new_buffer, scalar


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
    for statement in [
        statement for slot, value in zip(slots, values, strict=True) for statement in slot.prepare(value)
    ]:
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
    with code.block("for (;;)"):
        # This may be a wait for a lock whose holder has failed, and will never release it.
        code.line("if (abandoned(P)) return;")
        condition, *values = context.block(test, [slot.value for slot in tested])
        _assign(code, results, values)
        code.line(f"if (!{expression_of(condition)}) break;")
        _assign(code, tested, context.block(body, [slot.value for slot in results]))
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


HANDLERS: dict[str, Handler] = {
    "for": _for,
    "while": _while,
    "if": _if,
    "call": _call,
    "map_elementwise": _map_elementwise,
}
