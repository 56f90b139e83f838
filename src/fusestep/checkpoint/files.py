"""File system helpers: users' paths, atomic writes, memory-mapped reads, and errors that name the file."""

from __future__ import annotations

import contextlib
import errno
import glob
import io
import mmap
import os
import platform
import secrets
import stat
import sys
import warnings
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from fusestep.errors import (
    CheckpointError,
    CheckpointIOError,
    CheckpointNotFound,
    DamagedCheckpoint,
    FusestepWarning,
    UnsupportedFormat,
)
from fusestep.validation import invalid

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

_TEMPORARY_SUFFIX = ".fusestep-tmp"
#: Linux's flag for a mapping that sets no memory aside for writes. ``mmap`` names it only from Python 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_read_only_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def as_path(path: Any, option: str = "path", folder: bool = False) -> Path:
    """Return the user's argument ``option`` as a ``Path``, with a leading ``~`` expanded as a shell would.

    It may end in a slash only if ``folder`` is set.
    """
    try:
        encoded = os.fsencode(path)
    except (TypeError, UnicodeError):
        encoded = b"\0"
    if b"\0" in encoded or (not folder and encoded.endswith(b"/")):
        expected = "file or folder" if folder else "file, not of a folder,"
        raise invalid(option, path if isinstance(path, str) else type(path), f"give the name of a {expected} first")
    typed = os.fsdecode(path)
    result = Path(os.path.expanduser(typed))
    if typed.startswith("~") and result.parts[0] == "~":
        raise invalid(option, typed, "this process has no home folder; set HOME, or give the whole path")
    if result != Path(typed) and os.path.lexists(typed):
        warnings.warn(
            f"{typed} means {result}, and not {Path(typed).absolute()}, where earlier releases of fusestep wrote. "
            f"Move those files, or give the path as ./{typed}",
            FusestepWarning,
            stacklevel=3,
        )
    # ``Path`` drops the dot of "./~", and the result would then mean the home folder if it were passed in again.
    return result.absolute() if str(result).startswith("~") and not typed.startswith("~") else result


def is_inside(name: str) -> bool:
    """Return whether a path that a folder's index gives stays inside that folder. Symbolic links are not followed."""
    return not Path(name).anchor and ".." not in Path(name).parts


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
    """Map a file of any size into memory. It is read on demand, and nothing that is done to the map reaches it.

    The map is copy-on-write, with no memory set aside for copies. A system that insists on setting it aside, as under
    ``ulimit -d`` or strict overcommit, and has too little, gets a read-only map. A write to that would crash the
    process, so give code that is not fusestep's a copy of whatever it may change.
    """
    status = path.stat()
    _require_regular(status)
    if not status.st_size:
        raise DamagedCheckpoint("it is empty")
    with path.open("rb") as file:
        try:
            if sys.platform == "win32":
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            _read_only_maps.add(data := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            return data


def has_read_only_map() -> bool:
    """Return whether a read-only result of ``map_file`` is still in use."""
    return bool(_read_only_maps)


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
    with temporary_file(target) as file:
        if mode is not None:
            with contextlib.suppress(OSError):  # some file systems have no modes
                os.chmod(file.name, mode)
        yield file
        file.flush()
        os.fsync(file.fileno())
        if sys.platform == "win32":  # Windows cannot rename an open file
            file.close()
        os.replace(file.name, target)
    sync_folder(target.parent)


@contextlib.contextmanager
def temporary_file(target: Path) -> Iterator[BinaryIO]:
    """Yield a new hidden file beside ``target``, which is locked during the block and deleted after it.

    First delete what killed processes left in that folder: for ``target``, and for any name if they ran on this
    machine. Another machine may be writing under another name, and not every network file system shares its locks.
    """
    stem = short_name(target, 200)
    machine = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
    remove_leftovers(target.parent, glob.escape(stem))
    remove_leftovers(target.parent, f"*.{machine}")
    while True:
        path = target.with_name(f".{stem}.{machine}.{secrets.token_hex(6)}{_TEMPORARY_SUFFIX}")
        try:
            with _WritebackFile(path) as file:
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):  # some file systems have no locks
                        fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # until it was locked, another process could take it for a leftover
                    yield file
                    return
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def short_name(path: Path, size: int) -> str:
    """Return the first ``size`` bytes of a file's name, so that a name built from it stays within the limit of 255."""
    return os.fsdecode(os.fsencode(path.name)[:size])


class _WritebackFile(io.BufferedWriter):
    """A new file that starts its write-back to disk as it grows. Otherwise the disk would idle until the final sync."""

    _WRITEBACK_BYTES = 16 << 20

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(os.fspath(path), "xb"), buffer_size=1 << 18)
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

    A writer that is still alive holds a lock on its file, which is then kept. So is any file that cannot be locked.
    """
    for path in _temporary_files(folder, pattern):
        with contextlib.suppress(OSError), _locked_against_writer(path):
            path.unlink()


def is_being_written(target: Path) -> bool:
    """Return whether a live process is known to hold a ``temporary_file`` for ``target``."""
    for path in _temporary_files(target.parent, glob.escape(target.name)):
        with contextlib.suppress(OSError):
            try:
                with _locked_against_writer(path):
                    pass
            except BlockingIOError:
                return True
    return False


def _temporary_files(folder: Path, pattern: str) -> list[Path]:
    return list(folder.glob(f".{pattern}.*{_TEMPORARY_SUFFIX}"))


@contextlib.contextmanager
def _locked_against_writer(path: Path) -> Iterator[None]:
    """Hold a shared lock on a temporary file. Raise ``BlockingIOError`` if its writer is alive."""
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "Windows has no flock")
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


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
