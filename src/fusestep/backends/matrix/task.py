"""What the matrix stage is asked to do with one tensor. Tensors with equal tasks are stacked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

Quintic = tuple[float, float, float]


@dataclass(frozen=True)
class Iteration:
    """Divide by ``max(hypot(norm, softening), floor)``, then map each singular value through the ``steps``.

    A step ``(a, b, c)`` is the polynomial ``a x + b x**3 + c x**5``. ``run`` is how many in a row may be
    taken on the Gram matrix before its rounding errors show.
    """

    steps: tuple[Quintic, ...]
    run: int
    floor: float
    softening: float


class Shuffle(NamedTuple):
    """A tensor's sizes in the order of its memory, and the order of those axes in which they form matrices."""

    sizes: tuple[int, ...]
    order: tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """A dense tensor's memory as ``count`` row-major matrices, after a ``shuffle`` if it needs one."""

    count: int
    rows: int
    columns: int
    shuffle: Shuffle | None = None

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], stacked: int) -> Geometry:
        """The first ``stacked`` axes count matrices, the next one is their rows, and the rest are their columns.

        Transposing a matrix, or reordering its columns, does the same to its result. So most layouts serve as they are.
        """
        count, rows, columns = math.prod(shape[:stacked]), shape[stacked], math.prod(shape[stacked + 1 :])
        axes = sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -strides[axis])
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
    """The result is multiplied by ``gain``. ``dtype`` is that of the products, and of the result."""

    iteration: Iteration
    geometry: Geometry
    gain: float
    dtype: torch.dtype

    @property
    def source_dtype(self) -> torch.dtype:
        """That of the input, which is not normalised yet and so needs more range than float16 has."""
        return torch.bfloat16 if self.dtype == torch.float16 else self.dtype
