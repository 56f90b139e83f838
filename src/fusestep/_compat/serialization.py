"""Private names of ``torch.load``."""

from __future__ import annotations

from pathlib import Path
from typing import IO, Any

import torch

from fusestep._compat import names
from fusestep.errors import UnsupportedFormat


def _unpickler() -> Any:
    """Return the module with which torch unpickles nothing but tensors and plain values."""
    if problem := names.problem_with("reading pickles"):
        raise UnsupportedFormat(f"{problem}, so fusestep cannot read it safely; use torch.load, or a newer fusestep")
    return names.find("torch._weights_only_unpickler")


def load_mapped(path: Path, mapped: torch.UntypedStorage) -> Any:
    """Do ``torch.load(path, "cpu", weights_only=True, mmap=True)``, with tensors that are views of ``mapped``.

    ``mapped`` holds the whole file. The map that torch would make itself fails for a file that is larger than memory.
    """
    serialization: Any = torch.serialization
    unpickler = _unpickler()
    with path.open("rb") as file, serialization._open_zipfile_reader(file) as archive:
        if serialization._is_torchscript_zip(archive):
            raise RuntimeError("it is a TorchScript archive")
        return serialization._load(archive, "cpu", unpickler, overall_storage=mapped, encoding="utf-8")


def refused_names(stream: IO[bytes]) -> set[str]:
    """Return the classes and functions in the stream's next pickle that ``weights_only=True`` refuses. Nothing runs."""
    unpickler = _unpickler()
    allowed = unpickler._get_allowed_globals().keys() | unpickler._get_user_allowed_globals().keys()
    return set(unpickler.get_globals_in_pkl(stream) - allowed)
