"""Launching a kernel that was built for the CPU, and putting its faults and races into words."""

import ctypes
import functools
import linecache
import operator
import struct
from collections.abc import Callable
from ctypes import c_int64
from typing import TYPE_CHECKING, Any

import torch

from ...compat import parallel_address
from ...compat.triton import has_allocator
from ...cuda.backend import MAX_GRID, Observer, Triple
from ...errors import CompileError, KernelFault, KernelLabError, SilentFault, Unsupported, plural
from ...locations import Location, callers_lines, is_users, jit_functions
from ...spec.trace import Finding, SourceLine
from ...tensors import byte_range, storages_of
from .. import footprints, gpu, graphs, streams
from .arguments import Given, leaves, tensor_of, without_descriptors
from .build import NativeKernel, build, runtime
from .threads import Region, Saved, Suspects, ThreadCheck
from .values import Use

if TYPE_CHECKING:
    from .on_engine import TargetKernel

# As in program.h and launch.c.
_FAILED, _NO_MEMORY, _NO_MEMORY_TO_WATCH, _UPDATED_TWICE = 1, 2, 3, 4
_WATCHES, _REVERSED, _MAY_WAIT, _IS_REPEATED, _MAY_REPEAT = 1, 2, 4, 8, 16
_WHOLE, _REAL = struct.Struct("Qqhhi8x"), struct.Struct("d24x")
_Revisits = c_int64 * 64
_NO_REVISITS = bytes(_Revisits())

_ADVICE = {
    "store": "Give each program its own elements, or combine their values with an atomic.",
    "load": "To add to one place, use tl.atomic_add. To pass values on, use a second launch or a lock.",
    "atomic update": "Set the starting value before the launch, as torch.zeros does.",
}
_UNFINISHED_TOTAL = "Load the total in a second launch, or in the last program to arrive at a counter."


class _Report(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("program", "site", "root", "address", "loaded", "stored")),
        *((name, c_int64) for name in ("racing_program", "racing_site", "other_program", "other_site")),
        *((name, c_int64) for name in ("racing_root", "racing_address")),
        ("revisits", _Revisits),
    )


class Launcher:
    def __init__(self, observer: Callable[[], Observer], source: Any, metadata: Any) -> None:
        self._observer, self._function, self._metadata = observer, source.fn, metadata
        self._signature = tuple(source.signature.items())
        self._has_updated_twice = False
        self._was_apart = False
        """Whether its last checked launch came back to no element, so that a repetition is unlikely."""
        self._threads = ThreadCheck(source.fn.__name__)
        self._compiled, self._failure = build(source, metadata, gpu.target(), not observer().sampling)
        if self._compiled and self.needs_engine:
            self._on_engine.kernel  # noqa: B018  (so that it is built in the time that builds have)

    @property
    def needs_engine(self) -> bool:
        return not self._metadata.c_source

    @functools.cached_property
    def _on_engine(self) -> "TargetKernel":
        from .on_engine import TargetKernel

        return TargetKernel(self._compiled, self._locate)

    def __call__(self, x: int, y: int, z: int, stream: Any, kernel: NativeKernel, *rest: Any) -> None:
        try:
            x, y, z = operator.index(x), operator.index(y), operator.index(z)
        except TypeError:
            raise KernelFault(f"A grid is made of integers, not {(x, y, z)}. To divide, use triton.cdiv.") from None
        if not (0 <= x <= MAX_GRID[0] and 0 <= y <= MAX_GRID[1] and 0 <= z <= MAX_GRID[2]):
            raise KernelFault(f"A GPU would refuse the grid {(x, y, z)}: its limits are {MAX_GRID}.\n{callers_lines()}")
        observer = self._observer()
        if self._failure and (observer.seen is None or self.needs_engine):
            raise CompileError(self._failure)
        if self._failure:  # it runs all the same, as its result may be wrong too
            observer.note([Finding(kind="does not compile", message=f"{self._failure}\n{callers_lines()}")])
        if self._metadata.needs_allocator and not has_allocator():
            raise KernelFault("On a GPU, tl.make_tensor_descriptor needs memory. Call triton.set_allocator first.")
        given = list(leaves(self._signature, rest[4:]))  # before them come Triton's metadata and hooks
        if observer.sampling and not self._compiled:
            raise CompileError(self._failure)
        if self.needs_engine or observer.sampling:
            return self._launch_on_engine((x, y, z), given, stream)
        arguments, regions, packed = [], [], b""
        for (name, type_, value), uses in zip(without_descriptors(given), self._metadata.uses, strict=False):
            if type_.startswith("*"):
                value = gpu.tensor_at(value) if isinstance(value, int) else value
                begin, end = _extent(name, tensor := tensor_of(value))
                packed += _WHOLE.pack(begin, end, *uses)
                regions.append(Region(begin, end, tensor.dtype, uses[0]))
            else:
                is_real = type_.startswith(("fp", "bf"))
                packed += _REAL.pack(value) if is_real else _WHOLE.pack(int(value) % 2**64, 0, 0, 0, 0)
            arguments.append((name, tensor_of(value)))
        others, uses = gpu.reachable() if self._metadata.makes_pointers else [], self._metadata.uses[-1]
        packed += b"".join(_WHOLE.pack(start, end, *uses) for _, start, end in others)
        regions += [Region(start, end, torch.uint8, uses[0]) for _, start, end in others]
        touched = [tensor for (_, tensor), uses in zip(arguments, self._metadata.uses, strict=False) if uses[0]]
        run = functools.partial(self._run, kernel, (x, y, z), packed, arguments, regions, stream)
        graphs.launch(lambda: self._checking_threads(run, (x, y, z), given, regions), touched)

    def _launch_on_engine(self, grid: Triple, given: Given, stream: int) -> None:
        tensors = [tensor for _, _, value in given if isinstance(tensor := tensor_of(value), torch.Tensor)]

        def run() -> None:
            observer, anything = self._observer(), Use.READS | Use.WRITES
            if observer.sampling:
                return self._on_engine.sample(grid, given, observer)
            regions = [Region(*byte_range(tensor), tensor.dtype, anything) for tensor in tensors if tensor.is_cpu]
            regions += [Region(start, end, torch.uint8, anything) for _, start, end in gpu.reachable()]
            self._checking_threads(
                lambda _=None: self._on_engine.run(grid, given, observer, stream), grid, given, regions
            )

        if all(grid):
            graphs.launch(run, tensors)

    def _checking_threads(
        self, run: Callable[..., Suspects], grid: Triple, given: Given, regions: list[Region]
    ) -> None:
        if not (observer := self._observer()).is_checking or not self._compiled:
            run()
            return
        sizes = grid, *(region.end - region.begin for region in regions)
        integers = tuple(value for _, _, value in given if isinstance(value, int))
        self._threads.run(run, lambda: self._on_engine.prepared(grid, given), observer, (sizes, integers), regions)

    def _run(
        self,
        kernel: NativeKernel,
        grid: Triple,
        packed: bytes,
        values: list[tuple[str, Any]],
        regions: list[Region],
        stream: int,
        undo: Callable[[], None] | None = None,
    ) -> Suspects:
        observer = self._observer()
        options = (_WATCHES if observer.is_checking else 0) | (_MAY_REPEAT if undo or self._was_apart else 0)
        options |= (_REVERSED if observer.is_reversed else 0) | (_MAY_WAIT if self._metadata.may_wait else 0)

        def launch(report: _Report, marks: int = 0) -> Any:
            repeated = _IS_REPEATED if self._has_updated_twice or marks else 0
            return runtime().kl_launch(
                *(*kernel.loaded, packed, len(packed) // _WHOLE.size, *grid),
                *(parallel_address(), gpu.threads(), options | repeated, marks, ctypes.byref(report)),
            )

        if streams.is_following():
            footprints.allocations.update(storages_of([tensor for _, tensor in values]))
        ranges = [(region.begin, region.end) for region in regions if region.uses and observer.is_checking]
        with streams.launch(self._function.__name__, ranges, stream, self._metadata.may_wait) as marks:
            outcome = launch(report := _Report(), marks)
        observer.note_traffic(report.loaded, report.stored)
        if outcome == _UPDATED_TWICE:  # once more, to learn by whom. Its later launches are watched closely at once
            self._has_updated_twice = True
            results = Saved([region for region in regions if region.uses & (Use.WRITES | Use.UPDATES) and not undo])
            if undo:
                undo()
            launch(report := _Report())
            results.restore()
        if report.racing_site >= 0:
            observer.note([self._race(report, values, grid)])
        if outcome == _NO_MEMORY:
            raise MemoryError(f"the kernel's tiles need {kernel.loaded[1]:,} bytes")
        if outcome == _NO_MEMORY_TO_WATCH:
            raise Unsupported("There is not enough memory here to look for races in this launch. Try smaller axes.")
        if outcome == _FAILED:
            raise observer.lasting(self._explain(report, values, _program_id(report.program, grid)))
        has_revisits = bytes(report.revisits) != _NO_REVISITS
        self._was_apart = not has_revisits if observer.is_checking else self._was_apart
        if report.racing_site >= 0 or not has_revisits:
            return Suspects()
        programs = {kind: number - 1 for kind, number in enumerate(report.revisits[:]) if number}
        return Suspects(programs, report.loaded + report.stored)

    def _race(self, report: _Report, values: list[tuple[str, Any]], grid: Triple) -> Finding:
        sites = [self._metadata.sites[site] for site in (report.other_site, report.racing_site)]
        first, second = (
            f"{'an' if site['action'][0] == 'a' else 'a'} {site['action']} by program {_program_id(program, grid)}"
            for site, program in zip(sites, (report.other_program, report.racing_program), strict=True)
        )
        where = "a tensor that it reaches through a pointer"
        for name, tensor in values:
            if tensor is not None and report.racing_address in range(*byte_range(tensor)):
                where = f"{name}[{(report.racing_address - tensor.data_ptr()) // tensor.element_size()}]"
                break
        advice = _ADVICE[next((site["action"] for site in sites if site["action"] != "store"), "store")]
        if all(site["action"] != "store" for site in sites):
            advice = _UNFINISHED_TOTAL
        places = list(dict.fromkeys(map(self._place, sites)))
        lines = [f"Race at {where}: {first} and {second}.", *map(str, places)]
        message = "\n".join([*lines, f"A GPU runs programs in any order, and at once. {advice}"])
        return Finding(kind="race", message=message, lines=list(map(SourceLine.at, places)))

    def _explain(self, fault: _Report, values: list[tuple[str, Any]], program: tuple[int, int, int]) -> KernelLabError:
        site = self._metadata.sites[fault.site]
        action, place = site["action"], self._place(site)
        if action.startswith("assertion"):
            return KernelFault(f"In program {program}, an {action}\n{place}")
        if action.startswith("gather"):
            return KernelFault(f"In program {program}, index {fault.address} is outside a {action}.\n{place}")
        if fault.root < 0:
            if self._metadata.makes_pointers and not gpu.reachable():
                reason = (
                    "Without a GPU, a kernel can reach a tensor that is not an argument only if data_ptr() was called "
                    "on it in the kernel's `run`, or inside kernellab.cuda_stand_in()."
                )
                return Unsupported(f"{reason}\n{place}")
            return KernelFault(f"Out-of-bounds {action} in program {program}: it is in none of the tensors.\n{place}")
        name, tensor = values[fault.root]
        index = (fault.address - tensor.data_ptr()) // tensor.element_size()
        extent = plural(tensor.numel(), "element")
        if tensor.dim() > 1 or not tensor.is_contiguous():
            extent += f" (shape {tuple(tensor.shape)}, strides {tensor.stride()})"
        advice = "Check its mask and offsets."
        if index < -(2**30):
            advice += " Offsets of 2**31 and more need tl.int64."
        return SilentFault(
            f"Out-of-bounds {action} of {name}[{index}] in program {program}: {name} has {extent}.\n{place}\n{advice}"
        )

    def _locate(self, file: str, line: int) -> Location | None:
        """Triton's cache may have the PTX from a file with the same text, which has since gone."""
        own = self._function.fn.__code__.co_filename
        if not (file and is_users(file)):
            return None
        return self._place(
            {"file": file if (text := linecache.getline(file, line)) else own, "line": line, "text": text}
        )

    def _place(self, site: dict[str, Any]) -> Location:
        """Triton's cache ignores file names, so the recorded file may be an earlier cell with the same text."""
        for function in jit_functions(self._function):
            file, first = function.fn.__code__.co_filename, function.starting_line_number
            inside = first <= site["line"] < first + len(function.raw_src)
            if inside and linecache.getline(file, site["line"]) == site["text"]:
                return Location.in_file(file, site["line"])
        return Location.in_file(site["file"], site["line"])


def _program_id(number: int, grid: Triple) -> Triple:
    return number % grid[0], number // grid[0] % grid[1], number // grid[0] // grid[1]


def _extent(name: str, tensor: Any) -> tuple[int, int]:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_cpu:
        raise KernelFault(f"{name} must be a CPU tensor, since this kernel runs on the CPU.")
    if gpu.is_on_host(tensor):
        raise KernelFault(f"{gpu.on_host_message(name)}\n{callers_lines()}")
    return byte_range(tensor)
