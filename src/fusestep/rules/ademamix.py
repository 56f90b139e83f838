"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024): AdamW with a second, very slow average of the gradient."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule


@rule(
    # The slow average moves by a ten-thousandth of the gradient, which the noise of rounding would drown.
    state=["exp_avg_fast", State("exp_avg_slow", exact=True), State("exp_avg_sq", nonnegative=True)],
    limits={"betas": FRACTION, **dict.fromkeys(["alpha", "t_alpha", "t_beta3", "eps", "weight_decay"], NONNEGATIVE)},
)
def ademamix(
    param: Tensor,
    grad: Tensor,
    exp_avg_fast: Tensor,
    exp_avg_slow: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float, Tensor | float] = (0.9, 0.999, 0.9999),
    alpha: Tensor | float = 5.0,
    t_alpha: Tensor | float | None = None,
    t_beta3: Tensor | float | None = None,
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 1e-2,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    beta1, beta2, beta3 = betas
    if t_alpha is not None:
        alpha = alpha * (step / t_alpha).clamp(max=1)
    if t_beta3 is not None:  # the slow average's half-life grows linearly from that of the fast one
        share, first, last = step / t_beta3, *(torch.as_tensor(beta, dtype=step.dtype).log() for beta in (beta1, beta3))
        warming = ((1 - share) / first + share / last).reciprocal().exp().clamp(max=beta3)
        beta3 = torch.where(share < 1, warming, beta3)
    exp_avg_fast = exp_avg_fast.lerp(grad, 1 - beta1)
    exp_avg_slow = exp_avg_slow.lerp(grad, 1 - beta3)
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    direction = exp_avg_fast * (lr / (1 - beta1**step)) + exp_avg_slow * (lr * alpha)
    update = direction / (exp_avg_sq.sqrt() * (1 - beta2**step).rsqrt() + eps)
    return param * (1 - lr * weight_decay) - update, exp_avg_fast, exp_avg_slow, exp_avg_sq
