"""The stream on which CUDA graphs are captured, and the cuBLAS workspaces that those graphs point to.

torch gives cuBLAS a workspace for each thread and stream, and a graph holds its raw address. torch frees workspaces
without regard to such graphs: ``torch.compile`` frees those of all streams when it records a graph of its own, and
some releases free a stream's when any graph from that stream dies. So the workspaces are allocated from a pool that
is never released and serves nothing else. A freed workspace stays mapped there, and can only become the next
workspace. The stream is private, because a matrix product that other code ran on it would leave a workspace outside
that pool.

All graphs on a device therefore share their workspaces. They also share torch's record of the random offset. So
their replays must not overlap, whichever streams they run on.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence

import torch

from fusestep._compat.cuda import stop_allocating_to

#: Held during a trial replay, a capture or the launch of a graph, so that only one thread does any of them at a time.
GRAPH_LOCK = threading.RLock()


class CaptureStream:
    """A device's private stream for capturing, with the memory pool for its cuBLAS workspaces."""

    def __init__(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            self._pool, self.stream = torch.cuda.MemPool(), _new_stream()
        self._last_replay = torch.cuda.Event()
        self._failed_graphs: list[torch.cuda.CUDAGraph] = []

    def claim_workspaces(self) -> None:
        """Make torch allocate any missing workspace from the private pool.

        Call this right before each capture, with the garbage collector off.
        """
        device = self.stream.device
        with torch.cuda.stream(self.stream):
            square = torch.zeros(16, 16, device=device)
            with torch.cuda.use_mem_pool(self._pool, device):
                torch.addmm(square[0], square @ square, square)  # one product by cuBLAS, and one by cuBLASLt

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """Replay ``graph`` on the current stream, after the last replay on any stream. The host does not wait."""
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
        """Clean up after CUDA has rejected a capture.

        torch 2.11 acts as if the capture were still going on, and so refuses every random draw. Completing an empty
        capture with the same generators resets them.
        """
        self._failed_graphs.append(graph)  # kept alive, since the pinned-memory allocator still points to it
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
    """Create a stream on the current device. ``torch.cuda.Stream`` would hand out one of 32 shared ones."""
    try:
        from cuda.bindings import driver  # installed with torch's CUDA wheels for Linux
    except ImportError:
        driver = None
    if driver is None or torch.version.hip:
        return torch.cuda.Stream(priority=-1)  # a second set of 32, used for little but communication
    torch.cuda.synchronize()  # makes the device's context current in this thread
    status, handle = driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"no stream could be created ({status.name})")
    return torch.cuda.ExternalStream(int(handle))
