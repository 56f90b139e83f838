"""Carrying a weight's full precision from one dtype to another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.formats import EXACT
from fusestep.optim.state.masters import holds, master
from fusestep.sharding import shards


def has_master(weight: Tensor, state: Mapping[str, Any]) -> bool:
    """Whether the state holds precision beyond the weight's own."""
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
    """The master if there is one, and otherwise the weight itself."""
    return master(weight, state) if has_master(weight, state) else weight


def split(value: Tensor, dtype: torch.dtype) -> tuple[Tensor, dict[str, Tensor]]:
    """A weight of ``dtype``, and the state that makes it ``value`` again."""
    stored = EXACT[dtype]
    weight, *extras = (
        shards.like(value, shard) for shard in stored.store(shards.local(value).to(stored.compute_dtype))
    )
    return weight, {stored.master_key: extras[0]} if stored.master_key else {}
