"""Making Triton compile for the target, with its usual specialisation, and record each launch instead of running it."""

import functools
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from types import SimpleNamespace
from typing import Any

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, driver
from triton.runtime.errors import PTXASError

from ...compat.triton import launcher_of, loading_with, set_launcher
from ...cuda import ptxas
from ...cuda.backend import MAX_THREADS, Shape
from ...cuda.binary import Binary
from ...cuda.gpus import REGISTERS, WARP
from ...errors import BadInput, CompileError, plural
from ...locations import Location, is_users
from ...run.tuners import describe
from .launches import Launch, Launches, patched
from .result import Tuning

_ALIGNMENT = 16
_DOES_NOT_COMPILE = "it does not compile."


class TritonRecorder:
    """While it is `recording`, it is also Triton's active driver."""

    def __init__(self, launches: Launches, config: int | None, cache_key: str) -> None:
        """Triton's cache knows nothing of file names, and would give the lines of another cell without `cache_key`."""
        self._launches, self._config, self._cache_key = launches, config, cache_key
        self._record: Callable[[Launch], object] = launches.add
        self.has_tuned = False
        gpu = launches.gpu
        properties = {"max_shared_mem": gpu.max_block_shared_bytes, "max_num_regs": REGISTERS, "warpSize": WARP}
        properties["multiprocessor_count"] = gpu.multiprocessors
        self.utils = SimpleNamespace(get_device_properties=lambda _: properties, unload_module=lambda _: None)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._launches.gpu.capability, WARP)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    @contextmanager
    def recording(self) -> Iterator[None]:
        own_hash, make_cubin, run_tuned = CUDABackend.hash, CUDABackend.make_cubin, Autotuner.run
        with ExitStack() as stack:
            stack.enter_context(loading_with(self, lambda kernel: self._load(kernel)))
            # One kernel calling another would make the emulator active again.
            stack.enter_context(patched(driver, set_active=lambda _: None))
            stack.enter_context(patched(knobs.nvidia, dump_ptxas_log=True))
            stack.enter_context(patched(knobs.compilation, disable_line_info=False))
            stack.enter_context(
                patched(
                    CUDABackend,
                    hash=lambda backend: f"{own_hash(backend)}-{self._cache_key}",
                    make_cubin=functools.partialmethod(_make_cubin_with_log, make_cubin),
                )
            )
            stack.enter_context(patched(Autotuner, run=lambda tuner, *a, **k: self._tune(run_tuned, tuner, a, k)))
            yield

    def _load(self, kernel: Any) -> None:
        if launcher_of(kernel) is not None:
            return
        metadata = kernel.metadata
        extras = {name: kernel.asm.get(name) for name in ("ttir", "ttgir", "llir")}
        extras |= {"constants": _constants(kernel), "tensor_memory_columns": getattr(metadata, "tmem_size", 0) or 0}
        binary = Binary(
            kernel.name, kernel.name, kernel.asm["ptx"], kernel.asm["cubin"], metadata.ptxas_log, _locate, extras
        )

        def launch(x: int, y: int, z: int, *rest: Any) -> None:
            if x * y * z:  # Triton skips an empty grid
                extras.setdefault("unaligned", list(_unaligned(kernel, rest[6:])))
                grid = int(x) * metadata.num_ctas, int(y), int(z)
                self._record(Launch(binary, Shape(grid, (metadata.num_warps * WARP, 1, 1), metadata.shared)))

        # Persistent kernels size their grids by these.
        kernel.n_regs, kernel.n_spills = binary.usage.registers, binary.usage.stack // 4
        kernel.n_max_threads = MAX_THREADS
        set_launcher(kernel, launch)

    def _tune(self, run: Callable[..., Any], tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Nothing can be timed, so it is the configuration that was asked for, or the first that fits."""
        self.has_tuned, everything = True, list(tuner.configs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs)) if len(everything) > 1 else everything
        if self._config and self._config > len(configs) > 1:
            raise BadInput(
                f"There is no configuration {self._config}: "
                f"{tuner.base_fn.__name__} has {plural(len(configs), 'configuration')} on this workload."
            )
        numbers = [min(self._config, len(configs))] if self._config else range(1, len(configs) + 1)
        passed_over: dict[int, str] = {}

        def attempt(number: int) -> tuple[Any, list[Launch]]:
            made: list[Launch] = []
            with patched(self, _record=made.append), patched(tuner, configs=[configs[number - 1]]):
                return run(tuner, *args, **kwargs), made

        for number in numbers:
            try:
                returned, made = attempt(number)
            except (CompileTimeAssertionFailure, _PtxasRefusal):  # as Triton's own tuning does
                passed_over[number] = _DOES_NOT_COMPILE
                continue
            if not (refusal := next(filter(None, (launch.refusal(self._launches.gpu) for launch in made)), None)):
                break
            passed_over[number] = refusal
        else:  # none fits, so the first that compiles is shown
            compiling = (number for number in numbers if passed_over[number] != _DOES_NOT_COMPILE)
            number = next(compiling, numbers[0])
            returned, made = attempt(number)
            del passed_over[number]
        for launch in made:
            launch.tuning = Tuning([describe(config) for config in configs], number, passed_over)
            self._record(launch)
        return returned


class _PtxasRefusal(CompileError):
    def _render_traceback_(self) -> list[str]:
        return [f"CompileError: {self}"]


def _make_cubin_with_log(backend: Any, make_cubin: Any, ptx: str, metadata: dict[str, Any], *rest: Any) -> Any:
    """Triton only prints the log. In the metadata, it is cached with the kernel."""
    try:
        with redirect_stdout(io.StringIO()) as printed:
            cubin = make_cubin(backend, ptx, metadata, *rest)
    except PTXASError as error:
        raise _PtxasRefusal(f"ptxas refuses {metadata['name']}: {ptxas.reasons(str(error))}") from None
    metadata["ptxas_log"] = printed.getvalue()
    return cubin


@functools.cache
def _locate(file: str, line: int) -> Location | None:
    return Location.in_file(file, line) if file and is_users(file) else None


def _constants(kernel: Any) -> str:
    names = getattr(getattr(kernel.src, "fn", None), "arg_names", [])
    values = {names[path[0]]: value for path, value in getattr(kernel.src, "constants", {}).items() if len(path) == 1}
    values |= {"num_warps": kernel.metadata.num_warps, "num_stages": kernel.metadata.num_stages}
    return ", ".join(f"{name}={getattr(value, '__name__', value)!s:.40}" for name, value in values.items())


def _unaligned(kernel: Any, arguments: tuple[Any, ...]) -> Iterator[str]:
    for at, (parameter, value) in enumerate(zip(kernel.src.fn.params, arguments, strict=False)):
        if (at,) in kernel.src.constants or ["tt.divisibility", _ALIGNMENT] in kernel.src.attrs.get((at,), []):
            continue
        if isinstance(value, torch.Tensor):
            yield f"the address of {parameter.name}"
        elif type(value) is int:
            reason = " (do_not_specialize)" if value % _ALIGNMENT == 0 else ""
            yield f"{parameter.name}={value}{reason}"
