import inspect
import math

import pytest

import kernellab as kl
from kernellab.errors import BadInput
from kernellab.spec.settings import Settings
from kernellab.views.options import LineParser, add_bench_options, bench_settings


def test_each_setting_is_a_keyword_and_an_option():
    add_bench_options(parser := LineParser("%bench"), "NAME")
    line = "--device cpu --timeout 2 --build-timeout 3 --seed 4 --all --rules sol --check-only --budget 0.5 --counters "
    given = bench_settings(parser.read(line + "--samples 6 --warmup 0 --cache cold --ranks processes --target H100")[0])
    assert given.keys() == Settings.model_fields.keys() and dict(Settings.of(given)) == given
    assert (given["build_timeout"], given["warmup"], given["target"]) == (3.0, 0, "h100")
    for function in (kl.bench, kl.bench_dataset):
        assert inspect.signature(function).parameters["timeout"].default == 60
        assert all(f"\n{name}: " in function.__doc__ for name in given)


def test_no_limit_is_stored_as_null_and_read_back():
    stored = Settings.of({"timeout": math.inf}).model_dump(mode="json")
    assert stored["timeout"] is None and Settings.parse(stored, "a record").timeout == math.inf


def test_a_mistyped_setting_is_named():
    with pytest.raises(BadInput, match=r"no setting sample\. Did you mean samples"):
        kl.bench(sample=3)
