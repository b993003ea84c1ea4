"""A solution's C++ files and compiler options, and the types of its functions' parameters."""

import ctypes
import itertools
import os
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path

from ..errors import BadInput, CompileError, quoted
from ..files import read_text
from ..locations import Location
from ..spec.solution import Solution
from .source import blank, includes

UNIT_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
SIGNATURE_HEADER = Path(__file__).with_name("signature.h")

# SOL-ExecBench's schema also has --use_fast_math, but its builds leave that out unless a solution asks.
_DEFAULT_OPTIONS = {"cuda_cflags": ["-O3"], "cflags": [], "ld_flags": ["-lcuda"]}
_LONG_OPTIONS = {"--define-macro": "-D", "--undefine-macro": "-U", "--include-path": "-I"}


@dataclass(frozen=True)
class Program:
    files: Mapping[str, str]
    entry: str
    cuda_flags: Sequence[str] = ()
    host_flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()

    @classmethod
    def of(cls, solution: Solution) -> "Program":
        for source in solution.sources:
            if re.search(r'["\n]', source.path):
                raise BadInput(f"sources: C++ cannot include a file called {source.path!r}")
        files = {source.path: source.content for source in solution.sources}
        return cls.with_options(
            files, solution.entry_file.path, _DEFAULT_OPTIONS | (solution.spec.compile_options or {})
        )

    @classmethod
    def with_options(cls, files: Mapping[str, str], entry: str, options: Mapping[str, object]) -> "Program":
        cuda, host, link = (_flags(key, options[key]) for key in _DEFAULT_OPTIONS)
        return cls(files, entry, _without_architectures(cuda), host, link)

    @cached_property
    def units(self) -> list[str]:
        """The files to compile, the entry first. A file that another includes is not compiled again."""
        included = {
            posixpath.normpath(posixpath.join(folder, found[2]))
            for path, text in self.files.items()
            for found in includes(text)
            for folder in ("", posixpath.dirname(path))
        }
        others = [path for path in self.files if path.lower().endswith(UNIT_SUFFIXES) and path not in included]
        return list(dict.fromkeys([self.entry, *others] if self.entry not in included or not others else others))

    @property
    def key(self) -> list[object]:
        """Headers in a folder that a flag names go by when they were last changed."""
        folders = [Path(flag[2:]) for flag in (*self.cuda_flags, *self.host_flags) if flag.startswith("-I/")]
        changed = max((file.lstat().st_mtime_ns for folder in folders for file in folder.rglob("*.*h*")), default=0)
        return [dict(self.files), self.entry, self.cuda_flags, self.host_flags, self.link_flags, changed]

    def flags_for(self, unit: str) -> Sequence[str]:
        return self.cuda_flags if is_cuda_file(unit) else self.host_flags

    def search(self, pattern: str) -> Iterator[tuple[re.Match[str], Location]]:
        """Matches outside comments and strings."""
        for path, code in self._blanked.items():
            yield from ((found, self.place_at(path, found.start())) for found in re.finditer(pattern, code))

    def mentions(self, pattern: str) -> bool:
        return any(re.search(pattern, code) for code in self._blanked.values())

    def place(self, path: str, line: int, column: int | None = None) -> Location:
        lines = self.files[path].split("\n")
        return Location(path, line, lines[line - 1].rstrip() if 0 < line <= len(lines) else "", column)

    def place_at(self, path: str, offset: int) -> Location:
        text = self.files[path]
        return self.place(path, text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset) - 1)

    @cached_property
    def _blanked(self) -> dict[str, str]:
        return {path: blank(text) for path, text in self.files.items()}


def is_cuda_file(path: str) -> bool:
    return path.lower().endswith((".cu", ".cuh"))


def with_local_headers(sources: Mapping[Path, str]) -> dict[str, str]:
    """The sources, then the headers that they include from beside them, by their paths from a common folder."""
    found = {Path(os.path.abspath(file)): source for file, source in sources.items()}
    pending = list(found)
    for path in pending:
        for include in includes(found[path]):
            header = Path(os.path.normpath(path.parent / include[2]))
            if include[1] == '"' and not os.path.isabs(include[2]) and header not in found and header.is_file():
                found[header] = read_text(header)
                pending.append(header)
    root = os.path.commonpath([path.parent for path in found])
    return {path.relative_to(root).as_posix(): text for path, text in found.items()}


def write_files(files: Mapping[str, str], folder: Path) -> None:
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8", errors="replace")


def exports(names: Sequence[str]) -> str:
    """Lines that give each function the symbol `kernellab_export_N`. See signature.h."""
    return "".join(f"KERNELLAB_EXPORT({number}, {name})\n" for number, name in enumerate(names))


def _without_architectures(flags: list[str]) -> list[str]:
    """A kernel is built for the device that it runs on."""
    named = [re.fullmatch(r"--?(?:arch|code|gencode|gpu-architecture|gpu-code|generate-code)(=.*)?", f) for f in flags]
    values = {at + 1 for at, found in enumerate(named) if found and not found[1]}
    return [flag for at, flag in enumerate(flags) if not named[at] and at not in values]


def _flags(key: str, value: object) -> list[str]:
    """The flags as single words, with each -D, -U and -I joined to its value."""
    if not isinstance(value, list | None) or not all(isinstance(flag, str) for flag in value or ()):
        raise BadInput(f"spec.compile_options.{key} must be a list of strings, not {quoted(value)}")
    try:
        words = [word for flag in value or () for word in (shlex.split(flag) if " " in flag else [flag]) if word]
    except ValueError as error:
        raise BadInput(f"spec.compile_options.{key}: {error}") from None
    flags: list[str] = []
    for word in words:
        name, _, rest = word.partition("=")
        if flags and flags[-1] in _LONG_OPTIONS.values():
            flags[-1] += word
        else:
            flags.append(_LONG_OPTIONS[name] + rest if name in _LONG_OPTIONS else word)
    return flags


# The types of parameters, which a built library reports through signature.h.

_SIZES = {"bool": 1, "char": 1, "short": 2, "half": 2, "bfloat16": 2, "int": 4, "uint": 4, "unsigned": 4, "float": 4}
_SIZES |= {"double": 8, "long": 8, "size_t": 8}
_SIZES |= {f"{sign}int{bits}_t": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)}


def size_of(name: str) -> int | None:
    """The size in bytes, for a type whose name alone tells it: `float`, `half2`, `__nv_bfloat16`."""
    found = re.fullmatch(r"(?:__)?(?:nv_)?(\w+?)([234]?)", name)
    return _SIZES[found[1]] * int(found[2] or 1) if found and found[1] in _SIZES else None


class Kind(IntEnum):
    OTHER = 0
    VOID = 1
    BOOL = 2
    SIGNED = 3
    UNSIGNED = 4
    FLOAT = 5
    HALF = 6
    BFLOAT16 = 7
    FLOAT8_E4M3 = 8
    FLOAT8_E5M2 = 9
    STREAM = 10


@dataclass(frozen=True)
class Type:
    """For a pointer, the other fields describe what it points to."""

    kind: Kind
    lanes: int
    """4 for a float4."""
    is_pointer: bool
    size: int

    @classmethod
    def decode(cls, code: int) -> "Type":
        return cls(Kind(code & 15), code >> 4 & 7, bool(code >> 7 & 1), code >> 8)


def open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(f"The library does not load: {str(error).replace(f'{path}: ', '')}") from None


class _Export(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("call", ctypes.c_void_p), ("codes", ctypes.POINTER(ctypes.c_int)))


@dataclass(frozen=True)
class Export:
    """A function in a shared library."""

    address: int
    call: int
    """The address of a function that calls it, with arguments from an array of 8-byte slots."""
    types: list[Type]

    @classmethod
    def read(cls, library: ctypes.CDLL, number: int) -> "Export":
        describe = library[f"kernellab_export_{number}"]
        describe.restype = _Export
        export = describe()
        codes = itertools.takewhile(bool, (export.codes[at] for at in itertools.count()))
        return cls(export.address, export.call, [Type.decode(code) for code in codes])
