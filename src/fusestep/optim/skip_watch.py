"""Warn when a run does nothing but skip its steps, without waiting for a GPU."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from fusestep.compiler.passes import CONTROL
from fusestep.errors import FusestepWarning

#: The count of updates is copied to the host once in this many steps.
_PERIOD = 25
#: How many skips in a row are too many. A dynamic loss scale reaches its floor after at most 24.
_LIMIT = 50
#: The same under a ``GradScaler``, whose float32 scale may need up to 128 halvings to come down.
_LIMIT_WITH_SCALER = 150


class SkipWatch:
    """Compares the steps that the host has launched with the updates that the device has counted."""

    def __init__(self) -> None:
        self._steps = 0
        #: The copy that is under way: the step after which it was queued, its target, and on a GPU its end.
        self._copy: tuple[int, Tensor, torch.cuda.Event | None] | None = None
        #: The last count that was read, the step after which it was first seen, and whether it has been warned of.
        self._count, self._since, self._warned = -1, 0, False

    def note_step(self, control: Tensor, has_scaler: bool) -> None:
        """Call this after each step that had gradients, with the guard's control tensor."""
        is_due = self._steps % _PERIOD == 0
        self._steps += 1
        if not (is_due or self._copy) or (control.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if self._copy is None:
            target = control.to("cpu", non_blocking=control.is_cuda, copy=True)
            end = torch.cuda.current_stream(control.device).record_event() if control.is_cuda else None
            self._copy = self._steps, target, end
        step, target, end = self._copy
        if end is None or end.query():
            self._copy = None
            self._compare(step, int(target[CONTROL.index("step_count")]), _LIMIT_WITH_SCALER if has_scaler else _LIMIT)

    def _compare(self, step: int, count: int, limit: int) -> None:
        if count != self._count:
            self._count, self._since, self._warned = count, step, False
        elif step - self._since >= limit and not self._warned:
            self._warned = True
            message = (
                f"the optimizer has skipped at least {step - self._since} steps in a row for NaN or infinite "
                f"gradients, so nothing has been learned since update {count}. Check the data, the loss and the "
                'learning rate; nonfinite="raise" names the parameters'
            )
            warnings.warn(message, FusestepWarning, stacklevel=2)
