"""The table through which one compiled kernel finds the tensors of many parameters.

The table is one array of 64-bit words, in three sections: the step's scalars (float64), the gradients' addresses, and
one entry for each parameter. The entries rarely change, so a step usually sends only the first two sections. The
addresses are in reverse order: that of gradient ``i`` is ``i + 1`` words before the first entry.

The measure pass works in *blocks*, ranges of consecutive elements of one gradient. A separate *owners* array gives the
index of the entry that each block belongs to. The rules' passes have tables of their own, in ``job_table.py``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fusestep.backends.backend import Operands, TableEntry
from fusestep.compiler.passes import Variant
from fusestep.tensor_check.markers import ABSENT

# The fields of an entry, one word each. MEASURE_START is the entry's first block in the measure pass. COUNTER and
# GRADIENT are addresses; those of the other tensors follow, then the coefficients, and then the parameter's sizes as
# float64. The decide pass writes STEP (the new step count, or 0 to leave the parameter alone), GRADIENT and the
# coefficients.
VARIANT, SIZE, MEASURE_START, NORM_WEIGHT, SCALARS, NOISE_OFFSET, STEP, COUNTER, GRADIENT = range(9)


@dataclass(frozen=True)
class TableLayout:
    """The variants in a table, which fix the width of an entry. Tables with equal layouts share their kernels."""

    variants: tuple[Variant, ...]

    @functools.cached_property
    def first_coefficient(self) -> int:
        """The field at which an entry's coefficients start."""
        return GRADIENT + max(len(variant.stored) for variant in self.variants)

    @functools.cached_property
    def first_size(self) -> int:
        """The field at which the parameter's sizes start."""
        return self.first_coefficient + max(len(variant.coefficients.outputs) for variant in self.variants)

    @functools.cached_property
    def width(self) -> int:
        """The number of fields in an entry."""
        return self.first_size + max(variant.size_count for variant in self.variants)


class Table:
    """The host's copy of the table, with the owners array of the measure pass."""

    def __init__(self, entries: Sequence[TableEntry], scalar_count: int, measure_block: int) -> None:
        # Hashing a variant walks its passes, so tell them apart by identity.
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
        for sizes, entry in zip(fields[:, self.layout.first_size :].view(np.float64), entries, strict=True):
            if entry.sizes:
                sizes[: len(entry.sizes)] = entry.sizes
        norm_weights = np.array([entry.norm_weight for entry in entries], dtype=np.float64)
        fields[:, NORM_WEIGHT] = norm_weights.view(np.int64)
        self.measure_owners, fields[:, MEASURE_START] = assign_blocks(
            -(-fields[:, SIZE] // measure_block) * (norm_weights != 0)
        )
        self.measure_starts: list[int] = [*fields[:, MEASURE_START].tolist(), len(self.measure_owners)]

        first_address = self.first_entry + COUNTER
        self._address_fields = np.array(
            [first_address + i * width + j for i, entry in enumerate(entries) for j in range(len(entry.tensors))]
        )
        self._address_sources = np.array([position for entry in entries for position in entry.tensors])
        self._gradients = self.array[self.first_entry - len(entries) : self.first_entry]
        self._gradient_sources = np.array([entry.tensors[1] for entry in reversed(entries)])
        self._filled = False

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

    def keep_only(self, words: torch.Tensor, flags: torch.Tensor) -> None:
        """In ``words``, the copy that the kernels read, mark the gradient of each entry with a false flag as absent."""
        words[self.first_entry - len(flags) : self.first_entry].masked_fill_(~flags.flip(0), ABSENT)


def assign_blocks(counts: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
    """Given each owner's number of blocks, return the owner of each block and the first block of each owner."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return torch.from_numpy(owners), np.cumsum(counts) - counts
