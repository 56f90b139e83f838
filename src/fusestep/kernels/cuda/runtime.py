"""What the CUDA back end asks of Triton and of the device."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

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


def compile_kernel(kernel: Any, warps: int, device: torch.device, examples: Sequence[Any]) -> Launch:
    """Compile and load now. Launches go to the current stream and skip Triton's argument analysis."""
    with torch.cuda.device(device):
        compiled = kernel.warmup(*examples, grid=(1,), num_warps=warps, **OPTIONS)
        compiled[(1, 1, 1)]  # indexing loads the module

    def launch(programs: int, *arguments: Any) -> None:
        if torch.cuda.current_device() == device.index:
            compiled[(programs, 1, 1)](*arguments)
        else:
            with torch.cuda.device(device):
                compiled[(programs, 1, 1)](*arguments)

    return launch


def upload(words: Tensor, device: torch.device) -> Tensor:
    """A copy on the device, made without waiting for it."""
    return words.pin_memory().to(device, non_blocking=True)


class Channel:
    """Sends a host table to the same device memory on every step, without waiting.

    The host runs many steps ahead, so each copy needs a pinned buffer of its own. torch's pinned
    allocator hands a buffer out again only when its copy has finished.
    """

    def __init__(self, target: Tensor, scratch: Sequence[Tensor]) -> None:
        self._target = target
        self._scratch = [target, *scratch]
        self._streams = {torch.cuda.current_stream(target.device)}

    def send(self, words: Tensor) -> None:
        stream = torch.cuda.current_stream(self._target.device)
        if stream not in self._streams:
            self._streams.add(stream)
            for tensor in self._scratch:
                tensor.record_stream(stream)
        staging = torch.empty(words.shape, dtype=words.dtype, device="cpu", pin_memory=True)
        staging.numpy()[:] = words.numpy()
        self._target.copy_(staging, non_blocking=True)
        if torch.cuda.is_current_stream_capturing():
            _captured.append((staging, self._scratch))


#: A CUDA graph replays the copy and the kernels, and nothing tells us when it dies.
_captured: list[tuple[Tensor, list[Tensor]]] = []
