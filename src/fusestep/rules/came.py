"""CAME (Luo and others, 2023): Adafactor with momentum, slowed where the update strays from that momentum."""

from __future__ import annotations

from torch import Tensor

from fusestep.rules.factored import average_factors, inverse_root, limit_rms
from fusestep.rules.rule import ABOVE_ZERO, NONNEGATIVE, UP_TO_ONE, State, rule
from fusestep.rules.torch_format import torch_format


@torch_format(step="int", squeezed=True, their_state={"RMS": lambda group: 0})
@rule(
    state=[
        "exp_avg",
        State("exp_avg_sq_row", shape="rows", only="matrices", nonnegative=True),
        State("exp_avg_sq_col", shape="columns", nonnegative=True),
        State("exp_avg_res_row", shape="rows", only="matrices", nonnegative=True),
        State("exp_avg_res_col", shape="columns", nonnegative=True),
        State("exp_avg_sq", only="vectors", nonnegative=True),
    ],
    limits={"eps": NONNEGATIVE, "clip_threshold": ABOVE_ZERO, "betas": UP_TO_ONE, "weight_decay": NONNEGATIVE},
)
def came(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    rows: Tensor,
    columns: Tensor,
    residual_rows: Tensor,
    residual_columns: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: Tensor,
    eps: tuple[Tensor | float, Tensor | float] = (1e-30, 1e-16),
    clip_threshold: Tensor | float = 1.0,
    betas: tuple[Tensor | float, Tensor | float, Tensor | float] = (0.9, 0.999, 0.9999),
    weight_decay: Tensor | float = 0.0,
) -> tuple[Tensor, ...]:
    beta1, beta2, beta3 = betas
    if param.ndim >= 2:
        rows, columns = average_factors(rows, columns, grad * grad, 1 - beta2, eps[0])
        scale = inverse_root(rows, columns)
    else:
        exp_avg_sq = exp_avg_sq.lerp(grad * grad + eps[0], 1 - beta2)
        scale = exp_avg_sq.rsqrt()
    update = limit_rms(grad * scale, clip_threshold)
    direction = exp_avg = exp_avg.lerp(update, 1 - beta1)
    if param.ndim >= 2:
        residual = (update - exp_avg).square()
        residual_rows, residual_columns = average_factors(residual_rows, residual_columns, residual, 1 - beta3, eps[1])
        direction = exp_avg * inverse_root(residual_rows, residual_columns)
    param = param * (1 - lr * weight_decay) - lr * direction
    return param, exp_avg, rows, columns, residual_rows, residual_columns, exp_avg_sq
