"""The headers that a cell or a file includes from beside it. They are copied into the solution."""

import os
from pathlib import Path

from ...cxx.text import includes
from ...spec.files import read_text


def with_local_headers(source: str, file: Path) -> dict[str, str]:
    """By path from the folder that holds them all, `file` first."""
    found = {Path(os.path.abspath(file)): source}
    pending = list(found)
    for path in pending:
        for include in includes(found[path]):
            header = Path(os.path.normpath(path.parent / include[2]))
            if include[1] == '"' and not os.path.isabs(include[2]) and header not in found and header.is_file():
                found[header] = read_text(header)
                pending.append(header)
    root = os.path.commonpath([path.parent for path in found])
    return {path.relative_to(root).as_posix(): text for path, text in found.items()}
