"""Decide which matrix products Muon takes for a parameter, sharded or not, and refuse one that it cannot handle."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.backends import selection
from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix_ops import MatrixOps
from fusestep.errors import InvalidTensor
from fusestep.optim.checks import Problems, dense_strides
from fusestep.optim.options import GroupSpec
from fusestep.rules.orthogonalization import Orthogonalization
from fusestep.sharding import meshes, shards


def options_of(group_spec: GroupSpec) -> Orthogonalization | None:
    """Return the group's options for ``orthogonalize``, or ``None`` if its rule does not call that."""
    return group_spec.rule_options if isinstance(group_spec.rule_options, Orthogonalization) else None


def check_matrix(name: str, param: Tensor, group_spec: GroupSpec, problems: Problems, prefix: str = "") -> None:
    """Add to ``problems`` why the group's rule cannot orthogonalise this parameter, if it would have to."""
    if (options := options_of(group_spec)) is None or torch.nn.parameter.is_lazy(param):
        return
    problem = options.problem(param)
    if not problem and is_split(param, options) and not _can_be_gathered(param):
        problem = f"is {shards.describe(param)}, but its shard here is no contiguous box of it; give it to AdamW"
    if problem:
        problems.add(InvalidTensor, name, f"{prefix}parameter '{name}' {problem}")


def is_split(param: Tensor, options: Orthogonalization) -> bool:
    """Return whether the parameter's matrices are cut up among ranks. In a stack sharded by matrix, they are not."""
    if not shards.is_dtensor(param):
        return False
    stacked = options.stacked_axes(param.shape)
    cuts = zip(shards.split_axes(param), param.device_mesh.shape, strict=True)
    return stacked is not None and any(a is not None and a >= stacked and n >= meshes.MIN_RANKS for a, n in cuts)


def task_of(param: Tensor, options: Orthogonalization) -> Task | None:
    """Return the products to take for this parameter, or ``None`` if it holds no matrix."""
    split = is_split(param, options)
    template = torch.empty(param.shape, device="meta") if split else shards.local(param)
    dtype = param.dtype if param.dtype == torch.float64 else matrix_ops_for(param, split).dtype
    return Task.of(options, template.shape, dense_strides(template), dtype)


def matrix_ops_for(param: Tensor, split: bool) -> MatrixOps:
    """Return the matrix operations for the device that will orthogonalise this parameter.

    If the parameter is ``split`` among ranks, that is the device on which the ranks exchange their shards.
    """
    device = shards.local(param).device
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
