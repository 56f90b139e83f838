"""The random bits of stochastic rounding, as plain tensor code.

They are a function of the step and the element's number alone, so that a resumed run, and each replica of a
parameter, rounds alike. The key of a step is uniform and every other operation is a bijection, so over the steps
each element's bits are uniform too.
"""

from __future__ import annotations

import torch
from torch import Tensor

#: Bits under which stochastic rounding is rounding to nearest.
HALF = -(2**31)
_MULTIPLIERS = (0x2C9277B5, 0x5F356495, 0x6C078965)


def noise_offset(seed: int, offset: int) -> int:
    """The number of a tensor's first element. ``offset`` is where a shard starts in its whole."""
    return (seed * 0x9E3779B9 + offset) % 2**32


def draw(step: Tensor, element_index: Tensor) -> Tensor:
    """32 bits for each element, of which the high ones are well mixed. All that an element stores shares them."""
    key = step.to(torch.int64).to(torch.int32)
    for multiplier in _MULTIPLIERS:
        key = _xorshift(key * multiplier)
    return _xorshift((element_index + key) * _MULTIPLIERS[0]) * _MULTIPLIERS[1]


def high_bits(bits: Tensor, count: int) -> Tensor:
    return (bits >> (32 - count)) & ((1 << count) - 1)


def _xorshift(bits: Tensor) -> Tensor:
    return bits ^ high_bits(bits, 16)
