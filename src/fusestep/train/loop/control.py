"""Callbacks that judge, stop and save a run."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from fusestep.checkpoint.manager import CheckpointManager
from fusestep.errors import FusestepWarning
from fusestep.train.loop.loop import Callback, Every, Loop
from fusestep.validation import invalid, real_number


class Validation(Callback):
    """Calls ``function()`` without gradients, with ``model`` in eval mode, and reports what it returns.

    That is a dict of metrics, or one number, which is reported as ``val_loss``.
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
        if not loop.due(self._every) or self._last_step == loop.step:
            return
        modes = [(module, module.training) for module in self._model.modules()]
        self._model.eval()
        try:
            with torch.no_grad():
                result = self._function()
        finally:
            for module, training in modes:  # parents first, so that a child that was left in eval mode stays so
                if module.training != training:
                    module.train(training)
        self._last_step = loop.step
        loop.report(**(result if isinstance(result, Mapping) else {"val_loss": result}))

    def state_dict(self) -> dict[str, Any]:
        return {"last": self._last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_step = state["last"]


class EarlyStopping(Callback):
    """Stops the loop once ``patience`` reports of ``metric`` in a row have not beaten the best by ``min_delta``."""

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
        if not 0 <= (math.nan if (delta := real_number(min_delta)) is None else delta) < math.inf:
            raise invalid("min_delta", min_delta, "use a finite number, at least 0")
        if mode not in ("min", "max"):
            raise invalid("mode", mode, 'use "min" or "max"')
        self._metric, self._patience, self._min_delta = metric, patience, float(min_delta)
        self._sign = 1 if mode == "min" else -1
        self._best, self._bad_reports = math.inf, 0

    def on_start(self, loop: Loop) -> None:
        if self._bad_reports >= self._patience:
            loop.stop()

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        if self._metric in metrics:
            better = self._sign * metrics[self._metric] < self._best - self._min_delta
            self._best, self._bad_reports = (
                (self._sign * metrics[self._metric], 0) if better else (self._best, self._bad_reports + 1)
            )
            self.on_start(loop)

    def after_boundary(self, loop: Loop) -> None:
        if loop.at == "end" and loop.step and self._metric not in loop.metrics:
            _warn_unreported("EarlyStopping", self._metric, loop)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._bad_reports}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._bad_reports = state["best"], state["misses"]


class Checkpoints(Callback):
    """Resumes the loop from the manager's folder, and saves there: on a cadence, at the end, and on an interrupt.

    ``metric`` names the reported value that ranks the checkpoints. Set ``gradients`` if the body accumulates
    them over several turns of the loop.
    """

    def __init__(
        self, manager: CheckpointManager, *, every: Every = "epoch", metric: str | None = None, gradients: bool = False
    ) -> None:
        if not isinstance(manager, CheckpointManager):
            raise invalid("manager", manager, "pass a CheckpointManager")
        self._manager, self._every, self._metric = manager, _check_every(every), metric
        self._metric_by_step: dict[int, float] = {}
        #: Whether anything has happened since the last save.
        self._unsaved = False
        self._gradients = gradients

    def before_start(self, loop: Loop) -> None:
        self._manager.include("loop", loop)
        self._manager.resume()
        loop._max_over_ranks = self._manager._channel("signals").highest

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        self._unsaved = True
        if self._metric is not None and self._metric in metrics:
            self._metric_by_step = {loop.step: metrics[self._metric]}

    def after_boundary(self, loop: Loop) -> None:
        self._unsaved |= loop.at in ("step", "epoch")
        if not self._unsaved or not (loop.due(self._every) or loop.at == "interrupt"):
            return
        self._manager.save(loop.step, metric=self._metric_by_step.get(loop.step), gradients=self._gradients)
        self._unsaved = False
        if self._metric and loop.at == "end" and self._metric not in loop.metrics:
            _warn_unreported("Checkpoints", self._metric, loop)

    def close(self) -> None:
        self._manager.wait()


def _warn_unreported(callback: str, metric: str, loop: Loop) -> None:
    reported = ", ".join(loop.metrics) or "nothing"
    warnings.warn(f"{callback} watches {metric!r}, but the reports had {reported}", FusestepWarning, stacklevel=2)


def _check_every(every: Any) -> Every:
    if every != "epoch" and not (type(every) is int and every >= 1):
        raise invalid("every", every, 'use a number of steps, at least 1, or "epoch"')
    checked: Every = every
    return checked
