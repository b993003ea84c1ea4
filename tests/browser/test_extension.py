"""Loading JupyterLab takes seconds, so each test goes through the whole of one feature."""

import re
import urllib.error
import urllib.request

import nbformat
import pytest
from support import CUDA_ADD, TRITON_ADD, wait_for

from kernellab.errors import BadInput
from kernellab.lang.cuda import Cuda
from kernellab.notebook.server import copy_tutorials, first_tutorial_under
from kernellab.tools.report.bundle import Bundle

BODIES = [
    CUDA_ADD,
    TRITON_ADD,
    "#include <torch/extension.h>",
    "# include the bias",
    'template <int N> extern "C" __global__ void k() {}',
    "  __device__ float f();",
    'source = """\n__global__ void k() {}\n"""',
    "name = '__global__'",
]
LINES = {"--lang cuda": True, "--lang='cuda_cpp' # x": True, "# --lang cuda": False, "--for cuda": False}
EXPORT_MENU_IS_FILLED = """() => [...[...jupyterapp.shell.widgets("menu")][0].menus[0].items].some(
    item => item.submenu?.id === "jp-mainmenu-file-notebookexport" && item.submenu.items.length > 1
)"""


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


def languages(lab):
    return lab.cells.locator(".cm-content").evaluate_all("editors => editors.map(each => each.dataset.language)")


def colour(editor, word):
    return editor.get_by_text(word, exact=True).first.evaluate("token => getComputedStyle(token).color")


def choose_from_context_menu(lab, cell, label):
    lab.editor(cell).click(button="right")
    lab.page.locator(".lm-Menu-item", has_text=label).click()


def dismiss(lab):
    """Returns what the dialog said."""
    said = lab.page.locator(".jp-Dialog-body").inner_text()
    lab.page.locator(".jp-Dialog button.jp-mod-accept").click()
    lab.page.locator(".jp-Dialog").wait_for(state="detached")
    return said


def test_cuda_is_highlighted_wherever_the_magic_would_build_cuda(lab, expect):
    cells = {f"%%kernel k\n{body}": Cuda().recognises(body) for body in BODIES}
    cells |= {f"%%kernel k {line}\nx": is_cuda for line, is_cuda in LINES.items()}
    cells |= {f"%%kernel k --lang triton\n{CUDA_ADD}": False, f"%%kernels\n{CUDA_ADD}": False, CUDA_ADD: False}
    lab.write("colours.ipynb", *cells, nbformat.v4.new_markdown_cell(f"%%kernel k\n{CUDA_ADD}"))
    lab.open("colours.ipynb", kernel=False)
    expect(lab.cells.locator(".cm-content")).to_have_count(len(cells) + 1)
    assert [language == "cuda" for language in languages(lab)] == [*cells.values(), False]

    editor, keyboard = lab.editor(0), lab.page.keyboard
    for theme in ("Light", "Dark"):
        lab.set_theme(theme)
        assert colour(editor, "__global__") == colour(editor, "void") == colour(editor, "if")
        plain = editor.evaluate("editor => getComputedStyle(editor).color")
        assert len({plain, colour(editor, "__global__"), colour(editor, "threadIdx")}) == 3

    editor.get_by_text("threadIdx").click()
    keyboard.press("ControlOrMeta+/")
    assert "\n    // int i = " in lab.sources[0]
    editor.fill("%%kernel k\nx = 1")
    expect(editor).to_have_attribute("data-language", "python")
    keyboard.press("ControlOrMeta+/")
    assert lab.sources[0] == "%%kernel k\n# x = 1"
    keyboard.type("\n__device__")
    expect(editor).to_have_attribute("data-language", "cuda")

    choose_from_context_menu(lab, 0, "Insert CUDA Starter")
    assert "no running kernel" in dismiss(lab)


def test_starters_and_completion_follow_the_notebooks_problem(lab, expect):
    lab.write("starters.ipynb", "%load_ext kernellab", "%definition rmsnorm", "")
    lab.open("starters.ipynb")
    for cell, advice in enumerate(["Run %load_ext kernellab", "There is no problem yet"]):
        choose_from_context_menu(lab, cell, "Insert Triton Starter")
        assert advice in dismiss(lab)
        lab.command("notebook:run-cell")

    choose_from_context_menu(lab, 2, "Insert CUDA Starter")
    expect(lab.editor(2)).to_have_attribute("data-language", "cuda")
    lab.command("kernellab:insert-cuda-starter")
    lab.command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill("Triton Starter")
    lab.page.locator(".lm-CommandPalette-item", has_text="Insert Triton Starter").click()
    expect(lab.cells).to_have_count(5)
    names = ["rmsnorm_cuda", "rmsnorm_cuda_2", "rmsnorm_triton"]
    assert [source.split("\n")[0] for source in lab.sources[2:]] == [f"%%kernel {name} --for rmsnorm" for name in names]

    lab.editor(4).fill("%bench --rules ")
    lab.page.keyboard.press("Tab")
    offered = lab.page.locator(".jp-Completer-item .jp-Completer-match")
    expect(offered.first).to_be_visible()
    assert offered.all_inner_texts()[:3] == ["strict", "sol", "flashinfer"]  # JupyterLab adds the cell's own words
    assert not lab.errors


def test_tab_on_a_magics_line_offers_no_words_of_the_cell(lab, expect):
    lab.write("tab.ipynb", "%load_ext kernellab", "pass")
    lab.open("tab.ipynb")
    lab.run_all()
    for typed, offered in [
        ("%bench --bu", ["--budget", "--build-timeout"]),
        ("%bench\nnever_run = never_set = never_", ["never_run", "never_set"]),
    ]:
        lab.editor(1).fill(typed)
        lab.page.keyboard.press("Tab")
        expect(lab.page.locator(".jp-Completer-item:visible .jp-Completer-match")).to_have_text(offered)
        lab.page.keyboard.press("Escape")


def test_the_launcher_opens_a_copy_of_the_tutorials_and_keeps_edits(lab, expect):
    folder = lab.server.root / "kernellab-tutorials"
    folder.write_text("in the way")
    lab.start()
    card = lab.page.locator(".jp-LauncherCard", has_text="kernellab Tutorials")
    card.click()
    assert "kernellab-tutorials: cannot be written" in dismiss(lab)

    folder.unlink()
    first = first_tutorial_under(lab.server.root)
    lab.write(first, "'my own work'")
    card.click()
    expect(lab.editor(0)).to_have_text("'my own work'")
    assert lab.path == f"kernellab-tutorials/{first.name}"

    stranger = urllib.request.Request(f"{lab.server.url}/kernellab/tutorials", method="POST")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(stranger)


def test_a_root_that_is_a_copy_of_the_tutorials_gets_no_second_one(tmp_path):
    first = first_tutorial_under(tmp_path)
    copy = first.parent.rename(tmp_path / "renamed")
    assert first_tutorial_under(copy) == copy / first.name and not (copy / "kernellab-tutorials").exists()
    (tmp_path / "kernellab-tutorials").touch()
    with pytest.raises(BadInput, match="Start Jupyter in another folder"):
        first_tutorial_under(tmp_path)


@pytest.mark.parametrize(
    ("name", "is_root"), [("kernellab-tutorials", False), ("kernellab-tutorials", True), ("renamed", True)]
)
def test_deleted_tutorials_are_restored_in_place_and_edits_are_kept(tmp_path, name, is_root):
    first, second, third, *_ = every = copy_tutorials(tmp_path / name)
    second.write_text("edited")
    for deleted in ([third], [first], [path for path in every if path != second]):
        for path in deleted:
            path.unlink()
        assert first_tutorial_under(first.parent if is_root else tmp_path) == first
        assert sorted(first.parent.iterdir()) == every and second.read_text() == "edited"


def test_the_report_button_saves_and_downloads_or_shows_the_servers_error(lab, expect):
    page, address = lab.page, "**/nbconvert/kernellab_report/**"
    asked_for_formats = []
    page.route(re.compile(r"/api/nbconvert(\?|$)"), lambda route: asked_for_formats.append(route))
    lab.write("a folder/50% #1.ipynb", "before")
    lab.open("a folder/50% #1.ipynb", kernel=False)
    lab.editor(0).fill("not_yet_saved")
    with page.expect_download() as download:
        page.locator("[data-jp-item-name='kernellab-report']").click()
    assert download.value.suggested_filename == "50% #1.html"
    assert Bundle.read(download.value.path()).notebook["cells"][0]["source"] == "not_yet_saved"

    page.route(address, lambda route: route.continue_(url=f"{lab.server.url}/nbconvert/html/%3Cb%3Ebroken.ipynb"))
    page.locator("[data-jp-item-name='kernellab-report']").click()
    assert "restart Jupyter" in dismiss(lab)
    (lab.server.root / "<b>broken.ipynb").write_text("{")
    page.locator(".lm-MenuBar-item", has_text="File").click()
    wait_for(lambda: page.title() and asked_for_formats)  # Playwright only hears of requests while it is called
    for request in asked_for_formats:  # as from a busy server: the formats come when the menu is open
        request.continue_()
    page.wait_for_function(EXPORT_MENU_IS_FILLED)
    page.locator(".lm-Menu-item", has_text="Save and Export Notebook As").click()
    page.locator("#jp-mainmenu-file-notebookexport").get_by_text("kernellab report", exact=True).click()
    assert "<b>broken.ipynb" in dismiss(lab)
    expect(page.get_by_text("Making the report")).to_have_count(0)
