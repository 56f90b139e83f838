"""Muon's matrix products on a GPU: Triton for norms and for large symmetric products, cuBLAS for the rest."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusestep.backends.cuda import matrix_kernels, runtime
from fusestep.backends.cuda.matrix_kernels import BLOCK, DEPTH, PARTS, TILE
from fusestep.backends.matrix_ops import Action, MatrixOps
from fusestep.rules.orthogonalization import Iteration

#: For matrices with a shorter side than this, cuBLAS does a whole product as fast as Triton does half of it.
_MIN_SIDE = 256
_WARPS = 4


class TritonMatrixOps(MatrixOps):
    """Launches the kernels of ``matrix_kernels.py`` for 16-bit matrices, and uses torch's operations otherwise."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.float16)
        self._device = device
        self._has_descriptors = runtime.has_descriptors(device)

    def symmetric_tile(self, side: int, dtype: torch.dtype) -> int | None:
        return TILE if self._has_descriptors and side >= _MIN_SIDE and dtype.itemsize == 2 else None

    def padded_shape(self, rows: int, columns: int, dtype: torch.dtype) -> tuple[int, int]:
        # Tensor descriptors, and the fast kernels of cuBLAS, need rows that are aligned to 16 bytes.
        if dtype.itemsize != 2 or min(rows, columns) < _MIN_SIDE or rows % 8 == columns % 8 == 0:
            return rows, columns
        return -(-rows // 64) * 64, -(-columns // 64) * 64

    def partial_sum_count(self, size: int) -> int:
        return min(-(-size // BLOCK), PARTS)

    def normalize(self, iteration: Iteration, sums: Tensor, source: Tensor, target: Tensor, norm: float) -> Action:
        if source.dtype.itemsize != 2:
            return super().normalize(iteration, sums, source, target, norm)
        size = source[0].numel()
        parts, sums = self.partial_sum_count(size), sums.view(-1).view(torch.float64)
        measure = self._launch(matrix_kernels.fusestep_squares, len(sums), source, sums, size, parts)
        scalars = iteration.floor, iteration.softening, norm
        scale = self._launch(matrix_kernels.fusestep_normalize, len(sums), source, target, sums, size, parts, *scalars)
        return lambda: (measure(), scale())

    def symmetric(self, left: Tensor, right: Tensor, target: Tensor) -> Action:
        if not self.symmetric_tile(target.shape[1], target.dtype):
            return super().symmetric(left, right, target)
        return self._triangle(left, right, target, None)

    def quadratic(self, gram: Tensor, target: Tensor, a: float, b: float, c: float) -> Action:
        if not self.symmetric_tile(target.shape[1], target.dtype):
            return super().quadratic(gram, target, a, b, c)
        return self._triangle(gram, gram, target, (a, b, c))

    def _triangle(self, left: Tensor, right: Tensor, target: Tensor, terms: tuple[float, ...] | None) -> Action:
        """Return a launch of ``fusestep_symmetric``. ``terms`` is ``(a, b, c)`` for ``quadratic``, or ``None``."""
        transposed, length = not left.is_contiguous(), left.shape[2]
        block = [1, DEPTH, TILE] if transposed else [1, TILE, DEPTH]
        factors = [TensorDescriptor.from_tensor(x.mT if transposed else x, block) for x in (left, right)]
        addend_and_target = [
            TensorDescriptor.from_tensor(x, [1, TILE, TILE]) for x in (left if terms else target, target)
        ]
        tiles_per_side = -(-target.shape[1] // TILE)
        tiles = tiles_per_side * (tiles_per_side + 1) // 2
        arguments = (
            *factors,
            *addend_and_target,
            tiles,
            length,
            *(terms or (0.0, 0.0, 1.0)),
            transposed,
            terms is not None,
        )
        options = matrix_kernels.PRODUCT_OPTIONS
        return self._launch(matrix_kernels.fusestep_symmetric, len(target) * tiles, *arguments, **options)

    def _launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> Action:
        launch = runtime.compile_kernel(kernel, _WARPS, self._device, arguments, **options)
        return functools.partial(launch, programs, *arguments)
