"""Graphs and bindings as JSON. An operand that JSON lacks is an object with one key, which names its kind."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fusestep.errors import InvalidGraph
from fusestep.graph.ir import Dimension, Drop, Init, Operation, SliceRange, Slot, TensorRef

VERSION = 1
MAX_BYTES = 64 << 20

_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_BY_NAME = {str(value): value for value in vars(torch).values() if isinstance(value, _NAMED)}
_SPECIAL: dict[str, type[Operation]] = {"init": Init, "drop": Drop}


def write_graph(operations: Sequence[Operation]) -> str:
    listed = [
        {
            "operator": operation.operator,
            "arguments": {name: _encode(value) for name, value in operation.arguments},
            "results": _encode(operation.results),
            "writes": operation.writes,
            "views": operation.views,
        }
        for operation in operations
    ]
    return _dump("fusestep.graph", operations=listed)


def read_graph(text: str | bytes) -> tuple[Operation, ...]:
    with _reading(text, "fusestep.graph") as document:
        return tuple(map(_operation, _of(list, document["operations"])))


def write_bindings(
    tensors: Mapping[int, int], shapes: Sequence[int], scalars: Sequence[Any], ranges: Sequence[SliceRange]
) -> str:
    bounds = [[bound.start, bound.end, bound.step] for bound in ranges]
    pairs = list(tensors.items())
    return _dump("fusestep.bindings", tensors=pairs, shapes=shapes, scalars=_encode(tuple(scalars)), ranges=bounds)


def read_bindings(text: str | bytes) -> tuple[dict[int, int], tuple[int, ...], tuple[Any, ...], tuple[SliceRange, ...]]:
    with _reading(text, "fusestep.bindings") as document:
        tensors, shapes, scalars, ranges = (
            _of(list, document[key]) for key in ("tensors", "shapes", "scalars", "ranges")
        )
        return (
            {_count(relative): _count(concrete) for relative, concrete in tensors},
            tuple(map(_count, shapes)),
            tuple(_of(int | float | complex, _decode(value)) for value in scalars),
            tuple(SliceRange(_of(int | None, a), _of(int | None, b), _count(step)) for a, b, step in ranges),
        )


def _dump(kind: str, **fields: Any) -> str:
    text = json.dumps({"format": kind, "version": VERSION, **fields}, separators=(",", ":"), allow_nan=False)
    if len(text) > MAX_BYTES:
        raise InvalidGraph(f"the JSON would take {len(text):,} bytes, over the limit of {MAX_BYTES:,}")
    return text


@contextlib.contextmanager
def _reading(text: str | bytes, kind: str) -> Iterator[dict[str, Any]]:
    try:
        if len(_of(str | bytes, text)) > MAX_BYTES:
            raise InvalidGraph(f"the JSON has {len(text):,} bytes, over the limit of {MAX_BYTES:,}")
        document = _of(dict, json.loads(text))
        if document.get("format") != kind:
            raise InvalidGraph(f"this JSON does not have the format {kind!r}")
        if not 1 <= _count(document["version"]) <= VERSION:
            raise InvalidGraph(f"this JSON has version {document['version']}, not {VERSION}; upgrade fusestep")
        yield document
    except InvalidGraph:
        raise
    except (ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
        raise InvalidGraph(f"the JSON of a {kind} is malformed: {type(error).__name__}: {error}") from error


def _operation(fields: Any) -> Operation:
    name = _of(str, _of(dict, fields)["operator"])
    arguments = tuple((key, _decode(value)) for key, value in _of(dict, fields["arguments"]).items())
    results = tuple(_of(TensorRef, _decode(value)) for value in _of(list, fields["results"]))
    writes, views = (tuple(_of(str, item) for item in _of(list, fields[key])) for key in ("writes", "views"))
    return _SPECIAL.get(name, Operation)(name, arguments, results, writes, views)


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_encode, value))
    if isinstance(value, TensorRef):
        return {"tensor": [value.id, value.shape, str(value.dtype), value.status]}
    if isinstance(value, Slot):
        return {value.kind: value.index}
    if isinstance(value, Dimension):
        return {"dimension": value.value}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, complex):
        return {"complex": [repr(value.real), repr(value.imag)]}
    if isinstance(value, (*_NAMED, torch.device)):
        return {"device" if isinstance(value, torch.device) else "torch": str(value)}
    if isinstance(value, int | float | str | None):
        return value
    raise InvalidGraph(f"JSON has no place for a {type(value).__name__}, which the graph has as an argument")


def _decode(data: Any, in_list: bool = False) -> Any:
    if isinstance(data, list) and not in_list:
        return tuple(_decode(item, in_list=True) for item in data)
    if not isinstance(data, list | dict):
        if isinstance(data, int) and not -(2**63) <= data < 2**64:
            raise ValueError("an integer does not fit 64 bits")
        return data
    ((kind, value),) = _of(dict, data).items()
    if kind == "tensor":
        key, shape, dtype, status = value
        if status not in ("new", "read", "consumed"):
            raise ValueError(f"a tensor has the status {str(status)[:20]!r}")
        return TensorRef(_count(key), tuple(map(_count, _of(list, shape))), _of(torch.dtype, _BY_NAME[dtype]), status)
    if kind in ("scalars", "ranges"):
        return Slot(kind, _count(value))
    if kind == "dimension":
        return Dimension(_count(value))
    if kind == "complex":
        return complex(*(float(_of(str, part)) for part in _of(list, value)))
    readers: dict[str, Any] = {"float": float, "device": torch.device, "torch": _BY_NAME.__getitem__}
    return readers[kind](_of(str, value))


def _of(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"found {type(value).__name__} in place of {getattr(kind, '__name__', kind)}")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("an id, size or index is not a whole number")
    return value
