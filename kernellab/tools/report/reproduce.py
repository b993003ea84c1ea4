"""Running a report's benchmarks again, from the report alone, and setting the results beside its own."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import BadInput, KernelLabError, plural
from ...files import write_text
from ...lang.kernel import Kernel
from ...run.bench import bench
from ...run.results import Record, Results
from ...spec.inputs import InputFile
from ...spec.problem import Problem
from ...spec.settings import Recipe, Settings
from ...spec.solution import Solution
from ...spec.trace import Trace
from ...spec.workload import SafetensorsInput, Workload
from ...views.blocks import Block, Line, Listing, Table, Words, factor, note, speedup_with_margin, tie_word
from ...views.grid import TOO_CLOSE, Entry, Grid
from .bundle import Bundle, find_input

_MAX_REASONS = 3


@dataclass(frozen=True)
class Rerun:
    record: Record
    results: Results
    obstacle: str = ""
    """Why it could not be run."""

    def pairs(self) -> list[tuple[Entry, Entry | None]]:
        """A sample counts if it has failed, then or now. One that finds nothing may leave no entry."""
        then, now = (
            {(entry.kernel, entry.workload.uuid): entry for entry in Grid(results).entries}
            for results in (self.record.results(), self.results)
        )
        sampled = {workload.uuid for workload in self.record.left_out}
        unfinished = {entry.kernel for entry in now.values() if not entry.passed}
        for place, entry in (then | now).items():
            if entry.workload.uuid in sampled and entry.has_failed:
                then.setdefault(place, replace(entry, is_only_sampled=True))
                if now and entry.kernel not in unfinished and not self.results.interrupted:
                    now.setdefault(place, replace(entry, is_only_sampled=True))
        return [(entry, now.get(place)) for place, entry in then.items()]

    def changes(self) -> list[tuple[Entry, Entry]]:
        return [(then, now) for then, now in self.pairs() if now and _status(now) != _status(then)]


def _status(entry: Entry) -> str:
    return "only sampled" if entry.is_only_sampled else entry.evaluation.status


@dataclass(frozen=True)
class Reproducer:
    bundle: Bundle
    blob_roots: Sequence[Path]
    """Where to look for the inputs of which the report has only hashes."""
    device: str | None = None
    all_workloads: bool = False
    progress: Callable[[Results], None] | None = None

    def reruns(self) -> Iterator[Rerun]:
        for record in self.bundle.records:
            if record.recipe:
                try:
                    yield Rerun(record, self._run(record, record.recipe))
                except KernelLabError as error:
                    yield Rerun(record, Results(), obstacle=str(error))

    def _run(self, record: Record, recipe: Recipe) -> Results:
        was_on_cpu = all(trace.evaluation.environment.device == "cpu" for trace in record.traces if trace.evaluation)
        settings = {name: getattr(recipe.settings, name) for name in Settings.model_fields}
        settings |= {"device": self.device or ("cpu" if was_on_cpu else None)}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for module in recipe.modules:
                write_text(folder / module.path, module.content)
            files = {file.path: str(self._input(file, folder)) for file in record.input_files}
            workloads = {trace.workload.uuid: _with_files(trace.workload, files) for trace in record.traces}
            has_run_all = was_on_cpu and recipe.settings.all_workloads
            settings |= {"all_workloads": self.all_workloads or has_run_all, "progress": self.progress}
            whole = Results(notes=["The run in the report was interrupted."] if record.interrupted else [])
            for uuids, solutions in _by_workloads(record, recipe).items():
                larger = [workload for workload in record.left_out if workload.uuid not in uuids]
                problem = Problem(recipe.definition, [*(workloads[uuid] for uuid in uuids), *larger])
                baseline = Kernel(recipe.baseline, problem) if recipe.baseline else None
                with _importing_from(folder):
                    part = bench(*(Kernel(solution, problem) for solution in solutions), baseline=baseline, **settings)
                whole = Results(whole.traces + part.traces, 0, part.interrupted, whole.notes + part.notes)
                if part.interrupted:
                    break
            return whole

    def _input(self, file: InputFile, folder: Path) -> Path:
        if (content := self.bundle.content_of(file)) is not None:
            copy = folder / f"{file.sha256}.safetensors"
            copy.write_bytes(content)
            return copy
        if found := find_input(file, self.blob_roots):
            return found
        raise BadInput(
            f"The report has only the hash of {file.path}, SHA-256 {file.sha256}, and no such file was found. "
            "Put it beside the report, or name its folder with --blobs."
        )


def _by_workloads(record: Record, recipe: Recipe) -> dict[tuple[str, ...], list[Solution]]:
    """Kernels by the workloads on which they got a verdict. An interrupted run's others may be what hung."""
    groups: dict[tuple[str, ...], list[Solution]] = {}
    for solution in recipe.solutions:
        if uuids := tuple(trace.workload.uuid for trace in record.traces if trace.solution == solution.name):
            groups.setdefault(uuids, []).append(solution)
    return groups


def _with_files(workload: Workload, files: dict[str, str]) -> Workload:
    inputs = dict(workload.inputs)
    for name, source in inputs.items():
        if isinstance(source, SafetensorsInput):
            if source.path not in files:
                raise BadInput(f"The report has neither {source.path} nor its hash.")
            inputs[name] = source.model_copy(update={"path": files[source.path]})
    return workload.model_copy(update={"inputs": inputs})


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The worker inherits our sys.path, and so finds the reference's modules."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


# What `kernellab reproduce` prints.


def rerun_page(rerun: Rerun, number: int) -> Iterator[Block]:
    title = Words(f"{number}. {rerun.record.traces[0].definition}")
    if rerun.obstacle:
        yield Line(title, Words(f"was not run. {rerun.obstacle}"))
        return
    yield Line(title, Words(f"(seed {rerun.record.recipe.settings.seed})" if rerun.record.recipe else ""))
    rows = []
    for then, now in rerun.pairs():
        verdict = _status(now) if now else "not run"
        if now and _status(now) != _status(then):
            verdict += " (changed)"
        rows.append([then.label, then.kernel, _status(then), verdict, *map(_speedup, (then, now))])
    header = ["workload", "kernel", "verdict then", "verdict now", "speed-up then", "speed-up now"]
    yield Table(header, [list(map(Words, row)) for row in rows], numbers_from=4)
    explained = [(then, now) for then, now in rerun.changes() if now.message and not now.is_only_sampled]
    for then, now in explained[:_MAX_REASONS]:
        yield Listing(Words(f"{then.kernel} on {then.label}: {now.evaluation.status}"), now.message)
    yield from map(note, rerun.results.notes)


def closing_page(reruns: Sequence[Rerun]) -> Iterator[Block]:
    ran = [rerun for rerun in reruns if rerun.results.traces]
    then = _environment([trace for rerun in ran for trace in rerun.record.traces])
    now = _environment([trace for rerun in ran for trace in rerun.results.traces])
    differing = [[key, then.get(key, "-"), now.get(key, "-")] for key in then | now if then.get(key) != now.get(key)]
    if differing:
        yield Table(["environment", "then", "now"], [list(map(Words, row)) for row in differing])
    elif ran:
        yield note(f"The environment is the same: {', '.join(f'{key} {value}' for key, value in now.items())}.")
    pairs = [pair for rerun in reruns for pair in rerun.pairs()]
    compared, changed = sum(now is not None for _, now in pairs), sum(len(rerun.changes()) for rerun in reruns)
    left = Words(f"{len(pairs) - compared} more could not be compared." if compared < len(pairs) else "")
    if changed:
        yield Line(Words(f"✗ {changed} of {plural(compared, 'verdict')} changed."), left)
    elif compared:
        yield Line(Words(f"✓ {plural(compared, 'verdict')} compared, and none changed."), left)
    else:
        yield Line(Words("? No verdict could be compared."))


def _speedup(entry: Entry | None) -> str:
    if entry is None or not (timed := entry.timed) or not timed.speedup_factor:
        return ""
    figure = factor(timed.speedup_factor, True) if entry.is_estimated else speedup_with_margin(timed)
    if timed.is_tie:
        figure = TOO_CLOSE if entry.is_estimated else f"{tie_word(timed)}, {figure}"
    if timed.baseline != "reference":
        figure += f" over {timed.baseline}"
    if entry.is_estimated and entry.estimate:
        return f"{figure} ({entry.estimate.target} estimate)"
    return f"{figure} (CPU)" if entry.evaluation.environment.device == "cpu" else figure


def _environment(traces: Sequence[Trace]) -> dict[str, str]:
    values: dict[str, dict[str, None]] = {}
    for environment in (trace.evaluation.environment for trace in traces if trace.evaluation):
        for key, value in {
            "hardware": environment.hardware,
            "device": environment.device or "-",
            **environment.libs,
        }.items():
            values.setdefault(key, {})[value] = None
    return {key: "; ".join(found) for key, found in values.items()}
