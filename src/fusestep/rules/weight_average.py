"""The running average of the weights, which ``ema_decay`` adds to any rule."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fusestep.rules.rule import UP_TO_ONE, Keyword, State
from fusestep.rules.state_keys import AVERAGE

#: The group's options.
DECAY, WARMUP = Keyword("ema_decay", 0.0, *UP_TO_ONE), "ema_warmup"
AVERAGE_OPTIONS = DECAY.name, WARMUP
AVERAGE_STATE = State(AVERAGE, start="param", when=DECAY.name)

#: For each value of ``ema_warmup``, the highest decay after a number of steps. Both libraries start with 0.
WARMUPS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: torch.ones_like,
    "timm": lambda done: 1 - (1 + done) ** (-2 / 3),
    "diffusers": lambda done: torch.where(done > 0, (1 + done) / (10 + done), 0),
}


def moved_average(
    average: Tensor, old_weight: Tensor, weight: Tensor, step: Tensor, decay: Tensor, warmup: str | None
) -> Tensor:
    """Return the average after an update from ``old_weight`` to ``weight``."""
    average = torch.where(step == 1, old_weight, average)  # the weight may have changed since the state was made
    moved = average.lerp(weight, 1 - torch.minimum(decay, WARMUPS[warmup](step - 1)))
    return torch.where(average == weight, average, moved)  # an infinite weight, as in a mask, would give NaN
