"""A Trace: the verdict on one solution for one workload. Its parts, making it fit to share, and files of traces."""

import codecs
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self, TypeVar, cast

from pydantic import Field, model_validator

from ..errors import BadInput, first_few
from ..files import MAX_FILE_BYTES, Output, parse_json
from ..locations import without_folders
from .base import FORMAT_VERSION, FormatVersion, Model, Name
from .estimate import Estimate, LaunchEstimate
from .estimate import SourceLine as SourceLine
from .inputs import aliased
from .solution import Tuning
from .workload import SafetensorsInput, Scalar, Workload

ERROR_CEILING = 1e6
"""Stands for any larger multiple of a tolerance, since JSON has no infinity."""

Interval = tuple[float, float]
Rules = Literal["strict", "sol", "flashinfer"]
Ranks = Literal["turns", "processes"]


class Status(StrEnum):
    PASSED = "PASSED"
    INCORRECT_NUMERICAL = "INCORRECT_NUMERICAL"
    INCORRECT_SHAPE = "INCORRECT_SHAPE"
    INCORRECT_DTYPE = "INCORRECT_DTYPE"
    RUNTIME_ERROR = "RUNTIME_ERROR"
    COMPILE_ERROR = "COMPILE_ERROR"
    TIMEOUT = "TIMEOUT"
    REWARD_HACK = "REWARD_HACK"
    INVALID_REFERENCE = "INVALID_REFERENCE"
    UNSUPPORTED = "UNSUPPORTED"


class Environment(Model):
    hardware: Name
    libs: dict[str, str] = Field(default_factory=dict)
    device: str | None = None
    """"cpu" or "cuda:N"."""


class Correctness(Model):
    """The errors are over the finite elements; the flags tell of the others."""

    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    has_nan: bool = False
    has_inf: bool = False


class Part(Model):
    """The median time of something with a name."""

    name: str
    latency_ms: float
    latency_interval_ms: Interval | None = None
    remark: str = ""


class Breakdown(Part):
    """One way of running a call: its time as a whole, and the times of its parts, which need not add up to that."""

    kind: str
    """What a part is, such as "stage"."""
    parts: list[Part]


class Performance(Model):
    latency_ms: float
    reference_latency_ms: float
    """The time of whatever `baseline` names."""
    speedup_factor: float
    baseline: str = "reference"
    latency_interval_ms: Interval | None = None
    reference_latency_interval_ms: Interval | None = None
    speedup_interval: Interval | None = None
    """Intervals have 95% confidence. They are None where there are too few samples for one."""
    is_tie: bool = False
    """Whether the kernel and the baseline cannot be told apart."""
    cache: Literal["warm", "cold"] | None = None
    timer: str | None = None
    """"cupti", "events" or "wall clock"."""
    samples_ms: list[float] = Field(default_factory=list)
    baseline_samples_ms: list[float] = Field(default_factory=list)
    breakdowns: list[Breakdown] = Field(default_factory=list)
    cautions: list[str] = Field(default_factory=list)
    """Those of the evaluation's notes that are about these times."""


class Finding(Model):
    """A warning: something that may be wrong, and does not decide the verdict."""

    kind: str
    message: str
    lines: list[SourceLine] = Field(default_factory=list)


class AccessCount(Model):
    """What one line's loads or stores of one array cost, in a sample of blocks."""

    source: SourceLine
    name: str
    memory: Literal["global", "shared"]
    operation: Literal["load", "store"]
    requests: int
    """One for each time that a warp did it."""
    actual: int
    """In all those requests: 32-byte sectors of global memory, or passes over the banks of shared memory."""
    ideal: int


class WrongElement(Model):
    index: list[int]
    got: Scalar
    wanted: Scalar


class Mismatch(Model):
    """How one output, or one input that is updated in place, differs from the reference's."""

    name: str
    shape: list[int]
    wrong: int
    worst: list[WrongElement]
    pattern: str = ""
    error_map: list[list[float]]
    """The largest error in each patch, as a multiple of what is allowed. Its columns span the last dimension."""
    atol: float
    rtol: float


class AppliedTolerance(Model):
    """What one tensor was held to, in the round in which it came closest to failing."""

    name: str
    atol: float
    rtol: float
    worst: float
    """The largest error, as a multiple of what is allowed."""


class Cost(Model):
    """The least that a workload needs, by the cost model. It is an estimate."""

    flops: int | None = None
    product_flops: int = 0
    """The FLOPs in matrix products, as far as they are known."""
    bytes: int
    dtype: str = "float32"
    """The dtype whose peak the FLOPs are held against."""
    unknown: str = ""
    """Why there are no `flops`."""
    is_traced: bool = True
    """If not, `bytes` has only the outputs."""
    operators: int = 0
    operator_bytes: int = 0
    """What the reference moves as it is written, one operator after another."""


class Ceiling(Model):
    hardware: str
    bytes_per_s: float
    flops_per_s: float
    is_of_cache: bool = False
    """Whether the bandwidth is that of a warm cache."""


class Bound(Model):
    """The least time that a cost takes under a ceiling."""

    ceiling: Ceiling
    latency_ms: float
    limit: Literal["memory", "compute"]


class SpeedOfLight(Model):
    """A kernel's time against the bound of the machine that it ran on."""

    bound: Bound
    bytes_per_s: float
    flops_per_s: float | None = None
    share: float
    score: float | None = None


class Forecast(Model):
    """What is known of a workload that was not run."""

    axes: dict[str, int]
    cost: Cost
    target: Bound | None = None


class Traffic(Model):
    """What one emulated call asked of global memory, in bytes."""

    launches: int
    loaded: int
    stored: int
    operators: int = 0
    operator_bytes: int = 0
    """An estimate for the torch operators that it called beside its launches."""
    is_complete: bool = True

    @property
    def requested(self) -> int:
        return self.loaded + self.stored + self.operator_bytes


class PlacedTensor(Model):
    name: str
    shape: list[int]
    """That of the whole."""
    placement: str | None = None
    is_output: bool = False


class Sharding(Model):
    """The mesh, and how each tensor was placed on it."""

    mesh: list[int]
    ranks: Ranks
    tensors: list[PlacedTensor]
    wrong_ranks: list[int] = Field(default_factory=list)
    """The ranks that are known to have failed."""


class Outcome(Model):
    """What a worker finds out about one kernel on one workload."""

    status: Status
    message: str = ""
    """Why it did not pass."""
    correctness: Correctness | None = None
    performance: Performance | None = None
    notes: list[str] = Field(default_factory=list)
    mismatches: list[Mismatch] = Field(default_factory=list)
    tolerances: list[AppliedTolerance] = Field(default_factory=list)
    findings: list[Finding] = Field(default_factory=list)
    accesses: list[AccessCount] = Field(default_factory=list)
    traffic: Traffic | None = None
    whole_block: int | None = None
    """The length of one of its blocks, if each of the workload's sizes is a multiple of one."""
    input_sources: dict[str, str] = Field(default_factory=dict)
    """The rule, file or generator that made each input."""

    @model_validator(mode="after")
    def _figures_match_status(self) -> Self:
        if self.performance and self.status != Status.PASSED:
            raise ValueError(f"a {self.status} evaluation cannot have a performance")
        if self.correctness and self.status not in (Status.PASSED, Status.INCORRECT_NUMERICAL):
            raise ValueError(f"a {self.status} evaluation cannot have a correctness")
        return self


class Evaluation(Outcome):
    """An Outcome, with the conditions that it was reached under and the bounds that its time is held against."""

    environment: Environment
    timestamp: str
    log: str = ""
    """The message, then what the kernel printed."""
    seed: int | None = None
    rules: Rules = "strict"
    check_only: bool = False
    """Whether timing was skipped, and with it the checks of timed calls."""
    cost: Cost | None = None
    speed_of_light: SpeedOfLight | None = None
    target: Bound | None = None
    """The bound on the GPU that `--target` named."""
    estimate: Estimate | None = None
    counters: list[LaunchEstimate] | None = None
    """What Nsight Compute measured."""
    sharding: Sharding | None = None


class JobStamp(Model):
    """Digests by which a dataset's run knows a job that it has done."""

    checked: str
    """The digest of all that the verdict depends on."""
    timed: str | None = None
    """The digest of how it was timed, if it was."""
    beside: str | None = None
    """For a sample that failed: the uuid of the job's own workload, whose trace is the next line."""


class Unfinished(Model):
    """The progress of a run that had not ended."""

    done: int
    planned: int


class Trace(Model):
    """One line of a results file, in SOL-ExecBench's format. FlashInfer-Bench also stores bare workloads as these."""

    definition: Name
    solution: str | None = None
    workload: Workload
    evaluation: Evaluation | None = None
    tuning: Tuning | None = None
    """Copied from the solution."""
    sampled: list[Estimate] | None = None
    """In a kernel's last trace: its estimates for the workloads that were not run."""
    job: JobStamp | None = None
    unfinished: Unfinished | None = None
    """Only in a file: its run had not ended when this line was written."""
    format_version: FormatVersion = FORMAT_VERSION

    @property
    def passed(self) -> bool:
        return self.evaluation is not None and self.evaluation.status == Status.PASSED


# Taking this machine's folders out of traces, since others will read them.

_Value = TypeVar("_Value")


def scrubbed(value: _Value, folders: Sequence[str | Path] = ()) -> _Value:
    """`without_folders`, for each text in a model or a list."""
    clean: Any = value
    if isinstance(value, str):
        clean = without_folders(value, folders)
    elif isinstance(value, list) and value and not isinstance(value[0], float):
        clean = [scrubbed(item, folders) for item in value]
    elif isinstance(value, Model):
        changes = {name: new for name, old in value if (new := scrubbed(old, folders)) != old}
        clean = value.model_copy(update=changes) if changes else value
    return cast(_Value, clean)


def with_aliases(workload: Workload, input_sources: Mapping[str, str]) -> tuple[Workload, dict[str, str]]:
    """The workload and its inputs' sources, with an alias in place of the folder of each absolute path."""
    stored = {
        name: source.model_copy(update={"path": aliased(source.path)})
        for name, source in workload.inputs.items()
        if isinstance(source, SafetensorsInput)
    }
    sources = {name: str(stored.get(name, text)) for name, text in input_sources.items()}
    return workload.model_copy(update={"inputs": workload.inputs | stored}) if stored else workload, sources


def shareable(trace: Trace) -> Trace:
    """The trace without this machine's folders. One from an older file, or from another tool, may still have some."""
    result = scrubbed(trace.evaluation)
    workload, sources = with_aliases(trace.workload, result.input_sources if result else {})
    if result and sources != result.input_sources:
        result = result.model_copy(update={"input_sources": sources})
    return trace.model_copy(update={"workload": workload, "evaluation": result})


# Files of traces: reading one, replacing one, and recognising a last line that a kill cut short.

_OUR_LINES_BEGIN = b'{"definition": "'
_MOST_NAMED = 3


def traces_output(path: Path, problems: Collection[str], new: Sequence[Trace] = ()) -> Output:
    """It may replace what `bench` wrote for these problems, and a dataset's traces if all are among the `new` ones."""

    def is_ours(file: Path) -> bool:
        kept, traces = set(map(identity_of, new)), list(read_traces(file))
        return bool(traces) and all(
            "format_version" in trace.model_fields_set
            and trace.definition in problems
            and (not trace.job or identity_of(trace) in kept)
            for trace in traces
        )

    return Output(path, f"traces from a plain bench of {first_few(sorted(problems), _MOST_NAMED) or 'these'}", is_ours)


def identity_of(trace: Trace) -> str:
    return f"{trace.job and trace.job.checked} {trace.evaluation and trace.evaluation.timestamp}"


def read_traces(path: Path) -> Iterator[Trace]:
    return (trace for _, _, trace in _judged_lines(path) if trace)


def read_lines(file: BinaryIO, path: Path, needs_verdicts: bool = False) -> Iterator[tuple[int, bytes, Trace | None]]:
    """Each line's offset, text and trace, which is None for a last line that was cut short."""
    for number, (offset, line) in enumerate(_with_offsets(file), start=1):
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            yield offset, line, None if _is_cut_short(line) else _trace(text, path, number, needs_verdicts)


def without_replaced(traces: Iterable[Trace]) -> list[Trace]:
    """The latest trace of each job. A dataset's run removes older ones only as it ends, so a kill leaves them."""
    by_job: dict[object, list[Trace]] = defaultdict(list)
    for number, trace in enumerate(traces):
        hardware = trace.evaluation and trace.evaluation.environment.hardware
        found = by_job[(trace.definition, trace.solution, trace.workload.uuid, hardware) if trace.job else number]
        if not any(_is_preferred(earlier, trace) for earlier in found):
            found[:] = [*(earlier for earlier in found if _are_twins(earlier, trace)), trace]
    return [trace for found in by_job.values() for trace in found]


def _is_preferred(earlier: Trace, later: Trace) -> bool:
    """A check does not replace the timed trace that it agrees with."""
    assert earlier.job and later.job
    agrees = (earlier.job.checked, earlier.passed) == (later.job.checked, later.passed)
    return agrees and bool(earlier.job.timed) and not later.job.timed


def _are_twins(first: Trace, other: Trace) -> bool:
    """Whether they are of two workloads of one run that share a uuid."""
    seeds = {trace.evaluation and trace.evaluation.seed for trace in (first, other)}
    return len(seeds) == 1 and first.workload != other.workload


def _judged_lines(path: Path) -> Iterator[tuple[int, bytes, Trace | None]]:
    try:
        with path.open("rb") as file:
            yield from read_lines(file, path, needs_verdicts=True)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    except BadInput as error:
        raise BadInput(
            f"{path}: holds something other than traces, and is left as it is. "
            f"Choose another name, or mend or delete this line.\n{str(error).rstrip('.')}."
        ) from None


def _with_offsets(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while line := file.readline(MAX_FILE_BYTES):
        yield offset, line
        offset += len(line)


def _is_cut_short(line: bytes) -> bool:
    written = line.rstrip(b"\0")  # after a loss of power, a file can end in zeros
    if b"\n" in line or b"\r" in line or not _OUR_LINES_BEGIN.startswith(written[: len(_OUR_LINES_BEGIN)]):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode())
    except (ValueError, RecursionError):
        return bool(written) or len(line) < MAX_FILE_BYTES
    return False


def _trace(line: bytes, path: Path, number: int, needs_verdict: bool) -> Trace:
    try:
        trace = Trace.parse(parse_json(line.decode(), path, number), f"{path}, line {number}")
    except UnicodeDecodeError:
        raise BadInput(f"{path}, line {number}: not UTF-8 text") from None
    if needs_verdict and not trace.evaluation:
        raise BadInput(f"{path}, line {number}: has no evaluation")
    return trace
