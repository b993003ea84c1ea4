"""Atomic operations. Whatever ordering and scope they ask for, they get the strongest."""

from .context import Context, Handler
from .elements import Element, NotLowered
from .ir import Op
from .memory import Access, load, store
from .values import Buffer, Uniform, Value, expression_of, new_buffer

_FENCE = "__atomic_thread_fence(__ATOMIC_SEQ_CST);"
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


def _atomic(access: Access, update: str, **operands: Value) -> Value:
    """Retry `update` until no other thread has got in between. The result is the old values."""
    code, element, shape = access.code, access.element, access.pointers.shape
    result = new_buffer(code, shape, element)
    with code.each(shape) as index:
        code.line(f"{result.place(index)} = 0;")
        given = {name: value.at(code, index) for name, value in operands.items()}
        with code.block(f"if ({access.active(index)})"):
            pointer = access.checked_pointer(index, element.unsigned)
            seen = code.variable(element.unsigned, f"*{pointer}")
            wanted = update.format(old=element.from_bits(seen), seen=seen, unsigned=element.unsigned, **given)
            code.line(f"while (!EXCHANGE({pointer}, &{seen}, {element.to_bits(wanted)})) {{}}")
            code.line(f"{result.place(index)} = {element.from_bits(seen)};")
    return _as_value(access, result)


def _atomic_rmw(context: Context, op: Op, pointers: Value, new: Value, mask: Value | None = None) -> Value:
    access = Access(context, op, "atomic update", pointers, mask)
    update = _UPDATES.get(op.integer("atomic_rmw_op"))
    if update is None:
        raise NotLowered(f"atomic operation number {op.integer('atomic_rmw_op')}")
    return _atomic(access, access.element.rounded(update), new=new)


def _atomic_cas(context: Context, op: Op, pointers: Value, expected: Value, new: Value) -> Value:
    access = Access(context, op, "atomic update", pointers, None)
    element: Element = access.element
    return _atomic(
        access, f"{{seen}} == {element.to_bits('{expected}')} ? {{new}} : {{old}}", expected=expected, new=new
    )


def _atomic_load(context: Context, op: Op, pointers: Value, mask: Value | None = None) -> Value:
    context.written_roots.add(pointers.root)  # or the values might be read in place, later
    loaded = load(context, op, pointers, mask)
    context.code.line(_FENCE)
    return loaded


def _atomic_store(context: Context, op: Op, pointers: Value, value: Value, mask: Value | None = None) -> None:
    context.code.line(_FENCE)
    store(context, op, pointers, value, mask)


def _atomic_poll(context: Context, op: Op, pointers: Value, expected: Value, timeout: Value | None = None) -> Value:
    access, code = Access(context, op, "load", pointers, None), context.code
    result, began = new_buffer(code, pointers.shape, op.result.element), code.let("u64", "kl_nanoseconds()")
    has_time = f"kl_nanoseconds() - {began} < (u64){expression_of(timeout)}" if timeout else "1"
    with code.each(pointers.shape) as index:
        pointer, wanted = access.checked_pointer(index, access.element.ctype), expected.at(code, index)
        code.line(f"while (!({result.place(index)} = *{pointer} == {wanted}) && {has_time}) if (abandoned(P)) return;")
    code.line(_FENCE)
    return _as_value(access, result)


def _as_value(access: Access, result: Buffer) -> Value:
    if result.shape:
        return result
    return Uniform(shape=(), element=result.element, expression=access.code.let(result.element.ctype, result.place(())))


HANDLERS: dict[str, Handler] = {
    "atomic_rmw": _atomic_rmw,
    "atomic_cas": _atomic_cas,
    "atomic_load": _atomic_load,
    "atomic_store": _atomic_store,
    "atomic_poll": _atomic_poll,
}
