"""Checking every configuration of `triton.autotune`, since any of them may win on some GPU."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from triton.runtime.jit import JITFunction

from .. import host
from ..compat.triton import DOES_NOT_FIT, Run, candidates_of, intercepting_autotuners, noting_autotuners
from ..errors import plural
from ..locations import jit_functions
from ..worker.messages import Stage
from .correctness import CorrectnessCheck, Failed

_OF_THE_GPU = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_TRIALS_ADVICE = (
    "Autotuning runs the kernel many times on the same arguments, so the first call at each size is wrong. Name what "
    "it updates in restore_value, or in reset_to_zero if that starts at 0."
)


def require_right(check: CorrectnessCheck) -> list[str]:
    """Raises Failed, or whatever the kernel raises. Returns notes.

    Under a leaderboard's rules only one configuration is checked, with its trials, as that tool would.
    """
    judge, notes = check.judge(), []
    with noting_autotuners(check.tuned):
        check.call()
    for tuner, configs in list(check.tuned.items()):
        groups, unfit = _alike(tuner, configs, check.harness.device.emulates), 0
        for number, group in enumerate(groups):
            forcing = _Forcing(check, tuner, configs, group, ahead=groups[number : number + 2 * host.cores()])
            with intercepting_autotuners(forcing.launch):
                call = check.call(is_first=True)  # it may compile
                unfit += len(forcing.unfit)
                if not forcing.has_run:
                    continue
                check.require_right(judge, call)
                del call
                forcing.has_trials = True
                try:
                    with check.harness.device.observer.unchecked():
                        check.round(judge)
                except Failed as failed:
                    failed.verdict.message += f"\n{_TRIALS_ADVICE}"
                    raise
            if not check.is_strict:
                break
        if unfit and check.is_strict:
            notes.append(
                f"Of {plural(len(configs), 'configuration')} of {tuner.base_fn.__name__}, {unfit} "
                f"{'does' if unfit == 1 else 'do'} not fit the GPU or compile, and would never be chosen."
            )
    check.harness.announcer.begin_step("")
    return notes


def _alike(tuner: Any, configs: Sequence[Any], emulates: bool) -> list[list[Any]]:
    """Without a GPU, configurations that differ only in how a GPU would run them are one and the same program."""
    function = tuner.fn
    while not isinstance(function, JITFunction):
        function = function.fn
    asks = any(re.search(r"\bnum_(warps|threads)\(", each.src) for each in jit_functions(function))
    ignored = set(_OF_THE_GPU) - set(tuner.arg_names) if emulates and not asks else set()
    groups: dict[object, list[Any]] = {}
    for config in configs:
        values = sorted((name, repr(value)) for name, value in config.all_kwargs().items() if name not in ignored)
        groups.setdefault((config.pre_hook, *values), []).append(config)
    return list(groups.values())


@dataclass
class _Forcing:
    """Makes one autotuner use the first of some configurations that fits."""

    check: CorrectnessCheck
    tuner: Any
    configs: list[Any]
    group: list[Any]
    ahead: list[list[Any]]
    has_run: bool = False
    has_trials: bool = False
    """Whether it is tried once first, with the hooks of a real trial."""
    unfit: list[Any] = field(default_factory=list)
    _tried: set[object] = field(default_factory=set)

    def launch(self, real: Run, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        candidates = candidates_of(tuner, args, kwargs) if tuner is self.tuner else []
        if len(candidates) > 1 and self.check.harness.device.emulates and not self.has_run:
            with self.check.harness.announcer.doing(stage=Stage.COMPILING):
                build_ahead(tuner, [group[0] for group in self.ahead if group[0] in candidates], args, kwargs)
        for config in self.group if len(candidates) > 1 else ():
            if config in candidates:
                try:
                    return self._launch_with(config, real, args, kwargs)
                except DOES_NOT_FIT:
                    self.unfit.append(config)
        return real(tuner, *args, **kwargs)

    def _launch_with(self, config: Any, real: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner, values = self.tuner, config.all_kwargs()
        which = f"configuration {self.configs.index(config) + 1} of {len(self.configs)} of {tuner.base_fn.__name__}"
        self.check.harness.announcer.begin_step(
            f"{'After trials of' if self.has_trials else 'With'} {which} ({describe(config)}):"
        )
        named = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **values}
        dtypes = [value.dtype for value in named.values() if hasattr(value, "dtype")]
        key = repr([named.get(name) for name in tuner.keys] + dtypes)
        configs, tuner.configs = tuner.configs, [config]
        try:
            if self.has_trials and key not in self._tried:
                self._tried.add(key)
                tuner.pre_hook(named)
                try:
                    real(tuner, *args, **kwargs)
                finally:
                    tuner.post_hook(named, exception=None)
                tuner.pre_hook(named, reset_only=True)
            returned = real(tuner, *args, **kwargs)
        finally:
            tuner.configs = configs
        self.has_run = True
        return returned


def describe(config: Any) -> str:
    return ", ".join(
        f"{name}={value}" for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)
    )


def build_ahead(tuner: Any, configs: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Side by side. Whatever fails here fails again in its own turn, where it is named."""
    kernels = []
    for config in configs:
        with suppress(Exception):
            if config.pre_hook:  # it may set a descriptor's block shape
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            kernels.append(tuner.fn.run(*args, **{**kwargs, **config.all_kwargs(), "warmup": True}))
    if any(kernel.module is None for kernel in kernels):
        with ThreadPoolExecutor(host.cores()) as pool:
            for kernel in kernels:
                pool.submit(getattr, kernel, "run")
