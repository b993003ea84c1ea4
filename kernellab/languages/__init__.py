"""From source to a callable. To add a language, write a module that fits `Language` and list it in `LANGUAGES`."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, Protocol

from ..errors import Unsupported
from ..spec.definition import Definition
from ..spec.solution import Solution
from . import python
from .built import Built


class Language(Protocol):
    NAMES: tuple[str, ...]
    """What `--lang` accepts."""
    SUFFIXES: tuple[str, ...]
    """Those of the entry files that it builds."""

    def package(
        self, source: str, definition: Definition, name: str, origin: str, namespace: Mapping[str, Any] | None
    ) -> Solution:
        """A self-contained solution from the text of a cell or file."""

    def check(self, solution: Solution, definition: Definition) -> None:
        """Raise BadInput for what can be seen to be wrong without running any of it."""

    def build(self, solution: Solution, definition: Definition) -> Built: ...


LANGUAGES: list[Language] = [python]


def language_for_file(path: str) -> Language | None:
    return next((language for language in LANGUAGES if PurePosixPath(path).suffix.lower() in language.SUFFIXES), None)


def check(solution: Solution, definition: Definition) -> None:
    if language := language_for_file(solution.entry_file.path):
        language.check(solution, definition)


def build(solution: Solution, definition: Definition) -> Built:
    language = language_for_file(solution.entry_file.path)
    if language is None:
        raise Unsupported(f"kernellab runs PyTorch and Triton kernels; {solution.entry_file.path} is not Python.")
    return language.build(solution, definition)
