"""Builds are cached by content, and neither races nor kills spoil the cache."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import CUDA_ADD, ROOT

from kernellab.cxx.cache import cached
from kernellab.cxx.program import Program
from kernellab.emulate.cuda.build import Torch, Variant, build


def write(folder):
    (folder / "product").write_text("whole")


def refuse(folder):
    raise AssertionError("built again")


def test_concurrent_builds_agree():
    all_building = threading.Barrier(4)

    def slowly(folder):
        all_building.wait(timeout=30)
        write(folder)

    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: cached("racing", "key", slowly, ["product"]), range(4)))
    assert (folder / "product").read_text() == "whole"
    assert list(folder.parent.iterdir()) == [folder]
    assert cached("racing", "key", refuse, ["product"]) == folder


def test_a_killed_build_is_done_again_and_later_swept_away():
    dying = "lambda folder: ((folder / 'product').write_text('half'), os.kill(os.getpid(), 9))"
    code = f"import os; from kernellab.cxx.cache import cached; cached('killed', 'key', {dying}, ['product'])"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -signal.SIGKILL
    folder = cached("killed", "key", write, ["product"])
    assert (folder / "product").read_text() == "whole"
    (draft,) = folder.parent.glob("building-*")
    os.utime(draft, (0, 0))
    cached("killed", "another key", write, ["product"])
    assert not draft.exists()


def test_a_failed_or_damaged_build_is_done_again():
    with pytest.raises(AssertionError):
        cached("damaged", "key", refuse, ["product"])
    (cached("damaged", "key", write, ["product"]) / "product").write_text("")
    assert (cached("damaged", "key", write, ["product"]) / "product").read_text() == "whole"


def test_the_key_is_the_content():
    def built(header, flags=()):
        program = Program({"k.cu": f'#include "h.h"\n{CUDA_ADD}', "h.h": header}, "k.cu", flags)
        return build(program, ["add"], [Variant(True, Torch.NONE)])[0]

    assert built("int a;") == built("int a;")
    assert len({built("int a;"), built("int b;"), built("int a;", ["-DA"])}) == 3
