"""Helpers for checking options: read a number that a user gave, and build the error for a bad value."""

from __future__ import annotations

import difflib
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.errors import InvalidOption

_NUMBER = re.compile(r"\d|^\W*inf$", re.IGNORECASE)
_DTYPES = {
    name: dtype
    for dtype, names in {
        torch.float64: "float64 fp64 f64 double",
        torch.float32: "float32 fp32 f32 float 32bit",
        torch.float16: "float16 fp16 f16 half",
        torch.bfloat16: "bfloat16 bf16",
        torch.int8: "int8 i8 8bit",
    }.items()
    for name in names.split()
}


def invalid(option: str, value: Any, requirement: str, where: str = "") -> InvalidOption:
    """Return the error for a bad option. ``requirement`` gives the remedy, and ``where`` may name the group."""
    items = value if isinstance(value, tuple | list) else [value]
    if "number" in requirement and (texts := [i for i in items if isinstance(i, str) and _NUMBER.search(i)]):
        requirement += f". {texts[0]!r} is text, not a number (in YAML, write 1e-3 as 1.0e-3)"
    return InvalidOption(f"{option}={value!r}{where} is not valid: {requirement}", option=option, value=value)


def choices(wrong: str, known: Iterable[str], kind: str) -> str:
    """Return the remedy for an unknown name: the nearest known one, if any is near, and then all of them."""
    names = list(dict.fromkeys(known))
    wrong = wrong.lower()
    nearest = [name for name in names if name == _initials(wrong) or wrong == _initials(name)]
    nearest = nearest or difflib.get_close_matches(wrong, names, n=1, cutoff=0.5)
    listed = f"{kind} are {', '.join(names)}"
    return f"did you mean {nearest[0]!r}? The {listed}" if nearest else f"the {listed}"


def _initials(name: str) -> str:
    """Return ``lr`` for ``learning_rate``, and a single word as it is."""
    return "".join(word[:1] for word in name.split("_")) if "_" in name else name


def spelled_dtype(value: Any) -> Any:
    """Return the dtype that text such as ``"bf16"`` or ``"torch.int8"`` names. Anything else stays as it is."""
    return _DTYPES.get(value.strip().lower().removeprefix("torch."), value) if isinstance(value, str) else value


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
