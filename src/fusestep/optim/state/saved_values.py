"""Check the values in a saved state. Unlike the checks of shape and dtype, these read every element."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.errors import FusestepWarning, InvalidState
from fusestep.optim.checks import Problems
from fusestep.optim.state import packing
from fusestep.optim.state.packing import Packed
from fusestep.optim.state.spec import StateSpec
from fusestep.optim.state.tensor_spec import StateTensorSpec, has_same_codes
from fusestep.rules.state_keys import MASTER_KEYS
from fusestep.sharding import shards


def check_values(name: str, state: Mapping[str, Any], specs: Iterable[StateTensorSpec], problems: Problems) -> None:
    """Add to ``problems`` a value that no run can have produced, unless the parameter has a problem already."""
    for spec in specs:
        value = state.get(spec.key)
        if value is not None and name not in problems and (fault := _impossible_value(shards.local(value), spec)):
            advice = "use an earlier checkpoint"
            problems.add(InvalidState, name, f"state '{spec.key}' for '{name}' holds {fault}; {advice}")


def _impossible_value(value: Tensor | Packed, spec: StateTensorSpec) -> str | None:
    """Return a phrase for the first kind of value that the rule cannot have produced, or ``None``."""
    if isinstance(value, Packed):
        if bool(value.scales.signbit().any()):
            return "a negative scale"
        signs_matter = spec.nonnegative and value.codes.dtype == torch.int8
        value = shards.local(packing.unpack(value)) if signs_matter else value.scales
    if (value.dtype, spec.dtype) == (torch.int32, torch.int16) and not torch.equal(value.short().int(), value):
        return "a value beyond int16"
    if spec.key in MASTER_KEYS or not value.numel():
        return None
    real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    real = real.float() if real.element_size() == 1 else real
    lowest, highest = torch.stack(real.detach().aminmax()).tolist()  # NaN if any element is
    if math.isnan(lowest):
        return "NaN"
    if spec.nonnegative:  # a square can overflow in a run that is otherwise healthy
        return "a negative value" if lowest < 0 else None
    may_be_infinite = spec.start is None or not math.isfinite(spec.start)  # a weight may be, as in a mask
    return "infinity" if math.inf in (-lowest, highest) and not may_be_infinite else None


def same_numbers(a: Tensor | Packed, b: Tensor | Packed, param: Tensor) -> bool:
    """Return whether two saved tensors, packed or not, have the same values in this rank's shard."""
    first, second = (shards.shard_for(packing.unpack(v) if isinstance(v, Packed) else v, param) for v in (a, b))
    return bool((first == second.to(first.device)).all())


def loses_precision(entry: Mapping[str, Any], kept: Mapping[str, Any], state_spec: StateSpec) -> bool:
    """Return whether the state that was ``kept`` is less precise than the saved ``entry`` that it came from."""
    if any(entry.get(key) is not None and key not in kept for key in MASTER_KEYS):
        return True
    for spec in state_spec.tensors:
        saved = entry.get(spec.key)
        if saved is None or (isinstance(saved, Packed) and has_same_codes(saved, state_spec.param, spec)):
            continue
        if spec.packing and not same_numbers(kept[spec.key], saved, state_spec.param):
            return True
        is_number = isinstance(saved, Tensor) and (saved.is_floating_point() or saved.is_complex())
        if is_number and spec.dtype.itemsize < saved.dtype.itemsize:
            return True
    return False


def has_underflowed(first_moments: Iterable[Tensor], second_moment: Tensor) -> bool:
    """Return whether the second moment is zero somewhere that a first moment is not, as after a cast to float16.

    In float32 that happens only to gradients far smaller than any float16, which ``eps`` makes harmless.
    """
    zero = shards.local(second_moment) == 0
    if not zero.any():
        return False
    moments = [shards.local(moment) for moment in first_moments]
    return any(bool((zero & (m.to(zero.device).abs() >= 2**-24)).any()) for m in moments if m.shape == zero.shape)


def warn_of_underflow(names: Sequence[str]) -> None:
    """Warn if there are any parameters for which ``has_underflowed`` was true."""
    if names:
        warnings.warn(
            f"the second moments of {len(names)} parameters (first '{names[0]}') are zero where the first moments are "
            "not, as happens when they are saved in float16. The next updates will be far too large; load a float32 "
            "copy, or clear the optimizer's state",
            FusestepWarning,
            stacklevel=2,
        )
