"""The operations that make tensors, or rearrange them without computing."""

import dataclasses

from .context import Context, Handler
from .elements import NotLowered, element
from .ir import Op
from .rows import materialize
from .values import Buffer, Iota, Map, Uniform, Value, new_buffer, view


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


HANDLERS: dict[str, Handler] = {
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
