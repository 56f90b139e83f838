"""Look up C functions in torch's shared libraries."""

from __future__ import annotations

import ctypes
import functools

import torch


def native_symbol(name: str) -> int | None:
    """Return the address of a C function in torch or in a library that it links, or ``None`` if there is none."""
    try:
        return ctypes.cast(getattr(_library(), name), ctypes.c_void_p).value
    except (AttributeError, OSError):
        return None


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)
