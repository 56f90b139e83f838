"""The optimizer inside other libraries' wrappers, which hide our attributes."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from fusestep._compat.distributed import is_zero_redundancy


def unwrapped(optimizer: Any) -> Any:
    """Without accelerate's wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def innermost(optimizer: Any) -> Any:
    """The one that holds this rank's state, inside a ``ZeroRedundancyOptimizer`` too."""
    found = unwrapped(optimizer)
    return found.optim if is_zero_redundancy(found) else found
