"""The reference's answer to one set of inputs, what it did on the way, and running it again."""

import random
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from ..device.memory import named_outputs
from ..errors import WrongOutputs
from ..spec.base import shape_fits
from ..spec.definition import Definition
from ..tensors import describe, torch_dtype
from .compare import is_all_nan, same_bits

_PRODUCT = re.compile(
    r"matmul|mm$|^linear$|^bilinear$|einsum|tensordot|^conv(\dd|_|olution)|attention|^(lstm|gru|rnn_)"
)
_CUDNN = re.compile(r"^conv(\dd|_|olution)|^(lstm|gru|rnn_)")
_CHOICE = re.compile(r"topk|sort|^argm|kthvalue|median|round|floor|ceil|trunc")
_DRAW = re.compile(r"dropout|bernoulli|multinomial|^rand|poisson|exponential|gumbel|rrelu")
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
_CHEAP_TO_RERUN = 32 << 20

Reference = Callable[[list[Any]], Any]
Tensors = dict[str, torch.Tensor]


class Spy(TorchFunctionMode):
    """Notes what kinds of functions a reference calls."""

    def __init__(self) -> None:
        super().__init__()
        self._names: set[str] = set()
        self.generators: list[torch.Generator] = []
        self.samplings: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The weights that each call of `multinomial` was given, and what it drew."""

    @property
    def saw_product(self) -> bool:
        return self.saw(_PRODUCT)

    def saw(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.search(name.partition(".")[0]) for name in self._names)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        self._names.add(name)
        if generator := (kwargs or {}).get("generator"):
            self.generators.append(generator)
        if name == "multinomial" and args:
            self.samplings.append((args[0].detach().clone(), result.clone()))
        return result


class Answer:
    def __init__(
        self,
        definition: Definition,
        axes: Mapping[str, int],
        device: torch.device,
        inputs: Mapping[str, Any],
        reference: Reference,
        arguments: list[Any],
        updated: Collection[str] = (),
    ) -> None:
        """Run `reference` on `arguments`, a copy of `inputs` that is needed only until this returns.

        The `updated` inputs are part of the answer even if these values happen to stay as they are.
        """
        self.definition, self.device, self.inputs, self._reference = definition, device, dict(inputs), reference
        before = _random_state(device)
        with Spy() as self.spy:
            returned = reference(arguments)
        self.has_products, self.uses_cudnn = self.spy.saw_product, self.spy.saw(_CUDNN)
        outputs = named_outputs(definition, returned, device)
        self._require_definitions_outputs(outputs, definition.resolve_axes(axes))
        borrowed = {value.untyped_storage().data_ptr() for value in arguments if isinstance(value, torch.Tensor)}
        outputs |= {name: value for name, value in zip(inputs, arguments, strict=False) if name in updated}
        self.expected = {
            name: tensor.detach().clone() if tensor.untyped_storage().data_ptr() in borrowed else tensor.detach()
            for name, tensor in (outputs | self.changed_inputs(arguments)).items()
        }
        """The outputs, and the inputs that the reference updates."""
        self.is_random = (bool(self.spy.generators) or _random_state(device) != before) and self._draws_anew()

    def require_something_to_test(self) -> None:
        if not self.expected and not any(isinstance(v, torch.Tensor) and not v.numel() for v in self.inputs.values()):
            raise WrongOutputs("it has no outputs and changes no input, so there is nothing to compare")
        for name in self.definition.outputs:
            if is_all_nan(self.expected[name]):
                raise WrongOutputs(f"its {name} is all NaN, which tests nothing. Do the inputs need a range?")

    def changed_inputs(self, arguments: list[Any]) -> Tensors:
        return {
            name: after
            for (name, before), after in zip(self.inputs.items(), arguments, strict=False)
            if isinstance(before, torch.Tensor) and not same_bits(before, after)
        }

    @property
    def input_dtypes(self) -> list[torch.dtype]:
        return [value.dtype for value in self.inputs.values() if isinstance(value, torch.Tensor)]

    @property
    def is_cheap(self) -> bool:
        tensors = [*self.inputs.values(), *self.expected.values()]
        return sum(value.nbytes for value in tensors if isinstance(value, torch.Tensor)) <= _CHEAP_TO_RERUN

    @property
    def may_have_chosen(self) -> bool:
        """Whether it is worth a further run to see if it breaks ties or rounds."""
        has_steps = any(
            not tensor.is_floating_point() or tensor.element_size() == 1 for tensor in self.expected.values()
        )
        return has_steps or self.is_cheap or self.spy.saw(_CHOICE)

    @cached_property
    def precise(self) -> Tensors:
        """The answer in higher precision, if the reference can give one."""
        return self.rerun(dtypes=_WIDER)

    def outputs_for(self, inputs: Mapping[str, Any]) -> Tensors:
        """Of whatever shapes."""
        copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in inputs.values()]
        return named_outputs(self.definition, self._reference(copies), self.device)

    def rerun(
        self,
        inputs: Mapping[str, Any] | None = None,
        dtypes: Mapping[torch.dtype, torch.dtype] | None = None,
        mode: AbstractContextManager[Any] | None = None,
    ) -> Tensors:
        """Like `expected`, or empty if the reference fails. `mode` is on while it runs."""
        inputs, dtypes = inputs or self.inputs, dtypes or {}
        try:
            arguments = [
                value.to(dtypes.get(value.dtype, value.dtype), copy=True) if isinstance(value, torch.Tensor) else value
                for value in inputs.values()
            ]
            with mode or nullcontext():
                returned = self._reference(arguments)
            outputs = named_outputs(self.definition, returned, self.device)
        except Exception:  # many references fix their dtypes, or the copy may not fit
            return {}
        answers = dict(zip(inputs, arguments, strict=True)) | outputs
        return {name: answers[name].detach() for name, t in self.expected.items() if answers[name].shape == t.shape}

    def _draws_anew(self) -> bool:
        """A reference that seeds its own generator is not random, and nor is one that draws weights and replaces them.

        Two draws may well be equal, so it is not enough to compare them.
        """
        before = _random_state(self.device, self.spy.generators)
        again = self.rerun()
        if _random_state(self.device, self.spy.generators) == before:
            return False
        return self.spy.saw(_DRAW) or any(not same_bits(tensor, self.expected[name]) for name, tensor in again.items())

    def _require_definitions_outputs(self, outputs: Mapping[str, torch.Tensor], axes: Mapping[str, int]) -> None:
        for name, spec in self.definition.outputs.items():
            tensor, shape = outputs[name], spec.resolve_shape(axes) or ()
            if tensor.dtype != torch_dtype(spec.dtype) or not shape_fits(tuple(tensor.shape), shape, spec.dtype):
                raise WrongOutputs(
                    f"its {name} is {describe(tensor)}, but the definition says {spec.dtype}{list(shape)}"
                )


def _random_state(device: torch.device, generators: list[torch.Generator] | None = None) -> list[object]:
    states = [torch.get_rng_state(), *(generator.get_state() for generator in generators or ())]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    of_numpy: Any = numpy.random.get_state()
    return [random.getstate(), of_numpy[1].tobytes(), of_numpy[2], *(state.numpy().tobytes() for state in states)]
