"""The operations from which Muon's orthogonalisation is built, in plain torch. A back end may have faster ones.

Each operation takes contiguous stacks of matrices, or their transposes. It computes nothing yet, but returns an action
that is run on every step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fusestep.rules.orthogonalization import Iteration

#: Work on fixed tensors, prepared once and called on every step.
Action = Callable[[], object]


class MatrixOps:
    """Normalises and multiplies stacks of matrices. ``dtype`` is the precision that is fast on the device."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def symmetric_tile(self, side: int, dtype: torch.dtype) -> int | None:
        """Return the tile size if ``symmetric`` computes only one triangle of tiles, or ``None`` if it computes all."""
        return None

    def padded_shape(self, rows: int, columns: int, dtype: torch.dtype) -> tuple[int, int]:
        """Return the shape to which such matrices should be padded with zeros, to be multiplied fastest."""
        return rows, columns

    def partial_sum_count(self, size: int) -> int:
        """Return how many float64 values of scratch ``normalize`` needs in ``sums`` for a matrix of this size."""
        return 0

    def normalize(self, iteration: Iteration, sums: Tensor, source: Tensor, target: Tensor, norm: float) -> Action:
        """Return an action that scales each matrix of ``source`` to the Frobenius norm ``norm``, into ``target``.

        ``target`` may share the memory of ``source``. The action may overwrite ``source`` even if it does not.
        """
        wide_dtype = torch.promote_types(source.dtype, torch.float32)
        max_exponent = 1000 if wide_dtype == torch.float64 else 120

        def run() -> None:
            # Scale by a power of two first, which is exact, to keep the squares in range.
            peak = torch.maximum(source.amax((1, 2), keepdim=True), -source.amin((1, 2), keepdim=True)).to(wide_dtype)
            prescale = (-peak.log2().floor().clamp(-max_exponent, max_exponent)).exp2()
            source.mul_(prescale.to(source.dtype))
            # Take each row's norm first, since one long sum loses precision.
            norms = torch.linalg.vector_norm(torch.linalg.vector_norm(source, dim=2).to(wide_dtype), dim=1)[
                :, None, None
            ]
            divisor = torch.maximum(norms.hypot(iteration.softening * prescale), iteration.floor * prescale).clamp(
                min=1e-30
            )
            torch.mul(source, (norm / divisor).to(torch.promote_types(source.dtype, target.dtype)), out=target)

        return run

    def product(self, left: Tensor, right: Tensor, target: Tensor, alpha: float = 1.0) -> Action:
        """Return an action that writes ``alpha * left @ right`` to ``target``."""
        return functools.partial(target.baddbmm_, left, right, beta=0, alpha=alpha)

    def symmetric(self, left: Tensor, right: Tensor, target: Tensor) -> Action:
        """Return an action that writes ``left @ right.mT``, which the caller knows to be symmetric, to ``target``."""
        return self.product(left, right.mT, target)

    def quadratic(self, gram: Tensor, target: Tensor, a: float, b: float, c: float) -> Action:
        """Return an action that writes ``a * I + b * gram + c * gram @ gram``, for a symmetric ``gram``."""
        diagonal = target.diagonal(dim1=1, dim2=2)

        def run() -> None:
            torch.baddbmm(gram, gram, gram.mT, beta=b, alpha=c, out=target)
            diagonal.add_(a)

        return run
