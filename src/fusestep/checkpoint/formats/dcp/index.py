"""Read and write a checkpoint folder's index, the file ``.metadata``, and remove old data from the folder.

The index holds torch's pickled metadata, then fusestep's *manifest* as JSON, then a footer with a checksum of both.
torch reads the pickle and ignores the rest. Beside its ``version``, the manifest has:

- ``files``: the checksum of each data file, by its path in the folder.
- ``parts``: each distinct value of a field of ``Contents``, with keys in place of the tensors.
- ``ranks``: for each rank, the position in ``parts`` of each of its fields. Ranks that agree share one value.

Each save writes its data files to a new subfolder, and is completed by renaming the index into place. Until then it
holds a locked temporary file beside the subfolder, which tells other processes that the save is still running.
"""

from __future__ import annotations

import contextlib
import errno
import io
import json
import os
import pickle
import re
import secrets
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash

from fusestep.checkpoint import files, tree
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.formats import safetensors
from fusestep.errors import CheckpointError, DamagedCheckpoint, UnsupportedFormat

NAME = ".metadata"
VERSION = 1
#: Each save writes its data to a new subfolder with such a name.
DATA_FOLDER = re.compile(r"fusestep-[0-9a-f]{12}")

_MAGIC = b"fusestep"
#: The manifest's length, a checksum of every byte before the checksum itself, and ``_MAGIC``.
_FOOTER = struct.Struct("<QQ8s")
#: The classes and functions that torch's pickle may name, by module. Dtypes are allowed too.
_ALLOWED_GLOBALS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    **dict.fromkeys(("pathlib", "pathlib._local"), ("PosixPath", "WindowsPath", "Path")),
}


def is_complete(folder: Path) -> bool:
    return (folder / NAME).is_file()


def is_unfinished(folder: Path) -> bool:
    """Return whether a save was started in the folder, but none was completed."""
    return not is_complete(folder) and any(DATA_FOLDER.fullmatch(path.name) for path in folder.iterdir())


def write(folder: Path, metadata: Any, manifest: dict[str, Any]) -> None:
    """Write the index atomically, which completes a save."""
    text = json.dumps({"version": VERSION, **manifest}, separators=(",", ":")).encode()
    body = pickle.dumps(metadata, protocol=4) + text + struct.pack("<Q", len(text))
    with files.atomic_write(folder / NAME) as file:
        file.write(body + struct.pack("<Q", xxhash.xxh3_64_intdigest(body)) + _MAGIC)


@contextlib.contextmanager
def new_data_folder(folder: Path) -> Iterator[Path]:
    """Create the subfolder for a save's data files. No process's ``remove_data`` deletes it during the block."""
    path = folder / f"fusestep-{secrets.token_hex(6)}"
    with files.temporary_file(path):
        path.mkdir()
        yield path


def remove_data(folder: Path) -> None:
    """Delete what earlier and killed saves left. Keep the data that the index names, and that of running saves."""
    # In this order: a save that has ended by now cannot replace the index after it is read.
    ended = [path for path in folder.iterdir() if DATA_FOLDER.fullmatch(path.name) and not files.is_being_written(path)]
    try:
        manifest = Index(folder).manifest if is_complete(folder) else None
    except (CheckpointError, OSError):
        return  # there is no telling which data a damaged or newer index needs
    needed = {name.partition("/")[0] for name in manifest["files"]} if manifest else set()
    for path in ended:
        if path.name not in needed:
            shutil.rmtree(path, ignore_errors=True)
    for pattern in (NAME, "fusestep-*"):
        files.remove_leftovers(folder, pattern)


def remove(folder: Path) -> None:
    """Delete a checkpoint folder, starting with its index so that a half-deleted one never counts as complete.

    Files that fusestep did not write stay, and the folder with them. Of a symbolic link, only the link is deleted.
    """
    if folder.is_symlink():
        folder.unlink()
        return
    (folder / NAME).unlink(missing_ok=True)
    remove_data(folder)
    if not any(folder.iterdir()):
        folder.rmdir()


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(2 << 20):
            digest.update(chunk)
    return digest.hexdigest()


class Index:
    """A folder's index, read and checked. ``manifest`` is ``None`` for a folder that torch wrote."""

    def __init__(self, folder: Path) -> None:
        if not is_complete(folder):
            if is_unfinished(folder):
                raise FileNotFoundError(errno.ENOENT, "the save of this folder never finished")
            raise UnsupportedFormat(f"it is a folder with no checkpoint: it has no {NAME}, and no model.safetensors")
        self._data = data = (folder / NAME).read_bytes()
        self.manifest: dict[str, Any] | None = None
        if len(data) < _FOOTER.size or not data.endswith(_MAGIC):
            if any(DATA_FOLDER.match(path) for path in data_files(self.metadata())):
                raise DamagedCheckpoint(f"it is damaged: its {NAME} has lost its checksum; use another copy")
            return
        length, checksum, _ = _FOOTER.unpack(data[-_FOOTER.size :])
        if checksum != xxhash.xxh3_64_intdigest(data[:-16]):
            raise DamagedCheckpoint(f"it is damaged: its {NAME} fails its checksum; use another copy")
        self.manifest = _checked_manifest(safetensors.parse_json(data[-_FOOTER.size - length : -_FOOTER.size]))

    def metadata(self) -> Any:
        """Return torch's ``Metadata`` of the folder. Unpickling it imports DCP."""
        return read_metadata(self._data)

    def summary(self) -> Contents:
        """Return only the step and the metric, as the first rank saved them."""
        if self.manifest is None:
            return Contents()
        first_rank = self.manifest["ranks"][0]
        fields = {name: self.manifest["parts"][first_rank[name]] for name in ("step", "metric") if name in first_rank}
        return Contents.from_tree(tree.decode(fields, {}))


def _checked_manifest(manifest: Any) -> dict[str, Any]:
    version = manifest.get("version") if isinstance(manifest, dict) else None
    if type(version) is int and version > VERSION:
        raise UnsupportedFormat(
            f"it has format version {version}, and this release reads up to {VERSION}; upgrade fusestep",
            version=version,
        )
    try:
        positions = [position for rank_fields in manifest["ranks"] for position in rank_fields.values()]
        valid = version == VERSION and manifest["ranks"] and set(positions) <= set(range(len(manifest["parts"])))
        valid = valid and all(map(files.is_inside, manifest["files"].keys()))
    except (KeyError, TypeError, AttributeError):
        valid = False
    if not valid:
        raise DamagedCheckpoint("its list of contents is malformed")
    return dict(manifest)


def read_metadata(data: bytes) -> Any:
    """Unpickle torch's metadata safely, and check that its data files lie inside the folder.

    torch's own reader would run any code that the pickle names. This one builds only ``_ALLOWED_GLOBALS`` and dtypes.
    """
    try:
        metadata = _MetadataUnpickler(io.BytesIO(data)).load()
        inside = all(map(files.is_inside, data_files(metadata))) and isinstance(metadata.state_dict_metadata, dict)
    except Exception as error:
        raise DamagedCheckpoint(f"its {NAME} is damaged, or is not torch's ({error})") from error
    if not inside:
        raise DamagedCheckpoint(f"its {NAME} names a file outside the folder")
    return metadata


def data_files(metadata: Any) -> set[str]:
    """Return the paths of the data files that torch's metadata names, relative to the folder."""
    return {os.fspath(info.relative_path) for info in metadata.storage_data.values()}


class _MetadataUnpickler(pickle.Unpickler):
    """An unpickler that refuses every global but those that torch's metadata needs."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED_GLOBALS.get(module, ()) or (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}")
