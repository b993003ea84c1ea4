"""What users install is a wheel, not the checkout."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ADD, CUDA_ADD, ROOT, needs_triton

from kernellab.cli import main

EXTENSION = ROOT / "extensions" / "jupyterlab"


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    builders = pytest.importorskip("hatchling.builders.wheel")
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


@needs_triton
def test_the_wheel_runs_the_main_job_and_has_the_tutorials(unpacked, tmp_path):
    program = f"""
import pathlib, kernellab as kl, kernellab.notebook.server
kernel = kl.load_kernel({str(ROOT / "examples" / "fused_softmax.py")!r}, kl.load_problem("softmax"))
cuda = kl.kernel({CUDA_ADD!r}, kl.load_problem("vector_add"))
assert kl.bench(cuda, axes="N=10", device="cpu").passed
print(kl.__file__, kl.bench(kernel).passed, kernellab.notebook.server.copy_tutorials(pathlib.Path("copy"))[0])
"""
    environment = {**os.environ, "PYTHONPATH": str(unpacked)}  # builds go by their sources, so a missing one shows
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout == f"{unpacked}/kernellab/__init__.py True copy/01_first_kernel.ipynb\n", done.stderr


@pytest.mark.parametrize(
    ("platform", "machine", "extra", "wanted"),
    [("linux", "x86_64", "", False), ("linux", "x86_64", "cuda", True), ("darwin", "arm64", "cuda", False)],
)
def test_requirements_accept_an_installed_torch_and_leave_its_triton_alone(unpacked, platform, machine, extra, wanted):
    from importlib.metadata import distributions

    from packaging.requirements import Requirement

    (distribution,) = distributions(path=[str(unpacked)])
    system = {"sys_platform": platform, "platform_machine": machine, "extra": extra}
    needs = {
        r.name: r.specifier
        for r in map(Requirement, distribution.requires)
        if not r.marker or r.marker.evaluate(system)
    }
    assert "2.11.0+cu128" in needs["torch"] and ("triton" in needs) == wanted
    assert not wanted or all(version in needs["triton"] for version in ("3.6.0", "3.9.0"))


def test_the_wheel_installs_the_extension_and_enables_its_server_part(unpacked):
    (data,) = unpacked.glob("*.data/data")
    folder = data / "share/jupyter/labextensions/kernellab-jupyterlab"
    package = json.loads((folder / "package.json").read_text())
    assert package["name"] == folder.name and (folder / package["jupyterlab"]["_build"]["load"]).is_file()
    config = json.loads((data / "etc/jupyter/jupyter_server_config.d/kernellab.json").read_text())
    assert config["ServerApp"]["jpserver_extensions"] == {"kernellab.notebook.server": True}


def test_the_prebuilt_extension_is_fresh():
    patterns = ("package.json", "package-lock.json", "tsconfig.json", "schema/[!.]*", "src/[!.]*")
    hashes = {
        path.relative_to(EXTENSION).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for pattern in patterns
        for path in EXTENSION.glob(pattern)
    }
    assert json.loads((EXTENSION / "prebuilt" / "sources.json").read_text()) == hashes, "run `make extension`"


def test_the_extension_says_nothing_of_where_it_was_built():
    assert '"resolved"' not in (EXTENSION / "package-lock.json").read_text()
    for path in (EXTENSION / "prebuilt").rglob("*.*"):
        assert not re.search(r"/extensions/jupyterlab|/node_modules/", path.read_text()), path


def test_a_report_made_in_one_folder_reproduces_from_the_wheel_in_another(unpacked, tmp_path):
    nbformat = pytest.importorskip("nbformat")
    here, there = tmp_path / "here", tmp_path / "there"
    here.mkdir()
    (here / "helper.py").write_text("def total(x, y): return x + y")
    cells = [
        "%load_ext kernellab",
        "import torch, safetensors.torch\nsafetensors.torch.save_file({'x': torch.ones(8)}, 'x.safetensors')",
        "%%definition add N=8 --inputs x.safetensors\nimport helper" + ADD.replace("x + y", "helper.total(x, y)"),
        "%%kernel needs_those_inputs\ndef run(x, y): return 1 + y",
        "%%kernel wrong\ndef run(x, y): return y",
        "%bench --samples 6",
        "%report never.html",
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), here / "n.ipynb")
    before = (here / "n.ipynb").read_bytes()
    assert main(["report", str(here / "n.ipynb"), "-o", str(there / "r.html")]) == 0
    assert (here / "n.ipynb").read_bytes() == before and not (here / "never.html").exists()
    shutil.rmtree(here)
    done = subprocess.run(
        [sys.executable, "-m", "kernellab", "reproduce", "r.html"],
        cwd=there,
        env={**os.environ, "PYTHONPATH": str(unpacked)},
        capture_output=True,
        text=True,
    )
    rows = [line.split()[1:4] for line in done.stdout.splitlines() if line.startswith("N=8")]
    assert done.returncode == 0 and [row[1:] for row in rows] == [["PASSED"] * 2, ["INCORRECT_NUMERICAL"] * 2], done
