"""The schedule-free optimizer, whose parameters hold one point for training and another for evaluation."""

from __future__ import annotations

import functools
from typing import Any, Unpack

from torch import Tensor

from fusestep.errors import InvalidState
from fusestep.optim.builtin import CommonExtras, Number, constructor_keywords
from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.optim.groups import distinct_parameters
from fusestep.optim.options import GroupSpec, rule_of
from fusestep.optim.state.masters import master
from fusestep.optim.step.plan_cache import StepInputs
from fusestep.optim.weight_swap import Average, changing_weights, lerp, lerp_master, updated_state, zero_lacks
from fusestep.rules.schedule_free import schedule_free_adamw
from fusestep.sharding import shards
from fusestep.validation import invalid, real_number


class ScheduleFreeAdamW(FusedOptimizer):
    """AdamW that needs no learning-rate schedule. A drop-in for schedulefree's ``AdamWScheduleFree``.

    From Defazio and others (2024), "The Road Less Scheduled". It trains at one point and is evaluated at another, the
    mean of its path. Call ``train()`` before the first step, and ``eval()`` before you evaluate or export the model.
    A checkpoint may be taken in either mode, and loading it restores that mode. To evaluate without the rounding of
    ``eval()`` and ``train()``, use ``with opt.averaged():``, which gives the mean unless there is an ``ema_decay``.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0. Use one 1 to 10 times larger than AdamW's peak.
        betas: How near the training point is to the mean, in ``(0, 1)``, and the decay rate of the running average of
            the gradient's square, in ``[0, 1)``.
        eps: Added to the denominator to keep it from zero; at least 0.
        weight_decay: Decoupled weight decay, at least 0, taken at the training point.
        warmup_steps: The number of steps over which the rate rises linearly from 0.
        r: A step's weight in the mean is ``step ** r``, times the next factor.
        weight_lr_power: That factor is the highest rate so far, to this power; at least 0.
        foreach: Ignored, since there is only one implementation.
        **extras: torch's ``maximize``, and the keywords that all optimizers share, such as ``max_grad_norm`` (gradient
            clipping) and ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.ScheduleFreeAdamW(model.named_parameters(), lr=0.01)
        >>> opt.train()
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> opt.eval()
        >>> opt.param_groups[0]["train_mode"]
        False
    """

    def __init__(  # type: ignore[misc]
        self,
        params: Params,
        lr: Number = 0.0025,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        warmup_steps: Number = 0,
        r: Number = 0.0,
        weight_lr_power: Number = 2.0,
        foreach: bool | None = True,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(rule=schedule_free_adamw, **constructor_keywords(locals()))
        if self._is_zero_shard:
            raise zero_lacks("ScheduleFreeAdamW")

    def train(self) -> None:
        """Move the parameters to the point at which gradients are taken. If they are there, nothing changes."""
        self._set_mode(True)

    def eval(self) -> None:
        """Move the parameters to the mean, which is the trained model. If they are there, nothing changes."""
        self._set_mode(False)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group, in the mode that the others are in.

        Args:
            param_group: A dict with ``"params"`` and any options that differ from the constructor's.
        """
        super().add_param_group(param_group)
        param_group["train_mode"] = self.param_groups[0].get("train_mode", False)

    def _set_mode(self, training: bool) -> None:
        groups = self.param_groups
        if all(group.get("train_mode") == training for group in groups):  # trainers call ``train`` on every step
            return
        self._swap.refuse("train() or eval() would change the mode")
        self._require_whole()
        moves = self._moves(training)
        with changing_weights():
            for param, z, weight in moves:
                lerp_master(param, self.state[param], z, weight)
            for group in groups:
                group["train_mode"] = training

    def _moves(self, training: bool) -> list[tuple[Tensor, Tensor, float]]:
        """Return each parameter that is not at this mode's point, with its ``z`` and the share of the way to that."""
        weights = {}
        for index, group in enumerate(self.param_groups):
            self._check_group(group, index)
            if group.get("train_mode") != training and rule_of(group, self._rule, index) is schedule_free_adamw:
                beta1 = float(group["betas"][0])
                weights[index] = 1 - beta1 if training else 1 - 1 / beta1
        return [
            (param, z, weights[index])
            for _, param, index in distinct_parameters(self.param_groups)
            if index in weights and (z := updated_state(param, self.state.get(param, {}), "z")) is not None
        ]

    def _averages(self, specs: list[GroupSpec]) -> dict[Tensor, Average]:
        if any(spec.specialization.averages for spec in specs):
            return super()._averages(specs)
        return {move[0]: functools.partial(self._mean, *move) for move in self._moves(training=False)}

    def _mean(self, param: Tensor, z: Tensor, weight: float) -> Tensor:
        training_point = master(self._swap.training_weight(param), self.state[param])
        return shards.like(param, lerp(shards.local(training_point), shards.local(z), weight))

    def _step_inputs(self) -> StepInputs:
        if not all(group.get("train_mode") for group in self.param_groups):
            raise InvalidState(
                "ScheduleFreeAdamW cannot step in evaluation mode. Call opt.train() before the forward pass: at the "
                "start, after opt.eval(), and after loading a checkpoint"
            )
        return super()._step_inputs()

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        super()._check_group(group, index)
        if rule_of(group, self._rule, index) is schedule_free_adamw and real_number(group["betas"][0]) == 0:
            raise invalid("betas", group["betas"], "the first must be above 0, or the mean cannot be recovered")
