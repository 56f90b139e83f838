"""Apply a lazy rule to just the rows that a sparse gradient has.

Those rows of the weight and of its state are gathered into small dense buffers. The step's ordinary kernels update the
buffers, under the same norm and skip flag as all other parameters, and the rows are then written back.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.backend import Operands
from fusestep.optim.groups import Groups
from fusestep.optim.sparse import SparseForm, mark_absent, mark_present, summed
from fusestep.optim.step.params import CheckedParam, StepParam
from fusestep.rules.laziness import is_always_lazy
from fusestep.tensor_check.markers import ABSENT
from fusestep.tensor_check.order import TensorOrder

#: Buffers are made smaller once they have been more than this many times too large, for this many steps in a row.
_SLACK, _PATIENCE = 4, 16
#: Buffers with no more elements than this cost less than a new plan.
_SMALL = 1 << 18


class SparseRows:
    """Follows the sparse gradients of a plan, and holds the buffers of those that are applied row by row.

    The tensor check sees of a sparse gradient only that it is not dense, so ``misfits`` checks the rest.
    """

    def __init__(self, order: TensorOrder, params: Sequence[StepParam]) -> None:
        self._order = order
        #: The index, the full check's result and the group of each parameter whose gradient is or must be sparse.
        self._watched = [
            (index, item.checked, item.group_index)
            for index, item in enumerate(params)
            if item.checked.sparse or is_always_lazy(item.checked.group_spec.rule)
        ]
        with torch.inference_mode(False):
            #: The buffers, by the index of the parameter.
            self.tables = {i: _RowBuffers(item) for i, item in enumerate(params) if item.checked.row_capacity}

    def __bool__(self) -> bool:
        return bool(self.tables)

    def misfits(self, groups: Groups) -> list[int]:
        """Return the indices of the parameters whose gradients, or options in ``groups``, now need another plan."""
        return [
            i
            for i, checked, group in self._watched
            if group >= len(groups) or not self._fits(i, checked, groups[group])
        ]

    def _fits(self, index: int, checked: CheckedParam, group: Mapping[str, Any]) -> bool:
        param = self._order.params[index]
        if param.grad is None:
            return True
        form = SparseForm.of(param, checked.group_spec.rule, group)
        return (
            form is not None
            and form == checked.sparse
            and (index not in self.tables or self.tables[index].suits(param.grad))
        )

    def gather(self, operands: Operands) -> None:
        """Put the buffers into ``operands``, filled with the rows that are present. On a GPU, this waits."""
        operands.addresses = operands.addresses.copy()  # the tensor check needs its own array unchanged
        order, tensors = self._order, operands.tensors
        for index, table in self.tables.items():
            positions = [order.parameter_of(index), *order.state_of(index)[1 : len(table.buffers)]]
            if (grad := tensors[order.gradient_of(index)]) is not None:
                table.gather(grad, [tensors[position] for position in positions])
            # Also without a gradient, since the kernels' table may keep these addresses for later steps.
            for position, buffer in zip(positions, table.buffers, strict=True):
                tensors[position], operands.addresses[position] = buffer, buffer.data_ptr()
            tensors[order.gradient_of(index)] = None if grad is None else table.gradient
            operands.addresses[order.gradient_of(index)] = ABSENT if grad is None else table.gradient.data_ptr()

    def scatter(self) -> None:
        """Write the rows back. After a skipped step they are as they were."""
        for table in self.tables.values():
            table.scatter()


class _RowBuffers:
    """Room for some rows of one parameter's gradient, and of its weight and state."""

    def __init__(self, item: StepParam) -> None:
        param, capacity = item.param, item.checked.row_capacity
        self._row_count = len(param)
        tensors = [param, *(item.state[key] for key in item.checked.state_spec.kernel_keys[1:])]
        self.buffers = [t.new_zeros(capacity, *self._as_rows(t).shape[1:], requires_grad=False) for t in tensors]
        self.gradient = torch.zeros_like(self.buffers[0], dtype=item.checked.grad_dtype)
        self._roomy_steps = 0
        #: The rows that were gathered, and each tensor with its filled part of a buffer.
        self._pending: tuple[Tensor, list[tuple[Tensor, Tensor]]] | None = None

    def suits(self, grad: Tensor) -> bool:
        """Return whether the buffers can hold this gradient's rows, and have not been far too large for long."""
        return self._most_rows(grad) <= len(self.gradient) and self._roomy_steps < _PATIENCE

    def gather(self, grad: Tensor, tensors: Sequence[Any]) -> None:
        is_roomy = _SLACK * self._most_rows(grad) < len(self.gradient) and self.gradient.numel() > _SMALL
        self._roomy_steps = self._roomy_steps + 1 if is_roomy else 0
        (rows,), values = summed(grad)
        mark_present(values, self.gradient[: len(rows)])
        if len(rows) < len(self.gradient):
            mark_absent(self.gradient[len(rows) :])
        pairs = [(self._as_rows(t), buffer[: len(rows)]) for t, buffer in zip(tensors, self.buffers, strict=True)]
        for tensor, part in pairs:
            torch.index_select(tensor, 0, rows, out=part)
        self._pending = rows, pairs

    def scatter(self) -> None:
        if self._pending is not None:
            (rows, pairs), self._pending = self._pending, None
            for tensor, part in pairs:
                tensor.index_copy_(0, rows, part)

    def _most_rows(self, grad: Tensor) -> int:
        return min(grad._nnz(), self._row_count)

    def _as_rows(self, tensor: Tensor) -> Tensor:
        """Return a view with the parameter's rows. The scales of 8-bit state are flat."""
        is_flat = tensor.ndim == 1 and len(tensor) != self._row_count
        return tensor.view(self._row_count, -1) if is_flat else tensor.detach()


def element_count(param: Tensor, rows: int) -> int:
    """Return how many real numbers so many of a parameter's rows hold."""
    return rows * math.prod(param.shape[1:]) * (2 if param.is_complex() else 1)
