"""Where a workload's inputs come from: the rules for random values, and safetensors files with their aliases."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field
from safetensors import SafetensorError, safe_open

from ..errors import BadInput, MissingFile, choices
from ..files import StrPath, write_bytes
from .base import BITS, Model, Shape, is_float, shape_fits
from .definition import Definition, TensorSpec
from .workload import SafetensorsInput, Workload

if TYPE_CHECKING:
    from torch import Tensor

# The rules by which `random` float inputs are shaped. Published tolerances assume SOL-ExecBench's conventions, which go
# by an input's name and description. They apply only to problems loaded from its layout: in a notebook, `A` is just a
# matrix.


@dataclass(frozen=True)
class FloatInput:
    """What a rule knows about an input."""

    name: str
    shape: Shape
    description: str
    op_type: str | None

    def named(self, pattern: str) -> bool:
        return re.fullmatch(pattern, self.name) is not None

    def described(self, *phrases: str) -> bool:
        return all(phrase in self.description for phrase in phrases)


@dataclass(frozen=True)
class Rule:
    name: str
    applies: Callable[[FloatInput], bool]
    shape_values: Callable[[Tensor, float], Tensor]
    """It takes standard normal values, which it may overwrite, and the least finite value of the input's dtype."""
    has_structure: bool = False
    """Whether a value depends on its place or its neighbours."""


def _uniform(normal: Tensor, low: float, high: float) -> Tensor:
    return normal.div_(math.sqrt(2)).erf_().add_(1).mul_((high - low) / 2).add_(low)


def _is_causal_mask(tensor: FloatInput) -> bool:
    square = len(tensor.shape) >= 2 and tensor.shape[-1] == tensor.shape[-2]
    return square and (tensor.named("attention_mask|causal_mask") or tensor.described("attention mask", "causal"))


def _is_binary_mask(tensor: FloatInput) -> bool:
    phrases = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")
    described = tensor.named(".*_mask") and any(tensor.described(phrase) for phrase in phrases)
    return described or tensor.named("(x|text|aspect_ratio|drop|attention)_mask")


NORMAL = Rule("normal", lambda s: True, lambda x, _: x)
_SAMPLING = Rule(
    "probabilities", lambda s: s.name == "probs" and s.op_type == "sampling", lambda x, _: x.softmax(-1), True
)

# The first rule that applies is used.
RULES = {
    "plain": (),
    "flashinfer": (_SAMPLING,),
    "sol-execbench": (
        _SAMPLING,
        Rule("norm weight: ones", lambda s: s.named(r".*norm\d*_weight"), lambda x, _: x.fill_(1)),
        Rule("norm bias: zeros", lambda s: s.named(r".*norm\d*_bias"), lambda x, _: x.zero_()),
        Rule("causal mask", _is_causal_mask, lambda x, least: x.fill_(least).triu_(1), True),
        Rule("mask: 0 or 1", _is_binary_mask, lambda x, _: x.gt_(0)),
        Rule("cosines", lambda s: s.named("cos|cos_cached|rope_cos"), lambda x, _: x.clamp_(-math.pi, math.pi).cos_()),
        Rule("sines", lambda s: s.named("sin|sin_cached|rope_sin"), lambda x, _: x.clamp_(-math.pi, math.pi).sin_()),
        Rule("positive", lambda s: s.named(r"(.*_)?(rstd|std|var|variance)\d*"), lambda x, _: x.abs_().add_(0.1)),
        Rule("decay", lambda s: s.name == "A", lambda x, _: _uniform(x, -1, -0.001)),
        Rule("log decay", lambda s: s.name == "A_log", lambda x, _: _uniform(x, -5, -1)),
        Rule("cumulative decay", lambda s: s.name == "A_cumsum", lambda x, _: _uniform(x, -0.1, 0).cumsum_(-1), True),
        Rule("decay gate", lambda s: s.name == "g", lambda x, _: _uniform(x, -5, 0)),
        Rule(
            "softmax output",
            lambda s: s.named("(attn|attention|routing)_weights") or s.described("softmax", "output"),
            lambda x, _: x.softmax(-1),
            has_structure=True,
        ),
        Rule(
            "weight matrix: normal / √(last dimension)",
            lambda s: len(s.shape) >= 2 and s.named(r"(weight|.*_(weights?|projs?|weight_matrix))\d*"),
            lambda x, _: x.div_(math.sqrt(x.shape[-1])),
        ),
    ),
}


def rule_for(definition: Definition, name: str, shape: Shape | None) -> Rule:
    """The rule for a float input."""
    spec = definition.inputs[name]
    if shape is None or BITS[spec.dtype] < 16:
        return NORMAL
    tensor = FloatInput(name, shape, (spec.description or "").lower(), definition.op_type)
    return next((rule for rule in RULES[definition.input_rules] if rule.applies(tensor)), NORMAL)


def is_packed_key_cache(definition: Definition, name: str) -> bool:
    """FlashInfer-Bench's indexers hold fp8 keys and their scales as bytes. Random bytes would be full of NaN."""
    spec = definition.inputs[name]
    is_named = definition.input_rules == "flashinfer" and name == "k_index_cache_fp8"
    return is_named and spec.dtype == "int8" and len(spec.shape or ()) == 4 and not spec.range


def describe_random(definition: Definition, name: str, shape: Shape | None) -> str:
    spec = definition.inputs[name]
    if spec.range:
        return f"uniform in {spec.range[0]}..{spec.range[1]}"
    if is_packed_key_cache(definition, name):
        return "normal keys in fp8, with their scales"
    if is_float(spec.dtype):
        return "normal, clamped to ±2" if BITS[spec.dtype] == 8 else rule_for(definition, name, shape).name
    return "uniform in {}..{}".format(*default_range(spec.dtype))


def default_range(dtype: str) -> tuple[int, int]:
    return {"bool": (0, 2), "int8": (-128, 128), "uint8": (0, 256)}.get(dtype, (-1024, 1024))


# Safetensors files: finding them, checking them by their headers alone, and copying the tensors that are used.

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
_PIECE_BYTES = 8 << 20  # on its way to a cluster, each passes through the scheduler's memory
_NO_ROOTS = " in the current folder. To look elsewhere, call load_safetensors with blob_roots"


class InputFile(Model):
    """A file as it was when it was benched."""

    path: str
    """As the workloads name it."""
    found_at: str = ""
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int


@dataclass(frozen=True)
class Excerpt:
    """A safetensors file that has some tensors of another, and none of its metadata.

    It is written here, as the library can only write tensors that are in memory, and needs torch for bfloat16.
    """

    file: Path
    keys: frozenset[str]

    @property
    def size(self) -> int:
        header, spans = self._layout()
        return len(header) + sum(end - start for start, end in spans)

    @property
    def sha256(self) -> str:
        return _excerpt_sha256(self, *_version(self.file))

    def pieces(self) -> Iterator[bytes]:
        header, spans = self._layout()
        yield header
        with self.file.open("rb") as opened:
            for start, end in spans:
                opened.seek(start)
                yield from (opened.read(min(_PIECE_BYTES, end - at)) for at in range(start, end, _PIECE_BYTES))

    def _layout(self) -> tuple[bytes, list[tuple[int, int]]]:
        """Its header, and where its tensors are in the other file."""
        known = read_header(self.file)
        if missing := sorted(self.keys - known.keys()):
            raise BadInput(f"{self.file}: no tensor {missing[0]!r}. {choices(missing[0], known)}")
        with self.file.open("rb") as opened:
            entries, base = json.loads(opened.read(int.from_bytes(opened.read(8), "little"))), opened.tell()
        header, spans, size = {}, [], 0
        for (start, end), key in sorted((entries[key]["data_offsets"], key) for key in self.keys):
            offsets = [size, size := size + end - start]
            header[key] = {"dtype": entries[key]["dtype"], "shape": entries[key]["shape"], "data_offsets": offsets}
            spans.append((base + start, base + end))
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text, spans


def stored_inputs(definition: Definition | None, workloads: Iterable[Workload]) -> Iterator[SafetensorsInput]:
    """The workloads' safetensors inputs, without those that the definition ignores."""
    for workload in workloads:
        for name, source in workload.inputs.items():
            if isinstance(source, SafetensorsInput) and (definition is None or name in definition.inputs):
                yield source


def input_files(workloads: Iterable[Workload], roots: Iterable[StrPath]) -> list[InputFile]:
    files = []
    for path in dict.fromkeys(source.path for source in stored_inputs(None, workloads)):
        with suppress(OSError):  # the file of an input that the definition does not have may be missing
            file = find_blob(path, roots).absolute()
            files.append(InputFile(path=path, found_at=str(file), sha256=sha256_of(file), size=file.stat().st_size))
    return files


def sha256_of(file: Path) -> str:
    return _sha256(file.resolve(), *_version(file))


def _version(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


@functools.lru_cache(4096)
def _excerpt_sha256(excerpt: Excerpt, *version: int) -> str:
    digest = hashlib.sha256()
    for piece in excerpt.pieces():
        digest.update(piece)
    return digest.hexdigest()


@functools.lru_cache(256)
def _sha256(file: Path, *version: int) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def find_blob(path: str, roots: Iterable[StrPath] | None) -> Path:
    """A relative path is tried under each root, whole first, then with its leading folders dropped one by one."""
    if (original := followed(path)) and original.is_file():
        return original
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


# Aliases. A path such as `@1f2e3d4c5b6a/x.safetensors` reveals no folder of this machine, which can still follow it.
# What each alias stands for is kept in a private file under XDG_STATE_HOME, and goes nowhere else.

_ALIAS = re.compile(r"@[0-9a-f]{12}/")
_folders: dict[str, Path] = {}


def aliased(path: str, root: Path | None = None) -> str:
    """An absolute path with an alias for `root`, or else for its own folder. Any other path stays as it is."""
    if not (file := Path(path)).is_absolute():
        return path
    folder = root if root and file.is_relative_to(root) and ".." not in file.parts else file.parent
    alias = f"@{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}/"
    _folders[alias] = folder
    with suppress(OSError, BadInput):  # then only this process can follow it
        if not (note := _note_on(alias)).exists():
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_bytes(note, os.fsencode(folder))
    return alias + file.relative_to(folder).as_posix()


def followed(path: str) -> Path | None:
    """None unless it has an alias that was made on this machine."""
    if found := _ALIAS.match(path):
        with suppress(OSError):
            folder = _folders.get(found[0]) or Path(os.fsdecode(_note_on(found[0]).read_bytes()))
            return folder / path[found.end() :]
    return None


def without_alias(path: str) -> str:
    return path[found.end() :] if (found := _ALIAS.match(path)) else path


def _note_on(alias: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "kernellab", "folders", alias)
