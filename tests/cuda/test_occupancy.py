"""Occupancy, against figures worked out by hand from NVIDIA's published rules, and against its own calculator."""

import itertools
import subprocess
from dataclasses import replace

import pytest

from kernellab.cuda.gpus import ARCHITECTURES, Residency, Resource, architecture
from kernellab.cuda.toolkit import header_folders
from kernellab.errors import BadInput

KB = 1024
# From the table of compute capabilities in the CUDA programming guide: threads and KB of shared memory for a
# multiprocessor, and KB for a block. The calculator takes these from the device, and knows the rest itself.
PUBLISHED = {
    "sm_75": (1024, 64, 64),
    "sm_80": (2048, 164, 163),
    "sm_86": (1536, 100, 99),
    "sm_87": (1536, 164, 163),
    "sm_89": (1536, 100, 99),
    "sm_90": (2048, 228, 227),
    "sm_100": (2048, 228, 227),
    "sm_103": (2048, 228, 227),
    "sm_110": (1536, 228, 227),
    "sm_120": (1536, 100, 99),
    "sm_121": (1536, 100, 99),
}
CALCULATOR = r"""
#include <cuda_occupancy.h>
#include <stdio.h>
int main() {
    int capability, threads_per_sm, kb_per_sm, kb_per_block, threads, registers, shared, barriers;
    while (scanf("%d %d %d %d %d %d %d %d", &capability, &threads_per_sm, &kb_per_sm, &kb_per_block, &threads,
                 &registers, &shared, &barriers) == 8) {
        cudaOccDeviceProp gpu;
        gpu.computeMajor = capability / 10, gpu.computeMinor = capability % 10, gpu.numSms = 1, gpu.warpSize = 32;
        gpu.maxThreadsPerBlock = 1024, gpu.maxThreadsPerMultiprocessor = threads_per_sm;
        gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
        gpu.sharedMemPerBlock = 48 << 10, gpu.sharedMemPerMultiprocessor = kb_per_sm << 10;
        gpu.sharedMemPerBlockOptin = kb_per_block << 10, gpu.reservedSharedMemPerBlock = kb_per_sm - kb_per_block << 10;
        cudaOccFuncAttributes kernel;
        kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers, kernel.numBlockBarriers = barriers;
        kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.maxDynamicSharedSizeBytes = shared;
        cudaOccDeviceState state;
        cudaOccResult result;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads, shared)) return 1;
        printf("%d %u\n", result.activeBlocksPerMultiprocessor, result.limitingFactors);
    }
}
"""


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared", "blocks", "occupancy", "limited_by"),
    [
        # A warp's registers come in units of 256, out of one of four files of 16,384.
        ("sm_90", 256, 32, 0, 8, 1, ["warps", "registers"]),
        ("sm_90", 256, 33, 0, 6, 48 / 64, ["registers"]),  # 1,280 a warp, 12 warps a file
        ("sm_90", 96, 72, 0, 9, 27 / 64, ["registers"]),  # 2,304 a warp, 7 warps a file
        ("sm_80", 32, 200, 0, 8, 8 / 64, ["registers"]),  # 6,400 a warp: 2 a file, though 10 would fit in 65,536
        ("sm_100", 128, 255, 0, 2, 8 / 64, ["registers"]),
        ("sm_90", 1024, 65, 0, 0, 0, ["registers"]),
        # From sm_80 on, each block costs 1 KB more, in units of 128 bytes. sm_75's unit is 256.
        ("sm_80", 128, 32, 40 * KB, 4, 16 / 64, ["shared memory"]),
        ("sm_80", 128, 32, 40 * KB + 1, 3, 12 / 64, ["shared memory"]),
        ("sm_86", 256, 32, 48 * KB, 2, 16 / 48, ["shared memory"]),
        ("sm_75", 32, 32, 4900, 12, 12 / 32, ["shared memory"]),  # 5,120 a block
        ("sm_75", 256, 32, 64 * KB, 1, 8 / 32, ["shared memory"]),
        ("sm_90", 128, 32, 227 * KB, 1, 4 / 64, ["shared memory"]),
        ("sm_90", 128, 32, 227 * KB + 1, 0, 0, ["shared memory"]),
        # Small blocks meet the cap on blocks, and large ones leave warps over.
        ("sm_75", 32, 16, 0, 16, 16 / 32, ["blocks"]),
        ("sm_86", 32, 16, 0, 16, 16 / 48, ["blocks"]),
        ("sm_87", 64, 16, 0, 16, 32 / 48, ["blocks"]),
        ("sm_89", 32, 16, 0, 24, 24 / 48, ["blocks"]),
        ("sm_100", 32, 16, 0, 32, 32 / 64, ["blocks"]),
        ("sm_89", 1024, 32, 0, 1, 32 / 48, ["warps"]),
        ("sm_80", 65, 16, 0, 21, 63 / 64, ["warps"]),
    ],
)
def test_figures_from_the_published_rules(arch, threads, registers, shared, blocks, occupancy, limited_by):
    residency = Residency(ARCHITECTURES[arch], threads, registers, shared)
    assert (residency.blocks, residency.occupancy, residency.limited_by) == (blocks, occupancy, limited_by)


def test_every_architecture_agrees_with_nvidias_calculator(tmp_path):
    folders = [folder for folder in header_folders() if (folder / "cuda_occupancy.h").exists()]
    if not folders:
        pytest.skip("cuda_occupancy.h is not installed")
    command = ["g++", "-w", f"-I{folders[0]}", "-x", "c++", "-", "-o", tmp_path / "calculator"]
    subprocess.run(command, input=CALCULATOR, text=True, check=True)
    assert PUBLISHED.keys() == ARCHITECTURES.keys()
    shared = [0, 1, 2049, 4900, 7 * KB + 129, 20_000, 48 * KB]
    shared += [most * KB + over for most in (64, 99, 163, 227) for over in (0, 1)]
    threads, registers = [1, 32, 33, 96, 128, 160, 416, 800, 1024, 1025], [0, 24, 33, 41, 64, 65, 73, 129, 168, 255]
    cases = [
        Residency(*case) for case in itertools.product(ARCHITECTURES.values(), threads, registers, shared, [0, 3, 16])
    ]
    rows = (
        (gpu.capability, *PUBLISHED[gpu.name], case.threads, case.registers, case.shared_bytes, case.barriers)
        for case in cases
        for gpu in [case.architecture]
    )
    asked = "\n".join(" ".join(map(str, row)) for row in rows)
    printed = subprocess.run([tmp_path / "calculator"], input=asked, text=True, check=True, capture_output=True).stdout
    bits = {resource: 1 << at for at, resource in enumerate(Resource)}
    for case, line in zip(cases, printed.splitlines(), strict=True):
        limits = case.limits
        blocks = min(limits.values())
        ours, (theirs, causes) = (
            sum(bits[resource] for resource in limits if limits[resource] == blocks),
            map(int, line.split()),
        )
        if ours == bits[Resource.BARRIERS]:  # it also names what was the limit before it looked at barriers
            causes &= ours
        assert (blocks, ours) == (theirs, causes), case


def test_the_advice_is_the_least_cut_that_fits_one_more_block():
    for gpu, threads, registers, shared in itertools.product(
        ARCHITECTURES.values(), [96, 128], [100, 255], [0, 30_000]
    ):
        now = Residency(gpu, threads, registers, shared)
        leaner = now.with_one_more_block()
        assert leaner.blocks > now.blocks
        for name in ("registers", "shared_bytes"):
            if getattr(leaner, name) < getattr(now, name):
                assert replace(leaner, **{name: getattr(leaner, name) + 1}).blocks == now.blocks
    assert Residency(ARCHITECTURES["sm_90"], 32, 16, 0).with_one_more_block() is None


def test_names_of_architectures():
    assert {architecture(name).name for name in ("sm_90", "sm_90a", "SM90", "90", "9.0", 90)} == {"sm_90"}
    with pytest.raises(BadInput, match=r"'sm_70'.*sm_75 \(T4\).*sm_100"):
        architecture("sm_70")
