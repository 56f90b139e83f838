"""The table through which a compiled kernel finds its tensors.

It is one array of 64-bit words: the step's numbers (float64), the gradients' addresses, then a row for
each parameter. The rows rarely change, so a step sends only what precedes them. Gradient ``i`` is
``i + 1`` words before the first row. A kernel's unit of work is a block of one tensor, and an *owners*
array gives the row of each block.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fusestep.backends.backend import Operands, TableEntry
from fusestep.compiler.passes import Variant

# The words of a row. Deciding writes STEP (the new count, or 0 to leave the row alone), GRADIENT and
# the coefficients, which follow the addresses.
VARIANT, SIZE, UPDATE_START, MEASURE_START, SHARE, SCALARS, NOISE_OFFSET, STEP, COUNTER, GRADIENT = range(10)


@dataclass(frozen=True)
class TableLayout:
    """All that the source of a batch's kernels depends on."""

    variants: tuple[Variant, ...]

    @property
    def first_coefficient(self) -> int:
        """The word of a row at which its coefficients start."""
        return GRADIENT + max(len(variant.stored_dtypes) for variant in self.variants)

    @property
    def width(self) -> int:
        return self.first_coefficient + max(len(variant.coefficients.outputs) for variant in self.variants)


class Table:
    """The host's copy of the table, and the owners of the blocks of both passes."""

    def __init__(self, entries: Sequence[TableEntry], scalar_count: int, update_block: int, measure_block: int) -> None:
        # Hashing a variant walks its programs, so tell them apart by identity.
        variants = {id(entry.variant): entry.variant for entry in entries}
        variant_indices = {key: index for index, key in enumerate(variants)}
        self.layout = TableLayout(tuple(variants.values()))
        width = self.layout.width

        self.first_entry = -(-(scalar_count + len(entries)) // 2) * 2  # Triton wants its pointers 16-byte aligned
        self.words = torch.zeros(self.first_entry + len(entries) * width, dtype=torch.int64, device="cpu")
        self.array = self.words.numpy()
        self._scalars = self.array[:scalar_count].view(np.float64)

        fields = self.array[self.first_entry :].reshape(len(entries), width)
        fields[:, VARIANT] = [variant_indices[id(entry.variant)] for entry in entries]
        fields[:, SIZE] = [entry.size for entry in entries]
        fields[:, SCALARS] = [entry.scalars for entry in entries]
        fields[:, NOISE_OFFSET] = [entry.noise_offset for entry in entries]
        # An empty tensor has one block too, since a row's first block advances its counter.
        self.update_owners, fields[:, UPDATE_START] = _assign_blocks(np.maximum(-(-fields[:, SIZE] // update_block), 1))
        shares = np.array([entry.share for entry in entries], dtype=np.float64)
        fields[:, SHARE] = shares.view(np.int64)
        self.measure_owners, fields[:, MEASURE_START] = _assign_blocks(
            -(-fields[:, SIZE] // measure_block) * (shares != 0)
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
        """Those in which the rows are updated."""
        return range(self._starts[entries.start], self._starts[entries.stop])

    def fill(self, operands: Operands) -> bool:
        """Returns whether the rows changed too."""
        self._scalars[:] = operands.scalars.values
        # With no temporary: after a backward pass, the first large malloc tidies up all that was freed.
        operands.addresses.take(self._gradient_sources, out=self._gradients, mode="clip")
        if self._filled and not operands.moved:
            return False
        self.array[self._address_fields] = operands.addresses[self._address_sources]
        self._filled = True
        return True


def _assign_blocks(counts: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
    """The row of each block, and the first block of each row."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return torch.from_numpy(owners), np.cumsum(counts) - counts
