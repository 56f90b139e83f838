"""The process groups that span device meshes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
import xxhash

from fusestep._compat.distributed import named_group

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

#: With fewer ranks there is nobody to send to. Tests and the benchmark lower it, to run the collectives on one GPU.
FEWEST_RANKS = 2

#: By the default group, and then by their ranks and back end.
_created_groups: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[tuple[int, ...], str | None], list[ProcessGroup]]]
_created_groups = weakref.WeakKeyDictionary()


def _created_for(ranks: Sequence[int], backend: str | None) -> list[ProcessGroup]:
    assert dist.group.WORLD is not None
    return _created_groups.setdefault(dist.group.WORLD, {}).setdefault((tuple(sorted(ranks)), backend), [])


def new_group(ranks: Sequence[int], backend: str | None = None) -> ProcessGroup:
    """All of ``ranks`` must call, and no others."""
    groups = _created_for(ranks, backend)
    name = xxhash.xxh3_64_hexdigest(repr((sorted(ranks), backend, len(groups))).encode())
    groups.append(named_group(ranks, backend, f"fusestep-{name}"))
    return groups[-1]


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
    return next(iter(_created_for(ranks, None)), None) or new_group(ranks)


def carrier(group: ProcessGroup, device: torch.device) -> torch.device:
    """``device`` if the group can send from there, and otherwise this process's device of a kind that it can."""
    device_types = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if device.type in device_types:
        return device
    if "cpu" in device_types:
        return torch.device("cpu")
    return torch.device(device_types[0], torch.get_device_module(device_types[0]).current_device())
