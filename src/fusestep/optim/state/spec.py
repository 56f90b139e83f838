"""A parameter's state: which tensors it has, how they start, and how found ones are made to fit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.distributed import unflattening_optimizer
from fusestep.compiler.formats import EXACT, MASTER_KEYS, Format
from fusestep.errors import DeviceMismatch, InvalidState, InvalidTensor, ParameterRank, ShapeMismatch
from fusestep.optim.checks import Problems, dense_strides, has_layout, storage_problem
from fusestep.optim.options import GroupSpec
from fusestep.optim.state import packing
from fusestep.optim.state.packing import Packed
from fusestep.optim.state.storage import storage_of
from fusestep.rules.muon import muon
from fusestep.rules.rule import CODES, SCALES
from fusestep.rules.sgd import sgd
from fusestep.sharding import shards
from fusestep.validation import real_number

#: The rules for which torch's optimizer keeps no count.
UNCOUNTED = (sgd, muon)

LAST_STEP = 2**63 - 1


class StateMap(defaultdict[Tensor, dict[str, Any]]):
    """``optimizer.state``. Always true: distributed checkpointing takes a step to fill an empty one."""

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, param: Tensor) -> dict[str, Any]:
        # From a flat state dict it restores the keys that it finds here, and needs those of a state dict.
        if (optimizer := unflattening_optimizer()) is not None and optimizer.state is self:
            return dict.fromkeys(optimizer._state_keys(param))
        return super().__getitem__(param)


@dataclass(frozen=True)
class StateTensorSpec:
    """One value of a state, other than the counter and the seed. With a ``packing`` it is two tensors."""

    key: str
    dtype: torch.dtype
    start: Any = 0.0
    nonnegative: bool = False
    packing: Format | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key + CODES, self.key + SCALES) if self.packing else (self.key,)


def is_unset(tensor: Tensor) -> bool:
    """Whether it is lazy or on the meta device, and so has no values."""
    return torch.nn.parameter.is_lazy(tensor) or tensor.is_meta


def can_hold(param: Tensor) -> bool:
    """Whether the parameter can have a state."""
    return not is_unset(param) and param.dtype.to_real() in EXACT


def parts_of(param: Tensor, group_spec: GroupSpec, group: Mapping[str, Any]) -> list[StateTensorSpec]:
    """In the order in which the kernel takes them."""
    weight, moments = storage_of(param, group_spec)

    def held(dtype: torch.dtype) -> torch.dtype:
        return dtype.to_complex() if param.is_complex() else dtype

    parts = [StateTensorSpec(weight.master_key, held(weight.dtypes[1]))] if weight.master_key else []
    for state, stored in zip(group_spec.specialization.state, moments, strict=True):
        start = group_spec.rule._value(group, state.start) if isinstance(state.start, str) else state.start
        dtype = held(stored.compute_dtype if stored.packed else stored.dtypes[0])
        parts.append(StateTensorSpec(state.name, dtype, start, state.nonnegative, stored if stored.packed else None))
    return parts


def start_value(param: Tensor, part: StateTensorSpec) -> Tensor | Packed:
    if part.packing:
        code, scale = packing.pack(torch.full((1,), float(part.start), dtype=part.dtype, device="cpu"), part.packing)
        codes = _allocate(param, code.dtype).fill_(code.item())
        scales = codes.new_full((packing.scale_count(codes.numel()),), scale.item(), dtype=scale.dtype)
        return Packed(shards.like(param, codes), scales)
    tensor = _allocate(param, part.dtype)
    (torch.view_as_real(tensor) if tensor.is_complex() else tensor).fill_(part.start)
    return shards.like(param, tensor)


def placed(value: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy with the parameter's device, strides and placement."""
    return shards.like(param, _allocate(param, dtype).copy_(shards.part_for(value, param).detach()))


def converted(value: Tensor | Packed, param: Tensor, part: StateTensorSpec) -> Tensor | Packed:
    """A copy of ``value``, which passed ``check_part``, that ``fits``. What must be rounded is rounded to nearest."""
    device = shards.local(param).device
    if isinstance(value, Packed):
        if has_same_codes(value, param, part):
            scales = torch.empty(value.scales.shape, dtype=value.scales.dtype, device=device).copy_(value.scales)
            return Packed(placed(value.codes, param, value.codes.dtype), scales)
        value = packing.unpack(Packed(_on(device, value.codes), value.scales))
    value = placed(value, param, part.dtype)
    if part.packing is None:
        return value
    codes, scales = packing.pack(shards.local(value), part.packing)
    return Packed(shards.like(param, codes), scales)


def has_same_codes(value: Packed, param: Tensor, part: StateTensorSpec) -> bool:
    """Whether the part would have the very blocks and codes of ``value``."""
    same_kind = part.packing is not None and value.codes.dtype == packing.codes_dtype(part.packing)
    return same_kind and _is_laid_out(value.codes, param)


def fits(value: Any, param: Tensor, part: StateTensorSpec) -> bool:
    """Whether a kernel can use ``value``, which passed ``check_part``, as it is."""
    device = shards.local(param).device
    if isinstance(value, Packed):
        here = shards.local(value.codes).device == value.scales.device == device
        return here and has_same_codes(value, param, part) and has_layout(value.scales, (1,))
    if value is None or part.packing or value.dtype != part.dtype:
        return False
    return bool(shards.local(value).device == device) and _is_laid_out(value, param)


def _is_laid_out(value: Tensor, param: Tensor) -> bool:
    return shards.placed_alike(value, param) and has_layout(shards.local(value), dense_strides(shards.local(param)))


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    return shards.like(tensor, shards.local(tensor).to(device))


def check_part(name: str, value: Any, param: Tensor, part: StateTensorSpec, problems: Problems) -> None:
    """Note why ``value`` cannot become this part of the parameter's state. Reads no data."""
    subject, packed = f"state '{part.key}' for '{name}'", isinstance(value, Packed)
    if packed and (problem := packing.problem_of(value)):
        problems.add(InvalidState, name, f"{subject} {problem}")
    elif not isinstance(value := value.codes if packed else value, Tensor):
        problems.add(InvalidState, name, f"{subject} is a {type(value).__name__}, not a tensor")
    elif problem := storage_problem(shards.local(value)):
        problems.add(InvalidTensor, name, f"{subject} {problem}")
    elif value.shape != param.shape:
        transposed = value.shape[::-1] == param.shape
        problems.add(
            ShapeMismatch if value.ndim == param.ndim else ParameterRank,
            name,
            f"{subject} has shape {tuple(value.shape)}, but the parameter has {tuple(param.shape)}; "
            + ("was the layer transposed?" if transposed else "remove its state to start it afresh"),
        )
    elif problem := shards.misfit(value, param):
        problems.add(DeviceMismatch, name, f"{subject} {problem}")
    elif not _converts(torch.float32 if packed else value.dtype, part.dtype):
        problems.add(InvalidState, name, f"{subject} has dtype {value.dtype}, which cannot stand for {part.dtype}")


def is_counter(value: Any, param: Tensor) -> bool:
    """Whether a kernel can use ``value`` as the parameter's counter."""
    if not isinstance(value, Tensor) or storage_problem(value):
        return False
    here = value.device == shards.local(param).device
    return here and value.dtype == torch.int64 and value.shape == () and not value.is_neg()


def read_count(name: str, value: Any, problems: Problems, key: str = "step") -> int:
    """A counter or a seed, in any of the forms that torch uses. Waits for its device."""
    if isinstance(value, Tensor) and not storage_problem(value) and value.numel() == 1:
        value = value.item()
    number = value if type(value) is int else real_number(value)
    if number is None or not 0 <= number < LAST_STEP or number != int(number):
        problems.add(InvalidState, name, f"state for '{name}' has {key} {value!r}, which is no count")
        return 0
    return int(number)


def place_counters(histories: Iterable[tuple[Tensor, dict[str, Any]]]) -> None:
    """Turn each ``step`` that is a number, or missing, into a counter. Those of one device share a buffer."""
    pending: dict[torch.device, list[dict[str, Any]]] = defaultdict(list)
    for param, found in histories:
        if not isinstance(found.get("step"), Tensor):
            pending[shards.local(param).device].append(found)
    for device, entries in pending.items():
        counts = [found.get("step") or 0 for found in entries]
        counters = torch.zeros(len(counts), dtype=torch.int64, device=device)
        if any(counts):  # this copy waits, which a first step must not
            counters.copy_(torch.tensor(counts, device="cpu"))
        for found, counter in zip(entries, counters.unbind(), strict=True):
            found["step"] = counter


def master(param: Tensor, history: Mapping[str, Any]) -> Tensor:
    """The parameter's value at full precision, as a new tensor."""
    if shards.is_sharded(param):
        found = {key: value for key in MASTER_KEYS if isinstance(value := history.get(key), Tensor)}
        own = {key: shards.part_for(value, param) for key, value in found.items() if value.shape == param.shape}
        return shards.like(param, master(shards.local(param), own))
    stored = EXACT[param.dtype.to_real()]
    weight, extra = param.detach().resolve_conj(), history.get(stored.master_key or "")
    if not stored.master_key or not isinstance(extra, Tensor) or extra.shape != param.shape:
        return weight.to(stored.compute_dtype.to_complex() if param.is_complex() else stored.compute_dtype, copy=True)
    tensors = [weight, extra.to(param.device)]
    if param.is_complex():
        return torch.view_as_complex(stored.load(*map(torch.view_as_real, tensors)))
    return stored.load(*tensors)


def new_seed(number: int) -> Tensor:
    """On the host, where a step's table is made. A tensor, since some savers keep nothing else."""
    return torch.tensor(number, device="cpu")


def _allocate(param: Tensor, dtype: torch.dtype) -> Tensor:
    own = shards.local(param)
    return torch.empty_strided(own.shape, dense_strides(own), dtype=dtype, device=own.device)


def holds(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a part of ``target`` is saved as ``source``. A remainder may have been widened so that it can be sent."""
    return source == target or (source, target) == (torch.int32, torch.int16)


def _converts(source: torch.dtype, target: torch.dtype) -> bool:
    """Numbers convert within the reals or within the complex."""
    if holds(source, target):
        return True
    return (source.is_floating_point and target.is_floating_point) or (source.is_complex and target.is_complex)
