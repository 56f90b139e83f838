"""The three operations of the matrix stage, in plain torch. A back end may have better ones.

Each takes contiguous stacks of matrices, or their transposes, and returns an action that is run on every step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fusestep.rules.orthogonalization import Iteration

Action = Callable[[], object]


class MatrixOps:
    """``dtype`` is the precision that is fast on the device."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def symmetric_tile(self, side: int, dtype: torch.dtype) -> int | None:
        """The side of the tiles of which ``symmetric`` computes one triangle, or ``None`` if it computes all."""
        return None

    def padded_shape(self, rows: int, columns: int, dtype: torch.dtype) -> tuple[int, int]:
        """The shape, filled up with zeros, in which such matrices are multiplied fastest."""
        return rows, columns

    def partial_sum_count(self, size: int) -> int:
        """How many float64 words of ``sums`` it takes to normalise one matrix."""
        return 0

    def normalize(self, iteration: Iteration, sums: Tensor, source: Tensor, target: Tensor, norm: float) -> Action:
        """Scale each matrix to ``norm``. ``target`` may have the memory of ``source``, which is spoiled in any case."""
        wide_dtype = torch.promote_types(source.dtype, torch.float32)
        max_exponent = 1000 if wide_dtype == torch.float64 else 120

        def run() -> None:
            # A power of two, which is exact, keeps the squares in range.
            peak = torch.maximum(source.amax((1, 2), keepdim=True), -source.amin((1, 2), keepdim=True)).to(wide_dtype)
            prescale = (-peak.log2().floor().clamp(-max_exponent, max_exponent)).exp2()
            source.mul_(prescale.to(source.dtype))
            # By rows first, since one long sum drifts.
            norms = torch.linalg.vector_norm(torch.linalg.vector_norm(source, dim=2).to(wide_dtype), dim=1)[
                :, None, None
            ]
            divisor = torch.maximum(norms.hypot(iteration.softening * prescale), iteration.floor * prescale).clamp(
                min=1e-30
            )
            torch.mul(source, (norm / divisor).to(torch.promote_types(source.dtype, target.dtype)), out=target)

        return run

    def product(self, left: Tensor, right: Tensor, target: Tensor, alpha: float = 1.0) -> Action:
        return functools.partial(target.baddbmm_, left, right, beta=0, alpha=alpha)

    def symmetric(self, left: Tensor, right: Tensor, target: Tensor) -> Action:
        """``left @ right.mT``, which the caller knows to be symmetric."""
        return self.product(left, right.mT, target)

    def quadratic(self, gram: Tensor, target: Tensor, a: float, b: float, c: float) -> Action:
        """``a + b * gram + c * gram @ gram``, for a symmetric ``gram``."""
        diagonal = target.diagonal(dim1=1, dim2=2)

        def run() -> None:
            torch.baddbmm(gram, gram, gram.mT, beta=b, alpha=c, out=target)
            diagonal.add_(a)

        return run
