"""Read a parameter's master: its value at the full precision that the step keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.formats import EXACT
from fusestep.rules.state_keys import MASTER_KEYS
from fusestep.sharding import shards


def master(param: Tensor, state: Mapping[str, Any]) -> Tensor:
    """Return the parameter's value at full precision, from the weight and its ``state``, as a new tensor."""
    if shards.is_dtensor(param):
        saved = {key: value for key in MASTER_KEYS if isinstance(value := state.get(key), Tensor)}
        local = {key: shards.shard_for(value, param) for key, value in saved.items() if value.shape == param.shape}
        return shards.like(param, master(shards.local(param), local))
    stored = EXACT[param.dtype.to_real()]
    weight, extra = param.detach().resolve_conj(), state.get(stored.master_key or "")
    if not stored.master_key or not isinstance(extra, Tensor) or extra.shape != param.shape:
        return weight.to(stored.compute_dtype.to_complex() if param.is_complex() else stored.compute_dtype, copy=True)
    tensors = [weight, extra.to(param.device)]
    if param.is_complex():
        return torch.view_as_complex(stored.load(*map(torch.view_as_real, tensors)))
    return stored.load(*tensors)


def holds(source: torch.dtype, target: torch.dtype) -> bool:
    """Return whether a saved tensor of dtype ``source`` holds the exact values of one of ``target``.

    A sharded state dict widens the int16 remainder of a bfloat16 master to int32, because collectives cannot send
    int16.
    """
    return source == target or (source, target) == (torch.int32, torch.int16)
