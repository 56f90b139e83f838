"""Callbacks for ``fusestep.Loop``: validation, early stopping, checkpoints, logs, and the base class for your own."""

from fusestep.train.loop.control import Checkpoints, EarlyStopping, Validation
from fusestep.train.loop.logs import CSV, TensorBoard
from fusestep.train.loop.loop import Callback

__all__ = ["CSV", "Callback", "Checkpoints", "EarlyStopping", "TensorBoard", "Validation"]
