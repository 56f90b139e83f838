"""Scratch memory, which is handed out while a step is planned and allocated once at the end."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

#: Each buffer starts at a multiple of this many values, so that kernels can use their widest loads.
_ALIGNMENT = 8


class Region:
    """One allocation of scratch memory. Call ``take`` for each buffer, and then ``allocate``."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        #: Where the next buffer starts. Set it back to let later buffers reuse the memory of earlier ones.
        self.end = 0
        self._size = 0
        self.tensor: Tensor

    def take(self, count: int) -> Buffer:
        start = self.end if count == 1 else -(-self.end // _ALIGNMENT) * _ALIGNMENT
        self.end = start + count
        self._size = max(self._size, self.end)
        return Buffer(self, start, count)

    def allocate(self, device: torch.device) -> Tensor:
        """Allocate the memory for a step on ``device``, and return it."""
        device = float64_device(device) if self.dtype == torch.float64 else device
        self.tensor = torch.empty(self._size, dtype=self.dtype, device=device)
        return self.tensor


class Buffer(NamedTuple):
    """``size`` consecutive values of a region."""

    region: Region
    start: int
    size: int

    @property
    def address(self) -> int:
        return self.region.tensor.data_ptr() + self.start * self.region.dtype.itemsize

    def view(self) -> Tensor:
        return self.region.tensor[self.start : self.start + self.size]

    def at(self, index: int) -> Buffer:
        """Return the buffer of one of its values."""
        return Buffer(self.region, self.start + index, 1)


def float64_device(device: torch.device) -> torch.device:
    """Return where to keep the float64 tensors of a step on ``device``. Apple's GPUs and some of Intel's have none."""
    return device if device.type in ("cpu", "cuda", "meta") else torch.device("cpu")
