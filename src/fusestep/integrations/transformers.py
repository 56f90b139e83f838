"""fusestep in transformers' ``Trainer`` and its subclasses: ``from fusestep.integrations.transformers import fuse``."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import transformers
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from torch import Tensor

from fusestep import CaptureStats, FusedOptimizer, ScheduleFreeAdamW
from fusestep.errors import DamagedCheckpoint, FusestepWarning, InvalidOption
from fusestep.integrations import _trainer_folders as folders
from fusestep.integrations import _trainer_groups as groups
from fusestep.integrations._adafactor import Adafactor
from fusestep.integrations._trainer_clipping import Handover
from fusestep.integrations._trainer_optimizer import Request, is_our_class
from fusestep.integrations._trainer_replay import Replay
from fusestep.optim.wrappers import unwrap
from fusestep.validation import invalid

__all__ = ["Adafactor", "Trainer", "fuse"]

_T = TypeVar("_T")
#: A subclass that overrides one of these may write other files than transformers does.
_SAVING_METHODS = ("save_model", "_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def fuse(
    trainer: _T, optimizer: type[FusedOptimizer] | str | None = None, *, capture: bool = False, **options: Any
) -> _T:
    """Give a trainer one of fusestep's optimizers, and all else that ``Trainer`` adds to transformers' class.

    The trainer's own parameter groups, learning rate, betas, eps, weight decay and clipping limit hold, unless
    ``optim_args`` or ``options`` name them. Its own methods stay in use. A second call adds to the options.

    Args:
        trainer: A ``transformers.Trainer`` or a subclass of it, such as TRL's, before ``train()``.
        optimizer: One of fusestep's classes, its name, or a value of ``TrainingArguments.optim``. By default the
            trainer gets fusestep's version of what it would have built. ``Muon`` is split as in ``Muon.for_model``.
        capture: Whether to replay the forward and backward passes, as ``fusestep.capture`` does. Batches of varying
            length are padded to a few lengths, if that leaves the loss as it is. A trainer whose passes cannot be
            replayed runs as before, with one warning.
        **options: The optimizer's keywords, such as ``state_dtype``, ``offload``, ``ema_decay`` or ``lr``.

    Returns:
        ``trainer``, which is changed in place.

    Raises:
        InvalidOption: An option or a name is not valid, or the trainer uses FSDP1 or DeepSpeed. Nothing has changed.

    Examples:
        >>> trainer = trl.SFTTrainer(model, args, train_dataset=dataset)  # doctest: +SKIP
        >>> fuse(trainer, state_dtype="int8").train()  # doctest: +SKIP
    """
    subject: Any = trainer
    if not isinstance(subject, transformers.Trainer):
        raise invalid("trainer", type(trainer), "pass an instance of transformers' Trainer, or of a subclass")
    if not (isinstance(optimizer, str | None) or is_our_class(optimizer)):
        raise invalid("optimizer", optimizer, 'pass a class such as fusestep.AdamW, or a name such as "adamw_8bit"')
    if capture not in (True, False, None):
        raise invalid("capture", capture, "use True or False")
    _refuse_unsupported(subject)
    request = (getattr(subject, "_request", None) or Request()).updated(optimizer, options)
    core = unwrap(subject.optimizer).core
    if core is None:
        groups.try_out(request, subject)
    elif core is subject.optimizer and not isinstance(core, FusedOptimizer):
        groups.replace_optimizer(request, subject)
    elif optimizer or options or not isinstance(core, FusedOptimizer):
        cause = "the trainer has its optimizer already. Give the options to that, or call fuse before the first train()"
        raise invalid("trainer", type(core), cause)

    if not isinstance(subject, Trainer):
        original = type(subject)
        subject.__class__ = type(original.__name__, (Trainer, original), {"__module__": original.__module__})
        subject._hand_over_clipping()
    subject._request, subject._captures = request, bool(capture)
    return trainer


def _refuse_unsupported(trainer: Any) -> None:
    if not hasattr(transformers.Trainer, "_clip_grad_norm"):
        raise InvalidOption(
            f"the Trainer of transformers {transformers.__version__} cannot hand over clipping; upgrade it",
            option="transformers",
            value=transformers.__version__,
        )
    is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    for option, enabled in (("fsdp", is_fsdp1), ("deepspeed", trainer.is_deepspeed_enabled)):
        if enabled:
            raise invalid(option, True, "its shards are plain tensors, so each rank would clip alone. Use FSDP2")


class _OnClassOrInstance:
    """A static method on the class. On an instance it is ``_optimizer_class_and_options``, which can call ``super``."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__func__ = function

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self.__func__ if instance is None else instance._optimizer_class_and_options


class Trainer(transformers.Trainer):
    """A ``transformers.Trainer`` that builds a fusestep optimizer, and leaves gradient clipping to it.

    ``fuse`` turns any trainer into one of these. ``transformers.Trainer`` also works with a fusestep optimizer, but it
    makes its own pass over the gradients, even with clipping off. With ``fp16=True``, accelerate's ``GradScaler`` still
    makes one here.

    It builds fusestep's version of the optimizer that ``TrainingArguments.optim`` names, with the options in
    ``optim_args``, unless it is given ``optimizers`` or ``optimizer_cls_and_kwargs``. The optimizer clips to
    ``TrainingArguments.max_grad_norm``, unless it has a limit of its own. At 0, it only measures the norm. Training
    logs have ``grad_norm`` and ``skipped_steps``, the skips of the whole run, across resumes.

    With ``ema_decay`` or a schedule-free optimizer, ``evaluate``, ``predict`` and ``save_model`` use the averaged
    weights.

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

    args: Any
    optimizer: Any
    optimizer_cls_and_kwargs: Any
    #: What ``fuse`` was asked for, if it was called.
    _request: Request | None = None
    _captures = False
    _replay: Replay | None = None
    _operations_per_token: int | None = None
    #: Whether the model was loaded from an export, so that the optimizer's averages no longer belong to it.
    _has_final_weights = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _refuse_unsupported(self)
        self._hand_over_clipping()

    def _hand_over_clipping(self) -> None:
        self._handover = Handover()
        self.add_callback(self._handover)

    # The optimizer

    @_OnClassOrInstance
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        """Choose fusestep's version of the optimizer that transformers would build. This is a static method.

        Args:
            args: The ``TrainingArguments``, whose ``optim`` names the optimizer.
            model: The model, passed on to the other base classes.

        Returns:
            The optimizer's class, and the keyword arguments for it.

        Raises:
            InvalidOption: If fusestep lacks the rule that ``args.optim`` names.
        """
        return Request().choose(args)

    def _optimizer_class_and_options(self, args: Any, model: Any = None) -> tuple[Any, Any]:
        """Ask the next base class as if for torch's AdamW, which needs no other package, and keep its groups."""
        plain = copy.copy(args)
        plain.optim, plain.optim_args = "adamw_torch", None
        found, options = super().get_optimizer_cls_and_kwargs(plain, model)
        if found is not torch.optim.AdamW:
            return found, options
        cls, ours = (self._request or Request()).choose(args, None, options)
        if groups.splits_groups((cls, ours)):  # ``create_optimizer`` splits the finished groups
            return found, options
        return cls, {key: options[key] for key in groups.GROUP_KEYS if key in options} | ours

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Build the optimizer on the groups that the other base classes choose, unless there is one already.

        Args:
            *args: Passed on to ``transformers.Trainer.create_optimizer``.
            **kwargs: Passed on to ``transformers.Trainer.create_optimizer``.

        Returns:
            The optimizer.
        """
        if self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        before = self.args, self.optimizer_cls_and_kwargs, self._request
        request = (self._request or Request()).for_trainer(self)
        try:
            if request.optimizer:
                self._request, self.optimizer_cls_and_kwargs = request, None
            self.args = request.applied_to(self.args)
            super().create_optimizer(*args, **kwargs)
            # A subclass may build torch's optimizer without asking ``get_optimizer_cls_and_kwargs``.
            if self._request and not isinstance(unwrap(self.optimizer).core, FusedOptimizer):
                groups.replace_optimizer(request, self)
        finally:
            self.args, self.optimizer_cls_and_kwargs, self._request = before
        return self.optimizer

    # Training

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
        self._has_final_weights, self._operations_per_token = False, None
        self._replay = Replay(self) if self._captures else None
        with self._replay.running() if self._replay else contextlib.nullcontext():
            if args:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            # A subclass's method may take fewer arguments than transformers' does.
            resuming = {} if resume_from_checkpoint is None else {"resume_from_checkpoint": resume_from_checkpoint}
            return super().train(**resuming, **kwargs)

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
        others = [vars(cls) for cls in type(self).__mro__ if cls not in (Trainer, transformers.Trainer)]
        own_files = any(name in methods for methods in others for name in _SAVING_METHODS)
        return folders.fault(folder, self.args, has_scaler, own_files)

    def _fault_on_any_rank(self, folder: Path) -> str | None:
        return next(filter(None, gather_object([self._fault(folder)])), None)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save and (limit := self.args.save_total_limit or 0) > 0:
            folders.make_room(Path(self._get_output_dir(trial)), self.state, limit, self._fault)
        self._leave_training_point()
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Take one batch's forward and backward pass, by a replay under ``fuse(trainer, capture=True)``.

        Args:
            model: The model.
            inputs: The batch.
            num_items_in_batch: The number of labels in all batches of this step.

        Returns:
            The batch's share of the step's loss.
        """
        eager: Callable[..., Tensor] = super().training_step
        step = functools.partial(self._replay, eager) if self._replay and self._replay.is_running else eager
        return step(model, inputs, num_items_in_batch)

    def floating_point_ops(self, inputs: Any) -> int:
        """Estimate a batch's operations as transformers does, but count the model's parameters once in a run.

        Args:
            inputs: The batch.

        Returns:
            The estimate.
        """
        estimate, name = super().floating_point_ops, getattr(self.model, "main_input_name", "input_ids")
        if estimate.__func__ is not transformers.Trainer.floating_point_ops or name not in inputs:
            return cast(int, estimate(inputs))
        if self._operations_per_token is None:
            self._operations_per_token = estimate({name: torch.empty(1)})
        return cast(int, self._operations_per_token and self._operations_per_token * inputs[name].numel())

    @property
    def capture_stats(self) -> CaptureStats | None:
        """How the micro-steps of the last ``train()`` were run, or ``None`` without ``capture=True``."""
        return self._replay.stats if self._replay else None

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

    # Averaged weights

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate as transformers does, on the averaged weights if the optimizer keeps any."""
        self._leave_training_point()
        with self._averaged():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Predict as transformers does, with the averaged weights if the optimizer keeps any."""
        self._leave_training_point()
        with self._averaged():
            return super().predict(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Export the model, with the averaged weights if the optimizer keeps any.

        A checkpoint that can be resumed has the training weights, and those of ``ema_decay`` in the optimizer's file.

        Args:
            output_dir: The folder, by default that of the arguments.
            _internal_call: Whether transformers itself is saving.
        """
        is_checkpoint = _internal_call and self.is_in_train and not self.args.save_only_model
        with contextlib.nullcontext() if is_checkpoint else self._averaged():
            super().save_model(output_dir, **({"_internal_call": True} if _internal_call else {}))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._leave_training_point()
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._has_final_weights = self.args.save_only_model
        if self._keeps_average() and not self._has_final_weights:  # the best step's averages are in its state
            self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)

    def _leave_training_point(self) -> None:
        """Move a schedule-free optimizer's weights to its mean. The next micro-step moves them back."""
        if isinstance(optimizer := unwrap(self.optimizer).core, ScheduleFreeAdamW):
            optimizer.eval()

    def _keeps_average(self) -> bool:
        optimizer = unwrap(self.optimizer).core
        return isinstance(optimizer, FusedOptimizer) and any(
            s.specialization.averages for s in optimizer._read_groups()
        )

    def _averaged(self) -> AbstractContextManager[None]:
        optimizer = unwrap(self.optimizer).core
        has_other_weights = isinstance(optimizer, ScheduleFreeAdamW) or self._keeps_average()
        return optimizer.averaged() if has_other_weights and not self._has_final_weights else contextlib.nullcontext()
