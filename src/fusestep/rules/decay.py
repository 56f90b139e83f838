"""Weight decay as a term of the gradient, which several rules share."""

from __future__ import annotations

import torch
from torch import Tensor


def add_decay(grad: Tensor, param: Tensor, weight_decay: Tensor | float) -> Tensor:
    """Without decay the weight plays no part, even an infinite one such as a mask's."""
    return torch.where(torch.as_tensor(weight_decay != 0), grad + weight_decay * param, grad)
