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

from fusestep.backends import selection
from fusestep.backends.backend import Operands, RowMover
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
        """Put the buffers into ``operands``, filled with the rows that are present."""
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
        param, self._capacity = item.param, item.checked.row_capacity
        self._row_count = len(param)
        tensors = [param, *(item.state[key] for key in item.checked.state_spec.kernel_keys[1:])]
        self.buffers = [t.new_zeros(self._capacity, *_as_rows(t, self._row_count).shape[1:]) for t in tensors]
        self.gradient = torch.zeros_like(self.buffers[0], dtype=item.checked.grad_dtype)
        self._roomy_steps = 0
        self._in_torch = _TorchRowMover(self._row_count, self.gradient, self.buffers)
        self._kernels = None
        if param.is_contiguous() and not param.is_complex():
            self._kernels = selection.backend_for(param.device).row_mover(self._row_count, self.gradient, self.buffers)
        #: The mover that has gathered rows, and has yet to write them back.
        self._pending: RowMover | None = None

    def suits(self, grad: Tensor) -> bool:
        """Return whether the buffers can hold this gradient's rows, and have not been far too large for long."""
        return min(grad._nnz(), self._row_count) <= self._capacity and self._roomy_steps < _PATIENCE

    def gather(self, grad: Tensor, tensors: Sequence[Any]) -> None:
        count = grad._nnz()
        is_roomy = _SLACK * count < self._capacity and self.gradient.numel() > _SMALL
        self._roomy_steps = self._roomy_steps + 1 if is_roomy else 0
        # With more indices than the table has rows, the repeats must be added up before they fit.
        mover = self._kernels if self._kernels and count <= self._row_count else self._in_torch
        mover.gather(grad, tensors)
        self._pending = mover

    def scatter(self) -> None:
        mover, self._pending = self._pending, None
        if mover is not None:
            mover.scatter()


class _TorchRowMover(RowMover):
    """Moves rows with torch's operators. On a GPU it waits, to learn how many distinct ones there are."""

    def __init__(self, row_count: int, gradient: Tensor, buffers: Sequence[Tensor]) -> None:
        self._row_count, self._gradient, self._buffers = row_count, gradient, buffers

    def gather(self, grad: Tensor, tables: Sequence[Tensor]) -> None:
        (self._rows,), values = summed(grad)
        count = len(self._rows)
        mark_present(values, self._gradient[:count])
        mark_absent(self._gradient[count:])
        self._pairs = [(_as_rows(t, self._row_count), b[:count]) for t, b in zip(tables, self._buffers, strict=True)]
        for table, part in self._pairs:
            torch.index_select(table, 0, self._rows, out=part)

    def scatter(self) -> None:
        pairs, self._pairs = self._pairs, []  # the state must not stay alive through these
        for table, part in pairs:
            table.index_copy_(0, self._rows, part)


def _as_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Return a view with the parameter's rows. The scales of 8-bit state are flat."""
    is_flat = tensor.ndim == 1 and len(tensor) != row_count
    return tensor.view(row_count, -1) if is_flat else tensor.detach()


def element_count(param: Tensor, rows: int) -> int:
    """Return how many real numbers so many of a parameter's rows hold."""
    return rows * math.prod(param.shape[1:]) * (2 if param.is_complex() else 1)
