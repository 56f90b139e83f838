"""A drop-in for ``torch.optim`` whose step is fused, guarded against bad gradients, and exactly resumable.

Start with ``AdamW`` or another named optimizer. ``FusedOptimizer`` explains the keywords that they share, and runs
update rules that you write with ``rule``. ``save``, ``load`` and ``CheckpointManager`` handle checkpoints, ``capture``
replays a training step as a CUDA graph, ``Loop`` drives a training loop, and ``estimate_memory`` compares the ways to
train with less GPU memory.
"""

from typing import TYPE_CHECKING

from torch.optim import Optimizer, lr_scheduler, swa_utils

from fusestep import _old_names, _torch_names, callbacks, functional, graph, rules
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
from fusestep.optim.adam_variants import Adamax, AdEMAMix, NAdam, RAdam, SparseAdam
from fusestep.optim.base import NoOpOptimizer
from fusestep.optim.builtin import SGD, Adagrad, Adam, AdamW, Adan, Lion, RMSprop
from fusestep.optim.classic import ASGD, Adadelta, Rprop
from fusestep.optim.estimate.plans import MemoryEstimate, PlanEstimate, estimate_memory
from fusestep.optim.factored import CAME, Adafactor
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.layerwise import LAMB, LARS, StableAdamW
from fusestep.optim.muon import Muon, NorMuon
from fusestep.optim.param_edits import replace_data, set_requires_grad
from fusestep.optim.prodigy import Prodigy
from fusestep.optim.schedule_free import ScheduleFreeAdamW
from fusestep.rules.rule import Rule, State, rule
from fusestep.train.capture.decorator import capture
from fusestep.train.capture.step import CapturedStep, CaptureStats
from fusestep.train.loop.loop import Loop

_old_names.register()
_torch_names.register()
if not TYPE_CHECKING:  # a type checker would take any name for a real one
    __getattr__ = _torch_names.explain_missing

__version__ = "0.1.0"

__all__ = [
    "ASGD",
    "CAME",
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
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
    "NAdam",
    "NoOpOptimizer",
    "NonFiniteGradient",
    "NorMuon",
    "Optimizer",
    "OutOfHostMemory",
    "ParameterRank",
    "PlanEstimate",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RecordingError",
    "Rprop",
    "Rule",
    "ScheduleFreeAdamW",
    "ShapeMismatch",
    "SparseAdam",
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
    "lr_scheduler",
    "replace_data",
    "rule",
    "rules",
    "save",
    "set_requires_grad",
    "swa_utils",
]
