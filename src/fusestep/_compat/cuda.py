"""CUDA streams and the caching allocator."""

from __future__ import annotations

import contextlib

import torch


def current_stream(device_index: int) -> int:
    """The handle of a GPU's current stream, without the cost of a ``Stream`` object."""
    return int(torch._C._cuda_getCurrentRawStream(device_index))


def stop_allocating_to(pool: tuple[int, int], device_index: int) -> None:
    """End a capture's claim on a GPU's allocator, unless torch has done so."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)
