"""What matters about a compiled kernel, in words."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from ..analysis.asm.instructions import global_access, opcode, uses_local_memory, uses_tensor_cores
from ..analysis.asm.result import Entry
from ..analysis.occupancy import Resource
from ..errors import plural
from .blocks import Line, Tone, Words

_MAX_LISTED = 6
_LOW_OCCUPANCY = 0.25
_WIDE_BITS = 128


def percent(share: float) -> str:
    return f"{share:.0%}"


def findings(entry: Entry) -> Iterator[Line]:
    yield _occupancy(entry)
    yield from _idle_multiprocessors(entry)
    yield _spills(entry)
    yield _tensor_cores(entry)
    yield _accesses(entry)


def _line(lead: str, tone: Tone, *rest: str) -> Line:
    return Line(Words(lead, tone), Words(" ".join(filter(None, rest))))


def _occupancy(entry: Entry) -> Line:
    if entry.refusal:
        return _line(f"It does not fit {entry.arch}:", Tone.BAD, entry.refusal)
    residency = entry.residency
    gpu = residency.architecture
    held = (
        f"A multiprocessor holds {plural(residency.blocks, 'block')} of {plural(residency.warps_per_block, 'warp')}, "
        f"{residency.warps} of its {gpu.max_warps} warps."
    )
    if residency.occupancy == 1:
        return _line("Occupancy is 100%.", Tone.GOOD, held)
    causes = {
        Resource.WARPS: "the size of its blocks",
        Resource.REGISTERS: f"registers ({entry.registers} a thread)",
        Resource.SHARED_MEMORY: f"shared memory ({entry.shared_bytes:,} bytes a block)",
        Resource.BLOCKS: f"the cap of {gpu.max_blocks} blocks",
        Resource.BARRIERS: f"barriers ({entry.barriers} a block)",
    }
    advice = ""
    if leaner := residency.with_one_more_block():
        cuts = [f"{leaner.registers} registers"] * (leaner.registers < entry.registers)
        cuts += [f"{leaner.shared_bytes:,} bytes of shared memory"] * (leaner.shared_bytes < entry.shared_bytes)
        advice = f"With at most {' and '.join(cuts)} it would be {percent(leaner.occupancy)}."
    elif Resource.BLOCKS in residency.limited_by:
        advice = "Larger blocks would raise it."
    elif Resource.WARPS in residency.limited_by:
        advice = f"A block whose warps divide {gpu.max_warps} would leave none over."
    lead = (
        f"Occupancy is {percent(entry.occupancy)}, limited by {' and '.join(causes[r] for r in residency.limited_by)}."
    )
    return _line(lead, Tone.UNSURE if entry.occupancy < _LOW_OCCUPANCY else Tone.PLAIN, held, advice)


def _idle_multiprocessors(entry: Entry) -> Iterator[Line]:
    gpu = entry.residency.architecture
    if entry.fits and entry.grid and (blocks := math.prod(entry.grid)) < gpu.multiprocessors:
        idle = (
            f"That leaves {gpu.multiprocessors - blocks} of the {gpu.gpu}'s {gpu.multiprocessors} multiprocessors idle."
        )
        yield _line(f"The grid has only {plural(blocks, 'block')}.", Tone.UNSURE, idle)


def _spills(entry: Entry) -> Line:
    where = _where(entry, uses_local_memory)
    if entry.spill_bytes or entry.spill_load_bytes:
        amount = f"A thread stores {entry.spill_bytes:,} bytes to local memory and loads {entry.spill_load_bytes:,}"
        remedy = "Try smaller tiles or more warps." if entry.ttgir else "Keep fewer values alive, or loosen its bounds."
        return _line("Registers spill.", Tone.BAD, f"{amount}{where}.", remedy)
    if entry.local_bytes:
        cause = "An array that is indexed at run time, or a call, needs that."
        return _line(
            "No spills,", Tone.UNSURE, f"but a thread has {entry.local_bytes:,} bytes of local memory{where}.", cause
        )
    return _line("No spills.", Tone.GOOD)


def _tensor_cores(entry: Entry) -> Line:
    used = Counter(opcode(each.text) for each in entry.instructions if uses_tensor_cores(each.text))
    if not used:
        if "tt.dot" not in (entry.ttir or ""):
            return _line("No tensor cores.", Tone.PLAIN)
        why = 'That is so for input_precision="ieee", and for a dtype that Triton has no such instruction for.'
        return _line("No tensor cores,", Tone.UNSURE, f"though it has a tl.dot. {why}")
    listed = _listed([f"{count} × {name}" for name, count in used.most_common()])
    rounding = "TF32 keeps 10 of float32's 23 bits of fraction." * any("tf32" in name.lower() for name in used)
    columns = entry.tensor_memory_columns
    memory = f"A block takes {columns} of 512 columns of tensor memory, which occupancy does not count." * bool(columns)
    return _line("Tensor cores are used:", Tone.GOOD, f"{listed}{_where(entry, uses_tensor_cores)}.", rounding, memory)


def _accesses(entry: Entry) -> Line:
    counts = Counter(filter(None, (global_access(each.text) for each in entry.instructions)))
    if not counts:
        return _line("No loads or stores of global memory.", Tone.PLAIN)
    parts = []
    for direction in ("load", "store"):
        own = sorted(
            (each for each in counts if each.direction == direction), key=lambda each: -(each.bits or math.inf)
        )
        widths = [f"{counts[each]} {f'of {each.bits} bits' if each.bits else 'in bulk by TMA'}" for each in own]
        parts += [f"{direction.capitalize()}s: {', '.join(widths)}."] * bool(widths)
    if not any(each.bits and each.bits < _WIDE_BITS for each in counts):
        return _line("All global accesses are 128 bits or wider.", Tone.GOOD, *parts)

    def is_narrow(text: str) -> bool:
        return bool((access := global_access(text)) and access.bits and access.bits < _WIDE_BITS)

    if any(not each.bits or each.bits >= _WIDE_BITS for each in counts):
        lead = "Some global accesses are 128-bit."
        parts.append(f"The narrower ones are{where[1:]}." if (where := _where(entry, is_narrow)) else "")
    else:
        lead = "No 128-bit global accesses."
    if entry.unaligned:
        parts.append(f"Triton widens only what it knows to be aligned, and these are not multiples of 16: "
                     f"{_listed(entry.unaligned)}.")  # fmt: skip
    return _line(lead, Tone.UNSURE if entry.unaligned else Tone.PLAIN, *parts)


def _where(entry: Entry, fits: Callable[[str], bool]) -> str:
    indices = sorted({each.source for each in entry.instructions if each.source is not None and fits(each.text)})
    has_parts = len({line.origin for line in entry.source}) > 1
    lines = [f"{line.number}" + f" of {line.origin}" * has_parts for line in map(entry.source.__getitem__, indices)]
    return f", on line{'s' * (len(lines) > 1)} {_listed(lines)}" if lines else ""


def _listed(items: list[str]) -> str:
    more = len(items) - _MAX_LISTED
    return ", ".join(items[:_MAX_LISTED]) + f" and {more} more" * (more > 0)
