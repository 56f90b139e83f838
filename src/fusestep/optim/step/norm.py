"""Run the measure pass alone, for the functional API, whose gradients belong to no optimizer."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fusestep.backends import selection
from fusestep.backends.backend import Backend, Operands, Scalars, TableEntry
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.scratch import float64_device
from fusestep.compiler.passes import CONTROL, SETTINGS, measuring_variant


def total_squares(grads: Sequence[Tensor], scale: float) -> Tensor:
    """Return the float64 sum of ``(grad / scale) ** 2`` over dense gradients that have been checked.

    The result is on an accelerator if any gradient is.
    """
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for grad in grads:
        by_device[grad.device].append(grad)
    totals = [
        _on_device(device, by_device[device], scale) for device in sorted(by_device, key=lambda d: d.type == "cpu")
    ]
    if not totals:
        return torch.zeros((), dtype=torch.float64, device="cpu")
    return sum((total.to(totals[0].device) for total in totals[1:]), totals[0])


def _on_device(device: torch.device, grads: list[Tensor], scale: float) -> Tensor:
    sizes = tuple((grad.numel(), grad.dtype) for grad in grads)
    owner = threading.get_ident(), torch.cuda.current_stream(device) if device.type == "cuda" else None
    backend, control = _measuring_backend(selection.backend_for(device), device, sizes, owner)
    scalars = Scalars([scale if name == "fixed_scale" else 0.0 for name in SETTINGS])
    operands = Operands(np.array([grad.data_ptr() for grad in grads], dtype=np.int64), scalars, lambda: list(grads))
    backend.bind(operands)
    backend.measure(operands, control, range(len(grads)))
    total = backend.sums.sum()
    backend.finish()
    return total


@functools.lru_cache(maxsize=8)
def _measuring_backend(
    backend_class: type[Backend], device: torch.device, sizes: tuple[tuple[int, torch.dtype], ...], owner: object
) -> tuple[Backend, Tensor]:
    """Return a back end and a control tensor for gradients of these sizes and dtypes.

    A back end has scratch memory, so each ``owner``, which is a thread on a stream, gets its own.
    """
    # The measure pass never reads an entry's step counter, so the gradient stands in for it.
    entries = [
        TableEntry(measuring_variant(dtype), MemoryShape(minor=size), 0, (i, i))
        for i, (size, dtype) in enumerate(sizes)
    ]
    with torch.inference_mode(False):
        control = torch.ones(len(CONTROL), dtype=torch.float64, device=float64_device(device))
        return backend_class(device, entries, len(SETTINGS)), control
