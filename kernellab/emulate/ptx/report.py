"""Putting into words what the engine saw."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...cuda.backend import Observer, Shape, Triple
from ...cuda.program import Program, size_of
from ...errors import KernelFault, SilentFault, Unsupported, plural
from ...locations import Location
from ...spec.trace import AccessCount, Finding, SourceLine
from .code import Flags, Site

_WARNINGS = dict.fromkeys(["race", "unfinished copy", "unfenced"], "race")
_WARNINGS |= {"unwritten": "unwritten", "absent lane": "absent lane"}
_SILENT = {"out of bounds", "unfinished product", "divergent barrier", "stuck warp", "outside mask", "partial warp"}
_MAX_FINDINGS = 8
_FIRST_PAGES = 1 << 24
_WAITS = {
    "wgmma": "Wait for it first, with wgmma.wait_group.",
    "asynchronous copy": "Wait for it first, with wait_group or on its mbarrier, and then for the other threads.",
}


class Memory(NamedTuple):
    name: str
    begin: int
    end: int
    element_bytes: int = 0
    """0 if it is not known."""
    space: str = "global"
    """Or host, local, shared or dynamic."""
    holds_floats: bool = False

    @property
    def is_shared(self) -> bool:
        return self.space in ("shared", "dynamic")


class Event(ctypes.Structure):
    """As in engine/machine.h."""

    _fields_ = (
        ("raw_kind", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("site", "block", "thread", "other_site", "other_block", "other_thread")),
        *((name, ctypes.c_int64) for name in ("region", "address")),
        ("values", ctypes.c_int64 * 3),
    )

    @property
    def kind(self) -> str:
        return str(self.raw_kind.decode())

    @property
    def is_in_one_block(self) -> bool:
        return bool(self.block == self.other_block)


def _coordinates(number: int, sizes: Triple) -> Triple:
    return number % sizes[0], number // sizes[0] % sizes[1], number // sizes[0] // sizes[1]


def _with_article(action: str) -> str:
    return f"{'an' if action[0] == 'a' else 'a'} {action}"


@dataclass(frozen=True)
class Report:
    events: Sequence[Event]
    sites: Sequence[Site]
    memory: Sequence[Memory]
    shape: Shape
    program: Program | None

    def conclude(self, observer: Observer) -> None:
        """Passes on the warnings and counts, and raises the fault if there was one, which comes last."""
        for event in self.events:
            if event.kind == "traffic":
                observer.note_traffic(*event.values[:2])
        observer.note(self._findings(), self.counts())
        last = self.events[-1]
        if last.kind == "out of memory":
            raise observer.lasting(
                Unsupported("There is not enough memory here to run and check this launch. Try smaller axes.")
            )
        if last.kind != "traffic":
            is_ours = last.kind == "unsupported" or self.sites[last.site].action.startswith("unsupported")
            kind = Unsupported if is_ours else SilentFault if last.kind in _SILENT else KernelFault
            raise observer.lasting(kind(self._message(last)))

    def counts(self) -> Iterator[AccessCount]:
        for event in self.events:
            if event.kind == "count" and (site := self.sites[event.site]).place:
                memory = self.memory[event.region]
                yield AccessCount(
                    source=SourceLine.at(site.place),
                    name=self._name(memory),
                    memory="shared" if memory.is_shared else "global",
                    operation="store" if site.flags & Flags.WRITES else "load",
                    **dict(zip(("requests", "actual", "ideal"), event.values, strict=True)),
                )

    def _findings(self) -> Iterator[Finding]:
        distinct: dict[object, Event] = {}
        # Blocks run on several cores. Sorting gives the same example every time.
        warnings = (event for event in self.events if event.kind in _WARNINGS and not self._is_excused(event))
        for event in sorted(warnings, key=lambda event: (event.kind, self._is_one_warp(event), event.block)):
            distinct.setdefault((event.kind, frozenset(self._places(event))), event)
        return map(self.finding, list(distinct.values())[:_MAX_FINDINGS])

    def finding(self, event: Event, advice: str = "") -> Finding:
        lines = list(map(SourceLine.at, self._places(event)))
        return Finding(kind=_WARNINGS[event.kind], message=self._message(event, advice), lines=lines)

    def global_races(self) -> Iterator[Event]:
        return filter(self._is_global_race, self.events)

    def follows_write(self, event: Event) -> bool:
        return Flags.WRITES in self.sites[event.other_site].flags

    def is_of_floats(self, event: Event) -> bool:
        return bool(self.memory[event.region].holds_floats)

    def likelihood_of_copies(self, event: Event) -> tuple[bool, ...]:
        """All threads load their copy of a small tile, and later in the code the first of them store it."""
        loads_first = Flags.WRITES not in self.sites[min(event.site, event.other_site)].flags
        writer = event.other_thread if self.follows_write(event) else event.thread
        return self._is_one_warp(event), loads_first, writer == 0

    def _is_global_race(self, event: Event) -> bool:
        return event.kind == "race" and not self.memory[event.region].is_shared

    def _is_excused(self, event: Event) -> bool:
        if event.kind == "unfenced":  # CUTLASS's own kernels clear the rest of a tile without a fence
            return not self.sites[event.other_site].place
        # Triton's own code has harmless races within a block. triton/threads.py tells them from the others.
        return not self.program and self._is_global_race(event) and event.is_in_one_block

    def _places(self, event: Event) -> list[Location]:
        places = (self.sites[site].place for site in (event.other_site, event.site) if site >= 0)
        return list(dict.fromkeys(filter(None, places)))

    def _message(self, event: Event, own_advice: str = "") -> str:
        what, advice = self._explain(event)
        return "\n".join(filter(None, [what, *map(str, self._places(event)), own_advice or advice]))

    def _thread(self, number: int) -> str:
        return f"thread {_coordinates(number, self.shape.block) if self.program else number}"

    def _block(self, number: int) -> str:
        return f"{'block' if self.program else 'program'} {_coordinates(number, self.shape.grid)}"

    def _who(self, thread: int, block: int) -> str:
        return f"{self._thread(thread)} of {self._block(block)}"

    def _is_one_warp(self, event: Event) -> bool:
        return bool(event.is_in_one_block and event.thread // 32 == event.other_thread // 32)

    def _explain(self, event: Event) -> tuple[str, str]:
        """What happened, and what to try."""
        who, action, (first, second, _) = (
            self._who(event.thread, event.block),
            self.sites[event.site].action,
            event.values,
        )
        match action if event.kind == "trap" else event.kind:
            case "out of bounds":
                return self._out_of_bounds(event, who, action)
            case "misaligned":
                return (
                    f"Misaligned {first}-byte {action} at {self._element(event)} by {who}: "
                    f"the address must be a multiple of {first}.",
                    "Use wide types only where rows and offsets keep that alignment.",
                )
            case "host memory":
                return (
                    f"{_with_article(action).capitalize()} of {self._element(event)} by {who}, "
                    "and that tensor is on the CPU.",
                    "Make it on the GPU, with device=x.device or x.options().",
                )
            case "race":
                return self._race(event, who, action)
            case "unfinished copy":
                other = self.sites[event.other_site].action
                what = f"Race in shared memory, at {self._element(event)}: {_with_article(action)} by {who}"
                return f"{what}, while {_with_article(other)} there is still in flight.", _WAITS[other]
            case "unfenced":
                fence = "fence.proxy.async" if self.program else "fence_async_shared()"
                return (
                    f"Race in shared memory, at {self._element(event)}: {_with_article(action)} by {who} "
                    f"may miss a write by {self._thread(event.other_thread)}.",
                    f"TMA and wgmma see such a write only after a fence. Put {fence} between it and the barrier.",
                )
            case "unfinished product":
                return f"The result of a wgmma is used by {who} while it is still in flight.", _WAITS["wgmma"]
            case "unwritten":
                return (
                    f"Read of unwritten shared memory, at {self._element(event)}, by {who}.",
                    "On a GPU it holds whatever was left there. Here it is NaN, or -1.",
                )
            case "absent lane":
                return (
                    f"A shuffle in {who} reads lane {first}, which has returned or does not exist.",
                    "On a GPU that value is undefined. Here it is 0. Keep every lane running, with a neutral value.",
                )
            case "divergent barrier":
                return (
                    f"Divergent barrier: {who} waits at a barrier, "
                    f"and {self._thread(event.other_thread)} waits at another barrier.",
                    "All of a block's threads must come to the same barrier. Move it out of the branch or the loop.",
                )
            case "stuck barrier":
                return (
                    f"Deadlock: {who} waits at a barrier, to which too few threads come.",
                    "Check its count of threads.",
                )
            case "stuck mbarrier":
                return (
                    f"Deadlock: {who} waits for an mbarrier or for its cluster, and nothing is left to arrive.",
                    "Check the count of arrivals, the expected bytes and the phase.",
                )
            case "stuck warp":
                return (
                    f"Divergent warp: {who} waits for the lanes {first:#010x}, and lane {second} never comes.",
                    "Every lane in the mask must make the same call, with the same mask.",
                )
            case "outside mask":
                return f"The mask {first:#010x} leaves out lane {event.thread % 32}, the caller's own: {who}.", ""
            case "partial warp":
                return f"Tensor cores need all 32 lanes of a warp, and some are missing from that of {who}.", ""
            case "misaligned tile":
                return (
                    f"Misaligned wmma tile in {who}: it starts {first % 16} bytes past a multiple of 16, "
                    f"and its rows are {first >> 32:,} bytes apart.",
                    "The start must be aligned, and the distance a multiple of 16 bytes.",
                )
            case "misaligned copy":
                return (
                    f"Misaligned bulk copy in {who}.",
                    f"Its shared address must be a multiple of {first}, and its other address and its size of 16.",
                )
            case "no mbarrier":
                return (
                    f"An mbarrier that has not been initialised is used by {who}.",
                    "Put a barrier after mbarrier.init.",
                )
            case "too many arrivals":
                return (
                    f"An mbarrier expects {plural(first, 'arrival')} in a phase, and that of {who} is beyond them.",
                    "",
                )
            case "no tensor map":
                return f"What {who} gives as a tensor map is none.", "Pass it as `const __grid_constant__ CUtensorMap`."
            case "stack overflow":
                return f"The calls of {who} are nested too deeply.", ""
            case "bad jump":
                return f"A call or a jump by {who} leads nowhere.", "Is a function pointer null, or the host's?"
            case "assertion":
                return f"The assertion `{ctypes.string_at(first).decode(errors='replace')}` failed in {who}.", ""
            case "division by zero":
                return f"Integer division by zero in {who}. A GPU would go on with a meaningless result.", ""
            case "trap":
                advice = (
                    "A barrier across the grid needs cudaLaunchCooperativeKernel."
                    if self._mentions("this_grid")
                    else ""
                )
                return f"The kernel was stopped by a trap in {who}.", advice
            case "unsupported":
                return "Without a GPU, kernellab cannot copy by an interleaved tensor map.", ""
        return f"Without a GPU, kernellab cannot run {action.removeprefix('unsupported ')}.", ""

    def _mentions(self, word: str) -> bool:
        return bool(self.program and self.program.mentions(rf"\b{word}\b"))

    def _race(self, event: Event, who: str, action: str) -> tuple[str, str]:
        where = (
            f"Race in {'shared' if self.memory[event.region].is_shared else 'global'} memory, at {self._element(event)}"
        )
        earlier, later = _with_article(self.sites[event.other_site].action), _with_article(action)
        if event.other_thread < 0:
            return f"{where}: {earlier} and {later} by {who}.", "Each thread that reads it must wait on its mbarrier."
        if not event.is_in_one_block:
            advice = "Blocks run in any order, and at once. Use atomicAdd, a second launch, or a fence before a flag."
            if "asynchronous copy" in earlier + later:
                advice += " A TMA store has arrived only after a wait_group without .read."
            elif self.program and any(Flags.STRONG in site.flags for site in self.sites):
                advice += (
                    " Poll a flag by atomics or volatile loads, and reset it for each launch. "
                    "If one thread sets or awaits it for its block, put __syncthreads() before or after."
                )
            other = self._who(event.other_thread, event.other_block)
            return f"{where}: {earlier} by {other} and {later} by {who}.", advice
        barrier = "__syncwarp() or __syncthreads()" if self._is_one_warp(event) else "__syncthreads()"
        barrier, add = (barrier, "atomicAdd") if self.program else ("tl.debug_barrier()", "tl.atomic_add")
        advice = f"Put {barrier} between them."
        if len(self._places(event)) == 1:
            advice = f"To add to one place from many threads, use {add}. To pass a value on, use {barrier}."
        if not self.program:
            advice = f"A program's tiles are spread over its threads, which do not wait for one another. {advice}"
        return (
            f"{where} in {self._block(event.block)}: {earlier} by "
            f"{self._thread(event.other_thread)} and {later} by {self._thread(event.thread)}.",
            f"A GPU may do them in either order. {advice}" if self.program else advice,
        )

    def _out_of_bounds(self, event: Event, who: str, action: str) -> tuple[str, str]:
        if event.region < 0 or 0 <= event.address < _FIRST_PAGES:
            through = "a null pointer" if 0 <= event.address < _FIRST_PAGES else "a pointer to no device memory"
            return f"Out-of-bounds {action} by {who}, through {through}.", "A kernel cannot reach the host's memory."
        memory = self.memory[event.region]
        size, count = self._layout(memory)[0], memory.end - memory.begin
        extent = plural(count // size, "element") if size else plural(count, "byte")
        advice = "Check the index, and the bound that guards it."
        if memory.space == "dynamic":
            advice = "The launch gives dynamic shared memory its size, in bytes."
        elif size and (event.address - memory.begin) // size < -(2**30):
            advice = "Indices of 2**31 and more need size_t or int64_t."
        wide = f"{event.values[0]}-byte " if event.values[0] > size > 0 else ""
        where = f"{'in shared memory, ' if memory.is_shared else ''}at {self._element(event)}"
        return f"Out-of-bounds {wide}{action} {where} by {who}: {self._name(memory)} has {extent}.", advice

    def _name(self, memory: Memory) -> str:
        if memory.space == "local" and memory.name.startswith("__local"):
            return "a local array"
        return memory.name if memory.name not in ("", "global_smem") else "the dynamic shared memory"

    def _layout(self, memory: Memory) -> tuple[int, int]:
        """The bytes of an element, or 0 if they are not known, and the number of dimensions. PTX has neither."""
        if memory.element_bytes or not self.program:
            return memory.element_bytes, 1
        declaration = r"\b__(?:shared|constant|device)__\b[^;{]*?(\w+)\s+(?:\w+\s*(?:\[[^;\]]*\])*,\s*)*"
        declaration += rf"{re.escape(self._name(memory))}\s*((?:\[[^;\]]*\])+)"
        layouts = {(size_of(found[1]) or 0, found[2].count("[")) for found, _ in self.program.search(declaration)}
        return layouts.pop() if len(layouts) == 1 else (0, 1)

    def _element(self, event: Event) -> str:
        if event.region < 0:
            return "memory from malloc"
        memory = self.memory[event.region]
        name, (size, dimensions), offset = self._name(memory), self._layout(memory), event.address - memory.begin
        if not size or offset % size:
            return f"byte {offset} of {name}"
        return (
            f"{name}[{offset // size}]"
            if dimensions == 1 and name.isidentifier()
            else f"element {offset // size} of {name}"
        )
