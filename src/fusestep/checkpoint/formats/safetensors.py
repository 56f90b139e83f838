"""Write and parse the header of a safetensors file: an 8-byte length, then JSON that locates each tensor's bytes.

The safetensors library is not used, because it needs host copies of all tensors at once, and exposes neither the
header's bytes nor the tensors' offsets. That rules out both checksums and saving in bounded memory.
"""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.checkpoint.formats.base import is_shape
from fusestep.errors import DamagedCheckpoint, UnsupportedContent, UnsupportedFormat

#: The safetensors library's limit on the size of a header, in bytes.
MAX_HEADER = 100_000_000
METADATA = "__metadata__"

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Entry(NamedTuple):
    """A tensor's entry in the header. ``start`` and ``end`` are byte offsets from the start of the file."""

    dtype: torch.dtype
    shape: list[int]
    start: int
    end: int


def header_bytes(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> bytearray:
    """Return the header for tensors that are stored end to end in this order, padded so that the first is aligned."""
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    if len(text) > MAX_HEADER:
        raise UnsupportedContent(f"its header would take {len(text):,} bytes, over the limit of {MAX_HEADER:,}")
    return bytearray(len(text).to_bytes(8, "little") + text)


def header_end(data: mmap.mmap) -> int:
    """Return the offset at which the header ends, after checking that it lies inside the file."""
    if len(data) < 10:
        raise DamagedCheckpoint(f"it has only {len(data)} bytes; it was cut short, or is no checkpoint")
    size = int.from_bytes(data[:8], "little")
    if size > len(data) - 8 and data[8:9] != b"{":
        raise UnsupportedFormat(f"it is not a safetensors file: it starts with {data[:16]!r}")
    if size > len(data) - 8:
        raise DamagedCheckpoint(f"its header claims {size:,} bytes, but the file has {len(data):,}; was it cut short?")
    if size > MAX_HEADER:
        raise DamagedCheckpoint(f"its header claims {size:,} bytes, over the limit of {MAX_HEADER:,}")
    return 8 + size


def parse_json(text: bytes | str) -> Any:
    """Parse JSON from a file. Raise ``DamagedCheckpoint`` if it is invalid or repeats a key."""
    try:
        return json.loads(text if isinstance(text, str) else text.decode(), object_pairs_hook=_dict_without_repeats)
    except RecursionError:
        raise DamagedCheckpoint("its header nests too deeply") from None
    except ValueError as error:
        raise DamagedCheckpoint(f"its header is not valid JSON ({error})") from None


def split_header(header: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """Split a parsed header into its metadata and its tensor entries, which ``read_entries`` has yet to check."""
    metadata = (header.pop(METADATA, None) or {}) if isinstance(header, dict) else None
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise DamagedCheckpoint("its header is not that of a safetensors file")
    return metadata, header


def read_entries(raw_entries: Mapping[str, Any], start: int, size: int) -> dict[str, Entry]:
    """Parse the tensor entries, which must cover the file from ``start`` to ``size`` with no gap or overlap."""
    entries = {name: _parse_entry(name, fields, start) for name, fields in raw_entries.items()}
    for name, entry in sorted(entries.items(), key=lambda item: item[1][2:]):
        if entry.start != start:
            raise DamagedCheckpoint(f"the tensor {name!r} does not start where the one before it ends")
        start = entry.end
    if start != size:
        cause = "it was cut short" if start > size else "something was appended"
        raise DamagedCheckpoint(f"it has {size:,} bytes, but its header describes {start:,}: {cause}")
    return entries


def _parse_entry(name: str, fields: Any, data_start: int) -> Entry:
    code, shape, span = map(fields.get, ("dtype", "shape", "data_offsets")) if type(fields) is dict else (None,) * 3
    if type(code) is str and type(span) is list and len(span) == 2 and is_shape(shape):
        if code not in DTYPES:
            raise UnsupportedFormat(f"the tensor {name!r} has the unknown dtype {code!r}")
        start, end = span
        valid_offsets = type(start) is type(end) is int and 0 <= start < 2**63
        if valid_offsets and end - start == math.prod(shape) * DTYPES[code].itemsize:
            return Entry(DTYPES[code], shape, data_start + start, data_start + end)
    raise DamagedCheckpoint(f"the header's entry for {name!r} is malformed")


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("a key is repeated")
    return result
