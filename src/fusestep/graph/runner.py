"""Replay registered graphs over a store of tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NewType

from torch import Tensor
from torch.autograd.graph import increment_version

from fusestep._compat.dispatch import below_autograd
from fusestep.errors import InvalidBindings, InvalidGraph, UnknownGraph
from fusestep.graph.codegen import generate
from fusestep.graph.ir import Dimension, Drop, Init, Opaque, Operation, SliceRange, Slot, TensorRef
from fusestep.graph.recorder import tensor_id
from fusestep.graph.relative import Bindings, Graph

GraphId = NewType("GraphId", int)
"""The id of a registered graph: an ``int`` that ``Runner.register`` returns, and that only that runner knows."""

#: Shared by all runners, so that one runner's id is unknown to another.
_next_id = itertools.count(1)


class Runner:
    """Replays graphs on the tensors in its store.

    Put the inputs in the store with ``add`` and ``add_data``, ``register`` a graph once, and then ``replay`` it with
    any bindings that fit.

    Attributes:
        store: A dict from concrete ids (see ``tensor_id``) to tensors. A replay reads its inputs from it and adds its
            outputs to it. It keeps its tensors alive, so delete those that you no longer need.

    Examples:
        >>> import torch
        >>> from fusestep.graph import Graph, Runner, record
        >>> graph, _ = Graph.capture(record(torch.mul, torch.ones(2), 2.0))
        >>> runner = Runner()
        >>> graph_id = runner.register(graph)
        >>> x = torch.ones(3)
        >>> bindings = graph.bindings_for(record(torch.mul, x, 5.0))
        >>> runner.add(x)
        >>> runner.replay(graph_id, bindings)
        (tensor([5., 5., 5.]),)
        >>> runner.release(graph_id)
    """

    def __init__(self) -> None:
        self.store: dict[int, Tensor] = {}
        self._graphs: dict[GraphId, _RegisteredGraph] = {}

    def add(self, *tensors: Tensor) -> None:
        """Put tensors in the store, each under its ``tensor_id``.

        Args:
            *tensors: The tensors. They are not copied, so a graph that writes to its inputs changes them.
        """
        self.store.update({tensor_id(tensor): tensor for tensor in tensors})

    def add_data(self, operations: Iterable[Operation]) -> None:
        """Put the data of a recording's ``Init`` operations in the store, such as that of ``torch.tensor([1.0])``.

        Args:
            operations: A recording, as ``record`` returns it. A graph's operations hold no data.
        """
        for operation in operations:
            if isinstance(operation, Init) and operation.data is not None:
                self.store[operation.results[0].id] = operation.data

    def register(self, graph: Graph) -> GraphId:
        """Check a graph, and generate the function that replays it.

        Args:
            graph: A graph from ``Graph.capture`` or ``Graph.from_json``.

        Returns:
            The id to pass to ``replay`` and ``release``. Only this runner knows it.

        Raises:
            InvalidGraph: If ``graph`` is not a ``Graph``, or fails ``Graph.check``.
        """
        if not isinstance(graph, Graph):
            raise InvalidGraph(f"a runner takes a Graph, not a {type(graph).__name__}; see Graph.capture")
        graph.check()
        key = GraphId(next(_next_id))
        self._graphs[key] = _RegisteredGraph(graph)
        return key

    def release(self, graph_id: GraphId) -> None:
        """Forget a registered graph. The tensors in the store stay.

        Args:
            graph_id: An id that ``register`` returned.

        Raises:
            UnknownGraph: If the id was released already, or is not this runner's.
        """
        self._find(graph_id)
        del self._graphs[graph_id]

    def replay(self, graph_id: GraphId, bindings: Bindings) -> tuple[Tensor, ...]:
        """Run a registered graph outside autograd, and both store and return its outputs.

        Each intermediate tensor is freed after its last use. The id and the bindings are checked before anything runs.
        A graph has no strides, however: an operator that cannot take a stored tensor's layout, or sizes that no
        recording gave, raises torch's own error partway through the replay.

        Args:
            graph_id: An id that ``register`` returned.
            bindings: The tensors, sizes, scalars and slice ranges to use, from ``Graph.capture`` or
                ``Graph.bindings_for``. Every input must be in the store.

        Returns:
            The output tensors, in the order of ``Graph.outputs``.

        Raises:
            UnknownGraph: If the id was released, or is not this runner's.
            InvalidBindings: If a tensor, size, scalar or range is missing or malformed, or a stored tensor has
                another shape or dtype than the bindings and the graph require.
        """
        registered = self._find(graph_id)
        inputs = registered.inputs_from(self.store, bindings)
        for hooks in registered.hooks:
            hooks.before()
        with below_autograd():
            results = registered.function(inputs, bindings.shapes, bindings.scalars, bindings.ranges)
        increment_version([inputs[index] for index in registered.written_inputs if not inputs[index].is_inference()])
        for key in registered.consumed_inputs:
            self.store.pop(bindings.tensors[key], None)
        self.store.update(
            (bindings.tensors[key], tensor) for key, tensor in zip(registered.result_ids, results, strict=False)
        )
        for hooks in registered.hooks:
            hooks.after()
        return results[: len(registered.graph.outputs)]

    def _find(self, graph_id: GraphId) -> _RegisteredGraph:
        if not isinstance(graph_id, int) or graph_id not in self._graphs:
            raise UnknownGraph(f"this runner has no graph {graph_id!r}; it was released, or never registered here")
        return self._graphs[graph_id]


class _RegisteredGraph:
    """A graph with its generated function, and the facts that a replay needs, worked out once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.hooks = [operation.hooks for operation in graph.operations if isinstance(operation, Opaque)]
        self._first_refs: dict[int, TensorRef] = {}
        self._binding_counts = {"shapes": 1, "scalars": 0, "ranges": 0}
        bases: dict[int, int] = {}  # maps each view to the tensor that owns its memory
        written, ended, from_init = set(), set(), set()
        for operation in graph.operations:
            refs = list(operation.tensors())
            for ref in refs:
                self._first_refs.setdefault(ref.id, ref)
            sizes = [*(size for ref in refs for size in ref.shape), *(d.value for d in operation.operands(Dimension))]
            uses = [("shapes", max(sizes, default=0)), *((s.kind, s.index) for s in operation.operands(Slot))]
            for kind, index in uses:
                self._binding_counts[kind] = max(self._binding_counts[kind], index + 1)
            for viewed in operation.operands(TensorRef, operation.views)[:1]:
                bases.update((ref.id, bases.get(viewed.id, viewed.id)) for ref in operation.results)
            written |= {bases.get(ref.id, ref.id) for ref in operation.operands(TensorRef, operation.writes)}
            ended |= {ref.id for ref in refs if ref.status == "consumed" or isinstance(operation, Drop)}
            from_init |= {ref.id for ref in refs if isinstance(operation, Init)}
        #: Positions of the inputs that change in place, directly or through a view. A replay increments their versions.
        self.written_inputs = [index for index, key in enumerate(graph.inputs) if key in written - from_init]
        #: Ids of the inputs that a replay removes from the store. The data of an ``Init`` stays, for the next replay.
        self.consumed_inputs = ended.intersection(graph.inputs) - from_init
        #: Ids of the tensors that a replay stores: the outputs, and then the ``Init`` tensors that survive.
        self.result_ids = (*graph.outputs, *sorted(from_init - ended))
        self.function = generate(graph.operations, graph.inputs, self.result_ids)

    def inputs_from(self, store: Mapping[int, Tensor], bindings: Bindings) -> list[Tensor]:
        """Check the bindings, and return the graph's input tensors from the store."""
        if not isinstance(bindings, Bindings):
            raise InvalidBindings(f"a replay takes Bindings, not a {type(bindings).__name__}")
        are_sequences = all(isinstance(getattr(bindings, kind), Sequence) for kind in self._binding_counts)
        if not are_sequences or not isinstance(bindings.tensors, Mapping):
            raise InvalidBindings("bindings have a dict of tensors, and sequences of shapes, scalars and ranges")
        for kind, count in self._binding_counts.items():
            if len(getattr(bindings, kind)) != count:
                raise InvalidBindings(
                    f"the graph needs {count} {kind}, but the bindings have {len(getattr(bindings, kind))}"
                )
        if bindings.shapes[0] != 1 or not all(type(size) is int and size >= 0 for size in bindings.shapes):
            raise InvalidBindings(f"shapes must be whole numbers that start with 1, not {bindings.shapes}")
        if not all(isinstance(value, int | float | complex) for value in bindings.scalars):
            raise InvalidBindings(f"scalars must be numbers, not {bindings.scalars}")
        if not all(map(_is_range, bindings.ranges)):
            raise InvalidBindings(f"each range must be a SliceRange with a step above 0, not {bindings.ranges}")
        if unbound := [f"t{key}" for key in (*self.graph.inputs, *self.graph.outputs) if key not in bindings.tensors]:
            raise InvalidBindings(f"the bindings have no tensor for {', '.join(unbound)}")

        inputs = []
        for key in self.graph.inputs:
            tensor, ref = store.get(bindings.tensors[key]), self._first_refs[key]
            shape = tuple(bindings.shapes[size] for size in ref.shape)
            if not isinstance(tensor, Tensor):
                raise InvalidBindings(f"t{key} is bound to the id {bindings.tensors[key]}, which is not in the store")
            if (tuple(tensor.shape), tensor.dtype) != (shape, ref.dtype):
                actual = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
                raise InvalidBindings(f"t{key} must be {ref.dtype} of shape {shape}, but the stored tensor is {actual}")
            inputs.append(tensor)
        return inputs


def _is_range(value: object) -> bool:
    if not isinstance(value, SliceRange) or not isinstance(value.step, int):
        return False
    return value.step > 0 and isinstance(value.start, int | None) and isinstance(value.end, int | None)
