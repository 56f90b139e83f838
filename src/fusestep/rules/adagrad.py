"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from __future__ import annotations

from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.laziness import lazy_without
from fusestep.rules.rule import NONNEGATIVE, State, rule


@lazy_without("weight_decay")
@rule(
    state=[State("sum", start="initial_accumulator_value", nonnegative=True)],
    limits=dict.fromkeys(["lr_decay", "weight_decay", "initial_accumulator_value", "eps"], NONNEGATIVE),
)
def adagrad(
    param: Tensor,
    grad: Tensor,
    state_sum: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    lr_decay: Tensor | float = 0.0,
    weight_decay: Tensor | float = 0.0,
    initial_accumulator_value: Tensor | float = 0.0,
    eps: Tensor | float = 1e-10,
) -> tuple[Tensor, Tensor]:
    grad = add_decay(grad, param, weight_decay)
    state_sum = state_sum + grad * grad
    return param - lr / (1 + (step - 1) * lr_decay) * (grad / (state_sum.sqrt() + eps)), state_sum
