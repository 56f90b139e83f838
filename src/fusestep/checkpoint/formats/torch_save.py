"""Read and write the files of ``torch.save``, for ``convert``, ``inspect`` and the folders of Hugging Face.

Files are read with ``weights_only=True``, so reading one never runs its code. ``numpy_pickles.py`` adds NumPy values.
"""

from __future__ import annotations

import contextlib
import io
import mmap
import pickle
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from fusestep._compat.serialization import load_mapped, refused_names
from fusestep.checkpoint import tree
from fusestep.checkpoint.contents import Contents, is_optimizer_state
from fusestep.checkpoint.formats import numpy_pickles
from fusestep.checkpoint.formats.base import Checksum, Reader, Writer
from fusestep.errors import DamagedCheckpoint, UnsupportedContent, UnsupportedFormat
from fusestep.optim.checks import storage_problem

#: A tensor with a stride of 0 can be far larger than its file. One that exceeds both the file and this is refused.
_MAX_EXPANDED_BYTES = 1 << 30
#: The key that marks a file that fusestep wrote. The file's other keys are the fields of ``Contents``.
_VERSION_KEY = "fusestep_version"
#: The keys under which training scripts commonly keep each part.
_COMMON_KEYS = {
    "model": ("model", "model_state_dict", "model_state", "state_dict", "net"),
    "optimizer": ("optimizer", "optimizer_state_dict", "optimizer_state", "optimizer_states", "optim", "opt"),
    "scheduler": ("scheduler", "scheduler_state_dict", "lr_scheduler", "lr_schedulers"),
    "scaler": ("scaler", "scaler_state_dict", "grad_scaler"),
}


class TorchWriter(Writer):
    """Writes a file that ``torch.load(weights_only=True)`` accepts. A model alone becomes a plain state dict."""

    def __init__(self, contents: Contents) -> None:
        model_only = contents.parts == ("model",) and not contents.step and contents.metric is None
        self._tree = tree.map_leaves(
            contents.model if model_only else {_VERSION_KEY: 1, **contents.to_tree()}, without_numpy
        )
        without_tensors = io.BytesIO()
        torch.save(
            tree.map_leaves(self._tree, lambda leaf: None if isinstance(leaf, Tensor) else leaf), without_tensors
        )
        try:
            torch.load(io.BytesIO(without_tensors.getvalue()), weights_only=True)
        except pickle.UnpicklingError:
            raise UnsupportedContent("it has a value that torch.load(weights_only=True) would refuse") from None

    def write(self, file: BinaryIO) -> None:
        try:
            torch.save(self._tree, file)
        except RuntimeError as error:  # torch reports a full disk as a RuntimeError, with the OSError behind it
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None


class TorchReader(Reader):
    """Reads a file of ``torch.save``, whether a zip archive or the older format, which has no checksums."""

    title, format = "a file of torch.save", "torch"

    @staticmethod
    def recognises(data: mmap.mmap) -> bool:
        return data[:4] in (b"PK\x03\x04", b"\x80\x02\x8a\x0a")

    def verify(self) -> list[Checksum]:
        """Verify the CRC of each member of the zip archive, which ``torch.load`` does not do."""
        if not self.recognises(self.data):
            raise UnsupportedFormat(f"it is not a file of torch.save: it starts with {self.data[:16]!r}")
        if not self._zipped:
            return []
        try:
            with zipfile.ZipFile(self.path) as archive:
                members = archive.infolist()
                if any(member.file_size > len(self.data) for member in members):
                    raise zipfile.BadZipFile("a member is larger than the file")
                # A CRC of 0 is skipped, because torch can be told not to compute them.
                return [Checksum(m.filename, m.CRC, _crc_matches(archive, m)) for m in members if m.CRC]
        except Exception as error:
            raise DamagedCheckpoint(f"its archive is damaged or cut short ({error})") from error

    def contents(self) -> Contents:
        loaded = self.unpickled()
        with _as_intact():
            return interpret(loaded)

    def unpickled(self) -> Any:
        """Return the value that was saved, if it is made of tensors, NumPy values and Python's plain types."""
        with numpy_pickles.allowed(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                if self._is_mappable():
                    loaded = load_mapped(self.path, self.tensor(0, torch.uint8, [self.size]).untyped_storage())
                else:
                    loaded = torch.load(self.path, map_location="cpu", weights_only=True, mmap=False)
            except Exception as error:
                raise self._refusal(error) from error
        with _as_intact():
            try:
                loaded = tree.map_leaves(loaded, numpy_pickles.finished)
            except RecursionError:
                raise UnsupportedContent("it nests too deeply, or contains itself") from None
            tree.encode(loaded, self._check_tensor, ("the file",))  # refuses unsupported objects
        return loaded

    def _refusal(self, error: Exception) -> UnsupportedFormat | DamagedCheckpoint:
        """Return the error that says why torch did not load the file: it holds foreign objects, or it is damaged."""
        cause = error.__context__ if isinstance(error.__context__, pickle.UnpicklingError) else error  # torch wraps it
        foreign = {str(cause)} if isinstance(cause, numpy_pickles.RefusedDtype) else set()
        # A pickle that cannot be listed either is malformed, and ``cause`` says how.
        with contextlib.suppress(Exception):
            stream, count = self._pickles()
            if (head := stream.read(2))[0] == pickle.PROTO[0] and head[1] > 2:
                return UnsupportedFormat(
                    f"it was saved with pickle_protocol={head[1]}, which torch cannot read without running its code; "
                    "save it with the default protocol",
                    intact=True,
                )
            stream.seek(0)
            foreign = foreign.union(*(refused_names(stream) for _ in range(count)))
            if "not in the zipfile format" in str(cause):
                return UnsupportedFormat(
                    f"it has the format of torch before 1.6, which torch {torch.__version__} does not read safely. "
                    "If you trust the file, open it with torch.load(weights_only=False), and save it again",
                    intact=True,
                )
        if not foreign:
            message = f"torch cannot read it ({str(cause).partition('. ')[0]})"
            is_intact = self._zipped and isinstance(cause, pickle.UnpicklingError)  # the pickle has passed its CRC
            return UnsupportedFormat(message, intact=True) if is_intact else DamagedCheckpoint(message)
        return UnsupportedFormat(
            f"it holds {', '.join(sorted(foreign))}, which fusestep does not unpickle, since that could mean running "
            "its code. If you trust the file, open it with torch.load(weights_only=False), and save only its state "
            "dicts and plain values",
            intact=True,
        )

    def _pickles(self) -> tuple[Any, int]:
        """Return a stream of the file's pickles, and their number. The older format has three before the value's."""
        if not self._zipped:
            self.data.seek(0)
            return self.data, 4
        with zipfile.ZipFile(self.path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            return io.BytesIO(archive.read(name)), 1

    def _is_mappable(self) -> bool:
        """Return whether the tensors can be used where they lie: not compressed, and in this machine's byte order."""
        if not self._zipped:
            return False
        with zipfile.ZipFile(self.path) as archive:
            members = archive.infolist()
            orders = {archive.read(member) for member in members if member.filename.endswith("/byteorder")}
        return orders <= {sys.byteorder.encode()} and all(m.compress_type == zipfile.ZIP_STORED for m in members)

    def _check_tensor(self, tensor: Tensor, path: tree.Path) -> str:
        if problem := storage_problem(tensor):
            raise UnsupportedContent(f"{tree.show(path)} {problem.partition(';')[0]}")
        if tensor.nbytes > max(len(self.data), _MAX_EXPANDED_BYTES):
            raise UnsupportedContent(f"{tree.show(path)} repeats its elements to {tensor.nbytes:,} bytes")
        return ""

    @property
    def _zipped(self) -> bool:
        return self.data[:2] == b"PK"


@contextlib.contextmanager
def _as_intact() -> Iterator[None]:
    """Mark the block's refusals as being about what a file holds, and so no sign of damage."""
    try:
        yield
    except (UnsupportedContent, UnsupportedFormat) as error:
        vars(error)["intact"] = True
        raise


def has_common_key(loaded: Mapping[str, Any]) -> bool:
    """Return whether a dict has a key under which scripts commonly save a model, optimizer, scheduler or scaler."""
    return any(key in loaded for keys in _COMMON_KEYS.values() for key in keys)


def interpret(loaded: Any) -> Contents:
    """Sort a loaded dict into ``Contents``.

    The dict may be one that fusestep wrote, the state dict of a model or an optimizer, or a training script's dict
    of state dicts. In the last case, unrecognised values go to ``extra`` if they are JSON, or else to ``objects``.
    """
    if not isinstance(loaded, dict) or not all(isinstance(key, str) for key in loaded):
        raise UnsupportedFormat(f"it holds a {type(loaded).__name__}, not state dicts by name")
    rest = dict(loaded)
    if (version := rest.pop(_VERSION_KEY, None)) is not None:
        if type(version) is not int or version != 1:
            raise UnsupportedFormat(f"it has format version {version!r}; upgrade fusestep")
        return Contents.from_tree(rest)
    if is_optimizer_state(rest):
        return Contents(optimizer=rest)

    parts: dict[str, Any] = {}
    for part, keys in _COMMON_KEYS.items():
        for key in keys:
            value: Any = rest.get(key)
            value = value[0] if isinstance(value, list) and len(value) == 1 else value  # Lightning saves lists
            if part not in parts and _looks_like(part, value):
                parts[part] = dict(value)
                del rest[key]
    if not parts and any(isinstance(value, Tensor) for value in rest.values()):
        return Contents(model=rest)
    steps = [without_numpy(rest.get(key)) for key in ("step", "global_step")]
    step = next((step for step in steps if type(step) is int), None)
    extra = {key: value for key, value in rest.items() if _is_json(value)}
    objects = {key: value for key, value in rest.items() if key not in extra}
    return Contents(
        **parts, extra=extra or None, objects=objects or None, step=step if step and 0 < step < 2**63 else None
    )


def _looks_like(part: str, value: Any) -> bool:
    """Return whether ``value`` could be the state dict of ``part``, a key of ``_COMMON_KEYS``."""
    if part == "optimizer":
        return is_optimizer_state(value)
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    return part != "model" or any(isinstance(item, Tensor) for item in value.values())


def _is_json(value: Any) -> bool:
    try:
        tree.encode(value, None)
    except UnsupportedContent:
        return False
    return True


def _crc_matches(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    try:
        with archive.open(member) as stream:
            while stream.read(256 * io.DEFAULT_BUFFER_SIZE):
                pass
    except zipfile.BadZipFile:
        return False
    return True


def without_numpy(leaf: Any) -> Any:
    """Convert a NumPy value to Python numbers and lists, since ``weights_only=True`` would refuse to load it."""
    return leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf
