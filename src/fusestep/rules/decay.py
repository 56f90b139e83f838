"""The forms of weight decay that several rules share."""

from __future__ import annotations

import torch
from torch import Tensor


def add_decay(grad: Tensor, param: Tensor, weight_decay: Tensor | float) -> Tensor:
    """Return ``grad + weight_decay * param``.

    With no decay, return ``grad`` itself: an infinite weight, as in a mask, would otherwise give ``0 * inf``, or NaN.
    """
    return torch.where(torch.as_tensor(weight_decay != 0), grad + weight_decay * param, grad)


def with_decay(
    param: Tensor, grad: Tensor, lr: Tensor, weight_decay: Tensor | float, decoupled: bool
) -> tuple[Tensor, Tensor]:
    """Return the weight and the gradient after weight decay, which shrinks the one or is added to the other."""
    return (param * (1 - lr * weight_decay), grad) if decoupled else (param, add_decay(grad, param, weight_decay))
