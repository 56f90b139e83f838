"""This rank's part of a tensor that may be a ``DTensor``. Only ``redistributed`` communicates."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from fusestep._compat import dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

Box = tuple[slice, ...]


def is_sharded(value: Any) -> TypeGuard[DTensor]:
    """Whether it is a ``DTensor``, even a replicated one."""
    dtensor_class = dtensor.dtensor_class()
    return dtensor_class is not None and isinstance(value, dtensor_class)


def local(value: Any) -> Any:
    """The tensor that holds this rank's elements. Anything but a ``DTensor`` is itself."""
    return dtensor.local_tensor(value) if is_sharded(value) else value


def like(template: Tensor, shard: Tensor) -> Tensor:
    """``own`` as this rank's part of a tensor placed like ``model``. It may have another dtype and device."""
    return dtensor.wrap_like(template, shard) if is_sharded(template) else shard


def placed_alike(a: Tensor, b: Tensor) -> bool:
    if not is_sharded(a) or not is_sharded(b):
        return not is_sharded(a) and not is_sharded(b)
    return a.placements == b.placements and a.device_mesh == b.device_mesh


def is_partial(tensor: Tensor) -> bool:
    """Whether it is a sum over ranks that has not been taken yet."""
    return is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements)


def describe(tensor: Tensor) -> str:
    if not is_sharded(tensor):
        return "a plain tensor"
    return f"a DTensor placed {tuple(tensor.placements)} on the ranks {tensor.device_mesh.mesh.tolist()}"


def split_axes(tensor: Tensor) -> list[int | None]:
    """For each dimension of its mesh, the axis that is split along it."""
    return [getattr(placement, "dim", None) for placement in tensor.placements] if is_sharded(tensor) else []


def shard_count(tensor: Tensor) -> int:
    """Into how many different parts it is split."""
    sizes = tensor.device_mesh.shape if is_sharded(tensor) else ()
    return math.prod(size for size, axis in zip(sizes, split_axes(tensor), strict=True) if axis is not None)


def box(tensor: DTensor, coordinate: Sequence[int] | None = None) -> Box | None:
    """The elements that a rank of the mesh holds, by default this one. ``None`` if they form no box."""
    mesh = tensor.device_mesh
    position = mesh.get_coordinate() if coordinate is None else coordinate
    return (
        None if position is None else _box(tensor.shape, tuple(tensor.placements), tuple(mesh.shape), tuple(position))
    )


@functools.lru_cache(maxsize=1 << 14)
def _box(
    shape: torch.Size, placements: tuple[Placement, ...], mesh_shape: tuple[int, ...], coordinate: tuple[int, ...]
) -> Box | None:
    slices = []
    for axis, size in enumerate(shape):
        indices = torch.arange(size, device="cpu").view([size if i == axis else 1 for i in range(len(shape))])
        for placement, count, index in zip(placements, mesh_shape, coordinate, strict=True):
            if getattr(placement, "dim", None) == axis:
                indices = dtensor.split_by(placement, indices, count)[index]
        first = int(indices.flatten()[0]) if indices.numel() else 0
        if not torch.equal(indices.flatten(), torch.arange(first, first + indices.numel(), device="cpu")):
            return None
        slices.append(slice(first, first + indices.numel()))
    return tuple(slices)


def is_regular(tensor: DTensor) -> bool:
    """Whether this rank holds the box that the placements give it."""
    slices = box(tensor)
    if slices is None:
        return False
    sizes = tuple(span.stop - span.start for span in slices)
    return bool(sizes == local(tensor).shape) or math.prod(sizes) == int(local(tensor).numel()) == 0


def misfit(value: Tensor, target: Tensor) -> str | None:
    """Why ``part_for`` cannot be called on these tensors of one shape."""
    if is_sharded(value):
        same = placed_alike(value, target) and local(value).shape == local(target).shape
        return None if same else f"is {describe(value)}, but belongs to {describe(target)}; redistribute it"
    if is_sharded(target) and not is_regular(target):
        return f"is whole, but belongs to {describe(target)}, whose shard here is no box of it; pass a DTensor"
    return None


def part_for(value: Tensor, target: Tensor) -> Tensor:
    """Of ``value``, which is placed like ``live`` or is whole, the elements that this rank holds of ``live``."""
    if is_sharded(value) or not is_sharded(target):
        shard: Tensor = local(value)
        return shard
    return value[box(target)].reshape(local(target).shape)


def overwrite(target: Tensor, shard: Tensor) -> None:
    """Copy into this rank's part. A ``DTensor`` has a version of its own, which goes up too."""
    local(target).copy_(shard)
    if is_sharded(target):
        torch.autograd.graph.increment_version(target)


def redistributed(value: DTensor, template: DTensor) -> Tensor:
    """This rank's part of ``value``, once that is placed like ``model``. Every rank of the mesh must call."""
    with torch.no_grad():
        shard: Tensor = local(value.redistribute(placements=template.placements))
    return shard
