"""Muon (Jordan and others, 2024), which orthogonalises its momentum, and NorMuon (Li and others, 2025)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusestep.rules.caution import with_caution
from fusestep.rules.functions import orthogonalize
from fusestep.rules.orthogonalization import JORDAN
from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule
from fusestep.rules.torch_format import torch_format

_STATIC = ("ns_coefficients", "eps", "ns_steps", "adjust_lr_fn", "ns_dtype", "eps_mode", "other_ranks")
_LIMITS = {"momentum": FRACTION, "weight_decay": NONNEGATIVE}


def _orthogonal_momentum(
    grad: Tensor, buffer: Tensor, momentum: Tensor | float, nesterov: bool, *options: Any
) -> tuple[Tensor, Tensor]:
    """Return Muon's update and its new momentum buffer. ``options`` are those of ``_STATIC``, in order."""
    # Avoid lerp: it subtracts its two arguments, which can overflow even when both are finite.
    buffer = momentum * buffer + (1 - momentum) * grad
    direction = momentum * buffer + (1 - momentum) * grad if nesterov else buffer
    return orthogonalize(direction, **dict(zip(_STATIC, options, strict=True))), buffer


@torch_format(step=None, extra_options={"ns_dtype": None, "eps_mode": "clamp", "other_ranks": None})
@rule(state=["momentum_buffer"], limits=_LIMITS, static=_STATIC)
def muon(
    param: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor,
    *,
    lr: Tensor,
    weight_decay: Tensor | float = 0.1,
    momentum: Tensor | float = 0.95,
    nesterov: bool = True,
    ns_coefficients: Any = JORDAN,
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    ns_dtype: torch.dtype | None = None,
    eps_mode: str = "clamp",
    other_ranks: str | None = None,
    cautious: bool = False,
) -> tuple[Tensor, Tensor]:
    options = ns_coefficients, eps, ns_steps, adjust_lr_fn, ns_dtype, eps_mode, other_ranks
    update, momentum_buffer = _orthogonal_momentum(grad, momentum_buffer, momentum, nesterov, *options)
    update = with_caution(update, grad) if cautious else update
    return param * (1 - lr * weight_decay) - lr * update, momentum_buffer


@rule(
    state=["momentum_buffer", State("second_momentum_buffer", shape="rows", only="matrices", nonnegative=True)],
    limits={**_LIMITS, "beta2": FRACTION},
    static=_STATIC,
)
def normuon(
    param: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor,
    row_squares: Tensor,
    *,
    lr: Tensor,
    weight_decay: Tensor | float = 0.1,
    momentum: Tensor | float = 0.95,
    nesterov: bool = True,
    beta2: Tensor | float = 0.95,
    ns_coefficients: Any = JORDAN,
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    ns_dtype: torch.dtype | None = None,
    eps_mode: str = "clamp",
    other_ranks: str | None = None,
    cautious: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Muon, with each row of the update divided by its running root mean square."""
    options = ns_coefficients, eps, ns_steps, adjust_lr_fn, ns_dtype, eps_mode, other_ranks
    update, momentum_buffer = _orthogonal_momentum(grad, momentum_buffer, momentum, nesterov, *options)
    if param.ndim == 2 or other_ranks != "momentum":
        squares = update.square().mean(-1, keepdim=True)
        row_squares = row_squares.lerp(squares, 1 - beta2)
        scale = 1 / (row_squares.sqrt() + 1e-10)
        # The rows' mean squares give the matrix's norm before and after scaling, with no second pass over it.
        before, after = (rows.sum(-2, keepdim=True).sqrt() for rows in (squares, squares * scale * scale))
        update = update * (scale * before / (after + 1e-10))
    update = with_caution(update, grad) if cautious else update
    return param * (1 - lr * weight_decay) - lr * update, momentum_buffer, row_squares
