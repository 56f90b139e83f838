"""A drop-in for ``torch.optim`` whose step is fused, guarded against bad gradients, and exactly resumable.

Start with ``AdamW`` or another named optimizer. ``FusedOptimizer`` explains the keywords that they share, and runs
update rules that you write with ``rule``. ``save``, ``load`` and ``CheckpointManager`` handle checkpoints, ``capture``
replays a training step as a CUDA graph, ``Loop`` drives a training loop, and ``estimate_memory`` compares the ways to
train with less GPU memory.
"""

from fusestep import _old_names, callbacks, functional, graph, rules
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
    InvalidBindings,
    InvalidGraph,
    InvalidOption,
    InvalidParameter,
    InvalidRule,
    InvalidState,
    InvalidTensor,
    NonFiniteGradient,
    OutOfHostMemory,
    ParameterRank,
    RecordingError,
    ShapeMismatch,
    StepOverflow,
    UnfinishedStep,
    UnknownGraph,
    UnknownParameter,
    UnsupportedContent,
    UnsupportedFormat,
)
from fusestep.optim.base import NoOpOptimizer
from fusestep.optim.builtin import SGD, Adagrad, Adam, AdamW, Adan, Lion, RMSprop
from fusestep.optim.estimate.plans import MemoryEstimate, PlanEstimate, estimate_memory
from fusestep.optim.factored import CAME, Adafactor
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.layerwise import LAMB, LARS, StableAdamW
from fusestep.optim.muon import Muon, NorMuon
from fusestep.optim.param_edits import replace_data, set_requires_grad
from fusestep.optim.prodigy import Prodigy
from fusestep.rules.rule import Rule, State, rule
from fusestep.train.capture.decorator import capture
from fusestep.train.capture.step import CapturedStep, CaptureStats
from fusestep.train.loop.loop import Loop

_old_names.register()

__version__ = "0.1.0"

__all__ = [
    "CAME",
    "LAMB",
    "LARS",
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adan",
    "AliasPlacement",
    "CaptureStats",
    "CapturedStep",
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
    "InvalidBindings",
    "InvalidGraph",
    "InvalidOption",
    "InvalidParameter",
    "InvalidRule",
    "InvalidState",
    "InvalidTensor",
    "Lion",
    "Loop",
    "MemoryEstimate",
    "Muon",
    "NoOpOptimizer",
    "NonFiniteGradient",
    "NorMuon",
    "OutOfHostMemory",
    "ParameterRank",
    "PlanEstimate",
    "Prodigy",
    "RMSprop",
    "RecordingError",
    "Rule",
    "ShapeMismatch",
    "StableAdamW",
    "State",
    "StepOverflow",
    "UnfinishedStep",
    "UnknownGraph",
    "UnknownParameter",
    "UnsupportedContent",
    "UnsupportedFormat",
    "callbacks",
    "capture",
    "estimate_memory",
    "functional",
    "graph",
    "load",
    "replace_data",
    "rule",
    "rules",
    "save",
    "set_requires_grad",
]
