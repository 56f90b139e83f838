"""How a parameter's full-precision value is stored.

Each format is plain tensor code. It is recorded into the kernel around a rule, and also called directly.
A master always rounds to the visible weight, so a user may overwrite weights by any route.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class WeightFormat:
    """``load`` maps the weight and the ``extras`` (state key and dtype) to the master; ``store`` maps back."""

    compute_dtype: torch.dtype
    extras: tuple[tuple[str, torch.dtype], ...]
    load: Callable[..., Tensor]
    store: Callable[[Tensor], tuple[Tensor, ...]]


def _load_split(weight: Tensor, remainder: Tensor) -> Tensor:
    bits = weight.view(torch.int16).to(torch.int32)
    magnitude = bits & 0x7FFF
    # A stale remainder would turn zero into NaN, or infinity into a number.
    usable = (magnitude != 0) & (magnitude < 0x7F80)
    return ((bits << 16) + torch.where(usable, remainder.to(torch.int32), 0)).view(torch.float32)


def _store_split(master: Tensor) -> tuple[Tensor, ...]:
    # Rounding would carry some NaNs, CUDA's among them, over into zero.
    bits = torch.where(master.isnan(), 0x7FC00000, master.view(torch.int32))
    weight = ((bits + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16)
    return weight, bits.to(torch.int16)


def _load_copy(weight: Tensor, copy: Tensor) -> Tensor:
    current = copy.to(torch.float16).view(torch.int16) == weight.view(torch.int16)
    return torch.where(current, copy, weight.to(torch.float32))


def _store_copy(master: Tensor) -> tuple[Tensor, ...]:
    return master.to(torch.float16), master


def _plain(dtype: torch.dtype) -> WeightFormat:
    return WeightFormat(dtype, (), lambda weight: weight, lambda master: (master,))


#: By the dtype of the parameter, or of its real part.
WEIGHT_FORMATS = {
    torch.float64: _plain(torch.float64),
    torch.float32: _plain(torch.float32),
    torch.bfloat16: WeightFormat(torch.float32, (("master_remainder", torch.int16),), _load_split, _store_split),
    torch.float16: WeightFormat(torch.float32, (("master_copy", torch.float32),), _load_copy, _store_copy),
}
