"""The table through which one compiled kernel finds the tensors of many parameters.

The table is one array of 64-bit words, in three sections: the step's scalars (float64), the gradients' addresses, and
one entry for each parameter. The entries rarely change, so a step usually sends only the first two sections. The
addresses are in reverse order: that of gradient ``i`` is ``i + 1`` words before the first entry.

A kernel's unit of work is a *block*, a range of consecutive elements of one parameter. A separate *owners* array gives
the index of the entry that each block belongs to.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fusestep.backends.backend import Operands, TableEntry
from fusestep.compiler.passes import Variant

# The fields of an entry, one word each. UPDATE_START and MEASURE_START are the entry's first block in each pass.
# COUNTER and GRADIENT are addresses; those of the written tensors follow, and then the coefficients. The decide pass
# writes STEP (the new step count, or 0 to leave the parameter alone), GRADIENT and the coefficients.
VARIANT, SIZE, UPDATE_START, MEASURE_START, NORM_WEIGHT, SCALARS, NOISE_OFFSET, STEP, COUNTER, GRADIENT = range(10)


@dataclass(frozen=True)
class TableLayout:
    """The variants in a table, which fix the width of an entry. Tables with equal layouts share their kernels."""

    variants: tuple[Variant, ...]

    @property
    def first_coefficient(self) -> int:
        """The field at which an entry's coefficients start."""
        return GRADIENT + max(len(variant.stored_dtypes) for variant in self.variants)

    @property
    def width(self) -> int:
        """The number of fields in an entry."""
        return self.first_coefficient + max(len(variant.coefficients.outputs) for variant in self.variants)


class Table:
    """The host's copy of the table, with the owners arrays of the measure pass and the update pass."""

    def __init__(self, entries: Sequence[TableEntry], scalar_count: int, update_block: int, measure_block: int) -> None:
        # Hashing a variant walks its programs, so tell them apart by identity.
        variants = {id(entry.variant): entry.variant for entry in entries}
        variant_indices = {key: index for index, key in enumerate(variants)}
        self.layout = TableLayout(tuple(variants.values()))
        width = self.layout.width

        self.first_entry = -(-(scalar_count + len(entries)) // 2) * 2  # Triton wants its pointers 16-byte aligned
        # Through NumPy, because torch would fill a large table with its threads, which hang in a forked process.
        self.array = np.zeros(self.first_entry + len(entries) * width, dtype=np.int64)
        self.words = torch.from_numpy(self.array)
        self._scalars = self.array[:scalar_count].view(np.float64)

        fields = self.array[self.first_entry :].reshape(len(entries), width)
        fields[:, VARIANT] = [variant_indices[id(entry.variant)] for entry in entries]
        fields[:, SIZE] = [entry.size for entry in entries]
        fields[:, SCALARS] = [entry.scalars_start for entry in entries]
        fields[:, NOISE_OFFSET] = [entry.noise_offset for entry in entries]
        # An empty tensor gets one block too, since an entry's first block advances its step counter.
        self.update_owners, fields[:, UPDATE_START] = _assign_blocks(np.maximum(-(-fields[:, SIZE] // update_block), 1))
        norm_weights = np.array([entry.norm_weight for entry in entries], dtype=np.float64)
        fields[:, NORM_WEIGHT] = norm_weights.view(np.int64)
        self.measure_owners, fields[:, MEASURE_START] = _assign_blocks(
            -(-fields[:, SIZE] // measure_block) * (norm_weights != 0)
        )
        self._starts: list[int] = [*fields[:, UPDATE_START].tolist(), len(self.update_owners)]

        first_address = self.first_entry + COUNTER
        self._address_fields = np.array(
            [first_address + i * width + j for i, entry in enumerate(entries) for j in range(len(entry.tensors))]
        )
        self._address_sources = np.array([position for entry in entries for position in entry.tensors])
        self._gradients = self.array[self.first_entry - len(entries) : self.first_entry]
        self._gradient_sources = np.array([entry.tensors[1] for entry in reversed(entries)])
        self._filled = False

    def blocks(self, entries: range) -> range:
        """Return the blocks of the update pass that belong to these entries."""
        return range(self._starts[entries.start], self._starts[entries.stop])

    def fill(self, operands: Operands) -> bool:
        """Write this step's scalars and addresses into the table, and return whether the entries were rewritten too."""
        self._scalars[:] = operands.scalars.values
        # Avoid a temporary array: after a backward pass, the first large malloc is slow, as it tidies up all that was
        # freed.
        operands.addresses.take(self._gradient_sources, out=self._gradients, mode="clip")
        if self._filled and not operands.moved:
            return False
        self.array[self._address_fields] = operands.addresses[self._address_sources]
        self._filled = True
        return True


def _assign_blocks(counts: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
    """Given each entry's number of blocks, return the owner of each block and the first block of each entry."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return torch.from_numpy(owners), np.cumsum(counts) - counts
