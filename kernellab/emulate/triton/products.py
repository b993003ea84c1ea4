"""Matrix products, which the runtime does on whole tiles."""

import math

from .code import Code
from .context import Context, Handler
from .elements import Element, NotLowered
from .ir import Op
from .rows import materialize
from .values import Buffer, Map, Value, new_buffer


def _dot(context: Context, op: Op, left: Value, right: Value, addend: Value) -> Value:
    code, element = context.code, addend.element
    if element.ctype not in ("f32", "f64", "i32"):
        raise NotLowered(f"tl.dot into {element.name}")
    result = new_buffer(code, addend.shape, element, None if element.is_narrow else context.destinations.get(op.result))
    (*batch, rows, columns), depth = result.shape, left.shape[-1]
    rest = f"{_widened(code, addend, element)}, {result.name}, {math.prod(batch)}, {rows}, {columns}, {depth}"
    if left.element.name == right.element.name == "bf16":
        spare = code.buffer("f32", (rows + columns) * depth)
        code.line(f"kl_dot_bf16({_packed(code, left)}, {_packed(code, right)}, {rest}, {spare});")
    else:
        code.line(f"kl_dot_{element.ctype}({_widened(code, left, element)}, {_widened(code, right, element)}, {rest});")
    return _converted(result, element, element.rounded("{0}")) if element.is_narrow else result


def _converted(value: Value, element: Element, template: str) -> Value:
    return Map(shape=value.shape, element=element, kind="convert", template=template, operands=(value,))


def _widened(code: Code, value: Value, element: Element) -> str:
    return materialize(code, value if value.element.ctype == element.ctype else _converted(value, element, "{0}")).name


def _packed(code: Code, value: Value) -> str:
    if isinstance(value, Buffer) and value.packed:
        return value.name
    buffer = new_buffer(code, value.shape, value.element, code.buffer(value.element.stored, value.count))
    with code.each(value.shape, independent=True) as index:
        code.line(f"{buffer.place(index)} = {value.stored_at(code, index)};")
    return buffer.name


HANDLERS: dict[str, Handler] = {"dot": _dot}
