"""Adafactor (Shazeer and Stern, 2018), in torch's form and in that of transformers. Neither can express the other."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fusestep.rules.factored import average_factors, inverse_root, limit_rms, rms
from fusestep.rules.rule import ABOVE_ZERO, FRACTION, NONNEGATIVE, NONPOSITIVE, State, rule
from fusestep.rules.torch_format import torch_format


@rule(
    state=[
        State("row_var", shape="rows", only="matrices", nonnegative=True),
        State("col_var", shape="columns", nonnegative=True),
        State("variance", only="vectors", nonnegative=True),
    ],
    limits={"beta2_decay": NONPOSITIVE, "eps": NONNEGATIVE, "d": (1, math.inf), "weight_decay": NONNEGATIVE},
)
def adafactor(
    param: Tensor,
    grad: Tensor,
    row_var: Tensor,
    col_var: Tensor,
    variance: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    beta2_decay: Tensor | float = -0.8,
    eps: tuple[Tensor | float | None, Tensor | float] = (None, 1e-3),
    d: Tensor | float = 1.0,
    weight_decay: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    eps1 = torch.as_tensor(torch.finfo(param.dtype).eps if eps[0] is None else eps[0], dtype=torch.float64)
    if param.ndim >= 2:
        row_var, col_var = average_factors(row_var, col_var, grad * grad, step**beta2_decay)
        scale = inverse_root(row_var, col_var, eps1)
    else:
        variance = variance.lerp(grad * grad, step**beta2_decay)
        scale = variance.rsqrt()
    update = limit_rms(grad * scale.clamp(max=1 / eps1), d)
    step_size = rms(param).clamp(min=eps[1]) * torch.as_tensor(step**-0.5).clamp(max=lr)
    return param * (1 - lr * weight_decay) - step_size * update, row_var, col_var, variance


@torch_format(class_name="adafactor", step="int", squeezed=True, their_state={"RMS": lambda group: 0})
@rule(
    state=[
        State("exp_avg", when="beta1"),
        State("exp_avg_sq_row", shape="rows", only="matrices", nonnegative=True),
        State("exp_avg_sq_col", shape="columns", nonnegative=True),
        State("exp_avg_sq", only="vectors", nonnegative=True),
        State("RMS", shape="scalar", when="scale_parameter", nonnegative=True),
    ],
    limits={
        "eps": NONNEGATIVE,
        "clip_threshold": ABOVE_ZERO,
        "decay_rate": NONPOSITIVE,
        "beta1": FRACTION,
        "weight_decay": NONNEGATIVE,
    },
)
def transformers_adafactor(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor | None,
    rows: Tensor,
    columns: Tensor,
    exp_avg_sq: Tensor,
    weight_rms: Tensor | None,
    *,
    step: Tensor,
    lr: Tensor | None = None,
    eps: tuple[Tensor | float, Tensor | float] = (1e-30, 1e-3),
    clip_threshold: Tensor | float = 1.0,
    decay_rate: Tensor | float = -0.8,
    beta1: Tensor | float | None = None,
    weight_decay: Tensor | float = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor, Tensor | None]:
    """The Adafactor of transformers, which may have momentum and may set its own learning rate."""
    if relative_step or lr is None:
        lr = torch.as_tensor(step**-0.5).clamp(max=1e-6 * step if warmup_init else 1e-2)
    if scale_parameter:
        weight_rms = rms(param)
        lr = lr * weight_rms.clamp(min=eps[1])
    if param.ndim >= 2:
        rows, columns = average_factors(rows, columns, grad * grad, step**decay_rate, eps[0])
        scale = inverse_root(rows, columns)
    else:
        exp_avg_sq = exp_avg_sq.lerp(grad * grad + eps[0], step**decay_rate)
        scale = exp_avg_sq.rsqrt()
    update = lr * limit_rms(grad * scale, clip_threshold)
    if exp_avg is not None and beta1 is not None:
        update = exp_avg = exp_avg.lerp(update, 1 - beta1)
    return param - lr * weight_decay * param - update, exp_avg, rows, columns, exp_avg_sq, weight_rms
