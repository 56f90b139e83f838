"""Check that a contender trains as its reference does, by comparing their losses on one repeated batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_MAX_SHARE_OF_DECREASE = 0.25


@dataclass(frozen=True)
class Losses:
    """The first and the last loss of a short run."""

    first: float
    last: float

    def compare_with(self, reference: Losses, tolerance: float) -> dict[str, Any]:
        """Return the losses and whether they agree, as entries for the results.

        The last loss must match the reference's within the relative ``tolerance``, and also within a share of the
        reference's decrease. Without the second limit, a step that does nothing would pass if the loss falls little.
        """
        allowed = min(tolerance * reference.last, _MAX_SHARE_OF_DECREASE * abs(reference.first - reference.last))
        agrees = abs(self.last - reference.last) < allowed
        return {"first_loss": self.first, "loss": self.last, "reference_loss": reference.last, "agrees": agrees}


def train(step: Callable[[], Tensor], count: int) -> Losses:
    """Call ``step`` ``count`` times, at least twice, and return its first and last loss."""
    first, *_, last = (float(step()) for _ in range(count))
    return Losses(first, last)
