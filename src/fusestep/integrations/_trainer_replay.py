"""Replay the micro-steps of a transformers ``Trainer``: the forward and the backward pass of one batch.

The optimizer's step stays outside, where the trainer's callbacks expect it. It does not wait for the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fusestep.errors import FusestepWarning
from fusestep.integrations._trainer_padding import Padding
from fusestep.optim.wrappers import unwrap
from fusestep.train.capture.bytecode import CodeNames, methods_reached
from fusestep.train.capture.cache_key import PythonStateWatcher
from fusestep.train.capture.python_state import Unwatched
from fusestep.train.capture.step import CapturedStep, CaptureStats

TrainingStep = Callable[[nn.Module, Any, Any], Tensor]

#: Enough for all padded lengths up to 32,768, each with and without earlier gradients to add to.
_MAX_GRAPHS = 72
#: The methods of a trainer that a micro-step calls.
_METHODS = frozenset(
    {"training_step", "compute_loss", "_prepare_inputs", "_prepare_input"}
    | {"compute_loss_context_manager", "autocast_smart_context_manager"}
)
#: What transformers' own versions of them read of the trainer, and may change during a run.
_SETTINGS = frozenset({"current_gradient_accumulation_steps", "compute_loss_func", "label_smoother", "epsilon"})
#: The key under which the padding's decisions go into ``trainer_state.json``, so that a resumed run pads alike.
_MEMORY = "fusestep.padding"


class Replay(Unwatched):
    """Takes the micro-steps of one call of ``train``."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._step: _MicroStep | None = None
        self._filters_losses = trainer.args.logging_nan_inf_filter
        self._has_warned = False
        self._last_stats = CaptureStats()
        self.is_running = False

    @property
    def stats(self) -> CaptureStats:
        return self._step.stats if self._step else self._last_stats

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context in which the trainer does not wait for the GPU to test each loss, or to send it a batch."""
        args, loading = self._trainer.args, self._trainer.accelerator.dataloader_config
        before = args.logging_nan_inf_filter, loading.non_blocking
        args.logging_nan_inf_filter, loading.non_blocking = False, args.device.type == "cuda" or loading.non_blocking
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False
            args.logging_nan_inf_filter, loading.non_blocking = before
            self._last_stats, self._step = self.stats, None  # which frees the graphs

    def __call__(self, training_step: TrainingStep, model: nn.Module, inputs: Any, item_count: Any) -> Tensor:
        trainer = self._trainer
        if self._step is None or self._step.model is not model or self._step.state is not trainer.state:
            self._step = _MicroStep(trainer, training_step, model, self._warn_once)
        loss = self._step.take(inputs, item_count)
        if not self._filters_losses:
            return loss
        # As transformers does for its logs, count a loss that is not finite as the recent mean.
        mean = trainer._tr_loss / (1 + trainer.state.global_step - trainer._globalstep_last_logged)
        return torch.where(loss.isfinite(), loss, mean)

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"the trainer's micro-steps are not replayed, because {cause}", FusestepWarning, stacklevel=2)


class _Attributes:
    """Shares a trainer's attributes, but has none of its methods, which between them mention every counter."""


class _MicroStep(CapturedStep[[Any, Any], Tensor]):
    """A captured ``training_step``. After the first case that cannot be replayed, it leaves all to the trainer."""

    def __init__(
        self, trainer: Any, training_step: TrainingStep, model: nn.Module, warn: Callable[[str], None]
    ) -> None:
        self._trainer, self._training_step, self._warn = trainer, training_step, warn
        self.model, self.state = model, trainer.state
        stock = transformers.Trainer
        subclasses = [
            c for c in type(trainer).__mro__ if c is not stock and c.__module__ != f"{__package__}.transformers"
        ]
        self._own_methods, self._names = methods_reached(subclasses, CodeNames(read=_SETTINGS, called=_METHODS))
        self._batch_type: Any = dict
        #: The class attributes that the subclasses' code names, with the values that they last had.
        self._class_values = {
            name: value
            for cls in subclasses
            for name, value in vars(cls).items()
            if name in self._names.read and not hasattr(value, "__get__")
        }
        super().__init__(self._body, model, unwrap(trainer.optimizer).core, False, _MAX_GRAPHS)

        self._cause = self._general_problem()
        if trainer.args.world_size > 1 or trainer.args.n_gpu > 1:
            self._cause = "it trains on several devices, and a replay cannot communicate"
        # Only transformers' own loss is known to leave out what is masked. NEFTune's noise depends on the length.
        has_own_loss = trainer.compute_loss_func or any(m.__name__ in _METHODS for m in self._own_methods)
        is_half = trainer.args.bf16 or trainer.args.fp16 or any(p.itemsize < 4 for p in model.parameters())
        compute_loss = functools.partial(trainer.compute_loss, model, return_outputs=True)
        self._padding = None if has_own_loss or trainer.neftune_noise_alpha else Padding(model, compute_loss, is_half)

    def take(self, inputs: Any, item_count: Any) -> Tensor:
        if self._cause:
            self._warn(self._cause)
            return self._run_unchanged(inputs, item_count)
        # ``training_step`` switches both back after an evaluation, which a replay would not.
        if not self.model.training:
            self.model.train()
        getattr(self._optimizer, "train", lambda: None)()
        self._class_values.update({name: getattr(type(self._trainer), name) for name in self._class_values})
        memory, batch = self.state.stateful_callbacks, inputs
        if isinstance(inputs, Mapping):
            self._batch_type, batch = type(inputs), dict(inputs)
            if self._padding and memory.setdefault(_MEMORY, {}) is not False:
                batch = self._padding(self._trainer._prepare_inputs(batch), memory[_MEMORY])
        loss = self(batch, item_count)
        if self._refused:
            self._cause, memory[_MEMORY] = next(iter(self._refused.values())), False
            self.reset()
        return loss

    def _run_unchanged(self, inputs: Any, item_count: Any) -> Tensor:
        self._eager += 1
        self._count(str(self._cause))
        return self._training_step(self.model, inputs, item_count)

    def _body(self, batch: Any, item_count: Any) -> Tensor:
        inputs = self._batch_type(batch) if isinstance(batch, dict) else batch  # a copy, since trainers pop from it
        return self._training_step(self.model, inputs, item_count)

    def _new_watcher(self) -> PythonStateWatcher:
        attributes = _Attributes()
        attributes.__dict__ = vars(self._trainer)
        roots = {
            "model": self._model,
            "optimizer": self._optimizer,
            "trainer": attributes,
            "methods": self._own_methods,
            "the trainer's class": self._class_values,
        }
        return PythonStateWatcher(self._function, roots, self._names)

    def _remedy(self, has_new_shapes: bool) -> str:
        return "Give the data collator a pad_to_multiple_of" if has_new_shapes else "Leave out capture=True"

    def _report(self, cause: str) -> None:
        self._warn(cause)
