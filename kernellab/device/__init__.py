"""Where kernels run. To add a kind of device, subclass `base.Device` and name it in `open_device`."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import BadInput, plural
from .base import Device
from .cpu import CpuDevice
from .gpu import CudaDevice

# A process has one of each, so that a kernel which another calls reports to the same observer.
cpu_device, _gpu_device = functools.cache(CpuDevice), functools.cache(CudaDevice)


def open_device(name: str | None = None) -> Device:
    """The device "cpu", "cuda" or "cuda:N". By default the first GPU, or the CPU if there is none."""
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return cpu_device()
    parts = re.fullmatch(r"cuda(?::(\d+))?", name or "cuda")
    if parts is None:
        raise BadInput(f"unknown device {name!r}: use cpu or cuda:N")
    index, count = int(parts[1] or 0), torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        raise BadInput(f"{unusable_gpu()} Try --device cpu.")
    if index >= count:
        raise BadInput(f"there is no device {name}: torch sees {plural(count, 'GPU')} here. Try --device cpu.")
    return _gpu_device(index)


def unusable_gpu() -> str:
    """Why there is none, if the machine has one. NVML counts GPUs that CUDA cannot start."""
    if not torch.cuda.device_count() or torch.cuda.is_available():
        return ""
    return (
        f"This machine has a GPU, but torch cannot start CUDA {torch.version.cuda} on it. Most likely its driver is "
        "too old. Update that, or install a torch for the CUDA version that nvidia-smi shows."
    )


@contextmanager
def cuda_stand_in() -> Iterator[None]:
    """Run code that was written for a GPU on the CPU, as `%bench` does when it has no GPU.

    Inside the block "cuda" means the CPU, tensors say that they are on a GPU, streams, events and CUDA graphs work, and
    Triton kernels are compiled for the CPU. After it, torch is as it was, and the tensors are plain CPU tensors.
    """
    with (device := cpu_device()).active(), device.as_gpu():
        yield
