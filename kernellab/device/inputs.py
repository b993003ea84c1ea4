"""A workload's inputs: random ones shaped by rules, stored or generated ones, and new values round after round."""

import hashlib
import random
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from safetensors import safe_open

from .. import hooks
from ..errors import BadInput, choices
from ..files import StrPath
from ..spec.base import BITS, is_float, is_packed, shape_fits
from ..spec.definition import Definition, TensorSpec
from ..spec.expressions import parse_expression
from ..spec.inputs import NORMAL, check_blob, default_range, describe_random, is_packed_key_cache, rule_for
from ..spec.workload import CustomInput, SafetensorsInput, ScalarInput, Workload
from ..tensors import describe, pack_fp4, torch_dtype

FROM_GENERATOR = "the definition's generator"

InputGenerator = Callable[[dict[str, Any], torch.device], Mapping[str, Any]]


def load_safetensors(
    definition: Definition, workload: Workload, blob_roots: Iterable[StrPath] | None = None
) -> dict[str, torch.Tensor]:
    """The workload's safetensors inputs by name, on the CPU, with shape and dtype checked."""
    definition = definition.typed(workload.dtypes)
    axes, roots = definition.resolve_axes(workload.axes), list(blob_roots or ())
    tensors = {}
    for name, spec in definition.inputs.items():
        if isinstance(source := workload.inputs.get(name), SafetensorsInput):
            with safe_open(check_blob(name, spec, axes, source, roots), framework="pt") as file:
                tensors[name] = file.get_tensor(source.tensor_key)
    return tensors


def gen_inputs(
    definition: Definition,
    workload: Workload,
    device: str | torch.device,
    safe_tensors: Mapping[str, torch.Tensor] | None = None,
    custom_inputs_fn: InputGenerator | None = None,
    *,
    seed: int | None = None,
) -> list[Any]:
    """The workload's inputs, in the definition's order.

    The same `seed` gives the same values on the same kind of device; a trace records the one it used. Without a
    seed, one is drawn from torch's global generator. `safe_tensors` defaults to `load_safetensors`, and
    `custom_inputs_fn` to the definition's own generator.
    """
    seed = int(torch.randint(2**31, ())) if seed is None else seed
    values, _ = make_inputs(definition, workload, torch.device(device), safe_tensors, custom_inputs_fn, seed)
    return list(values.values())


def make_inputs(
    definition: Definition,
    workload: Workload,
    device: torch.device,
    stored: Mapping[str, torch.Tensor] | None,
    generator: InputGenerator | None,
    seed: int,
    only: Collection[str] | None = None,
) -> tuple[dict[str, Any], dict[str, str]]:
    """The inputs by name, or `only` some of them, and a few words on what made each."""
    definition = definition.for_workload(workload)
    wanted = {name: spec for name, spec in definition.inputs.items() if only is None or name in only}
    axes = definition.resolve_axes(workload.axes)
    stored = load_safetensors(definition, workload) if stored is None else stored
    may_be_custom = any(isinstance(workload.inputs.get(name), CustomInput | None) for name in wanted)
    custom = _custom_inputs(definition, workload, axes, device, generator, seed) if may_be_custom else {}
    values, origins = {}, {}
    for name, spec in wanted.items():
        source = workload.inputs.get(name)
        value: Any
        if isinstance(source, ScalarInput):
            value, origins[name] = source.value, f"scalar {source.value}"
        elif isinstance(source, SafetensorsInput):
            if name not in stored:
                raise BadInput(f"safe_tensors lacks the input {name}: pass what load_safetensors returns")
            value, origins[name] = stored[name], str(source)
        elif isinstance(source, CustomInput) or (source is None and name in custom):
            if name not in custom:
                raise BadInput(f"the input generator gave no value for {name}. {choices(name, custom)}")
            value, origins[name] = custom[name], FROM_GENERATOR
        elif spec.default is not None:
            value, origins[name] = spec.default, f"scalar {spec.default}"
        else:
            value = _random(definition, name, axes, torch.Generator(device).manual_seed(derive_seed(seed, name)))
            origins[name] = describe_random(definition, name, spec.resolve_shape(axes))
        values[name] = _conform(name, value, spec, axes, device)
        if isinstance(source, SafetensorsInput) and source.strides:
            values[name] = _with_strides(name, values[name], source.strides)
    return values, origins


def _with_strides(name: str, dense: torch.Tensor, strides: list[int]) -> torch.Tensor:
    if len(strides) != dense.dim():
        raise BadInput(f"the input {name} is {describe(dense)}, which cannot have the strides {strides}")
    last = sum(max(size - 1, 0) * stride for size, stride in zip(dense.shape, strides, strict=True))
    strided = torch.zeros(last + 1, dtype=dense.dtype, device=dense.device).as_strided(dense.shape, strides)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    strided[distinct] = dense[distinct]
    return strided


def _conform(name: str, value: Any, spec: TensorSpec, axes: Mapping[str, int], device: torch.device) -> Any:
    shape = spec.resolve_shape(axes)
    if shape is None:
        value = value.item() if isinstance(value, torch.Tensor | numpy.generic) else value
        return float(value) if is_float(spec.dtype) else bool(value) if spec.dtype == "bool" else int(value)
    if value is None:  # a generator's way to leave out an optional input
        return None
    if shape == () and isinstance(value, int | float):
        value = torch.tensor(value, dtype=torch_dtype(spec.dtype))
    is_tensor = isinstance(value, torch.Tensor)
    if not is_tensor or value.dtype != torch_dtype(spec.dtype) or not shape_fits(tuple(value.shape), shape, spec.dtype):
        found = describe(value) if is_tensor else f"a {type(value).__name__}"
        raise BadInput(f"the input {name} was made as {found}, but the definition says {spec.dtype}{list(shape)}")
    return value.to(device)


def _random(definition: Definition, name: str, axes: Mapping[str, int], generator: torch.Generator) -> torch.Tensor:
    spec = definition.inputs[name]
    dtype, shape, device = torch_dtype(spec.dtype), spec.resolve_shape(axes), generator.device
    bounds = [parse_expression(bound).value(axes) for bound in spec.range or ()]
    if shape and is_packed_key_cache(definition, name):  # each page has its keys, then a float32 scale for each
        keys = torch.randn(*shape[:-1], shape[-1] - 4, generator=generator, device=device)
        scales = keys.abs().amax(-1) / torch.finfo(torch.float8_e4m3fn).max
        parts = (keys / scales[..., None]).to(torch.float8_e4m3fn), scales
        return torch.cat([part.flatten(1).view(dtype) for part in parts], 1).view(shape)
    if not is_float(spec.dtype):
        low, high = bounds or default_range(spec.dtype)
        return torch.randint(int(low), int(high), shape or (), generator=generator, dtype=dtype, device=device)
    # torch cannot compute in 8 or 4 bits. Wider types are made in place, which spares a copy of a large input.
    values = torch.empty(shape or (), dtype=dtype if BITS[spec.dtype] >= 16 else torch.float32, device=device)
    if bounds:
        values.uniform_(*bounds, generator=generator)
    else:
        values.normal_(generator=generator)
        values = rule_for(definition, name, shape).shape_values(values, torch.finfo(values.dtype).min)
        if BITS[spec.dtype] == 8:
            values.clamp_(-2, 2)
    if is_packed(spec.dtype) and shape is not None:
        if not shape or shape[-1] % 2:
            raise BadInput(f"the input {name} is packed two values to a byte, so its last dimension must be even")
        return pack_fp4(values)
    return values if is_packed(spec.dtype) else values.to(dtype)


def _custom_inputs(
    definition: Definition,
    workload: Workload,
    axes: Mapping[str, int],
    device: torch.device,
    generator: InputGenerator | None,
    seed: int,
) -> Mapping[str, Any]:
    if generator is None and definition.custom_inputs_entrypoint:
        generator = getattr(hooks.import_reference(definition), definition.custom_inputs_entrypoint)
    if generator is None:
        return {}
    defaults = {name: spec.default for name, spec in definition.inputs.items() if spec.default is not None}
    with _seeded(derive_seed(seed, "generator") % 2**32, device):
        dtypes = {name: torch_dtype(dtype) for name, dtype in (workload.dtypes or {}).items()}
        made = generator({**dtypes, **axes, **defaults, **workload.scalars}, device)
    if not isinstance(made, Mapping):
        raise BadInput(f"the input generator must return a dict by input name, not a {type(made).__name__}")
    extra = [name for name in made if name not in definition.inputs]
    if extra and definition.input_rules == "plain":  # published generators return more than is used
        raise BadInput(
            f"the input generator made {extra[0]!r}, which is no input. {choices(extra[0], definition.inputs)}"
        )
    return made


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that users' code draws from, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)


def derive_seed(seed: int, name: str) -> int:
    """Each input has its own stream, so that adding one leaves the others as they were."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])


# New values for each round of checking and timing.

_CHEAP_TO_DRAW = 1 << 12
_ROLLS_PER_TURN = 512
# Of what a generator fills with ones or zeros, only these are parameters for sure. The rest may be masks or state.
_PARAMETER = re.compile(r"(?!.*mask).*(weight|bias|gamma|beta|scale).*", re.I)
_DESCRIBED_AS_PARAMETER = ("Parameter ", "Running statistic ")


class Rounds:
    """`values` holds the current round's. The first is made from the seed itself, as `gen_inputs` makes it."""

    def __init__(
        self,
        definition: Definition,
        workload: Workload,
        device: torch.device,
        stored: Mapping[str, torch.Tensor],
        generator: InputGenerator | None,
        seed: int,
    ) -> None:
        self._definition, self._workload, self._device = definition, workload, device
        self._generator, self._seed, self._drawn = generator, seed, 0
        self._chance = random.Random(seed)
        self._rolls: dict[str, int] = {}
        self.values, self.sources = make_inputs(definition, workload, device, stored, generator, seed)
        self._generated = [name for name, source in self.sources.items() if source == FROM_GENERATOR]
        self._random = [
            name
            for name, value in self.values.items()
            if isinstance(value, torch.Tensor)
            and not (name in self._generated or self.sources[name].startswith("scalar"))
            and not isinstance(workload.inputs.get(name), SafetensorsInput)
        ]

    @property
    def can_change(self) -> bool:
        return bool(self._random or self._generated)

    def draw(self, names: list[str] | None = None) -> None:
        self._redraw(names or [*self._random, *self._generated])

    def another(self) -> dict[str, Any]:
        """Other values, with the current ones left as they are."""
        return self.values | self._make([*self._random, *self._generated])

    def shuffle(self) -> dict[str, int]:
        """New values at little cost. A large random input is not drawn again: it is to be rolled by so many places."""
        rolled = [
            name
            for name in self._random
            if self.values[name].numel() > _CHEAP_TO_DRAW and not self._rule(name).has_structure
        ]
        self._redraw([name for name in (*self._random, *self._generated) if name not in rolled])
        for name in rolled:  # always further, so that no roll comes twice
            count = self.values[name].numel()
            self._rolls[name] = (self._rolls.get(name, 0) + self._chance.randint(1, count // _ROLLS_PER_TURN)) % count
        return {name: self._rolls[name] for name in rolled}

    def roll(self, places: Mapping[str, int]) -> None:
        self._rolls = {}
        for name, count in places.items():
            value = self.values[name]
            data = value.reshape(-1).view(torch.uint8).roll(count * value.element_size())
            self.values[name] = data.view(value.dtype).view(value.shape)

    def constant_names(self) -> list[str]:
        """The inputs that are all ones or all zeros by convention, and not by their nature."""
        by_rule = [name for name in self._random if self._rule(name).name.endswith(("ones", "zeros"))]
        candidates = [*by_rule, *filter(self._is_parameter, self._generated)]
        return [name for name in candidates if _is_constant(self.values[name])]

    def vary_constants(self) -> None:
        generator = torch.Generator(self._device).manual_seed(derive_seed(self._seed, "constants"))
        for name in self.constant_names():
            noise = torch.rand(self.values[name].shape, generator=generator, device=self._device) - 0.5
            self._change(name, lambda value, noise=noise: value + noise)  # type: ignore[misc]

    def unconstrained_names(self) -> list[str]:
        """The float inputs of which nothing is known, and that may therefore hold any values."""
        specs = self._definition.inputs
        names = [n for n in self._random if _is_wide_float(self.values[n]) and not specs[n].range]
        return [name for name in names if self._rule(name) is NORMAL]

    def _is_parameter(self, name: str) -> bool:
        description = self._definition.inputs[name].description or ""
        return bool(_PARAMETER.fullmatch(name)) or description.startswith(_DESCRIBED_AS_PARAMETER)

    def _change(self, name: str, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        value = self.values[name]
        self.values[name] = change(value.detach()).to(value.dtype).requires_grad_(value.requires_grad)

    def _rule(self, name: str) -> Any:
        value = self.values[name]
        is_shaped = value.is_floating_point() and not self._definition.inputs[name].range
        return rule_for(self._definition, name, tuple(value.shape)) if is_shaped else NORMAL

    def _redraw(self, names: list[str]) -> None:
        self.values |= dict.fromkeys(names)  # the old ones go first, to keep the peak of memory down
        self.values |= self._make(names)

    def _make(self, names: list[str]) -> dict[str, Any]:
        self._drawn += 1
        seed = derive_seed(self._seed, f"round {self._drawn}")
        return make_inputs(self._definition, self._workload, self._device, {}, self._generator, seed, names)[0]


def _is_wide_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() > 1


def _is_constant(value: Any) -> bool:
    return _is_wide_float(value) and value.numel() > 0 and any(bool((value == constant).all()) for constant in (0, 1))
