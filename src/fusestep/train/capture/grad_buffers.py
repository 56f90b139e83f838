"""Keep one set of gradients on the GPU, however many graphs a captured function has.

Each gradient has a *buffer* at a fixed address. The first graph in a pool needs no copy: the tensors in which it
computes its gradients become the buffers, and later graphs are captured around them. Those copy each gradient into its
buffer soon after it is finished.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep.graph.recorder import tensor_id


class GradientSlot(NamedTuple):
    """A parameter's gradient in one dtype and layout."""

    param_id: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, param: Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> GradientSlot:
        return cls(tensor_id(param), param.shape, strides, dtype, param.device)


class GradBuffers:
    """The buffers that the players of one captured function share. Each is freed with the last player that uses it."""

    def __init__(self) -> None:
        self._buffers: weakref.WeakValueDictionary[GradientSlot, Tensor] = weakref.WeakValueDictionary()

    def buffer(self, slot: GradientSlot) -> Tensor:
        """Return the slot's buffer, allocating it if need be."""
        if (buffer := self._buffers.get(slot)) is None:
            buffer = self.adopt(
                slot, torch.empty_strided(slot.shape, slot.strides, dtype=slot.dtype, device=slot.device)
            )
        return buffer

    def adopt(self, slot: GradientSlot, tensor: Tensor) -> Tensor:
        """Make ``tensor`` the slot's buffer, and return it."""
        self._buffers[slot] = tensor
        return tensor

    @contextlib.contextmanager
    def making_room(self, params: Iterable[Tensor]) -> Iterator[None]:
        """A context in which these parameters' gradients wait in host memory, where that frees memory on a GPU.

        They are not dropped, since only a recording that has yet to be verified says that the step will not read them.
        """
        buffers = set(map(id, self._buffers.values()))
        on_host: list[tuple[Tensor, Tensor]] = []
        try:
            for param in params:
                if (
                    param.grad is not None
                    and param.is_cuda
                    and id(param.grad) not in buffers
                    and owns_storage(param.grad)
                ):
                    on_host.append((param, param.grad.cpu()))
                    param.grad = None
            yield
        finally:
            for param, grad in on_host:
                param.grad = grad.to(param.device)


def owns_storage(tensor: Tensor) -> bool:
    """Return whether a tensor has its memory to itself, rather than being a view of a larger one."""
    return tensor.layout is torch.strided and tensor.untyped_storage().nbytes() == tensor.nbytes
