"""What else is going on with a GPU. It only reads: a GPU's clocks are its owner's to set."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_THROTTLES = {0x4: "its power cap", 0x8: "a hardware limit", 0x20: "heat", 0x40: "heat", 0x80: "its power supply"}
_OWN_CONTEXTS = 3  # the notebook's, this worker's, and a spare worker's


def disturbances(uuid: str) -> Iterator[str]:
    with suppress(Exception):  # NVML may be missing, or may not answer in a container
        nvml = _nvml()
        nvml.init_v2()
        device = nvml.device_get_handle_by_uuid(uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}")
        reasons = nvml.device_get_current_clocks_event_reasons(device)
        if causes := dict.fromkeys(cause for bit, cause in _THROTTLES.items() if reasons & bit):
            yield f"The GPU was throttled by {' and '.join(causes)}. Let it cool, or ask its owner to fix its clocks."
        processes = nvml.device_get_compute_running_processes_v3(device)
        if _has_strangers([int(processes[at].pid) for at in range(len(processes))]):
            yield "Another process is on this GPU, and may have slowed the run. See nvidia-smi, or change --device."


def _has_strangers(pids: list[int]) -> bool:
    if os.getpid() not in pids:  # in a container, NVML gives the host's numbers
        return len(pids) > _OWN_CONTEXTS
    server = os.getppid()
    return any(pid not in (os.getpid(), _parent(server)) and _parent(pid) != server for pid in pids)


def _parent(pid: int) -> int | None:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def _nvml() -> Any:
    from cuda.bindings import nvml

    return nvml
