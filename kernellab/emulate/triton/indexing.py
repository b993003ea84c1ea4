"""Operations in which the values of a tile decide which elements are touched."""

from .code import with_item
from .context import Context, Handler
from .ir import Op
from .rows import materialize
from .values import Value, new_buffer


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


HANDLERS: dict[str, Handler] = {"gather": _gather, "histogram": _histogram}
