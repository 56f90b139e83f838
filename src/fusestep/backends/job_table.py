"""The tables through which one compiled kernel finds its jobs. Unlike the table of parameters, they never change.

Each parameter has room for the same number of job *records*, so a job's number also tells which parameter it is for,
and a kernel can read the record and the parameter's entry at once. The *owners* array gives the job of each block.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fusestep.backends.sweeps import Blocking, Job, Sweep
from fusestep.backends.table import TableLayout, assign_blocks

# The fields of a record, one word each. START is the job's first block. ROW_BLOCKS begins the inputs of
# ``indexing.rectangle_program`` after the block, and SHAPE the five sizes among them. BUFFERS begins the addresses.
CASE, START, SIZE, ROW_BLOCKS, COLUMN_BLOCKS, SHAPE = range(6)
BUFFERS = SHAPE + 5


class KernelLayout(NamedTuple):
    """All that a kernel's code depends on. It has a branch for each of ``cases``."""

    cases: tuple[tuple[Sweep, Blocking], ...]
    jobs_per_entry: int
    #: Those of the ``TableLayout``.
    entry_width: int
    first_coefficient: int

    @property
    def record_width(self) -> int:
        return BUFFERS + max(len(sweep.buffers) for sweep, _ in self.cases)


class JobTable:
    """The host's copy of the records and the owners of one launch. ``jobs`` must be in the order of their entries."""

    def __init__(self, jobs: Sequence[Job], table: TableLayout, entry_count: int) -> None:
        cases = {case: index for index, case in enumerate(dict.fromkeys((job.sweep, job.blocking) for job in jobs))}
        per_entry = max(Counter(job.entry for job in jobs).values())
        self.layout = KernelLayout(tuple(cases), per_entry, table.width, table.first_coefficient)

        records = np.zeros((entry_count * per_entry, self.layout.record_width), dtype=np.int64)
        blocks, sizes = np.zeros(len(records), dtype=np.int64), np.zeros(len(records), dtype=np.int64)
        for entry, own in itertools.groupby(jobs, lambda job: job.entry):
            for number, job in enumerate(own, entry * per_entry):
                record = cases[job.sweep, job.blocking], 0, job.size, *job.blocking.counts(job.shape), *job.shape[:5]
                records[number, : BUFFERS + len(job.buffers)] = *record, *(buffer.address for buffer in job.buffers)
                blocks[number], sizes[number] = job.blocks, job.size
        self.owners, records[:, START] = assign_blocks(blocks)
        self.records = torch.from_numpy(records)
        self._starts: list[int] = [*records[::per_entry, START].tolist(), len(self.owners)]
        self._elements_before: list[int] = [0, *np.cumsum(sizes)[per_entry - 1 :: per_entry].tolist()]

    def blocks(self, entries: range) -> range:
        """Return the blocks that belong to these entries."""
        return range(self._starts[entries.start], self._starts[entries.stop])

    def elements(self, entries: range) -> int:
        """Return how many elements the jobs of these entries go over."""
        return self._elements_before[entries.stop] - self._elements_before[entries.start]
