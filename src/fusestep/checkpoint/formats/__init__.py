"""Read and write a checkpoint's ``Contents`` in each file format. The path's suffix selects the format.

Read ``base.py`` first, for the ``Reader`` and ``Writer`` interfaces, and then ``native.py``, the default format.
``torch_save.py`` and ``oam/`` are the other single-file formats. ``dcp/`` writes the folders of sharded runs; it is
not selected by suffix, and ``checkpoint/store.py`` calls it directly.

To add a file format:

1. Subclass ``base.Reader`` and ``base.Writer`` in a new module here.
2. Add an entry to ``_FORMATS`` below. ``save``, ``load``, ``fusestep convert`` and ``fusestep inspect`` then use it.
3. Review the code that decides by a format's name:

   - In ``checkpoint/api.py``, ``save`` takes any format but ``"native"`` for ``.oam``: it leaves out the random state
     by default, and warns that the dynamic loss scale is lost. ``save`` and ``load`` refuse ``"torch"``.
   - In ``checkpoint/store.py``, ``prepare`` allows sharded runs, and keeps what differs between DDP ranks, only for
     ``"native"``.
   - In ``checkpoint/conversion.py``, ``convert`` drops the parts that the target format cannot hold.

4. Add the suffix to the texts that list them: the error in ``convert``, the docstring of ``save``, the help in
   ``cli/app.py``, and ``docs/reference/file-formats.md``.
5. Add tests in ``tests/checkpoint/``, and add the suffix to those in ``test_faults.py`` and ``tests/cli/test_files.py``
   that run for each format.

``CheckpointManager`` writes only the native format and folders, so it needs no change.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from fusestep.checkpoint import files
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.formats import native, oam, torch_save
from fusestep.checkpoint.formats.base import Reader, Writer, refuse_damage
from fusestep.errors import UnsupportedFormat


class _FormatSpec(NamedTuple):
    """A single-file format: its suffixes, and the classes that read and write it."""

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
    """Return the format that the path's suffix selects. An unknown suffix selects the native format."""
    return SUFFIXES.get(path.suffix.lower(), "native")


def reader(path: Path) -> Reader:
    """Open a file without reading its tensors. A file in another format than its suffix says is refused."""
    data, expected = files.map_file(path), format_of(path)
    for name, spec in _FORMATS.items():
        if name != expected and spec.reader.recognises(data) and not _FORMATS[expected].reader.recognises(data):
            advice = ", then use `fusestep convert`" if name == "torch" else ""
            raise UnsupportedFormat(f"it is {spec.reader.title}; give it the suffix {spec.suffixes[0]}{advice}")
    return _FORMATS[expected].reader(path, data)


def read(path: Path) -> Contents:
    """Verify every checksum of a file, and return its contents. The tensors may be views of the mapped file."""
    with files.errors_about("read", path):
        opened = reader(path)
        refuse_damage(opened.verify())
        return opened.contents()


def writer(path: Path, contents: Contents) -> Writer:
    """Return a writer for ``write``, or raise if the path's format cannot hold the contents. Nothing is written."""
    with files.errors_about("save", path):
        return _FORMATS[format_of(path)].writer(contents)


def write(path: Path, prepared: Writer) -> None:
    """Write the file atomically: an existing file at ``path`` stays intact until the new one is complete."""
    with files.errors_about("save", path), files.atomic_write(path) as file:
        prepared.write(file)
