"""Private access to the shard and the placements inside a ``DTensor``."""

from __future__ import annotations

import sys
from typing import Any, cast

import torch

#: The ``__slots__`` in which a ``DTensor`` keeps its shard, and its mesh and placements.
DTENSOR_SLOTS = ("_local_tensor", "_spec")


def dtensor_class() -> Any:
    """Return the class ``DTensor``, or ``None`` if nothing has imported it yet.

    The import takes a second, and no such tensor can exist before it.
    """
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def local_tensor(tensor: Any) -> Any:
    """Return a ``DTensor``'s shard, bypassing autograd. Wait for any collective that is still filling it."""
    shard = tensor._local_tensor
    return shard.wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard


def placement_of(tensor: Any) -> Any:
    """Return the object that holds a ``DTensor``'s mesh and placements. Several tensors may share one."""
    return tensor._spec


def wrap_like(template: Any, shard: torch.Tensor) -> torch.Tensor:
    """Return a ``DTensor`` that holds ``shard`` and is placed like ``template``.

    Unlike ``DTensor.from_local``, this does not move a shard from the CPU to the mesh's device.
    """
    spec = template._spec
    if spec.tensor_meta.dtype != shard.dtype:
        spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=shard.dtype))
    return cast(torch.Tensor, dtensor_class()(shard, spec, requires_grad=False))


def wrap_with_axes(template: Any, shard: torch.Tensor, whole: torch.Tensor, axes: list[int | None]) -> torch.Tensor:
    """Like ``wrap_like``, for the shape and strides of ``whole``.

    ``axes`` has the axis that each dimension of the mesh now splits, or ``None`` where the result is replicated.
    """
    from torch.distributed.tensor import Replicate

    def moved(old: Any, axis: int) -> Any:
        # FSDP2 over tensor parallelism uses a strided kind of shard.
        return type(old)(axis, split_factor=old.split_factor) if hasattr(old, "split_factor") else type(old)(axis)

    spec = template._spec
    pairs = zip(spec.placements, axes, strict=True)
    placements = tuple(Replicate() if axis is None else moved(old, axis) for old, axis in pairs)
    meta = spec.tensor_meta._replace(shape=whole.shape, stride=whole.stride(), dtype=shard.dtype)
    return cast(torch.Tensor, dtensor_class()(shard, type(spec)(spec.mesh, placements, meta), requires_grad=False))


def split_by(placement: Any, tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Split a tensor into ``count`` shards as ``placement`` would, with no padding."""
    return list(placement._split_tensor(tensor, count, with_padding=False, contiguous=False)[0])
