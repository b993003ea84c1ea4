"""Matrix products, which the runtime does on whole tiles."""

import math

from .code import Code, with_item
from .context import Context, Handler
from .elements import Element, NotLowered
from .elements import element as element_named
from .ir import Op
from .rows import materialize
from .values import Buffer, Map, Value, new_buffer

_TF32 = "0"
_E2M1 = 4  # in Triton's numbering of the formats of `dot_scaled`
_FLOAT = element_named("f32")


def _dot(context: Context, op: Op, left: Value, right: Value, addend: Value) -> Value:
    if left.element == _FLOAT and op.attribute("inputPrecision") == _TF32:
        left, right = (_converted(each, _FLOAT, "as_tf32({0})") for each in (left, right))
    return _product(context, op, left, right, addend)


def _dot_scaled(context: Context, op: Op, left: Value, right: Value, addend: Value, *given_scales: Value) -> Value:
    code, scales = context.code, list(given_scales)
    depths = len(left.shape) - 1, len(right.shape) - 2
    has_scales = op.integers("operandSegmentSizes")[3:]
    operands = []
    for value, depth, has_scale, side in zip(
        (left, right), depths, has_scales, (("a", "lhs"), ("b", "rhs")), strict=True
    ):
        if op.integer(f"{side[0]}_elem_type") == _E2M1:
            value = _unpacked(
                code, value, sum(depths) - depth if op.attribute(f"{side[1]}_k_pack") == "false" else depth
            )
        operands.append(_scaled(code, value, scales.pop(0), depth) if has_scale else _converted(value, _FLOAT, "{0}"))
    return _product(context, op, operands[0], operands[1], addend)


def _unpacked(code: Code, pairs: Value, axis: int) -> Value:
    """Two 4-bit floats to a byte, the first in its low half."""
    source = materialize(code, pairs)
    result = new_buffer(code, with_item(pairs.shape, axis, 2 * pairs.shape[axis]), _FLOAT)
    with code.each(result.shape) as index:
        byte = source.place(with_item(index, axis, f"({index[axis]} / 2)"))
        code.line(f"{result.place(index)} = e2m1_value({byte} >> {index[axis]} % 2 * 4);")
    return result


def _scaled(code: Code, value: Value, scales: Value, depth: int) -> Value:
    """For either operand, the scales' last axis runs along the depth."""
    factors, result = materialize(code, scales), new_buffer(code, value.shape, _FLOAT)
    with code.each(value.shape) as index:
        group = f"({index[depth]} / {value.shape[depth] // scales.shape[-1]})"
        factor = factors.place((*index[:depth], *index[depth + 1 :], group))
        factor = factor if scales.element.is_float else f"e8m0_value({factor})"
        code.line(f"{result.place(index)} = {value.at(code, index)} * {factor};")
    return result


def _product(context: Context, op: Op, left: Value, right: Value, addend: Value) -> Value:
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


HANDLERS: dict[str, Handler] = {"dot": _dot, "dot_scaled": _dot_scaled}
