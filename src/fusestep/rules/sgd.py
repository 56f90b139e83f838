"""Stochastic gradient descent. As in torch, the momentum buffer sums gradients, and ``lr`` is applied afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.laziness import lazy_without
from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule
from fusestep.rules.torch_format import torch_format


def _read_torch(group: dict[str, Any], entries: Sequence[dict[str, Any]]) -> None:
    """torch keeps the momentum of a sparse gradient as a sparse tensor."""
    for entry in entries:
        if isinstance(buffer := entry.get("momentum_buffer"), Tensor) and buffer.is_sparse:
            entry["momentum_buffer"] = buffer.to_dense()


@lazy_without("momentum", "weight_decay", "shrink")
@torch_format(read_state=_read_torch, step=None, extra_options={"shrink": 0})
@rule(
    state=[State("momentum_buffer", when="momentum")],
    limits={"momentum": NONNEGATIVE, "weight_decay": NONNEGATIVE, "shrink": FRACTION},
)
def sgd(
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
    shrink: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    grad = add_decay(grad, param, weight_decay)
    if momentum_buffer is not None:
        momentum_buffer = torch.where(step == 1, grad, momentum * momentum_buffer + (1 - dampening) * grad)
        grad = grad + momentum * momentum_buffer if nesterov else momentum_buffer
    return param * (1 - shrink) - lr * grad, momentum_buffer
