"""Describe this machine, and measure its memory bandwidth and memory use."""

from __future__ import annotations

import os
import platform
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fusestep
from fusestep._compat.profiler import cpu_allocations
from fusestep._llvm import jit
from fusestep.backends.pinned import available_bytes
from fusestep.cli.support import wall_time


def describe(device: torch.device) -> dict[str, Any]:
    cpu = f"{platform.machine()} {jit.host().cpu}, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "host": cpu,
        "torch": str(torch.__version__),
        "fusestep": fusestep.__version__,
    }


class BandwidthMeter:
    """Measures memory bandwidth with a large copy and a large in-place update, and takes the faster of the two.

    Both are tried because a copy on a CPU may also read its target, which is traffic that an in-place update avoids.
    On a shared machine the bandwidth drifts, so the benchmark calls ``sample`` between the contenders' steps.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        size = min(2 << 30 if device.type == "cuda" else 256 << 20, (free_memory(device) or 4 << 30) // 16)
        self._source = torch.rand(size // 4, device=device)
        self._target = torch.zeros_like(self._source)
        # On a GPU, repeat the work so that launching and synchronizing are a small part of the time.
        self._repeats = 8 if device.type == "cuda" else 1
        self._times: dict[Callable[[], object], list[float]] = {self._copy: [], self._negate_in_place: []}

    def sample(self) -> None:
        for action, times in self._times.items():
            times.append(wall_time(action, self._device))

    def rate(self) -> float:
        """Return the bytes read plus the bytes written per second, from the median of the samples."""
        return 2 * self._source.nbytes * self._repeats / min(map(statistics.median, self._times.values()))

    def _copy(self) -> None:
        for _ in range(self._repeats):
            self._target.copy_(self._source)

    def _negate_in_place(self) -> None:
        for _ in range(self._repeats):
            self._source.neg_()


def free_memory(device: torch.device) -> int | None:
    """Return the bytes available on ``device``. Without ``/proc``, a CPU gives all its memory, or else ``None``."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if (available := available_bytes()) is not None:
        return available
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def lack_of_memory(device: torch.device, needed: float) -> str | None:
    """Return why a benchmark that needs this many bytes must be skipped, or ``None`` if it fits."""
    if (free := free_memory(device)) is not None and needed > free:
        return f"needs {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free"
    return None


def resident_memory() -> int:
    """Return this process's resident memory in bytes, or 0 on a system without ``/proc``."""
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if status.exists() else 0


def peak_memory(action: Callable[[], object], device: torch.device) -> int:
    """Run ``action``, and return the peak bytes of tensor memory beyond what was allocated before it.

    The allocator's rounding is left out, since it depends on earlier allocations.
    """
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # memory that another stream has used counts as allocated until this
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        action()
        return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)
    held = peak = 0
    for change in cpu_allocations(action):
        held += change
        peak = max(peak, held)
    return peak
