"""Private access to the profiler's record of CPU allocations."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch


def cpu_allocations(action: Callable[[], object]) -> list[int]:
    """Run ``action``, and return the bytes of each tensor allocation (positive) and release (negative), in order."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        action()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
