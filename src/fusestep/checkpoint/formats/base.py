"""What every format offers, and the moving of tensors' bytes that they share."""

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
    name: str
    stored: int
    matches: bool


def refuse_damage(checksums: Sequence[Checksum]) -> None:
    if failed := [checksum.name for checksum in checksums if not checksum.matches]:
        more = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        raise DamagedCheckpoint(
            f"it is damaged: the checksum fails for {failed[0]!r}{more}; use another copy or an earlier checkpoint"
        )


class Span(NamedTuple):
    """Bytes of a file, with the checksum that it gives for them."""

    name: str
    start: int
    end: int
    checksum: int


class Reader(ABC):
    """The constructor checks the header against the size of the file."""

    title: ClassVar[str]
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
            pieces = [view[span.start : span.end] for span in spans]
            large = {i: pool.submit(digest, piece) for i, piece in enumerate(pieces) if len(piece) >= CHUNK // 4}
            computed = [large[i].result() if i in large else digest(piece) for i, piece in enumerate(pieces)]
        return [Checksum(s.name, s.checksum, s.checksum == value) for s, value in zip(spans, computed, strict=True)]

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


def is_shape(shape: object) -> TypeGuard[list[int]]:
    """Whether torch can make a tensor of it, given the memory."""
    if not isinstance(shape, list) or len(shape) > MAX_RANK:
        return False
    return all(type(size) is int and size >= 0 for size in shape) and math.prod(max(s, 1) for s in shape) < 2**56
