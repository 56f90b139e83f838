"""Check quickly that each ``DTensor`` has the mesh, placements and global shape that the plan was made for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fusestep._compat.dtensor import placement_of
from fusestep.sharding import shards
from fusestep.tensor_check.markers import NONE
from fusestep.tensor_check.scanner import Scanner


class Placements:
    """Remembers the ``DTensorSpec`` of each ``DTensor``: the object in which torch keeps its mesh and placements.

    Specs are compared by address, and by content only if the address has changed. This class keeps them alive, so that
    no other object can take such an address.
    """

    def __init__(self, scanner: Scanner, state: Mapping[Tensor, Any]) -> None:
        self._scanner = scanner
        objects = scanner.order.objects(state)
        # An absent gradient is expected to be placed like its parameter when it comes.
        objects[scanner.order.gradients] = [p if p.grad is None else p.grad for p in scanner.order.params]
        self._specs = [placement_of(item) if shards.is_dtensor(item) else None for item in objects]
        self._addresses = np.array([0 if spec is None else id(spec) for spec in self._specs], dtype=np.int64)

    def mismatches(self, state: Mapping[Tensor, Any]) -> list[int]:
        """Return the positions of the tensors in the latest scan that are not placed as expected."""
        scanner = self._scanner
        if scanner.placements.tobytes() == self._addresses.tobytes():
            return []
        changed = np.flatnonzero((scanner.placements != self._addresses) & (scanner.fingerprints != NONE)).tolist()
        objects = scanner.order.objects(state) if changed else []
        mismatches = []
        for index in changed:
            spec, item = self._specs[index], objects[index]
            if (
                spec is not None
                and shards.is_dtensor(item)
                and (item.placements, item.device_mesh, item.shape) == (spec.placements, spec.mesh, spec.shape)
            ):
                self._specs[index] = placement_of(item)
                self._addresses[index] = id(self._specs[index])
            else:
                mismatches.append(index)
        return mismatches
