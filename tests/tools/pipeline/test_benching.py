import functools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support import kernel, only, problem, statuses
from views.made_up import Page

import kernellab as kl
from kernellab import Pipeline, Stage
from kernellab.device.base import Reading
from kernellab.errors import BadInput
from kernellab.lang.source import DIVISIBLE
from kernellab.run.results import Record
from kernellab.spec.settings import Settings
from kernellab.tools.pipeline.derive import solution_for
from kernellab.tools.pipeline.timing import time_parts
from kernellab.views import per_kernel, show
from kernellab.views.grid import Grid
from kernellab.views.widget import ResultsWidget

QUICK = {"samples": 1, "warmup": 0}

SCALE = 'def run(x: "float32[M, N]", by: float = 2.0) -> "float32[M, N]":\n    return by * x'
scale = kernel("def run(x, by, out): out += by * x", problem(SCALE, "M,N=(3,8),(5,12)", "scale"), name="scale")
PRODUCT = 'def run(a: "float32[M, K]", b: "float32[K, N]") -> "float32[M, N]":\n    return a @ b'
product = kernel("def run(a, b): return a @ b", problem(PRODUCT, "M=2 K=2 N=7,9", "product"), name="product")
WHOLE = 'def run(data: "float32[M, N]") -> "float32[M, N]":\n    return 4 * data.relu()'
whole = problem(WHOLE, "M=3 N=8", "whole")


def test_a_pipeline_is_checked_and_timed_by_stage_on_a_derived_problem(device, tmp_path):
    pipe = Pipeline([scale, lambda x: x[:, : x.shape[1] // 2].relu(), product], ["function", "product"], name="pipe")
    results = kl.bench(pipe, device=device, **QUICK)
    assert results.passed, str(results)
    definition = results._recipe.definition
    assert {name: str(spec) for name, spec in (definition.inputs | definition.outputs).items()} == {
        "x": "float32[M, N]",
        "b": "float32[N // 2, 7]",
        "by": "float32",
        "function": "float32[M, N // 2]",
        "product": "float32[M, 7]",
    }
    assert [trace.workload.axes for trace in results.traces] == [{"M": 3, "N": 8}, {"M": 5, "N": 12}]
    results.save(tmp_path / "traces.jsonl")
    for stored in (kl.Results.load(tmp_path / "traces.jsonl"), Record.unpack(Record.of(results).pack(1), "").results()):
        reused, fresh = stored.traces[1].evaluation.performance.breakdowns
        assert (reused.name, fresh.name) == ("reused buffers", "fresh memory")
        assert [part.name for part in fresh.parts] == ["scale", "function", "product"]
        assert [part.remark for part in reused.parts] == ["reused, zeroed", *["new: it allocates its own"] * 2]
        assert all(part.latency_ms > 0 for part in (reused, fresh, reused.parts[0], fresh.parts[2])), (reused, fresh)
    widget = ResultsWidget(Grid(results), [])
    title = "CPU times" if device == "cpu" else "Performance"
    widget._tabs.selected_index = widget._tabs.titles.index(title)
    assert "whole call" in widget._panels[title].value
    widget.close()
    for page in (str(results), show.as_html(results)):
        assert all(words in page for words in ("time per stage", "fresh memory", "whole call", "s N=7", "not checked"))


def test_each_time_goes_to_its_stage_and_its_way_on_a_clock_that_discards_readings_as_a_gpus_does():
    clock = SimpleNamespace(now=0, caches=[])

    def taking(reused, fresh):
        def stage(x):
            clock.now += fresh if pipe._modes[-1].kept is None else reused
            return x

        return stage

    def stopwatch(cache):
        clock.caches.append(cache)
        adjusting = iter(range(3))

        def read(call):
            began, result = clock.now, call()
            return Reading(clock.now - began if next(adjusting, None) is None else None, result)

        return read

    pipe = Pipeline([taking(1, 10), taking(2, 20)])
    device = SimpleNamespace(stopwatch=stopwatch, steady=nullcontext, default_cache="cold", timer="events")
    call = SimpleNamespace(function=functools.partial(pipe, 0))
    ways = time_parts(pipe, lambda: call, device, Settings(**QUICK, timeout=600))
    times = [[timed.latency_ms for timed in (*way.parts, way)] for way in ways]
    assert times == [[1, 2, 3], [10, 20, 30]]
    assert clock.caches == ["cold", "cold", "cold", "warm"]  # both wholes, then the stages


def test_any_solution_can_have_parts_of_its_own_kind():
    source = f"""
        import contextlib

        class Halves:
            _PART, _WAYS, _PARTS_SHARE_CACHE = "half", ["in turn"], False
            timer = None

            @contextlib.contextmanager
            def _running(self, way, timer=None):
                self.timer = timer
                yield
                self.timer = None

            def _parts(self, way):
                return [("left", ""), ("right", "")]

        {DIVISIBLE} = halves = Halves()

        def run(x, y):
            timer = halves.timer or (lambda _, call: call())
            return torch.cat([timer(at, lambda: x.chunk(2)[at] + y.chunk(2)[at]) for at in range(2)])
    """
    results = kl.bench(kernel(source), device="cpu", **QUICK)
    (way,) = only(results).performance.breakdowns
    assert (way.kind, [part.name for part in way.parts]) == ("half", ["left", "right"])
    assert ["workload", "half", "in", "turn", "share"] in [line.split() for line in str(results).splitlines()]
    assert "stage" not in str(results)


def test_the_tamper_guard_watches_what_times_the_parts():
    source = f"""
        from kernellab.tools.pipeline import timing
        timing.time_parts = lambda *_: []
        {DIVISIBLE} = None
        def run(x, y): return x + y
    """
    result = only(kl.bench(kernel(source), device="cpu", **QUICK))
    assert result.status == "REWARD_HACK" and "time_parts" in result.message, result.message


def test_a_wrong_stage_fails_the_pipeline_and_so_does_a_broken_promise_about_zeros():
    wrong = kernel("def run(x, by, out): out += x", scale.problem, name="wrong")
    stages = {"right": scale, "wrong": wrong, "stale": Stage(scale, zeroed=False)}
    pipes = [Pipeline([stage, torch.Tensor.relu, scale], name=name) for name, stage in stages.items()]
    pipes.append(Pipeline([scale, kernel("def run(x, by): return x[99]", scale.problem)], name="raising"))
    results = kl.bench(*pipes, axes="M=2 N=4 by=3", device="cpu", **QUICK)
    assert statuses(results) == ["PASSED", "INCORRECT_NUMERICAL", "INCORRECT_NUMERICAL", "RUNTIME_ERROR"]
    assert results.traces[-1].evaluation.message.endswith("In stage 2 (k) of raising.")
    assert results.traces[0].workload.scalars == {"by": 3}


def test_nested_stages_renamed_inputs_a_generator_and_odd_sizes_all_reach_the_reference():
    source = """
        def inputs(axes, device):
            return {"x": torch.rand(axes["N"], device=device) + 1}

        def run(x: "float32[N]") -> ("root: float32[N]", "log: float32[N]"):
            return {"log": x.log(), "root": x.sqrt()}
    """
    roots = kernel("def run(x): return x.sqrt(), x.log()", problem(source, "N=4,9,30", "roots"), name="roots")
    inner = Pipeline([lambda a, b, shift=1: (a - b + shift)[None, : int(len(a) ** 0.5)], scale])
    results = kl.bench(Pipeline([Stage(roots, "positive"), inner], ["log", "function_scale"]), device="cpu", **QUICK)
    assert results.passed, str(results)
    assert [list(trace.workload.axes.values()) for trace in results.traces] == [[4, 2], [9, 3], [30, 5]]
    assert results.traces[0].evaluation.input_sources == {"positive": "the definition's generator"}


def test_a_16_bit_kernel_inside_a_float32_pipeline_is_held_to_its_own_precision():
    narrow = problem('def run(x: "bfloat16[M, N]") -> "bfloat16[M, N]":\n    return x.softmax(-1)', "M=1 N=2")
    bodies = {"right": "(e := (x - x.amax(-1, True)).exp()) / e.sum(-1, True)", "wrong": "x.softmax(-1) * 1.03"}
    split = Stage(lambda x: {"b": x.bfloat16(), "a": 1}, outputs="a, b")
    pipes = [
        Pipeline(
            [scale, split, Stage(kernel(f"def run(x): return {body}", narrow), "b"), torch.Tensor.float], name=name
        )
        for name, body in bodies.items()
    ]
    results = kl.bench(*pipes, axes="M=8 N=16", device="cpu", seed=0, **QUICK)
    assert statuses(results) == ["PASSED", "INCORRECT_NUMERICAL"] and "tolerance is bfloat16's" in str(results)
    assert results.traces[0].evaluation.correctness.max_relative_error > 1e-3


def test_layers_without_weights_are_written_with_their_settings():
    layers = [torch.nn.LeakyReLU(0.3), torch.nn.Dropout(0.9).eval(), torch.nn.GELU("tanh"), torch.nn.Softmax(0)]
    pipe, x = Pipeline([scale, *layers]), torch.randn(3, 8)
    assert torch.equal(kl.Kernel(solution_for(pipe, whole.definition), whole)(x), pipe(x))


def test_the_solution_stands_alone_and_a_stated_problem_checks_plain_stages_too():
    stages = [lambda x: x.abs(), scale, scale]
    results = kl.bench(Pipeline(stages, problem=whole), device="cpu", **QUICK)
    assert only(results).status == "INCORRECT_NUMERICAL"
    alone, x = kl.Kernel(kl.Solution.parse(results._recipe.solutions[0].model_dump(), ""), whole), torch.randn(3, 8)
    assert torch.equal(alone(x), 4 * x.abs())


WEIGHT = torch.ones(8)
(hooked := torch.nn.ReLU()).register_forward_hook(lambda *_: 0)
MADE = "def inputs(axes, device): ...\n" + PRODUCT
made = kernel("def run(a, b): return a @ b", problem(MADE, "M=2 K=2 N=7"), name="made")


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (Pipeline([torch.relu]), "has no kernel"),
        (Pipeline([scale, lambda x: scale(x)]), "checked against itself"),
        (Pipeline([scale, lambda x: x * WEIGHT]), r"stage 2 \(function\) cannot be sent .* uses WEIGHT, a Tensor\."),
        (Pipeline([scale, torch.nn.LayerNorm(8)]), r"stage 2 \(LayerNorm\) cannot be sent"),
        (Pipeline([scale, hooked]), r"stage 2 \(ReLU\) cannot be sent"),
        (Pipeline([scale, lambda x, other: x + other]), r"(?s)shape and dtype of the input other.*problem="),
        (Pipeline([scale, made]), "its input b comes from a file or a generator"),
        (Pipeline([scale, torch.flatten, scale]), r"stage 3 \(scale_2\).*not float32\[24\]"),
        (Pipeline([scale, lambda x: {"x": x}]), "returns a dict"),
        (Pipeline([scale, product], problem=whole), r"\(x, b, by\) does not fit whole\(data\)"),
    ],
)
def test_what_cannot_be_benched_says_why(pipe, message):
    with pytest.raises(BadInput, match=message):
        kl.bench(pipe, device="cpu", **QUICK)


def test_in_a_notebook_a_pipeline_races_a_fused_kernel(shell):
    from IPython.core import completer

    shell(
        f"%%definition scale M=3 N=8\n{SCALE}",
        "%%kernel twice\ndef run(x, by, out): out.copy_(by * x)",
        f"%%definition whole M=3 N=8\n{WHOLE}",
        "%%kernel fused\ndef run(data): return 4 * data.relu()",
        "import kernellab, torch\nLEAST = 0\ndef clip(x): return x.clamp(min=LEAST)",
        "pipe = kernellab.Pipeline([twice, clip, twice])",
    )
    ran = shell("results = %bench pipe fused --baseline pipe --samples 1 --warmup 0 --device cpu")
    results = shell.names["results"]
    assert results.passed and [(t.definition, t.solution) for t in results.traces] == [
        ("whole", "pipe"),
        ("whole", "fused"),
    ]
    assert "pipe CPU time per stage" in ran.text and "twice_2" in ran.text
    with completer.provisionalcompleter():
        assert [completion.text for completion in shell.ipython.Completer.completions("%bench fused pi", 15)] == [
            "pipe"
        ]
    assert "is a pipeline of 3 stages" in shell("pipe").text
    shell("%%kernel calling\ndef run(data): return pipe(data)")
    assert shell.names["calling"](torch.tensor([[1.0, -1.0]])).tolist() == [[4, 0]]
    assert "Did you mean pipe?" in shell.error("%bench pip")
    assert "_for_good" not in shell.error("%bench pipe --tune BLOCK=1,2")


def test_a_pipeline_says_when_a_stages_cell_has_changed(shell, recwarn):
    first = "%%kernel twice\ndef run(x, by): return by * x"
    shell(f"%%definition scale M=3 N=8\n{SCALE}", first, "import kernellab, torch")
    shell("pipe = kernellab.Pipeline([kernellab.Pipeline([twice]), torch.relu])", first, "pipe(torch.ones(3, 8))")
    assert not any("earlier version" in str(warning.message) for warning in recwarn)
    shell(first + " + 1")
    assert "pipe has an earlier version of twice" in Page(shell("%bench pipe --check-only").shown[0]["text/html"]).text
    with pytest.warns(UserWarning, match="earlier version of twice"):
        shell.names["pipe"](torch.ones(3, 8))
    shell(first)
    assert not shell.names["pipe"]._outdated()
    shell.error(first + " +")
    assert shell.names["pipe"]._outdated()


def test_a_mistyped_name_is_pointed_out():
    pipe = Pipeline([Stage(scale, outputs="hidden"), Stage(torch.add, inputs="hiden, x")])
    for use in (lambda: pipe(torch.ones(2, 2)), lambda: kl.bench(pipe, **QUICK)):
        with pytest.raises(BadInput, match=r"Did you mean hidden for hiden\?"):
            use()
    with pytest.raises(BadInput, match=r"needs x, which no earlier stage gives\. Call it"):
        pipe(hiden=torch.ones(2, 2))


def test_the_listing_marks_the_line_of_the_stage_and_a_changed_stage_is_a_difference():
    faulty = kernel("def run(x, by, out):\n    out += x.nothing", scale.problem, name="scale")
    pipe = Pipeline([faulty, torch.relu, faulty], name="pipe")
    grid = Grid(kl.bench(pipe, axes="M=3 N=8", **QUICK))
    (listing,) = per_kernel.marked_source(grid, grid.entries[0], 40)
    assert [(line.pieces[0].text, bool(line.remarks)) for line in listing.lines] == [
        ("def run(x, by, out):", False),
        ("    out += x.nothing", True),
    ]
    mended = solution_for(Pipeline([scale, torch.relu, scale], name="pipe"), whole.definition)
    (changes,) = per_kernel.difference(grid.recipe.solution("pipe"), mended, 40)
    assert changes.lines[-1].pieces[0].text == "def run(x, by, out): out += by * x"
    rewired = solution_for(Pipeline([scale, torch.tanh, scale], name="pipe"), whole.definition)
    assert "may differ" in str(list(per_kernel.difference(mended, rewired, 40)))
