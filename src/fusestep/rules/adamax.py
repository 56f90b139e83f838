"""Adamax (Kingma and Ba, 2015): Adam that divides by the largest recent gradient."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule


@rule(
    state=["exp_avg", State("exp_inf", nonnegative=True)],
    limits={"betas": FRACTION, "eps": NONNEGATIVE, "weight_decay": NONNEGATIVE},
)
def adamax(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_inf: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.999),
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    beta1, beta2 = betas
    grad = add_decay(grad, param, weight_decay)
    exp_avg = exp_avg.lerp(grad, 1 - beta1)
    exp_inf = torch.maximum(beta2 * exp_inf, grad.abs() + eps)
    return param - lr / (1 - beta1**step) * (exp_avg / exp_inf), exp_avg, exp_inf
