"""Load and compile generated Triton source, and copy the table to the GPU without waiting for it."""

from __future__ import annotations

import functools
import linecache
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from fusestep._compat import names
from fusestep._compat.cuda import current_stream
from fusestep._compat.triton_launcher import direct_launcher, public_launcher
from fusestep.errors import RecordingError

#: Triton's compiler options. Multiply-adds are not fused: every back end, and the aligned and unaligned branches of a
#: kernel, must round alike.
OPTIONS = {"enable_fp_fusion": False}

#: The arguments that all of a step's kernels take, and those of them that are integers.
COUNTS = ["sum_count", "entry_count", "first_block"]
ARGUMENTS = ", ".join(["scalars", "entries", "jobs", "owners", "control", "sums", *COUNTS])

#: A function that launches a kernel. It takes the number of Triton programs, then the kernel's arguments.
Launch = Callable[..., None]
#: Makes such a function. ``triton_problem`` chooses another if this one does not fit the installed Triton.
_launcher = direct_launcher


@functools.cache
def load(source: str) -> dict[str, Any]:
    """Execute generated source, and return its globals.

    Triton reads a kernel's text back with ``inspect``, so the source is put in ``linecache`` under a made-up file name.
    """
    file = f"<fusestep kernels {xxhash.xxh3_64_hexdigest(source.encode())}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    return namespace


def compile_kernel(kernel: Any, warps: int, device: torch.device, examples: Sequence[Any], **options: Any) -> Launch:
    """Compile and load a kernel for arguments like ``examples``, and return a function that launches it.

    Launches go to the current stream, and skip Triton's analysis of the arguments.
    """
    with torch.cuda.device(device):
        compiled = kernel.warmup(*examples, grid=(1,), num_warps=warps, **OPTIONS, **options)
        return _launcher(compiled, device.index)


#: A kernel that does nothing, with the signature of a step's kernels. They then reuse the launcher that Triton builds.
_TRIAL = f"""
import triton

@triton.jit(do_not_specialize={COUNTS})
def fusestep_trial({ARGUMENTS}):
    pass
"""


def triton_problem(device: torch.device) -> str | None:
    """Build and launch a kernel, and return why that failed, if it did. The usual cause is a missing C compiler."""
    global _launcher
    refuse_capture()
    dtypes = torch.float64, torch.int64, torch.int64, torch.int32, torch.float64, torch.float64
    arguments = [*(torch.empty(1, dtype=dtype, device=device) for dtype in dtypes), *[0] * len(COUNTS)]
    try:
        kernel = load(_TRIAL)["fusestep_trial"]
        try:
            compile_kernel(kernel, 1, device, arguments)(1, *arguments)
            return None
        except (AttributeError, TypeError) as error:
            _launcher, change = public_launcher, str(error)
            compile_kernel(kernel, 1, device, arguments)(1, *arguments)
    except Exception as error:
        return f"Triton cannot run a kernel here ({type(error).__name__}: {str(error).strip()[:300]})"
    names.warn(f"this Triton launches kernels in another way ({change})", "each step takes some microseconds longer")
    return None


def has_descriptors(device: torch.device) -> bool:
    """Return whether the GPU can copy tiles through tensor descriptors (TMA), as NVIDIA's can from Hopper on."""
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)


def refuse_capture() -> None:
    """Raise if a CUDA graph is being captured.

    A table that is set up during a capture would exist only once the graph had run, and each replay would reset it.
    """
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RecordingError(
            "a step cannot be set up while a CUDA graph is being captured; "
            "take one step with the same parameters and kinds of gradient first"
        )


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to the device, without waiting for the device."""
    return tensor.pin_memory().to(device, non_blocking=True)


class TableUploader:
    """Copies the host's table, ``words``, to ``target`` on the GPU, without waiting for the device.

    Most steps send only the first ``head`` words. The host can run many steps ahead, and a pinned buffer must not
    change while its copy is pending. So the buffers take turns, and a new one is added whenever the oldest is still in
    use.

    The uploader also keeps ``target`` and ``scratch`` from being reused while any stream or CUDA graph may need them.
    """

    def __init__(self, words: Tensor, head: int, target: Tensor, scratch: Sequence[Tensor]) -> None:
        self._whole, self._whole_target = words, target
        self._head, self._index = words[:head].numpy(), target.device.index
        #: Queues the copy of a pinned buffer to the head of ``target``.
        self.copy_head: Callable[[Tensor], object] = functools.partial(target[:head].copy_, non_blocking=True)
        self._scratch = [target, *scratch]
        self._stream_handle = current_stream(self._index)
        self._stream = torch.cuda.current_stream(self._index)
        self._pending: deque[_PinnedBuffer] = deque()
        self._free: _PinnedBuffer | None = None

    def hold(self, tensor: Tensor) -> None:
        """Add a tensor to the scratch memory, which must outlast the work of every stream and graph that uses it."""
        self._scratch.append(tensor)

    def send(self, whole: bool) -> None:
        """Queue a copy of the table's head on the current stream. With ``whole``, send the entries too."""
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
        self.copy_head(buffer.tensor)
        self._sent = buffer

    def finish(self) -> None:
        """Record the end of the last copy and choose the next buffer, while the device is busy with the kernels."""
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
    """A pinned tensor, its NumPy view, and an event that tells when its last copy to the device is done."""

    tensor: Tensor
    array: Any
    copied: torch.cuda.Event


#: The pinned buffers and scratch memory that CUDA graphs use. They are never freed, because a replay uses them again
#: and nothing tells us when a graph dies.
_kept_for_graphs: list[tuple[Tensor, list[Tensor]]] = []
