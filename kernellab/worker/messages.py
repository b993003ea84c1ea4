"""What passes between the notebook and a worker.

Calls go out as pickles. Replies come back as JSON, as a kernel has run in the process that wrote them. Beside those, a
shared file says whose code the worker is running, so that a crash or a hang can be blamed on the right one.
"""

import faulthandler
import functools
import inspect
import mmap
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, TypeAdapter

from ..errors import KernelLabError
from ..locations import current_folder, without_folders
from ..spec.trace import Environment, Status

STACK_SIGNAL = signal.SIGUSR1
SPARE, NEEDED_NOW = b"s", b"n"
"""The requests for a worker that the server takes."""
LATER_CALLS = b"\0later calls\0"
"""A worker prints this after a kernel's first call."""


class Role(StrEnum):
    KERNELLAB = "kernellab"
    REFERENCE = "the reference"
    KERNEL = "the kernel"
    BASELINE = "the baseline"


class Stage(StrEnum):
    RUNNING = "running"
    LOADING = "loading"
    COMPILING = "compiling"


class Activity(NamedTuple):
    role: Role
    stage: Stage = Stage.RUNNING


_ACTIVITIES = [Activity(role, stage) for role in Role for stage in Stage]
_ACTIVITY, _PART, _STEP, _STACK = 0, 1, 2, 512  # places in the file
_NO_PART = 255


class SharedStatus:
    """The notebook's side. A byte each holds the activity and the part. The step follows, and maybe a stack dump."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed with the worker)
        self.file.write(bytes([0, _NO_PART]).ljust(_STACK, b"\0"))

    @property
    def activity(self) -> Activity:
        return _ACTIVITIES[os.pread(self.file.fileno(), 1, _ACTIVITY)[0]]

    @property
    def parts(self) -> list[int]:
        (part,) = os.pread(self.file.fileno(), 1, _PART)
        return [] if part == _NO_PART else [part]

    @property
    def step(self) -> tuple[int, str]:
        """A number that changes with each, and its words."""
        data = os.pread(self.file.fileno(), _STACK - _STEP, _STEP)
        return data[0], data[1:].partition(b"\0")[0].decode(errors="replace")

    def stack(self) -> list[tuple[str, int]]:
        """Files and lines, outermost first."""
        dump = os.pread(self.file.fileno(), 1 << 16, _STACK).decode("unicode_escape", errors="replace")
        return [(file, int(line)) for file, line in reversed(re.findall(r'File "(.*)", line (\d+)', dump))]


class Announcer:
    """The worker's side."""

    def __init__(self, descriptor: int) -> None:
        self._shared = mmap.mmap(descriptor, _STACK)
        self.step = ""
        faulthandler.enable(descriptor)
        faulthandler.register(STACK_SIGNAL, descriptor)

    @property
    def current(self) -> Activity:
        return _ACTIVITIES[self._shared[_ACTIVITY]]

    def announce(self, activity: Activity) -> None:
        self._shared[_ACTIVITY] = _ACTIVITIES.index(activity)

    def begin_step(self, words: str) -> None:
        """A failure from now on is told under these words, and the time limits start anew."""
        self.step, room = words, _STACK - _STEP - 1
        number = (self._shared[_STEP] + 1) % 256
        self._shared[_STEP:_STACK] = bytes([number]) + words.encode(errors="replace")[:room].ljust(room, b"\0")

    @contextmanager
    def in_part(self, part: int) -> Iterator[None]:
        """For a call that is made of numbered parts, which run in turn."""
        self._shared[_PART] = part
        try:
            yield
        except BaseException as error:
            vars(error)["_kernellab_parts"] = [part]
            raise
        finally:
            self._shared[_PART] = _NO_PART

    @contextmanager
    def doing(self, role: Role | None = None, stage: Stage = Stage.RUNNING) -> Iterator[None]:
        """Without a `role`, the current one goes on to another stage."""
        before = self.current
        self.announce(Activity(role or before.role, stage))
        try:
            yield
        except BaseException as error:
            vars(error).setdefault("_kernellab_activity", self.current)
            raise
        finally:
            self.announce(before)

    def blame(self, error: BaseException) -> Activity:
        """The innermost activity that the error came out of."""
        return getattr(error, "_kernellab_activity", self.current)


def parts_that_raised(error: BaseException) -> list[int]:
    return list(vars(error).get("_kernellab_parts", ()))


@dataclass
class ProcessEnv:
    """The notebook as it is now, which may not be as it was when the server started."""

    folder: str
    path: list[str]
    variables: dict[str, str]

    @classmethod
    def current(cls) -> Self:
        # Triton's interpreter gets bfloat16 wrong and checks no bounds.
        variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        return cls(str(current_folder()), [str(entry) for entry in sys.path], variables)


class Machine(BaseModel):
    """Where a worker runs."""

    environment: Environment
    available_memory: int = sys.maxsize
    """In bytes."""
    note: str = ""
    """Why it is not the device that one would expect."""


class Fault(BaseModel):
    """Why a call gave no result."""

    status: Status
    message: str
    activity: Activity = Activity(Role.KERNELLAB)
    parts: list[int] = []
    """Those that are to blame, of a call that has parts."""
    bad_input: str = ""
    """The error's own words, if it was a BadInput."""
    is_silent: bool = False
    """Whether a GPU would have let it by."""
    innermost_file: str = ""
    """Of the stack, if the worker died."""


class WorkerError(KernelLabError):
    """A function raised in a worker. The text is the fault's message, then what the worker printed."""

    def __init__(self, fault: Fault, printed: str = "") -> None:
        super().__init__(without_folders("\n".join(filter(None, [fault.message, printed]))))
        self.fault = fault


class WorkerDied(WorkerError):
    """The worker crashed, or was killed for taking too long."""


class Reply(BaseModel):
    result: Any = None
    fault: Fault | None = None
    needs_restart: bool = False
    refusal: str | None = None
    """At the start, the device cannot be opened. Later, the cache cannot be used."""


@functools.cache
def result_type(function: Callable[..., Any]) -> TypeAdapter[Any]:
    return TypeAdapter(inspect.signature(function).return_annotation)


def status_of_failure(activity: Activity, timed_out: bool = False) -> Status:
    if activity.role == Role.REFERENCE:
        return Status.INVALID_REFERENCE
    if timed_out:
        return Status.TIMEOUT
    return Status.RUNTIME_ERROR if activity.stage == Stage.RUNNING else Status.COMPILE_ERROR


def scratch_prefix(notebook: int) -> str:
    """Of temporary folders that the server removes if the notebook is killed."""
    return f"kernellab-scratch-{notebook}-"
