"""Compare each step's tensors with the ones that the plan was made for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fusestep.sharding import shards
from fusestep.tensor_check.markers import ABSENT, NONE
from fusestep.tensor_check.order import TensorOrder
from fusestep.tensor_check.placements import Placements
from fusestep.tensor_check.scanner import Scanner


class TensorCheck:
    """Remembers the addresses and fingerprints of tensors that have been fully checked in Python.

    Later steps need only show that those are unchanged. Gradients get more freedom, since backward makes new ones
    each time: a gradient may have moved, or be ``None``.
    """

    def __init__(self, order: TensorOrder, state: Mapping[Tensor, Any]) -> None:
        self.order = order
        self.scanner = scanner = Scanner(order)
        scanner.first_scan(state)
        #: Whether any parameter is a ``DTensor``. If so, call ``fits``, not its two halves.
        self.is_sharded = any(map(shards.is_dtensor, order.params))
        self._placements = Placements(scanner, state) if self.is_sharded else None

        self._expected = expected = scanner.fingerprints.copy()
        # A gradient that is absent now is expected to look like its parameter when it comes.
        gradients = expected[order.gradients]
        expected[order.gradients] = np.where(gradients == NONE, expected[order.parameters], gradients)
        # Comparing a bytearray with a view of the scanner's array is one memcmp, with no copy.
        self._scanned_fingerprints = scanner.fingerprints.data
        self._expected_fingerprints = bytearray(expected.data)
        self._scanned_addresses = scanner.addresses[order.written].data
        self._expected_addresses = bytearray(self._scanned_addresses)
        self._some_absent = False

    def fits(self, state: Mapping[Tensor, Any]) -> bool:
        """Scan every tensor, and return whether all still match the plan."""
        self.scanner.scan(state)
        return self._matches() and (self._placements is None or self._placements.match(state))

    def gradients_fit(self, state: Mapping[Tensor, Any]) -> bool:
        """Do the first half of ``fits``: scan the gradients and the parameters."""
        self.scanner.scan_gradients(state)
        return self._matches()

    def state_fits(self, state: Mapping[Tensor, Any]) -> bool:
        """Do the second half of ``fits``: scan the state."""
        self.scanner.scan_state(state)
        return self._matches()

    def params_with_gradients(self) -> list[Tensor]:
        """Return the parameters that had a gradient in the last scan. If all had, this is ``order.params`` itself."""
        params = self.order.params
        if not self._some_absent:
            return params
        return [params[i] for i in np.flatnonzero(self.scanner.addresses[self.order.gradients] != ABSENT)]

    def _matches(self) -> bool:
        if self._expected_addresses != self._scanned_addresses:
            return False
        self._some_absent = self._expected_fingerprints != self._scanned_fingerprints
        if not self._some_absent:
            return True
        # The only difference allowed is a gradient that is None.
        changed = np.flatnonzero(self.scanner.fingerprints != self._expected)
        return bool(changed[-1] < self.order.gradients.stop and (self.scanner.fingerprints[changed] == NONE).all())
