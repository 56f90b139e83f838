"""The optimizer step for PyTorch: fused, guarded and exactly resumable."""

from fusestep import graph
from fusestep.errors import (
    DeviceMismatch,
    FusestepError,
    FusestepWarning,
    GraphMismatch,
    GroupMismatch,
    InvalidOption,
    InvalidParameter,
    InvalidRule,
    InvalidState,
    InvalidTensor,
    NonFiniteGradient,
    ParameterRank,
    RecordingError,
    ShapeMismatch,
    UnknownParameter,
)
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.named import SGD, Adam, AdamW
from fusestep.rules.rule import Rule, State, rule

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "DeviceMismatch",
    "FusedOptimizer",
    "FusestepError",
    "FusestepWarning",
    "GraphMismatch",
    "GroupMismatch",
    "InvalidOption",
    "InvalidParameter",
    "InvalidRule",
    "InvalidState",
    "InvalidTensor",
    "NonFiniteGradient",
    "ParameterRank",
    "RecordingError",
    "Rule",
    "ShapeMismatch",
    "State",
    "UnknownParameter",
    "graph",
    "rule",
]
