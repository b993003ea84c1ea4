"""Finding the problems of a dataset (`Contents`), and which of them each solution's file is for (`Matcher`)."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ... import lang
from ...errors import BadInput, KernelLabError, MissingFile
from ...files import StrPath, as_utf8, read_json, require_text_name
from ...lang.kernel import load_kernel
from ...lang.python import reference_modules
from ...spec.inputs import input_files
from ...spec.loading import find_problems, is_dataset, load_problem, walk
from ...spec.problem import Problem, swept
from ...spec.solution import Solution, SourceFile

_KERNELBENCH_SAMPLE = re.compile(r"(level_\d+_problem_\d+)_(sample_\d+)_kernel")

Faults = list[str]
"""What could not be run, and why. Each names its file."""


@contextmanager
def noting(faults: Faults, path: Path) -> Iterator[None]:
    """Add an error to `faults` instead of raising it, as one bad file must not stop the rest."""
    try:
        yield
    except (KernelLabError, OSError, RecursionError) as error:
        place, reason = as_utf8(str(path)), as_utf8(str(error))
        faults.append(reason if place in reason else f"{place}: {reason}")


@dataclass(eq=False)
class Item:
    """One problem of the dataset."""

    name: str
    paths: list[Path]
    """Several, where the same problem is there more than once."""
    problem: Problem | None = None
    is_broken: bool = False

    @property
    def aliases(self) -> set[str]:
        """What else the path of a solution may call it."""
        found = set(map(_name_of, self.paths))
        for path in self.paths:
            if numbers := re.search(r"/level(\d+)/(\d+)_[^/]*\.py$", path.absolute().as_posix()):
                found.add("level_{}_problem_{}".format(*numbers.groups()))
        return found


@dataclass
class Contents:
    items: dict[str, Item] = field(default_factory=dict)
    faults: Faults = field(default_factory=list)

    @classmethod
    def of(cls, dataset: Path, blob_roots: Iterable[StrPath]) -> "Contents":
        contents, roots = cls(), list(blob_roots)
        if not dataset.is_dir() or (dataset / "definition.json").exists():
            problem = swept(load_problem(dataset if dataset.exists() else str(dataset), blob_roots=roots), None)
            return cls({problem.name: Item(problem.name, [dataset], problem)})
        for path in find_problems(dataset):
            item = Item(_name_of(path), [path])
            # Reading a KernelBench file means running it, so `load` does that only once it has a solution.
            if path.is_dir() or path.suffix != ".py":
                item.is_broken = True
                with noting(contents.faults, path):
                    problem = load_problem(path, blob_roots=roots)
                    item = Item(problem.name, [path], problem)
            contents._add(item)
        if not contents.items:
            where = "under definitions/" if is_dataset(dataset) else "in it"
            raise BadInput(
                f"{dataset}: holds no problem. No definition, task.yml or KernelBench file was found {where}."
            )
        return contents

    def load(self, item: Item) -> Problem | None:
        """None if it cannot be run, which is then among the faults."""
        if not item.is_broken:
            item.is_broken = True
            with noting(self.faults, item.paths[0]):
                item.problem = item.problem or load_problem(item.paths[0])
                if not item.problem.workloads and item.problem.definition.var_axes:
                    raise BadInput(f"{item.name} has no workloads")
                item.problem, item.is_broken = swept(item.problem, None), False
        return None if item.is_broken else item.problem

    def _add(self, item: Item) -> None:
        if (first := self.items.setdefault(item.name, item)) is item:
            return
        if first.problem and item.problem and _are_the_same(first.problem, item.problem):
            first.paths += item.paths
            return
        if first.is_broken:
            self.items[item.name], item = item, first
        elif not item.is_broken:
            self.faults.append(
                f"{item.paths[0]}: another problem is called {item.name} too, {first.paths[0]}, and traces could not "
                "tell them apart. Rename one, or run them into separate files."
            )
        item.is_broken = True
        self.items[str(item.paths[0])] = item  # so that the solutions beside it are not taken for the other's


def _name_of(path: Path) -> str:
    return path.stem if path.is_file() else Path(os.path.abspath(path)).name


def _are_the_same(first: Problem, other: Problem) -> bool:
    def hashes(problem: Problem) -> list[str]:
        return [file.sha256 for file in input_files(problem.workloads, problem.blob_roots)]

    return first == other and hashes(first) == hashes(other)


@dataclass(frozen=True)
class Match:
    """A solution, with the problem that it is for."""

    item: Item
    problem: Problem
    solution: Solution
    file: Path

    @property
    def author(self) -> str:
        """The name under which the leaderboard ranks it, together with solutions to other problems."""
        return self.solution.name if self.solution.author in ("", "unknown") else self.solution.author


class Matcher:
    """Matches files to the problems of one dataset. What is broken is added to the contents' faults."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._by_place = {path.resolve(): item for item in contents.items.values() for path in item.paths}
        self._by_alias: dict[str, list[Item]] = defaultdict(list)
        for item in contents.items.values():
            for alias in item.aliases:
                self._by_alias[alias].append(item)
        self._only: Item | None = None
        self._found: dict[Path, Match | Faults | None] = {}
        """For each file: its solution, or why it is broken, or None if it names no problem."""
        self._in_a_json: set[Path] = set()
        self._helpers: set[Path] = set()
        self._imported: set[Path] = set()
        """The folders of packages that a solution or a reference imports from."""
        self._seen: set[Item] = set()

    def match(self, places: Sequence[Path]) -> tuple[list[Match], list[Path]]:
        """The solutions in these folders and files, and the files that are for none of the problems."""
        files: dict[Path, tuple[Path, Path]] = {}
        for place in places:
            for file, home in self._files(place):
                files.setdefault(file.resolve(), (file, home))
        for file, home in files.values():
            self._try(file, home)
        is_any_named = any(found is not None for file, found in self._found.items() if not _is_json(file))
        if len(self._contents.items) == 1 and not is_any_named:
            (self._only,) = self._contents.items.values()
            for file, home in files.values():
                if file.parent == home:
                    self._try(file, home)
        matches: dict[tuple[str, str], Match] = {}
        unmatched = []
        solved = {folder for file, found in self._found.items() if isinstance(found, Match) for folder in file.parents}
        for file, found in self._found.items():
            if file.resolve() in self._in_a_json or self._is_a_helper(file, files[file.resolve()][1], solved):
                continue
            if found is None:
                unmatched.append(file)
            elif not isinstance(found, Match):
                self._contents.faults += found
            else:
                first = matches.setdefault((found.item.name, found.solution.name), found)
                if first.solution != found.solution:
                    self._contents.faults.append(
                        f"{file}: another solution of {found.item.name} is called {found.solution.name} too, "
                        f"{first.file}. Rename one."
                    )
        return [matches[key] for key in sorted(matches)], unmatched

    def _is_a_helper(self, file: Path, home: Path, solved: set[Path]) -> bool:
        """Whether a file is only there to be imported. `solved` are the folders that hold a solution."""
        folders = [folder for folder in file.parents if home in folder.parents and not self._names_a_problem(folder)]
        for folder in folders:
            if (folder / "__init__.py").exists() and (folder.resolve() in self._imported or folder not in solved):
                return True
        is_imported = file.resolve() in self._helpers or any(folder.resolve() in self._imported for folder in folders)
        return (is_imported or file.name == "__init__.py") and not isinstance(self._found[file], Match)

    def _names_a_problem(self, folder: Path) -> bool:
        return folder.name in self._contents.items or folder.name in self._by_alias

    def _note_helpers(self, sources: Iterable[SourceFile], importer: Path) -> None:
        for path in (Path(source.path) for source in sources):
            if folder := next((folder for folder in importer.absolute().parents if (folder / path).exists()), None):
                self._helpers.add((folder / path).resolve())
                if path.suffix == ".py":
                    self._imported |= {(folder / package).resolve() for package in path.parents[:-1]}

    def _load(self, item: Item) -> Problem | None:
        if (problem := self._contents.load(item)) and problem._home and item not in self._seen:
            self._seen.add(item)
            self._note_helpers(reference_modules(problem), problem._home / "reference.py")
        return problem

    def _files(self, place: Path) -> list[tuple[Path, Path]]:
        """The files that may be solutions, each with the folder that its name is relative to."""
        if not place.is_dir():
            if not place.exists():
                raise MissingFile(f"{place}: no such folder or file")
            return [(place, place.parent)]
        return [
            (file, place)
            for folder, _, names in walk(place)
            for file in map(folder.joinpath, names)
            if (_is_json(file) or lang.language_for_file(file.name)) and not self._belongs_to_a_problem(file)
        ]

    def _belongs_to_a_problem(self, file: Path) -> bool:
        is_reference = file.name == "reference.py" and file.with_name("definition.json").exists()
        return is_reference or file.name == "definition.json" or file.resolve() in self._by_place

    def _try(self, file: Path, home: Path) -> None:
        self._found[file] = faults = list[str]()
        with noting(faults, file):
            self._found[file] = self._read_json(file) if _is_json(file) else self._read_source(file, home)

    def _read_json(self, file: Path) -> Match | Faults | None:
        data = read_json(file)
        if not isinstance(data, dict) or not data.keys() & {"spec", "sources"}:  # a configuration, say
            return []
        solution = Solution.parse(data, str(file))
        self._in_a_json |= {(file.parent / source.path).resolve() for source in solution.sources}
        beside = self._by_place.get(file.parent.resolve())
        item = self._contents.items.get(solution.definition, beside)
        if beside and beside.is_broken:
            item = beside
        if item is None:
            return None
        if (problem := self._load(item)) is None:
            return []
        lang.check(solution, problem.definition)
        return Match(item, problem, solution, file)

    def _read_source(self, file: Path, home: Path) -> Match | Faults | None:
        top = Path(os.path.abspath(home)).name
        sample = _KERNELBENCH_SAMPLE.fullmatch(file.stem)
        parts = [top, *file.relative_to(home).parts[:-1], *(sample.groups() if sample else [file.stem])]
        item, rest = self._named_by(parts, file)
        if item is None:
            return None
        if (problem := self._load(item)) is None:
            return []
        require_text_name(Path(top, file.relative_to(home)))
        solution = load_kernel(file, problem).solution
        self._note_helpers((source for source in solution.sources if source != solution.entry_file), file)
        lang.check(solution, problem.definition)
        name = "/".join(filter(None, rest))
        if file.suffix.lower() != ".py":
            name += file.suffix
        return Match(item, problem, solution.model_copy(update={"name": name or file.stem}), file)

    def _named_by(self, parts: list[str], file: Path) -> tuple[Item | None, list[str]]:
        """The problem that the last possible part of a path names, and the other parts."""
        for at, part in reversed(list(enumerate(parts))):
            named = [self._contents.items[part]] if part in self._contents.items else self._by_alias.get(part, [])
            beside = self._by_place.get(file.parent.resolve())
            if beside and part in beside.aliases:
                named = [beside]
            if len(named) > 1:
                names = " or ".join(item.name for item in named)
                raise BadInput(f"{part} may be {names}. Call the file or its folder by one of those names.")
            if named:
                return named[0], parts[:at] + parts[at + 1 :]
        return self._only, parts


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"
