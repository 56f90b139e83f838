"""A parameter's history: which tensors it has, how they start, and how found ones are made to fit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep import shards
from fusestep._torch import unflattening_optimizer
from fusestep.errors import DeviceMismatch, InvalidState, InvalidTensor, ParameterRank, ShapeMismatch
from fusestep.kernels.formats import WEIGHT_FORMATS
from fusestep.optim.checks import Problems, dense_strides, has_layout, storage_problem
from fusestep.optim.options import Recipe
from fusestep.rules.muon import muon
from fusestep.rules.sgd import sgd
from fusestep.values import real_number

#: The keys under which any weight format keeps its extra precision.
MASTER_KEYS = frozenset(key for stored in WEIGHT_FORMATS.values() for key, _ in stored.extras)

#: The rules for which torch's optimizer keeps no count.
UNCOUNTED = (sgd, muon)

LAST_STEP = 2**63 - 1


class Histories(defaultdict[Tensor, dict[str, Any]]):
    """``optimizer.state``. Always true: distributed checkpointing takes a step to fill an empty one."""

    def __bool__(self) -> bool:
        return True

    def __missing__(self, param: Tensor) -> dict[str, Any]:
        # From a flat state dict it would otherwise restore only the keys that are here already, which is none.
        if (optimizer := unflattening_optimizer()) is not None and optimizer.state is self:
            return dict.fromkeys(optimizer._history_keys(param))
        return super().__missing__(param)


@dataclass(frozen=True)
class Part:
    """One tensor of a history, other than the counter."""

    key: str
    dtype: torch.dtype
    start: Any = 0.0
    nonnegative: bool = False


def is_unset(tensor: Tensor) -> bool:
    """Whether it is lazy or on the meta device, and so has no values."""
    return torch.nn.parameter.is_lazy(tensor) or tensor.is_meta


def can_hold(param: Tensor) -> bool:
    """Whether the parameter can have a history."""
    return not is_unset(param) and param.dtype.to_real() in WEIGHT_FORMATS


def parts_of(param: Tensor, recipe: Recipe, group: Mapping[str, Any]) -> list[Part]:
    """In the order in which the kernel takes them."""
    stored = WEIGHT_FORMATS[param.dtype.to_real()]

    def held(dtype: torch.dtype) -> torch.dtype:
        return dtype.to_complex() if param.is_complex() else dtype

    parts = [Part(key, held(dtype)) for key, dtype in stored.extras]
    for state in recipe.form.state:
        start = recipe.rule.value(group, state.start) if isinstance(state.start, str) else state.start
        parts.append(Part(state.name, held(stored.compute_dtype), start, state.nonnegative))
    return parts


def start_value(param: Tensor, part: Part) -> Tensor:
    tensor = _allocate(param, part)
    (torch.view_as_real(tensor) if tensor.is_complex() else tensor).fill_(part.start)
    return shards.like(param, tensor)


def placed(value: Tensor, param: Tensor, part: Part) -> Tensor:
    """A copy with the parameter's device, strides and placement, in the part's dtype."""
    return shards.like(param, _allocate(param, part).copy_(shards.part_for(value, param).detach()))


def fits(value: Any, param: Tensor, part: Part) -> bool:
    """Whether a kernel can use ``value``, which passed ``check_part``, as it is."""
    if value is None or value.dtype != part.dtype or not shards.placed_alike(value, param):
        return False
    value, param = shards.local(value), shards.local(param)
    return bool(value.device == param.device) and has_layout(value, dense_strides(param))


def check_part(name: str, value: Any, param: Tensor, part: Part, problems: Problems) -> None:
    """Note why ``value`` cannot become this part of the parameter's history. Reads no data."""
    subject = f"history '{part.key}' for '{name}'"
    if not isinstance(value, Tensor):
        problems.add(InvalidState, name, f"{subject} is a {type(value).__name__}, not a tensor")
    elif problem := storage_problem(shards.local(value)):
        problems.add(InvalidTensor, name, f"{subject} {problem}")
    elif value.shape != param.shape:
        transposed = value.shape[::-1] == param.shape
        problems.add(
            ShapeMismatch if value.ndim == param.ndim else ParameterRank,
            name,
            f"{subject} has shape {tuple(value.shape)}, but the parameter has {tuple(param.shape)}; "
            + ("was the layer transposed?" if transposed else "remove its history to start it afresh"),
        )
    elif problem := shards.misfit(value, param):
        problems.add(DeviceMismatch, name, f"{subject} {problem}")
    elif value.dtype != part.dtype and not _converts(value.dtype, part.dtype):
        problems.add(InvalidState, name, f"{subject} has dtype {value.dtype}, which cannot stand for {part.dtype}")


def is_counter(value: Any, param: Tensor) -> bool:
    """Whether a kernel can use ``value`` as the parameter's counter."""
    if not isinstance(value, Tensor) or storage_problem(value):
        return False
    here = value.device == shards.local(param).device
    return here and value.dtype == torch.int64 and value.shape == () and not value.is_neg()


def read_count(name: str, value: Any, problems: Problems) -> int:
    """A counter in any of the forms that torch uses. Waits for its device."""
    if isinstance(value, Tensor) and not storage_problem(value) and value.numel() == 1:
        value = value.item()
    number = value if type(value) is int else real_number(value)
    if number is None or not 0 <= number < LAST_STEP or number != int(number):
        problems.add(InvalidState, name, f"history for '{name}' has step {value!r}, which is no count of steps")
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
    stored = WEIGHT_FORMATS[param.dtype.to_real()]
    weight = param.detach().resolve_conj()
    extras = [history.get(key) for key, _ in stored.extras]
    if not stored.extras or not all(isinstance(e, Tensor) and e.shape == param.shape for e in extras):
        return weight.to(stored.compute_dtype.to_complex() if param.is_complex() else stored.compute_dtype, copy=True)
    tensors = [weight, *(extra.to(param.device) for extra in extras if extra is not None)]
    if param.is_complex():
        return torch.view_as_complex(stored.load(*map(torch.view_as_real, tensors)))
    return stored.load(*tensors)


def _allocate(param: Tensor, part: Part) -> Tensor:
    own = shards.local(param)
    return torch.empty_strided(own.shape, dense_strides(own), dtype=part.dtype, device=own.device)


def holds(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a part of ``target`` is saved as ``source``. A remainder may have been widened so that it can be sent."""
    return source == target or (source, target) == (torch.int32, torch.int16)


def _converts(source: torch.dtype, target: torch.dtype) -> bool:
    """Numbers convert within the reals or within the complex."""
    if holds(source, target):
        return True
    return (source.is_floating_point and target.is_floating_point) or (source.is_complex and target.is_complex)
