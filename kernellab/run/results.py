"""What `bench` and `time_call` return, and the Record in which a result rides in a notebook."""

from __future__ import annotations

import base64
import hashlib
import io
import json
import lzma
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from .. import hooks
from ..errors import BadInput, plural
from ..files import MAX_FILE_BYTES, StrPath, file_path, read_text
from ..hooks import Displayed
from ..lang.kernel import Kernel
from ..spec.base import FORMAT_VERSION, FormatVersion, Model
from ..spec.estimate import Estimate
from ..spec.inputs import InputFile, aliased, stored_inputs
from ..spec.problem import Problem
from ..spec.settings import Recipe
from ..spec.solution import Value
from ..spec.trace import (
    Environment,
    Evaluation,
    Forecast,
    Interval,
    Status,
    Trace,
    Unfinished,
    read_lines,
    scrubbed,
    shareable,
    traces_output,
    without_replaced,
)
from ..spec.workload import Number, Workload
from .intervals import median_interval

if TYPE_CHECKING:
    import torch


@dataclass(repr=False)
class Failure:
    """By name, on the CPU. `got` and `expected` hold the outputs, and any input that either side changed."""

    inputs: dict[str, Any]
    got: dict[str, torch.Tensor]
    expected: dict[str, torch.Tensor]
    message: str

    def __repr__(self) -> str:
        groups = {"inputs": self.inputs, "got": self.got, "expected": self.expected}
        return "\n".join([self.message, *(f".{group}: {', '.join(names)}" for group, names in groups.items())])


def save_failure(
    path: str, inputs: Mapping[str, Any], got: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]
) -> None:
    import torch
    from safetensors.torch import save_file

    groups = {"inputs": inputs, "got": got, "expected": expected}
    values = {f"{group}/{name}": value for group, named in groups.items() for name, value in named.items()}
    tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
    # The file holds dense tensors only, and a bug may depend on the strides.
    index = {key: value.stride() if key in tensors else value for key, value in values.items()}
    dense = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    save_file(dense, path, {"index": json.dumps(index)})


def load_failure(path: str, message: str) -> Failure:
    import torch
    from safetensors import safe_open

    groups: dict[str, dict[str, Any]] = {"inputs": {}, "got": {}, "expected": {}}
    with safe_open(path, framework="pt") as file:
        for key, value in json.loads(file.metadata()["index"]).items():
            if isinstance(value, list):
                dense = file.get_tensor(key)
                keeps_strides = 0 not in value and tuple(value) != dense.stride()
                strided = torch.empty_strided(dense.shape, value, dtype=dense.dtype) if keeps_strides else None
                value = dense.clone() if strided is None else strided.copy_(dense)
            group, _, name = key.partition("/")
            groups[group][name] = value
    return Failure(**groups, message=message)


@dataclass(repr=False, eq=False)
class Results(Displayed):
    """A trace for each kernel on each workload. Prints as a table."""

    traces: list[Trace] = field(default_factory=list)
    planned: int = 0
    """How many traces there will be when all has run."""
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)
    """What was left out or ignored."""
    forecasts: list[Forecast] = field(default_factory=list, kw_only=True)
    """With a target: the costs and bounds of the workloads that were not run."""
    _replay: Callable[[Trace], Failure] | None = field(default=None, kw_only=True)
    _recipe: Recipe | None = field(default=None, kw_only=True)
    _problem: Problem | None = field(default=None, kw_only=True)
    _input_files: list[InputFile] = field(default_factory=list, kw_only=True)
    _left_out: list[Workload] = field(default_factory=list, kw_only=True)
    """The GPU-sized workloads that are at most sampled."""
    _is_estimating: bool = field(default=False, kw_only=True)
    """Whether estimates are still to come."""

    @property
    def passed(self) -> bool:
        """Whether the run was finished, and every kernel was right on every workload."""
        finished = not self.interrupted and len(self.traces) >= max(self.planned, 1)
        return finished and all(trace.passed for trace in self.traces)

    @property
    def estimates(self) -> list[Estimate]:
        """The time on the target GPU, and its reasons, for each right kernel on each workload, run or not."""
        run = [trace.evaluation.estimate for trace in self.traces if trace.evaluation and trace.evaluation.estimate]
        return run + [estimate for trace in self.traces for estimate in trace.sampled or ()]

    def __bool__(self) -> bool:
        """So that `assert bench(kernel)` can fail."""
        return self.passed

    def require(self, min_speedup: float | None = None) -> Self:
        """Raise an AssertionError with the diagnosis, unless every kernel is right and has that speed-up everywhere.

        On a GPU the speed-up is the measured one. Without one it is the estimate for Triton and CUDA, on the GPU-sized
        workloads if there are any, and for PyTorch kernels the CPU's.
        """
        __tracebackhide__ = True  # for pytest
        slow = [] if min_speedup is None else list(hooks.shortfalls(self, min_speedup))
        if slow or not self.passed:
            raise AssertionError("\n".join([*slow, repr(self)]))
        return self

    def failure(self, kernel: str | None = None, /, **axes: int | str) -> Failure:
        """The `inputs` of a numerical failure, with what the kernel `got` and what the reference `expected`.

        It is the first failure, or the first of that `kernel` with those `axes`. The check is run again to fetch it.
        """
        for trace in self.traces:
            names = (None, trace.solution, trace.tuning and trace.tuning.kernel)
            is_chosen = kernel in names and axes.items() <= trace.workload.point.items()
            is_numerical = trace.evaluation and trace.evaluation.status == Status.INCORRECT_NUMERICAL
            if is_chosen and is_numerical:
                if self._replay is None:
                    raise BadInput(
                        "Results from a file of traces hold no kernel to run. Bench it with the trace's seed."
                    )
                return self._replay(trace)
        which = " that matches" if kernel or axes else ""
        raise BadInput(f"These results have no numerical failure{which}.")

    def best(self, kernel: str | None = None, /, **axes: Number) -> dict[str, Value]:
        """The tuned values of the quickest combination that is right on every workload, or on those with these `axes`.

        Over several workloads, times are compared by their geometric mean. Without a GPU they are the estimates, on
        the GPU-sized workloads if there are any. Of those that tie, one with fewer warnings is preferred. Name the
        `kernel` if several were tuned.
        """
        return dict(hooks.tune_ranking.best_of(self, kernel, axes).tuning.values)

    def best_kernel(self, kernel: str | None = None, /, **axes: Number) -> Kernel:
        """The kernel with the values that `best` gives, to call, bench or export."""
        name = hooks.tune_ranking.best_of(self, kernel, axes).name
        if not (self._problem and self._recipe and (solution := self._recipe.solution(name))):
            raise BadInput("Results from a file of traces hold no kernel. best() gives the values for its cell.")
        return Kernel(solution.model_copy(update={"tuning": None}), self._problem)

    def records(self) -> list[dict[str, Any]]:
        """One flat dict for each trace, as `pandas.DataFrame` takes them. Axes, scalars and tuned names are keys."""
        return [_record(trace) for trace in self.traces]

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a file of traces, as `save`, `bench_dataset` and SOL-ExecBench write them.

        Each job of a dataset counts once. If the run was not finished, or the last line is cut, it is `interrupted`.
        """
        file = file_path(path, "load")
        lines = [trace for _, _, trace in read_lines(io.BytesIO(read_text(file).encode()), file)]
        whole = [trace for trace in lines if trace]
        if not any(trace.evaluation for trace in whole):
            raise BadInput(f"{file}: holds no verdicts")
        results = cls([trace.model_copy(update={"unfinished": None}) for trace in without_replaced(whole)])
        # A dataset's run marks each of its lines but the last.
        ends = [*(trace for trace in whole if not trace.job), *[trace for trace in whole if trace.job][-1:]]
        if stop := next((trace.unfinished for trace in ends if trace.unfinished), None):
            results.interrupted, results.planned = True, max(stop.planned, len(results.traces))
            if (others := len(results.traces) - stop.done) > 0:
                results.notes.append(
                    f"The run that wrote {file.name} stopped after {stop.done} of {stop.planned}. "
                    f"Not of that run, and perhaps out of date: {plural(others, 'trace')}."
                )
        if lines[-1] is None:
            results.interrupted, results.planned = True, results.planned or len(results.traces) + 1
            results.notes.append(f"The last line of {file.name} was cut short, and is left out.")
        return results

    def save(self, path: StrPath) -> None:
        """Write the traces as JSON, one on each line.

        It replaces earlier results of the same problem, but not a dataset's, and no other file.
        """
        problems = {trace.definition for trace in self.traces}
        traces_output(file_path(path, "save"), problems, self.traces).write(self._as_lines())

    def _as_lines(self) -> str:
        done = len(self.traces)
        stop = Unfinished(done=done, planned=self.planned) if self.interrupted or done < self.planned else None
        return "".join(
            shareable(trace).model_copy(update={"unfinished": stop}).to_json() + "\n" for trace in self.traces
        )


def _record(trace: Trace) -> dict[str, Any]:
    result = trace.evaluation
    timed, errors = (result.performance, result.correctness) if result else (None, None)
    latency = (timed and timed.latency_interval_ms) or (None, None)
    speedup = (timed and timed.speedup_interval) or (None, None)
    names = {"problem": trace.definition, "kernel": trace.solution, "workload": trace.workload.uuid}
    figures = {
        "backward": bool(trace.workload.backward),
        "status": result and result.status.value,
        "passed": trace.passed,
        "latency_ms": timed and timed.latency_ms,
        "latency_low_ms": latency[0],
        "latency_high_ms": latency[1],
        "baseline": timed and timed.baseline,
        "baseline_latency_ms": timed and timed.reference_latency_ms,
        "speedup": timed and timed.speedup_factor,
        "speedup_low": speedup[0],
        "speedup_high": speedup[1],
        "is_tie": timed and timed.is_tie,
        **_speed_of_light(result),
        "max_absolute_error": errors and errors.max_absolute_error,
        "max_relative_error": errors and errors.max_relative_error,
        "message": result and result.message,
        "device": result and result.environment.device,
        "hardware": result and result.environment.hardware,
        "check_only": result and result.check_only,
        "seed": result and result.seed,
    }
    point = {**trace.workload.point, **trace.workload.scalars}
    names |= {"tuned_kernel": trace.tuning.kernel} if trace.tuning else {}
    row: dict[str, Any] = names | {f"axis_{n}" if n in names | figures else n: value for n, value in point.items()}
    tuned = trace.tuning.values if trace.tuning else {}
    return row | {f"tuned_{n}" if n in row | figures else n: value for n, value in tuned.items()} | figures


def _speed_of_light(result: Evaluation | None) -> dict[str, Any]:
    cost, roofline = (result.cost, result.speed_of_light) if result else (None, None)
    target, traffic = (result.target, result.traffic) if result else (None, None)
    estimate = result and result.estimate
    return {
        "estimate_ms": estimate and estimate.latency_ms,
        "estimate_baseline_ms": estimate and estimate.baseline_latency_ms,
        "estimate_limiter": estimate and estimate.limiter,
        "estimate_target": estimate and estimate.target,
        "flops": cost and cost.flops,
        "least_bytes": cost and cost.bytes,
        "gb_per_s": roofline and roofline.bytes_per_s / 1e9,
        "flops_per_s": roofline and roofline.flops_per_s,
        "bound_ms": roofline and roofline.bound.latency_ms,
        "limit": roofline and roofline.bound.limit,
        "share_of_ceiling": roofline and roofline.share,
        "sol_score": roofline and roofline.score,
        "target": target and target.ceiling.hardware,
        "target_bound_ms": target and target.latency_ms,
        "launches": traffic and traffic.launches,
        "torch_operators": traffic and traffic.operators,
        "requested_bytes": traffic.requested if traffic and traffic.is_complete else None,
    }


@dataclass(repr=False, eq=False)
class Timing(Displayed):
    """The times of one call, whose result was not checked."""

    samples_ms: list[float]
    environment: Environment
    notes: list[str] = field(default_factory=list)
    cache: str = "warm"
    timer: str | None = None

    @property
    def interval_ms(self) -> Interval | None:
        """Of the median, with 95% confidence."""
        return median_interval(self.samples_ms)

    @property
    def latency_ms(self) -> float:
        """The median."""
        return statistics.median(self.samples_ms)


# A Record: a result with all that it takes to redo it. It rides in the notebook, which is all an exporter sees.

METADATA_KEY = "kernellab"
EXPORTING = "KERNELLAB_EXPORTING"
"""The notebook's path, in the environment of a kernel that runs it for its report."""

_BULKY: Any = {"performance": {"samples_ms", "baseline_samples_ms"}, "mismatches": True, "accesses": True}
_BULKY |= dict.fromkeys(["cost", "speed_of_light", "target", "traffic", "counters"], True) | {"estimate": {"launches"}}
_MOST_SAMPLES = 12_000
_DIGITS = 4


class Record(Model):
    id: str
    recipe: Recipe | None = None
    """None for results that were loaded from a file."""
    traces: list[Trace]
    planned: int = 0
    interrupted: bool = False
    notes: list[str] = Field(default_factory=list)
    forecasts: list[Forecast] = Field(default_factory=list)
    input_files: list[InputFile] = Field(default_factory=list)
    left_out: list[Workload] = Field(default_factory=list)
    """The GPU-sized workloads that were at most sampled, without those that have stored inputs."""
    is_abridged: bool = False
    """Whether the traces are without samples, error maps, counts and bounds, and their figures rounded."""
    format_version: FormatVersion = FORMAT_VERSION

    @classmethod
    def of(cls, results: Results) -> Self:
        stamps = [(trace.solution, trace.evaluation and trace.evaluation.timestamp) for trace in results.traces]
        return cls(
            id=hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:16],
            recipe=results._recipe,
            traces=results.traces,
            planned=results.planned,
            interrupted=results.interrupted,
            notes=results.notes,
            forecasts=results.forecasts,
            input_files=results._input_files,
            left_out=[workload for workload in results._left_out if not any(stored_inputs(None, [workload]))],
        ).without_folders()

    def without_folders(self) -> Self:
        """This machine can still find its inputs."""
        files = [
            file.model_copy(update={"path": aliased(file.path), "found_at": aliased(file.found_at)})
            for file in self.input_files
        ]
        traces = list(map(shareable, self.traces))
        return self.model_copy(update={"traces": traces, "notes": scrubbed(self.notes), "input_files": files})

    def results(self) -> Results:
        traces, notes, forecasts = list(self.traces), list(self.notes), list(self.forecasts)
        return Results(traces, self.planned, self.interrupted, notes, forecasts=forecasts, _recipe=self.recipe)

    def pack(self, limit: int | None = None) -> str:
        """As compressed text, abridged if it would be longer than `limit`."""
        timed = [trace.evaluation.performance for trace in self.traces if trace.evaluation]
        has_too_many = sum(2 * len(times.samples_ms) for times in timed if times) > _MOST_SAMPLES
        if limit is None or not has_too_many:
            whole = _compressed(self.model_dump(mode="json"))
            if limit is None or len(whole) <= limit:
                return whole
        bulky = {"evaluation": _BULKY, "sampled": {"__all__": {"launches"}}}
        data = self.model_dump(mode="json", exclude={"traces": {"__all__": bulky}})
        for trace in data["traces"]:
            trace["evaluation"] = _rounded(trace["evaluation"])
        return _compressed(data | {"is_abridged": True})

    @classmethod
    def unpack(cls, packed: Any, where: str) -> Self:
        try:
            data = json.loads(lzma.LZMADecompressor().decompress(base64.b64decode(packed), MAX_FILE_BYTES))
        except (ValueError, TypeError, lzma.LZMAError, RecursionError):
            raise BadInput(f"{where}: the stored result is damaged. Run the cell again.") from None
        return cls.parse(data, where)


def _compressed(data: Any) -> str:
    return base64.b64encode(lzma.compress(json.dumps(data).encode(), preset=4)).decode()


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value
