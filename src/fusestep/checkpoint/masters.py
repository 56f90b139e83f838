"""Join a 16-bit weight with its master and split it again, so that a change of dtype keeps its full precision."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.formats import EXACT
from fusestep.optim.state.masters import holds, master
from fusestep.sharding import shards


def has_master(weight: Tensor, state: Mapping[str, Any]) -> bool:
    """Return whether the parameter's optimizer ``state`` holds precision beyond that of ``weight``."""
    stored = EXACT.get(weight.dtype)
    if stored is None or stored.master_key is None:
        return False
    saved_master = state.get(stored.master_key)
    return (
        isinstance(saved_master, Tensor)
        and holds(saved_master.dtype, stored.dtypes[1])
        and saved_master.shape == weight.shape
    )


def full_value(weight: Tensor, state: Mapping[str, Any]) -> Tensor:
    """Return the master weight if ``state`` has one, and otherwise ``weight`` itself."""
    return master(weight, state) if has_master(weight, state) else weight


def split(value: Tensor, dtype: torch.dtype) -> tuple[Tensor, dict[str, Tensor]]:
    """Split ``value`` into a weight of ``dtype`` and the optimizer state from which ``full_value`` rebuilds it."""
    stored = EXACT[dtype]
    weight, *extras = (
        shards.like(value, shard) for shard in stored.store(shards.local(value).to(stored.compute_dtype))
    )
    return weight, {stored.master_key: extras[0]} if stored.master_key else {}
