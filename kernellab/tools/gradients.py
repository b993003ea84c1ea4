"""In a worker: a kernel or a reference as a function of its inputs and its outputs' gradients, by autograd.

That is a solution of `Definition.backward`, which is then checked, timed and estimated like any other.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..check.judge import Judge, Verdict
from ..cuda.backend import Observations
from ..device.inputs import load_safetensors, make_inputs
from ..device.memory import Arena, allocate_outputs, named_outputs
from ..errors import first_few
from ..lang import language_of
from ..lang.base import Built
from ..lang.python import Python, reference_solution
from ..run.job import Job
from ..run.subject import Call, Subject, open_subject
from ..spec.definition import Definition
from ..tensors import has_own_backward
from ..worker.harness import Harness
from ..worker.messages import Role

_MOST_NAMED = 4
_SHARED_STATE = (
    "It is right unless another forward pass comes before it, as in a model with two such layers. Does it keep what "
    "it saves in a global, or in a buffer that it reuses?"
)
_NO_BACKWARD = "It has no backward: its outputs do not require grad. Wrap its launches in a torch.autograd.Function."


def differentiated(built: Built, definition: Definition, axes: Mapping[str, int] | None = None) -> Built:
    """`built` is for the `definition.forward`."""
    forward = definition.forward
    assert forward is not None
    if axes is None:  # they are needed to allocate outputs
        return Built(built.function, False, built.names, lambda axes: differentiated(built, definition, axes))
    built = built.at(axes)

    def stage(*arguments: Any) -> _Backward:
        count = len(forward.inputs)
        leaves, outputs = run_forward(built, forward, axes, arguments[:count])
        incoming = zip(forward.differentiable(forward.outputs), arguments[count:], strict=True)
        return _Backward(leaves, {name: (outputs[name], gradient) for name, gradient in incoming})

    return Built(lambda *arguments: stage(*arguments)(), False, built.names, stage=stage)


def run_forward(
    built: Built, definition: Definition, axes: Mapping[str, int], arguments: Iterable[Any]
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The inputs that can have gradients, and the outputs."""
    values = dict(zip(definition.inputs, arguments, strict=True))
    # `data` has a version counter of its own, so that our writes to the memory do not upset autograd.
    leaves = {name: values[name].data.requires_grad_() for name in definition.differentiable(definition.inputs)}
    place = next(iter(leaves.values())).device
    passed = allocate_outputs(definition, axes, place) if built.takes_outputs else []
    with torch.enable_grad():
        returned = built.function(*(values | leaves).values(), *passed)
    return leaves, named_outputs(definition, passed or returned, place)


@dataclass
class _Backward:
    leaves: Mapping[str, torch.Tensor]
    outputs: Mapping[str, tuple[torch.Tensor, torch.Tensor]]
    """Each with its incoming gradient."""
    missing: list[str] = field(default_factory=list)

    def __call__(self) -> list[torch.Tensor]:
        found: Sequence[torch.Tensor | None] = [None] * len(self.leaves)
        if pairs := [pair for pair in self.outputs.values() if pair[0].requires_grad]:
            outputs, incoming = zip(*pairs, strict=True)
            with torch.autograd.set_multithreading_enabled(False):  # on this thread, where the guards are
                found = torch.autograd.grad(outputs, list(self.leaves.values()), incoming, allow_unused=True)
        gradients = dict(zip(self.leaves, found, strict=True))
        self.missing = [name for name, gradient in gradients.items() if gradient is None]
        return [torch.zeros_like(self.leaves[name]) if one is None else one for name, one in gradients.items()]


class BackwardSubject(Subject):
    """The forward pass is part of preparing a call, so that only the backward pass is timed."""

    def prepare(
        self, inputs: Sequence[Any], arena: Arena, outputs: Mapping[str, torch.Tensor], guarded: bool, poisoned: bool
    ) -> Call:
        backward = self._forward(inputs)
        if guarded:  # as in a model with two such layers
            self._forward([0.75 * value if _is_wide_float(value) else value for value in inputs])
        call = _BackwardCall(backward, list(inputs), None, arena.guard() if guarded else [])
        call.alone = functools.partial(self._alone, inputs)
        return call

    def _forward(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        """Its launches have been checked, and their costs are not the backward's."""
        observer = self.harness.device.observer
        with self.harness.turn_of(self.role, self.owner), observer.observing(Observations()), observer.unchecked():
            return self.built.prepared(*inputs)

    def _alone(self, inputs: Sequence[Any]) -> Any:
        with self.harness.turn_of(self.role, self.owner):
            return self._forward(inputs)()

    def _specialise(self, built: Built) -> Built:
        return differentiated(built, self.job.definition, self.job.workload.axes)


def _is_wide_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() > 1


class _BackwardCall(Call):
    alone: Callable[[], Any]
    """The same call, with no other between its two passes."""

    def blame(self, judge: Judge, failure: Verdict) -> tuple[list[int], str]:
        backward: Any = self.function
        failure.got = {name: tensor.clone() for name, tensor in failure.got.items()}
        if not (detached := [name for name, (output, _) in backward.outputs.items() if not output.requires_grad]):
            hint = ""
        elif len(detached) == len(backward.outputs):
            return [], _NO_BACKWARD
        else:
            hint = f" Its {_named(detached)} does not require grad. If that is meant, detach it in the reference."
        inputs = dict(zip(judge.answer.definition.outputs, backward.leaves, strict=True))
        failed = [inputs[name] for name in failure.objections if name in inputs]
        sentences = []
        if wrong := [name for name in failed if name not in backward.missing]:
            sentences.append(f"The gradient of {_named(wrong)} is wrong.")
        if missing := [name for name in failed if name in backward.missing]:
            sentences.append(
                f"The gradient of {_named(missing)} is missing. If it needs none, detach it in the reference."
            )
        if wrong and not judge.answer.changed_inputs(self.inputs) and judge.verdict(self.alone(), self.inputs).passed:
            sentences.append(_SHARED_STATE)
        return [], " ".join(sentences) + hint


def _named(names: list[str]) -> str:
    return " and of ".join(names) if len(names) < 3 else first_few(names, _MOST_NAMED)


def brings_backward(harness: Harness, job: Job, runs_it: bool = False) -> bool:
    """Whether a job's one kernel has a backward that somebody wrote. With `runs_it`, not if that only refuses."""
    definition, workload, device = job.definition, job.workload, harness.device
    with (
        device.observer.observing(Observations()),
        device.observer.unchecked(),
        open_subject(harness, job, reference_solution(definition), Role.REFERENCE) as reference,
        open_subject(harness, job, job.solution, Role.KERNEL) as kernel,
    ):
        with harness.turn_of(Role.REFERENCE, reference.owner):
            stored, generator = load_safetensors(definition, workload), reference.input_generator
            values, _ = make_inputs(definition, workload, device.torch_device, stored, generator, job.seed)
        if kernel.built.takes_outputs and not isinstance(language_of(job.solution), Python):
            return False
        with harness.turn_of(Role.KERNEL, kernel.owner):
            leaves, outputs = run_forward(kernel.built, definition, workload.axes, values.values())
            is_own = has_own_backward(outputs.values())
            try:
                if is_own and runs_it:
                    _Backward(leaves, {name: (y, torch.ones_like(y)) for name, y in outputs.items()})()
            except NotImplementedError:
                return False
    return is_own
