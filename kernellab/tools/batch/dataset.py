"""`bench_dataset`: every solution on every workload of its problem."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from ...errors import BadInput, choices, first_few, plural, quoted
from ...files import StrPath, folder_path
from ...lang.python import reference_modules
from ...locations import without_folders
from ...run.bench import baseline_solution, check_before_running, checked_settings, with_settings
from ...run.job import Job, worth_sampling
from ...run.runner import open_runner
from ...spec.inputs import InputFile, input_files
from ...spec.problem import Problem, problem_warnings
from ...spec.settings import Settings
from ...spec.workload import Workload
from ...views.show import LiveOutput
from ...worker import keep_worker_ready
from ...worker.interrupts import deferred, interruptible, notes_of
from .discovery import Contents, Faults, Match, Matcher, noting
from .leaderboard import Leaderboard, Standing
from .ledger import Ledger, TraceFile
from .view import DatasetProgress

_MOST_NAMED = 5


@with_settings
@deferred()
def bench_dataset(
    dataset: StrPath,
    solutions: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    baseline: str | None = None,
    retry: bool = False,
    blob_roots: Iterable[StrPath] = (),
    on: Any = None,
    progress: Callable[[Leaderboard], None] | None = None,
    **settings: Any,
) -> Leaderboard:
    """Check and time each solution on each workload of its problem, and rank them.

    A broken problem or solution is listed in `faults`, and the rest are run. An interrupt ends the run, and the
    leaderboard so far is returned with `interrupted` set.

    dataset: a tree of SOL-ExecBench's problem folders, FlashInfer-Bench's definitions, KernelBench's files or GPU
        MODE's folders.
    solutions: folders or files. A solution's JSON names its problem; a source file, or a folder above it, is named
        after it.
    output: a file to which each trace is appended when it is done. Jobs that are in it, and unchanged, are skipped.
    baseline: "compile" times against `torch.compile` of each reference.
    retry: run again the jobs in `output` that did not pass.
    blob_roots: further folders under which to look for safetensors inputs.
    on: a Dask scheduler's address, or a `Client`, over whose cluster to spread the jobs.
    progress: called with the leaderboard so far, at the start and for each trace, which is its `latest`. By default
        progress is shown in the notebook, or on stderr.
    """
    checked = _settings(settings)
    if baseline not in (None, "reference", "compile"):
        raise BadInput(f'the baseline of a dataset is "reference" or "compile", not {quoted(baseline)}')
    board = Leaderboard(_check_only=checked.check_only, _rules=checked.rules)
    if not isinstance(output, str | os.PathLike | None) or "\0" in str(output):
        raise BadInput(f"the output must be the path of a file, not {quoted(output)}")
    path = _scratch_file(board) if output is None else Path(output).expanduser()
    board._output = path.absolute()
    is_many = isinstance(solutions, Sequence) and not isinstance(solutions, str | os.PathLike)
    given: Any = solutions if is_many else [solutions]
    places, blob_roots = [folder_path(place, "solutions") for place in given], list(blob_roots)
    watching = nullcontext(progress) if progress else closing(DatasetProgress(LiveOutput(can_redraw=True).redraw))
    try:
        with watching as report, ExitStack() as stack, interruptible():
            matches = _match(dataset, places, blob_roots, board)
            if on is None:
                keep_worker_ready()  # so that the server does once what each worker would repeat
            runner = stack.enter_context(closing(open_runner(on)))
            stack.callback(lambda: board.notes.extend(runner.notes()))
            environments = [machine.environment for machine in runner.machines(checked.device)]
            only_small = not checked.all_workloads and any(environment.device == "cpu" for environment in environments)
            jobs = _plan_jobs(matches, checked, baseline, only_small, board)
            _hide_folders(board, [dataset, *places, *blob_roots])
            file = TraceFile(path)
            with closing(file), closing(Ledger(file, jobs, environments)) as ledger:
                report(board)
                for trace in ledger.resume(settings.get("seed"), retry):
                    board.reused += 1
                    board._add(trace)
                    report(board)
                board.notes += _notes_on_resuming(file, ledger, path.name)
                with closing(runner.run(ledger.remaining())) as finished:
                    for job, trace in finished:
                        board._add(ledger.record(job, trace))
                        report(board)
    except KeyboardInterrupt as interrupt:
        board.interrupted = True
        board.notes += notes_of(interrupt)
    return board


def _settings(given: dict[str, Any]) -> Settings:
    if "full_size" in given:
        raise BadInput("a dataset's workloads are its own. --full-size is for one problem: give --solution a file.")
    if "backward" in given:
        raise BadInput(
            "--backward is for one problem. In a dataset, a kernel's own backward is checked, and not timed."
        )
    if "tune" in given:
        raise BadInput("a dataset cannot be tuned. Tune one kernel: give --solution its file.")
    for name in given:
        if name not in Settings.model_fields:
            raise BadInput(f"a dataset takes no {name}. {choices(name, Settings.model_fields)}")
    return checked_settings(given)


def _scratch_file(board: Leaderboard) -> Path:
    folder = tempfile.mkdtemp(prefix="kernellab-")
    weakref.finalize(board, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder, "traces.jsonl")


def _match(dataset: StrPath, places: list[Path], blob_roots: Iterable[StrPath], board: Leaderboard) -> list[Match]:
    contents = Contents.of(folder_path(dataset, "dataset"), blob_roots)
    matches, board.unmatched = Matcher(contents).match(places)
    if not matches:
        unmatched = [f"{file}: is for none of its problems" for file in board.unmatched]
        raise BadInput(
            f"{', '.join(map(str, places))}: holds no solution that can be run on {dataset}. Name a source file, or "
            f"its folder, after its problem. {choices('', contents.items, _MOST_NAMED)}"
            + "".join(f"\n{reason}" for reason in [*contents.faults, *unmatched][:_MOST_NAMED])
        )
    solved = {match.item for match in matches}
    board.faults, board._problems = contents.faults, len(contents.items)
    board.unsolved = [name for name, item in contents.items.items() if item not in solved and not item.is_broken]
    return matches


def _plan_jobs(
    matches: Sequence[Match], settings: Settings, baseline: str | None, only_small: bool, board: Leaderboard
) -> list[Job]:
    """A solution's jobs follow one another, so that they can share a worker. `board` gets a standing for each."""
    jobs, without_ranks = [], settings.model_copy(update={"ranks": "turns"})
    large_count = sampled_count = 0
    for item, group in groupby(matches, key=lambda match: match.item):
        own, path = list(group), item.paths[0]
        problem = own[0].problem
        chosen = list({workload.to_json(): workload for workload in problem.workloads}.values())
        large, unestimated = list[Workload](), list[Standing]()
        if only_small and (small := [workload for workload in chosen if not workload.gpu_sized]):
            large, chosen = [workload for workload in chosen if workload.gpu_sized], small
        large_count += len(large)
        for match in own:
            standing = Standing(problem.name, match.solution.name, match.author, len(chosen), unestimated)
            board._standings[problem.name, match.solution.name] = standing
        board.notes += [f"{problem.name}: {note}" for note in problem_warnings(problem)]
        against = baseline_solution(baseline, problem, settings.check_only)
        board._baseline = against.name if against else "reference"
        with noting(board.faults, path):
            check_before_running(replace(problem, workloads=[]), [])
            modules = {match.file: reference_modules(problem, [match.solution, against]) for match in own}
            runnable = list(_runnable(problem, chosen, path, board.faults))
            samples = _samples(problem, [workload for workload, _ in runnable], large, path)
            sampled_count += sum(map(len, samples))
            jobs += [
                Job(
                    definition=problem.definition,
                    solutions=[match.solution],
                    workload=workload,
                    baseline=against,
                    settings=settings if problem.definition.mesh else without_ranks,
                    modules=modules[match.file],
                    input_files=files + input_files(larger, problem.blob_roots),
                    full_size=larger or None,
                )
                for match in own
                for (workload, files), larger in zip(runnable, samples, strict=True)
            ]
    for how, count in ("Only sampled", sampled_count), ("Left out", large_count - sampled_count):
        if count:
            board.notes.append(f"{how} on a CPU: {plural(count, 'GPU-sized workload')}. To run everything, add --all.")
    board.planned = len(jobs)
    return jobs


def _samples(
    problem: Problem, small: Sequence[Workload], large: Sequence[Workload], path: Path
) -> list[list[Workload]]:
    """For each small workload, the large ones that its job samples. The last of their dtypes takes them."""
    samples: list[list[Workload]] = [[] for _ in small]
    last = {repr((workload.dtypes, workload.backward)): at for at, workload in enumerate(small)}
    whole = [] if problem.definition.mesh else [workload for workload, _ in _runnable(problem, large, path, [])]
    for workload in worth_sampling(problem.definition, whole):
        if (at := last.get(repr((workload.dtypes, workload.backward)))) is not None:
            samples[at].append(workload)
    return samples


def _runnable(
    problem: Problem, workloads: Sequence[Workload], path: Path, faults: Faults
) -> Iterator[tuple[Workload, list[InputFile]]]:
    """The workloads that can be run, with their files. The others make one entry in `faults`."""
    own: Faults = []
    for workload in workloads:
        with noting(own, path):
            check_before_running(replace(problem, workloads=[workload]), [])
            yield workload, input_files([workload], problem.blob_roots)
    if len(own) > 1:
        faults.append(f"{own[0]} ({plural(len(own) - 1, 'more workload')} cannot be run either)")
    else:
        faults += own


def _hide_folders(board: Leaderboard, places: Sequence[StrPath]) -> None:
    """A leaderboard is saved in notebooks and written as a page, so it must not name this machine's folders."""
    above = [Path(place).expanduser().absolute().parent for place in places]
    board.faults = [without_folders(fault, above) for fault in board.faults]
    board.unmatched = [Path(without_folders(str(file), above)) for file in board.unmatched]


def _notes_on_resuming(file: TraceFile, ledger: Ledger, name: str) -> list[str]:
    notes = []
    if file.had_a_cut_line:
        notes.append(f"The last line of {name} was cut short, and was removed.")
    if ledger.outdated:
        notes.append(f"Run again, as out of date or retried: {plural(ledger.outdated, 'job')} of {name}.")
    if ledger.unrelated:
        count = plural(ledger.unrelated, "trace")
        notes.append(f"Kept in {name}, and not counted here: {count} of other jobs, other hardware or other commands.")
    if ledger.other_hardware:
        notes.append(f"These jobs also have traces from {first_few(sorted(ledger.other_hardware), _MOST_NAMED, '; ')}.")
    return notes
