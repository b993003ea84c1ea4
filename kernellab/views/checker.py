"""Warnings, and what each line of a CUDA kernel pays for its memory accesses."""

from collections.abc import Iterator, Mapping, Sequence

from ..spec.trace import AccessCount, Evaluation
from .blocks import Block, Line, Listing, Table, Tone, Words, note

_LEGEND = (
    "Costs are per request of a warp, counted in a sample of blocks. Global memory moves in sectors of 32 bytes. "
    "Shared memory takes another pass for each bank conflict."
)
_MAX_FINDINGS, _MAX_ROWS, _MAX_CODE = 4, 12, 60
_WASTEFUL = 1.5


def findings_blocks(name: str, evaluations: Sequence[tuple[str, Evaluation]]) -> Iterator[Block]:
    """Each finding once, from the first workload that had it."""
    distinct: dict[object, tuple[str, str, str]] = {}
    for workload, evaluation in evaluations:
        for finding in evaluation.findings:
            key = finding.kind, frozenset((line.file, line.line) for line in finding.lines)
            distinct.setdefault(key, (workload, finding.kind, finding.message))
    for number, (workload, title, message) in enumerate(list(distinct.values())[:_MAX_FINDINGS]):
        yield Listing(Words(f"{name} on {workload}: warning, {title}", Tone.UNSURE), message, is_open=number == 0)
    if len(distinct) > _MAX_FINDINGS:
        yield note(f"The other warnings of {name} are in the findings of its traces.")


def accesses_blocks(by_kernel: Mapping[str, Sequence[tuple[str, Evaluation]]]) -> Iterator[Block]:
    blocks = [block for name, evaluations in by_kernel.items() for block in _accesses(name, evaluations)]
    yield from blocks
    if any(isinstance(block, Table) for block in blocks):
        yield note(_LEGEND)


def _accesses(name: str, evaluations: Sequence[tuple[str, Evaluation]]) -> Iterator[Block]:
    """Of the right workloads, the one with the most requests, since a tiny one shows little."""
    counted = [(workload, each.accesses) for workload, each in evaluations if each.accesses and each.performance]
    if not counted:
        return
    workload, accesses = max(counted, key=lambda pair: sum(count.requests for count in pair[1]))
    if not any(map(_is_wasteful, accesses)):
        yield Line(None, Words(f"{name} on {workload}: every load and store costs close to the ideal."))
        return
    worst = sorted(accesses, key=lambda count: count.ideal - count.actual)[:_MAX_ROWS]
    left_out = f" (the {_MAX_ROWS} costliest of {len(accesses)})" if len(worst) < len(accesses) else ""
    yield Line(None, Words(f"{name} on {workload}: the cost of its loads and stores{left_out}."))
    has_files = len({count.source.file for count in accesses}) > 1
    rows = [_row(count, has_files) for count in accesses if count in worst]
    yield Table(["line", "code", "access", "cost", "ideal", "over ideal"], rows, numbers_from=3)


def _is_wasteful(count: AccessCount) -> bool:
    return count.actual >= _WASTEFUL * count.ideal


def _row(count: AccessCount, has_files: bool) -> list[Words]:
    source, unit = count.source, "sectors" if count.memory == "global" else "passes"
    code = source.text if len(source.text) <= _MAX_CODE else source.text[: _MAX_CODE - 1] + "…"
    cells = [f"{source.file}:" * has_files + str(source.line), code, f"{count.operation} {count.name} ({count.memory})"]
    cells += [f"{count.actual / count.requests:.1f} {unit}", f"{count.ideal / count.requests:.1f}"]
    ratio = Words(f"{count.actual / count.ideal:.1f}×", Tone.UNSURE if _is_wasteful(count) else Tone.PLAIN)
    return [*map(Words, cells), ratio]
