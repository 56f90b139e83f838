"""Moments in 8 bits, outside a kernel: their keys in a state, and their conversion to and from numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.plain_torch import PIECE, flat
from fusestep.compiler import codes, formats, noise
from fusestep.compiler.formats import Format
from fusestep.errors import InvalidState
from fusestep.optim.checks import Problems, is_dense, storage_problem
from fusestep.rules.state_keys import CODES, SCALES
from fusestep.sharding import shards


class Packed(NamedTuple):
    """``codes`` is shaped and placed like the parameter: int8 with a sign bit, or uint8.

    ``scales`` has one for each block of this rank's codes, in the order in which those lie in memory.
    """

    codes: Tensor
    scales: Tensor


def codes_dtype(stored: Format) -> torch.dtype:
    return torch.uint8 if stored is formats.UNSIGNED else torch.int8


def scale_count(size: int) -> int:
    return -(-size // codes.BLOCK)


def gathered(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a state, with each pair of codes and scales as one value under the state's name.

    Where numbers have been put under that name, they replace the pair.
    """
    result = dict(entry)
    for key in entry:
        if isinstance(key, str) and key in result and key.endswith((CODES, SCALES)):
            name = key.rpartition(":")[0]
            packed = Packed(result.pop(name + CODES, None), result.pop(name + SCALES, None))
            result[name] = packed if result.get(name) is None else result[name]
    return result


def spread(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The opposite of ``gathered``."""
    result: dict[str, Any] = {}
    for key, value in entry.items():
        result |= {key + CODES: value.codes, key + SCALES: value.scales} if isinstance(value, Packed) else {key: value}
    return result


def problem_of(packed: Packed) -> str | None:
    """Why it cannot be unpacked. Reads no data."""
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
        result = f"{packed.scales.dtype} and shape {tuple(packed.scales.shape)}"
        return f"has scales of {result}; its codes need {count:,} of torch.bfloat16"
    return None


def pack(value: Tensor, stored: Format) -> Packed:
    """A dense tensor, rounded to nearest. The codes get its strides."""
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
    """The numbers, laid out and placed like the codes. Even bfloat16 holds them exactly."""
    shard = shards.local(packed.codes)
    value = torch.empty_like(shard, dtype=dtype, device=device)
    stored = formats.UNSIGNED if shard.dtype == torch.uint8 else formats.SIGNED
    for scalars, piece_codes, piece_scales in _pieces(value, Packed(shard, packed.scales.to(shard.device))):
        scalars.copy_(stored.load(piece_codes, codes.for_each_element(piece_scales, len(piece_codes))).to(dtype))
    return shards.like(packed.codes, value)


def unpacked(name: str, entry: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
    """A copy of a state that may be damaged, with float32 numbers in place of what was packed."""
    result = gathered(entry)
    for key, value in result.items():
        if isinstance(value, Packed) and (problem := problem_of(value)):
            problems.add(InvalidState, name, f"state '{key}' for '{name}' {problem}")
        elif isinstance(value, Packed):
            result[key] = unpack(value, torch.float32)
    return result


def _pieces(value: Tensor, packed: Packed) -> zip[tuple[Tensor, Tensor, Tensor]]:
    return zip(
        flat(value, value.dtype).split(PIECE),
        flat(packed.codes, torch.int8).split(PIECE),
        packed.scales.split(PIECE // codes.BLOCK),
        strict=True,
    )
