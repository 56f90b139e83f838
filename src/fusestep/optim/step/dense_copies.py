"""Temporary copies of the tensors that a kernel cannot use where they are.

A kernel walks a parameter, its gradient and its state as flat arrays, side by side. That fails for a parameter with
gaps in its memory, and for a gradient that is sparse, or whose strides or ``DTensor`` placements are not those of its
parameter.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.backend import Operands
from fusestep.optim.checks import dense_strides, has_layout, is_dense
from fusestep.optim.sparse import write_dense
from fusestep.sharding import shards
from fusestep.tensor_check.order import TensorOrder


class _Copy(NamedTuple):
    #: The index of the parameter, and the position in the step's tensors of it or of its gradient.
    param: int
    position: int
    strides: tuple[int, ...]


class DenseCopies:
    """Knows which tensors of a plan need a copy on each step. It is false if none does, which is the usual case.

    Without ``with_gradients``, the gradients are left to the caller. So are the parameters at the indices ``by_rows``.
    Those at the indices ``sparse`` have sparse gradients, whenever they have any.
    """

    def __init__(
        self, order: TensorOrder, with_gradients: bool, sparse: Collection[int], by_rows: Collection[int]
    ) -> None:
        self._order = order
        self._copies: list[_Copy] = []
        #: The indices of the parameters whose gradients must first be redistributed, with a collective each.
        self.redistributed: list[int] = []
        #: The indices of the parameters that are copied, or whose dense gradients are.
        self.copied: list[int] = []
        for index, param in enumerate(order.params):
            if index in by_rows:
                continue
            shard, grad = shards.local(param), param.grad if with_gradients and param.grad is not None else param
            strides = dense_strides(shard)
            misplaced = not shards.placed_alike(param, grad)
            if misplaced:
                self.redistributed.append(index)
            copies_gradient = with_gradients and (
                misplaced or index in sparse or not has_layout(shards.local(grad), strides)
            )
            if copies_gradient:
                self._copies.append(_Copy(index, order.gradient_of(index), strides))
            if not is_dense(shard):
                self._copies.append(_Copy(index, order.parameter_of(index), strides))
            if not is_dense(shard) or (copies_gradient and index not in sparse):
                self.copied.append(index)

    def __bool__(self) -> bool:
        return bool(self._copies)

    def substitute(self, operands: Operands) -> list[tuple[Tensor, Tensor]]:
        """Put the copies into ``operands``. Return each copied parameter with its copy, to be written back later."""
        order = self._order
        operands.addresses = operands.addresses.copy()  # the tensor check needs its own array unchanged
        for index in self.redistributed:
            param: Any = order.params[index]
            grad = None if param.grad is None else shards.redistributed(param.grad, param)
            operands.tensors[order.gradient_of(index)] = grad
        to_write_back = []
        for index, position, strides in self._copies:
            tensor = operands.tensors[position]
            if tensor is not None and operands.tensors[order.gradient_of(index)] is not None:
                operands.tensors[position] = copy = dense_copy(tensor, strides)
                operands.addresses[position] = copy.data_ptr()
                if position == order.parameter_of(index):
                    operands.moved = True
                    to_write_back.append((tensor, copy))
        return to_write_back


def dense_copy(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Return a copy of a strided or sparse tensor, with these strides."""
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return write_dense(tensor, copy) if tensor.is_sparse else copy.copy_(tensor.detach())
