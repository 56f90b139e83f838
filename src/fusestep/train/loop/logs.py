"""The callbacks that write the loop's reports to files."""

from __future__ import annotations

import csv
import importlib.util
import io
import itertools
from collections.abc import Mapping
from typing import Any

from fusestep.checkpoint import files
from fusestep.checkpoint.files import PathLike
from fusestep.errors import InvalidOption
from fusestep.train.loop.loop import Callback, Loop


class CSV(Callback):
    """Write each report as a row of a CSV file.

    The columns are ``step``, ``epoch`` and each metric reported so far. A resumed run drops the rows written after its
    checkpoint. A new run keeps an existing file by renaming it: ``log.csv`` becomes ``log.1.csv``, or the next free
    number.

    Args:
        path: The file to write. Missing folders are created.
    """

    def __init__(self, path: PathLike) -> None:
        self._path = files.as_path(path)
        self._columns = ["step", "epoch"]
        self._row_count = 0

    def on_start(self, loop: Loop) -> None:
        """Start a new file, or cut the existing one back to the checkpoint that was resumed.

        Args:
            loop: The loop.
        """
        with files.errors_about("write", self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._row_count and self._path.is_file() and self._path.stat().st_size:
                names = (self._path.with_suffix(f".{n}{self._path.suffix}") for n in itertools.count(1))
                self._path.rename(next(name for name in names if not name.exists()))
            self._rewrite()

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        """Append a row. If the report has a new metric, first rewrite the file with a column for it.

        Args:
            loop: The loop, which gives the step and the epoch.
            metrics: The values of this report.
        """
        with files.errors_about("write", self._path):
            if new_columns := [name for name in metrics if name not in self._columns]:
                self._columns += new_columns
                self._rewrite()
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow({"step": loop.step, "epoch": loop.epoch, **metrics})
        self._row_count += 1

    def state_dict(self) -> dict[str, Any]:
        """Return the column names and the number of rows written."""
        return {"columns": self._columns, "rows": self._row_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the column names and the number of rows. The file does not change until ``on_start``.

        Args:
            state: A result of ``state_dict``.
        """
        self._columns, self._row_count = list(state["columns"]), state["rows"]

    def _rewrite(self) -> None:
        """Replace the file with its first ``_row_count`` rows, under the current columns."""
        rows = []
        if self._row_count and self._path.exists():
            with self._path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
                rows = list(itertools.islice(csv.DictReader(file), self._row_count))
        writer = csv.DictWriter(text := io.StringIO(), self._columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
        with files.atomic_write(self._path) as target:
            target.write(text.getvalue().encode())
        self._row_count = len(rows)


class TensorBoard(Callback):
    """Write each report as TensorBoard scalars. A resumed run hides the events written after its checkpoint.

    Args:
        folder: The folder for the event files, as in ``SummaryWriter(log_dir)``.

    Raises:
        InvalidOption: If the ``tensorboard`` package is not installed.
    """

    def __init__(self, folder: PathLike) -> None:
        if not importlib.util.find_spec("tensorboard"):
            raise InvalidOption(
                "this callback needs `pip install tensorboard`", option="callbacks", value="TensorBoard"
            )
        self._folder = files.as_path(folder, "folder", folder=True)
        self._writer: Any = None

    def on_start(self, loop: Loop) -> None:
        """Open the event file.

        Args:
            loop: The loop. If it has resumed, events after ``loop.step`` are hidden.
        """
        from torch.utils.tensorboard import SummaryWriter

        with files.errors_about("write in", self._folder):
            self._writer = SummaryWriter(str(self._folder), purge_step=loop.step + 1 if loop.step else None)

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        """Write each metric as a scalar, and flush.

        Args:
            loop: The loop, which gives the step.
            metrics: The values of this report.
        """
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, loop.step)
        self._writer.flush()

    def close(self) -> None:
        """Close the event file."""
        if self._writer:
            self._writer.close()
