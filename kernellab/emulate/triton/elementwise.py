"""C for the operations that work element by element.

In a template, `{0}`, `{1}` and `{2}` are the operands; `$u` reads an integer as unsigned, `$w` also widens it so that
C's arithmetic wraps; `$t` is the operands' C type and `$bits` their width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from string import Template

from . import libdevice
from .elements import Element
from .ir import Op

_DIVISION, _FUNCTION, _ROUNDING = 6, 16, 4

# Their result is an operand or its sign changed, so it needs no rounding.
_EXACT = {
    "negf": "-{0}",
    "absf": "abs_$t({0})",
    "maxnumf": "({0} > {1}) | ({1} != {1}) ? {0} : {1}",
    "minnumf": "({0} < {1}) | ({1} != {1}) ? {0} : {1}",
    "maximumf": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimumf": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "select": "{0} ? {1} : {2}",
    "extf": "{0}",
    "andi": "{0} & {1}",
    "ori": "{0} | {1}",
    "xori": "{0} ^ {1}",
    "int_to_ptr": "{0}",
    "ptr_to_int": "{0}",
}
_CHEAP = {
    "addf": "{0} + {1}",
    "subf": "{0} - {1}",
    "mulf": "{0} * {1}",
    "fma": "fma_$t({0}, {1}, {2})",
    "floor": "floor_$t({0})",
    "ceil": "ceil_$t({0})",
    "addi": "$w{0} + $w{1}",
    "subi": "$w{0} - $w{1}",
    "muli": "$w{0} * $w{1}",
    "mulhiui": "high_product_$t({0}, {1})",
    "absi": "{0} < 0 ? -$w{0} : $w{0}",
    "maxsi": "MAX({0}, {1})",
    "minsi": "MIN({0}, {1})",
    "maxui": "MAX($u{0}, $u{1})",
    "minui": "MIN($u{0}, $u{1})",
    # A GPU shifts everything out where x86 would wrap the count.
    "shli": "$u{1} < $bits ? $w{0} << {1} : 0",
    "shrui": "$u{1} < $bits ? $w{0} >> {1} : 0",
    "shrsi": "{0} >> MIN($u{1}, $bits - 1)",
    "extsi": "{0}",
    "extui": "$u{0}",
    "trunci": "{0}",
    "truncf": "{0}",
    "sitofp": "{0}",
    "uitofp": "$u{0}",
}
_DIVISIONS = {
    "divf": "{0} / {1}",
    "precise_divf": "{0} / {1}",
    "approx_divf": "{0} / {1}",
    "sqrt": "sqrt_$t({0})",
    "precise_sqrt": "sqrt_$t({0})",
    "rsqrt": "1 / sqrt_$t({0})",
    # Masked-off lanes divide by zero all the time, and must not trap.
    "divsi": "quotient_$t({0}, {1})",
    "remsi": "$w{0} - $w quotient_$t({0}, {1}) * $w{1}",
    "divui": "{1} ? $u{0} / $u{1} : -1",
    "remui": "{1} ? $u{0} % $u{1} : $u{0}",
}
_FUNCTIONS = {
    "remf": "fmod_$t({0}, {1})",
    **{name: name + "_$t({0})" for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf")},
}

_INTEGER_PREDICATES = {
    **{"eq": "{0} == {1}", "ne": "{0} != {1}"},
    **{"slt": "{0} < {1}", "sle": "{0} <= {1}", "sgt": "{0} > {1}", "sge": "{0} >= {1}"},
    **{"ult": "$u{0} < $u{1}", "ule": "$u{0} <= $u{1}", "ugt": "$u{0} > $u{1}", "uge": "$u{0} >= $u{1}"},
}
# In MLIR's order. The unordered ones are also true for NaN.
_FLOAT_PREDICATES = {
    "false": "0",
    "oeq": "{0} == {1}",
    "ogt": "{0} > {1}",
    "oge": "{0} >= {1}",
    "olt": "{0} < {1}",
    "ole": "{0} <= {1}",
    "one": "({0} < {1}) | ({0} > {1})",
    "ord": "({0} == {0}) & ({1} == {1})",
    "ueq": "!(({0} < {1}) | ({0} > {1}))",
    "ugt": "!({0} <= {1})",
    "uge": "!({0} < {1})",
    "ult": "!({0} >= {1})",
    "ule": "!({0} > {1})",
    "une": "{0} != {1}",
    "uno": "({0} != {0}) | ({1} != {1})",
    "true": "1",
}

_SPECIAL = {"cmpi", "cmpf", "addptr", "bitcast", "fp_to_fp", "fptosi", "fptoui", "clampf", "extern_elementwise"}
KINDS = {*_EXACT, *_CHEAP, *_DIVISIONS, *_FUNCTIONS, *_SPECIAL}


@dataclass(frozen=True)
class Recipe:
    kind: str
    template: str
    cost: int


def recipe(op: Op) -> Recipe:
    result, operands = op.result.element, [operand.element for operand in op.operands]
    kind, exact = op.kind, op.kind in _EXACT or op.kind in ("bitcast", "cmpi", "cmpf", "clampf")
    if kind == "cmpi":
        kind, template = list(_INTEGER_PREDICATES.items())[op.integer("predicate")]
    elif kind in _SPECIAL:
        template = _special(op, result, operands)
    elif kind in ("extsi", "sitofp") and operands[0].bits == 1:
        template = "-{0}"
    else:
        template = (_EXACT | _CHEAP | _DIVISIONS | _FUNCTIONS)[kind]
    first = operands[0]
    unsigned = f"({first.unsigned})"
    wide = unsigned if first.bits >= 32 else f"(u32){unsigned}"
    template = Template(template).substitute(t=first.ctype, u=unsigned, w=wide, bits=first.bits)
    cost = _FUNCTION if is_costly(op) else _DIVISION if kind in _DIVISIONS else 1
    return (
        Recipe(kind, template, cost)
        if exact
        else Recipe(kind, result.rounded(template), cost + _ROUNDING * result.is_narrow)
    )


def is_costly(op: Op) -> bool:
    return op.kind in _FUNCTIONS or op.kind == "extern_elementwise"


def _special(op: Op, result: Element, operands: Sequence[Element]) -> str:
    match op.kind:
        case "cmpf":
            return list(_FLOAT_PREDICATES.values())[op.integer("predicate")]
        case "addptr" if result.pointee:
            return f"(u64){{0}} + (u64)(i64){{1}} * {result.pointee.bytes}"
        case "bitcast":
            return "{0}" if result.pointee else result.from_bits(operands[0].to_bits("{0}"))
        case "fp_to_fp":
            if op.attribute("rounding") != "0":
                return "{0}"
            narrowed = "f32_toward_zero({0})" if operands[0].bits == 64 else "{0}"
            return f"{result.name}_toward_zero({narrowed})" if result.is_narrow else narrowed
        case "fptosi" | "fptoui":
            return libdevice.saturating(result, signed=op.kind == "fptosi")
        case "clampf":
            low = "{0} > {1} ? {0} : {1}" if op.attribute("propagateNan") == "0" else "{0} < {1} ? {1} : {0}"
            return f"({low}) > {{2}} ? {{2}} : ({low})"
    return libdevice.template(op.string("symbol"), result, operands)
