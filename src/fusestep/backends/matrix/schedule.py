"""Choose the matrix products that orthogonalise a stack of matrices, and size the memory that they need.

One Newton-Schulz step multiplies a wide matrix ``X`` by ``M = a I + b R + c R R``, where ``R = X Xᵀ`` is its Gram
matrix. The next step's ``R`` is then ``M R M``. So a *run* of several steps can work on the small square matrices
alone, accumulate the product ``Q`` of their ``M``, and touch ``X`` only at its start and end (Dao lab, "Gram
Newton-Schulz"). All of these squares are polynomials in ``R``, so all of their products are symmetric.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix_ops import Action, MatrixOps
from fusestep.rules.orthogonalization import Quintic

#: Matrices are normalised to this norm instead of 1, which lifts the entries of a large ``R`` out of float16's
#: subnormals. With a larger value, ``R R`` would overflow in a library that accumulates in float16.
_LIFT = 4.0
_ALIGNMENT = 256


class Memory:
    """Hands out consecutive, aligned tensors from a buffer of bytes. ``rest`` is what has not been taken."""

    def __init__(self, buffer: Tensor) -> None:
        self.rest = buffer

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken, self.rest = self.rest[:size], self.rest[aligned(size) :]
        return taken.view(dtype).view(shape)


def aligned(size: int) -> int:
    """Round a number of bytes up to the alignment of the tensors in a workspace."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Schedule:
    """The sequence of products for one task on one device.

    The choice depends on the shape of the matrices, and never on how many are stacked.
    """

    def __init__(self, task: Task, matrix_ops: MatrixOps) -> None:
        self.task, self._matrix_ops = task, matrix_ops
        self._shape = task.geometry.rows, task.geometry.columns
        self._padded_shape = matrix_ops.padded_shape(*self._shape, task.dtype)
        self._side, self._length = sorted(self._padded_shape)
        self._tile = matrix_ops.symmetric_tile(self._side, task.dtype)
        self._runs = self._choose_runs()

    def _choose_runs(self) -> list[tuple[Quintic, ...]]:
        """Group the Newton-Schulz steps into runs.

        A step within a run trades two products with ``X`` for three small ones, which pays only on oblong matrices.
        bfloat16 is too coarse for runs.
        """
        steps, longest = self.task.iteration.steps, self.task.iteration.max_gram_steps
        oblong = self._length >= self._side * (1.25 if self._tile else 2)
        if not oblong or self._side < 16 or self._length < 256 or self.task.dtype == torch.bfloat16:
            return [(step,) for step in steps]
        # The first steps magnify rounding errors most, so their run is short.
        return [run for run in (steps[:2], *(steps[i : i + longest] for i in range(2, len(steps), longest))) if run]

    @property
    def description(self) -> str:
        """The choices made, in words, for ``explain``."""
        lengths = " + ".join(str(len(run)) for run in self._runs)
        parts = [f"{lengths} steps on the Gram matrix" if self._uses_gram else f"{len(self._runs)} plain steps"]
        parts += [f"in {str(self.task.dtype).removeprefix('torch.')}"]
        parts += ["symmetric products" if self._tile else "full products"]
        parts += ["padded to {} x {}".format(*self._padded_shape)] * (self._padded_shape != self._shape)
        return ", ".join([*parts, *["copied because of its strides"] * bool(self.task.geometry.shuffle)])

    @property
    def operations(self) -> int:
        """The number of floating-point operations for one matrix."""
        tiles = -(-self._side // (self._tile or self._side))
        square = 2 * self._side**2
        symmetric = square * (tiles + 1) // (2 * tiles)
        return sum((symmetric + square) * self._length + symmetric * self._side * (4 * len(r) - 3) for r in self._runs)

    @property
    def _uses_gram(self) -> bool:
        return any(len(run) > 1 for run in self._runs)

    def _scratch_shapes(self, matrices: int) -> list[tuple[int, ...]]:
        """Return the shapes of the norm's partial sums, of the spare copies of ``X``, and of the squares."""
        oblongs = [(matrices, *self._padded_shape)] * (1 if self._padded_shape == self._shape else 2)
        sums = matrices, self._matrix_ops.partial_sum_count(math.prod(self._shape)) * 8 // self.task.dtype.itemsize
        return [sums, *oblongs, *[(matrices, self._side, self._side)] * (4 if self._uses_gram else 2)]

    def scratch_bytes(self, tensors: int, matrices: int) -> int:
        """Return the scratch size for a stack of ``tensors`` tensors, with ``matrices`` multiplied at a time."""
        sizes = [math.prod(shape) for shape in self._scratch_shapes(matrices)]
        sizes += [tensors * self.task.geometry.size] * bool(self.task.geometry.shuffle)
        return sum(aligned(size * self.task.dtype.itemsize) for size in sizes)

    def actions(self, stack: Tensor, scratch: Tensor, matrices: int) -> list[Action]:
        """Return the actions that orthogonalise ``stack`` in place, ``matrices`` matrices at a time.

        Each row of ``stack`` is one tensor's memory. It holds ``task.source_dtype`` before, and ``task.dtype`` after.
        """
        memory, shuffle = Memory(scratch), self.task.geometry.shuffle
        if shuffle is not None:
            shuffled = stack.view(-1, *shuffle.sizes).permute(0, *(axis + 1 for axis in shuffle.order))
            stack = memory.take(shuffled.shape, stack.dtype)
        actions = []
        for chunk in split_evenly(stack.view(-1, *self._shape), matrices):
            chunk_memory = Memory(memory.rest)
            actions += self._chunk_actions(
                chunk, *(chunk_memory.take(shape, self.task.dtype) for shape in self._scratch_shapes(len(chunk)))
            )
        if shuffle is None:
            return actions
        bits = self.task.dtype  # the result's dtype: a copy between two views of one dtype keeps the bits
        return [_copy(stack, shuffled), *actions, _copy(shuffled.view(bits), stack.view(bits))]

    def _chunk_actions(self, source: Tensor, sums: Tensor, *scratch: Tensor) -> list[Action]:
        """Return the actions that normalise, pad if need be, and orthogonalise matrices that are multiplied at once."""
        task, result = self.task, source.view(self.task.dtype)
        normalize = functools.partial(self._matrix_ops.normalize, task.iteration, sums, source)
        if not self._runs:
            return [normalize(result, task.gain)]
        if self._padded_shape == self._shape:
            # Each run moves the matrices to the other buffer, and the last run must leave them in ``result``.
            current, other = (scratch[0], result) if len(self._runs) % 2 else (result, scratch[0])
            return [
                normalize(current, _LIFT),
                *self._iterate(current, other, scratch[1:]),
            ]
        rows, columns = self._shape
        current, other, end = scratch[0], scratch[1], scratch[len(self._runs) % 2]
        return [
            normalize(result, _LIFT),
            current.zero_,
            _copy(current[:, :rows, :columns], result),
            *self._iterate(current, other, scratch[2:]),
            _copy(result, end[:, :rows, :columns]),
        ]

    def _iterate(self, current: Tensor, other: Tensor, squares: Sequence[Tensor]) -> list[Action]:
        """Return the actions of all the runs. Each run reads one of the two buffers, and writes the other."""
        matrix_ops, tall = self._matrix_ops, current.shape[1] > current.shape[2]
        actions = []
        for index, run in enumerate(self._runs):
            wide = current.mT if tall else current
            accumulated, run_actions = self._run_actions(run, squares)
            actions += [matrix_ops.symmetric(wide, wide, squares[0]), *run_actions]
            alpha = self.task.gain / _LIFT if index == len(self._runs) - 1 else 1.0
            actions.append(
                matrix_ops.product(*((current, accumulated.mT) if tall else (accumulated, current)), other, alpha)
            )
            current, other = other, current
        return actions

    def _run_actions(self, run: Sequence[Quintic], squares: Sequence[Tensor]) -> tuple[Tensor, list[Action]]:
        """Return the square that will hold a run's ``Q``, and the actions that get it from ``R`` in ``squares[0]``."""
        matrix_ops, actions = self._matrix_ops, []
        gram, accumulated, *spare = squares
        for index, (a, b, c) in enumerate(run):
            factor = spare[0] if index else accumulated
            actions.append(matrix_ops.quadratic(gram, factor, a, b / _LIFT**2, c / _LIFT**4))
            if index:
                actions.append(matrix_ops.symmetric(factor, accumulated, spare[1]))
                accumulated, spare[1] = spare[1], accumulated
            if index < len(run) - 1:
                actions += [matrix_ops.symmetric(factor, gram, spare[1]), matrix_ops.symmetric(spare[1], factor, gram)]
        return accumulated, actions


def split_evenly(items: Tensor, max_size: int) -> Sequence[Tensor]:
    """Split a tensor into the fewest chunks of at most ``max_size`` items, as equal in size as possible."""
    return items.tensor_split(-(-len(items) // max_size))


def _copy(target: Tensor, source: Tensor) -> Action:
    return functools.partial(target.copy_, source)
