"""Emit a sum of squares that has the range of float64, with almost no float64 arithmetic.

Consumer GPUs run float64 at a 64th of float32's rate. So a tile of float32 values is multiplied by the power of two
that brings its largest into [2, 4), and each square is rounded to a whole number of units of 2^-40. These integers add
up exactly, so the sum does not depend on the order, nor on how the tile is spread over the threads.

A square is off by at most 2^-43 of the largest, which for 8,192 values makes less than 1e-9 of the sum.
"""

from __future__ import annotations

import struct

import torch

from fusestep.backends.cuda.ops import TritonEmitter

#: Adding a square to this rounds it to a multiple of 2^-18, which the low bits of the float32 result then count.
_COARSE = 32.0
#: Adding what that rounding left over to this rounds it to a multiple of 2^-40, which is counted likewise.
_FINE = 3 * 2.0**-18
_FINE_PER_COARSE = 1 << 22
#: So many terms, which one thread holds, are added in 32 bits before the sums go on in 64.
_GROUP = 8
_INFINITY = 0x7F800000


def sum_of_squares(source: TritonEmitter, values: str, dtype: torch.dtype, count: int) -> str:
    """Emit the sum of the squares of a tile of ``count`` values, and return the name of the float64 result."""
    name = source.name
    if dtype == torch.float64:
        return name(f"tl.sum({values} * {values})")
    assert count <= 1 << 18  # or the integers would overflow
    largest = name(f"tl.max({values}.to(tl.int32, bitcast=True) & 0x7FFFFFFF)")  # as bits, where NaN is the largest
    exponent = name(f"{largest} >> 23")
    scaled = name(f"{values} * ((255 - tl.maximum({exponent}, 1)) << 23).to(tl.float32, bitcast=True)")
    with source.block(f"if ({exponent} == 0) & ({largest} != 0)"):  # subnormals need more than any one float32 factor
        shift = name(f"150 - ({largest}.to(tl.float32).to(tl.int32, bitcast=True) >> 23)")
        source.add(f"{scaled} *= (1 << {shift}).to(tl.float32)", f"{exponent} = 1 - {shift}")
    coarse = name(f"tl.fma({scaled}, {scaled}, {source.constant(_COARSE, dtype)})")
    fine = name(f"tl.fma({scaled}, {scaled}, {source.constant(_COARSE + _FINE, dtype)} - {coarse})")
    high, low = _counted(source, coarse, _COARSE, count), _counted(source, fine, _FINE, count)
    units = name(f"tl.sum({high} * {_FINE_PER_COARSE} + {low})")
    # The float64 2^(2 * (exponent - 128) - 40), made from its bits.
    unit = name(f"((2 * {exponent} + {1023 - 296}).to(tl.int64) << 52).to(tl.float64, bitcast=True)")
    not_finite = f"({largest}.to(tl.int64) << 29 | 0x7FF0000000000000).to(tl.float64, bitcast=True)"
    return name(f"tl.where({largest} < {_INFINITY}, {units}.to(tl.float64) * {unit}, {not_finite})")


def _counted(source: TritonEmitter, floats: str, base: float, count: int) -> str:
    """Emit by how many last places the floats lie above ``base``, in sums of ``_GROUP``, as int64."""
    rows = f"tl.reshape({floats}.to(tl.uint32, bitcast=True), ({_GROUP}, {count // _GROUP}))"
    offset = _GROUP * int.from_bytes(struct.pack("<f", base), "little") % 2**32  # the sums wrap around too
    return source.name(f"(tl.sum({rows}, 0) - tl.full((), {offset}, tl.uint32)).to(tl.int32).to(tl.int64)")
