"""The parameters that take part in a step: found, fully checked, and given a state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.matrix.task import Task
from fusestep.compiler.formats import MASTER_KEYS, Storage
from fusestep.compiler.passes import Variant
from fusestep.errors import InvalidParameter, InvalidState, InvalidTensor
from fusestep.optim.checks import Problems, check_pair, overlaps, storage_problem
from fusestep.optim.matrices import check_matrix, task_of
from fusestep.optim.options import GroupSpec
from fusestep.optim.state import packing
from fusestep.optim.state.spec import (
    StateTensorSpec,
    check_part,
    converted,
    fits,
    is_counter,
    new_seed,
    parts_of,
    place_counters,
    read_count,
    start_value,
)
from fusestep.optim.state.storage import storage_of
from fusestep.rules.matrix import MatrixRule
from fusestep.rules.rule import SEED
from fusestep.sharding import shards

Groups = Sequence[Mapping[str, Any]]


@dataclass
class StepParam:
    """``state`` is complete and ready for a kernel, but not yet stored in the optimizer."""

    name: str
    param: Tensor
    group_spec: GroupSpec
    storage: Storage
    parts: list[StateTensorSpec]
    #: Its state, with what is packed gathered.
    values: dict[str, Any]
    #: What a matrix stage does with it, if anything.
    task: Task | None

    @property
    def keys(self) -> tuple[str, ...]:
        """Those of the tensors that its kernel takes."""
        return ("step", *(key for part in self.parts for key in part.keys))

    @property
    def watched(self) -> tuple[str, ...]:
        """``keys``, then the others under which a new value must be noticed."""
        return (*self.keys, *(part.key for part in self.parts if part.packing), *[SEED] * self.storage.random)

    @property
    def history(self) -> dict[str, Any]:
        return packing.spread(self.values)

    def label(self) -> str:
        """Its rule, state and dtypes, in words."""
        dtypes = dict.fromkeys(tensor.dtype for tensor in (self.param, self.param.grad) if tensor is not None)
        kinds = " with gradients in ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        kinds += ", rounded stochastically" * self.storage.weight.random
        narrow = {part.key for part in self.parts if part.dtype == torch.bfloat16}
        keys = (f"{key} in bfloat16" if key in narrow else key for key in self.keys)
        return f"{self.group_spec.rule.name} on {kinds} ({', '.join(keys)})"

    def variants(self) -> tuple[Variant, ...]:
        """One, or those on both sides of its matrix stage."""
        rule, grad = self.group_spec.rule, self.param if self.param.grad is None else self.param.grad
        key = self.group_spec.specialization, self.storage, grad.dtype.to_real()
        if self.task is None:
            return (rule._variant(*key),)
        assert isinstance(rule, MatrixRule)
        return rule.halves(*key, self.task.source_dtype, self.task.dtype)


def parameter_name(group: Mapping[str, Any], index: int, position: int) -> str:
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return str(names[position])
    return f"param_groups[{index}][{position}]"


def distinct_parameters(groups: Groups) -> Iterator[tuple[str, Tensor, int]]:
    """Each parameter's name and group index, once even if it is tied. Raises if one is in two groups."""
    homes: dict[int, int] = {}
    problems = Problems()
    for index, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            name = parameter_name(group, index, position)
            if not isinstance(param, Tensor):
                problems.add(InvalidParameter, name, f"'{name}' is a {type(param).__name__}, not a tensor")
            elif id(param) not in homes:
                homes[id(param)] = index
                yield name, param, index
            elif homes[id(param)] != index:
                places = f"is in groups {homes[id(param)]} and {index}"
                problems.add(InvalidParameter, name, f"parameter '{name}' {places}; keep it in one")
    problems.raise_any()


def positions(groups: Groups) -> dict[int, int]:
    """Where each parameter first comes in all groups, by its ``id``. That is its key in a state dict, and its seed."""
    found: dict[int, int] = {}
    for position, param in enumerate(param for group in groups for param in group["params"]):
        found.setdefault(id(param), position)
    return found


def find_params(groups: Groups, group_specs: Sequence[GroupSpec], state: Mapping[Tensor, Any]) -> list[StepParam]:
    """Check every parameter that has a gradient, and prepare its state. Changes nothing.

    A trainable parameter with state but no gradient just now joins too if it is ready as it is, so
    that gradients which come and go do not cost a new plan each time.
    """
    problems = Problems()
    members = []
    for name, param, index in list(distinct_parameters(groups)):
        idle = param.grad is None
        found = state.get(param, {})
        if idle and not (found and param.requires_grad):
            continue
        noted = Problems() if idle else problems
        check_pair(name, param, param.grad, noted)
        if name not in noted and not isinstance(found, Mapping):
            noted.add(InvalidState, name, f"state for '{name}' is a {type(found).__name__}, not a dict")
        group_spec = group_specs[index]
        check_matrix(name, param, group_spec, noted)
        if name in noted:
            continue
        parts = parts_of(param, group_spec, groups[index])
        member = StepParam(
            name,
            param,
            group_spec,
            storage_of(param, group_spec),
            parts,
            packing.gathered(found),
            task_of(param, group_spec),
        )
        _check_history(member, noted)
        if name not in noted and (not idle or _is_ready(member)):
            members.append(member)
    problems.raise_any()

    members = _without_overlaps(members, problems)
    problems.raise_any()
    for member in members:
        member.variants()  # a rule that is refused should cost no allocation
    with torch.inference_mode(False), torch.no_grad():
        place_counters((member.param, member.values) for member in members)
        places = positions(groups)
        for member in members:
            _complete(member, places[id(member.param)])
    return members


def _check_history(member: StepParam, problems: Problems) -> None:
    for part in member.parts:
        if member.values.get(part.key) is not None:
            check_part(member.name, member.values[part.key], member.param, part, problems)
    step = member.values.get("step")
    if isinstance(step, Tensor) and (problem := storage_problem(step)):
        problems.add(InvalidTensor, member.name, f"state 'step' for '{member.name}' {problem}")
    elif step is not None and not is_counter(step, member.param) and member.param.grad is not None:
        member.values["step"] = read_count(member.name, step, problems)
    if member.storage.random and member.values.get(SEED) is not None:
        member.values[SEED] = read_count(member.name, member.values[SEED], problems, SEED)


def _is_ready(member: StepParam) -> bool:
    if not is_counter(member.values.get("step"), member.param):
        return False
    return all(fits(member.values.get(part.key), member.param, part) for part in member.parts)


def _without_overlaps(members: list[StepParam], problems: Problems) -> list[StepParam]:
    """A kernel writes all of these tensors at once, so memory that two of them share would be a race."""
    written = []
    for member in members:
        written.append(((member, "parameter"), shards.local(member.param)))
        found = member.history
        for key in member.keys:
            if isinstance(value := found.get(key), Tensor):
                written.append(((member, f"state '{key}' of"), shards.local(value)))
    idle: set[int] = set()
    for pair in overlaps(written):
        without_gradient = {id(member) for member, _ in pair if member.param.grad is None}
        idle |= without_gradient
        for (member, what), (other, other_what) in (pair, pair[::-1]) if not without_gradient else ():
            problems.add(
                InvalidTensor,
                member.name,
                f"{what} '{member.name}' shares memory with {other_what} '{other.name}'; "
                "to tie weights, use the same Parameter in both places, and otherwise clone one",
            )
    return [member for member in members if id(member) not in idle]


def _complete(member: StepParam, position: int) -> None:
    """Start what is missing, and let what exists follow a parameter that was moved or cast, and its group's storage."""
    found, param = member.values, member.param
    for part in member.parts:
        value = found.get(part.key)
        if value is None:
            found[part.key] = start_value(param, part)
        elif not fits(value, param, part):
            found[part.key] = converted(value, param, part)
    for key in MASTER_KEYS.difference(member.keys):
        found.pop(key, None)
    seed = found.pop(SEED, None)
    if member.storage.random:
        found[SEED] = new_seed(position if seed is None else seed)
