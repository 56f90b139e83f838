"""Second moments that are kept as one value for each row and one for each column, as in Adafactor and CAME."""

from __future__ import annotations

from torch import Tensor


def rms(tensor: Tensor) -> Tensor:
    """Return the root of the mean square of a whole tensor."""
    return tensor.square().mean().sqrt()


def average_factors(
    rows: Tensor, columns: Tensor, squares: Tensor, weight: Tensor | float, eps: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """Move the two factors toward the row means and the column means of ``squares + eps``, by ``weight``."""
    return (
        rows.lerp(squares.mean(-1, keepdim=True) + eps, weight),
        columns.lerp(squares.mean(-2, keepdim=True) + eps, weight),
    )


def inverse_root(rows: Tensor, columns: Tensor, least_mean: Tensor | float = 0.0) -> Tensor:
    """Return one over the root of the second moment that the factors stand for, ``rows * columns / rows.mean()``.

    The roots are taken before the factors meet, so that each element costs only one multiplication.
    """
    return (rows / rows.mean(-2, keepdim=True).clamp(min=least_mean)).rsqrt() * columns.rsqrt()


def limit_rms(update: Tensor, threshold: Tensor | float) -> Tensor:
    """Scale ``update`` down, if need be, so that its root mean square is at most ``threshold``."""
    return update * (rms(update) / threshold).clamp(min=1).reciprocal()
