"""Describe how one tensor is to be orthogonalised. Tensors with equal tasks are stacked and multiplied together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusestep.rules.orthogonalization import Iteration, Orthogonalization


class Shuffle(NamedTuple):
    """The permutation that turns a tensor's memory into matrices, for strides under which it is not that already."""

    #: The tensor's sizes other than 1, from the largest stride to the smallest.
    sizes: tuple[int, ...]
    #: The argument of ``permute`` that puts those axes back in the tensor's own order.
    order: tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """A dense tensor's memory seen as ``count`` row-major matrices, after a ``shuffle`` if it needs one."""

    count: int
    rows: int
    columns: int
    shuffle: Shuffle | None = None

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], stacked: int) -> Geometry:
        """Return the geometry of a dense tensor.

        The first ``stacked`` axes count matrices, the next axis is their rows, and the rest are their columns.
        Transposing a matrix, or reordering its columns, does the same to its result, so most layouts need no shuffle.
        """
        count, rows, columns = math.prod(shape[:stacked]), shape[stacked], math.prod(shape[stacked + 1 :])
        axes = sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -strides[axis])
        # For each axis, in memory order: 0 if it counts matrices, 1 for the rows, 2 for the columns.
        roles = [(axis >= stacked) + (axis > stacked) for axis in axes]
        if roles == sorted(roles):
            return cls(count, rows, columns)
        if roles == sorted(roles, key=(0, 2, 1).index):
            return cls(count, columns, rows)
        order = sorted(range(len(axes)), key=axes.__getitem__)
        return cls(count, rows, columns, Shuffle(tuple(shape[axis] for axis in axes), tuple(order)))

    @property
    def size(self) -> int:
        return self.count * self.rows * self.columns


@dataclass(frozen=True)
class Task:
    """Everything that decides how one tensor is orthogonalised."""

    iteration: Iteration
    geometry: Geometry
    #: The factor by which the result is multiplied.
    gain: float
    #: The dtype of the products and of the result.
    dtype: torch.dtype

    @classmethod
    def of(
        cls, options: Orthogonalization, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> Task | None:
        """Return the task for a dense tensor, or ``None`` if under these options it holds no matrix."""
        if (stacked := options.stacked_axes(shape)) is None:
            return None
        gain = options.gain(shape[stacked], math.prod(shape[stacked + 1 :]))
        return cls(options.iteration, Geometry.of(shape, strides, stacked), gain, dtype)

    @property
    def source_dtype(self) -> torch.dtype:
        return source_dtype(self.dtype)


def source_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the products' input, which is not normalised yet and so needs more range than float16 has."""
    return torch.bfloat16 if dtype == torch.float16 else dtype
