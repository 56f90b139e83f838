"""Muon (Jordan and others, 2024): momentum, orthogonalised by Newton-Schulz steps."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fusestep.rules.matrix import matrix_rule
from fusestep.rules.orthogonalization import EXTRA_DEFAULTS
from fusestep.rules.rule import FRACTION, NONNEGATIVE
from fusestep.rules.torch_format import torch_format


@torch_format(saves_step=False, extra_options=EXTRA_DEFAULTS)
@matrix_rule(state=["momentum_buffer"], limits={"momentum": FRACTION, "weight_decay": NONNEGATIVE})
def muon(
    param: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor,
    *,
    orthogonalize: Callable[[Tensor], Tensor] = torch.clone,
    lr: Tensor,
    weight_decay: Tensor | float = 0.1,
    momentum: Tensor | float = 0.95,
    nesterov: bool = True,
) -> tuple[Tensor, Tensor]:
    # Avoid lerp: it subtracts its two arguments, which can overflow even when both are finite.
    momentum_buffer = momentum * momentum_buffer + (1 - momentum) * grad
    direction = momentum * momentum_buffer + (1 - momentum) * grad if nesterov else momentum_buffer
    return param * (1 - lr * weight_decay) - lr * orthogonalize(direction), momentum_buffer
