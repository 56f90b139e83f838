"""The random bits for stochastic rounding, as plain tensor code.

The bits are a hash of the step count and the element's index alone, so a resumed run and each replica of a parameter
round alike. The step's key is uniformly distributed and every later operation is a bijection, so over the steps each
element's bits are uniformly distributed too.
"""

from __future__ import annotations

import torch
from torch import Tensor

#: The noise that stands for one half. With it, stochastic rounding becomes rounding to nearest.
HALF = -(2**31)
_MULTIPLIERS = (0x2C9277B5, 0x5F356495, 0x6C078965)


def noise_offset(seed: int, offset: int) -> int:
    """Return the index from which a tensor's elements are counted, which differs from seed to seed.

    ``offset`` is where a shard starts in the whole tensor.
    """
    return (seed * 0x9E3779B9 + offset) % 2**32


def draw(step: Tensor, element_index: Tensor) -> Tensor:
    """Return 32 random bits for each element. Only the high bits are well mixed.

    An element's weight and all of its state are rounded with the same bits.
    """
    key = step.to(torch.int64).to(torch.int32)
    for multiplier in _MULTIPLIERS:
        key = _xorshift(key * multiplier)
    return _xorshift((element_index + key) * _MULTIPLIERS[0]) * _MULTIPLIERS[1]


def high_bits(bits: Tensor, count: int) -> Tensor:
    """Return the top ``count`` bits of each int32, as a non-negative number."""
    return (bits >> (32 - count)) & ((1 << count) - 1)


def _xorshift(bits: Tensor) -> Tensor:
    return bits ^ high_bits(bits, 16)
