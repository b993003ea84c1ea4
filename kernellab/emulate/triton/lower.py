"""TTIR to C: one function that runs one program of the grid."""

from dataclasses import dataclass

from . import atomics, control, indexing, memory, products, reductions, shapes
from .code import string_literal
from .context import Context, Handler, Site
from .elements import NotLowered
from .elementwise import recipe
from .ir import Module, Op
from .native import USES_LIBDEVICE
from .rows import materialize
from .values import UNKNOWN_ROOT, Map, Uniform, Value, scalar

_MAX_STREAMS = 4


@dataclass(frozen=True)
class Lowered:
    source: str
    sites: list[Site]
    written: list[bool]
    """For each argument, whether the kernel may write through it."""
    read: list[bool]
    """And whether it surely reads through it."""
    makes_pointers: bool
    """Whether it has pointers that were made from integers, and so may rightly leave its arguments."""


def lower(ttir: str) -> Lowered:
    context = Context(Module(ttir), _HANDLERS)
    code, kernel = context.code, context.module.kernel
    arguments = []
    for number, ref in enumerate(kernel.regions[0][0].arguments):
        element, bits = ref.element, f"P->arguments[{number}].value"
        value = element.rounded(f"f64_value({bits})") if element.is_float else bits
        arguments.append(scalar(code, element, value, str(number) if element.pointee else UNKNOWN_ROOT))
    control.inline(context, kernel, arguments)
    buffers = "".join(f"    {buffer}\n" for buffer in code.buffers)
    prefetches = "".join(f"    {statement}\n" for statement in context.prefetches[:_MAX_STREAMS])
    kinds = {ref.producer.kind for ref in context.values if ref.producer}
    source = USES_LIBDEVICE * ("extern_elementwise" in kinds) + (
        f"typedef struct {{\n    char never_empty;\n{buffers}}} Scratch;\n\n"
        "const i64 scratch_bytes = sizeof(Scratch);\n\n"
        f"INLINE void fetch_ahead(Scratch *S, int start) {{\n{prefetches}}}\n\n"
        f"void program(Program *restrict P, Scratch *restrict S) {{\n{code.text()}\n}}\n"
    )
    anywhere = not all(root.isdecimal() for root in context.written_roots)
    written = [anywhere or str(number) in context.written_roots for number in range(len(arguments))]
    read = [str(number) in context.read_roots for number in range(len(arguments))]
    return Lowered(source, context.sites, written, read, makes_pointers="int_to_ptr" in kinds)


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
    if context.fusion.should_keep(op.result, value):
        return materialize(code, value, context.destinations.get(op.result))
    return value


def _root(context: Context, op: Op, operands: tuple[Value, ...]) -> str:
    if op.kind != "select":
        return operands[0].root
    condition, one, other = operands
    if one.root == other.root:
        return one.root
    if isinstance(condition, Uniform):
        return context.code.let("int", f"{condition.expression} ? {one.root} : {other.root}")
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
    **atomics.HANDLERS,
    **control.HANDLERS,
    **indexing.HANDLERS,
    **memory.HANDLERS,
    **products.HANDLERS,
    **reductions.HANDLERS,
    **shapes.HANDLERS,
    "elementwise": _elementwise,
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
