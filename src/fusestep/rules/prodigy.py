"""Prodigy (Mishchenko and Defazio, 2024): Adam that estimates its own step size, ``d``, from the distance travelled."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fusestep.rules.decay import add_decay
from fusestep.rules.functions import global_sum
from fusestep.rules.rule import ABOVE_ZERO, FRACTION, NONNEGATIVE, State, rule
from fusestep.rules.torch_format import torch_format
from fusestep.validation import invalid


def check_slice_p(value: Any) -> None:
    """Refuse prodigyopt's option to estimate ``d`` from only some of the elements."""
    if value != 1:
        raise invalid(
            "slice_p", value, "every element enters the estimate here. Use 1; to save memory, set state_dtype"
        )


def _write_prodigyopt(group: dict[str, Any]) -> None:
    group.update(k=int(group["k"]), fsdp_in_use=False, slice_p=1)


@torch_format(
    step="int",
    flattened=("s", "p0"),
    read_group=lambda group: check_slice_p(group.get("slice_p", 1)),
    write_group=_write_prodigyopt,
)
@rule(
    state=[
        State("exp_avg", when="betas[0]"),
        State("exp_avg_sq", nonnegative=True),
        "s",
        State("p0", start="param"),
        State("d", start="d0", shared=True, nonnegative=True),
        State("d_max", start="d0", shared=True, nonnegative=True),
        State("d_hat", start="d0", shared=True),
        State("d_numerator", shared=True),
        State("d_denom", shared=True, nonnegative=True),
        State("k", shared=True, nonnegative=True),
    ],
    limits={
        **{"betas": FRACTION, "beta3": FRACTION, "weight_decay": NONNEGATIVE},
        **dict.fromkeys(("eps", "d0", "d_coef", "growth_rate"), ABOVE_ZERO),
    },
)
def prodigy(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor | None,
    exp_avg_sq: Tensor,
    s: Tensor,
    p0: Tensor,
    d: Tensor,
    d_max: Tensor,
    d_hat: Tensor,
    d_numerator: Tensor,
    d_denom: Tensor,
    k: Tensor,
    *,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.999),
    beta3: Tensor | float | None = None,
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 0.0,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: Tensor | float = 1e-6,
    d_coef: Tensor | float = 1.0,
    growth_rate: Tensor | float = math.inf,
) -> tuple[Tensor | None, ...]:
    beta1, beta2 = betas
    beta3 = beta2**0.5 if beta3 is None else beta3
    dlr = d * lr * ((1 - beta2 ** (k + 1)) ** 0.5 / (1 - beta1 ** (k + 1)) if use_bias_correction else 1)
    grad = grad if decouple else add_decay(grad, param, weight_decay)

    on = torch.as_tensor(lr > 0).to(d.dtype)  # a group whose rate is 0 keeps its state, and adds nothing to the sums
    if exp_avg is not None:
        exp_avg = (1 - on * (1 - beta1)) * exp_avg + on * d * (1 - beta1) * grad
    exp_avg_sq = (1 - on * (1 - beta2)) * exp_avg_sq + on * d * d * (1 - beta2) * grad * grad
    s = (1 - on * (1 - beta3)) * s + on * d / d0 * (d if safeguard_warmup else dlr) * grad
    numerator = beta3 * d_numerator + global_sum(d / d0 * dlr * (grad * (p0 - param)).sum())
    denominator = global_sum(on * s.abs().sum())

    estimate = d_coef * numerator / denominator
    largest = torch.maximum(d_max, estimate)
    new_d = torch.minimum(largest, torch.where(d == d0, torch.maximum(d, estimate), d) * growth_rate)
    # Until some gradient is not zero, there is nothing to estimate from, and nothing moves.
    new = new_d, largest, estimate, numerator, denominator, k + 1
    d, *shared = map(torch.where, [denominator > 0] * 6, new, (d, d_max, d_hat, d_numerator, d_denom, k))
    dlr = torch.where(denominator > 0, dlr, 0)

    update = (d * grad if exp_avg is None else exp_avg) / (exp_avg_sq.sqrt() + d * eps)
    return param * (1 - weight_decay * dlr if decouple else 1) - dlr * update, exp_avg, exp_avg_sq, s, p0, d, *shared
