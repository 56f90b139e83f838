"""The optimizers that keep a matrix's second moment as one value for each row and column: Adafactor and CAME."""

from __future__ import annotations

from typing import Unpack

from fusestep.optim.builtin import CommonExtras, Extras, Number, constructor_keywords
from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.rules import adafactor, came


class Adafactor(FusedOptimizer):
    """Adafactor: adaptive steps with almost no state. A drop-in for ``torch.optim.Adafactor``.

    From Shazeer and Stern (2018), "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost". A parameter with two
    or more axes keeps one second moment for each row and each column of its last two. For the different optimizer of
    this name in transformers, use ``fusestep.integrations.transformers.Adafactor``.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The largest size of a step, relative to the weight's root mean square; at least 0. From step ``1 / lr**2``
            on, the limit is ``1 / sqrt(step)``.
        beta2_decay: At most 0. A new square enters its average with the weight ``step**beta2_decay``.
        eps: The least root of a second moment, and the least root mean square that a weight is taken to have; both at
            least 0. ``None`` means the machine epsilon of the arithmetic, which is float32's for 16-bit parameters too.
        d: Each update is scaled down to at most this root mean square; at least 1.
        weight_decay: Decoupled weight decay, at least 0: ``w *= 1 - lr * weight_decay``.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.Adafactor(model.named_parameters())
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['col_var', 'row_var', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        beta2_decay: Number = -0.8,
        eps: tuple[Number | None, Number] = (None, 1e-3),
        d: Number = 1.0,
        weight_decay: Number = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=adafactor, **constructor_keywords(locals()))


class CAME(FusedOptimizer):
    """CAME: Adafactor with momentum, slowed where updates stray from it. A drop-in for came-pytorch's.

    From Luo and others (2023), "CAME: Confidence-guided Adaptive Memory Efficient Optimization".

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0. It must be given.
        eps: Added to the squared gradient, and to the squared distance of the update from the momentum; at least 0.
        clip_threshold: Each update is scaled down to at most this root mean square; above 0.
        betas: The decay rates of the momentum and of the averages of those two squares, each in ``[0, 1]``.
        weight_decay: Decoupled weight decay, at least 0: ``w *= 1 - lr * weight_decay``.
        **extras: torch's ``maximize``, and the keywords that all optimizers share, such as ``max_grad_norm`` (gradient
            clipping) and ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.CAME(model.named_parameters(), lr=2e-4)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg', 'exp_avg_res_col', 'exp_avg_res_row', 'exp_avg_sq_col', 'exp_avg_sq_row', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number | None = None,
        eps: tuple[Number, Number] = (1e-30, 1e-16),
        clip_threshold: Number = 1.0,
        betas: tuple[Number, Number, Number] = (0.9, 0.999, 0.9999),
        weight_decay: Number = 0.0,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(rule=came, **constructor_keywords(locals()))
