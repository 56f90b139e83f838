"""One tensor of a parameter's state: how it starts, and how a given value is checked and converted to it."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.formats import Format
from fusestep.errors import DeviceMismatch, InvalidState, InvalidTensor, ParameterRank, ShapeMismatch
from fusestep.optim.checks import Problems, dense_strides, has_layout, storage_problem
from fusestep.optim.param_rule import axis_strides
from fusestep.optim.state import packing
from fusestep.optim.state.masters import holds
from fusestep.optim.state.packing import Packed
from fusestep.rules.state_keys import CODES, SCALES
from fusestep.sharding import shards


@dataclass(frozen=True)
class StateTensorSpec:
    """Describes one tensor of a parameter's state, such as ``exp_avg`` or the master.

    The functions here that take a ``param`` and a spec expect ``spec.template(param)``.
    """

    key: str
    dtype: torch.dtype
    #: The value of every element before the first step, or ``None`` if it starts as a copy of the weight.
    start: Any = 0.0
    nonnegative: bool = False
    #: The 8-bit format, if it has one. It is then stored as two tensors, the codes and their scales.
    packing: Format | None = None
    #: The parameter's axes that it has one value for, and whether it keeps those with size 1.
    reduced_axes: tuple[int, ...] = ()
    keeps_axes: bool = True
    #: Whether it is kept on the host, and not on the parameter's device.
    offloaded: bool = False
    #: Whether it is the rule's own, rather than the master or the weight's average.
    is_moment: bool = True

    def template(self, param: Tensor) -> Tensor:
        """Return a tensor with the shape, the device, the order of axes and the placements that this state needs."""
        if self.reduced_axes:
            param = shards.reduced_like(param, self.reduced_axes, self.keeps_axes, axis_strides(param))
        return host_template(param) if self.offloaded else param

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys under which ``optimizer.state[param]`` holds it."""
        return (self.key + CODES, self.key + SCALES) if self.packing else (self.key,)


def host_template(param: Tensor) -> Tensor:
    """Return a tensor like ``param`` on the host. It is never written, so the system gives it no real memory."""
    shard = shards.local(param)
    return shards.like(param, torch.empty_strided(shard.shape, dense_strides(shard), dtype=shard.dtype, device="cpu"))


def start_value(param: Tensor, spec: StateTensorSpec) -> Tensor | Packed:
    """Return a new tensor for this state, filled with its starting value and laid out like the parameter."""
    if spec.packing:
        code, scale = packing.pack(torch.full((1,), float(spec.start), dtype=spec.dtype, device="cpu"), spec.packing)
        codes = _allocate(param, code.dtype).fill_(code.item())
        scales = codes.new_full((packing.scale_count(codes.numel()),), scale.item(), dtype=scale.dtype)
        return Packed(shards.like(param, codes), scales)
    tensor = _allocate(param, spec.dtype)
    start = spec.start.detach().reshape(()).to(tensor.device) if isinstance(spec.start, Tensor) else spec.start
    (torch.view_as_real(tensor) if tensor.is_complex() else tensor).fill_(start)
    return shards.like(param, tensor)


def placed(value: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of ``value`` with the parameter's device, strides and ``DTensor`` placements."""
    return shards.like(param, _allocate(param, dtype).copy_(shards.shard_for(value, param).detach()))


def copied_beside(value: Any, param: Tensor) -> Any:
    """Deep-copy an entry that is not ours, such as a wrapper's. As in torch, its tensors go to the parameter's device.

    Unlike in torch, they keep their dtypes.
    """
    if isinstance(value, Tensor):
        like_param = value.shape == param.shape and not storage_problem(shards.local(value))
        if like_param and not shards.placement_problem(value, param):
            return placed(value, param, value.dtype)
        return shards.like(value, shards.local(value).detach().to(shards.local(param).device, copy=True))
    if type(value) is dict:
        return {key: copied_beside(item, param) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copied_beside(item, param) for item in value)
    return copy.deepcopy(value)


def converted(value: Tensor | Packed, param: Tensor, spec: StateTensorSpec) -> Tensor | Packed:
    """Return a copy of ``value``, which passed ``check_tensor``, that ``fits``. Narrowing rounds to nearest."""
    device = shards.local(param).device
    if isinstance(value, Packed):
        if has_same_codes(value, param, spec):
            scales = torch.empty(value.scales.shape, dtype=value.scales.dtype, device=device).copy_(value.scales)
            return Packed(placed(value.codes, param, value.codes.dtype), scales)
        value = packing.unpack(Packed(_moved_to(device, value.codes), value.scales))
    value = placed(value, param, spec.dtype)
    if spec.packing is None:
        return value
    codes, scales = packing.pack(shards.local(value), spec.packing)
    return Packed(shards.like(param, codes), scales)


def has_same_codes(value: Packed, param: Tensor, spec: StateTensorSpec) -> bool:
    """Return whether 8-bit state can be used without repacking: the same kind of code, in the same blocks."""
    same_kind = spec.packing is not None and value.codes.dtype == packing.codes_dtype(spec.packing)
    return same_kind and _is_laid_out(value.codes, param)


def fits(value: Any, param: Tensor, spec: StateTensorSpec) -> bool:
    """Return whether a kernel can use ``value``, which passed ``check_tensor``, as it is."""
    device = shards.local(param).device
    if isinstance(value, Packed):
        here = shards.local(value.codes).device == value.scales.device == device
        return here and has_same_codes(value, param, spec) and has_layout(value.scales, (1,))
    if value is None or spec.packing or value.dtype != spec.dtype:
        return False
    return bool(shards.local(value).device == device) and _is_laid_out(value, param)


def _is_laid_out(value: Tensor, param: Tensor) -> bool:
    return shards.placed_alike(value, param) and has_layout(shards.local(value), dense_strides(shards.local(param)))


def _moved_to(device: torch.device, tensor: Tensor) -> Tensor:
    return shards.like(tensor, shards.local(tensor).to(device))


def check_tensor(name: str, value: Any, param: Tensor, spec: StateTensorSpec, problems: Problems) -> None:
    """Add to ``problems`` why ``value`` cannot be converted to this state. Read none of its elements."""
    subject, packed = f"state '{spec.key}' for '{name}'", isinstance(value, Packed)
    if packed and (problem := packing.problem_of(value)):
        problems.add(InvalidState, name, f"{subject} {problem}")
    elif not isinstance(value := value.codes if packed else value, Tensor):
        problems.add(InvalidState, name, f"{subject} is a {type(value).__name__}, not a tensor")
    elif problem := storage_problem(shards.local(value)):
        problems.add(InvalidTensor, name, f"{subject} {problem}")
    elif value.shape != param.shape:
        owner = "this parameter needs" if spec.reduced_axes else "the parameter has"
        transposed = value.shape[::-1] == param.shape
        problems.add(
            ShapeMismatch if value.ndim == param.ndim else ParameterRank,
            name,
            f"{subject} has shape {tuple(value.shape)}, but {owner} {tuple(param.shape)}; "
            + ("was the layer transposed?" if transposed else "remove its state to start it afresh"),
        )
    elif problem := shards.placement_problem(value, param):
        problems.add(DeviceMismatch, name, f"{subject} {problem}")
    elif not _converts(torch.float32 if packed else value.dtype, spec.dtype):
        problems.add(InvalidState, name, f"{subject} has dtype {value.dtype}, which cannot stand for {spec.dtype}")


def _allocate(param: Tensor, dtype: torch.dtype) -> Tensor:
    shard = shards.local(param)
    return torch.empty_strided(shard.shape, dense_strides(shard), dtype=dtype, device=shard.device)


def _converts(source: torch.dtype, target: torch.dtype) -> bool:
    """Return whether a conversion makes sense: between real floating-point types, or between complex ones."""
    if holds(source, target):
        return True
    return (source.is_floating_point and target.is_floating_point) or (source.is_complex and target.is_complex)
