"""Private access to ``GradScaler``, which looks for gradients only in ``.grad``."""

from __future__ import annotations

from torch import Tensor
from torch.amp import GradScaler

from fusestep._compat.stack import callers, instances


def some_scaler_has_scaled() -> bool:
    """Return whether there is a live ``GradScaler`` that has scaled a loss. This is slow."""
    return any(getattr(scaler, "_scale", None) is not None for scaler in instances(GradScaler))


def report_overflow(found: Tensor) -> None:
    """Tell the ``GradScaler`` whose ``step`` is on the stack whether gradients that it could not see overflowed."""
    for frame in callers():
        if frame.f_code is GradScaler.step.__code__:
            frame.f_locals["optimizer_state"]["found_inf_per_device"] = {found.device: found.float().reshape(())}
            return
