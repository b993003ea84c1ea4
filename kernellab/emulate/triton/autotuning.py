"""Autotuning on a CPU takes the first configuration that compiles. Its time here would say nothing of a GPU's."""

import functools
import math
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner

from ...cxx.observations import is_collecting, observe
from ...spec.trace import Finding
from .launcher import parameters

_CHOSEN, _PASSED_OVER = [0.0] * 3, [math.inf] * 3
_SETTLED = "a configuration was chosen"  # kept among the arguments, which are made anew for each launch


def choose_without_timing(our_driver: type) -> None:
    """Triton's own flow stays, with its pruning, hooks and cache. Only the trial of one configuration is replaced."""
    real_trial = Autotuner._bench

    @functools.wraps(real_trial)
    def trial(tuner: Any, *args: Any, **keywords: Any) -> Any:
        return (_trial if isinstance(driver.active, our_driver) else real_trial)(tuner, *args, **keywords)

    Autotuner._bench = trial


def _trial(tuner: Any, *args: Any, config: Any, **meta: Any) -> list[float]:
    if _SETTLED in tuner.nargs:
        return _PASSED_OVER
    if conflicts := meta.keys() & config.kwargs.keys():
        raise ValueError(f"{', '.join(conflicts)} is both given to the kernel and set by triton.autotune.")
    keywords = {**meta, **config.all_kwargs()}
    if config.pre_hook:  # it may set a descriptor's block shape
        config.pre_hook({**tuner.nargs, **keywords})
    try:
        kernel = tuner.fn.run(*args, **{**keywords, "warmup": True})
    except CompileTimeAssertionFailure:
        return _PASSED_OVER
    tuner.nargs[_SETTLED] = True
    if is_collecting() and not (config.pre_hook or tuner.user_defined_pre_hook):
        _warn_of_updates(tuner, kernel)
    return _CHOSEN


def _warn_of_updates(tuner: Any, kernel: Any) -> None:
    names = [name for name, _ in parameters(kernel.src.signature.items())]
    both = zip(names, kernel.metadata.read, kernel.metadata.written, strict=True)
    guarded = {*tuner.restore_value, *tuner.reset_to_zero}
    if updated := [name for name, is_read, is_written in both if is_read and is_written and name not in guarded]:
        message = (
            f"{tuner.base_fn.__name__} reads and writes {' and '.join(updated)}. On a GPU, autotuning runs it "
            "many times over, and the first call may be wrong: pass reset_to_zero or restore_value to triton.autotune."
        )
        observe([Finding(kind="autotuning in place", message=message)], [])
