"""The class of ``optimizer.state``."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor

from fusestep._compat.distributed import unflattening_optimizer


class StateMap(defaultdict[Tensor, dict[str, Any]]):
    """``optimizer.state``. Always true: distributed checkpointing takes a step to fill an empty one."""

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, param: Tensor) -> dict[str, Any]:
        # From a flat state dict it restores the keys that it finds here, and needs those of a state dict.
        if (optimizer := unflattening_optimizer()) is not None and optimizer.state is self:
            return dict.fromkeys(optimizer._state_keys(param))
        return super().__getitem__(param)
