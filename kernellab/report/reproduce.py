"""Running a report's benchmarks again, from the report alone."""

import contextlib
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import BadInput, KernelLabError
from ..languages.kernel import Kernel
from ..run.bench import bench
from ..run.record import Record
from ..run.results import Results
from ..spec.blobs import InputFile
from ..spec.files import write_text
from ..spec.problem import Problem
from ..spec.recipe import BenchSettings, Recipe
from ..spec.solution import Solution
from ..spec.workload import SafetensorsInput, Workload
from .bundle import Bundle, find_input
from .comparison import Rerun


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
        settings = {name: getattr(recipe.settings, name) for name in BenchSettings.model_fields}
        settings |= {name: settings[name] or math.inf for name in ("timeout", "build_timeout")}
        settings |= {"device": self.device or ("cpu" if was_on_cpu else None)}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for module in recipe.modules:
                write_text(folder / module.path, module.content)
            files = {file.path: str(self._input(file, folder)) for file in record.input_files}
            workloads = {trace.workload.uuid: _with_files(trace.workload, files) for trace in record.traces}
            settings |= {"all_workloads": self.all_workloads or was_on_cpu, "progress": self.progress}
            whole = Results(notes=["The run in the report was interrupted."] * record.interrupted)
            for uuids, solutions in _by_workloads(record, recipe).items():
                problem = Problem(recipe.definition, [workloads[uuid] for uuid in uuids])
                baseline = Kernel(recipe.baseline, problem) if recipe.baseline else None
                with _importing_from(folder):
                    part = bench(*(Kernel(each, problem) for each in solutions), baseline=baseline, **settings)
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
    """One group, unless the run was interrupted. What had no verdict then may be what hung."""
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
    """The worker takes on our path, and so finds the reference's modules."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
