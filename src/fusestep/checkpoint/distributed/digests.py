"""Telling whether two ranks hold the same value, without sending it."""

from __future__ import annotations

import json
from typing import Any

import xxhash
from torch import Tensor

from fusestep.checkpoint import tree
from fusestep.checkpoint.tensor_bytes import Staging
from fusestep.optim.checks import storage_problem
from fusestep.sharding import shards


def tensor_digest(tensor: Tensor) -> str:
    """Of this rank's part."""
    shard = shards.local(tensor)
    digest = xxhash.xxh3_128(repr((tensor.dtype, tensor.shape)).encode())
    for chunk in () if storage_problem(shard) else Staging([shard]).chunks(shard):
        digest.update(chunk)
    return digest.hexdigest()


def value_digest(value: Any, name: str) -> str:
    text = json.dumps(tree.encode(value, lambda tensor, _: tensor_digest(tensor), (name,)))
    return xxhash.xxh3_128_hexdigest(text.encode())
