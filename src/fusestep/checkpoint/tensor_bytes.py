"""Bring the bytes of any tensor to the host, a chunk at a time, to hash or write them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fusestep.optim.checks import is_dense

#: The most bytes in a chunk. Small enough to stay in cache between the copy, the hash and the write.
CHUNK = 2 << 20


class HostBuffer:
    """One small host buffer, through which tensors of any device and layout are read as bytes."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        all_tensors = list(tensors)
        size = min(max([16, *(tensor.nbytes for tensor in all_tensors)]), CHUNK)
        pinned = any(tensor.is_cuda for tensor in all_tensors)
        with torch.inference_mode(False):
            self._buffer = torch.empty(-(-size // 16) * 16, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._bytes, self._address = self._buffer.numpy().data, self._buffer.data_ptr()

    def chunks(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Iterator[memoryview]:
        """Yield the tensor's bytes in row-major order, converted to ``dtype`` if one is given.

        Each chunk is a copy, so it cannot change between its hash and its write. It is valid until the next one.
        """
        dtype = dtype or tensor.dtype
        if tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous() and is_dense(tensor):
            start, size, buffer_size = tensor.data_ptr(), tensor.nbytes, len(self._bytes)
            for done in range(0, size, buffer_size):
                count = min(buffer_size, size - done)
                ctypes.memmove(self._address, start + done, count)  # unlike copy_, uses none of torch's threads
                yield self._bytes[:count]
            return
        buffer = self._buffer.view(dtype)
        for piece in _pieces(tensor.detach(), len(buffer)):
            buffer[: piece.numel()].view(piece.shape).copy_(piece)
            yield self._bytes[: piece.numel() * dtype.itemsize]


def _pieces(tensor: Tensor, limit: int) -> Iterable[Tensor]:
    """Split ``tensor`` into views of at most ``limit`` elements, in row-major order."""
    if tensor.numel() <= limit:
        return [tensor] if tensor.numel() else []
    if tensor.is_contiguous():
        return list(tensor.view(-1).split(limit))
    if rows := limit // tensor[0].numel():
        return list(tensor.split(rows))
    return (piece for row in tensor for piece in _pieces(row, limit))
