"""What the CUDA back end asks of Triton and of the device."""

from __future__ import annotations

import functools
import linecache
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from fusestep._compat.cuda import current_stream
from fusestep._compat.triton_launcher import direct_launcher
from fusestep.errors import RecordingError

#: No fused multiply-add: every back end, and both branches of a kernel, must round alike.
OPTIONS = {"enable_fp_fusion": False}

#: Takes the number of programs, then the kernel's arguments.
Launch = Callable[..., None]


@functools.cache
def load(source: str) -> dict[str, Any]:
    """Execute generated source. Triton reads a kernel's text back, so it is given a file name."""
    file = f"<fusestep kernels {xxhash.xxh3_64_hexdigest(source.encode())}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    return namespace


def compile_kernel(kernel: Any, warps: int, device: torch.device, examples: Sequence[Any], **options: Any) -> Launch:
    """Compile and load now. Launches go to the current stream and skip Triton's argument analysis."""
    with torch.cuda.device(device):
        compiled = kernel.warmup(*examples, grid=(1,), num_warps=warps, **OPTIONS, **options)
        return direct_launcher(compiled, device.index)


def has_descriptors(device: torch.device) -> bool:
    """Whether the GPU can copy tiles by descriptor, as NVIDIA's can from Hopper on."""
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)


def refuse_capture() -> None:
    """What is set up during a capture would exist only once the graph had run, and be reset by each replay."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RecordingError(
            "a step cannot be set up while a CUDA graph is being captured; "
            "take one step with the same parameters and kinds of gradient first"
        )


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on the device, made without waiting for it."""
    return tensor.pin_memory().to(device, non_blocking=True)


class TableUploader:
    """Sends a host table's first ``head`` words, or all of it, to the device without waiting.

    The host runs many steps ahead, and a pinned buffer must not change while its copy is pending. So
    buffers take turns, and another joins them whenever the oldest is still in use.
    """

    def __init__(self, words: Tensor, head: int, target: Tensor, scratch: Sequence[Tensor]) -> None:
        self._whole, self._whole_target = words, target
        self._head, self._head_target, self._index = words[:head].numpy(), target[:head], target.device.index
        self._scratch = [target, *scratch]
        self._stream_handle = current_stream(self._index)
        self._stream = torch.cuda.current_stream(self._index)
        self._pending: deque[_PinnedBuffer] = deque()
        self._free: _PinnedBuffer | None = None

    def hold(self, tensor: Tensor) -> None:
        """Add to the scratch memory, which must outlast the work of every stream and CUDA graph that uses it."""
        self._scratch.append(tensor)

    def send(self, whole: bool) -> None:
        if current_stream(self._index) != self._stream_handle:
            self._stream_handle = current_stream(self._index)
            self._stream = torch.cuda.current_stream(self._index)
            for tensor in self._scratch:
                tensor.record_stream(self._stream)
        if whole:
            pinned = self._whole.pin_memory()
            self._whole_target.copy_(pinned, non_blocking=True)
            if torch.cuda.is_current_stream_capturing():
                _kept_for_graphs.append((pinned, self._scratch))
        buffer, self._free = self._free or self._new_buffer(), None
        buffer.array[:] = self._head
        self._head_target.copy_(buffer.tensor, non_blocking=True)
        self._sent = buffer

    def finish(self) -> None:
        """Choose the next buffer now, while the device is busy."""
        if torch.cuda.is_current_stream_capturing():
            _kept_for_graphs.append((self._sent.tensor, self._scratch))
            return
        self._sent.copied.record(self._stream)
        self._pending.append(self._sent)
        self._free = self._pending.popleft() if self._pending[0].copied.query() else None

    def _new_buffer(self) -> _PinnedBuffer:
        tensor = torch.empty(len(self._head), dtype=torch.int64, device="cpu", pin_memory=True)
        return _PinnedBuffer(tensor, tensor.numpy(), torch.cuda.Event())


class _PinnedBuffer(NamedTuple):
    tensor: Tensor
    array: Any
    copied: torch.cuda.Event


#: A CUDA graph replays the copy and the kernels, and nothing tells us when it dies.
_kept_for_graphs: list[tuple[Tensor, list[Tensor]]] = []
