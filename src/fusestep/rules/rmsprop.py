"""RMSprop (Tieleman and Hinton, 2012), and its centered version (Graves, 2013)."""

from __future__ import annotations

from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.rule import NONNEGATIVE, State, rule


@rule(
    state=[
        # When centered, the variance is square_avg - grad_avg**2. If those were stored in low precision, it could
        # round to zero and the update would explode, so both are exact.
        State("square_avg", nonnegative=True, exact="centered"),
        State("momentum_buffer", when="momentum"),
        State("grad_avg", when="centered", exact=True),
    ],
    limits=dict.fromkeys(["alpha", "eps", "weight_decay", "momentum"], NONNEGATIVE),
)
def rmsprop(
    param: Tensor,
    grad: Tensor,
    square_avg: Tensor,
    momentum_buffer: Tensor | None,
    grad_avg: Tensor | None,
    *,
    lr: Tensor,
    alpha: Tensor | float = 0.99,
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 0.0,
    momentum: Tensor | float = 0.0,
    centered: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    grad = add_decay(grad, param, weight_decay)
    variance = square_avg = alpha * square_avg + (1 - alpha) * grad * grad
    if grad_avg is not None:
        grad_avg = grad_avg.lerp(grad, 1 - alpha)
        # Under a steady gradient, rounding can take this below zero, and its root would be NaN.
        variance = (square_avg - grad_avg * grad_avg).clamp(min=0)
    update = grad / (variance.sqrt() + eps)
    if momentum_buffer is not None:
        update = momentum_buffer = momentum * momentum_buffer + update
    return param - lr * update, square_avg, momentum_buffer, grad_avg
