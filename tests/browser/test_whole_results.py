"""A result stays whole and true when its run is stopped, its notebook reopened, or its kernel gone."""

import os
import signal

from browser.test_notebook import visible
from playwright.sync_api import expect
from support import ADD, wait_for

START = ["%load_ext kernellab", "%%definition add N=1,2,3" + ADD, "%%kernel good\ndef run(x, y): return x + y"]
WAITING = "Waiting for the notebook's kernel"


def test_stop_twice(lab):
    hangs = "%%kernel hangs\ndef run(x, y):\n    while len(x) == 2: open('hanging', 'w').close()\n    return x + y"
    bench, after = "results = %bench --samples 6 --timeout 1000", "print(len(results.traces), results.passed)"
    lab.write("stopped.ipynb", *START, hangs, bench, after)
    lab.open("stopped.ipynb")
    lab.run_all(wait=False)
    output = lab.output(4)
    expect(visible(output, "3 of 6 done")).to_have_count(1, timeout=90_000)
    wait_for((lab.server.root / "hanging").exists)
    lab.page.get_by_role("button", name="Interrupt the kernel").dblclick(delay=50)

    expect(output.get_by_label("Kernel").locator("option")).to_have_text(["? good", "? hangs"])
    expect(visible(output, "after 3 of 6. Stopped while running hangs on N=2.")).to_have_count(1)
    expect(lab.cells.nth(5).locator(".jp-InputPrompt")).to_have_text("[ ]:")
    assert "✓" not in output.text_content() and "KeyboardInterrupt" not in output.text_content()
    assert not lab.output(5).inner_text()
    lab.editor(5).press("Control+Enter")
    expect(lab.output(5)).to_contain_text("3 False")


def test_six_kernels_keep_every_reason_when_reopened(lab):
    sources = {
        "minus": "x - y",
        "tail": "(x + y) * (torch.arange(len(x)) < 500)",
        "times": "x * y",
        "rolled": "x + y.roll(1)",
        "half": "x + y / 2",
    }
    start = "def run(x, y): return x + y if len(x) < 4096 else"  # with both plots and error maps, there is no room
    kernels = [f"%%kernel {name}\n{start} {source}" for name, source in sources.items()]
    bench = "results = %bench N=64,128,256,512,1024,2048,4096,8192 --samples 50 --seed 0 --device cpu"
    reasons = "print(*(r['message'].partition('\\n')[0] for r in results.records() if not r['passed']), sep='\\n')"
    lab.write("six.ipynb", *START, *kernels, bench, reasons)
    lab.open("six.ipynb")
    lab.run_all()
    expect(lab.output(9)).to_contain_text("of 8,192 elements")
    reasons = lab.save().cells[9].outputs[0].text.splitlines()
    lab.reload(kernel=False)

    output = lab.output(8)
    for name in sources:
        expect(visible(output, f": {name} on N=").first).to_be_visible()
    output.locator("details", has_text="more failures").last.evaluate("section => section.open = true")
    shown = output.inner_text()
    assert len(reasons) == 10 and [reason for reason in reasons if reason not in shown] == []


def test_the_picker_and_the_panel_agree_without_a_kernel(lab):
    bad = "%%kernel bad\ndef run(x, y): raise ValueError('Out of order.')"
    lab.write("dead.ipynb", *START, bad, "%bench --check-only", "import os; os.getpid()")
    lab.open("dead.ipynb")
    lab.run_all()
    output = lab.output(4)
    picker, failure = output.get_by_label("Kernel"), visible(output, "runtime error: bad on")
    expect(picker).to_have_value("✗ bad")
    pid = int(lab.output(5).locator("pre").inner_text())

    os.kill(pid, signal.SIGSTOP)  # busy, in a way that no thread of it can answer
    try:
        picker.select_option("✓ good")
        expect(visible(output, WAITING)).to_have_count(1)
        expect(failure).to_have_count(0)
        expect(output.get_by_label("Workload")).to_be_hidden()
    finally:
        os.kill(pid, signal.SIGCONT)
    expect(visible(output, "✓ good is right")).to_have_count(1)
    expect(visible(output, WAITING)).to_have_count(0)
    output.get_by_role("tab", name="History").click()
    expect(visible(output, "only version of good")).to_have_count(1)
    output.get_by_role("tab", name="Correctness").click()
    picker.select_option("✗ bad")
    expect(failure).to_have_count(1)

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    for moved, away, back in [(picker, "✓ good", "✗ bad"), (output.get_by_label("Workload"), "✗ N=3", "✗ N=1")]:
        moved.select_option(away)
        expect(visible(output, WAITING)).to_have_count(1)
        expect(failure).to_have_count(0)
        moved.select_option(back)
        expect(failure).to_have_count(1)
    output.get_by_role("tab", name="History").click()
    expect(visible(output, WAITING)).to_have_count(1)
    expect(visible(output, "only version of good")).to_have_count(0)


def test_the_pickers_of_a_profile_and_its_table_agree_without_a_kernel(lab):
    profile = "%%hotspots\nfor _ in range(10): x.exp().sin()"
    lab.write("hot.ipynb", "%load_ext kernellab\nimport os, torch\nx = torch.ones(8)", profile, "os.getpid()")
    lab.open("hot.ipynb")
    lab.run_all()
    output = lab.output(1)
    words, reverse, page = (output.get_by_label(name) for name in ("Filter", "Reverse", "Page"))
    table, waiting = output.locator(".kl-live table:visible"), visible(output, WAITING)
    expect(table).to_contain_text("sin")
    pid = int(lab.output(2).locator("pre").inner_text())

    os.kill(pid, signal.SIGSTOP)
    try:
        words.fill("exp f32[8]")
        expect(waiting).to_have_count(1)
        expect(table).to_have_count(0)
        expect(visible(output, "in 20 calls")).to_have_count(0)
        expect(page).to_be_hidden()
    finally:
        os.kill(pid, signal.SIGCONT)
    expect(visible(output, "in 10 calls")).to_have_count(1)
    expect(table).not_to_contain_text("sin")
    words.fill("")
    expect(visible(output, "in 20 calls")).to_have_count(1)

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    for move, away, back in [
        (words.fill, '"sin"', ""),
        (reverse.set_checked, True, False),
        (output.get_by_label("Rows").select_option, "by operator", "as they are"),
        (output.get_by_label("Sort").select_option, "bytes", "as given"),
        (page.select_option, "16 to 20 of 20", "1 to 15 of 20"),
    ]:
        move(away)
        expect(waiting).to_have_count(1)
        expect(table).to_have_count(0)
        move(back)
        expect(table).to_have_count(1)
        expect(waiting).to_have_count(0)


def test_ten_kernels_fit_900_pixels_in_every_tab(lab):
    kernels = [f"%%kernel adds_in_{n}_steps\ndef run(x, y): return x + y{' + 0' * n}" for n in range(9)]
    bench = "%bench --samples 6 --device cpu N=64,4096 --full-size N=100000000"
    lab.write("ten.ipynb", *START, *kernels, bench)
    lab.open("ten.ipynb")
    lab.run_all()
    output = lab.output(12)
    output.evaluate("area => area.style.width = '900px'")
    expect(visible(output, "Ranked on N=100000000, which was only sampled.")).to_have_count(1)
    expect(output.locator(".kl-live table").first.locator("tbody tr")).to_have_count(11)
    overflowing = (
        "area => [...area.querySelectorAll('.kl-live div')].filter(e => e.scrollWidth > e.clientWidth + 1).length"
    )
    for tab, words in {
        "Performance": "on the H100, estimated",
        "CPU times": "Time on the CPU",
        "Why": "share of the time",
    }.items():
        output.get_by_role("tab", name=tab).click()
        expect(visible(output, words).first).to_be_visible()
        assert output.evaluate(overflowing) == 0, tab
    output.get_by_label("Beside").select_option("adds_in_8_steps")
    expect(visible(output, "in 9 launches")).to_have_count(1)
    output.get_by_label("Workload").select_option("✓ N=64")
    expect(visible(output, "Ranked on N=64.")).to_have_count(1)
