"""Whose code a worker is running, kept in a shared file so that a crash or hang can be laid at the right door."""

import faulthandler
import mmap
import os
import re
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple

STACK_SIGNAL = signal.SIGUSR1


class Party(StrEnum):
    KERNELLAB = "kernellab"
    REFERENCE = "the reference"
    KERNEL = "the kernel"
    BASELINE = "the baseline"


class Stage(StrEnum):
    RUNNING = "running"
    LOADING = "loading"
    COMPILING = "compiling"


class Activity(NamedTuple):
    party: Party
    stage: Stage = Stage.RUNNING


_ACTIVITIES = [Activity(party, stage) for party in Party for stage in Stage]


class Board:
    """The notebook's side. The file's first byte is the activity; a stack dump may follow it."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed with the worker)
        self.file.write(b"\0")

    @property
    def activity(self) -> Activity:
        return _ACTIVITIES[os.pread(self.file.fileno(), 1, 0)[0]]

    def stack(self) -> list[tuple[str, int]]:
        """Files and lines, outermost first."""
        dump = os.pread(self.file.fileno(), 1 << 16, 1).decode("unicode_escape", errors="replace")
        return [(file, int(line)) for file, line in reversed(re.findall(r'File "(.*)", line (\d+)', dump))]


class Announcer:
    """The worker's side."""

    def __init__(self, descriptor: int) -> None:
        self._shared = mmap.mmap(descriptor, 1)
        faulthandler.enable(descriptor)
        faulthandler.register(STACK_SIGNAL, descriptor)

    @property
    def current(self) -> Activity:
        return _ACTIVITIES[self._shared[0]]

    def announce(self, activity: Activity) -> None:
        self._shared[0] = _ACTIVITIES.index(activity)

    @contextmanager
    def doing(self, party: Party | None = None, stage: Stage = Stage.RUNNING) -> Iterator[None]:
        """Without a `party`, whoever's turn it is goes on to another stage."""
        before = self.current
        self.announce(Activity(party or before.party, stage))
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
