"""`Language`, the base class of every language, and `Built`, which a language makes of a solution."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..spec.definition import Definition
from ..spec.solution import BuildSpec, Solution, SourceFile

if TYPE_CHECKING:
    from ..device.base import Device

NO_DEFINITION = Definition(name="(no problem)", axes={}, inputs={}, outputs={}, reference="def run(): pass")
"""The definition of a kernel that was made without a problem, and is only launched by hand."""


@dataclass(frozen=True)
class Built:
    function: Callable[..., Any]
    """Takes the inputs in the definition's order, then the outputs if `takes_outputs`. Otherwise it returns them."""
    takes_outputs: bool
    names: Mapping[str, Any]
    """What the source defines. These become the Kernel's attributes."""
    for_axes: Callable[[Mapping[str, int]], Callable[..., Any] | Built] | None = None
    """Gives what to call in place of `function`, where that depends on the axes. It may have to build."""
    stage: Callable[..., Callable[[], Any]] | None = None
    """Does the part of a call that is not to be timed, and gives the rest."""

    def at(self, axes: Mapping[str, int]) -> Built:
        made = self if self.for_axes is None else self.for_axes(axes)
        return made if isinstance(made, Built) else replace(self, function=made, for_axes=None)

    def prepared(self, *arguments: Any) -> Callable[[], Any]:
        return self.stage(*arguments) if self.stage else functools.partial(self.function, *arguments)


class Language(ABC):
    """A subclass needs `names`, `title`, `suffixes` and `build`. The rest has defaults.

    Its module is imported by every process, so it should import torch and its own compiler only inside `build`.
    """

    names: tuple[str, ...] = ()
    """What `--lang` and a solution's `spec.languages` call it. The first is the usual one."""
    title: str
    """What messages call it."""
    suffixes: tuple[str, ...] = ()
    """The suffixes of the entry files that it builds, in lower case. The first is the usual one."""
    lexer = "python"
    """The name of the Pygments lexer that highlights it in a report."""
    must_launch = False
    """Whether to warn of a solution that launches no Triton or CUDA kernel, as it may have fallen back to PyTorch."""
    needs_problem = True
    """If not, a cell that has no problem is packaged with `NO_DEFINITION`."""

    @abstractmethod
    def build(self, solution: Solution, definition: Definition, device: Device) -> Built:
        """Raise CompileError for a fault in the source, and Unsupported if this machine lacks something."""

    def recognises(self, source: str) -> bool:
        """Whether a cell or a file that names no language is in this one."""
        return False

    def package(self, source: str, definition: Definition, name: str, namespace: Mapping[str, Any] | None) -> Solution:
        """A self-contained solution from the text of a cell. `namespace` has the notebook's variables."""
        file = SourceFile(path=self.file_name(name), content=source)
        spec = BuildSpec(languages=[self.names[0]], entry_point=f"{file.path}::run", destination_passing_style=False)
        return Solution(name=name, definition=definition.name, spec=spec, sources=[file])

    def package_file(self, source: str, file: Path, definition: Definition) -> Solution:
        """The same from a file's text. Override it to bring along the files beside it that it uses."""
        return self.package(source, definition, file.stem, None)

    def file_name(self, kernel_name: str) -> str:
        return re.sub(r"[^\w.-]", "_", kernel_name) + self.suffixes[0]

    def check(self, solution: Solution, definition: Definition) -> None:
        """Raise BadInput for what can be seen to be wrong without running any of it."""
        return

    def gets_dense_copies(self, solution: Solution) -> bool:
        """Whether the kernel is told no strides, and so is given dense copies of non-contiguous tensors."""
        return False

    def is_launched_only_by_hand(self, solution: Solution, definition: Definition) -> bool:
        """Whether it cannot be called or benched as a whole. Then `check` raises, and says what is missing."""
        return False

    def describe_launches(self, solution: Solution) -> tuple[list[str], str]:
        """For a solution that is only launched by hand: how to launch each kernel, and what it needs to be benched."""
        return [], ""
