"""The 8-bit format for state, as plain tensor code: a code for each element, and a scale for each block of elements.

A value's *level* is its float32 exponent and first three mantissa bits. A block's *scale* is its highest level, kept as
a bfloat16. A *code* counts levels upwards, so that the largest code stands for the scale; code 0 stands for zero.

The levels form a logarithmic grid that does not depend on the scale. So a change of scale does not round the values
that stay in range again, and a bfloat16 holds every decoded value exactly.
"""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from fusestep.compiler.noise import high_bits

#: How many elements share a scale. They are neighbours in memory.
BLOCK = 32
#: How many low mantissa bits of a float32 are no part of its level.
_DROPPED_BITS = 20
#: The distance between neighbouring levels, in a float32's bits read as an integer.
_LEVEL_STEP = 1 << _DROPPED_BITS
_QUIET_NAN, _ONE = 0x7FC00000, 0x3F800000
#: The bits of 2^-103. Its product with ``chance`` in ``encode`` is never subnormal, which is very slow on some CPUs.
_TINY = 24 << 23

Underflow = Literal["up", "down", "stochastic"]


def repeat_per_element(per_block: Tensor, count: int) -> Tensor:
    """Repeat each block's value for the elements of that block, up to ``count`` elements in all."""
    return per_block[:, None].expand(-1, BLOCK).reshape(-1)[:count]


def _block_max(levels: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(levels.flatten(), (0, -levels.numel() % BLOCK))
    return repeat_per_element(padded.view(-1, BLOCK).amax(1), levels.numel()).view_as(levels).clone()


# A custom operator, so that tracing records the block maximum as one operation.
_library = torch.library.Library("fusestep", "FRAGMENT")
_library.define("block_max(Tensor self) -> Tensor")
_library.impl("block_max", _block_max, "CompositeExplicitAutograd")
#: Replaces each integer of a flat tensor with the largest in its block. None of them may be negative.
block_max = torch.ops.fusestep.block_max.default


# decode and encode leave levels where they lie in a float32's bits. Shifting them down and up again is slower on a GPU.


def decode(codes: Tensor, scales: Tensor, *, signed: bool) -> Tensor:
    """Return the float32 values. ``codes`` is int8 even if unsigned, and ``scales`` is repeated for each element."""
    base = _base_level(scales.float().view(torch.int32), signed)
    # Widening to int32 copies a code's sign bit into the float's sign bit, which the mask keeps if signed.
    codes, largest = codes.to(torch.int32), 0x7F if signed else 0xFF
    shifted = (codes << _DROPPED_BITS) & (largest * _LEVEL_STEP | (-(2**31) if signed else 0))
    return torch.where(codes & largest == 0, 0, shifted + base).view(torch.float32)


def encode(value: Tensor, noise: Tensor, *, signed: bool, underflow: Underflow) -> tuple[Tensor, Tensor]:
    """Round flat float32 values with ``noise``. Return their codes, and the scale of each element's block.

    A value below its block's lowest level is rounded up to that level or down to zero, as ``underflow`` says.
    """
    bits = value.view(torch.int32)
    magnitude = (bits & 0x7FFFFFFF).clamp(max=_QUIET_NAN)
    level = magnitude + high_bits(noise, _DROPPED_BITS)
    top = block_max(level) & -_LEVEL_STEP
    base = _base_level(top, signed)
    # min_code is 0 or 1, shifted like a level. It decides what becomes of a value below the block's range.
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
    """Return the level that code 0 would have in a block whose highest level is ``top``."""
    return ((top & -_LEVEL_STEP) - (0x7F if signed else 0xFF) * _LEVEL_STEP).clamp(min=0)
