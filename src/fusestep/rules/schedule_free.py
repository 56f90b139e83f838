"""Schedule-free AdamW (Defazio and others, 2024, "The Road Less Scheduled").

``z`` takes Adam's steps with no momentum, and ``x`` is a weighted mean of all past ``z``. The parameter lies between
them, at ``beta1 * x + (1 - beta1) * z``, so ``x`` need not be stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule
from fusestep.rules.torch_format import torch_format


def _last_weight(group: dict[str, Any], count: float, lr_max: float) -> float:
    return math.pow(count, group["r"]) * math.pow(lr_max, group["weight_lr_power"]) if count else 0.0


def _read_schedulefree(group: dict[str, Any], entries: Sequence[dict[str, Any]]) -> None:
    """schedulefree keeps in the group what each parameter has here."""
    if group.keys() >= {"k", "lr_max", "weight_sum", "r", "weight_lr_power"}:
        count, lr_max, weight_sum = (float(group.pop(key)) for key in ("k", "lr_max", "weight_sum"))
        weight = _last_weight(group, count, lr_max)
        group.pop("scheduled_lr", None)
        for entry in filter(None, entries):
            dtype = torch.float64 if getattr(entry.get("z"), "dtype", None) == torch.float64 else torch.float32
            numbers = torch.tensor([lr_max, weight_sum / weight if weight else 0.0], dtype=dtype, device="cpu")
            entry.update(step=count, lr_max=numbers[0].clone(), mean_length=numbers[1].clone())


def _write_schedulefree(group: dict[str, Any], entries: Sequence[dict[str, Any]]) -> None:
    numbers = [[float(entry.pop(key, 0)) for key in ("step", "lr_max", "mean_length")] for entry in entries]
    count, lr_max, length = max(numbers, default=[0, -1.0, 0.0])
    warmed = min(count / group["warmup_steps"], 1) if group["warmup_steps"] else float(count > 0)
    group.update(k=int(count), lr_max=lr_max, weight_sum=length * _last_weight(group, count, lr_max))
    group["scheduled_lr"] = float(group["lr"]) * warmed


@torch_format(class_name="adamwschedulefree", read_state=_read_schedulefree, write_state=_write_schedulefree)
@rule(
    state=[
        State("z", start="param"),
        State("exp_avg_sq", nonnegative=True),
        State("lr_max", shape="scalar", nonnegative=True),
        # The sum of the mean's weights, divided by the last weight. Unlike the sum, it stays accurate in float32.
        State("mean_length", shape="scalar", nonnegative=True),
    ],
    limits={
        "betas": FRACTION,
        **dict.fromkeys(["eps", "weight_decay", "warmup_steps", "weight_lr_power"], NONNEGATIVE),
    },
)
def schedule_free_adamw(
    param: Tensor,
    grad: Tensor,
    z: Tensor,
    exp_avg_sq: Tensor,
    lr_max: Tensor,
    mean_length: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.999),
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 0.0,
    warmup_steps: Tensor | float = 0,
    r: Tensor | float = 0.0,
    weight_lr_power: Tensor | float = 2.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    beta1, beta2 = betas
    z = torch.where(step == 1, param, z)  # the weight may have changed since the state was made
    lr = lr * (step / warmup_steps).clamp(max=1)
    # A step's weight in the mean is ``step ** r * lr_max ** weight_lr_power``.
    highest = torch.maximum(lr_max, lr.to(lr_max.dtype))
    fading = ((step - 1) / step) ** r * torch.where(highest > 0, lr_max / highest, 0) ** weight_lr_power
    mean_length = torch.where(step == 1, 0, mean_length * fading) + 1
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    update = add_decay(grad / (exp_avg_sq.sqrt() * (1 - beta2**step).rsqrt() + eps), param, weight_decay)
    param = param.lerp(z, 1 / mean_length) + lr * (beta1 * (1 - 1 / mean_length) - 1) * update
    return param, z - lr * update, exp_avg_sq, highest, mean_length
