"""Reading what the compilers give: the kind of an instruction, ptxas's log, and listings of PTX and SASS.

A listing has each instruction with the user's line of source that it came from.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ...cuda.binary import Binary, Place, source_places
from ...cuda.sass import machine_code

_TENSOR_CORE = re.compile(r"([HIDBQO]G?MMA|UTC\w*MMA|mma|wmma\.mma|wgmma\.mma_async|tcgen05\.mma)(\.|$)")
_BULK_LOAD = re.compile(r"UTMALDG|UBLKCP\.S\.G|cp\.async\.bulk[\w.]*\.shared[\w:]*\.global")
_BULK_STORE = re.compile(r"UTMASTG|UTMAREDG|UBLKCP\.G\.S|cp\.async\.bulk[\w.]*\.global\.shared")
_FUNCTION = re.compile(r"^(?:\.\w+\s+)*\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^;{]*\{", re.M)


@dataclass(frozen=True)
class Access:
    """A load from global memory, or a store to it."""

    direction: Literal["load", "store"]
    bits: int | None
    """Per thread. None for a bulk copy by the tensor memory accelerator."""


# The view asks about each instruction several times.
_cached = functools.lru_cache(maxsize=1 << 15)


@_cached
def opcode(text: str) -> str:
    """With its modifiers, and without its predicate."""
    return re.sub(r"^@\S+\s+", "", text).partition(" ")[0]


@_cached
def uses_tensor_cores(text: str) -> bool:
    return bool(_TENSOR_CORE.match(opcode(text)))


@_cached
def uses_local_memory(text: str) -> bool:
    return bool(re.match(r"(LDL|STL|ld\.local|st\.local)\b", opcode(text)))


@_cached
def global_access(text: str) -> Access | None:
    code = opcode(text)
    name, *modifiers = code.split(".")
    if _BULK_LOAD.match(code) or _BULK_STORE.match(code):
        return Access("load" if _BULK_LOAD.match(code) else "store", None)
    if name in ("LDG", "LDGSTS", "STG"):
        widths = (
            int(found[1]) for modifier in modifiers if (found := re.fullmatch(r"[US]?(8|16|64|128|256)", modifier))
        )
        return Access("store" if name == "STG" else "load", next(widths, 32))
    if name in ("ld", "st") and "global" in modifiers and (bits := re.search(r"\.[bsuf](\d+)$", code)):
        lanes = re.search(r"\.v(\d)\b", code)
        return Access("load" if name == "ld" else "store", int(bits[1]) * int(lanes[1] if lanes else 1))
    if re.match(r"cp\.async\.c[ag]\b", code) and (size := re.search(r"\], *(0x[0-9a-f]+|\d+)", text)):
        return Access("load", 8 * int(size[1], 0))
    return None


@dataclass(frozen=True)
class Listing:
    text: str
    lines: list[tuple[str, Place | None]]


class Ptx:
    """Reads a kernel's instructions and their source lines from its module's PTX."""

    def __init__(self, binary: Binary) -> None:
        self._binary = binary
        self.places = {at: place for at, (place, _) in enumerate(source_places(binary.ptx, binary.locate), 1)}
        """The source line for each line of the module's PTX."""

    @functools.cached_property
    def listing(self) -> Listing:
        """The kernel and the functions that it calls. The text keeps the module's declarations too."""
        ptx, symbol = self._binary.ptx, self._binary.symbol
        spans = dict(_functions(ptx))
        reached = [symbol]
        for name in reached:
            words = dict.fromkeys(re.findall(r"[\w$]+", ptx[spans[name]]))
            reached += [word for word in words if word in spans and word not in reached]
        lines: list[tuple[str, Place | None]] = []
        for name in reached:
            first = ptx.count("\n", 0, spans[name].start) + 1
            if name != symbol:
                lines.append((f"{name}:", None))
            lines += [(text, self.places[first + at]) for at, text in _statements(ptx[spans[name]])]
        for span in reversed([span for name, span in spans.items() if name not in reached]):
            ptx = ptx[: span.start] + ptx[span.stop :]
        return Listing(re.sub(r"(?m)^\s*// \.(globl|weak).*\n", "", ptx), lines)


def _functions(ptx: str) -> Iterator[tuple[str, slice]]:
    for head in _FUNCTION.finditer(ptx):
        depth = 1
        for mark in re.compile(r"//.*|[{}]").finditer(ptx, head.end()):
            if not (depth := depth + {"{": 1, "}": -1}.get(mark[0], 0)):
                yield head[1], slice(head.start(), mark.end())
                break


def _statements(function: str) -> Iterator[tuple[int, str]]:
    """Instructions and labels, each with the line on which it ends. A call takes several lines."""
    pending, is_in_body = "", False
    for at, line in enumerate(function.split("\n")):
        code = " ".join(line.partition("//")[0].split())
        if not is_in_body or code.startswith((".loc", ".pragma")):
            is_in_body = is_in_body or code.endswith("{")
            continue
        *done, pending = re.split(r";|(?<=\w:)(?=\s|$)(?<!::)", f"{pending} {code}")
        for text in (statement.lstrip("{} ").strip() for statement in done):
            if text and not text.startswith((".", "$L__tmp", "$L__func")):
                yield at, text


def sass(binary: Binary, ptx: Ptx) -> Listing:
    """Source lines are found through the PTX, which knows more of them than the cubin's own table."""
    kept: list[str] = []
    lines: list[tuple[str, Place | None]] = []
    products = [place for text, place in ptx.listing.lines if uses_tensor_cores(text)]
    product = next(iter(products), None)
    for item in machine_code(binary):
        if isinstance(item, str):
            kept.append(f"{item}:")
            lines += [(f"{item.rpartition('$')[2]}:", None)] if item != binary.symbol else []
            continue
        place = ptx.places.get(item.ptx_line)
        product = place if place in products else product
        kept.append(item.listed)
        # ptxas gives wgmma's instructions no line, so they would take that of whatever it has put before them.
        lines.append((item.text, product if uses_tensor_cores(item.text) else place))
    return Listing("\n".join(kept) + "\n", _without_padding(lines))


def _without_padding(lines: list[tuple[str, Place | None]]) -> list[tuple[str, Place | None]]:
    """The code ends with a branch to itself, and is filled up with NOPs."""
    while lines and (lines[-1][0] == "NOP" or lines[-1][0].endswith(":")):
        lines.pop()
    is_trap = len(lines) > 1 and lines[-1][0] == f"BRA `({lines[-2][0][:-1]})"
    return lines[:-2] if is_trap else lines
