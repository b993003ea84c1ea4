"""Checking and timing kernels on a problem's workloads."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from .. import hooks, lang
from ..cuda.gpus import target_named
from ..errors import BadInput, CompileError, Unsupported, plural, quoted
from ..lang.kernel import Composite, Kernel
from ..lang.python import home_modules, reference_modules, reference_solution
from ..locations import without_folders
from ..spec.inputs import input_files
from ..spec.problem import (
    Problem,
    blaming,
    check_blobs,
    check_workload,
    origin_of,
    problem_warnings,
    swept,
    with_backward,
    with_full_size,
)
from ..spec.settings import Recipe, Settings
from ..spec.solution import Solution
from ..spec.trace import Forecast, Status, Trace, scrubbed
from ..spec.workload import Axes, Workload
from ..worker import Worker, keep_worker_ready
from ..worker.interrupts import deferred, interruptible, notes_of
from ..worker.messages import Machine, WorkerError
from .job import Job, bound_on, trace_of, worth_sampling
from .results import Failure, Results
from .runner import LocalRunner, count, load, open_runner, tell, too_large

_MOST_LISTED = 4

_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_settings(function: _Function) -> _Function:
    """Spell out a function's `**settings`, for `help` and for completion."""
    signature, fields = inspect.signature(function), Settings.model_fields
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
        for name, field in fields.items()
    ]
    vars(function)["__signature__"] = signature.replace(
        parameters=[*list(signature.parameters.values())[:-1], *keywords]
    )
    lines = "".join(f"\n{name}: {field.description}." for name, field in fields.items())
    function.__doc__ = f"{inspect.getdoc(function)}\n{lines}"
    return function


@with_settings
@deferred()
def bench(
    *kernels: Kernel | Composite,
    axes: Axes | None = None,
    full_size: Axes | None = None,
    backward: bool = False,
    tune: Any = None,
    baseline: Kernel | Composite | str | None = None,
    on: Any = None,
    progress: Callable[[Results], None] | None = None,
    **settings: Any,
) -> Results:
    """Check kernels or pipelines of one problem against its reference, then time those that are right, in a worker.

    An interrupt ends the run, and the results so far are returned with `interrupted` set. In a notebook it also
    cancels the queued cells.

    axes: values in place of the problem's own, as "M=1,127" or {"M": [1, 127]}.
    full_size: the axis values of GPU-sized workloads, which a CPU only samples, for faults and for the estimate.
    backward: also check and time the gradients, as workloads of their own. A kernel's own backward is always checked.
    tune: constants to try in each combination, as "BLOCK=64,128 num_warps=4,8" or {"BLOCK": [64, 128]}.
    baseline: what to time against instead of the reference: another kernel, or "compile" for `torch.compile` of it.
    on: a Dask scheduler's address, or a `Client`, on whose cluster to run. `device` then means one there.
    progress: called with the results so far, at the start and after each trace.
    """
    problem, recipe, notes = _plan(kernels, axes, full_size, tune, baseline, checked_settings(settings), on is None)
    problem = with_backward(problem) if backward else problem
    modules = home_modules(problem) if on is None else recipe.modules
    whole: dict[str, Any] = {"definition": recipe.definition, "baseline": recipe.baseline, "settings": recipe.settings}
    whole["checks_gradients"] = not any(workload.backward for workload in problem.workloads)
    whole["is_hurried"] = settings.get("budget") is None and not problem.definition.mesh

    def job(solutions: list[Solution], workload: Workload) -> Job:
        paths = {getattr(source, "path", None) for source in workload.inputs.values()}
        known = input_files([workload], problem.blob_roots) if workload in results._left_out else results._input_files
        files = [file for file in known if file.path in paths]
        return Job(solutions=solutions, workload=workload, modules=modules, input_files=files, **whole)

    def replay(trace: Trace) -> Failure:
        workload = next(workload for workload in problem.workloads if workload.uuid == trace.workload.uuid)
        again = job([solution for solution in recipe.solutions if solution.name == trace.solution], workload)
        if trace.evaluation and trace.evaluation.environment.device == "cpu":  # a GPU would draw other inputs
            again = again.model_copy(update={"settings": again.settings.model_copy(update={"device": "cpu"})})
        with closing(open_runner(on, alike=True)) as runner:
            return runner.failure(again)

    results = Results(notes=notes, _replay=replay, _recipe=recipe, _problem=problem)
    report = progress or (lambda _: None)
    try:
        with ExitStack() as stack, interruptible():
            runner = stack.enter_context(closing(open_runner(on, alike=True)))
            stack.callback(lambda: results.notes.extend(runner.notes()))
            (machine,) = runner.machines(recipe.settings.device)
            results.notes += filter(None, [machine.note])
            if recipe.settings.counters:
                whole["settings"] = hooks.counters.aimed(recipe.settings, machine.environment)
            workloads = _workloads_for(machine, problem, recipe.settings, results.notes)
            results._input_files = input_files(workloads, problem.blob_roots)
            results._left_out = [each for each in problem.workloads if each.gpu_sized and each not in workloads]
            results.planned = len(workloads) * len(recipe.solutions)
            is_sampled = job([], workloads[0]).is_sampled_beside(machine.environment.device)
            results._is_estimating = is_sampled and not recipe.settings.check_only
            report(results)
            jobs = (job(group, workload) for group in runner.groups(recipe.solutions) for workload in workloads)
            for _, trace in stack.enter_context(closing(runner.run(jobs))):
                results.traces.append(trace)
                report(results)
            results.notes += _odd_sizes(results, problem)
            if is_sampled:
                local = runner if isinstance(runner, LocalRunner) else stack.enter_context(closing(LocalRunner()))
                _sample(results, local, functools.partial(job, recipe.solutions), report)
            if target := recipe.settings.target:
                results.forecasts = _forecasts(problem, _not_run(problem, results), target)
    except KeyboardInterrupt as interrupt:
        results.interrupted = True
        results.notes += notes_of(interrupt)
    results._is_estimating = False
    if on is None:
        keep_worker_ready()
    else:  # a cluster answers in any order
        places = {workload.uuid: at for at, workload in enumerate(problem.workloads)}
        order = {solution.name: at for at, solution in enumerate(recipe.solutions)}
        results.traces.sort(key=lambda trace: (places[trace.workload.uuid], order[trace.solution or ""]))
    return results


def cost(problem: Problem, axes: Axes | None = None, target: str | None = None) -> list[Forecast]:
    """Each workload's FLOPs and least bytes, and with a `target` such as "h100" its lower bound on that GPU.

    The reference is traced on shapes alone, in a worker process. Nothing is allocated, so any size will do.
    """
    if not isinstance(problem, Problem):
        raise BadInput(f"cost takes a problem made by definition() or load_problem(), not {quoted(problem)}")
    problem = swept(problem, axes)
    return _forecasts(problem, problem.workloads, checked_settings({"target": target}).target)


def try_loading(kernel: Kernel) -> str:
    """Run a kernel's top-level code in a worker, where it can do the notebook no harm. Returns what it printed."""
    with Worker(modules=home_modules(kernel.problem), leave_spare=True) as worker:
        try:
            worker.call(load, kernel.solution, kernel.problem.definition)
        except WorkerError as error:
            if error.fault.status == Status.REWARD_HACK:  # a verdict, which `bench` gives
                return ""
            raise (Unsupported if error.fault.status == Status.UNSUPPORTED else CompileError)(str(error)) from None
    return without_folders(worker.printed)


def checked_settings(given: dict[str, Any]) -> Settings:
    if given.get("target") is not None:
        target_named(given["target"])
    return Settings.of(given)


def _plan(
    given: Sequence[Any],
    axes: Axes | None,
    full_size: Axes | None,
    tune: Any,
    baseline: Any,
    settings: Settings,
    is_local: bool,
) -> tuple[Problem, Recipe, list[str]]:
    """All that can be settled, or refused, before a worker starts. The list is of notes."""
    kernels, notes = list(given), list[str]()
    if any(isinstance(kernel, Composite) for kernel in (*kernels, baseline)):
        (*kernels, baseline), axes, notes = hooks.pipelines_as_kernels([*kernels, baseline], axes)
    problem = _common_problem([*kernels, baseline] if kernels and isinstance(baseline, Kernel) else kernels)
    if tune is not None:
        kernels, axes, tuning_notes = hooks.tune.expand(kernels, tune, axes)
        notes += tuning_notes
    problem = with_full_size(swept(problem, axes), full_size)
    solutions = list({kernel.name: kernel.solution for kernel in kernels}.values())
    against = baseline_solution(baseline, problem, settings.check_only)
    check_before_running(problem, [*solutions, *filter(None, [against])])
    if settings.ranks != "turns" and not problem.definition.mesh:
        raise BadInput(f"{problem.name} has no ranks. Give its definition a mesh, as in --mesh 2.")
    modules = reference_modules(problem, [*solutions, against], leaves=is_local)
    recipe = Recipe(
        definition=problem.definition, solutions=solutions, baseline=against, settings=settings, modules=modules
    )
    return problem, recipe, [*notes, *problem_warnings(problem)]


def _common_problem(kernels: Sequence[Any]) -> Problem:
    if not kernels:
        raise BadInput("bench needs at least one kernel")
    by_name: dict[str, Kernel] = {}
    for kernel in kernels:
        if not isinstance(kernel, Kernel):
            raise BadInput(f"bench takes kernels from kernel() or load_kernel(), and pipelines, not {quoted(kernel)}")
        kernel._refresh()
        if by_name.setdefault(kernel.name, kernel).solution != kernel.solution:
            raise BadInput(f"two different kernels are called {kernel.name}: give each a name of its own")
        first: Kernel = kernels[0]
        if kernel.problem.definition != first.problem.definition:
            other = kernel.problem.name if kernel.problem.name != first.problem.name else "another definition of it"
            raise BadInput(f"{first.name} is for {first.problem.name} and {kernel.name} for {other}: bench them apart")
    return first.problem


def baseline_solution(baseline: Kernel | str | None, problem: Problem, check_only: bool) -> Solution | None:
    if check_only and baseline not in (None, "reference"):
        raise BadInput("--check-only times nothing, so it takes no baseline")
    if isinstance(baseline, Kernel):
        return baseline.solution
    if baseline not in (None, "reference", "compile"):
        raise BadInput(f'the baseline must be a kernel, "reference" or "compile", not {quoted(baseline)}')
    return reference_solution(problem.definition, compiled=True) if baseline == "compile" else None


def check_before_running(problem: Problem, solutions: Sequence[Solution]) -> None:
    for solution in (reference_solution(problem.definition), *solutions):
        with blaming(solution.name):
            lang.check(solution, problem.definition)
    for workload in problem.workloads:
        with blaming(origin_of(problem, workload)):
            check_workload(problem.definition, workload)
            check_blobs(problem, workload)


def _workloads_for(machine: Machine, problem: Problem, settings: Settings, notes: list[str]) -> list[Workload]:
    workloads, large = problem.workloads, [workload for workload in problem.workloads if workload.gpu_sized]
    if machine.environment.device == "cpu" and not settings.all_workloads and 0 < len(large) < len(workloads):
        listed = [workload.describe() for workload in large[:_MOST_LISTED]]
        if len(large) > _MOST_LISTED:
            listed.append("…")
        left_out = plural(len(large), "GPU-sized workload")
        how = "Left out on a CPU" if problem.definition.mesh else "Only sampled on a CPU, with no verdict"
        notes.append(f"{how}: {left_out} ({'; '.join(listed)}). To run everything, add --all.")
        workloads = [workload for workload in workloads if not workload.gpu_sized]
    if all(too_large(problem.definition, workload, machine) for workload in workloads):
        raise BadInput(f"{origin_of(problem, workloads[0])}: {too_large(problem.definition, workloads[0], machine)}")
    return workloads


def _odd_sizes(results: Results, problem: Problem) -> list[str]:
    """A suggestion, if no kernel that passed has met the ragged end of a tensor."""
    passed = [
        (trace, trace.evaluation) for trace in results.traces if trace.evaluation and trace.evaluation.correctness
    ]
    blocks = [evaluation.whole_block or 0 for _, evaluation in passed if evaluation.status == Status.PASSED]
    if not blocks or not all(blocks):
        return []
    axis = problem.definition.var_axes[-1]
    size = max(passed[0][0].workload.axes[axis] - 1, 1)
    return [f"Every size is a multiple of a block of {min(blocks)}. To test the masks, try {axis}={size} too."]


def _not_run(problem: Problem, results: Results) -> list[Workload]:
    ran = {
        trace.workload.uuid
        for trace in results.traces
        if trace.evaluation and trace.evaluation.status != Status.UNSUPPORTED
    }
    return worth_sampling(problem.definition, [workload for workload in problem.workloads if workload.uuid not in ran])


def _sample(
    results: Results, runner: LocalRunner, job_on: Callable[[Workload], Job], report: Callable[[Results], None]
) -> None:
    """Sample the workloads that were not run, for the kernels that are right so far. Then add any estimate put off."""
    assert results._problem and results._recipe
    traces, solutions = results.traces, {solution.name: solution for solution in results._recipe.solutions}
    for workload in _not_run(results._problem, results):
        for name, solution in solutions.items():
            own = {at: trace.evaluation for at, trace in enumerate(traces) if trace.solution == name}
            statuses = {evaluation.status: evaluation for evaluation in own.values() if evaluation}
            if statuses.keys() - {Status.UNSUPPORTED} != {Status.PASSED}:
                continue
            job, last = job_on(workload).timed_as(solution, statuses[Status.PASSED]), max(own)
            tell(f"Sampling {job.describe()}…")
            found = runner.sample(job, was_run=False)
            if found.failure:
                traces.append(trace_of(job, statuses[Status.PASSED].environment, found.failure))
                results.planned += 1
                results._input_files += [file for file in job.input_files if file not in results._input_files]
                # A kernel is judged once on a workload, so a verdict that it was too large gives way.
                for at in [at for at in own if traces[at].workload.uuid == workload.uuid]:
                    sampled = traces.pop(at).sampled
                    traces[-1] = traces[-1].model_copy(update={"sampled": sampled})
                    results.planned -= 1
                report(results)
            elif found.estimate and not job.settings.check_only:
                sampled = [*(traces[last].sampled or ()), found.estimate]
                traces[last] = traces[last].model_copy(update={"sampled": sampled})
    workloads = {workload.uuid: workload for workload in results._problem.workloads}
    for at, trace in enumerate(traces):
        if (evaluation := trace.evaluation) and evaluation.performance and not evaluation.estimate:
            job = job_on(workloads[trace.workload.uuid]).timed_as(solutions[trace.solution or ""], evaluation)
            tell(f"Estimating {job.describe()}…")
            found = runner.sample(job, was_run=True)
            changes = {"estimate": found.estimate, "accesses": evaluation.accesses or found.accesses}
            traces[at] = trace.model_copy(update={"evaluation": evaluation.model_copy(update=changes)})


def _forecasts(problem: Problem, workloads: Sequence[Workload], target: str | None) -> list[Forecast]:
    """They take shapes alone, so this machine can make them, for workloads that are far too large to run."""
    definition, settings = problem.definition, Settings()
    jobs = [Job(definition=definition, solutions=[], workload=workload, settings=settings) for workload in workloads]
    with Worker("cpu", modules=home_modules(problem), leave_spare=True) as worker:
        costs = [scrubbed(count(worker, job, allocates=False)[0]) for job in jobs]
    pairs = zip(workloads, costs, strict=True)
    return [Forecast(axes=workload.axes, cost=cost, target=bound_on(target, cost)) for workload, cost in pairs]
