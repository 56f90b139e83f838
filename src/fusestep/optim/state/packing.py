"""State in 8 bits, outside a kernel: its keys in ``optimizer.state``, and its conversion to and from floats.

``compiler/codes.py`` describes the encoding.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.portable.interpreter import PIECE, flat
from fusestep.compiler import codes, formats, noise
from fusestep.compiler.formats import Format
from fusestep.errors import InvalidState
from fusestep.optim.checks import Problems, is_dense, storage_problem
from fusestep.rules.state_keys import CODES, SCALES
from fusestep.sharding import shards


class Packed(NamedTuple):
    """One state tensor in 8 bits.

    ``codes`` is shaped and placed like the parameter. It is int8 if the codes have a sign bit, and otherwise uint8.
    ``scales`` has one value for each block of this rank's codes, in the order in which the blocks lie in memory.
    """

    codes: Tensor
    scales: Tensor


def codes_dtype(stored: Format) -> torch.dtype:
    return torch.uint8 if stored is formats.UNSIGNED else torch.int8


def scale_count(size: int) -> int:
    """Return how many scales a tensor of ``size`` elements needs."""
    return -(-size // codes.BLOCK)


def gathered(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a parameter's state in which each pair of codes and scales is one ``Packed`` value.

    The value goes under the state's plain name, such as ``exp_avg``. If the user has put a tensor under that name, the
    tensor wins and the pair is dropped.
    """
    result = dict(entry)
    for key in entry:
        if isinstance(key, str) and key in result and key.endswith((CODES, SCALES)):
            name = key.rpartition(":")[0]
            packed = Packed(result.pop(name + CODES, None), result.pop(name + SCALES, None))
            result[name] = packed if result.get(name) is None else result[name]
    return result


def spread(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Undo ``gathered``: return the state with each ``Packed`` value under its two keys."""
    result: dict[str, Any] = {}
    for key, value in entry.items():
        result |= {key + CODES: value.codes, key + SCALES: value.scales} if isinstance(value, Packed) else {key: value}
    return result


def problem_of(packed: Packed) -> str | None:
    """Return a phrase for why ``packed`` cannot be unpacked, or ``None``. Read none of its elements."""
    for title, tensor in packed._asdict().items():
        if not isinstance(tensor, Tensor):
            return f"has no {title}"
        if problem := storage_problem(shards.local(tensor) if title == "codes" else tensor):
            return f"has {title} of which the tensor {problem}"
    shard = shards.local(packed.codes)
    if shard.dtype not in (torch.int8, torch.uint8) or not is_dense(shard):
        return f"has codes of {shard.dtype} with the strides {shard.stride()}; they were dense int8 or uint8"
    count = scale_count(shard.numel())
    if packed.scales.dtype != torch.bfloat16 or packed.scales.shape != (count,):
        given = f"{packed.scales.dtype} and shape {tuple(packed.scales.shape)}"
        return f"has scales of {given}; its codes need {count:,} of torch.bfloat16"
    return None


def pack(value: Tensor, stored: Format) -> Packed:
    """Encode a dense tensor, rounding to nearest. The codes get its strides."""
    packed = Packed(
        torch.empty_like(value, dtype=codes_dtype(stored)),
        value.new_empty(scale_count(value.numel()), dtype=torch.bfloat16),
    )
    half = torch.full((), noise.HALF, dtype=torch.int32, device=value.device)
    for scalars, piece_codes, piece_scales in _pieces(value, packed):
        new_codes, new_scales = stored.store(scalars.float(), half)
        piece_codes.copy_(new_codes)
        piece_scales.copy_(new_scales[:: codes.BLOCK])
    return packed


def unpack(packed: Packed, dtype: torch.dtype = torch.bfloat16, device: torch.device | None = None) -> Tensor:
    """Decode into a tensor that is laid out and placed like the codes. Even bfloat16 holds the values exactly."""
    shard = shards.local(packed.codes)
    value = torch.empty_like(shard, dtype=dtype, device=device)
    stored = formats.UNSIGNED if shard.dtype == torch.uint8 else formats.SIGNED
    for scalars, piece_codes, piece_scales in _pieces(value, Packed(shard, packed.scales.to(shard.device))):
        scalars.copy_(stored.load(piece_codes, codes.repeat_per_element(piece_scales, len(piece_codes))).to(dtype))
    return shards.like(packed.codes, value)


def unpacked(name: str, entry: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
    """Return a copy of a parameter's state with float32 in place of 8 bits. Damaged codes go to ``problems``."""
    result = gathered(entry)
    for key, value in result.items():
        if isinstance(value, Packed) and (problem := problem_of(value)):
            problems.add(InvalidState, name, f"state '{key}' for '{name}' {problem}")
        elif isinstance(value, Packed):
            result[key] = unpack(value, torch.float32)
    return result


def _pieces(value: Tensor, packed: Packed) -> zip[tuple[Tensor, Tensor, Tensor]]:
    """Split values, codes and scales into matching pieces, which bounds the memory of temporaries."""
    return zip(
        flat(value, value.dtype).split(PIECE),
        flat(packed.codes, torch.int8).split(PIECE),
        packed.scales.split(PIECE // codes.BLOCK),
        strict=True,
    )
