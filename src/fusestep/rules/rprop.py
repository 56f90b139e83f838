"""Rprop (Riedmiller and Braun, 1993): each weight has a step size that grows while its gradient keeps its sign."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.rules.rule import ABOVE_ZERO, NONNEGATIVE, State, rule


@rule(
    # Neighbouring step sizes differ by many orders of magnitude, which no block of 8-bit codes could span.
    state=["prev", State("step_size", start="lr", nonnegative=True, exact=True)],
    limits={"etas": ABOVE_ZERO, "step_sizes": NONNEGATIVE},
)
def rprop(
    param: Tensor,
    grad: Tensor,
    prev: Tensor,
    step_size: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    etas: tuple[Tensor | float, Tensor | float] = (0.5, 1.2),
    step_sizes: tuple[Tensor | float, Tensor | float] = (1e-6, 50.0),
) -> tuple[Tensor, Tensor, Tensor]:
    (shrink, grow), agreement = etas, grad * prev
    step_size = torch.where(step == 1, lr, step_size)
    step_size = torch.where(agreement > 0, step_size * grow, torch.where(agreement < 0, step_size * shrink, step_size))
    step_size = step_size.clamp(*step_sizes)  # type: ignore[arg-type]
    grad = torch.where(agreement < 0, 0, grad)
    return param - grad.sign() * step_size, grad, step_size
