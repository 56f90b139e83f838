"""The loop's progress bar."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_HIDDEN_METRICS = ("lr", "items_per_second")


class ProgressBar:
    """A progress bar on standard error. It draws nothing unless that is a terminal."""

    def __init__(self) -> None:
        self._bar: Any = None

    def start(self, step: int, total: int | None) -> None:
        from rich import progress
        from rich.console import Console

        if (console := Console(stderr=True)).is_terminal:
            columns = progress.BarColumn(20), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
            text = progress.TextColumn("{task.description}", markup=False)
            # rich reroutes stdout to print it above the bar. If stdout goes to a file, it must stay there.
            self._bar = progress.Progress(
                *columns, text, console=console, refresh_per_second=4, redirect_stdout=Console().is_terminal
            )
            self._task = self._bar.add_task("", total=total, completed=step)
            self._bar.start()

    def show_step(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=step)

    def show_metrics(self, metrics: Mapping[str, float]) -> None:
        if self._bar:
            shown = [f"{name} {value:.4g}" for name, value in metrics.items() if name not in _HIDDEN_METRICS]
            self._bar.update(self._task, description="  ".join(shown).replace("steps_per_second", "steps/s"))

    def stop(self) -> None:
        if self._bar:
            self._bar.stop()
