"""Turn a sparse gradient into dense values that a kernel can read.

An element that the gradient lacks becomes ``-0.0``, and a zero that it has becomes ``+0.0``. Arithmetic and the norm
treat both alike, and an always lazy rule's kernel leaves the former alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.compiler import codes
from fusestep.compiler.formats import Storage
from fusestep.rules.laziness import is_always_lazy, is_lazy_under
from fusestep.rules.rule import Rule


class SparseForm(NamedTuple):
    """What a plan assumes of a sparse gradient."""

    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    #: Whether it has whole rows, and the rule is lazy.
    by_rows: bool

    @classmethod
    def of(cls, param: Tensor, rule: Rule, group: Mapping[str, Any]) -> SparseForm | None:
        """Describe the parameter's gradient, or return ``None`` unless that is sparse."""
        if (grad := param.grad) is None or not grad.is_sparse:
            return None
        return cls(grad.dtype, grad.device, grad.shape, grad.sparse_dim() == 1 and is_lazy_under(rule, group))


def lacks_sparse_gradient(param: Tensor, rule: Rule) -> bool:
    """Return whether the parameter's gradient is dense, though its rule takes only sparse ones."""
    return is_always_lazy(rule) and param.grad is not None and not param.grad.is_sparse


def row_capacity(param: Tensor, storage: Storage) -> int:
    """Return for how many rows to make buffers, or 0 if the rows of the parameter's state cannot be told apart.

    The number is the gradient's, rounded up by at most a quarter, so that it need not change with every batch.
    """
    assert param.grad is not None
    is_packed = any(fmt.packed for fmt in storage.state)
    if not param.numel() or (is_packed and not (param.is_contiguous() and param[0].numel() % codes.BLOCK == 0)):
        return 0
    needed = max(param.grad._nnz(), 64)
    unit = 1 << (needed.bit_length() - 3)
    return min(-(-needed // unit) * unit, len(param))


def summed(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse gradient's distinct indices, and the sum of the values at each. On a GPU, this waits."""
    grad = grad.detach() if grad.requires_grad else grad
    if grad.dtype not in (torch.float16, torch.bfloat16) or grad.is_coalesced():
        grad = grad.coalesce()
        return grad.indices(), grad.values()
    wide = grad.float().coalesce()  # a sum in 16 bits would lose the small terms of a frequent row
    return wide.indices(), wide.values().to(grad.dtype)


def mark_present(values: Tensor, target: Tensor) -> Tensor:
    """Copy ``values`` to ``target``, with each zero positive."""
    return torch.add(values, 0.0, out=target)


def mark_absent(tensor: Tensor) -> Tensor:
    return tensor.fill_(complex(-0.0, -0.0) if tensor.is_complex() else -0.0)


def write_dense(grad: Tensor, target: Tensor) -> Tensor:
    """Fill ``target`` with a sparse gradient's elements, and return it."""
    indices, values = summed(grad)
    values = mark_present(values, torch.empty_like(values))
    if not len(indices):  # it has no sparse axis, and so one value or none
        return target.copy_(values[0]) if len(values) else mark_absent(target)
    return mark_absent(target).index_put_(tuple(indices), values)
