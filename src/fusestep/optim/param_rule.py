"""Fit a group's rule to one parameter: check that it can be applied, and choose the variant and the memory shape."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.backends.memory_shape import MemoryShape
from fusestep.compiler.formats import Storage
from fusestep.compiler.passes import Variant
from fusestep.compiler.program import Extent
from fusestep.compiler.rule_program import SlotDtypes, extent_of
from fusestep.compiler.unrolling import MOST_CELLS
from fusestep.compiler.variants import Traits, compile_rule, traits_of
from fusestep.errors import InvalidTensor
from fusestep.optim import matrices
from fusestep.optim.checks import Problems, dense_strides
from fusestep.optim.options import GroupSpec
from fusestep.rules.rule import State
from fusestep.sharding import shards


def traits_for(param: Tensor, group_spec: GroupSpec) -> Traits:
    """Return what the group's rule does with this parameter. Raise if the rule cannot be compiled for it."""
    return traits_of(group_spec.rule, group_spec.specialization, param.ndim)


def check_rule_fits(name: str, param: Tensor, group_spec: GroupSpec, problems: Problems, prefix: str = "") -> None:
    """Add to ``problems`` why the group's rule cannot update this parameter."""
    if torch.nn.parameter.is_lazy(param):
        return
    traits = traits_for(param, group_spec)
    problem = matrices.problem_of(param, traits)
    if not problem and traits.has_axes and param.is_complex():
        problem = f"is complex, and the rule '{group_spec.rule.name}' works on the rows or columns of real matrices"
    elif not problem and _is_flattened(param, traits) and traits.has_axes and _memory_shape(param, traits) is None:
        problem = f"has the strides {param.stride()}, under which it cannot be flattened; make it contiguous"
    if problem:
        problems.add(InvalidTensor, name, f"{prefix}parameter '{name}' {problem}")


def variant_for(param: Tensor, group_spec: GroupSpec, storage: Storage, grad_dtype: torch.dtype) -> Variant:
    """Return the programs that update a parameter. Their phases are the same on every rank that holds a shard of it."""
    traits = traits_for(param, group_spec)
    slot = SlotDtypes(*matrices.slot_dtypes(param, traits)) if traits.orthogonalization else None
    key = group_spec.rule, group_spec.specialization, traits.rank, storage, grad_dtype.to_real()
    return compile_rule(*key, slot, _unrolled(param, traits, storage))


def memory_shape(param: Tensor, traits: Traits) -> MemoryShape:
    """Return the shape as which kernels see this rank's shard of a parameter that passed ``check_rule_fits``."""
    if not traits.has_axes:
        return MemoryShape(minor=shards.local(param).numel() * (2 if param.is_complex() else 1))
    shape = _memory_shape(param, traits)
    assert shape is not None
    return shape


def sizes_for(param: Tensor, traits: Traits, count: int) -> tuple[float, ...]:
    """Return the first ``count`` of the whole parameter's number of real elements and the sizes of its axes."""
    if not count:
        return ()
    shape = (param.shape[0], math.prod(param.shape[1:])) if _is_flattened(param, traits) else param.shape or (1,)
    return tuple(map(float, (param.numel() * (2 if param.is_complex() else 1), *shape)[:count]))


def reduced_axes(param: Tensor, traits: Traits, extent: Extent) -> tuple[int, ...]:
    """Return the parameter's axes along which a value of this extent is the same."""
    return extent.reduced_axes(param.ndim, _is_flattened(param, traits))


def state_axes(param: Tensor, group_spec: GroupSpec, state: State) -> tuple[int, ...]:
    """Return the parameter's axes that a state has one value for."""
    return reduced_axes(param, traits_for(param, group_spec), extent_of(state, param.ndim)) if state.shape else ()


def axis_strides(param: Tensor) -> Sequence[int]:
    """Return strides that give the order in memory of a parameter's axes. An empty shard's own strides say nothing."""
    shard = shards.local(param)
    return dense_strides(shard) if shard.numel() else param.stride()


def _is_flattened(param: Tensor, traits: Traits) -> bool:
    return param.ndim > 2 and traits.orthogonalization is not None and traits.orthogonalization.other_ranks == "flatten"


def _memory_shape(param: Tensor, traits: Traits) -> MemoryShape | None:
    return MemoryShape.of(shards.local(param).shape, axis_strides(param), _is_flattened(param, traits))


def _unrolled(param: Tensor, traits: Traits, storage: Storage) -> tuple[int, int] | None:
    """Return the shape of the parameter's matrices, if they are small enough to unroll and nothing prevents that."""
    if not traits.has_axes or traits.orthogonalization or param.ndim < 3:
        return None
    rows, columns = param.shape[-2:]
    is_cut = any(axis is not None and axis >= param.ndim - 2 for axis in shards.split_axes(param))
    # 8-bit state is rounded in runs of neighbours in memory, which a kernel that takes a cell at a time does not see.
    most = 1 if any(fmt.packed for fmt in storage.state) else MOST_CELLS
    return (rows, columns) if 0 < rows * columns <= most and not is_cut else None
