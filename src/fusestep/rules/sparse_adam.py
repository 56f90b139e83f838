"""Adam for sparse gradients, as torch has it: ``eps`` is added before the bias correction, and there is no decay."""

from __future__ import annotations

from torch import Tensor

from fusestep.rules.laziness import always_lazy
from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule
from fusestep.rules.torch_format import torch_format


@always_lazy
@torch_format(class_name="sparseadam", step="int")
@rule(state=["exp_avg", State("exp_avg_sq", nonnegative=True)], limits={"betas": FRACTION, "eps": NONNEGATIVE})
def sparse_adam(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.999),
    eps: Tensor | float = 1e-8,
) -> tuple[Tensor, Tensor, Tensor]:
    beta1, beta2 = betas
    exp_avg = exp_avg.lerp(grad, 1 - beta1)
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    rate = lr * (1 - beta2**step).sqrt() / (1 - beta1**step)
    return param - rate * (exp_avg / (exp_avg_sq.sqrt() + eps)), exp_avg, exp_avg_sq
