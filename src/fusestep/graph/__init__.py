"""Record tensor code as a small graph of torch operators, and replay it with other tensors, sizes and scalars.

``record`` runs a function and returns a *recording*: its operations, with concrete tensor ids, sizes and scalars.
``Graph.capture`` splits a recording into a ``Graph``, which keeps only the structure, and ``Bindings``, which keep the
concrete values. A ``Runner`` replays a graph with any bindings that fit it. These graphs are not CUDA graphs.

In the source, read ``ir.py`` first, then ``recorder.py``, ``relative.py`` and ``runner.py``.
"""

from fusestep.graph.ir import Dimension, Drop, Hooks, Init, Opaque, Operation, Scalar, SliceRange, Slot, TensorRef
from fusestep.graph.recorder import record, run_opaque, tensor_id
from fusestep.graph.relative import Bindings, Graph
from fusestep.graph.runner import GraphId, Runner

__all__ = [
    "Bindings",
    "Dimension",
    "Drop",
    "Graph",
    "GraphId",
    "Hooks",
    "Init",
    "Opaque",
    "Operation",
    "Runner",
    "Scalar",
    "SliceRange",
    "Slot",
    "TensorRef",
    "record",
    "run_opaque",
    "tensor_id",
]
