"""The process groups that span device meshes."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

#: By the default group, and then by their ranks.
_made: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], ProcessGroup]] = weakref.WeakKeyDictionary()


def ranks_of(mesh: DeviceMesh) -> list[int]:
    """In the order of their coordinates."""
    return list(mesh.mesh.flatten().tolist())


def spanning_group(mesh: DeviceMesh) -> ProcessGroup:
    """A group of all its ranks. Where none is at hand they make one, and so all of them must call."""
    ranks, world = tuple(sorted(ranks_of(mesh))), dist.group.WORLD
    assert world is not None
    for dimension, size in enumerate(mesh.shape):
        if size == len(ranks):
            return mesh.get_group(dimension)
    if len(ranks) == dist.get_world_size():
        return world
    made = _made.setdefault(world, {})
    if ranks not in made:
        made[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
    return made[ranks]


def carrier(group: ProcessGroup, device: torch.device) -> torch.device:
    """``device`` if the group can send from there, and otherwise this process's device of a kind that it can."""
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if device.type in kinds:
        return device
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())
