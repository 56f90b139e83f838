"""transformers' ``Trainer`` with a fused step: ``from fusestep.integrations.transformers import Trainer``."""

from __future__ import annotations

import math
from typing import Any

import torch
import transformers

import fusestep
from fusestep.errors import InvalidOption
from fusestep.optim.wrappers import unwrap
from fusestep.validation import invalid

__all__ = ["Trainer"]

_REPLACEMENTS = {getattr(torch.optim, name): getattr(fusestep, name) for name in ("AdamW", "SGD", "RMSprop", "Adagrad")}


class Trainer(transformers.Trainer):
    """Takes the arguments of the stock ``Trainer``, and leaves clipping to a fusestep optimizer.

    The optimizer is fusestep's namesake of ``args.optim``, unless one is passed. It clips to
    ``args.max_grad_norm`` if it has no limit of its own. Logs have ``grad_norm`` and ``skipped_steps``.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(transformers.Trainer, "_clip_grad_norm"):
            raise InvalidOption(
                f"the Trainer of transformers {transformers.__version__} cannot hand over clipping; upgrade it",
                option="transformers",
                value=transformers.__version__,
            )
        is_fsdp1 = self.is_fsdp_enabled and not self.accelerator.is_fsdp2
        for option, enabled in (("fsdp", is_fsdp1), ("deepspeed", self.is_deepspeed_enabled)):
            if enabled:
                raise invalid(option, True, "its shards are plain tensors, so each rank would clip alone. Use FSDP2")
        self._handover = _Handover()
        self.add_callback(self._handover)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        torch_class, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        if torch_class not in _REPLACEMENTS:
            raise invalid(
                "optim",
                getattr(args.optim, "value", args.optim),
                "fusestep has no such optimizer. Use adamw_torch, sgd, rmsprop or adagrad, or pass a fusestep "
                "optimizer in `optimizers` or `optimizer_cls_and_kwargs`",
            )
        return _REPLACEMENTS[torch_class], options

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._handover.log_entries(self.state))
        super().log(logs, *args, **kwargs)

    # The stock Trainer makes a pass over the gradients in one of these two, whatever the limit.

    def _clip_grad_norm(self, model: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> None:
        return None


class _Handover(transformers.TrainerCallback):
    """Gives the optimizer its limit once it is built and restored, and reads what it found."""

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
        if optimizer.loss_scale is not None:
            raise invalid("loss_scale", float(optimizer.loss_scale), "Trainer scales the loss itself; use fp16=True")
        limit_is_from_args = optimizer is self._optimizer and optimizer.max_grad_norm == self._limit_from_args
        if optimizer.max_grad_norm is None or limit_is_from_args:
            optimizer.max_grad_norm = self._limit_from_args = args.max_grad_norm if args.max_grad_norm > 0 else math.inf
        self._optimizer = optimizer
        # The two counts began together only if both were restored.
        count = optimizer.step_count
        self._step_offset = 0 if 0 < count <= state.global_step else state.global_step - count

    def log_entries(self, state: Any) -> dict[str, float]:
        if self._optimizer is None or (norm := self._optimizer.grad_norm) is None:
            return {}
        skipped = state.global_step - self._step_offset - self._optimizer.step_count
        return {"grad_norm": norm.item(), "skipped_steps": skipped}
