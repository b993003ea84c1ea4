"""The tutorials, and a copy of them for the user to edit."""

import shutil
from pathlib import Path

from .errors import BadInput

_PACKAGE = Path(__file__).parent


def copy_tutorials(folder: Path) -> list[Path]:
    """Put the tutorials into `folder`, keeping any that are there already. Returns them in order."""
    shipped = _PACKAGE / "notebooks"
    originals = sorted((shipped if shipped.is_dir() else _PACKAGE.parent / "notebooks").glob("*.ipynb"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for original in originals:
            if not (folder / original.name).exists():
                shutil.copyfile(original, folder / original.name)
    except OSError as error:
        raise BadInput(f"{folder}: cannot be written: {error.strerror}. Choose another with --folder.") from None
    return [folder / original.name for original in originals]
