"""What every function in a worker is handed: the device, the guards, and the way to run a user's code."""

import functools
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, cast

from .. import compat, host
from ..check.guards import Integrity, LateWork, TorchSwitches, exact_convolutions
from ..cuda.backend import Observer
from ..device.base import Device
from ..errors import BadInput, CompileError, KernelFault, RewardHack, SilentFault, StrayWrite, Unsupported
from ..lang.failures import describe, is_out_of_memory, lacks_hardware, translate
from ..spec.trace import Status
from .messages import Activity, Announcer, Fault, Role, Stage, WorkerError, parts_that_raised, status_of_failure

_Loaded = TypeVar("_Loaded")


class Harness:
    def __init__(self, device: Device, announcer: Announcer, output: int, scratch: str) -> None:
        self.device, self.announcer = device, announcer
        self.output = output
        """The descriptor that kernels print to."""
        self.scratch = scratch
        """A folder that the notebook removes, as a worker is killed and cannot tidy up."""
        self.needs_restart = False
        self._loaded: dict[str, object] = {}
        _announce_triton_builds(announcer, device.observer)
        self.switches, self.integrity, self.late_work = TorchSwitches(), Integrity(), LateWork()

    @contextmanager
    def turn_of(self, role: Role, owner: str, stage: Stage = Stage.RUNNING) -> Iterator[None]:
        """Each `owner` has its own values of torch's global switches. What it sets as it loads is kept for timing."""
        precision = nullcontext() if stage == Stage.LOADING else exact_convolutions()
        with self.announcer.doing(role, stage), self.switches.of(owner), precision:
            yield

    def load(self, role: Role, owner: str, build: Callable[[], _Loaded]) -> _Loaded:
        """Run a source's top-level code, once for each `owner`."""
        if owner not in self._loaded:
            self.integrity.watch_new_modules()
            with self.turn_of(role, owner, Stage.LOADING):
                with self.device.setting_up() if role in (Role.KERNEL, Role.BASELINE) else nullcontext():
                    loaded = build()
                self.device.observer.raise_lasting_fault()
                self._loaded[owner] = loaded
                if role == Role.REFERENCE:
                    self.integrity.accept()
                self.integrity.verify()
            if compat.is_compiler_loaded():  # it takes seconds to import, so it is left alone until used
                try:
                    _announce_torch_builds(self.announcer)
                except Unsupported:
                    self.needs_restart = True  # so that kernels that do not use it still run
                    raise
        return cast(_Loaded, self._loaded[owner])

    def release_memory(self) -> None:
        """After a kernel's turn on a workload. Between calls that are timed, it would make the next one slower."""
        if not self.needs_restart:
            gc.collect()
            self.device.release_memory()

    def fault(self, error: BaseException) -> Fault:
        """Whose fault an exception is, and in words. It also decides whether this process can go on."""
        activity, parts = self.announcer.blame(error), parts_that_raised(error)
        if isinstance(error, WorkerError):  # in a worker of this one's own
            return error.fault.model_copy(update={"activity": activity})
        try:
            self.integrity.verify()  # what was replaced may be what failed
        except RewardHack as hack:  # but a fault in the middle of a graph's capture is only that
            is_own = isinstance(error, KernelFault) or compat.count_dispatch_modes()
            error, self.needs_restart = error if is_own else hack, True
        status, message = _status_of(error, activity), describe(error)
        if lacks_hardware(message) and status != Status.REWARD_HACK:
            status, message = Status.UNSUPPORTED, f"The GPU has no instructions for this data type. {message}"
        if is_out_of_memory(error):
            message, self.needs_restart = f"Out of memory. {message}", True
        if activity.role == Role.REFERENCE and status != Status.REWARD_HACK:
            message = f"The reference or its inputs failed: {message}"
        if isinstance(error, RewardHack | StrayWrite) or not isinstance(error, Exception):
            self.needs_restart = True
        try:
            self.device.synchronize()
        except RuntimeError:  # an illegal access ruins a GPU's context for good
            self.needs_restart = True
        return Fault(
            status=status,
            message=f"{self.announcer.step}\n{message}" if self.announcer.step else message,
            activity=activity,
            parts=[] if status == Status.UNSUPPORTED else parts,
            bad_input=str(error) if isinstance(error, BadInput) else "",
            is_silent=isinstance(error, SilentFault) and status == Status.RUNTIME_ERROR,
        )


def _status_of(error: BaseException, activity: Activity) -> Status:
    ours = translate(error)
    if isinstance(ours, RewardHack):
        return Status.REWARD_HACK
    if isinstance(ours, Unsupported) or (is_out_of_memory(error) and activity.role in (Role.REFERENCE, Role.KERNELLAB)):
        return Status.UNSUPPORTED
    if isinstance(ours, CompileError) and activity.role != Role.REFERENCE:
        return Status.COMPILE_ERROR
    if isinstance(ours, KernelFault) and activity.role != Role.REFERENCE:  # a launch may be refused while it loads
        return Status.RUNTIME_ERROR
    return status_of_failure(activity)


def _announce_triton_builds(announcer: Announcer, observer: Observer) -> None:
    """Triton builds a kernel inside its first call, and that time belongs to building, not to running.

    Its hooks are silent when a build fails, so its two building functions are wrapped instead.
    """
    if not host.has_triton():
        return
    import triton.compiler

    from ..compat.triton import load_function, set_load_function

    compile_kernel = triton.compiler.compile
    try:
        load = load_function()
    except Unsupported:  # then Triton's kernels are refused, and others still run
        triton.compiler.compile = lambda *_, **__: load_function()
        return

    @functools.wraps(compile_kernel)
    def announced_compile(*args: Any, **kwargs: Any) -> Any:
        with announcer.doing(stage=Stage.COMPILING):
            return compile_kernel(*args, **kwargs)

    def announced_load(kernel: Any) -> None:
        observer.note_launch(_tiles(kernel.asm.get("ttir", "")))  # every launch comes by here
        if kernel.module is None:
            with announcer.doing(stage=Stage.COMPILING):
                load(kernel)

    triton.compiler.compile = announced_compile
    set_load_function(announced_load)
    observer.building = functools.partial(announcer.doing, stage=Stage.COMPILING)


@functools.cache
def _tiles(ttir: str) -> frozenset[int]:
    return frozenset(map(int, re.findall(r"tt\.make_range .*tensor<(\d+)x", ttir)))


@functools.cache
def _announce_torch_builds(announcer: Announcer) -> None:
    def enter(stage: Stage, *_: Any) -> None:
        announcer.announce(Activity(announcer.current.role, stage))

    compat.prepare_compiler(functools.partial(enter, Stage.COMPILING), functools.partial(enter, Stage.RUNNING))
