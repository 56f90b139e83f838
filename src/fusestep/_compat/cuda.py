"""Private access to CUDA streams and to the caching allocator."""

from __future__ import annotations

import contextlib

import torch


def current_stream(device_index: int) -> int:
    """Return the raw handle of a GPU's current stream, without the cost of making a ``Stream`` object."""
    return int(torch._C._cuda_getCurrentRawStream(device_index))


def stop_allocating_to(pool: tuple[int, int], device_index: int) -> None:
    """Stop sending a GPU's allocations to a CUDA graph's memory pool. Do nothing if torch has already stopped."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)
