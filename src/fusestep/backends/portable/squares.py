"""Sum the squares of gradients with torch's operators, over the whole range of their dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep._compat.operators import foreach, norm_of_each
from fusestep.backends.portable.interpreter import convert, flat
from fusestep.backends.scratch import float64_device

_SMALL = 1 << 18


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return the L2 norm of each of some tensors of one dtype, in float64, and on the CPU if their device has none."""
    if tensors[0].is_cpu and (largest := max(map(Tensor.numel, tensors))) > _SMALL:
        # torch would widen each into a new tensor, whose pages take longer to get than the sum does.
        wide = torch.empty(largest, dtype=torch.float64, device="cpu")
        return torch.stack([torch.linalg.vector_norm(wide[: t.numel()].copy_(flat(t, t.dtype))) for t in tensors])
    if float64_device(tensors[0].device) == tensors[0].device:
        return torch.stack(foreach("norm")(tensors, 2, dtype=torch.float64))
    # In float32 the squares could overflow or vanish. A power of two brings each tensor near 1, and rounds nothing.
    peaks = convert(torch.stack(norm_of_each(tensors, math.inf)), torch.float64)
    factors = (-peaks.log2().floor().nan_to_num(0.0).clamp(-126, 126)).exp2()
    scaled = foreach("mul")([tensor.float() for tensor in tensors], factors.tolist())
    return convert(torch.stack(norm_of_each(scaled)), torch.float64) / factors
