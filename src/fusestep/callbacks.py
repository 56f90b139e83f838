"""Callbacks for ``fusestep.Loop``."""

from fusestep.train.loop.callback import Callback
from fusestep.train.loop.control import Checkpoints, EarlyStopping, Validation
from fusestep.train.loop.logs import CSV, TensorBoard

__all__ = ["CSV", "Callback", "Checkpoints", "EarlyStopping", "TensorBoard", "Validation"]
