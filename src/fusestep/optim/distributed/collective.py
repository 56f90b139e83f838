"""Add up the gradient norm over all ranks, so that they clip and skip together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.sharding import meshes, shards
from fusestep.validation import invalid

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


def check_process_group(group: object) -> None:
    """Raise ``InvalidOption`` unless ``group`` is a process group or ``None``."""
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise invalid("process_group", group, "pass a ProcessGroup that this rank belongs to, or None")


class Collective:
    """The all-reduces of one step's norm. It is false if the parameters are on this rank alone.

    The sum runs over each device mesh that no other contains, and then over ``others``, a process group whose ranks
    hold different parameters. It is built from all parameters, with a gradient or not, so that every rank makes the
    same calls.

    A tensor is taken to be replicated wherever it is not sharded. Every replica adds a fraction of its squares, rather
    than one of them all, so that a NaN in any replica is seen.
    """

    def __init__(self, params: Iterable[Tensor], others: ProcessGroup | None) -> None:
        others = others if others is not None and others.size() >= meshes.MIN_RANKS else None
        by_ranks: dict[frozenset[int], DeviceMesh] = {}
        for mesh in dict.fromkeys(param.device_mesh for param in params if shards.is_dtensor(param)):
            if mesh.get_coordinate() is not None and mesh.size() >= meshes.MIN_RANKS:
                by_ranks.setdefault(frozenset(meshes.ranks_of(mesh)), mesh)
        outermost = {ranks: mesh for ranks, mesh in by_ranks.items() if not any(ranks < other for other in by_ranks)}
        for ranks in outermost if others is not None else ():
            if len(both := ranks.intersection(dist.get_process_group_ranks(others))) > 1:
                raise invalid(
                    "process_group",
                    dist.get_process_group_ranks(others),
                    f"the ranks {sorted(both)} share a mesh, which is summed over in any case. "
                    "Give only ranks that hold other parameters, such as the stages of a pipeline",
                )
        self._meshes, self._other_ranks = list(outermost.values()), others
        self._ranks = math.prod(map(len, outermost))
        self._route: list[tuple[ProcessGroup, torch.device]] = []
        self._device: torch.device | None = None
        #: After ``reduce``: the sum of squares over all ranks, and how many of them have gradients.
        self.squares: Tensor
        self.active: Tensor

    def __bool__(self) -> bool:
        return bool(self._meshes) or self._other_ranks is not None

    def norm_weight(self, param: Tensor) -> float:
        """Return the factor on this rank's squares of ``param``: one over the number of its replicas."""
        return shards.shard_count(param) / self._ranks

    def message_on(self, device: torch.device) -> Tensor:
        """Return the two float64 values to fill before ``reduce``: this rank's sum of squares, and a count of 1."""
        if self._device != device:
            groups = [*map(meshes.spanning_group, self._meshes), *filter(None, [self._other_ranks])]
            self._route = [(group, meshes.communication_device(group, device)) for group in groups]
            with torch.inference_mode(False):
                self._message = torch.empty(2, dtype=torch.float64, device=device)
                self.squares, self.active = self._message.split(1)
            self._device = device
        return self._message

    def reduce(self) -> None:
        """Add up the message over all ranks, in place."""
        for group, device in self._route:
            if device == self._device:
                dist.all_reduce(self._message, group=group)
            else:
                dist.all_reduce(carried := self._message.to(device), group=group)
                self._message.copy_(carried)

    def describe(self) -> Sequence[str]:
        """Return the lines for ``explain``."""
        parts = [f"a mesh of {mesh.size()} ranks" for mesh in self._meshes]
        parts += [f"a process group of {self._other_ranks.size()}"] if self._other_ranks is not None else []
        return [f"norm: one all-reduce of two numbers over {', then '.join(parts)}"] if parts else []
