"""A kernel's `triton.autotune` objects, in the process that runs it: finding them, and forcing a configuration."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from triton.runtime.jit import JITFunction

from .. import host
from ..compat.triton import DOES_NOT_FIT, Run, Tuned, candidates_of, intercepting_autotuners, noting_autotuners
from ..locations import jit_functions
from ..worker.harness import Harness
from ..worker.messages import Stage
from .subject import Choice, Forced, Tuner

_OF_THE_GPU = ("num_warps", "num_stages", "num_ctas", "maxnreg")


class LocalTuners:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._tuned: Tuned = {}
        self._warps_matter: frozenset[str] = frozenset()

    def noting(self) -> AbstractContextManager[None]:
        return noting_autotuners(self._tuned)

    def listed(self) -> list[Tuner]:
        self._warps_matter = frozenset(self._harness.device.observer.depends_on_warps)  # groups must keep their numbers
        return [
            Tuner(one.base_fn.__name__, len(configs), len(self._groups(one))) for one, configs in self._tuned.items()
        ]

    @contextmanager
    def forcing(self, choice: Choice) -> Iterator[Forced]:
        forced, tuners = Forced(), list(self._tuned)
        if choice.tuner >= len(tuners) or choice.group >= len(groups := self._groups(tuner := tuners[choice.tuner])):
            yield forced  # only another rank has it
            return
        ahead = groups[choice.group : choice.group + 2 * host.cores()]
        forcing = _Forcing(self._harness, tuner, self._tuned[tuner], ahead[0], ahead, choice.has_trials, forced)
        with intercepting_autotuners(forcing.launch):
            yield forced

    def _groups(self, tuner: Any) -> list[list[Any]]:
        return _alike(tuner, self._tuned[tuner], self._harness.device.emulates, self._warps_matter)


def _alike(tuner: Any, configs: Sequence[Any], emulates: bool, warps_matter: frozenset[str]) -> list[list[Any]]:
    """Without a GPU, configurations that differ only in how a GPU would run them are one and the same program."""
    function = tuner.fn
    while not isinstance(function, JITFunction):
        function = function.fn
    asks = any(re.search(r"\bnum_(warps|threads)\(", each.src) for each in jit_functions(function))
    ignored = set(_OF_THE_GPU) - set(tuner.arg_names) if emulates and not asks else set()
    if function.__name__ in warps_matter:
        ignored.discard("num_warps")
    groups: dict[object, list[Any]] = {}
    for config in configs:
        values = sorted((name, repr(value)) for name, value in config.all_kwargs().items() if name not in ignored)
        groups.setdefault((config.pre_hook, *values), []).append(config)
    return list(groups.values())


@dataclass
class _Forcing:
    """Makes one autotuner use the first of some configurations that fits."""

    harness: Harness
    tuner: Any
    configs: list[Any]
    group: list[Any]
    ahead: list[list[Any]]
    has_trials: bool
    forced: Forced
    _tried: set[object] = field(default_factory=set)

    def launch(self, real: Run, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        candidates = candidates_of(tuner, args, kwargs) if tuner is self.tuner else []
        if len(candidates) > 1 and self.harness.device.emulates and not (self.forced.has_run or self.has_trials):
            with self.harness.announcer.doing(stage=Stage.COMPILING):
                build_ahead(tuner, [group[0] for group in self.ahead if group[0] in candidates], args, kwargs)
        for config in self.group if len(candidates) > 1 else ():
            if config in candidates:
                try:
                    return self._launch_with(config, real, args, kwargs)
                except DOES_NOT_FIT:
                    self.forced.unfit += 1
        return real(tuner, *args, **kwargs)

    def _launch_with(self, config: Any, real: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner, values = self.tuner, config.all_kwargs()
        which = f"configuration {self.configs.index(config) + 1} of {len(self.configs)} of {tuner.base_fn.__name__}"
        self.harness.announcer.begin_step(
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
        self.forced.has_run = True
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
