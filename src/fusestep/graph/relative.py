"""Split a recording into its structure (a ``Graph``) and its concrete values (``Bindings``)."""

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
    """The concrete tensors, sizes, scalars and slice ranges for a replay of a ``Graph``.

    Get them from ``Graph.capture`` or ``Graph.bindings_for``. Do not edit them to fit a new shape, because sizes also
    hide in scalars, as in ``x / x.shape[0]``. Record the function again, and call ``bindings_for``.

    Attributes:
        tensors: The concrete id (a key of ``Runner.store``) of each input and output, by its relative id.
        shapes: The size of each dimension id. The first entry is always 1.
        scalars: The number for each ``Slot`` of the kind ``"scalars"``.
        ranges: The slice range for each ``Slot`` of the kind ``"ranges"``.
    """

    tensors: Mapping[int, int]
    shapes: tuple[int, ...]
    scalars: tuple[bool | int | float | complex, ...]
    ranges: tuple[SliceRange, ...]

    def to_json(self) -> str:
        """Return the bindings as JSON text, which ``from_json`` reads. It holds the tensors' ids, not their data.

        Raises:
            InvalidGraph: If the text would exceed 64 MiB.
        """
        return serial.write_bindings(self.tensors, self.shapes, self.scalars, self.ranges)

    @classmethod
    def from_json(cls, text: str | bytes) -> Bindings:
        """Return the bindings that ``to_json`` wrote.

        Args:
            text: The JSON, of at most 64 MiB.

        Raises:
            InvalidGraph: If the text is malformed, too long, or of a newer format version.
        """
        return cls(*serial.read_bindings(text))


@dataclass(frozen=True)
class Graph:
    """The structure of a recording, without its particular tensors, sizes, scalars and slice ranges.

    Build one with ``Graph.capture``. Tensors are renumbered from 0 in order of first use, which gives their *relative
    ids*. Equal sizes share a *dimension id*, and id 0 always means size 1. Each scalar and slice range becomes a
    ``Slot``. Dtypes, axes and other options stay in the graph, and strides are not recorded.

    Graphs are immutable, and equal if their structure is. ``len(graph)`` counts the operations, and ``print(graph)``
    lists them.

    Attributes:
        operations: The operations, in the order that they run.
        inputs: The relative ids of the tensors that a replay must be given, in order of first use.
        outputs: The relative ids of the tensors that are produced and survive, in order of production.

    Examples:
        >>> import torch
        >>> from fusestep.graph import Graph, record
        >>> def shrink(x, factor):
        ...     return (x * factor).sum(0)
        >>> graph, bindings = Graph.capture(record(shrink, torch.ones(3, 4), 0.5))
        >>> len(graph), graph.inputs, graph.outputs
        (2, (0,), (2,))
        >>> bindings.shapes, bindings.scalars
        ((1, 3, 4), (0.5,))

        The same graph fits a call with other sizes and scalars:

        >>> other = graph.bindings_for(record(shrink, torch.ones(8, 2), 3.0))
        >>> other.shapes, other.scalars
        ((1, 8, 2), (3.0,))
    """

    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def capture(cls, operations: Iterable[Operation]) -> tuple[Graph, Bindings]:
        """Split a recording into a graph and its bindings. No operation is run.

        Args:
            operations: A recording, as ``record`` returns it.

        Returns:
            The graph, and the bindings with which it repeats the recording.

        Raises:
            InvalidGraph: If an item is not an ``Operation``.
        """
        return cls._capture_with_ids(operations)[:2]

    @classmethod
    def _capture_with_ids(cls, operations: Iterable[Operation]) -> tuple[Graph, Bindings, list[int]]:
        """Return what ``capture`` does, and the concrete id of every tensor, indexed by relative id."""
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
        """Find the inputs and the outputs of a sequence of operations.

        An input is used but not produced; the tensor of an ``Init`` counts as one. An output is produced, and is
        neither consumed nor dropped.

        Args:
            operations: The operations of a recording or of a graph.

        Returns:
            The ids of the inputs in order of first use, and the ids of the outputs in order of production.
        """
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
        """Return the bindings with which this graph repeats another recording.

        Args:
            operations: A recording, as ``record`` returns it. Its tensors, sizes, scalars and slice ranges may differ
                from those of the recording that was captured.

        Raises:
            GraphMismatch: At the first operation that differs in structure, dtypes, tensor status, options, or the
                pattern of which sizes are equal.
        """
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
        """Check that the graph can be replayed. ``from_json`` and ``Runner.register`` call this.

        Raises:
            InvalidGraph: If an operator is unknown, arguments do not fit their operator's schema, a tensor is used
                after its end or produced twice, or ``inputs`` and ``outputs`` do not match the operations.
        """
        checks.check_operations(self.operations)
        if (tuple(self.inputs), tuple(self.outputs)) != self.classify(self.operations):
            raise InvalidGraph("the graph's inputs and outputs are not those of its operations")

    def to_json(self) -> str:
        """Return the graph as JSON text, which ``from_json`` reads in this and every later release.

        Raises:
            InvalidGraph: If the text would exceed 64 MiB, or the graph has an opaque operation, a ``torch.Generator``,
                a custom operator, or an operator that does more than compute with tensors, such as reading a file.
        """
        checks.check_portable(self.operations)
        return serial.write_graph(self.operations)

    @classmethod
    def from_json(cls, text: str | bytes) -> Graph:
        """Read a graph that ``to_json`` wrote, and check it.

        Only torch's own tensor operators are accepted, none that touches a file, and no part of the text becomes code.
        A graph can still ask for any amount of memory or time, so replay only graphs that you trust.

        Args:
            text: The JSON, of at most 64 MiB.

        Returns:
            A graph that has passed ``check``.

        Raises:
            InvalidGraph: If the text is malformed, too long or of a newer format version, names an operator that is
                not accepted, or fails ``check``.
        """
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
    """Assigns relative ids, dimension ids and slots in order of first use, and keeps the values that they replace."""

    def __init__(self) -> None:
        self.tensors: dict[int, int] = {}
        self.sizes: dict[int, int] = {1: 0}
        self.scalars: list[bool | int | float | complex] = []
        self.ranges: list[SliceRange] = []

    def relative(self, operand: Any) -> Any:
        """Return a recording's operand as it appears in the graph."""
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
