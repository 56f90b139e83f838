"""One norm over all ranks."""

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
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise invalid("process_group", group, "pass a ProcessGroup that this rank belongs to, or None")


class Collective:
    """Sums over each mesh that no other contains, and then over ``others``, whose ranks hold other parameters.

    It is built from all parameters, with a gradient or not, so that every rank does the same. A tensor is taken
    to be replicated wherever it is not split. Every replica adds its share, and so a NaN in any of them is seen.
    """

    def __init__(self, params: Iterable[Tensor], others: ProcessGroup | None) -> None:
        others = others if others is not None and others.size() >= meshes.FEWEST_RANKS else None
        by_ranks: dict[frozenset[int], DeviceMesh] = {}
        for mesh in dict.fromkeys(param.device_mesh for param in params if shards.is_sharded(param)):
            if mesh.get_coordinate() is not None and mesh.size() >= meshes.FEWEST_RANKS:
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

    def share(self, param: Tensor) -> float:
        """What this rank's squares count for."""
        return shards.shard_count(param) / self._ranks

    def message_on(self, device: torch.device) -> Tensor:
        """Two float64 words to fill: the sum of squares here, and 1."""
        if self._device != device:
            groups = [*map(meshes.spanning_group, self._meshes), *filter(None, [self._other_ranks])]
            self._route = [(group, meshes.carrier(group, device)) for group in groups]
            with torch.inference_mode(False):
                self._message = torch.empty(2, dtype=torch.float64, device=device)
                self.squares, self.active = self._message.split(1)
            self._device = device
        return self._message

    def reduce(self) -> None:
        for group, device in self._route:
            if device == self._device:
                dist.all_reduce(self._message, group=group)
            else:
                dist.all_reduce(carried := self._message.to(device), group=group)
                self._message.copy_(carried)

    def describe(self) -> Sequence[str]:
        parts = [f"a mesh of {mesh.size()} ranks" for mesh in self._meshes]
        parts += [f"a process group of {self._other_ranks.size()}"] if self._other_ranks is not None else []
        return [f"norm: one all-reduce of two numbers over {', then '.join(parts)}"] if parts else []
