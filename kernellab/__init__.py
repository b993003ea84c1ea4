"""A Jupyter lab for GPU kernels. In a notebook, start with `%load_ext kernellab`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use: `import kernellab` must not cost an `import torch`.
_HOMES = {
    "Definition": "spec.definition",
    "Kernel": "lang.kernel",
    "KernelLabError": "errors",
    "Pipeline": "tools.pipeline",
    "Problem": "spec.problem",
    "Results": "run.results",
    "ShiftingMemoryPoolAllocator": "device.memory",
    "Solution": "spec.solution",
    "Stage": "tools.pipeline.wiring",
    "Trace": "spec.trace",
    "Workload": "spec.workload",
    "allocate_outputs": "device.memory",
    "asm": "tools.asm",
    "bench": "run.bench",
    "bench_dataset": "tools.batch.dataset",
    "capture": "tools.model.capture",
    "compare": "tools.compare",
    "conform": "tools.conform",
    "cost": "run.bench",
    "cuda_stand_in": "device",
    "definition": "lang.kernel",
    "gen_inputs": "device.inputs",
    "hotspots": "tools.profile",
    "kernel": "lang.kernel",
    "load_kernel": "lang.kernel",
    "load_problem": "spec.loading",
    "load_safetensors": "device.inputs",
    "normalize_outputs": "device.memory",
    "read_pyprof": "tools.profile.pyprof",
    "redistribute_replica_to_shard": "tools.shard.tensors",
    "substitute": "tools.model.substitute",
    "time_call": "run.call",
    "write_report": "tools.report.write",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from .device import cuda_stand_in as cuda_stand_in
    from .device.inputs import gen_inputs as gen_inputs
    from .device.inputs import load_safetensors as load_safetensors
    from .device.memory import ShiftingMemoryPoolAllocator as ShiftingMemoryPoolAllocator
    from .device.memory import allocate_outputs as allocate_outputs
    from .device.memory import normalize_outputs as normalize_outputs
    from .errors import KernelLabError as KernelLabError
    from .lang.kernel import Kernel as Kernel
    from .lang.kernel import definition as definition
    from .lang.kernel import kernel as kernel
    from .lang.kernel import load_kernel as load_kernel
    from .run.bench import bench as bench
    from .run.bench import cost as cost
    from .run.call import time_call as time_call
    from .run.results import Results as Results
    from .spec.definition import Definition as Definition
    from .spec.loading import load_problem as load_problem
    from .spec.trace import Trace as Trace
    from .spec.workload import Workload as Workload
    from .tools.asm import asm as asm
    from .tools.batch.dataset import bench_dataset as bench_dataset
    from .tools.compare import compare as compare
    from .tools.conform import conform as conform
    from .tools.model.capture import capture as capture
    from .tools.model.substitute import substitute as substitute
    from .tools.pipeline import Pipeline as Pipeline
    from .tools.pipeline.wiring import Stage as Stage
    from .tools.profile import hotspots as hotspots
    from .tools.profile.pyprof import read_pyprof as read_pyprof
    from .tools.report.write import write_report as write_report
    from .tools.shard.tensors import redistribute_replica_to_shard as redistribute_replica_to_shard


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kernellab' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    import_module(".worker", __name__).keep_worker_ready()  # first, so that it imports torch while we do
    import_module(".notebook.magics", __name__).register(shell)
