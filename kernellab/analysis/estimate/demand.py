"""What one block asks of a multiprocessor. The engine has counted PTX, and the counts are carried over to the SASS."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...cuda.gpus import WARP, Peaks
from ...cuda.sample import SECTOR_BYTES, Sample, Tally
from ...cuda.sass import Instruction, machine_code
from ...spec.estimate import Unit

_OPCODES = {
    "float32": "FFMA FMUL FADD FFMA2 HFMA2 HADD2 HMUL2",
    "float64": "DFMA DADD DMUL DSETP",
    "integer multiply": "IMAD IMUL IDP",
    "integer and logic": "IADD3 IADD VIADD LOP3 SHF LEA ISETP FSETP SEL FSEL MOV PRMT IMNMX VIMNMX FMNMX IABS I2FP "
    "F2FP PLOP3",
    "special functions": "MUFU I2F F2I F2F FRND POPC FLO BREV",
    "tensor cores": "HMMA IMMA DMMA QMMA BMMA HGMMA IGMMA QGMMA",
    "shared memory": "LDS STS LDSM STSM ATOMS",
    "global memory": "LDG STG LDGSTS ATOMG RED REDG LD ST ATOM",
    "local memory": "LDL STL",
    "shuffles": "SHFL",
    "barriers": "BAR",
}
_KINDS = {opcode: kind for kind, opcodes in _OPCODES.items() for opcode in opcodes.split()}
_TELLING = ("float32", "shared memory", "global memory", "barriers", "tensor cores")

# Cycles, from published microbenchmarks of Ampere and Hopper.
L1_LATENCY, L2_LATENCY, DRAM_LATENCY = 33, 250, 600
_LATENCIES, _CACHED = {"shared memory": 23, "shuffles": 23}, ("global memory", "local memory")
_OTHER_LATENCY, _BARRIER_CYCLES = 18, 20
_PASS_BYTES = 128
_SLOWER_THAN_HALVES = {"tf32": 2, "f64": 16, "s8": 0.5, "u8": 0.5, "e4m3": 0.5, "e5m2": 0.5, "s4": 0.25, "u4": 0.25}
_PEAK_SHARE_OF_MMA = {90: 0.62, 100: 0.27, 103: 0.27}
"""Their peaks take wgmma or tcgen05."""


@dataclass
class Demand:
    """Of an average block."""

    cycles: dict[Unit, dict[int, float]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))
    """By the line of PTX that is their cause. They take in the next three."""
    uncoalesced: dict[Unit, float] = field(default_factory=lambda: defaultdict(float))
    conflicts: float = 0
    spills: dict[Unit, float] = field(default_factory=lambda: defaultdict(float))
    instructions: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    alone: float = 0
    """The cycles that one warp would take by itself, if all its loads were served by L1."""
    waiting: tuple[float, float] = (0, 0)
    """How much longer it takes if those that are not come from L2, and from DRAM."""
    is_in_step: bool = False
    """Whether barriers make its warps wait at the same time."""
    is_pipelined: bool = False
    l2_bytes: float = 0
    shared_bytes: float = 0
    spilled_to_dram: float = 0
    collisions: float = 0

    def total(self, unit: Unit) -> float:
        return sum(self.cycles[unit].values())


@dataclass
class _Weighted:
    instruction: Instruction
    kind: str
    runs: float = 0
    late: float = 0
    """The share of its runs that wait for L2."""


def demand_of(sample: Sample, gpu: Peaks) -> Demand:
    demand, code, lanes = Demand(), _weighted(sample), gpu.architecture
    warps = math.ceil(math.prod(sample.shape.block) / WARP)
    rates = {
        "float32": {Unit.FLOAT32: WARP / lanes.float32_lanes},
        "integer multiply": {Unit.FLOAT32: WARP / lanes.float32_lanes},
        "integer and logic": {Unit.INTEGER: 0.5},
        "special functions": {Unit.SPECIAL: 2.0},
        "float64": {Unit.FLOAT64: WARP / lanes.float64_lanes},
    }
    for each in code:
        demand.instructions[each.kind] += each.runs
        for unit, rate in {Unit.ISSUE: 0.25, **rates.get(each.kind, {})}.items():
            demand.cycles[unit][each.instruction.ptx_line] += each.runs * rate
        if each.kind.endswith("memory") or each.kind == "shuffles":
            _add_access(demand, each, sample, gpu)
    idle_waits = sum(_add_statement(demand, line, *statement, gpu) for line, statement in sample.statements.items())

    (demand.alone, _), (near, _), (far, stalls) = (
        _walk(code, latency, warps) for latency in (L1_LATENCY, L2_LATENCY, DRAM_LATENCY)
    )
    near, far = near + idle_waits / warps * L2_LATENCY, far + idle_waits / warps * DRAM_LATENCY
    demand.waiting = near - demand.alone, far - demand.alone
    barriers = demand.instructions["barriers"] / warps
    demand.is_in_step = barriers > 0 and 4 * barriers >= stalls
    for each in code:
        demand.cycles[Unit.LATENCY][each.instruction.ptx_line] += each.runs * each.late
    copies = sum(
        tally.runs for opcode, tally in sample.statements.values() if re.match(r"cp\.async\.(c[ag]|bulk)", opcode)
    )
    demand.is_pipelined = copies > 0 and not idle_waits > max(warps, barriers * warps / 4)
    return demand


def _weighted(sample: Sample) -> list[_Weighted]:
    """ptxas moves, merges and copies instructions. So each basic block runs as often as most of its own say."""
    blocks: list[list[_Weighted]] = [[]]
    for item in machine_code(sample.binary):
        name = "" if isinstance(item, str) else item.opcode.partition(".")[0]
        if isinstance(item, Instruction) and name != "NOP":
            blocks[-1].append(_Weighted(item, _KINDS.get(name, "other")))
        if name in ("", "BRA", "EXIT", "RET", "CALL"):
            blocks.append([])
    copies = Counter((each.instruction.ptx_line, each.instruction.opcode) for block in blocks for each in block)
    for block in blocks:
        known = [each for each in block if each.instruction.ptx_line in sample.statements]
        voters = [each.instruction for each in known if each.kind in _TELLING] or [each.instruction for each in known]
        votes = [sample.statements[one.ptx_line][1].runs / copies[one.ptx_line, one.opcode] for one in voters]
        # One statement may also become a run of instructions, which are then not copies of one another.
        within = Counter((one.ptx_line, one.opcode) for one in voters)
        for at, one in enumerate(voters):
            votes[at] *= within[one.ptx_line, one.opcode] if _expands(sample.statements[one.ptx_line][0]) else 1
        runs = statistics.median_low(votes or [0])
        for each in block:
            each.runs = runs
    return [each for block in blocks for each in block if each.runs]


def _expands(opcode: str) -> bool:
    return opcode.startswith(("wmma", "div", "rcp.rn", "sqrt.rn", "rem"))


def _add_access(demand: Demand, each: _Weighted, sample: Sample, gpu: Peaks) -> None:
    """Shared memory and L1 are one unit. It takes a pass for each 128 bytes, or for each line that it looks up."""
    opcode, line = each.instruction.opcode, each.instruction.ptx_line
    width = 2 if ".128" in opcode or "SM" in opcode else 1 if ".64" in opcode else 0
    least = 1 if gpu.capability in (80, 90, 100, 103) else 2  # the others load for 16 lanes in a cycle
    ideal, tally = max(least, 2**width), sample.statements.get(line, ("", None))[1]
    if each.kind == "local memory":
        return _add_spill(demand, each, ideal, _PASS_BYTES * 2**width, sample, gpu)
    if not tally or each.kind == "shuffles" or not (tally.analysed or tally.shared_analysed):
        cycles = least if each.kind == "shuffles" else 0 if tally and tally.runs and "LDG" in opcode else ideal
        demand.cycles[Unit.L1 if each.kind == "global memory" else Unit.SHARED][line] += each.runs * cycles
        return
    if tally.shared_analysed:
        runs = each.runs * min(tally.shared_requests / tally.runs, 1)
        passes = (tally.passes_of_4, tally.passes_of_8, tally.passes_of_16)[width] / tally.shared_analysed
        demand.cycles[Unit.SHARED][line] += runs * max(least, passes)
        demand.conflicts += runs * max(passes - ideal, 0)
        demand.shared_bytes += runs * passes * _PASS_BYTES
    if tally.analysed:
        runs, each.late = each.runs * min(tally.requests / tally.runs, 1), tally.late / tally.requests
        sectors, lines, fewest = (count / tally.analysed for count in (tally.sectors, tally.lines, tally.least_sectors))
        floor = 0 if tally.shared_analysed else least
        cycles = max(floor, lines, sectors * SECTOR_BYTES / _PASS_BYTES)
        demand.cycles[Unit.L1][line] += runs * cycles
        demand.uncoalesced[Unit.L1] += runs * max(cycles - max(ideal, fewest / 4), 0)


def _add_spill(demand: Demand, each: _Weighted, cycles: int, size: int, sample: Sample, gpu: Peaks) -> None:
    """Stores go through to L2. Each cache serves the share of the resident threads' stacks that it holds."""
    residency, line = sample.binary.usage.residency(gpu.architecture, sample.shape), each.instruction.ptx_line
    stacks = max(sample.binary.usage.stack * residency.threads, 1)
    resident = min(max(residency.blocks, 1) * gpu.multiprocessors, math.prod(sample.shape.grid))
    each.late = max(1 - residency.l1_bytes / stacks, 0)
    moved = each.runs * size * (1 if each.instruction.opcode.startswith("STL") else each.late)
    _add_l2(demand, line, moved, gpu)
    demand.spilled_to_dram += moved * max(1 - gpu.l2_mb * 2**20 / (stacks * resident), 0)
    demand.cycles[Unit.L1][line] += each.runs * cycles
    demand.spills[Unit.L1] += each.runs * cycles
    demand.spills[Unit.ISSUE] += each.runs / 4
    demand.spills[Unit.L2] += moved / _l2_rate(gpu)


def _add_statement(demand: Demand, line: int, opcode: str, tally: Tally, gpu: Peaks) -> float:
    """What ptxas cannot change. Returns its idle waits."""
    _add_l2(demand, line, tally.fetched * SECTOR_BYTES, gpu)
    demand.uncoalesced[Unit.L2] += max(tally.fetched * SECTOR_BYTES - tally.bytes, 0) / _l2_rate(gpu)
    demand.collisions += tally.collisions * tally.requests / tally.analysed if tally.analysed else 0
    shared = tally.bulk_bytes
    if (shape := re.search(r"\.m(\d+)n(\d+)k(\d+)", opcode)) and re.match(r"mma|wmma\.mma|wgmma", opcode):
        m, n, k = map(int, shape.groups())
        slower = max(
            (_SLOWER_THAN_HALVES[part] for part in opcode.split(".") if part in _SLOWER_THAN_HALVES), default=1
        )
        share = 4 if opcode.startswith("wgmma") else _PEAK_SHARE_OF_MMA.get(gpu.capability, 1)  # four warps have one
        per_cycle = gpu.half_tflops * 1e12 / gpu.multiprocessors / gpu.hertz
        demand.cycles[Unit.TENSOR][line] += tally.runs * 2 * m * n * k * slower / share / per_cycle
        shared += tally.runs * (m + n) * SECTOR_BYTES / 4 if opcode.startswith("wgmma") else 0
    demand.shared_bytes += shared
    demand.cycles[Unit.SHARED][line] += shared / _PASS_BYTES
    return tally.idle_waits


def _l2_rate(gpu: Peaks) -> int:
    """Bytes in a cycle, for each multiprocessor while all are busy."""
    return 64 if gpu.capability in (90, 100, 103) else 40 if gpu.capability == 80 else 32


def _add_l2(demand: Demand, line: int, size: float, gpu: Peaks) -> None:
    demand.l2_bytes += size
    demand.cycles[Unit.L2][line] += size / _l2_rate(gpu)


def _walk(code: Sequence[_Weighted], miss: int, warps: int) -> tuple[float, float]:
    """The cycles of one warp alone, by the stalls and scoreboards that ptxas has set, and how often it waits long."""
    now = total = stalls = 0.0
    pending: dict[int, tuple[float, float]] = {}
    for each in code:
        for ready, runs in _awaited(each, pending):
            if ready > now:
                total += (ready - now) * min(runs, each.runs)
                stalls += min(runs, each.runs) if ready - now > L2_LATENCY else 0
                now = ready
        if (scoreboard := each.instruction.scoreboard) is not None:
            latency = _LATENCIES.get(each.kind, _OTHER_LATENCY) + 0.0
            latency = L1_LATENCY + (miss - L1_LATENCY) * each.late if each.kind in _CACHED else latency
            pending[scoreboard] = max(pending.get(scoreboard, (0, 0))[0], now + latency), each.runs
        step = each.instruction.stall + (_BARRIER_CYCLES if each.kind == "barriers" else 0)
        now, total = now + step, total + step * each.runs
    return total / warps, stalls / warps


def _awaited(each: _Weighted, pending: dict[int, tuple[float, float]]) -> Iterator[tuple[float, float]]:
    return (pending[number] for number in each.instruction.awaited if number in pending)
