import json
import random

import pytest
from views.made_up import HOSTILE, Page, results

import kernellab as kl
from kernellab.run.results import Record
from kernellab.views import show
from kernellab.views.grid import Grid
from kernellab.views.results import fitted_html, history_section

pytest.importorskip("matplotlib")

SWEEPS = {
    "one point": [(4, 4)],
    "linear": [(1, 8), (2, 8), (3, 8)],
    "logarithmic": [(4**power, 8) for power in range(9)],
    "from zero": [(0, 8), (1, 8), (100_000, 8)],
    "all empty": [(0, 8), (0, 9)],
    "two axes": [(1, 2), (3, 4)],
    "crowded": [(rows, 8) for rows in range(1, 40)],
    "scattered": [(rows, rows * 7 % 11 + 1) for rows in range(1, 40)],
}


def widget_of(made, earlier=()):
    pytest.importorskip("ipywidgets")
    from kernellab.views.widget import ResultsWidget

    return ResultsWidget(Grid(made), earlier)


def saved_output(made, monkeypatch):
    pytest.importorskip("IPython")
    outputs = []
    monkeypatch.setattr(show, "shown_results", [])
    monkeypatch.setattr("IPython.display.display", lambda data, metadata, **_: outputs.append((data, metadata)))
    show.display(made)
    ((data, metadata),) = outputs
    return data, metadata


@pytest.mark.parametrize("sweep", SWEEPS)
def test_any_sweep_is_drawn(sweep):
    chance = random.Random(sweep)
    made = results(SWEEPS[sweep], ("a", "b"), failing=0.2, samples=chance.choice([1, 7, 200]), seed=len(sweep))
    page = Page(made._repr_html_())
    titles = [value for name, value in page.attributes if name == "alt"]
    assert {"Time on the CPU", "Throughput on the CPU, GB/s", "Speed-up over the reference"} <= set(titles)
    # All that an untrusted notebook keeps.
    assert not page.tags & {"style", "svg", "script"} and "var(" not in made._repr_html_()


@pytest.mark.parametrize(("workloads", "kernels", "failing"), [(500, 2, 0), (500, 2, 0.5), (8, 12, 0.3)])
def test_a_result_adds_under_150_kb_and_keeps_every_verdict(workloads, kernels, failing, monkeypatch):
    names = [f"kernel{number}" for number in range(kernels)]
    made = results([(rows, 100) for rows in range(1, workloads + 1)], names, failing, message="Wrong. " * 300)
    data, metadata = saved_output(made, monkeypatch)
    stored = {kind: text.splitlines(keepends=True) for kind, text in data.items()}
    assert len(json.dumps({"data": stored, "metadata": metadata}, indent=4, ensure_ascii=False).encode()) < 150_000
    record = Record.unpack(metadata["kernellab"]["record"], "here")
    assert [trace.passed for trace in record.traces] == [trace.passed for trace in made.traces]
    assert all(f"M={rows} N=100" in data["text/html"] for rows in range(1, workloads + 1))


def test_the_widget_opens_on_a_failure_among_many_workloads():
    made = results([(rows, 4) for rows in range(1, 501)], ("good",))
    made.traces[321] = results([(322, 4)], ("good",), failing=1, message="The cause.").traces[0]
    widget = widget_of(made)
    assert (widget._tabs.selected_index, widget._workload.value) == (0, "M=322 N=4")
    assert "The cause." in widget._panels["Correctness"].value and "on 1 of 500" in widget._table.value
    widget._tabs.selected_index = 1
    assert "M=322 N=4" in (page := widget._panels["Performance"].value) and page.count("<tr>") < 40


def test_the_history_has_each_version_once_and_their_difference():
    texts = ["def run(x): return 2 * x", "def run(x): return x + x", "def run(x): return 2 * x"]
    *earlier, latest = (results([(1, 4)], source=text, seed=seed) for seed, text in enumerate(texts))
    widget = widget_of(latest, earlier)
    widget._tabs.selected_index = 2
    assert [label for label, _ in widget._old.options] == ["v1", "v2"]
    changes = " ".join(Page(widget._diff.value).text.split())
    assert "From v2 to v1 - def run(x): return x + x + def run(x): return 2 * x" in changes


def test_names_messages_and_source_stay_text_in_every_tab():
    versions = [f"def run(x): return {HOSTILE * count!r}" for count in (1, 2)]
    earlier, made = (results([(1, 4), (2, 4)], [HOSTILE], 0.5, source=text, message=HOSTILE) for text in versions)
    widget = widget_of(made, [earlier])
    for tab in (1, 2, 0):
        widget._tabs.selected_index = tab
    tabs = [tab.value for tab in list(widget._panels.values())[:3]]
    for html in (made._repr_html_(), widget._diff.value, widget._table.value, *tabs):
        page = Page(html)
        assert "onerror" not in dict(page.attributes) and "<img src=x onerror=alert(1)>" in page.text


def test_results_save_load_and_flatten(tmp_path):
    made = results([(1, 4), (2, 4)], ("a", "b"), failing=0.4, seed=3)
    made.save(tmp_path / "traces.jsonl")
    loaded = kl.Results.load(tmp_path / "traces.jsonl")
    assert loaded.records() == made.records() and "Time on the CPU" in loaded._repr_html_()
    assert [(each["kernel"], each["M"]) for each in made.records()] == [("a", 1), ("b", 1), ("a", 2), ("b", 2)]
    assert {each["speedup"] for each in made.records()} == {2, None}
    assert json.loads(json.dumps(made.records())) == made.records()


@pytest.mark.parametrize(("workloads", "kernels", "length"), [(8, 6, 300), (8, 12, 1000), (150, 3, 1000)])
def test_every_failure_keeps_its_message_and_pictures_go_first(workloads, kernels, length, monkeypatch):
    made = results([(rows, 100) for rows in range(1, workloads + 1)], [f"k{n}" for n in range(kernels)], failing=0.6)
    messages = []
    for at, trace in enumerate(made.traces):
        if not trace.passed:
            messages.append(f"Reason {at}.\n{'More. ' * (length // 6)}The end of {at}.")
            evaluation = trace.evaluation.model_copy(update={"message": messages[-1], "log": messages[-1]})
            made.traces[at] = trace.model_copy(update={"evaluation": evaluation})
    data, metadata = saved_output(made, monkeypatch)
    page = Page(data["text/html"])
    assert len(json.dumps([data, metadata], ensure_ascii=False).encode()) < 150_000
    assert all(text.partition("\n")[0] in page.text and text[-16:] in page.text for text in messages)
    assert "img" not in page.tags or "more characters]" not in page.text


def test_history_is_the_last_section_and_can_be_made_alone():
    earlier, latest = (results([(1, 4)], source=f"def run(x): return {n} * x", seed=n) for n in (1, 2))
    section = history_section(Grid(latest), [earlier])
    page = fitted_html(Grid(latest), [earlier], 10**6)
    assert page[page.rindex("<details") : page.rindex("</details>")] + "</details>" == section
    assert "<b>History</b>" in section and "From v1 to v2" in section
    assert history_section(Grid(latest), []) == ""


def test_only_a_kernel_that_finished_has_a_tick():
    earlier = results([(1, 4), (2, 4)], ("done", "cut"), source="def run(x): return x + x")
    made = results([(1, 4), (2, 4)], ("done", "cut"), seed=1)
    for run in (earlier, made):
        run.planned, run.interrupted = 4, bool(run.traces.pop())
    widget = widget_of(made, [earlier])
    assert [label for label, _ in widget._kernel.options] == ["✓ done", "? cut"]
    widget._kernel.value = "cut"
    for tab in (0, 2):
        widget._tabs.selected_index = tab
        page = list(widget._panels.values())[tab].value
        assert "cut" in page and "✓" not in page
    assert widget._workload.label == "? M=1 N=4" and widget._table.value.count("✓") == 1
