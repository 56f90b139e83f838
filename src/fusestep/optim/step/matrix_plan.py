"""The part of a plan for rules that call ``orthogonalize``: which workspace each matrix passes through."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.backends import selection
from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix.workspace import LocalWorkspace, Workspace, budget
from fusestep.compiler.variants import Traits
from fusestep.optim import matrices
from fusestep.optim.checks import is_lazy_or_meta
from fusestep.optim.distributed.exchange import ShardedWorkspace
from fusestep.optim.groups import Groups
from fusestep.optim.options import GroupSpec
from fusestep.optim.param_rule import traits_for
from fusestep.sharding import shards

#: For each device: its workspaces, each with the parameters that pass through it, in order.
Workspaces = dict[torch.device, list[tuple[Workspace, Sequence[Tensor]]]]


class MatrixPlan:
    """Collects the parameters whose rule calls ``orthogonalize``. For any other optimizer it stays empty."""

    def __init__(self, groups: Groups, group_specs: Sequence[GroupSpec]) -> None:
        #: Every such parameter, with a gradient or not.
        self._traits: dict[Tensor, Traits] = {}
        for group, spec in zip(groups, group_specs, strict=True):
            by_rank = {p.ndim: p for p in group["params"] if not torch.nn.parameter.is_lazy(p)}
            traits = {rank: traits_for(param, spec) for rank, param in by_rank.items()}
            if any(found.orthogonalization for found in traits.values()):
                real = (param for param in group["params"] if not is_lazy_or_meta(param))
                self._traits |= {param: traits[param.ndim] for param in real if traits[param.ndim].orthogonalization}
        #: Those that the ranks must orthogonalise together, and whether each is being trained.
        self._split = [param for param, traits in self._traits.items() if matrices.is_split(param, traits)]
        self._trained = self._trained_now()
        #: After ``workspaces``: the key of the round of each of those that is being trained.
        self.rounds: dict[Tensor, Hashable] = {}

    def fits(self) -> bool:
        """Return whether the same split matrices are being trained. All ranks must exchange the same ones."""
        return not self._split or self._trained_now() == self._trained

    def workspaces(self, params: Sequence[Tensor]) -> Workspaces:
        """Allocate the workspaces for those of the step's ``params`` that hold matrices to orthogonalise."""
        tasks = {p: task for p in params if p in self._traits and (task := matrices.task_of(p, self._traits[p]))}
        workspaces: Workspaces = defaultdict(list)
        self._add_sharded(tasks, workspaces)
        self._add_local(tasks, workspaces)
        return workspaces

    def _trained_now(self) -> list[bool]:
        """Unlike the presence of a gradient, this is the same on every rank."""
        return [param.requires_grad or param.grad is not None for param in self._split]

    def _add_sharded(self, planned: dict[Tensor, Task], workspaces: Workspaces) -> None:
        by_mesh: dict[tuple[torch.device, Any], list[tuple[Any, Task]]] = defaultdict(list)
        for param in itertools.compress(self._split, self._trained):
            if shards.is_dtensor(param) and (task := matrices.task_of(param, self._traits[param])):
                by_mesh[shards.local(param).device, param.device_mesh].append((param, task))
        for (device, _), tasks in by_mesh.items():
            workspace = ShardedWorkspace(tasks, matrices.matrix_ops_for(tasks[0][0], split=True), device)
            held: dict[Tensor, int] = {param: i for i, param in enumerate(p for p in workspace.params if p in planned)}
            workspace.entry_indices = list(map(held.get, workspace.params))
            self.rounds.update(zip(workspace.params, workspace.round_keys, strict=True))
            workspaces[device].append((workspace, list(held)))

    def _add_local(self, planned: dict[Tensor, Task], workspaces: Workspaces) -> None:
        split = set(self._split)
        by_device: dict[torch.device, dict[Task, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for param, task in planned.items():
            if param not in split:
                by_device[shards.local(param).device][task].append(param)
        # Matrices with no gradient count toward the budget too, so that a resumed run stacks the others alike.
        whole = [shards.local(param) for param in self._traits if param not in split]
        for device, by_task in by_device.items():
            tasks, held = zip(*((task, param) for task, equal in by_task.items() for param in equal), strict=True)
            limit = budget(sum(tensor.numel() for tensor in whole if tensor.device == device), device)
            matrix_ops = selection.backend_for(device).matrix_ops(device)
            workspaces[device].append((LocalWorkspace(tasks, matrix_ops, device, limit), held))
