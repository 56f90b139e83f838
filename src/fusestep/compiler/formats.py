"""How a parameter's value and its moments are stored.

Each format is plain tensor code. It is recorded into the kernel around a rule, and also called directly.
A master always rounds to the visible weight, so a user may overwrite weights by any route.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep.compiler import codes
from fusestep.compiler.noise import high_bits
from fusestep.rules.state_keys import MASTER_COPY, MASTER_REMAINDER


@dataclass(frozen=True, eq=False)
class Format:
    """``load`` maps tensors of ``dtypes`` to a value, and ``store`` maps back. If ``random``, it takes noise too."""

    compute_dtype: torch.dtype
    dtypes: tuple[torch.dtype, ...]
    load: Callable[..., Tensor]
    store: Callable[..., tuple[Tensor, ...]]
    random: bool = False
    #: The key in a state of a weight's second tensor.
    master_key: str | None = None
    #: Whether the tensors are codes and their blocks' scales.
    packed: bool = False

    @property
    def spans(self) -> tuple[int, ...]:
        """How many elements each value of each tensor serves."""
        return (1, codes.BLOCK) if self.packed else (1,) * len(self.dtypes)


class Storage(NamedTuple):
    """The formats of one parameter."""

    weight: Format
    state: tuple[Format, ...]

    @property
    def random(self) -> bool:
        return any(fmt.random for fmt in (self.weight, *self.state))


def _load_split(weight: Tensor, remainder: Tensor) -> Tensor:
    bits = weight.view(torch.int16).to(torch.int32)
    magnitude = bits & 0x7FFF
    # A stale remainder would turn zero into NaN, or infinity into a number.
    usable = (magnitude != 0) & (magnitude < 0x7F80)
    return ((bits << 16) + torch.where(usable, remainder.to(torch.int32), 0)).view(torch.float32)


def _store_split(master: Tensor) -> tuple[Tensor, ...]:
    bits = _bits_to_round(master)
    return _high_half(bits + 0x8000), bits.to(torch.int16)


def _bits_to_round(value: Tensor) -> Tensor:
    """Rounding would carry some NaNs, CUDA's among them, over into zero."""
    return torch.where(value.isnan(), 0x7FC00000, value.view(torch.int32))


def _high_half(bits: Tensor) -> Tensor:
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)


def _load_copy(weight: Tensor, copy: Tensor) -> Tensor:
    up_to_date = copy.to(torch.float16).view(torch.int16) == weight.view(torch.int16)
    return torch.where(up_to_date, copy, weight.to(torch.float32))


def _store_copy(master: Tensor) -> tuple[Tensor, ...]:
    return master.to(torch.float16), master


def _store_stochastic_bfloat16(value: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
    return (_high_half(_bits_to_round(value) + high_bits(noise, 16)),)


def _store_stochastic_float16(value: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
    value = torch.where(value.abs() < 65520, value.clamp(-65504, 65504), value)  # finite wherever nearest is
    # Subnormals are spaced like the numbers just above the smallest normal one, so they are rounded up there.
    lift = torch.where(value.abs() < 2.0**-14, 2.0**-14, 0.0)
    bits = (_bits_to_round(value.abs() + lift) + high_bits(noise, 13)) & -(1 << 13)
    return ((bits.view(torch.float32) - lift).copysign(value).to(torch.float16),)


def _nearest_format(dtype: torch.dtype, compute_dtype: torch.dtype = torch.float32) -> Format:
    return Format(compute_dtype, (dtype,), lambda stored: stored.to(compute_dtype), lambda value: (value.to(dtype),))


def _packed_format(signed: bool, underflow: codes.Underflow) -> Format:
    load = functools.partial(codes.decode, signed=signed)
    store = functools.partial(codes.encode, signed=signed, underflow=underflow)
    return Format(torch.float32, (torch.int8, torch.bfloat16), load, store, random=True, packed=True)


#: At full precision, by the dtype of the parameter or of its real part.
EXACT = {
    torch.float64: _nearest_format(torch.float64, torch.float64),
    torch.float32: _nearest_format(torch.float32),
    torch.bfloat16: Format(
        torch.float32, (torch.bfloat16, torch.int16), _load_split, _store_split, master_key=MASTER_REMAINDER
    ),
    torch.float16: Format(
        torch.float32, (torch.float16, torch.float32), _load_copy, _store_copy, master_key=MASTER_COPY
    ),
}
STOCHASTIC = {
    dtype: Format(torch.float32, (dtype,), Tensor.float, store, random=True)
    for dtype, store in ((torch.bfloat16, _store_stochastic_bfloat16), (torch.float16, _store_stochastic_float16))
}
#: By the value of ``master_weights``, and then as ``EXACT``.
WEIGHT_FORMATS = {
    "exact": EXACT,
    "nearest": EXACT | {dtype: _nearest_format(dtype) for dtype in STOCHASTIC},
    "stochastic": EXACT | STOCHASTIC,
}

#: Always rounded down, a moment at zero could never gather small gradients.
SIGNED = _packed_format(signed=True, underflow="stochastic")
#: For state that may be negative, and that the update is divided by.
DIVISOR = _packed_format(signed=True, underflow="up")
UNSIGNED = _packed_format(signed=False, underflow="up")
#: For state beside a divisor in float32, which has no lowest code to hold back what is rounded up.
DAMPED = _packed_format(signed=True, underflow="down")


def exact_storage(dtype: torch.dtype, state_count: int) -> Storage:
    return Storage(EXACT[dtype], (EXACT[EXACT[dtype].compute_dtype],) * state_count)
