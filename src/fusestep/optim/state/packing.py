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
    found = dict(entry)
    for key in entry:
        if isinstance(key, str) and key in found and key.endswith((CODES, SCALES)):
            name = key.rpartition(":")[0]
            packed = Packed(found.pop(name + CODES, None), found.pop(name + SCALES, None))
            found[name] = packed if found.get(name) is None else found[name]
    return found


def spread(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The opposite of ``gathered``."""
    found: dict[str, Any] = {}
    for key, value in entry.items():
        found |= {key + CODES: value.codes, key + SCALES: value.scales} if isinstance(value, Packed) else {key: value}
    return found


def problem_of(packed: Packed) -> str | None:
    """Why it cannot be unpacked. Reads no data."""
    for title, tensor in packed._asdict().items():
        if not isinstance(tensor, Tensor):
            return f"has no {title}"
        if problem := storage_problem(shards.local(tensor) if title == "codes" else tensor):
            return f"has {title} of which the tensor {problem}"
    own = shards.local(packed.codes)
    if own.dtype not in (torch.int8, torch.uint8) or not is_dense(own):
        return f"has codes of {own.dtype} with the strides {own.stride()}; they were dense int8 or uint8"
    count = scale_count(own.numel())
    if packed.scales.dtype != torch.bfloat16 or packed.scales.shape != (count,):
        found = f"{packed.scales.dtype} and shape {tuple(packed.scales.shape)}"
        return f"has scales of {found}; its codes need {count:,} of torch.bfloat16"
    return None


def pack(value: Tensor, stored: Format) -> Packed:
    """A dense tensor, rounded to nearest. The codes get its strides."""
    packed = Packed(
        torch.empty_like(value, dtype=codes_dtype(stored)),
        value.new_empty(scale_count(value.numel()), dtype=torch.bfloat16),
    )
    half = torch.full((), noise.HALF, dtype=torch.int32, device=value.device)
    for scalars, own_codes, own_scales in _pieces(value, packed):
        new_codes, new_scales = stored.store(scalars.float(), half)
        own_codes.copy_(new_codes)
        own_scales.copy_(new_scales[:: codes.BLOCK])
    return packed


def unpack(packed: Packed, dtype: torch.dtype = torch.bfloat16, device: torch.device | None = None) -> Tensor:
    """The numbers, laid out and placed like the codes. Even bfloat16 holds them exactly."""
    own = shards.local(packed.codes)
    value = torch.empty_like(own, dtype=dtype, device=device)
    stored = formats.UNSIGNED if own.dtype == torch.uint8 else formats.SIGNED
    for scalars, own_codes, own_scales in _pieces(value, Packed(own, packed.scales.to(own.device))):
        scalars.copy_(stored.load(own_codes, codes.for_each_element(own_scales, len(own_codes))).to(dtype))
    return shards.like(packed.codes, value)


def unpacked(name: str, entry: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
    """A copy of a state that may be damaged, with float32 numbers in place of what was packed."""
    found = gathered(entry)
    for key, value in found.items():
        if isinstance(value, Packed) and (problem := problem_of(value)):
            problems.add(InvalidState, name, f"state '{key}' for '{name}' {problem}")
        elif isinstance(value, Packed):
            found[key] = unpack(value, torch.float32)
    return found


def _pieces(value: Tensor, packed: Packed) -> zip[tuple[Tensor, Tensor, Tensor]]:
    return zip(
        flat(value, value.dtype).split(PIECE),
        flat(packed.codes, torch.int8).split(PIECE),
        packed.scales.split(PIECE // codes.BLOCK),
        strict=True,
    )
