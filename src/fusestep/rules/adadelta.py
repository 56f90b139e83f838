"""Adadelta (Zeiler, 2012): scale the gradient by the size of recent updates over that of recent gradients."""

from __future__ import annotations

from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.rule import NONNEGATIVE, UP_TO_ONE, State, rule


@rule(
    state=[State("square_avg", nonnegative=True), State("acc_delta", nonnegative=True)],
    limits={"rho": UP_TO_ONE, "eps": NONNEGATIVE, "weight_decay": NONNEGATIVE},
)
def adadelta(
    param: Tensor,
    grad: Tensor,
    square_avg: Tensor,
    acc_delta: Tensor,
    *,
    lr: Tensor,
    rho: Tensor | float = 0.9,
    eps: Tensor | float = 1e-6,
    weight_decay: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    grad = add_decay(grad, param, weight_decay)
    square_avg = rho * square_avg + (1 - rho) * grad * grad
    delta = ((acc_delta + eps) / (square_avg + eps)).sqrt() * grad
    return param - lr * delta, square_avg, rho * acc_delta + (1 - rho) * delta * delta
