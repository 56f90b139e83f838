"""Adan (Xie and others, 2022, "Adaptive Nesterov Momentum Algorithm"), with bias correction.

The betas are decay rates, as in Adam, so they are one minus the betas in the paper's formulas.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule
from fusestep.rules.torch_format import refuse_switches, torch_format


def _read_timm(group: dict[str, Any], entries: Sequence[dict[str, Any]]) -> None:
    """timm keeps one count in the group, and the last gradient with its sign changed."""
    refuse_switches(group, "no_prox", "caution")
    count = group.pop("step", None)
    for entry in entries:
        if isinstance(entry.get("neg_pre_grad"), Tensor):
            entry.update(step=count, previous_grad=-entry.pop("neg_pre_grad"))


@torch_format(read_state=_read_timm)
@rule(
    state=["exp_avg", "exp_avg_diff", State("exp_avg_sq", nonnegative=True), "previous_grad"],
    limits={"betas": FRACTION, "eps": NONNEGATIVE, "weight_decay": NONNEGATIVE},
)
def adan(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_diff: Tensor,
    exp_avg_sq: Tensor,
    previous_grad: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float, Tensor | float] = (0.98, 0.92, 0.99),
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    beta1, beta2, beta3 = betas
    grad_diff = torch.where(step == 1, 0, grad - previous_grad)
    exp_avg = exp_avg.lerp(grad, 1 - beta1)
    exp_avg_diff = exp_avg_diff.lerp(grad_diff, 1 - beta2)
    lookahead = grad + beta2 * grad_diff
    exp_avg_sq = beta3 * exp_avg_sq + (1 - beta3) * lookahead * lookahead
    direction = exp_avg * (lr / (1 - beta1**step)) + exp_avg_diff * (lr * beta2 / (1 - beta2**step))
    update = direction / (exp_avg_sq.sqrt() * (1 - beta3**step).rsqrt() + eps)
    return (param - update) / (1 + lr * weight_decay), exp_avg, exp_avg_diff, exp_avg_sq, grad
