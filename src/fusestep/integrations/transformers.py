"""transformers' ``Trainer`` and ``Adafactor``, fused: ``from fusestep.integrations.transformers import Trainer``."""

from __future__ import annotations

import math
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object  # type: ignore[import-untyped]

import fusestep
from fusestep.errors import DamagedCheckpoint, FusestepWarning, InvalidOption
from fusestep.integrations import _trainer_folders as folders
from fusestep.integrations._adafactor import Adafactor
from fusestep.optim.wrappers import unwrap
from fusestep.validation import invalid

__all__ = ["Adafactor", "Trainer"]

_REPLACEMENTS = {getattr(torch.optim, name): getattr(fusestep, name) for name in ("AdamW", "SGD", "RMSprop", "Adagrad")}
_REPLACEMENTS[transformers.optimization.Adafactor] = Adafactor
#: A subclass that overrides one of these may write other files than transformers does.
_SAVING_METHODS = ("save_model", "_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


class Trainer(transformers.Trainer):
    """A ``transformers.Trainer`` that leaves gradient clipping to a fusestep optimizer.

    ``transformers.Trainer`` also works with a fusestep optimizer, but it makes its own pass over the gradients, even
    with clipping off. This subclass does not. With ``fp16=True``, accelerate's ``GradScaler`` still makes one.

    By default it builds fusestep's version of the optimizer that ``TrainingArguments.optim`` names: ``adamw_torch``,
    ``adamw_torch_fused``, ``sgd``, ``rmsprop``, ``adagrad`` or ``adafactor``. As in transformers, AdamW ignores
    ``optim_args``. For another fusestep optimizer, or for options such as ``state_dtype``, pass ``optimizers`` or
    ``optimizer_cls_and_kwargs``.

    The optimizer clips to ``TrainingArguments.max_grad_norm``, unless it has a limit of its own. At 0, it only measures
    the norm. Training logs have ``grad_norm`` and ``skipped_steps``, the skips of the whole run, across resumes.

    A run that is killed while it saves leaves a half-written ``checkpoint-N`` folder. ``train`` never resumes from such
    a folder, and ``save_total_limit`` deletes it before any whole one.

    Args:
        *args: The positional arguments of ``transformers.Trainer``.
        **kwargs: The keyword arguments of ``transformers.Trainer``.

    Raises:
        InvalidOption: With FSDP1 or DeepSpeed (FSDP2 works), or if transformers is too old. ``train()`` raises it if
            the optimizer is not fusestep's, is inside a ``ZeroRedundancyOptimizer``, or has a ``loss_scale``.

    Examples:
        >>> args = transformers.TrainingArguments("out", max_grad_norm=1.0)  # doctest: +SKIP
        >>> Trainer(model, args, train_dataset=dataset).train()  # doctest: +SKIP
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
        """Choose fusestep's version of the optimizer that transformers would build.

        Args:
            args: The ``TrainingArguments``, whose ``optim`` names the optimizer.
            model: The model, passed on to transformers.

        Returns:
            The optimizer's class, and the keyword arguments for it.

        Raises:
            InvalidOption: If ``args.optim`` is not torch's AdamW, SGD, RMSprop or Adagrad, or Adafactor.
        """
        torch_class, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        if torch_class not in _REPLACEMENTS:
            raise invalid(
                "optim",
                getattr(args.optim, "value", args.optim),
                "this Trainer cannot replace it. Use adamw_torch, sgd, rmsprop, adagrad or adafactor, or pass a "
                "fusestep optimizer in `optimizers` or `optimizer_cls_and_kwargs`",
            )
        return _REPLACEMENTS[torch_class], options

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train as transformers does, but resume only from a whole checkpoint.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or ``True`` for the newest whole one in ``output_dir``. Each
                newer folder in which a file is missing or cut short is passed over, with a warning.
            *args: Passed on to ``transformers.Trainer.train``.
            **kwargs: Passed on to ``transformers.Trainer.train``.

        Returns:
            transformers' ``TrainOutput``.

        Raises:
            DamagedCheckpoint: The folder that was named is half written, or all those in ``output_dir`` are.
        """
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self._newest_whole_checkpoint() or True  # transformers reports that there is none
        elif resume_from_checkpoint and (fault := self._fault_on_any_rank(folder := Path(resume_from_checkpoint))):
            raise DamagedCheckpoint(
                f"cannot resume from {folder}: {fault}. Name another checkpoint, or pass True for the newest whole "
                "one. To use only its weights, load them into the model and train without resuming",
                path=folder,
            )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _newest_whole_checkpoint(self) -> str | None:
        """Return the folder to resume from, the same on every rank, or ``None`` if there are no checkpoints."""
        output = Path(self.args.output_dir or "")
        steps = dict(gather_object(list(folders.steps_by_name(output).items())))
        for name in sorted(steps, key=steps.__getitem__, reverse=True):
            if (fault := self._fault_on_any_rank(output / name)) is None:
                return str(output / name)
            message = f"the checkpoint {output / name} is half written: {fault}. It is passed over"
            warnings.warn(message, FusestepWarning, stacklevel=3)
        if steps:
            raise DamagedCheckpoint(
                f"all {len(steps)} checkpoints in {output} are half written; move them away to start afresh",
                path=output,
            )
        return None

    def _fault(self, folder: Path) -> str | None:
        has_scaler = getattr(self.accelerator, "scaler", None) is not None
        own_files = any(getattr(type(self), name, None) is not getattr(Trainer, name, None) for name in _SAVING_METHODS)
        return folders.fault(folder, self.args, has_scaler, own_files)

    def _fault_on_any_rank(self, folder: Path) -> str | None:
        return next(filter(None, gather_object([self._fault(folder)])), None)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save and (limit := self.args.save_total_limit or 0) > 0:
            self._make_room(Path(self._get_output_dir(trial)), limit)
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _make_room(self, output: Path, limit: int) -> None:
        """Delete half-written folders in place of the whole ones that transformers would delete after this save."""
        now, best = self.state.global_step, self.state.best_model_checkpoint
        steps = {output / name: step for name, step in folders.steps_by_name(output).items() if step != now}
        if (excess := len(steps) + 1 - limit) <= 0:
            return
        broken = [folder for folder in steps if self._fault(folder)]
        if len(broken) == len(steps):  # the run's last weights may be in one, so leave those until the save is done
            broken = [folder for folder in broken if steps[folder] > now]
        for folder in [folder for folder in broken if best is None or folder.name != Path(best).name][:excess]:
            shutil.rmtree(folder, ignore_errors=True)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as transformers does, with ``grad_norm`` and ``skipped_steps`` added to training logs.

        Args:
            logs: The values to log. If it has a ``"loss"``, the two values are added to it in place.
            *args: Passed on to ``transformers.Trainer.log``.
            **kwargs: Passed on to ``transformers.Trainer.log``.
        """
        if "loss" in logs:
            logs.update(self._handover.log_entries(self.state))
        super().log(logs, *args, **kwargs)

    # transformers.Trainer reads all gradients in one of these two methods, even with clipping off.

    def _clip_grad_norm(self, model: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> None:
        return None


class _Handover(transformers.TrainerCallback):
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
        if optimizer.loss_scale is not None:
            raise invalid("loss_scale", float(optimizer.loss_scale), "Trainer scales the loss itself; use fp16=True")
        # A limit that an earlier ``train()`` set is not the user's own, so it follows the arguments again.
        limit_is_from_args = optimizer is self._optimizer and optimizer.max_grad_norm == self._limit_from_args
        if optimizer.max_grad_norm is None or limit_is_from_args:
            optimizer.max_grad_norm = self._limit_from_args = args.max_grad_norm if args.max_grad_norm > 0 else math.inf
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
