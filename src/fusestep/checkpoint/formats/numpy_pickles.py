"""Read the NumPy scalars and arrays in a file of ``torch.save``, which ``weights_only=True`` alone would refuse.

NumPy's own constructors are not safe to allow: they can build an array of object pointers from a file's bytes. So the
names that NumPy writes in a pickle are given stand-ins, which build only numbers, booleans and strings.
"""

from __future__ import annotations

import contextlib
import pickle
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import serialization


class RefusedDtype(pickle.UnpicklingError):
    """A pickle has a NumPy value of objects, records or dates. The message names its kind."""


class _NumpyDtype:
    """Stands in for ``numpy.dtype``. Of the pickled state it takes only the byte order."""

    def __init__(self, code: str, *flags: bool) -> None:
        if not re.fullmatch(r"[biufcSU]\d+", code):
            kinds = {"O": "object", "V": "structured", "M": "datetime64", "m": "timedelta64"}
            raise RefusedDtype(f"a NumPy value of {kinds.get(code[:1], code)} dtype")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _NumpyArray(np.ndarray[Any, Any]):
    """Stands in for ``numpy.ndarray``. A pickle creates it empty, and then sets its shape, dtype and bytes."""

    def __new__(cls, *ignored: object) -> _NumpyArray:
        return np.empty(0).view(cls)

    def __setstate__(self, state: Any) -> None:
        if self.size:  # a tensor may share the memory that this would free
            raise ValueError("a NumPy array is filled twice")
        _, shape, dtype, is_fortran, data = state
        checked = np.frombuffer(data, _dtype_of(dtype)).reshape(shape)  # raises unless the bytes fill the shape
        super().__setstate__((1, checked.shape, checked.dtype, is_fortran, checked.tobytes()))


def _scalar(stand_in: _NumpyDtype, data: bytes) -> Any:
    dtype = _dtype_of(stand_in)
    (value,) = np.frombuffer(data, dtype) if dtype.itemsize else np.zeros(1, dtype)  # an empty string has no bytes
    return value.item() if dtype.kind in "SU" else value


def _dtype_of(stand_in: object) -> np.dtype[Any]:
    if not isinstance(stand_in, _NumpyDtype):
        raise TypeError("a NumPy value has no dtype")
    return stand_in.dtype


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _NumpyDtype,
    "numpy.ndarray": _NumpyArray,
    "numpy.core.multiarray._reconstruct": _NumpyArray,  # NumPy 1
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray._reconstruct": _NumpyArray,  # NumPy 2
    "numpy._core.multiarray.scalar": _scalar,
    "builtins.bytes": lambda: b"",  # how pickle writes the data of an empty array
}
_lock = threading.Lock()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let ``weights_only=True`` read NumPy values during the block. Pass what it loads through ``finished``.

    torch has one list of allowed names for the whole process. The program's own entries for NumPy's names would compete
    with the stand-ins, so they are taken out until the block ends.
    """
    with _lock:
        before: list[Any] = serialization.get_safe_globals()
        others = [entry for entry in before if _pickled_name(entry) not in _STAND_INS]
        try:
            serialization.clear_safe_globals()
            serialization.add_safe_globals([*others, *((stand_in, name) for name, stand_in in _STAND_INS.items())])
            yield
        finally:
            serialization.clear_safe_globals()
            serialization.add_safe_globals(before)


def finished(leaf: Any) -> Any:
    """Turn a stand-in array into an ordinary one, or into lists if it holds strings, and a dtype into its name."""
    if isinstance(leaf, _NumpyDtype):
        return str(leaf.dtype)
    if not isinstance(leaf, _NumpyArray):
        return leaf
    return leaf.tolist() if leaf.dtype.kind in "SU" else np.asarray(leaf)


def _pickled_name(entry: Any) -> str:
    return str(entry[1]) if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"
