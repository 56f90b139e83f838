"""Callbacks for ``fusestep.Loop``."""

from fusestep.train.loop.control import Checkpoints, EarlyStopping, Validation
from fusestep.train.loop.logs import CSV, TensorBoard
from fusestep.train.loop.loop import Callback

__all__ = ["CSV", "Callback", "Checkpoints", "EarlyStopping", "TensorBoard", "Validation"]
