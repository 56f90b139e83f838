"""Record tensor code into a small graph that does not depend on sizes, scalars or particular tensors."""

from fusestep.graph.ir import Dimension, Drop, Init, Operation, Scalar, SliceRange, Slot, TensorRef
from fusestep.graph.recorder import record, tensor_id
from fusestep.graph.relative import Bindings, Graph

__all__ = [
    "Bindings",
    "Dimension",
    "Drop",
    "Graph",
    "Init",
    "Operation",
    "Scalar",
    "SliceRange",
    "Slot",
    "TensorRef",
    "record",
    "tensor_id",
]
