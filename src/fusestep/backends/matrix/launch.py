"""Run one device's step when some of its parameters are orthogonalised.

Such a parameter is updated in two halves. The first updates its state and writes the matrix to a *slot*, its place in a
workspace. The matrix products replace the slot's contents, and the second half applies them to the weight.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.backend import Backend, Launcher, Operands, TableEntry, Traffic
from fusestep.backends.matrix.workspace import Arrangement, Workspace
from fusestep.compiler.passes import Variant
from fusestep.tensor_check.markers import ABSENT


class MatrixEntry(NamedTuple):
    """The two halves of one orthogonalised parameter's update. Both set the step counter, to the same value."""

    #: The first half. It also writes the slot, which is left out of ``entry.tensors``.
    entry: TableEntry
    #: The second half, which reads the slot in place of a gradient.
    after: Variant
    #: The positions in ``Operands.tensors`` of the weight, and of its master if it has one.
    weights: tuple[int, ...]


class MatrixLauncher(Launcher):
    """Wraps a back end, and runs the matrix products between its updates.

    The back end's table holds the ordinary ``entries``, then the first half of every matrix, then every second half.
    Its operands are the step's tensors followed by the slots. The products run on a skipped step too, since the host
    does not wait for the skip flag, but nothing reads their results.
    """

    def __init__(
        self,
        backend_class: type[Backend],
        device: torch.device,
        entries: Sequence[TableEntry],
        workspaces: Sequence[tuple[Workspace, Sequence[MatrixEntry]]],
        counts: tuple[int, int],
    ) -> None:
        """``counts`` is the number of the step's scalars and the number of its tensors."""
        scalar_count, tensor_count = counts
        self.device, self.entries = device, entries
        self.workspaces = [workspace for workspace, _ in workspaces]
        self.matrices = [matrix for _, matrices in workspaces for matrix in matrices]
        self._starts = np.cumsum([0, *(len(matrices) for _, matrices in workspaces)]).tolist()
        before, after = [], []
        for slot, (entry, variant, weights) in enumerate(self.matrices, tensor_count):
            before.append(replace(entry, tensors=(*entry.tensors, slot)))
            after.append(replace(entry, variant=variant, tensors=(entry.tensors[0], slot, *weights), norm_weight=0.0))
        self._backend = backend_class(device, [*entries, *before, *after], scalar_count)
        for workspace in self.workspaces:
            self._backend.hold(workspace.buffer)
        self.description, self.launches_repeat = self._backend.description, self._backend.launches_repeat
        self._gradient_positions = np.array([entry.tensors[1] for entry in before], dtype=np.int64)
        #: Which matrices had gradients when the back end's table was last filled, and when ``_arrange`` last ran.
        self._bound_for: bytes | None = None
        self._arranged_for: bytes | None = None
        self._arrange(np.ones(len(before), dtype=bool))  # this compiles the products' kernels

    def launch_key(self, operands: Operands) -> bytes:
        return self._present(operands).tobytes()

    def bind(self, operands: Operands) -> None:
        self._arrange(self._present(operands))
        moved, self._bound_for = self._bound_for != self._arranged_for, None
        self._backend.bind(self._with_slots(operands, moved))
        self._bound_for = self._arranged_for

    def measure(self, operands: Operands, control: Tensor) -> Tensor:
        return self._backend.measure(self._with_slots(operands), control)

    def total(self, sums: Tensor, message: Tensor) -> None:
        self._backend.total(sums, message)

    def apply(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        self._arrange(self._present(operands))  # a CUDA graph is captured before its first ``bind``
        backend, operands = self._backend, self._with_slots(operands)
        backend.decide(operands, control, sums)
        backend.update(operands, control, range(len(self.entries)))
        for start, arrangement in zip(self._starts, self._arrangements, strict=False):
            before, after = len(self.entries) + start, len(self.entries) + len(self.matrices) + start
            for indices, actions in arrangement.rounds:
                backend.update(operands, control, range(before + indices.start, before + indices.stop))
                for action in actions:
                    action()
                backend.update(operands, control, range(after + indices.start, after + indices.stop))

    def finish(self) -> None:
        self._backend.finish()

    def traffic(self) -> Iterator[Traffic]:
        yield from itertools.islice(self._backend.traffic(), len(self.entries))
        for entry, after, _ in self.matrices:
            gradient, *state, slot = entry.variant.bytes_per_element
            _, *weight = after.bytes_per_element
            # One kernel writes the slot, and the other reads it.
            yield Traffic(entry, gradient, sum(state) + sum(weight), 2 * slot, ", around the matrix products")

    def notes(self) -> list[str]:
        return [line for workspace in self.workspaces for line in workspace.describe()]

    def _present(self, operands: Operands) -> np.ndarray:
        """Return whether each matrix has a gradient."""
        return np.asarray(operands.addresses[self._gradient_positions] != ABSENT)

    def _arrange(self, present: np.ndarray) -> None:
        """Give a slot to each matrix that has a gradient, unless the same ones had gradients last time."""
        if present.tobytes() == self._arranged_for:
            return
        self._arranged_for = None
        with torch.inference_mode(False):
            pairs = zip(self.workspaces, np.split(present, self._starts[1:-1]), strict=True)
            self._arrangements: list[Arrangement] = [workspace.arrange(flags.tolist()) for workspace, flags in pairs]
        self._slots = [slot for arrangement in self._arrangements for slot in arrangement.slots]
        self._slot_addresses = np.array(
            [ABSENT if slot is None else slot.data_ptr() for slot in self._slots], dtype=np.int64
        )
        self._arranged_for = present.tobytes()

    def _with_slots(self, operands: Operands, moved: bool = False) -> Operands:
        """Return the operands with the slots appended to their tensors."""
        addresses = np.concatenate([operands.addresses, self._slot_addresses])
        return Operands(addresses, operands.scalars, lambda: [*operands.tensors, *self._slots], moved or operands.moved)
