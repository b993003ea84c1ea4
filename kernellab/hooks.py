"""The one table through which the core reaches a view or a tool. A hook's module is imported when it is first used."""

import pkgutil
from typing import Any

HOOKS = {
    "show": "views.show",
    "import_reference": "lang.python:import_reference",
    # Where an argument or a result needs a tool.
    "ClusterRunner": "tools.batch.runner:ClusterRunner",
    "counters": "tools.counters",
    "device_mesh": "tools.shard.ranks:device_mesh",
    "export": "tools.formats.export:export",
    "gradients": "tools.gradients",
    "PipelineSubject": "tools.pipeline.timing:PipelineSubject",
    "pipelines_as_kernels": "tools.pipeline.derive:as_kernels",
    "read_gpumode": "tools.formats.gpumode:read_gpumode",
    "read_kernelbench": "tools.formats.kernelbench:read_kernelbench",
    "shortfalls": "tools.compare:shortfalls",
    "shard": "tools.shard",
    "ShardedSubject": "tools.shard.call:ShardedSubject",
    "shard_view": "tools.shard.view",
    "tune": "tools.tune",
    "tune_ranking": "tools.tune.ranking",
    "tune_view": "tools.tune.view",
}
MAGICS = {
    "%asm": "tools.asm.magic:MAGIC",
    "%conform": "tools.conform.magic:MAGIC",
    "%%hotspots": "tools.profile:MAGIC",
}
PRELOADED = ("run.runner", "run.timing", "run.extremes", "run.layouts", "run.estimate", "analysis.cost.function")
"""What the fork server imports, so that no worker has to."""


def load(name: str) -> Any:
    if not (home := HOOKS.get(name) or MAGICS.get(name)):
        raise AttributeError(f"there is no hook {name!r}")
    return pkgutil.resolve_name(f"kernellab.{home}")


def __getattr__(name: str) -> Any:
    return load(name)


class Displayed:
    """A result that shows itself, by the view that is registered for its type."""

    def __repr__(self) -> str:
        return str(load("show").as_text(self))

    def _repr_html_(self) -> str:
        return str(load("show").as_html(self))

    def _ipython_display_(self, **_: Any) -> None:
        load("show").display(self)
