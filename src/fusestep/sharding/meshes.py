"""Find or create the process groups that span device meshes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from fusestep._compat.process_groups import named_group

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

#: With fewer ranks than this, no collective is run. Tests and the benchmark lower it, to run collectives on one GPU.
MIN_RANKS = 2

#: The groups that ``new_group`` has created: by the default process group, and then by their ranks and backend.
_created_groups: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[tuple[int, ...], str | None], list[ProcessGroup]]]
_created_groups = weakref.WeakKeyDictionary()
#: The results of ``communication_device``, which is too slow to ask on every step.
_communication_devices: weakref.WeakKeyDictionary[ProcessGroup, dict[torch.device, torch.device]]
_communication_devices = weakref.WeakKeyDictionary()


def _created_for(ranks: Sequence[int], backend: str | None) -> list[ProcessGroup]:
    assert dist.group.WORLD is not None
    return _created_groups.setdefault(dist.group.WORLD, {}).setdefault((tuple(sorted(ranks)), backend), [])


def new_group(ranks: Sequence[int], backend: str | None = None, timeout: timedelta | None = None) -> ProcessGroup:
    """Create a process group. All of ``ranks`` must call this, and no other rank."""
    groups = _created_for(ranks, backend)
    name = xxhash.xxh3_64_hexdigest(repr((sorted(ranks), backend, len(groups))).encode())
    groups.append(named_group(ranks, backend, f"fusestep-{name}", timeout))
    return groups[-1]


def ranks_of(mesh: DeviceMesh) -> list[int]:
    """Return the global ranks of a mesh, in the order of their coordinates."""
    return list(mesh.mesh.flatten().tolist())


def spanning_group(mesh: DeviceMesh) -> ProcessGroup:
    """Return a process group of all the ranks of a mesh. All of them must call, since one may have to be created."""
    ranks, world = tuple(sorted(ranks_of(mesh))), dist.group.WORLD
    assert world is not None
    for dimension, size in enumerate(mesh.shape):
        if size == len(ranks):
            return mesh.get_group(dimension)
    if len(ranks) == dist.get_world_size():
        return world
    return next(iter(_created_for(ranks, None)), None) or new_group(ranks)


def communication_device(group: ProcessGroup, device: torch.device) -> torch.device:
    """Return the device from which to send a tensor on ``device`` through ``group``.

    That is ``device`` if the group supports its type, or else the CPU, or else the ``device_id`` that
    ``init_process_group`` was given, or else the current device of the group's type.
    """
    device_types = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if device.type in device_types:
        return device
    if "cpu" in device_types:
        return torch.device("cpu")
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        return torch.device(bound)
    return torch.device(device_types[0], torch.get_device_module(device_types[0]).current_device())


def all_reduce(tensor: Tensor, group: ProcessGroup, reduction: str = "sum") -> None:
    """Reduce ``tensor`` in place by ``"sum"`` or ``"max"``. A copy is sent if the group lacks its device."""
    carried = tensor.to(_cached_device(group, tensor.device))
    dist.all_reduce(carried, dist.ReduceOp.SUM if reduction == "sum" else dist.ReduceOp.MAX, group=group)
    if carried is not tensor:
        tensor.copy_(carried)


def _cached_device(group: ProcessGroup, device: torch.device) -> torch.device:
    known = _communication_devices.setdefault(group, {})
    return known.get(device) or known.setdefault(device, communication_device(group, device))
