"""Resuming a dataset's run from its file of traces.

A `TraceFile` reads and appends lines. `stamp_of` hashes all that a job's verdict and times depend on. By those stamps
the `Ledger` knows which jobs are done, and which lines have been superseded.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...errors import BadInput
from ...files import Output, locked, replace_files, writing
from ...run.job import Job
from ...spec.settings import OF_TIMING
from ...spec.trace import Environment, JobStamp, Trace, Unfinished, _judged_lines, _with_offsets

_OF_TIMING = {*OF_TIMING, "check_only"}
# Stamps hold these even at their defaults, and must not change.
_ALWAYS = {"rules", "budget", "timeout", "build_timeout"}
# A trace has its own seed and hardware, and they are compared apart.
_IN_THE_TRACE = {"seed", "device"}


class TraceFile:
    """A dataset's output. A line is known by the offset at which it begins."""

    def __init__(self, path: Path) -> None:
        self._path = path
        Output(path, "traces", lambda _: True).check()  # `read` tells which line is not
        if path.exists() and not path.is_file():
            raise BadInput(f"{path}: a run is resumed from its output, so that must be a file. For a pipe, use --json.")
        self._lock = ExitStack()
        self._file = self._lock.enter_context(locked(path, appending=True))
        self.had_a_cut_line = False

    def close(self) -> None:
        self._lock.close()

    def read(self) -> Iterator[tuple[int, Trace]]:
        """Each trace, with its offset. A last line that was cut short is removed, and one with no newline gets it."""
        for offset, line, trace in _judged_lines(self._path):  # only the last line can lack its end
            if trace is not None:
                yield offset, trace
            with writing(self._path):
                if trace is None:
                    self._file.truncate(offset)
                    self.had_a_cut_line = True
                elif not line.endswith(b"\n"):
                    self._write(b"\n")

    def append(self, trace: Trace) -> int:
        with writing(self._path):
            offset = self._file.seek(0, os.SEEK_END)
            self._write(trace.to_json().encode() + b"\n")
        return offset

    def close_without(self, offsets: Collection[int]) -> None:
        """The other lines stay as they are, byte for byte, and the file is replaced in one step."""
        with self._lock, writing(self._path), self._path.open("rb") as old:
            if offsets:
                replace_files({self._path: (line for offset, line in _with_offsets(old) if offset not in offsets)})

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]
        os.fsync(self._file.fileno())


def stamp_of(job: Job) -> JobStamp:
    """What is absent or at its default is left out, so that a new optional field outdates no trace."""
    dumped = job.model_dump(
        mode="json", exclude_none=True, exclude={"settings", "input_files", "is_hurried", "checks_gradients"}
    )
    whole = {"definition": dumped["definition"], "solution": dumped.pop("solutions")[0], **dumped}
    settings = job.settings.model_dump(mode="json", exclude_defaults=True, exclude=_IN_THE_TRACE)
    settings |= job.settings.model_dump(mode="json", include=_ALWAYS)
    settings = {name: value for name, value in settings.items() if value is not None}
    timing = {name: settings.pop(name) for name in _OF_TIMING & settings.keys()}
    baseline = whole.pop("baseline", None)
    files = [(file.path, file.sha256) for file in job.input_files]
    return JobStamp(
        checked=_digest(whole, files, sorted(settings.items())),
        timed=None if job.settings.check_only else _digest(baseline, sorted(timing.items())),
    )


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


_Names = tuple[str, str | None, str]
"""The names of a job's definition, solution and workload."""


class Ledger:
    """A trace is only ever removed once the one that replaces it is on the disk."""

    def __init__(self, file: TraceFile, jobs: Sequence[Job], environments: Sequence[Environment]) -> None:
        self._file, self._environments = file, environments
        self._jobs = {stamp.checked: (job, stamp.timed) for job in jobs for stamp in [stamp_of(job)]}
        self._keys: dict[_Names, list[str]] = defaultdict(list)
        for key, (job, _) in self._jobs.items():
            self._keys[job.definition.name, job.solution.name, job.workload.uuid].append(key)
        self._current: dict[str, int] = {}
        self._failed_samples: dict[str, int] = {}
        """One is written before its job's own trace, so that no job counts as done without it."""
        self._earlier: list[tuple[int, _Names]] = []
        self.unrelated = 0
        self.other_hardware: set[str] = set()
        self.outdated = 0

    def resume(self, seed: int | None, retry: bool) -> Iterator[Trace]:
        """The traces that still hold, of each job that is done."""
        hardware = {environment.hardware for environment in self._environments}
        best, failed = dict[str, tuple[bool, int, int]](), dict[str, int]()
        for offset, trace in self._file.read():
            names = trace.definition, trace.solution, (trace.job and trace.job.beside) or trace.workload.uuid
            assert trace.evaluation is not None
            if not trace.job or names not in self._keys or trace.evaluation.environment.hardware not in hardware:
                self.unrelated += 1
                if trace.job and names in self._keys:
                    self.other_hardware.add(trace.evaluation.environment.hardware)
                continue
            self._earlier.append((offset, names))
            key = trace.job.checked
            if trace.job.beside:
                failed[key] = offset
                continue
            sample = failed.pop(key, -1)
            has_passed = trace.passed and sample < 0
            if self._holds(trace) and seed in (None, trace.evaluation.seed) and (has_passed or not retry):
                rank = trace.job.timed is not None, offset, sample
                best[key] = max(rank, best.get(key, rank))
        self._current = {key: offset for key, (_, offset, _) in best.items()}
        self._failed_samples = {key: sample for key, (_, _, sample) in best.items() if sample >= 0}
        self.outdated = len({names for _, names in self._earlier if not self._is_done(names)})
        offsets = self._offsets()
        yield from (trace for offset, trace in self._file.read() if offset in offsets)

    def remaining(self) -> Iterator[Job]:
        return (job for key, (job, _) in self._jobs.items() if key not in self._current)

    def record(self, job: Job, trace: Trace) -> Trace:
        stamp, is_sample = stamp_of(job), job.is_failed_sample(trace)
        done = len(self._current) + len(self._failed_samples) + 1
        planned = len(self._jobs) + len(self._failed_samples) + is_sample
        unfinished = Unfinished(done=done, planned=planned) if done < planned else None
        if is_sample:
            stamp = stamp.model_copy(update={"beside": job.workload.uuid})
        trace = trace.model_copy(update={"job": stamp, "unfinished": unfinished})
        (self._failed_samples if is_sample else self._current)[stamp.checked] = self._file.append(trace)
        return trace

    def close(self) -> None:
        superseded = {offset for offset, names in self._earlier if self._is_done(names)}
        self._file.close_without(superseded - self._offsets())

    def _offsets(self) -> set[int]:
        return {*self._current.values(), *self._failed_samples.values()}

    def _is_done(self, names: _Names) -> bool:
        return all(key in self._current for key in self._keys[names])

    def _holds(self, trace: Trace) -> bool:
        """A timed trace answers a job that only checks, and never the other way round."""
        assert trace.job is not None and trace.evaluation is not None
        if trace.job.checked not in self._jobs:
            return False
        then, timed = trace.evaluation.environment, self._jobs[trace.job.checked][1]
        is_same_machine = any((now.hardware, now.libs) == (then.hardware, then.libs) for now in self._environments)
        return is_same_machine and timed in (None, trace.job.timed)
