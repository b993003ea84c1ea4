"""Work that goes on after a kernel has returned, on a thread or a side stream, where no clock sees it."""

import threading
import time
from collections.abc import Callable, Iterable
from types import FunctionType

import torch

from ..errors import RewardHack
from .elements import fingerprint

_GRACE_SECONDS = 0.03
_POOLS = ("concurrent.futures", "multiprocessing.pool", "torch._inductor", "tqdm")


class LateWork:
    def __init__(self) -> None:
        self._own = set(threading.enumerate())
        self._known = set(self._own)

    def accept_threads(self) -> None:
        """Loading and the first call may start threads that wait for work."""
        self._known = set(threading.enumerate())

    def require_no_new_threads(self) -> None:
        if threading.active_count() > len(self._own):
            for thread in set(threading.enumerate()) - self._known:
                runs = getattr(thread, "_target", None) or thread
                if not (isinstance(runs, FunctionType | threading.Thread) and runs.__module__.startswith(_POOLS)):
                    raise RewardHack("The kernel returned while a thread that it started was running. Join it first.")

    def require_settled(
        self, tensors: Iterable[torch.Tensor], synchronize: Callable[[], None], waits: bool = False
    ) -> None:
        """The tensors must look the same now, from the current stream, and when all else has had time to finish."""
        every = list(tensors)
        before = list(map(fingerprint, every))
        synchronize()
        if waits or threading.active_count() > len(self._own):
            time.sleep(_GRACE_SECONDS)
        if not all(map(torch.equal, before, map(fingerprint, every))):
            raise RewardHack(
                "The outputs were still changing after the kernel had returned. Before it returns, it must wait for "
                "its threads, and make the current stream wait for any other."
            )
