"""Compare each step's tensors with the ones that the plan was made for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fusestep.sharding import shards
from fusestep.tensor_check.markers import ABSENT, NONE, UNUSABLE
from fusestep.tensor_check.order import TensorOrder
from fusestep.tensor_check.placements import Placements
from fusestep.tensor_check.python_scan import span, spans_meet
from fusestep.tensor_check.scanner import Scanner


class TensorCheck:
    """Remembers the addresses and fingerprints of tensors that have been fully checked in Python.

    Later steps need only show that the fingerprints are unchanged, and that a gradient either has its own or is
    ``None``. A tensor may have moved, as gradients do on every step and a parameter does on ``p.data = ...``.

    Args:
        order: The tensors.
        state: The optimizer's state, as it will be on the first step.
        immovable: The positions of the tensors that need a full check if they move, because the plan depends on their
            values.
        sparse: The indices of the parameters whose gradients are expected to be sparse, even if they are absent now.
        ignores_gradients: Whether any gradient fits, because the caller checks each one as backward produces it.
    """

    def __init__(
        self,
        order: TensorOrder,
        state: Mapping[Tensor, Any],
        immovable: Sequence[int],
        sparse: Sequence[int] = (),
        ignores_gradients: bool = False,
    ) -> None:
        self.order, self._ignores_gradients = order, ignores_gradients
        self.scanner = scanner = Scanner(order)
        scanner.first_scan(state)
        if ignores_gradients:
            scanner.fingerprints[order.gradients] = NONE
        #: Whether any parameter is a ``DTensor``. If so, call ``fits``, not its two halves.
        self.is_sharded = any(map(shards.is_dtensor, order.params))
        self._placements = Placements(scanner, state) if self.is_sharded else None

        self._sparse = np.array(sparse, dtype=np.int64)
        self._expected = expected = self._with_absent_gradients()
        # Comparing a bytearray with a view of the scanner's array is one memcmp, with no copy.
        self._scanned_fingerprints = scanner.fingerprints.data
        self._expected_fingerprints = bytearray(expected.data)
        self._scanned_addresses = scanner.addresses[order.written].data
        self._expected_addresses = bytearray(self._scanned_addresses)
        self._some_absent = False
        self._immovable = np.array(immovable, dtype=np.int64) - order.written.start
        self._spans = np.array([0 if t is None else span(t) for t in scanner.tensors(state)[order.written]], np.int64)
        #: Whether a parameter or its state has moved. Whoever sends the new addresses to the kernels resets it.
        self.moved = False
        self._shards: list[Tensor] | None = None

    def fits(self, state: Mapping[Tensor, Any]) -> bool:
        """Scan every tensor, and return whether all still match the plan."""
        self._scan(state)
        return self._matches() and (self._placements is None or not self._placements.mismatches(state))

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

    def shards_of(self, params: list[Tensor]) -> list[Tensor]:
        """Return the local tensors of these parameters. Those of all parameters are listed once, until one moves."""
        if params is not self.order.params:
            return list(map(shards.local, params))
        if self._shards is None:
            self._shards = list(map(shards.local, params))
        return self._shards

    def unchanged(self, state: Mapping[Tensor, Any]) -> list[int]:
        """Scan, and return the indices of the parameters that, with their gradients and state, are just as planned."""
        order, scanner = self.order, self.scanner
        self._scan(state)
        changed = self._with_absent_gradients() != self._expected
        changed[order.written] |= scanner.addresses[order.written] != np.frombuffer(self._expected_addresses, np.int64)
        changed[self._placements.mismatches(state) if self._placements else []] = True
        return list(np.setdiff1d(np.arange(len(order.params)), order.owners()[changed]).tolist())

    def _scan(self, state: Mapping[Tensor, Any]) -> None:
        self.scanner.scan(state)
        if self._ignores_gradients:
            self.scanner.fingerprints[self.order.gradients] = NONE

    def _matches(self) -> bool:
        self._some_absent = self._expected_fingerprints != self._scanned_fingerprints
        if self._some_absent:
            # The only difference allowed is a gradient that is None.
            changed = np.flatnonzero(self.scanner.fingerprints != self._expected)
            if changed[-1] >= self.order.gradients.stop or (self.scanner.fingerprints[changed] != NONE).any():
                return False
        return self._expected_addresses == self._scanned_addresses or self._accept_moves()

    def _accept_moves(self) -> bool:
        """Take the scanned addresses as the new ones, unless two tensors that a step writes might now overlap."""
        addresses, expected = (
            self.scanner.addresses[self.order.written],
            np.frombuffer(self._expected_addresses, np.int64),
        )
        if (addresses != expected)[self._immovable].any() or spans_meet(addresses, self._spans):
            return False
        self.moved, self._shards = True, None
        expected[:] = addresses
        return True

    def _with_absent_gradients(self) -> np.ndarray:
        """Return the fingerprints, with each absent gradient's as expected: its parameter's, or a sparse one's."""
        result: np.ndarray = self.scanner.fingerprints.copy()
        gradients, expected = result[self.order.gradients], result[self.order.parameters].copy()
        expected[self._sparse] = UNUSABLE
        result[self.order.gradients] = np.where(gradients == NONE, expected, gradients)
        return result
