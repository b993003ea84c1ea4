"""The types of a function's parameters, as signature.h has the compiler tell them."""

import ctypes
import itertools
import re
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from ..errors import CompileError

_SIZES = {"bool": 1, "char": 1, "short": 2, "half": 2, "bfloat16": 2, "int": 4, "uint": 4, "unsigned": 4, "float": 4}
_SIZES |= {"double": 8, "long": 8, "size_t": 8}
_SIZES |= {f"{sign}int{bits}_t": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)}


def size_of(name: str) -> int | None:
    """For a type whose name alone tells it: `float`, `half2`, `__nv_bfloat16`."""
    found = re.fullmatch(r"(?:__)?(?:nv_)?(\w+?)([234]?)", name)
    return _SIZES[found[1]] * int(found[2] or 1) if found and found[1] in _SIZES else None


class Kind(IntEnum):
    OTHER = 0
    VOID = 1
    BOOL = 2
    SIGNED = 3
    UNSIGNED = 4
    FLOAT = 5
    HALF = 6
    BFLOAT16 = 7
    FLOAT8_E4M3 = 8
    FLOAT8_E5M2 = 9
    STREAM = 10


@dataclass(frozen=True)
class Type:
    """Of a pointer, the other fields describe what it points to."""

    kind: Kind
    lanes: int
    """4 for a float4."""
    is_pointer: bool
    size: int

    @classmethod
    def decode(cls, code: int) -> "Type":
        return cls(Kind(code & 15), code >> 4 & 7, bool(code >> 7 & 1), code >> 8)


def open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(f"The library does not load: {str(error).replace(f'{path}: ', '')}") from None


class _Export(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("call", ctypes.c_void_p), ("codes", ctypes.POINTER(ctypes.c_int)))


@dataclass(frozen=True)
class Export:
    """A function in a shared library."""

    address: int
    call: int
    """The address of a function that calls it, with arguments from an array of 8-byte slots."""
    types: list[Type]

    @classmethod
    def read(cls, library: ctypes.CDLL, number: int) -> "Export":
        describe = library[f"kernellab_export_{number}"]
        describe.restype = _Export
        export = describe()
        codes = itertools.takewhile(bool, (export.codes[at] for at in itertools.count()))
        return cls(export.address, export.call, [Type.decode(code) for code in codes])
