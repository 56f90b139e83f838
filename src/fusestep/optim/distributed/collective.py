"""Add up the gradient norm over all ranks, so that they clip and skip together."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep._compat.distributed import are_fsdp1_shards, stepping_zero_redundancy_group
from fusestep.sharding import meshes, shards
from fusestep.validation import invalid

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


def check_process_group(group: object) -> None:
    """Raise ``InvalidOption`` unless ``group`` is a process group or ``None``."""
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise invalid("process_group", group, "pass a ProcessGroup that this rank belongs to, or None")


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _with_zero_redundancy(given: ProcessGroup | None, zero: ProcessGroup | None) -> list[ProcessGroup]:
    """Return the process groups to sum over, given the user's and ZeRO's, so that each rank counts once."""
    if given is None or zero is None:
        return [group for group in (given, zero) if group is not None]
    given_ranks, zero_ranks = (set(dist.get_process_group_ranks(group)) for group in (given, zero))
    if zero_ranks <= given_ranks:
        return [given]
    if len(zero_ranks & given_ranks) > 1:
        raise invalid(
            "process_group",
            sorted(given_ranks),
            f"ZeroRedundancyOptimizer spreads the parameters over the ranks {sorted(zero_ranks)}. "
            "Give a group with all of those, or with none but this one",
        )
    return [zero, given]


class Collective:
    """The all-reduces of one step's norm. It is false if the parameters are on this rank alone.

    The sum runs over each device mesh that no other contains, and then over ``others``, a process group whose ranks
    hold different parameters. The ranks of a ``ZeroRedundancyOptimizer`` that is taking the step are always summed
    over. It is built from all parameters, with a gradient or not, so that every rank makes the same calls.

    A tensor is taken to be replicated wherever it is not sharded. Every replica adds a fraction of its squares, rather
    than one of them all, so that a NaN in any replica is seen.
    """

    def __init__(self, params: Sequence[Tensor], others: ProcessGroup | None) -> None:
        groups = _with_zero_redundancy(others, stepping_zero_redundancy_group(params))
        self._other_ranks = [group for group in groups if group.size() >= meshes.MIN_RANKS]
        self._lacks_group = not groups and _has_other_ranks() and are_fsdp1_shards(params)
        by_ranks: dict[frozenset[int], DeviceMesh] = {}
        for mesh in dict.fromkeys(param.device_mesh for param in params if shards.is_dtensor(param)):
            if mesh.get_coordinate() is not None and mesh.size() >= meshes.MIN_RANKS:
                by_ranks.setdefault(frozenset(meshes.ranks_of(mesh)), mesh)
        outermost = {ranks: mesh for ranks, mesh in by_ranks.items() if not any(ranks < other for other in by_ranks)}
        for ranks, group in itertools.product(outermost, self._other_ranks):
            if len(both := ranks.intersection(dist.get_process_group_ranks(group))) > 1:
                raise invalid(
                    "process_group",
                    dist.get_process_group_ranks(group),
                    f"the ranks {sorted(both)} share a mesh, which is summed over in any case. "
                    "Give only ranks that hold other parameters, such as the stages of a pipeline",
                )
        self._meshes = list(outermost.values())
        self._ranks = math.prod(map(len, outermost))
        self._device: torch.device | None = None
        #: After ``reduce``: the sum of squares over all ranks, and how many of them have gradients.
        self.squares: Tensor
        self.active: Tensor

    def __bool__(self) -> bool:
        return bool(self._meshes or self._other_ranks)

    def require_whole_norm(self) -> None:
        """Raise if other ranks hold parts of the gradients and there is no process group to reach them."""
        if self._lacks_group:
            raise invalid(
                "process_group",
                None,
                "these parameters are shards of a FullyShardedDataParallel model, so each rank would clip and skip by "
                "its own norm. Pass process_group=model.process_group, or use FSDP2's fully_shard",
            )

    def norm_weight(self, param: Tensor) -> float:
        """Return the factor on this rank's squares of ``param``: one over the number of its replicas."""
        return shards.shard_count(param) / self._ranks

    def message_on(self, device: torch.device) -> Tensor:
        """Return the two float64 values to fill before ``reduce``: this rank's sum of squares, and a count of 1."""
        if self._device != device:
            with torch.inference_mode(False):
                self._message = torch.empty(2, dtype=torch.float64, device=device)
                self.squares, self.active = self._message.split(1)
            self._device = device
        return self._message

    def reduce(self) -> None:
        """Add up the message over all ranks, in place."""
        for group in self._route:
            meshes.all_reduce(self._message, group)

    def add_up_replicated(self, values: Tensor) -> None:
        """Add up, in place, values that the ranks of a mesh have in common, so that each mesh counts once."""
        for group in self._route:
            meshes.all_reduce(values, group)
        if self._ranks > 1:
            values /= self._ranks

    def add_up_shards(self, values: Tensor) -> None:
        """Add up, in place, values over the ranks that hold shards of the same parameters: those of the meshes."""
        for group in self._route[: len(self._meshes)]:
            meshes.all_reduce(values, group)

    def add_up_others(self, values: Tensor) -> None:
        """Add up, in place, values over the ranks that hold other parameters."""
        for group in self._other_ranks:
            meshes.all_reduce(values, group)

    @functools.cached_property
    def _route(self) -> list[ProcessGroup]:
        """The process groups to sum over in turn. Finding them may create one, so all ranks must ask together."""
        return [*map(meshes.spanning_group, self._meshes), *self._other_ranks]

    def describe(self) -> Sequence[str]:
        """Return the lines for ``explain``."""
        parts = [f"a mesh of {mesh.size()} ranks" for mesh in self._meshes]
        parts += [f"a process group of {group.size()}" for group in self._other_ranks]
        return [f"norm: one all-reduce of two numbers over {', then '.join(parts)}"] if parts else []
