"""The optimizers that scale each tensor's step by a norm of that tensor: LAMB, LARS and StableAdamW."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor

from fusestep.optim.builtin import Extras, ExtrasButClipping, Number, check_nesterov, constructor_keywords
from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.rules import lamb, lars, stable_adamw
from fusestep.validation import invalid


class LAMB(FusedOptimizer):
    """LAMB: Adam, with each tensor's step scaled to the norm of that tensor. A drop-in for timm's ``Lamb``.

    From You and others (2020), "Large Batch Optimization for Deep Learning". The *trust ratio* is the weight's norm
    over the update's. Unlike timm's, this does not clip unless you pass ``max_grad_norm``, and counts steps for each
    parameter rather than for its group.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        bias_correction: Whether to correct the running averages for starting at zero.
        betas: The decay rates of the running averages of the gradient and of its square, each in ``[0, 1)``.
        eps: Added to the denominator to keep it from zero; at least 0.
        weight_decay: At least 0. ``weight_decay * w`` is added to the update. At 0, the trust ratio is not applied.
        grad_averaging: Whether the gradient enters its average multiplied by ``1 - beta1``, rather than whole.
        max_grad_norm: Clip the gradients to this L2 norm, as ``FusedOptimizer`` explains. timm's default is 1.
        trust_clip: Whether to limit the trust ratio to 1.
        always_adapt: Whether to apply the trust ratio without weight decay too.
        caution: Whether to move only the elements whose update has the gradient's sign, like ``cautious`` in ``Adam``.
        decoupled_decay: Whether ``weight_decay`` shrinks the weight directly instead, as in ``AdamW``.
        corrected_weight_decay: Whether that decay is also scaled by the current ``lr`` over the one given here.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        **extras: The other keywords that all optimizers share, such as ``state_dtype`` (precision of the state).
            ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.LAMB(model.named_parameters(), max_grad_norm=1.0)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg', 'exp_avg_sq', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-6,
        weight_decay: Number = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = None,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **extras: Unpack[ExtrasButClipping],
    ) -> None:
        keywords = constructor_keywords(locals())
        super().__init__(rule=lamb, max_lr_snapshot=_snapshot(lr) if corrected_weight_decay else None, **keywords)

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        super()._check_group(group, index)
        if group["corrected_weight_decay"] and group["max_lr_snapshot"] is None:
            raise invalid(
                "corrected_weight_decay", True, "give it to the constructor, or set the group's max_lr_snapshot"
            )


class LARS(FusedOptimizer):
    """LARS: SGD, with each tensor's gradient scaled to the norm of that tensor. A drop-in for timm's ``Lars``.

    From You, Gitman and Ginsburg (2017), "Large Batch Training of Convolutional Networks". The *trust ratio* is
    ``trust_coeff * |w| / (|grad| + weight_decay * |w| + eps)``.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        momentum: The factor by which the momentum buffer decays on each step, at least 0. At 0 no buffer is kept.
        dampening: The gradient enters the momentum buffer multiplied by ``1 - dampening``, except on the first step.
        weight_decay: An L2 penalty, at least 0. At 0, the trust ratio is not applied.
        nesterov: Whether to use Nesterov momentum, which needs ``momentum > 0`` and ``dampening == 0``.
        trust_coeff: The factor in the trust ratio, at least 0.
        eps: Keeps the trust ratio's denominator from zero; at least 0.
        trust_clip: Whether to use ``min(trust / lr, 1)`` instead, which is known as LARC.
        always_adapt: Whether to apply the trust ratio without weight decay too.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.LARS(model.named_parameters(), momentum=0.9, weight_decay=1e-4)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['momentum_buffer', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1.0,
        momentum: Number = 0,
        dampening: Number = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        trust_coeff: Number = 0.001,
        eps: Number = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=lars, **constructor_keywords(locals()))

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        super()._check_group(group, index)
        check_nesterov(group)


class StableAdamW(FusedOptimizer):
    """StableAdamW: AdamW that slows a tensor whose gradient has outgrown its second moment. A drop-in for optimi's.

    From Wortsman and others (2023), "Stable and Low-Precision Training for Large-Scale Vision-Language Models". Each
    tensor's learning rate is divided by the root mean square of ``grad / sqrt(exp_avg_sq)``, where that is above 1.
    Unlike optimi's, it counts steps for each parameter rather than for its group.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        betas: The decay rates of the running averages of the gradient and of its square, each in ``[0, 1)``. A group
            may also give them as ``beta1`` and ``beta2``, as in optimi; they are then kept in ``betas``.
        weight_decay: Decoupled weight decay, at least 0: ``w *= 1 - lr * weight_decay``.
        eps: Added to the denominator to keep it from zero; at least 0.
        decouple_lr: Whether the decay is scaled by ``lr / max_lr`` rather than by ``lr``.
        max_lr: The peak learning rate for ``decouple_lr``, above 0. ``None`` means ``lr``.
        kahan_sum: Ignored. 16-bit weights keep their small updates through ``master_weights``.
        foreach: Ignored, since there is only one implementation.
        triton: Ignored, likewise.
        gradient_release: Must be ``False``, since the step runs after the backward pass.
        maximize: Whether to maximize the objective instead of minimizing it.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.StableAdamW(model.named_parameters(), lr=1e-3)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg', 'exp_avg_sq', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: Number = 0.01,
        eps: Number = 1e-6,
        decouple_lr: bool = False,
        max_lr: Number | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        *,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        if gradient_release:
            raise invalid("gradient_release", gradient_release, "the step runs after the backward pass; use False")
        max_lr = _snapshot(lr) if decouple_lr and max_lr is None else max_lr
        super().__init__(rule=stable_adamw, **constructor_keywords(locals(), "kahan_sum", "triton", "gradient_release"))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group, as ``FusedOptimizer`` does. optimi's ``beta1`` and ``beta2`` become its ``betas``.

        Args:
            param_group: A dict with ``"params"`` and any options that differ from the constructor's.
        """
        if isinstance(param_group, dict) and param_group.keys() & {"beta1", "beta2"} and "rule" not in param_group:
            beta1, beta2 = param_group.get("betas", self.defaults["betas"])
            param_group["betas"] = param_group.pop("beta1", beta1), param_group.pop("beta2", beta2)
        super().add_param_group(param_group)

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        super()._check_group(group, index)
        if group["decouple_lr"] and group["max_lr"] is None:
            raise invalid("decouple_lr", True, "give it to the constructor, or set the group's max_lr")


def _snapshot(lr: Any) -> Any:
    """Return a learning rate that keeps its value when a scheduler changes a tensor in place."""
    return lr.detach().clone() if isinstance(lr, Tensor) else lr
