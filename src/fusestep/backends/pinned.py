"""Allocate pinned host memory of just the size needed, which is given back to the system when its tensors die.

torch's pinned allocator would round each size up to a power of two, and keep the memory in its cache afterwards.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fusestep._compat.cuda import pin, unpin
from fusestep.errors import OutOfHostMemory

_ALIGNMENT = 64


class _PinnedMap(mmap.mmap):
    """Anonymous memory that a GPU can copy to and from while the host does other work."""

    _address = 0

    def pin_for(self, device: torch.device) -> None:
        address = torch.frombuffer(self, dtype=torch.uint8).data_ptr()
        pin(address, len(self), device)
        self._address, self._device, self._process = address, device, os.getpid()

    def __del__(self) -> None:
        if self._address and self._process == os.getpid():  # a forked child, such as a data loader's, has no CUDA
            unpin(self._address, self._device)


_alive: weakref.WeakSet[_PinnedMap] = weakref.WeakSet()


def pinned_bytes() -> int:
    """Return the size of all that ``empty_like`` has allocated and that is still in use, in whole pages."""
    return sum(-(-len(memory) // mmap.PAGESIZE) * mmap.PAGESIZE for memory in _alive)


def empty_like(templates: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return a host tensor with the dtype, shape and strides of each dense template, pinned for copies to ``device``.

    Each has a storage of its own, but they share one allocation, which is freed with the last of them.
    """
    starts = [0, *itertools.accumulate(-(-t.nbytes // _ALIGNMENT) * _ALIGNMENT for t in templates)]
    memory = _PinnedMap(-1, starts[-1]) if starts[-1] else None
    if memory is not None:
        _alive.add(memory)
        if device.type == "cuda":
            memory.pin_for(device)
    tensors = []
    for template, start in zip(templates, starts, strict=False):
        tensor = torch.empty(0, dtype=template.dtype, device="cpu")
        if template.numel():
            tensor = torch.frombuffer(memory, dtype=template.dtype, count=template.numel(), offset=start)
        tensors.append(tensor.new_empty(0).set_(tensor.untyped_storage(), 0, template.shape, template.stride()))
    return tensors


def is_pinned_for(tensor: Tensor, device: torch.device) -> bool:
    """Return whether a tensor is as good as one from ``empty_like``."""
    return tensor.is_cpu and (device.type != "cuda" or not tensor.numel() or tensor.is_pinned())


def available_bytes() -> int | None:
    """Return how much host memory can be had without swapping, or ``None`` on a system without ``/proc``."""
    info, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if not info.exists():
        return None
    available = 1024 * int(info.read_text().partition("MemAvailable:")[2].split()[0])
    limit = container.read_text().strip() if container.exists() else "max"
    return available if limit == "max" else min(available, int(limit))


@contextlib.contextmanager
def allocating(needed: int) -> Iterator[None]:
    """A context in which to allocate ``needed`` bytes in all. It raises ``OutOfHostMemory`` if they cannot be had.

    It asks first, because Linux grants more memory than it has, and then kills the process that uses it.
    """

    def error(cause: str) -> OutOfHostMemory:
        return OutOfHostMemory(
            f"offload needs {needed / 2**30:,.2f} GiB ({needed:,} bytes) of pinned host memory, but {cause}. Free "
            'some, or need less with state_dtype=torch.int8 or master_weights="stochastic"; '
            "fusestep.estimate_memory compares the plans",
            needed=needed,
        )

    if needed and (available := available_bytes()) is not None and needed > available:
        raise error(f"only {available / 2**30:,.2f} GiB are available")
    try:
        yield
    except OSError as failure:
        raise error(f"the system refused it ({failure})") from failure
