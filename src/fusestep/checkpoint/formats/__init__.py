"""The file formats, chosen by suffix."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from fusestep.checkpoint import files
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.formats import native, oam, torch_save
from fusestep.checkpoint.formats.base import Reader, Writer, refuse_damage
from fusestep.errors import UnsupportedFormat


class _FormatSpec(NamedTuple):
    #: Lower-case suffixes that select the format. Error messages recommend the first.
    suffixes: tuple[str, ...]
    reader: type[Reader]
    writer: type[Writer]


_FORMATS = {
    "native": _FormatSpec((".safetensors",), native.NativeReader, native.NativeWriter),
    "oam": _FormatSpec((".oam",), oam.OamReader, oam.OamWriter),
    "torch": _FormatSpec((".pt", ".pth", ".bin", ".ckpt", ".tar"), torch_save.TorchReader, torch_save.TorchWriter),
}

#: The name of a format: a key of ``_FORMATS``.
Format = str
SUFFIXES = {suffix: name for name, spec in _FORMATS.items() for suffix in spec.suffixes}


def format_of(path: Path) -> Format:
    return SUFFIXES.get(path.suffix.lower(), "native")


def reader(path: Path) -> Reader:
    """Checks the header, and reads no more."""
    data, expected = files.map_file(path), format_of(path)
    for name, spec in _FORMATS.items():
        if name != expected and spec.reader.recognises(data) and not _FORMATS[expected].reader.recognises(data):
            advice = ", then use `fusestep convert`" if name == "torch" else ""
            raise UnsupportedFormat(f"it is {spec.reader.title}; give it the suffix {spec.suffixes[0]}{advice}")
    return _FORMATS[expected].reader(path, data)


def read(path: Path) -> Contents:
    """Checks every checksum. The tensors are views of the file."""
    with files.blaming("read", path):
        opened = reader(path)
        refuse_damage(opened.verify())
        return opened.contents()


def writer(path: Path, contents: Contents) -> Writer:
    """Refuses what the format cannot hold, and writes nothing."""
    with files.blaming("save", path):
        return _FORMATS[format_of(path)].writer(contents)


def write(path: Path, prepared: Writer) -> None:
    with files.blaming("save", path), files.replacing(path) as file:
        prepared.write(file)
