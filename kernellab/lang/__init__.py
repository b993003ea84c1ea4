"""From source to a callable: the registry of languages, and how one is chosen for a cell, a file or a solution.

To add a language, write a subclass of `Language` in a new file here, and add a line at the end of `_REGISTRY`.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from .. import hooks
from ..errors import BadInput, Unsupported, choices
from ..spec.definition import Definition
from ..spec.problem import local_definition
from ..spec.solution import Solution
from .base import Built, Language

if TYPE_CHECKING:
    from ..device.base import Device

# Each is "module:Class". Where several claim a source, the last one gets it. Where none does, the first one gets it
# (for a file, the first with its suffix).
_REGISTRY = (
    "python:Python",
    "python:PyTorch",
    "python:Triton",
    "cuda:Cuda",
    "helion:Helion",
)


def _one_of(words: Iterable[str]) -> str:
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} or {last}"


LANGUAGES: list[Language] = [pkgutil.resolve_name(f"{__name__}.{entry}")() for entry in _REGISTRY]
BY_NAME = {name: language for language in LANGUAGES for name in language.names}
# For help texts and messages.
ANY_NAME = _one_of(language.names[0] for language in LANGUAGES)
ANY_SUFFIX = _one_of(language.suffixes[0] for language in LANGUAGES)


class _Unknown(Language):
    """For a solution whose entry file no language builds. It can be loaded, and its verdict is UNSUPPORTED."""

    title = "an unknown language"

    def build(self, solution: Solution, definition: Definition, device: Device) -> Built:
        known = _one_of(language.title for language in LANGUAGES)
        raise Unsupported(f"kernellab runs kernels in {known}; {solution.entry_file.path} is in none of them.")


def language_for_cell(source: str, name: str | None = None) -> Language:
    """The language with this `name`, or else the one that recognises the text."""
    if name is None:
        return _choose(LANGUAGES, lambda language: language.recognises(source))
    if name not in BY_NAME:
        raise BadInput(f"unknown language {name!r}. {choices(name, BY_NAME)}")
    return BY_NAME[name]


def language_for_file(path: str, source: str = "") -> Language | None:
    """Among the languages with this file's suffix, the one that recognises its text. None if there are none."""
    candidates = _with_suffix_of(path)
    return _choose(candidates, lambda language: language.recognises(source)) if candidates else None


def language_of(solution: Solution) -> Language:
    """Among the languages with the entry file's suffix, the one that `spec.languages` names.

    The suffix comes first because published solutions name languages loosely: Python that calls `load_inline` may
    say "cuda".
    """
    candidates = _with_suffix_of(solution.entry_file.path) or [_Unknown()]
    return _choose(candidates, lambda language: any(name in language.names for name in solution.spec.languages))


def check(solution: Solution, definition: Definition) -> None:
    language_of(solution).check(solution, local_definition(definition))


def build(solution: Solution, definition: Definition, device: Device) -> Built:
    if definition.forward:
        built: Built = hooks.gradients.differentiated(build(solution, definition.forward, device), definition)
        return built
    return language_of(solution).build(solution, local_definition(definition), device)


def _with_suffix_of(path: str) -> list[Language]:
    return [language for language in LANGUAGES if PurePosixPath(path).suffix.lower() in language.suffixes]


def _choose(candidates: Sequence[Language], claims: Callable[[Language], bool]) -> Language:
    return next(filter(claims, reversed(candidates)), candidates[0])
