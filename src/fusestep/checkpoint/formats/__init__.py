"""Read and write a checkpoint's ``Contents`` in each file format. The path's suffix selects the format.

Read ``base.py`` first, for the ``Reader`` and ``Writer`` interfaces, and then ``native.py``, the default format.
``torch_save.py`` and ``oam/`` are the other single-file formats. ``dcp/`` has the folders of sharded runs, and
``hugging_face/`` reads those of transformers. No suffix selects these two: ``checkpoint/store.py`` calls them directly.

To add a file format:

1. Subclass ``base.Reader`` and ``base.Writer`` in a new module here. ``Contents.to_tree`` and ``tree.encode`` turn a
   checkpoint into JSON and tensors, ``native.TensorNames`` names the tensors, and ``tree.decode`` and
   ``Contents.from_tree`` lead back.
2. Add an entry to ``_FORMATS`` below. ``save``, ``load``, ``fusestep convert`` and ``fusestep inspect`` then use it.
3. Only ``"native"`` is trusted with what differs between ranks. If yours can hold that, say so in ``store.prepare``
   and ``conversion.convert``. If it cannot hold some parts, see how ``api.save`` and ``convert`` treat ``"oam"``.
4. Add the suffix to the texts that list them: the error in ``convert``, the docstrings of ``save`` and ``load``, the
   help in ``cli/app.py``, and ``docs/reference/file-formats.md``.
5. Add tests and a small fixture in ``tests/checkpoint/``. If the format has checksums, add the suffix to the tests in
   ``test_faults.py`` and ``tests/cli/test_files.py`` that damage a file of each format.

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
FormatName = str
SUFFIXES = {suffix: name for name, spec in _FORMATS.items() for suffix in spec.suffixes}


def format_of(path: Path) -> FormatName:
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
