"""The file formats, chosen by suffix."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from fusestep.checkpoint import files
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.formats import native, oam, torch_save
from fusestep.checkpoint.formats.base import Reader, Writer, refuse_damage
from fusestep.errors import UnsupportedFormat

Format = Literal["native", "oam", "torch"]

SUFFIXES: dict[str, Format] = {".safetensors": "native", ".oam": "oam"}
SUFFIXES |= dict.fromkeys([".pt", ".pth", ".bin", ".ckpt", ".tar"], "torch")
_READERS: dict[Format, type[Reader]] = {
    "native": native.NativeReader,
    "oam": oam.OamReader,
    "torch": torch_save.TorchReader,
}
_WRITERS: dict[Format, type[Writer]] = {
    "native": native.NativeWriter,
    "oam": oam.OamWriter,
    "torch": torch_save.TorchWriter,
}


def format_of(path: Path) -> Format:
    return SUFFIXES.get(path.suffix.lower(), "native")


def reader(path: Path) -> Reader:
    """Checks the header, and reads no more."""
    data, expected = files.map_file(path), format_of(path)
    for name, kind in _READERS.items():
        if name != expected and kind.recognises(data) and not _READERS[expected].recognises(data):
            advice = ", then use `fusestep convert`" if name == "torch" else ""
            raise UnsupportedFormat(f"it is {kind.title}; give it the suffix {kind.suffix}{advice}")
    return _READERS[expected](path, data)


def read(path: Path) -> Contents:
    """Checks every checksum. The tensors are views of the file."""
    with files.blaming("read", path):
        opened = reader(path)
        refuse_damage(opened.verify())
        return opened.contents()


def writer(path: Path, contents: Contents) -> Writer:
    """Refuses what the format cannot hold, and writes nothing."""
    with files.blaming("save", path):
        return _WRITERS[format_of(path)](contents)


def write(path: Path, prepared: Writer) -> None:
    with files.blaming("save", path), files.replacing(path) as file:
        prepared.write(file)
