"""Carrying a weight's full precision from one dtype to another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep import shards
from fusestep.kernels.formats import WEIGHT_FORMATS
from fusestep.optim import history


def has_master(weight: Tensor, entry: Mapping[str, Any]) -> bool:
    """Whether the history holds precision beyond the weight's own."""
    stored = WEIGHT_FORMATS.get(weight.dtype)
    if stored is None or not stored.extras:
        return False
    found = [(entry.get(key), dtype) for key, dtype in stored.extras]
    return all(
        isinstance(e, Tensor) and history.holds(e.dtype, dtype) and e.shape == weight.shape for e, dtype in found
    )


def full_value(weight: Tensor, entry: Mapping[str, Any]) -> Tensor:
    """The master if there is one, and otherwise the weight itself."""
    return history.master(weight, entry) if has_master(weight, entry) else weight


def split(value: Tensor, dtype: torch.dtype) -> tuple[Tensor, dict[str, Tensor]]:
    """A weight of ``dtype``, and the history that makes it ``value`` again."""
    stored = WEIGHT_FORMATS[dtype]
    weight, *extras = (shards.like(value, own) for own in stored.store(shards.local(value).to(stored.compute_dtype)))
    return weight, {key: extra for (key, _), extra in zip(stored.extras, extras, strict=True)}
