"""Builds on disk, found by what went into them."""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .. import host

_DRAFT = "building-"
_ABANDONED_AFTER_SECONDS = 6 * 3600


def cached(kind: str, key: object, build: Callable[[Path], object], products: list[str]) -> Path:
    """The folder in which `build` has made `products`, now or earlier.

    It builds aside and renames, so concurrent builds need no lock and a killed one leaves nothing half done.
    """
    root = host.cache_folder(kind)
    folder = root / hashlib.sha256(json.dumps(key, default=str).encode()).hexdigest()[:32]
    if _has(folder, products):
        return folder
    _remove_abandoned_drafts(root)
    with tempfile.TemporaryDirectory(dir=root, prefix=_DRAFT) as aside:
        draft = Path(aside) / "draft"
        draft.mkdir()
        build(draft)
        if not _has(folder, products):
            with suppress(OSError):  # what a cleaner of caches has left of it
                folder.rename(Path(aside) / "damaged")
            try:
                draft.rename(folder)
            except OSError:
                if not _has(folder, products):  # else another build was quicker
                    raise
    return folder


def _has(folder: Path, products: list[str]) -> bool:
    try:
        return all((folder / name).stat().st_size for name in products)
    except OSError:
        return False


def _remove_abandoned_drafts(root: Path) -> None:
    for draft in root.glob(f"{_DRAFT}*"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(draft)
