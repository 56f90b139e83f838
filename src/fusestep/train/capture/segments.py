"""A recording, cut into generated functions and fused steps, with the checks that say when it applies."""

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
from fusestep.train.capture.dataflow import Flow, Origin
from fusestep.train.capture.numbers import Formula
from fusestep.train.capture.python_state import value_key
from fusestep.train.capture.tracer import UNTOUCHED, Recording, Unreplayable

#: Tensors by relative id.
Values = dict[int, Tensor]


@dataclass(frozen=True)
class Code:
    """A CUDA graph can hold ``device`` code. ``host`` code must be run from Python on every call."""

    kind: Literal["device", "host"]
    function: Function
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Script:
    """Raises ``Unreplayable`` if no replay could stand for the recording."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.flow = flow = Flow(recording)
        for operation in flow.operations[:-1]:
            if type(operation) is Operation and "." in operation.operator and operator_of(operation) is None:
                raise Unreplayable(f"{operation.operator} is no ordinary operator (at {operation.location})")
        self.device = _only_accelerator(recording)
        scalars: Sequence[Any] = recording.bindings.scalars
        self._formulas = {i: s for i, s in enumerate(scalars) if isinstance(s, Formula)}
        self._outside = {key: _form(tensor()) for key, tensor in recording.outside.items()}
        if None in self._outside.values():
            raise Unreplayable("it replaces a tensor from outside, or makes one where a recording cannot see")

        checks = flow.checks()
        self._expected = [value_key(recording.reads[index]) for index in checks if index in recording.reads]
        self._check = _code("host", [flow.operations[index] for index in checks], set()) if checks else None
        lines = [*recording.conditions.values(), *(flow.operations[i].location for i in checks if i in recording.reads)]
        #: The last line whose outcome the recording depends on.
        self.depends_on = lines[-1] if lines else None

        *self.live, last = flow.live()
        end = dict(flow.operations[last].arguments)
        self.results: tuple[Any, ...] = end["results"]
        #: The gradient that a parameter is left with, by its position. Those that the step leaves alone are absent.
        self.gradients: dict[int, TensorRef | None] = {i: g for i, g in enumerate(end["grads"]) if g != UNTOUCHED}
        self.written = flow.written_inputs(i for i in self.live if not isinstance(flow.operations[i], Opaque))
        #: Gradients that are cast straight into memory which the player supplies: the cast's result, and the gradient.
        self.placed = {} if self.device is None else flow.final_casts(self.live)
        self.parts = self._cut({ref.id for ref in flow.operations[last].tensors()})

    def inputs(self, leaves: Sequence[Any], parameters: Sequence[Tensor]) -> Values | None:
        """``None`` if a tensor from outside has been freed, moved or reshaped."""
        values: dict[int, Any] = dict(self.recording.data)
        for key, (kind, position) in self.recording.sources.items():
            if kind == "parameter":
                values[key] = parameters[position]
            elif kind == "outside":
                values[key] = tensor = self.recording.outside[key]()
                if _form(tensor) != self._outside[key]:
                    return None
            else:
                values[key] = leaves[position] if kind == "argument" else parameters[position].grad
        return values

    def scalars(self, leaves: Sequence[Any], values: Values) -> Sequence[Any] | None:
        """This call's scalars, or ``None`` if its Python would not go the way that the recording went."""
        scalars: Any = self.recording.bindings.scalars
        try:
            if any(value_key(formula.evaluate(leaves)) != value for formula, value in self.recording.conditions):
                return None
            if self._formulas:
                scalars = list(scalars)
                for index, formula in self._formulas.items():
                    scalars[index] = formula.evaluate(leaves)
            if self._check is not None:
                with below_autograd():
                    if list(map(value_key, self.run(self._check, dict(values), scalars))) != self._expected:
                        return None
        except (ArithmeticError, ValueError, TypeError, IndexError, RuntimeError):
            return None  # the body raises it too, if it gets that far
        return scalars  # type: ignore[no-any-return]

    def run(self, code: Code, values: Values, scalars: Sequence[Any]) -> tuple[Any, ...]:
        """Adds the code's outputs to ``values``, and returns the numbers that it read."""
        bindings = self.recording.bindings
        results = code.function([values[key] for key in code.inputs], bindings.shapes, scalars, bindings.ranges)
        values.update(zip(code.outputs, results, strict=False))
        return results[len(code.outputs) :]

    def result(self, values: Values, scalars: Sequence[Any]) -> Any:
        leaves = [resolve(leaf, values, scalars) for leaf in self.results]
        plain = (leaf.detach() if isinstance(leaf, Tensor) and leaf.requires_grad else leaf for leaf in leaves)
        return pytree.rebuild(self.recording.structure, plain)

    def empty(self, ref: TensorRef) -> Tensor:
        """New memory, laid out as that tensor was."""
        shape, fact = [self.recording.bindings.shapes[size] for size in ref.shape], self.recording.facts[ref.id]
        return torch.empty_strided(shape, fact.strides, dtype=ref.dtype, device=fact.device)

    def _cut(self, wanted: set[int]) -> list[Code | Opaque]:
        operations = [self.flow.operations[index] for index in self.live]
        kinds = [
            (_into_place(o) if o.results and o.results[0].id in self.placed else o, k)
            for o, k in self._kinds(operations)
        ]
        runs = [(kind, [o for o, _ in run]) for kind, run in itertools.groupby(kinds, lambda p: p[1])]
        parts: list[Code | Opaque] = []
        for kind, run in reversed(runs):
            if kind == "step":
                parts += [operation for operation in reversed(run) if isinstance(operation, Opaque)]
            else:
                parts.append(_code(kind, run, wanted))
            wanted = wanted | {ref.id for operation in run for ref in operation.operands(TensorRef)}
        return parts[::-1]

    def _kinds(self, operations: list[Operation]) -> list[tuple[Operation, Any]]:
        facts, flow = self.recording.facts, self.flow
        # Attention returns its random seed on the CPU, except while a CUDA graph is being captured.
        seeds: set[int] = set()
        kinds = []
        for operation in operations:
            kind = "step" if isinstance(operation, Opaque) else "host" if self.device is None else "device"
            if kind == "device":
                refs = list(operation.tensors())
                on_host = [r for r in refs if facts[r.id].device != self.device and flow.root[r.id] not in seeds]
                fresh = [ref for ref in operation.results if facts[ref.id].device == self.device]
                if fresh and on_host and all(ref.status == "new" for ref in on_host):
                    seeds.update(flow.root[ref.id] for ref in on_host)
                    on_host = []
                changing = any(flow.origin[flow.root[ref.id]] != Origin.CONSTANT for ref in on_host)
                mixed = 0 < len(on_host) < len(refs)
                copies = any(ref.shape or ref in operation.results for ref in on_host) or _may_copy(operation)
                if changing or (mixed and copies) or flow.has_formula(operation) or _uses_a_plan(operation):
                    kind = "host"
            kinds.append((operation, kind))
        return kinds


def resolve(operand: Any, values: Values, scalars: Sequence[Any]) -> Any:
    if type(operand) is TensorRef:
        return values[operand.id]
    if type(operand) is tuple:
        return [values[item.id] if type(item) is TensorRef else resolve(item, values, scalars) for item in operand]
    return scalars[operand.index] if type(operand) is Slot else operand


def _code(kind: Literal["device", "host"], operations: list[Operation], wanted: set[int]) -> Code:
    inputs: dict[int, None] = {}
    made: dict[int, None] = {}
    for operation in operations:
        for ref in operation.tensors():
            if ref.id not in made and (ref.status != "new" or isinstance(operation, Init)):
                inputs[ref.id] = None
            if ref.status == "new":
                made[ref.id] = None
    outputs = tuple(key for key in made if key in wanted)
    return Code(kind, generate(operations, tuple(inputs), outputs), tuple(inputs), outputs)


def _into_place(cast: Operation) -> Operation:
    target = replace(cast.results[0], status="read")
    arguments = ("self", target), ("src", dict(cast.arguments)["self"])
    return Operation("aten.copy_.default", arguments, (target,), ("self",), location=cast.location)


def _may_copy(operation: Operation) -> bool:
    """Arithmetic passes a scalar of the CPU to its kernel by value. Other operators may copy it over."""
    return torch.Tag.pointwise not in getattr(operator_of(operation), "tags", ()) or "where" in operation.operator


def _uses_a_plan(operation: Operation) -> bool:
    """cuFFT's tables belong to torch's cache of plans, which may drop them while a CUDA graph points to them."""
    return operation.operator.startswith("aten._fft_")


def _only_accelerator(recording: Recording) -> torch.device | None:
    devices = {fact.device for fact in recording.facts.values() if fact.device.type != "cpu"}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise Unreplayable(f"it runs on {' and '.join(sorted(map(str, devices)))}, not on the CPU or one CUDA device")
    return next(iter(devices), None)


def _form(tensor: Tensor | None) -> tuple[Any, ...] | None:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.is_cpu or tensor.data_ptr()
