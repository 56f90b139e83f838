"""File system helpers: atomic writes, memory-mapped reads, and errors that name the file."""

from __future__ import annotations

import contextlib
import errno
import glob
import io
import mmap
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from fusestep.errors import (
    CheckpointError,
    CheckpointIOError,
    CheckpointNotFound,
    DamagedCheckpoint,
    UnsupportedFormat,
)
from fusestep.validation import invalid

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

_TEMPORARY_SUFFIX = ".fusestep-tmp"


def as_path(path: Any, option: str = "path", folder: bool = False) -> Path:
    """Return the user's argument ``option`` as a ``Path``. It may end in a slash only if ``folder`` is set."""
    try:
        encoded = os.fsencode(path)
    except (TypeError, UnicodeError):
        encoded = b"\0"
    if b"\0" in encoded or (not folder and encoded.endswith(b"/")):
        expected = "file or folder" if folder else "file, not of a folder,"
        raise invalid(option, path if isinstance(path, str) else type(path), f"give the name of a {expected} first")
    return Path(os.fsdecode(path))


@contextlib.contextmanager
def errors_about(verb: str, path: Path) -> Iterator[None]:
    """Put "cannot <verb> <path>" before the checkpoint errors of the block, and set their ``path``.

    An error that already has a path is left alone. An ``OSError`` becomes a ``CheckpointIOError``.
    """
    try:
        yield
    except CheckpointError as error:
        if not hasattr(error, "path"):
            error.path = path
            error.args = (f"cannot {verb} {path}: {error}",)
        raise
    except OSError as error:
        error_type = CheckpointNotFound if isinstance(error, FileNotFoundError) else CheckpointIOError
        raise error_type(f"cannot {verb} {path}: {error.strerror or error}", errno=error.errno, path=path) from error


def map_file(path: Path) -> mmap.mmap:
    """Map a file into memory, copy-on-write: it is read on demand, and writes to the map do not reach it."""
    status = path.stat()
    _require_regular(status)
    if not status.st_size:
        raise DamagedCheckpoint("it is empty")
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write ``path`` atomically: yield a temporary file, then sync it and rename it if the block succeeds."""
    target = Path(os.path.realpath(path))  # replace a symlink's target, not the symlink
    mode = None
    with contextlib.suppress(FileNotFoundError):
        _require_regular(status := target.stat())
        mode = stat.S_IMODE(status.st_mode)
    if not target.parent.exists():
        raise FileNotFoundError(errno.ENOENT, f"there is no folder {target.parent}")
    stem = os.fsdecode(os.fsencode(target.name)[:200])
    remove_leftovers(target.parent, glob.escape(stem))
    temporary = target.with_name(f".{stem}.{secrets.token_hex(6)}{_TEMPORARY_SUFFIX}")
    try:
        with _WritebackFile(temporary) as file:
            _lock(file)
            if mode is not None:
                with contextlib.suppress(OSError):  # some file systems have no modes
                    temporary.chmod(mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # Windows cannot rename an open file
                file.close()
            os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    sync_folder(target.parent)


class _WritebackFile(io.BufferedWriter):
    """A new file that starts its write-back to disk as it grows. Otherwise the disk would idle until the final sync."""

    _WRITEBACK_BYTES = 16 << 20

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "xb"), buffer_size=1 << 18)
        self._pending = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        self._pending += count
        if self._pending >= self._WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # DONTNEED does not drop dirty pages: it queues them for writing.
            with contextlib.suppress(OSError):
                os.posix_fadvise(
                    self.fileno(), max(self.tell() - self._pending, 0), self._pending, os.POSIX_FADV_DONTNEED
                )
            self._pending = 0
        return count


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Delete the temporary files that killed processes left for the names that match the glob ``pattern``.

    A writer that is still alive holds a lock on its file, which is then kept.
    """
    for path in folder.glob(f".{pattern}.*{_TEMPORARY_SUFFIX}"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            # A writer takes its lock before its first byte, so an empty file may be about to get one.
            if path.stat().st_size and _lock(file):
                path.unlink()


def _lock(file: BinaryIO) -> bool:
    """Try to lock ``file`` without waiting, and return whether that worked."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def sync_folder(folder: Path) -> None:
    """Sync a folder so that a rename in it survives a power cut. Do nothing where the system cannot."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise UnsupportedFormat(f"it is a {'folder' if stat.S_ISDIR(status.st_mode) else 'device or pipe'}, not a file")
