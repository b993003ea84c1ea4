"""Reductions and scans."""

import math
from collections.abc import Sequence

from .code import Index, row_axis, with_item
from .context import Context, Handler
from .ir import Op
from .rows import CHUNK, materialize
from .values import Buffer, Uniform, Value, expression_of, new_buffer, scalar


def _combine(
    context: Context, op: Op, targets: Sequence[Buffer], index: Index, left: list[str], right: list[str]
) -> None:
    """Write the operation's own function of `left` and `right` to `targets` at `index`."""
    elements = [target.element for target in targets] * 2
    arguments = [scalar(context.code, element, text) for element, text in zip(elements, left + right, strict=True)]
    for target, result in zip(targets, context.block(op.regions[0][0], arguments), strict=True):
        context.code.line(f"{target.place(index)} = {expression_of(result)};")


def _reduce(context: Context, op: Op, *sources: Value) -> list[Value]:
    """Fold the axis into `width` partial results side by side, which vectorises, then halve those down to one."""
    code, axis, shape = context.code, op.integer("axis"), sources[0].shape
    width = min(shape[axis], CHUNK) if axis == row_axis(shape) else 1
    if any(source.element.is_narrow for source in sources) and op.regions[0][0].ops[0].kind not in _NEVER_ROUND:
        width = max(shape[axis] // 2, 1)  # a long chain of 16-bit sums would lose far more than a GPU's tree does
    partial_shape = with_item(shape, axis, width)
    partials = [new_buffer(code, partial_shape, source.element) for source in sources]
    inner_shape = (*[1] * axis, *partial_shape[axis:])

    with code.each(shape[:axis]) as outer:
        with code.each(inner_shape, independent=True) as inner:
            index = (*outer, *inner[axis:])
            for partial, source in zip(partials, sources, strict=True):
                code.line(f"{partial.place(index)} = {source.at(code, index)};")
        if width < shape[axis]:
            with (
                code.loop(shape[axis], start=width, step=width) as start,
                code.each(inner_shape, independent=True) as inner,
            ):
                index = (*outer, *inner[axis:])
                further = with_item(index, axis, f"({start} + {index[axis]})")
                so_far = [partial.place(index) for partial in partials]
                _combine(context, op, partials, index, so_far, [source.at(code, further) for source in sources])

    while width := width // 2:
        with code.each(with_item(shape, axis, width), independent=True) as index:
            upper = with_item(index, axis, f"({index[axis]} + {width})")
            halves = [[partial.place(half) for partial in partials] for half in (index, upper)]
            _combine(context, op, partials, index, *halves)
    return [_first_along(context, partial, axis) for partial in partials]


_NEVER_ROUND = {"maxnumf", "minnumf", "maximumf", "minimumf", "cmpf"}


def _first_along(context: Context, partial: Buffer, axis: int) -> Value:
    code, shape = context.code, partial.shape[:axis] + partial.shape[axis + 1 :]
    if math.prod(shape) == 1:
        return Uniform(
            shape=shape, element=partial.element, expression=code.let(partial.element.ctype, f"{partial.name}[0]")
        )
    if partial.shape[axis] == 1:
        return new_buffer(code, shape, partial.element, partial.name)
    result = new_buffer(code, shape, partial.element)
    with code.each(shape) as index:
        code.line(f"{result.place(index)} = {partial.place((*index[:axis], '0', *index[axis:]))};")
    return result


def _scan(context: Context, op: Op, *sources: Value) -> list[Value]:
    code, axis, shape = context.code, op.integer("axis"), sources[0].shape
    names = [code.buffer(source.element.ctype, source.count) for source in sources]
    for source, name in zip(sources, names, strict=True):
        materialize(code, source, name)
    results = [new_buffer(code, shape, source.element, name) for source, name in zip(sources, names, strict=True)]
    last = shape[axis] - 1
    if last:
        with code.each(with_item(shape, axis, last)) as index:
            steps = [f"({index[axis]} + {ahead})" for ahead in (0, 1)]
            if op.attribute("reverse") == "true":
                steps = [f"({last} - {step})" for step in steps]
            previous, current = (with_item(index, axis, step) for step in steps)
            places = [[result.place(where) for result in results] for where in (previous, current)]
            _combine(context, op, results, current, *places)
    return list(results)


HANDLERS: dict[str, Handler] = {"reduce": _reduce, "scan": _scan}
