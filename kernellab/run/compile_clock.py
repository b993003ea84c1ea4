"""Triton and torch.compile build a kernel inside its first call. That time belongs to building, not to running."""

import functools
import sys
from typing import Any

from .. import host
from ..cxx.observations import note_launch
from .activity import Activity, Announcer, Stage


def announce_triton_builds(announcer: Announcer) -> None:
    """Triton's hooks are silent when a build fails, so its two building functions are wrapped instead."""
    if not host.has_triton():
        return
    import triton.compiler

    compile_kernel, load = triton.compiler.compile, triton.compiler.CompiledKernel._init_handles

    @functools.wraps(compile_kernel)
    def announced_compile(*args: Any, **kwargs: Any) -> Any:
        with announcer.doing(stage=Stage.COMPILING):
            return compile_kernel(*args, **kwargs)

    def announced_load(kernel: Any) -> None:
        note_launch()  # every launch comes by here
        if kernel.module is None:
            with announcer.doing(stage=Stage.COMPILING):
                load(kernel)

    triton.compiler.compile, triton.compiler.CompiledKernel._init_handles = announced_compile, announced_load


def announce_torch_builds(announcer: Announcer) -> None:
    """Call this after loading a solution. torch.compile takes seconds to import, so it is left alone until used."""
    if "torch._dynamo" in sys.modules:
        _listen_to_dynamo(announcer)


@functools.cache
def _listen_to_dynamo(announcer: Announcer) -> None:
    from torch._dynamo import config
    from torch._dynamo.callback import callback_handler

    def enter(stage: Stage, *_: Any) -> None:
        announcer.announce(Activity(announcer.current.party, stage))

    callback_handler.register_start_callback(functools.partial(enter, Stage.COMPILING))
    callback_handler.register_end_callback(functools.partial(enter, Stage.RUNNING))
    # After eight shapes torch would fall back to eager in silence, and a sweep would time that instead.
    config.recompile_limit = config.accumulated_recompile_limit = sys.maxsize
