"""Reading and writing users' files: encodings, limits, and the one rule by which a file may be replaced."""

import codecs
import fcntl
import hashlib
import json
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from .errors import BadInput, MissingFile, describe_bytes, quoted

MAX_FILE_BYTES = 256_000_000
MAX_NESTING = 64

StrPath = str | os.PathLike[str]


def read_text(path: Path) -> str:
    try:
        too_large = path.stat().st_size > MAX_FILE_BYTES
        with path.open("rb") as file:
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise MissingFile(f"{path}: no such file") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    if too_large or len(data) > MAX_FILE_BYTES:
        raise BadInput(f"{path}: larger than the limit of {describe_bytes(MAX_FILE_BYTES)}")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    return normalize_text(text)


def require_text_name(path: Path) -> None:
    """For a path that something is to be named after."""
    if (shown := as_utf8(str(path))) != str(path):
        raise BadInput(f"{shown}: this name is not UTF-8. Rename it.")


def as_utf8(text: str) -> str:
    """With escapes for the bytes of a file's name that are not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def normalize_text(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place ("file, line 3") and value."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            yield f"{path}, line {number}", parse_json(line, path, number)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, data: bytes) -> None:
    """In one step, with no lock and no check. Users' files go through `Output`."""
    try:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}") from None


def file_path(given: Any, needed_by: str) -> Path:
    return _path(given, needed_by, "file")


def folder_path(given: Any, needed_by: str) -> Path:
    return _path(given, needed_by, "folder")


def _path(given: Any, needed_by: str, kind: str) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "\0" in str(given):
        raise BadInput(f"{needed_by} needs the path of a {kind}, not {quoted(given)}")
    return Path(given).expanduser()


def parse_json(text: str, path: StrPath, line: int | None = None) -> Any:
    where = str(path) if line is None else f"{path}, line {line}"
    too_deep = BadInput(f"{where}: nested deeper than the limit of {MAX_NESTING} levels")
    if not text.strip():
        raise BadInput(f"{where}: the file is empty")
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"{path}, line {line or error.lineno}, column {error.colno}"
        hint = ". Each line must hold one whole JSON object." if line else ""
        raise BadInput(f"{place}: broken JSON: {error.msg}{hint}") from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{where}: {error}") from None
    level = [value]
    for _ in range(MAX_NESTING):
        containers = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
        level = [child for container in containers for child in container]
        if not level:
            return value
    raise too_deep


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is there twice")
        result[key] = value
    return result


# Writing users' files. Only kernellab's own earlier output for the same thing is replaced, and only as a whole.

Pieces = Iterable[bytes]


@dataclass(frozen=True)
class Output:
    path: Path
    kind: str
    """What it is to hold, such as "traces of softmax"."""
    is_ours: Callable[[Path], bool]
    """Whether a file is an earlier output of that. It may raise BadInput for one that it cannot read."""
    is_code: bool = False

    def check(self) -> None:
        """For before a long run. Writing checks again."""
        self._check_place()
        if self.path.is_file():
            with locked(self.path):
                self._check_content()

    def write(self, text: str) -> None:
        write_files({self: text})

    def write_after_run(self, text: str) -> None:
        """If the name was taken during the run, this is still an error, but `text` is kept under another."""
        try:
            self.write(text)
        except BadInput as error:
            if _is_stream(self.path) and not self.path.is_dir():
                raise
            names = (self.path.with_name(f"{self.path.stem}-{number}{self.path.suffix}") for number in count(2))
            spare = next(name for name in names if not os.path.lexists(name))
            replace(self, path=spare).write(text)
            raise BadInput(f"{error}\nThis run's output is in {spare} instead.") from None

    def _check_place(self) -> None:
        with writing(self.path):
            is_empty = self.path.is_file() and not self.path.stat().st_size
            if self.path.suffix.lower() == ".py" and (is_empty or not self.is_code):  # even an empty one has a meaning
                raise self._refusal()
            folder = next(filter(Path.exists, _real(self.path).parents))
            can_replace = _is_stream(self.path) or (folder.is_dir() and os.access(folder, os.W_OK))
            if self.path.is_dir():
                raise BadInput(f"{self.path}: cannot be written, as it is a folder")
            if not can_replace or (self.path.exists() and not os.access(self.path, os.W_OK)):
                raise BadInput(f"{self.path}: cannot be written")

    def _check_content(self) -> None:
        with suppress(BadInput, OSError):
            if not self.path.stat().st_size or self.is_ours(self.path):
                return
        raise self._refusal()

    def _refusal(self) -> BadInput:
        return BadInput(
            f"{self.path}: holds something other than {self.kind}, and is left as it is. Choose another name."
        )


def write_files(texts: Mapping[Output, str], blobs: Mapping[Path, Pieces] | None = None) -> None:
    """All or none. `blobs` are files that the texts name, and whose names hold nothing else."""
    for output in texts:
        output._check_place()
    outputs = [output for output in texts if not _is_stream(output.path)]
    with ExitStack() as stack:
        for output in outputs:
            stack.enter_context(locked(output.path))
        for output in outputs:
            output._check_content()
        replace_files({**(blobs or {}), **{output.path: [texts[output].encode()] for output in outputs}})
    for output in texts.keys() - outputs:
        with writing(output.path):
            output.path.write_bytes(texts[output].encode())


def replace_files(contents: Mapping[Path, Pieces]) -> None:
    """For the holder of their locks. No file changes until each has a whole draft on the disk."""
    drafts = {path: _draft_of(path) for path in contents}
    try:
        _remove(drafts.values())  # a kill leaves them
        for path, pieces in contents.items():
            with writing(path):
                _write_draft(drafts[path], pieces, _real(path))
    except BaseException:
        _remove(drafts.values())
        raise
    try:
        _move_in(drafts)
    except KeyboardInterrupt:
        _move_in({path: draft for path, draft in drafts.items() if draft.exists()})
        raise


def finish_replacing(first: Path, *others: Path) -> None:
    """For readers of files that were written together: a kill may have come between the first rename and the last."""
    for path in others:
        if os.path.exists(draft := _draft_of(path)) and path.exists() and not _draft_of(first).exists():
            with locked(path):
                if draft.stat().st_mtime_ns >= path.stat().st_mtime_ns:  # or it has been edited since
                    _move_in({path: draft})


@contextmanager
def locked(path: Path, appending: bool = False) -> Iterator[BinaryIO]:
    """The lock ends with the process, however that ends. A file that was made only to be locked is removed again."""
    with writing(path):
        is_new = not path.exists()
        _real(path).parent.mkdir(parents=True, exist_ok=True)
        file = _open_locked(path, appending)
    with file:
        try:
            yield file
        finally:
            if is_new and not appending and _is_at(file, path) and not os.fstat(file.fileno()).st_size:
                _real(path).unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}") from None


def starting_with(head: str) -> Callable[[Path], bool]:
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(head.encode())) == head.encode()

    return is_ours


def _open_locked(path: Path, appending: bool) -> BinaryIO:
    while True:
        file = path.open("ab", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise BadInput(f"{path}: another run is writing to it. Wait, or choose another name.") from None
        except OSError:
            if appending:  # appending needs the lock. Other writes go on where the file system has none
                file.close()
                raise
        if _is_at(file, path):  # or its last holder replaced it
            return file
        file.close()


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _write_draft(draft: Path, pieces: Pieces, target: Path) -> None:
    draft.parent.mkdir(parents=True, exist_ok=True)
    earlier = target.stat() if target.exists() else None
    mode = stat.S_IMODE(earlier.st_mode) if earlier else 0o666
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        if earlier:
            with suppress(OSError):  # only root may give a file away
                os.fchown(file.fileno(), earlier.st_uid, earlier.st_gid)
            with suppress(OSError):  # some file systems have no modes
                os.fchmod(file.fileno(), mode)
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _move_in(drafts: Mapping[Path, Path]) -> None:
    for path, draft in drafts.items():
        with writing(path):
            draft.replace(_real(path))


def _remove(drafts: Iterable[Path]) -> None:
    """The first goes last, as `finish_replacing` takes its absence to mean that the others are whole."""
    for draft in reversed(list(drafts)):
        with suppress(OSError):
            draft.unlink()


def _draft_of(path: Path) -> Path:
    target = _real(path)
    return target.parent / f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.tmp"


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_stream(path: Path) -> bool:
    """A pipe or a terminal, which cannot be replaced."""
    return path.exists() and not path.is_file()
