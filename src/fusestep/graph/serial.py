"""Write graphs and bindings as JSON, and read them back without trusting the text.

An operand for which JSON has no type is written as an object with one key, its tag, such as ``{"dimension": 2}``.
"""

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

_TORCH_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
_TORCH_CONSTANTS = {str(value): value for value in vars(torch).values() if isinstance(value, _TORCH_CONSTANT_TYPES)}
_SPECIAL_OPERATIONS: dict[str, type[Operation]] = {"init": Init, "drop": Drop}


def write_graph(operations: Sequence[Operation]) -> str:
    encoded = [
        {
            "operator": operation.operator,
            "arguments": {name: _encode(value) for name, value in operation.arguments},
            "results": _encode(operation.results),
            "writes": operation.writes,
            "views": operation.views,
        }
        for operation in operations
    ]
    return _dump("fusestep.graph", operations=encoded)


def read_graph(text: str | bytes) -> tuple[Operation, ...]:
    with _reading(text, "fusestep.graph") as document:
        return tuple(map(_decode_operation, _expect(list, document["operations"])))


def write_bindings(
    tensors: Mapping[int, int], shapes: Sequence[int], scalars: Sequence[Any], ranges: Sequence[SliceRange]
) -> str:
    bounds = [[bound.start, bound.end, bound.step] for bound in ranges]
    pairs = list(tensors.items())
    return _dump("fusestep.bindings", tensors=pairs, shapes=shapes, scalars=_encode(tuple(scalars)), ranges=bounds)


def read_bindings(text: str | bytes) -> tuple[dict[int, int], tuple[int, ...], tuple[Any, ...], tuple[SliceRange, ...]]:
    """Return the fields of a ``Bindings``, in order."""
    with _reading(text, "fusestep.bindings") as document:
        tensors, shapes, scalars, ranges = (
            _expect(list, document[key]) for key in ("tensors", "shapes", "scalars", "ranges")
        )
        return (
            {_whole_number(relative): _whole_number(concrete) for relative, concrete in tensors},
            tuple(map(_whole_number, shapes)),
            tuple(_expect(int | float | complex, _decode(value)) for value in scalars),
            tuple(
                SliceRange(_expect(int | None, a), _expect(int | None, b), _whole_number(step)) for a, b, step in ranges
            ),
        )


def _dump(format_name: str, **fields: Any) -> str:
    text = json.dumps({"format": format_name, "version": VERSION, **fields}, separators=(",", ":"), allow_nan=False)
    if len(text) > MAX_BYTES:
        raise InvalidGraph(f"the JSON would take {len(text):,} bytes, over the limit of {MAX_BYTES:,}")
    return text


@contextlib.contextmanager
def _reading(text: str | bytes, format_name: str) -> Iterator[dict[str, Any]]:
    """Yield the parsed JSON after checking its size, format and version.

    Errors that malformed data causes, here or in the ``with`` block, are raised as ``InvalidGraph``.
    """
    try:
        if len(_expect(str | bytes, text)) > MAX_BYTES:
            raise InvalidGraph(f"the JSON has {len(text):,} bytes, over the limit of {MAX_BYTES:,}")
        document = _expect(dict, json.loads(text))
        if document.get("format") != format_name:
            raise InvalidGraph(f"this JSON does not have the format {format_name!r}")
        if not 1 <= _whole_number(document["version"]) <= VERSION:
            raise InvalidGraph(f"this JSON has version {document['version']}, not {VERSION}; upgrade fusestep")
        yield document
    except InvalidGraph:
        raise
    except (ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
        raise InvalidGraph(f"the JSON of a {format_name} is malformed: {type(error).__name__}: {error}") from error


def _decode_operation(fields: Any) -> Operation:
    name = _expect(str, _expect(dict, fields)["operator"])
    arguments = tuple((key, _decode(value)) for key, value in _expect(dict, fields["arguments"]).items())
    results = tuple(_expect(TensorRef, _decode(value)) for value in _expect(list, fields["results"]))
    writes, views = (tuple(_expect(str, item) for item in _expect(list, fields[key])) for key in ("writes", "views"))
    return _SPECIAL_OPERATIONS.get(name, Operation)(name, arguments, results, writes, views)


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
    if isinstance(value, (*_TORCH_CONSTANT_TYPES, torch.device)):
        return {"device" if isinstance(value, torch.device) else "torch": str(value)}
    if isinstance(value, int | float | str | None):
        return value
    raise InvalidGraph(f"JSON has no place for a {type(value).__name__}, which the graph has as an argument")


def _decode(data: Any, in_list: bool = False) -> Any:
    """Return the operand that ``_encode`` wrote. Nested lists are refused."""
    if isinstance(data, list) and not in_list:
        return tuple(_decode(item, in_list=True) for item in data)
    if not isinstance(data, list | dict):
        if isinstance(data, int) and not -(2**63) <= data < 2**64:
            raise ValueError("an integer does not fit 64 bits")
        return data
    ((tag, value),) = _expect(dict, data).items()
    if tag == "tensor":
        key, shape, dtype, status = value
        if status not in ("new", "read", "consumed"):
            raise ValueError(f"a tensor has the status {str(status)[:20]!r}")
        return TensorRef(
            _whole_number(key),
            tuple(map(_whole_number, _expect(list, shape))),
            _expect(torch.dtype, _TORCH_CONSTANTS[dtype]),
            status,
        )
    if tag in ("scalars", "ranges"):
        return Slot(tag, _whole_number(value))
    if tag == "dimension":
        return Dimension(_whole_number(value))
    if tag == "complex":
        return complex(*(float(_expect(str, part)) for part in _expect(list, value)))
    readers: dict[str, Any] = {"float": float, "device": torch.device, "torch": _TORCH_CONSTANTS.__getitem__}
    return readers[tag](_expect(str, value))


def _expect(expected: Any, value: Any) -> Any:
    """Return ``value``, or raise ``TypeError`` if it is not of the ``expected`` type."""
    if not isinstance(value, expected):
        raise TypeError(f"found {type(value).__name__} in place of {getattr(expected, '__name__', expected)}")
    return value


def _whole_number(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("an id, size or index is not a whole number")
    return value
