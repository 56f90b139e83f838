"""Whether a contender trains as its reference does, judged by their losses on one batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_MAX_SHARE_OF_DECREASE = 0.25


@dataclass(frozen=True)
class Losses:
    first: float
    last: float

    def compare_with(self, reference: Losses, tolerance: float) -> dict[str, Any]:
        """``tolerance`` is a share of the loss. Alone, it would pass an idle step wherever the loss falls little."""
        allowed = min(tolerance * reference.last, _MAX_SHARE_OF_DECREASE * abs(reference.first - reference.last))
        agrees = abs(self.last - reference.last) < allowed
        return {"first_loss": self.first, "loss": self.last, "reference_loss": reference.last, "agrees": agrees}


def train(step: Callable[[], Tensor], count: int) -> Losses:
    first, *_, last = (float(step()) for _ in range(count))
    return Losses(first, last)
