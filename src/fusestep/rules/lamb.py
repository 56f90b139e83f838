"""LAMB (You and others, 2020): Adam, with each tensor's step scaled to that tensor's norm. This is timm's form."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusestep.rules.caution import with_caution
from fusestep.rules.decay import add_decay
from fusestep.rules.rule import ABOVE_ZERO, FRACTION, NONNEGATIVE, State, rule
from fusestep.rules.torch_format import torch_format


def _read_timm(group: dict[str, Any]) -> None:
    if not group.get("corrected_weight_decay", True):
        group["max_lr_snapshot"] = None  # timm keeps one in any case, and it may be 0


@torch_format(step="group", extra_options={"max_lr_snapshot": None}, read_group=_read_timm)
@rule(
    state=["exp_avg", State("exp_avg_sq", nonnegative=True)],
    limits={"betas": FRACTION, "eps": NONNEGATIVE, "weight_decay": NONNEGATIVE, "max_lr_snapshot": ABOVE_ZERO},
)
def lamb(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    bias_correction: bool = True,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.999),
    eps: Tensor | float = 1e-6,
    weight_decay: Tensor | float = 0.01,
    grad_averaging: bool = True,
    trust_clip: bool = False,
    always_adapt: bool = False,
    caution: bool = False,
    decoupled_decay: bool = False,
    corrected_weight_decay: bool = False,
    max_lr_snapshot: Tensor | float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    beta1, beta2 = betas
    exp_avg = beta1 * exp_avg + (1 - beta1 if grad_averaging else 1) * grad
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    correction1, correction2 = (1 - beta**step if bias_correction else 1 for beta in betas)
    momentum = with_caution(exp_avg, grad) if caution else exp_avg
    update = momentum * (1 / correction1) / (exp_avg_sq.sqrt() * correction2**-0.5 + eps)
    if decoupled_decay:
        share = lr / max_lr_snapshot if corrected_weight_decay and max_lr_snapshot is not None else 1
        param = param * (1 - weight_decay * lr * share)
    else:
        update = add_decay(update, param, weight_decay)
    weight_norm, update_norm = param.norm(), update.norm()
    adapts = (weight_norm > 0) & (update_norm > 0) & (always_adapt or weight_decay != 0)
    trust = torch.where(adapts, weight_norm / update_norm, 1)
    return param - lr * (trust.clamp(max=1) if trust_clip else trust) * update, exp_avg, exp_avg_sq
