"""What every format offers, and the moving of tensors' bytes that they share."""

from __future__ import annotations

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple

import torch
from torch import Tensor

from fusestep.checkpoint.contents import Contents

#: Small enough to stay in cache between the copy, the hash and the write.
_CHUNK = 2 << 20
MAX_RANK = 64


class Checksum(NamedTuple):
    name: str
    stored: int
    matches: bool


class Span(NamedTuple):
    """Bytes of a file, with the checksum that it gives for them."""

    name: str
    start: int
    end: int
    checksum: int


class Reader(ABC):
    """The constructor checks the header against the size of the file."""

    title: ClassVar[str]
    suffix: ClassVar[str]
    format: str
    version: int | None = None

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data = path, data

    @staticmethod
    @abstractmethod
    def recognises(data: mmap.mmap) -> bool:
        """Whether the first bytes are this format's."""

    @abstractmethod
    def verify(self) -> list[Checksum]:
        """Read the whole file."""

    @abstractmethod
    def contents(self) -> Contents:
        """Not to be used before ``verify`` has passed."""

    def check_spans(self, spans: Sequence[Span], digest: Callable[[memoryview], int]) -> list[Checksum]:
        """Large spans go to other threads, so ``digest`` should release the interpreter's lock."""
        view = memoryview(self.data)
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            large = {s: pool.submit(digest, view[s.start : s.end]) for s in spans if s.end - s.start >= _CHUNK // 4}
            small = {s: digest(view[s.start : s.end]) for s in spans if s not in large}
        return [
            Checksum(s.name, s.checksum, s.checksum == (large[s].result() if s in large else small[s])) for s in spans
        ]

    def tensor(self, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """A view of bytes that are known to be there, or a copy if they are not aligned."""
        count = math.prod(shape)
        if not count:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        if start % dtype.itemsize:
            return self.tensor(start, torch.uint8, [count * dtype.itemsize]).clone().view(dtype).view(tuple(shape))
        return torch.frombuffer(self.data, dtype=dtype, count=count, offset=start).view(tuple(shape))


class Writer(ABC):
    """The constructor refuses what the format cannot hold. Tensors are read only by ``write``."""

    @abstractmethod
    def __init__(self, contents: Contents) -> None: ...

    @abstractmethod
    def write(self, file: BinaryIO) -> None: ...


def is_shape(shape: object) -> bool:
    """Whether torch can make a tensor of it, given the memory."""
    if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK:
        return False
    return all(type(size) is int and size >= 0 for size in shape) and math.prod(max(s, 1) for s in shape) < 2**56


class Staging:
    """Brings tensors of any device and layout to the host, through one small buffer."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        listed = list(tensors)
        size = min(max([16, *(tensor.nbytes for tensor in listed)]), _CHUNK)
        pinned = any(tensor.is_cuda for tensor in listed)
        with torch.inference_mode(False):
            self._buffer = torch.empty(-(-size // 16) * 16, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._bytes = self._buffer.numpy().data

    def chunks(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Iterator[memoryview]:
        """The row-major bytes. Each chunk is valid until the next, and nothing else can change it."""
        dtype = dtype or tensor.dtype
        room = self._buffer.view(dtype)
        for piece in _pieces(tensor.detach(), len(room)):
            room[: piece.numel()].view(piece.shape).copy_(piece)
            yield self._bytes[: piece.numel() * dtype.itemsize]


def _pieces(tensor: Tensor, limit: int) -> Iterable[Tensor]:
    """Views of at most ``limit`` elements, in row-major order."""
    if tensor.numel() <= limit:
        return [tensor] if tensor.numel() else []
    if tensor.is_contiguous():
        return list(tensor.view(-1).split(limit))
    if rows := limit // tensor[0].numel():
        return list(tensor.split(rows))
    return (piece for row in tensor for piece in _pieces(row, limit))
