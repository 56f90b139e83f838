"""Record tensor code into a small graph that does not depend on sizes, scalars or particular tensors, and replay it."""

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
