"""The Prodigy optimizer, which needs no tuned learning rate."""

from __future__ import annotations

import math
from typing import Unpack

from fusestep.optim.builtin import CommonExtras, Number, constructor_keywords
from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.rules.prodigy import check_slice_p, prodigy


class Prodigy(FusedOptimizer):
    """Prodigy: Adam that estimates its own step size, ``d``. Leave ``lr`` at 1. A drop-in for prodigyopt's.

    From Mishchenko and Defazio (2024), "Prodigy: An Expeditiously Adaptive Parameter-Free Learner". All groups share
    one ``d``. Read it from ``group["d"]``, which after the first step is a tensor that each step changes in place, so
    log ``float(group["d"])``. Unlike in prodigyopt, groups may have different learning rates, and one at 0 is not
    decayed.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: A factor on ``d``, at least 0, for a schedule to change.
        betas: The decay rates of the running averages of the gradient and of its square, each in ``[0, 1)``. If the
            first is 0, no momentum is kept.
        beta3: The decay rate of the sums from which ``d`` is estimated. ``None`` means the root of ``betas[1]``.
        eps: Added to the denominator, times ``d``; above 0.
        weight_decay: Weight decay, at least 0.
        decouple: Whether that decay shrinks the weight directly, as in ``AdamW``, or is an L2 penalty.
        use_bias_correction: Whether to apply Adam's bias correction.
        safeguard_warmup: Whether to leave ``lr`` out of the estimate's denominator, which steadies a warm-up.
        d0: The first value of ``d``, above 0.
        d_coef: A factor on the estimate, above 0. Tune this rather than ``lr``.
        growth_rate: The most by which ``d`` may be multiplied in one step.
        fsdp_in_use: Ignored. The sums span FSDP2's shards by themselves; for FSDP1, pass ``process_group``.
        slice_p: Must be 1: every element enters the estimate. To save memory, set ``state_dtype``.
        **extras: torch's ``maximize``, and the keywords that all optimizers share, such as ``max_grad_norm`` (gradient
            clipping) and ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.Prodigy(model.named_parameters(), weight_decay=0.01)
        >>> for _ in range(5):
        ...     opt.zero_grad()
        ...     model(torch.ones(4)).sum().backward()
        ...     opt.step()
        >>> float(opt.param_groups[0]["d"]) > 1e-6
        True
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1.0,
        betas: tuple[Number, Number] = (0.9, 0.999),
        beta3: Number | None = None,
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: Number = 1e-6,
        d_coef: Number = 1.0,
        growth_rate: Number = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **extras: Unpack[CommonExtras],
    ) -> None:
        check_slice_p(slice_p)
        super().__init__(rule=prodigy, **constructor_keywords(locals(), "fsdp_in_use", "slice_p"))
