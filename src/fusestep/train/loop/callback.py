"""The base of a loop's callbacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from fusestep.validation import invalid

if TYPE_CHECKING:
    from fusestep.train.loop.loop import Loop

Boundary = Literal["step", "epoch", "end", "interrupt"]
#: A number of steps, or each epoch.
Every = int | Literal["epoch"]


class Callback:
    """Override what you need. The methods are listed in the order of their calls."""

    def before_start(self, loop: Loop) -> None:
        """The place to resume."""

    def on_start(self, loop: Loop) -> None:
        """``loop.step`` is where the run starts."""

    def on_boundary(self, loop: Loop) -> None:
        """Between two steps. ``loop.due`` says whether a cadence has come round."""

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        """At a boundary that has a report."""

    def after_boundary(self, loop: Loop) -> None:
        """The place to save, since every other callback has had its turn."""

    def close(self) -> None:
        """However the loop ends."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this callback."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of ``state_dict``."""


def check_every(every: Any) -> Every:
    if every != "epoch" and not (type(every) is int and every >= 1):
        raise invalid("every", every, 'use a number of steps, at least 1, or "epoch"')
    checked: Every = every
    return checked
