"""Compare two lists of tensors that never exist at the same time, through a small sample of each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.operators import norm_of_each

#: The relative error allowed. Some GPU kernels add in an order that varies, and 16-bit rounding magnifies that.
_TOLERANCE = {"cpu": 1e-4, "cuda": 3e-2}
#: Of a tensor with more elements than this, a sample has one in ``_STRIDE``. That is a prime, so that the sample
#: reaches all rows and columns of the usual sizes.
_WHOLE_UP_TO = 1 << 16
_STRIDE = 17


class TensorSample:
    """A copy of the small tensors in a list, and of some elements of the large ones. Other items count as absent."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._kinds = [(t.shape, t.dtype, t.device) if isinstance(t, Tensor) else None for t in items]
        alike: dict[Any, list[Tensor]] = defaultdict(list)
        with torch.no_grad():
            for kind, tensor in zip(self._kinds, items, strict=True):
                if kind and (size := tensor.numel()):
                    flat = tensor.reshape(-1)
                    alike[kind[1:]].append(flat if size <= _WHOLE_UP_TO else flat[::_STRIDE].clone())
            #: For each dtype and device, the elements in one tensor, and how many came from each item.
            self._parts = [(torch.cat(pieces), [piece.numel() for piece in pieces]) for pieces in alike.values()]

    def is_close_to(self, reference: TensorSample) -> bool:
        """Return whether each tensor is close to its counterpart, counting NaN and infinities as zero.

        The allowed error is relative to the tensor's own norm plus a little of the norm of all of them, because a
        gradient that should be zero is all rounding noise.
        """
        if self._kinds != reference._kinds or not self._parts:
            return self._kinds == reference._kinds
        pairs = zip(self._parts, reference._parts, strict=True)
        errors, norms = torch.cat([_norms(ours, theirs, sizes) for (ours, sizes), (theirs, _) in pairs], dim=1)
        tolerance = _TOLERANCE["cpu" if all(elements.is_cpu for elements, _ in self._parts) else "cuda"]
        return bool((errors <= tolerance * (norms + 1e-3 * norms.norm())).all())


def all_finite(tensors: Sequence[Tensor | None]) -> bool:
    """Return whether no tensor holds NaN or an infinity. This waits once for each device."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor is not None and tensor.numel():
            by_device[tensor.device].append(tensor)
    with torch.no_grad():
        return all(bool(torch.stack(list(norm_of_each(own, math.inf))).isfinite().all()) for own in by_device.values())


def _norms(a: Tensor, b: Tensor, sizes: list[int]) -> Tensor:
    """Return, on the CPU, a row with the norm of each piece of ``a - b``, and a row with those of ``b``."""
    wide = torch.complex128 if a.is_complex() else torch.float32 if a.is_cuda and a.itemsize <= 4 else torch.float64
    a, b = (tensor.to(wide).nan_to_num(0.0, 0.0, 0.0) for tensor in (a, b))
    return torch.stack(list(norm_of_each([*a.sub_(b).split(sizes), *b.split(sizes)]))).view(2, -1).cpu().double()
