"""The machine code of a compiled kernel, as nvdisasm lists it."""

import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .. import host
from ..cache import cached
from ..errors import Unsupported
from .binary import Binary
from .compiler import run_tool
from .toolkit import find_nvcc

_FLAGS = ["--print-code", "--print-line-info-ptx", "--print-instruction-encoding", "--no-dataflow"]
_ITEM = re.compile(
    r'(?m)//## File "\.nv_debug_ptx_txt[^"]*", line (?P<line>\d+)|^(?!\.text\.)(?P<label>\S+):$'
    r"|(?P<whole>/\*[0-9a-f]{4,}\*/\s*(?P<text>.*?)\s*;)\s*/\* 0x\w+ \*/\s*/\* 0x(?P<high>\w+) \*/"
)
_NO_SCOREBOARD = 6


@dataclass(frozen=True)
class Instruction:
    text: str
    listed: str
    """With its address."""
    ptx_line: int
    """0 in the subroutines for division and the like."""
    control: int
    """The bits with which ptxas has scheduled it."""

    @functools.cached_property
    def opcode(self) -> str:
        return re.sub(r"^@\S+\s+", "", self.text).partition(" ")[0]

    @property
    def stall(self) -> int:
        """The cycles until its warp may issue again."""
        return max(self.control & 15, 1)

    @property
    def scoreboard(self) -> int | None:
        """That which says when its result has come, if that takes a varying time."""
        return number if (number := self.control >> 5 & 7) < _NO_SCOREBOARD else None

    @property
    def awaited(self) -> Iterator[int]:
        return (number for number in range(_NO_SCOREBOARD) if self.control >> 11 + number & 1)


def machine_code(binary: Binary) -> list[Instruction | str]:
    """Its instructions and labels."""
    return _machine_code(binary.cubin, binary.symbol)


@functools.lru_cache(16)
def _machine_code(cubin: bytes, symbol: str) -> list[Instruction | str]:
    sections = re.split(r"(?m)^//-{5,} \.text\.(\S+) +-+$", _disassembled(cubin))
    own = dict(zip(sections[1::2], sections[2::2], strict=True)).get(symbol)
    if own is None:
        raise Unsupported(f"nvdisasm does not list {symbol}.")
    items: list[Instruction | str] = []
    line = 0
    for found in _ITEM.finditer(own):
        if found["line"]:
            line = int(found["line"])
        elif found["label"]:
            line = 0 if found["label"].startswith("$") else line
            items.append(found["label"])
        else:
            items.append(
                Instruction(" ".join(found["text"].split()), found["whole"], line, int(found["high"], 16) >> 41)
            )
    return items


def _disassembled(cubin: bytes) -> str:
    complaint = "nvdisasm is not installed. It comes with Triton, and with the CUDA toolkit."
    for tool in _disassemblers():
        try:
            folder = cached("nvdisasm", [tool, _FLAGS, cubin.hex()], functools.partial(_disassemble, tool, cubin))
            return (folder / "sass").read_text(encoding="utf-8")
        except (Unsupported, OSError) as error:
            complaint = f"{tool} failed: {error}"
    raise Unsupported(complaint)


def _disassemble(tool: str, cubin: bytes, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        Path(aside, "cubin").write_bytes(cubin)
        done = run_tool([tool, *_FLAGS, "cubin"], Path(aside))
    if done.returncode or ".text." not in done.stdout:
        raise Unsupported(done.stdout.strip()[-300:])
    (folder / "sass").write_text(done.stdout, encoding="utf-8")


def _disassemblers() -> list[str]:
    """Every nvdisasm that is installed, as an older one may not read what a newer compiler made."""
    found: list[str | Path | None] = []
    if host.has_triton():
        import triton

        # Asking triton.knobs would start the tool once more, which takes as long as the disassembly.
        found += [os.environ.get("TRITON_NVDISASM_PATH"), Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"]
    with suppress(Unsupported):
        found.append(find_nvcc().path.with_name("nvdisasm"))
    return list(dict.fromkeys(filter(None, (shutil.which(tool) for tool in [*found, "nvdisasm"] if tool))))
