"""The local tensor and the placement inside a ``DTensor``."""

from __future__ import annotations

import sys
from typing import Any, cast

import torch

#: The slots in which a ``DTensor`` keeps this rank's part, and its mesh and placements.
DTENSOR_SLOTS = ("_local_tensor", "_spec")


def dtensor_class() -> Any:
    """``DTensor``, or ``None`` if it has not been imported, which takes a second. No such tensor exists until then."""
    return getattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor", None)


def local_tensor(tensor: Any) -> Any:
    """Outside autograd, and after any collective that fills it has been waited for."""
    shard = tensor._local_tensor
    return shard.wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard


def placement_of(tensor: Any) -> Any:
    """The object that holds its mesh and placements. Tensors may share one."""
    return tensor._spec


def wrap_like(template: Any, shard: torch.Tensor) -> torch.Tensor:
    """Unlike ``DTensor.from_local``, this leaves a part on the CPU where it is."""
    spec = template._spec
    if spec.tensor_meta.dtype != shard.dtype:
        spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=shard.dtype))
    return cast(torch.Tensor, dtensor_class()(shard, spec, requires_grad=False))


def split_by(placement: Any, tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    return list(placement._split_tensor(tensor, count, with_padding=False, contiguous=False)[0])
