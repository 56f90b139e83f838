"""Work with this rank's shard of a tensor that may be a ``DTensor``.

A *shard* is the local tensor of a ``DTensor``, and a plain tensor is its own shard. Only ``redistributed`` communicates
with other ranks.
"""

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

#: A rectangular region of a tensor, as one slice for each axis.
Box = tuple[slice, ...]

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def is_dtensor(value: Any) -> TypeGuard[DTensor]:
    """Return whether ``value`` is a ``DTensor``, even a replicated one."""
    if type(value) in _PLAIN:  # the usual case, and much quicker than the check below
        return False
    dtensor_class = dtensor.dtensor_class()
    return dtensor_class is not None and isinstance(value, dtensor_class)


def local(value: Any) -> Any:
    """Return the shard of a ``DTensor``. Any other value is returned as it is."""
    return dtensor.local_tensor(value) if is_dtensor(value) else value


def like(template: Tensor, shard: Tensor) -> Tensor:
    """Wrap ``shard`` in a ``DTensor`` placed like ``template``, or return it as it is if ``template`` is plain.

    The shard may differ from the template in dtype and device.
    """
    return dtensor.wrap_like(template, shard) if is_dtensor(template) else shard


def reduced_like(tensor: Tensor, axes: Sequence[int], keepdim: bool, strides: Sequence[int]) -> Tensor:
    """Return an empty tensor like the result of reducing ``tensor`` over ``axes``.

    Its axes lie in memory in the order of ``strides``. Where a ``DTensor`` is split along one of ``axes``, the result
    is replicated. A result with no axes is a plain tensor.
    """
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])

    def empty(shape: Sequence[int], device: torch.device | str) -> Tensor:
        result = torch.empty_permuted([1 if axis in axes else n for axis, n in enumerate(shape)], order, device=device)
        return result if keepdim else result.squeeze(tuple(axes))

    shard = empty(local(tensor).shape, local(tensor).device)
    if not is_dtensor(tensor) or not shard.ndim:
        return shard
    kept = [axis for axis in range(tensor.ndim) if keepdim or axis not in axes]
    split = [None if axis is None or axis in axes else kept.index(axis) for axis in split_axes(tensor)]
    return dtensor.wrap_with_axes(tensor, shard, empty(tensor.shape, "meta"), split)


def placed_alike(a: Tensor, b: Tensor) -> bool:
    """Return whether both tensors are plain, or both have the same mesh and placements."""
    if not is_dtensor(a) or not is_dtensor(b):
        return not is_dtensor(a) and not is_dtensor(b)
    return a.placements == b.placements and a.device_mesh == b.device_mesh


def is_partial(tensor: Tensor) -> bool:
    """Return whether a tensor has a ``Partial`` placement: a reduction over ranks that has not been done yet."""
    return is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)


def describe(tensor: Tensor) -> str:
    """Say how a tensor is placed, for an error message."""
    if not is_dtensor(tensor):
        return "a plain tensor"
    return f"a DTensor placed {tuple(tensor.placements)} on the ranks {tensor.device_mesh.mesh.tolist()}"


def split_axes(tensor: Tensor) -> list[int | None]:
    """Return, for each dimension of a tensor's mesh, the axis that is split along it, or ``None`` if none is."""
    return [getattr(placement, "dim", None) for placement in tensor.placements] if is_dtensor(tensor) else []


def shard_count(tensor: Tensor) -> int:
    """Return the number of distinct shards of a tensor. Replicas count once."""
    sizes = tensor.device_mesh.shape if is_dtensor(tensor) else ()
    return math.prod(size for size, axis in zip(sizes, split_axes(tensor), strict=True) if axis is not None)


def box(tensor: DTensor, coordinate: Sequence[int] | None = None) -> Box | None:
    """Return the region of a ``DTensor`` that the rank at ``coordinate`` holds, by default this rank.

    Return ``None`` if those elements do not form a box, or if this rank is not in the mesh.
    """
    mesh = tensor.device_mesh
    position = mesh.get_coordinate() if coordinate is None else coordinate
    return (
        None if position is None else _box(tensor.shape, tuple(tensor.placements), tuple(mesh.shape), tuple(position))
    )


@functools.lru_cache(maxsize=1 << 14)
def _box(
    shape: torch.Size, placements: tuple[Placement, ...], mesh_shape: tuple[int, ...], coordinate: tuple[int, ...]
) -> Box | None:
    """Find a rank's box by splitting the indices of each axis as the placements would split the tensor."""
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
    """Return whether this rank's shard is a box, with the shape that the placements imply."""
    slices = box(tensor)
    if slices is None:
        return False
    sizes = tuple(span.stop - span.start for span in slices)
    return bool(sizes == local(tensor).shape) or math.prod(sizes) == int(local(tensor).numel()) == 0


def placement_problem(value: Tensor, target: Tensor) -> str | None:
    """Return why ``shard_for`` cannot take these two tensors of equal shape, or ``None`` if it can."""
    if is_dtensor(value):
        same = placed_alike(value, target) and local(value).shape == local(target).shape
        return None if same else f"is {describe(value)}, but belongs to {describe(target)}; redistribute it"
    if is_dtensor(target) and not is_regular(target):
        return f"is whole, but belongs to {describe(target)}, whose shard here is no box of it; pass a DTensor"
    return None


def shard_for(value: Tensor, target: Tensor) -> Tensor:
    """Return the elements of ``value`` that correspond to this rank's shard of ``target``.

    ``value`` must be placed like ``target``, or be a plain tensor with all of its elements.
    ``placement_problem`` checks that.
    """
    if is_dtensor(value) or not is_dtensor(target):
        shard: Tensor = local(value)
        return shard
    return value[box(target)].reshape(local(target).shape)


def overwrite(target: Tensor, shard: Tensor) -> None:
    """Copy into this rank's shard of ``target``. A ``DTensor`` has its own version counter, which goes up too."""
    local(target).copy_(shard)
    if is_dtensor(target):
        torch.autograd.graph.increment_version(target)


def redistributed(value: DTensor, template: DTensor) -> Tensor:
    """Redistribute ``value`` like ``template``, and return this rank's shard. Every rank of the mesh must call."""
    with torch.no_grad():
        shard: Tensor = local(value.redistribute(placements=template.placements))
    return shard
