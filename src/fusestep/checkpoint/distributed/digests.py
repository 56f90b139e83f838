"""Hashes that tell whether two ranks hold the same value, without sending the value."""

from __future__ import annotations

import json
from typing import Any

import xxhash
from torch import Tensor

from fusestep.checkpoint import tree
from fusestep.checkpoint.tensor_bytes import HostBuffer
from fusestep.optim.checks import storage_problem
from fusestep.sharding import shards


def tensor_digest(tensor: Tensor) -> str:
    """Return a hash of the tensor's dtype and shape, and of the bytes of this rank's shard."""
    shard = shards.local(tensor)
    digest = xxhash.xxh3_128(repr((tensor.dtype, tensor.shape)).encode())
    for chunk in () if storage_problem(shard) else HostBuffer([shard]).chunks(shard):
        digest.update(chunk)
    return digest.hexdigest()


def value_digest(value: Any, name: str) -> str:
    """Return a hash of a nested value and its tensors. ``name`` is for the error if it cannot be saved."""
    text = json.dumps(tree.encode(value, lambda tensor, _: tensor_digest(tensor), (name,)))
    return xxhash.xxh3_128_hexdigest(text.encode())
