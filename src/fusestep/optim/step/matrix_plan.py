"""Muon's part of a plan: which parameters are orthogonalised, and in which workspace."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusestep.backends import selection
from fusestep.backends.backend import TableEntry
from fusestep.backends.matrix.launch import MatrixEntry
from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix.workspace import LocalWorkspace, Workspace, budget
from fusestep.compiler.matrix_variants import compile_after, compile_before
from fusestep.compiler.passes import Variant
from fusestep.optim import matrices
from fusestep.optim.checks import is_lazy_or_meta
from fusestep.optim.distributed.exchange import ShardedWorkspace
from fusestep.optim.groups import Groups
from fusestep.optim.options import GroupSpec
from fusestep.optim.step.params import StepParam
from fusestep.sharding import shards

#: For each device: its workspaces, each with the entries of the matrices that pass through it.
Workspaces = dict[torch.device, list[tuple[Workspace, Sequence[MatrixEntry]]]]


class MatrixPlan:
    """Collects the parameters whose rule calls ``orthogonalize``. For any other optimizer it stays empty."""

    def __init__(self, groups: Groups, group_specs: Sequence[GroupSpec]) -> None:
        #: Every such parameter, with a gradient or not.
        self._options = {
            param: options
            for group, options in zip(groups, map(matrices.options_of, group_specs), strict=True)
            if options is not None
            for param in group["params"]
            if not is_lazy_or_meta(param)
        }
        #: Those whose matrices are cut up among ranks, and whether each is being trained.
        self._split = [param for param, options in self._options.items() if matrices.is_split(param, options)]
        self._trained = self._trained_now()
        self._added: dict[Tensor, tuple[Task, MatrixEntry]] = {}

    def fits(self) -> bool:
        """Return whether the same split matrices are being trained. All ranks must exchange the same ones."""
        return not self._split or self._trained_now() == self._trained

    def add(self, step_param: StepParam, make_entry: Callable[[Variant], TableEntry]) -> bool:
        """Take over a parameter if it holds matrices to orthogonalise, and return whether it does."""
        param, storage = step_param.param, step_param.checked.storage
        if param not in self._options or (task := matrices.task_of(param, self._options[param])) is None:
            return False
        key = step_param.checked.group_spec.rule, step_param.checked.group_spec.specialization, storage
        entry = make_entry(compile_before(*key, step_param.checked.grad_dtype.to_real(), task.source_dtype))
        # The kernel before the products writes the state. The one after them writes the weight and its master.
        counter, gradient, *written = entry.tensors
        weights, state = written[: len(storage.weight.dtypes)], written[len(storage.weight.dtypes) :]
        before = replace(entry, tensors=(counter, gradient, *state))
        self._added[param] = task, MatrixEntry(before, compile_after(*key, task.dtype), tuple(weights))
        return True

    def workspaces(self) -> Workspaces:
        """Allocate the workspaces for the parameters that were added."""
        workspaces: Workspaces = defaultdict(list)
        self._add_sharded(workspaces)
        self._add_local(workspaces)
        return workspaces

    def _trained_now(self) -> list[bool]:
        """Unlike the presence of a gradient, this is the same on every rank."""
        return [param.requires_grad or param.grad is not None for param in self._split]

    def _add_sharded(self, workspaces: Workspaces) -> None:
        by_mesh: dict[tuple[torch.device, Any], list[tuple[Any, Task]]] = defaultdict(list)
        for param in itertools.compress(self._split, self._trained):
            if shards.is_dtensor(param) and (task := matrices.task_of(param, self._options[param])):
                by_mesh[shards.local(param).device, param.device_mesh].append((param, task))
        for (device, _), tasks in by_mesh.items():
            workspace = ShardedWorkspace(tasks, matrices.matrix_ops_for(tasks[0][0], split=True), device)
            added = {param: index for index, param in enumerate(p for p in workspace.params if p in self._added)}
            workspace.entry_indices = list(map(added.get, workspace.params))
            workspaces[device].append((workspace, [self._added[param][1] for param in added]))

    def _add_local(self, workspaces: Workspaces) -> None:
        split = set(self._split)
        by_device: dict[torch.device, dict[Task, list[MatrixEntry]]] = defaultdict(lambda: defaultdict(list))
        for param, (task, entry) in self._added.items():
            if param not in split:
                by_device[shards.local(param).device][task].append(entry)
        # Matrices with no gradient count toward the budget too, so that a resumed run stacks the others alike.
        whole = [shards.local(param) for param in self._options if param not in split]
        for device, by_task in by_device.items():
            tasks, entries = zip(*((task, entry) for task, equal in by_task.items() for entry in equal), strict=True)
            limit = budget(sum(tensor.numel() for tensor in whole if tensor.device == device), device)
            matrix_ops = selection.backend_for(device).matrix_ops(device)
            workspaces[device].append((LocalWorkspace(tasks, matrix_ops, device, limit), entries))
