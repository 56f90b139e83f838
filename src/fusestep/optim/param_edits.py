"""Safe ways to change a parameter between steps."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.errors import DeviceMismatch, InvalidTensor, ShapeMismatch
from fusestep.optim.backward.gradients import set_gradient
from fusestep.optim.checks import overlaps, storage_problem
from fusestep.sharding import shards


def set_requires_grad(param: Tensor, flag: bool) -> None:
    """Freeze or unfreeze a parameter.

    Unlike ``requires_grad_``, freezing also drops the gradient, because a step applies any gradient that it finds.
    The optimizer keeps the parameter's state.

    Args:
        param: A leaf tensor, such as a ``Parameter``.
        flag: ``False`` to freeze it, and ``True`` to unfreeze it.

    Raises:
        InvalidTensor: ``param`` is not a leaf tensor, or is to be unfrozen but is not floating point or complex.
    """
    if not isinstance(param, Tensor) or not param.is_leaf:
        raise InvalidTensor("only a leaf tensor, such as a Parameter, can be frozen or unfrozen")
    if flag and not (param.is_floating_point() or param.is_complex()):
        raise InvalidTensor(f"a tensor of {param.dtype} cannot have a gradient; convert it to floating point")
    param.requires_grad_(bool(flag))
    if not flag:
        set_gradient(param, None)


def replace_data(param: Tensor, value: Tensor) -> None:
    """Overwrite a parameter's value in place.

    Unlike an assignment to ``param.data``, this keeps the parameter's memory, and makes a backward pass through the
    old value raise. Ties and optimizer state are kept.

    Args:
        param: The parameter to overwrite.
        value: The new value, with the same shape, dtype and device. It may be a view of ``param``.

    Raises:
        ShapeMismatch: The shapes differ.
        DeviceMismatch: The devices differ, or a ``DTensor`` does not fit the parameter's mesh and placements.
        InvalidTensor: The dtypes differ, or a tensor has no ordinary memory, as a sparse or meta one.
    """
    for label, tensor in (("parameter", param), ("new value", value)):
        problem = (
            storage_problem(shards.local(tensor)) if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
        )
        if problem:
            raise InvalidTensor(f"the {label} {problem}")
    if value.shape != param.shape:
        raise ShapeMismatch(f"the new value has shape {tuple(value.shape)}, but the parameter has {tuple(param.shape)}")
    if value.dtype != param.dtype:
        raise InvalidTensor(f"the new value is {value.dtype}, but the parameter is {param.dtype}; cast it first")
    if problem := shards.placement_problem(value, param):
        raise DeviceMismatch(f"the new value {problem}")
    if value.device != param.device:
        raise DeviceMismatch(
            f"the new value is on {value.device}, but the parameter is on {param.device}; move it first"
        )
    with torch.no_grad():
        shard, new_shard = shards.local(param), shards.shard_for(value, param)
        shards.overwrite(
            param, new_shard.clone() if any(overlaps([("parameter", shard), ("value", new_shard)])) else new_shard
        )
