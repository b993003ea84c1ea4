"""The cells that a kernel has run, with their outputs. A kernel cannot ask its front end for them."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import BadInput
from ..run.record import METADATA_KEY, Record
from ..run.results import Results
from ..views import show

Cell = dict[str, Any]

_FIELDS = {
    "stream": ("name", "text"),
    "display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
    "error": ("ename", "evalue", "traceback"),
}
_MOST_PRINTED = 200_000
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def output_of(results: Results) -> dict[str, Any]:
    data, metadata = {"text/html": show.as_html(results)}, {METADATA_KEY: {"record": Record.of(results).pack()}}
    return {"output_type": "display_data", "data": data, "metadata": metadata}


class _Run:
    """One cell, as it was last run."""

    def __init__(self, source: str, request: str | None = None) -> None:
        self.source, self.request = source, request
        self.outputs: list[tuple[str | None, dict[str, Any]]] = []
        """Each with its display id."""
        self.results: list[Results] = []
        """In a terminal, where nothing else is kept."""
        self._printed, self._clears_next = 0, False

    def take(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "clear_output" and content.get("wait"):
            self._clears_next = True
            return
        if kind == "clear_output" or self._clears_next:
            self.outputs, self._printed, self._clears_next = [], 0, False
        if kind == "stream":
            room, self._printed = _MOST_PRINTED - self._printed, self._printed + len(content["text"])
            if room < 0:
                return
            content = {**content, "text": content["text"][:room] + "\n[and more]" * (self._printed > _MOST_PRINTED)}
        if kind in _FIELDS:
            output = {"output_type": kind, **{name: content[name] for name in _FIELDS[kind] if name in content}}
            self.outputs.append((_display_id(content), output))

    def as_cell(self, cell_id: str) -> Cell:
        outputs = [*(output for _, output in self.outputs), *map(output_of, self.results)]
        return {"cell_type": "code", "id": cell_id, "metadata": {}, "source": self.source, "outputs": outputs}


class Transcript:
    def __init__(self, shell: Any) -> None:
        self._shell, self._kernel = shell, getattr(shell, "kernel", None)
        self._runs = {_new_id(): _Run(source) for source in shell.history_manager.input_hist_raw if source.strip()}
        self._current = next(reversed(self._runs.values()), _Run(""))
        self._current.request, self._shown = self._request().get("header", {}).get("msg_id"), len(show.shown_results)
        shell.events.register("pre_run_cell", self._begin)
        if session := getattr(self._kernel, "session", None):
            self._listen(session)

    def notebook_file(self) -> Path | None:
        """As it was named when the kernel started. After a renaming, the latest here with a cell that has run."""
        name = os.environ.get("JPY_SESSION_NAME") or self._shell.user_ns.get("__vsc_ipynb_file__")
        places = [Path(name), Path(Path(name).name)] if self._kernel and name else []
        if named := next((place for place in places if place.suffix == ".ipynb" and place.is_file()), None):
            return named
        with suppress(OSError):
            for file in sorted(Path().glob("*.ipynb"), key=os.path.getmtime, reverse=True) if places else ():
                if not self._runs.keys().isdisjoint(re.findall(r'"id": "(.*?)"', file.read_text("utf-8", "replace"))):
                    return file
        return None

    def notebook(self) -> dict[str, Any]:
        """Where the notebook's file is known, it gives the cells their order, and the text between them."""
        from .notebooks import read_notebook

        self._collect_results()
        cells = [run.as_cell(cell_id) for cell_id, run in self._runs.items()]
        with suppress(BadInput):
            if file := self.notebook_file():
                cells = _merged(read_notebook(file).cells, cells)
        cells = [{**cell, "id": f"cell-{number}"} for number, cell in enumerate(cells, 1)]
        return {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": _KERNEL}, "cells": cells}

    def _request(self) -> dict[str, Any]:
        return getattr(self._shell, "parent_header", None) or {}

    def _begin(self, info: Any) -> None:
        if not info.store_history:
            return
        self._collect_results()
        request = self._request()
        for deleted in request.get("metadata", {}).get("deletedCells") or ():
            self._runs.pop(deleted, None)
        self._current = _Run(info.raw_cell, request.get("header", {}).get("msg_id"))
        self._runs[getattr(info, "cell_id", None) or _new_id()] = self._current

    def _collect_results(self) -> None:
        if self._kernel is None:
            self._current.results += show.shown_results[self._shown :]
            self._shown = len(show.shown_results)

    def _listen(self, session: Any) -> None:
        """Every output passes through here, whichever part of the kernel makes it."""
        send = session.send

        def send_and_keep(*arguments: Any, **keywords: Any) -> Any:
            if message := send(*arguments, **keywords):
                self._keep(message["header"]["msg_type"], message["content"], message["parent_header"].get("msg_id"))
            return message

        session.send = send_and_keep

    def _keep(self, kind: str, content: dict[str, Any], request: str | None) -> None:
        runs = list(self._runs.values())  # another thread may begin a cell
        if kind == "update_display_data" and (updated := _display_id(content)):
            for output in (output for run in runs for name, output in run.outputs if name == updated):
                output.update(data=content["data"], metadata=content["metadata"])
        elif request and (kind in _FIELDS or kind == "clear_output"):
            for run in runs:
                if run.request == request:
                    run.take(kind, content)


def _merged(saved: list[Cell], ran: list[Cell]) -> list[Cell]:
    """Saved code that has not run is left out, and so is the text beyond the part that has. Unsaved cells follow."""
    places = {cell.get("id"): place for place, cell in enumerate(saved)}
    by_source = {cell["source"].strip(): place for place, cell in enumerate(saved) if cell["cell_type"] == "code"}
    placed: dict[tuple[int, int], Cell] = {}
    for order, cell in enumerate(ran, 1):
        place = places.get(cell["id"], by_source.get(cell["source"].strip()))
        placed[(max(placed, default=(-1, 0))[0], order) if place is None else (place, 0)] = cell
    last = max(placed, default=(0, 0))[0]
    end = next((at for at, cell in enumerate(saved) if at > last and cell["cell_type"] == "code"), len(saved))
    text = {(at, 0): cell for at, cell in enumerate(saved[:end]) if cell["cell_type"] != "code"}
    return [cell for _, cell in sorted((placed | text).items())]


def _display_id(content: dict[str, Any]) -> str | None:
    return (content.get("transient") or {}).get("display_id")


def _new_id() -> str:
    return secrets.token_hex(4)
