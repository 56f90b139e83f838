"""Benchmark the optimizer step on each workload: check that the contenders agree, then time them in turn."""

from __future__ import annotations

import functools
import gc
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from fusestep.cli.bench import machine, report
from fusestep.cli.bench.contenders import OPTIONS, Contender, Stepper, contenders_for
from fusestep.cli.bench.workloads import Workload
from fusestep.cli.support import wall_time

_CHECKED_STEPS = 3
_WARM_STEPS = 3
#: The check compares only this many elements at each end of each tensor.
_END_LENGTH = 2048
#: torch sums in float32, and its norm is off by up to 1e-3 on large tensors.
_NORM_TOLERANCE = 1e-2


def run_benchmark(workloads: Mapping[str, Workload], device: torch.device, steps: int, log: Console) -> dict[str, Any]:
    """Return the machine's description, and a row of results for each workload and dtype. Skip what would not fit."""
    rows = []
    for name, workload in workloads.items():
        for dtype in workload.dtypes:
            row = {"workload": name, **report.new_row(workload, dtype)}
            log.print(f"{workload.title}, {row['dtype']} ...")
            contenders = contenders_for(workload, device)
            needed, moved = workload.size * (14 + 13 * len(contenders)), workload.bytes_moved(dtype)
            rows.append(row | measure(workload, dtype, device, contenders, steps, needed=needed, moved=moved))
    return {**machine.describe(device), "steps": steps, "rows": rows}


def measure(
    workload: Workload,
    dtype: torch.dtype,
    device: torch.device,
    contenders: Sequence[Contender],
    steps: int,
    *,
    needed: float,
    moved: float,
) -> dict[str, Any]:
    """Return the contenders' results and the floor for ``moved`` bytes, or skip if ``needed`` bytes are not free."""
    gc.collect()
    meter = machine.BandwidthMeter(device)
    if reason := machine.lack_of_memory(device, needed):
        return {"skipped": reason}
    results = _WorkloadComparison(workload, dtype, device).run(contenders, steps, meter)
    return {"contenders": results, "bandwidth_gb_s": meter.rate() / 1e9, "floor_ms": 1e3 * moved / meter.rate()}


class _WorkloadComparison:
    """All contenders on one workload and dtype. Each has its own weights and state; to save memory they share grads."""

    def __init__(self, workload: Workload, dtype: torch.dtype, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self.grads = [torch.empty(shape, dtype=dtype, device=device) for shape in workload.shapes]
        self.entries: list[tuple[list[Tensor], Stepper]] = []

    def run(
        self, contenders: Sequence[Contender], steps: int, meter: machine.BandwidthMeter
    ) -> dict[str, dict[str, Any]]:
        """Return each contender's results by name. They take turns, so that a drift in speed affects all alike."""
        results = self._check(contenders)
        times: list[list[float]] = [[] for _ in contenders]
        for index in range(_WARM_STEPS + steps):
            meter.sample()
            for (params, stepper), samples in zip(self.entries, times, strict=True):
                if self.workload.fresh_gradients:
                    self.grads = [grad.clone() for grad in self.grads]
                    self._attach_grads(params)
                samples.append(1e3 * wall_time(functools.partial(stepper.step, _learning_rate(index)), self.device))
        for result, samples, (_, stepper) in zip(results.values(), times, self.entries, strict=True):
            # Some peers overwrite the shared gradients. Were those no longer finite, a step would be timed as a skip.
            result["agrees"] &= math.isfinite(stepper.norm() or 1.0)
            ordered = sorted(samples[_WARM_STEPS:])
            result["ms"] = statistics.median(ordered)
            result["quartiles_ms"] = [ordered[steps // 4], ordered[3 * steps // 4]]
        return results

    def _check(self, contenders: Sequence[Contender]) -> dict[str, dict[str, Any]]:
        """Give each contender the same first steps, measure its peak memory, and compare it with the first one."""
        self._fill_random(self.grads, seed=0)
        start = _all_ends(self.grads)  # the initial weights, which are drawn with the same seed
        results: dict[str, dict[str, Any]] = {}
        baseline = None
        for contender in contenders:
            gc.collect()  # earlier garbage that is freed during the measurement would distort the peak
            peak = machine.peak_memory(functools.partial(self._add_contender, contender), self.device)
            stepper = self.entries[-1][1]
            update = _all_ends([_ends(stepper.weight(i)) for i in range(len(self.grads))]) - start
            norm = float(stepper.norm() or 1.0)
            expected_update, expected_norm = baseline = baseline or (update, norm)
            difference = float((update - expected_update).norm() / expected_update.norm())
            results[contender.name] = {
                "peak_bytes_per_parameter": (peak + sum(grad.nbytes for grad in self.grads)) / self.workload.size,
                "difference": difference,
                "agrees": difference < contender.tolerance and abs(norm / expected_norm - 1) < _NORM_TOLERANCE,
            }
        return results

    def _add_contender(self, contender: Contender) -> None:
        """Build the contender on new parameters, take the checked steps, and keep it for timing."""
        params = [torch.empty_like(grad) for grad in self.grads]
        self._fill_random(params, seed=0)
        self._attach_grads([param.requires_grad_() for param in params])
        stepper = contender.build(params, self.workload.clip)
        for index in range(_CHECKED_STEPS):
            self._fill_random(self.grads, seed=1 + index)
            stepper.step(_learning_rate(index))
        self.entries.append((params, stepper))

    def _attach_grads(self, params: Sequence[Tensor]) -> None:
        for param, grad in zip(params, self.grads, strict=True):
            param.grad = grad

    def _fill_random(self, tensors: Sequence[Tensor], seed: int) -> None:
        generator = torch.Generator(self.device).manual_seed(seed)
        for tensor in tensors:
            tensor.uniform_(-0.03, 0.03, generator=generator)


def _learning_rate(step: int) -> float:
    return float(OPTIONS["lr"]) * 0.99**step


def _ends(tensor: Tensor) -> Tensor:
    """Return the first and last ``_END_LENGTH`` elements of a tensor, or all of a small one."""
    flat = tensor.detach().flatten()
    return flat if len(flat) <= 2 * _END_LENGTH else torch.cat([flat[:_END_LENGTH], flat[-_END_LENGTH:]])


def _all_ends(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_ends(tensor) for tensor in tensors]).double()
