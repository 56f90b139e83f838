"""What the numbers of a saved state say. Unlike the checks of its form, these read data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.formats import MASTER_KEYS
from fusestep.errors import InvalidState
from fusestep.optim.checks import Problems
from fusestep.optim.state import packing
from fusestep.optim.state.packing import Packed
from fusestep.optim.state.spec import StateTensorSpec, has_same_codes
from fusestep.sharding import shards


def check_values(name: str, value: Tensor | Packed, part: StateTensorSpec, problems: Problems) -> None:
    """Note a value that no run can have produced, unless the parameter has a problem already."""
    if name not in problems and (fault := _impossible_value(shards.local(value), part)):
        problems.add(InvalidState, name, f"state '{part.key}' for '{name}' holds {fault}; use an earlier checkpoint")


def _impossible_value(value: Tensor | Packed, part: StateTensorSpec) -> str | None:
    if isinstance(value, Packed):
        if bool(value.scales.signbit().any()):
            return "a negative scale"
        signs_matter = part.nonnegative and value.codes.dtype == torch.int8
        value = shards.local(packing.unpack(value)) if signs_matter else value.scales
    if (value.dtype, part.dtype) == (torch.int32, torch.int16) and not torch.equal(value.short().int(), value):
        return "a value beyond int16"
    if part.key in MASTER_KEYS or not value.numel():
        return None
    real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    real = real.float() if real.element_size() == 1 else real
    lowest, highest = torch.stack(real.detach().aminmax()).tolist()  # NaN if any element is
    if math.isnan(lowest):
        return "NaN"
    if part.nonnegative:  # a square can overflow in a run that is otherwise healthy
        return "a negative value" if lowest < 0 else None
    return "infinity" if math.inf in (-lowest, highest) and math.isfinite(part.start) else None


def same_numbers(a: Tensor | Packed, b: Tensor | Packed, param: Tensor) -> bool:
    """Whether they stand for the same numbers in this rank's part of the parameter."""
    first, second = (shards.part_for(packing.unpack(v) if isinstance(v, Packed) else v, param) for v in (a, b))
    return bool((first == second.to(first.device)).all())


def loses_precision(
    entry: Mapping[str, Any], kept: Mapping[str, Any], param: Tensor, parts: Sequence[StateTensorSpec]
) -> bool:
    """Whether the state that was ``kept`` holds less than the saved ``entry``."""
    if any(entry.get(key) is not None and key not in kept for key in MASTER_KEYS):
        return True
    for part in parts:
        saved = entry.get(part.key)
        if saved is None or (isinstance(saved, Packed) and has_same_codes(saved, param, part)):
            continue
        if part.packing and not same_numbers(kept[part.key], saved, param):
            return True
        is_number = isinstance(saved, Tensor) and (saved.is_floating_point() or saved.is_complex())
        if is_number and part.dtype.itemsize < saved.dtype.itemsize:
            return True
    return False
