"""NAdam (Dozat, 2016): Adam with Nesterov momentum, whose decay rate rises toward ``betas[0]``."""

from __future__ import annotations

from torch import Tensor

from fusestep.rules.decay import with_decay
from fusestep.rules.rule import FRACTION, NONNEGATIVE, State, rule


@rule(
    state=[State("mu_product", start=1.0, shape="scalar"), "exp_avg", State("exp_avg_sq", nonnegative=True)],
    limits={"betas": FRACTION, **dict.fromkeys(["eps", "weight_decay", "momentum_decay"], NONNEGATIVE)},
)
def nadam(
    param: Tensor,
    grad: Tensor,
    mu_product: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Tensor,
    lr: Tensor,
    betas: tuple[Tensor | float, Tensor | float] = (0.9, 0.999),
    eps: Tensor | float = 1e-8,
    weight_decay: Tensor | float = 0.0,
    momentum_decay: Tensor | float = 4e-3,
    decoupled_weight_decay: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    beta1, beta2 = betas
    param, grad = with_decay(param, grad, lr, weight_decay, decoupled_weight_decay)
    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (count * momentum_decay)) for count in (step, step + 1))
    mu_product = mu_product * mu
    exp_avg = exp_avg.lerp(grad, 1 - beta1)
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    direction = grad * (lr * (1 - mu) / (1 - mu_product)) + exp_avg * (lr * next_mu / (1 - mu_product * next_mu))
    return param - direction / (exp_avg_sq.sqrt() * (1 - beta2**step).rsqrt() + eps), mu_product, exp_avg, exp_avg_sq
