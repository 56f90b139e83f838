"""From the members of a step to one batch for each device."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.backends import selection
from fusestep.backends.backend import Backend, TableEntry
from fusestep.backends.matrix.launch import MatrixBackend, MatrixEntry
from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix.workspace import LocalWorkspace, Workspace, budget
from fusestep.backends.plain_torch import TorchBackend
from fusestep.optim import matrices
from fusestep.optim.distributed.collective import Collective
from fusestep.optim.distributed.exchange import ShardedWorkspace
from fusestep.optim.options import GroupSpec
from fusestep.optim.state.spec import is_unset
from fusestep.optim.state.storage import noise_offset
from fusestep.optim.step.params import Groups, StepParam
from fusestep.rules.rule import SEED
from fusestep.sharding import shards

_Workspaces = dict[torch.device, list[tuple[Workspace, Sequence[MatrixEntry]]]]


class Batching:
    """A step's tensors form one list: the gradients, the parameters, then each state in turn."""

    def __init__(
        self, groups: Groups, group_specs: Sequence[GroupSpec], members: Sequence[StepParam], collective: Collective
    ) -> None:
        self._listed = {
            param: group_spec
            for group, group_spec in zip(groups, group_specs, strict=True)
            for param in (group["params"] if group_spec.matrix else ())
            if not is_unset(param)
        }
        #: The matrices that are cut up among ranks, with a gradient here or not.
        self.split = {
            param: group_spec for param, group_spec in self._listed.items() if matrices.is_split(param, group_spec)
        }
        self._collective = collective
        real = (shards.local(param).device for group in groups for param in group["params"] if not is_unset(param))
        self._idle_device = next(real, torch.device("cpu"))
        self._entries: dict[torch.device, list[TableEntry]] = {
            shards.local(member.param).device: [] for member in members
        }
        self._matrices: dict[Tensor, tuple[Task, MatrixEntry]] = {}
        self._tensor_count = 2 * len(members)
        for index, member in enumerate(members):
            self._add(member, index, len(members) + index)

    def _add(self, member: StepParam, gradient: int, weight: int) -> None:
        own, (variant, *after) = shards.local(member.param), member.variants()
        counter, *parts = range(self._tensor_count, self._tensor_count + len(member.keys))
        self._tensor_count += len(member.watched)
        written = (weight, *parts)
        weights = len(member.storage.weight.dtypes) if after else 0
        size, share = own.numel() * (2 if own.is_complex() else 1), self._collective.share(member.param)
        first = noise_offset(member.param, int(member.values[SEED])) if member.storage.random else 0
        entry = TableEntry(
            variant, size, member.group_spec.scalars, (counter, gradient, *written[weights:]), share, first
        )
        if member.task is None:
            self._entries[own.device].append(entry)
        else:
            self._matrices[member.param] = member.task, MatrixEntry(entry, after[0], written[:weights])

    def backends(self, scalar_count: int) -> list[Backend | MatrixBackend]:
        """A rank with nothing to update gets an empty batch, so that it keeps step with the others."""
        workspaces: _Workspaces = defaultdict(list)
        self._add_exchanges(workspaces)
        self._add_local_stages(workspaces)
        devices = list(dict.fromkeys([*self._entries, *workspaces])) or [self._idle_device] * bool(self._collective)
        backends: list[Backend | MatrixBackend] = []
        # An accelerator comes first: it keeps the verdict, which can then be used without a wait.
        for device in sorted(devices, key=lambda device: device.type == "cpu"):
            backend_class = selection.backend_for(device) if device in self._entries else TorchBackend
            entries = self._entries.get(device, [])
            if device in workspaces:
                backends.append(
                    MatrixBackend(
                        backend_class, device, entries, workspaces[device], (scalar_count, self._tensor_count)
                    )
                )
            else:
                backends.append(backend_class(device, entries, scalar_count))
        return backends

    def _add_exchanges(self, workspaces: _Workspaces) -> None:
        found: dict[tuple[torch.device, Any], list[tuple[Any, Task]]] = defaultdict(list)
        for param in itertools.compress(self.split, trained(list(self.split))):
            if shards.is_sharded(param) and (task := matrices.task_of(param, self.split[param])):
                found[shards.local(param).device, param.device_mesh].append((param, task))
        for (device, _), tasks in found.items():
            workspace = ShardedWorkspace(tasks, matrices.matrix_ops_for(tasks[0][0], split=True), device)
            own = {param: index for index, param in enumerate(p for p in workspace.params if p in self._matrices)}
            workspace.members = list(map(own.get, workspace.params))
            workspaces[device].append((workspace, [self._matrices[param][1] for param in own]))

    def _add_local_stages(self, workspaces: _Workspaces) -> None:
        found: dict[torch.device, dict[Task, list[MatrixEntry]]] = defaultdict(lambda: defaultdict(list))
        for param, (task, entry) in self._matrices.items():
            if param not in self.split:
                found[shards.local(param).device][task].append(entry)
        # Idle matrices count toward the limit too, so that a resumed run stacks the others alike.
        whole = [shards.local(param) for param in self._listed if param not in self.split]
        for device, kinds in found.items():
            tasks, entries = zip(*((task, entry) for task, equal in kinds.items() for entry in equal), strict=True)
            limit = budget(sum(own.numel() for own in whole if own.device == device), device)
            workspaces[device].append(
                (LocalWorkspace(tasks, selection.backend_for(device).matrix_ops(device), device, limit), entries)
            )


def trained(params: Sequence[Tensor]) -> list[bool]:
    """Unlike the presence of a gradient, this is the same on every rank."""
    return [param.requires_grad or param.grad is not None for param in params]
