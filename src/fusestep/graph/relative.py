"""Separate a recording into its structure (a graph) and its particulars (bindings)."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fusestep.errors import GraphMismatch, InvalidGraph
from fusestep.graph import checks, serial
from fusestep.graph.ir import Dimension, Drop, Init, Operation, Scalar, SliceRange, Slot, TensorRef


@dataclass(frozen=True)
class Bindings:
    """What makes a graph concrete.

    ``tensors`` maps the relative id of each input and output to a concrete id. ``shapes`` is indexed
    by dimension id, and ``scalars`` and ``ranges`` by slot.
    """

    tensors: Mapping[int, int]
    shapes: tuple[int, ...]
    scalars: tuple[bool | int | float | complex, ...]
    ranges: tuple[SliceRange, ...]

    def to_json(self) -> str:
        return serial.write_bindings(self.tensors, self.shapes, self.scalars, self.ranges)

    @classmethod
    def from_json(cls, text: str | bytes) -> Bindings:
        """Raises ``InvalidGraph`` for anything that ``to_json`` cannot have written."""
        return cls(*serial.read_bindings(text))


@dataclass(frozen=True)
class Graph:
    """Operations over relative ids, with the ids of the tensors that enter and that survive."""

    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def capture(cls, operations: Iterable[Operation]) -> tuple[Graph, Bindings]:
        """The graph of a recording, and the bindings that give the recording back. Executes nothing."""
        return cls._numbered(operations)[:2]

    @classmethod
    def _numbered(cls, operations: Iterable[Operation]) -> tuple[Graph, Bindings, list[int]]:
        """With the concrete id of every relative one."""
        numbering, operations = _Numbering(), list(operations)
        if not all(isinstance(operation, Operation) for operation in operations):
            raise InvalidGraph("a graph is made of the operations that record() returns")
        relative = tuple(
            replace(op, data=None) if isinstance(op, Init) else op
            for op in (operation.map(numbering.relative) for operation in operations)
        )
        inputs, outputs = cls.classify(relative)
        concrete = list(numbering.tensors)
        bindings = Bindings(
            tensors={key: concrete[key] for key in (*inputs, *outputs)},
            shapes=tuple(numbering.sizes),
            scalars=tuple(numbering.scalars),
            ranges=tuple(numbering.ranges),
        )
        return cls(relative, inputs, outputs), bindings, concrete

    @staticmethod
    def classify(operations: Iterable[Operation]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids of the inputs, in order of first use, and of the outputs, in order of production."""
        used: dict[int, None] = {}
        produced: dict[int, None] = {}
        ended: set[int] = set()
        for operation in operations:
            for ref in operation.tensors():
                produces = ref.status == "new" and not isinstance(operation, Init)
                (produced if produces else used).setdefault(ref.id)
                if ref.status == "consumed" or isinstance(operation, Drop):
                    ended.add(ref.id)
        inputs = tuple(key for key in used if key not in produced)
        return inputs, tuple(key for key in produced if key not in ended)

    def bindings_for(self, operations: Iterable[Operation]) -> Bindings:
        """The bindings of another recording with this structure. Raises ``GraphMismatch`` otherwise."""
        other, bindings = self.capture(operations)
        for index, (expected, recorded) in enumerate(itertools.zip_longest(self.operations, other.operations)):
            if expected != recorded:
                where = f" (at {recorded.location})" if recorded and recorded.location else ""
                raise GraphMismatch(
                    f"operation {index}{where} differs; capture a new graph for these operations\n"
                    f"  the graph has:     {expected or 'no more operations'}\n"
                    f"  the recording has: {recorded or 'no more operations'}",
                    index=index,
                    expected=expected,
                    found=recorded,
                )
        return bindings

    def check(self) -> None:
        """Raise ``InvalidGraph`` unless every operator is known and every tensor is used while it lives."""
        checks.check_operations(self.operations)
        if (tuple(self.inputs), tuple(self.outputs)) != self.classify(self.operations):
            raise InvalidGraph("the graph's inputs and outputs are not those of its operations")

    def to_json(self) -> str:
        """Refuses what could not be loaded: opaque operations, generators, and operators that are not torch's own."""
        checks.check_portable(self.operations)
        return serial.write_graph(self.operations)

    @classmethod
    def from_json(cls, text: str | bytes) -> Graph:
        """A checked graph of torch's own tensor operators, none of which touches a file."""
        operations = serial.read_graph(text)
        checks.check_portable(operations)
        graph = cls(operations, *cls.classify(operations))
        graph.check()
        return graph

    def __len__(self) -> int:
        return len(self.operations)

    def __str__(self) -> str:
        inputs, outputs = (", ".join(f"t{key}" for key in keys) for keys in (self.inputs, self.outputs))
        return "\n".join([f"graph({inputs}) -> ({outputs})", *(f"  {op}" for op in self.operations)])


class _Numbering:
    """Hands out relative ids, dimension ids and slots in order of first use."""

    def __init__(self) -> None:
        self.tensors: dict[int, int] = {}
        self.sizes: dict[int, int] = {1: 0}
        self.scalars: list[bool | int | float | complex] = []
        self.ranges: list[SliceRange] = []

    def relative(self, operand: Any) -> Any:
        if isinstance(operand, TensorRef):
            key = self.tensors.setdefault(operand.id, len(self.tensors))
            return TensorRef(key, tuple(map(self._dimension, operand.shape)), operand.dtype, operand.status)
        if isinstance(operand, Dimension):
            return Dimension(self._dimension(operand.value))
        if isinstance(operand, Scalar):
            self.scalars.append(operand.value)
            return Slot("scalars", len(self.scalars) - 1)
        if isinstance(operand, SliceRange):
            self.ranges.append(operand)
            return Slot("ranges", len(self.ranges) - 1)
        return operand

    def _dimension(self, size: int) -> int:
        return self.sizes.setdefault(size, len(self.sizes))
