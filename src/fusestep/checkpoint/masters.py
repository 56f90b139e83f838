"""Carrying a weight's full precision from one dtype to another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.formats import EXACT
from fusestep.optim.state.masters import holds, master
from fusestep.sharding import shards


def has_master(weight: Tensor, entry: Mapping[str, Any]) -> bool:
    """Whether the state holds precision beyond the weight's own."""
    stored = EXACT.get(weight.dtype)
    if stored is None or stored.master_key is None:
        return False
    extra = entry.get(stored.master_key)
    return isinstance(extra, Tensor) and holds(extra.dtype, stored.dtypes[1]) and extra.shape == weight.shape


def full_value(weight: Tensor, entry: Mapping[str, Any]) -> Tensor:
    """The master if there is one, and otherwise the weight itself."""
    return master(weight, entry) if has_master(weight, entry) else weight


def split(value: Tensor, dtype: torch.dtype) -> tuple[Tensor, dict[str, Tensor]]:
    """A weight of ``dtype``, and the state that makes it ``value`` again."""
    stored = EXACT[dtype]
    weight, *extras = (shards.like(value, own) for own in stored.store(shards.local(value).to(stored.compute_dtype)))
    return weight, {stored.master_key: extras[0]} if stored.master_key else {}
