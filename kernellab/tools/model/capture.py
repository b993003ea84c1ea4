"""`capture`: run a model, record the calls of one operator or module, and save them as a problem."""

import functools
import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from ...compat import Overload
from ...device import open_device
from ...errors import BadInput, plural, quoted
from ...files import Pieces, StrPath, folder_path
from ...lang import build
from ...lang.failures import errors_in_users_terms
from ...lang.python import reference_solution
from ...lang.source import as_identifier, unused_name
from ...spec.definition import CAPTURED, Definition
from ...spec.problem import Problem
from ...spec.saving import problem_outputs, write_problem
from ...spec.workload import Workload
from ...tensors import dtype_name, tensors_of
from ...views.show import notebooks
from ..profile.result import Hotspot, Hotspots
from .intercept import Interceptor, ModelCall, Target, disagreement, never_called, target_of
from .recording import Inexpressible, Input, Layout, Recording, record, reference_source

MOST_WORKLOADS = 16

_WORD_START = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z\d])(?=[A-Z][a-z]{2})")


def capture(
    target: Any,
    fn: Callable[..., Any] | Hotspots | None = None,
    /,
    *args: Any,
    name: str | None = None,
    folder: StrPath | None = None,
) -> Problem:
    """A problem from a row of `hotspots`, or from a module or an operator while `fn(*args)` runs.

    A row needs no `fn`: the profiled code is run again. Each distinct shape becomes a workload with the model's own
    tensors, and each dimension that differs between them an axis. The problem is saved in `folder`, by default
    captured/NAME.
    """
    row = target if isinstance(target, Hotspot) else None
    chosen = _target_of_row(row) if row else target_of(target)
    usual = as_identifier(_WORD_START.sub("_", chosen.operator or chosen.label)).lower()
    is_renamed = name is None and _is_taken(usual)
    name = unused_name(usual, _is_taken) if name is None else name
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise BadInput(f"A problem's name is made of letters, digits and _, and cannot be {quoted(name)}.")
    place = Path("captured", name) if folder is None else folder_path(folder, "capture")
    _require_free(place, name)
    collector, run = _Collector(row), _runner(fn, args, row)
    interceptor = Interceptor([chosen], collector, Counter(), Counter())
    with errors_in_users_terms(), interceptor.active():
        run()
    if not collector.count:
        raise BadInput(f"There is nothing to capture. {never_called(chosen, interceptor.seen)}")
    try:
        recordings, layout = collector.chosen()
        calls = plural(collector.count_of(recordings), "call")
        if chosen.label != name:
            calls += f" of {chosen.label}"
        description = f"Captured from {calls} in a model."
        if not layout.varying:
            description += " They had one shape, so the axes are fixed: run the model at several sizes to free them."
        definition = _definition_of(name, description, recordings, layout)
    except BadInput as error:
        raise BadInput(f"{chosen.label} cannot be captured: {error}.") from None
    problem = _save_problem(definition, recordings, layout, place)
    if (left := collector.count - collector.count_of(recordings)) and (row is None or collector.is_full):
        reason = f"A problem has one dtype, rank and set of options, and a capture up to {MOST_WORKLOADS} shapes."
        warnings.warn(f"{name} leaves out {left:,} of {plural(collector.count, 'call')}. {reason}", stacklevel=2)
    if is_renamed:
        warnings.warn(f"This notebook has its own {usual}, so the capture is called {name}.", stacklevel=2)
    for notebook in notebooks:
        notebook.choose(problem)
    return problem


def _is_taken(name: str) -> bool:
    """Kernels find their problem by name, so a capture must not replace a problem that the user defined."""
    namesakes = [notebook.problems[name] for notebook in notebooks if name in notebook.problems]
    return any(CAPTURED not in problem.definition.tags for problem in namesakes)


def _target_of_row(row: Hotspot) -> Target:
    parts = row._parts or (row,)
    if len({part.op for part in parts}) == 1:
        return target_of(row)
    if len({id(part._module) for part in parts}) > 1 or parts[0]._module is None or row.direction == "backward":
        raise BadInput("This row adds up several operators, and not one module's forward pass. Capture one of them.")
    return target_of(parts[0]._module)


def _runner(fn: Any, args: tuple[Any, ...], row: Hotspot | None) -> Callable[[], object]:
    if callable(fn):
        return functools.partial(fn, *args)
    source = next(iter(fn), None) if isinstance(fn, Hotspots) else row if fn is None else None
    if source is None:
        raise BadInput("capture needs something that runs the model, as in capture(model.mlp, lambda: model(x)).")
    if (rerun := (source._parts or (source,))[0]._rerun) is None:
        raise BadInput("This profile was read from records, and has no code to run. Add it: capture(row, fn).")
    return rerun


class _Collector:
    """Records each distinct call. The problem is made of those that have the same form as the anchor.

    The anchor is the first call or, for a row of a profile, the call that is most similar to the row.
    """

    def __init__(self, row: Hotspot | None) -> None:
        own = (max(row._parts, key=lambda part: part.time_ms) if row._parts else row) if row else None
        self._row = own
        self._kinds: dict[Hashable, Recording | None] = {}
        self._forms: dict[Hashable, dict[Hashable, Recording]] = {}
        self._counts: Counter[int] = Counter()
        self._anchor: tuple[int, Recording] | None = None
        self._fault = ""
        self.count, self.is_full = 0, False

    def __call__(self, _: Target, call: ModelCall) -> Any:
        self.count += 1
        result, kind = NotImplemented, call.kind
        if kind not in self._kinds:
            self._kinds[kind], result = self._record(call)
        self._counts[id(self._kinds[kind])] += 1
        # If torch ran the function, we would see the call a second time, as the operator inside it.
        return call.run(call.tensors) if result is NotImplemented and not call.unsupported_argument() else result

    def chosen(self) -> tuple[list[Recording], Layout]:
        if self._anchor is None:
            raise BadInput(self._fault)
        anchor = self._anchor[1]
        recordings, layout = [anchor], Layout([anchor])
        for other in self._forms[anchor.form].values():
            if other is not anchor and len(recordings) < MOST_WORKLOADS:
                try:
                    layout = Layout([*recordings, other])
                    recordings.append(other)
                except Inexpressible:
                    continue
        return recordings, layout

    def count_of(self, recordings: list[Recording]) -> int:
        return sum(self._counts[id(recording)] for recording in recordings)

    def _record(self, call: ModelCall) -> tuple[Recording | None, Any]:
        if reason := call.unsupported_argument():
            if reason.endswith("Cache"):
                reason += ". Try the model's use_cache=False"
            self._fault = self._fault or reason
            return None, NotImplemented
        recording, result = record(call)
        if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))) and not isinstance(call.function, Overload):
            recording.fault = "it runs under autocast. Convert the model's dtype, or capture a row of its profile"
        if recording.fault:
            self._fault = self._fault or recording.fault
            return None, result
        alike, similarity = self._forms.setdefault(recording.form, {}), self._similarity(call, recording)
        is_anchor = self._anchor is None or similarity > self._anchor[0]
        if recording.sizes not in alike and len(alike) >= MOST_WORKLOADS and not is_anchor:
            self.is_full = True
            return None, result
        recording = alike.setdefault(recording.sizes, recording)
        if is_anchor:
            self._anchor = similarity, recording
        return recording, result

    def _similarity(self, call: ModelCall, recording: Recording) -> int:
        """A score for how well a call matches the row: by its inputs first, and then by its options."""
        if self._row is None or isinstance(call.function, torch.nn.Module):
            return 0
        inputs = [(dtype_name(tensor.dtype), tuple(tensor.shape)) for tensor in call.passed]
        same = sum(ours == theirs for ours, theirs in zip(inputs, self._row._inputs, strict=False))
        options = sum(
            f" {name}={value!s:.60}," in f" {self._row.options}," for name, value in recording.options.items()
        )
        return 100 * (same + (len(inputs) == len(self._row._inputs))) + options


# From the recordings to a saved problem.


def _definition_of(name: str, description: str, recordings: Sequence[Recording], layout: Layout) -> Definition:
    first = recordings[0]
    inputs = {
        given.name: _input_spec([recording.inputs[value] for recording in recordings], layout.inputs[given.name])
        for value, given in first.inputs.items()
    }
    inputs |= {scalar: {"dtype": "float32", "shape": None} for scalar in layout.scalars}
    outputs = {
        "out" if len(first.outputs) == 1 else f"out{at}": {"dtype": dtype_name(tensor.dtype), "shape": shape}
        for at, ((_, tensor), shape) in enumerate(zip(first.outputs, layout.outputs, strict=True))
    }
    data = {"name": name, "description": description, "tags": [CAPTURED], "axes": layout.axes()}
    data |= {"inputs": inputs, "outputs": outputs, "reference": reference_source(first, layout)}
    definition = Definition.parse(data, "a definition cannot describe its tensors")
    _require_faithful(definition, recordings, layout)
    return definition


def _require_free(folder: Path, name: str) -> None:
    """An earlier capture of that name may be replaced. Its tensors stay, as traces may name them."""
    for output in problem_outputs(folder, {"name": name, "tags": [CAPTURED]}):
        output.check()


def _save_problem(definition: Definition, recordings: Sequence[Recording], layout: Layout, folder: Path) -> Problem:
    workloads, blobs = [], dict[Path, Pieces]()
    for at, recording in enumerate(recordings):
        inputs = {given.name: _stored(given, folder, blobs) for given in recording.inputs.values()}
        inputs |= {name: {"type": "scalar", "value": values[at]} for name, values in layout.scalars.items()}
        axes = {name: layout.sizes[name][at] for name in definition.var_axes}
        workloads.append(Workload.parse({"axes": axes, "inputs": inputs}, definition.name))
    workloads.sort(key=lambda workload: definition.count_bytes(workload.axes))
    write_problem(folder, definition, workloads, blobs)
    return Problem(definition, workloads, [folder.absolute()])


def _input_spec(seen: Sequence[Input], shape: list[str]) -> dict[str, Any]:
    tensors = [given.tensor for given in seen if given.tensor.numel()]
    spec: dict[str, Any] = {"dtype": dtype_name(seen[0].tensor.dtype), "shape": shape}
    if tensors and not (tensors[0].is_floating_point() or tensors[0].is_complex() or tensors[0].dtype == torch.bool):
        # For sizes that the model did not have, where values are drawn.
        spec["range"] = [min(int(tensor.min()) for tensor in tensors), max(int(tensor.max()) for tensor in tensors) + 1]
    return spec


def _stored(given: Input, folder: Path, blobs: dict[Path, Pieces]) -> dict[str, Any]:
    """A file for each tensor, named by its content, so that workloads share their weights."""
    data = save({given.name: given.tensor})
    path = f"blob/{given.name[:64]}-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"
    blobs[folder / path] = [data]
    source = {"type": "safetensors", "path": path, "tensor_key": given.name}
    return source | ({"strides": given.strides} if given.strides else {})


def _require_faithful(definition: Definition, recordings: Sequence[Recording], layout: Layout) -> None:
    """The reference must give, from the copies, what the model got."""
    place = recordings[0].device
    reference = build(reference_solution(definition), definition, open_device(str(place))).function
    for at, recording in enumerate(recordings):
        inputs = [given.tensor.to(place, copy=True) for given in recording.inputs.values()]
        expected = [tensor for _, tensor in recording.outputs]
        try:
            with torch.no_grad(), torch.random.fork_rng([place] if place.type == "cuda" else []):
                got = [
                    output.cpu()
                    for output in tensors_of(reference(*inputs, *(values[at] for values in layout.scalars.values())))
                ]
        except Exception as error:
            raise BadInput(f"its steps, run again, raise {type(error).__name__}: {error!s:.200}") from None
        is_alike = [(tensor.dtype, tensor.shape) for tensor in got] == [
            (tensor.dtype, tensor.shape) for tensor in expected
        ]
        if not is_alike or disagreement(got, expected, inputs, has_products=True):
            raise BadInput(
                "its steps, run again, give another result. Random numbers do that (call the model's eval()), "
                "and so does work that is not done by torch's operators"
            )
