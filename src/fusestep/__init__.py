"""The optimizer step for PyTorch: fused, guarded and exactly resumable."""

from fusestep import functional, graph
from fusestep.checkpoint.api import CheckpointInfo, load, save
from fusestep.checkpoint.manager import CheckpointManager
from fusestep.errors import (
    AliasPlacement,
    CheckpointError,
    CheckpointIOError,
    CheckpointMismatch,
    CheckpointNotFound,
    DamagedCheckpoint,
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
    StepOverflow,
    UnknownParameter,
    UnsupportedContent,
    UnsupportedFormat,
)
from fusestep.optim.base import NoOpOptimizer
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.named import SGD, Adagrad, Adam, AdamW, Adan, Lion, RMSprop
from fusestep.optim.parameters import replace_data, set_requires_grad
from fusestep.rules.rule import Rule, State, rule

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adan",
    "AliasPlacement",
    "CheckpointError",
    "CheckpointIOError",
    "CheckpointInfo",
    "CheckpointManager",
    "CheckpointMismatch",
    "CheckpointNotFound",
    "DamagedCheckpoint",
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
    "Lion",
    "NoOpOptimizer",
    "NonFiniteGradient",
    "ParameterRank",
    "RMSprop",
    "RecordingError",
    "Rule",
    "ShapeMismatch",
    "State",
    "StepOverflow",
    "UnknownParameter",
    "UnsupportedContent",
    "UnsupportedFormat",
    "functional",
    "graph",
    "load",
    "replace_data",
    "rule",
    "save",
    "set_requires_grad",
]
