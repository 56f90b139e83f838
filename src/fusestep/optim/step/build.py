"""From the members of a step to one batch for each device."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.backends import selection
from fusestep.backends.backend import Batch, Row
from fusestep.backends.matrix.launch import MatrixBatch, MatrixRow
from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix.workspace import LocalStage, Stage, budget
from fusestep.backends.plain_torch import ReferenceBatch
from fusestep.optim import matrices
from fusestep.optim.distributed.collective import Collective
from fusestep.optim.distributed.exchange import ExchangeStage
from fusestep.optim.options import Recipe
from fusestep.optim.state.spec import is_unset
from fusestep.optim.state.storage import first_number
from fusestep.optim.step.params import Groups, Member
from fusestep.rules.rule import SEED
from fusestep.sharding import shards

_Stages = dict[torch.device, list[tuple[Stage, Sequence[MatrixRow]]]]


class Batching:
    """A step's tensors form one list: the gradients, the parameters, then each history in turn."""

    def __init__(
        self, groups: Groups, recipes: Sequence[Recipe], members: Sequence[Member], collective: Collective
    ) -> None:
        self._listed = {
            param: recipe
            for group, recipe in zip(groups, recipes, strict=True)
            for param in (group["params"] if recipe.matrix else ())
            if not is_unset(param)
        }
        #: The matrices that are cut up among ranks, with a gradient here or not.
        self.split = {param: recipe for param, recipe in self._listed.items() if matrices.is_split(param, recipe)}
        self._collective = collective
        real = (shards.local(param).device for group in groups for param in group["params"] if not is_unset(param))
        self._idle_device = next(real, torch.device("cpu"))
        self._rows: dict[torch.device, list[Row]] = {shards.local(member.param).device: [] for member in members}
        self._matrices: dict[Tensor, tuple[Task, MatrixRow]] = {}
        self._tensor_count = 2 * len(members)
        for index, member in enumerate(members):
            self._add(member, index, len(members) + index)

    def _add(self, member: Member, gradient: int, weight: int) -> None:
        own, (variant, *after) = shards.local(member.param), member.variants()
        counter, *parts = range(self._tensor_count, self._tensor_count + len(member.keys))
        self._tensor_count += len(member.watched)
        written = (weight, *parts)
        weights = len(member.storage.weight.dtypes) if after else 0
        size, share = own.numel() * (2 if own.is_complex() else 1), self._collective.share(member.param)
        first = first_number(member.param, int(member.values[SEED])) if member.storage.random else 0
        row = Row(variant, size, member.recipe.numbers, (counter, gradient, *written[weights:]), share, first)
        if member.task is None:
            self._rows[own.device].append(row)
        else:
            self._matrices[member.param] = member.task, MatrixRow(row, after[0], written[:weights])

    def batches(self, number_count: int) -> list[Batch | MatrixBatch]:
        """A rank with nothing to update gets an empty batch, so that it keeps step with the others."""
        stages: _Stages = defaultdict(list)
        self._add_exchanges(stages)
        self._add_local_stages(stages)
        devices = list(dict.fromkeys([*self._rows, *stages])) or [self._idle_device] * bool(self._collective)
        batches: list[Batch | MatrixBatch] = []
        # An accelerator comes first: it keeps the verdict, which can then be used without a wait.
        for device in sorted(devices, key=lambda device: device.type == "cpu"):
            backend = selection.backend_for(device) if device in self._rows else ReferenceBatch
            rows = self._rows.get(device, [])
            if device in stages:
                batches.append(MatrixBatch(backend, device, rows, stages[device], (number_count, self._tensor_count)))
            else:
                batches.append(backend(device, rows, number_count))
        return batches

    def _add_exchanges(self, stages: _Stages) -> None:
        found: dict[tuple[torch.device, Any], list[tuple[Any, Task]]] = defaultdict(list)
        for param in itertools.compress(self.split, trained(list(self.split))):
            if shards.is_sharded(param) and (task := matrices.task_of(param, self.split[param])):
                found[shards.local(param).device, param.device_mesh].append((param, task))
        for (device, _), tasks in found.items():
            stage = ExchangeStage(tasks, matrices.algebra_for(tasks[0][0], split=True), device)
            own = {param: index for index, param in enumerate(p for p in stage.params if p in self._matrices)}
            stage.members = list(map(own.get, stage.params))
            stages[device].append((stage, [self._matrices[param][1] for param in own]))

    def _add_local_stages(self, stages: _Stages) -> None:
        found: dict[torch.device, dict[Task, list[MatrixRow]]] = defaultdict(lambda: defaultdict(list))
        for param, (task, row) in self._matrices.items():
            if param not in self.split:
                found[shards.local(param).device][task].append(row)
        # Idle matrices count toward the limit too, so that a resumed run stacks the others alike.
        whole = [shards.local(param) for param in self._listed if param not in self.split]
        for device, kinds in found.items():
            tasks, rows = zip(*((task, row) for task, equal in kinds.items() for row in equal), strict=True)
            limit = budget(sum(own.numel() for own in whole if own.device == device), device)
            stages[device].append(
                (LocalStage(tasks, selection.backend_for(device).algebra(device), device, limit), rows)
            )


def trained(params: Sequence[Tensor]) -> list[bool]:
    """Unlike the presence of a gradient, this is the same on every rank."""
    return [param.requires_grad or param.grad is not None for param in params]
