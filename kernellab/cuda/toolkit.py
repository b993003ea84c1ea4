"""Finding NVIDIA's compilers and headers, in pip's packages or in an installed CUDA toolkit."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import Unsupported

INSTALL = "pip install 'kernellab[cuda]'"
GET_CUTLASS = "To get it, run `pip install nvidia-cutlass`, or name a clone of it in CUTLASS_DIR."


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str

    @property
    def library_folders(self) -> list[Path]:
        """pip's nvcc does not know where its own libraries are."""
        return [folder for name in ("lib", "lib64") if (folder := self.path.parents[1] / name).is_dir()]


def find_nvcc() -> Nvcc:
    """pip's comes first, since its version is that of torch's CUDA."""
    homes = [*_pip_folders(), os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    paths = [*(Path(home, "bin/nvcc") for home in homes if home), shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc"]
    for path in filter(None, paths):
        if version := _nvcc_version(str(path)):
            return Nvcc(Path(path).resolve(), version)
    raise Unsupported(f"CUDA with host code is built by nvcc, which is not installed. {how_to_get_nvcc()}")


def how_to_get_nvcc() -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version("nvidia-cuda-runtime-cu12").rpartition(".")[0]
        return (
            "This torch is for CUDA 12, for which pip has no nvcc. Install a torch for CUDA 13, or NVIDIA's toolkit, "
            f"as with `conda install -c conda-forge cuda-nvcc={version}`."
        )
    return f"To get it: {INSTALL}"


def has_nvcc() -> bool:
    with suppress(Unsupported):
        return bool(find_nvcc())
    return False


@functools.cache
def header_folders() -> list[Path]:
    """torch brings only part of CUDA's headers. A whole set, of the same major version, may lie beside nvcc."""
    found = []
    with suppress(ImportError):
        from cuda.pathfinder import find_nvidia_header_directory

        found = [find_nvidia_header_directory(part) for part in ("cudart", "cccl")]
    folders = list(dict.fromkeys(Path(folder) for folder in found if folder))
    if folders and not _is_whole(folders[0]):
        with suppress(Unsupported):
            beside = find_nvcc().path.parents[1] / "include"
            if _is_whole(beside) and _major_version(beside) == _major_version(folders[0]):
                return [folder for folder in (beside, beside / "cccl") if folder.is_dir()]
    return folders


def library_folders() -> list[Path]:
    """The folders of cuBLAS, cuDNN and whatever else came with torch."""
    return [folder / "lib" for folder in _pip_folders() if (folder / "lib").is_dir()]


def library_header_folders() -> list[Path]:
    return [folder / "include" for folder in _pip_folders() if (folder / "include").is_dir()]


def cutlass_folders() -> list[Path]:
    """In CUTLASS_DIR, or in the package nvidia-cutlass."""
    package = importlib.util.find_spec("cutlass_library")
    root = os.environ.get("CUTLASS_DIR") or (package and package.origin and Path(package.origin).with_name("source"))
    return [Path(root, part).absolute() for part in ("include", "tools/util/include")] if root else []


def _is_whole(headers: Path) -> bool:
    return (headers / "crt/mma.h").is_file()


def _major_version(headers: Path) -> int | None:
    with suppress(OSError):
        if found := re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", (headers / "cuda_runtime_api.h").read_bytes()):
            return int(found[1]) // 1000
    return None


def _pip_folders() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    return [folder for root in roots for folder in sorted(Path(root).iterdir()) if folder.is_dir()]


@functools.cache
def _nvcc_version(path: str) -> str | None:
    with suppress(OSError):
        printed = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace").stdout
        if found := re.search(r"release .*, V([\d.]+)", printed):
            return found[1]
    return None
