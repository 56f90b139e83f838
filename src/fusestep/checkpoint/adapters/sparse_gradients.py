"""Store a sparse gradient as its indices and values, since no file format holds a sparse tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusestep.errors import ShapeMismatch
from fusestep.optim.checks import Problems


def stored_form(grad: Tensor) -> Tensor | dict[str, Tensor]:
    """Return a gradient as a checkpoint has it. Repeated indices stay apart, so that they add up as they would have."""
    return {"indices": grad._indices(), "values": grad._values()} if grad.is_sparse else grad


def restored(name: str, saved: dict[str, Any], param: Tensor, problems: Problems) -> Tensor | None:
    """Return a sparse gradient on the parameter's device, or add to ``problems`` why it does not fit."""
    try:
        grad = torch.sparse_coo_tensor(saved["indices"], saved["values"], param.shape, check_invariants=True)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        problems.add(ShapeMismatch, name, f"the sparse gradient of {name!r} does not fit {tuple(param.shape)}: {error}")
        return None
    return grad.to(param.device, getattr(param, "grad_dtype", param.dtype) or grad.dtype, copy=True)
