"""Read the demo's training text, as bytes."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fusestep.cli.support import UsageError

MIN_BYTES = 2_000
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Text:
    """The training bytes, and a description of their source to show to the user."""

    data: bytes
    source: str


def read_text(path: Path | None) -> Text:
    """Read up to ``MAX_BYTES`` from a file, a folder's visible files, or, for ``None``, Python's standard library."""
    if path is None:
        files, source = iter(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))), "Python's standard library"
    elif not path.exists():
        raise UsageError(f"there is no file or folder at {path}")
    else:
        files, source = (_visible_files(path) if path.is_dir() else iter([path])), str(path)

    data = bytearray()
    for file in files:
        try:
            with file.open("rb") as stream:
                data += stream.read(MAX_BYTES - len(data))
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from error
        if len(data) == MAX_BYTES:
            source = f"the start of {source}"
            break
    if len(data) < MIN_BYTES:
        size = f"holds only {len(data):,} bytes" if data else "is empty"
        raise UsageError(f"{source} {size}; the demo needs a text of at least {MIN_BYTES:,} bytes")
    return Text(bytes(data), source)


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)
