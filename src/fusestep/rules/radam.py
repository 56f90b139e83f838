"""RAdam (Liu and others, 2020): Adam that trusts its second moment only as far as that has had time to settle."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.rules.decay import with_decay
from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule


@rule(
    state=["exp_avg", State("exp_avg_sq", nonnegative=True)],
    limits={"betas": FRACTION, "eps": NONNEGATIVE, "weight_decay": NONNEGATIVE},
)
def radam(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.999),
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 0.0,
    decoupled_weight_decay: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    beta1, beta2 = betas
    param, grad = with_decay(param, grad, lr, weight_decay, decoupled_weight_decay)
    exp_avg = exp_avg.lerp(grad, 1 - beta1)
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    # How many squares the second moment averages in effect: in the limit, and now. Up to 5, it is not used.
    limit = 2 / (1 - beta2) - 1
    length = limit - 2 * step * beta2**step / (1 - beta2**step)
    rectified = ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length) * (1 - beta2**step)).sqrt()
    rate = lr / (1 - beta1**step) * torch.where(length > 5, rectified, 1)
    return param - rate * (exp_avg / torch.where(length > 5, exp_avg_sq.sqrt() + eps, 1)), exp_avg, exp_avg_sq
