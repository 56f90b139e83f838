"""Weight decay as an L2 penalty in the gradient, which several rules share."""

from __future__ import annotations

import torch
from torch import Tensor


def add_decay(grad: Tensor, param: Tensor, weight_decay: Tensor | float) -> Tensor:
    """Return ``grad + weight_decay * param``.

    With no decay, return ``grad`` itself: an infinite weight, as in a mask, would otherwise give ``0 * inf``, or NaN.
    """
    return torch.where(torch.as_tensor(weight_decay != 0), grad + weight_decay * param, grad)
