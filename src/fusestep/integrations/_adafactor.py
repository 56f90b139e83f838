"""The Adafactor of transformers. Users import it from ``fusestep.integrations.transformers``."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Unpack

from fusestep.optim.builtin import CommonExtras, Number, constructor_keywords
from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.rules import transformers_adafactor
from fusestep.validation import invalid


class Adafactor(FusedOptimizer):
    """Adafactor with optional momentum and a learning rate of its own. A drop-in for ``transformers.Adafactor``.

    From Shazeer and Stern (2018), "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost". transformers'
    ``Trainer`` builds it with ``scale_parameter=False, relative_step=False``, and so does fusestep's.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0. It must be ``None`` with ``relative_step``, and given without.
        eps: Added to the squared gradient, and the least root mean square that a weight is taken to have; at least 0.
        clip_threshold: Each update is scaled down to at most this root mean square; above 0.
        decay_rate: At most 0. A new square enters its average with the weight ``step**decay_rate``.
        beta1: The decay rate of the momentum, in ``[0, 1)``. With ``None`` or 0, none is kept.
        weight_decay: Decoupled weight decay, at least 0, which is scaled like the step.
        scale_parameter: Whether to multiply the learning rate by each weight's root mean square.
        relative_step: Whether the learning rate is ``min(0.01, 1 / sqrt(step))``.
        warmup_init: Whether ``1e-6 * step`` replaces the 0.01 in that. It needs ``relative_step``.
        **extras: torch's ``maximize``, and the keywords that all optimizers share, such as ``max_grad_norm`` (gradient
            clipping) and ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = Adafactor(model.named_parameters(), lr=1e-3, scale_parameter=False, relative_step=False)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg_sq_col', 'exp_avg_sq_row', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number | None = None,
        eps: tuple[Number, Number] = (1e-30, 1e-3),
        clip_threshold: Number = 1.0,
        decay_rate: Number = -0.8,
        beta1: Number | None = None,
        weight_decay: Number = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **extras: Unpack[CommonExtras],
    ) -> None:
        if lr is not None and relative_step:
            raise invalid("lr", lr, "relative_step=True sets the rate itself; pass relative_step=False, or no lr")
        super().__init__(rule=transformers_adafactor, **constructor_keywords(locals()))

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        super()._check_group(group, index)
        if group["lr"] is None and not group["relative_step"]:
            raise invalid("lr", None, "relative_step=False needs a learning rate")
        if group["warmup_init"] and not group["relative_step"]:
            raise invalid("warmup_init", True, "it needs relative_step=True")

    @staticmethod
    def _get_lr(group: Mapping[str, Any], state: Mapping[str, Any]) -> float:
        """Return a parameter's last learning rate. transformers' ``AdafactorSchedule`` calls this, for its logs."""
        step = max(int(state.get("step", 0)), 1)
        cap = 1e-6 * step if group["warmup_init"] else 1e-2
        rate = min(cap, 1 / math.sqrt(step)) if group["relative_step"] else float(group["lr"])
        return rate * max(float(group["eps"][1]), float(state.get("RMS", 0))) if group["scale_parameter"] else rate
