"""Torch extensions: built with the small headers, whose tensors live here, or failing that with torch's own."""

import ctypes
import functools
import itertools
import json
import operator
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ... import compat
from ...cuda import compiler, nvcc
from ...cuda.backend import Observer
from ...cuda.compiler import Rejected
from ...cuda.program import UNIT_SUFFIXES, Program, with_local_headers
from ...errors import CompileError, Unsupported, plural
from ...files import read_text
from ...tensors import tensors_of
from .. import gpu, graphs, operators
from ..ptx.report import Memory
from . import headers
from .build import HERE, build
from .kernels import memory_of
from .runtime import DEVICE_TAG, Call, Library

DTYPES = {
    **{"Byte": torch.uint8, "Char": torch.int8, "Short": torch.int16, "Int": torch.int32, "Long": torch.int64},
    **{"Half": torch.float16, "Float": torch.float32, "Double": torch.float64, "Bool": torch.bool},
    **{"BFloat16": torch.bfloat16, "Float8_e4m3fn": torch.float8_e4m3fn, "Float8_e5m2": torch.float8_e5m2},
    **{
        "Float4_e2m1fn_x2": torch.float4_e2m1fn_x2,
        "UInt16": torch.uint16,
        "UInt32": torch.uint32,
        "UInt64": torch.uint64,
    },
}
_CHOICES: dict[str, Sequence[Any]] = {
    "dtype": list(DTYPES.values()),
    "device": ("cpu", "cuda:0"),
    "layout": (torch.strided,),
    "memory_format": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
}
# Code keeps `x.contiguous().data_ptr()` and gets away with it on a GPU, where freed memory is not reused at once.
_KEPT_AFTER_RELEASE = 8
_MAY_MIX = ("to", "copy_", "assign", "view_as", "reshape_as", "expand_as", "index", "index_put_")


def program_of(sources: Sequence[str], options: Mapping[str, Any], include_folders: Sequence[str]) -> Program:
    """For torch's `load` and `load_inline`. Its CUDA comes first."""
    files = with_local_headers(
        {Path(source): read_text(Path(source)) for source in sorted(sources, key=lambda path: not path.endswith(".cu"))}
    )
    folders = [f"-I{Path(folder).absolute()}" for folder in include_folders]
    flags = {key: [*(options[key] or ()), *(() if key == "ld_flags" else folders)] for key in options}
    return Program.with_options(files, next(path for path in files if path.lower().endswith(UNIT_SUFFIXES)), flags)


def load_module(program: Program, observer: Observer) -> ModuleType:
    def built(flags: Sequence[str], link_flags: Sequence[str] = ()) -> Library:
        target = gpu.target().target
        return Library(
            *build(program, lambda own, more: nvcc.compile_extension(own, target, [*flags, *more]), link_flags)
        )

    try:
        return _small_module(built([f"-I{headers.small_headers(program)}"]), observer)
    except Rejected as rejected:
        if not headers.may_need_real_headers(rejected, program):
            rejected.args = (rejected.args[0] + headers.hint_for(rejected),)
            raise
    flags = [
        f"-I{headers.small_headers(program, only_of_cuda=True)}",
        *nvcc.torch_flags(),
        "-include",
        str(HERE / "include/kernellab/real_torch.h"),
    ]
    folders = [flag for folder in compiler.library_folders() for flag in (f"-L{folder}", f"-Wl,-rpath={folder}")]
    library = built(flags, [*folders, *compiler.LIBRARIES])
    if program.mentions(r"\bTORCH_LIBRARY"):
        raise observer.lasting(
            Unsupported("Without a GPU, an extension that needs torch's own headers cannot use TORCH_LIBRARY.")
        )
    module = compiler.import_module(library.path)
    for name, function in list(vars(module).items()):
        if callable(function) and not isinstance(function, type):
            setattr(module, name, _RealFunction(library, observer, function))
    return module


# With the small headers.


@dataclass(frozen=True)
class _Held:
    tensor: torch.Tensor
    memory: Memory

    @property
    def is_on_gpu(self) -> bool:
        return self.memory.space != "host"


_held: dict[int, _Held] = {}
"""By handle. A static at::Tensor outlives the call that made it."""
_handles = itertools.count(1)


@dataclass(frozen=True)
class _Function:
    library: Library
    observer: Observer
    name: str
    call: int
    closure: int
    names: Sequence[str]
    defaults: Mapping[str, Any]

    def named(self, names: Sequence[str]) -> "_Function":
        """As the entry point of a solution, which is passed these."""
        if not len(self.names) - len(self.defaults) <= len(names) <= len(self.names):
            raise CompileError(
                f"{self.name} takes {plural(len(self.names), 'argument')}, and is passed {', '.join(names)}. "
                "Outputs are passed unless spec.destination_passing_style is false. C++ defaults do not count."
            )
        return replace(self, names=[*names, *self.names[len(names) :]])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        if len(args) > len(self.names) or given.keys() != set(self.names):
            raise TypeError(
                f"{self.name}(): incompatible function arguments. It takes {plural(len(self.names), 'argument')}."
            )
        arguments = [(name, given[name]) for name in self.names]
        return graphs.launch(
            lambda: _Session(self.library, self.observer, self.name, deque(arguments)).run(self.call, self.closure),
            arguments,
        )


@functools.cache
def _operators(space: str) -> torch.library.Library:
    """It is kept for good, as its operators would go with it."""
    return torch.library.Library(space, "FRAGMENT")


def _small_module(library: Library, observer: Observer) -> ModuleType:
    module = ModuleType(compiler.MODULE)
    session = _Session(library, observer, "", deque(), module)
    for definer in library.definers:
        session.run(definer, None)
    return module


@dataclass
class _Session:
    """Answers the requests of include/kernellab/small_torch.h during one call."""

    library: Library
    observer: Observer
    function: str
    arguments: deque[tuple[str, Any]]
    module: ModuleType | None = None
    result: Any = None
    released: deque[int] = field(default_factory=deque)
    reply: list[Any] = field(default_factory=list)
    """What the C++ is reading."""

    def run(self, function: int, argument: int | None) -> Any:
        call = Call(self.observer, lambda: [held.memory for held in _held.values()], self._answer, self._release)
        try:
            self.library.run(call, function, argument)
        finally:
            while self.released:
                del _held[self.released.pop()]
        return self.result

    def _release(self, handle: int) -> None:
        self.released.append(handle)
        if len(self.released) > _KEPT_AFTER_RELEASE:
            del _held[self.released.popleft()]

    def _answer(self, request: bytes) -> int:
        kind, parts = json.loads(request, object_hook=_decode)
        self.reply = []
        try:
            words = [0, *self._words(getattr(self, f"_{kind}")(*parts))]
        except (RuntimeError, IndexError, ValueError) as error:  # as torch would throw them
            words = list(self._words(str(error)))
        self.reply.append(answer := (ctypes.c_uint64 * len(words))(*words))
        return ctypes.addressof(answer)

    def _words(self, value: Any) -> Iterator[int]:
        if isinstance(value, _Held):
            _held[handle := next(_handles)] = value
            tensor, address = value.tensor, value.memory.begin if value.tensor.numel() else 0
            yield from (
                handle,
                address | DEVICE_TAG if value.is_on_gpu and address else address,
                _CHOICES["dtype"].index(tensor.dtype),
                value.is_on_gpu,
            )
            yield from self._words((list(tensor.shape), list(tensor.stride())))
        elif isinstance(value, str):
            self.reply.append(text := ctypes.create_string_buffer(value.encode(errors="replace")))
            yield ctypes.addressof(text)
        elif isinstance(value, list | tuple):
            yield from [len(value)] if isinstance(value, list) else []
            yield from (word for item in value for word in self._words(item))
        elif isinstance(value, float):
            yield from (1, *struct.unpack("Q", struct.pack("d", value)))
        else:
            yield from (0,) if value is None else (0, int(value) % 2**64)

    def _offered(self, name: str, call: int, closure: int, count: int, *notes: Any) -> _Function:
        stated = [note["parameter"] for note in notes if isinstance(note, dict) and "parameter" in note]
        names = [parameter[0] for parameter in stated] or [f"argument {at + 1}" for at in range(count)]
        defaults = {parameter[0]: _unwrapped(parameter[1]) for parameter in stated if parameter[1:]}
        return _Function(self.library, self.observer, name, call, closure, names, defaults)

    def _define(self, name: str, *rest: Any) -> None:
        setattr(self.module, name, self._offered(name, *rest))

    def _define_operator(self, space: str, schema: str) -> None:
        if not hasattr(getattr(torch.ops, space), schema.partition("(")[0].strip()):
            _operators(space).define(schema)

    def _implement(self, name: str, call: int, closure: int, count: int, space: str, key: Any) -> None:
        if key in ("CUDA", {"device": "cuda:0"}, "CompositeImplicitAutograd", "CompositeExplicitAutograd"):
            function, schema = (
                self._offered(name, call, closure, count),
                lambda: compat.schema_of(getattr(getattr(torch.ops, space), name).default),
            )

            def call_operator(*args: Any, **kwargs: Any) -> Any:
                return function(
                    *args, *(kwargs.get(rest.name, rest.default_value) for rest in schema().arguments[len(args) :])
                )

            _operators(space).impl(name, call_operator, "CPU", allow_override=True)

    def _next(self, kind: str) -> Any:
        if kind == "optional":
            return self.arguments[0][1] is not None or self.arguments.popleft()[1] is not None
        name, value = self.arguments.popleft()
        if kind == "tensor" and isinstance(value, torch.Tensor):
            return _Held(value, memory_of(name, value))
        if kind == "list" and isinstance(value, Sequence):
            self.arguments.extendleft((f"{name}[{at}]", value[at]) for at in reversed(range(len(value))))
            return len(value)
        if kind == "dtype" and value in _CHOICES["dtype"]:
            return _CHOICES["dtype"].index(value)
        if kind == "string" and isinstance(value, str):
            return value
        if hasattr(value, {"float": "__float__", "integer": "__index__"}.get(kind, "none")):
            return float(value) if kind == "float" else int(value)
        raise TypeError(
            f"{self.function}(): incompatible function arguments. "
            f"It takes a {kind} for {name}, which is a {type(value).__name__}."
        )

    def _return(self, value: Any) -> None:
        for held in (leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, _Held) and not leaf.is_on_gpu):
            gpu.place(held.tensor, gpu.Place.HOST)
        self.result = _unwrapped(value)

    def _join(self, *parts: Any) -> str:
        names = {dtype: name for name, dtype in DTYPES.items()}
        plain = [next(iter(part.values()), "") if isinstance(part, dict) else _unwrapped(part) for part in parts]
        return "".join(
            names[part] if isinstance(part, torch.dtype) else f"{part:g}" if isinstance(part, float) else str(part)
            for part in plain
        )

    def _operate(self, name: str, arguments: list[Any]) -> Any:
        held = [leaf for leaf in compat.tree_leaves(arguments) if isinstance(leaf, _Held)]
        if name not in _MAY_MIX and len({each.is_on_gpu for each in held if each.tensor.dim()}) > 1:
            raise RuntimeError(f"{name} expected all tensors to be on the same device, but found cuda:0 and cpu")
        options = {key: value for part in arguments if isinstance(part, dict) for key, value in part.items()}
        leader = max(held[:1] if name in _MAY_MIX else held, key=lambda each: each.is_on_gpu, default=None)
        is_on_gpu = options["device"] != "cpu" if "device" in options else bool(leader and leader.is_on_gpu)
        first, *rest = values = _unwrapped(arguments)
        if name == "to":
            if held[1:]:
                options["dtype"], is_on_gpu = held[1].tensor.dtype, held[1].is_on_gpu
            copies = is_on_gpu != held[0].is_on_gpu or [flag for flag in rest if isinstance(flag, bool)][1:] == [True]
            result = first.to(
                options.get("dtype", first.dtype),
                copy=copies,
                memory_format=options.get("memory_format", torch.preserve_format),
            )
        elif name == "operator":
            result = getattr(operator, first)(*rest)
        elif name == "assign":
            result = first.copy_(*rest) if held[1:] else first.fill_(*rest)
        elif name in ("item", "is_contiguous"):
            result = getattr(first, name)(**options)
        else:
            result = _call_operator(name, values)
        kept = {id(each.tensor): each for each in held}
        if is_on_gpu and not any(each.is_on_gpu for each in held):
            for made in tensors_of(result):
                operators.arrive(made, name, is_transfer=bool(held))
        return compat.tree_map_only(
            torch.Tensor,
            lambda made: kept.get(id(made)) or _Held(made, memory_of(f"{name}(…)", made, not is_on_gpu)),
            result,
        )


def _call_operator(name: str, values: list[Any]) -> Any:
    """The first overload that takes them, as C++ would choose it."""
    failure: Exception = RuntimeError(f"no form of {name} takes these arguments")
    for overload in headers.overloads(name):
        parameters = sorted(headers.positional(compat.schema_of(overload)), key=lambda pair: not pair[1].is_out)
        named: dict[str, Any] = {}
        for (key, parameter), value in zip(parameters, values, strict=False):
            if key == "options":
                named |= {**(value or {}), "device": "cpu"}
            elif isinstance(value, dict):
                named[key] = next(iter(value.values()))
            elif str(parameter.type).startswith("List") and not isinstance(value, list):
                named[key] = [] if value is None else [value] * (parameter.N or 1)
            else:
                named[key] = value
        if len(values) <= len(parameters) and compat.takes(overload, named):
            return overload(**named)
    raise failure


def _decode(value: dict[str, Any]) -> Any:
    """Options stay a dict, without what has not been said."""
    match value:
        case {"tensor": handle}:
            return _held[handle]
        case {"text": digits}:
            return bytes.fromhex(digits).decode(errors="replace")
        case {"float": digits}:
            return float.fromhex(digits)
        case {"tuple": items}:
            return tuple(items)
        case {"parameter": _}:
            return value
    return {key: _CHOICES[key][number] for key, number in value.items() if number >= 0}


def _unwrapped(value: Any) -> Any:
    return compat.tree_map_only(_Held, lambda held: held.tensor, value)


# With torch's own headers. Host code can reach these tensors' memory, since torch gives it their real addresses.


class _Watcher(compat.EagerMode):
    """Notes each tensor that the C++ makes, for as long as its memory lives."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[Memory, StorageWeakRef] = {}

    def alive(self) -> list[Memory]:
        self._made = {memory: storage for memory, storage in self._made.items() if not storage.expired()}
        return list(self._made)

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_of(result):
            self._made[memory_of(f"{str(func).split('.')[1]}(…)", tensor, False)] = StorageWeakRef(
                tensor.untyped_storage()
            )
        return result


@dataclass(frozen=True)
class _RealFunction:
    library: Library
    observer: Observer
    function: Callable[..., Any]
    names: Sequence[str] = ()
    watcher: _Watcher = field(default_factory=_Watcher)

    def named(self, names: Sequence[str]) -> "_RealFunction":
        return replace(self, names=names)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = [*self.names, *(f"argument {at + 1}" for at in range(len(self.names), len(args)))]
        given = [
            memory_of(name, tensor)
            for name, value in (*zip(names, args, strict=False), *kwargs.items())
            for tensor in tensors_of(value)
        ]

        def run() -> Any:
            with self.library.calling(Call(self.observer, lambda: given + self.watcher.alive())), self.watcher:
                return self.function(*args, **kwargs)

        return graphs.launch(run, [args, kwargs])
