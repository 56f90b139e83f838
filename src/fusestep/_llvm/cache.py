"""A cache of machine code on disk, safe to share between processes.

Each file is written under a temporary name and then renamed, so it is either whole or absent. It starts with a checksum
of its key and its code, so a damaged or misplaced file is compiled again instead of being run.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import xxhash

from fusestep.errors import FusestepWarning

_CHECKSUM_BYTES = 16


def folder() -> Path:
    """Return ``$FUSESTEP_CACHE_DIR``, or else ``fusestep`` under ``$XDG_CACHE_HOME`` or ``~/.cache``."""
    if chosen := os.environ.get("FUSESTEP_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "fusestep")


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the code stored under ``key``, or else build and store it. If it cannot be stored, only warn."""
    name = xxhash.xxh3_128_hexdigest(key.encode())
    path = folder() / f"{name}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == _checksum(name, code):
            return code
    code = build()
    try:
        _write(path, _checksum(name, code) + code)
    except OSError as error:
        _warn_once(path.parent, error.strerror)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return xxhash.xxh3_128_digest(name.encode() + code)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@functools.cache
def _warn_once(directory: Path, cause: str | None) -> None:
    warnings.warn(
        f"fusestep cannot write its kernel cache in {directory} ({cause}), so each process compiles anew. "
        "Set FUSESTEP_CACHE_DIR to a writable folder.",
        FusestepWarning,
        stacklevel=2,
    )
