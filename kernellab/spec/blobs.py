"""Finding safetensors inputs, and checking them by their headers alone."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..errors import BadInput, MissingFile, choices
from .definition import TensorSpec
from .dtypes import Shape, shape_fits
from .files import StrPath
from .workload import SafetensorsInput

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F4": "float4_e2m1fn_x2",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
_NO_ROOTS = " in the current folder. To look elsewhere, call load_safetensors with blob_roots"


def find_blob(path: str, roots: Iterable[StrPath] | None) -> Path:
    """A relative path is tried under each root, whole first, then with its leading folders dropped one by one."""
    wanted = Path(path)
    folders = [] if wanted.is_absolute() else [Path(root) for root in roots or ()]
    candidates = [folder.joinpath(*wanted.parts[start:]) for folder in folders for start in range(len(wanted.parts))]
    for candidate in (*candidates, wanted):
        if candidate.is_file():
            return candidate
    searched = f" under {', '.join(map(str, folders))}" if folders else "" if wanted.is_absolute() else _NO_ROOTS
    raise MissingFile(f"{path}: no such file{searched}")


def read_header(path: Path) -> dict[str, tuple[str, Shape]]:
    """The dtype and shape of each tensor in the file."""
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            return {k: (_DTYPES.get(s.get_dtype(), s.get_dtype()), tuple(s.get_shape())) for k, s in slices.items()}
    except (SafetensorError, OSError) as error:
        with path.open("rb") as raw:
            pointer = raw.read(24) == b"version https://git-lfs."
        reason = "it is a Git LFS pointer; run `git lfs pull`" if pointer else error
        raise BadInput(f"{path}: not a safetensors file: {reason}") from None


def check_blob(
    name: str, spec: TensorSpec, axes: Mapping[str, int], source: SafetensorsInput, roots: Iterable[StrPath] | None
) -> Path:
    """The file that holds the input `name`, once its header agrees with the definition."""
    path, key = find_blob(source.path, roots), source.tensor_key
    header = read_header(path)
    if key not in header:
        raise BadInput(f"{path}: no tensor {key!r} for the input {name}. {choices(key, header)}")
    dtype, shape = header[key]
    wanted = spec.resolve_shape(axes) or ()
    packed = dtype.startswith("float4") and spec.dtype.startswith("float4")
    if packed:  # the header counts values, torch counts bytes
        shape = (*shape[:-1], shape[-1] // 2)
    if not (packed or dtype == spec.dtype) or not shape_fits(shape, wanted, spec.dtype):
        raise BadInput(f"{path}: {key!r} is {dtype}{list(shape)}, but the input {name} is {spec.dtype}{list(wanted)}")
    return path
