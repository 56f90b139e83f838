"""Helpers for checking options: read a number that a user gave, and build the error for a bad value."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fusestep.errors import InvalidOption


def invalid(option: str, value: Any, requirement: str, where: str = "") -> InvalidOption:
    """Return the error for a bad option. ``requirement`` gives the remedy, and ``where`` may name the group."""
    return InvalidOption(f"{option}={value!r}{where} is not valid: {requirement}", option=option, value=value)


def real_number(value: Any) -> float | None:
    """Convert a real number, or a one-element array or CPU tensor, to a float.

    Return ``None`` for anything else, which includes a Python bool and a tensor on a GPU.
    """
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, Tensor):
        readable = value.numel() == 1 and value.is_cpu and not value.is_complex()
        return float(value.detach()) if readable else None
    try:
        return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None
    except OverflowError:  # an integer of hundreds of digits
        return None


def plain_sequence(value: Any) -> Any:
    """Return a sequence of another library, such as OmegaConf's list, as a tuple. Anything else stays as it is."""
    if isinstance(value, tuple | list | str | bytes) or not isinstance(value, Sequence):
        return value
    return tuple(map(plain_sequence, value))
