"""The notebook's commands. Each is a few lines over a public function."""

import argparse
import inspect
import keyword
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch
from IPython.core.magic import (
    Magics,
    cell_magic,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.display import JSON

from .. import hooks
from ..device import cpu_device
from ..errors import BadInput, Unsupported
from ..lang import ANY_NAME
from ..lang.carry.closure import IMPLICIT_IMPORTS
from ..lang.kernel import NO_PROBLEM_YET, Composite, Kernel, definition, reference
from ..lang.kernel import kernel as make_kernel
from ..run.bench import bench, try_loading
from ..run.call import CALL_BUDGET, time_expression
from ..run.results import EXPORTING, Results, Timing
from ..run.runner import telling
from ..spec.loading import built_in_problems
from ..spec.problem import Problem, with_axes, with_full_size
from ..spec.settings import OF_TIMING, Settings
from ..views import show
from ..views.options import (
    LineParser,
    Magic,
    add_bench_options,
    add_full_size,
    bench_settings,
    split_axes,
    unquote,
)
from ..views.problems import Catalog
from ..worker.interrupts import deferred
from . import completion
from .starters import starter
from .state import NotebookFile, NotebookState

DEFINITION = LineParser("%%definition")
DEFINITION.add_argument("--atol", type=float, help="the absolute error allowed (default: by dtype and scale)")
DEFINITION.add_argument("--rtol", type=float, help="the relative error allowed (default: by dtype)")
DEFINITION.add_argument("--inputs", metavar="FILE", help="a safetensors file of real inputs, by name")
DEFINITION.add_argument("--mesh", metavar="N,N", help="shard the tensors over this mesh of ranks, such as 4 or 2,2")
add_full_size(DEFINITION)
KERNEL = LineParser("%%kernel")
KERNEL.add_argument("--for", dest="problem", metavar="PROBLEM", help="the problem it solves (default: the latest)")
KERNEL.add_argument("--lang", metavar="L", help=f"{ANY_NAME} (default: detected)")
BENCH = LineParser("%bench")
add_bench_options(BENCH, baseline="NAME")
REPORT = LineParser("%report")

# What Tab offers on each magic's line: the parser's flags, and the words that are not flags.
SYNTAXES = {
    "%%definition": completion.Syntax(DEFINITION, completion.new_problem_words),
    "%definition": completion.Syntax(LineParser("%definition"), completion.problem_words),
    "%%kernel": completion.Syntax(KERNEL, completion.new_kernel_words),
    "%bench": completion.Syntax(BENCH, completion.kernel_words, flags_of_a_call=OF_TIMING),
    "%report": completion.Syntax(REPORT, lambda _: completion.Offer(paths=True)),
}


_Function = TypeVar("_Function", bound=Callable[..., Any])


def _help(function: Callable[..., Any], parser: LineParser) -> str:
    return f"{inspect.getdoc(function)}\n\n{parser.format_help()}"


def _with_options_of(parser: LineParser) -> Callable[[_Function], _Function]:
    def document(function: _Function) -> _Function:
        function.__doc__ = _help(function, parser)
        return function

    return document


@magics_class
class KernelLabMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.state = NotebookState(shell)
        self._file = NotebookFile(shell)

    @no_var_expand
    @line_cell_magic
    @_with_options_of(DEFINITION)
    def definition(self, line: str, cell: str | None = None) -> Problem | Catalog:
        """Define the problem that kernels are to solve, or load one.

        Write the reference in PyTorch, with each tensor's dtype and shape. Every combination of the axis values
        is a workload:

            %%definition softmax M=1,127,4096 N=1024
            def run(x: "float32[M, N]") -> "float32[M, N]":
                return torch.softmax(x, dim=-1)

        To give pairs of values instead, write M,N=(1,4096),(128,512). For a size that fills a GPU, end the line with
        --full-size M=16384: a CPU only samples that, for the estimate. Annotations can also say:

            "float32[M, N // 2]"                    a dimension that is an expression
            "int64[M] in 0..V"                      values in a range, the end excluded
            "T[M, N]"                               a dtype that the line sweeps, as by T=float32,bfloat16
            "float32[M, N] strided"                 an input that also arrives sliced, transposed and expanded
            eps: float = 1e-6                       a scalar
            -> ("float32[M]", "lse: float32[M]")    several outputs
            "float32[K, N] S[1]"                    with --mesh: split along axis 1. R is replicated, P a partial sum

        To make some inputs yourself, add `def inputs(axes, device)`, which returns them in a dict.

        With one %, it loads a problem:

            %definition                  lists the problems
            %definition rmsnorm          loads a built-in one
            %definition path/to/folder   loads a SOL-ExecBench, FlashInfer-Bench or GPU MODE problem
            %definition 19_ReLU.py       loads a KernelBench file
        """
        options, words = DEFINITION.read(line)
        names, axes = split_axes(words)
        full_size = " ".join(vars(options).pop("full_size") or ())
        if cell is not None:
            name = DEFINITION.one_name(names, "%%definition softmax M=128 N=1024")
            source, namespace = f"%%definition\n{cell}", self.shell.user_ns
            problem = definition(source, axes, name=name, namespace=namespace, full_size=full_size, **vars(options))
            return self.state.define(problem, partial(reference, source, name, namespace))
        if any(value is not None for value in vars(options).values()):
            raise BadInput("--atol, --rtol, --inputs and --mesh belong to %%definition, with a reference below it.")
        if not words:
            built_in = {problem.name: problem for problem in built_in_problems()}
            return Catalog(list((built_in | self.state.problems).values()))
        problem = self.state.find_problem(unquote(" ".join(names)), self.shell.user_ns)
        return self.state.choose(with_full_size(with_axes(problem, axes), full_size))

    @no_var_expand
    @cell_magic
    @_with_options_of(KERNEL)
    def kernel(self, line: str, cell: str) -> Kernel:
        """Build a Triton, CUDA, Helion or PyTorch kernel, and bind NAME to a function that returns its outputs.

            %%kernel fast --for vector_add
            @triton.jit
            def add(x, y, out, n, BLOCK: tl.constexpr):
                i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
                tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

            def run(x, y, out):
                add[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), BLOCK=1024)

        `run` takes the inputs. It either returns the outputs, or takes them as further parameters, filled with zeros.
        torch, triton and tl need no import. You can use modules, constants, functions and kernels from earlier
        cells. They are copied into the kernel, which is updated when you change them.

        In CUDA, a launch line gives the grid, and parameters bind by name to inputs, outputs and axes:

            %%kernel plain --for vector_add
            // launch: grid=cdiv(N, 256), block=256
            __global__ void add(const float* x, const float* y, float* out, int N) {
                int i = blockIdx.x * blockDim.x + threadIdx.x;
                if (i < N) out[i] = x[i] + y[i];
            }

        Instead of a launch line, a host function `void run(…)` may launch kernels with <<<>>>, or the cell may be a
        torch extension. `plain.add[grid, block](x, y, out, n)` launches a kernel by hand, and needs no problem.

        Check and time it with `%bench fast`. A call, `fast(x, y)`, runs in the notebook's own process.
        """
        options, words = KERNEL.read(line)
        name, namespace = KERNEL.one_name(words, "%%kernel fused"), self.shell.user_ns
        if not name.isidentifier() or keyword.iskeyword(name):
            raise BadInput(f"{name!r} cannot name a kernel, as it must be a Python name. Use letters, digits and _.")
        if name in IMPLICIT_IMPORTS or isinstance(namespace.get(name), ModuleType):
            raise BadInput(f"A kernel called {name} would hide the module. Try {name}_version.")
        # If the new text does not build, nothing may go on to report on the old.
        self.state.withdraw(name)
        if isinstance(namespace.get(name), Kernel):
            del namespace[name]
        problem = self.state.find_problem(options.problem, namespace) if options.problem else self.state.latest
        self.state.broken[name] = problem.name if problem else ""
        make = partial(make_kernel, f"%%kernel\n{cell}", problem, name=name, language=options.lang, namespace=namespace)
        kernel = make()
        try:
            if printed := try_loading(kernel):
                print(printed)
        except Unsupported as reason:
            print(f"{name} cannot run on this machine. {reason}", file=sys.stderr)
        if problem:
            self.state.choose(problem)
        namespace[name] = self.state.admit(kernel, lambda: make().solution)
        return kernel

    @no_var_expand
    @needs_local_scope
    @line_magic
    @_with_options_of(BENCH)
    def bench(self, line: str, local_ns: dict[str, Any] | None = None) -> Results | Timing:
        """Check kernels against the reference, then time those that are right.

            %bench                          every kernel of the latest problem
            %bench fused tiled M=64,4096    these kernels, with other values of an axis
            %bench tiled --baseline fused
            %bench tiled --tune BLOCK=64,128,256 num_warps=4,8      tries all; best() on the result gives the fastest
            %bench fused --on client        on a Dask cluster: an address, or a variable that holds one or a Client
            %bench fused --backward         also the gradients, checked and timed apart
            %bench pipe fused               a kernellab.Pipeline, with the time of each stage, beside a kernel
            results = %bench fused          results.passed, results.traces, results.failure()

        Kernels run in a worker process, so a crash or a hang cannot harm the notebook. If you interrupt the cell,
        you keep the results so far.

        You can also time any call:

            %bench torch.softmax(x, -1)

        This is like %timeit, but each call gets new copies of its tensors. It needs no definition, checks nothing,
        takes only the options for timing, and runs in the notebook's own process.
        """
        options, words = BENCH.read(line)
        namespace = {**self.shell.user_ns, **(local_ns or {})}
        names, axes = split_axes(words)
        output = show.LiveOutput(can_redraw=hasattr(self.shell, "kernel"))
        if all(part.isidentifier() for name in names for part in name.split(",")):
            kernels = [
                self.state.find_kernel_or_pipeline(part, namespace) for name in names for part in name.split(",")
            ]
            return self._bench_kernels(kernels or self.state.kernels_of_latest(), axes, options, namespace, output)
        if axes or any(value is not None for name, value in vars(options).items() if name not in OF_TIMING):
            raise BadInput(
                f"%bench {' '.join(names)} times a call, so it takes no options other than "
                f"--{', --'.join(OF_TIMING)}, and no axis values."
            )
        result = time_expression(
            " ".join(words), namespace, Settings.of({"budget": CALL_BUDGET} | bench_settings(options))
        )
        output.finish(result)
        return result

    @deferred()
    def _bench_kernels(
        self,
        kernels: Sequence[Kernel | Composite],
        axes: str,
        options: argparse.Namespace,
        namespace: dict[str, Any],
        output: show.LiveOutput,
    ) -> Results:
        baseline = options.baseline
        if baseline not in (None, "reference", "compile") or isinstance(namespace.get(baseline), Kernel | Composite):
            baseline = self.state.find_kernel_or_pipeline(baseline, namespace)
        options.on = self.state.find_cluster(options.on, namespace)
        output.begin()
        try:
            with telling(output.interim, verdicts_first=True):
                results = bench(
                    *kernels, axes=axes or None, baseline=baseline, progress=output.update, **bench_settings(options)
                )
        except Exception:
            output.erase()
            raise
        output.finish(results)
        return results

    @no_var_expand
    @line_magic
    def report(self, line: str) -> None:
        """Write the saved notebook, with its outputs, as one HTML file that `kernellab reproduce` can run again.

            %report                 under the notebook's name
            %report softmax.html

        Nothing is run again. JupyterLab saves the notebook first; elsewhere, save it yourself. While
        `kernellab report` runs the notebook, this does nothing.
        """
        _, words = REPORT.read(line)
        if len(words) > 1:
            REPORT.error("give one file, in quotes if its name has spaces")
        if os.environ.get(EXPORTING):
            return
        from ..tools.report.write import write_saved, write_without_notebook

        output, was_saved = unquote(words[0]) if words else None, self._file.ask_to_save()
        if file := self._file.find():
            print(write_saved(file, output, self._file.unsaved(file), was_saved))
        else:
            print(write_without_notebook(list(filter(self.state.is_up_to_date, show.shown_results)), output))

    def starter(self, language: str, taken: list[str]) -> JSON:
        """For the JupyterLab extension, which calls this by name: a first cell for the latest problem."""
        if (problem := self.state.latest) is None:
            raise BadInput(NO_PROBLEM_YET)
        names = {*taken, *self.shell.user_ns, *self.state.kernels, *self.state.broken}
        return JSON({"source": starter(problem, language, names)})


class _ToolMagic:
    """A magic that imports its tool only when it is run, or asked for its help."""

    def __init__(self, name: str, state: NotebookState) -> None:
        self._name, self._state = name, state

    def __call__(self, line: str, *cell: str) -> Any:
        magic: Magic = hooks.load(self._name)
        return magic.run(self._state, *magic.parser.read(line), *cell)

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        magic: Magic = hooks.load(self._name)
        return _help(magic.run, magic.parser)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """IPython follows this to the file that `?` names and the source that `??` shows."""
        magic: Magic = hooks.load(self._name)
        return magic.run


def register(shell: Any) -> None:
    if not torch.cuda.is_available():
        cpu_device().emulate_triton()
    if KernelLabMagics.__name__ not in shell.magics_manager.registry:  # %reload_ext must not forget the kernels
        shell.register_magics(magics := KernelLabMagics(shell))
        for name in hooks.MAGICS:
            kind = "cell" if name.startswith("%%") else "line"
            shell.register_magic_function(no_var_expand(_ToolMagic(name, magics.state)), kind, name.lstrip("%"))
        show.notebooks.append(magics.state)
        completion.register(shell, magics.state, SYNTAXES)
        shell.events.register("post_run_cell", magics.state.follow_changes)
        shell.events.register("post_run_cell", show.cell_finished)
