"""Private access to CUDA streams, to the caching allocator, and to the pinning of host memory."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch

from fusestep._compat import names

_PORTABLE = 1  # cudaHostRegisterPortable
_raw_stream = names.find("torch._C:_cuda_getCurrentRawStream")  # which builds for the CPU lack


def current_stream(device_index: int) -> int:
    """Return the raw handle of a GPU's current stream, without the cost of making a ``Stream`` object."""
    return int(_raw_stream(device_index) if _raw_stream else torch.cuda.current_stream(device_index).cuda_stream)


def stop_allocating_to(pool: tuple[int, int], device_index: int) -> None:
    """Stop sending a GPU's allocations to a CUDA graph's memory pool. Do nothing if torch has already stopped."""
    with contextlib.suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)


def pin(address: int, size: int, device: torch.device) -> None:
    """Pin a range of host memory for all GPUs, or raise ``OSError``."""
    runtime: Any = torch.cuda.cudart()
    with torch.cuda.device(device):
        status = runtime.cudaHostRegister(address, size, _PORTABLE)
        if int(status):
            # CUDA keeps the error for whoever checks next, and torch checks after each kernel. Use it up.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=device)
            raise OSError(f"CUDA: {runtime.cudaGetErrorString(status)}")


def unpin(address: int, device: torch.device) -> None:
    """Undo ``pin``, once the GPU has done all copies that may use the memory."""
    if not sys.is_finalizing():
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(address)
