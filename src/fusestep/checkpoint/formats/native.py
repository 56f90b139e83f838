"""The native format: a safetensors file whose metadata holds the checksums and everything that is not a tensor.

The metadata has a checksum of the header itself (the *seal*), a checksum for each tensor, the format version, and the
*manifest*: the ``Contents`` as JSON, with names in place of the tensors.
"""

from __future__ import annotations

import functools
import json
import mmap
import re
from collections.abc import Hashable
from pathlib import Path
from typing import BinaryIO

import torch
import xxhash
from torch import Tensor

from fusestep.checkpoint import tree
from fusestep.checkpoint.contents import Contents, tie_key
from fusestep.checkpoint.formats import safetensors
from fusestep.checkpoint.formats.base import Checksum, Reader, Span, Writer
from fusestep.checkpoint.formats.sequential import write_in_order, xxh3
from fusestep.checkpoint.tensor_bytes import HostBuffer
from fusestep.errors import DamagedCheckpoint, UnsupportedContent, UnsupportedFormat
from fusestep.optim.checks import Problems, storage_problem
from fusestep.optim.state.matching import names_by_id

VERSION = 1

# Every format version must start with these bytes and compute its seal in the same way. Otherwise a file from a newer
# release could not be told from a damaged one.
_HEADER_PREFIX = b'{"__metadata__":{"fusestep.seal":"'
_SEAL = slice(8 + len(_HEADER_PREFIX), 8 + len(_HEADER_PREFIX) + 16)
_BLANK_CHECKSUM = "0" * 16


class TensorNames:
    """Collects a checkpoint's tensors under the names that they have in a file. Tied tensors are collected once."""

    def __init__(self, contents: Contents) -> None:
        groups = contents.optimizer["param_groups"] if contents.optimizer else ()
        self._param_names = names_by_id(groups)
        self._names: dict[Hashable, str] = {}
        self.tensors: dict[str, Tensor] = {}
        #: The field of ``Contents`` that each tensor belongs to, by the tensor's name.
        self.parts: dict[str, Hashable] = {}

    def add(self, tensor: Tensor, path: tree.Path) -> str:
        """Collect the tensor at ``path`` in the contents, and return its name. ``tree.encode`` calls this."""
        if (key := tie_key(tensor)) not in self._names:
            if path[:2] == ("optimizer", "state") and len(path) > 2:
                path = ("optimizer", self._param_names.get(path[2], path[2]), *path[3:])
            # The model's tensors keep their own names, so that other tools find them.
            name = "/".join(map(str, path[1:] if path[0] == "model" else path))
            while name in self.tensors or name == safetensors.METADATA:
                name += "'"
            self._names[key], self.tensors[name], self.parts[name] = name, tensor, path[0]
        return self._names[key]


class NativeWriter(Writer):
    """Writes the header with the checksums, and then the tensors in chunks."""

    def __init__(self, contents: Contents) -> None:
        names = TensorNames(contents)
        self._manifest = json.dumps(tree.encode(contents.to_tree(), names.add), separators=(",", ":"))
        problems = Problems()
        for name, tensor in names.tensors.items():
            if problem := storage_problem(tensor):
                problems.add(UnsupportedContent, name, f"{name!r} {problem.partition(';')[0]}, which cannot be saved")
            elif tensor.dtype.to_real() not in safetensors.NAMES:
                problems.add(UnsupportedContent, name, f"{name!r} has dtype {tensor.dtype}, which safetensors lacks")
        problems.raise_any()
        self._tensors = {
            name: torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor
            for name, tensor in names.tensors.items()
        }

    def write(self, file: BinaryIO) -> None:
        # Writing the widest dtypes first keeps every tensor aligned without padding.
        tensors = dict(sorted(self._tensors.items(), key=lambda item: -item[1].element_size()))
        metadata = {
            "fusestep.seal": _BLANK_CHECKSUM,
            "fusestep.checksums": _BLANK_CHECKSUM * len(tensors),
            "fusestep.version": str(VERSION),
            "fusestep.contents": self._manifest,
            "format": "pt",
        }
        header, staging = safetensors.header_bytes(metadata, tensors), HostBuffer(tensors.values())

        def with_checksums(checksums: list[int]) -> bytes:
            start = _SEAL.stop + len('","fusestep.checksums":"')
            header[start : start + 16 * len(tensors)] = "".join(f"{value:016x}" for value in checksums).encode()
            header[_SEAL] = seal(header)
            return bytes(header)

        write_in_order(file, with_checksums, [functools.partial(staging.chunks, t) for t in tensors.values()])


class NativeReader(Reader):
    """Reads a native file, or a plain safetensors file of weights, which has no checksums and no ``version``."""

    title = "a safetensors file"

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        super().__init__(path, data)
        header = data[: safetensors.header_end(data)]
        sealed = header.startswith(_HEADER_PREFIX, 8)
        if sealed and header[_SEAL] != seal(header):
            raise DamagedCheckpoint("it is damaged: its header fails its checksum; use another copy")
        self._metadata, raw_entries = safetensors.split_header(safetensors.parse_json(header[8:]))
        if not sealed and any(key.startswith("fusestep.") for key in self._metadata):
            raise DamagedCheckpoint("it is damaged, or another tool rewrote it: its header has lost its checksum")
        self.format = "fusestep" if sealed else "safetensors"
        self.version = self._version() if sealed else None
        self._entries = safetensors.read_entries(raw_entries, len(header), len(data))

    @staticmethod
    def recognises(data: mmap.mmap) -> bool:
        return data[8:10] == b'{"' and int.from_bytes(data[:8], "little") < len(data)

    def verify(self) -> list[Checksum]:
        if self.version is None:
            return []
        text = self._metadata.get("fusestep.checksums", "?")
        if len(text) != 16 * len(self._entries) or not re.fullmatch("[0-9a-f]*", text):
            raise DamagedCheckpoint("it does not have one checksum for each tensor")
        spans = [
            Span(name, entry.start, entry.end, int(text[16 * i : 16 * i + 16], 16))
            for i, (name, entry) in enumerate(self._entries.items())
        ]
        return [Checksum("header", int(self.data[_SEAL], 16), True), *self.check_spans(spans, xxh3)]

    def contents(self) -> Contents:
        tensors = {name: self.tensor(entry.start, entry.dtype, entry.shape) for name, entry in self._entries.items()}
        if self.version is None:
            return Contents(model=tensors)
        return Contents.from_tree(tree.decode(self._manifest(), tensors))

    def summary(self) -> Contents:
        """Return only the step and the metric. The seal covers them, so there is no need to ``verify`` first."""
        manifest = self._manifest() if self.version else {}
        fields = {key: manifest[key] for key in ("step", "metric") if key in manifest}
        return Contents.from_tree(tree.decode(fields, {}))

    def _manifest(self) -> dict[str, object]:
        manifest = safetensors.parse_json(self._metadata.get("fusestep.contents", ""))
        if not isinstance(manifest, dict):
            raise DamagedCheckpoint("its list of contents is malformed")
        return manifest

    def _version(self) -> int:
        text = self._metadata.get("fusestep.version", "")
        if not re.fullmatch("[1-9][0-9]{0,8}", text):
            raise DamagedCheckpoint(f"its format version is {text[:20]!r}")
        if int(text) > VERSION:
            raise UnsupportedFormat(
                f"it has format version {text}, and this release reads up to {VERSION}; upgrade fusestep",
                version=int(text),
            )
        return int(text)


def seal(header: bytes | bytearray) -> bytes:
    """Return the checksum of a header, length prefix included, in hex. The seal's own digits count as zeros."""
    digest, view = xxhash.xxh3_64(), memoryview(header)
    for part in (view[: _SEAL.start], _BLANK_CHECKSUM.encode(), view[_SEAL.stop :]):
        digest.update(part)
    return digest.hexdigest().encode()
