"""Cut a recording into segments that a player can run, and check on each call whether the recording applies.

A *segment* is either a run of operators, generated as one Python function, or a fused step. A *player*
(``HostPlayer`` or ``CudaPlayer``) runs the segments in order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fusestep._compat.dispatch import below_autograd
from fusestep.graph.codegen import Function, generate, operator_of
from fusestep.graph.ir import Init, Opaque, Operation, Slot, TensorRef
from fusestep.train.capture import pytree
from fusestep.train.capture.dataflow import Dataflow, Dependence
from fusestep.train.capture.numbers import Formula
from fusestep.train.capture.tracer import UNTOUCHED, Recording, Unreplayable
from fusestep.train.capture.values import value_key

#: The tensors of one replay, by their relative ids in the recording.
Values = dict[int, Tensor]


@dataclass(frozen=True)
class CodeSegment:
    """A run of operators as one generated function, with the ids of the tensors that it takes and returns.

    A CUDA graph can hold a ``device`` segment. A ``host`` segment must be run from Python on every call.
    """

    kind: Literal["device", "host"]
    function: Function
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class SegmentedRecording:
    """A recording that is ready for a player. The constructor raises ``Unreplayable`` if it cannot be replayed."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.dataflow = dataflow = Dataflow(recording)
        for operation in dataflow.operations[:-1]:
            if type(operation) is Operation and "." in operation.operator and operator_of(operation) is None:
                raise Unreplayable(f"{operation.operator} is no ordinary operator (at {operation.location})")
        self.device = _only_accelerator(recording)
        scalars: Sequence[Any] = recording.bindings.scalars
        self._formulas = {i: s for i, s in enumerate(scalars) if isinstance(s, Formula)}
        self._external_keys = {key: _external_key(tensor()) for key, tensor in recording.externals.items()}
        if None in self._external_keys.values():
            raise Unreplayable("it replaces a tensor from outside, or makes one where a recording cannot see")

        checks = dataflow.read_checks()
        self._expected_reads = [
            value_key(recording.host_reads[index]) for index in checks if index in recording.host_reads
        ]
        self._read_check = (
            _generate_segment("host", [dataflow.operations[index] for index in checks], set()) if checks else None
        )
        lines = [
            *recording.conditions.values(),
            *(dataflow.operations[i].location for i in checks if i in recording.host_reads),
        ]
        #: The user's line of the last condition or checked host read, for messages.
        self.last_condition_line = lines[-1] if lines else None

        *self.live_indices, last = dataflow.live_indices()
        end = dict(dataflow.operations[last].arguments)
        self.results: tuple[Any, ...] = end["results"]
        #: The ``.grad`` that each parameter is left with, by its position. Absent if the step does not replace it.
        self.gradients: dict[int, TensorRef | None] = {i: g for i, g in enumerate(end["grads"]) if g != UNTOUCHED}
        #: The ids of the inputs that operators write in place. A fused step's writes are not included.
        self.written_inputs = dataflow.written_inputs(
            i for i in self.live_indices if not isinstance(dataflow.operations[i], Opaque)
        )
        #: The casts that write straight into a gradient's buffer. See ``Dataflow.direct_casts``.
        self.direct_casts = {} if self.device is None else dataflow.direct_casts(self.live_indices)
        self.segments = self._cut({ref.id for ref in dataflow.operations[last].tensors()})

    def gather_inputs(self, leaves: Sequence[Any], parameters: Sequence[Tensor]) -> Values | None:
        """Return this call's input tensors, or ``None`` if an external tensor has been freed, moved or reshaped."""
        values: dict[int, Any] = dict(self.recording.constants)
        for key, (kind, position) in self.recording.sources.items():
            if kind == "parameter":
                values[key] = parameters[position]
            elif kind == "external":
                values[key] = tensor = self.recording.externals[key]()
                if _external_key(tensor) != self._external_keys[key]:
                    return None
            else:
                values[key] = leaves[position] if kind == "argument" else parameters[position].grad
        return values

    def scalars_if_valid(self, leaves: Sequence[Any], values: Values) -> Sequence[Any] | None:
        """Return this call's scalars, or ``None`` if a condition or a host read comes out otherwise than recorded."""
        scalars: Any = self.recording.bindings.scalars
        try:
            if any(value_key(formula.evaluate(leaves)) != value for formula, value in self.recording.conditions):
                return None
            if self._formulas:
                scalars = list(scalars)
                for index, formula in self._formulas.items():
                    scalars[index] = formula.evaluate(leaves)
            if self._read_check is not None:
                with below_autograd():
                    if list(map(value_key, self.run(self._read_check, dict(values), scalars))) != self._expected_reads:
                        return None
        except (ArithmeticError, ValueError, TypeError, IndexError, RuntimeError):
            return None  # the step function will raise it too, if it gets that far
        return scalars  # type: ignore[no-any-return]

    def run(self, segment: CodeSegment, values: Values, scalars: Sequence[Any]) -> tuple[Any, ...]:
        """Run a segment, add its outputs to ``values``, and return the numbers from its host reads."""
        bindings = self.recording.bindings
        results = segment.function([values[key] for key in segment.inputs], bindings.shapes, scalars, bindings.ranges)
        values.update(zip(segment.outputs, results, strict=False))
        return results[len(segment.outputs) :]

    def result(self, values: Values, scalars: Sequence[Any]) -> Any:
        """Build the step function's return value."""
        leaves = [resolve(leaf, values, scalars) for leaf in self.results]
        plain = (leaf.detach() if isinstance(leaf, Tensor) and leaf.requires_grad else leaf for leaf in leaves)
        return pytree.rebuild(self.recording.result_structure, plain)

    def empty_like(self, ref: TensorRef) -> Tensor:
        """Allocate a tensor with the shape, strides, dtype and device that ``ref`` had in the recording."""
        shape, meta = [self.recording.bindings.shapes[size] for size in ref.shape], self.recording.tensor_meta[ref.id]
        return torch.empty_strided(shape, meta.strides, dtype=ref.dtype, device=meta.device)

    def _cut(self, needed_later: set[int]) -> list[CodeSegment | Opaque]:
        """Group the live operations into segments. ``needed_later`` has the ids of the tensors that ``RETURN`` uses."""
        operations = [self.dataflow.operations[index] for index in self.live_indices]
        kinds = [
            (_cast_as_copy(o) if o.results and o.results[0].id in self.direct_casts else o, k)
            for o, k in self._classify(operations)
        ]
        runs = [(kind, [o for o, _ in run]) for kind, run in itertools.groupby(kinds, lambda p: p[1])]
        segments: list[CodeSegment | Opaque] = []
        for kind, run in reversed(runs):
            if kind == "step":
                segments += [operation for operation in reversed(run) if isinstance(operation, Opaque)]
            else:
                segments.append(_generate_segment(kind, run, needed_later))
            needed_later = needed_later | {ref.id for operation in run for ref in operation.operands(TensorRef)}
        return segments[::-1]

    def _classify(self, operations: list[Operation]) -> list[tuple[Operation, Any]]:
        """Pair each operation with the kind of segment that it belongs in: ``step``, ``device`` or ``host``.

        On a GPU, an operation stays out of the CUDA graph if it uses a CPU tensor that is not constant, may copy
        between the CPU and the GPU, takes a changing number, or is a Fourier transform.
        """
        tensor_meta, dataflow = self.recording.tensor_meta, self.dataflow
        # Attention returns its random seed on the CPU, except while a CUDA graph is being captured.
        seeds: set[int] = set()
        kinds = []
        for operation in operations:
            kind = "step" if isinstance(operation, Opaque) else "host" if self.device is None else "device"
            if kind == "device":
                refs = list(operation.tensors())
                on_host = [
                    r for r in refs if tensor_meta[r.id].device != self.device and dataflow.root[r.id] not in seeds
                ]
                gpu_results = [ref for ref in operation.results if tensor_meta[ref.id].device == self.device]
                if gpu_results and on_host and all(ref.status == "new" for ref in on_host):
                    seeds.update(dataflow.root[ref.id] for ref in on_host)
                    on_host = []
                changing = any(dataflow.dependence[dataflow.root[ref.id]] != Dependence.CONSTANT for ref in on_host)
                mixed = 0 < len(on_host) < len(refs)
                copies = any(ref.shape or ref in operation.results for ref in on_host) or _may_copy(operation)
                if changing or (mixed and copies) or dataflow.has_formula(operation) or _uses_cufft_plan(operation):
                    kind = "host"
            kinds.append((operation, kind))
        return kinds


def resolve(operand: Any, values: Values, scalars: Sequence[Any]) -> Any:
    """Return the tensor, scalar or list that a recorded operand stands for in this call."""
    if type(operand) is TensorRef:
        return values[operand.id]
    if type(operand) is tuple:
        return [values[item.id] if type(item) is TensorRef else resolve(item, values, scalars) for item in operand]
    return scalars[operand.index] if type(operand) is Slot else operand


def _generate_segment(
    kind: Literal["device", "host"], operations: list[Operation], needed_later: set[int]
) -> CodeSegment:
    """Generate a function that runs ``operations`` and returns those of their results that are needed later."""
    inputs: dict[int, None] = {}
    made: dict[int, None] = {}
    for operation in operations:
        for ref in operation.tensors():
            if ref.id not in made and (ref.status != "new" or isinstance(operation, Init)):
                inputs[ref.id] = None
            if ref.status == "new":
                made[ref.id] = None
    outputs = tuple(key for key in made if key in needed_later)
    return CodeSegment(kind, generate(operations, tuple(inputs), outputs), tuple(inputs), outputs)


def _cast_as_copy(cast: Operation) -> Operation:
    """Rewrite a cast as a ``copy_`` into its result, which the player must then supply."""
    target = replace(cast.results[0], status="read")
    arguments = ("self", target), ("src", dict(cast.arguments)["self"])
    return Operation("aten.copy_.default", arguments, (target,), ("self",), location=cast.location)


def _may_copy(operation: Operation) -> bool:
    """Return whether the operator may copy a 0-dim CPU tensor to the GPU. Arithmetic passes it by value instead."""
    return torch.Tag.pointwise not in getattr(operator_of(operation), "tags", ()) or "where" in operation.operator


def _uses_cufft_plan(operation: Operation) -> bool:
    """Return whether the operator uses a cuFFT plan, which torch's cache may free while a CUDA graph points to it."""
    return operation.operator.startswith("aten._fft_")


def _only_accelerator(recording: Recording) -> torch.device | None:
    """Return the one CUDA device that the recording uses, or ``None`` if it uses only the CPU."""
    devices = {meta.device for meta in recording.tensor_meta.values() if meta.device.type != "cpu"}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise Unreplayable(f"it runs on {' and '.join(sorted(map(str, devices)))}, not on the CPU or one CUDA device")
    return next(iter(devices), None)


def _external_key(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """Return the properties of an external tensor that must stay the same. On a GPU they include its address."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.is_cpu or tensor.data_ptr()
