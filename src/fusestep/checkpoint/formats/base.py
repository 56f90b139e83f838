"""The ``Reader`` and ``Writer`` interfaces of a single-file format, with shared helpers for checksums and tensors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.tensor_bytes import CHUNK
from fusestep.errors import DamagedCheckpoint

MAX_RANK = 64
#: A file is hashed this many bytes at a time.
_WINDOW = 16 << 20


class Checksum(NamedTuple):
    """The result of verifying one checksum: what it covers, the value in the file, and whether the data matches it."""

    name: str
    stored: int
    matches: bool


def refuse_damage(checksums: Sequence[Checksum]) -> None:
    """Raise ``DamagedCheckpoint`` if any checksum failed."""
    if failed := [checksum.name for checksum in checksums if not checksum.matches]:
        more = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        raise DamagedCheckpoint(
            f"it is damaged: the checksum fails for {failed[0]!r}{more}; use another copy or an earlier checkpoint"
        )


class Span(NamedTuple):
    """A named range of bytes in a file, with the checksum that the file stores for it."""

    name: str
    start: int
    end: int
    checksum: int


class Reader(ABC):
    """Reads one memory-mapped file, in three steps: the constructor, ``verify`` and ``contents``.

    The constructor checks the magic bytes, and any header against the size of the file. Each step raises
    ``DamagedCheckpoint`` for malformed bytes, and ``UnsupportedFormat`` for another kind of file or a newer version.
    Error messages speak of the file as "it", because ``files.errors_about`` puts the path in front of them.
    """

    #: The format's name in error messages, such as "a safetensors file".
    title: ClassVar[str]
    #: The format's name and version, as ``fusestep inspect`` reports them.
    format: str
    version: int | None = None

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data = path, data
        self._address: int = np.frombuffer(data, dtype=np.uint8).ctypes.data

    @property
    def size(self) -> int:
        return len(self.data)

    @staticmethod
    @abstractmethod
    def recognises(data: mmap.mmap) -> bool:
        """Return whether the file's first bytes are those of this format."""

    @abstractmethod
    def verify(self) -> list[Checksum]:
        """Compute every checksum and return the results, failed ones included. This reads the whole file."""

    @abstractmethod
    def contents(self) -> Contents:
        """Return what the file holds. Trust the result only if every checksum of ``verify`` matched."""

    def check_spans(self, spans: Sequence[Span], digest: Callable[[Iterable[memoryview]], int]) -> list[Checksum]:
        """Verify each span with ``digest``, which is given its bytes in pieces.

        Large spans are hashed in threads, so ``digest`` should release the GIL.
        """
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            large = {s: pool.submit(digest, self._windows(s)) for s in spans if s.end - s.start >= CHUNK // 4}
            computed = [large[span].result() if span in large else digest(self._windows(span)) for span in spans]
        return [Checksum(s.name, s.checksum, s.checksum == value) for s, value in zip(spans, computed, strict=True)]

    def _windows(self, span: Span) -> Iterator[memoryview]:
        for start in range(span.start, span.end, _WINDOW):
            end = min(start + _WINDOW, span.end)
            yield memoryview(self.data)[start:end]
            self._release(start, end)

    def scan(self, tensor: Tensor) -> Iterator[Tensor]:
        """Yield the elements of a tensor of ``contents`` in flat pieces, keeping only the current one in memory."""
        for piece in flat_pieces(tensor):
            yield piece
            if self.holds(piece):
                start = piece.data_ptr() - self._address
                self._release(start, start + piece.nbytes)

    def holds(self, tensor: Tensor) -> bool:
        """Return whether a tensor is a view of this file."""
        return 0 <= tensor.data_ptr() - self._address < self.size

    def _release(self, start: int, end: int) -> None:
        """Take a range of the file out of this process's memory. It is mapped in again if it is used again."""
        if sys.platform != "win32" and end - start >= mmap.PAGESIZE:
            start -= start % mmap.PAGESIZE
            with contextlib.suppress(OSError):  # locked memory cannot be released
                self.data.madvise(mmap.MADV_DONTNEED, start, end - start)

    @functools.cached_property
    def _buffer(self) -> ctypes.Array[ctypes.c_char]:
        """The map as a buffer that torch accepts without a warning, even if the map is read-only."""
        buffer = (ctypes.c_char * self.size).from_address(self._address)
        vars(buffer)["owner"] = memoryview(self.data)  # keeps the map open for as long as a tensor uses it
        return buffer

    def tensor(self, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """Return the tensor at byte ``start``: a view of the file, or a copy if its bytes are not aligned.

        The caller must have checked that the bytes lie inside the file.
        """
        count = math.prod(shape)
        if not count:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        if start % dtype.itemsize:
            return self.tensor(start, torch.uint8, [count * dtype.itemsize]).clone().view(dtype).view(tuple(shape))
        return torch.frombuffer(self._buffer, dtype=dtype, count=count, offset=start).view(tuple(shape))


class Writer(ABC):
    """Writes one file, in two steps, so that contents can be refused before any file is created."""

    @abstractmethod
    def __init__(self, contents: Contents) -> None:
        """Raise ``UnsupportedContent`` if the format cannot hold ``contents``. Leave reading tensors to ``write``."""

    @abstractmethod
    def write(self, file: BinaryIO) -> None:
        """Write the contents to an empty file."""


def flat_pieces(tensor: Tensor) -> Sequence[Tensor]:
    """Split a tensor's elements into small flat pieces, in the order that they have in memory."""
    dimensions = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tuple(tensor.detach().permute(dimensions).reshape(-1).split(1 << 20))


def is_shape(shape: object) -> TypeGuard[list[int]]:
    """Return whether a value from a file is a shape that torch could allocate, given enough memory."""
    if not isinstance(shape, list) or len(shape) > MAX_RANK:
        return False
    return all(type(size) is int and size >= 0 for size in shape) and math.prod(max(s, 1) for s in shape) < 2**56
