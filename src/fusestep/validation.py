"""Reading a number that a user gave, and refusing an option by name."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from torch import Tensor

from fusestep.errors import InvalidOption


def invalid(option: str, value: Any, requirement: str, where: str = "") -> InvalidOption:
    return InvalidOption(f"{option}={value!r}{where} is not valid: {requirement}", option=option, value=value)


def real_number(value: Any) -> float | None:
    """The value of a real number or of a one-element CPU tensor, and otherwise ``None``."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, Tensor):
        readable = value.numel() == 1 and value.is_cpu and not value.is_complex()
        return float(value.detach()) if readable else None
    try:
        return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None
    except OverflowError:  # an integer of hundreds of digits
        return None
