"""Tab completion on a magic's line. Each magic has a `Syntax`; flags and their choices are read from its parser."""

import functools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from IPython.core import completer

from .. import hooks
from ..errors import BadInput, KernelLabError
from ..lang import BY_NAME
from ..lang.kernel import Composite, Kernel
from ..spec.base import BITS, canonical_dtype
from ..spec.loading import built_in_problems
from ..spec.problem import Problem, free_axes
from ..views.options import LineParser, Magic, split_axes, split_words, unquote
from .state import NotebookState, variables_of

_MAGIC = re.compile(r"\s*(?:[\w.,\s]+=\s*)?(%%?\w+)\s(.*)")
_ANNOTATED_SIZES = re.compile(r"""["'](?:\w+\s*:)?\s*[\w.]+\s*\[([^\]"']*)\](?:\s*in\s([^"']*))?["']""")
_ANNOTATED_SCALAR = re.compile(r"""(\w+)\s*:\s*["']?([\w.]+)(?![\w.]|\s*\[)""")


@dataclass(frozen=True)
class Line:
    """What is known about the line when Tab is pressed."""

    names: list[str]
    """The words before the cursor that are neither options nor axis values."""
    given_axes: list[str]
    body: str
    state: NotebookState
    namespace: Mapping[str, Any]

    @property
    def kernels(self) -> dict[str, Kernel]:
        return self.state.kernels | variables_of(self.namespace, Kernel)


@dataclass(frozen=True)
class Offer:
    words: dict[str, str] = field(default_factory=dict)
    """Each word with its kind, which the front end shows beside it."""
    paths: bool = False
    otherwise: dict[str, str] = field(default_factory=dict)
    """Offered when none of `words` matches what was typed."""

    def fitting(self, typed: str) -> list[tuple[str, str]]:
        best = [(word, kind) for word, kind in self.words.items() if word.startswith(typed)]
        return best or [(word, kind) for word, kind in self.otherwise.items() if word.startswith(typed)]


@dataclass(frozen=True)
class Syntax:
    parser: LineParser
    words: Callable[[Line], Offer]
    flags_of_a_call: Collection[str] | None = None
    """If the line may be a Python expression instead: the options that are allowed with one."""
    values: Mapping[str, Iterable[str]] = field(default_factory=dict)
    """What is offered after each of these options."""


# The words that each magic takes.


def kernel_words(line: Line) -> Offer:
    """`[KERNEL …] [AXIS=V,V …]`"""
    kernels = line.kernels
    named = [kernels[name].problem for name in line.names if name in kernels]
    axes = [axis for problem in named or filter(None, [line.state.latest]) for axis in free_axes(problem)]
    others = [name for name in kernels if name not in line.names]
    may_begin_a_call = not (line.names or line.given_axes)
    variables = dict.fromkeys(variables_of(line.namespace, object), "instance") if may_begin_a_call else {}
    pipelines = {name: "pipeline" for name in variables_of(line.namespace, Composite) if name not in line.names}
    return Offer(dict.fromkeys(others, "kernel") | pipelines | _axis_words(line, axes), otherwise=variables)


def _syntax_of(magic: Magic) -> Syntax:
    """A tool's line: `[KERNEL [AXIS=V …]]`"""

    def words(line: Line) -> Offer:
        if not (magic.takes_axes if line.names else magic.takes_kernel):
            return Offer()
        wanted = "axis" if line.names else "kernel"
        others = [name for name, value in variables_of(line.namespace, object).items() if magic.also_takes(value)]
        fitting = {word: kind for word, kind in kernel_words(line).words.items() if kind == wanted}
        return Offer(fitting, otherwise=dict.fromkeys(others, "instance"))

    return Syntax(magic.parser, words, values=magic.values)


def problem_words(line: Line) -> Offer:
    """`PROBLEM [AXIS=V,V …]`"""
    if not line.names:
        return _problems(line)
    try:
        problem = line.state.find_problem(unquote(" ".join(line.names)), line.namespace)
    except BadInput:
        return Offer()
    return Offer(_axis_words(line, free_axes(problem)))


def new_problem_words(line: Line) -> Offer:
    """`NAME [AXIS=V,V …]`, above a reference that need not be finished."""
    if not line.names:
        return Offer(dict.fromkeys(line.state.problems, "problem"))
    sizes = " ".join(part for parts in _ANNOTATED_SIZES.findall(line.body) for part in parts)
    scalars = [name for name, dtype in _ANNOTATED_SCALAR.findall(line.body) if canonical_dtype(dtype) in BITS]
    return Offer(_axis_words(line, [*re.findall(r"\b[^\W\d]\w*", sizes), *scalars]))


def new_kernel_words(line: Line) -> Offer:
    """`NAME`"""
    return Offer({} if line.names else dict.fromkeys([*line.state.kernels, *line.state.broken], "kernel"))


# The values that options take.


def _problems(line: Line) -> Offer:
    names = [*reversed(line.state.problems), *variables_of(line.namespace, Problem), *_built_in_names()]
    return Offer({name if re.fullmatch(r"[\w.-]+", name) else f'"{name}"': "problem" for name in names}, paths=True)


def _baselines(line: Line) -> Offer:
    pipelines = dict.fromkeys(variables_of(line.namespace, Composite), "pipeline")
    return Offer(dict.fromkeys(line.kernels, "kernel") | pipelines | _values(["compile", "reference"]).words)


def _tunable(line: Line) -> Offer:
    """Axes may follow `--tune` too."""
    kernels, latest = line.kernels, line.state.latest
    named = [kernels[name] for name in line.names if name in kernels]
    names = []
    for kernel in named or [known for known in line.state.kernels.values() if latest and known.problem is latest]:
        with suppress(KernelLabError):
            names += hooks.tune.tunable_names(kernel)
    return Offer(dict.fromkeys(_axis_words(line, names), "constant") | _axes_among(kernel_words(line)))


def _axes_among(offer: Offer) -> dict[str, str]:
    return {word: kind for word, kind in offer.words.items() if kind == "axis"}


def _clusters(line: Line) -> Offer:
    dask = sys.modules.get("distributed")  # without it, no variable holds a Client
    return Offer(dict.fromkeys(variables_of(line.namespace, dask.Client) if dask else (), "instance"))


def _values(words: Iterable[str]) -> Offer:
    return Offer(dict.fromkeys(words, "value"))


_FLAG_VALUES: dict[str, Callable[[Line], Offer]] = {
    "--baseline": _baselines,
    "--device": lambda _: _values(["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]),
    "--for": _problems,
    "--full-size": lambda line: Offer(_axes_among(kernel_words(replace(line, given_axes=[])))),
    "--lang": lambda _: _values(BY_NAME),
    "--on": _clusters,
    "--tune": _tunable,
}


def _flag_values(flag: str, syntax: Syntax, line: Line) -> Offer:
    action = syntax.parser._option_string_actions[flag]
    if flag in _FLAG_VALUES:
        return _FLAG_VALUES[flag](line)
    return (
        Offer(paths=True)
        if action.metavar in ("FILE", "DIR")
        else _values(map(str, syntax.values.get(flag) or action.choices or ()))
    )


@functools.cache
def _built_in_names() -> list[str]:
    return [problem.name for problem in built_in_problems()]


def _axis_words(line: Line, axes: Iterable[str]) -> dict[str, str]:
    return {f"{axis}=": "axis" for axis in axes if axis not in line.given_axes}


# Reading the line, and answering IPython.


def _offer(
    syntax: Syntax, text: str, body: str, state: NotebookState, namespace: Mapping[str, Any]
) -> tuple[str, Offer | None]:
    """The end of `text` that is being typed, and what may stand in its place. None leaves that to Python."""
    *before, word = split_words(f"{text}\0") or [""]
    if not word.endswith("\0"):  # it is in a comment
        return "", Offer()
    word, actions = word[:-1], syntax.parser._option_string_actions
    flag, others = None, []
    listing = None  # an option that takes all the words up to the next
    for earlier in before:
        if earlier.startswith("--"):
            listing = earlier if earlier in actions and actions[earlier].nargs == "+" else None
        elif flag is None:
            others.append(earlier)
        flag = earlier if flag is None and earlier in actions and actions[earlier].nargs not in (0, "+") else None
    names, _ = split_axes(others)
    given_axes = [axis for earlier in others if earlier not in names for axis in earlier.partition("=")[0].split(",")]
    if word.startswith("--") and "=" in word:
        flag, _, word = word.partition("=")
    *listed, last = word.split(",")
    names = [part for name in names for part in name.split(",")]
    line = Line(names, given_axes, body, state, namespace)
    if flag:
        return word, _flag_values(flag, syntax, line) if flag in actions else Offer()

    is_call = syntax.flags_of_a_call is not None and not all(name.isidentifier() for name in names)
    if word.startswith("--") or (word == "-" and not is_call):
        usable = [name for name in actions if not is_call or actions[name].dest in (syntax.flags_of_a_call or ())]
        return word, Offer({name: "option" for name in usable if name not in before})
    if split_axes([word])[1]:  # an axis's values
        return word, Offer()
    if listing:
        return last, _flag_values(listing, syntax, replace(line, given_axes=[*given_axes, *listed]))
    if is_call or (syntax.flags_of_a_call is not None and not re.fullmatch(r"[\w,]*", word)):
        return word, None
    return last, syntax.words(Line([*names, *listed], [*given_axes, *listed], body, state, namespace))


class _Nothing(list[Any]):
    """No completions. IPython lets a matcher silence the others only if it seems to have some."""

    def __len__(self) -> int:
        return 1


def register(shell: Any, state: NotebookState, syntaxes: Mapping[str, Syntax]) -> None:
    if not hasattr(completer, "context_matcher"):  # before IPython 8.6
        return

    @completer.context_matcher(identifier="kernellab", priority=1)
    def match(context: Any) -> dict[str, Any]:
        lines = context.full_text.split("\n")
        found = _MAGIC.fullmatch(lines[context.cursor_line][: context.cursor_position])
        is_first = not "".join(lines[: context.cursor_line]).strip()
        if not found or found[1] not in (*syntaxes, *hooks.MAGICS) or (found[1].startswith("%%") and not is_first):
            return {"completions": []}
        body = "\n".join(lines[context.cursor_line + 1 :])
        syntax = syntaxes.get(found[1]) or _syntax_of(hooks.load(found[1]))
        typed, offer = _offer(syntax, found[2], body, state, shell.user_ns)
        if offer is None or not found[2].endswith(typed):
            return {"completions": []}
        fitting = [completer.SimpleCompletion(word, type=kind) for word, kind in offer.fitting(typed)]
        return {
            "completions": fitting or _Nothing(),
            "matched_fragment": typed,
            "ordered": True,
            "suppress": True,
            "do_not_suppress": {"IPCompleter.file_matcher"} if offer.paths else set(),
        }

    shell.Completer.custom_matchers.append(match)
