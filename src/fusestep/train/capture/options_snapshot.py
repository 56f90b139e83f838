"""Detect changes that a step makes between its operators, to an optimizer's options.

A replay would not repeat them. Comparing the state before and after the step is not enough, since the step may put
the old value back.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from torch.optim import Optimizer

from fusestep.train.capture.values import value_key


class OptionsSnapshot:
    """The optimizers' options at the start of a call. A replayed fused step would see these."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._initial = {optimizer: _options(optimizer) for optimizer in optimizers}

    def have_changed(self, optimizer: Optimizer) -> bool:
        return optimizer in self._initial and self._initial[optimizer] != _options(optimizer)


def _options(optimizer: Optimizer) -> list[Hashable]:
    values = [getattr(optimizer, "max_grad_norm", None), *(v for g in optimizer.param_groups for v in g.values())]
    items = [item for value in values for item in (value if isinstance(value, tuple | list) else [value])]
    return [value_key(item) or id(item) for item in items]
