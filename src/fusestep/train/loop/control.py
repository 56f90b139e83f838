"""The callbacks that validate, stop and save a run."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from fusestep.checkpoint.manager import CheckpointManager
from fusestep.errors import FusestepWarning
from fusestep.optim.schedule_free import ScheduleFreeAdamW
from fusestep.optim.wrappers import unwrap
from fusestep.train.loop.loop import Callback, Every, Loop
from fusestep.validation import invalid, real_number


class Validation(Callback):
    """Run a validation function in eval mode and without gradients, and report its result.

    If the loop's optimizer is schedule-free, the call is made inside its ``averaged()``, and so scores the mean.

    Args:
        function: Called with no arguments. It returns a dict of metrics, or one number or one-element tensor, which is
            reported as ``val_loss``.
        model: The module to put in eval mode during the call. Each submodule gets its own mode back afterwards. With
            ``None``, no mode is changed.
        every: How often to validate: a number of steps, at least 1, or ``"epoch"``. The end of the run is validated
            too, but no step is validated twice.

    Examples:
        >>> loop = Loop([1, 2, 3], callbacks=[Validation(lambda: {"accuracy": 0.75})])
        >>> for batch in loop:
        ...     pass
        >>> loop.metrics["accuracy"]
        0.75
    """

    def __init__(self, function: Callable[[], Any], model: nn.Module | None = None, *, every: Every = "epoch") -> None:
        if not callable(function) or isinstance(function, nn.Module):
            raise invalid("function", type(function), "pass a function with no arguments, then the model")
        if not isinstance(model, nn.Module | None):
            raise invalid("model", model, "pass an nn.Module, or None")
        self._function, self._model, self._every = (
            function,
            nn.Module() if model is None else model,
            _check_every(every),
        )
        self._last_step: int | None = None

    def on_boundary(self, loop: Loop) -> None:
        """Validate, if that is due.

        Args:
            loop: The loop that gets the result.
        """
        if not loop.due(self._every) or self._last_step == loop.step:
            return
        modes = [(module, module.training) for module in self._model.modules()]
        core = unwrap(loop._optimizer).core
        at_mean = core.averaged() if isinstance(core, ScheduleFreeAdamW) else contextlib.nullcontext()
        self._model.eval()
        try:
            with at_mean, torch.no_grad():
                result = self._function()
        finally:
            for module, training in modes:  # parents first, so that a child that was left in eval mode stays so
                if module.training != training:
                    module.train(training)
        self._last_step = loop.step
        loop.report(**(result if isinstance(result, Mapping) else {"val_loss": result}))

    def state_dict(self) -> dict[str, Any]:
        """Return the last step that was validated, so that a resumed run does not validate it again."""
        return {"last": self._last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the last step that was validated.

        Args:
            state: A result of ``state_dict``.
        """
        self._last_step = state["last"]


class EarlyStopping(Callback):
    """Stop the loop when a metric no longer improves.

    Args:
        metric: The name of the reported value to watch. Reports that lack it are not counted.
        patience: Stop after this many reports in a row without an improvement, at least 1.
        min_delta: A value is an improvement only if it beats the best by more than this. Finite, and at least 0.
        mode: ``"min"`` if lower values are better, or ``"max"`` if higher ones are.

    Examples:
        >>> losses = iter([3.0, 2.0, 2.5, 2.1, 1.0])
        >>> callbacks = [Validation(lambda: next(losses), every=1), EarlyStopping(patience=2)]
        >>> list(Loop(None, steps=5, callbacks=callbacks))
        [0, 1, 2, 3]
    """

    def __init__(
        self,
        metric: str = "val_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        if type(patience) is not int or patience < 1:
            raise invalid("patience", patience, "use a whole number, at least 1")
        if (delta := real_number(min_delta)) is None or not 0 <= delta < math.inf:
            raise invalid("min_delta", min_delta, "use a finite number, at least 0")
        if mode not in ("min", "max"):
            raise invalid("mode", mode, 'use "min" or "max"')
        self._metric, self._patience, self._min_delta = metric, patience, float(min_delta)
        self._sign = 1 if mode == "min" else -1
        self._best, self._bad_reports = math.inf, 0

    def on_start(self, loop: Loop) -> None:
        """Stop the loop if patience has run out, so that a run that stopped early stays stopped when resumed.

        Args:
            loop: The loop to stop.
        """
        if self._bad_reports >= self._patience:
            loop.stop()

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        """Compare the metric with the best so far, and stop the loop if patience has run out.

        Args:
            loop: The loop to stop.
            metrics: The values of this report.
        """
        if self._metric in metrics:
            value = self._sign * metrics[self._metric]
            if value < self._best - self._min_delta:
                self._best, self._bad_reports = value, 0
            else:
                self._bad_reports += 1
            self.on_start(loop)

    def after_boundary(self, loop: Loop) -> None:
        """Warn at the end of the run if the metric was never reported.

        Args:
            loop: The loop.
        """
        if loop.at == "end" and loop.step and self._metric not in loop.metrics:
            _warn_unreported("EarlyStopping", self._metric, loop)

    def state_dict(self) -> dict[str, Any]:
        """Return the best value (negated for ``mode="max"``) and the number of reports since it."""
        return {"best": self._best, "misses": self._bad_reports}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the best value and the number of reports since it.

        Args:
            state: A result of ``state_dict``.
        """
        self._best, self._bad_reports = state["best"], state["misses"]


class Checkpoints(Callback):
    """Resume from the latest checkpoint, and save at an interval, at the end of the run and on an interrupt.

    The loop's own state is saved too, so a resumed run has the same batches, weights and reports as one that never
    stopped. Data with ``state_dict`` and ``load_state_dict`` keeps its own place. Other data is read again from the
    start of the epoch, under the same random state, and the batches already seen are thrown away. That takes time. It
    is not exact if the data counts its own epochs, shuffles with the global generator as it goes, or has persistent
    workers that draw random numbers; give such data a state dict.

    Args:
        manager: The ``CheckpointManager`` that says what to save, and where. The loop is added to its objects under the
            name ``"loop"``.
        every: How often to save: a number of steps, at least 1, or ``"epoch"``.
        metric: The name of the reported value by which the manager ranks checkpoints, or ``None``. A checkpoint is
            ranked only if the value was reported at its step.
        gradients: Whether to save gradients too. Set it if the body accumulates them over several steps of the loop.

    Examples:
        >>> import tempfile
        >>> def train(folder, steps):
        ...     manager = CheckpointManager(folder, model=torch.nn.Linear(2, 2))
        ...     return list(Loop(None, steps=steps, callbacks=[Checkpoints(manager, every=100)]))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     train(folder, steps=2), train(folder, steps=5)
        ([0, 1], [2, 3, 4])
    """

    def __init__(
        self, manager: CheckpointManager, *, every: Every = "epoch", metric: str | None = None, gradients: bool = False
    ) -> None:
        if not isinstance(manager, CheckpointManager):
            raise invalid("manager", manager, "pass a CheckpointManager")
        self._manager, self._every, self._metric = manager, _check_every(every), metric
        self._metric_by_step: dict[int, float] = {}
        #: Whether there has been a step, an end of an epoch or a report since the last save.
        self._unsaved = False
        self._gradients = gradients

    def before_start(self, loop: Loop) -> None:
        """Add the loop to what the manager saves, and resume if there is a checkpoint.

        Args:
            loop: The loop to save and restore.
        """
        self._manager.include("loop", loop)
        self._manager.resume()
        loop._max_over_ranks = self._manager._cpu_ranks("signals").all_reduce_max

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        """Remember the metric that will rank a checkpoint of this step.

        Args:
            loop: The loop.
            metrics: The values of this report.
        """
        self._unsaved = True
        if self._metric is not None and self._metric in metrics:
            self._metric_by_step = {loop.step: metrics[self._metric]}

    def after_boundary(self, loop: Loop) -> None:
        """Save if a checkpoint is due or the run is interrupted, unless nothing has changed since the last save.

        Args:
            loop: The loop.
        """
        self._unsaved |= loop.at in ("step", "epoch")
        if not self._unsaved or not (loop.due(self._every) or loop.at == "interrupt"):
            return
        self._manager.save(loop.step, metric=self._metric_by_step.get(loop.step), gradients=self._gradients)
        self._unsaved = False
        if self._metric and loop.at == "end" and self._metric not in loop.metrics:
            _warn_unreported("Checkpoints", self._metric, loop)

    def close(self) -> None:
        """Wait for a background save to finish, and raise its error if it failed."""
        self._manager.wait()


def _warn_unreported(callback: str, metric: str, loop: Loop) -> None:
    reported = ", ".join(loop.metrics) or "nothing"
    warnings.warn(f"{callback} watches {metric!r}, but the reports had {reported}", FusestepWarning, stacklevel=2)


def _check_every(every: Any) -> Every:
    if every != "epoch" and not (type(every) is int and every >= 1):
        raise invalid("every", every, 'use a number of steps, at least 1, or "epoch"')
    checked: Every = every
    return checked
