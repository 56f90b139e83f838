"""Add to a DDP file the parts of ranks that came only after the first rank had written it.

Each such rank writes what it has of its own, such as its random state, to a hidden file beside the checkpoint. The
last of them merges these into the checkpoint, which is then as if all had come in time. None waits for another.
"""

from __future__ import annotations

import contextlib
import glob
import mmap
import os
import warnings
from pathlib import Path

import xxhash

from fusestep.checkpoint import files, formats
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed import replicas
from fusestep.checkpoint.formats import safetensors
from fusestep.errors import CheckpointNotFound, FusestepWarning


class _Replaced(Exception):
    """The checkpoint was replaced or deleted during a merge."""


def add(path: Path, own: Contents, rank: int, size: int) -> None:
    """Add what ``own``, the contents of ``rank``, has that the first rank's checkpoint at ``path`` does not."""
    try:
        opened = formats.reader(path)
        first = opened.contents()
    except FileNotFoundError:
        first = None
    if first is None or first.step != own.step:
        warnings.warn(
            f"rank {rank} came late to the save of {path}, and does not find that checkpoint any more. Its own random "
            "state, buffers and objects are not saved",
            FusestepWarning,
            stacklevel=2,
        )
        return
    identity = _identity(opened.data)
    parts = {other: _part_path(path, identity, other) for other in range(1, size)}
    own_part = Contents(ranks=[replicas.differences(own, replicas.digests(first))])
    formats.write(parts[rank], formats.writer(parts[rank], own_part))
    # A missing part is that of a rank that has yet to come, or shows that another rank has merged them already.
    with contextlib.suppress(CheckpointNotFound, FileNotFoundError, _Replaced):
        ranks = [(formats.read(part).ranks or [{}])[0] for part in parts.values()]
        writer = formats.writer(path, formats.read(path).replace(ranks=ranks))
        with files.atomic_write(path) as file:
            writer.write(file)
            file.flush()
            os.fsync(file.fileno())  # now, so that the rename follows the check at once
            if _identity(files.map_file(path)) != identity:
                raise _Replaced
        for part in parts.values():
            part.unlink(missing_ok=True)


def read(path: Path, rank: int, size: int) -> Contents:
    """Read a file for one of ``size`` ranks.

    An empty ``ranks`` field marks a file that the first rank wrote alone. It is filled in here: the other ranks get a
    part that is not merged yet, if they have one, or else all that the first rank has but its random state.
    """
    part = None
    if rank and formats.format_of(path) == "native" and _parts_of(path):
        with contextlib.suppress(CheckpointNotFound, FileNotFoundError):
            part = formats.read(_part_path(path, _identity(files.map_file(path)), rank))
    contents = formats.read(path)  # after the part, which a merge deletes once the file has it
    if contents.ranks != []:
        return contents
    if rank and part is None and (contents.objects or contents.gradients):
        warnings.warn(
            f"{path} was written by the first rank alone, so rank {rank} gets that rank's objects and gradients",
            FusestepWarning,
            stacklevel=2,
        )
    return contents.replace(ranks=(part.ranks if part and part.ranks else [{"random": None}]) * (size - 1))


def remove_parts(path: Path) -> None:
    """Delete the parts that were never merged into the checkpoint at ``path``, when that is replaced or deleted."""
    for part in _parts_of(path):
        part.unlink(missing_ok=True)


def _identity(data: mmap.mmap) -> str:
    """Return a hash of a file's header, which holds the checksums of all else."""
    return xxhash.xxh3_64_hexdigest(data[: safetensors.header_end(data)])


def _part_path(path: Path, identity: str, rank: int) -> Path:
    return path.with_name(f"{_prefix(path)}{identity}.rank-{rank}")


def _parts_of(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(_prefix(path))}{'[0-9a-f]' * 16}.rank-*"))


def _prefix(path: Path) -> str:
    return f".{files.short_name(path, 150)}."
