"""Adam (Kingma and Ba, 2015), with AMSGrad and decoupled weight decay as switches."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule


@rule(
    state=[
        "exp_avg",
        State("exp_avg_sq", nonnegative=True),
        State("max_exp_avg_sq", when="amsgrad", nonnegative=True),
    ],
    limits={"betas": FRACTION, "eps": NONNEGATIVE, "weight_decay": NONNEGATIVE},
)
def adam(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    peak: Tensor | None,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.999),
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 0.0,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    beta1, beta2 = betas
    if decoupled_weight_decay:
        param = param * (1 - lr * weight_decay)
    else:
        grad = add_decay(grad, param, weight_decay)
    mean = mean.lerp(grad, 1 - beta1)
    square = beta2 * square + (1 - beta2) * grad * grad
    if peak is not None:
        peak = torch.maximum(peak, square)
    denominator = (square if peak is None else peak).sqrt() * (1 - beta2**step).rsqrt() + eps
    return param - lr / (1 - beta1**step) * (mean / denominator), mean, square, peak
