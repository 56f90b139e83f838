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

from fusestep.backends.backend import Operands, Row
from fusestep.compiler.passes import Variant

#: The address of a gradient that is ``None``. Zero is taken: an empty tensor has it.
ABSENT = -1

# The words of a row. Deciding writes STEP (the new count, or 0 to leave the row alone), GRADIENT and
# the coefficients, which follow the addresses.
VARIANT, SIZE, UPDATE_START, MEASURE_START, SHARE, NUMBERS, FIRST_NUMBER, STEP, COUNTER, GRADIENT = range(10)


@dataclass(frozen=True)
class Layout:
    """All that the source of a batch's kernels depends on."""

    variants: tuple[Variant, ...]

    @property
    def coefficients(self) -> int:
        """The word of a row at which its coefficients start."""
        return GRADIENT + max(len(variant.stored_dtypes) for variant in self.variants)

    @property
    def width(self) -> int:
        return self.coefficients + max(len(variant.coefficients.outputs) for variant in self.variants)


class Table:
    """The host's copy of the table, and the owners of the blocks of both passes."""

    def __init__(self, rows: Sequence[Row], number_count: int, update_block: int, measure_block: int) -> None:
        # Hashing a variant walks its programs, so tell them apart by identity.
        variants = {id(row.variant): row.variant for row in rows}
        kinds = {key: kind for kind, key in enumerate(variants)}
        self.layout = Layout(tuple(variants.values()))
        width = self.layout.width

        self.first_row = -(-(number_count + len(rows)) // 2) * 2  # Triton wants its pointers 16-byte aligned
        self.words = torch.zeros(self.first_row + len(rows) * width, dtype=torch.int64, device="cpu")
        self.array = self.words.numpy()
        self._numbers = self.array[:number_count].view(np.float64)

        grid = self.array[self.first_row :].reshape(len(rows), width)
        grid[:, VARIANT] = [kinds[id(row.variant)] for row in rows]
        grid[:, SIZE] = [row.size for row in rows]
        grid[:, NUMBERS] = [row.numbers for row in rows]
        grid[:, FIRST_NUMBER] = [row.first_number for row in rows]
        # An empty tensor has one block too, since a row's first block advances its counter.
        self.update_owners, grid[:, UPDATE_START] = _blocks(np.maximum(-(-grid[:, SIZE] // update_block), 1))
        shares = np.array([row.share for row in rows], dtype=np.float64)
        grid[:, SHARE] = shares.view(np.int64)
        self.measure_owners, grid[:, MEASURE_START] = _blocks(-(-grid[:, SIZE] // measure_block) * (shares != 0))
        self._starts: list[int] = [*grid[:, UPDATE_START].tolist(), len(self.update_owners)]

        first = self.first_row + COUNTER
        self._targets = np.array([first + i * width + j for i, row in enumerate(rows) for j in range(len(row.tensors))])
        self._sources = np.array([position for row in rows for position in row.tensors])
        self._gradients = self.array[self.first_row - len(rows) : self.first_row]
        self._gradient_sources = np.array([row.tensors[1] for row in reversed(rows)])
        self._filled = False

    def blocks(self, rows: range) -> range:
        """Those in which the rows are updated."""
        return range(self._starts[rows.start], self._starts[rows.stop])

    def fill(self, operands: Operands) -> bool:
        """Returns whether the rows changed too."""
        self._numbers[:] = operands.numbers.values
        # With no temporary: after a backward pass, the first large malloc tidies up all that was freed.
        operands.addresses.take(self._gradient_sources, out=self._gradients, mode="clip")
        if self._filled and not operands.moved:
            return False
        self.array[self._targets] = operands.addresses[self._sources]
        self._filled = True
        return True


def _blocks(counts: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
    """The row of each block, and the first block of each row."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return torch.from_numpy(owners), np.cumsum(counts) - counts
