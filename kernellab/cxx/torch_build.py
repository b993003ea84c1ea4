"""What it takes to build against torch's own headers, and to load the result."""

import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import CompileError, Unsupported, choices

MODULE = "kernellab_extension"
NAME = f"-DTORCH_EXTENSION_NAME={MODULE}"
LIBRARIES = ["-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]


def header_folders() -> list[Path]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise Unsupported("torch's C++ headers need Python's, which are not installed. Debian has them in python3-dev.")
    return [_torch_folder() / "include", _torch_folder() / "include/torch/csrc/api/include", python]


def library_folders() -> list[Path]:
    return [_torch_folder() / "lib"]


def tensor_has(method: str) -> bool:
    headers = (_torch_folder() / "include/ATen/core").glob("TensorB*.h")
    return any(f" {method}(" in header.read_text(encoding="utf-8") for header in headers)


def version() -> str:
    return f"{(_torch_folder() / 'version.py').read_text()} {sys.version}"


def import_function(library: Path, name: str) -> Callable[..., Any]:
    loader = importlib.machinery.ExtensionFileLoader(MODULE, str(library))
    spec = importlib.util.spec_from_file_location(MODULE, library, loader=loader)
    assert spec is not None
    try:
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except ImportError as error:
        raise CompileError(f"The extension does not load: {str(error).replace(f'{library}: ', '')}") from None
    finally:
        sys.modules.pop(MODULE, None)
    if not callable(function := getattr(module, name, None)):
        raise missing_function(name, [each for each in vars(module) if not each.startswith("__")])
    return function  # type: ignore[no-any-return]


def missing_function(name: str, defined: list[str]) -> CompileError:
    return CompileError(f"The extension's module defines no function {name}. {choices(name, defined)}")


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    return Path(spec.origin).parent
