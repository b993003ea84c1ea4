"""The emulator on the other architecture, cross-compiled and run under QEMU."""

import shutil
import subprocess
from pathlib import Path

import pytest

from kernellab.emulate.cuda import build

COMPILER = "aarch64-linux-gnu-g++"


@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which("qemu-aarch64")), reason="it needs a cross compiler and QEMU"
)
def test_fibers_and_the_checker(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(COMPILER, *build.COMMON_FLAGS, "-O2", "-shared", build.HERE / "runtime/runtime.cpp", "-o", "runtime.so")
    for flags, link_flags in ((build.FAST_FLAGS, []), (build.CHECKED_FLAGS, build.CHECKED_LINK_FLAGS)):
        compiler = [COMPILER, *build.COMMON_FLAGS, *build.KERNEL_FLAGS, *flags, f"-I{build.HERE}/include", "-c"]
        run(*compiler, "-fno-sanitize=all", build.HERE / "runtime/library.cpp")
        run(*compiler, "-include", "kernellab/prelude.h", Path(__file__).with_name("on_aarch64.cpp"))
        run(COMPILER, "on_aarch64.o", "library.o", "./runtime.so", *link_flags)
        sums, _, report = run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "./a.out").partition("\n")
        halves = sum(range(64)) / 2
        assert list(map(float, sums.split())) == [(3 * 32 + 1) * halves * block + 64 * 3 * 10.25 for block in (1, 2)]
        assert ('"out_of_bounds"' in report and '"block":[2,0,0]' in report) if link_flags else not report
