"""Lion (Chen and others, 2023, "Symbolic Discovery of Optimization Algorithms")."""

from __future__ import annotations

from torch import Tensor

from fusestep.rules.caution import CAUTIOUS_FORMAT, with_caution
from fusestep.rules.rule import FRACTION, NONNEGATIVE, rule
from fusestep.rules.torch_format import refuse_switches, torch_format


@torch_format(
    step="optional", read_state=lambda group, _: refuse_switches(group, "corrected_weight_decay"), **CAUTIOUS_FORMAT
)
@rule(state=["exp_avg"], limits={"betas": FRACTION, "weight_decay": NONNEGATIVE})
def lion(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    *,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.99),
    weight_decay: Tensor | float = 0.0,
    cautious: bool = False,
) -> tuple[Tensor, Tensor]:
    beta1, beta2 = betas
    direction = exp_avg.lerp(grad, 1 - beta1).sign()
    direction = with_caution(direction, grad) if cautious else direction
    return param * (1 - lr * weight_decay) - lr * direction, exp_avg.lerp(grad, 1 - beta2)
