"""The guide's examples run and show what it says they do, and the manual's links lead somewhere."""

import os
import re
import shlex
from pathlib import Path

import pytest
from clusters import CORES, LocalDask
from support import ROOT, needs_triton

from kernellab import cli
from kernellab.cli import main

GUIDE = sorted((ROOT / "docs" / "guide").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SCHEDULER = "tcp://127.0.0.1:8786"


def examples(page):
    """Each block of code with its language, and the lines of output that a `text` block after it quotes."""
    found = []
    for language, code in FENCED.findall(page.read_text()):
        if language == "text":
            found[-1][2].extend(code.splitlines())
        else:
            found.append((language, code, []))
    return found


def hurried(code):
    """No example rests on how precise a time is."""
    code = re.sub(r"(?m)^((?:\w+ = )?%bench .*|kernellab bench .*)", r"\1 --budget 0.01", code)
    return re.sub(r"kl\.bench\((.*?)\)(?=$|\n|\.require)", r"kl.bench(\1, budget=0.01)", code)


def run_cell(shell, code, quoted):
    ran = shell(hurried(code))
    shown = ran.printed + ran.text
    for line in quoted:
        assert line in shown, f"{code}\ndoes not show {line!r}:\n{shown}"
    if not any("✗" in line for line in quoted):
        assert not re.search(r"✗|UsageError|could not be checked", shown), f"{code}\nfails unannounced:\n{shown}"


@needs_triton
def test_the_readmes_example_passes(shell):
    *setup, bench = [code for language, code, _ in examples(ROOT / "README.md") if language == "python"]
    shell(*setup)
    run_cell(shell, bench, ["✓ fused is right on 3 of 3 workloads"])


@needs_triton
def test_the_guide_runs_in_order_and_shows_what_it_quotes(shell, tmp_path_factory):
    pytest.importorskip("distributed")
    for page in GUIDE:
        for language, code, quoted in examples(page):
            if language == "sh":
                for command in re.findall(r"(?m)^kernellab (.*)", hurried(code)):
                    assert main(shlex.split(command)) == 0, command
            elif language == "yaml":
                for command in re.findall(r"run: kernellab (.*)", code):
                    assert cli._parser().parse_args(shlex.split(command)).command in ("bench", "compare")
            elif SCHEDULER in code:  # this cluster takes the place of the one that the reader starts
                with LocalDask(tmp_path_factory.mktemp("cluster")) as cluster:
                    cluster.have(server=CORES[0])
                    run_cell(shell, code.replace(SCHEDULER, cluster.address), quoted)
            else:
                run_cell(shell, code, quoted)
    assert {"notebook.html", "fused.html", "softmax.jsonl", "leaderboard.html"} <= set(os.listdir())


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link and image."""
    text = re.sub(r"`[^`]*`", "code", prose(page))
    for target in re.findall(r"\]\(([^)]+)\)", text) + re.findall(r'src="([^"]+)"', text):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (Path(os.path.normpath(page.parent / path)) if path else page), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


@pytest.mark.parametrize(("index", "folder"), [("README.md", "guide"), ("docs/reference/README.md", "reference")])
def test_every_page_is_in_its_index(index, folder):
    listed = {file for file, _ in links(ROOT / index)} | {ROOT / index}
    assert set((ROOT / "docs" / folder).glob("*.md")) <= listed
