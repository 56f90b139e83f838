"""The ``Reader`` and ``Writer`` interfaces of a single-file format, with shared helpers for checksums and tensors."""

from __future__ import annotations

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple, TypeGuard

import torch
from torch import Tensor

from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.tensor_bytes import CHUNK
from fusestep.errors import DamagedCheckpoint

MAX_RANK = 64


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

    def check_spans(self, spans: Sequence[Span], digest: Callable[[memoryview], int]) -> list[Checksum]:
        """Verify each span with ``digest``. Large spans are hashed in threads, so ``digest`` should release the GIL."""
        view = memoryview(self.data)
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            pieces = [view[span.start : span.end] for span in spans]
            large = {i: pool.submit(digest, piece) for i, piece in enumerate(pieces) if len(piece) >= CHUNK // 4}
            computed = [large[i].result() if i in large else digest(piece) for i, piece in enumerate(pieces)]
        return [Checksum(s.name, s.checksum, s.checksum == value) for s, value in zip(spans, computed, strict=True)]

    def tensor(self, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """Return the tensor at byte ``start``: a view of the file, or a copy if its bytes are not aligned.

        The caller must have checked that the bytes lie inside the file.
        """
        count = math.prod(shape)
        if not count:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        if start % dtype.itemsize:
            return self.tensor(start, torch.uint8, [count * dtype.itemsize]).clone().view(dtype).view(tuple(shape))
        return torch.frombuffer(self.data, dtype=dtype, count=count, offset=start).view(tuple(shape))


class Writer(ABC):
    """Writes one file, in two steps, so that contents can be refused before any file is created."""

    @abstractmethod
    def __init__(self, contents: Contents) -> None:
        """Raise ``UnsupportedContent`` if the format cannot hold ``contents``. Leave reading tensors to ``write``."""

    @abstractmethod
    def write(self, file: BinaryIO) -> None:
        """Write the contents to an empty, seekable file."""


def is_shape(shape: object) -> TypeGuard[list[int]]:
    """Return whether a value from a file is a shape that torch could allocate, given enough memory."""
    if not isinstance(shape, list) or len(shape) > MAX_RANK:
        return False
    return all(type(size) is int and size >= 0 for size in shape) and math.prod(max(s, 1) for s in shape) < 2**56
