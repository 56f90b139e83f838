"""Hand a transformers ``Trainer``'s gradient clipping over to the optimizer."""

from __future__ import annotations

import math
from typing import Any

import transformers

import fusestep
from fusestep.optim.wrappers import unwrap
from fusestep.validation import invalid


def check_guard(optimizer: fusestep.FusedOptimizer, args: Any) -> None:
    """Raise if the optimizer cannot clip and scale as these ``TrainingArguments`` ask."""
    if optimizer.loss_scale is not None:
        raise invalid("loss_scale", float(optimizer.loss_scale), "Trainer scales the loss itself; use fp16=True")
    if optimizer._memory.in_backward and optimizer.max_grad_norm is None and limit_for(optimizer, args) < math.inf:
        raise invalid(
            "in_backward",
            True,
            f"the trainer clips to max_grad_norm={args.max_grad_norm:g}, which needs all gradients before the first "
            f"update. Add max_tensor_norm={args.max_grad_norm:g} to clip each tensor instead, or max_grad_norm=0 not "
            'to clip. offload="all" keeps the gradients off the GPU too, and clips as usual',
        )


def limit_for(optimizer: fusestep.FusedOptimizer, args: Any) -> float:
    """Return the trainer's limit. Under ``in_backward``, a limit for each tensor takes its place."""
    is_replaced = optimizer._memory.in_backward and optimizer.max_tensor_norm is not None
    return args.max_grad_norm if args.max_grad_norm > 0 and not is_replaced else math.inf


class Handover(transformers.TrainerCallback):
    """Hands clipping over to the optimizer once that is built and restored, and reads its norm and skips for logs."""

    def __init__(self) -> None:
        self._optimizer: fusestep.FusedOptimizer | None = None
        self._limit_from_args: float | None = None
        self._step_offset = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer, zero = unwrap(kwargs["optimizer"])
        if zero is not None or not isinstance(optimizer, fusestep.FusedOptimizer):
            raise invalid(
                "optimizers",
                type(zero or optimizer),
                "this Trainer leaves clipping to a fusestep optimizer; use transformers.Trainer for others",
            )
        check_guard(optimizer, args)
        # A limit that an earlier ``train()`` set is not the user's own, so it follows the arguments again.
        limit_is_from_args = optimizer is self._optimizer and optimizer.max_grad_norm == self._limit_from_args
        if optimizer.max_grad_norm is None or limit_is_from_args:
            optimizer.max_grad_norm = self._limit_from_args = limit_for(optimizer, args)
        self._optimizer = optimizer
        # The Trainer's and the optimizer's step counts share a start only if both came from one checkpoint.
        # Otherwise their difference is an offset, and not a number of skips.
        count = optimizer.step_count
        self._step_offset = 0 if 0 < count <= state.global_step else state.global_step - count

    def log_entries(self, state: Any) -> dict[str, float]:
        """Return the last gradient norm, and the skips: steps that the Trainer counted and the optimizer did not."""
        if self._optimizer is None or (norm := self._optimizer.grad_norm) is None:
            return {}
        skipped = state.global_step - self._step_offset - self._optimizer.step_count
        return {"grad_norm": norm.item(), "skipped_steps": skipped}
