"""LARS (You, Gitman and Ginsburg, 2017): SGD, with each gradient scaled to its tensor's norm. This is timm's form."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.rule import NONNEGATIVE, State, rule
from fusestep.rules.sgd import sgd
from fusestep.rules.torch_format import torch_format


@torch_format(step=None)
@rule(
    state=[State("momentum_buffer", when="momentum")],
    limits=dict.fromkeys(("momentum", "weight_decay", "trust_coeff", "eps"), NONNEGATIVE),
)
def lars(
    param: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor | None,
    *,
    step: Tensor,
    lr: Tensor,
    momentum: Tensor | float = 0.0,
    dampening: Tensor | float = 0.0,
    weight_decay: Tensor | float = 0.0,
    nesterov: bool = False,
    trust_coeff: Tensor | float = 0.001,
    eps: Tensor | float = 1e-8,
    trust_clip: bool = False,
    always_adapt: bool = False,
) -> tuple[Tensor, Tensor | None]:
    weight_norm, grad_norm = param.norm(), grad.norm()
    trust = trust_coeff * weight_norm / (grad_norm + weight_decay * weight_norm + eps)
    trust = torch.where((weight_norm > 0) & (grad_norm > 0), trust, 1)
    if trust_clip:
        trust = (trust / lr).clamp(max=1)
    trust = torch.where(torch.as_tensor(always_adapt or weight_decay != 0), trust, 1)
    grad = add_decay(grad, param, weight_decay) * trust
    result: tuple[Tensor, Tensor | None] = sgd(
        param, grad, momentum_buffer, step=step, lr=lr, momentum=momentum, dampening=dampening, nesterov=nesterov
    )
    return result
