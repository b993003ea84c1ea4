"""Showing `asm`'s result: first the findings about a kernel in words, then the page, then its listings."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from ...cuda.gpus import Resource
from ...errors import clipped, first_few, plural
from ...views.blocks import (
    Banner,
    Block,
    Line,
    Listing,
    Pair,
    Section,
    SideBySide,
    Table,
    Tone,
    Words,
    note,
    render_html,
)
from ...views.show import ROOM, VIEWS, View
from .listings import global_access, opcode, uses_local_memory, uses_tensor_cores
from .result import Assembly, Entry, Instruction, SourceLine

_MAX_LISTED = 6
_LOW_OCCUPANCY = 0.25
_WIDE_BITS = 128
_MAX_ENTRIES, _MAX_CONFIGS, _MAX_NAME, _MAX_LINE, _MAX_NOTE = 24, 40, 100, 160, 1000
_MAX_INSTRUCTIONS, _UNFOLDED = 2400, 4
_TEXT_LINES, _TEXT_ENTRIES, _TEXT_WIDTH = 30, 3, 60


# The findings: a line each on occupancy, the grid, spills, tensor cores and global memory.


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _findings(entry: Entry) -> Iterator[Line]:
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
        cuts = []
        if leaner.registers < entry.registers:
            cuts.append(f"{leaner.registers} registers")
        if leaner.shared_bytes < entry.shared_bytes:
            cuts.append(f"{leaner.shared_bytes:,} bytes of shared memory")
        advice = f"With at most {' and '.join(cuts)} it would be {_percent(leaner.occupancy)}."
    elif Resource.BLOCKS in residency.limited_by:
        advice = "Larger blocks would raise it."
    elif Resource.WARPS in residency.limited_by:
        advice = f"A block whose warps divide {gpu.max_warps} would leave none over."
    lead = (
        f"Occupancy is {_percent(entry.occupancy)}, limited by {' and '.join(causes[r] for r in residency.limited_by)}."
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
    used = Counter(
        opcode(instruction.text) for instruction in entry.instructions if uses_tensor_cores(instruction.text)
    )
    if not used:
        if "tt.dot" not in (entry.ttir or ""):
            return _line("No tensor cores.", Tone.PLAIN)
        why = 'That is so for input_precision="ieee", and for a dtype that Triton has no such instruction for.'
        if entry.residency.architecture.capability < 80:
            why = f"Triton uses them only from sm_80 on. On the {entry.residency.architecture.gpu}, CUDA's wmma does."
        return _line("No tensor cores,", Tone.UNSURE, f"though it has a tl.dot. {why}")
    listed = first_few([f"{count} × {name}" for name, count in used.most_common()], _MAX_LISTED)
    parts = [f"{listed}{_where(entry, uses_tensor_cores)}."]
    if any("tf32" in name.lower() for name in used):
        parts.append("TF32 keeps 10 of float32's 23 bits of fraction.")
    if columns := entry.tensor_memory_columns:
        parts.append(f"A block takes {columns} of 512 columns of tensor memory, which occupancy does not count.")
    return _line("Tensor cores are used:", Tone.GOOD, *parts)


def _accesses(entry: Entry) -> Line:
    counts = Counter(filter(None, (global_access(instruction.text) for instruction in entry.instructions)))
    if not counts:
        return _line("No loads or stores of global memory.", Tone.PLAIN)
    parts = []
    for direction in ("load", "store"):
        own = sorted(
            (access for access in counts if access.direction == direction),
            key=lambda access: -(access.bits or math.inf),
        )
        widths = [f"{counts[access]} {f'of {access.bits} bits' if access.bits else 'in bulk by TMA'}" for access in own]
        if widths:
            parts.append(f"{direction.capitalize()}s: {', '.join(widths)}.")
    if not any(access.bits and access.bits < _WIDE_BITS for access in counts):
        return _line("All global accesses are 128 bits or wider.", Tone.GOOD, *parts)

    def is_narrow(text: str) -> bool:
        return bool((access := global_access(text)) and access.bits and access.bits < _WIDE_BITS)

    if any(not access.bits or access.bits >= _WIDE_BITS for access in counts):
        lead = "Some global accesses are 128-bit."
        parts.append(f"The narrower ones are{where[1:]}." if (where := _where(entry, is_narrow)) else "")
    else:
        lead = "No 128-bit global accesses."
    if entry.unaligned:
        parts.append(f"Triton widens only what it knows to be aligned, and these are not multiples of 16: "
                     f"{first_few(entry.unaligned, _MAX_LISTED)}.")  # fmt: skip
    return _line(lead, Tone.UNSURE if entry.unaligned else Tone.PLAIN, *parts)


def _where(entry: Entry, is_wanted: Callable[[str], bool]) -> str:
    """The source lines of some instructions, as ", on lines 3, 4"."""
    indices = {instruction.source for instruction in entry.instructions if is_wanted(instruction.text)}
    lines = [entry.source[at] for at in sorted(at for at in indices if at is not None)]
    if not lines:
        return ""
    has_parts = len({line.origin for line in entry.source}) > 1
    numbers = [f"{line.number} of {line.origin}" if has_parts else str(line.number) for line in lines]
    return f", on {'lines' if len(lines) > 1 else 'line'} {first_few(numbers, _MAX_LISTED)}"


# The page, as text and as HTML.


def _text_page(subject: Assembly | Entry) -> Iterator[Block]:
    entries = _entries(subject)[:_MAX_ENTRIES]
    yield _headline(subject)
    yield _figures(entries)
    for entry in entries[:_TEXT_ENTRIES]:
        if len(entries) > 1:
            yield Line(Words(f"{_name(entry)}:"))
        yield from _about(entry)
        yield _busiest_lines(entry)
    if len(entries) > _TEXT_ENTRIES:
        yield note("Print an entry to see the same of the others.")
    yield from _notes(subject)


def _fitted_html(subject: Assembly | Entry, room: int) -> str:
    """With as many lines of each listing as fit in `room` bytes of a saved notebook, beside the text."""
    room -= len(repr(subject).encode()) * 5 // 4
    about = [list(_about(entry)) for entry in _entries(subject)[:_MAX_ENTRIES]]
    limit = _MAX_INSTRUCTIONS // len(about)
    while (size := _saved_size(page := render_html(_page(subject, about, limit)))) > room and limit:
        limit = int(limit * min(0.8, room / size))
    return page


def _saved_size(page: str) -> int:
    """A notebook's JSON escapes quotes, and indents each line."""
    return len(page.encode()) + page.count('"') + page.count("\\") + 14 * page.count("\n")


def _page(subject: Assembly | Entry, about: Sequence[list[Block]], limit: int) -> Iterator[Block]:
    entries = _entries(subject)[:_MAX_ENTRIES]
    yield Banner(_headline(subject))
    yield _figures(entries)
    yield from _notes(subject)
    for entry, words in zip(entries, about, strict=True):
        blocks = [*words, *(_listings(entry, limit) if limit else [note("Display this entry alone for more.")])]
        if len(entries) == 1:
            yield from blocks
        else:
            yield Section(Words(_name(entry)), blocks, is_open=entry is entries[0] or not entry.fits)


def _entries(subject: Assembly | Entry) -> list[Entry]:
    return [subject] if isinstance(subject, Entry) else subject.entries


def _name(entry: Entry) -> str:
    return clipped(entry.name, _MAX_NAME)


def _headline(subject: Assembly | Entry) -> Line:
    entries = _entries(subject)
    name, workload = (subject.kernel, subject.workload) if isinstance(subject, Assembly) else (_name(subject), "")
    where = f"Compiled for {subject.arch} ({entries[0].residency.architecture.gpu})"
    if workload:
        where += f" on {workload}"
    if not all(entry.fits for entry in entries):
        return Line(Words(f"{name} does not fit {subject.arch}.", Tone.BAD), Words(f"{where}."))
    if any(entry.spill_bytes for entry in entries):
        return Line(Words(f"{name} spills registers.", Tone.UNSURE), Words(f"{where}."))
    return Line(Words(f"{name} fits, without spills.", Tone.GOOD), Words(f"{where}."))


def _figures(entries: Sequence[Entry]) -> Table:
    def sizes(triple: Sequence[int]) -> str:
        last = max((at for at, size in enumerate(triple) if size != 1), default=0)
        return "×".join(map(str, triple[: last + 1]))

    rows = [
        [
            Words(_name(entry), aside=f"{entry.launches:,} launches" if entry.launches > 1 else ""),
            Words(sizes(entry.grid) if entry.grid else "?"),
            Words(sizes(entry.block)),
            Words(str(entry.registers)),
            Words(f"{entry.spill_bytes:,} B", Tone.BAD if entry.spill_bytes else Tone.PLAIN),
            Words(f"{entry.shared_bytes:,} B"),
            Words(_percent(entry.occupancy)) if entry.fits else Words("does not fit", Tone.BAD),
            Words(f"{len(entry.instructions):,}", aside="" if entry.sass else "PTX"),
        ]
        for entry in entries
    ]
    return Table(["kernel", "grid", "block", "registers", "spills", "shared", "occupancy", "instructions"], rows, 1)


def _notes(subject: Assembly | Entry) -> Iterator[Block]:
    entries = _entries(subject)
    texts = [*(subject.notes if isinstance(subject, Assembly) else []), *(t for entry in entries for t in entry.notes)]
    if len(entries) > _MAX_ENTRIES:
        texts.append(f"{_MAX_ENTRIES} of {len(entries):,} kernels are shown.")
    for text in list(dict.fromkeys(texts))[:10]:
        first, _, rest = clipped(text, _MAX_NOTE).partition("\n")
        yield (
            Listing(Words(first, Tone.UNSURE), textwrap.dedent(rest)) if rest else Line(None, Words(first, Tone.UNSURE))
        )


def _about(entry: Entry) -> Iterator[Block]:
    yield from _findings(entry)
    if (tuning := entry.tuning) and len(tuning.configs) > 1:
        shown = f"This is configuration {tuning.shown} of {len(tuning.configs)}: {tuning.configs[tuning.shown - 1]}."
        caveat = "Nothing was timed, so a GPU may pick another. Choose with --config N."
        yield Line(Words("Autotuned."), Words(f"{clipped(shown, 2 * _MAX_LINE)} {caveat}"))
        for number, reason in list(tuning.passed_over.items())[:3]:
            yield note(f"Configuration {number} cannot run: {reason}")
    elif entry.constants:
        yield note(f"Compiled with {clipped(entry.constants, 2 * _MAX_LINE)}.")


# The listings, and source beside its instructions.


def _listings(entry: Entry, limit: int) -> Iterator[Block]:
    if (tuning := entry.tuning) and len(tuning.configs) > 1:
        configs = [f"{number:>3}  {config}" for number, config in enumerate(tuning.configs, 1)]
        yield _listing("Configurations", configs, min(limit, _MAX_CONFIGS), "tuning.configs")
    if entry.sass:
        yield Section(Words("Source and SASS"), [*_beside(entry, entry.sass_lines, limit, "sass")], is_open=True)
    ptx_limit = limit // 2 if entry.sass else limit
    yield Section(Words("Source and PTX"), [*_beside(entry, entry.ptx_lines, ptx_limit, "ptx")], is_open=not entry.sass)
    in_order = [
        instruction.text
        if instruction.text.endswith(":")
        else f"{_line_number(entry, instruction):>5}  {instruction.text}"
        for instruction in entry.sass_lines or entry.ptx_lines
    ]
    kind = "sass" if entry.sass else "ptx"
    yield _listing(f"{kind.upper()} in order, with the source's line numbers", in_order, limit // 2, kind)
    for title, member in (("Triton IR", "ttir"), ("Triton GPU IR", "ttgir"), ("LLVM IR", "llir")):
        if text := getattr(entry, member):
            lines = [line.partition(" loc(")[0] for line in text.split("\n") if line and not line.startswith("#loc")]
            yield _listing(title, lines, limit // (16 if member == "llir" else 6), member)


def _line_number(entry: Entry, instruction: Instruction) -> str:
    return "" if instruction.source is None else str(entry.source[instruction.source].number)


def _listing(title: str, lines: Sequence[str], limit: int, member: str) -> Block:
    shown = [clipped(line, 2 * _MAX_LINE) for line in lines[:limit]]
    if len(lines) > limit:
        shown.append(f"… {len(lines) - limit:,} more lines are in the entry's .{member}")
    return Listing(Words(title), "\n".join(shown), is_open=False)


def _by_source(lines: Sequence[Instruction]) -> dict[int | None, list[str]]:
    grouped = defaultdict(list)
    for instruction in lines:
        if not instruction.text.endswith(":"):
            grouped[instruction.source].append(instruction.text)
    return dict(grouped)


def _beside(entry: Entry, lines: Sequence[Instruction], limit: int, member: str) -> Iterator[Block]:
    """Where there are too many source lines, the busiest are kept. The longest runs of instructions are cut first."""
    grouped = _by_source(lines)
    kept = sorted(sorted(range(len(entry.source)), key=lambda at: -len(grouped.get(at, ())))[: max(limit // 3, 1)])
    share = _fair_share([len(grouped.get(at, ())) for at in (*kept, None)], limit)
    has_parts, pairs = len({line.origin for line in entry.source}) > 1, []
    previous: SourceLine | None = None
    for at in kept:
        line = entry.source[at]
        if has_parts and (previous is None or previous.origin != line.origin):
            pairs.append(Pair("", Words(line.origin, Tone.QUIET), []))
        elif previous and line.number > previous.number + 1:
            pairs.append(Pair("⋮", Words(""), []))
        code = Words(clipped(line.text, _MAX_LINE), Tone.PLAIN if at in grouped else Tone.QUIET)
        pairs.append(_pair(str(line.number), code, grouped.get(at, []), share, member))
        previous = line
    if None in grouped:
        pairs.append(_pair("", Words("(from no line of yours)", Tone.QUIET), grouped[None], share, member))
    yield SideBySide(pairs)
    if len(kept) < len(entry.source):
        yield note(f"The {len(kept)} busiest of {len(entry.source):,} lines are shown.")


def _fair_share(counts: list[int], total: int) -> int:
    """The highest cap on each count that keeps their sum within `total`."""
    for at, count in enumerate(ordered := sorted(counts)):
        if count > (share := total // (len(ordered) - at)):
            return max(share, _UNFOLDED)
        total -= count
    return max(counts)


def _pair(number: str, code: Words, texts: Sequence[str], share: int, member: str) -> Pair:
    output = [Words(clipped(text, _MAX_LINE), _tone(text)) for text in texts[:share]]
    if len(texts) > share:
        output.append(Words(f"… {len(texts) - share:,} more are in the entry's .{member}", Tone.QUIET))
    if len(texts) <= _UNFOLDED:
        return Pair(number, code, output)
    tones = {_tone(text) for text in texts}
    tone = next((tone for tone in (Tone.BAD, Tone.GOOD) if tone in tones), Tone.PLAIN)
    return Pair(number, code, output, Words(f"{plural(len(texts), 'instruction')}: {_mix(texts)}", tone))


def _tone(text: str) -> Tone:
    if uses_local_memory(text):
        return Tone.BAD
    return Tone.GOOD if uses_tensor_cores(text) or global_access(text) else Tone.PLAIN


def _mix(texts: Sequence[str]) -> str:
    """The few opcodes that say most: those of memory and tensor cores in full, then the commonest."""
    notable = Counter(opcode(text) for text in texts if _tone(text) != Tone.PLAIN)
    others = Counter(opcode(text).partition(".")[0] for text in texts if _tone(text) == Tone.PLAIN)
    kinds = [*notable.most_common(), *others.most_common()]
    listed = ", ".join(f"{count} {name}" for name, count in kinds[:_UNFOLDED])
    return f"{listed}, …" if len(kinds) > _UNFOLDED else listed


def _busiest_lines(entry: Entry) -> Table:
    grouped = _by_source(entry.instructions)
    busiest = sorted(grouped, key=lambda at: -len(grouped[at]))[:_TEXT_LINES]
    rows = []
    for at in sorted(busiest, key=lambda at: math.inf if at is None else at):
        line = None if at is None else entry.source[at]
        code = clipped(line.text.strip(), _TEXT_WIDTH) if line else "(from no line of yours)"
        cells = (
            str(line.number) if line else "",
            code,
            f"{len(grouped[at]):,}: {clipped(_mix(grouped[at]), _TEXT_WIDTH)}",
        )
        rows.append([*map(Words, cells)])
    return Table(["line", "source", "SASS" if entry.sass else "PTX"], rows)


VIEWS[Assembly] = View(_text_page, lambda result: _fitted_html(result, ROOM), kernels=lambda result: [result.kernel])
VIEWS[Entry] = View(_text_page, lambda entry: _fitted_html(entry, ROOM))
