"""Lightning's gradient clipping, inside the step: ``from fusestep.integrations.lightning import FusedClipping``."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from fusestep.optim.fused import FusedOptimizer

try:
    from lightning.pytorch import Callback
except ImportError:  # the same code under its other name
    from pytorch_lightning import Callback

__all__ = ["FusedClipping"]


class FusedClipping(Callback):
    """A Lightning callback that lets a fusestep optimizer's step do the trainer's gradient clipping.

    It takes over ``gradient_clip_val``, and a module's own calls of ``clip_gradients``, under every precision. The step
    then also skips a batch whose gradients are not finite. If the optimizer has a ``max_grad_norm`` too, the lower
    limit holds. Clipping by value, and other optimizers, are clipped before the step as usual.

    Examples:
        >>> trainer = lightning.Trainer(gradient_clip_val=1.0, callbacks=[FusedClipping()])  # doctest: +SKIP
    """

    def __init__(self) -> None:
        #: Each optimizer that has been given a limit for this batch, with its own.
        self._own_limits: dict[FusedOptimizer, float | None] = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Put the step in the place of the precision plugin's clipping."""
        plugin = trainer.precision_plugin
        plugin.clip_gradients = functools.partial(self._clip, plugin, type(plugin).clip_gradients)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        """Give the optimizers their own limits back, since a module may clip only some batches."""
        for optimizer, limit in self._own_limits.items():
            optimizer.max_grad_norm = limit
        self._own_limits.clear()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Leave the plugin and the optimizers as they were."""
        self.on_train_batch_end(trainer, pl_module)
        vars(trainer.precision_plugin).pop("clip_gradients", None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Leave the plugin and the optimizers as they were."""
        self.on_train_end(trainer, pl_module)

    def _clip(
        self,
        plugin: Any,
        usual: Callable[..., None],
        optimizer: Any,
        clip_val: float = 0.0,
        gradient_clip_algorithm: str = "norm",
    ) -> None:
        ours = vars(optimizer).get("_optimizer", optimizer)  # a module is given Lightning's wrapper
        if not isinstance(ours, FusedOptimizer) or clip_val <= 0:
            usual(plugin, optimizer, clip_val, gradient_clip_algorithm)
        elif gradient_clip_algorithm == "value":
            if scaler := getattr(plugin, "scaler", None):
                scaler.unscale_(ours)
            plugin.clip_grad_by_value(ours, clip_val)
        else:
            own = self._own_limits.setdefault(ours, ours.max_grad_norm)
            ours.max_grad_norm = min(clip_val, own or math.inf)
