"""Decide which matrix products orthogonalise a parameter, sharded or not, and why none can."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.backends import selection
from fusestep.backends.matrix.task import Task, source_dtype
from fusestep.backends.matrix_ops import MatrixOps
from fusestep.compiler.variants import Traits
from fusestep.optim.checks import dense_strides
from fusestep.sharding import meshes, shards


def problem_of(param: Tensor, traits: Traits) -> str | None:
    """Return why a rule cannot orthogonalise this parameter, if it would have to."""
    if traits.orthogonalization is None:
        return None
    problem = traits.orthogonalization.problem(param)
    if not problem and is_split(param, traits) and not _can_be_gathered(param):
        return f"is {shards.describe(param)}, but its shard here is no contiguous box of it; give it to AdamW"
    return problem


def is_split(param: Tensor, traits: Traits) -> bool:
    """Return whether the ranks must orthogonalise this parameter together, because its matrices are cut up among them.

    In a stack that is sharded by matrix they are not. It still counts if the rule then sums over the whole stack, since
    only the ranks' common rounds give them a moment to add that up.
    """
    if not shards.is_dtensor(param) or traits.orthogonalization is None:
        return False
    if (stacked := traits.orthogonalization.stacked_axes(param.shape)) is None:
        return False
    cuts = zip(shards.split_axes(param), param.device_mesh.shape, strict=True)
    return any(a is not None and (a >= stacked or traits.sums_after_call) and n >= meshes.MIN_RANKS for a, n in cuts)


def task_of(param: Tensor, traits: Traits) -> Task | None:
    """Return the products to take for this parameter, or ``None`` if it is empty."""
    assert traits.orthogonalization is not None
    template = torch.empty(param.shape, device="meta") if is_split(param, traits) else shards.local(param)
    return Task.of(traits.orthogonalization, template.shape, dense_strides(template), slot_dtypes(param, traits)[1])


def slot_dtypes(param: Tensor, traits: Traits) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes in which the workspace takes this parameter's matrices, and in which it multiplies them."""
    assert traits.orthogonalization is not None
    fast = param.dtype if param.dtype == torch.float64 else matrix_ops_for(param, is_split(param, traits)).dtype
    dtype = traits.orthogonalization.dtype or fast
    return source_dtype(dtype), dtype


def matrix_ops_for(param: Tensor, split: bool) -> MatrixOps:
    """Return the matrix operations for the device that will orthogonalise this parameter.

    If the parameter is ``split`` among ranks, that is the device on which the ranks exchange their shards.
    """
    device = shards.local(param).device
    if device.type == "meta":  # for an estimate of a GPU's memory
        return MatrixOps(torch.float16)
    if split and shards.is_dtensor(param):
        device = meshes.communication_device(meshes.spanning_group(param.device_mesh), device)
        if device.type == "cpu":  # ranks must agree on the precision, though their CPUs may differ
            return MatrixOps(torch.float32)
    return selection.backend_for(device).matrix_ops(device)


def _can_be_gathered(param: Tensor) -> bool:
    """Return whether each rank's shard is a contiguous box of the whole tensor.

    The whole tensor's strides are checked too: they show a transpose on every rank, even one whose shard is empty.
    """
    if not shards.is_dtensor(param):
        return False
    return param.is_contiguous() and shards.is_regular(param) and shards.local(param).is_contiguous()
