"""The reference's answer for one set of inputs, and the verdict on a kernel's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..errors import WrongOutputs
from ..spec.definition import Definition
from ..spec.dtypes import shape_fits
from ..spec.trace import Correctness, Status
from ..spec.workload import Workload
from ..tensors.dtypes import describe, dtype_name, torch_dtype
from ..tensors.outputs import named_outputs
from .compare import Comparison, compare, is_all_nan, same_bits
from .tolerance import MAX_WIDENING, NEAR_MISS_FACTOR, allowance, widened

_PRODUCT = re.compile(
    r"matmul|mm$|^linear$|^bilinear$|einsum|tensordot|^conv(\dd|_|olution)|attention|^(lstm|gru|rnn_)"
)
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}

Call = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Verdict:
    status: Status
    message: str = ""
    correctness: Correctness | None = None


class Judge:
    def __init__(
        self,
        definition: Definition,
        workload: Workload,
        device: torch.device,
        inputs: Mapping[str, Any],
        reference: Call,
        arguments: list[Any],
    ) -> None:
        """Run `reference` on `arguments`, a copy of `inputs` that is the judge's only until this returns."""
        self._definition, self._device, self._inputs, self._reference = definition, device, inputs, reference
        self._stated = workload.tolerance
        with _ProductSpy() as spy:
            returned = reference(arguments)
        outputs = named_outputs(definition, returned, device)
        self._check_reference(outputs, definition.resolve_axes(workload.axes))
        borrowed = {value.untyped_storage().data_ptr() for value in arguments if isinstance(value, torch.Tensor)}
        self._expected = {
            name: tensor.detach().clone() if tensor.untyped_storage().data_ptr() in borrowed else tensor.detach()
            for name, tensor in (outputs | self._changed_inputs(arguments)).items()
        }
        if not self._expected and not any(isinstance(v, torch.Tensor) and not v.numel() for v in inputs.values()):
            raise WrongOutputs("it has no outputs and changes no input, so there is nothing to compare")
        dtypes = [value.dtype for value in inputs.values() if isinstance(value, torch.Tensor)]
        self._allowances = {
            name: allowance(t, dtypes, self._stated, spy.saw_product) for name, t in self._expected.items()
        }

    def verdict(self, returned: Any, arguments: list[Any]) -> Verdict:
        """On a kernel's outputs, and the inputs as it left them."""
        try:
            outputs = named_outputs(self._definition, returned, self._device)
        except WrongOutputs as error:
            return Verdict(Status.INCORRECT_SHAPE, f"{error}.")
        got = dict(zip(self._inputs, arguments, strict=False)) | outputs
        for name, expected in self._expected.items():
            if got[name].shape != expected.shape:
                message = f"{name} has shape {list(got[name].shape)}, and should have {list(expected.shape)}."
                return Verdict(Status.INCORRECT_SHAPE, message)
            if got[name].dtype != expected.dtype:
                message = f"{name} is {dtype_name(got[name].dtype)}, and should be {dtype_name(expected.dtype)}."
                return Verdict(Status.INCORRECT_DTYPE, message)
        comparisons = {name: self._compare(name, got[name].detach()) for name in self._expected}
        faults = [comparison.describe(name) for name, comparison in comparisons.items() if not comparison.passed]
        changed = self._changed_inputs(arguments).keys()
        for name in sorted(self._expected.keys() & self._inputs.keys() - changed):  # however small the update
            faults.append(f"The kernel left its input {name} as it was, and the reference updates it.")
        for name in sorted(changed - self._expected.keys()):
            faults.append(f"The kernel changed its input {name}, which the reference leaves as it is.")
        correctness = Correctness(
            max_absolute_error=max((c.max_absolute_error for c in comparisons.values()), default=0.0),
            max_relative_error=max((c.max_relative_error for c in comparisons.values()), default=0.0),
            has_nan=any(c.has_nan for c in comparisons.values()),
            has_inf=any(c.has_inf for c in comparisons.values()),
        )
        return Verdict(Status.INCORRECT_NUMERICAL if faults else Status.PASSED, "\n".join(faults), correctness)

    def _compare(self, name: str, got: torch.Tensor) -> Comparison:
        expected = self._expected[name]
        result = compare(got, expected, self._allowances[name])
        within_reach = result.worst is not None and result.worst.excess <= NEAR_MISS_FACTOR * (MAX_WIDENING + 1)
        if not result.passed and within_reach and self._stated.max_atol is None and name in self._precise:
            result = compare(got, expected, widened(self._allowances[name], expected, self._precise[name]))
        return result

    @cached_property
    def _precise(self) -> dict[str, torch.Tensor]:
        """The reference's answer in higher precision, if it can give one."""
        try:
            arguments = [
                value.to(_WIDER.get(value.dtype, value.dtype), copy=True) if isinstance(value, torch.Tensor) else value
                for value in self._inputs.values()
            ]
            outputs = named_outputs(self._definition, self._reference(arguments), self._device)
        except Exception:  # many references fix their dtypes, or the wider copy may not fit
            return {}
        answers = dict(zip(self._inputs, arguments, strict=True)) | outputs
        return {name: answers[name].detach() for name, t in self._expected.items() if answers[name].shape == t.shape}

    def _changed_inputs(self, arguments: list[Any]) -> dict[str, torch.Tensor]:
        return {
            name: after
            for (name, before), after in zip(self._inputs.items(), arguments, strict=False)
            if isinstance(before, torch.Tensor) and not same_bits(before.detach(), after.detach())
        }

    def _check_reference(self, outputs: Mapping[str, torch.Tensor], axes: Mapping[str, int]) -> None:
        for name, spec in self._definition.outputs.items():
            tensor, shape = outputs[name], spec.resolve_shape(axes) or ()
            if tensor.dtype != torch_dtype(spec.dtype) or not shape_fits(tuple(tensor.shape), shape, spec.dtype):
                raise WrongOutputs(
                    f"its {name} is {describe(tensor)}, but the definition says {spec.dtype}{list(shape)}"
                )
            if is_all_nan(tensor.detach()):
                raise WrongOutputs(f"its {name} is all NaN, which tests nothing. Do the inputs need a range?")


class _ProductSpy(TorchFunctionMode):
    saw_product = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_product |= _PRODUCT.search(getattr(func, "__name__", "").partition(".")[0]) is not None
        return func(*args, **(kwargs or {}))
