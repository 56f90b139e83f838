"""Cut a recording into segments that a player can run, and check on each call whether the recording applies.

A *segment* is either a run of operators, generated as one Python function, or a fused step. A *player*
(``HostPlayer`` or ``CudaPlayer``) runs the segments in order.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fusestep._compat.dispatch import below_autograd
from fusestep.graph.codegen import Function, generate, operator_of
from fusestep.graph.ir import FunctionCall, Init, Opaque, Operation, Slot, TensorRef
from fusestep.train.capture import pytree
from fusestep.train.capture.dataflow import Dataflow, Dependence
from fusestep.train.capture.numbers import Formula
from fusestep.train.capture.tracer import UNTOUCHED, Recording, Unreplayable
from fusestep.train.capture.values import value_key

#: The tensors of one replay, by their relative ids in the recording.
Values = dict[int, Tensor]
Kind = Literal["device", "host"]

#: On a GPU, a segment ends whenever one of this many shares of the gradients is finished, so that it can be put away.
_GRADIENT_SHARES = 16


@dataclass(frozen=True)
class CodeSegment:
    """A run of operators as one generated function, with the ids of the tensors that it takes and returns.

    A CUDA graph can hold a ``device`` segment. A ``host`` segment must be run from Python on every call.
    """

    kind: Kind
    function: Function
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    #: The inputs that an earlier segment made, and that nothing needs after this one.
    consumed: frozenset[int] = frozenset()
    #: The ``fresh_gradients`` that only a fused step or the return uses after this segment.
    finished: tuple[int, ...] = ()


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
            self._generate("host", [dataflow.operations[index] for index in checks], set()) if checks else None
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
        self.written_before_step = dataflow.written_inputs(i for i in self.live_indices if i < dataflow.first_step)
        #: The generators that the operations are passed as arguments.
        self.explicit_generators = list(
            dict.fromkeys(g for o in dataflow.operations for g in o.operands(torch.Generator))
        )
        incoming = {position for kind, position in recording.sources.values() if kind == "gradient"}
        #: The positions of the parameters whose ``.grad`` the step replaces without reading it.
        self.overwritten = [position for position in self.gradients if position not in incoming]
        #: The gradients that the step makes from nothing, in memory of their own, each as its parameter's only one.
        self.fresh_gradients = self._find_fresh_gradients(incoming) if self.device else {}
        self.segments = self._cut(last)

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
        inputs = (values.pop(key) if key in segment.consumed else values[key] for key in segment.inputs)
        results = segment.function(inputs, bindings.shapes, scalars, bindings.ranges)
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

    def _find_fresh_gradients(self, incoming: set[int]) -> dict[int, TensorRef]:
        sources, dataflow = self.recording.sources, self.dataflow
        by_parameter: dict[Any, dict[int, TensorRef]] = defaultdict(dict)
        pairs: list[tuple[Any, TensorRef | None]] = list(self.gradients.items())
        for step in (dict(o.arguments) for o in dataflow.operations if isinstance(o, Opaque)):
            pairs += [
                (sources[param.id].position, grad) for param, grad in zip(step["params"], step["grads"], strict=True)
            ]
        for position, grad in pairs:
            if grad is not None:
                by_parameter[position][grad.id] = grad
        root_uses = Counter(dataflow.root[key] for grads in by_parameter.values() for key in grads)
        root_uses.update(dataflow.input_roots)
        return {
            key: grad
            for position, grads in by_parameter.items()
            for key, grad in grads.items()
            if len(grads) == 1 and position not in incoming and root_uses[dataflow.root[key]] == 1
        }

    def _gradient_shares(self) -> dict[int, tuple[int, ...]]:
        """Group the fresh gradients in the order that they are finished, by the operation that ends each group."""
        shapes, last_uses = self.recording.bindings.shapes, self.dataflow.last_uses(self.live_indices)
        sizes = {key: math.prod(shapes[size] for size in ref.shape) for key, ref in self.fresh_gradients.items()}
        finished_by: dict[int, list[int]] = defaultdict(list)
        for key in sizes:
            finished_by[last_uses[self.dataflow.root[key]]].append(key)
        shares, pending, share_size = {}, [], sum(sizes.values()) / _GRADIENT_SHARES
        for index in (ends := sorted(finished_by)):
            pending += finished_by[index]
            if sum(map(sizes.__getitem__, pending)) >= share_size or index == ends[-1]:
                shares[index], pending = tuple(pending), []
        return shares

    def _cut(self, last: int) -> list[CodeSegment | Opaque]:
        """Group the live operations into segments. ``last`` is the index of ``RETURN``."""
        shares = self._gradient_shares()
        runs: list[tuple[Any, list[Operation], tuple[int, ...]]] = []
        for index, operation, kind in self._classify(last):
            if not runs or runs[-1][0] != kind or kind == "step" or runs[-1][2]:
                runs.append((kind, [], ()))
            runs[-1][1].append(operation)
            if index in shares:
                runs[-1] = kind, runs[-1][1], shares[index]
        needed_later = {ref.id for ref in self.dataflow.operations[last].tensors()}
        segments: list[Any] = []
        for kind, run, finished in reversed(runs):
            segments.append(run[0] if kind == "step" else self._generate(kind, run, needed_later, finished))
            needed_later = needed_later | {ref.id for operation in run for ref in operation.operands(TensorRef)}
        return segments[::-1]

    def _classify(self, last: int) -> Iterator[tuple[int | None, Operation, str]]:
        """Yield each operation of a replay with its index and its kind of segment: ``step``, ``device`` or ``host``.

        The calls that save and restore the random state are among them, with no index.
        """
        random_use = self.recording.random_use
        state_calls, seeds = random_use.saves_and_restores(), set[int]()
        for index in (*self.live_indices, last):
            for call in state_calls.get(index, ()):
                yield None, call, "host" if call.needs_host or self.device is None else "device"
            if isinstance(operation := self.dataflow.operations[index], Opaque):
                yield index, operation, "step"
            elif index != last:
                on_host = self.device is None or (index, torch.default_generator) in random_use.draws
                on_host = on_host or self._stays_out_of_graph(operation, seeds)
                if on_host and any((index, generator) in random_use.draws for generator in random_use.advances):
                    where = operation.location
                    raise Unreplayable(f"it rewinds the random state, and draws where no CUDA graph can (at {where})")
                yield index, operation, "host" if on_host else "device"

    def _stays_out_of_graph(self, operation: Operation, seeds: set[int]) -> bool:
        """Return whether an operation must run between two CUDA graphs.

        It must if it uses a CPU tensor that is not constant, may copy between the CPU and the GPU, takes a changing
        number, or is a Fourier transform. Attention returns its random seed on the CPU, except while a CUDA graph is
        being captured, so such results do not count. ``seeds`` collects their roots.
        """
        if isinstance(operation, FunctionCall) and operation.needs_host:
            return True
        tensor_meta, dataflow = self.recording.tensor_meta, self.dataflow
        refs = list(operation.tensors())
        on_host = [r for r in refs if tensor_meta[r.id].device != self.device and dataflow.root[r.id] not in seeds]
        gpu_results = [ref for ref in operation.results if tensor_meta[ref.id].device == self.device]
        if gpu_results and on_host and all(ref.status == "new" for ref in on_host):
            seeds.update(dataflow.root[ref.id] for ref in on_host)
            on_host = []
        changing = any(dataflow.dependence[dataflow.root[ref.id]] != Dependence.CONSTANT for ref in on_host)
        mixed = 0 < len(on_host) < len(refs)
        copies = any(ref.shape or ref in operation.results for ref in on_host) or _may_copy(operation)
        return changing or (mixed and copies) or dataflow.has_formula(operation) or _uses_cufft_plan(operation)

    def _generate(
        self, kind: Kind, operations: list[Operation], needed_later: set[int], finished: tuple[int, ...] = ()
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
        consumed = frozenset(inputs.keys() - needed_later - self.recording.sources.keys())
        function = generate(operations, tuple(inputs), outputs)
        return CodeSegment(
            kind, function, tuple(inputs), outputs, consumed, tuple(k for k in finished if k in needed_later)
        )


def resolve(operand: Any, values: Values, scalars: Sequence[Any]) -> Any:
    """Return the tensor, scalar or list that a recorded operand stands for in this call."""
    if type(operand) is TensorRef:
        return values[operand.id]
    if type(operand) is tuple:
        return [values[item.id] if type(item) is TensorRef else resolve(item, values, scalars) for item in operand]
    return scalars[operand.index] if type(operand) is Slot else operand


def fill_from(target: Tensor, source: Tensor) -> None:
    """Copy ``source`` into ``target``, which may be an expanded tensor."""
    if 0 in (strides := target.stride()):  # ``copy_`` refuses a target whose elements overlap
        index = tuple(slice(None if stride else 1) for stride in strides)
        target, source = target[index], source[index]
    target.copy_(source)


def _may_copy(operation: Operation) -> bool:
    """Return whether the operator may copy a 0-dim CPU tensor to the GPU. Arithmetic passes it by value instead."""
    if isinstance(operation, FunctionCall):  # as compiled code does, or else it has ``needs_host``
        return False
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
