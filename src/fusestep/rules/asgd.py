"""Averaged SGD (Polyak and Juditsky, 1992): SGD with a falling rate, and the mean of the weights from step ``t0``."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.rule import NONNEGATIVE, State, rule


@rule(
    state=[State("eta", start="lr", shape="scalar"), State("mu", start=1.0, shape="scalar"), State("ax", exact=True)],
    limits={"weight_decay": NONNEGATIVE},
)
def asgd(
    param: Tensor,
    grad: Tensor,
    eta: Tensor,
    mu: Tensor,
    ax: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    lambd: Tensor | float = 1e-4,
    alpha: Tensor | float = 0.75,
    t0: Tensor | float = 1e6,
    weight_decay: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # As in torch, each step works out the next one's rate, ``eta``, and its weight in the mean, ``mu``.
    eta = torch.where(step == 1, lr, eta)
    param = param * (1 - lambd * eta) - eta * add_decay(grad, param, weight_decay)
    ax = torch.where(mu == 1, param, ax.lerp(param, mu))
    return param, lr / (1 + lambd * lr * step) ** alpha, 1 / (step - t0).clamp(min=1), ax
