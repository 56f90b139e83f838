"""Private access to a process group's store, timeout and count of collectives, its creation and its destruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch


def named_group(ranks: Sequence[int], backend: str | None, name: str, timeout: timedelta | None) -> Any:
    """Create a process group called ``name``. Only its own ranks call this.

    torch would derive the name from how many groups this rank knows, and ranks that disagree on that wait for ever.
    After ``init_process_group(device_id=...)`` it would also split NCCL's communicator, which takes every rank.
    """
    c10d: Any = torch.distributed.distributed_c10d
    world = c10d.group.WORLD
    originals = c10d._process_group_name, world.bound_device_id
    c10d._process_group_name, world.bound_device_id = lambda *arguments, **keywords: name, None
    try:
        group = c10d.new_group(list(ranks), timeout, backend, use_local_synchronization=True)
    finally:
        c10d._process_group_name, world.bound_device_id = originals
    # For the first reason, a group of only some ranks must not count among theirs. Gloo needs no shutdown by name.
    if backend == "gloo" and len(ranks) < world.size():
        del c10d._world.pg_names[group]
    return group


def is_destroyed(group: Any) -> bool:
    c10d: Any = torch.distributed.distributed_c10d
    return group not in c10d._world.pg_map


def store_of(group: Any, prefix: str) -> Any:
    """Return the key-value store through which the group's ranks found one another, with ``prefix`` on each key."""
    c10d: Any = torch.distributed.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_process_group_store(group))


def timeout_of(group: Any) -> float:
    """Return how many seconds a collective of a gloo or NCCL group waits for the other ranks."""
    return float(max(group._get_backend(device).options._timeout.total_seconds() for device in group._device_types))


def collective_count(group: Any) -> int:
    """Return how many collectives this rank has started in a gloo or NCCL group."""
    return int(group._get_sequence_number_for_group())


class _ShutdownHook:
    """Stands among torch's process groups, so that it is called when they are shut down."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.shutdown = action

    def abort(self) -> None:
        """Do nothing: an abort must not wait."""


def before_destroy(action: Callable[[], None]) -> None:
    """Have ``destroy_process_group()`` call ``action`` while all groups still work.

    torch has no hook for that. It shuts its groups down in the reverse order of their names, and "~" comes last.
    """
    c10d: Any = torch.distributed.distributed_c10d
    c10d._world.pg_names[_ShutdownHook(action)] = "~fusestep"
