import math
import random

import pytest
import torch
from safetensors.torch import save_file
from support import definition_data

import kernellab as kl
from kernellab.errors import BadInput
from kernellab.spec.base import BITS
from kernellab.tensors import pack_fp4, torch_dtype, unpack_fp4

EMPTY = kl.Workload(axes={"N": 64})


def one_input(name="x", shape=("N", "N"), dtype="float32", description=None, **changes):
    inputs = {name: {"shape": shape and list(shape), "dtype": dtype, "description": description}}
    return kl.Definition.parse(definition_data(inputs=inputs, **changes), "test")


def sourced(**source):
    return kl.Workload.parse({"axes": {"N": 4}, "inputs": {"x": source}}, "test")


@pytest.mark.parametrize("dtype", BITS)
def test_every_dtype(dtype, device):
    definition = one_input(dtype=dtype, outputs={"out": {"shape": ["N"], "dtype": dtype}})
    (x,) = kl.gen_inputs(definition, EMPTY, device)
    assert (x.dtype, str(x.device), x.shape) == (torch_dtype(dtype), device, (64, 32 if BITS[dtype] == 4 else 64))
    values = (unpack_fp4(x) if BITS[dtype] == 4 else x).double()
    limit = {"bool": 1, "int8": 128, "uint8": 255}.get(dtype, 1024 if "int" in dtype else 2 if BITS[dtype] == 8 else 6)
    assert limit * 0.4 < values.abs().max() <= limit
    assert "float" not in dtype or abs(values.std() - 1) < 0.1
    (out,) = kl.allocate_outputs(definition, {"N": 64}, device)
    assert (out.dtype, out.shape, bool(out.view(torch.uint8).any())) == (x.dtype, (64,), False)


@pytest.mark.parametrize(
    ("dtype", "kind"), [("bfloat16", float), ("int32", int), ("bool", bool), ("float4_e2m1", float)]
)
def test_scalars_are_pythons(dtype, kind):
    definition = one_input(shape=None, dtype=dtype)
    assert type(kl.gen_inputs(definition, EMPTY, "cpu")[0]) is kind
    assert type(kl.gen_inputs(definition, sourced(type="scalar", value=1), "cpu")[0]) is kind


def test_fp4_rounds_to_nearest_and_packs_the_first_value_low():
    packed = pack_fp4(torch.tensor([0.4, -6.5, 2.6, 1.2]))
    assert packed.view(torch.uint8).tolist() == [0xF1, 0x25]
    assert unpack_fp4(packed).tolist() == [0.5, -6, 3, 1]


def test_a_seed_gives_the_same_inputs_and_each_input_its_own(device):
    definition = kl.Definition.parse(definition_data(), "test")
    first, again, other = (kl.gen_inputs(definition, EMPTY, device, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first[0], again[0]) and not torch.equal(first[0], other[0]) and not torch.equal(*first)


def test_a_generator_is_seeded_without_disturbing_the_callers_randomness(device):
    def generator(axes, place):
        assert axes == {"N": 4} and place == torch.device(device)
        return {"x": torch.rand(4, 4, device=place) + random.random()}

    def draw(seed):
        return kl.gen_inputs(one_input(), sourced(type="custom"), device, custom_inputs_fn=generator, seed=seed)[0]

    before = random.getstate(), torch.get_rng_state()
    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ({}, "no value for x"),
        ({"x": torch.ones(3)}, r"made as float32\[3\]"),
        ({"X": 1}, "no input"),
        ([1], "must return a dict"),
    ],
)
def test_a_generator_is_held_to_the_definition(made, message):
    with pytest.raises(BadInput, match=message):
        kl.gen_inputs(one_input(), sourced(type="custom"), "cpu", custom_inputs_fn=lambda *_: made)


def causal(x):
    return torch.equal(x, torch.full_like(x, torch.finfo(x.dtype).min).triu(1))


def within(low, high):
    return lambda x: low <= x.min() < low + 0.2 * (high - low) and high - 0.2 * (high - low) < x.max() <= high


def rows_sum_to_one(x):
    return torch.allclose(x.sum(-1), torch.ones(64))


@pytest.mark.parametrize(
    ("name", "options", "holds"),
    [
        ("input_layernorm_weight", {}, lambda x: (x == 1).all()),
        ("norm1_bias", {}, lambda x: (x == 0).all()),
        ("q_proj", {}, lambda x: abs(x.std() * math.sqrt(64) - 1) < 0.1),
        ("causal_mask", {"dtype": "bfloat16"}, causal),
        ("m", {"description": "A Causal attention mask"}, causal),
        ("attention_mask", {"shape": ("N",)}, lambda x: x.unique().tolist() == [0, 1]),
        ("keep_mask", {"description": "binary"}, lambda x: x.unique().tolist() == [0, 1]),
        ("rope_cos", {}, within(-1, 1)),
        ("sin_cached", {}, within(-1, 1)),
        ("q_rstd", {}, lambda x: x.min() >= 0.1),
        ("A", {}, within(-1, 0)),
        ("A_log", {}, within(-5, -1)),
        ("g", {}, within(-5, 0)),
        ("A_cumsum", {}, lambda x: (x.diff() <= 0).all()),
        ("routing_weights", {}, rows_sum_to_one),
        ("probs", {"op_type": "sampling"}, rows_sum_to_one),
    ],
)
def test_rules_by_name_apply_only_to_published_problems(name, options, holds):
    assert holds(kl.gen_inputs(one_input(name, input_rules="sol-execbench", **options), EMPTY, "cpu")[0])
    assert not holds(kl.gen_inputs(one_input(name, **options), EMPTY, "cpu")[0])


@pytest.mark.parametrize("path", ["blob/x.safetensors", "./blob/x.safetensors", "data/trace/blob/x.safetensors"])
def test_a_blob_path_loses_leading_folders_until_it_is_found(tmp_path, path):
    (tmp_path / "blob").mkdir()
    save_file({"k": torch.ones(4, 4)}, tmp_path / "blob/x.safetensors")
    save_file({"k": torch.zeros(4, 4)}, tmp_path / "x.safetensors")
    workload = sourced(type="safetensors", path=path, tensor_key="k")
    assert kl.load_safetensors(one_input(), workload, [tmp_path / "none", tmp_path])["x"].sum() == 16


def test_packed_blobs(tmp_path):
    save_file({"k": pack_fp4(torch.ones(4, 4))}, tmp_path / "x")
    workload = sourced(type="safetensors", path="x", tensor_key="k")
    assert unpack_fp4(kl.load_safetensors(one_input(dtype="float4_e2m1"), workload, [tmp_path])["x"]).sum() == 16


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"junk", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ({"key": torch.ones(4, 4)}, "no tensor 'k'.*Known: key"),
        ({"k": torch.ones(4, 5)}, r"is float32\[4, 5\], but"),
        ({"k": torch.ones(4, 4).half()}, r"is float16\[4, 4\], but"),
    ],
)
def test_bad_blobs(tmp_path, content, message):
    if isinstance(content, bytes):
        (tmp_path / "x").write_bytes(content)
    elif content:
        save_file(content, tmp_path / "x")
    with pytest.raises(BadInput, match=message):
        kl.load_safetensors(one_input(), sourced(type="safetensors", path="x", tensor_key="k"), [tmp_path])


def normalized(out, *names):
    result = kl.normalize_outputs(
        out, device="cpu", output_names=names, output_dtypes=dict.fromkeys(names, torch.float16)
    )
    return {name: (tensor.dtype, tensor.tolist()) for name, tensor in result.items()}


def test_normalize_outputs():
    one, expected = torch.ones(1), {"a": (torch.float32, [1]), "b": (torch.float16, 2)}
    assert normalized(one, "a") == {"a": expected["a"]} and normalized(2, "b") == {"b": expected["b"]}
    assert normalized((one, 2), "a", "b") == normalized([one, 2.0], "a", "b") == expected
    assert normalized({"b": 2, "extra": 0, "a": one}, "a", "b") == expected


@pytest.mark.parametrize("out", [torch.ones(1), 1.0, (1, 2, 3), {"a": 1}, None, ("x", "y")])
def test_the_wrong_outputs_are_a_runtime_error(out):
    with pytest.raises(RuntimeError, match="run returned"):
        normalized(out, "a", "b")
