"""What an instruction of SASS or PTX does, as far as it matters for speed."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

_TENSOR_CORE = re.compile(r"([HIDBQO]G?MMA|UTC\w*MMA|mma|wmma\.mma|wgmma\.mma_async|tcgen05\.mma)(\.|$)")
_BULK_LOAD = re.compile(r"UTMALDG|UBLKCP\.S\.G|cp\.async\.bulk[\w.]*\.shared[\w:]*\.global")
_BULK_STORE = re.compile(r"UTMASTG|UTMAREDG|UBLKCP\.G\.S|cp\.async\.bulk[\w.]*\.global\.shared")


@dataclass(frozen=True)
class Access:
    """Of global memory."""

    direction: Literal["load", "store"]
    bits: int | None
    """Per thread. None for a bulk copy by the tensor memory accelerator."""


# A view asks about each instruction several times.
_remembered = functools.lru_cache(maxsize=1 << 15)


@_remembered
def opcode(text: str) -> str:
    """With its modifiers, and without its predicate."""
    return re.sub(r"^@\S+\s+", "", text).partition(" ")[0]


@_remembered
def uses_tensor_cores(text: str) -> bool:
    return bool(_TENSOR_CORE.match(opcode(text)))


@_remembered
def uses_local_memory(text: str) -> bool:
    return bool(re.match(r"(LDL|STL|ld\.local|st\.local)\b", opcode(text)))


@_remembered
def global_access(text: str) -> Access | None:
    code = opcode(text)
    name, *modifiers = code.split(".")
    if _BULK_LOAD.match(code) or _BULK_STORE.match(code):
        return Access("load" if _BULK_LOAD.match(code) else "store", None)
    if name in ("LDG", "LDGSTS", "STG"):
        widths = (int(found[1]) for each in modifiers if (found := re.fullmatch(r"[US]?(8|16|64|128|256)", each)))
        return Access("store" if name == "STG" else "load", next(widths, 32))
    if name in ("ld", "st") and "global" in modifiers and (bits := re.search(r"\.[bsuf](\d+)$", code)):
        lanes = re.search(r"\.v(\d)\b", code)
        return Access("load" if name == "ld" else "store", int(bits[1]) * int(lanes[1] if lanes else 1))
    if re.match(r"cp\.async\.c[ag]\b", code) and (size := re.search(r"\], *(0x[0-9a-f]+|\d+)", text)):
        return Access("load", 8 * int(size[1], 0))
    return None
