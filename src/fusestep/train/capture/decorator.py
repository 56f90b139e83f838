"""The ``capture`` decorator, which checks its arguments and makes a ``CapturedStep``."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import nn

from fusestep.errors import InvalidOption
from fusestep.optim.base import BaseOptimizer
from fusestep.train.capture.step import CapturedStep
from fusestep.validation import invalid

_P = ParamSpec("_P")
_R = TypeVar("_R")


def capture(
    model: nn.Module, optimizer: BaseOptimizer, *, strict: bool = False, max_graphs: int = 8
) -> Callable[[Callable[_P, _R]], CapturedStep[_P, _R]]:
    """Return a decorator that records a training step and, after a few calls, replays it without its Python.

    The forward pass, the backward pass and the optimizer's step are replayed as a CUDA graph, or on the CPU as
    generated code, with the eager step's values and random stream. On a GPU, code under ``torch.compile`` stays
    compiled. The first call runs eagerly, the next two record and verify, and later ones replay. A new shape of
    argument gets a recording of its own. A step that cannot be replayed, for example because it calls ``loss.item()``,
    runs eagerly with a warning that names the cause.

    Pass whatever changes between calls as an argument. ``capture`` watches the Python state that it can find, and
    records again when that changes, but it cannot find everything. If it misses a change, the step replays its old
    behaviour until you call ``reset()``, or until the check against the real function that takes the place of every
    1,000th replay notices, and warns. A new learning rate or a loaded optimizer state is safe, because each replay
    reads them afresh.

    Put autocast inside the function. Keep schedulers, logging and data loading outside.

    Args:
        model: The module that the step trains.
        optimizer: The optimizer that the step uses. It must be one of fusestep's.
        strict: If true, raise ``RecordingError`` where the step would otherwise run eagerly with a warning.
        max_graphs: The most recordings to keep, for different shapes and modes; at least 1. The least recently used
            is dropped first. On a GPU they share one memory pool.

    Returns:
        A decorator that turns a function or a method into a ``CapturedStep``.

    Raises:
        InvalidOption: If ``model`` is not a module, ``optimizer`` is not fusestep's, or ``max_graphs`` is not a
            positive integer.

    Examples:
        >>> import torch, fusestep
        >>> model = torch.nn.Linear(8, 1)
        >>> opt = fusestep.AdamW(model.parameters())
        >>> @fusestep.capture(model, opt)
        ... def train_step(x, y):
        ...     opt.zero_grad()
        ...     loss = (model(x) - y).square().mean()
        ...     loss.backward()
        ...     opt.step()
        ...     return loss
        >>> for _ in range(10):
        ...     loss = train_step(torch.randn(4, 8), torch.randn(4, 1))
        >>> train_step.stats.eager, train_step.stats.recordings, train_step.stats.replays
        (1, 2, 7)
    """
    if not isinstance(model, nn.Module):
        message = f"capture takes the model and the optimizer, not a {type(model).__name__}: @capture(model, opt)"
        raise InvalidOption(message, option="model", value=model)
    if not isinstance(optimizer, BaseOptimizer):
        message = (
            f"capture needs one of fusestep's optimizers, not a {type(optimizer).__module__}.{type(optimizer).__name__}"
        )
        raise InvalidOption(message, option="optimizer", value=optimizer)
    if type(max_graphs) is not int or max_graphs < 1:
        raise invalid("max_graphs", max_graphs, "use a whole number, at least 1")

    def decorate(function: Callable[_P, _R]) -> CapturedStep[_P, _R]:
        if not callable(function):
            raise invalid("function", function, "capture decorates a function")
        return CapturedStep(function, model, optimizer, strict, max_graphs)

    return decorate
