"""C for the functions of NVIDIA's libdevice, as templates like those of `elementwise`."""

import re
from collections.abc import Sequence

from .elements import Element, NotLowered

# These have a namesake in c/functions.h, in the C library, and in c/libdevice.h.
_VECTORISED = "ceil cos erf exp exp2 floor fma fmod log log2 sin sqrt tanh"
_IN_C = """acos acosh asin asinh atan atan2 atanh cbrt copysign cosh erfc exp10 expm1 fabs fdim hypot ilogb j0 j1 jn
    ldexp lgamma llrint llround log10 log1p logb nearbyint nextafter pow remainder rint round scalbn sinh tan tgamma
    trunc y0 y1 yn"""
_SPECIAL = "cospi cyl_bessel_i0 cyl_bessel_i1 erfcinv erfcx erfinv sinpi"
_NORMS = {"3d": "__builtin_hypot(__builtin_hypot({0}, {1}), {2})"}
_NORMS["4d"] = f"__builtin_hypot({_NORMS['3d']}, {{3}})"
_OF_FLOATS = {
    "rsqrt": "1 / sqrt_$t({0})",
    "frsqrt_rn": "1 / sqrt_f64({0})",
    "rcbrt": "1 / __builtin_cbrt({0})",
    "rhypot": "1 / __builtin_hypot({0}, {1})",
    **{f"norm{name}": norm for name, norm in _NORMS.items()},
    **{f"rnorm{name}": f"1 / {norm}" for name, norm in _NORMS.items()},
    "normcdf": "__builtin_erfc({0} * -0.7071067811865476) / 2",
    "normcdfinv": "kl_erfcinv(2.0 * {0}) * -1.4142135623730951",
    "powi": "__builtin_pow({0}, {1})",
    "fdivide": "{0} / {1}",
    "saturate": "{0} > 1 ? 1 : {0} > 0 ? {0} : 0",
    "rcp64h": "f64_value(f64_bits(1 / f64_value(f64_bits({0}) >> 32 << 32)) >> 32 << 32)",
    **dict.fromkeys(("isnan", "isnand"), "{0} != {0}"),
    **dict.fromkeys(("isinf", "isinfd"), "abs_$t({0}) == __builtin_inf()"),
    **dict.fromkeys(("finite", "isfinited"), "abs_$t({0}) < __builtin_inf()"),
    **dict.fromkeys(("signbit", "signbitd"), "${t}_bits({0}) >> ($bits - 1)"),
}
_OF_BITS = {
    **dict.fromkeys(("abs", "llabs"), "{0} < 0 ? -$w{0} : $w{0}"),
    **dict.fromkeys(("clz", "clzll"), "{0} ? __builtin_clzll($u{0}) - (64 - $bits) : $bits"),
    **dict.fromkeys(("ffs", "ffsll"), "__builtin_ffsll($u{0})"),
    **dict.fromkeys(("popc", "popcll"), "__builtin_popcountll($u{0})"),
    **dict.fromkeys(("brev", "brevll"), "kl_reversed($u{0}) >> (64 - $bits)"),
    "byte_perm": "kl_permuted($u{0} | (u64)$u{1} << 32, {2})",
    "mulhi": "(i64){0} * {1} >> 32",
    "mul64hi": "(__int128){0} * {1} >> 64",
    **dict.fromkeys(("umulhi", "umul64hi"), "high_product_$t({0}, {1})"),
    "mul24": "(u32)((i32)($u{0} << 8) >> 8) * ((i32)($u{1} << 8) >> 8)",
    "umul24": "($u{0} & 0xffffff) * ($u{1} & 0xffffff)",
    "hadd": "((i64){0} + {1}) >> 1",
    "rhadd": "((i64){0} + {1} + 1) >> 1",
    "uhadd": "((u64)$u{0} + $u{1}) >> 1",
    "urhadd": "((u64)$u{0} + $u{1} + 1) >> 1",
    "sad": "$u MAX({0}, {1}) - MIN({0}, {1}) + {2}",
    "usad": "MAX($u{0}, $u{1}) - MIN($u{0}, $u{1}) + {2}",
    **dict.fromkeys(("float_as_int", "float_as_uint"), "f32_bits({0})"),
    **dict.fromkeys(("int_as_float", "uint_as_float"), "f32_value({0})"),
    **dict.fromkeys(("double_as_longlong", "double2loint"), "f64_bits({0})"),
    "double2hiint": "f64_bits({0}) >> 32",
    "longlong_as_double": "f64_value({0})",
    "hiloint2double": "f64_value((u64)$u{0} << 32 | $u{1})",
}
_ARITHMETIC = {"add": "x + y", "sub": "x - y", "mul": "x * y", "div": "x / y", "rcp": "1 / x", "sqrt": "sqrt_$t(x)"}
_ARITHMETIC |= dict.fromkeys(("ma", "maf"), "fma_$t(x, y, z)")
_TO_WHOLE = {"n": "rint", "z": "trunc", "d": "floor", "u": "ceil"}


def template(symbol: str, result: Element, operands: Sequence[Element]) -> str:
    name = re.sub(r"^__nv_(fast_)?", "", symbol)
    base = name.removesuffix("f") if result.name == "f32" or operands[0].name == "f32" else name
    arguments = ", ".join(f"{{{number}}}" for number in range(len(operands)))
    if known := _OF_BITS.get(name) or _OF_FLOATS.get(base):
        return known
    if base in _VECTORISED.split():
        return f"{base}_$t({arguments})"
    if base in _IN_C.split():
        return f"{name}({arguments})"
    if base in _SPECIAL.split():
        return f"kl_{base}({arguments})"
    if directed := re.fullmatch(r"(?:(\w+)2(\w+)|[fd](\w+))_r([nzdu])", name):
        source, target, operation, mode = directed.groups()
        if target and not result.is_float:
            return saturating(result, signed=target[0] != "u").replace("{0}", f"__builtin_{_TO_WHOLE[mode]}({{0}})")
        if source or operation in _ARITHMETIC:
            kind = operands[0].unsigned if source and source[0] == "u" else "$t"
            padded = ", ".join([arguments, *["0"] * (3 - len(operands))])
            return f"DIRECTED({mode}, {result.ctype}, {kind}, {_ARITHMETIC.get(operation, 'x')}, {padded})"
    raise NotLowered(f"the external function {symbol}")


def saturating(result: Element, signed: bool) -> str:
    """A GPU clamps what does not fit 32 or 64 bits and makes NaN zero; narrower types are then cut from 32."""
    bits = max(result.bits, 32)
    target, end = (f"i{bits}", 2 ** (bits - 1)) if signed else (f"u{bits}", 2**bits)
    inside = f"({target})({{0}} > {-end if signed else 0}.0f ? {{0}} : {-end if signed else 0}.0f)"
    return f"{{0}} != {{0}} ? 0 : {{0}} >= {end}.0f ? ({target}){end - 1}ULL : {inside}"
