"""Detect changes that a step makes between its operators, to torch's random state or to an optimizer's options.

A replay would not repeat them. Comparing the state before and after the step is not enough, since the step may put
the old value back.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import torch
from torch.optim import Optimizer

from fusestep.train.capture.values import value_key


class RngMonitor:
    """Notices when anything but a recorded operator changes the state of one of torch's default generators."""

    def __init__(self) -> None:
        self._generators = [torch.default_generator, *torch.cuda.default_generators]
        self._expected = self.states()
        self._broken = False

    def states(self) -> list[bytes]:
        return [generator.get_state().numpy().tobytes() for generator in self._generators]

    def note_draw(self, before: list[bytes]) -> None:
        """Note that a random operator has run, given the generators' states just before it.

        A generator that the operator did not draw from is not checked, since its state made no difference.
        """
        for index, (old, new) in enumerate(zip(before, self.states(), strict=True)):
            if old != new:
                self._broken |= old != self._expected[index]
                self._expected[index] = new

    def is_replayable(self) -> bool:
        """Return whether the recorded operators alone account for every draw and for the present states."""
        return not self._broken and self.states() == self._expected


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
