"""The ring: the device memory through which offloaded tensors pass, and the order of the copies to and from it.

Each round of a step has a fixed *place* in the ring, and places wrap around. Three streams take part. One loads a
place, the current stream computes on it, and one stores it. So while one round is computed, later ones arrive and
earlier ones leave, as far as the ring has room. Only the streams wait for one another; the host does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: The ring takes this share of the bytes that pass through it, up to the limit, but always holds the largest round.
_SHARE, _LIMIT = 1 / 8, 1 << 30


class Mirror(NamedTuple):
    """Some bytes on the host, and their place in the ring."""

    host: Tensor
    device: Tensor


def ring_size(sizes: Sequence[int]) -> int:
    """Return the size in bytes of the ring for rounds of these sizes."""
    return max(min(int(sum(sizes) * _SHARE), _LIMIT), *sizes, 0)


class Ring:
    """A ring for rounds of ``sizes`` bytes. Call ``load``, compute, and call ``store``, for one round after another.

    This class copies on the current stream, which is right for any device. ``CudaRing`` overlaps the copies.
    """

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.buffer = torch.empty(ring_size(sizes), dtype=torch.uint8, device=device)
        self._starts, end = [], 0
        for size in sizes:
            self._starts.append(end if end + size <= len(self.buffer) else 0)
            end = self._starts[-1] + size
        self.places = [self.buffer[start : start + size] for start, size in zip(self._starts, sizes, strict=True)]

    def load(self, index: int, mirrors: Sequence[Mirror]) -> None:
        """Take over the place of round ``index``, and fill it before the current stream goes on."""
        for host, device in mirrors:
            device.copy_(host)

    def store(self, index: int, mirrors: Sequence[Mirror]) -> None:
        """Copy back what the current stream has computed in that place, and give the place up."""
        for host, device in mirrors:
            host.copy_(device)

    def wait(self) -> None:
        """Return when the host's tensors are up to date, and no copy reads them any more."""


class CudaRing(Ring):
    """A ring whose copies run on the GPU's copy engines, in both directions at once and beside the computation."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        super().__init__(sizes, device)
        self._device = device
        # torch hands out streams from a small pool. Few others use that of high priority, so these are not shared.
        self._loading, self._storing = (torch.cuda.Stream(device, priority=-1) for _ in range(2))
        self._loading.wait_stream(torch.cuda.current_stream(device))  # which may still use the buffer's memory
        for stream in (self._loading, self._storing):
            self.buffer.record_stream(stream)

        starts = np.array(self._starts)
        ends = starts + np.array(sizes)
        #: For each round, those whose places overlap its own. It is among them itself, unless it is empty.
        self._neighbours = [np.flatnonzero((starts < b) & (ends > a)) for a, b in zip(starts, ends, strict=True)]
        #: For each round: the end of its last store, and the number of stores before that one.
        self._stored = [torch.cuda.Event() for _ in sizes]
        self._turns, self._turn = np.full(len(sizes), -1), 0
        self._handover = torch.cuda.Event()

    def load(self, index: int, mirrors: Sequence[Mirror]) -> None:
        # Stores end in order. So after the newest neighbour's, the place is free and this round's last result is home.
        if len(neighbours := self._neighbours[index]):
            self._loading.wait_event(self._stored[neighbours[self._turns[neighbours].argmax()]])
        current = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._loading):
            for host, device in mirrors:
                device.copy_(host, non_blocking=True)
        self._handover.record(self._loading)
        current.wait_event(self._handover)

    def store(self, index: int, mirrors: Sequence[Mirror]) -> None:
        self._handover.record(torch.cuda.current_stream(self._device))
        self._storing.wait_event(self._handover)
        with torch.cuda.stream(self._storing):
            for host, device in mirrors:
                host.copy_(device, non_blocking=True)
        self._stored[index].record(self._storing)
        self._turns[index], self._turn = self._turn, self._turn + 1

    def wait(self) -> None:
        self._storing.synchronize()
