"""The data inside a report."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from .. import __version__
from ..errors import BadInput
from ..run.record import Record
from ..spec.base import FORMAT_VERSION, FormatVersion, Model
from ..spec.blobs import InputFile, find_blob, read_header, sha256_of
from ..spec.files import parse_json, read_text

MAX_EMBEDDED_BYTES = 20_000_000
GENERATOR = '<meta name="generator" content="kernellab">'

_OPENING = '<script type="application/json" id="kernellab-report">'


class Bundle(Model):
    format_version: FormatVersion
    kernellab: str
    created: str
    notebook: dict[str, Any] | None = None
    """Without its outputs."""
    records: list[Record]
    files: dict[str, str] = Field(default_factory=dict)
    """Safetensors inputs in base64, by their SHA-256."""

    @classmethod
    def gather(cls, notebook: dict[str, Any] | None, records: Sequence[Record], folder: Path) -> Self:
        files, room = dict[str, str](), MAX_EMBEDDED_BYTES
        for wanted in sorted((file for record in records for file in record.input_files), key=lambda file: file.size):
            if wanted.sha256 not in files and wanted.size <= room and (found := find_input(wanted, [folder])):
                files[wanted.sha256] = base64.b64encode(found.read_bytes()).decode()
                room -= wanted.size
        return cls(
            format_version=FORMAT_VERSION,
            kernellab=__version__,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            notebook=notebook,
            records=list(map(_without_local_paths, records)),
            files=files,
        )

    @classmethod
    def read(cls, report: Path) -> Self:
        before, opening, rest = read_text(report).partition(_OPENING)
        if not opening:
            is_notebook = '"nbformat"' in before and before.lstrip().startswith("{")
            hint = f" To make one of this notebook, run `kernellab report {report}`." * is_notebook
            raise BadInput(f"{report}: not a kernellab report.{hint}")
        data, closing, _ = rest.partition("</script>")
        if not closing:
            raise BadInput(f"{report}: the file is cut short")
        return cls.parse(parse_json(data, f"{report}, its data"), str(report))

    def as_element(self) -> str:
        """With no `<` in it, no text can end the element."""
        data = json.dumps(self.model_dump(mode="json"), separators=(",", ":")).replace("<", r"\u003c")
        return f"{_OPENING}{data}</script>"

    def content_of(self, file: InputFile) -> bytes | None:
        if file.sha256 not in self.files:
            return None
        with suppress(ValueError):
            if hashlib.sha256(content := base64.b64decode(self.files[file.sha256])).hexdigest() == file.sha256:
                return content
        raise BadInput(f"the report's copy of {file.path} is damaged")


def find_input(wanted: InputFile, folders: Sequence[Path]) -> Path | None:
    """The very file that was benched, wherever it is now."""
    for candidate in _candidates(wanted, folders):
        with suppress(OSError, BadInput):
            if candidate.is_file() and candidate.stat().st_size == wanted.size:
                read_header(candidate)  # a notebook must not get any other kind of file into its report
                if sha256_of(candidate) == wanted.sha256:
                    return candidate.absolute()
    return None


def is_report(file: Path) -> bool:
    with file.open("rb") as opened:
        return GENERATOR.encode() in opened.read(1000)


def _candidates(wanted: InputFile, folders: Sequence[Path]) -> Iterator[Path]:
    if wanted.found_at:
        yield Path(wanted.found_at)
    for folder in folders:
        with suppress(OSError):
            yield find_blob(wanted.path.lstrip("/"), [folder])


def _without_local_paths(record: Record) -> Record:
    files = [file.model_copy(update={"found_at": ""}) for file in record.input_files]
    return record.model_copy(update={"input_files": files})
