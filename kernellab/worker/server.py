"""The process that forks workers. A fork takes some 30 ms, where a new interpreter with torch takes seconds.

It only imports: after an OpenMP operation or a call to CUDA, forking would not be safe. It lives in a session of its
own, so that interrupting the notebook does not reach it, and it ends all its descendants when the notebook goes.
The second half of this file is what each worker then runs.
"""

import ctypes
import functools
import gc
import importlib
import json
import os
import pickle
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from .. import hooks, host
from ..cache import CacheError
from ..device import open_device, unusable_gpu
from ..errors import BadInput, Unsupported
from ..spec.trace import Status
from . import Requests, use_server
from .harness import Harness
from .messages import SPARE, Activity, Announcer, Fault, Machine, ProcessEnv, Reply, Role, result_type, scratch_prefix

for _module in hooks.PRELOADED:
    importlib.import_module(f"kernellab.{_module}")
with suppress(ImportError):
    import triton.compiler.code_generator  # noqa: F401 (so that no worker has to)

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def serve(control_descriptor: int, notebook: int) -> NoReturn:
    """A request on the control socket brings four descriptors: a lifeline, then the three that `_work` takes.

    The worker's exit status is written to its lifeline. Closing the other end of that kills the worker.
    """
    gc.freeze()  # so that a worker's collections do not copy these pages
    control = socket.socket(fileno=control_descriptor)
    from_workers, to_server = socket.socketpair()
    use_server(Requests(to_server))
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # what a kernel starts and leaves behind becomes ours to end
    lifelines: dict[int, socket.socket] = {}
    try:
        # A process that the notebook has forked can keep the control socket open after it.
        while os.getppid() == notebook:
            poll = select.poll()
            for channel in (control, from_workers, woken, *lifelines.values()):
                poll.register(channel, select.POLLIN)
            ready = {descriptor for descriptor, _ in poll.poll(500)}
            if woken.fileno() in ready:
                woken.recv(4096)
            for pid in [pid for pid, lifeline in lifelines.items() if lifeline.fileno() in ready]:
                _kill(pid)
                lifelines.pop(pid).close()
            _reap(lifelines)
            if asking := next((channel for channel in (control, from_workers) if channel.fileno() in ready), None):
                request, descriptors, _, _ = socket.recv_fds(asking, 1, 4)
                if not request:
                    break
                if request == SPARE:
                    _prepare_for_workers()
                lifeline = socket.socket(fileno=descriptors[0])
                if (pid := os.fork()) == 0:
                    _become_worker(
                        [control, from_workers, woken, wake, lifeline, *lifelines.values()],
                        descriptors[1:],
                        request == SPARE,
                    )
                lifelines[pid] = lifeline
                for descriptor in descriptors[1:]:
                    os.close(descriptor)
    except Exception:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in lifelines:
            _kill(pid)
        while children := _children():
            for pid in children:
                _kill(pid)
                os.waitpid(pid, 0)
        if os.getppid() != notebook:  # it has gone, and may have left its folders
            for folder in Path(tempfile.gettempdir()).glob(f"{scratch_prefix(notebook)}*"):
                shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


@functools.cache
def _prepare_for_workers() -> None:
    """Work that every worker would otherwise repeat, done where there is time to spare."""
    if host.has_triton():
        from triton.runtime.cache import triton_key

        triton_key()  # hashes all of Triton
        gc.freeze()


def _become_worker(servers_own: list[socket.socket], descriptors: list[int], is_spare: bool) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for channel in servers_own:
            channel.close()
        _work(*descriptors, is_spare=is_spare)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reap(lifelines: dict[int, socket.socket]) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if lifeline := lifelines.pop(ended[0], None):
                with suppress(OSError):
                    os.killpg(ended[0], signal.SIGKILL)
                with lifeline, suppress(OSError):
                    lifeline.sendall(str(os.waitstatus_to_exitcode(ended[1])).encode())


def _kill(pid: int) -> None:
    for send in (os.killpg, os.kill):
        with suppress(OSError):
            send(pid, signal.SIGKILL)


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)


# A worker: it opens a device, then calls the functions that it is sent until it is ended.


def _work(channel: int, output: int, status: int, *, is_spare: bool) -> None:
    for descriptor in (channel, output, status):
        os.set_inheritable(descriptor, False)
    for stream in (1, 2):
        os.dup2(output, stream)
    connection, announcer = Connection(channel), Announcer(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # when memory runs out, the system should end this process and not the notebook
        Path("/proc/self/oom_score_adj").write_text("1000")
    if is_spare:
        with suppress(Exception):  # the job will meet the same fault, and report it
            expected = pickle.loads(connection.recv_bytes())
            _use_own_triton_cache()
            # A context takes memory on its GPU, so none is made before a run has said which.
            if expected or not torch.cuda.is_available():
                open_device(expected).warm_up()

    def send(reply: Reply) -> None:
        # Python's json, unlike pydantic's, carries the lone surrogates that paths and environments can hold.
        connection.send_bytes(json.dumps(reply.model_dump()).encode())

    with suppress(EOFError, ConnectionError):
        environment, device_name, scratch = pickle.loads(connection.recv_bytes())
        _adopt(environment)
        try:
            device = open_device(device_name)
            device.take_over_process()
            harness = Harness(device, announcer, output, scratch)
        except BadInput as error:
            return send(Reply(refusal=str(error)))
        except Unsupported as error:
            return send(Reply(fault=Fault(status=Status.UNSUPPORTED, message=str(error))))
        note = "" if device_name else unusable_gpu()
        machine = Machine(environment=device.environment(), available_memory=device.available_memory(), note=note)
        send(Reply(result=[os.getpid(), machine.model_dump()]))
        while True:
            send(_answer(harness, *pickle.loads(connection.recv_bytes())))


def _answer(harness: Harness, path: list[str], function: Callable[..., Any], args: Any, kwargs: Any) -> Reply:
    sys.path[:0] = [folder for folder in path if folder not in sys.path]
    CacheError.latest, reply, returns = None, Reply(), result_type(function)
    try:
        reply.result = returns.dump_python(function(harness, *args, **kwargs))
    except BaseException as error:  # a kernel may call exit()
        reply.fault = harness.fault(error)
    harness.announcer.announce(Activity(Role.KERNELLAB))
    harness.announcer.begin_step("")
    if reply.fault:
        harness.release_memory()
    reply.needs_restart, reply.refusal = harness.needs_restart, CacheError.latest
    return reply


def _adopt(environment: ProcessEnv) -> None:
    os.chdir(environment.folder)
    sys.path[:] = environment.path
    os.environ.clear()
    os.environ.update(environment.variables)
    importlib.invalidate_caches()
    _use_own_triton_cache()


def _use_own_triton_cache() -> None:
    if host.has_triton():
        from ..compat.triton import use_own_cache

        use_own_cache()
