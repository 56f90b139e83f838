"""Numbers from each step, left on their device until a report is due."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fusestep.validation import invalid, real_number


class Metrics:
    def __init__(self) -> None:
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        #: What has been read since the last report.
        self._read: dict[str, list[float]] = defaultdict(list)
        self._skips = 0
        self.restart_clock()

    def add(self, name: str, value: Any) -> None:
        """``value`` must not be changed afterwards."""
        self._waiting[name].append(value)

    def count(self, steps: int = 0, items: float = 0) -> None:
        self._steps += steps
        self._items += items

    def restart_clock(self) -> None:
        self._started, self._steps, self._items = time.perf_counter(), 0, 0.0

    def pause_clock(self, seconds: float) -> None:
        self._started += seconds

    def report(self) -> dict[str, float]:
        """The means since the last report. Waits for the device."""
        self.fetch()
        values, self._read = self._read, defaultdict(list)
        skips = values.pop("skipped", None)
        if "grad_norm" in values:  # a skipped step's would be all that the mean shows
            values["grad_norm"] = list(filter(math.isfinite, values["grad_norm"])) or [math.nan]
        report = {name: sum(listed) / len(listed) for name, listed in values.items()}
        if skips is not None:
            report["skipped"] = self._skips = self._skips + int(sum(skips))
        elapsed = time.perf_counter() - self._started
        rates = {"steps_per_second": self._steps, "items_per_second": self._items}
        report |= {name: count / elapsed for name, count in rates.items() if count and elapsed > 0}
        self.restart_clock()
        return report

    def fetch(self) -> None:
        """One transfer for each name."""
        for name, listed in self._waiting.items():
            alike = all(isinstance(value, Tensor) and value.device == listed[0].device for value in listed)
            self._read[name] += map(float, torch.stack(listed).tolist() if alike else listed)
        self._waiting.clear()

    def state_dict(self) -> dict[str, Any]:
        self.fetch()
        return {"values": dict(self._read), "skips": self._skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._read, self._skips = defaultdict(list, state["values"]), state["skips"]


def scalar(name: str, value: Any) -> Tensor | float:
    """A copy that nobody else can change, made without waiting."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().reshape(()).clone()
    if isinstance(value, Tensor) or (number := real_number(int(value) if isinstance(value, bool) else value)) is None:
        raise invalid(name, getattr(value, "shape", value), "a metric is one number, or a tensor with one element")
    return number
