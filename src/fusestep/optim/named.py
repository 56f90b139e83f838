"""The optimizers that torch has too, with its arguments, defaults and state keys."""

from __future__ import annotations

from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.optim.guard import LossScale, NonFinite
from fusestep.optim.options import invalid, real_number
from fusestep.rules.adam import adam
from fusestep.rules.sgd import sgd

Number = float | Tensor


class Extras(TypedDict, total=False):
    """The keywords that fusestep adds; see ``FusedOptimizer``."""

    max_grad_norm: float | None
    loss_scale: LossScale
    nonfinite: NonFinite
    master_weights: str
    state_dtype: torch.dtype


def arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """A constructor's ``locals()`` as keywords for ``FusedOptimizer``."""
    named = {key: value for key, value in scope.items() if key not in ("self", "extras", "__class__")}
    return named | dict(scope["extras"])


class SGD(FusedOptimizer):
    """``torch.optim.SGD``, with the keywords of ``FusedOptimizer`` added."""

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        momentum: Number = 0,
        dampening: Number = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=sgd, **arguments(locals()))

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        super()._check_group(group, index)
        if group["nesterov"] and (real_number(group["momentum"]) == 0 or real_number(group["dampening"])):
            raise invalid("nesterov", True, "it needs a momentum above 0 and no dampening")


class Adam(FusedOptimizer):
    """``torch.optim.Adam``, with the keywords of ``FusedOptimizer`` added."""

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=adam, **arguments(locals()))


class AdamW(Adam):
    """``torch.optim.AdamW``, with the keywords of ``FusedOptimizer`` added.

    >>> weight = torch.nn.Parameter(torch.ones(4))
    >>> opt = AdamW([weight], lr=0.1, max_grad_norm=1.0)
    >>> weight.sum().backward()
    >>> opt.step()
    >>> opt.grad_norm, opt.skipped
    (tensor(2.), tensor(False))
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(decoupled_weight_decay=True, **arguments(locals()))
