"""The stream on which CUDA graphs are captured, and the memory of cuBLAS's workspaces there.

torch gives cuBLAS a workspace for each thread and stream, and a graph holds its bare address. torch frees it without
regard to those graphs: ``torch.compile`` does for all streams when it records one of its own, and some releases do
for a stream when any graph from it dies. So the workspaces come from a pool that lasts for good and serves nothing
else. A freed one stays mapped there, and can become only the next workspace. The stream is ours alone, since a
product that other code ran on it would leave a workspace outside that pool.

All graphs on a device thus share their workspaces, and they share torch's record of the random offset too. So
their replays take turns, whichever streams they are on.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence

import torch

from fusestep._compat.cuda import stop_allocating_to

#: One thread at a time tries a recording, captures graphs or launches one.
GRAPH_LOCK = threading.RLock()


class CaptureStream:
    def __init__(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            self._pool, self.stream = torch.cuda.MemPool(), _new_stream()
        self._last_replay = torch.cuda.Event()
        self._failed_graphs: list[torch.cuda.CUDAGraph] = []

    def claim_workspaces(self) -> None:
        """Call it right before each capture, with the garbage collector off. It replaces any that were freed."""
        device = self.stream.device
        with torch.cuda.stream(self.stream):
            square = torch.zeros(16, 16, device=device)
            with torch.cuda.use_mem_pool(self._pool, device):
                torch.addmm(square[0], square @ square, square)  # one product by cuBLAS, and one by cuBLASLt

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """On the current stream, after the last replay on any stream. The host does not wait for the device."""
        stream = torch.cuda.current_stream(self.stream.device_index)
        with GRAPH_LOCK:
            self._last_replay.wait(stream)
            try:
                graph.replay()
            finally:
                self._last_replay.record(stream)

    def recover(
        self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int], generators: Sequence[torch.Generator]
    ) -> None:
        """After CUDA has rejected a capture, torch 2.11 acts as if it went on, and so refuses every random draw."""
        self._failed_graphs.append(graph)  # the allocator of pinned memory keeps its address
        stop_allocating_to(pool, self.stream.device_index)
        empty = torch.cuda.CUDAGraph()
        for generator in generators:
            empty.register_generator_state(generator)
        with torch.cuda.stream(self.stream):
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()


@functools.cache
def capture_stream(device: torch.device) -> CaptureStream:
    return CaptureStream(device)


def _new_stream() -> torch.cuda.Stream:
    """A new one on the current device. ``torch.cuda.Stream`` would hand out the same 32 in turn."""
    try:
        from cuda.bindings import driver  # which torch's CUDA wheels for Linux bring along
    except ImportError:
        driver = None
    if driver is None or torch.version.hip:
        return torch.cuda.Stream(priority=-1)  # another 32, on which little but communication runs
    torch.cuda.synchronize()  # makes the device's context current in this thread
    status, handle = driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"no stream could be created ({status.name})")
    return torch.cuda.ExternalStream(int(handle))
