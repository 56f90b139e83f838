"""StableAdamW (Wortsman and others, 2023): AdamW that slows a tensor whose second moment is out of date."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusestep.rules.rule import ABOVE_ZERO, FRACTION, NONNEGATIVE, State, rule
from fusestep.rules.torch_format import torch_format


def _read_optimi(group: dict[str, Any]) -> None:
    if group.keys() >= {"beta1", "beta2"}:
        group["betas"] = group.pop("beta1"), group.pop("beta2")
    group.pop("setup", None)


def _write_optimi(group: dict[str, Any]) -> None:
    group["beta1"], group["beta2"] = group.pop("betas")
    group["step"] = group["step"].to(torch.int32)
    group.update(setup=True, kahan_sum=False, foreach=False, triton=False, gradient_release=False)


@torch_format(
    class_name="stableadamw",
    step="group",
    their_state={
        "eps_sq": lambda group: torch.tensor(float(group["eps"]) ** 2, device="cpu"),
        "kahan_comp": lambda group: None,
        "mean_square": lambda group: torch.zeros(1, device="cpu"),
    },
    read_group=_read_optimi,
    write_group=_write_optimi,
)
@rule(
    state=["exp_avg", State("exp_avg_sq", nonnegative=True)],
    limits={"betas": FRACTION, "weight_decay": NONNEGATIVE, "eps": NONNEGATIVE, "max_lr": ABOVE_ZERO},
)
def stable_adamw(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.99),
    weight_decay: Tensor | float = 0.01,
    eps: Tensor | float = 1e-6,
    decouple_lr: bool = False,
    max_lr: Tensor | float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    # The bias corrections are part of the averages' weights, so the state itself is unbiased.
    weight1, weight2 = ((1 - beta) / (1 - beta**step) for beta in betas)
    exp_avg = exp_avg.lerp(grad, weight1)
    exp_avg_sq = (1 - weight2) * exp_avg_sq + weight2 * grad * grad
    lr = lr / (grad * grad / exp_avg_sq.clamp(min=eps**2)).mean().sqrt().clamp(min=1)
    decay = weight_decay * (lr / max_lr if decouple_lr and max_lr is not None else lr)
    return param * (1 - decay) - lr * (exp_avg / (exp_avg_sq.sqrt() + eps)), exp_avg, exp_avg_sq
