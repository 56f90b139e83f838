"""The formats in which weights and state are stored.

Each format is plain tensor code, which is traced into the kernel around a rule and can also be called directly.

A *master* is the float32 value of a 16-bit weight, kept with the help of a second tensor. A loaded master always rounds
to the visible weight, even if that tensor is stale, so a user may overwrite weights by any route.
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
    """A way to store a value: ``load`` maps tensors of ``dtypes`` to ``compute_dtype``, and ``store`` maps back."""

    compute_dtype: torch.dtype
    dtypes: tuple[torch.dtype, ...]
    load: Callable[..., Tensor]
    store: Callable[..., tuple[Tensor, ...]]
    #: Whether ``store`` rounds stochastically, and so takes noise as a second argument.
    stochastic: bool = False
    #: For a weight with a master, the key of its second tensor in ``optimizer.state[param]``.
    master_key: str | None = None
    #: Whether the tensors are 8-bit codes and the scales of their blocks (see ``codes.py``).
    packed: bool = False

    @property
    def spans(self) -> tuple[int, ...]:
        """For each stored tensor, how many elements share one of its values."""
        return (1, codes.BLOCK) if self.packed else (1,) * len(self.dtypes)


class Storage(NamedTuple):
    """The formats of one parameter's weight and of each of its state tensors."""

    weight: Format
    state: tuple[Format, ...]

    @property
    def stochastic(self) -> bool:
        """Whether anything is rounded stochastically."""
        return any(fmt.stochastic for fmt in (self.weight, *self.state))


def _load_split(weight: Tensor, remainder: Tensor) -> Tensor:
    """Join a bfloat16 weight and the low 16 bits of its master into a float32."""
    bits = weight.view(torch.int16).to(torch.int32)
    magnitude = bits & 0x7FFF
    # A stale remainder would turn zero into NaN, or infinity into a number.
    usable = (magnitude != 0) & (magnitude < 0x7F80)
    return ((bits << 16) + torch.where(usable, remainder.to(torch.int32), 0)).view(torch.float32)


def _store_split(master: Tensor) -> tuple[Tensor, ...]:
    """Split a float32 into the nearest bfloat16, with ties away from zero, and its low 16 bits."""
    bits = _bits_to_round(master)
    return _high_half(bits + 0x8000), bits.to(torch.int16)


def _bits_to_round(value: Tensor) -> Tensor:
    """Return a float32's bits, with NaNs made canonical. Rounding would turn some NaNs, like CUDA's, into zero."""
    return torch.where(value.isnan(), 0x7FC00000, value.view(torch.int32))


def _high_half(bits: Tensor) -> Tensor:
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)


def _load_copy(weight: Tensor, copy: Tensor) -> Tensor:
    """Return the float32 copy where it still rounds to the float16 weight, and the weight elsewhere."""
    up_to_date = copy.to(torch.float16).view(torch.int16) == weight.view(torch.int16)
    return torch.where(up_to_date, copy, weight.to(torch.float32))


def _store_copy(master: Tensor) -> tuple[Tensor, ...]:
    return master.to(torch.float16), master


def _store_stochastic_bfloat16(value: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
    return (_high_half(_bits_to_round(value) + high_bits(noise, 16)),)


def _store_stochastic_float16(value: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
    # A value that rounding to nearest keeps finite must not be rounded up to infinity.
    value = torch.where(value.abs() < 65520, value.clamp(-65504, 65504), value)
    # Subnormals are spaced like the smallest normal numbers, so lift them into that range, round, and move them back.
    lift = torch.where(value.abs() < 2.0**-14, 2.0**-14, 0.0)
    bits = (_bits_to_round(value.abs() + lift) + high_bits(noise, 13)) & -(1 << 13)
    return ((bits.view(torch.float32) - lift).copysign(value).to(torch.float16),)


def _nearest_format(dtype: torch.dtype, compute_dtype: torch.dtype = torch.float32) -> Format:
    return Format(compute_dtype, (dtype,), lambda stored: stored.to(compute_dtype), lambda value: (value.to(dtype),))


def _packed_format(signed: bool, underflow: codes.Underflow) -> Format:
    load = functools.partial(codes.decode, signed=signed)
    store = functools.partial(codes.encode, signed=signed, underflow=underflow)
    return Format(torch.float32, (torch.int8, torch.bfloat16), load, store, stochastic=True, packed=True)


#: The formats that lose no precision, by the dtype of the parameter or of its real part.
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
#: The 16-bit formats that round stochastically and keep no master.
STOCHASTIC = {
    dtype: Format(torch.float32, (dtype,), Tensor.float, store, stochastic=True)
    for dtype, store in ((torch.bfloat16, _store_stochastic_bfloat16), (torch.float16, _store_stochastic_float16))
}
#: The formats for weights, by the value of ``master_weights`` and then by dtype.
WEIGHT_FORMATS = {
    "exact": EXACT,
    "nearest": EXACT | {dtype: _nearest_format(dtype) for dtype in STOCHASTIC},
    "stochastic": EXACT | STOCHASTIC,
}

# The 8-bit formats differ in their sign bit, and in how they round a value below its block's lowest code.
#: For a first moment. If it were always rounded down, a moment at zero could never gather small gradients.
SIGNED = _packed_format(signed=True, underflow="stochastic")
#: For state that may be negative, and that the update is divided by. It is never rounded to zero.
DIVISOR = _packed_format(signed=True, underflow="up")
#: For non-negative state, such as a second moment. It is never rounded to zero.
UNSIGNED = _packed_format(signed=False, underflow="up")
#: For signed state in a rule whose divisor stays in float32. That divisor has no lowest code and may be tiny, so a
#: value that was rounded up could make the update jump.
SIGNED_ROUND_DOWN = _packed_format(signed=True, underflow="down")


def exact_storage(dtype: torch.dtype, state_count: int) -> Storage:
    """Return the full-precision storage for a parameter of ``dtype`` with ``state_count`` state tensors."""
    return Storage(EXACT[dtype], (EXACT[EXACT[dtype].compute_dtype],) * state_count)
