"""The stream on which CUDA graphs are captured, and the memory of cuBLAS's workspaces there.

torch gives cuBLAS a workspace for each thread and stream, and a graph holds its bare address. torch frees it without
regard to those graphs: ``torch.compile`` does for all streams when it records one of its own, and some releases do
for a stream when any graph from it dies. So the workspaces come from a pool that lasts for good and serves nothing
else. A freed one stays mapped there, and can become only the next workspace.
"""

from __future__ import annotations

import functools

import torch


class CaptureStream:
    def __init__(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            self.stream, self._pool = torch.cuda.Stream(), torch.cuda.MemPool()

    def claim_workspaces(self) -> None:
        """Call it right before each capture, with the garbage collector off. It replaces any that were freed."""
        device = self.stream.device
        with torch.cuda.stream(self.stream):
            square = torch.zeros(16, 16, device=device)
            with torch.cuda.use_mem_pool(self._pool, device):
                torch.addmm(square[0], square @ square, square)  # one product by cuBLAS, and one by cuBLASLt


@functools.cache
def capture_stream(device: torch.device) -> CaptureStream:
    return CaptureStream(device)
