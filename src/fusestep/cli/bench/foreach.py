"""References that no common package has, written with torch's multi-tensor operators as a user would write them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fusestep._compat.operators import foreach


class AveragedAdamW(torch.optim.AdamW):
    """torch's fused AdamW, and then the update of the average that ``AveragedModel`` would make."""

    def __init__(self, params: Sequence[Tensor], ema_decay: float, **options: Any) -> None:
        super().__init__(params, fused=True, **options)
        self._weights = [param.detach() for param in params]
        self._averages, self._average = [w.clone() for w in self._weights], get_ema_multi_avg_fn(ema_decay)

    def step(self, closure: Any = None) -> Any:
        super().step(closure)
        self._average(self._averages, self._weights, None)


class ForeachAdEMAMix(torch.optim.Optimizer):
    """AdEMAMix at its default rates, with no warm-ups."""

    def __init__(self, params: Sequence[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self._moments = [[torch.zeros_like(param) for param in params] for _ in range(3)]
        self._count = 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,), (fast, slow, squares) = self.param_groups, self._moments
        params, lr = group["params"], group["lr"]
        grads, self._count = [param.grad for param in params], self._count + 1
        foreach("lerp_")(fast, grads, 0.1)
        foreach("lerp_")(slow, grads, 1e-4)
        foreach("mul_")(squares, 0.999)
        foreach("addcmul_")(squares, grads, grads, 1e-3)
        denominators = foreach("sqrt")(squares)
        foreach("div_")(denominators, (1 - 0.999**self._count) ** 0.5)
        foreach("add_")(denominators, 1e-8)
        foreach("mul_")(params, 1 - lr * group["weight_decay"])
        foreach("addcdiv_")(params, fast, denominators, -lr / (1 - 0.9**self._count))
        foreach("addcdiv_")(params, slow, denominators, -lr * 5.0)
