"""The part of a plan for a memory plan: which parameters share a round, and which tensors are on the host."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fusestep.backends import rounds
from fusestep.backends.round_launcher import RoundLayout
from fusestep.errors import InvalidTensor
from fusestep.optim import matrices
from fusestep.optim.memory_plan import MemoryPlan
from fusestep.optim.state.host_gradients import HostGradients
from fusestep.optim.step.matrix_plan import Workspaces
from fusestep.optim.step.params import StepParam
from fusestep.sharding import shards
from fusestep.tensor_check.order import TensorOrder


def even_size(param: Tensor) -> int:
    """Return the real elements of a shard, as if all were equal. Unlike the true size, it is the same on every rank."""
    return param.numel() * (2 if param.is_complex() else 1) // shards.shard_count(param)


class RoundPlan:
    """Divides the parameters into rounds. Each round may have collectives, so all ranks of a mesh get the same ones."""

    def __init__(
        self,
        params: Sequence[StepParam],
        order: TensorOrder,
        memory: MemoryPlan,
        host_gradients: HostGradients,
        has_other_ranks: bool,
    ) -> None:
        self._params = params
        self._runs_idle = has_other_ranks and not memory.in_backward
        self._by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._on_host: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for index, item in enumerate(params):
            _require_even_stack(item)
            device, spec = shards.local(item.param).device, item.checked.state_spec
            self._by_device[device].append(item.param)
            if spec.offloaded:
                pairs = zip(order.state_of(index)[1:], spec.kernel_keys[1:], strict=False)
                self._on_host[device] |= {position: shards.local(item.state[key]) for position, key in pairs}
            if item.param in host_gradients.buffers:
                self._on_host[device][order.gradient_of(index)] = host_gradients.buffers[item.param]
        self._keys: dict[Tensor, Hashable] = {}

    def round_keys(self, workspaces: Workspaces) -> dict[Tensor, Hashable]:
        """Form the rounds, and return the key of each parameter's."""
        members: list[Sequence[Tensor]] = []
        for workspace, held in (pair for pairs in workspaces.values() for pair in pairs):
            members += [held[r.indices.start : r.indices.stop] for r in workspace.arrange([True] * len(held)).rounds]
        in_workspaces = {param for params in members for param in params}
        for device, params in self._by_device.items():
            others = [param for param in params if param not in in_workspaces]
            runs = rounds.consecutive(list(map(even_size, others)), self._round_size(device))
            members += [others[run.start : run.stop] for run in runs]
        self._keys = {param: key for key, params in enumerate(members) for param in params}
        return self._keys

    def layout(self, device: torch.device) -> RoundLayout:
        """After ``round_keys``: return what the launcher of a device needs to know."""
        keys = {index: self._keys[item.param] for index, item in enumerate(self._params)}
        sharing = Counter(keys.values())
        alone = (index for index, key in keys.items() if sharing[key] == 1 and self._on_host[device])
        return RoundLayout(keys, dict.fromkeys(alone, self._round_size(device)), self._on_host[device], self._runs_idle)

    def _round_size(self, device: torch.device) -> int:
        return rounds.round_size(sum(map(even_size, self._by_device.get(device, ()))))


def _require_even_stack(item: StepParam) -> None:
    """Refuse a stack of matrices of which the ranks hold unequal numbers, since their rounds would differ."""
    traits, param = item.checked.traits, item.param
    if not traits.orthogonalization or not shards.is_dtensor(param) or matrices.is_split(param, traits):
        return
    cuts = list(zip(shards.split_axes(param), param.device_mesh.shape, strict=True))
    if any(size % math.prod(n for cut, n in cuts if cut == axis) for axis, size in enumerate(param.shape)):
        raise InvalidTensor(
            f"parameter '{item.name}' is a stack of matrices that the ranks share unevenly, which Muon cannot take "
            "under in_backward or offload. Shard it evenly, or give it to AdamW",
            parameters=[item.name],
        )
