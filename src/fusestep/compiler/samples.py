"""The shapes of the sample tensors on which a rule is traced, and what a shape says about a value's extent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusestep.compiler.program import Extent

_BATCH = 2
#: The rows and the columns of the samples, in each of a rule's two recordings.
_MATRICES = ((5, 7), (3, 11))


@dataclass(frozen=True)
class SampleShape:
    """The shape of a sample parameter.

    Its rows, its columns and its leading axes differ in size. So the shape of any tensor that is computed from it shows
    which of the parameter's axes that tensor still has, wherever axes of size 1 were added or removed.
    """

    sizes: tuple[int, ...]

    @classmethod
    def pair(cls, rank: int) -> list[SampleShape]:
        """Return the shapes for the two recordings of a parameter with ``rank`` axes. A scalar counts as a vector."""
        return [cls((*[_BATCH] * (rank - 2), *matrix)[-max(rank, 1) :]) for matrix in _MATRICES]

    def shape_of(self, extent: Extent) -> tuple[int, ...]:
        """Return the shape of a sample with this extent. Reduced axes are kept with size 1, except in a scalar."""
        if extent.uniform:
            return ()
        return tuple(size if axis in self._axes_of(extent) else 1 for axis, size in enumerate(self.sizes))

    def axes(self, shape: Sequence[int]) -> list[tuple[int, ...]] | None:
        """Return the parameter's axes that each axis of ``shape`` stands for, or ``None`` if they are out of order."""
        result: list[tuple[int, ...]] = []
        first = 0
        for size in shape:
            if size == 1:
                result.append(())
            elif size == math.prod(self.sizes) and not first:  # the whole parameter, flattened
                result.append(tuple(range(first := len(self.sizes))))
            elif size in self.sizes[first:]:
                result.append((self.sizes.index(size, first),))
                first = result[-1][0] + 1
            else:
                return None
        return result

    def extent_of(self, shape: Sequence[int]) -> Extent | None:
        """Return the extent of a tensor with this shape, or ``None`` if no extent has its axes."""
        if (axes := self.axes(shape)) is None:
            return None
        kept = {axis for group in axes for axis in group}
        candidates = (Extent.TENSOR, Extent.ELEMENT, Extent.MATRIX, Extent.ROW, Extent.COLUMN)
        return next((extent for extent in candidates if self._axes_of(extent) == kept), None)

    def _axes_of(self, extent: Extent) -> set[int]:
        rank = len(self.sizes)
        return set(range(rank)) - set(extent.reduced_axes(rank))
