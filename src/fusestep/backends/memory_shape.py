"""Describe where the rows and the columns of a dense tensor lie in its memory, whatever the order of its axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusestep.compiler.program import Extent


class MemoryShape(NamedTuple):
    """A dense tensor's memory, seen as a contiguous array of five axes.

    ``major`` and ``minor`` are the rows and the columns, or the other way round if ``transposed``. The other three
    count matrices. A contiguous tensor has only the first of those, and a channels-last one has ``inner`` too.
    """

    outer: int = 1
    major: int = 1
    middle: int = 1
    minor: int = 1
    inner: int = 1
    transposed: bool = False

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], flattened: bool) -> MemoryShape | None:
        """Return the shape of a tensor with two or more axes. ``Extent.reduced_axes`` explains ``flattened``.

        The result is ``None`` if the axes that make up the columns of a flattened tensor are not next to each other.
        """
        rank = len(shape)
        roles = dict.fromkeys(Extent.COLUMN.reduced_axes(rank, flattened), "rows")
        roles |= dict.fromkeys(Extent.ROW.reduced_axes(rank, flattened), "columns")
        axes = sorted((axis for axis in range(rank) if shape[axis] != 1), key=lambda axis: -strides[axis])
        runs = [(role, math.prod(shape[a] for a in run)) for role, run in itertools.groupby(axes, roles.get)]
        order = [role for role, _ in runs]
        if order.count("columns") > 1:
            return None
        # An axis of size 1 may be put anywhere, so it goes where a contiguous tensor has it.
        if "columns" not in order:
            runs.append(("columns", 1))
        if "rows" not in order:
            runs.insert([role for role, _ in runs].index("columns"), ("rows", 1))
        first, second = (index for index, (role, _) in enumerate(runs) if role)
        parts = runs[:first], [runs[first]], runs[first + 1 : second], [runs[second]], runs[second + 1 :]
        outer, major, middle, minor, inner = (math.prod(size for _, size in part) for part in parts)
        return cls(outer, major, middle, minor, inner, runs[first][0] == "columns")

    @property
    def matrices(self) -> int:
        return self.outer * self.middle * self.inner

    def in_memory(self, extent: Extent) -> Extent:
        """Return the extent with ``ROW`` standing for the major axis, and ``COLUMN`` for the minor one."""
        swapped = {Extent.ROW: Extent.COLUMN, Extent.COLUMN: Extent.ROW}
        return swapped.get(extent, extent) if self.transposed else extent

    def count(self, extent: Extent) -> int:
        """Return how many values an extent has, given as ``in_memory`` returns it."""
        if extent.uniform:
            return 1
        return self.matrices * (self.major if extent.has_rows else 1) * (self.minor if extent.has_columns else 1)

    def of_vector(self, extent: Extent) -> tuple[MemoryShape, Extent]:
        """Return the shape of the values of ``ROW`` or ``COLUMN``, and the extent that those of a matrix have in it."""
        if extent == Extent.ROW:
            before, size, after = self.outer, self.major, self.middle * self.inner
        else:
            before, size, after = self.outer * self.middle, self.minor, self.inner
        if after == 1:
            return MemoryShape(major=before, minor=size), Extent.ROW
        return MemoryShape(outer=before, major=size, minor=after), Extent.COLUMN
