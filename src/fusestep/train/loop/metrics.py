"""Collect the metrics of each step, and leave them on their device until a report is due."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusestep.validation import invalid, real_number


class Metrics:
    """The values recorded since the last report, and the clock and counts for its rates."""

    def __init__(self) -> None:
        self._unfetched: dict[str, list[Any]] = defaultdict(list)
        #: The values since the last report that ``fetch`` has already turned into floats.
        self._fetched: dict[str, list[float]] = defaultdict(list)
        self._total_skips = 0
        self.restart_clock()

    def add(self, name: str, value: Any) -> None:
        """Keep ``value`` for the next report. It is not copied, so the caller must not change it afterwards."""
        self._unfetched[name].append(value)

    def report_skips(self) -> None:
        """Have the next report give the total of skips, even if the optimizer takes no step until then."""
        self._fetched.setdefault("skipped", [])

    def count(self, steps: int = 0, items: float = 0) -> None:
        self._steps += steps
        self._items += items

    def restart_clock(self) -> None:
        self._clock_start, self._steps, self._items = time.perf_counter(), 0, 0.0

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """A context whose duration is left out of the time that the rates are based on."""
        started = time.perf_counter()
        yield
        self._clock_start += time.perf_counter() - started

    def report(self) -> dict[str, float]:
        """Return the means and rates since the last report, and start a new interval. This waits for the device."""
        self.fetch()
        values, self._fetched = self._fetched, defaultdict(list)
        skips = values.pop("skipped", None)
        if "grad_norm" in values:  # one skipped step's inf or NaN would swamp the mean
            values["grad_norm"] = list(filter(math.isfinite, values["grad_norm"])) or [math.nan]
        report = {name: sum(series) / len(series) for name, series in values.items()}
        if skips is not None:
            report["skipped"] = self._total_skips = self._total_skips + int(sum(skips))
        elapsed = time.perf_counter() - self._clock_start
        rates = {"steps_per_second": self._steps, "items_per_second": self._items}
        report |= {name: count / elapsed for name, count in rates.items() if count and elapsed > 0}
        self.restart_clock()
        return report

    def fetch(self) -> None:
        """Read the recorded tensors into floats, with one transfer per metric if its values are on one device."""
        for name, series in self._unfetched.items():
            on_one_device = all(isinstance(value, Tensor) and value.device == series[0].device for value in series)
            self._fetched[name] += map(float, torch.stack(series).tolist() if on_one_device else series)
        self._unfetched.clear()

    def state_dict(self) -> dict[str, Any]:
        self.fetch()
        return {"values": dict(self._fetched), "skips": self._total_skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fetched, self._total_skips = defaultdict(list, state["values"]), state["skips"]


def as_metric(name: str, value: Any) -> Tensor | float:
    """Return ``value`` as a float or as a detached copy of a one-element tensor, without waiting for the device."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().reshape(()).clone()
    if isinstance(value, Tensor) or (number := real_number(int(value) if isinstance(value, bool) else value)) is None:
        raise invalid(name, getattr(value, "shape", value), "a metric is one number, or a tensor with one element")
    return number
