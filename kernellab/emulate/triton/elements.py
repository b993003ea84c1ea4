"""TTIR's element types and how C holds them.

Floats narrower than 32 bits are computed as `float` and rounded after every operation, which is what torch does.
"""

import functools
import re
from dataclasses import dataclass

_BITS = {
    **{"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64},
    **{"f8E5M2": 8, "f8E4M3FN": 8, "bf16": 16, "f16": 16, "f32": 32, "f64": 64},
}


class NotLowered(Exception):
    """Something that the CPU back end cannot translate. `lower` adds the source line."""


@dataclass(frozen=True)
class Element:
    name: str
    bits: int
    pointee: "Element | None" = None

    @property
    def bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def is_float(self) -> bool:
        return self.name[0] in "fb"

    @property
    def is_narrow(self) -> bool:
        return self.is_float and self.bits < 32

    @property
    def ctype(self) -> str:
        """The type that arithmetic is done in. A pointer is an address."""
        if self.is_float:
            return "f64" if self.bits == 64 else "f32"
        return "i64" if self.pointee else self.name

    @property
    def stored(self) -> str:
        """The type in memory."""
        return self.unsigned if self.is_narrow else self.ctype

    @property
    def unsigned(self) -> str:
        return f"u{self.bytes * 8}"

    def from_bits(self, bits: str) -> str:
        return f"{self.name}_value({bits})" if self.is_float else f"({self.ctype})({bits})"

    def to_bits(self, value: str) -> str:
        return f"{self.name}_bits({value})" if self.is_float else f"({self.unsigned})({value})"

    def unpack(self, stored: str) -> str:
        return self.from_bits(stored) if self.is_narrow else stored

    def pack(self, value: str) -> str:
        return self.to_bits(value) if self.is_narrow else value

    def rounded(self, value: str) -> str:
        if self.is_narrow:
            return f"{self.name}_round({value})"
        return f"({value}) & 1" if self.bits == 1 else value

    def literal(self, text: str) -> str:
        if text in ("true", "false"):
            return str(int(text == "true"))
        if not self.is_float:
            value = int(text, 0)
            return f"({self.ctype}){value % 2**64}ULL" if not 0 <= value < 2**31 else f"({self.ctype}){value}"
        if text.startswith("0x"):  # how MLIR prints what has no short decimal form
            return self.from_bits(f"{text}ULL")
        return self.rounded(f"({text}{'' if self.bits == 64 else 'f'})")


@functools.cache
def element(name: str) -> Element:
    if pointer := re.fullmatch(r"!tt\.ptr<(.*?)(, [^<>]*)?>", name):
        return Element("pointer", 64, element(pointer[1]))
    if name not in _BITS:
        raise NotLowered(f"the type {name}")
    return Element(name, _BITS[name])
