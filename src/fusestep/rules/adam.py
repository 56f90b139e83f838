"""Adam (Kingma and Ba, 2015). Its keywords turn it into AMSGrad, AdamW and their cautious forms."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.rules.caution import CAUTIOUS_FORMAT, with_caution
from fusestep.rules.decay import with_decay
from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule
from fusestep.rules.torch_format import torch_format


@torch_format(class_name="adamwlegacy", **CAUTIOUS_FORMAT)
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
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.999),
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 0.0,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
    cautious: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    beta1, beta2 = betas
    param, grad = with_decay(param, grad, lr, weight_decay, decoupled_weight_decay)
    exp_avg = exp_avg.lerp(grad, 1 - beta1)
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    if max_exp_avg_sq is not None:
        max_exp_avg_sq = torch.maximum(max_exp_avg_sq, exp_avg_sq)
    second_moment = exp_avg_sq if max_exp_avg_sq is None else max_exp_avg_sq
    denominator = second_moment.sqrt() * (1 - beta2**step).rsqrt() + eps
    momentum = with_caution(exp_avg, grad) if cautious else exp_avg
    return param - lr / (1 - beta1**step) * (momentum / denominator), exp_avg, exp_avg_sq, max_exp_avg_sq
