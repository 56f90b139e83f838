"""Encode nested Python values as JSON without loss, with their tensors stored separately. Also copy such values.

A value that JSON lacks is written as ``{"$": kind, "value": ...}``. Decoding builds only the kinds that are listed
here, so a file cannot run code.
"""

from __future__ import annotations

import base64
import copy
import enum
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.checkpoint.contents import tie_key
from fusestep.errors import DamagedCheckpoint, UnsupportedContent
from fusestep.optim.checks import is_lazy_or_meta
from fusestep.sharding import shards

#: How deeply containers may nest.
MAX_DEPTH = 64

#: The keys and indices that lead to a nested value.
Path = tuple[Hashable, ...]

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_SEQUENCE_NAMES = {kind: name for name, kind in _SEQUENCES.items()}
_MAPPING_NAMES = {kind: name for name, kind in _MAPPINGS.items()}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode(value: Any, store: Callable[[Tensor, Path], str] | None, path: Path = ()) -> Any:
    """Return ``value`` as JSON data. ``path`` is where it lies in the checkpoint, for error messages.

    ``store`` is called with each tensor and its path, and returns the name that ``decode`` will look it up by. Without
    ``store``, tensors, arrays, sets, bytes, Python's complex numbers, dtypes and devices are refused.
    """
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, str) and not isinstance(value, enum.Enum):  # such as ``torch.__version__``
        return str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _tagged("float", repr(float(value)))
    if isinstance(value, Tensor) and store:
        return _tagged("complex tensor" if value.is_complex() else "tensor", store(value, path))
    if len(path) >= MAX_DEPTH:
        raise UnsupportedContent(f"{show(path[:4])} nests more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(value, Mapping):
        items = [(key, encode(item, store, (*path, key))) for key, item in value.items()]
        kind = _MAPPING_NAMES.get(type(value), "dict")
        if kind == "dict" and "$" not in value and all(type(key) is str for key in value):
            return dict(items)
        return _tagged(kind, [[encode(key, None, (*path, key)), item] for key, item in items])
    if isinstance(value, list | tuple) or (store and isinstance(value, set | frozenset)):
        encoded = [encode(item, store, (*path, index)) for index, item in enumerate(value)]
        return encoded if isinstance(value, list) else _tagged(_SEQUENCE_NAMES.get(type(value), "tuple"), encoded)
    if isinstance(value, np.generic if store is None else np.generic | np.ndarray) and value.dtype.kind in "biufc":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return _tagged("numpy", [value.dtype.str, shape, _text(value.tobytes())])
    if store and isinstance(value, bytes):
        return _tagged("bytes", _text(value))
    if store and isinstance(value, complex):
        return _tagged("complex", encode([value.real, value.imag], None))
    if store and isinstance(value, torch.dtype | torch.device):
        return _tagged(type(value).__name__, str(value))
    allowed = "dicts, lists, strings, numbers, booleans and None" + (", and tensors" if store else "")
    raise UnsupportedContent(f"{show(path)} is a {type(value).__name__}, which cannot be saved; use {allowed}")


def decode(data: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Invert ``encode``, looking up each tensor by its name. Malformed data raises ``DamagedCheckpoint``."""
    try:
        return _decode(data, tensors, 0)
    except DamagedCheckpoint:
        raise
    except (ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
        raise DamagedCheckpoint(f"its list of contents is malformed ({type(error).__name__})") from error


def _decode(data: Any, tensors: Mapping[str, Tensor], depth: int) -> Any:
    if not isinstance(data, list | dict):
        return data
    if depth > MAX_DEPTH:
        raise DamagedCheckpoint(f"its contents nest more than {MAX_DEPTH} deep")
    depth += 1
    if isinstance(data, list):
        return [_decode(item, tensors, depth) for item in data]
    if "$" not in data:
        return {key: _decode(item, tensors, depth) for key, item in data.items()}
    kind, value = data["$"], data["value"]
    if kind == "tensor":
        return tensors[value]
    if kind == "complex tensor":
        return tensors[value] if tensors[value].is_complex() else torch.view_as_complex(tensors[value])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_decode(key, {}, depth): _decode(item, tensors, depth) for key, item in value})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([_decode(item, tensors, depth) for item in value])
    return _LEAVES[kind](value)


def _numpy(value: Any) -> Any:
    name, shape, text = value
    if not (isinstance(name, str) and name[1:2] in tuple("biufc") and name[2:].isdigit()):
        raise ValueError(name)
    array = np.frombuffer(_bytes(text), dtype=name).reshape(shape or ())
    return array[()] if shape is None else array.copy()


def _bytes(text: Any) -> bytes:
    return base64.b64decode(text, validate=True)


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "numpy": _numpy,
    "bytes": _bytes,
    "complex": lambda pair: complex(*_decode(pair, {}, MAX_DEPTH - 1)),
    "dtype": _DTYPES.__getitem__,
    "device": lambda name: torch.device(str(name)),
}


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of nested dicts, lists and tuples, with ``change`` applied to every other value."""
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_leaves(item, change)
        return result
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change) for item in value)
    return change(value)


def host_copy(value: Any, pinned: bool = False) -> Any:
    """Return a deep copy whose tensors are on the CPU. Tied tensors stay tied; lazy and meta ones are not copied.

    Use ``pinned`` for a copy that is made repeatedly: torch caches pinned memory, and a GPU fills it far faster.
    """
    copies: dict[Hashable, Tensor] = {}
    devices_to_sync: set[torch.device] = set()

    def fetch(tensor: Tensor) -> Tensor:
        if is_lazy_or_meta(tensor):
            return tensor
        if shards.is_dtensor(tensor):
            return shards.like(tensor, fetch(shards.local(tensor)))
        if not (pinned and tensor.is_cuda):
            return tensor.detach().to("cpu", copy=True)
        devices_to_sync.add(tensor.device)
        return tensor.detach().to("cpu", non_blocking=True)

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.deepcopy(leaf)
        if (key := tie_key(leaf)) not in copies:
            copies[key] = fetch(leaf)
        return copies[key]

    result = map_leaves(value, take)
    for device in devices_to_sync:
        torch.cuda.current_stream(device).synchronize()
    return result


def show(path: Path) -> str:
    """Format a path as a Python expression, such as ``extra['sizes'][0]``."""
    return "".join([str(path[0]), *(f"[{key!r}]" for key in path[1:])]) if path else "the value"


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {"$": kind, "value": value}


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
