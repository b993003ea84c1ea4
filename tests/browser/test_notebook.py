"""A notebook's life in JupyterLab: run, looked into, reported, saved, and opened again."""

import json

from nbformat.v4 import new_markdown_cell
from playwright.sync_api import expect
from support import ADD

BENCH = 7
CELLS = [
    new_markdown_cell("# Adding\n$z = \\frac{x + y}{1}$ ![far](https://example.invalid/a.png)"),
    "%load_ext kernellab",
    "%%definition add N=64,256" + ADD,
    "%%kernel fast\ndef run(x, y): return x - y",
    "%bench --samples 8",
    "%%kernel fast\ndef run(x, y): return x + y",
    "%%kernel tail\nimport time\ndef run(x, y):\n    time.sleep(0.02)\n"
    "    return x + y * (torch.ones_like(x).cumsum(0) <= 200)",
    "%bench fast tail --samples 8 --device cpu --seed 0",  # on some seeds, a dropped y is within tolerance
    "%report live.html",
]


def visible(place, text):
    return place.get_by_text(text).locator("visible=true")


def test_a_result_from_its_first_run_to_its_report(lab):
    lab.write("adding.ipynb", *CELLS)
    lab.open("adding.ipynb")
    lab.run_all(wait=False)
    output = lab.output(BENCH)
    expect(visible(output, "of 4 done")).to_have_count(1, timeout=90_000)
    expect(lab.output(BENCH + 1)).to_contain_text("Wrote live.html", timeout=90_000)
    work_the_widget(output)

    saved = lab.save()
    assert len(json.dumps(saved.cells[BENCH].outputs)) < 150_000
    with lab.page.expect_download() as download:
        lab.command("notebook:export-to-format", format="kernellab_report")
    download.value.save_as(lab.server.root / "exported.html")
    for report in ("live.html", "exported.html"):
        read_offline(lab, lab.server.root / report)

    lab.reload(kernel=False)
    see_it_once_and_whole(lab, is_trusted=True)
    lab.page.goto("about:blank")
    lab.write("untrusted.ipynb", *saved.cells)
    lab.open("untrusted.ipynb", kernel=False)
    see_it_once_and_whole(lab, is_trusted=False)


def work_the_widget(output):
    kernel, workload = output.get_by_label("Kernel"), output.get_by_label("Workload")
    expect(kernel).to_have_value("✗ tail")
    expect(workload).to_have_value("✗ N=256")
    expect(visible(output, "tail failed")).to_have_count(1)
    expect(visible(output, "56 of 256 elements")).to_have_count(1)
    expect(output.get_by_role("img", name="Where out is wrong")).to_be_visible()
    workload.select_option("✓ N=64")
    expect(visible(output, "tail is right")).to_have_count(1)
    kernel.select_option("✓ fast")
    output.get_by_role("tab", name="Performance").click()
    expect(output.get_by_role("img", name="Speed-up over the reference")).to_be_visible()
    output.get_by_role("tab", name="CPU times").click()
    expect(output.get_by_role("img", name="fast:")).to_be_visible()
    output.get_by_role("tab", name="History").click()
    expect(visible(output, "From v1 to v2")).to_have_count(1)
    expect(visible(output, "return x - y")).to_have_count(1)
    output.get_by_label("From").select_option("v2")
    expect(visible(output, "the same source")).to_have_count(1)


def see_it_once_and_whole(lab, is_trusted):
    output = lab.output(BENCH)
    expect(visible(output, "tail failed")).to_have_count(1)
    expect(output.locator("style")).to_have_count(int(is_trusted))
    expect(visible(output, "56 of 256 elements")).to_have_count(1)
    output.locator("summary", has_text="Performance").click()
    for picture in ("Where out is wrong", "Speed-up over the reference"):
        expect(output.get_by_role("img", name=picture)).to_be_visible()
    shown = output.inner_text()
    assert "History" in shown and not any(words in shown for words in ("model not found", "Loading widget"))


def read_offline(lab, report):
    page, requests = lab.context.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: requests.append(message.text))  # what the security policy had to stop
    page.goto(report.as_uri(), wait_until="networkidle")
    assert requests == [report.as_uri()] and page.title() == "Adding"
    expect(page.locator(".summary")).to_contain_text("tail failed")
    above, below = (page.locator("mfrac > *").nth(at).bounding_box() for at in (0, 1))
    assert above["y"] < below["y"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)") and page.locator("img").count() > 3
    folded = page.get_by_text("From v1 to v2")
    assert not folded.evaluate("element => element.checkVisibility()")
    page.emulate_media(media="print")
    assert folded.evaluate("element => element.checkVisibility()")
    page.close()


def test_a_report_has_nothing_from_a_console_or_from_a_cell_deleted_before_a_reload(lab):
    lab.write("private.ipynb", "%load_ext kernellab", "GONE = 'SECRET_deleted'", "print('stays')", "")
    lab.open("private.ipynb")
    lab.run_all()
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.model.sharedModel.deleteCell(1)")
    lab.save()
    lab.reload()
    kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
    lab.page.evaluate(f"""{kernel}.clone().requestExecute({{code: "print('SECRET_console')"}}).done.then(() => null)""")
    lab.editor(2).click()
    lab.page.keyboard.type("%report\n# typed, and never saved by hand")
    lab.command("notebook:run-cell")
    expect(lab.output(2)).to_have_text("Wrote private.html")
    report = (lab.server.root / "private.html").read_text()
    assert "stays" in report and "never saved by hand" in report and "SECRET" not in report
