"""Calling a function in another process, for which a crash or a hang is just another answer.

A `Worker` is the notebook's handle. Its process is forked by the `server`, which this file also starts.
There each function is handed a `Harness`. Nothing here knows what a problem is.
"""

import atexit
import json
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Self, TypeVar, cast

from ..cache import CacheError
from ..errors import BadInput, KernelLabError, Unsupported, plural
from ..lang.python import write_sources
from ..locations import users_lines
from ..spec.settings import DEFAULT_BUILD_TIMEOUT, DEFAULT_TIMEOUT
from ..spec.solution import SourceFile
from .messages import (
    LATER_CALLS,
    NEEDED_NOW,
    SPARE,
    STACK_SIGNAL,
    Activity,
    Fault,
    Machine,
    ProcessEnv,
    Reply,
    Role,
    SharedStatus,
    Stage,
    WorkerDied,
    WorkerError,
    result_type,
    scratch_prefix,
    status_of_failure,
)

if TYPE_CHECKING:
    from .harness import Harness

LOG_LIMIT = 16_000
_TICK = 0.05
_STARTUP_LIMIT = 600.0

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

is_abandoned: ContextVar[Callable[[], bool]] = ContextVar("is_abandoned", default=lambda: False)
"""For a thread that no interrupt reaches: whether to stop waiting for a worker."""


class Worker:
    """Its process starts when it is first needed, and is replaced after a crash, or a call that leaves it unfit."""

    def __init__(
        self,
        device: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        build_timeout: float = DEFAULT_BUILD_TIMEOUT,
        *,
        modules: Sequence[SourceFile] = (),
        leave_spare: bool = False,
        variables: Mapping[str, str] | None = None,
        scratch: str | None = None,
    ) -> None:
        """With `leave_spare`, the process that is kept ready stays for the next `bench`."""
        self.device, self.timeout, self.build_timeout = device, timeout, build_timeout
        self.printed = ""
        """By the latest call."""
        self.on_step: Callable[[str], None] = lambda _: None
        """Is told the words of each step that a call announces, unless it is over very soon."""
        self._leave_spare, self._scratch, self._environment = leave_spare, scratch, ProcessEnv.current()
        self._environment.variables |= variables or {}
        self._path: list[str] = []
        self._process: _Process | None = None
        self._machine: Machine | None = None
        self._resources = ExitStack()
        self.add_modules(modules)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def machine(self) -> Machine:
        return self._machine or self._start()

    @property
    def role(self) -> Role:
        """Whose code it is running."""
        return self._process.status.activity.role if self._process else Role.KERNELLAB

    def add_modules(self, modules: Sequence[SourceFile]) -> None:
        """Let it import these."""
        if modules:
            self._path.append(str(write_sources(modules)))

    def call(
        self,
        function: Callable[Concatenate["Harness", _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Call a module's function there, with the worker's Harness first. Raises WorkerError if it gives no result.

        The result comes back as JSON, by the function's return annotation. Each role may run for `timeout` seconds,
        and build for `build_timeout`.
        """
        if self._process and self._process.is_busy:  # its answer would be taken for this call's
            self.close()
        if self._process is None:
            self._start()
        assert self._process is not None
        message = self._path, function, args, kwargs
        reply, self.printed = self._process.ask(message, self.timeout, self.build_timeout, self.on_step)
        if isinstance(reply, Fault):
            self.close()
            raise WorkerDied(reply, self.printed)
        if reply.needs_restart:
            self.close()
        if reply.refusal:
            raise CacheError(reply.refusal)
        if reply.fault:
            raise WorkerError(reply.fault, self.printed)
        return cast(_Result, result_type(function).validate_python(reply.result))

    def kill(self) -> None:
        """A `call` on another thread then ends."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self._process = None
        self._resources.close()

    def _start(self) -> Machine:
        scratch = self._scratch or self._resources.enter_context(
            tempfile.TemporaryDirectory(prefix=scratch_prefix(os.getpid()), ignore_cleanup_errors=True)
        )
        process = self._process = _take_process(self._leave_spare, self.device)
        self._resources.callback(process.close)
        reply, printed = process.ask((self._environment, self.device, scratch), _STARTUP_LIMIT, _STARTUP_LIMIT)
        if isinstance(reply, Fault):
            self.close()
            details = "\n".join(filter(None, [reply.message, printed, process.server.errors()]))
            raise KernelLabError(f"The worker process could not start. {details}")
        if reply.refusal:
            self.close()
            raise BadInput(reply.refusal)
        if reply.fault:
            self.close()
            raise Unsupported(reply.fault.message)
        process.pid, self._machine = reply.result[0], Machine(**reply.result[1])
        if not self._leave_spare:
            _latest["device"] = self._machine.environment.device
        return self._machine


class _Process:
    def __init__(self, server: "Requests", kind: bytes, device: str | None = None) -> None:
        """A spare one warms up that `device`."""
        self.server, self.status, self.pid, self.device = server, SharedStatus(), 0, device
        self.is_busy = False
        """Stays set if the wait for an answer is interrupted."""
        self._lifeline, their_lifeline = socket.socketpair()
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        self._output, their_output = os.pipe()
        os.set_blocking(self._output, False)
        with their_lifeline, theirs, open(their_output, "wb"):
            server.request(kind, [their_lifeline.fileno(), theirs.fileno(), their_output, self.status.file.fileno()])
            if kind == SPARE:
                self._connection.send_bytes(pickle.dumps(device))

    @property
    def is_alive(self) -> bool:
        return not self._connection.closed and not self._connection.poll()

    def ask(
        self, message: object, timeout: float, build_timeout: float, on_step: Callable[[str], None] = lambda _: None
    ) -> tuple[Reply | Fault, str]:
        """The reply, or how the process died; and what it printed meanwhile."""
        log, self.is_busy = _Log(), True
        with suppress(ConnectionError):  # the lifeline will tell
            self._connection.send_bytes(pickle.dumps(message))
        answer = self._wait(log, timeout, build_timeout, on_step)
        for _ in range(64):  # bounded, as a thread or process of the kernel's may still be printing
            if not self._read_output(log):
                break
        self.is_busy = False
        return answer, log.text()

    def kill(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)  # a plain close is not seen while a fork of ours holds it

    def close(self) -> None:
        if not self._connection.closed:
            self.kill()
            for channel in (self._lifeline, self._connection, self.status.file):
                channel.close()
            os.close(self._output)

    def _wait(self, log: "_Log", timeout: float, build_timeout: float, on_step: Callable[[str], None]) -> Reply | Fault:
        spent: Counter[Activity] = Counter()
        with selectors.DefaultSelector() as selector:
            for source in (self._connection, self._output, self._lifeline):
                selector.register(source, selectors.EVENT_READ)
            checked, step = time.monotonic(), self.status.step
            while True:
                if is_abandoned.get()():
                    raise KernelLabError("The job was cancelled.")
                ready = [key.fileobj for key, _ in selector.select(_TICK)]
                if self._output in ready and self._read_output(log) == b"":
                    selector.unregister(self._output)
                if self._connection in ready:
                    try:
                        return Reply.model_validate(json.loads(self._connection.recv_bytes()))
                    except (EOFError, ConnectionError):
                        selector.unregister(self._connection)
                elif self._lifeline in ready:
                    return self._death()
                if step != (step := self.status.step):
                    spent.clear()
                    on_step(step[1])
                activity, now = self.status.activity, time.monotonic()
                # Bounded, so that time for which this process was suspended is not held against the kernel.
                spent[activity] += int(min(now - checked, 1.0) * 1e6)
                checked = now
                own_run = activity.stage == Stage.RUNNING and activity.role != Role.KERNELLAB
                if spent[activity] > (limit := timeout if own_run else build_timeout) * 1e6:
                    return self._hang(activity, limit, "--timeout" if own_run else "--build-timeout")

    def _read_output(self, log: "_Log") -> bytes | None:
        try:
            data = os.read(self._output, 1 << 20)
        except BlockingIOError:
            return None
        log.add(data)
        return data

    def _death(self) -> Fault:
        code = None
        with suppress(ValueError, ConnectionError):
            code = int(self._lifeline.recv(16))
        if code is None:
            what = "lost its process"
        elif code >= 0:
            what = f"ended its process with exit status {code}"
        elif code == -signal.SIGKILL:
            what = "was killed, which usually means that memory ran out"
        else:
            what = f"crashed: {signal.strsignal(-code)}"
        return self._fault(self.status.activity, False, f"{what}.")

    def _hang(self, activity: Activity, limit: float, flag: str) -> Fault:
        if self.pid:
            with suppress(OSError):
                os.kill(self.pid, STACK_SIGNAL)
            deadline = time.monotonic() + 0.3
            while not users_lines(self.status.stack()) and time.monotonic() < deadline:
                time.sleep(0.01)
        return self._fault(
            activity, True, f"was still {activity.stage} after {limit:g} s. If it is only slow, raise {flag}."
        )

    def _fault(self, activity: Activity, timed_out: bool, what: str) -> Fault:
        subject = activity.role if activity.role == Role.KERNELLAB else activity.role.capitalize()
        stack = self.status.stack()
        return Fault(
            status=status_of_failure(activity, timed_out),
            message=f"{self.status.step[1]}\n{subject} {what}\n{users_lines(stack)}".strip(),
            activity=activity,
            parts=self.status.parts,
            innermost_file=stack[-1][0] if stack else "",
        )


class _Log:
    """The start and the end of what a worker prints. Lines that later calls only repeat are counted, not kept."""

    def __init__(self) -> None:
        self._head, self._tail, self._partial = bytearray(), bytearray(), b""
        self._seen: set[bytes] = set()
        self._later = False
        self._repeats = self._dropped = 0

    def add(self, data: bytes) -> None:
        first, marker, rest = data.partition(LATER_CALLS)
        *lines, self._partial = (self._partial + first).split(b"\n")
        if self._partial and (marker or len(self._partial) > LOG_LIMIT):
            lines.append(self._partial)
            self._partial = b""
        for line in lines:
            if self._later and line in self._seen:
                self._repeats += 1
            elif not self._tail and len(self._head) < LOG_LIMIT // 2:
                self._seen.add(line)
                room = LOG_LIMIT // 2 - len(self._head)
                self._head += (line + b"\n")[:room]
                self._tail += (line + b"\n")[room:]
            else:
                self._tail += line + b"\n"
        excess = max(len(self._tail) - LOG_LIMIT // 2, 0)
        self._dropped += excess
        del self._tail[:excess]
        if marker:
            self._later = True
            self.add(rest)

    def text(self) -> str:
        if self._partial:
            self.add(b"\n")
        gap = f"\n[{plural(self._dropped, 'byte')} left out]\n".encode() if self._dropped else b""
        repeats = f"[later calls repeated {plural(self._repeats, 'line')}]" if self._repeats else ""
        return ((self._head + gap + self._tail).decode(errors="replace") + repeats).rstrip()


# Starting the server, and keeping one worker ready.

# Libraries read these when they are imported, so a change needs a new server. They set the exceptions themselves.
_READ_AT_IMPORT = ("CUDA_", "NVIDIA_", "OMP_", "GOMP_", "MKL_", "ATEN_", "TORCH", "PYTORCH_", "TRITON_", "LD_")
_SET_BY_LIBRARIES = ("CUDA_MODULE_LOADING", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# kernellab comes from where this one did, even if the path leads to another version.
_PROGRAM = """\
import sys
control, notebook, home, *sys.path[:] = sys.argv[1:]
import importlib.machinery, importlib.util
spec = importlib.machinery.PathFinder.find_spec("kernellab", [home])
sys.modules["kernellab"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from kernellab.worker.server import serve
serve(int(control), int(notebook))
"""


class Requests:
    """Where workers are asked for."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control

    def request(self, kind: bytes, descriptors: list[int]) -> None:
        with suppress(ConnectionError):  # the worker's lifeline will tell
            socket.send_fds(self._control, [kind], descriptors)

    def errors(self) -> str:
        return ""


class _Server(Requests):
    """The notebook's handle on the fork server."""

    def __init__(self) -> None:
        environment = ProcessEnv.current()
        self._settings, self._owner = _import_settings(environment), os.getpid()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the server)
        self._control, theirs = socket.socketpair()
        # The notebook's folder is left out: a user's `random.py` must not break the imports here.
        path = [entry for entry in environment.path if entry not in ("", environment.folder)]
        arguments = [str(theirs.fileno()), str(os.getpid()), str(Path(__file__).parents[2]), *path]
        with theirs:
            self._process = subprocess.Popen(
                # Unbuffered, or what native code prints would be lost in a crash.
                [sys.executable, "-u", "-c", _PROGRAM, *arguments],
                env={"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES", **environment.variables},
                stdin=subprocess.DEVNULL,
                stdout=self._errors,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(self.close)

    @property
    def is_usable(self) -> bool:
        alive = self._process.poll() is None
        return alive and self._settings == _import_settings(ProcessEnv.current())

    def errors(self) -> str:
        return (
            "" if self._errors.closed else os.pread(self._errors.fileno(), 1 << 20, 0).decode(errors="replace")[-2000:]
        )

    def close(self) -> None:
        atexit.unregister(self.close)
        self._control.close()
        self._errors.close()
        if self._owner == os.getpid():
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)


def _import_settings(environment: ProcessEnv) -> dict[str, str]:
    items = environment.variables.items()
    return {name: value for name, value in items if name.startswith(_READ_AT_IMPORT) and name not in _SET_BY_LIBRARIES}


_lock = threading.Lock()
_server: _Server | None = None
_spare: _Process | None = None
_latest: dict[str, str | None] = {"device": None}
_parent_server: Requests | None = None
"""In a worker: the server that forked it, which can fork others for it."""


def use_server(requests: Requests) -> None:
    """For the server to call, so that its workers start no servers of their own."""
    global _parent_server
    _parent_server = requests


def _take_process(leave_spare: bool, device: str | None) -> _Process:
    """The one that was kept ready, or a new one."""
    global _spare
    with _lock:
        server = _usable_server()
        if leave_spare or _spare is None:
            return _Process(server, NEEDED_NOW)
        process, _spare = _spare, None
        if process.device in (None, "cpu", "cuda:0" if device in (None, "cuda") else device):
            return process
        process.close()  # it holds a context on another GPU
        return _Process(server, NEEDED_NOW)


def keep_worker_ready() -> None:
    """Returns at once: the worker starts, and warms up the device of the latest run, in the background."""
    global _spare
    with _lock:
        server = _usable_server()
        _spare = _spare or _Process(server, SPARE, _latest["device"])


def _usable_server() -> Requests:
    global _server, _spare
    if _parent_server:
        return _parent_server
    if _server is not None and not _server.is_usable:
        _server.close()
        _server = None
    if _spare is not None and (_server is None or not _spare.is_alive):
        _spare.close()
        _spare = None
    _server = _server or _Server()
    return _server


def _forget_in_fork() -> None:
    """A fork of the notebook must not use, or end, the notebook's workers."""
    global _lock, _server, _spare
    _lock, _server, _spare = threading.Lock(), None, None


os.register_at_fork(after_in_child=_forget_in_fork)
