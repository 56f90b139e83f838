"""Each optimizer is a rule and a constructor. Those that torch has too keep its arguments and state keys."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import torch
from torch import Tensor

from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.optim.guard import LossScale, NonFinite
from fusestep.rules.adagrad import adagrad
from fusestep.rules.adam import adam
from fusestep.rules.adan import adan
from fusestep.rules.lion import lion
from fusestep.rules.rmsprop import rmsprop
from fusestep.rules.sgd import sgd
from fusestep.validation import invalid, real_number

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Number = float | Tensor


class Extras(TypedDict, total=False):
    """The keywords that fusestep adds; see ``FusedOptimizer``."""

    max_grad_norm: float | None
    loss_scale: LossScale
    nonfinite: NonFinite
    master_weights: str
    state_dtype: torch.dtype
    process_group: ProcessGroup | None


class CommonExtras(Extras, total=False):
    """Those, and the keywords that all of torch's optimizers take."""

    maximize: bool
    foreach: bool | None
    capturable: bool
    differentiable: bool
    fused: bool | None


def constructor_keywords(local_variables: dict[str, Any]) -> dict[str, Any]:
    """A constructor's ``locals()`` as keywords for ``FusedOptimizer``."""
    keywords = {key: value for key, value in local_variables.items() if key not in ("self", "extras", "__class__")}
    return keywords | dict(local_variables["extras"])


class SGD(FusedOptimizer):
    """``torch.optim.SGD``, with the keywords of ``FusedOptimizer`` added.

    ``shrink`` is a decay outside the momentum and the rate: the share of itself that a weight loses on each step.
    """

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
        shrink: Number = 0.0,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=sgd, **constructor_keywords(locals()))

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
        super().__init__(rule=adam, **constructor_keywords(locals()))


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
        super().__init__(decoupled_weight_decay=True, **constructor_keywords(locals()))


class RMSprop(FusedOptimizer):
    """``torch.optim.RMSprop``, with the keywords of ``FusedOptimizer`` added."""

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        alpha: Number = 0.99,
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        momentum: Number = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=rmsprop, **constructor_keywords(locals()))


class Adagrad(FusedOptimizer):
    """``torch.optim.Adagrad``, with the keywords of ``FusedOptimizer`` added."""

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        lr_decay: Number = 0,
        weight_decay: Number = 0,
        initial_accumulator_value: Number = 0,
        eps: Number = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=adagrad, **constructor_keywords(locals()))


class Lion(FusedOptimizer):
    """Steps by the sign of a momentum, with decoupled decay. It wants a rate 3 to 10 times below AdamW's."""

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: Number = 0.0,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(rule=lion, **constructor_keywords(locals()))


class Adan(FusedOptimizer):
    """Adaptive Nesterov momentum. Decay is decoupled: it divides the weight by ``1 + lr * weight_decay``."""

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.98, 0.92, 0.99),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(rule=adan, **constructor_keywords(locals()))
