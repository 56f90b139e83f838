"""Values in 8 bits, with one scale for each block, as plain tensor code.

A value's *level* is its float32 exponent and first three mantissa bits. A block's scale is its highest level,
kept as a bfloat16, and a code counts levels up to that. So the grid is logarithmic and never moves: a new scale
rounds nothing again, and every value that a code stands for is a bfloat16. Code 0 is zero.
"""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from fusestep.compiler.noise import high_bits

#: Elements that share a scale. They are neighbours in memory.
BLOCK = 32
_DROPPED_BITS = 20
_LEVEL_STEP = 1 << _DROPPED_BITS
_QUIET_NAN, _ONE = 0x7FC00000, 0x3F800000
#: The bits of 2^-103. Its product with a chance is no subnormal, which some CPUs are very slow to make.
_TINY = 24 << 23

Underflow = Literal["up", "down", "stochastic"]


def for_each_element(per_block: Tensor, count: int) -> Tensor:
    return per_block[:, None].expand(-1, BLOCK).reshape(-1)[:count]


def _block_max(levels: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(levels, (0, -len(levels) % BLOCK))
    return for_each_element(padded.view(-1, BLOCK).amax(1), len(levels)).clone()


# An operator of its own, so that a recording shows it as one.
_library = torch.library.Library("fusestep", "FRAGMENT")
_library.define("block_max(Tensor self) -> Tensor")
_library.impl("block_max", _block_max, "CompositeExplicitAutograd")
#: For each of a flat tensor's integers, none of them negative, the largest in its block.
block_max = torch.ops.fusestep.block_max.default


# These two work on levels in their places among a float's bits. Shifting them down and up again costs a GPU more.


def decode(codes: Tensor, scales: Tensor, *, signed: bool) -> Tensor:
    """``codes`` are int8, whether signed or not, and each has its own copy of the scale."""
    base = _base_level(scales.float().view(torch.int32), signed)
    # Widening carries a sign up to the highest bit.
    mask = -(2**31) | 0x7F * _LEVEL_STEP if signed else 0xFF * _LEVEL_STEP
    value = (((codes.to(torch.int32) << _DROPPED_BITS) & mask) + base).view(torch.float32)
    return torch.where(value.abs() == base.view(torch.float32), 0, value)


def encode(value: Tensor, noise: Tensor, *, signed: bool, underflow: Underflow) -> tuple[Tensor, Tensor]:
    """What lies below its block's lowest level is rounded to that or to zero, as ``underflow`` says."""
    bits = value.view(torch.int32)
    magnitude = (bits & 0x7FFFFFFF).clamp(max=_QUIET_NAN)
    level = magnitude + high_bits(noise, _DROPPED_BITS)
    top = block_max(level) & -_LEVEL_STEP
    base = _base_level(top, signed)
    if underflow == "up":
        min_code = (magnitude + (_LEVEL_STEP - 1)).clamp(max=_LEVEL_STEP)
    elif underflow == "down":
        min_code = torch.zeros_like(level)
    else:  # high noise rounds up here too, so this agrees with the rounding of the level
        chance = 2 - (high_bits(noise, 23) + _ONE).view(torch.float32)
        lowest = (base + _LEVEL_STEP).clamp(min=_TINY).view(torch.float32)
        min_code = (chance * lowest < value.abs()).to(torch.int32) * _LEVEL_STEP
    high_byte = torch.maximum(level - base, min_code) << (24 - _DROPPED_BITS)
    high_byte = high_byte | (bits & -(2**31)) if signed else high_byte
    return (high_byte >> 24).to(torch.int8), (top >> 16).to(torch.int16).view(torch.bfloat16)


def _base_level(top: Tensor, signed: bool) -> Tensor:
    """The level that code 0 would have."""
    return ((top & -_LEVEL_STEP) - (0x7F if signed else 0xFF) * _LEVEL_STEP).clamp(min=0)
